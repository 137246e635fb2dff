"""Embeds rows in a space with a learned metric, and converts points of that space to rules.

Each axis is scaled by its relevance. One unit is the distance at which a neighbor's weight falls to
1/e. A numeric feature gets a few labels per unit of its axis, and its coordinate is the fractional
label index.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from ruleengine.chi.kernels.metric_learning import optimize_axis_weights
from ruleengine.core.features import (
    MAX_LABELS,
    CategoricalFeature,
    ContinuousFeature,
    Feature,
    make_strong_partition,
)
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.preprocessing.schema_inference import find_category_indices
from ruleengine.rules.kernels.box_tree import (
    MAX_COORDINATE,
    BoxTree,
    allocate_traversal_buffers,
    build_box_tree,
    find_nearest_boxes,
)
from ruleengine.rules.kernels.layout import ANY, FIRST_TERM, MISSING
from ruleengine.rules.rule_set import RuleSet, make_winner_rule_set
from ruleengine.utils.formatting import format_distinct
from ruleengine.utils.parallel import parallel_for
from ruleengine.utils.typing import (
    AnyArray,
    BoolArray,
    Float32Array,
    Float64Array,
    Int64Array,
    UInt8Array,
)

# Axes
_AXIS_SAMPLE_SIZE = 100_000
_KNOT_COUNT = 256
_TAIL_FRACTION = 0.005  # of the rows, clipped at each end so that outliers do not dominate
_RANK_WEIGHT = 0.4  # a position is a weighted mean of the normalized rank and value
_MAX_DISCRETE_VALUES = 32
_MIN_LABELS = 5
_MAX_CRISP_BINARY_FEATURES = 16  # a rule with more exact binary conditions would rarely fire
_MIN_ONE_HOT_COLUMNS = 3

# Axis weights
_METRIC_CELL_BUDGET = 400_000  # rows times axes
_PRIOR_ROWS_PER_AXIS = 6
_MAX_TEST_BINS = 8
_SIGNIFICANCE_LEVEL = 0.02
_INDEPENDENT_AXIS_DIVISOR = 8.0  # divides the initial weight of a class-independent axis
_NEGLIGIBLE_CONTRIBUTION = 0.3  # in squared units
_MIN_CRISP_WEIGHT = 1.0  # in squared units

# Labels
_LABELS_PER_UNIT = 4
_SUPPORT_RADIUS_MARGIN = 1.25
_CATEGORY_DISTANCE = 4.0  # in units, between two categories during prototype training

type _TermsByColumn = dict[int, tuple[Feature, AnyArray]]  # the feature, and each rule's term


class NumericAxis(NamedTuple):
    """A numeric feature, mapped to [0, 1] by linear interpolation between knots."""

    column_index: int
    feature: ContinuousFeature
    knot_values: Float64Array  # (knot_count,)
    knot_positions: Float64Array  # (knot_count,)
    is_discrete: bool  # the knots are all distinct values, at evenly spaced positions

    def project_rows(self, rows: Float64Array) -> Float64Array:
        positions = np.interp(rows[:, self.column_index], self.knot_values, self.knot_positions)
        return np.nan_to_num(positions, nan=0.5)

    def choose_label_count(self, target_count: float) -> int:
        """Return an odd count near `target_count`, or one label per value of a discrete axis."""
        if self.is_discrete and _MIN_LABELS <= len(self.knot_values) <= 1.5 * target_count + 1:
            return len(self.knot_values)
        return min(max(_MIN_LABELS, round(target_count / 2) * 2 + 1), MAX_LABELS - 1)

    def make_labeled_feature(self, label_count: int, support_radius: float) -> ContinuousFeature:
        if self.is_discrete and label_count == len(self.knot_values):
            peaks = self.knot_values
        else:
            positions = np.linspace(0, 1, label_count)
            peaks = np.interp(positions, self.knot_positions, self.knot_values)
        # Rounding can make interpolated peaks equal, but they must be strictly increasing.
        if (peaks[1:] <= peaks[:-1]).any():
            for index in range(1, label_count):
                peaks[index] = max(peaks[index], np.nextafter(peaks[index - 1], np.inf))
        labels = make_strong_partition(format_distinct(peaks.tolist()), peaks.tolist())
        return self.feature.with_labels(labels, support_radius)


class CategoricalAxis(NamedTuple):
    """A categorical feature, whose coordinate is the category's term."""

    column_index: int
    feature: CategoricalFeature

    def project_rows(self, rows: Float64Array) -> AnyArray:
        return FIRST_TERM + find_category_indices(self.feature, rows[:, self.column_index])

    def to_terms(self, coordinates: AnyArray) -> _TermsByColumn:
        return {self.column_index: (self.feature, coordinates)}


