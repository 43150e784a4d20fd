"""Loading and restarting Python filters, and cleanup of filter processes and temporary files."""

from pathlib import Path

import pytest

from gridgate.errors import InvalidInput
from gridgate.policy.engine import verify_policy
from gridgate.policy.policy import load_policy
from gridgate.settings import load_settings
from tests.harness import Home, wait_until
from tests.harness.system import is_alive
from tests.integration.policy.helpers import evaluate_activation, evaluate_submission

SOURCE = """
import os, subprocess, time
from gridgate import Filter, Reject, Verdict

class F(Filter):
    def __init__(self, marks_path):
        self.marks_path = marks_path

    def write_mark(self, text):
        with open(self.marks_path, "a") as file:
            print(text, file=file)

    def load(self):
        self.write_mark("load")

    def unload(self):
        self.write_mark("unload")

    def filter_submission(self, job, context):
        print("debug output")
        job.project = f"call {context.store.add('calls')}"
        return eval(job.name, globals(), locals())

    def filter_activation(self, job, context):
        reason = f"{context.scheduler_pass} {context.position} {context.backfill} {context.resource_count}"
        return Verdict.hold(reason, until=5)

def reject_job():
    raise Reject("why")

def hang_with_child(self):
    self.write_mark(subprocess.Popen(["setsid", "sleep", "600"]).pid)
    time.sleep(600)
"""


@pytest.fixture
def engine(make_engine, marks):
    filters = {"f": {"python": "site_filters:F", "options": {"marks_path": str(marks.path)}}}
    return make_engine(filters, ["f"], ["f"], files={"filters/site_filters.py": SOURCE}, timeout=2)


def test_one_process_serves_many_calls_and_keeps_its_store(engine, marks):
    assert [evaluate_submission(engine, name=name).job.project for name in ("None", "job", "job")] == [
        "",
        "call 2",
        "call 3",
    ]
    verdict = evaluate_activation(engine, scheduler_pass=4, position=3, resource_count=2).verdict
    engine.close()
    assert verdict.reason == "4 3 False 2"
    assert verdict.until == 5
    assert marks.read_lines() == ["load", "unload"]


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("reject_job()", "Refused by filter f: why"),
        ("1 / 0", "Filter f crashed: ZeroDivisionError"),
        ("True", "must return None or a Job, not bool"),
        ("setattr(job, 'priority', 'high') or job", "priority"),
        ("os._exit(0)", "Filter f crashed: its process exited"),
        ("print('x' * 3_000_000)", "more than 1 MiB"),
        ("hang_with_child(self)", "Filter f timed out"),
    ],
)
def test_failed_call_refuses_the_job_and_does_not_affect_the_next_call(engine, marks, expression, text):
    assert text in evaluate_submission(engine, name=expression).refusal.text
    assert not any(is_alive(int(line)) for line in marks.read_lines() if line.isdigit())
    engine.home.write("filters/site_filters.py", "an edit that was never reloaded")
    assert evaluate_submission(engine, name="None").refusal is None


def test_timeout_kills_the_process_tree_and_removes_the_job_file(make_engine, marks):
    code = f"{marks.build_write_command('$1')}; setsid sleep 600 & {marks.build_write_command('$!')}; "
    code += f"(trap '' TERM; sleep 600) & {marks.build_write_command('$!')}; wait"
    evaluate_submission(make_engine({"a": code}, ["a"], timeout=2))
    _, path, *pids, _ = marks.read_lines()
    assert len(pids) == 2
    assert not any(is_alive(int(pid)) for pid in pids)
    assert not Path(path).exists()


def test_filters_do_not_outlive_a_killed_control_worker(make_cluster, marks):
    script = f"#!/bin/sh\nsetsid sleep 600 & {marks.build_write_command('$$ $! $1')}; wait\n"
    cluster = make_cluster(
        {"filters": {"submission": ["f"]}, "filter": {"f": {"program": ["f"]}}},
        {"filters/f": script},
        nodes={},
        beat=False,
    )
    cluster.submit("true")
    marks.wait_for("")
    cluster.control.kill()
    *pids, path = marks.read_lines()[0].split()
    wait_until(lambda: not any(is_alive(int(pid)) for pid in pids) and not Path(path).parent.exists())


@pytest.mark.parametrize(
    ("section", "source", "message"),
    [
        ({"python": "site_filters:F"}, "class F(:", "SyntaxError"),
        ({"python": "site_filters:G"}, "class F: pass", "module site_filters has no G"),
        ({"python": "site_filters:F"}, "class F:\n def filter_submit(self): ...", "Did you mean filter_submission"),
        ({"python": "other:F"}, "", "no module other"),
        ({"python": "licences"}, "", "Did you mean licenses"),
        ({"python": "licenses", "options": {"token": {}}}, "", "no option 'token'. Did you mean tokens"),
    ],
)
def test_load_error_names_the_filter_and_the_cause(section, source, message):
    with Home(
        {"filters": {"activation": ["f"]}, "filter": {"f": section}}, {"filters/site_filters.py": source}
    ) as home:
        settings = load_settings(home.home)
        with pytest.raises(InvalidInput, match=f"Filter f does not load: .*{message}"):
            verify_policy(load_policy(settings), settings)


def test_a_filter_may_annotate_options_with_names_that_only_type_checkers_import(make_engine):
    source = """
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence

class F:
    def __init__(self, projects: Sequence[str]):
        self.projects = projects

    def filter_submission(self, job, context):
        job.project = self.projects[0]
        return job
"""
    filters = {"f": {"python": "site_filters:F", "options": {"projects": ["first"]}}}
    assert (
        evaluate_submission(make_engine(filters, ["f"], files={"filters/site_filters.py": source})).job.project
        == "first"
    )
