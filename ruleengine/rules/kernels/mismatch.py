"""Computes how far a row is from the conditions of the rules that can be its competitors.

A condition's mismatch is what it adds to the nearest-rule distance, up to a maximum of 1.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.core.kernels.category_lookup import NO_LOOKUP, find_category_value
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.rules.kernels.competitors import find_own_term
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
    compute_position,
    get_term,
)
from ruleengine.rules.kernels.membership import contains_member, get_label_range
from ruleengine.rules.kernels.nearest import NearestCandidates
from ruleengine.utils.typing import (
    AnyArray,
    Float32Array,
    Float64Array,
    Int64Array,
    UInt8Array,
)

_MASK_BYTES = 8
_MASKED_TERM_COUNT = 8 * _MASK_BYTES
_FAR_STEP = 1e9  # farther from every position than any support radius
_FUZZY = -1  # the member of a value that is a number, and so is not crisp
_ZERO, _ONE = np.float32(0), np.float32(1)


class CandidateRules(NamedTuple):
    """The rules that can be competitors, sorted by class. The last axis is theirs, for SIMD."""

    layout: AntecedentLayout
    antecedents: Int64Array  # (rule_count, word_count)
    class_offsets: Int64Array  # (class_count + 1,)
    biases: Float32Array  # (rule_count,): the distance of a rule whose conditions all match
    step_ranges: Float32Array  # (feature_count, 2, rule_count): the first and last label step
    # (feature_count, _MASK_BYTES, rule_count): a bit for each crisp term that the condition rejects
    rejection_masks: UInt8Array
    step_scales: Float32Array  # (feature_count,): the reciprocal of the support radius
    # All rules vote, so the competitors are compared with the class's nearest rules, not with one.
    averages_own_class: bool


class SeparationWorkspace(NamedTuple):
    """The scratch arrays for one row."""

    members: Int64Array  # (feature_count,): each value's crisp term, or _FUZZY
    positions: Float32Array  # (feature_count,): in label steps, where the member is _FUZZY
    nearest: NearestCandidates
    feature_indices: Int64Array  # (feature_count,): starts with those that a reason may name
    # These are in the order of `feature_indices`.
    own_mismatches: Float64Array  # (feature_count,)
    mismatches: Float32Array  # (feature_count, COMPETITOR_COUNT): those of the nearest rules


type CandidateArgs = KernelArgs[CandidateRules]


@inline
def get_step_range(layout: AntecedentLayout, field: AnyArray, term: int) -> tuple[float, float]:
    if term == ANY:
        return -_FAR_STEP, _FAR_STEP
    if term == MISSING:
        return _FAR_STEP, _FAR_STEP
    first_label, last_label = get_label_range(layout, field, term)
    knots = layout.knots[field["start"] :]
    return knots[first_label, STEP], knots[last_label, STEP]


@inline
def _compute_rejection_mask(layout: AntecedentLayout, field: AnyArray, term: int) -> int:
    """Return the negation of `contains_member` for the first _MASKED_TERM_COUNT crisp members."""
    if term == ANY:
        return 0
    group_index = term - FIRST_TERM - field["count"]
    if group_index < 0:
        return ~(1 << term) if term < _MASKED_TERM_COUNT else -1
    group = layout.groups[field["first_group"] + group_index]
    accepted = 0
    if not field["is_continuous"]:
        for member in layout.group_members[group[START] : group[END]]:
            if member >= _MASKED_TERM_COUNT:
                break
            accepted |= 1 << member
    accepted = (~accepted if group[NEGATED] else accepted) & ~(1 << MISSING)
    return int(~(accepted | group[WITH_MISSING] << MISSING))


@kernel
def build_candidate_args(
    layout: AntecedentLayout,
    antecedents: Int64Array,
    class_offsets: Int64Array,
    biases: Float32Array,
    averages_own_class: bool,
) -> CandidateArgs:
    """Return the packed `CandidateRules`, which states the shapes of the arguments."""
    step_ranges = np.empty((len(layout.fields), 2, len(antecedents)), np.float32)
    rejection_masks = np.empty((len(layout.fields), _MASK_BYTES, len(antecedents)), np.uint8)
    step_scales = np.empty(len(layout.fields), np.float32)
    for feature_index in range(len(layout.fields)):
        field = layout.fields[feature_index]
        step_scales[feature_index] = 1.0 / field["support_radius"]
        for rule_index in range(len(antecedents)):
            term = get_term(antecedents, rule_index, field)
            if field["is_continuous"]:
                first_step, last_step = get_step_range(layout, field, term)
                step_ranges[feature_index, 0, rule_index] = first_step
                step_ranges[feature_index, 1, rule_index] = last_step
            mask = _compute_rejection_mask(layout, field, term)
            for byte_index in range(_MASK_BYTES):
                rejection_masks[feature_index, byte_index, rule_index] = mask >> 8 * byte_index
    return KernelArgs(
        CandidateRules(
            layout,
            antecedents,
            class_offsets,
            biases,
            step_ranges,
            rejection_masks,
            step_scales,
            averages_own_class,
        )
    )


@inline
def _compute_step_mismatch(
    first_step: np.float32, last_step: np.float32, position: np.float32, scale: np.float32
) -> np.float32:
    # Conditional expressions vectorize, and `min` and `max` of floats do not.
    nearest_step = first_step if first_step > position else position
    nearest_step = last_step if last_step < nearest_step else nearest_step
    distance = (nearest_step - position) * scale
    mismatch = distance * distance
    return mismatch if mismatch < _ONE else _ONE


@inline
def add_mismatches(
    candidates: CandidateRules,
    feature_index: int,
    member: int,
    position: np.float32,
    start: int,
    distances: Float32Array,
) -> None:
    """Add one feature's mismatches to `distances`, which belongs to the rules from `start` on."""
    field = candidates.layout.fields[feature_index]
    if member == _FUZZY:
        scale = candidates.step_scales[feature_index]
        first_steps = candidates.step_ranges[feature_index, 0, start:]
        last_steps = candidates.step_ranges[feature_index, 1, start:]
        for index in range(len(distances)):
            distances[index] += _compute_step_mismatch(
                first_steps[index], last_steps[index], position, scale
            )
    elif member < _MASKED_TERM_COUNT:
        masks = candidates.rejection_masks[feature_index, member >> 3, start:]
        bit = np.uint8(1 << (member & 7))
        for index in range(len(distances)):
            distances[index] += _ONE if masks[index] & bit else _ZERO
    else:
        for index in range(len(distances)):
            term = get_term(candidates.antecedents, start + index, field)
            distances[index] += (
                _ZERO if contains_member(candidates.layout, field, term, member) else _ONE
            )


