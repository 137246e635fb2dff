"""Synthetic Parquet files with 28 features, and measurement of `fuzzyserve train` on them."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow.parquet

from tests.support.processes import FUZZYSERVE_COMMAND

FEATURE_COUNT = 28
GRID_ARGS = ["--labels", "3", "--partition", "uniform", "--features", "all"]

_WRITE_BATCH_SIZE = 100_000


class TrainResult(NamedTuple):
    seconds: float
    peak_bytes: int  # resident set size
    rule_count: int


def write_synthetic_parquet(path: Path, row_count: int, cell_count: int | None) -> None:
    """Write rows in `cell_count` cells of a three-label grid, or uniform rows if it is `None`."""
    required_bytes = 2 * row_count * FEATURE_COUNT * 8
    if shutil.disk_usage(path.parent).free < required_bytes:
        sys.exit(f"{path.parent} needs {required_bytes:,} bytes of free space")
    rng = np.random.default_rng(0)
    cells = rng.integers(3, size=(cell_count or 0, FEATURE_COUNT), dtype=np.int8)

    def generate_batch(size: int) -> pyarrow.Table:
        values = rng.random((size, FEATURE_COUNT))
        if cell_count:
            centers = cells[rng.integers(cell_count, size=size)] / 2
            values = (centers + (values - 0.5) * 0.48).clip(0, 1)
        signal = values[:, :4].sum(axis=1) + rng.normal(0, 0.3, size) > 2
        return pl.DataFrame(values).with_columns(signal=signal.astype(np.int8)).to_arrow()

    options = {"compression": "none", "use_dictionary": False}
    with pyarrow.parquet.ParquetWriter(path, generate_batch(1).schema, **options) as writer:
        for offset in range(0, row_count, _WRITE_BATCH_SIZE):
            writer.write_table(generate_batch(min(_WRITE_BATCH_SIZE, row_count - offset)))


def measure_train_command(path: Path, *options: str) -> TrainResult:
    model_path = path.with_suffix(".fuzzy")
    command = [*FUZZYSERVE_COMMAND, "train", path, "--target", "signal", "--out", model_path]
    command += options
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output = process.stdout.read().decode()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(output)
    seconds = time.perf_counter() - start_time
    # The summary line starts with "PATH: 1,234 rules".
    rule_count = int(output.partition(f"{model_path}: ")[2].split()[0].replace(",", ""))
    return TrainResult(seconds, usage.ru_maxrss * 1024, rule_count)
