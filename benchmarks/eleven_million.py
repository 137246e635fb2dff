"""Peak memory of `train --weights own-cell`, as a function of the row count and the rule count."""

import sys
import tempfile
from pathlib import Path

from benchmarks.synthetic import GRID_ARGS, measure_train_command, write_synthetic_parquet

MAX_PEAK_BYTES = 4e9
MAX_MEMORY_GROWTH = 1.25  # for five times the rows and the same rules
CASES = [(2_200_000, 100_000), (11_000_000, 100_000), (11_000_000, None)]  # row and cell counts


def run_benchmark() -> bool:
    peak_sizes = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.parquet")
        for row_count, cell_count in CASES:
            write_synthetic_parquet(path, row_count, cell_count)
            # --maps forces chunked reading, even if the file would fit in memory.
            configurations = {"3 labels": [*GRID_ARGS, "--maps", "8"]}
            if cell_count is None:
                configurations["automatic"] = ["--maps", "8"]
            for name, options in configurations.items():
                result = measure_train_command(path, "--weights", "own-cell", *options)
                print(
                    f"{row_count:>10,} rows, {name:9}: {result.rule_count:>10,} rules, "
                    f"{result.peak_bytes / 1e9:.2f} GB, {result.seconds:.0f} s",
                    flush=True,
                )
                peak_sizes.append(result.peak_bytes)
    return max(peak_sizes) < MAX_PEAK_BYTES and peak_sizes[1] <= MAX_MEMORY_GROWTH * peak_sizes[0]


if __name__ == "__main__":
    sys.exit(not run_benchmark())
