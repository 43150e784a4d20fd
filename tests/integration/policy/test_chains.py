"""Evaluation of filter chains: results, call order, access rules, reverts and releases."""

import grp
import pwd
from datetime import UTC, datetime

import pytest

from gridgate import Job, Task
from gridgate.policy.evaluation import ReleaseRequest, SubmissionRequest
from tests.integration.policy.helpers import (
    CURRENT_USER,
    build_edit_command,
    evaluate_activation,
    evaluate_submission,
    make_job,
)


@pytest.mark.parametrize(
    ("script", "project", "refusal", "reverted"),
    [
        (build_edit_command('Project="p"'), "", None, ""),
        (build_edit_command('Project="p"') + "; exit 1", "p", None, ""),
        ("echo first; echo 'no budget'; exit 2", "", ("filter-refused", "Refused by filter b: no budget"), "a"),
        ("sleep 60", "", ("filter-timeout", "Filter b timed out."), "ba"),
        ("kill -9 $$", "", ("filter-crashed", "Filter b crashed: it was terminated by a signal (Killed)"), "ba"),
        ("yes", "", ("filter-crashed", "Filter b crashed: it wrote more than 1 MiB of output"), "ba"),
        (
            'echo junk > "$1"; exit 1',
            "",
            ("filter-output", "Filter b changed the job into something unreadable: job.xml, line 1"),
            "ba",
        ),
        (
            build_edit_command('MinCores="0"') + "; exit 1",
            "",
            ("filter-output", "Filter b changed the job into something unreadable: min_units"),
            "ba",
        ),
        ({"program": ["absent"]}, "", ("filter-not-found", "Filter b was not found: absent: No such file"), "a"),
    ],
)
def test_submission_program_outcome_determines_refusal_and_reverts(
    make_engine, marks, script, project, refusal, reverted
):
    admission = evaluate_submission(
        make_engine({"a": "", "b": script}, ["a", "b"], timeout=2 if script == "sleep 60" else 30)
    )
    assert admission.job.project == project
    if refusal is None:
        assert admission.refusal is None
    else:
        expected_code, expected_prefix = refusal
        assert admission.refusal.code == expected_code
        assert admission.refusal.text.startswith(expected_prefix)
    assert [line[-1] for line in marks.read_lines() if line.startswith("revert")] == list(reverted)


def test_edits_of_tasks_id_and_owner_are_dropped_and_noted(make_engine):
    script = (
        'sed -i \'s/CommandLine="x"/CommandLine="y"/; s/Id="7"/Id="8"/; s/Owner="/&x/\' "$1"; '
        + build_edit_command('Name="n"')
        + "; exit 1"
    )
    admission = evaluate_submission(make_engine({"a": script}, ["a"]))
    assert admission.job.name == "n"
    assert admission.job.id == 7
    assert admission.job.owner == CURRENT_USER
    assert admission.job.tasks == [Task("x")]
    assert "tasks" in admission.notes[0]


def test_chain_order_is_template_then_cluster_then_new_template(make_engine, marks):
    switch = 'sed -i \'s/JobTemplate="Old"/JobTemplate="New"/\' "$1"; exit 1'
    templates = {"Old": {"SubmissionFilters": "a,b"}, "New": {"SubmissionFilters": "b,d", "Project": "p"}}
    engine = make_engine({"a": switch, "b": "", "c": "", "d": ""}, ["c"], templates=templates)
    assert evaluate_submission(engine, template="Old", project="q").refusal.code == "template"
    assert marks.read_lines() == [*"abcd", *(f"revert {name}" for name in "dcba")]


def test_submission_batch_stops_at_a_job_with_another_template(make_engine):
    engine = make_engine(
        {"a": {"program": ["true"]}, "guard": "exit 2"}, ["a"], templates={"Guarded": {"SubmissionFilters": "guard"}}
    )
    batch = [
        SubmissionRequest(Job(owner=CURRENT_USER, template=template, tasks=[Task("x")]), 1)
        for template in ("Default", "Guarded")
    ]
    assert [admission.refusal for admission in engine.evaluate_submissions(batch)] == [None]


@pytest.mark.parametrize(
    ("access", "refusal"),
    [
        ({"users": [CURRENT_USER]}, None),
        ({"groups": ["no-such-group", grp.getgrgid(pwd.getpwnam(CURRENT_USER).pw_gid).gr_name]}, None),
        ({"users": ["other"], "groups": ["no-such-group"]}, "credentials"),
        ({"templates": {"default": {"users": [CURRENT_USER]}, "T": {"users": ["other"]}}}, None),
        ({"templates": {"Default": {"users": ["other"]}}}, "credentials"),
    ],
)
def test_credentials_are_checked_after_the_filters(make_engine, marks, access, refusal):
    admission = evaluate_submission(make_engine({"a": ""}, ["a"], templates={"T": {}}, access=access))
    assert (admission.refusal and admission.refusal.code, marks.read_lines()) == (
        refusal,
        ["a", "revert a"] if refusal else ["a"],
    )


