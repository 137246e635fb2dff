"""Builds the arrays through which the kernels read an additive model's axes and tables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import (
    AXIS_DTYPE,
    FEATURE_DTYPE,
    FIRST_CATEGORY_TERM,
    FIRST_PEAK_TERM,
    OTHER_TERM,
    TABLE_DTYPE,
    TERM_BITS,
    TERM_MAP_DTYPE,
    AxisLayout,
    FiringRules,
    Memberships,
    TableLayout,
    insert_keys,
)
from ruleengine.additive.kernels.monotone import CHAIN_DTYPE
from ruleengine.additive.settings import MAX_AXES, Axis, MonotoneConstraint, Table
from ruleengine.core.features import (
    CategoricalFeature,
    ContinuousFeature,
    Feature,
    compute_category_capacity,
    count_terms,
    is_large_feature,
    is_numeric_feature,
)
from ruleengine.core.kernels.category_lookup import (
    NO_LOOKUP,
    CategoryLookups,
    build_category_lookups,
)
from ruleengine.jit.hashing import allocate_slots
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

MAX_CONTRIBUTIONS = 1 << 26  # entries times classes

_KEY_SHIFTS = TERM_BITS * np.arange(MAX_AXES - 1, -1, -1)


class AdditiveLayout(NamedTuple):
    """Everything that the features and the tables determine."""

    axes: AxisLayout
    tables: TableLayout
    shapes: list[tuple[int, ...]]  # for each table, the term count of each axis
    chains: AnyArray  # of CHAIN_DTYPE, sorted by table

    @property
    def entry_count(self) -> int:
        return len(self.tables.keys)

    def get_entry_range(self, table_index: int) -> slice:
        table = self.tables.tables[table_index]
        return slice(int(table["start"]), int(table["end"]))

    def get_capacity(self, feature_index: int) -> int:
        """Return how many categories a categorical feature can have in these tables."""
        return int(self.axes.axes["term_count"][feature_index]) - FIRST_CATEGORY_TERM

    def has_capacity(self, features: Sequence[Feature]) -> bool:
        return all(
            len(feature.categories) <= self.get_capacity(feature_index)
            for feature_index, feature in enumerate(features)
            if isinstance(feature, CategoricalFeature)
        )

    def with_features(self, features: Sequence[Feature]) -> AdditiveLayout:
        """Return the layout of the same entries for `features`, which requires `has_capacity`."""
        axes = AxisLayout(*_build_feature_arrays(features), self.axes.axes, self.axes.term_maps)
        return self._replace(axes=axes)

    def allocate_memberships(self, row_count: int) -> Memberships:
        return allocate_memberships(self.axes, row_count)

    def allocate_firing_rules(self) -> FiringRules:
        capacity = len(self.shapes) << MAX_AXES
        table_starts = np.empty(len(self.shapes) + 1, np.int64)
        return FiringRules(np.empty(capacity, np.int64), np.empty(capacity), table_starts)


def allocate_memberships(layout: AxisLayout, row_count: int) -> Memberships:
    shape = (len(layout.axes), row_count)
    keys = np.empty((row_count, 2), np.int64)
    return Memberships(np.empty(shape, np.uint32), np.zeros(shape), keys)


def get_members(feature: Feature, axis: Axis) -> Sequence[int]:
    """Return the indices of the labels or categories that have a term on `axis`."""
    return range(count_terms(feature)) if axis.members is None else axis.members


def get_peaks(feature: ContinuousFeature, axis: Axis) -> Float64Array:
    return np.array([feature.labels[index].peak for index in get_members(feature, axis)])


def count_axis_terms(feature: Feature, axis: Axis) -> int:
    member_count = len(get_members(feature, axis))
    if isinstance(feature, CategoricalFeature):
        return FIRST_CATEGORY_TERM + member_count
    return FIRST_PEAK_TERM + max(member_count, 2)  # interpolation reads two peaks


def pack_keys(terms: Int64Array) -> Int64Array:
    """Return the key of each row of `terms`, which is (entry_count, axis_count)."""
    return np.asarray((terms << _KEY_SHIFTS[: terms.shape[1]]).sum(axis=1))


def unpack_keys(keys: Int64Array) -> Int64Array:
    """Return the terms of each key, as (entry_count, MAX_AXES)."""
    return (keys[:, np.newaxis] >> _KEY_SHIFTS) & ((1 << TERM_BITS) - 1)


def build_term_map(feature: Feature, axis: Axis, spare_count: int = 0) -> AnyArray:
    """Return the term and the fraction on `axis` for each term of `feature`."""
    full_axis = Axis(axis.feature_index)
    term_map = np.zeros(count_axis_terms(feature, full_axis) + spare_count, TERM_MAP_DTYPE)
    if isinstance(feature, CategoricalFeature):
        members = np.asarray(get_members(feature, axis), np.int64)
        term_map["term"][OTHER_TERM:] = OTHER_TERM
        term_map["term"][FIRST_CATEGORY_TERM + members] = FIRST_CATEGORY_TERM + np.arange(
            len(members)
        )
        return term_map
    peaks, axis_peaks = get_peaks(feature, full_axis), get_peaks(feature, axis)
    term_map["term"][FIRST_PEAK_TERM:] = FIRST_PEAK_TERM
    if len(axis_peaks) > 1:
        segments = (axis_peaks.searchsorted(peaks, "right") - 1).clip(0, len(axis_peaks) - 2)
        lower, widths = axis_peaks[segments], np.diff(axis_peaks)[segments]
        clipped_peaks = peaks.clip(axis_peaks[0], axis_peaks[-1])
        peak_map = term_map[FIRST_PEAK_TERM:]
        peak_map["term"] = FIRST_PEAK_TERM + segments
        peak_map["offset"] = (clipped_peaks - lower) / widths
        peak_map["scale"] = np.diff(clipped_peaks, append=clipped_peaks[-1]) / widths
    return term_map


def _get_knots(feature: Feature) -> tuple[Float64Array, Int64Array]:
    """Return the sorted values among which a row's value is searched, and their terms."""
    if isinstance(feature, ContinuousFeature):
        peaks = np.array([label.peak for label in feature.labels])
        return peaks, FIRST_PEAK_TERM + np.arange(len(peaks))
    has_knots = feature.is_numeric and not is_large_feature(feature)
    values = np.array(feature.categories if has_knots else [], np.float64)
    order = values.argsort()
    return values[order], FIRST_CATEGORY_TERM + order


