"""Chooses the indices of new categories. One that takes the index of an unused category evicts it.

Declared and trained categories are permanent, as are the first `MAX_SMALL_CATEGORIES`. The others
are replaced in cyclic order, so that each stays as long as possible.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ruleengine.core.copy_on_write import find_changed_indices
from ruleengine.core.features import (
    MAX_SMALL_CATEGORIES,
    CategoricalFeature,
    EvictionState,
    Feature,
    is_large_feature,
)
from ruleengine.core.kernels.category_lookup import look_up_categories
from ruleengine.utils.typing import BoolArray, Float64Array

# Eviction starts at this many unused categories, so that a recent one can still be given a rule.
MAX_UNUSED_CATEGORIES = 1000

type UnusedCategoryFinder = Callable[[int], BoolArray]  # as `OnlineModel.find_unused_categories`


def clear_used_categories(
    is_unused: BoolArray, feature: CategoricalFeature, values: Float64Array
) -> None:
    """Clear the elements of `is_unused` whose category is among the encoded `values`."""
    indices = look_up_categories(feature, values)
    is_unused[indices[(indices >= 0) & (indices < len(is_unused))]] = False


def remap_evicted_categories(
    rows: Float64Array, old_features: Sequence[Feature], features: Sequence[Feature]
) -> None:
    """Update `rows`, which are encoded for `old_features`, where an index has a new category."""
    for values, old, new in zip(rows.T, old_features, features, strict=True):
        if is_large_feature(old) and is_large_feature(new) and new.eviction and not new.is_numeric:
            is_evicted = np.isin(values, find_changed_indices(old.categories, new.categories))
            values[is_evicted] = [
                new.encode_input(old.categories[int(value)]) for value in values[is_evicted]
            ]


def allocate_indices(
    feature: CategoricalFeature,
    new_count: int,
    used_values: Float64Array,
    find_unused: Callable[[], BoolArray] | None,
) -> tuple[list[int], EvictionState | None]:
    """Return the indices for `new_count` categories, and the feature's next `eviction`.

    `used_values` has the encoded categories of the same examples. `find_unused` may describe an
    earlier version of `feature`, with fewer categories. Without it, nothing becomes evictable.
    """
    category_count = len(feature.categories)
    eviction = feature.eviction
    indices: list[int] = []
    if find_unused and not eviction and category_count + new_count > MAX_SMALL_CATEGORIES:
        first_index = max(category_count, MAX_SMALL_CATEGORIES)
        eviction = EvictionState(first_index, first_index)
    elif (
        find_unused and eviction and category_count - eviction.first_index >= MAX_UNUSED_CATEGORIES
    ):
        is_unused = find_unused()
        is_unused[: eviction.first_index] = False
        members = np.asarray(feature.group_members)
        is_unused[members[members < len(is_unused)]] = False
        used_values = np.append(used_values, feature.encode_imputed_value())
        clear_used_categories(is_unused, feature, used_values)
        if np.count_nonzero(is_unused) >= MAX_UNUSED_CATEGORIES:
            indices = _find_next_indices(is_unused, eviction.next_index, new_count)
            eviction = eviction._replace(next_index=indices[-1] + 1)
    appended_indices = range(category_count, category_count + new_count - len(indices))
    return [*indices, *appended_indices], eviction


def _find_next_indices(mask: BoolArray, start: int, max_count: int) -> list[int]:
    """Return up to `max_count` true indices of `mask`, from `start` on and then from 0."""
    indices: list[int] = []
    for index, end in ((start, len(mask)), (0, start)):
        while index < end and len(indices) < max_count:
            index += int(mask[index:end].argmax())  # stops at the first true element
            if not mask[index]:
                break
            indices.append(index)
            index += 1
    return indices
