"""The labels of a complex fuzzy model: their settings, their fitting and their kernel arrays."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import Field, JsonValue, Strict, TypeAdapter, ValidationError

from ruleengine.complex.kernels.clustering import refine_centers
from ruleengine.complex.kernels.membership import (
    AXIS_DTYPE,
    FIRST_PHASE,
    FIRST_TERM,
    MAX_COMPLEX_LABELS,
    ComplexLayout,
    allocate_memberships,
    evaluate_rules,
    fill_best_antecedents,
    fill_condition_costs,
    pack_layout_args,
)
from ruleengine.core.features import (
    CategoricalFeature,
    ContinuousFeature,
    Feature,
    FrozenModel,
    count_terms,
    is_large_feature,
)
from ruleengine.core.kernels.category_lookup import build_category_lookups
from ruleengine.core.manifest import Manifest, ValidatedTrainingInfo
from ruleengine.rules.settings import MaxRulesField
from ruleengine.utils.errors import ModelFormatError
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array, UInt8Array, as_readonly

KIND = "complex"

_FWHM_PER_SIGMA = 2.3548  # a Gaussian's full width at half maximum, in standard deviations
_QUANTIZATION_STEPS = 1024  # values are binned to bound the cost of a c-means iteration
_MIN_CENTER_DISTANCE = 1e-9
_CLASS_WEIGHTS_ADAPTER = TypeAdapter(list[Annotated[float, Strict(), Field(ge=0, le=1e50)]])

type Breadth = Annotated[float, Strict(), Field(ge=0.1, le=10)]  # multiplies amplitude widths
type MembershipLookup = Callable[[int, int], float]  # (feature_index, term) -> one row's degree


class PhaseSettings(FrozenModel):
    """The phase labels of a continuous feature, in scaled units that survive a label shift."""

    mean: float = Field(ge=0, le=1)  # the mean amplitude input in training
    centres: tuple[Annotated[float, Field(ge=0, le=2)], ...] = Field(
        min_length=1, max_length=MAX_COMPLEX_LABELS
    )


class ComplexSettings(FrozenModel):
    """The `settings` of a complex fuzzy model's manifest."""

    phases: tuple[PhaseSettings | None, ...]  # `None` for a categorical feature
    breadth: Breadth = 1.0
    max_rules: MaxRulesField = None
    # The estimator's parameters and the training metadata. Inference reads neither.
    parameters: dict[str, JsonValue] = {}
    learning: ValidatedTrainingInfo = {}

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> ComplexSettings:
        """Parse the settings, raising `ModelFormatError` if they do not match `manifest`."""
        try:
            settings = cls.model_validate(manifest.settings)
            class_weights = _CLASS_WEIGHTS_ADAPTER.validate_python(
                settings.learning.get("class_weights", [])
            )
            _CLASS_WEIGHTS_ADAPTER.validate_python(manifest.get_class_weights())
        except ValidationError as error:
            raise ModelFormatError.from_validation(error) from None
        is_continuous = [isinstance(feature, ContinuousFeature) for feature in manifest.features]
        if is_continuous != [phase is not None for phase in settings.phases]:
            raise ModelFormatError(
                "the setting `phases` must have an object for each continuous feature "
                "and null for each categorical feature"
            )
        if len(class_weights) > len(manifest.classes):
            raise ModelFormatError(
                f"the model has more class weights ({len(class_weights)}) "
                f"than classes ({len(manifest.classes)})"
            )
        if not all(map(_has_valid_labels, _filter_continuous_features(manifest.features))):
            raise ModelFormatError(
                f"each continuous feature must have at most {MAX_COMPLEX_LABELS} labels, "
                "with peaks between its `low` and `high`"
            )
        return settings


def _filter_continuous_features(features: Sequence[Feature]) -> list[ContinuousFeature]:
    return [feature for feature in features if isinstance(feature, ContinuousFeature)]


def _has_valid_labels(feature: ContinuousFeature) -> bool:
    labels = feature.labels
    is_in_range = feature.low <= labels[0].peak and labels[-1].peak <= feature.high
    return is_in_range and len(labels) <= MAX_COMPLEX_LABELS


