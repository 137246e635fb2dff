"""The strategies that adapt a source rule base to a target dataset, collected in `ADAPTER`.

They either add the target's rows to the source's rules, or retrain where the source's conditions
do not fit the target. Retraining on few rows distills a teacher model.
"""

from dataclasses import replace
from pkgutil import resolve_name

import numpy as np

from ruleengine.core.features import ContinuousFeature, Feature
from ruleengine.core.learner import Learner
from ruleengine.core.model import LabeledBatch, Model
from ruleengine.core.persistence import build_model
from ruleengine.core.registry import find_method
from ruleengine.preprocessing.dataset import Dataset, PreparedData
from ruleengine.preprocessing.moments import add_moments, compute_moments
from ruleengine.rules.kernels.layout import unpack_antecedents
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM
from ruleengine.rules.model import RuleBase
from ruleengine.rules.rule_set import FIXED_RULES_WEIGHTING, WINNER_WEIGHTING
from ruleengine.rules.table import is_pinned
from ruleengine.transfer.pipeline import compute_level_frequencies
from ruleengine.transfer.selection import (
    AdaptationStrategy,
    LevelFrequencies,
    ModelBuilder,
    TransferAdapter,
)
from ruleengine.utils.typing import BoolArray, Float64Array

# The teacher model, a Gaussian process, and the variances of its kernel's components.
_LINEAR_VARIANCE = 0.2
_RBF_VARIANCE = 0.3
_SOURCE_VARIANCE = 0.3  # of the source model's probabilities
_NOISE_VARIANCE = 0.3
_MIN_RELATIVE_PROBABILITY = 0.05  # relative to the largest class-weighted probability
_EPSILON = 1e-9
_MAX_Z_SCORE = 4.0  # standardized values are clipped to this, also for the ridge regression

# Retraining.
_MAX_ROWS_FOR_DISTILLATION = 800  # a larger target needs no teacher model
_MAX_SYNTHETIC_VALUES = 400_000
_MAX_REFIT_CLASSES = 100  # every learner of rule bases accepts this many
_SWAP_PROBABILITY = 0.2  # of replacing a synthetic row's value with that of another row
_SYNTHETIC_NOISE_SCALE = 0.3  # standard deviations

# Adding noisy copies of the target's rows.
_AUGMENTATION_NOISE_SCALE = 0.5  # standard deviations
_MAX_NOISY_COPIES = 20
_MAX_NOISY_VALUES = 200_000
_MAX_NOISY_ROWS = 4000
_RIDGE_ALPHA = 0.1
_MAX_RIDGE_FEATURES = 500


def _get_continuous_mask(target: LabeledBatch) -> BoolArray:
    features = target.manifest.features
    return np.array([isinstance(feature, ContinuousFeature) for feature in features])


def _compute_z_scores(
    values: Float64Array, means: Float64Array, deviations: Float64Array
) -> Float64Array:
    """Return clipped z-scores, with 0 for a missing value."""
    return np.nan_to_num((values - means) / deviations).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)


def predict_soft_labels(
    source: Model, target: LabeledBatch, query_rows: Float64Array
) -> Float64Array:
    """Return the teacher model's class probabilities for `query_rows`.

    The teacher is a kernel ridge regression on `target`, whose kernel includes the predictions of
    `source`. Time is cubic in the number of target rows.
    """
    rows = np.concatenate([target.rows, query_rows])
    target_count = len(target.rows)
    is_continuous = _get_continuous_mask(target)
    means, deviations = compute_moments(target.rows, target.weights)
    is_used = is_continuous & (deviations > 0)
    z_scores = _compute_z_scores(rows[:, is_used], means[is_used], deviations[is_used])

    # Inner products and distances treat categorical features as one-hot vectors.
    inner_products = z_scores @ z_scores[:target_count].T
    for column in rows.T[~is_continuous]:
        inner_products += column[:, np.newaxis] == column[:target_count]
    squared_norms = (z_scores**2).sum(axis=1) + (~np.isnan(rows[:, ~is_continuous])).sum(axis=1)
    squared_distances = (
        squared_norms[:, np.newaxis] + squared_norms[:target_count] - 2 * inner_products
    )
    bandwidth = squared_distances[:target_count].mean() / 2 + _EPSILON

    source_batch = source.classify_rows(rows, probabilities=True, use_threads=False)
    source_probabilities = source_batch.probabilities
    kernel = 1 + _LINEAR_VARIANCE / bandwidth * inner_products
    kernel += _RBF_VARIANCE * np.exp(-squared_distances / bandwidth)
    kernel += _SOURCE_VARIANCE * source_probabilities @ source_probabilities[:target_count].T
    one_hot_targets = np.eye(len(target.manifest.classes))[target.class_indices]
    dual_coefficients = np.linalg.solve(
        kernel[:target_count] + _NOISE_VARIANCE * np.eye(target_count), one_hot_targets
    )

    scores = np.maximum(kernel[target_count:] @ dual_coefficients, _EPSILON)
    weighted_scores = scores * target.manifest.get_class_weights()
    min_scores = _MIN_RELATIVE_PROBABILITY * weighted_scores.max(axis=1, keepdims=True)
    scores[weighted_scores < min_scores] = 0.0
    return np.asarray(scores / scores.sum(axis=1, keepdims=True))


