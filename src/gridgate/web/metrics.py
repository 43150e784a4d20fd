"""Prometheus metrics. All come from Redis, so every web server reports the same values."""

from collections.abc import Iterator, Mapping

from litestar import Response, get
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from gridgate.model.views import FilterView, NodeView, ProblemView, Status
from gridgate.service.interface import Service
from gridgate.web.authentication import CallerService


def _build_gauge(name: str, description: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"gridgate_{name}", description, labels=[label])
    for label_value, value in values.items():
        gauge.add_metric([label_value], value)
    return gauge


def _collect_status_metrics(status: Status) -> Iterator[Metric]:
    yield _build_gauge("jobs", "Stored jobs", "state", {str(state): count for state, count in status.jobs.items()})
    yield _build_gauge("queue_depth", "Queued jobs by reason code", "reason", {"resources": 0} | status.waiting)
    yield SummaryMetricFamily("gridgate_wait_seconds", "From submission to start", status.starts, status.wait_seconds)
    yield GaugeMetricFamily("gridgate_control_workers", "Control workers alive", status.control_workers)
    yield GaugeMetricFamily("gridgate_problems", "Problems that `gridgate status` reports", len(status.problems))
    yield from _collect_problem_metrics(status.problem_details)


def _collect_problem_metrics(problems: list[ProblemView]) -> Iterator[Metric]:
    labels = ["code", "subject"]
    start_times = GaugeMetricFamily("gridgate_problem_start_time_seconds", "Unix time at which it began", labels=labels)
    job_counts = GaugeMetricFamily("gridgate_problem_jobs", "Jobs that the problem affects", labels=labels)
    for problem in problems:
        start_times.add_metric([problem.code, problem.subject], problem.since.timestamp())
        job_counts.add_metric([problem.code, problem.subject], problem.job_count)
    yield start_times
    yield job_counts


def _collect_node_metrics(nodes: list[NodeView]) -> Iterator[Metric]:
    online = {node.name: node.state == "online" for node in nodes}
    heartbeat_times = {node.name: node.last_seen.timestamp() for node in nodes}
    yield _build_gauge("node_up", "1 if the node accepts work", "node", online)
    yield _build_gauge("node_last_seen_seconds", "Time of the last heartbeat", "node", heartbeat_times)
    yield _build_gauge("cores", "Cores", "node", {node.name: node.cores for node in nodes})
    yield _build_gauge("cores_busy", "Cores of running jobs", "node", {node.name: node.busy for node in nodes})
    yield _build_gauge("cores_reserved", "Cores of queued jobs", "node", {node.name: node.reserved for node in nodes})


def _collect_filter_metrics(filters: list[FilterView]) -> Iterator[Metric]:
    failing = {view.name: bool(view.failing) for view in filters}
    yield _build_gauge("filter_failing", "1 if calls to the filter fail", "filter", failing)
    latency = SummaryMetricFamily("gridgate_filter_seconds", "Duration of calls", labels=["filter"])
    verdicts = CounterMetricFamily("gridgate_filter_verdicts", "Calls by result", labels=["filter", "result"])
    for view in filters:
        latency.add_metric([view.name], view.calls, view.seconds)
        for result, count in view.results.items():
            verdicts.add_metric([view.name, result], count)
    yield latency
    yield verdicts


class _ClusterCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        yield from _collect_status_metrics(self._service.status())
        yield from _collect_node_metrics(self._service.nodes())
        yield from _collect_filter_metrics(self._service.filters())


@get("/metrics", sync_to_thread=True, media_type="text/plain")
def get_metrics(service: CallerService) -> Response[bytes]:
    return Response(generate_latest(_ClusterCollector(service)), headers={"Content-Type": CONTENT_TYPE_LATEST})
