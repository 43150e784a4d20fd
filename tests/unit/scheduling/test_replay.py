import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REPLAY_SCRIPT = Path(__file__).parents[3] / "benchmarks" / "replay.py"


def format_record(submitted, runtime, size, requested, allocated=-1):
    return f"1 {submitted} -1 {runtime} {allocated} -1 -1 {size} {requested} -1 1 -1 -1 -1 -1 -1 -1 -1"


# The second job waits 100 s for the first, which is truncated to its requested time. The third backfills.
JOBS = [format_record(0, 500, 3, 100), format_record(0, 50.0, -1, 50, allocated=4), format_record(10, 20, 1, 30)]
IGNORED_JOBS = [format_record(0, -1, 1, 10), format_record(0, 10, 1, -1), format_record(0, 10, 5, 10)]
EXPECTED_METRICS = {"jobs": 3, "mean_wait": 33.333, "max_wait": 100, "mean_bounded_slowdown": 1.667}


def run_replay(path, *options):
    return subprocess.run([sys.executable, REPLAY_SCRIPT, path, "--json", *options], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\n".join(["; MaxNodes: 2", "; MaxProcs: 4", *JOBS, *IGNORED_JOBS]).encode(), []),
        (gzip.compress("\r\n".join(["\ufeff;MaxProcs: -1", ";MaxNodes: 4", JOBS[2], "", *JOBS[:2]]).encode()), []),
        ("\n".join(JOBS).encode(), ["--processors", "4"]),
    ],
    ids=["plain", "gzip, BOM, CRLF and unsorted", "no header"],
)
def test_replay_reports_wait_and_slowdown(tmp_path, content, options):
    (tmp_path / "trace").write_bytes(content)
    assert json.loads(run_replay(tmp_path / "trace", *options).stdout) == EXPECTED_METRICS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JOBS[0].encode(), "--processors"),
        (b"; MaxProcs: 4\n1 2 three", "line 2"),
        (b"; MaxProcs: 4\n", "has no job"),
        (gzip.compress(b"; MaxProcs: 4\n")[:-6], "cannot read"),
    ],
    ids=["no size", "bad line", "empty", "truncated"],
)
def test_invalid_trace_is_rejected_with_exit_code_2(tmp_path, content, message):
    (tmp_path / "trace").write_bytes(content)
    result = run_replay(tmp_path / "trace")
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.skipif("GRIDGATE_TEST_TRACE" not in os.environ, reason="GRIDGATE_TEST_TRACE does not name KTH-SP2.swf.gz")
@pytest.mark.parametrize(("order", "slowdown"), [("submitted", 70), ("small-first", 45)])
def test_kth_trace_meets_slowdown_and_wait_bounds(order, slowdown):
    trace = Path(os.environ["GRIDGATE_TEST_TRACE"])
    metrics = json.loads(run_replay(trace / "KTH-SP2.swf.gz" if trace.is_dir() else trace, "--order", order).stdout)
    assert metrics["jobs"] == 28_481
    assert metrics["mean_bounded_slowdown"] <= slowdown
    assert metrics["max_wait"] <= 100 * 3600