def get_value_range(feature: ContinuousFeature) -> float:
    """Return `high - low`, or 1 for a constant feature."""
    return feature.high - feature.low or 1.0


def evaluate_complex_gaussian(value: float, center: float, width: float) -> complex:
    """Return the membership as the real part, and its derivative as the imaginary part.

    >>> degree = evaluate_complex_gaussian(1, 0, 2)
    >>> round(degree.real, 6), round(degree.imag, 6)
    (0.882497, -0.220624)
    """
    degree = math.exp(-0.5 * ((value - center) / width) ** 2)
    return complex(degree, -degree * (value - center) / width**2)


def compute_gaussian_width(centers: Sequence[float]) -> float:
    """Return the standard deviation at which labels with the median spacing intersect at 0.5."""
    spacings = [upper - lower for lower, upper in pairwise(centers)] or [1.0]
    return max(statistics.median(spacings), _MIN_CENTER_DISTANCE) / _FWHM_PER_SIGMA


def fit_fuzzy_c_means(values: Float64Array, counts: Float64Array, max_centers: int) -> Float64Array:
    """Return up to `max_centers` ascending centers. `values` must be non-negative or NaN."""
    is_known = ~np.isnan(values)
    values, counts = values[is_known], counts[is_known]
    if not values.any():
        return np.zeros(1)
    bin_indices = (values / values.max() * _QUANTIZATION_STEPS).round().astype(np.int64)
    bin_weights = np.bincount(bin_indices, counts)
    is_occupied = bin_weights > 0
    weights = bin_weights[is_occupied]
    points: Float64Array = np.bincount(bin_indices, counts * values)[is_occupied] / weights
    if len(points) <= max_centers:
        return points
    # The square root prevents a frequent value from receiving several initial centers.
    damped_weights = np.sqrt(weights)
    ranks = np.cumsum(damped_weights) - damped_weights / 2
    quantiles = (np.arange(max_centers) + 0.5) / max_centers
    centers = np.interp(quantiles * damped_weights.sum(), ranks, points)
    refine_centers(points, weights.astype(np.float64), centers)
    centers.sort()
    return np.asarray(centers[np.diff(centers, prepend=-1) > _MIN_CENTER_DISTANCE])


def _count_slots(feature: Feature) -> int:
    """Reserve spare slots for categories, so that a new one rarely shifts the later features."""
    slot_count = FIRST_TERM + count_terms(feature)
    return 1 << slot_count.bit_length() if isinstance(feature, CategoricalFeature) else slot_count


def build_complex_layout(features: Sequence[Feature], settings: ComplexSettings) -> ComplexLayout:
    slot_offsets = np.cumsum([0, *map(_count_slots, features)]).tolist()
    lookups, lookup_indices = build_category_lookups(features)
    center_counts = [
        0 if is_large_feature(feature) else FIRST_TERM + count_terms(feature)
        for feature in features
    ]
    center_offsets = np.cumsum([0, *center_counts]).tolist()
    centers = np.zeros(center_offsets[-1])
    terms = np.zeros(center_offsets[-1], np.int64)
    phase_centers = np.zeros((len(features), FIRST_PHASE + MAX_COMPLEX_LABELS))
    axes: list[tuple[float, ...]] = []  # in the field order of AXIS_DTYPE
    for feature_index, (feature, phase) in enumerate(zip(features, settings.phases, strict=True)):
        center_offset = center_offsets[feature_index]
        center_range = slice(center_offset + FIRST_TERM, center_offsets[feature_index + 1])
        term_fields = (
            feature.missing,
            slot_offsets[feature_index],
            count_terms(feature),
            center_offset,
            lookup_indices[feature_index],
        )
        if isinstance(feature, CategoricalFeature):
            if center_counts[feature_index]:
                encoded_values = feature.table.encode_categories()
                centers[center_range] = np.sort(encoded_values)
                terms[center_range] = FIRST_TERM + encoded_values.argsort()
            axes.append((False, *term_fields, 0, 1, -np.inf, np.inf, 1, 0, 0, 1))
            continue
        assert phase is not None
        span = get_value_range(feature)
        scaled_peaks = [(label.peak - feature.low) / span for label in feature.labels]
        centers[center_range] = scaled_peaks
        phase_centers[feature_index, FIRST_PHASE:][: len(phase.centres)] = phase.centres
        width = settings.breadth * compute_gaussian_width(scaled_peaks)
        amplitude_fields = (feature.low, span, *feature.novelty_bounds, width)
        phase_fields = (phase.mean, len(phase.centres), compute_gaussian_width(phase.centres))
        axes.append((True, *term_fields, *amplitude_fields, *phase_fields))
    phase_feature_count = sum(phase is not None for phase in settings.phases)
    return ComplexLayout(
        np.array(axes, AXIS_DTYPE),
        centers,
        terms,
        phase_centers,
        phase_feature_count,
        slot_offsets[-1],
        lookups,
    )


