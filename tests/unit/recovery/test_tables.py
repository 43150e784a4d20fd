import pytest

from gridgate.model.states import JobState
from gridgate.recovery.actions import (
    Evidence,
    RecoveryAction,
    get_missing_record_evidence,
    get_step_recovery_action,
    get_subjob_recovery_action,
)
from gridgate.recovery.rerun import RerunFacts, decide_rerun_action

POLICIES = ("always", "never", "proven")


@pytest.mark.parametrize(
    ("evidence", "expected_actions"),
    [
        (Evidence.RETURNED, "REQUEUE REQUEUE REQUEUE"),
        (Evidence.NEVER_STARTED, "DECLARE_DEAD DECLARE_DEAD REQUEUE"),
        (Evidence.NO_RECORD, "DECLARE_DEAD DECLARE_DEAD DECLARE_DEAD"),
        (Evidence.DEAD, "DECLARE_DEAD KEEP_RUNNING DECLARE_DEAD"),
        (Evidence.NO_PROOF, "DECLARE_DEAD KEEP_RUNNING KEEP_UNKNOWN"),
    ],
)
def test_action_for_a_subjob_after_the_loss_of_its_shim(evidence, expected_actions):
    assert [get_subjob_recovery_action(evidence, policy) for policy in POLICIES] == [
        RecoveryAction[name] for name in expected_actions.split()
    ]


@pytest.mark.parametrize(
    ("evidence", "expected_actions"),
    [
        (Evidence.RETURNED, "REQUEUE REQUEUE REQUEUE"),
        (Evidence.NEVER_STARTED, "DECLARE_DEAD KEEP_UNKNOWN REQUEUE"),
        (Evidence.NO_RECORD, "DECLARE_DEAD KEEP_UNKNOWN DECLARE_DEAD"),
        (Evidence.DEAD, "DECLARE_DEAD KEEP_UNKNOWN DECLARE_DEAD"),
        (Evidence.NO_PROOF, "DECLARE_DEAD KEEP_UNKNOWN KEEP_UNKNOWN"),
    ],
)
def test_action_for_an_interrupted_step(evidence, expected_actions):
    assert [get_step_recovery_action(evidence, policy) for policy in POLICIES] == [
        RecoveryAction[name] for name in expected_actions.split()
    ]


@pytest.mark.parametrize(
    ("same_spool", "same_boot", "evidence"),
    [
        (True, True, Evidence.RETURNED),
        (True, False, Evidence.NO_RECORD),
        (False, True, Evidence.NO_PROOF),
        (False, False, Evidence.NO_PROOF),
    ],
)
def test_missing_record_is_evidence_only_on_the_same_boot_and_spool(same_spool, same_boot, evidence):
    assert get_missing_record_evidence(same_spool=same_spool, records_complete=same_boot) == evidence


@pytest.mark.parametrize(
    ("state", "facts", "expected_action"),
    [
        ("Finished", "reported", "nothing_marked"),
        ("Finished", "reported marked", "rerun_marked"),
        ("Finished", "reported has_end_step", "rerun_all"),
        ("Finished", "reported has_end_step marked", "rerun_marked"),
        ("Finished", "", "report"),
        ("Finished", "has_end_step", "report"),
        ("Finished", "marked", "rerun_marked"),
        ("Finished", "everything", "rerun_all"),
        ("Failed", "marked", "rerun_marked"),
        ("Failed", "reported marked", "rerun_marked"),
        ("Failed", "", "nothing_marked"),
        ("Canceled", "marked", "rerun_marked"),
        ("Running", "", "monitor"),
        ("Running", "everything", "monitor"),
        ("Queued", "", "monitor"),
        ("Running", "other_waiter", "watch_live"),
        ("Running", "saw_other_waiter", "monitor"),
        ("Failed", "other_waiter marked", "watch_live"),
        ("Failed", "saw_other_waiter reported marked", "watch_live"),
        ("Failed", "saw_other_waiter marked", "rerun_marked"),
        ("Failed", "may_be_running marked", "monitor"),
        ("Failed", "may_be_running marked everything", "monitor"),
        ("Failed", "may_be_running other_waiter", "watch_live"),
    ],
)
def test_rerun_action(state, facts, expected_action):
    assert (
        decide_rerun_action(RerunFacts(state=JobState(state), **dict.fromkeys(facts.split(), True))) == expected_action
    )
