"""Finds the categories of large features, whose arrays a new manifest must not copy.

Every kind's layout lists the categories of its small features itself, which is faster to search.
"""

from collections.abc import Sequence
from operator import is_
from typing import NamedTuple

import numpy as np

from ruleengine.core.features import CategoricalFeature, Feature, is_large_feature
from ruleengine.core.sorted_categories import INDEX, NO_CATEGORY, VALUE, SortedCategories
from ruleengine.jit.compile import inline, kernel
from ruleengine.utils.typing import Float64Array, Int64Array

NO_LOOKUP = -1

# Columns of `CategoryLookups.ranges`. The base range is empty if rows hold category indices.
CATEGORY_COUNT, BASE_START, BASE_END, RECENT_START, RECENT_END = range(5)


class CategoryLookups(NamedTuple):
    """The concatenated `SortedCategories` of some features. A lookup index selects a feature."""

    ranges: Int64Array  # (lookup_count, 5)
    base: Float64Array  # (2, base_count)
    recent: Float64Array  # (2, recent_count)


_NO_ENTRIES = np.empty((2, 0))
_NO_LOOKUPS = CategoryLookups(np.empty((0, 5), np.int64), _NO_ENTRIES, _NO_ENTRIES)


def build_category_lookups(features: Sequence[Feature]) -> tuple[CategoryLookups, list[int]]:
    """Return the lookups of the large `features`, and each feature's index or `NO_LOOKUP`."""
    large_features: list[CategoricalFeature] = []
    lookup_indices = [NO_LOOKUP] * len(features)
    for feature_index, feature in enumerate(features):
        if is_large_feature(feature):
            lookup_indices[feature_index] = len(large_features)
            large_features.append(feature)
    return _pack_lookups(large_features), lookup_indices


def _pack_lookups(features: Sequence[CategoricalFeature]) -> CategoryLookups:
    if not features:
        return _NO_LOOKUPS
    ranges, parts = [], []
    base_end = recent_end = 0
    for feature in features:
        base_start, recent_start = base_end, recent_end
        if feature.is_numeric:
            parts.append(feature.table.sorted_categories)
            base_end += parts[-1].base.shape[1]
            recent_end += parts[-1].recent.shape[1]
        ranges.append((len(feature.categories), base_start, base_end, recent_start, recent_end))
    recent = np.hstack([_NO_ENTRIES, *(part.recent for part in parts)])
    return CategoryLookups(np.array(ranges, np.int64), _concatenate_bases(parts), recent)


def _concatenate_bases(parts: Sequence[SortedCategories]) -> Float64Array:
    bases = [part.base for part in parts]
    if len(bases) < 2:
        return bases[0] if bases else _NO_ENTRIES
    cached_bases, array = parts[0].base_cache.get("concatenation", ((), _NO_ENTRIES))
    if len(cached_bases) != len(bases) or not all(map(is_, cached_bases, bases, strict=True)):
        array = np.hstack(bases)
        parts[0].base_cache["concatenation"] = bases, array
    return np.asarray(array)


@inline
def _find_lower_entry(entries: Float64Array, start: int, end: int, value: float) -> int:
    """Return the last entry of the range whose value is at most `value`, or else `start`."""
    entry_count = end - start
    while entry_count > 1:
        half = entry_count >> 1
        start += half * int(entries[VALUE, start + half] <= value)  # branchless
        entry_count -= half
    return start


@inline
def find_category_index(lookups: CategoryLookups, lookup_index: int, value: float) -> int:
    """Return the index of the category that is encoded as `value`, or `NO_CATEGORY`."""
    ranges, base, recent = lookups
    start, end = ranges[lookup_index, RECENT_START], ranges[lookup_index, RECENT_END]
    if start < end:
        entry = _find_lower_entry(recent, start, end, value)
        if recent[VALUE, entry] == value:
            return int(recent[INDEX, entry])
    start, end = ranges[lookup_index, BASE_START], ranges[lookup_index, BASE_END]
    if start == end:
        return int(value) if 0.0 <= value < ranges[lookup_index, CATEGORY_COUNT] else NO_CATEGORY
    offset = value - base[VALUE, start]  # the values are often consecutive integers
    entry = start + (int(offset) if 0.0 <= offset < end - start else 0)
    if base[VALUE, entry] != value:
        entry = _find_lower_entry(base, start, end, value)
    return int(base[INDEX, entry]) if base[VALUE, entry] == value else NO_CATEGORY


