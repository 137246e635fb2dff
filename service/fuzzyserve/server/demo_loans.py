"""Generates the synthetic loans on which the demo's additive model is trained."""

import numpy as np
import polars as pl

TARGET = "outcome"

# For each category, its probability and what it adds to the log-odds of a default.
_JOBS = {
    "employed": (0.55, -0.4),
    "freelance": (0.2, 0.0),
    "retired": (0.15, -0.2),
    "unemployed": (0.1, 1.5),
}
_HOUSING = {"owner": (0.4, -0.6), "tenant": (0.45, 0.3), "family": (0.15, 0.1)}


def generate_loans(row_count: int, seed: int = 0) -> pl.DataFrame:
    rng = np.random.default_rng(seed)

    def draw_categories(table: dict[str, tuple[float, float]]) -> tuple[pl.Series, pl.Series]:
        probabilities, effects = zip(*table.values(), strict=True)
        indices = rng.choice(len(table), row_count, p=probabilities)
        return pl.Series(list(table))[indices], pl.Series(effects)[indices]

    job, job_effect = draw_categories(_JOBS)
    housing, housing_effect = draw_categories(_HOUSING)
    age = rng.integers(18, 76, row_count)
    income = rng.lognormal(8, 0.45, row_count).round(-1)
    amount = rng.gamma(3, 4000, row_count).round(-2)
    months = rng.choice([12, 24, 36, 48, 60], row_count)
    late_payments = rng.poisson(0.6, row_count)
    credit_score = rng.normal(680, 60, row_count).round()
    has_score = rng.random(row_count) > 0.1
    log_odds = (
        (job_effect + housing_effect).to_numpy()
        - 2.6
        - 1.8 * (np.log(income) - 8)
        + 1.4 * (age < 26)
        + 0.7 * late_payments
        + 0.015 * (months - 36)
        + np.where(has_score, (680 - credit_score) / 60, 1.2)
        # The interaction: a large amount is a risk mostly for freelancers.
        + np.where((job == "freelance").to_numpy(), 3.0, 0.3) * np.tanh((amount - 11_000) / 5000)
    )
    columns = {
        "age": age,
        "income": income,
        "amount": amount,
        "months": months,
        "credit_score": np.where(has_score, credit_score, np.nan),
        "late_payments": late_payments,
        "job": job,
        "housing": housing,
        TARGET: np.where(rng.logistic(size=row_count) < log_odds, "defaulted", "repaid"),
    }
    return pl.DataFrame(columns, nan_to_null=True)
