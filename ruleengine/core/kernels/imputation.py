"""Kernels for the substitutions that `ruleengine.core.imputation` describes."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.kernels.category_lookup import (
    NO_LOOKUP,
    CategoryLookups,
    find_category_index,
    find_neighbor,
)
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array

IMPUTED_FLAG = 1
ROUNDED_FLAG = 2

IMPUTATION_RULE_DTYPE = np.dtype(
    [
        ("fill_value", np.float64),  # replaces a missing value
        ("start", np.int64),  # the feature's range in `ImputationArgs.categories`
        ("end", np.int64),
        ("lookup_index", np.int64),  # replaces that range for a large feature
        ("has_imputation", np.bool_),
        ("is_ordinal", np.bool_),
    ],
    align=True,
)


class ImputationArgs(NamedTuple):
    rules: AnyArray  # (feature_count,) of IMPUTATION_RULE_DTYPE
    categories: Float64Array  # (category_count,): ascending within each feature's range
    lookups: CategoryLookups
    allows_all_missing: bool
    rows: Float64Array  # (row_count, feature_count)
    output_rows: Float64Array  # (row_count, feature_count)
    mask: BoolArray  # (row_count, feature_count): the value was imputed or rounded
    is_imputed: BoolArray  # (row_count,): a masked value of the row was missing


@kernel
def needs_substitution(precheck_table: Float64Array, rows: Float64Array) -> bool:
    """Return false only if `substitute_values` would change nothing.

    `rows` is (row_count, feature_count). `precheck_table` is (4, feature_count): whether the
    feature has imputation, whether it has categories to round to, and the first two of those.
    """
    has_imputation, has_categories = precheck_table[0], precheck_table[1]
    first_categories, second_categories = precheck_table[2], precheck_table[3]
    for row_index in range(len(rows)):
        row = rows[row_index]
        has_candidate = False
        for feature_index in range(len(row)):
            value = row[feature_index]
            # Bitwise operators keep the loop free of branches, so that it vectorizes.
            may_round = (
                (has_categories[feature_index] > 0)
                & (value != first_categories[feature_index])
                & (value != second_categories[feature_index])
            )
            has_candidate |= has_imputation[feature_index] > 0 if np.isnan(value) else may_round
        if has_candidate:
            return True
    return False


@inline
def _find_nearest(categories: Float64Array, start: int, end: int, value: float) -> float:
    """Return the element of `categories[start:end]` nearest to `value`, by binary search."""
    while end - start > 1:
        middle = (start + end) >> 1
        is_above = value > categories[middle - 1] / 2 + categories[middle] / 2
        start, end = (middle, end) if is_above else (start, middle)
    return float(categories[start])


@inline
def _look_up_nearest(lookups: CategoryLookups, lookup_index: int, value: float) -> float:
    if find_category_index(lookups, lookup_index, value) >= 0:
        return value
    lower = find_neighbor(lookups, lookup_index, value, -1)
    upper = find_neighbor(lookups, lookup_index, value, 1)
    return upper if value > lower / 2 + upper / 2 else lower


@kernel
def pack_imputation_args(args: ImputationArgs) -> KernelArgs[ImputationArgs]:
    """Pack `args` for `substitute_values`. `ImputationArgs` gives the shapes."""
    return KernelArgs(args)


@kernel
def substitute_values(args: KernelArgs[ImputationArgs]) -> int:
    """Write `output_rows`, `mask` and `is_imputed` in place. `ImputationArgs` gives the shapes.

    Return the bitwise OR of `IMPUTED_FLAG` and `ROUNDED_FLAG` for the substitutions that occurred.
    """
    rules, categories, lookups, allows_all_missing, rows, output_rows, mask, is_imputed = args.items
    flags = 0
    for row_index in range(len(rows)):
        is_imputed[row_index] = False
        # An invalid row of only missing values is not imputed, so that the model rejects it.
        is_valid_row = allows_all_missing
        for value in rows[row_index]:
            is_valid_row |= not np.isnan(value)
        for feature_index in range(len(rules)):
            rule = rules[feature_index]
            value = rows[row_index, feature_index]
            is_substituted = False
            if np.isnan(value):
                is_substituted = rule["has_imputation"] and is_valid_row
                value = rule["fill_value"] if is_substituted else value
                is_imputed[row_index] |= is_substituted
                flags |= IMPUTED_FLAG if is_substituted else 0
            elif (rule["end"] > rule["start"] or rule["lookup_index"] != NO_LOOKUP) and np.isfinite(
                value
            ):
                if rule["lookup_index"] == NO_LOOKUP:
                    nearest = _find_nearest(categories, rule["start"], rule["end"], value)
                else:
                    nearest = _look_up_nearest(lookups, rule["lookup_index"], value)
                is_float32_equal = np.float32(nearest) == np.float32(value)
                is_substituted = rule["is_ordinal"] and not is_float32_equal
                value = nearest if is_float32_equal or is_substituted else value
                flags |= ROUNDED_FLAG if is_substituted else 0
            output_rows[row_index, feature_index] = value
            mask[row_index, feature_index] = is_substituted
    return flags
