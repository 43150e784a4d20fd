"""Validates jobs.

`check_job` checks types and limits at submission. `check_consistency` checks the fields against each other, after the
job's template has been applied. Both raise `InvalidInput`.
"""

import posixpath
from collections import Counter
from collections.abc import Sequence

import msgspec

from gridgate.errors import InvalidInput
from gridgate.model import limits
from gridgate.model.codec import decode_job, encode
from gridgate.model.dependencies import build_dependency_graph
from gridgate.model.job import HIGHEST_PRIORITY, NODE_TASK_TYPES, Dialect, Job, Task, TaskType
from gridgate.model.substitution import has_placeholder
from gridgate.model.text import parse_exit_codes, quote_value

_NODE_SORT_KEYS = ("Memory", "-Memory", "Cores", "-Cores")
_SINGLETON_TASK_TYPES = (
    TaskType.START_STEP,
    TaskType.END_STEP,
    TaskType.NODE_PREP,
    TaskType.NODE_RELEASE,
    TaskType.SERVICE,
)
_MAX_NODE_SORT_KEYS = 2
_HOLD_YEARS = range(1971, 3000)
_MIN_RUNTIME_SECONDS = 0.001
_MAX_UTF8_BYTES_PER_CHARACTER = 4
_NON_NEGATIVE_FIELDS = (
    "min_cores_per_node",
    "max_cores_per_node",
    "min_node_memory",
    "max_node_memory",
    "process_memory",
    "tolerated_failures",
)


def _check_range(field: str, value: float | None, minimum: float, maximum: float = limits.MAX_NUMBER) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise InvalidInput(f"{field} is {value}, and must be from {minimum:g} to {maximum:,}.")


def _check_name_length(field: str, name: str) -> None:
    if len(name) > limits.MAX_NAME_LENGTH:
        raise InvalidInput(f"The {field} has {len(name):,} characters, and the limit is {limits.MAX_NAME_LENGTH}.")


def _check_byte_length(label: str, text: str) -> None:
    may_be_too_long = len(text) * _MAX_UTF8_BYTES_PER_CHARACTER > limits.MAX_COMMAND_BYTES
    if may_be_too_long and len(text.encode()) > limits.MAX_COMMAND_BYTES:
        raise InvalidInput(f"{label} is longer than the limit of {limits.MAX_COMMAND_BYTES:,} bytes. Put it in a file.")


def _check_common_fields(job_or_task: Job | Task) -> None:
    _check_name_length("name", job_or_task.name)
    if job_or_task.min_units not in (None, 1) or job_or_task.max_units is not None or job_or_task.runtime is not None:
        _check_range("min_units", job_or_task.min_units, 1)
        _check_range("max_units", job_or_task.max_units, 1)
        _check_range("runtime", job_or_task.runtime, _MIN_RUNTIME_SECONDS)
    if job_or_task.min_units and job_or_task.max_units and job_or_task.min_units > job_or_task.max_units:
        raise InvalidInput(f"The minimum size, {job_or_task.min_units}, is above the maximum, {job_or_task.max_units}.")
    if job_or_task.valid_exit_codes:
        _check_byte_length("The list of valid exit codes", job_or_task.valid_exit_codes)
        parse_exit_codes(job_or_task.valid_exit_codes)
    if job_or_task.env or job_or_task.properties:
        _check_variables_and_properties(job_or_task)


def _check_variables_and_properties(job_or_task: Job | Task) -> None:
    if max(len(job_or_task.env), len(job_or_task.properties)) > limits.MAX_LIST_LENGTH:
        raise InvalidInput(f"A job or task has at most {limits.MAX_LIST_LENGTH:,} variables, and as many properties.")
    for name, value in job_or_task.properties.items():
        _check_byte_length("The value of a property", name + value)
    for name, value in job_or_task.env.items():
        if not name or "=" in name:
            raise InvalidInput(f"{quote_value(name)} is not the name of an environment variable.")
        _check_byte_length("The value of a variable", name + value)


