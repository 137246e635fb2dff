"""Eviction for models whose entries are class counts: Hamming records and complex rules.

The result depends only on the entries and the update, so a replica or a reloaded model evicts the
same entries.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.rules.eviction import compute_class_reserve, compute_sample_size, split_reserved
from ruleengine.rules.hash_sampler import HashSampler, hash_rows, mix_bits
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

# New entries are evicted last, or a full model could learn nothing new. That applies to at most
# this fraction of the limit, so that one large update cannot displace all frequent entries.
_MAX_PROTECTED_FRACTION = 0.25


class CountEntries(NamedTuple):
    code_matrices: tuple[AnyArray, ...]  # integer matrices whose rows together identify an entry
    counts: Float64Array  # (entry_count, class_count); all 0 for a deleted entry
    pins: Float64Array | None = None  # (entry_count,): positive for a pinned entry


class CountTable(NamedTuple):
    """A model's storage. Entries are only appended, until the arrays are replaced."""

    entries: CountEntries
    stored_count: int
    active_count: int
    class_weights: Float64Array  # (class_count,): the factors that the counts include
    sampler: HashSampler


class EvictionPlan(NamedTuple):
    keep_mask: BoolArray  # the updated entries to write
    delete_mask: BoolArray  # the updated entries that are stored, and are to be deleted
    stored_indices: Int64Array  # the other stored entries to delete


def plan_evictions(
    table: CountTable, updated: CountEntries, is_new: BoolArray, max_entries: int
) -> EvictionPlan:
    """Choose entries to evict so that at most `max_entries` remain after writing `updated`.

    The entries with the fewest examples in a sample are evicted, and pinned entries never are.
    `updated` must have no pinned entry.
    """
    excess_count = table.active_count + int(is_new.sum()) - max_entries
    is_evicted = np.zeros(len(is_new), np.bool_)
    if excess_count <= 0:
        return EvictionPlan(~is_evicted, is_evicted, np.empty(0, np.int64))
    updated_hashes = hash_rows(updated.code_matrices)
    seed = mix_bits(updated_hashes.sum(keepdims=True) + table.active_count).item()
    sampled_hashes, sampled_indices = _sample_entries(table, seed, excess_count, updated_hashes)

    example_counts = np.zeros((len(is_new) + len(sampled_indices), len(table.class_weights)))
    example_counts[: len(is_new), : updated.counts.shape[1]] = updated.counts
    sampled_counts = table.entries.counts[sampled_indices]
    example_counts[len(is_new) :, : sampled_counts.shape[1]] = sampled_counts
    example_counts /= np.where(table.class_weights > 0, table.class_weights, 1.0)
    tie_breakers = mix_bits(np.concatenate([updated_hashes, sampled_hashes]) ^ seed)
    order = _order_candidates(example_counts, tie_breakers, is_new, max_entries)

    evicted_indices = order[:excess_count]
    is_updated = evicted_indices < len(is_new)
    is_evicted[evicted_indices[is_updated]] = True
    stored_indices = sampled_indices[evicted_indices[~is_updated] - len(is_new)]
    return EvictionPlan(~is_evicted, is_evicted & ~is_new, stored_indices)


def plan_pruning(table: CountTable, max_entries: int) -> Int64Array:
    """Return the stored entries to delete so that at most `max_entries` remain."""
    entries = table.entries
    no_entries = CountEntries(
        tuple(matrix[:0] for matrix in entries.code_matrices), entries.counts[:0]
    )
    return plan_evictions(table, no_entries, np.zeros(0, np.bool_), max_entries).stored_indices


def _sample_entries(
    table: CountTable, seed: int, eviction_count: int, excluded_hashes: Int64Array
) -> tuple[Int64Array, Int64Array]:
    """Return the hashes and indices of a sample of the active entries that are not pinned."""
    code_matrices, counts, pins = table.entries
    table.sampler.index_rows(code_matrices, table.stored_count)
    fraction = compute_sample_size(eviction_count) / max(1, table.active_count)
    hashes, indices = table.sampler.sample_rows(seed, fraction)
    is_candidate = counts[indices].any(axis=1) & ~np.isin(hashes, excluded_hashes)
    if pins is not None:
        is_candidate &= pins[indices] == 0
    return hashes[is_candidate], indices[is_candidate]


def _order_candidates(
    example_counts: Float64Array, tie_breakers: Int64Array, is_new: BoolArray, max_entries: int
) -> Int64Array:
    """Return the candidates' indices in order of eviction. `is_new` covers the leading ones."""
    candidate_count, class_count = example_counts.shape
    order = np.lexsort((tie_breakers, example_counts.sum(axis=1)))
    new_positions = np.flatnonzero(np.pad(is_new, (0, candidate_count - len(is_new)))[order])
    protected_positions = new_positions[-max(1, int(_MAX_PROTECTED_FRACTION * max_entries)) :]
    order = np.concatenate([np.delete(order, protected_positions), order[protected_positions]])
    class_indices = example_counts.argmax(axis=1)
    class_reserve = compute_class_reserve(min(max_entries, candidate_count), class_count)
    eviction_limits = np.bincount(class_indices, minlength=class_count) - class_reserve
    # Reserved entries come last, and are evicted only if the limit requires it.
    return np.concatenate(split_reserved(order, class_indices, eviction_limits))
