"""Computes an estimator's probabilities and accuracy on a Dask frame, by partition."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
lazy import pandas as pd  # optional, but installed with Dask

from ruleengine.preprocessing.containers import is_dask_frame
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import AnyArray, Float64Array

# Returns the weight of the correctly classified rows, and that of all rows.
type WeightCounter = Callable[[Any, Any, Any], Float64Array]


def _predict_partition(
    predict_proba: Callable[[Any], Float64Array], classes: AnyArray, partition: Any
) -> Any:
    probabilities = predict_proba(partition) if len(partition) else np.empty((0, len(classes)))
    return pd.DataFrame(probabilities, partition.index, classes)


def predict_dask_probabilities(
    predict_proba: Callable[[Any], Float64Array], X: Any, classes: AnyArray
) -> Any:
    """Return a lazy Dask frame with the rows of `X`, and a column for each of `classes`."""
    predict = partial(_predict_partition, predict_proba, classes)
    return X.map_partitions(predict, meta=predict(X._meta))


def _count_partition(count_weights: WeightCounter, X: Any, y: Any, weights: Any) -> Any:
    return pd.DataFrame([count_weights(X, y, weights) if len(X) else np.zeros(2)])


def count_dask_weights(
    count_weights: WeightCounter, X: Any, y: Any, sample_weight: Any
) -> Float64Array:
    """Return the sum of `count_weights` over the partitions of `X`, `y` and `sample_weight`."""
    columns = [y] if sample_weight is None else [y, sample_weight]
    if not all(is_dask_frame(column) and column.npartitions == X.npartitions for column in columns):
        raise InputError(
            "with a Dask frame, y and sample_weight must be Dask series with the same partitions"
        )
    counts = X.map_partitions(
        partial(_count_partition, count_weights),
        y,
        sample_weight,
        meta={0: np.float64, 1: np.float64},
        align_dataframes=False,
    )
    return np.asarray(counts.sum().compute())