class OneHotAxis(NamedTuple):
    """Adjacent binary columns of which at most one is 1, treated as one categorical feature."""

    first_column_index: int
    features: Sequence[Feature]

    def project_rows(self, rows: Float64Array) -> AnyArray:
        """Return the 1-based offset of each row's column that is 1, or 0 if there is none."""
        column_count = len(self.features)
        indicators = rows[:, self.first_column_index : self.first_column_index + column_count]
        return indicators @ np.arange(1.0, column_count + 1)

    def to_terms(self, coordinates: AnyArray) -> _TermsByColumn:
        """Return terms that test only the column that is 1, or all columns if there is none."""
        inactive_terms = np.where(coordinates == 0, FIRST_TERM, ANY).astype(np.uint8)
        terms_by_column: _TermsByColumn = {}
        for offset, feature in enumerate(self.features):
            terms = np.where(coordinates == offset + 1, FIRST_TERM + 1, inactive_terms)
            terms_by_column[self.first_column_index + offset] = (feature, terms)
        return terms_by_column


class MissingIndicator(NamedTuple):
    """A binary axis that tells whether a numeric value is missing."""

    column_index: int

    def project_rows(self, rows: Float64Array) -> BoolArray:
        return np.isnan(rows[:, self.column_index])


type EmbeddingAxis = NumericAxis | CategoricalAxis | OneHotAxis


class FeatureEmbedding:
    """The weighted axes of a dataset. `axes` is empty if no feature qualifies."""

    def __init__(self, features: Sequence[Feature], dataset: Dataset) -> None:
        axes = _make_axes(features, dataset.rows[:_AXIS_SAMPLE_SIZE])
        weights = _fit_weights_on_subsample(axes, dataset) if axes else np.zeros(0)
        self.axes = [axis for axis, weight in zip(axes, weights, strict=True) if weight > 0]
        self._missing_indicators = [
            MissingIndicator(axis.column_index)
            for axis in self.axes
            if isinstance(axis, NumericAxis) and axis.feature.missing
        ]
        axis_count = len(self.axes) + len(self._missing_indicators)
        # Both are 0 for a crisp axis. A step is the distance between adjacent labels, in units.
        self.max_label_indices = np.zeros(axis_count, np.float32)
        self._step_lengths = np.zeros(axis_count, np.float32)
        axis_lengths = np.sqrt(weights[weights > 0])
        for index, (axis, length) in enumerate(zip(self.axes, axis_lengths, strict=True)):
            if isinstance(axis, NumericAxis):
                label_count = axis.choose_label_count(length * _LABELS_PER_UNIT)
                self.max_label_indices[index] = label_count - 1
                self._step_lengths[index] = length / self.max_label_indices[index]
        self.scales = self._step_lengths / np.float32(_CATEGORY_DISTANCE)

    def transform_rows(self, rows: Float64Array) -> Float32Array:
        points = _project_rows([*self.axes, *self._missing_indicators], rows)
        points *= np.maximum(self.max_label_indices, 1)
        return points

    def round_to_grid(self, points: Float32Array) -> UInt8Array:
        upper_bounds = np.where(self.max_label_indices > 0, self.max_label_indices, np.inf)
        return np.asarray(np.rint(points.clip(0, upper_bounds)), np.uint8)

    def build_index(self, centers: UInt8Array, tags: AnyArray) -> BoxTree:
        biases = np.zeros(len(centers), np.float32)
        return build_box_tree(centers, centers, self.scales, tags.astype(np.int32), biases)

    def find_nearest(
        self,
        index: BoxTree,
        points: Float32Array,
        tags: AnyArray,
        *,
        has_same_tag: bool,
        max_distances: Float32Array | None = None,
    ) -> tuple[Int64Array, Float32Array]:
        """Return each point's nearest center, or -1, and the squared distance to it.

        Only centers whose tag equals the point's qualify, or without `has_same_tag` only those
        whose tag differs. `max_distances` is overwritten with the distances.
        """
        center_indices = np.empty(len(points), np.int64)
        point_tags = tags.astype(np.int32)
        distances = (
            np.full(len(points), np.inf, np.float32) if max_distances is None else max_distances
        )

        def search_chunk(chunk: slice) -> None:
            find_nearest_boxes(
                index,
                allocate_traversal_buffers(index, len(self.scales)),
                points[chunk],
                self.scales,
                point_tags[chunk],
                has_same_tag,
                distances[chunk],
                center_indices[chunk],
            )

        parallel_for(search_chunk, len(points))
        return center_indices, distances

    def build_rule_set(
        self,
        centers: UInt8Array,
        assignments: Int64Array,
        dataset: Dataset,
        class_count: int,
        displacements: Float32Array,
    ) -> RuleSet:
        """Return a rule for each center to which `assignments` maps a row of `dataset`.

        `displacements` are the vectors between sampled rows and their nearest centers. They
        determine the support radius of the labels.
        """
        class_sums = np.bincount(
            assignments * class_count + dataset.class_indices,
            dataset.weights,
            len(centers) * class_count,
        ).reshape(-1, class_count)
        example_counts = np.bincount(assignments, dataset.counts, len(centers))
        has_examples = example_counts > 0

        distances = np.abs(displacements * self._step_lengths).max(axis=1)
        typical_distance = float(np.quantile(distances, 0.99)) if len(distances) else 0.0
        support_radius = typical_distance * _SUPPORT_RADIUS_MARGIN

        terms_by_column = self._convert_centers(centers[has_examples], support_radius)
        column_indices = sorted(terms_by_column)
        return make_winner_rule_set(
            {column: terms_by_column[column][0] for column in column_indices},
            np.stack([terms_by_column[column][1] for column in column_indices]).T,
            example_counts[has_examples].round(),
            class_sums[has_examples],
        )

    def _convert_centers(self, centers: UInt8Array, support_radius: float) -> _TermsByColumn:
        """Return the labeled features and the terms of `centers`. `support_radius` is in units."""
        missing_masks = dict(
            zip(self._missing_indicators, centers.T[len(self.axes) :], strict=True)
        )
        terms_by_column: _TermsByColumn = {}
        for index, axis in enumerate(self.axes):
            coordinates = centers[:, index]
            if not isinstance(axis, NumericAxis):
                terms_by_column |= axis.to_terms(coordinates)
                continue
            radius_in_steps = round(support_radius / float(self._step_lengths[index]), 2)
            radius_in_steps = min(max(1.0, radius_in_steps), 100.0 * MAX_LABELS)
            label_count = int(self.max_label_indices[index]) + 1
            is_missing = missing_masks.get(MissingIndicator(axis.column_index), 0)
            terms_by_column[axis.column_index] = (
                axis.make_labeled_feature(label_count, radius_in_steps),
                np.where(is_missing, MISSING, FIRST_TERM + coordinates),
            )
        return terms_by_column


