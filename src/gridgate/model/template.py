"""Job templates: default values for the fields that a job leaves unset, and constraints on those that it sets."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from gridgate.errors import Refused
from gridgate.model.job import NORMAL_PRIORITY, GroupOperator, Job, Unit
from gridgate.model.limits import MAX_NUMBER
from gridgate.model.text import format_licenses, parse_licenses, quote_value

type PropertyKind = Literal["integer", "boolean", "string", "list"]


class Property(NamedTuple):
    kind: PropertyKind
    field: str = ""
    """The field of `Job`. Empty for sizes and filters, which are handled separately."""


PROPERTIES = frozendict(
    {
        "ExpandedPriority": Property("integer", "priority"),
        "RuntimeSeconds": Property("integer", "runtime"),
        "MinMemory": Property("integer", "min_node_memory"),
        "MaxMemory": Property("integer", "max_node_memory"),
        "MinCoresPerNode": Property("integer", "min_cores_per_node"),
        "MaxCoresPerNode": Property("integer", "max_cores_per_node"),
        "EstimatedProcessMemory": Property("integer", "process_memory"),
        "TaskExecutionFailureRetryLimit": Property("integer", "retries"),
        "IsExclusive": Property("boolean", "exclusive"),
        "RunUntilCanceled": Property("boolean", "run_until_canceled"),
        "Preemptable": Property("boolean", "preemptable"),
        "FailOnTaskFailure": Property("boolean", "fail_on_task_failure"),
        "SingleNode": Property("boolean", "single_node"),
        "UnitType": Property("string", "unit"),
        "NodeGroupOp": Property("string", "group_operator"),
        "Name": Property("string", "name"),
        "Project": Property("string", "project"),
        "RequestedNodes": Property("list", "requested_nodes"),
        "NodeGroups": Property("list", "node_groups"),
        "SoftwareLicense": Property("list", "licenses"),
        "OrderBy": Property("list", "order_by"),
        **{f"{bound}{unit}s": Property("integer") for unit in Unit for bound in ("Min", "Max")},
        "AutoCalculateMin": Property("boolean"),
        "AutoCalculateMax": Property("boolean"),
        "SubmissionFilters": Property("list"),
        "ActivationFilters": Property("list"),
    }
)
ENUM_PROPERTIES: Mapping[str, Any] = frozendict(UnitType=Unit, NodeGroupOp=GroupOperator)


class TemplateItem(Struct, omit_defaults=True):
    """The default and the constraints of one property. The encoded form is part of the policy's digest."""

    default: bool | int | str | list[str] | None = None
    min_value: int = field(default=0, name="least")
    max_value: int = field(default=MAX_NUMBER, name="most")
    allowed: list[str] = []
    """Empty means any value."""
    required: list[str] = []


class Template(Struct):
    name: str
    description: str = ""
    items: dict[str, TemplateItem] = {}

    @property
    def submission_filters(self) -> list[str]:
        return self.items.get("SubmissionFilters", TemplateItem()).allowed

    @property
    def activation_filters(self) -> list[str]:
        return self.items.get("ActivationFilters", TemplateItem()).allowed


def inherit_defaults(template: Template, default: Template) -> Template:
    return replace(template, items=default.items | template.items)


def find_violation(name: str, item: TemplateItem, value: object) -> str | None:
    """Return how `value` violates `item`, as text that follows "Template T", or None if it does not."""
    if PROPERTIES[name].kind == "integer":
        assert isinstance(value, int | float)
        if item.min_value <= value <= item.max_value:
            return None
        return f"allows {name} from {item.min_value} to {item.max_value}, not {value:.10g}"
    if not item.allowed and not item.required:
        return None
    entries = [str(entry) for entry in value] if isinstance(value, list) else [str(value)]
    allowed = {entry.lower() for entry in item.allowed}
    present = {entry.lower() for entry in entries}
    if disallowed := [entry for entry in entries if allowed and entry.lower() not in allowed]:
        return f"allows {name} {', '.join(item.allowed)}, not {quote_value(disallowed[0])}"
    if missing := [entry for entry in item.required if entry.lower() not in present]:
        return f"requires {name} to include {', '.join(missing)}"
    return None


def _enforce_constraint(template: Template, name: str, value: object) -> None:
    if name in template.items and (violation := find_violation(name, template.items[name], value)):
        raise Refused(f"Template {template.name} {violation}.")


def _get_default_value(name: str, item: TemplateItem) -> object:
    if name == "SoftwareLicense" and isinstance(item.default, list):
        return parse_licenses(",".join(item.default))
    if name in ENUM_PROPERTIES:
        return ENUM_PROPERTIES[name](item.default)
    # MAX_NUMBER means no limit.
    return None if item.default == MAX_NUMBER else item.default


def _apply_sizes(template: Template, job: Job) -> None:
    """Check the sizes that `job` sets, and default or clamp those that are calculated from its tasks."""
    min_name, max_name = f"Min{job.unit}s", f"Max{job.unit}s"
    for name, field_name, auto_name in (
        (min_name, "min_units", "AutoCalculateMin"),
        (max_name, "max_units", "AutoCalculateMax"),
    ):
        item = template.items.get(name)
        if getattr(job, field_name) is not None:
            _enforce_constraint(template, auto_name, False)
            _enforce_constraint(template, name, getattr(job, field_name))
        elif auto_name in template.items and not template.items[auto_name].default:
            setattr(job, field_name, item.default if item else 1)
    if min_name not in template.items and max_name not in template.items:
        return
    required_units = max(task.min_units for task in job.tasks)
    if job.min_units is None and min_name in template.items and template.items[min_name].min_value > required_units:
        job.min_units = template.items[min_name].min_value
    required_units = max(required_units, job.min_units or 1)
    for name in (min_name, max_name):
        if name in template.items and required_units > template.items[name].max_value:
            _enforce_constraint(template, name, required_units)
    if job.max_units is None and max_name in template.items and template.items[max_name].max_value < MAX_NUMBER:
        job.max_units = template.items[max_name].max_value


def apply_template(template: Template, job: Job) -> Job:
    """Return a copy of `job` with the template's defaults. Raise `Refused` if it violates a constraint."""
    job = replace(job, template=template.name)
    for name, item in template.items.items():
        if not (field_name := PROPERTIES[name].field):
            continue
        value = getattr(job, field_name)
        if value is None or value in ("", [], {}):
            if item.default is not None:
                setattr(job, field_name, _get_default_value(name, item))
        else:
            _enforce_constraint(
                template, name, format_licenses(value).split(",") if field_name == "licenses" else value
            )
    job.unit = job.unit or Unit.CORE
    job.priority = NORMAL_PRIORITY if job.priority is None else job.priority
    # Such a task takes whole nodes, so it must not bypass the constraint on IsExclusive.
    for task in job.tasks:
        if task.exclusive or task.required_nodes:
            _enforce_constraint(template, "IsExclusive", True)
    _apply_sizes(template, job)
    return job
