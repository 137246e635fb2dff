"""The kernels' representation of features, as flat arrays, and of antecedents, as bit fields.

An antecedent has one term for each feature, packed into `word_count` 64-bit words. Earlier features
take the higher bits and the sign bit stays clear, so packed antecedents sort as their codes do.
`encode_antecedents` describes the codes, which model files and Redis store.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ruleengine.core.category_table import CategoryTable
from ruleengine.core.features import (
    ContinuousFeature,
    Feature,
    compute_category_capacity,
    count_terms,
    is_large_feature,
)
from ruleengine.core.kernels.category_lookup import (
    NO_LOOKUP,
    CategoryLookups,
    build_category_lookups,
    find_category_index,
)
from ruleengine.jit.compile import inline, kernel
from ruleengine.utils.typing import AnyArray, Float64Array, Int32Array, Int64Array, UInt8Array

# Term numbers. The labels or categories start at FIRST_TERM, and the groups follow them.
ANY, MISSING, FIRST_TERM = 0, 1, 2

# A term bit represents one term of one feature in a search tree node. Categories share bits in a
# feature with more terms than this; a fuzzy feature never has that many.
MAX_TERM_BITS = 256

# Columns of `AntecedentLayout.knots`. For a label, STEP is the rank of its peak and SLOPE is the
# reciprocal distance to the next peak. For a category, PEAK is its encoded value and STEP its term.
LEFT, PEAK, RIGHT, STEP, SLOPE = range(5)

# Columns of `AntecedentLayout.groups`. [START, END) is the labels of a label range, or the slice of
# `group_members` for a category set.
START, END, NEGATED, WITH_MISSING = range(4)

# Rows of `AntecedentLayout.masks`: each field's top bit, its other bits, and its top bit if fuzzy.
TOP_BITS, LOW_BITS, FUZZY_TOP_BITS = range(3)

_WORD_BITS = 63
_MULTIBYTE_PREFIX = 0xF0
_FIRST_GROUP_CODE = 0xF6000
_NO_KNOTS = np.zeros((0, 5))

# One feature's bit field in a packed antecedent, and its offsets into the layout's other arrays.
FIELD_DTYPE = np.dtype(
    [
        ("word", np.int64),  # index of the word that contains the field
        ("shift", np.int64),
        ("mask", np.int64),  # unshifted
        ("top_bit", np.int64),  # mask of the field's highest bit, shifted
        ("start", np.int64),  # first row in `knots`
        ("count", np.int64),  # number of labels or categories, plus `spare_count`
        ("spare_count", np.int64),  # number of unassigned terms before the groups
        ("lookup_index", np.int64),  # in `lookups`, for a large feature, which has no knots
        ("first_group", np.int64),  # first row in `groups`
        ("group_count", np.int64),  # number of groups
        ("first_term_bit", np.int64),  # index of the first term bit
        ("term_bit_count", np.int64),
        ("low", np.float64),  # values below `low` or above `high` are novel
        ("high", np.float64),
        ("support_radius", np.float64),  # in label steps from the peak
        ("has_bell_labels", np.bool_),  # the labels are bells, not triangles
        ("is_strong_partition", np.bool_),  # the labels form a strong partition
        ("is_continuous", np.bool_),  # the feature is continuous
        ("allows_missing", np.bool_),  # rules or rows may have the term MISSING
        ("has_dont_care", np.bool_),  # some rule has the term ANY
    ],
    align=True,
)


class AntecedentLayout(NamedTuple):
    fields: AnyArray  # (feature_count,) of FIELD_DTYPE
    knots: Float64Array  # (knot_count, 5): each feature's labels or categories, in ascending order
    masks: Int64Array  # (3, word_count)
    feature_by_bit: Int32Array  # (word_count, 64): the feature whose field has this top bit
    feature_by_term_bit: Int32Array  # (term_bit_count,)
    groups: Int64Array  # (group_count, 4)
    group_members: Int64Array  # (member_count,): the terms of each category set, in ascending order
    lookups: CategoryLookups


def get_first_group_term(feature: Feature) -> int:
    """Leave spare terms in a large feature, because moving its groups repacks every rule."""
    if feature.groups and is_large_feature(feature):
        return FIRST_TERM + compute_category_capacity(len(feature.categories))
    return FIRST_TERM + count_terms(feature)


def build_layout(features: Sequence[Feature]) -> AntecedentLayout:
    fields = np.zeros(len(features), FIELD_DTYPE)
    knots: list[Float64Array] = []
    groups: list[tuple[int, int, bool, bool]] = []
    members: list[Any] = [np.zeros(0, np.int64)]
    lookups, lookup_indices = build_category_lookups(features)
    word_index = first_term_bit = knot_count = member_count = 0
    free_bit_count = _WORD_BITS
    for feature_index, feature in enumerate(features):
        first_group = len(groups)
        if isinstance(feature, ContinuousFeature):
            feature_knots = np.array(_build_label_knots(feature), np.float64)
            support_radius = feature.reach
            for first_label, last_label, with_missing in feature.groups:
                groups.append((first_label, last_label + 1, False, with_missing))
            novelty_bounds = feature.novelty_bounds
        else:
            is_small = lookup_indices[feature_index] == NO_LOOKUP
            feature_knots = feature.table.memoize(_build_category_knots) if is_small else _NO_KNOTS
            support_radius = None
            for category_indices, is_negated, with_missing in feature.groups:
                end = member_count + len(category_indices)
                groups.append((member_count, end, is_negated, with_missing))
                member_count = end
            if feature.groups:
                members.append(feature.group_members)
            novelty_bounds = (0.0, 0.0)
        first_group_term = get_first_group_term(feature)
        bit_width = (first_group_term + len(feature.groups) - 1).bit_length()
        if bit_width > free_bit_count:
            word_index += 1
            free_bit_count = _WORD_BITS
        free_bit_count -= bit_width
        term_bit_count = min(first_group_term, MAX_TERM_BITS)
        fields[feature_index] = (
            word_index,
            free_bit_count,
            (1 << bit_width) - 1,
            1 << (free_bit_count + bit_width - 1),
            knot_count,
            first_group_term - FIRST_TERM,
            first_group_term - FIRST_TERM - count_terms(feature),
            lookup_indices[feature_index],
            first_group,
            len(feature.groups),
            first_term_bit,
            term_bit_count,
            *novelty_bounds,
            support_radius or 1.0,
            bool(support_radius),
            getattr(feature, "is_strong_partition", False),
            isinstance(feature, ContinuousFeature),
            feature.missing or feature.impute is None,
            False,  # `build_search_tree` sets it from the rules
        )
        knots.append(feature_knots)
        knot_count += len(feature_knots)
        first_term_bit += term_bit_count

    word_count = word_index + 1
    word_indices = fields["word"]
    top_bits = fields["top_bit"]
    masks = np.zeros((3, word_count), np.int64)
    np.bitwise_or.at(masks[TOP_BITS], word_indices, top_bits)
    np.bitwise_or.at(masks[LOW_BITS], word_indices, (fields["mask"] << fields["shift"]) ^ top_bits)
    np.bitwise_or.at(masks[FUZZY_TOP_BITS], word_indices, top_bits * fields["is_continuous"])
    feature_indices = np.arange(len(features), dtype=np.int32)
    feature_by_bit = np.zeros((word_count, 64), np.int32)
    feature_by_bit[word_indices, np.log2(top_bits).astype(np.int64)] = feature_indices
    return AntecedentLayout(
        fields=fields,
        knots=np.concatenate(knots),
        masks=masks,
        feature_by_bit=feature_by_bit,
        feature_by_term_bit=np.repeat(feature_indices, fields["term_bit_count"]),
        groups=np.array(groups, np.int64).reshape(-1, 4),
        group_members=FIRST_TERM + np.concatenate(members),
        lookups=lookups,
    )


def supports_search_tree(layout: AntecedentLayout) -> bool:
    """Return whether there are no groups or bells, which `CostQuery` and the tree cannot handle."""
    return not len(layout.groups) and not layout.fields["has_bell_labels"].any()


def count_term_bit_words(layout: AntecedentLayout) -> int:
    return -(-len(layout.feature_by_term_bit) // 64)


def _build_label_knots(feature: ContinuousFeature) -> list[tuple[float, ...]]:
    peaks = sorted({label.peak for label in feature.labels})
    knots: list[tuple[float, ...]] = []
    for label in feature.labels:
        step = peaks.index(label.peak)
        left = -np.inf if label.left is None else label.left
        right = np.inf if label.right is None else label.right
        slope = 1 / (peaks[step + 1] - label.peak) if step + 1 < len(peaks) else 0.0
        knots.append((left, label.peak, right, step, slope))
    return knots


def _build_category_knots(table: CategoryTable) -> Float64Array:
    values = table.encode_categories()
    order = values.argsort()
    knots = np.zeros((len(values), 5))
    knots[:, [LEFT, PEAK, RIGHT]] = values[order, np.newaxis]
    knots[:, STEP] = FIRST_TERM + order
    return knots


def unpack_antecedents(layout: AntecedentLayout, antecedents: Int64Array) -> Int64Array:
    """Return the terms of packed antecedents, with shape (rule_count, feature_count)."""
    fields = layout.fields
    terms: Int64Array = (antecedents[:, fields["word"]] >> fields["shift"]) & fields["mask"]
    return terms


def unpack_feature(
    layout: AntecedentLayout, antecedents: Int64Array, feature_index: int
) -> Int64Array:
    """Return one column of `unpack_antecedents`, without allocating the others."""
    field = layout.fields[feature_index]
    terms: Int64Array = (antecedents[:, field["word"]] >> field["shift"]) & field["mask"]
    return terms


def count_conditions(layout: AntecedentLayout, antecedents: Int64Array) -> int:
    """Return the total number of terms other than ANY."""
    low_bits = layout.masks[LOW_BITS]
    nonzero_fields = (((antecedents & low_bits) + low_bits) | antecedents) & layout.masks[TOP_BITS]
    return int(np.bitwise_count(nonzero_fields).sum())


def pack_antecedents(layout: AntecedentLayout, terms: AnyArray) -> Int64Array:
    """Pack `terms`, of shape (rule_count, feature_count), into (rule_count, word_count)."""
    antecedents = np.zeros((len(terms), layout.masks.shape[1]), np.int64)
    for field, column in zip(layout.fields, terms.T, strict=True):
        antecedents[:, field["word"]] |= column.astype(np.int64) << field["shift"]
    return antecedents


@inline
def get_term(antecedents: Int64Array, rule_index: int, field: AnyArray) -> int:
    return int((antecedents[rule_index, field["word"]] >> field["shift"]) & field["mask"])


@inline
def get_term_bit(field: AnyArray, term: int) -> int:
    """Return the index of a term's bit. No other term shares the bit of ANY."""
    offset = term if term < MAX_TERM_BITS else (term % MAX_TERM_BITS) | 1
    return int(field["first_term_bit"] + offset)


