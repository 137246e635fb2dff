"""Restates a rule's condition so that it is true of one example, as a condition key."""

import numpy as np

from ruleengine.jit.compile import inline
from ruleengine.rules.kernels.competitors import (
    CRISP_MARKER,
    encode_condition_key,
    find_own_term,
)
from ruleengine.rules.kernels.layout import (
    ANY,
    FIRST_TERM,
    STEP,
    AntecedentLayout,
    compute_position,
)
from ruleengine.rules.kernels.mismatch import get_step_range
from ruleengine.utils.typing import (
    AnyArray,
)

_HALF_DEGREE_RADIUS = 1 / 3  # in support radii: where a bell has the degree 0.5


@inline
def _find_stated_range(
    layout: AntecedentLayout, field: AnyArray, term: int, value: float
) -> tuple[int, int]:
    """Return the bounds, in half steps, of a range that encloses `value` and a non-ANY `term`."""
    start, label_count = int(field["start"]), int(field["count"])
    max_bound = 2 * int(layout.knots[start + label_count - 1, STEP])
    position = 2 * compute_position(layout.knots, start, label_count, value)
    floor_bound = min(int(np.floor(position)), max_bound)
    ceiling_bound = min(int(np.ceil(position)), max_bound)
    if term == ANY:
        return floor_bound, ceiling_bound
    first_step, last_step = get_step_range(layout, field, term)
    is_label = term < FIRST_TERM + label_count
    margin = max(1, int(2 * _HALF_DEGREE_RADIUS * field["support_radius"])) if is_label else 0
    low = max(min(2 * int(first_step) - margin, floor_bound), 0)
    high = min(max(2 * int(last_step) + margin, ceiling_bound), max_bound)
    if low == 0 and high == max_bound and (is_label or last_step - first_step < max_bound // 2):
        return floor_bound, ceiling_bound  # the range would only say that the value is known
    return low, high


@inline
def encode_true_condition(
    layout: AntecedentLayout, feature_index: int, term: int, observed_value: float
) -> int:
    field = layout.fields[feature_index]
    if field["is_continuous"] and not np.isnan(observed_value):
        low, high = _find_stated_range(layout, field, term, observed_value)
        return encode_condition_key(feature_index, low, high)
    own_term = find_own_term(layout, field, observed_value)
    return encode_condition_key(feature_index, CRISP_MARKER, own_term)
