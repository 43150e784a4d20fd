"""The binary layouts of subjob results and output chunks."""

import struct
from typing import Literal

from gridgate.model.states import SubjobState

RESULT = struct.Struct(">BHhIdf")
"""A subjob's latest ended attempt: state code, attempt, exit code (-1 for none), node number, start, duration."""
RESULTS_PER_PAGE = 4096
MAX_STORED_ATTEMPT = 65535

SUBJOB_STATES: tuple[SubjobState | None, ...] = (
    None,
    SubjobState.NORMAL,
    SubjobState.WARNING,
    SubjobState.ERROR,
    SubjobState.CANCEL,
    SubjobState.NOEXEC,
    SubjobState.UNKNOWN,
    SubjobState.READY,
    SubjobState.RUNNING,
)
"""Indexed by state code. 0 is a result that was never written. READY and RUNNING are never stored."""
SUBJOB_STATE_CODES = frozendict({state: code for code, state in enumerate(SUBJOB_STATES) if state})

CHUNK_HEADER = struct.Struct(">IHB")
"""Precedes the bytes of an output chunk: ordinal, attempt, stream code."""
Stream = Literal["stdout", "stderr"]
STREAM_CODES: frozendict[Stream, int] = frozendict({"stdout": 1, "stderr": 2})
