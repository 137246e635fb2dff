"""Compares two `Distributions` column by column, with the population stability index (PSI)."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ruleengine.core.manifest import Manifest
from ruleengine.drift.bins import DOMINANT_FRACTION, Distributions
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array

MIN_THRESHOLD = 0.1  # the customary limit of a negligible change

_FALSE_ALARM_RATE = 0.001  # of a window, over all of its columns
_PSEUDO_COUNT = 1.0


class DriftScores(NamedTuple):
    """Each array has an element for each column."""

    scores: Float64Array
    thresholds: Float64Array
    moved_fractions: Float64Array  # the total variation distance

    @property
    def is_drifted(self) -> BoolArray:
        return self.scores >= self.thresholds


def compute_drift_scores(
    manifest: Manifest, reference: Distributions, current: Distributions
) -> DriftScores:
    """Both must have rows, and the same layout.

    The values that are present, and whether a value is missing, are compared separately, since
    many missing values would dilute a change in the others. So are the numbers outside a dominant
    bin. The highest ratio of score to threshold is reported.
    """
    layout = reference.layout
    counts = np.stack([_reassign_unseen(reference, current), current.counts])
    fractions = counts / [reference.compute_totals(), current.compute_totals()]
    moved_fractions = layout.sum_columns(abs(fractions[0] - fractions[1])) / 2

    column_count = len(layout.is_categorical)
    z_score = NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / column_count)
    missing_counts = counts[:, layout.missing_bins]
    counts[:, layout.missing_bins] = 0
    present_counts = np.add.reduceat(counts, layout.bin_offsets[:-1], axis=1)
    value_scores, value_thresholds = _compute_psi(counts, layout.bin_offsets, z_score)
    is_dominant = counts[0] > DOMINANT_FRACTION * layout.expand_columns(present_counts[0])
    is_dominant &= ~np.repeat(layout.is_categorical, np.diff(layout.bin_offsets))
    other_counts = np.where(is_dominant, 0, counts)
    other_scores, other_thresholds = _compute_psi(other_counts, layout.bin_offsets, z_score)
    has_others = np.add.reduceat(other_counts, layout.bin_offsets[:-1], axis=1).all(axis=0)
    # Only once it shows drift, since few rows make this score noisy.
    reports_others = (
        has_others & (other_scores >= other_thresholds) & (value_scores < value_thresholds)
    )
    value_scores = np.where(reports_others, other_scores, value_scores)
    value_thresholds = np.where(reports_others, other_thresholds, value_thresholds)
    missing_scores, missing_thresholds = _compute_psi(
        np.stack([missing_counts, present_counts], axis=2).reshape(2, -1),
        2 * np.arange(column_count + 1),
        z_score,
    )
    # Dates always move on, and a short window has only some hours, weekdays and months.
    is_date = np.array([*(feature.date is not None for feature in manifest.features), False])
    reports_missing = (
        is_date
        | ~present_counts.all(axis=0)
        | (missing_scores / missing_thresholds > value_scores / value_thresholds)
    )
    return DriftScores(
        np.where(reports_missing, missing_scores, value_scores),
        np.where(reports_missing, missing_thresholds, value_thresholds),
        moved_fractions,
    )


def _reassign_unseen(reference: Distributions, current: Distributions) -> Float64Array:
    """Return the reference's counts, with any surplus of unseen rows moved to the bins that grew.

    Learning turns unseen categories into known ones, which is no change in the inputs.
    """
    layout = reference.layout
    scales = reference.compute_totals() / current.compute_totals()
    growth = current.counts * scales - reference.counts
    surpluses = np.maximum(-growth[layout.unseen_bins], 0)
    growth = np.maximum(growth, 0)
    growth[layout.missing_bins] = 0
    total_growth = layout.sum_columns(growth)
    moved_counts = np.minimum(surpluses, total_growth)
    factors = moved_counts / np.where(total_growth > 0, total_growth, 1)
    counts = reference.counts + growth * layout.expand_columns(factors)
    counts[layout.unseen_bins] -= moved_counts
    return counts


def _compute_psi(
    counts: Float64Array, offsets: Int64Array, z_score: float
) -> tuple[Float64Array, Float64Array]:
    """Return the PSI and its threshold for each range of `counts`, (2, bin_count), in `offsets`."""
    starts, sizes = offsets[:-1], np.diff(offsets)
    totals = np.maximum(np.add.reduceat(counts, starts, axis=1), _PSEUDO_COUNT)
    # Both sides get the same fraction, so that a bin that is empty in both adds nothing.
    smoothing = np.repeat(_PSEUDO_COUNT / totals.min(axis=0), sizes)
    first, second = counts / np.repeat(totals, sizes, axis=1) + smoothing
    scores = np.add.reduceat((first - second) * np.log(first / second), starts)
    # Without drift, PSI / (1/n + 1/m) is chi-squared. This is Wilson and Hilferty's quantile.
    used_bin_counts = np.add.reduceat(counts.any(axis=0), starts, dtype=np.int64)
    degrees_of_freedom = np.maximum(used_bin_counts - 1, 1)
    variance = 2 / (9 * degrees_of_freedom)
    quantiles = degrees_of_freedom * (1 - variance + z_score * np.sqrt(variance)) ** 3
    return scores, np.maximum(quantiles * (1 / totals).sum(axis=0), MIN_THRESHOLD)
