"""Domain adjustment: estimates each feature's affine shift and applies it to the fuzzy labels."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from ruleengine.core.features import CategoricalFeature, ContinuousFeature, Feature
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import LabeledBatch
from ruleengine.core.scalars import Scalar, to_int_if_integral
from ruleengine.preprocessing.moments import MAX_MOMENT_ROWS, Moments, compute_moments
from ruleengine.utils.formatting import format_distinct
from ruleengine.utils.typing import Float64Array

_SIGNIFICANCE_LEVEL = 0.02  # the probability of detecting any shift when no feature has one
_MIN_SHIFT_ROWS = 4
_MAX_Z_SCORE = 10.0  # clips outliers in the kurtosis estimate


class AffineShift(NamedTuple):
    """Maps a value x of the source domain to `scale * x + offset` in the target domain."""

    scale: float
    offset: float
    categories: tuple[Scalar, ...] = ()  # the new values of a binary numeric feature

    def transform_value(self, value: float) -> float:
        return self.scale * value + self.offset

    def transform_optional(self, value: float | None) -> float | None:
        return None if value is None else self.transform_value(value)


type FeatureShifts = dict[int, AffineShift]  # by feature index


def apply_shifts(manifest: Manifest, shifts: FeatureShifts) -> Manifest:
    """Return `manifest` in the units of the target domain. Every rule code keeps its meaning."""
    features = list(manifest.features)
    for feature_index, shift in shifts.items():
        features[feature_index] = _shift_feature(features[feature_index], shift)
    return manifest.copy_with(features=tuple(features)) if shifts else manifest


def _shift_feature(feature: Feature, shift: AffineShift) -> Feature:
    if isinstance(feature, CategoricalFeature):
        recoding = dict(zip(feature.categories, shift.categories, strict=False))
        impute = None if feature.impute is None else recoding.get(feature.impute)
        return feature.copy_with(categories=shift.categories, impute=impute)
    labels = [
        {
            "name": label.name,
            "left": shift.transform_optional(label.left),
            "peak": shift.transform_value(label.peak),
            "right": shift.transform_optional(label.right),
        }
        for label in feature.labels
    ]
    moments = None
    if feature.moments:
        mean, deviation = feature.moments
        moments = (shift.transform_value(mean), deviation * shift.scale)
    return feature.copy_with(
        labels=_update_label_names(feature, labels),
        moments=moments,
        impute=shift.transform_optional(feature.impute),
        low=shift.transform_value(feature.low),
        high=shift.transform_value(feature.high),
    )


def _update_label_names(
    feature: ContinuousFeature, shifted_labels: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Rename `shifted_labels` after their new peaks if they are named after their old ones."""
    old_peaks = format_distinct([label.peak for label in feature.labels])
    if [label.name for label in feature.labels] != old_peaks:
        return shifted_labels
    names = format_distinct([label["peak"] for label in shifted_labels])
    return [label | {"name": name} for label, name in zip(shifted_labels, names, strict=True)]


def _is_valid_shift(feature: Feature, shift: AffineShift) -> bool:
    """Return false if the shifted labels would coincide or overflow."""
    try:
        _shift_feature(feature, shift)
    except ValidationError:
        return False
    return True


def _detect_binary_recodings(source: Manifest, rows: Float64Array) -> FeatureShifts:
    """Return the shifts of the binary numeric features whose pair of values differs in `rows`."""
    recodings: FeatureShifts = {}
    for feature_index, feature in enumerate(source.features):
        old_values = _get_binary_categories(feature)
        if not old_values:
            continue
        column = rows[:, feature_index]
        observed_values = np.unique(column[~np.isnan(column)]).tolist()
        if len(observed_values) == 2 and observed_values != sorted(old_values):
            new_values = observed_values if old_values[0] < old_values[1] else observed_values[::-1]
            scale = (new_values[1] - new_values[0]) / (old_values[1] - old_values[0])
            offset = new_values[0] - scale * old_values[0]
            categories = tuple(map(to_int_if_integral, new_values))
            recodings[feature_index] = AffineShift(scale, offset, categories)
    return recodings


