"""`ChiClassifier.predict` versus the 2019 paper's Algorithm 3 in C++, on one core.

Both use the same rule base (uniform labels, own-cell weights) and classify the same rows.
Requires g++. Usage: python -m benchmarks.versus_baseline [WORKLOAD ...]
"""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import measure_min_times, pin_to_one_core
from benchmarks.workloads import OTHER_WORKLOADS, WORKLOADS, InferenceWorkload

BASELINE_SOURCE_PATH = Path(__file__).resolve().with_name("baseline.cpp")
MIN_SPEEDUP = 2.0  # on every workload
MIN_MEAN_SPEEDUP = 20.0
MIN_AGREEMENT = 0.999
PASS_COUNT = 3  # consecutive passes on each side, since a small batch mostly measures cold caches
WORKLOAD_GROUPS = {"original": WORKLOADS, "other": OTHER_WORKLOADS}


def compile_baseline(directory: Path) -> None:
    command = ["g++", "-O3", "-march=native", "-std=c++17", "-o", directory / "baseline"]
    subprocess.run([*command, BASELINE_SOURCE_PATH], check=True)


def run_baseline(directory: Path, max_seconds: int) -> float:
    """Run the compiled baseline on the files in `directory`, and return its rows per second."""
    command = [directory / "baseline", directory, str(max_seconds), str(PASS_COUNT)]
    return float(subprocess.check_output(command))


def write_rule_base(workload: InferenceWorkload, train_indices: np.ndarray, directory: Path) -> int:
    """Learn the rules without `ruleengine`, write them for baseline.cpp, and return their count."""
    X = workload.X[train_indices]
    y = workload.y[train_indices]
    minimums = X.min(axis=0)
    spans = np.ptp(X, axis=0)
    term_counts = np.where(spans > 0, workload.label_count, 1)
    steps = np.where(spans > 0, spans / (workload.label_count - 1), 1.0)
    categorical_indices = workload.categorical_indices
    minimums[categorical_indices] = 0
    steps[categorical_indices] = 1
    term_counts[categorical_indices] = workload.X[:, categorical_indices].max(axis=0) + 1

    positions = (X - minimums) / steps
    cells = np.ascontiguousarray(np.ceil(positions - 0.5), dtype=np.uint8)
    antecedents, rule_indices = np.unique(cells.view(f"V{X.shape[1]}").ravel(), return_inverse=True)
    class_sums = np.zeros((len(antecedents), workload.y.max() + 1))
    np.add.at(class_sums, (rule_indices, y), (1 - np.abs(positions - cells)).prod(axis=1))
    weights = 2 * class_sums.max(axis=1) / class_sums.sum(axis=1) - 1
    keep_mask = weights > 0
    arrays = {
        "term_counts.i32": term_counts.astype(np.int32),
        "minimums.f64": minimums,
        "steps.f64": steps,
        "antecedents.u8": antecedents[keep_mask],
        "weights.f64": weights[keep_mask],
        "classes.i32": class_sums.argmax(axis=1)[keep_mask].astype(np.int32),
    }
    for file_name, array in arrays.items():
        array.tofile(directory / file_name)
    return int(keep_mask.sum())


def compare_with_baseline(
    name: str, workload: InferenceWorkload, directory: Path
) -> tuple[float, float]:
    """Return the speedup, and the fraction of the covered rows on which the predictions agree."""
    train_indices, rows = workload.split_rows()
    rule_count = write_rule_base(workload, train_indices, directory)
    rows.tofile(directory / "rows.f64")
    estimator = workload.fit_estimator(train_indices)
    if abs(estimator.n_rules_ - rule_count) > 0.01 * rule_count:
        sys.exit(f"{name}: expected {rule_count:,} rules, got {estimator.n_rules_:,}")
    estimator.predict(rows[:10])  # loads the kernels

    rate = baseline_rate = 0.0
    for _ in range(3):
        baseline_rate = max(baseline_rate, run_baseline(directory, max_seconds=2))
        (seconds,) = measure_min_times(partial(estimator.predict, rows), repeat_count=PASS_COUNT)
        rate = max(rate, len(rows) / seconds)

    # Integer data causes ties, which the two implementations break differently, so add jitter.
    jitter = np.random.default_rng(1).normal(0, 1e-4, rows.shape) * rows.std(axis=0)
    jitter[:, workload.categorical_indices] = 0
    jittered_rows = rows + jitter
    jittered_rows.tofile(directory / "rows.f64")
    run_baseline(directory, max_seconds=8)
    expected = np.fromfile(directory / "predictions.i32", np.int32)
    actual = estimator.predict(jittered_rows[: len(expected)])
    is_covered = expected >= 0
    agreement = float((actual == expected)[is_covered].mean()) if is_covered.any() else 1.0
    speedup = rate / baseline_rate
    print(
        f"{name:17} {rule_count:>9,} rules {len(rows):>6,} rows  C++ {baseline_rate:>10,.0f}/s"
        f"  ours {rate:>10,.0f}/s  {speedup:7.1f}x  agree {agreement:.4f}",
        flush=True,
    )
    return speedup, agreement


def check_results(group_name: str, results: list[tuple[float, float]]) -> bool:
    speedups, agreements = zip(*results, strict=True)
    mean_speedup = statistics.geometric_mean(speedups)
    print(
        f"{group_name} workloads: geometric mean {mean_speedup:.1f}x, worst {min(speedups):.1f}x, "
        f"least agreement {min(agreements):.4f}"
    )
    return (
        mean_speedup >= MIN_MEAN_SPEEDUP
        and min(speedups) >= MIN_SPEEDUP
        and min(agreements) >= MIN_AGREEMENT
    )


def run_benchmark() -> bool:
    pin_to_one_core()
    selected_names = sys.argv[1:]
    if unknown_names := set(selected_names).difference(*WORKLOAD_GROUPS.values()):
        sys.exit(f"unknown workloads: {', '.join(sorted(unknown_names))}")
    passed = True
    with tempfile.TemporaryDirectory() as directory:
        compile_baseline(Path(directory))
        for group_name, loaders in WORKLOAD_GROUPS.items():
            results = [
                compare_with_baseline(name, load_workload(), Path(directory))
                for name, load_workload in loaders.items()
                if name in selected_names or not selected_names
            ]
            passed &= not results or check_results(group_name, results)
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
