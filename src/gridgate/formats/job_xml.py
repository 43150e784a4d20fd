"""Reads and writes HPC Pack job XML.

The output is what HPC Pack's filter programs expect. Unset fields are omitted, so they are still unset when the XML is
read back. The parser is `gridgate.model.xml_reader`.
"""

import codecs
from collections.abc import Mapping

from lxml import etree

from gridgate.model.job import Job, Task, Unit, create_job
from gridgate.model.xml_attributes import JOB_ATTRIBUTES, TASK_ATTRIBUTES, Attribute, escape_element_text, escape_text
from gridgate.model.xml_document import Element, XmlSource
from gridgate.model.xml_reader import parse_job_xml

NAMESPACE = "http://schemas.microsoft.com/HPCS2008R2/scheduler/"

_PROLOG = codecs.BOM_UTF8 + b'<?xml version="1.0" encoding="utf-8"?>\n'
_DEFAULT_JOB = Job()
_DEFAULT_TASK = Task("")


def read_job(source: XmlSource) -> Job:
    return Job.from_xml(source)


def read_job_with_notes(source: XmlSource) -> tuple[Job, list[str]]:
    """Return the job, and warnings about what has no effect here or works only on Windows."""
    parsed = parse_job_xml(source)
    return create_job(parsed), parsed.notes


def write_job(job: Job) -> bytes:
    unit = job.unit or Unit.CORE
    owner = escape_text(job.owner)
    status = {"Id": str(job.id or ""), "State": job.state, "Owner": owner, "UserName": owner}
    attributes = {"Version": "3.000"} | {name: value for name, value in status.items() if value}
    attributes |= _format_attributes(job, _DEFAULT_JOB, JOB_ATTRIBUTES, unit)
    attributes |= {"JobTemplate": escape_text(job.template), "UnitType": unit.value, "Dialect": job.dialect.value}
    if job.unit is None:
        # Filters require UnitType. This marks its value as a default, which the template may still replace.
        attributes["DefaultUnitType"] = "true"
    root = etree.Element(f"{{{NAMESPACE}}}Job", attributes, {None: NAMESPACE})
    _add_mappings(root, job)
    dependencies = _add_element(root, "Dependencies")
    for group, dependents in job.task_groups.items():
        parent = _add_element(dependencies, "Parent", {"GroupId": escape_text(group)})
        for dependent in dependents:
            _add_element(parent, "Child", {"GroupId": escape_text(dependent)})
    tasks = _add_element(root, "Tasks")
    for task in job.tasks:
        _add_task(tasks, task, unit)
    return _PROLOG + etree.tostring(root, encoding="utf-8", xml_declaration=False, pretty_print=True)


def _add_element(
    parent: Element, name: str, attributes: dict[str, str] | None = None, text: str | None = None
) -> Element:
    element = etree.SubElement(parent, f"{{{NAMESPACE}}}{name}", attributes)
    element.text = None if text is None else escape_element_text(text)
    return element


def _format_attributes(
    job_or_task: Job | Task, defaults: Job | Task, table: Mapping[str, Attribute], unit: Unit
) -> dict[str, str]:
    """Return the size attributes, and the attributes in `table` whose values differ from `defaults`."""
    attributes = {
        name: escape_text(attribute.format(value))
        for name, attribute in table.items()
        if (value := getattr(job_or_task, attribute.field)) != getattr(defaults, attribute.field)
    }
    sizes = {f"Min{unit}s": job_or_task.min_units, f"Max{unit}s": job_or_task.max_units}
    return attributes | {name: str(size) for name, size in sizes.items() if size is not None}


def _add_mappings(element: Element, job_or_task: Job | Task) -> None:
    for container_name, entry_name, mapping in (
        ("ExtendedTerms", "Term", job_or_task.properties),
        ("EnvironmentVariables", "Variable", job_or_task.env),
    ):
        if mapping:
            container = _add_element(element, container_name)
            for name, value in mapping.items():
                entry = _add_element(container, entry_name)
                _add_element(entry, "Name", text=name)
                _add_element(entry, "Value", text=value)


def _add_task(tasks: Element, task: Task, unit: Unit) -> None:
    attributes = _format_attributes(task, _DEFAULT_TASK, TASK_ATTRIBUTES, unit) | {"Type": task.type.value}
    # A sweep over items also gets a range, from 1 to the item count, for filters that know only HPC Pack's attributes.
    if values := task.sweep or range(1, len(task.each or ()) + 1):
        attributes |= {"StartValue": str(values[0]), "EndValue": str(values[-1]), "IncrementValue": str(values.step)}
    element = _add_element(tasks, "Task", attributes)
    _add_mappings(element, task)
    if task.each:
        items = _add_element(element, "Items")
        for item in task.each:
            _add_element(items, "Item", text=item)
