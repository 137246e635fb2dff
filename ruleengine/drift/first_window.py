"""The bins of a model without training distributions, whose reference is its first served rows.

Workers must agree on the bins before any has seen a row. So they count in a fine grid that depends
only on the manifest, and a report merges its bins by the reference.
"""

import numpy as np

from ruleengine.core.features import ContinuousFeature
from ruleengine.core.manifest import Manifest
from ruleengine.drift.bins import (
    BinLayout,
    Distributions,
    select_frequent_categories,
    select_quantile_cuts,
)
from ruleengine.drift.kernels.counting import EXTRA_BIN_COUNT, OTHER_BIN
from ruleengine.drift.stored import read_distributions
from ruleengine.utils.typing import Float64Array, Int64Array

_CATEGORY_COUNT = 64
_INTERVAL_COUNT = 48
_TAIL_DISTANCES = 2.0 ** np.arange(-5, 7)  # from the labels' range, in multiples of its width
_SKEW_FRACTIONS = 2.0 ** np.arange(-13, -5)  # of the range, for values crowded at its low end
_WIDE_FEATURE_THRESHOLD = 500
_WIDE_STEP = 4  # a wider model keeps one in this many points, to bound its memory


def get_counting_layout(manifest: Manifest) -> tuple[BinLayout, Distributions | None]:
    """Return the bins in which served rows are counted, and the training distributions, if any.

    The bins are the same for every revision of a version.
    """
    training = read_distributions(manifest)
    return training.layout if training else _make_fine_layout(manifest), training


def _make_fine_layout(manifest: Manifest) -> BinLayout:
    step = _WIDE_STEP if len(manifest.features) > _WIDE_FEATURE_THRESHOLD else 1
    column_points = [
        _make_fine_edges(feature)[::step].tolist()
        if isinstance(feature, ContinuousFeature)
        else range(_CATEGORY_COUNT // step)
        for feature in manifest.features
    ]
    return BinLayout(manifest, [*column_points, range(_CATEGORY_COUNT)])


def _make_fine_edges(feature: ContinuousFeature) -> Float64Array:
    peaks = sorted({feature.low, feature.high, *(label.peak for label in feature.labels)})
    low, high = peaks[0], peaks[-1]
    width = high - low or abs(low) or 1.0
    positions = np.linspace(0, len(peaks) - 1, _INTERVAL_COUNT + 1)
    edges = [
        low - width * _TAIL_DISTANCES,
        low + width * _SKEW_FRACTIONS,
        np.interp(positions, np.arange(len(peaks)), peaks),
        high + width * _TAIL_DISTANCES,
    ]
    return np.unique(np.concatenate(edges))


class BinMerger:
    """Merges fine bins into those that training would have chosen for the rows of `fine`."""

    def __init__(self, manifest: Manifest, fine: Distributions) -> None:
        column_points, column_targets = [], []
        bin_offset = 0
        for column, is_categorical in enumerate(fine.layout.is_categorical.tolist()):
            points = fine.layout.get_points(column)
            counts = fine.counts[fine.layout.get_bins(column)]
            if is_categorical:
                kept_indices = select_frequent_categories(counts[: len(points)])
                targets = np.full(len(points), len(kept_indices) + OTHER_BIN)
                targets[kept_indices] = np.arange(len(kept_indices))
            else:
                kept_indices = _select_edges(counts[: len(points) + 1])
                targets = kept_indices.searchsorted(np.arange(len(points)))
            extra_targets = len(kept_indices) + np.arange(EXTRA_BIN_COUNT)
            column_points.append(points[kept_indices].tolist())
            column_targets += [bin_offset + targets, bin_offset + extra_targets]
            bin_offset += len(kept_indices) + EXTRA_BIN_COUNT
        self._layout = BinLayout(manifest, column_points)
        self._targets = np.concatenate(column_targets)

    def merge_bins(self, fine: Distributions) -> Distributions:
        counts = np.bincount(self._targets, fine.counts, self._layout.bin_count)
        return Distributions(self._layout, counts.astype(np.float64, copy=False), fine.row_count)


def _select_edges(range_counts: Float64Array) -> Int64Array:
    """Return the indices of the edges to keep. Edge i separates the ranges i and i + 1."""
    used_ranges = np.flatnonzero(range_counts)
    if not len(used_ranges):
        return used_ranges
    cuts = np.array(select_quantile_cuts(range_counts[used_ranges]))
    # Both ends of each gap, so that empty ranges get a bin of their own.
    edges = np.union1d(used_ranges[cuts[:-1]] - 1, used_ranges[cuts[1:] - 1])
    return edges[(edges >= 0) & (edges < len(range_counts) - 1)]
