"""Eviction of the least useful rules of a sample, at a cost independent of the rule count."""

from typing import cast

import numpy as np

from ruleengine.rules.eviction import (
    compute_class_reserve,
    compute_sample_size,
    resolve_max_rules,
    split_reserved,
)
from ruleengine.rules.kernels.segments import CLASS_RULE_COUNTS
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM, compute_consequents
from ruleengine.rules.online.state import OnlineState
from ruleengine.rules.table import is_pinned
from ruleengine.utils.typing import Float64Array, Int64Array


def get_max_rules(state: OnlineState) -> int:
    """Return the `max_rules` setting, or a default that bounds the estimated memory use."""
    delta = state.segments.delta
    column_count = delta.search_tree.rules.shape[1] + delta.rule_stats.shape[1]
    rule_bytes = 8 * column_count + 5 * len(state.layout.fields)
    max_rules = cast(int | None, state.manifest.settings.get("max_rules"))
    return resolve_max_rules(max_rules, rule_bytes)


def sample_entries(state: OnlineState, eviction_count: int) -> Int64Array:
    """Return a deterministic sample of active entries from which to choose `eviction_count`."""
    segments = state.segments
    sample_size = compute_sample_size(eviction_count)
    base_size = len(segments.base.is_active)
    entry_count = base_size + state.delta_size
    if entry_count <= 4 * sample_size:
        return state.get_active_entries()
    rng = np.random.default_rng(segments.totals.view(np.uint64).ravel())
    entries = np.unique(rng.integers(0, entry_count, 2 * sample_size))
    base_entries = entries[entries < base_size]
    delta_entries = entries[entries >= base_size]
    return np.concatenate(
        [
            base_entries[segments.base.is_active[base_entries]],
            delta_entries[segments.delta.is_active[delta_entries - base_size]],
        ]
    )


def select_evictions(
    state: OnlineState,
    rule_stats: Float64Array,
    totals: Float64Array,
    is_new: Int64Array,
    max_evictions: int,
) -> Int64Array:
    """Return the indices in `rule_stats` of the rules to evict. New rules are evicted last.

    A rule's usefulness is its weight times its fraction of its class's examples. Pinned rules are
    never evicted, and each class keeps a minimum number of rules.
    """
    class_stats = state.segments.class_stats
    consequents, weights = compute_consequents(rule_stats, state.segments.penalty_divisor)
    class_totals = totals[0, FIRST_SUM:]
    class_count = len(class_totals)
    example_counts = rule_stats[:, EXAMPLE_COUNT]
    usefulness = (weights + 1e-3) * example_counts / np.maximum(class_totals[consequents], 1e-300)
    order = np.lexsort((usefulness, is_new))
    order = order[~is_pinned(rule_stats)[order]]
    firing_counts = np.bincount(consequents, is_new * (weights > 0), class_count)
    firing_counts[: class_stats.shape[1]] += class_stats[CLASS_RULE_COUNTS]
    min_rules_per_class = compute_class_reserve(get_max_rules(state), class_count)
    # Rules of weight 0 form an extra group, whose evictions are unlimited.
    eviction_limits = np.append(firing_counts - min_rules_per_class, np.inf)
    group_indices = np.where(weights > 0, consequents, len(firing_counts))
    evictable_indices, _ = split_reserved(order, group_indices, eviction_limits)
    return evictable_indices[:max_evictions]
