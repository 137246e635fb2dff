"""Represents scores as integer costs, -log2(score) in units of 2^-40, and computes them per term.

A product of degrees becomes a sum of integers. It cannot underflow and does not depend on the order
of its terms, so bounds are exact and every algorithm finds the same ties.
"""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline
from ruleengine.jit.intrinsics import bits_to_float, float_to_bits
from ruleengine.rules.kernels.layout import (
    ANY,
    FIRST_TERM,
    LEFT,
    MISSING,
    RIGHT,
    STEP,
    AntecedentLayout,
    compute_membership,
    compute_position,
    count_term_bit_words,
    find_category_term,
    get_term_bit,
)
from ruleengine.utils.typing import Float64Array, Int64Array

# Cost modes: the two t-norms, and the distance for the nearest-rule fallback.
PRODUCT, MINIMUM, DISTANCE = range(3)

COST_UNIT = 1 << 40
INFINITE_COST = 1 << 61  # the cost of degree 0; the sum of two still fits in 64 bits

# Coarser than COST_UNIT, because squared distances over thousands of features are large.
DISTANCE_UNIT = 1 << 28
# Converts the cost of a rule weight to the distance -0.3 * ln(weight).
WEIGHT_TO_DISTANCE = 0.3 * math.log(2) * DISTANCE_UNIT / COST_UNIT

# Rows of `CostQuery.packed_terms`. In a field whose top bit is set in STRICT_FIELDS, any term but
# the best and the second is a mismatch. One comparison thus checks all categorical features of a
# word, and rejects most rules.
BEST_TERMS, SECOND_TERMS, STRICT_FIELDS = range(3)

# Rows of `CostQuery.term_bits`. A best term is in CRISP_BITS if every other term is a mismatch.
CRISP_BITS, FUZZY_BITS = range(2)

_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SERIES_SCALE = 2 * COST_UNIT / math.log(2)


class CostQuery(NamedTuple):
    """What each term of each feature adds to a rule's cost, for one example.

    The costs of the features' best terms combine to the base cost, so evaluating a rule needs only
    the features in which it has another term.
    """

    packed_terms: Int64Array  # (3, word_count)
    term_bits: Int64Array  # (2, term_bit_word_count): the bits of the best terms
    costs: Int64Array  # (term_bit_count,): filled only for fuzzy features


def allocate_query(layout: AntecedentLayout) -> CostQuery:
    return CostQuery(
        packed_terms=np.zeros((3, layout.masks.shape[1]), np.int64),
        term_bits=np.zeros((2, count_term_bit_words(layout)), np.int64),
        costs=np.zeros(len(layout.feature_by_term_bit), np.int64),
    )


@inline
def compute_degree_cost(degree: float) -> int:
    """Return the cost of a degree in (0, 1].

    This evaluates the atanh series instead of calling the C library's logarithm, so that replicas
    on different systems round identically.
    """
    bits = float_to_bits(degree)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = bits_to_float(bits - (exponent << 52))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    fourth_power = square * square
    low_order = (1.0 + square * (1 / 3)) + fourth_power * (1 / 5 + square * (1 / 7))
    high_order = (1 / 9 + square * (1 / 11)) + fourth_power * (1 / 13 + square * (1 / 15))
    series = ratio * (low_order + fourth_power * fourth_power * high_order)
    return int(COST_UNIT + 0.5 - series * _SERIES_SCALE) - (exponent + 1) * COST_UNIT


@inline
def _compute_membership_costs(
    knots: Float64Array, start: int, label_count: int, value: float, costs: Int64Array, offset: int
) -> tuple[int, int, int]:
    """Write each label's membership cost to `costs[offset + term]`.

    Returns the best term, another term with a positive degree, and the number of such terms.
    """
    best_term = second_term = ANY
    min_cost = INFINITE_COST
    match_count = 0
    for label_index in range(label_count):
        cost = INFINITE_COST
        knot_index = start + label_index
        if (knots[knot_index, LEFT] <= value) & (value <= knots[knot_index, RIGHT]):
            degree = compute_membership(knots, knot_index, value)
            if degree > 0.0:
                cost = compute_degree_cost(degree)
                term = FIRST_TERM + label_index
                is_better = cost < min_cost
                second_term = best_term if is_better else term
                best_term = term if is_better else best_term
                min_cost = min(cost, min_cost)
                match_count += 1
        costs[offset + FIRST_TERM + label_index] = cost
    return best_term, second_term, match_count


