"""Univariate feature selection for data with thousands of columns."""

from collections.abc import Sequence

import numpy as np

from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.preprocessing.dataset import Dataset, subsample_stratified

_MIN_SELECTED_FEATURES, _MAX_SELECTED_FEATURES = 64, 512
_MAX_CELLS = 16_000_000


def select_features(
    features: Sequence[Feature], dataset: Dataset, max_features: int | None = None
) -> list[int]:
    """Return the sorted indices of the features with the highest between-class variance ratio.

    It selects as many features as `dataset` has rows, but at least `_MIN_SELECTED_FEATURES`, and
    never more than `max_features`.
    """
    selected_count = min(
        max(_MIN_SELECTED_FEATURES, dataset.row_count), max_features or _MAX_SELECTED_FEATURES
    )
    if len(features) <= selected_count:
        return list(range(len(features)))
    subset = subsample_stratified(dataset, _MAX_CELLS // len(features))
    values = np.nan_to_num(subset.rows)
    values -= np.median(values, axis=0)
    scales = np.quantile(np.abs(values), 0.9, axis=0)
    values = np.tanh(values / np.where(scales > 0, scales, 1.0))  # bounds the effect of outliers
    values -= values.mean(axis=0)
    class_masks = subset.class_indices == np.unique(subset.class_indices)[:, np.newaxis]
    class_sizes = class_masks.sum(axis=1, keepdims=True)
    between_class_squares = ((class_masks @ values) ** 2 / class_sizes).sum(axis=0)
    scores = between_class_squares / ((values**2).sum(axis=0) + 1e-12)
    # The ratio is meaningless for three or more unordered categories, so those features rank first.
    is_nominal = [
        isinstance(feature, CategoricalFeature) and len(feature.categories) > 2
        for feature in features
    ]
    scores[is_nominal] += 1
    return sorted(np.argsort(-scores, kind="stable")[:selected_count].tolist())