def _get_binary_categories(feature: Feature) -> list[float]:
    if (
        isinstance(feature, CategoricalFeature)
        and feature.is_numeric
        and len(feature.categories) == 2
    ):
        return list(feature.encoded_values.values())
    return []


def _compute_prior_weights(class_counts: Float64Array, target: LabeledBatch) -> Float64Array:
    """Return normalized row weights that give `target` the class priors of the source.

    Without them, a change of class priors would be detected as a feature shift.
    """
    class_count = len(target.manifest.classes)
    padded_counts = np.pad(class_counts, (0, class_count - len(class_counts)))
    weights = target.weights * padded_counts[target.class_indices]
    weights /= np.bincount(target.class_indices, target.weights)[target.class_indices]
    weights = weights if weights.any() else target.weights
    return np.asarray(weights / weights.sum())


def _compute_z_scores(
    rows: Float64Array,
    weights: Float64Array,
    source: Moments,
    target: Moments,
    source_row_count: float,
) -> Float64Array:
    """Return the larger of the z-scores of the changes in each column's mean and deviation."""
    is_observed = ~np.isnan(rows)
    target_variance = weights**2 @ is_observed / (weights @ is_observed) ** 2
    sampling_variance = target_variance + 1 / min(source_row_count, MAX_MOMENT_ROWS)
    standardized = np.nan_to_num((rows - target.means) / target.deviations)
    standardized = standardized.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    kurtosis = np.maximum(weights @ standardized**4 / (weights @ is_observed), 3.0)
    max_deviations = np.maximum(target.deviations, source.deviations)
    mean_change = abs(target.means - source.means) / max_deviations
    scale_change = abs(np.log(target.deviations / source.deviations)) * 2 / np.sqrt(kurtosis - 1)
    return np.asarray(np.maximum(mean_change, scale_change) / np.sqrt(sampling_variance))


def find_candidate_shifts(
    source: Manifest, class_counts: Float64Array, target: LabeledBatch
) -> list[FeatureShifts]:
    """Return the shifts to evaluate: only the significant ones, and then those of all features.

    The list is empty if no shift is significant. `class_counts` are those of the source domain.
    """
    recodings = _detect_binary_recodings(source, target.rows)
    weights = _compute_prior_weights(class_counts, target)
    moments_by_index = {
        feature_index: feature.moments
        for feature_index, feature in enumerate(source.features)
        if isinstance(feature, ContinuousFeature) and feature.moments
    }
    feature_indices = list(moments_by_index)
    rows = target.rows[:, feature_indices]
    source_moments = Moments(*np.array(list(moments_by_index.values())).reshape(-1, 2).T)
    target_moments = compute_moments(rows, weights)
    with np.errstate(all="ignore"):  # a constant or empty column gives no shift
        scales = target_moments.deviations / source_moments.deviations
        offsets = target_moments.means - scales * source_moments.means
        z_scores = _compute_z_scores(
            rows, weights, source_moments, target_moments, class_counts.sum() or 1.0
        )
    is_usable = (scales > 0) & ((~np.isnan(rows)).sum(axis=0) >= _MIN_SHIFT_ROWS)
    # The Bonferroni correction for two two-sided tests per feature.
    z_threshold = -NormalDist().inv_cdf(_SIGNIFICANCE_LEVEL / (4 * max(1, len(feature_indices))))

    all_shifts = recodings.copy()
    significant_shifts = recodings.copy()
    for column_index in np.flatnonzero(is_usable).tolist():
        feature_index = feature_indices[column_index]
        shift = AffineShift(float(scales[column_index]), float(offsets[column_index]))
        if _is_valid_shift(source.features[feature_index], shift):
            all_shifts[feature_index] = shift
            if z_scores[column_index] > z_threshold:
                significant_shifts[feature_index] = shift
    if not significant_shifts:
        return []
    if len(all_shifts) > len(significant_shifts):
        return [significant_shifts, all_shifts]
    return [significant_shifts]
