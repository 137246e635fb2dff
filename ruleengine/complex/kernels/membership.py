"""Computes a row's membership in each amplitude label and each phase label.

Amplitude memberships are stored as costs, -log2 of the degree, because their product would
underflow. A slot is an index into the arrays that have one element for each term of each feature.
"""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.core.kernels.category_lookup import NO_LOOKUP, CategoryLookups, find_category_index
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array, UInt8Array

# Amplitude terms are numbered as in a rule base. No rule uses term 0.
MISSING, FIRST_TERM = 1, 2
NO_PHASE, FIRST_PHASE = 0, 1
MAX_COMPLEX_LABELS = 9
MISMATCH_COST = 8.0  # for a different category, or if only the row or only the rule is missing
_BITS_PER_NAT = 1 / math.log(2)

AXIS_DTYPE = np.dtype(
    [
        ("is_continuous", np.bool_),
        ("has_missing_term", np.bool_),
        ("slot_offset", np.int64),  # the slot of term 0
        ("term_count", np.int64),  # the number of labels or categories
        ("center_offset", np.int64),  # the element of `centers` for term 0
        ("lookup_index", np.int64),  # in `lookups`, for a large feature, which has no centers
        ("low", np.float64),  # the amplitude input is (value - low) / span, clipped to [0, 1]
        ("span", np.float64),
        ("min_known", np.float64),  # values outside [min_known, max_known] are novel
        ("max_known", np.float64),
        ("width", np.float64),  # the standard deviation of the amplitude labels
        ("mean", np.float64),  # the mean amplitude input in training
        ("phase_count", np.int64),
        ("phase_width", np.float64),  # the standard deviation of the phase labels
    ],
    align=True,
)


class ComplexLayout(NamedTuple):
    """The features and labels of a model, as arrays."""

    axes: AnyArray  # (feature_count,) of AXIS_DTYPE
    centers: (
        Float64Array  # (center_count,): label centers, or encoded categories in ascending order
    )
    terms: Int64Array  # (center_count,): the term of each category in `centers`
    phase_centers: Float64Array  # (feature_count, phase_term_count)
    phase_feature_count: int  # the number of features that have a phase
    slot_count: int
    lookups: CategoryLookups


class RowMemberships(NamedTuple):
    """The memberships of one row."""

    costs: Float64Array  # (slot_count,): relative to the minimum cost of the feature
    phase_degrees: Float64Array  # (feature_count, phase_term_count)
    best_terms: AnyArray  # (feature_count,): 0 for an unseen category or an unknown value
    best_phases: UInt8Array  # (feature_count,)
    amplitudes: Float64Array  # (feature_count,): NaN for a category or a missing value
    phase_inputs: Float64Array  # (feature_count,): NaN where the amplitude is NaN


@kernel
def pack_layout_args(layout: ComplexLayout) -> KernelArgs[ComplexLayout]:
    """Pack `layout` without copying its arrays. `ComplexLayout` gives their shapes."""
    return KernelArgs(layout)


@kernel
def allocate_memberships(layout: ComplexLayout) -> RowMemberships:
    """Allocate the buffers for `compute_memberships`. `RowMemberships` gives their shapes."""
    feature_count = len(layout.axes)
    costs = np.full(layout.slot_count, MISMATCH_COST)
    costs[0] = 0.0  # slot 0 pads the unused slots of a tree node
    best_terms = np.full(feature_count, MISSING, np.uint32)
    best_phases = np.zeros(feature_count, np.uint8)
    phase_degrees = np.zeros_like(layout.phase_centers)
    amplitudes = np.zeros(feature_count)
    phase_inputs = np.zeros(feature_count)
    return RowMemberships(costs, phase_degrees, best_terms, best_phases, amplitudes, phase_inputs)


@inline
def _scale_inputs(
    layout: ComplexLayout, rows: Float64Array, row: int, memberships: RowMemberships
) -> None:
    amplitude_sum = 0.0
    known_count = 0
    for feature in range(len(layout.axes)):
        axis = layout.axes[feature]
        amplitude = np.nan
        if axis["is_continuous"] and not np.isnan(rows[row, feature]):
            amplitude = min(max((rows[row, feature] - axis["low"]) / axis["span"], 0.0), 1.0)
            amplitude_sum += amplitude
            known_count += 1
        memberships.amplitudes[feature] = amplitude
    row_mean = amplitude_sum / known_count
    for feature in range(len(layout.axes)):
        amplitude = memberships.amplitudes[feature]
        column_mean = layout.axes[feature]["mean"]
        phase_input = (amplitude - row_mean) ** 2 + (amplitude - column_mean) ** 2
        memberships.phase_inputs[feature] = phase_input


