"""Initializes a rule base for online learning from the first rows of a stream."""

import numpy as np
from scipy.special import entr

from ruleengine.chi.embedding import is_class_dependent
from ruleengine.chi.parameters import ChiParameters
from ruleengine.core.features import (
    MAX_LABELS,
    CategoricalFeature,
    ContinuousFeature,
    Feature,
    make_strong_partition,
)
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.scalars import Scalar
from ruleengine.preprocessing.columns import Column, FactorizedColumn
from ruleengine.preprocessing.containers import InputFrame
from ruleengine.preprocessing.dataset import compute_initial_class_weights
from ruleengine.preprocessing.partitions import partition_feature
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.preprocessing.stream_schema import infer_stream_schema
from ruleengine.rules.kernels.membership import BELL_EXPONENT
from ruleengine.rules.model import RuleBase
from ruleengine.rules.rule_set import WINNER_WEIGHTING
from ruleengine.rules.settings import KIND
from ruleengine.utils.formatting import format_distinct
from ruleengine.utils.typing import Float64Array, Int64Array

_MAX_DISCRIMINANT_COLUMNS = 512  # from this count on, correlations between columns are ignored
_RIDGE_PENALTY = 0.03
_NOISE_FLOOR_MULTIPLIER = 3.0
_TOTAL_COST_BITS = 32.0  # -log2 of the firing strength if every value is one deviation off
_MIN_RELATIVE_RELEVANCE = 0.1  # of the uniform relevance, because a column may become relevant
_CONSTANT_COLUMN_COST_BITS = 8.0  # a constant column's deviation is its magnitude, or 1 if zero
_MAX_UNINFORMATIVE_SPLITS = 8  # the factor by which uninformative features may multiply the rules
_LABEL_RANGE_STDS = 4.0  # standard deviations that the labels cover on each side of the median


def create_empty_model(
    params: ChiParameters, rows: InputFrame, y: Column, classes: tuple[Scalar, ...]
) -> RuleBase:
    """Return a rule base without rules, whose features and labels are derived from `rows`."""
    schema, classes, class_indices = infer_stream_schema(
        rows,
        y,
        classes,
        ColumnOptions(params.categorical, params.exclude, params.ranges),
        drop_policy="identifiers" if params.features == "auto" else "nothing",
    )
    input_names, features, columns, unused_reasons = schema
    unit_weights = np.ones(len(class_indices))

    weighting: str
    if {params.labels, params.partition, params.weights} == {"auto"} and params.ranges is None:
        dropped_indices: set[int] = set()
        if params.features == "auto":
            dropped_indices = _find_uninformative_features(features, columns, class_indices)
        unused_reasons |= {features[index].name: "adds nothing" for index in dropped_indices}
        features = _make_neighborhood_features(features, columns, class_indices)
        features = [
            feature for index, feature in enumerate(features) if index not in dropped_indices
        ]
        weighting = WINNER_WEIGHTING
        penalty_divisor = max(1, len(classes) - 1)
    else:
        grid = params.to_grid_config()
        features = [
            partition_feature(feature, values, unit_weights, grid.label_count, grid.partition)
            if isinstance(feature, ContinuousFeature)
            else feature
            for feature, values in zip(features, columns, strict=True)
        ]
        weighting = grid.weighting
        penalty_divisor = 1

    training_info: TrainingInfo = {"weights": weighting, "unused": unused_reasons}
    class_weights = compute_initial_class_weights(
        params.class_weight, FactorizedColumn(list(classes), class_indices)
    )
    if class_weights:
        training_info["class_weights"] = class_weights
    settings = params.to_settings().copy_with(learning=training_info, rivals=penalty_divisor)
    manifest = Manifest(
        kind=KIND,
        features=tuple(features),
        classes=classes,
        settings=settings.model_dump(),
        inputs=tuple(input_names) if unused_reasons else (),
    )
    return RuleBase.from_changes(manifest, [])


def _find_uninformative_features(
    features: list[Feature], columns: list[Float64Array], class_indices: Int64Array
) -> set[int]:
    """Return the indices of class-independent categorical features, which only fragment rules.

    Those with the lowest entropy are retained, because they may be informative in combination.
    """
    entropies: dict[int, float] = {}
    for index, (feature, values) in enumerate(zip(features, columns, strict=True)):
        if isinstance(feature, CategoricalFeature):
            _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
            if not is_class_dependent(codes, is_crisp=True, class_indices=class_indices):
                entropies[index] = entr(counts / counts.sum()).sum()
    if len(entropies) == len(features) or len(np.unique(class_indices)) < 2:
        return set()
    feature_indices = sorted(entropies, key=entropies.__getitem__)
    cumulative_entropies = np.cumsum([entropies[index] for index in feature_indices])
    retained_count = cumulative_entropies.searchsorted(np.log(_MAX_UNINFORMATIVE_SPLITS))
    return set(feature_indices[retained_count:])