@inline
def find_category_value(lookups: CategoryLookups, lookup_index: int, category_index: int) -> float:
    """Return the encoded value of a category. For a numeric one, this is a linear search."""
    ranges, base, recent = lookups
    for entry in range(ranges[lookup_index, RECENT_START], ranges[lookup_index, RECENT_END]):
        if recent[INDEX, entry] == category_index:
            return float(recent[VALUE, entry])
    start, end = ranges[lookup_index, BASE_START], ranges[lookup_index, BASE_END]
    if start + category_index < end and base[INDEX, start + category_index] == category_index:
        start += category_index
    for entry in range(start, end):
        if base[INDEX, entry] == category_index:
            return float(base[VALUE, entry])
    return float(category_index)


@inline
def _scan_for_neighbor(
    lookups: CategoryLookups, lookup_index: int, is_base: bool, value: float, step: int
) -> float:
    entries = lookups.base if is_base else lookups.recent
    start = lookups.ranges[lookup_index, BASE_START if is_base else RECENT_START]
    end = lookups.ranges[lookup_index, BASE_END if is_base else RECENT_END]
    entry = _find_lower_entry(entries, start, end, value)
    while start <= entry < end:
        category = entries[VALUE, entry]
        if step * category > step * value and (
            find_category_index(lookups, lookup_index, category) != NO_CATEGORY
        ):
            return float(category)
        entry += step
    return step * np.inf


@inline
def find_neighbor(lookups: CategoryLookups, lookup_index: int, value: float, step: int) -> float:
    """Return the next numeric category above (`step` 1) or below (-1) `value`, or infinity."""
    in_base = _scan_for_neighbor(lookups, lookup_index, True, value, step)
    in_recent = _scan_for_neighbor(lookups, lookup_index, False, value, step)
    return min(in_base, in_recent) if step > 0 else max(in_base, in_recent)


@kernel
def _find_indices(lookups: CategoryLookups, values: Float64Array) -> Int64Array:
    """Return `find_category_index` of `values`, (value_count,), in the first lookup."""
    indices = np.empty(len(values), np.int64)
    for value_index, value in enumerate(values):
        indices[value_index] = find_category_index(lookups, 0, value)
    return indices


@kernel
def _find_neighbors(lookups: CategoryLookups, values: Float64Array, step: int) -> Float64Array:
    """Return `find_neighbor` of `values`, (value_count,), in the first lookup."""
    neighbors = np.empty(len(values))
    for value_index, value in enumerate(values):
        neighbors[value_index] = find_neighbor(lookups, 0, value, step)
    return neighbors


def look_up_categories(feature: CategoricalFeature, values: Float64Array) -> Int64Array:
    """Return the category index of each of the encoded `values`, or `NO_CATEGORY`."""
    return _find_indices(_pack_lookups([feature]), np.array(values, np.float64))


def find_nearby_categories(feature: CategoricalFeature, values: Float64Array) -> Float64Array:
    """Return the numeric categories among `values`, and the two next to each value on each side."""
    lookups = _pack_lookups([feature])
    values = np.array(values, np.float64)
    groups = [values[_find_indices(lookups, values) != NO_CATEGORY]]
    for step in (-1, 1):
        neighbors = _find_neighbors(lookups, values, step)
        groups += [neighbors, _find_neighbors(lookups, neighbors, step)]
    categories = np.unique(np.concatenate(groups))
    return np.asarray(categories[np.isfinite(categories)])
