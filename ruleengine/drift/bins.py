"""The bins of a model's features and predictions. One flat array holds the counts of all."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.core.manifest import Manifest
from ruleengine.core.predictions import PredictionBatch
from ruleengine.drift.kernels.counting import (
    EXTRA_BIN_COUNT,
    MISSING_BIN,
    UNSEEN_BIN,
    RowArgs,
    add_first_row,
    add_rows,
    pack_row_args,
)
from ruleengine.jit.compile import bind_kernel
from ruleengine.utils.typing import Float64Array, Int64Array, as_readonly

MAX_CATEGORY_BINS = 20
DOMINANT_FRACTION = 0.5  # of a column's values, above which one bin dilutes changes in the others

_MIN_CATEGORY_ROWS = 20
_MAX_SINGLETON_FRACTION = 0.1  # with more, many categories are still unseen
_MAX_QUANTILE_COUNT = 10
_MIN_QUANTILE_ROWS = 20


class BinLayout:
    """Has a column for each feature, and a last one for the predicted class.

    A continuous column's points are its edges. A categorical one's are the indices of the
    categories or classes that have their own bin; learning never reassigns those.
    """

    def __init__(self, manifest: Manifest, column_points: Sequence[Sequence[float]]) -> None:
        self.is_categorical = np.array(
            [*(feature.type == "categorical" for feature in manifest.features), True]
        )
        self.points = np.fromiter(chain.from_iterable(column_points), np.float64)
        self.point_offsets = np.cumsum([0, *map(len, column_points)])
        self.bin_offsets = self.point_offsets + EXTRA_BIN_COUNT * np.arange(len(column_points) + 1)
        self.bin_count = int(self.bin_offsets[-1])
        self.unseen_bins = self.bin_offsets[1:] - EXTRA_BIN_COUNT + UNSEEN_BIN
        self.missing_bins = self.bin_offsets[1:] - EXTRA_BIN_COUNT + MISSING_BIN

    def has_same_bins(self, other: BinLayout) -> bool:
        return np.array_equal(self.point_offsets, other.point_offsets) and np.array_equal(
            self.points, other.points
        )

    def get_points(self, column: int) -> Float64Array:
        return self.points[self.point_offsets[column] : self.point_offsets[column + 1]]

    def get_bins(self, column: int) -> slice:
        return slice(self.bin_offsets[column], self.bin_offsets[column + 1])

    def sum_columns(self, values: Float64Array) -> Float64Array:
        """Return the sum of `values`, which has one element for each bin, in each column."""
        return np.add.reduceat(values, self.bin_offsets[:-1])

    def expand_columns(self, values: Float64Array) -> Float64Array:
        """Repeat each column's element of `values` for each of its bins."""
        return np.repeat(values, np.diff(self.bin_offsets))


class Distributions(NamedTuple):
    """Counts may be fractional. The predictions may be counted on only some of the rows."""

    layout: BinLayout
    counts: Float64Array  # (bin_count,)
    row_count: float

    def compute_totals(self) -> Float64Array:
        """Return, for each bin, the positive number of rows in its column."""
        totals = self.layout.sum_columns(self.counts)
        return self.layout.expand_columns(np.where(totals > 0, totals, 1))


