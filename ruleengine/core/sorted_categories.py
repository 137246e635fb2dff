"""A feature's numeric categories in ascending order, for binary search."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ruleengine.utils.typing import Float64Array

VALUE, INDEX = range(2)  # the rows of an array of entries
NO_CATEGORY = -1
MAX_RECENT_ENTRIES = 4096


class SortedCategories(NamedTuple):
    """Each array is (2, entry_count), sorted by its `VALUE` row.

    Versions share `base`. `recent` overrides it, with `NO_CATEGORY` for an evicted value, and is
    merged into it when it exceeds `MAX_RECENT_ENTRIES`.
    """

    base: Float64Array
    recent: Float64Array
    base_cache: dict[str, Any]  # for results that depend only on `base`

    @classmethod
    def from_values(cls, values: Float64Array) -> SortedCategories:
        order = values.argsort()
        return cls(np.array([values[order], order], np.float64), np.empty((2, 0)), {})

    def with_changes(self, index_by_value: Mapping[float, int]) -> SortedCategories:
        entries = np.array(sorted(index_by_value.items()), np.float64).T
        recent = _merge_entries(self.recent, entries)
        if recent.shape[1] <= MAX_RECENT_ENTRIES:
            return self._replace(recent=recent)
        base = _merge_entries(self.base, recent)
        return SortedCategories(base.compress(base[INDEX] >= 0, axis=1), np.empty((2, 0)), {})


def _merge_entries(entries: Float64Array, updates: Float64Array) -> Float64Array:
    """Return the sorted union. An entry of `updates` replaces one with the same value."""
    starts = entries[VALUE].searchsorted(updates[VALUE])
    is_new = starts == entries[VALUE].searchsorted(updates[VALUE], "right")
    merged = np.insert(entries, starts[is_new], updates[:, is_new], axis=1)
    merged[INDEX, merged[VALUE].searchsorted(updates[VALUE])] = updates[INDEX]
    return np.ascontiguousarray(merged)
