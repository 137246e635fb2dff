"""Estimates from the binned training distribution of one feature."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.features import ContinuousFeature
from ruleengine.drift.bins import Distributions
from ruleengine.utils.typing import Float64Array


class NumberDistribution(NamedTuple):
    """Values are taken to be uniform within each bin."""

    edges: Float64Array
    counts_below: Float64Array  # for each edge

    def compute_quantile(self, fraction: float) -> float:
        return float(np.interp(fraction * self.counts_below[-1], self.counts_below, self.edges))

    def count_nearest(self, values: Float64Array) -> Float64Array:
        """Return the number of examples that are nearest to each of the ascending `values`."""
        bounds = np.concatenate([[-np.inf], values[:-1] + np.diff(values) / 2, [np.inf]])
        return np.asarray(np.diff(np.interp(bounds, self.edges, self.counts_below)))


def get_number_distribution(
    distributions: Distributions | None, feature_index: int, feature: ContinuousFeature
) -> NumberDistribution | None:
    if distributions is None:
        return None
    edges = distributions.layout.get_points(feature_index)
    counts = distributions.counts[distributions.layout.get_bins(feature_index)][: len(edges)]
    if not counts.any():
        return None
    return NumberDistribution(edges.clip(feature.low, feature.high), counts.cumsum())


def get_category_counts(
    distributions: Distributions | None, feature_index: int
) -> dict[int, float]:
    """Return the counts of the frequent categories by index, in descending order."""
    if distributions is None:
        return {}
    indices = distributions.layout.get_points(feature_index).astype(np.int64).tolist()
    counts = distributions.counts[distributions.layout.get_bins(feature_index)].tolist()
    return dict(zip(indices, counts, strict=False))
