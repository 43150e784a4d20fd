"""Decides what `rerun` does about a job's current run."""

from typing import Literal

from msgspec import Struct

from gridgate.model.states import JobState

RerunAction = Literal["monitor", "watch_live", "report", "nothing_marked", "rerun_marked", "rerun_all"]


class RerunFacts(Struct, kw_only=True):
    state: JobState
    may_be_running: bool = False
    """The job has ended with a subjob that is UNKNOWN and not cleared."""
    other_waiter: bool = False
    """Another `run` or `rerun` command holds the run's lease."""
    reported: bool = False
    """A waiter has reported the end of this run."""
    saw_other_waiter: bool = False
    """An earlier check by this `rerun` found another waiter."""
    marked: bool = False
    """Subjobs are marked, explicitly or by `rerun.states`."""
    has_end_step: bool = False
    everything: bool = False
    """The caller requests all subjobs."""


def decide_rerun_action(facts: RerunFacts) -> RerunAction:
    has_ended = facts.state.ended and not facts.may_be_running
    if facts.other_waiter or (has_ended and facts.saw_other_waiter and facts.reported):
        return "watch_live"
    if not has_ended:
        return "monitor"
    if facts.everything:
        return "rerun_all"
    if facts.marked:
        return "rerun_marked"
    if facts.state != JobState.FINISHED:
        return "nothing_marked"
    if not facts.reported:
        return "report"
    return "rerun_all" if facts.has_end_step else "nothing_marked"
