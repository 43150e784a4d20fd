import pytest

from gridgate.model.job import Dialect, Job, Task, Unit
from gridgate.scheduling.demand import Demand, build_demand
from gridgate.scheduling.estimates import DEFAULT_ESTIMATE_SECONDS, estimate_runtime
from gridgate.scheduling.snapshot import ResourceRequest


@pytest.mark.parametrize(
    ("tasks", "options", "expected_request"),
    [
        ([{}], {}, ResourceRequest()),
        ([{"min_units": 4}, {}], {}, ResourceRequest(min_units=4, allocation_step=4)),
        ([{"min_units": 2}], {"min_units": 5}, ResourceRequest(min_units=6, allocation_step=2)),
        ([{"min_units": 2}], {"min_units": 5, "max_units": 5}, ResourceRequest(min_units=4, allocation_step=2)),
        (
            [{"min_units": 2}],
            {"dialect": Dialect.HPC_PACK},
            ResourceRequest(min_units=2, allocation_step=2, may_span=True),
        ),
        ([{"min_units": 2}], {"unit": Unit.NODE}, ResourceRequest(Unit.NODE, 2, 2, may_span=True)),
        ([{"exclusive": True}, {"node_group": "x"}], {}, ResourceRequest(exclusive=True, groups=("x",))),
        ([{"required_nodes": ["b", "a"]}], {}, ResourceRequest(min_units=2, required_nodes=("a", "b"))),
        (
            [{"min_units": 3}],
            {"process_memory": 100},
            ResourceRequest(min_units=3, allocation_step=3, memory_per_unit=34),
        ),
        ([], {"run_until_canceled": True, "min_units": 2}, ResourceRequest(min_units=2)),
    ],
)
def test_demand_combines_job_and_task_fields(tasks, options, expected_request):
    job = Job(tasks=[Task("true", **task) for task in tasks], **options)
    assert build_demand(job, from_admin=True) == Demand(expected_request, job.max_units)


@pytest.mark.parametrize(
    ("order", "declared", "recent", "expected"),
    [
        ("submitted", 100, [1, 2], 100),
        ("submitted", None, [1, 2], None),
        ("small-first", 100, [10, 30], 20),
        ("small-first", 15, [10, 30], 15),
        ("small-first", 100, [], 100),
        ("small-first", None, [10], 10),
        ("small-first", None, [], DEFAULT_ESTIMATE_SECONDS),
    ],
)
def test_estimate_uses_declared_and_recent_run_times(order, declared, recent, expected):
    assert estimate_runtime(order, declared, recent) == expected