def can_retrain(source: RuleBase, target: LabeledBatch) -> bool:
    """Return whether `source` can be retrained without losing a pinned rule or a class."""
    manifest, table = source.manifest, source.table
    return bool(
        manifest.settings.get("parameters")
        and manifest.training_info.get("weights") in (WINNER_WEIGHTING, FIXED_RULES_WEIGHTING)
        and len(target.manifest.classes) <= _MAX_REFIT_CLASSES
        and not is_pinned(table.rule_stats).any()
        and np.isin(np.flatnonzero(table.class_totals), target.class_indices).all()
    )


def retrain_model(build_source: ModelBuilder, target: LabeledBatch) -> Model:
    """Train a new model on `target`, with the source model's parameters and features."""
    method = find_method(target.manifest.kind, target.manifest.training_info.get("weights"))
    learner: type[Learner] = resolve_name(method.learner)
    return learner.refit(build_source, target)


def prepare_refit(
    build_source: ModelBuilder, target: LabeledBatch, synthetic_row_count: int
) -> tuple[PreparedData, bool]:
    """Return the data for `Learner.refit`, and whether it has the teacher model's soft labels."""
    manifest = target.manifest
    row_count = len(target.class_indices)
    has_soft_labels = row_count <= _MAX_ROWS_FOR_DISTILLATION
    if has_soft_labels:
        dataset = _make_distillation_data(build_source(manifest), target, synthetic_row_count)
    else:
        counts, row_indices = np.ones(row_count), np.arange(row_count)
        dataset = Dataset(target.rows, target.class_indices, target.weights, counts, row_indices)
    prepared_data = PreparedData(
        manifest.copy_with(features=tuple(refit_features(target))),
        dataset,
        np.array(manifest.get_class_weights()),
        manifest.training_info.get("unused", {}),
    )
    return prepared_data, has_soft_labels


def refit_features(target: LabeledBatch) -> list[Feature]:
    """Return the features with the target's ranges and moments, and without groups."""
    features: list[Feature] = []
    for feature, column in zip(target.manifest.features, target.rows.T, strict=True):
        if isinstance(feature, ContinuousFeature):
            values = column[~np.isnan(column)]
            low, high = (values.min(), values.max()) if len(values) else (feature.low, feature.high)
            feature = ContinuousFeature.from_feature(feature, float(low), float(high))
        features.append(feature.copy_with(groups=()))
    return add_moments(features, list(target.rows.T), target.weights)


