"""Builds the dependency graph of a job's tasks, from `Task.depends_on` and `Job.task_groups`.

A dependency between two sets of tasks goes through a barrier: an extra vertex that completes when all its parents have.
The number of edges is then the sum of the sets' sizes, not their product.
"""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from gridgate.errors import InvalidInput
from gridgate.model.job import Job, TaskType
from gridgate.model.limits import MAX_DEPENDENCIES_PER_JOB
from gridgate.model.text import format_suggestion, quote_value

_DEPENDENT_TASK_TYPES = (TaskType.BASIC, TaskType.SWEEP)
_MAX_CYCLE_LENGTH_SHOWN = 10


class _Graph:
    """Adjacency lists. The vertices are the task indexes, followed by the barriers."""

    def __init__(self, job: Job) -> None:
        self.children: list[list[int]] = [[] for _ in job.tasks]
        self._labels = [
            f"task {quote_value(task.name) if task.name else number}" for number, task in enumerate(job.tasks, 1)
        ]

    def add_barrier(self, parents: list[int], label: str = "") -> int:
        """Add a vertex that depends on `parents`, and return its index."""
        barrier = len(self.children)
        for parent in parents:
            self.children[parent].append(barrier)
        self.children.append([])
        self._labels.append(label)
        return barrier

    def check_for_cycles(self) -> None:
        try:
            TopologicalSorter(dict(enumerate(self.children))).prepare()
        except CycleError as error:
            cycle = [self._labels[vertex] for vertex in error.args[1] if self._labels[vertex]]
            if len(cycle) > _MAX_CYCLE_LENGTH_SHOWN:
                cycle[_MAX_CYCLE_LENGTH_SHOWN - 1 :] = ["..."]
            raise InvalidInput(f"The dependencies form a cycle: {' waits for '.join(cycle)}.") from None


def _add_name_edges(job: Job, graph: _Graph, task_indexes: list[int]) -> None:
    indexes_by_name = defaultdict(list)
    for index in task_indexes:
        if job.tasks[index].name:
            indexes_by_name[job.tasks[index].name].append(index)
    vertex_by_name: dict[str, int] = {}
    dependents_by_parents = defaultdict(list)
    for index, task in enumerate(job.tasks):
        if task.depends_on and task.type not in _DEPENDENT_TASK_TYPES:
            raise InvalidInput(f"Task {index + 1} is of type {task.type}, which cannot depend on other tasks.")
        names = dict.fromkeys(task.depends_on)
        for name in names:
            if name not in indexes_by_name:
                raise InvalidInput(
                    f"Task {index + 1} depends on {quote_value(name)}, but no Basic or sweep task has that name."
                    + format_suggestion(name, indexes_by_name)
                )
            if name not in vertex_by_name:
                parents = indexes_by_name[name]
                vertex_by_name[name] = parents[0] if len(parents) == 1 else graph.add_barrier(parents)
        dependents_by_parents[frozenset(vertex_by_name[name] for name in names)].append(index)
    for parent_set, dependents in dependents_by_parents.items():
        parents = sorted(parent_set)
        if len(parents) * len(dependents) > 2 * (len(parents) + len(dependents)):
            parents = [graph.add_barrier(parents)]
        for parent in parents:
            graph.children[parent] += dependents


def _add_group_edges(job: Job, graph: _Graph, task_indexes: list[int]) -> None:
    groups = [*job.task_groups, *(child for children in job.task_groups.values() for child in children)]
    root_group = groups[0]
    members: dict[str, list[int]] = {group: [] for group in groups}
    for index in task_indexes:
        group = job.tasks[index].group
        members[group if group in members else root_group].append(index)
    entry_barriers, exit_barriers = {}, {}
    for group, indexes in members.items():
        entry_barriers[group] = graph.add_barrier([], f"group {quote_value(group)}")
        graph.children[entry_barriers[group]] += indexes
        exit_barriers[group] = graph.add_barrier(indexes or [entry_barriers[group]])
    for group, children in job.task_groups.items():
        graph.children[exit_barriers[group]] += [entry_barriers[child] for child in dict.fromkeys(children)]


def build_dependency_graph(job: Job) -> list[list[int]]:
    """Return the children of each vertex: first the tasks, then the barriers.

    Only Basic and sweep tasks have edges. Raise `InvalidInput` for an unknown task name, a cycle or too many edges.
    """
    if not job.task_groups and not any(task.depends_on for task in job.tasks):
        return [[] for _ in job.tasks]
    graph = _Graph(job)
    task_indexes = [index for index, task in enumerate(job.tasks) if task.type in _DEPENDENT_TASK_TYPES]
    _add_name_edges(job, graph, task_indexes)
    if job.task_groups:
        _add_group_edges(job, graph, task_indexes)
    if (edge_count := sum(map(len, graph.children))) > MAX_DEPENDENCIES_PER_JOB:
        raise InvalidInput(
            f"The tasks have {edge_count:,} dependencies, and the limit is {MAX_DEPENDENCIES_PER_JOB:,}. "
            "Give one name to tasks that others wait for together, and depend on that name."
        )
    graph.check_for_cycles()
    return graph.children
