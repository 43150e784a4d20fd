"""Display of a job's output, progress and wait reason while a command waits for it."""

import codecs
import os
import sys
import time
from typing import Self

from gridgate.cli import terminal
from gridgate.cli.formatting import count_subjobs, format_counts, format_elapsed_time, format_reason
from gridgate.model.states import JobState
from gridgate.model.views import Event, JobView, OutputChunk
from gridgate.service.interface import Service

_BAR_WIDTH = 24
_DEFAULT_TERMINAL_WIDTH = 80
_ERASE_TO_END_OF_LINE = "\x1b[K"
_WAIT_REASON_DELAY_SECONDS = 1.0


def print_history_notes(history: list[Event]) -> None:
    for event in history:
        if event.kind == "note":
            terminal.print_note(event.text)


class OutputPrinter:
    """Copies a job's stdout and stderr to this process's: unchanged to a file or a pipe, and escaped to a terminal."""

    def __init__(self) -> None:
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        decoder_type = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder_type("replace") for name, stream in self._streams.items() if stream.isatty()}
        self.has_partial_line = False
        """Whether the last output written to a terminal did not end with a newline."""

    def print_chunks(self, chunks: list[OutputChunk]) -> None:
        previous_stream = None
        for chunk in chunks:
            stream = self._streams[chunk.stream].buffer
            data = chunk.data
            if chunk.stream in self._decoders and data:
                data = terminal.escape_job_output(self._decoders[chunk.stream].decode(data)).encode()
                self.has_partial_line = not data.endswith(b"\n")
            if previous_stream not in (None, stream):
                previous_stream.flush()
            stream.write(data)
            previous_stream = stream
        if previous_stream:
            previous_stream.flush()


class ProgressReporter:
    """An `on_progress` callback, and a context manager that clears the progress bar on exit.

    `show_output` prints the job's output as it arrives. `show_notes` prints the notes in its history after admission.
    """

    def __init__(self, service: Service, *, show_output: bool, show_notes: bool = False) -> None:
        self._service = service
        self._show_output = show_output
        self._notes_pending = show_notes
        self._printer = OutputPrinter()
        self._output_cursor = 0
        self._truncation_notice = ""
        self._bar_enabled = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._bar_visible = False
        self._start_time = time.monotonic()
        self._last_reason_code = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._clear_bar()
        if self._printer.has_partial_line and sys.stderr.isatty():
            terminal.print_message("")
        if self._truncation_notice:
            terminal.print_message(self._truncation_notice)

    def __call__(self, job: JobView) -> None:
        if self._notes_pending and job.state != JobState.SUBMITTED:
            self._clear_bar()
            print_history_notes(self._service.history(job.id))
            self._notes_pending = False
        self._print_new_output(job.id)
        if job.state.ended:
            return
        if not self._bar_enabled:
            self._print_wait_reason(job)
        elif not self._printer.has_partial_line:
            self._draw_bar(job)

    def skip_existing_output(self, job_id: int) -> None:
        """Advance the cursor past the output stored so far, so that a rerun prints only new output."""
        has_more = self._show_output
        while has_more:
            page = self._service.output(job_id, self._output_cursor)
            self._output_cursor, has_more = page.cursor, page.more

    def _print_new_output(self, job_id: int) -> None:
        has_more = self._show_output
        while has_more:
            page = self._service.output(job_id, self._output_cursor)
            if page.chunks:
                self._clear_bar()
                self._printer.print_chunks(page.chunks)
            self._output_cursor, has_more = page.cursor, page.more
            self._truncation_notice = page.notice

    def _print_wait_reason(self, job: JobView) -> None:
        if time.monotonic() - self._start_time <= _WAIT_REASON_DELAY_SECONDS:
            return
        if job.reason and job.reason.code != self._last_reason_code:
            self._last_reason_code = job.reason.code
            terminal.print_message(f"Job {job.id} is waiting. {job.reason.text}")

    def _draw_bar(self, job: JobView) -> None:
        if job.started:
            ended_count, total_count = count_subjobs(job)
            bar = ("━" * (_BAR_WIDTH * ended_count // max(total_count, 1))).ljust(_BAR_WIDTH, "·")
            details = f"{bar} {ended_count}/{total_count}  {format_elapsed_time(job)}  {format_counts(job.subjobs)}"
        else:
            details = f"{job.state}  {format_reason(job)}"
        terminal_width = os.get_terminal_size(sys.stderr.fileno()).columns or _DEFAULT_TERMINAL_WIDTH
        line = terminal.truncate_text(terminal.escape_line(f"Job {job.id} {details}"), terminal_width - 1)
        print(f"\r{line}{_ERASE_TO_END_OF_LINE}", end="", file=sys.stderr, flush=True)
        self._bar_visible = True

    def _clear_bar(self) -> None:
        if self._bar_visible:
            print(f"\r{_ERASE_TO_END_OF_LINE}", end="", file=sys.stderr, flush=True)
            self._bar_visible = False
