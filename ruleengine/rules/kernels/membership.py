"""Evaluates conditions on values: as degrees and firing strengths, or as integer costs."""

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.rules.kernels.cost import (
    COST_UNIT,
    DISTANCE,
    DISTANCE_UNIT,
    INFINITE_COST,
    compute_degree_cost,
)
from ruleengine.rules.kernels.layout import (
    ANY,
    END,
    FIRST_TERM,
    MISSING,
    NEGATED,
    PEAK,
    START,
    STEP,
    WITH_MISSING,
    AntecedentLayout,
    compute_membership,
    compute_position,
    find_category_term,
    get_term,
)
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

BELL_EXPONENT = 9  # a bell falls to 2^-BELL_EXPONENT at its support radius

# A product of degrees is multiplied by RESCALE_FACTOR before it can underflow.
RESCALE_BITS = 256
RESCALE_FACTOR = 2.0**RESCALE_BITS


@inline
def _get_group_index(field: AnyArray, term: int) -> int:
    """Return the term's row in `AntecedentLayout.groups`, or -1 if it is not a group."""
    offset = term - FIRST_TERM - field["count"]
    return int(field["first_group"] + offset) if offset >= 0 else -1


@inline
def get_label_range(layout: AntecedentLayout, field: AnyArray, term: int) -> tuple[int, int]:
    """Return the first and last label index of a term that is a label or a label range."""
    group_index = _get_group_index(field, term)
    if group_index < 0:
        return term - FIRST_TERM, term - FIRST_TERM
    return layout.groups[group_index, START], layout.groups[group_index, END] - 1


@inline
def contains_member(layout: AntecedentLayout, field: AnyArray, term: int, member: int) -> bool:
    """Return whether `term` includes `member`: a label, a category, MISSING, or ANY if unseen."""
    if term == ANY:
        return True
    group_index = _get_group_index(field, term)
    if group_index < 0:
        return term == member
    if member == MISSING:
        return bool(layout.groups[group_index, WITH_MISSING])
    start, end = layout.groups[group_index, START], layout.groups[group_index, END]
    if field["is_continuous"]:
        return bool(start <= member - FIRST_TERM < end)
    while end - start > 1:
        middle = (start + end) >> 1
        start, end = (middle, end) if layout.group_members[middle] <= member else (start, middle)
    is_listed = start < end and layout.group_members[start] == member
    return bool(is_listed != bool(layout.groups[group_index, NEGATED]))


@inline
def get_support_window(field: AnyArray, position: float) -> tuple[float, float]:
    """Return the lowest and highest label step whose bell is nonzero at `position`."""
    radius = field["support_radius"]
    return np.floor(position - radius) + 1, np.ceil(position + radius) - 1


@inline
def _is_crisp(field: AnyArray, term: int, value: float) -> bool:
    return bool(term < FIRST_TERM or not field["is_continuous"] or np.isnan(value))


@inline
def _matches_crisp_term(layout: AntecedentLayout, field: AnyArray, term: int, value: float) -> bool:
    member = MISSING if np.isnan(value) else ANY
    if member == ANY and not field["is_continuous"]:
        member = find_category_term(layout, field, value)
    return contains_member(layout, field, term, member)


@inline
def _compute_label_distance(
    layout: AntecedentLayout, field: AnyArray, term: int, value: float
) -> tuple[float, bool]:
    """Return the distance to a term in support radii, and whether a bell is nonzero there."""
    first_label, last_label = get_label_range(layout, field, term)
    start = int(field["start"])
    position = compute_position(layout.knots, start, int(field["count"]), value)
    first_step = layout.knots[start + first_label, STEP]
    last_step = layout.knots[start + last_label, STEP]
    window_low, window_high = get_support_window(field, position)
    step_distance = max(first_step - position, position - last_step, 0.0)
    is_in_support = first_step <= window_high and last_step >= window_low
    return step_distance / field["support_radius"], is_in_support


@inline
def compute_term_degree(
    layout: AntecedentLayout, field: AnyArray, term: int, value: float
) -> float:
    if _is_crisp(field, term, value):
        return 1.0 if _matches_crisp_term(layout, field, term, value) else 0.0
    if field["has_bell_labels"]:
        distance, is_in_support = _compute_label_distance(layout, field, term, value)
        return float(np.exp2(-BELL_EXPONENT * distance * distance)) if is_in_support else 0.0
    first_label, last_label = get_label_range(layout, field, term)
    first_knot, last_knot = field["start"] + first_label, field["start"] + last_label
    if layout.knots[first_knot, PEAK] <= value <= layout.knots[last_knot, PEAK]:
        return 1.0
    nearest_knot = first_knot if value < layout.knots[first_knot, PEAK] else last_knot
    return compute_membership(layout.knots, nearest_knot, value)


@inline
def compute_term_cost(
    layout: AntecedentLayout, field: AnyArray, term: int, value: float, cost_mode: int
) -> int:
    if _is_crisp(field, term, value):
        mismatch_cost = DISTANCE_UNIT if cost_mode == DISTANCE else INFINITE_COST
        return 0 if _matches_crisp_term(layout, field, term, value) else mismatch_cost
    if cost_mode == DISTANCE or field["has_bell_labels"]:
        distance, is_in_support = _compute_label_distance(layout, field, term, value)
        if cost_mode == DISTANCE:
            return int(distance * distance * DISTANCE_UNIT + 0.5)
        if not is_in_support:
            return INFINITE_COST
        return int(distance * distance * (BELL_EXPONENT * COST_UNIT) + 0.5)
    degree = compute_term_degree(layout, field, term, value)
    if degree == 1.0:
        return 0
    return compute_degree_cost(degree) if degree > 0.0 else INFINITE_COST


@inline
def compute_firing_strength(
    layout: AntecedentLayout,
    feature_indices: Int64Array,
    antecedents: Int64Array,
    rule_index: int,
    rows: Float64Array,
    row_index: int,
    use_minimum: bool,
) -> tuple[float, int]:
    """Return a rule's firing strength over `feature_indices`, as a factor and a power of two.

    Learning uses this instead of costs, because it needs full precision.
    """
    strength, log2_scale = 1.0, 0
    for feature_index in feature_indices:
        field = layout.fields[feature_index]
        term = get_term(antecedents, rule_index, field)
        degree = compute_term_degree(layout, field, term, rows[row_index, feature_index])
        strength = min(strength, degree) if use_minimum else strength * degree
        if not use_minimum and strength * RESCALE_FACTOR < 1.0:
            strength *= RESCALE_FACTOR
            log2_scale -= RESCALE_BITS
    return strength, log2_scale


@kernel
def compute_firing_strengths(
    layout: AntecedentLayout, antecedents: Int64Array, rows: Float64Array, use_minimum: bool
) -> Float64Array:
    """Return the firing strengths of a few short rules, with shape (rule_count, row_count).

    `antecedents` is (rule_count, word_count) and `rows` is (row_count, feature_count).
    """
    strengths = np.ones((len(antecedents), len(rows)))
    for rule_index in range(len(antecedents)):
        for feature_index, field in enumerate(layout.fields):
            term = get_term(antecedents, rule_index, field)
            if term == ANY:
                continue
            for row_index in range(len(rows)):
                strength = strengths[rule_index, row_index]
                if strength > 0.0:
                    value = rows[row_index, feature_index]
                    degree = compute_term_degree(layout, field, term, value)
                    strength = min(strength, degree) if use_minimum else strength * degree
                    strengths[rule_index, row_index] = strength
    return strengths
