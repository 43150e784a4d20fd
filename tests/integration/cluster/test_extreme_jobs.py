"""A property test: whatever legal job is submitted, a bystander runs, and every query about the job works."""

import os
import random
from datetime import UTC, datetime

import pytest
import redis

from gridgate import Job, Task
from gridgate.errors import InvalidInput
from gridgate.model import limits
from gridgate.model.checks import check_consistency, check_job
from gridgate.model.job import Dialect, GroupOperator, TaskType, Unit
from tests.harness import Cluster, wait_until
from tests.integration.cluster.helpers import are_all_cores_free

SEED_COUNT = int(os.environ.get("EXTREME_JOB_SEEDS", "3"))
JOBS_PER_SEED = 12
SIZES = [1, 2, 3, limits.MAX_NUMBER]
RUNTIMES = [0.001, 0.1 + 0.2, limits.MAX_NUMBER]
NAMES = ["\U0001f600" * limits.MAX_NAME_LENGTH, '"min_units":0,\\', "\x1b[2J\n%s %d", "\u2028'--"]
LONG_TEXT = "é" * (limits.MAX_COMMAND_BYTES // 2 - 10)
PATHS = ["/" + "p" * (limits.MAX_PATH_LENGTH - 1), "/dev/null", "/proc/self/mem", "\n{}"]
LARGEST_VALUE = limits.MAX_SWEEP_VALUE - 1
TASK_VALUES = {
    "command_line": [f": {LONG_TEXT}", "exit 255", "kill -9 $$", "printf '\\377\\0'", "echo {:99999999}"],
    "name": NAMES,
    "sweep": [
        range(10**6),
        range(LARGEST_VALUE - 50_000, LARGEST_VALUE),
        range(LARGEST_VALUE, -LARGEST_VALUE, -(2**61)),
    ],
    "each": [[LONG_TEXT, "", "\n"], ["x"] * 100_000],
    "type": [TaskType.START_STEP, TaskType.END_STEP, TaskType.NODE_PREP, TaskType.NODE_RELEASE, TaskType.SERVICE],
    "min_units": SIZES,
    "max_units": SIZES,
    "runtime": RUNTIMES,
    "exclusive": [True],
    "rerunnable": [True],
    "workdir": PATHS,
    "stdin": PATHS,
    "stderr": PATHS[:2],
    "required_nodes": [["extreme"]],
    "valid_exit_codes": ["min..max", "1," * 50_000 + "2"],
    "warning_threshold": SIZES,
    "error_threshold": SIZES,
    "max_failures": SIZES,
    "env": [{f"V{number}": LONG_TEXT for number in range(30)}],
}
JOB_VALUES = {
    "name": NAMES,
    "project": NAMES,
    "priority": [0, 4000],
    "unit": list(Unit),
    "min_units": SIZES,
    "max_units": SIZES,
    "runtime": RUNTIMES,
    "exclusive": [True],
    "single_node": [True],
    "run_until_canceled": [True],
    "fail_on_task_failure": [True],
    "retries": [limits.MAX_RETRIES],
    "tolerated_failures": SIZES,
    "licenses": [{"solver": limits.MAX_NUMBER}, {"solver": None}, {f"l{number}": 1 for number in range(1000)}],
    "node_groups": [NAMES, [f"g{number}" for number in range(1500)]],
    "group_operator": list(GroupOperator),
    "min_cores_per_node": SIZES,
    "max_cores_per_node": SIZES,
    "min_node_memory": SIZES,
    "max_node_memory": SIZES,
    "process_memory": SIZES,
    "order_by": [["-Memory", "Cores"]],
    "hold_until": [datetime(1971, 1, 1, tzinfo=UTC), datetime(2999, 12, 31, tzinfo=UTC)],
    "after": [[1], [limits.MAX_JOB_ID], list(range(1, 10_001))],
    "properties": [dict.fromkeys(NAMES, LONG_TEXT[:1000])],
    "dialect": list(Dialect),
    "shell": PATHS,
}


def choose_fields(rng, values_by_field):
    return {field: rng.choice(values_by_field[field]) for field in rng.sample(list(values_by_field), rng.randint(0, 5))}


def create_legal_job(rng):
    """The job is confined to the node `extreme`, since it might rightly keep the whole cluster busy."""
    while True:
        tasks = [Task(**{"command_line": "true"} | choose_fields(rng, TASK_VALUES)) for _ in range(rng.randint(1, 3))]
        tasks += [Task("true", max_units=limits.MAX_NUMBER)] * rng.choice([0] * 9 + [3000])
        job = Job(tasks=tasks, requested_nodes=["extreme"], **choose_fields(rng, JOB_VALUES))
        try:
            check_job(job)
            check_consistency(job)
        except InvalidInput:
            continue
        return job


@pytest.fixture(scope="module")
def cluster():
    settings = {
        "filters": {"activation": ["licenses"]},
        "filter": {"licenses": {"python": "licenses", "options": {"tokens": {"solver": 2}}}},
    }
    with Cluster(settings, nodes={"extreme": 3, "spare": 1}) as cluster:
        yield cluster


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_bystander_runs_beside_extreme_jobs(cluster, seed):
    rng, service = random.Random(seed), cluster.service
    for _ in range(JOBS_PER_SEED // 2):
        jobs = cluster.client.submit_many([create_legal_job(rng), create_legal_job(rng)])
        for job in jobs:
            job.admitted()
        assert cluster.submit("true", priority=0, requested_nodes=["spare"]).wait(30).state == "Finished"
        assert jobs[0].id in [job.id for job in service.list_jobs(limit=3)]
        for job in jobs:
            service.why(job.id), service.history(job.id), service.subjobs(job.id, limit=5), service.output(job.id)
        service.cancel_many([job.id for job in jobs])
        reasons = [job.wait(30).reason for job in jobs]
        assert not {reason.code for reason in reasons if reason} & {"internal", "quarantined"}
    wait_until(lambda: are_all_cores_free(cluster))
    cluster.run_cli("list", "--all", code=0)
    cluster.run_cli("status", code=0)
    assert "Traceback" not in cluster.read_logs()


def test_damaged_record_and_spec_fail_their_jobs_alone(cluster, marks):
    running = cluster.submit(marks.wrap_command(marks.build_wait_command()), min_units=3)
    marks.wait_for("start")
    queued = cluster.submit("true", min_units=3)
    queued.admitted()
    with redis.Redis.from_url(cluster.url) as server:
        server.hset(f"gridgate:job:{queued.id}", "spec", "{")
        server.hset(f"gridgate:job:{running.id}", "record", '{"id":')
    assert cluster.submit("true", min_units=3).wait(30).state == "Finished"
    assert "damaged" in cluster.run_cli("wait", running.id, code=60).stderr
    assert queued.wait(30).state == "Failed"
    assert "damaged-record" in cluster.run_cli("status", code=1).stdout
    wait_until(lambda: not any(str(marks.path) in " ".join(each.cmdline()) for each in cluster.list_processes()))
    cluster.service.cancel_many([running.id, queued.id])
    cluster.run_cli("status", code=0)
