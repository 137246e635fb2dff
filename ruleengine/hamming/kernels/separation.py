"""Measures how much each predicate and feature separates a row from its competitor records."""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.intrinsics import count_ones, count_trailing_zeros
from ruleengine.rules.kernels.competitors import (
    CRISP_MARKER,
    NOT_A_REASON,
    encode_condition_key,
    find_own_term,
)
from ruleengine.rules.kernels.layout import AntecedentLayout
from ruleengine.rules.kernels.nearest import allocate_nearest, select_nearest
from ruleengine.utils.typing import BoolArray, Float32Array, Float64Array, Int32Array, Int64Array

_BIT_DISTANCE = np.float32(0.25)  # of one differing bit; a failed condition of a rule has 1


class CandidateRecords(NamedTuple):
    """The records that can be competitors, sorted by class."""

    keys: Int64Array  # (2 * word_count, record_count): transposed, for SIMD
    class_offsets: Int64Array  # (class_count + 1,)
    biases: Float32Array  # (record_count,): the distance of a record whose bits all match
    bit_count: int


class PredicateTerms(NamedTuple):
    """The conditions of each predicate. A term is one use of a condition in a predicate."""

    layout: AntecedentLayout
    term_offsets: Int64Array  # (bit_count + 1,): each predicate's slice of the next two arrays
    condition_indices: Int64Array  # (term_count,)
    expected_values: BoolArray  # (term_count,)
    # These are (condition_count,), and the first three are those of `PredicateArrays`.
    column_indices: Int64Array
    lower_bounds: Float64Array
    upper_bounds: Float64Array
    bound_indices: Int64Array  # the threshold's index among the stated bounds of its feature
    max_bound_indices: Int64Array  # (feature_count,): the index of the open upper bound


@kernel
def pack_candidate_args(candidates: CandidateRecords) -> KernelArgs[CandidateRecords]:
    """Pack `candidates` without copying its arrays. `CandidateRecords` gives their shapes."""
    return KernelArgs(candidates)


@kernel
def pack_term_args(terms: PredicateTerms) -> KernelArgs[PredicateTerms]:
    """Pack `terms` without copying its arrays. `PredicateTerms` gives their shapes."""
    return KernelArgs(terms)


@kernel
def find_record_consequents(
    counts: Float64Array, class_weights: Float64Array
) -> tuple[Int32Array, Float64Array, Float64Array]:
    """Return each record's class, its weighted count of that class, and that count's share.

    `counts` is (record_count, class_count) and `class_weights` is (class_count,). The results are
    (record_count,).
    """
    class_indices = np.zeros(len(counts), np.int32)
    max_votes, shares = np.zeros(len(counts)), np.zeros(len(counts))
    for record in range(len(counts)):
        total_votes = 0.0
        for class_index in range(counts.shape[1]):
            votes = counts[record, class_index] * class_weights[class_index]
            total_votes += votes
            if votes > max_votes[record]:
                class_indices[record], max_votes[record] = class_index, votes
        shares[record] = max_votes[record] / total_votes if total_votes > 0.0 else 0.0
    return class_indices, max_votes, shares


@inline
def _compare_word(record_keys: Int64Array, record: int, key: Int64Array, word: int) -> int:
    """Return the bits of one word that are known in both keys and differ."""
    mask_word = len(key) // 2 + word
    missing_mask = record_keys[mask_word, record] | key[mask_word]
    return int((record_keys[word, record] ^ key[word]) & ~missing_mask)


