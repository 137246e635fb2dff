"""Runs an exported query, and checks it against the library."""

import numpy as np
import polars as pl

from ruleengine.sql.export import export_sql

TOLERANCE = 1e-6


def score_in_database(database, estimator, frame):
    database.load_table(frame.with_columns(row_id=pl.int_range(pl.len())))
    query = export_sql(estimator, dialect=database.dialect, ids=["row_id"])
    return database.run_query(query).sort("row_id").drop("row_id")


def assert_same_predictions(result, estimator, frame):
    assert result["error"].drop_nulls().to_list() == []
    _, batch = estimator._classify_with_errors(frame, probabilities=True)
    probabilities = result.select(pl.selectors.starts_with("probability_")).to_numpy()
    np.testing.assert_allclose(probabilities, batch.probabilities, rtol=0, atol=TOLERANCE)
    np.testing.assert_allclose(
        result["confidence"], batch.get_confidences(), rtol=0, atol=TOLERANCE
    )
    assert result["class"].to_list() == estimator.predict(frame).tolist()
    assert result["covered"].to_list() == batch.predictions["covered"].tolist()


def assert_exact_export(database, estimator, frame):
    result = score_in_database(database, estimator, frame)
    assert_same_predictions(result, estimator, frame)
    return result
