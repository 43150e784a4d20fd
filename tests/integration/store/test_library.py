"""The Lua library: its error locations, its guards, and the unloading of unused versions."""

import re
from pathlib import Path

import pytest

from gridgate import Task
from gridgate.errors import InternalError, InvalidInput, Unavailable
from gridgate.store.commands.job_queries import GetHistory, GetOutput
from gridgate.store.commands.jobs import CancelJobs
from gridgate.store.commands.nodes import RecordNodeHeartbeat
from gridgate.store.connection import Store
from gridgate.store.library import LUA_DIRECTORY, Library, read_modules
from gridgate.store.library_cleanup import unload_unused_libraries


class PatchedStore(Store):
    """Runs the library with `modules` replaced."""

    def __init__(self, url, prefix, modules):
        super().__init__(url, prefix)
        self._library = Library(self.names, read_modules(self.names, strict=True) | modules)

    @property
    def library(self):
        return self._library


def run_patched_cancel(redis_url, simulator, body):
    header = "local jobs = require('lib.jobs')\nreturn function(args)\n  local job = jobs.edit(args.job_ids[1])"
    source = f"{header}\n{body}\nend\n"
    job_id = simulator.submit_job(Task("x"))
    PatchedStore(redis_url, simulator.prefix, {"commands/cancel_jobs.lua": source}).execute(
        CancelJobs([job_id], "user")
    )


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("  return job.hold.text", "attempt to index"),
        ("  return job.prioriti", "JobRecord has no field prioriti"),
        ("  job.prioriti = true", "JobRecord has no field prioriti"),
        ("  jobs.set_state(job, 'Running')", "illegal transition of job 1 from Submitted to Running"),
        ("  require('lib.missing')", "there is no module lib.missing"),
    ],
)
def test_lua_error_names_its_file_and_line(redis_url, simulator, body, expected_message):
    with pytest.raises(InternalError, match=rf"failed: .*lua/commands/cancel_jobs.lua:4: {expected_message}"):
        run_patched_cancel(redis_url, simulator, body)
    assert simulator.describe_state(1) == "Submitted no-control-worker"


def test_redis_error_names_the_key_and_the_line_of_the_caller(simulator):
    job_id = simulator.submit_job(Task("x"))
    key = f"{simulator.prefix}:job:{job_id}:history"
    simulator.redis.set(key, "not a list")
    with pytest.raises(InternalError, match=f"LRANGE {key}: WRONGTYPE") as raised:
        simulator.store.execute(GetHistory(job_id))
    path, line = re.search(r"lua/(\S+):(\d+): LRANGE", str(raised.value)).groups()
    assert path == "commands/get_history.lua"
    assert "'LRANGE'" in Path(LUA_DIRECTORY, path).read_text().splitlines()[int(line) - 1]


def test_circular_require_is_an_error(redis_url, simulator):
    store = PatchedStore(redis_url, simulator.prefix, {"lib/util.lua": "return require('lib.jobs')\n"})
    with pytest.raises(InternalError, match="circular require"):
        store.execute(GetHistory(1))


def test_negative_output_cursor_is_refused_by_the_store_too(simulator):
    with pytest.raises(InvalidInput, match="cursor"):
        simulator.store.execute(GetOutput(simulator.submit_job(Task("x")), cursor=-1))


def test_data_of_a_later_format_is_refused(simulator):
    simulator.redis.hset(f"{simulator.prefix}:meta", "format", 3)
    with pytest.raises(Unavailable, match=r"format 3.*Upgrade"):
        simulator.service.status()


def load_format_1_library(client, name, prefix):
    source = f'#!lua name={name}\nlocal JOB_CHANNEL = "{prefix}:0:job:"\n'
    client.function_load(source + f"redis.register_function('{name}_read', function() return JOB_CHANNEL end)")


def test_only_unused_libraries_of_this_cluster_are_unloaded(redis_url, make_simulator, simulator):
    other_cluster = make_simulator()
    idle, in_use = (PatchedStore(redis_url, simulator.prefix, {"lib/extra.lua": f"-- {n}\n"}) for n in (1, 2))
    for store in (idle, in_use):
        store.execute(RecordNodeHeartbeat("unknown", "worker", store.library.name))
    own_format_1, other_format_1 = (f"gridgate_{each.prefix[1:] * 2}" for each in (simulator, other_cluster))
    load_format_1_library(simulator.redis, own_format_1, simulator.prefix)
    load_format_1_library(simulator.redis, other_format_1, other_cluster.prefix)

    simulator.store.execute(RecordNodeHeartbeat("n0", "worker", idle.library.name))
    simulator.clock.now += 601
    simulator.store.execute(RecordNodeHeartbeat("n0", "worker", in_use.library.name))
    unload_unused_libraries(simulator.store, max_idle_seconds=600)

    loaded_names = {library[1].decode() for library in simulator.store.send("FUNCTION", "LIST")}
    assert not loaded_names & {idle.library.name, own_format_1}
    kept_stores = (simulator.store, in_use, other_cluster.store)
    assert loaded_names >= {other_format_1, *(store.library.name for store in kept_stores)}
    assert idle.execute(RecordNodeHeartbeat("unknown", "worker", idle.library.name)).must_register