@inline
def _find_category_term(layout: ComplexLayout, feature: int, value: float) -> int:
    """Return the term of the encoded category `value` by binary search, or 0 if it has none."""
    axis = layout.axes[feature]
    if np.isnan(value):
        return MISSING if axis["has_missing_term"] else 0
    if axis["lookup_index"] != NO_LOOKUP:
        category_index = find_category_index(layout.lookups, axis["lookup_index"], value)
        return FIRST_TERM + category_index if category_index >= 0 else 0
    low = axis["center_offset"] + FIRST_TERM
    high = end = low + axis["term_count"]
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if layout.centers[middle] < value else (low, middle)
    return int(layout.terms[low]) if low < end and layout.centers[low] == value else 0


@inline
def _compute_label_cost(
    layout: ComplexLayout, feature: int, memberships: RowMemberships, term: int
) -> float:
    axis = layout.axes[feature]
    center = layout.centers[axis["center_offset"] + term]
    distance = (memberships.amplitudes[feature] - center) / axis["width"]
    return float(0.5 * _BITS_PER_NAT * distance * distance)


@inline
def _compute_amplitude_costs(
    layout: ComplexLayout, feature: int, memberships: RowMemberships
) -> float:
    """Write the costs of the feature's labels relative to their minimum, and return the minimum."""
    axis = layout.axes[feature]
    slot_offset = axis["slot_offset"]
    best_term, min_cost = FIRST_TERM, np.inf
    for term in range(FIRST_TERM, FIRST_TERM + axis["term_count"]):
        cost = _compute_label_cost(layout, feature, memberships, term)
        memberships.costs[slot_offset + term] = cost
        if cost < min_cost:
            best_term, min_cost = term, cost
    for term in range(FIRST_TERM, FIRST_TERM + axis["term_count"]):
        memberships.costs[slot_offset + term] -= min_cost
    memberships.costs[slot_offset + MISSING] = MISMATCH_COST
    memberships.best_terms[feature] = best_term
    return min_cost


@inline
def _compute_phase_degrees(
    layout: ComplexLayout, feature: int, memberships: RowMemberships
) -> None:
    axis = layout.axes[feature]
    best_phase, min_distance = NO_PHASE, np.inf
    for phase in range(FIRST_PHASE, FIRST_PHASE + axis["phase_count"]):
        difference = memberships.phase_inputs[feature] - layout.phase_centers[feature, phase]
        distance = abs(difference) / axis["phase_width"]
        memberships.phase_degrees[feature, phase] = math.exp(-0.5 * distance * distance)
        if distance < min_distance:
            best_phase, min_distance = phase, distance
    memberships.phase_degrees[feature, NO_PHASE] = 0.0
    memberships.best_phases[feature] = best_phase


@inline
def _set_missing_memberships(
    layout: ComplexLayout, feature: int, memberships: RowMemberships
) -> None:
    """Match only the missing term, or every label if the feature has no missing term."""
    axis = layout.axes[feature]
    has_missing_term = axis["has_missing_term"]
    for term in range(FIRST_TERM, FIRST_TERM + axis["term_count"]):
        memberships.costs[axis["slot_offset"] + term] = MISMATCH_COST if has_missing_term else 0.0
    for phase in range(FIRST_PHASE, FIRST_PHASE + axis["phase_count"]):
        memberships.phase_degrees[feature, phase] = 0.0 if has_missing_term else 1.0
    memberships.costs[axis["slot_offset"] + MISSING] = 0.0
    memberships.best_terms[feature] = MISSING if has_missing_term else 0
    memberships.phase_degrees[feature, NO_PHASE] = 1.0
    memberships.best_phases[feature] = NO_PHASE


@inline
def compute_memberships(
    layout: ComplexLayout, rows: Float64Array, row: int, memberships: RowMemberships
) -> float:
    """Fill `memberships`, and return the offset from a rule's relative cost to its true cost."""
    _scale_inputs(layout, rows, row, memberships)
    cost_offset = 0.0
    for feature in range(len(layout.axes)):
        axis = layout.axes[feature]
        value = rows[row, feature]
        if not axis["is_continuous"]:
            # Only the category of the previous row needs to be reset.
            previous_term = max(memberships.best_terms[feature], MISSING)
            memberships.costs[axis["slot_offset"] + previous_term] = MISMATCH_COST
            term = _find_category_term(layout, feature, value)
            memberships.best_terms[feature] = term
            memberships.costs[axis["slot_offset"] + term] = 0.0
            if term == 0 and np.isnan(value):  # an unknown value matches every category
                cost_offset -= MISMATCH_COST
        elif np.isnan(value):
            _set_missing_memberships(layout, feature, memberships)
        else:
            cost_offset += _compute_amplitude_costs(layout, feature, memberships)
            _compute_phase_degrees(layout, feature, memberships)
    return cost_offset


@inline
def mark_novel_values(
    layout: ComplexLayout,
    rows: Float64Array,
    row: int,
    memberships: RowMemberships,
    novel_mask: BoolArray,
) -> bool:
    """Write `novel_mask[row]`, and return whether any value of the row is novel."""
    has_novel_value = False
    for feature in range(len(layout.axes)):
        axis = layout.axes[feature]
        value = rows[row, feature]
        is_unseen = memberships.best_terms[feature] == 0 and not np.isnan(value)
        is_novel = is_unseen or value < axis["min_known"] or value > axis["max_known"]
        novel_mask[row, feature] = is_novel
        has_novel_value |= is_novel
    return has_novel_value


