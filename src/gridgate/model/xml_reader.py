"""Parses HPC Pack job XML into keyword arguments for `Job` and `Task`.

Attributes are first converted with the tables in `xml_attributes`. Those that have no field of their own, such as
MinCores and StartValue, are then combined into fields here. What is valid but has no effect becomes a note.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gridgate.model import xml_attributes
from gridgate.model.job_constants import Dialect, TaskType, Unit
from gridgate.model.limits import MAX_TASKS_PER_JOB
from gridgate.model.text import format_suggestion, quote_value
from gridgate.model.xml_attributes import Attribute
from gridgate.model.xml_document import (
    Element,
    ElementError,
    XmlSource,
    create_unknown_attribute_error,
    get_local_name,
    iter_attributes,
    iter_children,
    locate_errors,
    open_document,
)

type Fields = dict[str, Any]

_MAX_NOTES = 20
_MAX_QUOTED_LENGTH = 80
_MAPPING_ELEMENTS = frozendict(
    ExtendedTerms=("properties", "Term"),
    CustomProperties=("properties", "Term"),
    EnvironmentVariables=("env", "Variable"),
)
"""By the name of an element that contains name-value pairs: the field, and the name of each pair's element."""
_WINDOWS_SYNTAX = (
    (r"%[A-Za-z_][A-Za-z0-9_]{2,}%", "is cmd.exe's syntax for a variable. Write $NAME"),
    (r"(?<![^\s\"'=<>])\\\\[\w.$-]+\\\S*", "is a UNC path. Use the share's mount point on the nodes"),
    (r"(?<![^\s\"'=<>])[A-Za-z]:\\\S*", "is a Windows path"),
)


class ParsedJob(NamedTuple):
    job_fields: Fields
    """Keyword arguments for `Job`, except `tasks`."""
    task_fields: list[Fields]
    """Keyword arguments for each `Task`."""
    notes: list[str]
    """Warnings about what has no effect here, or works only on Windows."""


def parse_job_xml(source: XmlSource) -> ParsedJob:
    with open_document(source, "Job") as root:
        return _JobParser(root).parse_job()


