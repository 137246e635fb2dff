"""The eviction policy that rule bases, Hamming models and complex models share."""

import numpy as np

from ruleengine.preprocessing.dataset import rank_within_class
from ruleengine.utils.typing import AnyArray, Int64Array

_DEFAULT_MAX_RULES = 10_000_000
_DEFAULT_MAX_BYTES = 2 << 30
_SAMPLES_PER_EVICTION = 16
_MIN_SAMPLE_SIZE = 256
_CLASS_RESERVE_DIVISOR = 4


def resolve_max_rules(max_rules: int | None, rule_bytes: int) -> int:
    """Return `max_rules`, or a default that bounds the memory of a table and its rebuilt copy."""
    return max_rules or min(_DEFAULT_MAX_RULES, _DEFAULT_MAX_BYTES // (2 * rule_bytes + 64))


def compute_sample_size(eviction_count: int) -> int:
    return max(_MIN_SAMPLE_SIZE, _SAMPLES_PER_EVICTION * eviction_count)


def compute_class_reserve(rule_count: int, class_count: int) -> int:
    """Return how many of `rule_count` rules are reserved for each class."""
    return max(1, rule_count // (_CLASS_RESERVE_DIVISOR * class_count))


def split_reserved(
    order: Int64Array, group_indices: AnyArray, eviction_limits: AnyArray
) -> tuple[Int64Array, Int64Array]:
    """Split the indices in `order` into each group's first `eviction_limits`, and the remainder."""
    ordered_groups = group_indices[order].astype(np.int64)
    is_evictable = rank_within_class(ordered_groups) < eviction_limits[ordered_groups]
    return order[is_evictable], order[~is_evictable]