def _make_axes(features: Sequence[Feature], rows: Float64Array) -> list[EmbeddingAxis]:
    """Return the axes of `features`, except constant ones and those with too many categories."""
    rows = np.asfortranarray(rows)
    axes: list[EmbeddingAxis] = []
    remaining_features = dict(enumerate(features))
    for one_hot_axis in _iter_one_hot_axes(features, rows):
        axes.append(one_hot_axis)
        for offset in range(len(one_hot_axis.features)):
            del remaining_features[one_hot_axis.first_column_index + offset]

    binary_features = {
        column: feature
        for column, feature in remaining_features.items()
        if isinstance(feature, CategoricalFeature)
        and feature.is_numeric
        and len(feature.categories) == 2
    }
    if len(binary_features) > _MAX_CRISP_BINARY_FEATURES:
        for column, binary_feature in binary_features.items():
            values = binary_feature.encoded_values.values()
            remaining_features[column] = ContinuousFeature.from_feature(
                binary_feature, min(values), max(values)
            )

    for column, feature in remaining_features.items():
        if isinstance(feature, ContinuousFeature):
            numeric_axis = _make_numeric_axis(column, feature, rows[:, column])
            if numeric_axis is not None:
                axes.append(numeric_axis)
        elif FIRST_TERM + len(feature.categories) <= MAX_COORDINATE:
            axes.append(CategoricalAxis(column, feature))
    return axes


def _make_numeric_axis(
    column_index: int, feature: ContinuousFeature, values: Float64Array
) -> NumericAxis | None:
    """Return the axis of `feature`, or None if `values` has fewer than two distinct values."""
    distinct_values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct_values) < 2:
        return None
    if len(distinct_values) <= _MAX_DISCRETE_VALUES:
        positions = np.linspace(0, 1, len(distinct_values))
        return NumericAxis(column_index, feature, distinct_values, positions, is_discrete=True)
    cumulative_counts = counts.cumsum()
    quantiles = np.linspace(_TAIL_FRACTION, 1 - _TAIL_FRACTION, _KNOT_COUNT)
    knot_indices = np.unique(cumulative_counts.searchsorted(quantiles * cumulative_counts[-1]))
    if len(knot_indices) < 2:
        knot_indices = np.array([0, len(distinct_values) - 1])
    ranks = (cumulative_counts - counts / 2)[knot_indices]
    knots = distinct_values[knot_indices]
    positions = _RANK_WEIGHT * (ranks - ranks[0]) / (ranks[-1] - ranks[0])
    positions += (1 - _RANK_WEIGHT) * (knots - knots[0]) / (knots[-1] - knots[0])
    return NumericAxis(column_index, feature, knots, positions, is_discrete=False)