@inline
def get_term_bit_range(field: AnyArray, term: int) -> tuple[int, int]:
    """Return the range of term bits that a rule's term sets. A categorical ANY sets all of them."""
    start = get_term_bit(field, term)
    return start, start + (
        field["term_bit_count"] if term == ANY and not field["is_continuous"] else 1
    )


@inline
def compare_fields(left: int, right: int, low_bits: int) -> int:
    """Return a word with the top bit set in each field that differs. Other bits are undefined."""
    difference = left ^ right
    return ((difference & low_bits) + low_bits) | difference


@inline
def compute_membership(knots: Float64Array, knot_index: int, value: float) -> float:
    """Return the degree of `value` in a triangular label. An infinite foot makes a shoulder."""
    left, peak, right = knots[knot_index, LEFT], knots[knot_index, PEAK], knots[knot_index, RIGHT]
    foot = left if value < peak else right
    if value == peak or np.isinf(foot):
        return 1.0
    return float(max(0.0, (value - foot) / (peak - foot))) if foot != peak else 0.0


@inline
def find_lower_knot(knots: Float64Array, start: int, knot_count: int, value: float) -> int:
    """Return the index of a feature's last knot with a peak of at most `value`, else `start`."""
    while knot_count > 1:
        half = knot_count >> 1
        start += half * int(knots[start + half, PEAK] <= value)  # branchless
        knot_count -= half
    return start


