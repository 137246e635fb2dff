"""Two inverted indexes from terms to bitmaps of rules: for the nearest rule, and for firing rules.

See `find_nearest_by_bitmap` and `TermBitmaps`.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_trailing_zeros
from ruleengine.jit.simd import WORD_LANE_COUNT, load_vector, store_vector
from ruleengine.rules.kernels.cost import (
    BEST_TERMS,
    DISTANCE,
    DISTANCE_UNIT,
    STRICT_FIELDS,
    CostQuery,
)
from ruleengine.rules.kernels.layout import (
    FIRST_TERM,
    MISSING,
    PEAK,
    AntecedentLayout,
    find_category_term,
    get_term,
    get_term_bit,
    get_term_bit_range,
)
from ruleengine.rules.kernels.membership import contains_member
from ruleengine.rules.kernels.search import BestRule, SearchTree, scan_rules
from ruleengine.utils.typing import Float64Array, Int64Array

MAX_NEAREST_BITMAP_RULES = 1 << 18
MAX_NEAREST_BITMAP_BYTES = 32 << 20

_BIT_PLANE_COUNT = 3  # bits of each rule's saturating counter of far terms
_MAX_FAR_TERM_COUNT = (1 << _BIT_PLANE_COUNT) - 1
_FEATURES_PER_PASS = 3  # the inputs of one full adder

_MAX_TERM_BITMAP_BYTES = 16 << 20
_MAX_TERM_BITMAP_RULES = 1 << 15  # above this, reading every rule's bit is slower than a tree


class TermBitmaps(NamedTuple):
    """For each label, category and missing value, a bitmap of the rules that allow it.

    This index serves rules with don't-care conditions or groups, over strong partitions. A value
    has at most two labels, so the firing rules are an intersection of unions of two bitmaps.
    """

    bitmaps: Int64Array  # (term_count, bitmap_word_count); (0, 0) if the index does not apply
    feature_offsets: Int64Array  # (feature_count,): the row of each feature's term 0


def allocate_far_term_counts(bitmaps: Int64Array) -> Int64Array:
    return np.empty((_BIT_PLANE_COUNT, bitmaps.shape[1]), np.int64)


@kernel
def fill_nearest_bitmaps(layout: AntecedentLayout, rules: Int64Array, bitmaps: Int64Array) -> None:
    """Fill the zeroed `bitmaps` in place: a row for each term bit, then a row with every rule.

    `rules` is (rule_count, word_count + 2); `bitmaps` is (term_bit_count + 1, bitmap_word_count).
    """
    for rule_index in range(len(rules)):
        bitmaps[-1, rule_index >> 6] |= 1 << (rule_index & 63)
        for field in layout.fields:
            start_bit, end_bit = get_term_bit_range(field, get_term(rules, rule_index, field))
            for term_bit in range(start_bit, end_bit):
                bitmaps[term_bit, rule_index >> 6] |= 1 << (rule_index & 63)


@inline
def _get_near_term_bitmaps(
    layout: AntecedentLayout, query: CostQuery, bitmaps: Int64Array, feature_index: int
) -> tuple[Int64Array, Int64Array]:
    """Return two bitmaps whose union contains every rule whose term of a feature is not far."""
    all_rules_row = len(bitmaps) - 1
    first_row = second_row = all_rules_row
    if feature_index < len(layout.fields):
        field = layout.fields[feature_index]
        best_bit = get_term_bit(field, get_term(query.packed_terms, BEST_TERMS, field))
        if query.packed_terms[STRICT_FIELDS, field["word"]] & field["top_bit"]:
            first_row = second_row = best_bit
        elif field["is_continuous"]:
            first_row = second_row = best_bit
            near_count = 0
            # ANY and MISSING precede the labels, and count only if some rule may have them.
            for term in range(field["term_bit_count"]):
                term_bit = field["first_term_bit"] + term
                can_occur = term > MISSING or (
                    field["allows_missing"] if term else field["has_dont_care"]
                )
                is_near = (
                    can_occur & (query.costs[term_bit] < DISTANCE_UNIT) & (term_bit != best_bit)
                )
                second_row = term_bit if is_near else second_row
                near_count += is_near
            first_row = first_row if near_count <= 1 else all_rules_row
    return bitmaps[first_row], bitmaps[second_row]


@inline
def _count_far_terms(
    layout: AntecedentLayout, query: CostQuery, bitmaps: Int64Array, bit_planes: Int64Array
) -> None:
    """Write each rule's number of far terms to `bit_planes`, with bit-sliced saturating adders."""
    ones, twos, fours = bit_planes[0], bit_planes[1], bit_planes[2]
    all_rules = bitmaps[len(bitmaps) - 1]
    for index in range(len(ones)):  # padding bits start saturated
        ones[index] = twos[index] = fours[index] = ~all_rules[index]
    for feature_index in range(0, len(layout.fields), _FEATURES_PER_PASS):
        first_a, second_a = _get_near_term_bitmaps(layout, query, bitmaps, feature_index)
        first_b, second_b = _get_near_term_bitmaps(layout, query, bitmaps, feature_index + 1)
        first_c, second_c = _get_near_term_bitmaps(layout, query, bitmaps, feature_index + 2)
        for index in range(len(ones)):
            far_a = ~(first_a[index] | second_a[index])
            far_b = ~(first_b[index] | second_b[index])
            far_c = ~(first_c[index] | second_c[index])
            sum_low = far_a ^ far_b ^ far_c
            sum_high = (far_a & far_b) | (far_c & (far_a ^ far_b))
            old_ones, old_twos, old_fours = ones[index], twos[index], fours[index]
            ones_carry = old_ones & sum_low
            twos_carry = (old_twos & sum_high) | (ones_carry & (old_twos ^ sum_high))
            overflow = old_fours & twos_carry
            ones[index] = (old_ones ^ sum_low) | overflow
            twos[index] = (old_twos ^ sum_high ^ ones_carry) | overflow
            fours[index] = old_fours | twos_carry


