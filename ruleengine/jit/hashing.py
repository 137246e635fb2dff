"""An open-addressing hash table that maps a packed antecedent to the index of its rule.

The high 32 bits of a slot are those of the hash, and the low 32 bits are the rule index plus 1, so
most misses never read a rule. An empty slot is 0.
"""

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.utils.typing import BoolArray, Int64Array

_MULTIPLIER = -0x61C8864680B583EB  # 2^64 divided by the golden ratio
_ROW_MASK = (1 << 32) - 1


def allocate_slots(capacity: int) -> Int64Array:
    """Return an empty table whose load factor is at most 2/3 with `capacity` rules."""
    return np.zeros(1 << (capacity + capacity // 2 + 1).bit_length(), np.int64)


@inline
def hash_row(keys: Int64Array, row_index: int, word_count: int) -> int:
    state = 0
    for word_index in range(word_count):
        state ^= keys[row_index, word_index]
        state = (state ^ (state >> 32)) * _MULTIPLIER
    state = (state ^ (state >> 32)) * _MULTIPLIER
    return state ^ ((state >> 32) & _ROW_MASK)


@inline
def _find_slot(
    slots: Int64Array,
    rules: Int64Array,
    keys: Int64Array,
    row_index: int,
    word_count: int,
    key_hash: int,
) -> int:
    """Return the slot of the antecedent `keys[row_index]`, or the empty slot to insert it in."""
    slot_index = key_hash & (len(slots) - 1)
    while slots[slot_index] != 0:
        if (slots[slot_index] ^ key_hash) >> 32 == 0:
            rule_index = get_slot_row(slots, slot_index)
            difference = 0
            for word_index in range(word_count):
                difference |= rules[rule_index, word_index] ^ keys[row_index, word_index]
            if difference == 0:
                break
        slot_index = (slot_index + 1) & (len(slots) - 1)
    return slot_index


@inline
def get_slot_row(slots: Int64Array, slot_index: int) -> int:
    """Return the rule index stored in a slot, or -1 if the slot is empty."""
    return int(slots[slot_index] & _ROW_MASK) - 1


@inline
def find_row(
    slots: Int64Array, rules: Int64Array, keys: Int64Array, row_index: int, word_count: int
) -> int:
    """Return the index of the rule whose antecedent is `keys[row_index]`, or -1."""
    key_hash = hash_row(keys, row_index, word_count)
    return get_slot_row(slots, _find_slot(slots, rules, keys, row_index, word_count, key_hash))


@inline
def find_or_insert_row(
    slots: Int64Array,
    rules: Int64Array,
    free_index: int,
    keys: Int64Array,
    row_index: int,
    word_count: int,
) -> tuple[int, bool]:
    """Return the index of the rule whose antecedent is `keys[row_index]`, and whether it is new.

    A new antecedent is copied to `rules[free_index]`.
    """
    key_hash = hash_row(keys, row_index, word_count)
    slot_index = _find_slot(slots, rules, keys, row_index, word_count, key_hash)
    is_new = slots[slot_index] == 0
    if is_new:
        slots[slot_index] = (key_hash & ~_ROW_MASK) | (free_index + 1)
        for word_index in range(word_count):
            rules[free_index, word_index] = keys[row_index, word_index]
    return get_slot_row(slots, slot_index), is_new


@kernel
def insert_rows(slots: Int64Array, rules: Int64Array, word_count: int) -> Int64Array:
    """Insert every rule into `slots` in place, and return the first index of each antecedent.

    `slots` is (slot_count,), from `allocate_slots`. `rules` is (rule_count, column_count), with
    the antecedent in its first `word_count` columns. The result is (rule_count,).
    """
    first_indices = np.empty(len(rules), np.int64)
    for rule_index in range(len(rules)):
        first_indices[rule_index], _ = find_or_insert_row(
            slots, rules, rule_index, rules, rule_index, word_count
        )
    return first_indices


@kernel
def hash_rows(keys: Int64Array, salts: Int64Array) -> Int64Array:
    """Return the hash of each row of `keys` combined with its salt.

    `keys` is (row_count, word_count). `salts` and the result are (row_count,).
    """
    hashes = np.empty((len(keys), 2), np.int64)
    for row_index in range(len(keys)):
        hashes[row_index, 0] = hash_row(keys, row_index, keys.shape[1])
        hashes[row_index, 1] = salts[row_index]
        hashes[row_index, 0] = hash_row(hashes, row_index, 2)
    return hashes[:, 0].copy()


def find_first_occurrences(keys: Int64Array) -> Int64Array:
    """Return, for each row of `keys`, the index of the first row that equals it."""
    return insert_rows(allocate_slots(len(keys)), keys, keys.shape[1])


def group_equal_rows(keys: Int64Array) -> tuple[BoolArray, Int64Array]:
    """Return whether each row is the first of its group of equal rows, and its group's index."""
    first_indices = find_first_occurrences(keys)
    is_first = first_indices == np.arange(len(keys))
    return is_first, (np.cumsum(is_first) - 1)[first_indices]
