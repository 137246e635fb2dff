"""Converts rows to keys by evaluating the predicates."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.predictions import ALL_MISSING, INFINITE_VALUE, NO_CLASS
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.intrinsics import count_ones
from ruleengine.rules.kernels.layout import AntecedentLayout
from ruleengine.rules.kernels.predict import mark_novel_values
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array


class PredicateArrays(NamedTuple):
    """Condition i is true if lower_bounds[i] < row[column_indices[i]] <= upper_bounds[i]."""

    column_indices: Int64Array  # (condition_count,)
    lower_bounds: Float64Array  # (condition_count,)
    upper_bounds: Float64Array  # (condition_count,)
    has_identity_columns: bool  # condition i reads column i, and there are no other columns
    allows_all_missing: bool
    # For each threshold predicate, the conditions that it includes and their expected values.
    condition_masks: Int64Array  # (predicate_count, condition_word_count)
    expected_bits: Int64Array  # (predicate_count, condition_word_count)
    min_match_counts: Int64Array  # (predicate_count,)


class BinarizeArgs(NamedTuple):
    predicates: PredicateArrays
    layout: AntecedentLayout
    values: Float64Array  # (condition_count,): scratch space for the input of each condition
    condition_key: Int64Array  # (2 * condition_word_count,): scratch space for their results
    rows: Float64Array  # (row_count, feature_count)
    keys: Int64Array  # (row_count, 2 * word_count)
    predictions: AnyArray  # (row_count,)
    novel_mask: BoolArray  # (row_count, feature_count), or empty


@inline
def _get_error_code(row: Float64Array, allows_all_missing: bool) -> int:
    """Return the error code of `row`, or `NO_CLASS` if it is valid."""
    known_count = infinite_count = 0
    for column in range(len(row)):
        known_count += abs(row[column]) <= np.inf  # false only for NaN
        infinite_count += abs(row[column]) == np.inf
    if infinite_count:
        return INFINITE_VALUE
    return NO_CLASS if known_count > 0 or allows_all_missing else ALL_MISSING


@inline
def _evaluate_condition_word(
    values: Float64Array, lower_bounds: Float64Array, upper_bounds: Float64Array
) -> tuple[int, int]:
    """Return a word with a bit for each true condition, and the number of non-finite values."""
    word = non_finite_count = 0
    for bit in range(len(lower_bounds)):
        word |= int((values[bit] > lower_bounds[bit]) & (values[bit] <= upper_bounds[bit])) << bit
        non_finite_count += not abs(values[bit]) < np.inf
    return word, non_finite_count


@inline
def _evaluate_conditions(
    predicates: PredicateArrays, values: Float64Array, key: Int64Array
) -> bool:
    """Write the results of the conditions into `key`, and return whether all values are finite."""
    word_count = len(key) // 2
    is_finite = True
    for word in range(word_count):
        bits = slice(64 * word, 64 * word + 64)
        key[word], non_finite_count = _evaluate_condition_word(
            values[bits], predicates.lower_bounds[bits], predicates.upper_bounds[bits]
        )
        key[word_count + word] = 0
        if non_finite_count:
            is_finite = False
            for bit in range(min(64, len(predicates.lower_bounds) - 64 * word)):
                key[word_count + word] |= int(np.isnan(values[64 * word + bit])) << bit
    return is_finite


@inline
def _evaluate_threshold_predicates(
    predicates: PredicateArrays, condition_key: Int64Array, key: Int64Array
) -> None:
    """Write `key`. A predicate is missing only if its missing conditions could change it."""
    condition_word_count = len(condition_key) // 2
    for word in range(len(key)):
        key[word] = 0
    for predicate in range(len(predicates.min_match_counts)):
        match_count = missing_count = 0
        for word in range(condition_word_count):
            condition_mask = predicates.condition_masks[predicate, word]
            missing_mask = condition_key[condition_word_count + word]
            equal_bits = ~(condition_key[word] ^ predicates.expected_bits[predicate, word])
            match_count += count_ones(equal_bits & condition_mask & ~missing_mask)
            missing_count += count_ones(condition_mask & missing_mask)
        deficit = predicates.min_match_counts[predicate] - match_count
        is_missing = (deficit > 0) & (deficit <= missing_count)
        key_word, bit = predicate >> 6, predicate & 63
        key[key_word] |= int(deficit <= 0) << bit
        key[len(key) // 2 + key_word] |= int(is_missing) << bit


@inline
def _binarize_rows(args: BinarizeArgs) -> None:
    predicates, layout, values, condition_key, rows, keys, predictions, novel_mask = args
    has_thresholds = len(predicates.min_match_counts) > 0
    for row in range(len(rows)):
        row_values, prediction = rows[row], predictions[row]
        output_key = condition_key if has_thresholds else keys[row]
        if predicates.has_identity_columns:
            is_finite = _evaluate_conditions(predicates, row_values, output_key)
        else:
            for condition in range(len(values)):
                values[condition] = row_values[predicates.column_indices[condition]]
            is_finite = _evaluate_conditions(predicates, values, output_key)
        if has_thresholds:
            _evaluate_threshold_predicates(predicates, condition_key, keys[row])
        prediction["class_index"] = (
            NO_CLASS if is_finite else _get_error_code(row_values, predicates.allows_all_missing)
        )
        prediction["novel"] = len(novel_mask) > 0 and mark_novel_values(
            layout, rows, row, novel_mask
        )


@kernel
def pack_binarize_args(args: BinarizeArgs) -> KernelArgs[BinarizeArgs]:
    """Pack `args` without copying its arrays. `BinarizeArgs` gives their shapes."""
    return KernelArgs(args)


@kernel
def binarize_rows(packed_args: KernelArgs[BinarizeArgs]) -> None:
    """Write the `keys` of `rows`: (row_count, 2 * word_count) from (row_count, feature_count).

    This also writes `novel_mask`, and each prediction's novelty flag and error code or `NO_CLASS`.
    """
    _binarize_rows(packed_args.items)
