"""Overhead of `algorithm="race"` over Algorithm 3, and on the worst cases of scan and search."""

import sys
from functools import partial

import numpy as np

from benchmarks.common import measure_min_times, pin_to_one_core
from benchmarks.workloads import WORKLOADS
from ruleengine.rules.model import RuleBase
from tests.support.cases import copy_with_algorithm, make_scan_worst_case, make_search_worst_case

MAX_SLOWDOWN = 1.10  # relative to "search"
MAX_WORST_CASE_SLOWDOWN = 2.5  # relative to the faster of "pruned-scan" and "search"


def measure_row_times(model: RuleBase, rows: np.ndarray, *algorithms: str) -> list[float]:
    """Return the time per row of each algorithm, in microseconds."""
    functions = [
        partial(copy_with_algorithm(model, algorithm).classify_rows, rows)
        for algorithm in algorithms
    ]
    times = measure_min_times(*functions, repeat_count=15)
    return [seconds / len(rows) * 1e6 for seconds in times]


def run_benchmark() -> bool:
    pin_to_one_core()
    passed = True
    for name, make_workload in WORKLOADS.items():
        workload = make_workload()
        train_indices, rows = workload.split_rows()
        search_time, race_time = measure_row_times(
            workload.fit_estimator(train_indices).model_, rows[:20_000], "search", "race"
        )
        slowdown = race_time / search_time
        print(f"{name:9} search {search_time:7.3f} us  race {race_time:7.3f} us  {slowdown:.2f}x")
        passed &= slowdown <= MAX_SLOWDOWN
    for make_case in (make_scan_worst_case, make_search_worst_case):
        model, rows = make_case(rule_count=50_000, row_count=200)
        scan_time, search_time, race_time = measure_row_times(
            model, rows, "pruned-scan", "search", "race"
        )
        slowdown = race_time / min(scan_time, search_time)
        scan_fraction = model.classify_rows(rows).predictions["by_scan"].mean()
        print(
            f"{make_case.__name__.removeprefix('make_')}: pruned scan {scan_time:.1f} us  "
            f"search {search_time:.1f} us  race {race_time:.1f} us  "
            f"{slowdown:.2f}x the better; the scan wins {scan_fraction:.0%} of races"
        )
        passed &= slowdown <= MAX_WORST_CASE_SLOWDOWN
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
