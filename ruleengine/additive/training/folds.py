"""Prepares the rows for boosting: their number, their order, and their cross-validation folds."""

import numpy as np

from ruleengine.additive.training.kernels.boosting import FOLD_COUNT, ROW_GROUP_COUNT
from ruleengine.jit.hashing import group_equal_rows
from ruleengine.preprocessing.dataset import Dataset, rank_within_class, subsample_stratified
from ruleengine.utils.typing import UInt8Array

_MAX_ROWS = 200_000
_MAX_VALUES = 16_000_000  # rows times features
_SCORE_BUDGET = 800_000  # rows times the scores of one model, or of all if there are more classes
_MIN_ROWS_PER_CLASS = 30

_MAX_EXPANDED_ROWS = 20_000
_MAX_AGGREGATED_ROWS = 100  # so few rows with counts are taken to be a table of frequencies
_MIN_SHARED_FRACTION = (
    0.15  # or, more rows, if this fraction repeats the features of an earlier one
)


def select_boosting_rows(dataset: Dataset, class_count: int) -> Dataset:
    """Return at most as many of the shuffled rows as boosting handles quickly."""
    max_rows = min(_MAX_ROWS, _MAX_VALUES // dataset.rows.shape[1], _SCORE_BUDGET // class_count)
    max_rows = max(max_rows, _MIN_ROWS_PER_CLASS * class_count)
    return _expand_frequencies(subsample_stratified(dataset, max_rows))


def _expand_frequencies(dataset: Dataset) -> Dataset:
    """Repeat the rows of a frequency table.

    Otherwise a fold would hold out all examples of one class in a cell, and learning from the
    other classes there would look harmful.
    """
    if dataset.counts.max() < 2 or dataset.row_count >= _MAX_EXPANDED_ROWS:
        return dataset
    is_first, _ = group_equal_rows(np.ascontiguousarray(dataset.rows).view(np.int64).copy())
    if dataset.row_count > _MAX_AGGREGATED_ROWS and (~is_first).mean() < _MIN_SHARED_FRACTION:
        return dataset
    scale = min(1.0, _MAX_EXPANDED_ROWS / dataset.counts.sum())
    repeats = np.ceil(dataset.counts * scale).astype(np.int64)
    dataset = dataset._replace(weights=dataset.weights / repeats, counts=dataset.counts / repeats)
    return dataset.select_rows(np.arange(dataset.row_count).repeat(repeats))


def count_models(row_count: int, class_count: int) -> int:
    """Return the number of folds that get a model. Those of two classes fit in one SIMD vector."""
    affordable_count = _SCORE_BUDGET // (2 * row_count * class_count)
    return FOLD_COUNT if class_count <= 2 else min(max(affordable_count, 1), FOLD_COUNT)


def assign_row_groups(dataset: Dataset, is_chronological: bool) -> UInt8Array:
    """Return each row's group. Folds are stratified, or are periods with the latest as fold 0."""
    groups = (rank_within_class(dataset.class_indices) + dataset.class_indices) % ROW_GROUP_COUNT
    if is_chronological:
        recency_ranks = (-dataset.row_indices).argsort(kind="stable").argsort()
        groups += recency_ranks * FOLD_COUNT // dataset.row_count - groups % FOLD_COUNT
    return np.asarray(groups, np.uint8)
