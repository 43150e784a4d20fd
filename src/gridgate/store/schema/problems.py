"""The record of a condition that keeps work from progressing. docs/monitoring.md lists the codes."""

from gridgate.store.schema.base import Record


class ProblemRecord(Record):
    code: str
    subject: str
    """Distinguishes the problems with one code, such as by the name of a filter or a node. May be empty."""
    text: str
    since: float
    """The time of the first report."""
    expires: float | None = None
