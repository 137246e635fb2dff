"""The input, the result and the shape-dependent defaults of a search for compact rules."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.features import Feature
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.utils.typing import Int64Array

MAX_LABELS = 20

_CLASS_COUNT_THRESHOLD = 3  # with more classes, a higher label count is evaluated as well
_SMALL_DATASET_THRESHOLD = 1500  # up to this row count, several low label counts are evaluated
_UNDERDETERMINED_MAX_ROWS = 300
_COLUMNS_PER_CLASS = 24  # that feature selection retains in an underdetermined problem


class SearchProblem(NamedTuple):
    features: list[Feature]  # after feature selection
    input_feature_count: int  # before feature selection
    dataset: Dataset  # shuffled, with the class weights applied
    class_count: int
    max_rules: int
    rng: np.random.Generator


class AntecedentSet(NamedTuple):
    column_indices: list[int]  # into `SearchProblem.features`
    features: list[Feature]  # with labels, one per column index
    terms: Int64Array  # (rule_count, len(features))


class CompactSearchConfig(NamedTuple):
    label_count_grid: list[int]  # the label counts to evaluate
    peak_inset_fraction: float  # of the peak candidates, initially outside each outer peak
    min_spacing_fraction: float  # the minimum distance between peaks, relative to the initial one
    penalty_scale: float  # multiplies the rule and condition penalties
    epoch_count: int


def is_underdetermined(row_count: int, feature_count: int) -> bool:
    """Return whether there are so few rows that some features will fit them by chance."""
    return row_count < min(feature_count, _UNDERDETERMINED_MAX_ROWS)


def get_max_columns(row_count: int, feature_count: int, class_count: int) -> int | None:
    if is_underdetermined(row_count, feature_count):
        return _COLUMNS_PER_CLASS * class_count
    return None


def get_default_max_rules(row_count: int, feature_count: int, class_count: int) -> int:
    return (6 if is_underdetermined(row_count, feature_count) else 16) + 2 * class_count


def choose_search_config(
    row_count: int, feature_count: int, class_count: int, label_count: int | None
) -> CompactSearchConfig:
    """Return the settings of the automatic search. A `label_count` of None is searched over."""
    if is_underdetermined(row_count, feature_count):
        # With labels that span the whole range, several features contribute to each prediction.
        return CompactSearchConfig(
            [label_count or 2],
            peak_inset_fraction=0.0,
            min_spacing_fraction=1.0,
            penalty_scale=0.2,
            epoch_count=4,
        )
    label_count_grid = [2, 3, 5] if row_count <= _SMALL_DATASET_THRESHOLD else [7]
    if class_count > _CLASS_COUNT_THRESHOLD:
        label_count_grid.append(min(2 * class_count, MAX_LABELS))
    return CompactSearchConfig(
        [label_count] if label_count else label_count_grid,
        peak_inset_fraction=0.05,
        min_spacing_fraction=0.4,
        penalty_scale=1.0,
        epoch_count=5,
    )
