"""Multi-index hashing (Norouzi, Punjani and Fleet).

With k chunks, step t probes every value that differs from the query's chunk t % k in t // k bits.
By the pigeonhole principle, steps 0 to d find every code within distance d.
"""

import numpy as np

from ruleengine.hamming.kernels.storage import (
    HammingIndex,
    MultiIndexHash,
    SearchWorkspace,
    VoteAccumulator,
    add_record_votes,
)
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_ones, count_trailing_zeros, prefetch
from ruleengine.utils.typing import Int64Array

MAX_CHUNK_WIDTH = 60
SLOT_START, OVERFLOW_HEAD = range(2)  # the last axis of `MultiIndexHash.slots`
# The unit of cost is the time that a scan takes for one word of one code.
PROBE_COST, SIGNATURE_COST, RECORD_COST = 100, 3, 80
PROBE_BATCH_SIZE = 64
PREFETCH_STEPS = 8
_CHUNK, _STEP, _VALUE, _SLOT = range(4)  # the columns of `SearchWorkspace.probes`
_RECORD, _PROBE = range(2)  # the columns of `SearchWorkspace.candidates`
_PREFETCH_DISTANCE = 12
_HASH_MULTIPLIER = -0x61C8864680B583EB


@inline
def extract_chunk(words: Int64Array, bit_offset: int, width: int) -> int:
    word, shift = bit_offset >> 6, bit_offset & 63
    value = np.uint64(words[word]) >> np.uint64(shift)
    if shift + width > 64:
        value |= np.uint64(words[word + 1]) << np.uint64(64 - shift)
    return np.int64(value) & ((1 << width) - 1)  # type: ignore[return-value]


@inline
def hash_chunk_value(multi_index: MultiIndexHash, chunk: int, value: int) -> int:
    slot_bits = multi_index.slot_bits
    if multi_index.widths[chunk] <= slot_bits:
        return value
    return (value * _HASH_MULTIPLIER >> (64 - slot_bits)) & ((1 << slot_bits) - 1)


@inline
def compute_key_slot(multi_index: MultiIndexHash, chunk: int, key: Int64Array) -> int:
    value = extract_chunk(key, multi_index.bit_offsets[chunk], multi_index.widths[chunk])
    return hash_chunk_value(multi_index, chunk, value)


@inline
def _compute_signature(key: Int64Array) -> tuple[int, int]:
    """Return the XOR of the code's words, and a mask of the bits that are missing in no word.

    The distance between two signatures is a lower bound on the distance between their codes.
    """
    word_count = len(key) // 2
    signature = missing_mask = 0
    for word in range(word_count):
        signature ^= key[word]
        missing_mask |= key[word_count + word]
    return signature, ~missing_mask


@kernel
def index_records(multi_index: MultiIndexHash, keys: Int64Array, records: Int64Array) -> None:
    """Fill the buckets of the empty `multi_index` in place, by a counting sort for each chunk.

    `keys` is (capacity, 2 * word_count). `records` is (record_count,) and selects rows of `keys`.
    """
    for chunk in range(len(multi_index.bit_offsets)):
        slots = multi_index.slots[chunk]
        for record in records:
            slots[compute_key_slot(multi_index, chunk, keys[record]), SLOT_START] += 1
        for slot in range(1, len(slots)):
            slots[slot, SLOT_START] += slots[slot - 1, SLOT_START]
        for record in records[::-1]:
            slot = compute_key_slot(multi_index, chunk, keys[record])
            slots[slot, SLOT_START] -= 1
            position = slots[slot, SLOT_START]
            multi_index.signatures[chunk, position] = _compute_signature(keys[record])[0]
            multi_index.record_indices[chunk, position] = record


@inline
def insert_record(multi_index: MultiIndexHash, key: Int64Array, record: int) -> None:
    """Prepend `record` to the overflow list of its slot in every chunk."""
    for chunk in range(len(multi_index.bit_offsets)):
        slot = compute_key_slot(multi_index, chunk, key)
        multi_index.overflow_links[record, chunk] = multi_index.slots[chunk, slot, OVERFLOW_HEAD]
        multi_index.slots[chunk, slot, OVERFLOW_HEAD] = record + 1


@inline
def _prefetch_slot(multi_index: MultiIndexHash, chunk: int, slot: int) -> None:
    prefetch(multi_index.slots, 2 * (chunk * multi_index.slots.shape[1] + slot))