class RowBinner:
    """Counts rows that are encoded for one manifest. Immutable."""

    def __init__(
        self, layout: BinLayout, manifest: Manifest, previous: RowBinner | None = None
    ) -> None:
        """With `previous`, of the same layout, only the features that changed are encoded again."""
        self.layout = layout
        self._features: Sequence[Feature] = manifest.features
        self._points: Float64Array = (previous._points if previous else layout.points).copy()
        for column, feature in enumerate(manifest.features):
            is_unchanged = previous and previous._features[column] is feature
            if not is_unchanged and isinstance(feature, CategoricalFeature):
                start, end = layout.point_offsets[column : column + 2]
                self._points[start:end] = _encode_categories(feature, layout.get_points(column))

    def _make_args(
        self, rows: Float64Array, batch: PredictionBatch, counts: Float64Array
    ) -> RowArgs:
        # The kernels check no bounds.
        assert batch.novel_mask.shape == rows.shape == (len(rows), len(self._features))
        assert counts.shape[1] >= self.layout.bin_count
        tables = self._points, self.layout.point_offsets, self.layout.is_categorical
        rows = as_readonly(rows.astype(np.float64, copy=False))
        return tables, rows, batch.novel_mask, batch.predictions, counts

    def count_rows(
        self, rows: Float64Array, batch: PredictionBatch, row_indices: Int64Array, block_size: int
    ) -> Float64Array:
        """Return the counts of each `block_size` of `row_indices`, (block_count, bin_count).

        `batch` must have its `novel_mask`.
        """
        counts = np.zeros((-(-len(row_indices) // block_size), self.layout.bin_count))
        add_rows(self._make_args(rows, batch, counts), row_indices, block_size)
        return counts

    def bind_buffers(
        self, row: Float64Array, batch: PredictionBatch, counts: Float64Array
    ) -> Callable[[], bool]:
        """Bind `add_first_row` to one-row buffers. `counts` ends with the number of rows."""
        assert len(counts) == self.layout.bin_count + 1
        return bind_kernel(add_first_row, pack_row_args(self._make_args(row, batch, counts[None])))


def _encode_categories(feature: CategoricalFeature, indices: Float64Array) -> list[float]:
    """NaN, which equals no value, stands for a category that has not been learned yet."""
    categories = feature.categories
    return [
        (float(categories[index]) if feature.is_numeric else index)
        if index < len(categories)
        else np.nan
        for index in map(int, indices.tolist())
    ]


def select_frequent_categories(counts: Float64Array) -> Int64Array:
    """Return the indices of the categories that get their own bin, by descending count."""
    indices = np.flatnonzero(counts)
    singleton_count = np.count_nonzero(counts[indices] <= 1)
    if len(indices) > MAX_CATEGORY_BINS or singleton_count > _MAX_SINGLETON_FRACTION * counts.sum():
        # The highest of many small counts are high by chance, which later rows would not repeat.
        indices = np.flatnonzero(counts >= _MIN_CATEGORY_ROWS)
    return indices[np.argsort(-counts[indices], kind="stable")[:MAX_CATEGORY_BINS]]


def select_quantile_cuts(counts: Float64Array) -> list[int]:
    """Return the ascending indices, including both ends, that split `counts` into quantiles.

    An element that would fill a quantile by itself is separated from both of its neighbors. Beside
    a dominant one, such as 0 in an amount, the others get quantiles of their own.
    """
    other_counts = np.where(counts > DOMINANT_FRACTION * counts.sum(), 0, counts)
    if 2 * _MIN_QUANTILE_ROWS <= other_counts.sum() < counts.sum():
        dominant_index = int(counts.argmax())
        other_cuts = _split_evenly(other_counts, _MAX_QUANTILE_COUNT // 2)
        return sorted({dominant_index, dominant_index + 1, *other_cuts})
    return _split_evenly(counts, _MAX_QUANTILE_COUNT)


def _split_evenly(counts: Float64Array, max_quantile_count: int) -> list[int]:
    cumulative_counts = np.concatenate([[0.0], counts.cumsum()])
    total = float(cumulative_counts[-1])
    quantile_count = int(min(max(total // _MIN_QUANTILE_ROWS, 2), max_quantile_count))
    targets = np.arange(1, quantile_count) * (total / quantile_count)
    cuts = cumulative_counts.searchsorted(targets)
    cuts -= cumulative_counts[cuts] - targets > targets - cumulative_counts[cuts - 1]
    frequent_indices = np.flatnonzero(counts * quantile_count >= total)
    frequent_cuts = (*frequent_indices.tolist(), *(frequent_indices + 1).tolist())
    return sorted({0, len(counts), *cuts.tolist(), *frequent_cuts})