def _check_task(task: Task) -> None:
    if not task.command_line.strip():
        raise InvalidInput("The command line is empty.")
    _check_byte_length("The command line", task.command_line)
    _check_common_fields(task)
    if max(len(task.workdir), len(task.stdin), len(task.stdout), len(task.stderr)) > limits.MAX_PATH_LENGTH:
        raise InvalidInput(f"A path is longer than the limit of {limits.MAX_PATH_LENGTH:,} characters.")
    if task.group:
        _check_name_length("name of the task's group", task.group)
    _check_range("max_failures", task.max_failures, 1)
    has_one_value_source = (task.sweep is None) != (task.each is None)
    if (task.type == TaskType.SWEEP) != has_one_value_source or (task.sweep and task.each):
        raise InvalidInput("A sweep takes either a range or a list of items, and other tasks take neither.")
    if task.sweep is not None:
        for bound in (task.sweep.start, task.sweep.stop):
            _check_range("A bound of the sweep", bound, -limits.MAX_SWEEP_VALUE, limits.MAX_SWEEP_VALUE - 1)
    if not 1 <= task.subjob_count <= limits.MAX_SUBJOBS_PER_TASK:
        raise InvalidInput(
            f"The sweep has {task.subjob_count:,} subjobs, and must have 1 to {limits.MAX_SUBJOBS_PER_TASK:,}."
        )
    if task.each:
        _check_byte_length("An item", max(task.each, key=len))
    warning, error = task.warning_threshold, task.error_threshold
    _check_range("warning_threshold", warning, 0)
    _check_range("error_threshold", error, 0)
    if warning is not None and error is not None and warning > error:
        raise InvalidInput(f"The warning threshold, {warning}, is above the error threshold, {error}.")


def _check_output_files(task: Task, dialect: Dialect) -> None:
    """Check that the subjobs of a sweep do not all write to the same file."""
    for path in filter(None, (task.stdout, task.stderr)):
        full_path = posixpath.join(task.workdir, path)
        # Variables are expanded in the paths of job XML, and may differ between subjobs.
        has_variable = dialect != Dialect.UNIX and "$" in full_path
        if not (has_variable or has_placeholder(full_path, dialect) or full_path.startswith("/dev/")):
            raise InvalidInput(
                f"Each subjob of the sweep would overwrite {quote_value(path)}. "
                f"Put {'{}' if dialect == Dialect.UNIX else '*'} in the name, or append with >> in the command."
            )


def _check_types(job: Job) -> None:
    """Check field types by a JSON round trip, because a Struct's constructor does not validate them."""
    if not isinstance(job, Job):
        raise InvalidInput(f"Expected a Job, not {type(job).__name__}.")
    try:
        text = encode(job)
        if len(text) > limits.MAX_FILE_BYTES:
            raise InvalidInput(f"it takes {len(text):,} bytes, and the limit is {limits.MAX_FILE_BYTES:,}")
        decode_job(text)
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"The job cannot be stored: {error}.") from None
    # Remove escaped backslashes, so that a literal backslash followed by "u0000" does not match.
    if b"\\u0000" in text and b"\\u0000" in text.replace(b"\\\\", b""):
        raise InvalidInput("The job contains a NUL character, which is not allowed in a command, path or variable.")


def _check_task_groups(job: Job) -> None:
    groups = {*job.task_groups, *(child for children in job.task_groups.values() for child in children)}
    if len(groups) > limits.MAX_LIST_LENGTH:
        raise InvalidInput(f"A job names at most {limits.MAX_LIST_LENGTH:,} groups of tasks.")
    _check_name_length("name of a group of tasks", max(groups, key=len))


def _check_node_names(job: Job) -> None:
    task_names: set[str] = set()
    for task in job.tasks:
        if task.node_group or task.required_nodes:
            task_names.update((task.node_group, *task.required_nodes))
    if names := [*job.node_groups, *job.requested_nodes, *task_names]:
        size = len(encode(names))
        if size > limits.MAX_NODE_NAMES_BYTES:
            raise InvalidInput(
                f"The names of the job's nodes and node groups take {size:,} bytes, and the limit is "
                f"{limits.MAX_NODE_NAMES_BYTES:,}. Put the nodes in a group, and name that."
            )


