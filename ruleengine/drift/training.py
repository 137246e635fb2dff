"""Measures the distributions of a trained model's features and predictions, and stores them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ruleengine.core.features import CategoricalFeature
from ruleengine.core.kernels.category_lookup import look_up_categories
from ruleengine.core.learner import Learner, ProgressCallback
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model
from ruleengine.core.predictions import PredictionBatch
from ruleengine.drift.bins import (
    BinLayout,
    Distributions,
    RowBinner,
    select_frequent_categories,
    select_quantile_cuts,
)
from ruleengine.drift.stored import add_distributions
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.dataset import is_all_integral, validate_sample_weight
from ruleengine.preprocessing.frames import encode_frame
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array

_MAX_ROWS = 10_000
_MAX_PREDICTED_ROWS = 1000
_MAX_CELLS = 2_000_000
_MIN_ROW_LIMIT = 2000  # for a wide table
_DRAWS_PER_ROW = 10  # enough to represent fractional weights
_MAX_MARGIN_DEVIATIONS = 0.125
_CONSTANT_MARGIN = 1e-3  # relative to the value


class ReferenceSample(NamedTuple):
    rows: Float64Array  # repeated in proportion to their weights
    row_weight: float  # times their number, that of independent rows which are as informative


def _draw_rows(weights: Float64Array, feature_count: int) -> tuple[Int64Array, float]:
    """Return the row indices and the `row_weight` of a `ReferenceSample`."""
    max_rows = min(max(_MAX_CELLS // feature_count, _MIN_ROW_LIMIT), _MAX_ROWS)
    cumulative_weights = weights.cumsum()
    total = effective_size = cumulative_weights[-1]
    if not is_all_integral(weights):
        effective_size = 1 / np.square(weights / total).sum()  # Kish's formula
        max_rows = min(max_rows, _DRAWS_PER_ROW * len(weights))
    elif total <= max_rows:
        return np.repeat(np.arange(len(weights)), weights.astype(np.int64)), 1.0
    # One draw from each of `max_rows` intervals of equal weight.
    fractions = (np.arange(1, max_rows + 1) - np.random.default_rng(0).random(max_rows)) / max_rows
    indices = cumulative_weights.searchsorted(fractions * total)
    return indices, min(float(effective_size) / max_rows, 1.0)


def fit_with_distributions(
    learner: Learner, X: Any, y: Any, weights: Any, estimate: bool, progress: ProgressCallback
) -> Model:
    """Call `Learner.fit_model`, and store the distributions of its rows in the model."""
    frame = as_frame(X)
    model = learner.fit_model(frame, y, weights, estimate, progress)
    return store_distributions(model, sample_table(model.manifest, frame, weights))


def sample_table(manifest: Manifest, X: Any, sample_weight: Any) -> ReferenceSample:
    """Sample the arguments of `fit`, which training has validated, and encode the rows."""
    frame = as_frame(X)
    weights = validate_sample_weight(sample_weight, frame.row_count)
    indices, row_weight = _draw_rows(weights, len(manifest.features))
    if len(indices) != frame.row_count or (weights != 1).any():
        frame = frame.select_rows(indices)
    return ReferenceSample(encode_frame(frame, manifest), row_weight)


def sample_rows(rows: Float64Array, weights: Float64Array) -> ReferenceSample:
    indices, row_weight = _draw_rows(weights, rows.shape[1])
    return ReferenceSample(rows[indices], row_weight)


def store_distributions(model: Model, sample: ReferenceSample) -> Model:
    """Record in the manifest of `model` how `sample` is distributed, and return `model`."""
    manifest = model.manifest
    rows, row_weight = sample
    if not manifest.allows_all_missing:
        rows = rows[~np.isnan(rows).all(axis=1)]
    if not len(rows):
        return model
    # Only some rows are classified, which for some models takes longer than training.
    predicted_indices = np.random.default_rng(0).permutation(len(rows))[:_MAX_PREDICTED_ROWS]
    predictions = model.classify_rows(rows[predicted_indices], use_threads=False).predictions
    class_indices = predictions["class_index"]
    batch = PredictionBatch.allocate_buffers(rows, 0, probabilities=False, novel=True)
    batch.predictions["class_index"][predicted_indices] = class_indices
    column_points: list[Sequence[float]] = []
    for column, feature in enumerate(manifest.features):
        if isinstance(feature, CategoricalFeature):
            category_indices = look_up_categories(feature, rows[:, column])
            batch.novel_mask[:, column] = is_unseen = _find_unseen_rows(feature, category_indices)
            unseen_indices = set(category_indices[is_unseen].tolist())
            indices = _select_categories(category_indices, row_weight)
            column_points.append([index for index in indices if index not in unseen_indices])
        else:
            column_points.append(_compute_edges(rows[:, column], row_weight))
            batch.novel_mask[:, column] = False
    batch.predictions["novel"] = batch.novel_mask.any(axis=1)
    prediction_weight = min(row_weight * len(rows) / len(class_indices), 1.0)
    column_points.append(_select_categories(class_indices, prediction_weight))
    binner = RowBinner(layout := BinLayout(manifest, column_points), manifest)
    counts = binner.count_rows(rows, batch, np.arange(len(rows)), len(rows))[0] * row_weight
    class_bins = layout.get_bins(len(manifest.features))
    (class_counts,) = binner.count_rows(rows, batch, predicted_indices, len(rows))[:, class_bins]
    counts[class_bins] = class_counts * prediction_weight
    distributions = Distributions(layout, counts, len(rows) * row_weight)
    model.set_training_info(add_distributions(manifest.training_info, distributions))
    return model


def _select_categories(indices: Int64Array, row_weight: float) -> list[int]:
    counts: Float64Array = np.bincount(indices[indices >= 0]).astype(np.float64) * row_weight
    return list(select_frequent_categories(counts).tolist())


def _find_unseen_rows(feature: CategoricalFeature, category_indices: Int64Array) -> BoolArray:
    """Return the rows whose category is unknown, or would be without that row.

    Their fraction estimates that of unseen categories among new rows (Good-Turing).
    """
    is_known = category_indices >= 0
    if not feature.rare_counts:
        return ~is_known
    counts = feature.count_column
    indices = np.unique(category_indices[is_known]).tolist()
    singletons = [index for index in indices if counts[index] == 1]
    return ~is_known | np.isin(category_indices, singletons)


def _compute_edges(values: Float64Array, row_weight: float) -> list[float]:
    """Return edges near the quantiles and just outside the range.

    No edge is on a value, so rounding to float32 changes no bin. A wide gap gets an edge near each
    end, so that a shift by less than the gap is noticed too.
    """
    values = values[np.isfinite(values)]
    distinct_values, counts = np.unique(values, return_counts=True)
    if not len(distinct_values):
        return []
    if len(distinct_values) == 1:
        value = distinct_values.item()
        margin = _CONSTANT_MARGIN * (abs(value) or 1.0)
        return [_round_edge(value - margin, margin), _round_edge(value + margin, margin)]
    scale = abs(values).max()  # squaring the values themselves may overflow
    max_margin = _MAX_MARGIN_DEVIATIONS * float(scale * (values / scale).std()) or math.inf
    cuts = np.array(select_quantile_cuts(counts.astype(np.float64) * row_weight))
    # At either end, the margin is that of the adjacent gap.
    upper_indices = cuts.clip(1, len(counts) - 1)
    half_gaps = (distinct_values[upper_indices] - distinct_values[upper_indices - 1]) / 2
    edges = set()
    for cut, half_gap in zip(cuts.tolist(), half_gaps.tolist(), strict=True):
        margin = min(half_gap, max_margin)
        if cut > 0:
            edges.add(_round_edge(distinct_values.item(cut - 1) + margin, margin))
        if cut == 0 or (cut < len(counts) and margin < half_gap):
            edges.add(_round_edge(distinct_values.item(cut) - margin, margin))
    return sorted(edges)


def _round_edge(edge: float, margin: float) -> float:
    """Return a short decimal within half of `margin` from `edge`."""
    return round(edge, -math.floor(math.log10(margin))) if margin else edge