def find_best_antecedents(layout: ComplexLayout, rows: Float64Array) -> tuple[AnyArray, UInt8Array]:
    """Return the best-matching amplitude term and phase term of each value."""
    terms = np.empty(rows.shape, np.uint32)
    phases = np.empty(rows.shape, np.uint8)
    memberships = allocate_memberships(layout)
    fill_best_antecedents(layout, memberships, as_readonly(rows), terms, phases, np.empty((0, 0)))
    return terms, phases


def compute_phase_inputs(layout: ComplexLayout, rows: Float64Array) -> Float64Array:
    """Return the phase input of each value, which is NaN for a category or a missing value."""
    terms = np.empty(rows.shape, np.uint32)
    phases = np.empty(rows.shape, np.uint8)
    phase_inputs = np.empty(rows.shape)
    memberships = allocate_memberships(layout)
    fill_best_antecedents(layout, memberships, as_readonly(rows), terms, phases, phase_inputs)
    return phase_inputs


def make_membership_lookups(
    layout: ComplexLayout, row: Float64Array
) -> tuple[MembershipLookup, MembershipLookup]:
    """Return the lookups of the row's amplitude memberships and of its phase memberships."""
    memberships = allocate_memberships(layout)
    fill_best_antecedents(
        layout,
        memberships,
        as_readonly(row[np.newaxis]),
        memberships.best_terms[np.newaxis],
        memberships.best_phases[np.newaxis],
        np.empty((0, 0)),
    )

    def get_amplitude_degree(feature_index: int, term: int) -> float:
        axis = layout.axes[feature_index]
        amplitude = memberships.amplitudes[feature_index]
        slot = axis["slot_offset"] + term
        if term >= FIRST_TERM and not np.isnan(amplitude):
            center = layout.centers[axis["center_offset"] + term]
            return evaluate_complex_gaussian(amplitude, center, axis["width"]).real
        is_unknown = np.isnan(row[feature_index]) and not axis["has_missing_term"]
        return 1.0 if is_unknown else 2.0 ** -float(memberships.costs[slot])

    def get_phase_degree(feature_index: int, phase: int) -> float:
        return float(memberships.phase_degrees[feature_index, phase])

    return get_amplitude_degree, get_phase_degree


def compute_firings(
    layout: ComplexLayout,
    rows: Float64Array,
    terms: AnyArray,
    phases: UInt8Array,
    rule_indices: Int64Array,
) -> tuple[Float64Array, Float64Array]:
    """Return -log2 of the amplitude, and the angle, of each row's rules in `rule_indices`."""
    costs, angles = evaluate_rules(
        pack_layout_args(layout), *map(as_readonly, (rows, terms, phases, rule_indices))
    )
    return costs, angles


def compute_condition_costs(
    layout: ComplexLayout, rows: Float64Array, terms: AnyArray
) -> Float64Array:
    """Return the cost of each of `terms` for its row, relative to the best term."""
    costs = np.empty(rows.shape)
    fill_condition_costs(layout, allocate_memberships(layout), as_readonly(rows), terms, costs)
    return costs
