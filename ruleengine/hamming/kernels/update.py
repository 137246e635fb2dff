"""Reads and writes individual records of the Hamming index."""

import numpy as np

from ruleengine.hamming.kernels.multi_index import insert_record
from ruleengine.hamming.kernels.storage import ACTIVE_COUNT, STORED_COUNT, HammingIndex
from ruleengine.jit.compile import KernelArgs, kernel
from ruleengine.jit.hashing import find_or_insert_row, find_row
from ruleengine.utils.typing import Float64Array, Int64Array


@kernel
def pack_index_args(index: HammingIndex) -> KernelArgs[HammingIndex]:
    """Pack `index` without copying its arrays. `HammingIndex` gives their shapes."""
    return KernelArgs(index)


@kernel
def get_record_counts(
    index_args: KernelArgs[HammingIndex], keys: Int64Array, class_count: int
) -> Float64Array:
    """Return the counts of `keys` as (key_count, class_count), with zeros for an absent key.

    `keys` is (key_count, 2 * word_count). `class_count` may exceed that of the index.
    """
    hash_slots = index_args.items.hash_slots
    stored_keys, stored_counts = index_args.items.keys, index_args.items.counts
    counts = np.zeros((len(keys), class_count))
    for row in range(len(keys)):
        record = find_row(hash_slots, stored_keys, keys, row, keys.shape[1])
        if record >= 0:
            for class_index in range(stored_counts.shape[1]):
                counts[row, class_index] = stored_counts[record, class_index]
    return counts


@kernel
def write_records(
    index_args: KernelArgs[HammingIndex], keys: Int64Array, counts: Float64Array
) -> None:
    """Insert or overwrite records in place, in every part of the index except the vote table.

    `keys` is (key_count, 2 * word_count), and `counts` is (key_count, class_count). The index must
    have the capacity for every key.
    """
    index = index_args.items
    word_count = keys.shape[1] // 2
    for row in range(len(keys)):
        record, is_new = find_or_insert_row(
            index.hash_slots, index.keys, index.sizes[STORED_COUNT], keys, row, 2 * word_count
        )
        if is_new:
            index.sizes[STORED_COUNT] += 1
            missing_bits = 0
            for word in range(word_count):
                missing_bits |= keys[row, word_count + word]
            buffer = index.partial_buffer if missing_bits else index.complete_buffer
            for word in range(word_count):
                buffer.codes[word, buffer.size[0]] = keys[row, word]
                if missing_bits:
                    buffer.known_masks[word, buffer.size[0]] = ~keys[row, word_count + word]
            buffer.record_indices[buffer.size[0]] = record
            buffer.size[0] += 1
            if not missing_bits:
                insert_record(index.multi_index, keys[row], record)
        old_total = new_total = 0.0
        for class_index in range(counts.shape[1]):
            old_count, new_count = index.counts[record, class_index], counts[row, class_index]
            old_total += old_count
            new_total += new_count
            index.class_totals[class_index] += new_count - old_count
            index.counts[record, class_index] = new_count
        if old_total > 0:
            index.sizes[ACTIVE_COUNT] -= 1
        if new_total > 0:
            index.sizes[ACTIVE_COUNT] += 1