def _make_neighborhood_features(
    features: list[Feature], columns: list[Float64Array], class_indices: Int64Array
) -> list[Feature]:
    """Add evenly spaced labels to the continuous features, more densely to the relevant ones.

    The labels extend well beyond the observed values, because later rows of the stream will.
    """
    values = np.stack(columns, axis=1)
    values[:, [isinstance(feature, CategoricalFeature) for feature in features]] = 0.0
    present_counts = (~np.isnan(values)).sum(axis=0)
    quantiles = np.array([[0], [0.01], [0.5], [0.99], [1]])
    ranks = (quantiles * (present_counts - 1)).round().astype(int)
    minima, lows, medians, highs, maxima = np.take_along_axis(np.sort(values, axis=0), ranks, 0)
    lows, highs = np.where(lows < highs, [lows, highs], [minima, maxima])
    is_varying = lows < highs

    offsets = np.nan_to_num(values.clip(lows, highs) - medians)
    constant_magnitudes = np.where(medians, abs(medians), 1.0)
    magnitudes = np.where(is_varying, abs(offsets).max(axis=0), constant_magnitudes)
    deviations = magnitudes * np.where(is_varying, (offsets / magnitudes).std(axis=0), 1.0)
    relevances = _compute_relevance(offsets / deviations, class_indices)
    costs = np.where(is_varying, _TOTAL_COST_BITS * relevances, _CONSTANT_COLUMN_COST_BITS)
    return [
        _add_bell_labels(feature, medians[index], deviations[index], costs[index])
        if isinstance(feature, ContinuousFeature)
        else feature
        for index, feature in enumerate(features)
    ]


def _compute_relevance(z_scores: Float64Array, class_indices: Int64Array) -> Float64Array:
    """Return each standardized column's fraction of the linear discriminant.

    A noise floor is added to every column, so that few rows give nearly uniform fractions.
    """
    row_count, column_count = z_scores.shape
    one_hot_classes = class_indices[:, None] == np.unique(class_indices)
    class_sizes = one_hot_classes.sum(axis=0)
    class_means = one_hot_classes.T @ z_scores / class_sizes[:, None]
    coefficients = (class_means - z_scores.mean(axis=0)).T
    if column_count < min(row_count, _MAX_DISCRIMINANT_COLUMNS):
        residuals = z_scores - one_hot_classes @ class_means
        covariance = residuals.T @ residuals / row_count + _RIDGE_PENALTY * np.eye(column_count)
        coefficients = np.linalg.solve(covariance, coefficients)
    relevances = coefficients**2 @ class_sizes / row_count
    noise_scale = _NOISE_FLOOR_MULTIPLIER * len(class_sizes) / row_count
    relevances += noise_scale * max(1.0, np.median(relevances))
    is_varying = z_scores.any(axis=0) if z_scores.any() else np.ones(column_count, np.bool_)
    min_relevance = _MIN_RELATIVE_RELEVANCE / is_varying.sum()
    return np.asarray(np.maximum(relevances / (relevances @ is_varying), min_relevance))


def _add_bell_labels(
    feature: ContinuousFeature, center: float, deviation: float, cost_bits: float
) -> ContinuousFeature:
    """Add bell-shaped labels for which a distance of one `deviation` costs `cost_bits`.

    The distance between adjacent labels costs at most one bit.
    """
    labels_per_side = np.ceil(_LABEL_RANGE_STDS * cost_bits**0.5)
    steps = np.arange(-labels_per_side, labels_per_side + 1)
    peaks = np.unique(center + steps * (_LABEL_RANGE_STDS / labels_per_side) * deviation).tolist()
    support_radius = (BELL_EXPONENT / cost_bits) ** 0.5 * labels_per_side / _LABEL_RANGE_STDS
    labels = make_strong_partition(format_distinct(peaks), peaks)
    return feature.with_labels(labels, float(min(support_radius, 100.0 * MAX_LABELS)))
