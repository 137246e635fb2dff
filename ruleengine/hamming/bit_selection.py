"""Generates candidate conditions, ranks them, and combines them into threshold predicates.

`signs` is (row_count, condition_count): 1 if a condition is true, -1 if false, and 0 if missing.
`class_indicators` is (class_count, row_count): 1 if the row has the class, and 0 otherwise.

A threshold predicate tests whether at least k of its conditions match. It is less noisy than its
conditions, which matters if each is weakly informative, as pixels are: their noise would dominate
the Hamming distance.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import xlogy

from ruleengine.core.features import CategoricalFeature, ContinuousFeature, Feature
from ruleengine.hamming.settings import BitCondition, ThresholdPredicate
from ruleengine.preprocessing.schema_inference import find_category_indices
from ruleengine.utils.formatting import format_distinct
from ruleengine.utils.typing import BoolArray, Float32Array, Float64Array, Int64Array

_MAX_THRESHOLDS_PER_FEATURE = 15
_TOTAL_THRESHOLD_BUDGET = 512
_MAX_CATEGORIES = 64

# Neighborhood components analysis.
_ADAM_STEPS, _BATCH_SIZE, _LEARNING_RATE = 60, 128, 0.3
_PROBABILITY_OFFSET = 0.1  # damps the gradient of rows with a lower same-class probability
_L1_PENALTY = 1.0  # per unit of weight, relative to the log-likelihood of all rows

# Threshold predicates.
_CONTRAST_SIZE, _CLUSTER_SIZE = 15, 9  # the maximum number of conditions in a predicate
_CONDITION_FRACTION = 0.4  # the fraction of the conditions that are candidates for one contrast
_RIDGE_PENALTY = 0.1
_MIN_CORRELATION = 0.2


def expand_constant_bit_range(feature: Feature) -> Feature:
    """Treat a feature that is constantly 0 or 1 as a bit whose other value is not yet observed."""
    if isinstance(feature, ContinuousFeature) and feature.low == feature.high in (0, 1):
        return ContinuousFeature.from_feature(feature, 0.0, 1.0)
    return feature


def generate_conditions(features: Sequence[Feature], rows: Float64Array) -> list[BitCondition]:
    """Return at least one condition for each feature, and exactly one for a two-valued feature."""
    continuous_count = sum(isinstance(feature, ContinuousFeature) for feature in features)
    budget_per_feature = _TOTAL_THRESHOLD_BUDGET // max(continuous_count, 1)
    max_thresholds = min(max(budget_per_feature, 1), _MAX_THRESHOLDS_PER_FEATURE)
    conditions: list[BitCondition] = []
    for feature, values in zip(features, rows.T, strict=True):
        if isinstance(feature, ContinuousFeature):
            for threshold in _choose_thresholds(feature, values[~np.isnan(values)], max_thresholds):
                conditions.append(BitCondition(feature=feature.name, above=threshold))
        else:
            conditions += _make_category_conditions(feature, values)
    return conditions


def _compute_rounded_midpoint(low: float, high: float) -> float:
    """Return a number in [low, high) that has few significant digits."""
    midpoint = float(format_distinct([low, low / 2 + high / 2, high])[1])
    return midpoint if low <= midpoint < high else low


def _choose_thresholds(
    feature: ContinuousFeature, known_values: Float64Array, max_thresholds: int
) -> list[float]:
    """Return the midpoints of adjacent distinct values, or those at quantiles if there are many."""
    values, counts = np.unique(known_values, return_counts=True)
    if len(values) < 2:
        return [_compute_rounded_midpoint(feature.low, feature.high)]
    indices = np.arange(len(values) - 1)
    if len(indices) > max_thresholds:
        # Counts are capped at one quantile step, or a frequent value would take most quantiles.
        cumulative_counts = np.minimum(counts, len(known_values) / max_thresholds).cumsum()
        ranks = cumulative_counts[-1] * np.arange(1, max_thresholds + 1) / (max_thresholds + 1)
        indices = np.unique(np.minimum(cumulative_counts.searchsorted(ranks), indices[-1]))
    lows, highs = values[indices].tolist(), values[indices + 1].tolist()
    return list(map(_compute_rounded_midpoint, lows, highs, strict=True))


def _make_category_conditions(
    feature: CategoricalFeature, values: Float64Array
) -> list[BitCondition]:
    name, categories = feature.name, feature.categories
    if len(categories) == 2 and feature.is_numeric:
        low, high = sorted(map(float, categories))
        return [BitCondition(feature=name, above=_compute_rounded_midpoint(low, high))]
    if len(categories) <= 2:
        return [BitCondition(feature=name, equals=categories[-1])]
    category_indices = find_category_indices(feature, values)
    counts = np.bincount(category_indices + 1, minlength=len(categories) + 1)[1:]
    frequent_indices = np.sort(np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES])
    return [BitCondition(feature=name, equals=categories[index]) for index in frequent_indices]


def _compute_mutual_information(counts: Float64Array) -> Float64Array:
    """Return each condition's mutual information with the class, times the number of rows.

    `counts` is (2, class_count, condition_count), with the truth value on axis 0.
    """
    value_counts = counts.sum(axis=1)
    value_term = xlogy(value_counts, value_counts).sum(axis=0)
    conditional_entropy = value_term - xlogy(counts, counts).sum(axis=(0, 1))
    class_counts = counts.sum(axis=0)
    row_counts = class_counts.sum(axis=0)
    class_entropy = xlogy(row_counts, row_counts) - xlogy(class_counts, class_counts).sum(axis=0)
    information: Float64Array = class_entropy - conditional_entropy
    return information


def _compute_information_gains(bits: Float32Array, class_indicators: Float32Array) -> Float64Array:
    true_counts = (class_indicators @ bits).astype(np.float64)
    false_counts = class_indicators.sum(axis=1, keepdims=True) - true_counts
    return _compute_mutual_information(np.stack([true_counts, false_counts]))


def rank_by_mutual_information(signs: Float32Array, class_indicators: Float32Array) -> Int64Array:
    """Return the condition indices in descending order of mutual information with the class."""
    gains = _compute_information_gains((signs > 0).astype(np.float32), class_indicators)
    return np.argsort(-gains.round(9), kind="stable")


def select_by_cmim(
    signs: Float32Array, class_indicators: Float32Array, max_conditions: int
) -> Int64Array:
    """Return condition indices in the order of Fleuret's CMIM.

    Each step selects the condition whose mutual information with the class is highest, given the
    selected condition that is most redundant with it.
    """
    bits = (signs > 0).astype(np.float32)
    gains = _compute_information_gains(bits, class_indicators)
    selected_indices = []
    for _ in range(min(max_conditions, len(gains))):
        best_index = int(gains.round(9).argmax())
        selected_indices.append(best_index)
        best_bits = bits[:, best_index]
        gains_if_true = _compute_information_gains(bits, class_indicators * best_bits)
        gains_if_false = _compute_information_gains(bits, class_indicators * (1 - best_bits))
        gains = np.minimum(gains, gains_if_true + gains_if_false)
        gains[best_index] = -np.inf
    return np.array(selected_indices)


def fit_nca_weights(signs: Float32Array, class_indices: Int64Array) -> Float32Array:
    """Return a distance weight for each condition, such that neighbors tend to share their class.

    This is neighborhood components analysis with a diagonal metric. Unlike mutual information, it
    detects conditions that are informative only jointly.
    """
    rng = np.random.default_rng(0)
    row_count, condition_count = signs.shape
    weights = np.full(condition_count, 4 / np.sqrt(condition_count), np.float32)
    first_moment = second_moment = np.zeros(condition_count, np.float32)
    for step in range(1, _ADAM_STEPS + 1):
        row_indices = rng.permutation(row_count)[:_BATCH_SIZE]
        logits = (signs[row_indices] * (weights / 2)) @ signs.T
        logits[np.arange(len(row_indices)), row_indices] = -1e9  # a row is not its own neighbor
        logits -= logits.max(axis=1, keepdims=True)
        probabilities = np.exp(np.maximum(logits, -40, out=logits), out=logits)
        probabilities /= probabilities.sum(axis=1, keepdims=True)

        is_same_class = class_indices[row_indices, np.newaxis] == class_indices
        same_class_probabilities = probabilities * is_same_class
        correct_probabilities = same_class_probabilities.sum(axis=1, keepdims=True)
        logit_gradients = (same_class_probabilities - probabilities * correct_probabilities) / (
            correct_probabilities + _PROBABILITY_OFFSET
        )
        likelihood_gradient = ((logit_gradients @ signs) * signs[row_indices]).mean(axis=0) / 2
        gradient = _L1_PENALTY / row_count - likelihood_gradient

        first_moment = 0.8 * first_moment + 0.2 * gradient
        second_moment = 0.95 * second_moment + 0.05 * gradient**2
        scale = np.sqrt((second_moment + second_moment.mean()) / (1 - 0.95**step)) + 1e-9
        learning_rate = _LEARNING_RATE * (1.1 - step / _ADAM_STEPS)
        weights = np.maximum(weights - learning_rate * first_moment / scale, 0)
    return weights


def _make_threshold_predicates(
    directions: Float64Array, thresholds: Float64Array
) -> list[ThresholdPredicate]:
    """Return the predicate `signs @ direction > threshold` for each nonzero direction."""
    predicates = []
    for direction, threshold in zip(directions, thresholds, strict=True):
        true_indices = tuple(np.flatnonzero(direction > 0).tolist())
        false_indices = tuple(np.flatnonzero(direction < 0).tolist())
        if condition_count := len(true_indices) + len(false_indices):
            min_count = min(max(int((threshold + condition_count) // 2) + 1, 1), condition_count)
            predicates.append(
                ThresholdPredicate(at_least=min_count, yes=true_indices, no=false_indices)
            )
    return predicates


def fit_contrast_predicates(
    signs: Float32Array, class_indicators: Float32Array, predicate_count: int
) -> list[ThresholdPredicate]:
    """Return predicates that each separate one class from another class, or from all others.

    Each predicate selects from a random subset of the conditions.
    """
    rng = np.random.default_rng(0)
    class_count = len(class_indicators)
    class_sizes = class_indicators.sum(axis=1, keepdims=True)
    class_sums = class_indicators @ signs
    class_means = class_sums / class_sizes
    rest_means = (class_sums.sum(axis=0) - class_sums) / (class_sizes.sum() - class_sizes)

    # The predicates cycle through the classes, and every fourth cycle is one-vs-rest.
    cycles, target_classes = np.divmod(np.arange(predicate_count), class_count)
    other_classes = (target_classes + rng.integers(1, class_count, predicate_count)) % class_count
    is_one_vs_rest = (cycles % 4 == 3)[:, np.newaxis]
    target_means = class_means[target_classes]
    other_means = np.where(is_one_vs_rest, rest_means[target_classes], class_means[other_classes])

    residuals = signs - class_indicators.T @ class_means
    scatter = residuals.T @ residuals / len(signs) + _RIDGE_PENALTY * np.eye(signs.shape[1])
    candidate_mask = rng.random(other_means.shape) < _CONDITION_FRACTION
    directions = _fit_fisher_directions(target_means - other_means, scatter, candidate_mask)

    # Each threshold is drawn uniformly between the two projected means.
    low = (directions * other_means).sum(axis=1)
    high = (directions * target_means).sum(axis=1)
    return _make_threshold_predicates(directions, low + rng.random(predicate_count) * (high - low))


def _fit_fisher_directions(
    mean_differences: Float64Array, scatter: Float64Array, candidate_mask: BoolArray
) -> Float64Array:
    """Return a direction of -1, 0 and 1 for each row of `mean_differences`.

    Each iteration adds the candidate condition that increases Fisher's criterion most, if any.
    """
    predicate_count, condition_count = mean_differences.shape
    rows = np.arange(predicate_count)
    # `covariances` is `directions @ scatter`.
    directions, covariances = np.zeros((2, predicate_count, condition_count))
    separations, variances, best_scores = np.zeros((3, predicate_count, 1))
    step_signs = np.array([1.0, -1.0])[:, np.newaxis, np.newaxis]
    for _ in range(_CONTRAST_SIZE):
        new_variances = variances + 2 * step_signs * covariances + scatter.diagonal()
        new_separations = separations + step_signs * mean_differences
        scores = new_separations / np.sqrt(np.maximum(new_variances, _RIDGE_PENALTY))
        is_available = candidate_mask & (directions == 0)
        scores = np.hstack(list(scores * is_available))
        sign_indices, columns = np.divmod(scores.argmax(axis=1), condition_count)
        max_scores = scores.max(axis=1, keepdims=True)
        is_improved = (max_scores > best_scores)[:, 0]
        steps = np.where(is_improved, 1 - 2 * sign_indices, 0)
        best_scores = np.maximum(best_scores, max_scores)
        separations[:, 0] += steps * mean_differences[rows, columns]
        variances[:, 0] += (
            2 * steps * covariances[rows, columns] + steps**2 * scatter[columns, columns]
        )
        covariances += steps[:, np.newaxis] * scatter[columns]
        directions[rows, columns] += steps
    return directions


def fit_cluster_predicates(signs: Float32Array) -> list[ThresholdPredicate]:
    """Return a predicate for each condition, over the conditions that correlate with it most.

    It tests whether more of them match than in the median row.
    """
    normalized = signs - signs.mean(axis=0)
    normalized /= np.sqrt((normalized**2).sum(axis=0)) + 1e-9
    correlations = (normalized.T @ normalized).astype(np.float64)
    top_indices = np.argsort(-np.abs(correlations), axis=1, kind="stable")[:, :_CLUSTER_SIZE]
    top_correlations = np.take_along_axis(correlations, top_indices, 1)
    is_correlated = np.abs(top_correlations) >= _MIN_CORRELATION
    directions = np.zeros_like(correlations)
    np.put_along_axis(directions, top_indices, np.sign(top_correlations) * is_correlated, 1)
    return _make_threshold_predicates(directions, np.median(signs @ directions.T, axis=0))
