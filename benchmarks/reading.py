"""Times `read_training_data` beside polars' own readers, on clean generated files."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.common import measure_min_times
from ruleengine.io.training_data import read_training_data

ROW_COUNT = 1_000_000
MAX_TIME_RATIO = 1.5
SCALE_FACTOR = 10
MAX_GROWTH = 1.25 * SCALE_FACTOR  # linear, with a margin for noise


class FileFormat(NamedTuple):
    write: Callable[[pl.DataFrame, Path], object]
    read: Callable[[Path], pl.DataFrame]


FORMATS = {
    "csv": FileFormat(partial(pl.DataFrame.write_csv, datetime_format="%FT%T"), pl.read_csv),
    "parquet": FileFormat(pl.DataFrame.write_parquet, pl.read_parquet),
    "ndjson": FileFormat(pl.DataFrame.write_ndjson, pl.read_ndjson),
}


def make_table(row_count: int) -> pl.DataFrame:
    """Return an identifier, a timestamp, 6 floats, 3 integers, 3 categories and a class."""
    rng = np.random.default_rng(0)

    def draw_categories(prefix: str, category_count: int) -> pl.Series:
        categories = pl.Series([f"{prefix}{index}" for index in range(category_count)])
        return categories.gather(rng.integers(category_count, size=row_count))

    milliseconds = 1000 * rng.integers(1_700_000_000, 1_730_000_000, row_count)
    return pl.DataFrame(
        {
            "id": "T" + pl.int_range(row_count, eager=True).cast(pl.String).str.zfill(9),
            "created_at": pl.Series(milliseconds).cast(pl.Datetime("ms")),
            **{
                f"float{index}": rng.normal(50, 30, row_count).round(index) for index in range(1, 7)
            },
            **{f"integer{index}": rng.integers(100**index, size=row_count) for index in (1, 2, 3)},
            **{f"category{count}": draw_categories("kind", count) for count in (3, 30, 300)},
            "class": draw_categories("class", 2),
        }
    )


def measure_format(name: str, row_count: int, repeat_count: int) -> tuple[float, float]:
    """Print and return the seconds that `read_training_data` and polars take."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"data.{name}")
        FORMATS[name].write(make_table(row_count), path)
        seconds, polars_seconds = measure_min_times(
            partial(read_training_data, [path], "class", has_header=True),
            partial(FORMATS[name].read, path),
            repeat_count=repeat_count,
        )
    print(
        f"{name:8}{row_count:>11,} rows: {seconds:6.2f} s, polars {polars_seconds:6.2f} s, "
        f"ratio {seconds / polars_seconds:.2f}",
        flush=True,
    )
    return seconds, polars_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--skip-scaling", action="store_true", help="omit the larger files")
    arguments = parser.parse_args()
    is_target_met = True
    for name in arguments.formats:
        seconds, polars_seconds = measure_format(name, ROW_COUNT, repeat_count=5)
        is_target_met &= seconds <= MAX_TIME_RATIO * polars_seconds
        if not arguments.skip_scaling:
            large_seconds, _ = measure_format(name, SCALE_FACTOR * ROW_COUNT, repeat_count=2)
            print(f"{name:8}{SCALE_FACTOR} times the rows: {large_seconds / seconds:.1f}x the time")
            is_target_met &= large_seconds <= MAX_GROWTH * seconds
    sys.exit(not is_target_met)


if __name__ == "__main__":
    main()