@inline
def is_condition_false(
    layout: ComplexLayout, memberships: RowMemberships, feature: int, term: int, value: float
) -> bool:
    """Return whether the membership is at most 2^-MISMATCH_COST, as for a different category.

    A missing value in a feature that had none in training is unknown, and fails no condition.
    """
    axis = layout.axes[feature]
    if np.isnan(value):
        return bool(axis["has_missing_term"] and term != MISSING)
    if axis["is_continuous"] and term != MISSING:
        return _compute_label_cost(layout, feature, memberships, term) >= MISMATCH_COST
    return bool(term != memberships.best_terms[feature])


@inline
def compute_phase_angle(
    layout: ComplexLayout, memberships: RowMemberships, phases: UInt8Array, rule: int
) -> float:
    """Return the angle of a rule's firing: 0 if all phase labels match, and pi/2 if none does."""
    degree_sum = 0.0
    for feature in range(phases.shape[1]):
        degree_sum += memberships.phase_degrees[feature, phases[rule, feature]]
    if layout.phase_feature_count == 0:
        return 0.0
    return math.pi / 2 * (1.0 - degree_sum / layout.phase_feature_count)


@kernel
def fill_best_antecedents(
    layout: ComplexLayout,
    memberships: RowMemberships,
    rows: Float64Array,
    terms: AnyArray,
    phases: UInt8Array,
    phase_inputs: Float64Array,
) -> None:
    """Write the best-matching antecedent of each row into `terms` and `phases`.

    `rows`, `terms` and `phases` are (row_count, feature_count). `phase_inputs` is empty, or has
    that shape and receives the phase inputs. `memberships` is left with those of the last row.
    """
    for row in range(len(rows)):
        compute_memberships(layout, rows, row, memberships)
        for feature in range(rows.shape[1]):
            terms[row, feature] = memberships.best_terms[feature]
            phases[row, feature] = memberships.best_phases[feature]
            if len(phase_inputs):
                phase_inputs[row, feature] = memberships.phase_inputs[feature]


@kernel
def evaluate_rules(
    layout_args: KernelArgs[ComplexLayout],
    rows: Float64Array,
    terms: AnyArray,
    phases: UInt8Array,
    rule_indices: Int64Array,
) -> Float64Array:
    """Return the firing costs and angles of the selected rules, as (2, row_count, selected_count).

    `rows` is (row_count, feature_count), and `terms` and `phases` are (rule_count, feature_count).
    `rule_indices` is (row_count, selected_count); a negative index selects no rule.
    """
    layout = layout_args.items
    memberships = allocate_memberships(layout)
    firings = np.zeros((2, rule_indices.shape[0], rule_indices.shape[1]))
    for row in range(len(rows)):
        cost_offset = compute_memberships(layout, rows, row, memberships)
        for column in range(rule_indices.shape[1]):
            rule = rule_indices[row, column]
            if rule < 0:
                continue
            cost = cost_offset
            for feature in range(rows.shape[1]):
                slot = layout.axes[feature]["slot_offset"] + terms[rule, feature]
                cost += memberships.costs[slot]
            firings[0, row, column] = cost
            firings[1, row, column] = compute_phase_angle(layout, memberships, phases, rule)
    return firings


@kernel
def find_false_conditions(
    layout_args: KernelArgs[ComplexLayout], rows: Float64Array, terms: AnyArray, entries: Int64Array
) -> BoolArray:
    """Return which conditions of each row's rule are false, as (row_count, feature_count).

    `rows` is (row_count, feature_count), and `terms` is (rule_count, feature_count). `entries` is
    (row_count,) and holds the rule of each row, or -1 for none.
    """
    layout = layout_args.items
    memberships = allocate_memberships(layout)
    is_false = np.zeros(rows.shape, np.bool_)
    for row in range(len(rows)):
        if entries[row] >= 0:
            compute_memberships(layout, rows, row, memberships)
            for feature in range(rows.shape[1]):
                term = terms[entries[row], feature]
                is_false[row, feature] = is_condition_false(
                    layout, memberships, feature, term, rows[row, feature]
                )
    return is_false


@kernel
def fill_condition_costs(
    layout: ComplexLayout,
    memberships: RowMemberships,
    rows: Float64Array,
    terms: AnyArray,
    costs: Float64Array,
) -> None:
    """Write into `costs` the cost of each term for its row, relative to the best term.

    `rows`, `terms` and `costs` are (row_count, feature_count). `memberships` is overwritten.
    """
    for row in range(len(rows)):
        compute_memberships(layout, rows, row, memberships)
        for feature in range(rows.shape[1]):
            slot = layout.axes[feature]["slot_offset"] + terms[row, feature]
            costs[row, feature] = memberships.costs[slot]