@inline
def find_nearest_by_bitmap(
    tree: SearchTree,
    query: CostQuery,
    bitmaps: Int64Array,
    bit_planes: Int64Array,
    base_cost: int,
    best: BestRule,
) -> tuple[BestRule, bool]:
    """Return the nearest rule among those with few far terms, and whether no other can be as near.

    A far term adds at least 1 to the distance. Adding bitmaps counts the far terms of hundreds of
    rules per instruction, and only rules with low counts are evaluated. A tree prunes poorly in
    this search, so up to a few hundred thousand rules this is several times faster.
    """
    _count_far_terms(tree.layout, query, bitmaps, bit_planes)
    ones, twos, fours = bit_planes[0], bit_planes[1], bit_planes[2]
    for far_count in range(_MAX_FAR_TERM_COUNT):
        # Each mask inverts its plane if that bit of `far_count` is 0.
        ones_mask = (far_count & 1) - 1
        twos_mask = (far_count >> 1 & 1) - 1
        fours_mask = (far_count >> 2) - 1
        for index in range(len(ones)):
            matches = (
                (ones[index] ^ ones_mask) & (twos[index] ^ twos_mask) & (fours[index] ^ fours_mask)
            )
            while matches:
                rule_index = 64 * index + count_trailing_zeros(matches)
                matches &= matches - 1
                best = scan_rules(
                    tree, query, rule_index, rule_index + 1, base_cost, best, DISTANCE, True
                )
        if best.cost < base_cost + (far_count + 1) * DISTANCE_UNIT:
            return best, True
    return best, False


def make_empty_term_bitmaps() -> TermBitmaps:
    return TermBitmaps(np.zeros((0, 0), np.int64), np.zeros(0, np.int64))


