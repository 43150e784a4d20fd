"""The attributes of the Job and Task elements: each one's field, parser and formatter, and which are ignored."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from gridgate.errors import InvalidInput
from gridgate.model.job_constants import DEFAULT_TEMPLATE, Dialect, GroupOperator, TaskType, Unit
from gridgate.model.limits import MAX_NUMBER, MAX_SWEEP_VALUE
from gridgate.model.text import (
    format_licenses,
    format_priority,
    parse_exit_codes,
    parse_licenses,
    parse_priority,
    parse_time,
    quote_value,
    split_list,
)
from gridgate.model.xml_document import parse_boolean, parse_enum, parse_integer

_EPOCH_YEAR = 1970


class Attribute(NamedTuple):
    field: str
    parse: Callable[[str], Any] = str
    format: Callable[[Any], str] = str


def _parse_seconds(text: str) -> float | None:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", text.strip()):
        raise InvalidInput(f"{quote_value(text)} is not a number of seconds.")
    return None if float(text) in (0, MAX_NUMBER) else float(text)


def _parse_legacy_runtime(text: str) -> float | None:
    if text.strip().lower() == "infinite":
        return None
    if not re.fullmatch(r"([0-9]{1,5}:){0,2}[0-9]{1,7}", text.strip()):
        raise InvalidInput(f"{quote_value(text)} is neither [[days:]hours:]minutes nor Infinite.")
    counts = map(int, reversed(text.split(":")))
    return sum(count * seconds for count, seconds in zip(counts, (60, 3600, 86400), strict=False)) or None


def _validate_exit_codes(text: str) -> str:
    parse_exit_codes(text)
    return text.strip()


def _parse_hold_time(text: str) -> datetime | None:
    time = parse_time(text, naive_is_utc=True) if text.strip() else None
    # .NET writes an unset time as the year 1.
    return time if time and time.year > _EPOCH_YEAR else None


def _parse_order_by(text: str) -> list[str]:
    return [entry.lower().replace("memory", "Memory").replace("cores", "Cores") for entry in split_list(text)]


def _define_boolean(field: str) -> Attribute:
    return Attribute(field, parse_boolean, lambda value: str(value).lower())


def _define_integer(field: str, max_magnitude: int = MAX_NUMBER) -> Attribute:
    return Attribute(field, partial(parse_integer, max_magnitude=max_magnitude))


def _define_list(field: str) -> Attribute:
    return Attribute(field, split_list, ",".join)


def _index_by_lowercase_name(attributes: Mapping[str, Attribute]) -> Mapping[str, tuple[str, Attribute]]:
    return frozendict({name.lower(): (name, attribute) for name, attribute in attributes.items()})


_RUNTIME = Attribute("runtime", _parse_seconds, lambda value: f"{value:f}".rstrip("0").rstrip("."))
JOB_ATTRIBUTES = frozendict(
    {
        "Name": Attribute("name"),
        "Project": Attribute("project"),
        "JobTemplate": Attribute("template", lambda text: text.strip() or DEFAULT_TEMPLATE),
        "Priority": Attribute("priority", parse_priority, format_priority),
        "UnitType": Attribute("unit", partial(parse_enum, Unit)),
        "RuntimeSeconds": _RUNTIME,
        "IsExclusive": _define_boolean("exclusive"),
        "SingleNode": _define_boolean("single_node"),
        "RunUntilCanceled": _define_boolean("run_until_canceled"),
        "FailOnTaskFailure": _define_boolean("fail_on_task_failure"),
        "FailDependentTasks": _define_boolean("fail_dependent_tasks"),
        "Preemptable": _define_boolean("preemptable"),
        "TaskExecutionFailureRetryLimit": _define_integer("retries"),
        "ToleratedFailures": _define_integer("tolerated_failures"),
        "JobValidExitCodes": Attribute("valid_exit_codes", _validate_exit_codes),
        "SoftwareLicense": Attribute("licenses", parse_licenses, format_licenses),
        "NodeGroups": _define_list("node_groups"),
        "NodeGroupOp": Attribute("group_operator", partial(parse_enum, GroupOperator)),
        "RequestedNodes": _define_list("requested_nodes"),
        "MinCoresPerNode": _define_integer("min_cores_per_node"),
        "MaxCoresPerNode": _define_integer("max_cores_per_node"),
        "MinMemory": _define_integer("min_node_memory"),
        "MaxMemory": _define_integer("max_node_memory"),
        "EstimatedProcessMemory": _define_integer("process_memory"),
        "OrderBy": Attribute("order_by", _parse_order_by, ",".join),
        "HoldUntil": Attribute(
            "hold_until", _parse_hold_time, lambda time: time.astimezone(UTC).isoformat().replace("+00:00", "Z")
        ),
        "ParentJobIds": Attribute(
            "after", lambda text: list(map(parse_integer, split_list(text))), lambda ids: ",".join(map(str, ids))
        ),
        "Shell": Attribute("shell", str.strip),
        "Dialect": Attribute("dialect", partial(parse_enum, Dialect)),
    }
)
TASK_ATTRIBUTES = frozendict(
    {
        "Name": Attribute("name"),
        "CommandLine": Attribute("command_line"),
        "Type": Attribute("type", partial(parse_enum, TaskType)),
        "RuntimeSeconds": _RUNTIME,
        "IsExclusive": _define_boolean("exclusive"),
        "IsRerunnable": _define_boolean("rerunnable"),
        "WorkDirectory": Attribute("workdir"),
        "StdInFilePath": Attribute("stdin"),
        "StdOutFilePath": Attribute("stdout"),
        "StdErrFilePath": Attribute("stderr"),
        "RequiredNodes": _define_list("required_nodes"),
        "RequestedNodeGroup": Attribute("node_group", str.strip),
        "DependsOn": _define_list("depends_on"),
        "GroupId": Attribute("group", str.strip),
        "TaskValidExitCodes": Attribute("valid_exit_codes", _validate_exit_codes),
        "WarningThreshold": _define_integer("warning_threshold"),
        "ErrorThreshold": _define_integer("error_threshold"),
        "FailJobOnFailureCount": _define_integer("max_failures"),
    }
)

SIZE_ATTRIBUTES = frozendict({f"{bound}{unit}s": unit for unit in Unit for bound in ("Min", "Max")})

# The reader also accepts the following. It converts those whose `field` is not a field of Job or Task.
_COMMON_INPUT_ATTRIBUTES = frozendict(
    {
        **{name: _define_integer(name) for name in SIZE_ATTRIBUTES},
        "MinimumNumberOfProcessors": _define_integer("MinCores"),
        "MaximumNumberOfProcessors": _define_integer("MaxCores"),
        "Runtime": Attribute("runtime", _parse_legacy_runtime),
    }
)
READABLE_JOB_ATTRIBUTES = _index_by_lowercase_name(
    JOB_ATTRIBUTES
    | _COMMON_INPUT_ATTRIBUTES
    | {
        "AutoCalculateMin": _define_boolean("auto_min"),
        "AutoCalculateMax": _define_boolean("auto_max"),
        "DefaultUnitType": _define_boolean("default_unit"),
    }
)
READABLE_TASK_ATTRIBUTES = _index_by_lowercase_name(
    TASK_ATTRIBUTES
    | _COMMON_INPUT_ATTRIBUTES
    | {
        "Depend": TASK_ATTRIBUTES["DependsOn"],
        "Stdin": TASK_ATTRIBUTES["StdInFilePath"],
        "Stdout": TASK_ATTRIBUTES["StdOutFilePath"],
        "Stderr": TASK_ATTRIBUTES["StdErrFilePath"],
        "StartValue": _define_integer("start", MAX_SWEEP_VALUE),
        "EndValue": _define_integer("end", MAX_SWEEP_VALUE),
        "IncrementValue": _define_integer("step", MAX_SWEEP_VALUE),
        "IsParametric": _define_boolean("parametric"),
        "FailJobOnFailure": _define_boolean("fail_job"),
    }
)

IGNORED_ATTRIBUTES = frozenset(
    """version id niceid instanceid parentjobid state previousstate owner username user submittedby jobtype unittype
    submittime createtime starttime endtime changetime expandedpriority progress progressmessage targetresourcecount
    requeuecount autorequeuecount pendingreason failurereason requestcancel errorcode errormessage errorparams exitcode
    output allocatednodes allocatedcoreids executionfailureretrycount isbackfill hasruntime""".split()  # noqa: SIM905
)
"""Status information in HPC Pack's exports, in lowercase."""
UNSUPPORTED_ATTRIBUTES: Mapping[str, tuple[str, ...]] = frozendict(
    notifyonstart=("false", "0"),
    notifyoncompletion=("false", "0"),
    emailaddress=(),
    cangrow=("true", "1"),
    canshrink=("true", "1"),
    excludednodes=(),
    askednodes=(),
    pool=("default",),
    servicename=(),
)
"""By lowercase name: the values that match gridgate's behaviour. Any other value that is not empty produces a note."""

# In XML that gridgate writes, `_x001B_` encodes a character that XML does not allow, as in .NET.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-F]{4})")


def _format_escape(match: re.Match[str]) -> str:
    return f"_x{ord(match[0]):04X}_"


def escape_text(text: str) -> str:
    return _NEEDS_ESCAPE.sub(_format_escape, text)


def escape_element_text(text: str) -> str:
    """Also escape outer whitespace and the empty string, which the reader would strip or drop."""
    return re.sub(r"\A\s|\s\Z", _format_escape, escape_text(text)) or "_x0000_"


def unescape_text(text: str) -> str:
    """Decode every escape except those of surrogates. `_x0000_` is the empty string."""
    if "_x" not in text:
        return text
    return re.sub(r"_x((?!D[89A-F])[0-9A-F]{4})_", lambda match: chr(int(match[1], 16)).strip("\0"), text)