def test_template_and_consistency_failures_revert_the_chain(make_engine, marks):
    engine = make_engine({"a": ""}, ["a"])
    assert "Did you mean Default" in evaluate_submission(engine, template="Defualt").refusal.text
    assert evaluate_submission(engine, tasks=[Task("x", depends_on=["y"])]).refusal.code == "invalid"
    assert marks.count("revert") == 2


def test_a_licence_that_no_filter_checks_is_noted(make_engine):
    engine = make_engine({"l": {"python": "licenses", "options": {"tokens": {"known": 1}}}}, activation=["l"])
    (note,) = evaluate_submission(engine, licenses={"Known": 1, "typo": 1}).notes
    assert "typo" in note


@pytest.mark.parametrize(
    ("script", "verdict", "responded", "later_calls"),
    [
        ("exit 0", "START", True, ["c"]),
        *(
            (f"exit {exit_code}", name, True, ["revert a"])
            for exit_code, name in enumerate(["BLOCK", "RESERVE", "HOLD", "FAIL"], 1)
        ),
        ("exit 5", "RESERVE", False, ["revert b", "revert a"]),
        ("sleep 60", "RESERVE", False, ["revert b", "revert a"]),
        ("kill -SEGV $$", "RESERVE", False, ["revert b", "revert a"]),
    ],
)
def test_activation_program_outcome_determines_verdict_and_reverts(
    make_engine, marks, script, verdict, responded, later_calls
):
    engine = make_engine(
        {"a": "", "b": script, "c": ""},
        activation=["c"],
        templates={"T": {"ActivationFilters": "a,b"}},
        timeout=2 if "sleep" in script else 30,
    )
    activation = evaluate_activation(engine, "T")
    assert activation.verdict.code.name == verdict
    assert activation.responded == responded
    assert marks.read_lines() == ["a", "b", *later_calls]


def test_activation_program_receives_five_arguments_and_can_set_hold_until(make_engine, marks):
    script = marks.build_write_command("$# $2 $3 $4 $5 $GRIDGATE_BACKFILL_ENABLED")
    engine = make_engine(
        {"a": script + "; " + build_edit_command('HoldUntil="2030-01-01T00:00:00Z"') + "; printf 'a\\033[1mb'; exit 3"},
        activation=["a"],
    )
    verdict = evaluate_activation(engine, scheduler_pass=3, position=2, backfill=True, resource_count=8).verdict
    assert marks.read_lines()[1] == "5 3 2 true 8 true"
    assert verdict.reason == "a [1mb"
    assert verdict.until == datetime(2030, 1, 1, tzinfo=UTC).timestamp()


def test_a_filter_that_is_not_enforced_is_recorded_and_lets_the_job_pass(make_engine):
    engine = make_engine({"a": {"program": ["sh", "-c", "exit 4"], "enforce": False}}, ["a"], ["a"])
    admission = evaluate_submission(engine)
    activation = evaluate_activation(engine)
    assert admission.refusal is None
    assert activation.verdict.code == 0
    assert [(call.result, call.enforced) for call in admission.calls + activation.calls] == [
        ("reject", False),
        ("fail", False),
    ]


def test_release_is_sent_only_to_filters_that_implement_it(make_engine, marks):
    engine = make_engine(
        {"a": "", "b": {"program": ["true"], "release": ["sh", "-c", marks.build_write_command("released $4")]}},
        activation=["a", "b"],
    )
    release_filters = evaluate_activation(engine).release_filters
    engine.release_resources([ReleaseRequest(Job(tasks=[Task("x")]), 1, resource_count=2)], release_filters)
    assert release_filters == ["b"]
    assert marks.read_lines() == ["a", "released 2"]


def test_batch_of_releases_ends_at_the_first_timeout(make_engine):
    release = ["sh", "-c", '! grep -q \'Name="hang"\' "$0" || sleep 60']
    engine = make_engine({"f": {"program": ["true"], "release": release}}, timeout=2)
    releases = [ReleaseRequest(make_job(name=name), evaluation_id=1) for name in ("", "hang", "hang", "")]
    calls_by_release = engine.release_resources(releases, ["f"])
    assert [call.result for (call,) in calls_by_release] == ["done", "timeout"]
