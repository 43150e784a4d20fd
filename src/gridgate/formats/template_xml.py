"""Reads and writes HPC Pack job template XML."""

import re

from lxml import etree

from gridgate.errors import InvalidInput
from gridgate.model.job import HIGHEST_PRIORITY
from gridgate.model.limits import MAX_NUMBER
from gridgate.model.template import ENUM_PROPERTIES, PROPERTIES, Template, TemplateItem, find_violation
from gridgate.model.text import format_suggestion, parse_licenses, parse_priority, quote_value, split_list
from gridgate.model.xml_document import (
    Element,
    ElementError,
    XmlSource,
    create_unknown_attribute_error,
    iter_attributes,
    iter_children,
    locate_errors,
    open_document,
    parse_boolean,
    parse_enum,
    parse_integer,
)

_ITEM_ATTRIBUTES = ("PropertyName", "Default", "MinVal", "MaxVal", "ValueRange", "RequiredValues", "ReadOnly")
_UNSUPPORTED_PROPERTIES = ("servicename", "pool", "nodepreparetask", "nodereleasetask")
_CANONICAL_PROPERTY_NAMES = frozendict({name.lower(): name for name in PROPERTIES})


def _read_attributes(element: Element, known_names: tuple[str, ...]) -> dict[str, str]:
    """Return the attributes, keyed by their spelling in `known_names`. Any other attribute is an error."""
    canonical_names = {name.lower(): name for name in known_names}
    attributes = {}
    for name, value in iter_attributes(element):
        if name.lower() not in canonical_names:
            raise create_unknown_attribute_error(element, name, known_names)
        attributes[canonical_names[name.lower()]] = value.strip()
    return attributes


def _parse_integer_item(name: str, attributes: dict[str, str]) -> TemplateItem:
    if missing := [attribute for attribute in ("Default", "MinVal", "MaxVal") if attribute not in attributes]:
        raise InvalidInput(f"it needs {' and '.join(missing)}.")
    parse = parse_priority if name == "ExpandedPriority" else parse_integer
    item = TemplateItem(parse(attributes["Default"]), parse(attributes["MinVal"]), parse(attributes["MaxVal"]))
    if item.min_value < 0 or item.min_value > item.max_value:
        raise InvalidInput(f"MinVal {item.min_value} must be from 0 to MaxVal {item.max_value}.")
    if item.default == 0 and not PROPERTIES[name].field:
        raise InvalidInput("the Default of a size must be at least 1.")
    if name == "RuntimeSeconds" and item.default == 0:
        item.default = MAX_NUMBER
    return item


def _parse_item(name: str, attributes: dict[str, str]) -> TemplateItem:
    kind = PROPERTIES[name].kind
    if kind == "integer":
        return _parse_integer_item(name, attributes)
    default, allowed = attributes.get("Default", ""), split_list(attributes.get("ValueRange", ""))
    if kind == "boolean":
        return TemplateItem(parse_boolean(default), allowed=[str(parse_boolean(entry)) for entry in allowed])
    if name in ENUM_PROPERTIES:
        return TemplateItem(
            str(parse_enum(ENUM_PROPERTIES[name], default)),
            allowed=[str(parse_enum(ENUM_PROPERTIES[name], entry)) for entry in allowed],
        )
    if kind == "string":
        return TemplateItem(default or None, allowed=allowed)
    if name.endswith("Filters"):
        return TemplateItem(allowed=allowed or split_list(default))
    if name == "SoftwareLicense":
        parse_licenses(default)
    required = split_list(attributes.get("RequiredValues", "")) if name == "NodeGroups" else []
    return TemplateItem(split_list(default) or required or None, allowed=allowed, required=required)


def _add_item(element: Element, items: dict[str, TemplateItem]) -> None:
    attributes = _read_attributes(element, _ITEM_ATTRIBUTES)
    property_name = attributes.get("PropertyName", "")
    with locate_errors(element, f"the item {quote_value(property_name)}"):
        if property_name.lower() in _UNSUPPORTED_PROPERTIES:
            if attributes.get("ValueRange") or attributes.get("Default", "") not in ("", "Default"):
                raise InvalidInput("gridgate does not support it. Remove the item.")
            return
        if property_name.lower() == "priority":
            # Priority lists the allowed levels. Convert it to a numeric range that ends at the highest of them.
            levels = split_list(attributes.get("ValueRange", ""))
            max_priority = max(map(parse_priority, levels), default=HIGHEST_PRIORITY)
            property_name = "ExpandedPriority"
            attributes = {"MinVal": "0", "MaxVal": str(max_priority)} | attributes
        name = _CANONICAL_PROPERTY_NAMES.get(property_name.lower())
        if name is None:
            raise InvalidInput(f"there is no such property.{format_suggestion(property_name, PROPERTIES)}")
        if name in items:
            raise InvalidInput("it appears twice.")
        item = items[name] = _parse_item(name, attributes)
        if item.default is not None and (violation := find_violation(name, item, item.default)):
            raise InvalidInput(f"its Default is outside its own limits: it {violation}.")


def _check_min_max_pairs(root: Element, items: dict[str, TemplateItem]) -> None:
    """Check each pair such as MinCores and MaxCores."""
    for min_name, min_item in items.items():
        max_name = f"Max{min_name.removeprefix('Min')}"
        if not min_name.startswith("Min") or max_name not in items:
            continue
        max_item = items[max_name]
        if min_item.min_value > max_item.max_value or int(str(min_item.default)) > int(str(max_item.default)):
            raise ElementError(root, f"{min_name} asks for more than {max_name} allows.")


def read_template(source: XmlSource, name: str | None = None) -> Template:
    """Return the template in `source`. `name`, if given, replaces the name in the XML."""
    with open_document(source, "JobTemplate") as root:
        attributes = _read_attributes(root, ("Name", "Description", "CreateTime"))
        template = Template(name or attributes.get("Name", ""), attributes.get("Description", ""))
        if not re.fullmatch(r"\w([\w .+-]{0,78}\w)?", template.name):
            raise ElementError(
                root,
                f"{quote_value(template.name)} cannot name a template. "
                "Use up to 80 letters, digits, spaces and _ . + -",
            )
        for _, element in iter_children(root, "TemplateItem"):
            _add_item(element, template.items)
        _check_min_max_pairs(root, template.items)
    return template


def write_template(template: Template) -> bytes:
    root = etree.Element("JobTemplate", Name=template.name, Description=template.description)
    for name, item in template.items.items():
        default = ",".join(item.default) if isinstance(item.default, list) else item.default
        attributes = {"PropertyName": name, "Default": "" if default is None else str(default)}
        if PROPERTIES[name].kind == "integer":
            attributes |= {"MinVal": str(item.min_value), "MaxVal": str(item.max_value)}
        else:
            attributes["ValueRange"] = ",".join(item.allowed)
        if item.required:
            attributes["RequiredValues"] = ",".join(item.required)
        etree.SubElement(root, "TemplateItem", attributes)
    return etree.tostring(root, encoding="utf-8", xml_declaration=True, pretty_print=True)