@inline
def _compute_distance_costs(
    knots: Float64Array, start: int, label_count: int, value: float, costs: Int64Array, offset: int
) -> int:
    """Write each label's squared step distance to `costs[offset + term]`; return the nearest."""
    position = compute_position(knots, start, label_count, value)
    best_term = FIRST_TERM
    for term in range(FIRST_TERM, FIRST_TERM + label_count):
        distance = position - knots[start + term - FIRST_TERM, STEP]
        costs[offset + term] = int(distance * distance * DISTANCE_UNIT + 0.5)
        if costs[offset + term] < costs[offset + best_term]:
            best_term = term
    return best_term


@inline
def prepare_query(
    layout: AntecedentLayout, query: CostQuery, rows: Float64Array, row_index: int, cost_mode: int
) -> int:
    """Fill `query` for one row and return its base cost."""
    packed_terms, term_bits, costs = query
    for word_index in range(term_bits.shape[1]):
        term_bits[CRISP_BITS, word_index] = 0
        term_bits[FUZZY_BITS, word_index] = 0
    for word_index in range(packed_terms.shape[1]):
        packed_terms[BEST_TERMS, word_index] = 0
        packed_terms[SECOND_TERMS, word_index] = 0
        packed_terms[STRICT_FIELDS, word_index] = 0
    mismatch_cost = DISTANCE_UNIT if cost_mode == DISTANCE else INFINITE_COST
    base_cost = 0
    for feature_index in range(len(layout.fields)):
        field = layout.fields[feature_index]
        value = rows[row_index, feature_index]
        start, knot_count, offset = field["start"], field["count"], field["first_term_bit"]
        best_term = second_term = ANY
        is_strict = True
        bit_row = CRISP_BITS
        if np.isnan(value):
            best_term = MISSING
            if field["is_continuous"]:
                for term in range(FIRST_TERM + knot_count):
                    costs[offset + term] = mismatch_cost if term >= FIRST_TERM else 0
                is_strict = False
                bit_row = FUZZY_BITS
        elif not field["is_continuous"]:
            best_term = find_category_term(layout, field, value)
        else:
            costs[offset + ANY] = 0
            costs[offset + MISSING] = mismatch_cost
            bit_row = FUZZY_BITS
            if cost_mode == DISTANCE:
                best_term = _compute_distance_costs(
                    layout.knots, start, knot_count, value, costs, offset
                )
                is_strict = False
            else:
                best_term, second_term, match_count = _compute_membership_costs(
                    layout.knots, start, knot_count, value, costs, offset
                )
                is_strict = match_count + field["has_dont_care"] <= 2  # ANY is one more match
            if field["has_dont_care"]:
                best_term, second_term = ANY, best_term
            min_cost = costs[offset + best_term]
            if cost_mode == MINIMUM:
                base_cost = max(base_cost, min_cost)
            else:
                base_cost += min_cost
                for term in range(MISSING, FIRST_TERM + knot_count):
                    cost = costs[offset + term]
                    costs[offset + term] = (
                        cost - min_cost if cost < INFINITE_COST else INFINITE_COST
                    )
        packed_terms[BEST_TERMS, field["word"]] |= best_term << field["shift"]
        packed_terms[SECOND_TERMS, field["word"]] |= second_term << field["shift"]
        packed_terms[STRICT_FIELDS, field["word"]] |= field["top_bit"] * is_strict
        term_bit = get_term_bit(field, best_term)
        is_set = is_strict or bit_row == FUZZY_BITS
        term_bits[bit_row, term_bit >> 6] |= is_set << (term_bit & 63)
    return base_cost
