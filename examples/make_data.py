"""Writes the synthetic loan data that the documentation's examples use."""

from pathlib import Path

import numpy as np
import polars as pl

from fuzzyserve.server import demo_loans

OUTPUT_DIRECTORY = Path(__file__).parent


def generate_loans(row_count: int, seed: int) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    income = rng.lognormal(8.2, 0.4, row_count).round(-1)
    debt = rng.gamma(3, 3000, row_count).round(-2)
    job_categories = ["employed", "freelance", "retired", "student"]
    job = rng.choice(job_categories, row_count, p=[0.5, 0.2, 0.2, 0.1])
    max_debt = income * np.where(np.isin(job, ["freelance", "student"]), 2, 4)
    is_repaid = debt * rng.lognormal(0, 0.15, row_count) < max_debt
    columns = {
        "id": np.arange(row_count) + 1000 * seed,
        "income": income.astype(int),
        "debt": debt.astype(int),
        "job": job,
        "outcome": np.where(is_repaid, "repaid", "defaulted"),
    }
    is_missing = pl.Series(rng.random(row_count) < 0.02)
    return pl.DataFrame(columns).with_columns(pl.when(~is_missing).then(pl.col("income")))


def write_credit_files(directory: Path, history_count: int, application_count: int) -> None:
    """Write the tutorial's files: the demo's loans, with an id and a country that has no effect."""
    row_count = history_count + application_count
    countries = np.random.default_rng(0).choice(["XA", "XB", "XC"], row_count, p=[0.03, 0.57, 0.4])
    loans = demo_loans.generate_loans(row_count, seed=1).select(
        pl.int_range(1, row_count + 1).cast(pl.String).str.zfill(6).alias("id"),
        pl.Series("country", countries),
        pl.all(),
    )
    loans = loans.cast({pl.Float64: pl.Int64})
    loans.head(history_count).write_csv(directory / "history.csv")
    applications = loans.tail(application_count)
    applications.drop(demo_loans.TARGET).write_csv(directory / "applications.csv")
    applications.select("id", demo_loans.TARGET).write_csv(directory / "outcomes.csv")


def main() -> None:
    generate_loans(600, seed=1).write_csv(OUTPUT_DIRECTORY / "loans.csv")
    yearly_loans = generate_loans(80, seed=2).with_columns(pl.col("income") * 12)
    yearly_loans.write_csv(OUTPUT_DIRECTORY / "yearly-incomes.csv")
    applications = generate_loans(3, seed=3)
    requests = applications.select("id", features=pl.struct("income", "debt", "job"))
    requests.write_ndjson(OUTPUT_DIRECTORY / "applications.ndjson")
    write_credit_files(OUTPUT_DIRECTORY / "credit", history_count=2000, application_count=200)


if __name__ == "__main__":
    main()