@inline
def _prefetch_bucket(multi_index: MultiIndexHash, chunk: int, slot: int) -> None:
    start = multi_index.slots[chunk, slot, SLOT_START]
    end = multi_index.slots[chunk, slot + 1, SLOT_START]
    chunk_offset = chunk * multi_index.signatures.shape[1]
    if end > start:
        prefetch(multi_index.record_indices, chunk_offset + start)
        for position in range(start, min(end + 7, start + 40), 8):  # up to five cache lines
            prefetch(multi_index.signatures, chunk_offset + min(position, end - 1))


@inline
def _prefetch_record(index: HammingIndex, record: int) -> None:
    prefetch(index.keys, record * index.keys.shape[1])
    prefetch(index.counts, record * index.counts.shape[1])


@inline
def prefetch_block(index: HammingIndex, keys: Int64Array, key_slots: Int64Array) -> None:
    """Prefetch the slots, then the buckets, then the records of the first steps of each key.

    Each stage covers the whole block, so that the cache misses overlap.
    """
    multi_index = index.multi_index
    step_count = min(index.radius + 1, len(multi_index.bit_offsets), PREFETCH_STEPS)
    for query in range(len(keys)):
        for chunk in range(step_count):
            key_slots[query, chunk] = compute_key_slot(multi_index, chunk, keys[query])
            _prefetch_slot(multi_index, chunk, key_slots[query, chunk])
    for query in range(len(keys)):
        for chunk in range(step_count):
            _prefetch_bucket(multi_index, chunk, key_slots[query, chunk])
    for query in range(len(keys)):
        signature, known_mask = _compute_signature(keys[query])
        for chunk in range(step_count):
            slot = key_slots[query, chunk]
            start = multi_index.slots[chunk, slot, SLOT_START]
            end = multi_index.slots[chunk, slot + 1, SLOT_START]
            for position in range(start, min(start + 4, end)):
                difference = (multi_index.signatures[chunk, position] ^ signature) & known_mask
                if count_ones(difference) <= index.radius:
                    _prefetch_record(index, multi_index.record_indices[chunk, position])


@inline
def _verify_candidate(
    index: HammingIndex,
    key: Int64Array,
    usable_chunks: Int64Array,
    probe: Int64Array,
    record: int,
    accumulator: VoteAccumulator,
    query: int,
) -> None:
    """Add the record's votes if it is within the maximum distance and `probe` finds it first."""
    multi_index = index.multi_index
    record_key = index.keys[record]
    word_count = len(key) // 2
    distance = 0
    for word in range(word_count):
        distance += count_ones((record_key[word] ^ key[word]) & ~key[word_count + word])
    if distance > accumulator.max_distances[query]:
        return
    for chunk_rank in range(min(len(usable_chunks), probe[_STEP] + 1)):
        chunk = usable_chunks[chunk_rank]
        bit_offset, width = multi_index.bit_offsets[chunk], multi_index.widths[chunk]
        value = extract_chunk(record_key, bit_offset, width)
        chunk_distance = count_ones(value ^ extract_chunk(key, bit_offset, width))
        step = chunk_distance * len(usable_chunks) + chunk_rank
        # Skip a record that an earlier step found, or that is only a hash collision.
        if step < probe[_STEP] or (chunk == probe[_CHUNK] and value != probe[_VALUE]):
            return
    add_record_votes(index, record, distance, accumulator, query)


@inline
def _collect_candidates(
    multi_index: MultiIndexHash,
    key: Int64Array,
    max_distance: int,
    probes: Int64Array,
    candidates: Int64Array,
) -> tuple[int, int]:
    """Write into `candidates` the records of the probed slots that may be within `max_distance`.

    Return their number, or -1 if `candidates` is too short, and the number of signatures compared.
    """
    signature, known_mask = _compute_signature(key)
    candidate_count = signature_count = 0
    for probe_index in range(len(probes)):
        _prefetch_bucket(multi_index, probes[probe_index, _CHUNK], probes[probe_index, _SLOT])
    for probe_index in range(len(probes)):
        chunk, slot = probes[probe_index, _CHUNK], probes[probe_index, _SLOT]
        start = multi_index.slots[chunk, slot, SLOT_START]
        end = multi_index.slots[chunk, slot + 1, SLOT_START]
        signatures = multi_index.signatures[chunk, start:end]
        signature_count += end - start
        for offset in range(len(signatures)):
            if count_ones((signatures[offset] ^ signature) & known_mask) <= max_distance:
                if candidate_count == len(candidates):
                    return -1, signature_count
                record = multi_index.record_indices[chunk, start + offset]
                candidates[candidate_count, _RECORD] = record
                candidates[candidate_count, _PROBE] = probe_index
                candidate_count += 1
        link = multi_index.slots[chunk, slot, OVERFLOW_HEAD]
        while link:
            if candidate_count == len(candidates):
                return -1, signature_count
            candidates[candidate_count, _RECORD] = link - 1
            candidates[candidate_count, _PROBE] = probe_index
            candidate_count += 1
            link = multi_index.overflow_links[link - 1, chunk]
    return candidate_count, signature_count