def _make_distillation_data(source: Model, target: LabeledBatch, max_rows: int) -> Dataset:
    """Return the target's rows and perturbed copies, once for each class in their soft labels."""
    row_count, feature_count = target.rows.shape
    rng = np.random.default_rng(0)
    copy_count = max(1, min(max_rows, _MAX_SYNTHETIC_VALUES // feature_count) // row_count)
    synthetic_rows = np.tile(target.rows, (copy_count - 1, 1))
    shape = synthetic_rows.shape

    swap_values = np.take_along_axis(target.rows, rng.integers(row_count, size=shape), axis=0)
    swap_mask = (rng.random(shape) < _SWAP_PROBABILITY) & ~np.isnan(swap_values)
    synthetic_rows = np.where(swap_mask, swap_values, synthetic_rows)
    is_continuous = _get_continuous_mask(target)
    deviations = compute_moments(target.rows, target.weights).deviations
    synthetic_rows += rng.normal(size=shape) * _SYNTHETIC_NOISE_SCALE * deviations * is_continuous
    synthetic_rows = synthetic_rows.clip(np.fmin.reduce(target.rows), np.fmax.reduce(target.rows))

    rows = np.concatenate([target.rows, synthetic_rows])
    soft_counts = predict_soft_labels(source, target, rows) / copy_count
    row_indices, class_indices = soft_counts.nonzero()
    counts = soft_counts[row_indices, class_indices]
    weights = counts * target.weights.mean()
    return Dataset(rows[row_indices], class_indices, weights, counts, row_indices)


def _add_rows(build_source: ModelBuilder, target: LabeledBatch) -> Model:
    """Update the source model with the rows. Decay is off, because they are not a stream."""
    manifest = target.manifest.copy_with(settings=target.manifest.settings | {"forgetting": 0.0})
    model = build_source(manifest).to_online_model()
    update = model.compute_update(target._replace(manifest=manifest))
    apply_change = model.prepare_change(update.change)
    apply_change()
    first_change, *other_changes = model.iter_changes()
    return build_model([replace(first_change, manifest=target.manifest), *other_changes])


def _make_noisy_copies(target: LabeledBatch) -> LabeledBatch:
    """Return copies of the rows with Gaussian noise, so that few rows update many nearby rules."""
    row_count, feature_count = target.rows.shape
    max_rows = min(_MAX_NOISY_ROWS, _MAX_NOISY_VALUES // feature_count)
    copy_count = min(max(max_rows // row_count, 1), _MAX_NOISY_COPIES)
    deviations = compute_moments(target.rows, target.weights).deviations
    noise_scales = _AUGMENTATION_NOISE_SCALE * deviations * _get_continuous_mask(target)
    copies = target.select_rows(np.tile(np.arange(row_count), copy_count))
    noise = np.random.default_rng(0).normal(size=copies.rows.shape) * noise_scales
    return copies._replace(rows=copies.rows + noise, weights=copies.weights / copy_count)


def _add_noisy_rows(build_source: ModelBuilder, target: LabeledBatch) -> Model:
    return _add_rows(build_source, _make_noisy_copies(target))


def _add_ridge_labeled_rows(build_source: ModelBuilder, target: LabeledBatch) -> Model:
    """Add noisy copies with classes from a ridge regression, which is robust to single outliers."""
    copies = _make_noisy_copies(target)
    means, deviations = compute_moments(target.rows, target.weights)
    columns = np.flatnonzero(_get_continuous_mask(target) & (deviations > 0))[:_MAX_RIDGE_FEATURES]
    X_target = _compute_z_scores(target.rows[:, columns], means[columns], deviations[columns])
    X_copies = _compute_z_scores(copies.rows[:, columns], means[columns], deviations[columns])

    class_count = len(target.manifest.classes)
    one_hot_targets = target.class_indices[:, np.newaxis] == np.arange(class_count)
    intercepts = one_hot_targets.mean(axis=0)
    gram_matrix = X_target.T @ X_target + _RIDGE_ALPHA * len(X_target) * np.eye(len(columns))
    coefficients = np.linalg.solve(gram_matrix, X_target.T @ (one_hot_targets - intercepts))
    class_indices = (X_copies @ coefficients + intercepts).argmax(axis=1)
    return _add_rows(build_source, copies._replace(class_indices=class_indices))


def _get_level_frequencies(model: RuleBase) -> LevelFrequencies:
    """Count each rule's examples for its class. A pinned rule counts as one example."""
    table = model.table
    counts = np.zeros_like(table.rule_stats[:, FIRST_SUM:])
    if counts.size:
        consequents = table.rule_stats[:, FIRST_SUM:].argmax(axis=1)
        example_counts = table.rule_stats[:, EXAMPLE_COUNT]
        counts[np.arange(len(counts)), consequents] = np.where(
            is_pinned(table.rule_stats), 1.0, example_counts
        )
    return compute_level_frequencies(
        unpack_antecedents(table.layout, table.packed_antecedents), counts
    )


ADAPTER = TransferAdapter(
    lambda model: model.table.class_totals,
    _get_level_frequencies,
    (
        AdaptationStrategy("added the rows", _add_rows),
        AdaptationStrategy("added the rows with more weight", _add_rows, upweight_target=True),
        AdaptationStrategy(
            "added blurred rows with more weight", _add_noisy_rows, upweight_target=True
        ),
        AdaptationStrategy(
            "added smoothed rows with more weight", _add_ridge_labeled_rows, upweight_target=True
        ),
    ),
    AdaptationStrategy("trained anew", retrain_model, upweight_target=True),
    can_retrain,
)