def _is_indicator(feature: Feature) -> bool:
    return (
        isinstance(feature, CategoricalFeature)
        and feature.is_numeric
        and feature.categories == (0, 1)
        and not feature.missing
    )


def _iter_one_hot_axes(features: Sequence[Feature], rows: Float64Array) -> Iterator[OneHotAxis]:
    start = 0
    while start < len(features):
        end = start
        max_end = min(len(features), start + MAX_COORDINATE - 1)
        row_sums = np.zeros(len(rows))
        while end < max_end and _is_indicator(features[end]):
            row_sums += rows[:, end]
            if row_sums.max() > 1:
                break
            end += 1
        if end - start >= _MIN_ONE_HOT_COLUMNS:
            yield OneHotAxis(start, features[start:end])
            start = end
        else:
            start += 1


def _project_rows(
    axes: Sequence[EmbeddingAxis | MissingIndicator], rows: Float64Array
) -> Float32Array:
    return np.stack([axis.project_rows(rows) for axis in axes], axis=1, dtype=np.float32)


def is_class_dependent(values: AnyArray, is_crisp: bool, class_indices: Int64Array) -> bool:
    """Return whether a chi-squared test rejects that the class is independent of `values`."""
    if not is_crisp:
        bin_count = min(_MAX_TEST_BINS, 2 + len(values) // 100)
        bin_edges = np.sort(values)[np.arange(1, bin_count) * len(values) // bin_count]
        values = bin_edges.searchsorted(values)
    class_count = class_indices.max() + 1
    value_count = int(values.max()) + 1
    cell_indices = values.astype(np.int64) * class_count + class_indices
    counts = np.bincount(cell_indices, minlength=value_count * class_count).reshape(-1, class_count)
    observed = counts[np.ix_(counts.any(axis=1), counts.any(axis=0))]
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / len(class_indices)
    degrees_of_freedom = max(1, (observed.shape[0] - 1) * (observed.shape[1] - 1))
    statistic = ((observed - expected) ** 2 / expected).sum()
    return bool(chdtrc(degrees_of_freedom, statistic) < _SIGNIFICANCE_LEVEL)


def _fit_weights_on_subsample(axes: list[EmbeddingAxis], dataset: Dataset) -> Float64Array:
    max_rows = max(2000, _METRIC_CELL_BUDGET // len(axes))
    points = _project_rows(axes, dataset.rows[:max_rows])
    is_crisp = np.array([not isinstance(axis, NumericAxis) for axis in axes])
    return _fit_axis_weights(points, is_crisp, dataset.class_indices[:max_rows])


def _fit_axis_weights(
    points: Float32Array, is_crisp: BoolArray, class_indices: Int64Array
) -> Float64Array:
    """Return each axis's weight in the squared distance, or 0 for an axis to be dropped."""
    row_count, axis_count = points.shape
    mismatch_rates = (points[1:] != points[:-1]).mean(axis=0)
    mean_distances = np.where(is_crisp, mismatch_rates, 2 * points.var(axis=0))
    is_informative = np.array(
        [
            is_class_dependent(values, is_crisp_axis, class_indices)
            for values, is_crisp_axis in zip(points.T, is_crisp, strict=True)
        ]
    )
    if not is_informative.any():
        is_informative[:] = True
    base_weight = 6 * row_count**0.3 / (mean_distances[is_informative].sum() + 1e-6)
    initial_weights = np.where(is_informative, base_weight, base_weight / _INDEPENDENT_AXIS_DIVISOR)
    batch_size = max(4, min(32, row_count // 32))
    optimized_weights = optimize_axis_weights(
        points, is_crisp, class_indices, initial_weights, batch_size
    )
    # With few rows per axis the optimized weights are mostly noise, so shrink to the initial ones.
    exponent = row_count / (row_count + _PRIOR_ROWS_PER_AXIS * axis_count)
    weights: Float64Array = initial_weights * (optimized_weights / initial_weights) ** exponent
    weights[~is_informative & (weights < np.median(weights[is_informative]) / 2)] = 0.0
    weights[is_crisp & (weights < _MIN_CRISP_WEIGHT)] = 0.0

    contributions = weights * mean_distances
    order = contributions.argsort()
    max_dropped_contribution = min(_NEGLIGIBLE_CONTRIBUTION, contributions.sum() / 10)
    dropped_count = contributions[order].cumsum().searchsorted(max_dropped_contribution)
    weights[order[:dropped_count]] = 0.0
    return weights