@inline
def _process_probes(
    index: HammingIndex,
    key: Int64Array,
    usable_chunks: Int64Array,
    probes: Int64Array,
    candidates: Int64Array,
    accumulator: VoteAccumulator,
    query: int,
) -> int:
    """Add the votes of the probed records. Return the cost, or -1 if `candidates` is too short."""
    candidate_count, signature_count = _collect_candidates(
        index.multi_index, key, accumulator.max_distances[query], probes, candidates
    )
    if candidate_count < 0:
        return -1
    for candidate in range(min(_PREFETCH_DISTANCE, candidate_count)):
        _prefetch_record(index, candidates[candidate, _RECORD])
    for candidate in range(candidate_count):
        prefetch_index = min(candidate + _PREFETCH_DISTANCE, candidate_count - 1)
        _prefetch_record(index, candidates[prefetch_index, _RECORD])
        probe = probes[candidates[candidate, _PROBE]]
        record = candidates[candidate, _RECORD]
        _verify_candidate(index, key, usable_chunks, probe, record, accumulator, query)
    return (
        PROBE_COST * len(probes) + SIGNATURE_COST * signature_count + RECORD_COST * candidate_count
    )


@inline
def _compute_next_flip_mask(flip_mask: int) -> int:
    """Return the next larger integer with as many set bits; after 0, one that exceeds any chunk."""
    if flip_mask == 0:
        return 1 << MAX_CHUNK_WIDTH
    carried = flip_mask + (flip_mask & -flip_mask)
    return carried | ((flip_mask ^ carried) >> (2 + count_trailing_zeros(flip_mask)))


@inline
def search_multi_index(
    index: HammingIndex,
    key: Int64Array,
    accumulator: VoteAccumulator,
    query: int,
    budget: int,
    workspace: SearchWorkspace,
) -> bool:
    """Add the votes of the complete codes within the query's maximum distance.

    Return `False`, with incomplete votes, if the cost exceeds `budget` or no chunk is usable.
    """
    multi_index, probes = index.multi_index, workspace.probes
    bit_offsets, widths = multi_index.bit_offsets, multi_index.widths
    missing_words = key[len(key) // 2 :]
    usable_count = 0
    for chunk in range(len(bit_offsets)):
        workspace.usable_chunks[usable_count] = chunk  # kept only if no bit of it is missing
        usable_count += extract_chunk(missing_words, bit_offsets[chunk], widths[chunk]) == 0
    if usable_count == 0:
        return False
    usable_chunks = workspace.usable_chunks[:usable_count]

    step = chunk_rank = flip_count = flip_mask = 0
    while step <= accumulator.max_distances[query]:
        # Beyond the radius, run one step at a time, since each can reduce the maximum distance.
        last_step = max(step, index.radius)
        probe_count = 0
        while step <= last_step and probe_count < PROBE_BATCH_SIZE:
            chunk = usable_chunks[chunk_rank]
            if flip_mask >> widths[chunk] == 0:
                value = extract_chunk(key, bit_offsets[chunk], widths[chunk]) ^ flip_mask
                slot = hash_chunk_value(multi_index, chunk, value)
                probes[probe_count, _CHUNK] = chunk
                probes[probe_count, _STEP] = step
                probes[probe_count, _VALUE] = value
                probes[probe_count, _SLOT] = slot
                _prefetch_slot(multi_index, chunk, slot)
                flip_mask = _compute_next_flip_mask(flip_mask)
                probe_count += 1
            if flip_mask >> widths[chunk]:  # every mask of this step has been probed
                step += 1
                chunk_rank += 1
                if chunk_rank == usable_count:
                    chunk_rank = 0
                    flip_count = min(flip_count + 1, MAX_CHUNK_WIDTH + 1)
                flip_mask = (1 << flip_count) - 1
        probe_batch = probes[:probe_count]
        cost = _process_probes(
            index, key, usable_chunks, probe_batch, workspace.candidates, accumulator, query
        )
        budget -= cost
        if cost < 0 or (budget < 0 and step <= accumulator.max_distances[query]):
            return False
    return True
