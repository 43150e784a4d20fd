"""The messages between a node's worker and its shim, and their framing.

A worker may connect to the shim of an earlier release, so tags, encoded field names and the field order of array-like
structs must not change. A new field needs a default. tests/contract/test_shim_formats.py pins the encoding.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

_LENGTH_PREFIX_BYTES = 4


class Launch(Struct, array_like=True):
    """The specification of one attempt of one subjob."""

    ordinal: int
    """The subjob's zero-based number within its job, counted across tasks."""
    attempt: int
    command: str
    env: dict[str, str]
    """Added to the assignment's environment."""
    workdir: str = ""
    """If empty, the account's home directory."""
    stdin: str = ""
    stdout: str = ""
    """Relative to `workdir`. If empty, the stream is captured in the spool."""
    stderr: str = ""
    """Like `stdout`. The same path for both merges the streams."""


class Assignment(Struct, tag="Claim"):
    """Consecutive subjobs of one task, which the shim runs sequentially. It accepts each serial at most once."""

    serial: int
    """Increases with each assignment of this node."""
    job_id: int = field(name="job")
    metadata: str = field(name="note")
    """Opaque to the shim, which stores it in the status file and returns it in each `Report`."""
    shell: str
    env: dict[str, str]
    """The complete environment, except that HOME, USER and LOGNAME default to those of the account."""
    launches: list[Launch]
    account: str | None = None
    """The account that runs the commands and opens their files. If None, the shim's own."""
    start_within: float = 0.25
    """Seconds after which unstarted launches are returned to the worker. The first launch is never returned."""
    stop_on_failure: bool = False
    """Return the remaining launches after a non-zero exit code."""
    time_limit: float | None = None
    """The timeout of each launch, in seconds."""
    cancel_after: float | None = None
    """Seconds from now after which the whole assignment is canceled."""
    forbids_env: Literal[True] | UnsetType = UNSET
    """The task accepts an exit code with which env(1) reports a failed launch, so no launch may go through env."""


class Cancel(Struct, tag=True):
    """Terminate the running attempt of an assignment, and start no further launch."""

    serial: int


class UpdateDeadline(Struct, tag="Retime"):
    """Replace an assignment's `cancel_after`, because the job's run time was modified."""

    serial: int
    cancel_after: float | None


class Acknowledge(Struct, tag=True):
    """Redis holds all results of these assignments, so the shim may archive them."""

    serials: list[int]


type Outcome = Literal["exited", "timed_out", "canceled", "not_launched", "vanished"]
"""How an attempt ended.

`not_launched`: the job's specification prevented the launch, as with a missing working directory.
`vanished`: the attempt was lost. All its processes are gone, but the exit code was lost in a reboot, or with both
the shim and its reaper.
"""


class Result(Struct, array_like=True):
    """The result of one attempt."""

    ordinal: int
    attempt: int
    outcome: Outcome
    exit_code: int | None
    """128 + N after signal N."""
    started_at: float
    """Seconds since the epoch."""
    duration: float
    has_output: bool = False
    """Whether there is captured output at `Spool.get_output_path`. For `not_launched`, stderr holds the reason."""
    was_spool_full: bool = False
    """Whether the spool's disk was full during the attempt, so that output may be missing. Release 0.1.0 omits it."""


class Report(Struct, tag=True):
    """The complete state of one assignment. A report supersedes all earlier ones with its serial.

    The shim sends one when the assignment ends, when `start_within` expires during an attempt, and on request.
    After a report, the assignment starts no further launch.
    """

    serial: int
    job_id: int = field(default=0, name="job")
    metadata: str = field(default="", name="note")
    results: list[Result] = []
    running_attempt: tuple[int, int] | None = field(default=None, name="running")
    """The ordinal and attempt number of the running launch, whose output so far is at `Spool.get_output_path`."""
    is_remainder_unstarted: bool = field(default=True, name="rest_unstarted")
    """Whether the other launches certainly never started. False if a reboot or expiry may have removed records."""
    is_known: bool = field(default=True, name="known")
    """False if the shim has no record of the assignment. It then refuses that serial permanently."""
    is_inherited: bool = field(default=False, name="inherited")
    """Whether a previous shim accepted the assignment, and died before it recorded the last launch."""
    node_error: str = field(default="", name="fault")
    """Why the node cannot launch commands, such as a full spool. Empty if it can."""


class Handshake(Struct, tag="Hello"):
    """A worker's first message. The shim serves only the newest worker, and disconnects any other."""

    worker_start_ns: int = field(name="worker_started")
    """The worker's start time on the monotonic clock."""
    cancel_grace: float
    """Seconds between SIGTERM and SIGKILL."""
    retention: float
    """Seconds after which archive segments and output files are deleted."""


class HandshakeReply(Struct, tag="Welcome", omit_defaults=True):
    spool_id: str
    """Generated with the status file. A different id means that the earlier records are gone."""
    boot_id: str
    last_serial: int
    """The highest serial that was ever accepted or refused."""
    unacknowledged_serials: list[int] = field(name="open_serials")
    """These include all running assignments."""
    code_version: str = ""
    """The result of `compute_code_version` at the shim's start. Release 0.1.0 does not send it."""


class Superseded(Struct, tag="Replaced"):
    """A newer worker has connected, so the shim closes this connection."""


class Adopt(Struct, tag=True):
    """Request a report on each assignment. The shim permanently refuses those that it has not received."""

    serials: list[int]


class ReadArchive(Struct, tag=True):
    """Request the next page of reports with a serial above `after_serial`."""

    after_serial: int


class CheckHealth(Struct, tag="Probe"):
    """Request the current `node_error`."""


class Reply(Struct, tag="Answer"):
    """The reply to `Adopt`, `ReadArchive` or `CheckHealth`."""

    reports: list[Report] = []
    node_error: str = field(default="", name="fault")


type WorkerMessage = Handshake | Assignment | Cancel | UpdateDeadline | Acknowledge | Adopt | ReadArchive | CheckHealth
type ShimMessage = HandshakeReply | Superseded | Report | Reply

_encode = msgspec.msgpack.Encoder().encode
decode_worker_messages = msgspec.msgpack.Decoder(list[WorkerMessage]).decode
decode_shim_messages = msgspec.msgpack.Decoder(list[ShimMessage]).decode


def encode_frame(messages: Sequence[WorkerMessage | ShimMessage]) -> bytes:
    """Return `messages` as a MessagePack array, prefixed with its big-endian length."""
    body = _encode(messages)
    return len(body).to_bytes(_LENGTH_PREFIX_BYTES) + body


def consume_frames[Message](buffer: bytearray, decode: Callable[[bytearray], list[Message]]) -> list[Message]:
    """Remove all complete frames from `buffer`, and return their messages."""
    messages = []
    while len(buffer) >= _LENGTH_PREFIX_BYTES:
        frame_end = _LENGTH_PREFIX_BYTES + int.from_bytes(buffer[:_LENGTH_PREFIX_BYTES])
        if len(buffer) < frame_end:
            break
        messages += decode(buffer[_LENGTH_PREFIX_BYTES:frame_end])
        del buffer[:frame_end]
    return messages
