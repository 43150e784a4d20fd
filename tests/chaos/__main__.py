"""python -m tests.chaos [--seeds 1 2 3] [--faults N] [--parallel N] [--no-adoption]"""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.chaos.driver import build_random_scenario, run_chaos

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 21))
parser.add_argument("--faults", type=int, default=100, help="number of faults per seed")
parser.add_argument("--parallel", type=int, default=4, help="number of clusters that run at once")
parser.add_argument(
    "--no-adoption",
    dest="disable_adoption",
    action="store_true",
    help="disable the nodes' adoption of existing assignments, to verify that the checker detects it",
)
options = parser.parse_args()


def run_seed(seed):
    return run_chaos(seed, build_random_scenario(options.faults), disable_adoption=options.disable_adoption)


total_fault_counts, total_metrics = Counter(), Counter()
has_violations = False
with ProcessPoolExecutor(options.parallel, multiprocessing.get_context("fork")) as executor:
    for seed, result in zip(options.seeds, executor.map(run_seed, options.seeds), strict=True):
        summary = f"seed {seed}: {result.fault_counts.total()} faults, {dict(result.metrics)}"
        print(summary, *result.violations, sep="\n", flush=True)
        total_fault_counts += result.fault_counts
        total_metrics += result.metrics
        has_violations |= bool(result.violations)
print(f"{total_fault_counts.total()} faults: {dict(sorted(total_fault_counts.items()))}\n{dict(total_metrics)}")
print("FAILED: a guarantee was violated." if has_violations else "PASSED: no guarantee was violated.")
sys.exit(has_violations)
