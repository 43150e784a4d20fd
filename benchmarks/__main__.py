"""Compare gridgate with tuned plain Celery and a bare spawn loop: python -m benchmarks [BENCHMARK ...]"""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.celery_peer import start_celery_peer
from benchmarks.measures import BENCHMARKS, BenchmarkContext, Row


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_row(row: Row) -> str:
    cells = [row.name, f"{_format_number(row.value)} {row.unit}", "", ""]
    if row.baseline_value:
        cells[2:] = f"{row.baseline}: {_format_number(row.baseline_value)}", f"{row.value / row.baseline_value:.2f}x"
    return f"| {cells[0]:<48} | {cells[1]:>18} | {cells[2]:<20} | {cells[3]:>6} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplier for all job and subjob counts")
    parser.add_argument("--rounds", type=int, default=3, help="number of rounds, of which the median is reported")
    parser.add_argument("--directory", type=Path, help="a directory on the disk to measure; default: TMPDIR")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(unknown)}")

    rows = []
    with (
        tempfile.TemporaryDirectory(prefix="bench", dir=options.directory) as directory,
        start_celery_peer(Path(directory)) as celery,
    ):
        context = BenchmarkContext(Path(directory), celery, options.scale, options.rounds)
        for name in options.names or BENCHMARKS:
            for row in BENCHMARKS[name](context):
                rows.append(asdict(row))
                if not options.json:
                    print(_format_row(row), flush=True)
    if options.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
