"""`AdditiveClassifier` versus LightGBM compiled by tl2cgen, and versus LightGBM's SHAP values.

Both sides get the same matrix of numbers, in which a category is its index, on one thread.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tl2cgen
import treelite
from lightgbm import LGBMClassifier

from benchmarks.business_sets import BUSINESS_DATASET_NAMES, load_split
from benchmarks.common import measure_min_times
from ruleengine import AdditiveClassifier

EXPLAINED_ROWS = 1000
MIN_PREDICT_SPEEDUP = 4.0
MIN_EXPLAIN_SPEEDUP = 100.0


def to_matrix(X: pd.DataFrame) -> np.ndarray:
    columns = [
        column.cat.codes.replace(-1, np.nan) if column.dtype == "category" else column
        for _, column in X.items()
    ]
    return np.column_stack(columns).astype(np.float64)


def compile_booster(baseline: LGBMClassifier, directory: str) -> Callable[[np.ndarray], np.ndarray]:
    path = Path(directory) / "model.so"
    model = treelite.frontend.from_lightgbm(baseline.booster_)
    tl2cgen.export_lib(model, "gcc", path, params={"quantize": 1, "parallel_comp": 10})
    predictor = tl2cgen.Predictor(path, nthread=1)
    return lambda X: predictor.predict(tl2cgen.DMatrix(X))


def compare_speed(name: str) -> tuple[float, float]:
    """Return the speedups of prediction and of explanation."""
    split = load_split(name)
    X_train, X_test = to_matrix(split.X_train), to_matrix(split.X_test)
    categorical = np.flatnonzero(split.X_train.dtypes == "category").tolist()
    estimator = AdditiveClassifier(categorical=categorical, n_jobs=1).fit(X_train, split.y_train)
    baseline = LGBMClassifier(n_jobs=1, verbose=-1)
    baseline.fit(X_train, split.y_train, categorical_feature=categorical)
    with tempfile.TemporaryDirectory() as directory:
        predict_compiled = compile_booster(baseline, directory)
        predict_times = measure_min_times(
            partial(estimator.predict_proba, X_test),
            partial(predict_compiled, X_test),
            repeat_count=20,
            clock=time.thread_time,
        )
    # Each repetition explains new rows, so the texts are cached only as far as they recur.
    own_batches, baseline_batches = (
        iter(np.array_split(X_test[: 3 * EXPLAINED_ROWS], 3)) for _ in "ab"
    )
    explain_times = measure_min_times(
        lambda: estimator.explain(next(own_batches)),
        lambda: baseline.booster_.predict(next(baseline_batches), pred_contrib=True, num_threads=1),
        repeat_count=3,
        clock=time.thread_time,
    )
    own_predict, baseline_predict = 1e6 * np.array(predict_times) / len(X_test)
    own_explain, baseline_explain = (
        1e6 * np.array(explain_times) / min(EXPLAINED_ROWS, len(X_test) / 3)
    )
    speedups = (baseline_predict / own_predict, baseline_explain / own_explain)
    print(
        f"| {name} | {estimator.model_.get_size_stats()['tables']} | {own_predict:.2f} "
        f"| {baseline_predict:.2f} | {speedups[0]:.1f}x | {own_explain:.1f} "
        f"| {baseline_explain:,.0f} | {speedups[1]:.0f}x |",
        flush=True,
    )
    return speedups


def run_benchmark(names: list[str]) -> bool:
    print("| Data | Tables | Predict, µs | Compiled | Speedup | Explain, µs | SHAP | Speedup |")
    speedups = list(map(compare_speed, names))
    predict_speedup, explain_speedup = map(statistics.geometric_mean, zip(*speedups, strict=True))
    print(f"| Geometric mean | | | | {predict_speedup:.1f}x | | | {explain_speedup:.0f}x |")
    return predict_speedup >= MIN_PREDICT_SPEEDUP and explain_speedup >= MIN_EXPLAIN_SPEEDUP


if __name__ == "__main__":
    sys.exit(not run_benchmark(sys.argv[1:] or BUSINESS_DATASET_NAMES))
