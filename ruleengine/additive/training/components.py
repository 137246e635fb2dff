"""The functions that are boosted. Each adds to one table, and a table may have several."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import (
    FIRST_CATEGORY_TERM,
    FIRST_PEAK_TERM,
    fuzzify_rows,
)
from ruleengine.additive.kernels.monotone import CHAIN_DTYPE
from ruleengine.additive.layout import (
    allocate_memberships,
    build_axis_layout,
    list_axes,
    list_chains,
    pack_keys,
)
from ruleengine.additive.settings import Axis, MonotoneConstraint, Table
from ruleengine.additive.training.kernels.tree import TRAINING_TABLE_DTYPE
from ruleengine.additive.training.partitions import coarsen_axis
from ruleengine.additive.training.statistics import split_rows
from ruleengine.core.features import ContinuousFeature, Feature, count_terms
from ruleengine.jit.hashing import group_equal_rows
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array, as_readonly

# By the number of axes in the table.
_MAX_AXIS_PEAKS = {2: 16, 3: 8}
_MAX_AXIS_CATEGORIES = {2: 24, 3: 10}
_MIN_HIGH_CARDINALITY = 31
_MIN_DISCRETE_PEAKS = 12
_MIN_DISCRETE_FRACTION = 0.9  # of the rows, which must lie on a peak
_FREQUENCY_BIN_COUNT = 24


class StepSettings(NamedTuple):
    learning_rate: float
    l2_penalty: float
    tree_count: int  # 0 gives each cell its own step
    max_ramp: float = 0.0


_CURVE_STEP = StepSettings(0.12, 2.0, 4, max_ramp=1.0)
_INTERACTION_STEP = StepSettings(0.1, 2.0, 1)
_CATEGORY_STEP = StepSettings(0.2, 10.0, 0)
_PEAK_STEP = StepSettings(0.2, 5.0, 0)


class Component(NamedTuple):
    table: Table
    record: AnyArray  # (1,) of TRAINING_TABLE_DTYPE, without its position in `BoostingTables`
    cells: AnyArray  # (2, row_count), as in `BoostingTables`
    chains: AnyArray  # of CHAIN_DTYPE
    keys: Int64Array | None = None  # of a sparse table: the key of each combination
    # If set, the cells are bins of the number of other rows in a combination, and this has the
    # number of rows in each combination.
    frequencies: Int64Array | None = None


def compute_frequency_bins(row_counts: AnyArray) -> Int64Array:
    bins = FIRST_PEAK_TERM + (2 * np.log2(row_counts + 1)).astype(np.int64)
    return np.asarray(np.minimum(bins, _FREQUENCY_BIN_COUNT - 1))


def _make_record(shape: Sequence[int], is_ordered: Sequence[bool], step: StepSettings) -> AnyArray:
    records = np.zeros(1, TRAINING_TABLE_DTYPE)
    record, axis_count = records[0], len(shape)
    record["cell_count"], record["axis_count"] = math.prod(shape), axis_count
    record["term_counts"] = (*shape, 1, 1)[:3]
    record["strides"][:axis_count] = [math.prod(shape[index + 1 :]) for index in range(axis_count)]
    record["is_ordered"][:axis_count] = is_ordered
    record["learning_rate"], record["l2_penalty"], record["tree_count"], record["max_ramp"] = step
    return records


class ComponentFactory:
    """Fuzzifies the training rows once, and creates components for them."""

    def __init__(
        self,
        features: Sequence[Feature],
        rows: Float64Array,
        constraints: Sequence[MonotoneConstraint],
    ) -> None:
        self.features = features
        self.constraints = constraints
        self._is_continuous = [isinstance(feature, ContinuousFeature) for feature in features]
        axes = list(map(Axis, range(len(features))))
        self._axes_by_count = {1: axes}
        self._fuzzify(rows)
        masses = list(map(self._count_member_rows, range(len(features))))
        for axis_count in (2, 3):
            limits = (_MAX_AXIS_CATEGORIES[axis_count], _MAX_AXIS_PEAKS[axis_count])
            axes = self._axes_by_count[axis_count] = [
                coarsen_axis(
                    feature, axes[index], masses[index], limits[self._is_continuous[index]]
                )
                for index, feature in enumerate(features)
            ]
        self._fuzzify(rows)

    def _fuzzify(self, rows: Float64Array) -> None:
        axes = (axis for axes in self._axes_by_count.values() for axis in axes)
        self._axis_indices = list_axes(len(self.features), axes)
        layout = build_axis_layout(self.features, list(self._axis_indices))
        self._term_counts = layout.axes["term_count"].tolist()
        shape = (len(layout.axes), len(rows))
        self._terms, self._nearest_terms = np.empty((2, *shape), np.uint32)
        self.fractions = np.empty(shape, np.float32)
        for row_range in split_rows(len(rows), 16 * len(layout.axes)):
            chunk = as_readonly(rows[row_range])
            terms, fractions, _ = memberships = allocate_memberships(layout, len(chunk))
            fuzzify_rows(layout, chunk, memberships)
            self._terms[:, row_range], self.fractions[:, row_range] = terms, fractions
            self._nearest_terms[:, row_range] = terms + (fractions > 0.5)

    def _count_member_rows(self, feature_index: int) -> Float64Array:
        first_term = FIRST_PEAK_TERM if self._is_continuous[feature_index] else FIRST_CATEGORY_TERM
        end = first_term + count_terms(self.features[feature_index])
        counts = np.bincount(self._nearest_terms[feature_index], minlength=end)
        return counts[first_term:end].astype(np.float64)

    def is_constrained(self, feature_index: int) -> bool:
        return any(constraint.feature_index == feature_index for constraint in self.constraints)

    def is_categorical(self, feature_index: int) -> bool:
        return not self._is_continuous[feature_index]

    def is_high_cardinality(self, feature_index: int) -> bool:
        category_count = count_terms(self.features[feature_index])
        return self.is_categorical(feature_index) and category_count >= _MIN_HIGH_CARDINALITY

    def create_dense(
        self, feature_indices: Sequence[int], step: StepSettings = _INTERACTION_STEP
    ) -> Component:
        axes = self._axes_by_count[len(feature_indices)]
        table = Table(tuple(axes[index] for index in feature_indices))
        axis_indices = [self._axis_indices[axis] for axis in table.axes]
        is_continuous = [self._is_continuous[index] for index in feature_indices]
        shape = [self._term_counts[index] for index in axis_indices]
        record = (records := _make_record(shape, is_continuous, step))[0]
        cells = np.zeros((2, self._terms.shape[1]), np.uint32)
        for position, axis_index in enumerate(axis_indices):
            stride = np.uint32(record["strides"][position])
            cells[0] += self._terms[axis_index] * stride
            cells[1] += self._nearest_terms[axis_index] * stride
            if is_continuous[position]:
                record["fraction_rows"][record["continuous_count"]] = axis_index
                record["continuous_strides"][record["continuous_count"]] = stride
                record["continuous_count"] += 1
        chains = np.array(list_chains(self.features, table, self.constraints), CHAIN_DTYPE)
        return Component(table, records, cells, chains)

    def create_sparse(self, feature_indices: Sequence[int]) -> Component:
        row_keys = pack_keys(self._terms[list(feature_indices)].T.astype(np.int64))
        is_first, cells = group_equal_rows(row_keys[:, np.newaxis].copy())
        keys = row_keys[is_first]
        return Component(
            Table(tuple(map(Axis, feature_indices)), is_sparse=True),
            _make_record([len(keys)], [False], _CATEGORY_STEP),
            np.array([cells, cells], np.uint32),
            np.empty(0, CHAIN_DTYPE),
            keys,
        )

    @staticmethod
    def create_frequency_component(component: Component) -> Component:
        """Return a function of how often a row's categories occur, which generalizes to rare ones.

        A training row does not count itself, since a new row is not counted either.
        """
        frequencies = np.bincount(component.cells[0], minlength=component.record["cell_count"][0])
        bins = compute_frequency_bins(np.maximum(frequencies - 1, 0))[component.cells[0]]
        return component._replace(
            record=_make_record([_FREQUENCY_BIN_COUNT], [True], _INTERACTION_STEP),
            cells=np.array([bins, bins], np.uint32),
            frequencies=frequencies,
        )

    def create_main_effects(self) -> list[Component]:
        """Return the components of the single-feature tables, starting with one per feature."""
        components, extra_components = [], []
        for index in range(len(self.features)):
            step = _CATEGORY_STEP if self.is_categorical(index) else _CURVE_STEP
            components.append(self.create_dense([index], step))
            if self.is_high_cardinality(index):
                extra_components.append(self.create_frequency_component(components[-1]))
        return components + extra_components

    def create_peak_components(self) -> list[Component]:
        """Return, for each discrete number, a component in which its values are categories."""
        return [
            self.create_dense([index], _PEAK_STEP)
            for index in range(len(self.features))
            if self._is_discrete(index) and not self.is_constrained(index)
        ]

    def _is_discrete(self, feature_index: int) -> bool:
        """Return whether a number has so few values that each may have an effect of its own."""
        is_on_peak = self.fractions[feature_index] % 1 == 0
        return bool(
            self._is_continuous[feature_index]
            and count_terms(self.features[feature_index]) >= _MIN_DISCRETE_PEAKS
            and is_on_peak.mean() > _MIN_DISCRETE_FRACTION
        )
