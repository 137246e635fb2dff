"""Encodes a dataset as a `MembershipMatrix`, and decodes term masks to rule conditions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.compact.kernels.fitness import (
    FIRST_CATEGORY_TERM,
    FIRST_LABEL_TERM,
    MISSING_TERM,
    OTHER_CATEGORY_TERM,
    MembershipMatrix,
    update_all_memberships,
)
from ruleengine.compact.problem import CompactSearchConfig
from ruleengine.core.features import (
    CategoricalFeature,
    CategorySet,
    ContinuousFeature,
    Feature,
    LabelRange,
    make_strong_partition,
)
from ruleengine.jit.simd import FLOAT_LANE_COUNT
from ruleengine.preprocessing.dataset import Dataset, rank_within_class
from ruleengine.preprocessing.partitions import make_label_names
from ruleengine.preprocessing.schema_inference import find_category_indices
from ruleengine.rules.conditions import Condition, register_groups
from ruleengine.rules.kernels.layout import ANY, FIRST_TERM, MISSING
from ruleengine.utils.formatting import format_distinct
from ruleengine.utils.typing import Float32Array, Float64Array, Int64Array

MAX_PEAK_CANDIDATES = 48
_MAX_CATEGORIES = 60  # so that a term mask fits in 64 bits
_MIN_PEAK_SPACING = 1e-20  # between scaled candidates, so that the reciprocal fits in a float32
_BELOW_RANGE_SENTINEL = -2.0  # less than every scaled value, so every label's ramp is 0 there


class NumericTermEncoder(NamedTuple):
    feature: ContinuousFeature
    peak_candidates: Float64Array  # (candidate_count,), ascending
    label_count: int

    @classmethod
    def from_values(
        cls,
        feature: ContinuousFeature,
        values: Float64Array,
        weights: Float64Array,
        max_labels: int,
    ) -> NumericTermEncoder:
        """Use weighted quantiles as peak candidates, with a cap on the weight of each value."""
        distinct_values, value_indices = np.unique(values, return_inverse=True)
        value_weights = np.bincount(value_indices, weights)[: distinct_values.searchsorted(np.nan)]
        if not len(value_weights):
            return cls(feature, np.array([feature.low]), 1)
        cumulative_weights = np.minimum(value_weights, value_weights.sum() / 4).cumsum()
        quantile_step = cumulative_weights[-1] / MAX_PEAK_CANDIDATES
        quantiles = (np.arange(MAX_PEAK_CANDIDATES) + 0.5) * quantile_step
        candidates = distinct_values[cumulative_weights.searchsorted(quantiles)]
        scaled_candidates = cls(feature, candidates, 1).scale_values(candidates)
        spacings = np.diff(scaled_candidates, prepend=_BELOW_RANGE_SENTINEL)
        candidates = candidates[spacings > _MIN_PEAK_SPACING]
        return cls(feature, candidates, min(max_labels, len(candidates)))

    @property
    def term_count(self) -> int:
        return FIRST_LABEL_TERM + self.label_count

    def with_max_labels(self, max_labels: int) -> NumericTermEncoder:
        return self._replace(label_count=min(max_labels, self.label_count))

    def scale_values(self, values: Float64Array) -> Float32Array:
        """Map `values` into [-1, 1], with the median candidate at 0, where float32 is densest."""
        low, median, high = self.peak_candidates[[0, len(self.peak_candidates) // 2, -1]]
        return np.asarray((values.clip(low, high) - median) / (high - low or 1.0), np.float32)

    def decode_masks(
        self, masks: Sequence[int], peak_indices: Int64Array
    ) -> tuple[Feature, list[int]]:
        """Return the feature with labels at `peak_indices`, and the rule term of each mask."""
        peaks = [self._round_peak(index) for index in peak_indices[: self.label_count].tolist()]
        labels = make_strong_partition(make_label_names(self.label_count), peaks)
        conditions = [self._decode_mask(mask) for mask in masks]
        return register_groups(self.feature.with_labels(labels), conditions)

    def _round_peak(self, index: int) -> float:
        """Round a candidate to the fewest digits that distinguish it from the adjacent ones."""
        start = max(0, index - 1)
        neighborhood = self.peak_candidates[start : index + 2].tolist()
        return float(format_distinct(neighborhood)[index - start])

    def _decode_mask(self, mask: int) -> Condition:
        labels = _list_set_bits(mask, FIRST_LABEL_TERM)
        allows_missing = bool((mask >> MISSING_TERM) & 1)
        if not labels:
            return MISSING if allows_missing else ANY
        if len(labels) > 1 or allows_missing:
            return LabelRange(labels[0], labels[-1], allows_missing)
        return FIRST_TERM + labels[0]


class CategoricalTermEncoder(NamedTuple):
    feature: CategoricalFeature
    frequent_indices: Int64Array  # (frequent_count,): the categories with a separate term

    @classmethod
    def from_values(
        cls, feature: CategoricalFeature, values: Float64Array, weights: Float64Array
    ) -> CategoricalTermEncoder:
        category_indices = find_category_indices(feature, values)
        totals = np.bincount(category_indices + 1, weights, len(feature.categories) + 1)[1:]
        return cls(feature, np.sort(np.argsort(-totals, kind="stable")[:_MAX_CATEGORIES]))

    @property
    def term_count(self) -> int:
        return FIRST_CATEGORY_TERM + len(self.frequent_indices)

    def with_max_labels(self, _max_labels: int) -> CategoricalTermEncoder:
        return self

    def encode_values(self, values: Float64Array) -> Int64Array:
        term_by_category = np.full(len(self.feature.categories) + 1, OTHER_CATEGORY_TERM)
        term_by_category[self.frequent_indices] = np.arange(FIRST_CATEGORY_TERM, self.term_count)
        term_by_category[-1] = MISSING_TERM
        return term_by_category[find_category_indices(self.feature, values)]

    def decode_masks(
        self, masks: Sequence[int], _peak_indices: Int64Array
    ) -> tuple[Feature, list[int]]:
        """Return the feature with the required groups, and the rule term of each mask."""
        return register_groups(self.feature, [self._decode_mask(mask) for mask in masks])

    def _decode_mask(self, mask: int) -> Condition:
        is_negated = bool((mask >> OTHER_CATEGORY_TERM) & 1)
        allows_missing = bool((mask >> MISSING_TERM) & 1)
        listed_mask = mask ^ ((1 << self.term_count) - 1) if is_negated else mask
        listed_terms = _list_set_bits(listed_mask, FIRST_CATEGORY_TERM)
        category_indices: tuple[int, ...] = tuple(self.frequent_indices[listed_terms].tolist())
        if not is_negated and not category_indices:
            return MISSING if allows_missing else ANY
        if is_negated or len(category_indices) > 1 or allows_missing:
            return CategorySet(category_indices, is_negated, allows_missing)
        return FIRST_TERM + category_indices[0]


type TermEncoder = NumericTermEncoder | CategoricalTermEncoder


def _list_set_bits(mask: int, first_bit: int) -> list[int]:
    """Return the set bits of `mask` from `first_bit` on, as offsets from `first_bit`."""
    return [bit - first_bit for bit in range(first_bit, mask.bit_length()) if (mask >> bit) & 1]


def fit_term_encoders(
    features: Sequence[Feature], dataset: Dataset, max_labels: int
) -> list[TermEncoder]:
    """Fit an encoder per feature with balanced classes, so that a rare class gets narrow labels."""
    class_totals = np.bincount(dataset.class_indices, dataset.weights)
    weights = dataset.weights / class_totals[dataset.class_indices]
    return [
        NumericTermEncoder.from_values(feature, values, weights, max_labels)
        if isinstance(feature, ContinuousFeature)
        else CategoricalTermEncoder.from_values(feature, values, weights)
        for feature, values in zip(features, dataset.rows.T, strict=True)
    ]


def build_membership_matrix(
    encoders: Sequence[TermEncoder],
    dataset: Dataset,
    class_count: int,
    max_labels: int,
    config: CompactSearchConfig,
) -> MembershipMatrix:
    """Return the matrix of `dataset`, with evenly spaced peak indices and penalties of 0."""
    class_sizes = np.bincount(dataset.class_indices, minlength=class_count)
    vector_counts = (class_sizes + FLOAT_LANE_COUNT - 1) // FLOAT_LANE_COUNT
    class_offsets = np.cumsum([0, *vector_counts]) * FLOAT_LANE_COUNT
    row_indices = class_offsets[dataset.class_indices] + rank_within_class(dataset.class_indices)
    row_count = class_offsets[-1]
    feature_count = len(encoders)
    term_offsets = np.cumsum([0, *(encoder.term_count for encoder in encoders)])
    matrix = MembershipMatrix(
        class_offsets=class_offsets,
        weights=np.zeros(row_count, np.float32),
        degrees=np.zeros((term_offsets[-1], row_count), np.float32),
        is_term_present=np.zeros(term_offsets[-1], np.bool_),
        term_offsets=term_offsets,
        min_peak_distances=np.zeros(feature_count, np.int64),
        values=np.zeros((feature_count, row_count), np.float32),
        peak_candidates=np.zeros((feature_count, MAX_PEAK_CANDIDATES), np.float32),
        peak_candidate_counts=np.zeros(feature_count, np.int64),
        peak_indices=np.zeros((feature_count, max_labels), np.int64),
        rule_penalty=0.0,
        condition_penalty=0.0,
    )
    matrix.weights[row_indices] = dataset.weights / dataset.weights.sum()
    for feature, (encoder, values) in enumerate(zip(encoders, dataset.rows.T, strict=True)):
        if isinstance(encoder, CategoricalTermEncoder):
            matrix.degrees[term_offsets[feature] + encoder.encode_values(values), row_indices] = 1.0
        else:
            is_missing = np.isnan(values)
            matrix.degrees[term_offsets[feature] + MISSING_TERM, row_indices[is_missing]] = 1.0
            matrix.values[feature, row_indices] = np.where(
                is_missing, _BELOW_RANGE_SENTINEL, encoder.scale_values(values)
            )
            _initialize_peaks(matrix, feature, encoder, config)
    update_all_memberships(matrix)
    matrix.degrees.any(axis=1, out=matrix.is_term_present)
    return matrix


def _initialize_peaks(
    matrix: MembershipMatrix, feature: int, encoder: NumericTermEncoder, config: CompactSearchConfig
) -> None:
    candidate_count = len(encoder.peak_candidates)
    label_count = encoder.label_count
    scaled_candidates = encoder.scale_values(encoder.peak_candidates)
    matrix.peak_candidates[feature, :candidate_count] = scaled_candidates
    matrix.peak_candidate_counts[feature] = candidate_count
    last_index = candidate_count - 1
    inset = min(int(last_index * config.peak_inset_fraction), (candidate_count - label_count) // 2)
    span = last_index - 2 * inset
    interval_count = max(1, label_count - 1)
    peak_indices = inset + np.arange(label_count) * span // interval_count
    matrix.peak_indices[feature, :label_count] = peak_indices
    min_distance = int(span // interval_count * config.min_spacing_fraction)
    matrix.min_peak_distances[feature] = max(1, min_distance)
