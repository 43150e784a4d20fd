"""Decides the state of an assigned subjob that has no result, from what its node can prove about it."""

from enum import Enum, auto

from gridgate.settings import RerunPolicy


class Evidence(Enum):
    RETURNED = auto()
    """The running shim will never start it: the assignment was cut short, or never arrived."""
    NEVER_STARTED = auto()
    """It was waiting when its shim died, and the status file is complete."""
    NO_RECORD = auto()
    """A reboot may have lost the record of its start, and has certainly ended it."""
    DEAD = auto()
    """It started, its exit code is lost, and none of its processes is left."""
    NO_PROOF = auto()
    """The status files are gone, so it may still be running."""


class RecoveryAction(Enum):
    REQUEUE = auto()
    """It is NOEXEC, and pending again if its job is still running."""
    DECLARE_DEAD = auto()
    """It is UNKNOWN, and counts as dead."""
    KEEP_UNKNOWN = auto()
    """It is UNKNOWN until `recover`."""
    KEEP_RUNNING = auto()
    """It is RUNNING until `recover`."""


_REQUEUE, _DECLARE_DEAD = RecoveryAction.REQUEUE, RecoveryAction.DECLARE_DEAD
_KEEP_UNKNOWN, _KEEP_RUNNING = RecoveryAction.KEEP_UNKNOWN, RecoveryAction.KEEP_RUNNING

type _ActionTable = frozendict[Evidence, dict[RerunPolicy, RecoveryAction]]

_SUBJOB_ACTIONS: _ActionTable = frozendict(
    {
        Evidence.RETURNED: {"always": _REQUEUE, "never": _REQUEUE, "proven": _REQUEUE},
        Evidence.NEVER_STARTED: {"always": _DECLARE_DEAD, "never": _DECLARE_DEAD, "proven": _REQUEUE},
        Evidence.NO_RECORD: {"always": _DECLARE_DEAD, "never": _DECLARE_DEAD, "proven": _DECLARE_DEAD},
        Evidence.DEAD: {"always": _DECLARE_DEAD, "never": _KEEP_RUNNING, "proven": _DECLARE_DEAD},
        Evidence.NO_PROOF: {"always": _DECLARE_DEAD, "never": _KEEP_RUNNING, "proven": _KEEP_UNKNOWN},
    }
)
_STEP_ACTIONS: _ActionTable = frozendict(
    {
        Evidence.RETURNED: {"always": _REQUEUE, "never": _REQUEUE, "proven": _REQUEUE},
        Evidence.NEVER_STARTED: {"always": _DECLARE_DEAD, "never": _KEEP_UNKNOWN, "proven": _REQUEUE},
        Evidence.NO_RECORD: {"always": _DECLARE_DEAD, "never": _KEEP_UNKNOWN, "proven": _DECLARE_DEAD},
        Evidence.DEAD: {"always": _DECLARE_DEAD, "never": _KEEP_UNKNOWN, "proven": _DECLARE_DEAD},
        Evidence.NO_PROOF: {"always": _DECLARE_DEAD, "never": _KEEP_UNKNOWN, "proven": _KEEP_UNKNOWN},
    }
)


def get_subjob_recovery_action(evidence: Evidence, node_failure_rerun: RerunPolicy) -> RecoveryAction:
    return _SUBJOB_ACTIONS[evidence][node_failure_rerun]


def get_step_recovery_action(evidence: Evidence, forced_rerun: RerunPolicy) -> RecoveryAction:
    return _STEP_ACTIONS[evidence][forced_rerun]


def get_missing_record_evidence(*, same_spool: bool, records_complete: bool) -> Evidence:
    """Return what it proves that the shim has no record of an assignment. A reboot or expiry may have lost records."""
    if not same_spool:
        # With another spool, a different boot id may also be another machine's, so it proves no reboot.
        return Evidence.NO_PROOF
    return Evidence.RETURNED if records_complete else Evidence.NO_RECORD
