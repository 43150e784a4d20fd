import pytest

from gridgate import Job, Task
from gridgate.errors import InvalidInput
from gridgate.model.checks import check_consistency, check_job
from gridgate.model.dependencies import build_dependency_graph
from gridgate.model.job import TaskType


def create_job(*tasks, **fields):
    return Job(tasks=list(tasks) or [Task("true")], **fields)


@pytest.mark.parametrize(
    ("invalid_job", "message"),
    [
        (Job(), "0 tasks"),
        ("echo", "Expected a Job"),
        (create_job("echo"), r"tasks\[0\]"),
        (create_job(priority="high"), "priority"),
        (create_job(priority=4001), "from 0 to 4,000"),
        (create_job(runtime=float("inf")), "runtime"),
        (create_job(env={"A=B": "c"}), "environment variable"),
        (create_job(env={"A": 1}), "env"),
        (create_job(name="\ud800"), "cannot be stored"),
        (create_job(name="n" * 129), "limit is 128"),
        (create_job(licenses={"a": 0}), "count of a"),
        (create_job(licenses={"a" * 129: 1}), "limit is 128"),
        (create_job(licenses=dict.fromkeys(map(str, range(1001)), 1)), "1,000 licences"),
        (create_job(shell="s" * 4097), "The shell is longer"),
        (create_job(valid_exit_codes="1," * 70_000), "exit codes is longer"),
        (create_job(properties={"a": "x" * 200_000}), "a property is longer"),
        (create_job(env=dict.fromkeys(map(str, range(10_001)), "")), "10,000 variables"),
        (create_job(task_groups={"a": list(map(str, range(10_000)))}), "10,000 groups"),
        (create_job(node_groups=["g" * 20_000]), "limit is 16,384"),
        (create_job(*(Task("x", required_nodes=[f"node{n}"]) for n in range(2000))), "limit is 16,384"),
        (
            create_job(*(Task("x", name=str(n), depends_on=list(map(str, range(n)))) for n in range(640))),
            "204,480 dependencies",
        ),
        (create_job(min_units=3, max_units=2), "above the maximum"),
        (create_job(Task("a\0b")), "NUL"),
        (create_job(Task("x" * 200_000)), "Task 1: The command line is longer"),
        (create_job(Task("x", sweep=range(0))), "0 subjobs"),
        (create_job(Task("x", sweep=range(10**6 + 1))), "1,000,001 subjobs"),
        (create_job(Task("x", sweep=range(10**30))), "sweep|stored"),
        (create_job(Task("x", sweep=range(2), each=["a"])), "either a range or a list"),
        (create_job(*[Task("x", sweep=range(10**6))] * 11), "11,000,000 subjobs"),
        (create_job(Task("x", sweep=range(2), stdout="all.log")), "would overwrite 'all.log'"),
        (create_job(Task("x", sweep=range(2), workdir="{}", stderr="/all.log")), "would overwrite"),
        (create_job(Task("x", min_units=4), max_units=2), "needs 4 units"),
        (create_job(Task("x", runtime=10), runtime=5), "longer than its job"),
        (create_job(Task("x", type=TaskType.END_STEP), Task("y", type=TaskType.END_STEP)), "2 tasks of type GridEnd"),
        (create_job(Task("x", type=TaskType.SERVICE), Task("y")), "Service"),
        (create_job(Task("x", type=TaskType.NODE_PREP)), "only NodePrep"),
        (create_job(Task("x", name="build"), Task("y", depends_on=["biuld"])), "Did you mean build"),
        (create_job(Task("x", name="a", depends_on=["a"])), "task 'a' waits for task 'a'"),
        (create_job(Task("x", group="1"), task_groups={"1": ["2"], "2": ["1"]}), "cycle: .*group"),
    ],
)
def test_invalid_job_error_names_the_cause(invalid_job, message):
    with pytest.raises(InvalidInput, match=message):
        check_job(invalid_job)
        check_consistency(invalid_job)


@pytest.mark.parametrize("paths", [{"stdout": "{}.log"}, {"stdout": "/dev/null"}, {"stderr": "log", "workdir": "{}"}])
def test_sweep_accepts_distinct_output_paths(paths):
    assert check_job(create_job(Task("x", sweep=range(2), **paths))) is None


def test_sweep_rejects_a_list():
    with pytest.raises(TypeError, match="use `each`"):
        Task("x", sweep=[1, 5, 9])


def test_literal_backslash_u0000_is_not_rejected_as_nul():
    assert check_job(create_job(Task(r"printf '\u0000'"))) is None


def test_edge_count_is_linear_in_task_count():
    tasks = [Task("x", name="a", group="1")] * 1000 + [Task("y", depends_on=["a"], group="2")] * 1000
    assert sum(map(len, build_dependency_graph(create_job(*tasks, task_groups={"1": ["2"]})))) < 4 * len(tasks)


def test_tasks_with_the_same_parents_share_a_barrier():
    names = [f"map{number}" for number in range(500)]
    job = create_job(*(Task("x", name=name) for name in names), *[Task("y", depends_on=names)] * 500)
    assert build_dependency_graph(job) == [[1000]] * 500 + [[]] * 500 + [list(range(500, 1000))]
