"""A table of orders with a column of each type that schema inference reads."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
from scipy.special import expit

START = datetime(2023, 1, 1)


def generate_orders(row_count, seed=0):
    """Return the table as a person's CSV spells it, the classes, and each row's true risk."""
    rng = np.random.default_rng(seed)
    times = [START + timedelta(seconds=int(s)) for s in rng.integers(0, 500 * 86_400, row_count)]
    amounts = rng.lognormal(7, 1, row_count)
    rates = rng.uniform(5, 25, row_count)
    terms = rng.choice([36, 60], row_count)
    children = rng.choice(["0", "1", "2", "3+"], row_count)
    is_night = np.isin([time.hour for time in times], (1, 2, 3, 4))
    risks = expit(-2 + 4 * is_night + (rates - 15) / 5 + np.log(amounts / 1000) + (terms == 60))
    risks = expit(np.log(risks / (1 - risks)) - (children == "0"))
    table = pl.DataFrame(
        {
            "created_at": [str(time) for time in times],
            "amount": [f"${amount:,.2f}" for amount in amounts],
            "rate": [f"{rate:.2f}%" for rate in rates],
            "term": [f"{term} months" for term in terms],
            "children": children,
            "branch": rng.choice(["007", "012", "350"], row_count),
            "age": rng.integers(18, 80, row_count),
        }
    )
    return table, np.where(rng.random(row_count) < risks, "fraud", "ok"), risks