@inline
def find_lower_knots(
    layout: AntecedentLayout, rows: Float64Array, first_row: int, knot_indices: Int64Array
) -> None:
    """Fill `knot_indices` with `find_lower_knot` of each fuzzy feature, from `first_row` on.

    Each step of a binary search depends on the previous one, so the rows are interleaved.
    """
    row_count = np.uint64(min(len(knot_indices), len(rows) - first_row))
    knots = layout.knots
    for feature_index in range(np.uint64(len(layout.fields))):
        field = layout.fields[feature_index]
        knot_count = field["count"] * field["is_continuous"]  # 0 skips a categorical feature
        for offset in range(row_count if knot_count else np.uint64(0)):
            knot_indices[offset, feature_index] = field["start"]
        while knot_count > 1:
            half = knot_count >> 1
            for offset in range(row_count):
                middle = np.uint64(knot_indices[offset, feature_index] + half)
                is_above = knots[middle, PEAK] <= rows[np.uint64(first_row) + offset, feature_index]
                knot_indices[offset, feature_index] += half * is_above  # branchless
            knot_count -= half


@inline
def compute_position(knots: Float64Array, start: int, knot_count: int, value: float) -> float:
    """Convert `value` to label steps: 0 at or below the first peak, 1 at the second, and so on."""
    lower_knot = find_lower_knot(knots, start, knot_count, value)
    return interpolate_position(knots, start, knot_count, value, lower_knot)


