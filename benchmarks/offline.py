"""`compare` and `export` at ten times the size, and exported queries against the library."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import polars as pl

import ruleengine
from benchmarks.common import (
    measure_min_times,
    read_dataset,
    split_features_target,
    split_train_test,
)
from tests.support.databases import open_duckdb, run_postgres
from tests.support.processes import FUZZYSERVE_COMMAND
from tests.support.sql_export import TOLERANCE, score_in_database

DATASET_NAMES = ["credit_scoring", "telco_churn", "adult", "amazon_access", "readmission", "letter"]
METHOD_NAMES = ["additive", "compact"]
ROW_COUNTS = (2_000, 20_000)
COMPARED_ROW_COUNTS = (50_000, 500_000)


def measure_command(*arguments: object) -> float:
    command = [*FUZZYSERVE_COMMAND, *map(str, arguments)]
    run = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    return measure_min_times(run, repeat_count=2)[0]


def measure_query(database, path: Path, test_rows: pl.DataFrame) -> tuple[float, str]:
    """Return the largest error of a probability, and the times for `ROW_COUNTS` as text."""
    estimator = ruleengine.load(path)
    result = score_in_database(database, estimator, test_rows)
    probabilities = result.select(f"probability_{value}" for value in estimator.classes_)
    error = abs(probabilities.to_numpy() - estimator.predict_proba(test_rows)).max()
    query = ruleengine.export_sql(estimator, dialect=database.dialect)
    run = partial(database.run_query, f"SELECT SUM(confidence) FROM ({query}) AS result")
    times = []
    for row_count in ROW_COUNTS:
        database.load_table(test_rows.sample(row_count, with_replacement=True, seed=0))
        times += measure_min_times(run, repeat_count=1)
    return error, " and ".join(f"{seconds:.2f}" for seconds in times)


def measure_comparison(paths: list[Path], test_rows: pl.DataFrame) -> str:
    data_path = paths[0].with_name("rows.csv")
    times = []
    for row_count in COMPARED_ROW_COUNTS:
        test_rows.sample(row_count, with_replacement=True, seed=0).write_csv(data_path)
        times.append(measure_command("compare", *paths, data_path, "--target", "class"))
    return " and ".join(f"{seconds:.1f}" for seconds in times)


def main() -> None:
    print(f"Seconds for {ROW_COUNTS} rows in a database, and {COMPARED_ROW_COUNTS} in compare")
    is_exact = True
    with (
        tempfile.TemporaryDirectory() as directory,
        open_duckdb() as duckdb,
        run_postgres() as postgres,
    ):
        postgres.connection.execute("SET jit = off; SET max_parallel_workers_per_gather = 0")
        for name in sys.argv[1:] or DATASET_NAMES:
            train_rows, test_rows = split_train_test(read_dataset(name))
            paths = [Path(directory, f"{method}.fuzzy") for method in METHOD_NAMES]
            for method, path in zip(METHOD_NAMES, paths, strict=True):
                estimator = ruleengine.create_estimator(method)
                estimator.fit(*split_features_target(train_rows)).save(path)
                query_path = path.with_suffix(".sql")
                seconds = measure_command("export", path, "--output", query_path)
                line = f"{name}, {method}, {estimator.n_rules_:,} rules: export {seconds:.1f}"
                line += f" ({query_path.stat().st_size / 1e6:.2f} MB)"
                for database in (duckdb, postgres):
                    error, times = measure_query(database, path, test_rows)
                    is_exact &= error <= TOLERANCE
                    line += f"; {database.dialect} {times}, error {error:.0e}"
                print(line, flush=True)
            print(f"{name}: compare {measure_comparison(paths, test_rows)}", flush=True)
    sys.exit(not is_exact)


if __name__ == "__main__":
    main()
