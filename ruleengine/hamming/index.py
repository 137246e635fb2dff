"""Selects and builds the search structures of a Hamming index."""

from functools import lru_cache
from math import comb

import numpy as np

from ruleengine.hamming.binarizer import check_index_size, count_missing_bits, count_words
from ruleengine.hamming.kernels.exhaustive import TILE_SIZE, fill_vote_table
from ruleengine.hamming.kernels.multi_index import (
    MAX_CHUNK_WIDTH,
    PREFETCH_STEPS,
    PROBE_BATCH_SIZE,
    PROBE_COST,
    RECORD_COST,
    SIGNATURE_COST,
    index_records,
)
from ruleengine.hamming.kernels.predict import QUERY_BLOCK_SIZE
from ruleengine.hamming.kernels.storage import (
    HammingIndex,
    MultiIndexHash,
    ScanBuffer,
    SearchWorkspace,
    VoteTable,
)
from ruleengine.jit.hashing import allocate_slots, insert_rows
from ruleengine.utils.typing import Float64Array, Int64Array

MAX_VOTE_TABLE_BYTES = 512 << 20  # also limits the temporary array that builds the table
MAX_MULTI_INDEX_BYTES = 1 << 30
MAX_CHUNKS = 64
_SMALL_TABLE_CELLS = 1 << 16
_MAX_CELLS_PER_RECORD = 1024  # applies to vote tables larger than _SMALL_TABLE_CELLS
_MAX_BALL_SIZE = 1 << 16  # the number of vote table cells that learning one record updates
_MIN_SPARE_CAPACITY = 256


