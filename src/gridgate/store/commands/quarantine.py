"""Commands that find damaged records, and limit their effect to one job or node."""

from msgspec import Struct

from gridgate.model.states import JobState
from gridgate.store.commands.base import EmptyReply, ReadCommand, WriteCommand


class ScanReply(Struct):
    job_ids: list[int] = []


class ScanJobRecords(ReadCommand[ScanReply]):
    state: JobState
    after_id: int


class QuarantineJob(WriteCommand[EmptyReply]):
    job_id: int
    cause: str


class ScanNodeRecords(ReadCommand[EmptyReply]):
    pass


class ResetNodeRecord(WriteCommand[EmptyReply]):
    node: str
    damaged_digest: str
