"""Dataset loading, request encoding and timing, shared by the benchmarks."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from benchmarks.sources import format_download_instructions

DATA_DIRECTORY = Path(os.environ.get("BENCHMARK_DATA", Path(__file__).parent / "data"))
AVAILABLE_CORES = sorted(os.sched_getaffinity(0))


def read_dataset(name: str, classes: list[Any] | None = None) -> pl.DataFrame:
    """Read a public dataset. If `classes` is set, keep only the rows of those classes."""
    path = DATA_DIRECTORY / f"{name}.csv.gz"
    if not path.exists():
        sys.exit(f"{path} does not exist. Its source is:\n{format_download_instructions(name)}")
    table = pl.read_csv(path, infer_schema_length=None)
    return table.filter(pl.col("class").is_in(classes)) if classes else table


def read_dataset_arrays(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return `X` and `y`, with string columns and classes ordinal-encoded in sorted order."""
    table = read_dataset(name).with_columns(
        pl.col(pl.String).exclude("class").rank("dense") - 1, pl.col("class").rank("dense") - 1
    )
    return table.drop("class").cast(pl.Float64).to_numpy(), table["class"].cast(int).to_numpy()


def make_repeated_folds(y: np.ndarray, repeat_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the train and test indices of `repeat_count` stratified 5-fold splits."""
    from sklearn.model_selection import RepeatedStratifiedKFold  # slow import, rarely needed

    return list(RepeatedStratifiedKFold(n_repeats=repeat_count, random_state=2024).split(y, y))


def split_train_test(table: pl.DataFrame, seed: int = 0) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Shuffle `table` and split it into 90% training rows and 10% test rows."""
    shuffled = table.sample(fraction=1, shuffle=True, seed=seed)
    test_count = len(table) // 10
    return shuffled[test_count:], shuffled[:test_count]


def split_features_target(table: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series]:
    return table.drop("class"), table["class"]


def encode_request_lines(features: pl.DataFrame, use_feature_names: bool = True) -> list[bytes]:
    """Return a newline-terminated `/classify` body for each row."""
    rows = features.iter_rows(named=True) if use_feature_names else features.iter_rows()
    return [msgspec.json.encode({"features": row}) + b"\n" for row in rows]


def encode_labeled_examples(table: pl.DataFrame) -> list[bytes]:
    """Return a `/learn` example for each row, without a line terminator."""
    X, y = split_features_target(table)
    return [
        msgspec.json.encode({"features": row, "class": class_value})
        for row, class_value in zip(X.iter_rows(named=True), y, strict=True)
    ]


def pin_to_one_core() -> None:
    """Restrict the calling thread, and the processes that it starts, to the first core."""
    os.sched_setaffinity(0, AVAILABLE_CORES[:1])


def pin_to_other_cores() -> None:
    """Restrict the calling thread, and the processes that it starts, to all but the first core."""
    os.sched_setaffinity(0, AVAILABLE_CORES[1:])


def measure_min_times(
    *functions: Callable[[], object],
    repeat_count: int = 5,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Return each function's minimum time in seconds. Interleaving exposes all to equal noise."""
    min_times = [float("inf")] * len(functions)
    for _ in range(repeat_count):
        for index, function in enumerate(functions):
            start_time = clock()
            function()
            min_times[index] = min(min_times[index], clock() - start_time)
    return min_times
