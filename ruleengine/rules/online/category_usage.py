"""Allocates `Segments.category_rule_counts`, which `write_entry` then keeps current."""

from collections.abc import Sequence

import numpy as np

from ruleengine.core.features import compute_category_capacity
from ruleengine.core.kernels.category_lookup import CATEGORY_COUNT, NO_LOOKUP
from ruleengine.rules.kernels.layout import FIRST_TERM, AntecedentLayout, unpack_feature
from ruleengine.rules.kernels.segments import Segment
from ruleengine.utils.typing import Int32Array


def _count_max_categories(layout: AntecedentLayout) -> int:
    return int(layout.lookups.ranges[:, CATEGORY_COUNT].max(initial=0))


def fits_category_counts(rule_counts: Int32Array, layout: AntecedentLayout) -> bool:
    """Return whether `rule_counts`, of an earlier layout, has every category of `layout`."""
    lookup_count, capacity = rule_counts.shape
    return bool(
        lookup_count == len(layout.lookups.ranges) and capacity >= _count_max_categories(layout)
    )


def count_category_rules(segments: Sequence[Segment], layout: AntecedentLayout) -> Int32Array:
    """Count the active rules of `segments` for each category of the large features of `layout`."""
    capacity = compute_category_capacity(_count_max_categories(layout))
    rule_counts = np.zeros((len(layout.lookups.ranges), capacity), np.int32)
    feature_indices = np.flatnonzero(layout.fields["lookup_index"] != NO_LOOKUP)
    for feature_index, counts in zip(feature_indices.tolist(), rule_counts, strict=True):
        for segment in segments:
            tree = segment.search_tree
            indices = unpack_feature(tree.layout, tree.rules, feature_index) - FIRST_TERM
            is_category = (indices >= 0) & (indices < tree.layout.fields["count"][feature_index])
            counts += np.bincount(indices[is_category & segment.is_active], minlength=capacity)
    return rule_counts
