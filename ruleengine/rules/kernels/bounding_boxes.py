"""Maps rules to boxes and examples to points, so that a box's distance bounds its rule's cost.

Each feature is an axis, in label steps. A fuzzy feature that can be missing has a second, crisp
axis as a missing indicator. Distances are in bits, or in the units of the DISTANCE cost mode. If
all labels are bells, the bound equals the cost.
"""

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.rules.kernels.box_tree import (
    MAX_COORDINATE,
    MISS_PENALTY,
    BoxTree,
    build_box_tree,
    set_query_point,
)
from ruleengine.rules.kernels.cost import (
    COST_UNIT,
    DISTANCE,
    DISTANCE_UNIT,
    PRODUCT,
    WEIGHT_TO_DISTANCE,
)
from ruleengine.rules.kernels.layout import (
    ANY,
    FIRST_TERM,
    MISSING,
    PEAK,
    STEP,
    AntecedentLayout,
    compute_membership,
    find_category_term,
    get_term,
    interpolate_position,
)
from ruleengine.rules.kernels.membership import (
    BELL_EXPONENT,
    contains_member,
    get_label_range,
    get_support_window,
)
from ruleengine.rules.kernels.search_tree import WEIGHT_COST
from ruleengine.utils.typing import AnyArray, Float32Array, Float64Array, Int64Array, UInt8Array

WEIGHT_BITS_TO_DISTANCE = WEIGHT_TO_DISTANCE * COST_UNIT / DISTANCE_UNIT

_FULL_WINDOW = (0.0, float(MAX_COORDINATE))
_TRIANGLE_BOUND_FACTOR = 3.5  # -log2(1 - distance) >= _TRIANGLE_BOUND_FACTOR * distance**2


def compute_axis_scales(layout: AntecedentLayout) -> Float32Array:
    """Return each axis's reciprocal support radius, or 0 for a crisp axis."""
    fields = layout.fields
    feature_scales = fields["is_continuous"] / fields["support_radius"]
    indicator_scales = np.zeros(
        np.count_nonzero(fields["is_continuous"] & fields["allows_missing"])
    )
    return np.concatenate([feature_scales, indicator_scales], dtype=np.float32)


def has_exact_boxes(layout: AntecedentLayout) -> bool:
    """Return whether a box's distance equals its rule's cost, up to rounding."""
    fields = layout.fields
    has_only_bells = (
        not len(layout.groups) and (fields["has_bell_labels"] == fields["is_continuous"]).all()
    )
    return bool(has_only_bells and (FIRST_TERM + fields["count"] <= MAX_COORDINATE).all())


def build_rule_box_tree(layout: AntecedentLayout, rules: Int64Array) -> BoxTree:
    scales = compute_axis_scales(layout)
    lows, highs = np.empty((2, len(rules), len(scales)), np.uint8)
    _compute_bounding_boxes(layout, rules, lows, highs)
    biases = (rules[:, WEIGHT_COST] / COST_UNIT).astype(np.float32)
    return build_box_tree(lows, highs, scales, np.zeros(len(rules), np.int32), biases)


@inline
def _get_category_coordinate(term: int) -> int:
    return term if term <= MAX_COORDINATE else 1 + term % MAX_COORDINATE


@inline
def compute_bounding_box(
    layout: AntecedentLayout, rules: Int64Array, rule_index: int, low: UInt8Array, high: UInt8Array
) -> None:
    """Write the corners of a rule's box to `low` and `high`."""
    indicator_axis = len(layout.fields)
    for axis, field in enumerate(layout.fields):
        term = get_term(rules, rule_index, field)
        low[axis], high[axis] = 0, MAX_COORDINATE
        if field["is_continuous"] and term >= FIRST_TERM:
            first_label, last_label = get_label_range(layout, field, term)
            low[axis] = layout.knots[field["start"] + first_label, STEP]
            high[axis] = layout.knots[field["start"] + last_label, STEP]
        elif not field["is_continuous"] and ANY < term < FIRST_TERM + field["count"]:
            low[axis] = high[axis] = _get_category_coordinate(term)
        if field["is_continuous"] and field["allows_missing"]:
            low[indicator_axis] = term == MISSING
            high[indicator_axis] = contains_member(layout, field, term, MISSING)
            if term == ANY:
                high[indicator_axis] = MAX_COORDINATE
            indicator_axis += 1


@kernel
def _compute_bounding_boxes(
    layout: AntecedentLayout, rules: Int64Array, lows: UInt8Array, highs: UInt8Array
) -> None:
    """Fill `lows` and `highs`, both (rule_count, axis_count), in place.

    `rules` is (rule_count, word_count + 2).
    """
    for rule_index in range(len(rules)):
        compute_bounding_box(layout, rules, rule_index, lows[rule_index], highs[rule_index])


@inline
def _find_label_window(
    layout: AntecedentLayout, field: AnyArray, value: float, lower_knot: int
) -> tuple[float, float]:
    """Return the lowest and highest step of the triangles in which `value` has a nonzero degree."""
    knots = layout.knots
    start, knot_count = int(field["start"]), int(field["count"])
    if field["is_strong_partition"]:
        is_above_peak = value > knots[lower_knot, PEAK]
        return knots[lower_knot, STEP], knots[lower_knot, STEP] + is_above_peak
    min_step, max_step = float(MAX_COORDINATE), 0.0
    for knot_index in range(start, start + knot_count):
        if compute_membership(knots, knot_index, value) > 0.0:
            min_step = min(min_step, knots[knot_index, STEP])
            max_step = max(max_step, knots[knot_index, STEP])
    return min_step, max_step


@inline
def set_query_from_row(
    layout: AntecedentLayout,
    point: Float32Array,
    row: Float64Array,
    knot_indices: Int64Array,
    cost_mode: int,
) -> None:
    """Fill the query `point` for `row`, given that row's results from `find_lower_knots`."""
    indicator_axis = len(layout.fields)
    for axis in range(len(point)):
        point[axis, MISS_PENALTY] = 1.0 if cost_mode == DISTANCE else np.inf
    for axis in range(len(layout.fields)):
        field = layout.fields[axis]
        value = row[axis]
        start, knot_count = field["start"], field["count"]
        is_missing = np.isnan(value)
        if is_missing and field["is_continuous"]:
            set_query_point(point, axis, 0.0, 0.0, _FULL_WINDOW)
        elif field["is_continuous"]:
            lower_knot = knot_indices[axis]
            position = interpolate_position(layout.knots, start, knot_count, value, lower_knot)
            # Costs do not add up under the minimum t-norm, so only the window applies there.
            is_product = cost_mode == PRODUCT
            if cost_mode == DISTANCE:
                set_query_point(point, axis, position, 1.0 / field["support_radius"], _FULL_WINDOW)
            elif field["has_bell_labels"]:
                scale = is_product * BELL_EXPONENT**0.5 / field["support_radius"]
                set_query_point(point, axis, position, scale, get_support_window(field, position))
            else:
                scale = (
                    _TRIANGLE_BOUND_FACTOR**0.5
                    if is_product and field["is_strong_partition"]
                    else 0.0
                )
                window = _find_label_window(layout, field, value, lower_knot)
                set_query_point(point, axis, position, scale, window)
        else:
            term = MISSING if is_missing else find_category_term(layout, field, value)
            coordinate = _get_category_coordinate(term)
            set_query_point(point, axis, 0.0, 0.0, (coordinate, coordinate))
        if field["is_continuous"] and field["allows_missing"]:
            set_query_point(point, indicator_axis, 0.0, 0.0, (is_missing, is_missing))
            indicator_axis += 1