def check_job(job: Job) -> None:
    _check_types(job)
    if not 1 <= len(job.tasks) <= limits.MAX_TASKS_PER_JOB:
        raise InvalidInput(f"The job has {len(job.tasks):,} tasks, and must have 1 to {limits.MAX_TASKS_PER_JOB:,}.")
    _check_common_fields(job)
    _check_name_length("project", job.project)
    _check_name_length("template's name", job.template)
    _check_range("priority", job.priority, 0, HIGHEST_PRIORITY)
    _check_range("retries", job.retries, 0, limits.MAX_RETRIES)
    for field in _NON_NEGATIVE_FIELDS:
        if value := getattr(job, field):
            _check_range(field, value, 0)
    if len(job.shell) > limits.MAX_PATH_LENGTH:
        raise InvalidInput(f"The shell is longer than the limit of {limits.MAX_PATH_LENGTH:,} characters.")
    if len(job.licenses) > limits.MAX_LICENSES_PER_JOB:
        raise InvalidInput(f"A job names at most {limits.MAX_LICENSES_PER_JOB:,} licences.")
    for name, count in job.licenses.items():
        _check_name_length("name of a licence", name)
        if not name or any(char in ":," or char.isspace() for char in name):
            raise InvalidInput(f"{quote_value(name)} is not the name of a licence.")
        _check_range(f"The count of {name}", count, 1)
    for parent in job.after:
        _check_range("The id of a parent job", parent, 1, limits.MAX_JOB_ID)
    max_length = max(len(job.after), len(job.node_groups), len(job.requested_nodes), len(job.task_groups))
    if max_length > limits.MAX_LIST_LENGTH:
        raise InvalidInput(f"A job names at most {limits.MAX_LIST_LENGTH:,} parents, nodes or groups.")
    if job.task_groups:
        _check_task_groups(job)
    _check_node_names(job)
    if job.order_by and (len(job.order_by) > _MAX_NODE_SORT_KEYS or not set(job.order_by) <= set(_NODE_SORT_KEYS)):
        raise InvalidInput(
            f"Nodes are ordered by one or two of {', '.join(_NODE_SORT_KEYS)}, not by {quote_value(job.order_by)}."
        )
    if job.hold_until and job.hold_until.year not in _HOLD_YEARS:
        raise InvalidInput(
            f"hold_until is in the year {job.hold_until.year}, and must be from {_HOLD_YEARS[0]} to {_HOLD_YEARS[-1]}."
        )

    subjob_count = 0
    for number, task in enumerate(job.tasks, 1):
        try:
            _check_task(task)
            if task.subjob_count > 1:
                _check_output_files(task, job.dialect)
        except InvalidInput as error:
            raise InvalidInput(f"Task {number}: {error}") from None
        subjob_count += task.subjob_count
    if subjob_count > limits.MAX_SUBJOBS_PER_JOB:
        raise InvalidInput(f"The job has {subjob_count:,} subjobs, and the limit is {limits.MAX_SUBJOBS_PER_JOB:,}.")


def _check_task_types(job: Job) -> None:
    type_counts = Counter(task.type for task in job.tasks)
    for task_type in _SINGLETON_TASK_TYPES:
        if type_counts[task_type] > 1:
            raise InvalidInput(f"The job has {type_counts[task_type]} tasks of type {task_type}, and may have one.")
    main_task_count = len(job.tasks) - sum(type_counts[task_type] for task_type in NODE_TASK_TYPES)
    if type_counts[TaskType.SERVICE] and main_task_count > 1:
        raise InvalidInput("A Service task shares its job with NodePrep and NodeRelease tasks only.")
    if not main_task_count and not job.run_until_canceled:
        raise InvalidInput("The job has only NodePrep and NodeRelease tasks. Add another, or set RunUntilCanceled.")


def check_consistency(job: Job) -> None:
    if len(job.tasks) > 1 or job.tasks[0].type in NODE_TASK_TYPES:
        _check_task_types(job)
    for number, task in enumerate(job.tasks, 1):
        if job.max_units and task.min_units > job.max_units:
            raise InvalidInput(f"Task {number} needs {task.min_units} units, and the job may have {job.max_units}.")
        if job.runtime and task.runtime and task.runtime > job.runtime:
            raise InvalidInput(
                f"Task {number} may run for {task.runtime:g} s, which is longer than its job's {job.runtime:g} s."
            )
        if job.requested_nodes and (unrequested_nodes := set(task.required_nodes) - set(job.requested_nodes)):
            raise InvalidInput(
                f"Task {number} requires node {quote_value(min(unrequested_nodes))}, which its job does not request."
            )
    build_dependency_graph(job)


def check_key(key: object) -> None:
    if not isinstance(key, str) or not 0 < len(key) <= limits.MAX_KEY_LENGTH or not key.isprintable():
        raise InvalidInput(f"A key must be 1 to {limits.MAX_KEY_LENGTH} printable characters.")


def check_jobs(jobs: Sequence[Job], keys: Sequence[str | None]) -> None:
    if len(keys) != len(jobs):
        raise InvalidInput(f"There are {len(jobs)} jobs and {len(keys)} keys. Give one key, or None, for each job.")
    for number, (job, key) in enumerate(zip(jobs, keys, strict=True), 1):
        try:
            check_job(job)
            if key is not None:
                check_key(key)
        except InvalidInput as error:
            if len(jobs) == 1:
                raise
            raise InvalidInput(f"Job {number} of {len(jobs)}: {error} None was stored.") from None
