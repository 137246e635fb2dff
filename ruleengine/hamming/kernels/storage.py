"""The data structures of the Hamming index, and the accumulation of votes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruleengine.jit.compile import inline
from ruleengine.utils.typing import BoolArray, Float64Array, Int32Array, Int64Array

# The elements of `HammingIndex.sizes`. A record whose counts are all 0 is stored but not active.
STORED_COUNT, ACTIVE_COUNT = range(2)

type VoteTable = NDArray[np.uint16]


class ScanBuffer(NamedTuple):
    """Codes in word-major order, for linear scans."""

    codes: Int64Array  # (word_count, capacity)
    known_masks: Int64Array  # (word_count, capacity): the bits not missing; no rows if complete
    record_indices: Int32Array  # (capacity,)
    size: Int64Array  # (1,): the number of columns in use


class MultiIndexHash(NamedTuple):
    """A hash table of the complete codes for each of several disjoint chunks of their bits.

    A slot has a contiguous bucket of the records that were present at build time, and a linked list
    of those inserted later. A link is 1 + a record index, or 0 for none.
    """

    bit_offsets: Int64Array  # (chunk_count,)
    widths: Int64Array  # (chunk_count,)
    slot_bits: int
    slots: Int32Array  # (chunk_count, 2**slot_bits + 1, 2): the bucket's start and the list's head
    signatures: Int64Array  # (chunk_count, built_record_count): the XOR of a code's words
    record_indices: Int32Array  # (chunk_count, built_record_count)
    overflow_links: Int32Array  # (capacity, chunk_count): the previous record of the same slot


class HammingIndex(NamedTuple):
    """The records, and three ways to search them: scan, multi-index hashing and vote table."""

    bit_count: int
    radius: int
    keys: Int64Array  # (capacity, 2 * word_count)
    counts: Float64Array  # (capacity, class_count)
    class_totals: Float64Array  # (class_count,)
    sizes: Int64Array  # (2,)
    hash_slots: Int64Array  # (slot_count,): the hash table from key to record
    complete_buffer: ScanBuffer
    partial_buffer: ScanBuffer
    multi_index: MultiIndexHash
    # (2**bit_count, class_count): the votes of the complete records within the radius of each
    # code. It has no rows if it would be too large.
    vote_table: VoteTable


class VoteAccumulator(NamedTuple):
    """The search state of a block of queries."""

    votes: Float64Array  # (block_size, class_count)
    # (block_size,): the distance up to which records vote. It decreases towards the radius.
    max_distances: Int64Array
    # (query_count, bit_count + 1): the votes at each distance. No columns unless explaining.
    distance_counts: Float64Array


class SearchWorkspace(NamedTuple):
    """The scratch buffers of one thread."""

    votes: Float64Array  # (QUERY_BLOCK_SIZE, class_count)
    max_distances: Int64Array  # (QUERY_BLOCK_SIZE,)
    needs_scan: BoolArray  # (QUERY_BLOCK_SIZE,)
    tile_distances: Int64Array  # (TILE_SIZE,)
    usable_chunks: Int64Array  # (chunk_count,): the chunks in which the query has no missing bit
    probes: Int64Array  # (PROBE_BATCH_SIZE, 4)
    key_slots: Int64Array  # (QUERY_BLOCK_SIZE, PREFETCH_STEPS)
    candidates: Int64Array  # (max_candidates, 2)


@inline
def reset_votes(accumulator: VoteAccumulator, query: int, max_distance: int) -> None:
    accumulator.max_distances[query] = max_distance
    for class_index in range(accumulator.votes.shape[1]):
        accumulator.votes[query, class_index] = 0.0
    for distance in range(accumulator.distance_counts.shape[1]):
        accumulator.distance_counts[query, distance] = 0.0


@inline
def has_votes(accumulator: VoteAccumulator, query: int) -> bool:
    total_votes = 0.0
    for class_index in range(accumulator.votes.shape[1]):
        total_votes += accumulator.votes[query, class_index]
    return total_votes > 0


@inline
def add_record_votes(
    index: HammingIndex, record: int, distance: int, accumulator: VoteAccumulator, query: int
) -> None:
    """Add the votes of a record within the query's maximum distance.

    Beyond the radius only the nearest records vote, so a nearer record resets the votes.
    """
    total_count = 0.0
    for class_index in range(index.counts.shape[1]):
        total_count += index.counts[record, class_index]
    max_distance = max(distance, index.radius)
    if total_count > 0 and max_distance < accumulator.max_distances[query]:
        reset_votes(accumulator, query, max_distance)
    for class_index in range(index.counts.shape[1]):
        accumulator.votes[query, class_index] += index.counts[record, class_index]
    if accumulator.distance_counts.shape[1]:
        accumulator.distance_counts[query, distance] += total_count
