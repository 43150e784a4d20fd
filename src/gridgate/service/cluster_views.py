"""Builds the views of nodes, filters and the cluster's health from stored records."""

from collections import Counter
from datetime import UTC, datetime

from gridgate.model.views import FilterView, NodeView, Status
from gridgate.service.problem_views import get_node_reason, is_beat_running, list_problems, read_filter_failures
from gridgate.store.commands.cluster import GetPolicySummary, GetStatus
from gridgate.store.commands.filters import FilterMetrics, GetFilterMetrics
from gridgate.store.commands.nodes import ListNodes, NodesReply
from gridgate.store.connection import Store
from gridgate.store.schema.nodes import NodeRecord


def _build_node_view(node: NodeRecord, busy_cores: int, reserved_cores: int) -> NodeView:
    reason = get_node_reason(node)
    return NodeView(
        name=node.name,
        state=node.state,
        cores=node.cores,
        busy=busy_cores,
        reserved=reserved_cores,
        sockets=node.sockets,
        gpus=node.gpus,
        memory=node.memory,
        groups=node.groups,
        reason=reason.text if reason else None,
        reason_code=reason.code if reason else None,
        last_seen=datetime.fromtimestamp(node.last_seen, UTC),
    )


def _build_node_views(stored: NodesReply) -> list[NodeView]:
    busy_cores: Counter[str] = Counter()
    reserved_cores: Counter[str] = Counter()
    for allocation in stored.allocations:
        cores_by_node = reserved_cores if allocation.provisional else busy_cores
        cores_by_node[allocation.node] += allocation.cores
    nodes = sorted(stored.nodes, key=lambda node: node.name)
    return [_build_node_view(node, busy_cores[node.name], reserved_cores[node.name]) for node in nodes]


def list_nodes(store: Store) -> list[NodeView]:
    return _build_node_views(store.execute(ListNodes()))


def read_status(store: Store) -> Status:
    write_outage = store.find_write_outage()
    status = store.execute(GetStatus())
    stored_nodes = store.execute(ListNodes())
    nodes = _build_node_views(stored_nodes)
    problems = list_problems(store, status, sorted(stored_nodes.nodes, key=lambda node: node.name), write_outage)
    return Status(
        problems=[problem.text for problem in problems],
        problem_codes=[problem.code for problem in problems],
        problem_details=problems,
        control_workers=status.control_worker_count,
        beat=is_beat_running(status),
        nodes=dict(Counter(node.state for node in nodes)),
        cores=sum(node.cores for node in nodes if node.state != "unreachable"),
        busy=sum(node.busy for node in nodes),
        jobs=status.job_counts,
        waiting=status.reason_counts,
        starts=status.start_count,
        wait_seconds=status.wait_ms / 1000,
        policy=status.policy_digest,
    )


def list_filters(store: Store) -> list[FilterView]:
    policy_summary = store.execute(GetPolicySummary())
    failures = read_filter_failures(store)
    metrics_by_filter = store.execute(GetFilterMetrics([summary.name for summary in policy_summary.filters])).metrics
    views = []
    for summary in policy_summary.filters:
        metrics = metrics_by_filter.get(summary.name, FilterMetrics())
        call_count = sum(metrics.result_counts.values())
        view = FilterView(
            name=summary.name,
            kind="python" if summary.python else "program",
            enforce=summary.enforce,
            used_by=summary.used_by,
            calls=call_count,
            results=metrics.result_counts,
            timeouts=metrics.result_counts.get("timeout", 0),
            seconds=metrics.microseconds / 1e6,
            mean_ms=round(metrics.microseconds / 1000 / max(call_count, 1), 3),
            max_ms=metrics.max_microseconds / 1000,
            failing=failures.get(summary.name),
            notes=metrics.notes,
        )
        views.append(view)
    return views
