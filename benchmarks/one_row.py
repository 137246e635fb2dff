"""Latency of single-row calls in Python, for every method and every input type."""

import time
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from benchmarks.common import measure_min_times, pin_to_one_core
from ruleengine.core.registry import METHODS

ROUND_SECONDS = 0.01
PREDICT_METHOD_NAMES = ("predict", "predict_proba", "explain")
LEARN_METHOD_NAMES = ("partial_fit", "predict_then_learn")
# The counts of rows, numeric columns and string columns.
DATASET_SHAPES = {
    "10 numbers": (1000, 10, 0),
    "5 numbers, 10 words": (1000, 5, 10),
    "7,000 numbers": (100, 7000, 0),
}


def generate_dataset(
    row_count: int, numeric_count: int, string_count: int
) -> tuple[pl.DataFrame, np.ndarray]:
    """Return `X` and `y`. The class depends on the first three columns of each type."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(row_count, numeric_count))
    codes = rng.integers(0, 6, (row_count, string_count))
    score = values[:, :3].sum(axis=1) + (codes[:, :3] % 2 - 0.5).sum(axis=1) * 2
    columns = {f"n{index}": column for index, column in enumerate(values.T)}
    for index, column in enumerate(codes.T):
        columns[f"w{index}"] = np.char.add("w", column.astype(str))
    return pl.DataFrame(columns), np.where(score > 0, "yes", "no")


def convert_to_input_types(row: pl.DataFrame) -> dict[str, Any]:
    return {
        "NumPy": row.to_numpy(),
        "list": [list(row.row(0))],
        "record": row.to_dicts(),
        "pandas": pd.DataFrame(row.to_dicts()),
        "polars": row,
    }


def measure_call_time(function: Callable[[], object]) -> float:
    """Return the CPU time per call, in microseconds."""
    (estimated_time,) = measure_min_times(function, repeat_count=3, clock=time.process_time)
    call_count = 1 + int(ROUND_SECONDS / estimated_time)
    (total_time,) = measure_min_times(
        lambda: [function() for _ in range(call_count)], clock=time.process_time
    )
    return total_time / call_count * 1e6


def run_benchmark() -> None:
    pin_to_one_core()
    for title, shape in DATASET_SHAPES.items():
        X, y = generate_dataset(*shape)
        inputs = convert_to_input_types(X[:1])
        print(f"\n{title + ', in µs':38}", *(f"{type_name:>8}" for type_name in inputs))
        for method_name, method in METHODS.items():
            estimator = resolve_name(method.estimator)().fit(X, y)
            functions = {name: getattr(estimator, name) for name in PREDICT_METHOD_NAMES}
            for name in LEARN_METHOD_NAMES:
                if hasattr(estimator, name):
                    functions[name] = partial(getattr(estimator, name), y=y[:1])
            row_title = f"{method_name} ({len(estimator.model_.manifest.features)} used)"
            for name, function in functions.items():
                times = [measure_call_time(partial(function, row)) for row in inputs.values()]
                cells = (f"{microseconds:8.0f}" for microseconds in times)
                print(f"{row_title:19} {name:18}", *cells, flush=True)


if __name__ == "__main__":
    run_benchmark()