class _JobParser:
    def __init__(self, root: Element) -> None:
        names = {name.lower() for name, _ in iter_attributes(root)}
        self._root = root
        self._is_from_gridgate = "dialect" in names
        self._is_hpc_pack_export = {"id", "state"} <= names and not self._is_from_gridgate
        self._notes: list[str] = []

    def parse_job(self) -> ParsedJob:
        fields = self._parse_attributes(self._root, xml_attributes.READABLE_JOB_ATTRIBUTES)
        fields.setdefault("dialect", Dialect.HPC_PACK)
        unit = self._resolve_job_size(fields)
        tasks: list[Fields] = []
        for name, child in iter_children(self._root, "Tasks", "Dependencies", *_MAPPING_ELEMENTS):
            if name == "Tasks":
                if (task_count := len(tasks) + len(child)) > MAX_TASKS_PER_JOB:
                    raise ElementError(
                        child, f"there are {task_count:,} tasks, and the limit is {MAX_TASKS_PER_JOB:,}."
                    )
                tasks += [self._parse_task(element, unit) for _, element in iter_children(child, "Task")]
            elif name == "Dependencies":
                self._parse_dependencies(child, fields.setdefault("task_groups", {}))
            else:
                self._parse_mapping(name, child, fields)
        if self._is_hpc_pack_export and fields.get("after"):
            self._notes.append(
                "ParentJobIds are ids on the cluster that made this export. Here they name other jobs, or none."
            )
        notes = list(dict.fromkeys(self._notes))
        if len(notes) > _MAX_NOTES:
            notes[_MAX_NOTES:] = [f"There are {len(notes) - _MAX_NOTES} more notes."]
        return ParsedJob(fields, tasks, notes)

    def _unescape(self, text: str) -> str:
        return xml_attributes.unescape_text(text) if self._is_from_gridgate else text

    def _parse_attributes(self, element: Element, readable: Mapping[str, tuple[str, Attribute]]) -> Fields:
        fields = {}
        for name, value in iter_attributes(element):
            lowercase_name = name.lower()
            if lowercase_name in readable:
                _, attribute = readable[lowercase_name]
                with locate_errors(element, name):
                    fields[attribute.field] = attribute.parse(self._unescape(value))
            elif lowercase_name in xml_attributes.UNSUPPORTED_ATTRIBUTES:
                if value.strip().lower() not in ("", *xml_attributes.UNSUPPORTED_ATTRIBUTES[lowercase_name]):
                    self._notes.append(f"{name}={quote_value(value)} is not supported, and has no effect.")
            elif lowercase_name not in xml_attributes.IGNORED_ATTRIBUTES:
                known_names = [canonical_name for canonical_name, _ in readable.values()]
                # Newer releases of HPC Pack export undocumented attributes. Accept those, unless they look misspelled.
                if not self._is_hpc_pack_export or format_suggestion(name, known_names):
                    raise create_unknown_attribute_error(element, name, known_names)
                self._notes.append(
                    f"The attribute {name} of {get_local_name(element)} is not supported, and has no effect."
                )
        return fields

    def _parse_mapping(self, name: str, container: Element, fields: Fields) -> None:
        """Add the name-value pairs of `container` to `fields`. `name` is a key of `_MAPPING_ELEMENTS`."""
        field, entry_name = _MAPPING_ELEMENTS[name]
        for _, entry in iter_children(container, entry_name):
            pair = {key: (child.text or "").strip() for key, child in iter_children(entry, "Name", "Value")}
            pair |= {key.capitalize(): value.strip() for key, value in iter_attributes(entry)}
            if pair.keys() - {"Name", "Value"} or (entry.text or "").strip():
                raise ElementError(entry, f"{entry_name} must contain only a Name and a Value element.")
            if pair.get("Name") and pair.get("Value"):
                fields.setdefault(field, {})[self._unescape(pair["Name"])] = self._unescape(pair["Value"])

    def _resolve_job_size(self, fields: Fields) -> Unit:
        """Replace the size attributes in `fields` with `unit`, `min_units` and `max_units`. Return the unit."""
        if fields.pop("default_unit", False) and fields.get("unit") == Unit.CORE:
            del fields["unit"]
        # Without UnitType, attributes such as MinNodes imply the unit.
        implied_units = {unit for name, unit in xml_attributes.SIZE_ATTRIBUTES.items() if name in fields}
        if "unit" not in fields and len(implied_units) == 1 and implied_units != {Unit.CORE}:
            fields["unit"] = implied_units.pop()
        unit: Unit = fields.get("unit", Unit.CORE)
        for bound, size in zip(("min", "max"), self._pop_sizes(fields, unit), strict=True):
            # An export keeps a stale size beside AutoCalculateMin or AutoCalculateMax.
            if fields.pop(f"auto_{bound}", size is None):
                fields[f"{bound}_units"] = None
            else:
                fields[f"{bound}_units"] = 1 if size is None else size
        return unit

    def _pop_sizes(self, fields: Fields, unit: Unit) -> tuple[int | None, int | None]:
        """Remove all size attributes from `fields`, and return the minimum and the maximum for `unit`."""
        sizes = {name: fields.pop(name) for name in list(fields) if name in xml_attributes.SIZE_ATTRIBUTES}
        for name, size in sizes.items():
            if xml_attributes.SIZE_ATTRIBUTES[name] != unit and size != 1:
                self._notes.append(f"{name} has no effect, because the job's UnitType is {unit}.")
        return sizes.get(f"Min{unit}s"), sizes.get(f"Max{unit}s")

    def _parse_dependencies(self, element: Element, task_groups: dict[str, list[str]]) -> None:
        for _, parent in iter_children(element, "Parent"):
            dependents = task_groups.setdefault(self._get_group_id(parent), [])
            dependents += [self._get_group_id(child) for _, child in iter_children(parent, "Child")]

    def _get_group_id(self, element: Element) -> str:
        for name, value in iter_attributes(element):
            if name.lower() == "groupid":
                return self._unescape(value).strip()
        raise ElementError(element, f"{get_local_name(element)} has no GroupId.")

    def _parse_task(self, element: Element, unit: Unit) -> Fields:
        fields = self._parse_attributes(element, xml_attributes.READABLE_TASK_ATTRIBUTES)
        if not fields.get("command_line", "").strip():
            raise ElementError(element, "the task has no CommandLine.")
        min_units, fields["max_units"] = self._pop_sizes(fields, unit)
        fields["min_units"] = 1 if min_units is None else min_units
        # Exports write FailJobOnFailureCount="0" when it is unset.
        fails_job = fields.pop("fail_job", False)
        fields["max_failures"] = fields.get("max_failures") or (1 if fails_job else None)
        for name, child in iter_children(element, "Items", *_MAPPING_ELEMENTS):
            if name == "Items":
                fields["each"] = [self._unescape((item.text or "").strip()) for _, item in iter_children(child, "Item")]
            else:
                self._parse_mapping(name, child, fields)
        sweep = self._pop_sweep(element, fields)
        fields["sweep"] = None if "each" in fields else sweep
        if not self._is_from_gridgate:
            self._note_windows_syntax(element, fields)
        return fields

    def _pop_sweep(self, element: Element, fields: Fields) -> range | None:
        """Remove the sweep attributes from `fields`, set `type`, and return the range if the task is a sweep."""
        start, end, step = (fields.pop(name, None) for name in ("start", "end", "step"))
        default_type = TaskType.SWEEP if fields.pop("parametric", None) else TaskType.BASIC
        if fields.setdefault("type", default_type) != TaskType.SWEEP:
            # Exports write StartValue="0" and EndValue="0" for other tasks.
            if (start or 0) != (end or 0) and not self._is_hpc_pack_export:
                message = 'the task has a StartValue or EndValue, but is not a sweep. Add Type="ParametricSweep".'
                raise ElementError(element, message)
            return None
        start, end, step = (1 if value is None else value for value in (start, end, step))
        # A descending range can come only from the Python API.
        if self._is_from_gridgate and step < 0 and start >= end:
            return range(start, end - 1, step)
        if step < 1 or start > end:
            advice = "EndValue must be at least StartValue, and IncrementValue at least 1."
            raise ElementError(element, f"a sweep from {start} to {end} by {step} is empty. {advice}")
        return range(start, end + 1, step)

    def _note_windows_syntax(self, element: Element, fields: Fields) -> None:
        for field in ("command_line", "workdir", "stdin", "stdout", "stderr"):
            text = fields.get(field, "")
            if "%" not in text and "\\" not in text:
                continue
            for pattern, advice in _WINDOWS_SYNTAX:
                if match := re.search(pattern, text):
                    self._notes.append(f"Line {element.sourceline}: {match[0][:_MAX_QUOTED_LENGTH]} {advice}.")