def _count_bitmap_words(rule_count: int) -> int:
    """Return the number of words in a bitmap, rounded up to whole SIMD vectors."""
    return -(-rule_count // (64 * WORD_LANE_COUNT)) * WORD_LANE_COUNT


def can_build_term_bitmaps(layout: AntecedentLayout, rule_count: int) -> bool:
    bitmap_count = int((FIRST_TERM + layout.fields["count"]).sum())
    byte_count = bitmap_count * _count_bitmap_words(rule_count) * 8
    return rule_count <= _MAX_TERM_BITMAP_RULES and byte_count <= _MAX_TERM_BITMAP_BYTES


def build_term_bitmaps(layout: AntecedentLayout, rules: Int64Array) -> TermBitmaps:
    feature_ends = np.cumsum(FIRST_TERM + layout.fields["count"])
    term_bitmaps = TermBitmaps(
        bitmaps=np.zeros((feature_ends[-1], _count_bitmap_words(len(rules))), np.int64),
        feature_offsets=np.concatenate([[0], feature_ends[:-1]]),
    )
    _fill_term_bitmaps(layout, rules, term_bitmaps)
    return term_bitmaps


@kernel
def _fill_term_bitmaps(
    layout: AntecedentLayout, rules: Int64Array, term_bitmaps: TermBitmaps
) -> None:
    """Fill the zeroed `term_bitmaps.bitmaps` from `rules`, (rule_count, word_count + 2)."""
    for feature_index, field in enumerate(layout.fields):
        for member in range(FIRST_TERM + field["count"]):
            bitmap = term_bitmaps.bitmaps[term_bitmaps.feature_offsets[feature_index] + member]
            for rule_index in range(len(rules)):
                term = get_term(rules, rule_index, field)
                is_allowed = contains_member(layout, field, term, member)
                bitmap[rule_index >> 6] |= np.int64(is_allowed) << (rule_index & 63)


@inline
def list_firing_rules(
    layout: AntecedentLayout,
    term_bitmaps: TermBitmaps,
    row: Float64Array,
    knot_indices: Int64Array,
    scratch: Int64Array,
    rule_indices: Int64Array,
) -> int:
    """Write the rules that fire for `row` to `rule_indices`, and return their number.

    `knot_indices` is the row's result from `find_lower_knots`. `scratch` holds two bitmap offsets
    for each feature, followed by one vector of WORD_LANE_COUNT words.
    """
    bitmaps = term_bitmaps.bitmaps
    knots = layout.knots
    vector_offset = 2 * len(layout.fields)
    word_count = bitmaps.shape[1]
    for feature_index in range(len(layout.fields)):
        field = layout.fields[feature_index]
        value = row[feature_index]
        start, knot_count = field["start"], field["count"]
        has_two_labels = False
        if np.isnan(value):
            term = MISSING
        elif field["is_continuous"]:
            lower_knot = knot_indices[feature_index]
            term = FIRST_TERM + lower_knot - start
            has_next_knot = lower_knot + 1 < start + knot_count
            has_two_labels = (value > knots[lower_knot, PEAK]) & has_next_knot
        else:
            term = find_category_term(layout, field, value)
        bitmap_offset = (term_bitmaps.feature_offsets[feature_index] + term) * word_count
        scratch[2 * feature_index] = bitmap_offset
        scratch[2 * feature_index + 1] = bitmap_offset + has_two_labels * word_count
    firing_count = 0
    for word_index in range(0, word_count, WORD_LANE_COUNT):
        lower_bits = load_vector(bitmaps, scratch[0] + word_index)
        upper_bits = load_vector(bitmaps, scratch[1] + word_index)
        intersection = lower_bits | upper_bits
        for index in range(2, vector_offset, 2):
            lower_bits = load_vector(bitmaps, scratch[index] + word_index)
            upper_bits = load_vector(bitmaps, scratch[index + 1] + word_index)
            intersection = intersection & (lower_bits | upper_bits)
        store_vector(scratch, vector_offset, intersection)
        nonzero_lanes = 0
        for lane in range(WORD_LANE_COUNT):
            nonzero_lanes |= (scratch[vector_offset + lane] != 0) << lane
        while nonzero_lanes:
            lane = count_trailing_zeros(nonzero_lanes)
            nonzero_lanes &= nonzero_lanes - 1
            bits = scratch[vector_offset + lane]
            while bits:
                rule_indices[firing_count] = 64 * (word_index + lane) + count_trailing_zeros(bits)
                bits &= bits - 1
                firing_count += 1
    return firing_count