@inline
def _add_differences(
    record_keys: Int64Array, record: int, key: Int64Array, weight: float, separations: Float64Array
) -> None:
    for word in range(len(key) // 2):
        bits = _compare_word(record_keys, record, key, word)
        while bits:
            separations[64 * word + count_trailing_zeros(bits)] += weight
            bits &= bits - 1


@kernel
def compute_bit_separations(
    args: KernelArgs[CandidateRecords],
    keys: Int64Array,
    class_indices: Int32Array,
    exclude_self: bool,
) -> Float64Array:
    """Return the separation of each bit, as (row_count, bit_count).

    It is the weighted fraction of the competitors that differ in the bit, minus that of the nearest
    records of the row's class. `keys` is (row_count, 2 * word_count), and `class_indices` is
    (row_count,). A row whose class index is negative gets zeros. `exclude_self` is for the
    candidates' own keys.
    """
    record_keys, class_offsets, biases, bit_count = args.items
    separations = np.zeros((len(keys), bit_count))
    nearest = allocate_nearest(len(biases))
    distances, indices, weights, _, _ = nearest
    for row in range(len(keys)):
        class_index = class_indices[row]
        if class_index < 0:
            continue
        key = keys[row]
        for record in range(len(biases)):
            distances[record] = biases[record]
        for word in range(len(key) // 2):
            for record in range(len(biases)):
                difference_count = count_ones(_compare_word(record_keys, record, key, word))
                distances[record] += _BIT_DISTANCE * np.float32(np.int32(difference_count))
        if exclude_self:
            distances[row] = np.inf
        start, end = class_offsets[class_index], class_offsets[class_index + 1]
        for rank in range(select_nearest(nearest, start, end, False)):
            _add_differences(record_keys, indices[rank], key, weights[rank], separations[row])
        for rank in range(select_nearest(nearest, start, end, True)):
            _add_differences(record_keys, indices[rank], key, -weights[rank], separations[row])
    return separations


@inline
def _is_condition_true(terms: PredicateTerms, condition: int, value: float) -> bool:
    return bool(terms.lower_bounds[condition] < value <= terms.upper_bounds[condition])


@inline
def _supports_bit(terms: PredicateTerms, term: int, row: Float64Array, is_bit_set: bool) -> bool:
    """Return whether a term's value is known, and agrees with the value of its predicate."""
    condition = terms.condition_indices[term]
    value = row[terms.column_indices[condition]]
    is_expected = _is_condition_true(terms, condition, value) == terms.expected_values[term]
    return not np.isnan(value) and is_expected == is_bit_set


@inline
def _distribute_separations(
    terms: PredicateTerms,
    row: Float64Array,
    key: Int64Array,
    bit_separations: Float64Array,
    condition_scores: Float64Array,
) -> None:
    """Divide each predicate's separation equally among the conditions that support its value."""
    for condition in range(len(condition_scores)):
        condition_scores[condition] = 0.0
    for bit in range(len(bit_separations)):
        if bit_separations[bit] == 0.0:
            continue
        is_bit_set = bool((key[bit >> 6] >> (bit & 63)) & 1)
        start, end = terms.term_offsets[bit], terms.term_offsets[bit + 1]
        support_count = 0
        for term in range(start, end):
            support_count += _supports_bit(terms, term, row, is_bit_set)
        for term in range(start, end):
            if _supports_bit(terms, term, row, is_bit_set):
                share = bit_separations[bit] / support_count
                condition_scores[terms.condition_indices[term]] += share


@kernel
def compute_feature_separations(
    args: KernelArgs[PredicateTerms],
    rows: Float64Array,
    observed_rows: Float64Array,
    keys: Int64Array,
    bit_separations: Float64Array,
) -> tuple[Float64Array, Int64Array]:
    """Return each feature's separation and condition key, both (row_count, feature_count).

    `rows` has the values that the model read, and `observed_rows` those that the caller sent.
    `keys` and `bit_separations` are as for `compute_bit_separations`. A number is stated with the
    strongest threshold below it and the strongest above it.
    """
    terms = args.items
    feature_count = rows.shape[1]
    separations = np.zeros(rows.shape)
    condition_keys = np.empty(rows.shape, np.int64)
    condition_scores = np.empty(len(terms.column_indices))
    bounds = np.empty((feature_count, 2), np.int64)  # the lower and the upper bound
    bound_scores = np.empty((feature_count, 2))
    for row in range(len(rows)):
        _distribute_separations(terms, rows[row], keys[row], bit_separations[row], condition_scores)
        for feature in range(feature_count):
            bounds[feature, 0], bounds[feature, 1] = 0, terms.max_bound_indices[feature]
            bound_scores[feature, 0] = bound_scores[feature, 1] = 0.0
        for condition in range(len(condition_scores)):
            score = condition_scores[condition]
            if score == 0.0:
                continue
            feature = terms.column_indices[condition]
            separations[row, feature] += score
            side = 0 if _is_condition_true(terms, condition, rows[row, feature]) else 1
            if score > bound_scores[feature, side]:
                bounds[feature, side] = terms.bound_indices[condition]
                bound_scores[feature, side] = score
        for feature in range(feature_count):
            if bound_scores[feature, 0] + bound_scores[feature, 1] == 0.0:
                separations[row, feature] = NOT_A_REASON
                continue
            field = terms.layout.fields[feature]
            first_field, second_field = bounds[feature, 0], bounds[feature, 1]
            if not field["is_continuous"]:
                first_field = CRISP_MARKER
                second_field = find_own_term(terms.layout, field, observed_rows[row, feature])
            condition_keys[row, feature] = encode_condition_key(feature, first_field, second_field)
    return separations, condition_keys