def _build_feature_arrays(
    features: Sequence[Feature],
) -> tuple[AnyArray, Float64Array, AnyArray, CategoryLookups]:
    """Return the fields of `AxisLayout` that do not depend on the axes."""
    lookups, lookup_indices = build_category_lookups(features)
    feature_records = np.zeros(len(features), FEATURE_DTYPE)
    knots, knot_terms = [], []
    knot_start = 0
    for feature_index, feature in enumerate(features):
        values, terms = _get_knots(feature)
        padded_count = 1 << max(len(values) - 1, 1).bit_length()
        knots += [values, np.full(padded_count - len(values), np.inf)]
        knot_terms += [terms, np.full(padded_count - len(values), OTHER_TERM)]
        is_continuous = isinstance(feature, ContinuousFeature)
        feature_records[feature_index] = (
            is_continuous,
            count_terms(feature),
            knot_start,
            padded_count if len(values) else 0,
            lookup_indices[feature_index] if is_numeric_feature(feature) else NO_LOOKUP,
            *(feature.novelty_bounds if isinstance(feature, ContinuousFeature) else (0, 0)),
        )
        knot_start += padded_count
    all_terms = np.concatenate(knot_terms).astype(np.uint32)
    return feature_records, np.concatenate(knots), all_terms, lookups


def count_spare_terms(
    features: Sequence[Feature], constraints: Sequence[MonotoneConstraint]
) -> dict[int, int]:
    """Return, by feature index, the terms to reserve so that a new category moves no entry.

    Without a large feature, the tables are cheap to rebuild. A spare entry would break a chain.
    """
    if not any(map(is_large_feature, features)):
        return {}
    constrained = {constraint.feature_index for constraint in constraints}
    return {
        feature_index: compute_category_capacity(len(feature.categories)) - len(feature.categories)
        for feature_index, feature in enumerate(features)
        if isinstance(feature, CategoricalFeature) and feature_index not in constrained
    }


def build_axis_layout(
    features: Sequence[Feature], axes: Sequence[Axis], spare_counts: Mapping[int, int] = {}
) -> AxisLayout:
    """Return the layout of `axes`, as `list_axes` returns them."""
    axis_records = np.zeros(len(axes), AXIS_DTYPE)
    term_maps = [np.empty(0, TERM_MAP_DTYPE)]
    map_start = 0
    for axis_index, axis in enumerate(axes):
        feature = features[axis.feature_index]
        is_continuous = isinstance(feature, ContinuousFeature)
        spare_count = spare_counts.get(axis.feature_index, 0)
        term_count = count_axis_terms(feature, axis) + (spare_count if axis.members is None else 0)
        axis_records[axis_index] = (axis.feature_index, is_continuous, term_count, map_start)
        if axis.members is not None:
            term_maps.append(build_term_map(feature, axis, spare_count))
            map_start += len(term_maps[-1])
    return AxisLayout(
        *_build_feature_arrays(features),
        axis_records,
        np.concatenate(term_maps, dtype=TERM_MAP_DTYPE),
    )


def list_axes(feature_count: int, axes: Iterable[Axis]) -> dict[Axis, int]:
    """Number the full axis of each feature, and then the other distinct `axes`."""
    distinct_axes = dict.fromkeys([*map(Axis, range(feature_count)), *axes])
    return {axis: axis_index for axis_index, axis in enumerate(distinct_axes)}


