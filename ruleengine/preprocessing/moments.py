"""Robust means and standard deviations of features, from which a transfer detects shifts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.core.features import ContinuousFeature, Feature
from ruleengine.utils.typing import Float64Array

MAX_MOMENT_ROWS = 4096

_CLIP_DEVIATIONS = 3.0  # values are clipped to this many standard deviations from the mean
_CLIP_ITERATIONS = 2
_QUANTIZATION_STEPS = 2.0**20  # stored moments are quantized, so that row order has no effect


class Moments(NamedTuple):
    means: Float64Array  # (column_count,)
    deviations: Float64Array  # (column_count,)


def compute_moments(rows: Float64Array, weights: Float64Array) -> Moments:
    """Return the weighted moments of each column, with outliers clipped so they cannot dominate."""
    is_present = ~np.isnan(rows)
    values = np.where(is_present, rows, 0.0)
    scales = abs(values).max(axis=0, initial=np.finfo(float).tiny)  # keeps the squares finite
    values /= scales
    total_weights = np.maximum(weights @ is_present, np.finfo(float).tiny)
    for _ in range(_CLIP_ITERATIONS + 1):
        means = weights @ (values * is_present) / total_weights
        deviations = np.sqrt(weights @ ((values - means) * is_present) ** 2 / total_weights)
        margins = _CLIP_DEVIATIONS * deviations
        values.clip(means - margins, means + margins, out=values)
    # The deviation of a constant column is only rounding error.
    return Moments(means * scales, np.where(deviations > 1e-13, deviations * scales, 0.0))


def add_moments(
    features: Sequence[Feature], columns: Sequence[Float64Array], weights: Float64Array
) -> list[Feature]:
    """Return `features`, with `moments` set for each continuous one that is not constant."""
    updated_features = list(features)
    feature_indices = [
        index for index, feature in enumerate(features) if isinstance(feature, ContinuousFeature)
    ]
    if not feature_indices:
        return updated_features
    sample_size = min(len(weights), MAX_MOMENT_ROWS)
    row_indices = np.linspace(0, len(weights) - 1, sample_size).round().astype(np.int64)
    rows = np.stack([columns[index][row_indices] for index in feature_indices]).T
    means, deviations = compute_moments(rows, weights[row_indices])
    for index, mean, deviation in zip(
        feature_indices, means.tolist(), deviations.tolist(), strict=True
    ):
        _, exponent = math.frexp(deviation)
        step = math.ldexp(1 / _QUANTIZATION_STEPS, exponent)
        if deviation and step:  # `step` underflows to 0 for a subnormal deviation
            moments = (round(mean / step) * step, round(deviation / step) * step)
            updated_features[index] = features[index].model_copy(update={"moments": moments})
    return updated_features
