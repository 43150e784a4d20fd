"""Builds the problems that `gridgate status` reports. docs/monitoring.md lists their codes."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from gridgate.errors import Unavailable
from gridgate.model.views import ProblemView, Reason
from gridgate.store.commands.cluster import StatusReply
from gridgate.store.commands.problems import AffectedJobs, GetProblems, ProblemsReply
from gridgate.store.connection import Store
from gridgate.store.schema.nodes import NodeRecord
from gridgate.store.schema.problems import ProblemRecord

_BEAT_TIMEOUT = 5
_DRAINED_CODE = "node-drained"
_FILTER_FAILURE_CODES = (
    "filter-unresponsive",
    "filter-fails-on-jobs",
    "filter-cleanup-failing",
    "submission-filter-failing",
)


def is_beat_running(status: StatusReply) -> bool:
    return status.seconds_since_monitored is not None and status.seconds_since_monitored < _BEAT_TIMEOUT


def get_node_reason(node: NodeRecord) -> Reason | None:
    """Return why `node` accepts no work, or None if it does."""
    if node.state == "unreachable":
        if node.drained_by:
            return Reason(_DRAINED_CODE, f"Drained by {node.drained_by}, and unresponsive.")
        return Reason("node-unreachable", "It is unresponsive.")
    if node.heartbeat_late:
        return Reason("node-heartbeat-late", "Its heartbeat is late.")
    if node.needs_replay:
        text = "Redis is empty, or older than the node's status files. Run `gridgate recover`."
        return Reason("node-needs-replay", text)
    if node.fault:
        return Reason("node-fault", f"Drained after a fault: {node.fault}")
    if node.drained_by:
        return Reason(_DRAINED_CODE, f"Drained by {node.drained_by}.")
    if node.launch_retry_time and node.launch_failures:
        job_ids = ", ".join(str(job.id) for job in node.launch_failures.jobs)
        text = f"Drained because it could not launch jobs {job_ids}. Check its file systems and accounts."
        return Reason("node-launches-failing", text)
    return None


def _build_view(code: str, text: str, since: float, jobs: AffectedJobs, subject: str = "") -> ProblemView:
    start_time = datetime.fromtimestamp(since, UTC)
    return ProblemView(
        code=code, subject=subject, text=text, since=start_time, job_count=jobs.count, job_ids=jobs.first_ids
    )


def _find_control_problems(status: StatusReply, stored: ProblemsReply) -> Iterator[ProblemView]:
    last_active = max(stored.last_monitored or 0, stored.control_alive_since or 0)
    if not status.control_worker_count:
        since = max(last_active, stored.last_lease_expiry or 0) or stored.waiting_since or stored.redis_started
        yield _build_view("no-control-worker", "No control worker is alive.", since, stored.waiting_jobs)
    elif not is_beat_running(status) and status.control_uptime_seconds > _BEAT_TIMEOUT:
        text = "Beat is not running, so holds do not end and unresponsive nodes are not detected."
        yield _build_view("no-beat", text, last_active, stored.overdue_jobs)


def _find_node_problems(nodes: Sequence[NodeRecord], stored: ProblemsReply) -> Iterator[ProblemView]:
    if not nodes:
        since = stored.waiting_since or stored.control_alive_since or stored.redis_started
        yield _build_view("no-nodes", "No node has joined.", since, stored.waiting_jobs)
    elif stored.startable_jobs.count and all(node.state != "online" for node in nodes):
        since = max(stored.startable_since or 0, *(node.state_since or node.last_seen for node in nodes))
        yield _build_view("no-online-node", "Jobs wait, and no node accepts work.", since, stored.startable_jobs)
    for node in nodes:
        reason = get_node_reason(node)
        since = node.last_seen if node.unreachable or node.heartbeat_late else node.state_since or node.last_seen
        if reason is None or reason.code == _DRAINED_CODE:
            if node.unreachable or node.name not in stored.stalled_nodes:
                continue
            reason = Reason("node-stalled", "It sends heartbeats, but does not fetch its work. See its worker's log.")
            since = stored.stalled_nodes[node.name]
        # No subjob starts on any node while one needs a replay.
        jobs = stored.unfinished_jobs if node.needs_replay else stored.jobs_by_node.get(node.name, AffectedJobs())
        yield _build_view(reason.code, f"Node {node.name}: {reason.text}", since, jobs, node.name)


def _is_caused_by_missing_role(record: ProblemRecord, status: StatusReply) -> bool:
    """Return whether `record` only repeats `no-control-worker` or `no-beat`."""
    if record.code != "stage-stalled":
        return False
    return not status.control_worker_count or (record.subject == "schedule" and not is_beat_running(status))


def list_problems(
    store: Store, status: StatusReply, nodes: Sequence[NodeRecord], write_outage: Unavailable | None
) -> list[ProblemView]:
    stored = store.execute(GetProblems())
    problems = [*_find_control_problems(status, stored), *_find_node_problems(nodes, stored)]
    if write_outage and write_outage.code:
        # The outage itself cannot be recorded, but it stops the monitor's writes.
        since = stored.last_monitored or stored.now
        problems.insert(0, _build_view(write_outage.code, str(write_outage), since, stored.unfinished_jobs))
    if status.unconfirmed_nodes:
        text = f"Redis has restarted. No subjob starts until {', '.join(status.unconfirmed_nodes)} confirms its data."
        problems.append(_build_view("redis-unconfirmed", text, stored.redis_started, stored.unfinished_jobs))
    for entry in sorted(stored.problems, key=lambda entry: (entry.record.code, entry.record.subject)):
        record = entry.record
        if not _is_caused_by_missing_role(record, status):
            problems.append(_build_view(record.code, record.text, record.since, entry.jobs, record.subject))
    return problems


def read_filter_failures(store: Store) -> dict[str, str]:
    """Return the text of a problem for each filter whose calls fail."""
    records = (entry.record for entry in store.execute(GetProblems()).problems)
    return {record.subject: record.text for record in records if record.code in _FILTER_FAILURE_CODES}
