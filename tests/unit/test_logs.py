import logging
import re
import stat
import subprocess
import sys
import tracemalloc

import pytest

from gridgate import logs
from tests.harness import wait_until

RECORD_PREFIX = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d "


class ListHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.setFormatter(logs.LineFormatter())
        self.lines = []

    def emit(self, record):
        self.lines += self.format(record).splitlines()


@pytest.fixture
def create_logger():
    handlers = []

    def create(window_seconds=3600, target=None):
        target = target or ListHandler()
        logger = logging.Logger("gridgate.test")
        handlers.append(logs.RateLimitingHandler(target, window_seconds))
        logger.addHandler(handlers[-1])
        return logger, getattr(target, "lines", None)

    yield create
    for handler in handlers:
        handler.close()


def run_program(path, source):
    """Run `source` in a new process that logs to `path`, and return its standard error."""
    preamble = f"""
import logging, pathlib
from gridgate import logs
log = logging.getLogger("gridgate.test")
logs.MAX_FILE_BYTES = 5000
logs.configure_logging({path and f"pathlib.Path({str(path)!r})"})
"""
    result = subprocess.run([sys.executable, "-c", preamble + source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_gridgate_logs_from_info_and_libraries_from_warning():
    source = """
log.debug("hidden"); log.info("Job failed: job_id=%d", 7)
logging.getLogger("celery").info("hidden"); logging.getLogger("celery").warning("shown")
"""
    first, second = run_program(None, source).splitlines()
    assert re.fullmatch(RECORD_PREFIX + "INFO gridgate.test: Job failed: job_id=7", first)
    assert re.fullmatch(RECORD_PREFIX + "WARNING celery: shown", second)


@pytest.mark.parametrize("character", ["\n", "\r", "\x1b", "\x00", "\x85", "\u2028"])
def test_control_characters_cannot_forge_a_record(create_logger, character):
    logger, lines = create_logger()
    text = f"a{character}2027-01-01T00:00:00.000+00:00 ERROR forged"
    logger.error("Job failed: name=%s", text, exc_info=ValueError(text))
    assert repr(character)[1:-1] in lines[0]
    assert lines[1:] and all(line.startswith("    ") for line in lines[1:])
    assert all(line.isprintable() for line in lines)


def test_a_long_message_is_truncated(create_logger):
    logger, lines = create_logger()
    logger.info("%s", "x" * 1_000_000)
    assert len(lines[0]) < logs.MAX_MESSAGE_LENGTH + 100 and lines[0].endswith("characters omitted)")


def test_the_suppressed_count_is_reported_after_the_repeats_stop(create_logger):
    logger, lines = create_logger(window_seconds=1)
    for _ in range(logs.MAX_IDENTICAL_MESSAGES + 20):
        logger.warning("Disk is 100%% full: node=%s", "a")
    wait_until(lambda: len(lines) > logs.MAX_IDENTICAL_MESSAGES)
    assert lines[-1].endswith("test: 20 similar messages suppressed, the last: Disk is 100% full: node=a")
    logger.warning("Disk is 100%% full: node=%s", "a")
    assert lines[-1].endswith("test: Disk is 100% full: node=a")


def test_the_suppressed_count_is_reported_at_exit():
    lines = run_program(None, "for _ in range(13): log.info('repeated')").splitlines()
    assert len(lines) == 4 and "10 similar messages suppressed" in lines[-1]


def test_distinct_events_pass_up_to_the_limit_without_affecting_other_messages(create_logger):
    logger, lines = create_logger()
    for job_id in range(logs.MAX_SIMILAR_MESSAGES + 50):
        logger.warning("Job failed: job_id=%d", job_id)
    logger.warning("Node is unreachable: node=%s", "a")
    logger.handlers[0].close()
    assert len(lines) == logs.MAX_SIMILAR_MESSAGES + 2
    assert "Node is unreachable" in lines[-2] and "50 similar messages suppressed" in lines[-1]


def test_each_traceback_is_written_once_in_a_window(create_logger):
    logger, lines = create_logger()
    for job_id, operation in enumerate(["1 / 0", "1 / 0", "{}[1]"]):
        try:
            eval(operation)
        except Exception:
            logger.exception("Launch failed: job_id=%d", job_id)
    assert sum("Traceback" in line for line in lines) == 2
    assert any(line.endswith("job_id=1 error=ZeroDivisionError('division by zero')") for line in lines)


def test_memory_is_bounded_when_every_format_string_differs(create_logger):
    logger, _ = create_logger(target=logging.NullHandler())
    tracemalloc.start()
    try:
        for index in range(10_000):
            logger.warning(f"message {index}")
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated_bytes < 300_000


def test_files_are_private_and_rotate(tmp_path):
    source = r"for index in range(400): log.info('index=%d name=%s', index, '\udcff')"
    assert run_program(tmp_path / "a.log", source) == ""
    paths = sorted(tmp_path.iterdir())
    assert [path.name for path in paths] == ["a.log", "a.log.1", "a.log.2"]
    assert all(path.stat().st_size <= 5100 and stat.S_IMODE(path.stat().st_mode) == 0o600 for path in paths)
    assert paths[0].read_text().endswith("index=399 name=\\udcff\n")


def test_write_errors_are_ignored_and_logging_resumes(tmp_path):
    source = """
import resource
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
log.error("dropped")
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
log.error("written")
"""
    assert run_program(tmp_path / "a.log", source) == ""
    (line,) = (tmp_path / "a.log").read_text().splitlines()
    assert line.endswith("written")


def test_a_file_that_cannot_be_created_raises_nothing(tmp_path):
    assert run_program(tmp_path / "missing" / "a.log", "log.error('dropped')") == ""


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("rediss://user:se@cret@host:6380/1", "host:6380"),
        ("redis://host?password=secret", "host"),
        ("unix://:secret@/run/redis.sock?password=secret", "/run/redis.sock"),
    ],
)
def test_start_and_stop_are_logged_without_credentials(url, address):
    started, stopped = run_program(None, f"logs.log_role_start('node', 'a', {url!r})").splitlines()
    assert re.search(rf"Role started: role=node version=\d\S+ pid=\d+ node=a redis={address}$", started)
    assert re.search(r"Role stopped: role=node pid=\d+$", stopped)