def build_layout(
    features: Sequence[Feature],
    tables: Sequence[Table],
    constraints: Sequence[MonotoneConstraint],
    class_count: int,
    stored_keys: Int64Array,
    spare_counts: Mapping[int, int] = {},
) -> AdditiveLayout:
    """Return the layout. A sparse table gets those `stored_keys`, (key_count, 2), that fit it."""
    axis_indices = list_axes(len(features), (axis for table in tables for axis in table.axes))
    axis_layout = build_axis_layout(features, list(axis_indices), spare_counts)
    term_counts = axis_layout.axes["term_count"].tolist()
    is_continuous = axis_layout.axes["is_continuous"].tolist()

    records = np.zeros(len(tables), TABLE_DTYPE)
    table_axes, strides, positions = np.zeros((3, len(tables), MAX_AXES), np.int64)
    shapes, key_groups, chains = [], [], []
    start = 0
    for table_index, table in enumerate(tables):
        indices = [axis_indices[axis] for axis in table.axes]
        shape = tuple(term_counts[index] for index in indices)
        default_entry = 0
        if table.is_sparse:
            keys, default_entry = _select_sparse_keys(stored_keys, table_index, shape)
            table_strides = (1 << _KEY_SHIFTS).tolist()
        else:
            _check_size(start + math.prod(shape), class_count)
            keys = pack_keys(np.indices(shape).reshape(len(shape), math.prod(shape)).T)
            table_strides = [math.prod(shape[position + 1 :]) for position in range(len(shape))]
        order = sorted(range(len(shape)), key=lambda position: not is_continuous[indices[position]])
        positions[table_index, : len(shape)] = order
        table_axes[table_index, : len(shape)] = [indices[position] for position in order]
        strides[table_index, : len(shape)] = [table_strides[position] for position in order]
        continuous_count = sum(is_continuous[index] for index in indices)
        end = start + len(keys)
        records[table_index] = (
            len(shape), continuous_count, table.is_sparse, start, end, start + default_entry
        )  # fmt: skip
        chains += list_chains(features, table, constraints, table_index, start, shape)
        shapes.append(shape)
        key_groups.append(keys)
        start = end
    _check_size(start, class_count)

    table_indices = np.repeat(np.arange(len(tables)), records["end"] - records["start"])
    all_keys = np.column_stack([table_indices, np.concatenate(key_groups)])
    sparse_entries = np.flatnonzero(records["is_sparse"][table_indices])
    slots = allocate_slots(len(sparse_entries))
    insert_keys(slots, all_keys, sparse_entries)
    table_layout = TableLayout(records, table_axes, strides, positions, all_keys, slots)
    return AdditiveLayout(axis_layout, table_layout, shapes, np.array(chains, CHAIN_DTYPE))


def _check_size(entry_count: int, class_count: int) -> None:
    if entry_count * class_count > MAX_CONTRIBUTIONS:
        raise InputError(
            f"{entry_count:,} rules with {class_count:,} classes would exceed the limit of "
            f"{MAX_CONTRIBUTIONS:,} contributions in an additive model"
        )


def _select_sparse_keys(
    stored_keys: Int64Array, table_index: int, shape: tuple[int, ...]
) -> tuple[Int64Array, int]:
    """Return the table's sorted keys, and the index of its default key among them."""
    keys = stored_keys[stored_keys[:, 0] == table_index, 1]
    terms = unpack_keys(keys)[:, : len(shape)]
    is_valid = (terms < shape).all(axis=1) & (pack_keys(terms) == keys)
    default_key = pack_keys(np.full((1, len(shape)), OTHER_TERM))
    keys = np.union1d(keys[is_valid], default_key)
    return keys, int(keys.searchsorted(default_key[0]))


def list_chains(
    features: Sequence[Feature],
    table: Table,
    constraints: Sequence[MonotoneConstraint],
    table_index: int = 0,
    start: int = 0,
    shape: Sequence[int] = (),
) -> list[tuple[int, ...]]:
    """Return the `CHAIN_DTYPE` records of a table whose first entry is `start`.

    `shape` is needed only if the table has spare terms.
    """
    chains: list[tuple[int, ...]] = []
    for feature_index, class_index, direction in constraints:
        if feature_index in table.feature_indices and not table.is_sparse:
            shape = shape or [
                count_axis_terms(features[axis.feature_index], axis) for axis in table.axes
            ]
            term_count, *later_counts = shape[table.feature_indices.index(feature_index) :]
            is_continuous = isinstance(features[feature_index], ContinuousFeature)
            first_term = FIRST_PEAK_TERM if is_continuous else FIRST_CATEGORY_TERM
            entry_fields = (table_index, start, start + math.prod(shape))
            axis_fields = (math.prod(later_counts), term_count, first_term)
            chains.append((*entry_fields, *axis_fields, class_index, direction))
    return chains