@inline
def gather_mismatches(
    candidates: CandidateRules,
    workspace: SeparationWorkspace,
    feature_index: int,
    mismatches: Float32Array,
) -> None:
    """Write what `add_mismatches` adds for each of the nearest rules."""
    member, position = workspace.members[feature_index], workspace.positions[feature_index]
    indices = workspace.nearest.indices
    if member == _FUZZY:
        scale = candidates.step_scales[feature_index]
        first_steps = candidates.step_ranges[feature_index, 0]
        last_steps = candidates.step_ranges[feature_index, 1]
        for rank in range(len(mismatches)):
            index = np.uint64(indices[rank])
            mismatches[rank] = _compute_step_mismatch(
                first_steps[index], last_steps[index], position, scale
            )
    elif member < _MASKED_TERM_COUNT:
        masks = candidates.rejection_masks[feature_index, member >> 3]
        for rank in range(len(mismatches)):
            mismatches[rank] = masks[np.uint64(indices[rank])] >> (member & 7) & 1
    else:
        field = candidates.layout.fields[feature_index]
        for rank in range(len(mismatches)):
            term = get_term(candidates.antecedents, indices[rank], field)
            mismatches[rank] = not contains_member(candidates.layout, field, term, member)


@inline
def compute_term_mismatch(
    candidates: CandidateRules, workspace: SeparationWorkspace, feature_index: int, term: int
) -> float:
    layout, field = candidates.layout, candidates.layout.fields[feature_index]
    member, position = workspace.members[feature_index], workspace.positions[feature_index]
    if member != _FUZZY:
        return 0.0 if contains_member(layout, field, term, member) else 1.0
    first_step, last_step = get_step_range(layout, field, term)
    scale = candidates.step_scales[feature_index]
    return float(
        _compute_step_mismatch(np.float32(first_step), np.float32(last_step), position, scale)
    )


@inline
def compute_distances(
    candidates: CandidateRules,
    workspace: SeparationWorkspace,
    row: Float64Array,
    skip_start: int,
    skip_end: int,
) -> None:
    """Read `row` into `workspace`, with its distances to the rules outside the skipped range."""
    layout, distances = candidates.layout, workspace.nearest.distances
    for rule_index in range(len(distances)):
        distances[rule_index] = candidates.biases[rule_index]
    for feature_index in range(len(row)):
        field, value = layout.fields[feature_index], row[feature_index]
        member, position = _FUZZY, _ZERO
        if field["is_continuous"] and not np.isnan(value):
            first_knot, label_count = int(field["start"]), int(field["count"])
            position = np.float32(compute_position(layout.knots, first_knot, label_count, value))
        else:
            member = find_own_term(layout, field, value)
        workspace.members[feature_index], workspace.positions[feature_index] = member, position
        for start, end in ((0, skip_start), (skip_end, len(distances))):
            add_mismatches(candidates, feature_index, member, position, start, distances[start:end])


@kernel
def generate_matching_rows(args: CandidateArgs, fractions: Float64Array) -> Float64Array:
    """Return for each candidate a row that meets its conditions, as (rule_count, feature_count).

    `fractions` has that shape too. Its values in [0, 1) select among the matching values.
    """
    layout, antecedents = args.items.layout, args.items.antecedents
    rows = np.full(fractions.shape, np.nan)
    for rule_index in range(len(rows)):
        for feature_index in range(rows.shape[1]):
            field = layout.fields[feature_index]
            term = get_term(antecedents, rule_index, field)
            first_index, last_index = 0, field["count"] - field["spare_count"] - 1
            if field["is_continuous"] and term >= FIRST_TERM:
                first_index, last_index = get_label_range(layout, field, term)
            knot_count = 0 if term == MISSING else last_index - first_index + 1
            first_offset = int(fractions[rule_index, feature_index] * knot_count)
            for offset in range(first_offset, first_offset + knot_count):
                if field["lookup_index"] != NO_LOOKUP:
                    category_index = offset % knot_count
                    if contains_member(layout, field, term, FIRST_TERM + category_index):
                        rows[rule_index, feature_index] = find_category_value(
                            layout.lookups, field["lookup_index"], category_index
                        )
                        break
                    continue
                knot_index = field["start"] + first_index + offset % knot_count
                member = int(layout.knots[knot_index, STEP])
                if field["is_continuous"] or contains_member(layout, field, term, member):
                    rows[rule_index, feature_index] = layout.knots[knot_index, PEAK]
                    break
    return rows
