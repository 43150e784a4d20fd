"""Safe XML parsing that ignores namespaces and letter case, with errors that name the file and the line."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum

from lxml import etree

from gridgate.errors import InvalidInput
from gridgate.model.limits import MAX_FILE_BYTES, MAX_NUMBER
from gridgate.model.text import format_suggestion, quote_value

type Element = etree._Element
type XmlSource = str | os.PathLike[str] | bytes
"""A file's path, or its content."""

_BOOLEANS = frozendict({"true": True, "1": True, "false": False, "0": False})
_ESCAPING_ERRORS = (
    etree.ErrorTypes.ERR_NAME_REQUIRED,
    etree.ErrorTypes.ERR_ENTITYREF_SEMICOL_MISSING,
    etree.ErrorTypes.ERR_LT_IN_ATTRIBUTE,
)
_ENCODING_ERRORS = (etree.ErrorTypes.ERR_INVALID_ENCODING, etree.ErrorTypes.ERR_UNSUPPORTED_ENCODING)
# .NET declares UTF-16 in XML that it builds as a string. This matches only if that string was saved as UTF-8.
_MISDECLARED_UTF_16 = re.compile(rb"(?i)<\?xml[^>]{0,40} encoding=.utf-16")


class ElementError(Exception):
    """An element is invalid. `open_document` converts this to an `InvalidInput` that names the file."""

    def __init__(self, element: Element, message: str) -> None:
        super().__init__(f"line {element.sourceline}: {message}")


def _read_source(source: XmlSource) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        with open(source, "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidInput(f"Cannot read {quote_value(os.fspath(source))}: {reason}.") from None


def _format_syntax_error(error: etree.XMLSyntaxError) -> str:
    if error.code in _ESCAPING_ERRORS:
        return f"{error.msg}. Write & as &amp; and < as &lt;."
    if error.code in _ENCODING_ERRORS:
        return f"{error.msg}. Save the file as UTF-8."
    return f"{error.msg}."


@contextmanager
def open_document(source: XmlSource, root_name: str) -> Iterator[Element]:
    """Parse `source` and yield its root, which must be named `root_name`.

    lxml takes the encoding from the BOM or the XML declaration. An `ElementError` in the block becomes `InvalidInput`.
    """
    label = "The XML" if isinstance(source, bytes) else os.fspath(source)
    content = _read_source(source)
    if len(content) > MAX_FILE_BYTES:
        raise InvalidInput(f"{label} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    content = content.lstrip()  # XML allows no whitespace before the declaration, but pasted text often has some.
    encoding = "utf-8" if _MISDECLARED_UTF_16.match(content) else None
    parser = etree.XMLParser(
        encoding=encoding, resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True
    )
    try:
        root = etree.fromstring(content, parser)
        if root.getroottree().docinfo.doctype:
            raise ElementError(root, "a DOCTYPE is not allowed. Remove it.")
        if (actual_name := get_local_name(root)).lower() != root_name.lower():
            raise ElementError(root, f"the root element is {quote_value(actual_name)}, where {root_name} was expected.")
        yield root
    except etree.XMLSyntaxError as error:
        reason = _format_syntax_error(error)
        raise InvalidInput(f"{label}, line {error.lineno}: not well-formed XML: {reason}") from None
    except ElementError as error:
        raise InvalidInput(f"{label}, {error}") from None


@contextmanager
def locate_errors(element: Element, label: str) -> Iterator[None]:
    """Convert an `InvalidInput` in the block to an `ElementError` at `element`, prefixed with `label`."""
    try:
        yield
    except InvalidInput as error:
        raise ElementError(element, f"{label}: {error}") from None


def get_local_name(element: Element) -> str:
    """Return the element's name without its namespace."""
    return str(element.tag).rpartition("}")[2]


def iter_children(element: Element, *allowed_names: str) -> Iterator[tuple[str, Element]]:
    """Yield each child with its name as spelled in `allowed_names`. Any other child is an error."""
    canonical_names = {name.lower(): name for name in allowed_names}
    for child in element:
        name = get_local_name(child)
        if name.lower() not in canonical_names:
            suggestion = format_suggestion(name, allowed_names)
            raise ElementError(child, f"{get_local_name(element)} takes no element {quote_value(name)}.{suggestion}")
        yield canonical_names[name.lower()], child


def iter_attributes(element: Element) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each attribute, except those with a namespace, such as xsi:schemaLocation."""
    return ((name, value) for name, value in element.items() if not name.startswith("{"))


def create_unknown_attribute_error(element: Element, name: str, known_names: Iterable[str]) -> ElementError:
    message = f"{get_local_name(element)} has no attribute {quote_value(name)} that gridgate supports."
    return ElementError(element, message + format_suggestion(name, known_names))


def parse_boolean(text: str) -> bool:
    try:
        return _BOOLEANS[text.strip().lower()]
    except KeyError:
        raise InvalidInput(f"{quote_value(text)} is neither true nor false.") from None


def parse_integer(text: str, max_magnitude: int = MAX_NUMBER) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,19}", text.strip()) or abs(int(text)) > max_magnitude:
        raise InvalidInput(f"{quote_value(text)} is not an integer of at most {max_magnitude}.")
    return int(text)


def parse_enum[Member: StrEnum](enum_type: type[Member], text: str) -> Member:
    """Return the member that `text` gives by value or, as .NET allows, by zero-based index."""
    for index, member in enumerate(enum_type):
        if text.strip().lower() in (member.lower(), str(index)):
            return member
    raise InvalidInput(f"{quote_value(text)} is none of {', '.join(enum_type)}.{format_suggestion(text, enum_type)}")