@inline
def interpolate_position(
    knots: Float64Array, start: int, knot_count: int, value: float, lower_knot: int
) -> float:
    """Return `compute_position` of `value`, given the result of `find_lower_knot`."""
    excess = max(0.0, min(value, knots[start + knot_count - 1, PEAK]) - knots[lower_knot, PEAK])
    fraction = excess * knots[lower_knot, SLOPE] if excess > 0.0 else 0.0
    return float(min(knots[lower_knot, STEP] + fraction, knot_count))


@inline
def find_category_term(layout: AntecedentLayout, field: AnyArray, value: float) -> int:
    """Return a category's term. An unseen one gets ANY, which matches only don't-care rules."""
    if field["lookup_index"] != NO_LOOKUP:
        category_index = find_category_index(layout.lookups, int(field["lookup_index"]), value)
        return FIRST_TERM + category_index if category_index >= 0 else ANY
    knots, start, knot_count = layout.knots, int(field["start"]), int(field["count"])
    if knot_count == 0:
        return ANY
    offset = value - knots[start, PEAK]  # encoded values are usually consecutive integers
    knot_index = start + (int(offset) if 0.0 <= offset < knot_count else 0)
    if knots[knot_index, PEAK] != value:
        knot_index = find_lower_knot(knots, start, knot_count, value)
    return int(knots[knot_index, STEP]) if knots[knot_index, PEAK] == value else ANY


@kernel
def encode_antecedents(fields: AnyArray, antecedents: Int64Array) -> tuple[UInt8Array, Int64Array]:
    """Return the concatenated codes, (byte_count,), and their offsets, (rule_count + 1,).

    `fields` is (feature_count,) and `antecedents` is (rule_count, at least word_count).

    A code lists the terms in feature order: one byte for a term below 240, otherwise three. Groups
    are numbered from above the largest possible category, so a code does not depend on the number
    of categories, and codes sort as their terms do.
    """
    max_code_length = len(fields)
    for field in fields:
        if field["count"] + FIRST_TERM > _MULTIBYTE_PREFIX or field["group_count"] > 0:
            max_code_length += 2
    codes = np.empty(len(antecedents) * max_code_length, np.uint8)
    offsets = np.zeros(len(antecedents) + 1, np.int64)
    end = 0
    for rule_index in range(len(antecedents)):
        for field in fields:
            term = (antecedents[rule_index, field["word"]] >> field["shift"]) & field["mask"]
            if term >= FIRST_TERM + field["count"]:
                term += _FIRST_GROUP_CODE - FIRST_TERM - field["count"]
            if term >= _MULTIBYTE_PREFIX:
                codes[end] = _MULTIBYTE_PREFIX | (term >> 16)
                codes[end + 1] = (term >> 8) & 0xFF
                end += 2
            codes[end] = term & 0xFF
            end += 1
        offsets[rule_index + 1] = end
    return codes[:end], offsets


@inline
def _decode_antecedent(
    fields: AnyArray, codes: UInt8Array, offset: int, end: int, antecedent: Int64Array
) -> bool:
    """Decode `codes[offset:end]` into the zeroed `antecedent`, and return whether it is valid."""
    for field in fields:
        if offset >= end:
            return False
        term = np.int64(codes[offset])
        offset += 1
        if term >= _MULTIBYTE_PREFIX:
            if offset + 2 > end:
                return False
            high_byte = term - _MULTIBYTE_PREFIX
            term = high_byte << 16 | np.int64(codes[offset]) << 8 | codes[offset + 1]
            offset += 2
            if term < _MULTIBYTE_PREFIX:
                return False
        first_group_term = FIRST_TERM + field["count"]
        if _FIRST_GROUP_CODE <= term < _FIRST_GROUP_CODE + field["group_count"]:
            term += first_group_term - _FIRST_GROUP_CODE
        elif term >= first_group_term - field["spare_count"] or (
            term == MISSING and not field["allows_missing"]
        ):
            return False
        antecedent[field["word"]] |= term << field["shift"]
    return offset == end


@kernel
def decode_antecedents(
    fields: AnyArray, codes: UInt8Array, offsets: Int64Array, antecedents: Int64Array
) -> bool:
    """Fill the zeroed `antecedents` in place, and return whether every nonempty code is valid.

    `fields` is (feature_count,), `codes` is (byte_count,), `offsets` is (rule_count + 1,) and
    `antecedents` is (rule_count, word_count). An invalid or empty code becomes a row of -1.
    """
    is_valid = True
    for rule_index in range(len(antecedents)):
        start, end = offsets[rule_index], offsets[rule_index + 1]
        if not _decode_antecedent(fields, codes, start, end, antecedents[rule_index]):
            antecedents[rule_index] = -1
            is_valid &= start == end
    return is_valid