def build_hamming_index(
    keys: Int64Array, counts: Float64Array, bit_count: int, radius: int, reserved_count: int = 0
) -> HammingIndex:
    """Index the distinct `keys`, with capacity for at least `reserved_count` more records.

    The capacity grows geometrically, so insertion takes amortized constant time.
    """
    record_count, class_count = counts.shape
    check_index_size(record_count + reserved_count, bit_count, class_count)
    spare_capacity = reserved_count + max(_MIN_SPARE_CAPACITY, record_count // 4)
    capacity = record_count + spare_capacity
    stored_keys = np.zeros((capacity, keys.shape[1]), np.int64)
    stored_keys[:record_count] = keys
    stored_counts = np.zeros((capacity, class_count))
    stored_counts[:record_count] = counts
    hash_slots = allocate_slots(capacity)
    insert_rows(hash_slots, stored_keys[:record_count], keys.shape[1])
    is_partial = count_missing_bits(keys) > 0
    complete_records = np.flatnonzero(~is_partial)
    partial_records = np.flatnonzero(is_partial)
    expected_count = len(complete_records) + reserved_count
    return HammingIndex(
        bit_count=bit_count,
        radius=radius,
        keys=stored_keys,
        counts=stored_counts,
        class_totals=counts.sum(axis=0),
        sizes=np.array([record_count, record_count]),
        hash_slots=hash_slots,
        complete_buffer=_build_scan_buffer(
            keys, complete_records, spare_capacity, is_partial=False
        ),
        partial_buffer=_build_scan_buffer(keys, partial_records, spare_capacity, is_partial=True),
        multi_index=_build_multi_index(
            stored_keys, complete_records, bit_count, radius, expected_count
        ),
        vote_table=_build_vote_table(
            keys[complete_records, 0], counts[complete_records], bit_count, radius, expected_count
        ),
    )


def estimate_record_bytes(bit_count: int, class_count: int) -> int:
    """Return the size of a record's key, counts, scan buffer column and hash slots."""
    return 8 * (3 * count_words(bit_count) + class_count + 4)


def allocate_search_workspace(index: HammingIndex) -> SearchWorkspace:
    scan_cost = int(index.complete_buffer.size[0]) * len(index.complete_buffer.codes)
    return SearchWorkspace(
        votes=np.empty((QUERY_BLOCK_SIZE, len(index.class_totals))),
        max_distances=np.zeros(QUERY_BLOCK_SIZE, np.int64),
        needs_scan=np.empty(QUERY_BLOCK_SIZE, np.bool_),
        tile_distances=np.empty(TILE_SIZE, np.int64),
        usable_chunks=np.empty(len(index.multi_index.bit_offsets), np.int64),
        probes=np.empty((PROBE_BATCH_SIZE, 4), np.int64),
        key_slots=np.empty((QUERY_BLOCK_SIZE, PREFETCH_STEPS), np.int64),
        candidates=np.empty((scan_cost // RECORD_COST + 1, 2), np.int64),
    )


def _build_scan_buffer(
    keys: Int64Array, records: Int64Array, spare_capacity: int, *, is_partial: bool
) -> ScanBuffer:
    word_count = keys.shape[1] // 2
    record_count = len(records)
    capacity = record_count + spare_capacity
    codes = np.zeros((word_count, capacity), np.int64)
    codes[:, :record_count] = keys[records, :word_count].T
    known_masks = np.zeros((word_count if is_partial else 0, capacity), np.int64)
    if is_partial:
        known_masks[:, :record_count] = ~keys[records, word_count:].T
    record_indices = np.pad(records, (0, spare_capacity)).astype(np.int32)
    return ScanBuffer(codes, known_masks, record_indices, np.array([record_count]))


@lru_cache(4096)
def _compute_ball_size(bit_count: int, radius: int) -> int:
    return sum(comb(bit_count, distance) for distance in range(min(radius, bit_count) + 1))


@lru_cache(8)
def enumerate_hamming_ball(bit_count: int, radius: int) -> Int64Array:
    """Return every mask of `bit_count` bits in which at most `radius` bits are set.

    >>> enumerate_hamming_ball(3, 1).tolist(), len(enumerate_hamming_ball(23, 3))
    ([0, 1, 2, 4], 2048)
    """
    masks = np.zeros(1, np.int64)
    for bit in range(bit_count):
        masks = np.concatenate([masks, masks[np.bitwise_count(masks) < radius] | 1 << bit])
    return masks


def _build_vote_table(
    codes: Int64Array, counts: Float64Array, bit_count: int, radius: int, expected_count: int
) -> VoteTable:
    """Return the vote table, or an empty one if it is too large for `expected_count` records."""
    class_count = counts.shape[1]
    code_count = 1 << bit_count
    max_cells = max(_SMALL_TABLE_CELLS, _MAX_CELLS_PER_RECORD * expected_count)
    if (
        2 * max(class_count, radius + 1) * code_count > MAX_VOTE_TABLE_BYTES
        or class_count * code_count > max_cells
        or _compute_ball_size(bit_count, radius) > _MAX_BALL_SIZE
    ):
        return np.zeros((0, class_count), np.uint16)
    table = np.zeros((code_count, class_count), np.uint16)
    fill_vote_table(table, radius, codes, counts)
    return table


def _compute_chunk_widths(bit_count: int, chunk_count: int) -> list[int]:
    """Return near-equal widths, in descending order."""
    return [
        min((bit_count + chunk) // chunk_count, MAX_CHUNK_WIDTH)
        for chunk in reversed(range(chunk_count))
    ]


def _estimate_search_cost(
    widths: list[int], bit_count: int, radius: int, record_count: int
) -> float:
    """Return the cost for uniform codes. For other codes, a costly search falls back to a scan."""
    signature_bits = min(bit_count, 64)
    pass_rate = _compute_ball_size(signature_bits, radius) / (1 << signature_bits)
    cost_per_record = SIGNATURE_COST + pass_rate * RECORD_COST
    chunk_costs = []
    for chunk, width in enumerate(widths):
        probe_count = _compute_ball_size(width, (radius - chunk) // len(widths))
        slot_count = 1 << min(width, record_count.bit_length())
        chunk_costs.append(probe_count * (PROBE_COST + cost_per_record * record_count / slot_count))
    return sum(chunk_costs)


def _choose_chunk_widths(bit_count: int, radius: int, record_count: int) -> list[int]:
    """Return the chunk widths with the lowest estimated cost, or none if a scan is faster."""
    max_chunks = min(bit_count, MAX_CHUNKS, MAX_MULTI_INDEX_BYTES // (32 * record_count + 1))
    # More chunks than the radius requires speed up the nearest-neighbor fallback.
    min_chunks = max(1, min(max_chunks, bit_count // 32, 8))
    candidates = [
        _compute_chunk_widths(bit_count, chunk_count)
        for chunk_count in range(min_chunks, max_chunks + 1)
    ]
    costs = [
        _estimate_search_cost(widths, bit_count, radius, record_count) for widths in candidates
    ]
    if not candidates or min(costs) >= record_count * count_words(bit_count):
        return []
    return candidates[int(np.argmin(costs))]


def _build_multi_index(
    keys: Int64Array, records: Int64Array, bit_count: int, radius: int, expected_count: int
) -> MultiIndexHash:
    widths = _choose_chunk_widths(bit_count, radius, expected_count)
    chunk_count = len(widths)
    slot_bits = min(max(widths, default=1), max(1, expected_count.bit_length()))
    # Chunks that do not cover all bits are spaced evenly.
    spacing = (bit_count - sum(widths)) // max(chunk_count, 1)
    multi_index = MultiIndexHash(
        bit_offsets=np.cumsum([0, *widths])[:-1] + spacing * np.arange(chunk_count),
        widths=np.array(widths, np.int64),
        slot_bits=slot_bits,
        slots=np.zeros((chunk_count, (1 << slot_bits) + 1, 2), np.int32),
        signatures=np.zeros((chunk_count, len(records)), np.int64),
        record_indices=np.zeros((chunk_count, len(records)), np.int32),
        overflow_links=np.zeros((len(keys), chunk_count), np.int32),
    )
    index_records(multi_index, keys, records)
    return multi_index
