"""Measures how much each condition of a winning rule separates it from its competitors.

A condition's separation is the competitors' weighted mean mismatch on its feature, minus its own.
"""

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.rules.kernels.competitors import NOT_A_REASON
from ruleengine.rules.kernels.layout import (
    ANY,
    get_term,
)
from ruleengine.rules.kernels.mismatch import (
    CandidateArgs,
    CandidateRules,
    SeparationWorkspace,
    compute_distances,
    compute_term_mismatch,
    gather_mismatches,
)
from ruleengine.rules.kernels.nearest import COMPETITOR_COUNT, allocate_nearest, select_nearest
from ruleengine.rules.kernels.stated_condition import encode_true_condition
from ruleengine.utils.typing import (
    AnyArray,
    Float64Array,
    Int64Array,
)


@inline
def _average_own_class(
    candidates: CandidateRules,
    workspace: SeparationWorkspace,
    start: int,
    end: int,
    feature_count: int,
) -> None:
    """Replace `own_mismatches` with the mean of the nearest rules in [start, end)."""
    rule_count = select_nearest(workspace.nearest, start, end, True)
    mismatches = workspace.mismatches[0, :rule_count]
    for index in range(feature_count if rule_count else 0):
        feature_index = workspace.feature_indices[index]
        gather_mismatches(candidates, workspace, feature_index, mismatches)
        mean = 0.0
        for rank in range(rule_count):
            mean += workspace.nearest.weights[rank] * mismatches[rank]
        workspace.own_mismatches[index] = mean


@inline
def _write_separations(
    candidates: CandidateRules,
    workspace: SeparationWorkspace,
    competitor_count: int,
    feature_count: int,
    is_met: bool,
    separations: Float64Array,
) -> None:
    """Write the separations of the first `feature_count` listed features."""
    separated_competitors = 0 if is_met else -1  # a bit for each
    for index in range(feature_count):
        mismatches = workspace.mismatches[index, :competitor_count]
        gather_mismatches(candidates, workspace, workspace.feature_indices[index], mismatches)
        for rank in range(competitor_count):
            separated_competitors |= int(mismatches[rank] > workspace.own_mismatches[index]) << rank
    # A competitor that no condition separates lost to the whole rule, so all conditions share it.
    weights, shared_weight = workspace.nearest.weights, 0.0
    for rank in range(competitor_count):
        if not separated_competitors >> rank & 1:
            shared_weight, weights[rank] = shared_weight + weights[rank], 0.0
    for index in range(feature_count):
        own_mismatch = workspace.own_mismatches[index]
        separation = shared_weight * (1 - own_mismatch) / feature_count
        for rank in range(competitor_count):
            separation += weights[rank] * (workspace.mismatches[index, rank] - own_mismatch)
        if is_met or separation > 0.0:
            separations[workspace.feature_indices[index]] = separation


@inline
def _separate_row(
    candidates: CandidateRules,
    workspace: SeparationWorkspace,
    row: Float64Array,
    class_index: int,
    rules: Int64Array,
    rule_index: int,
    separations: Float64Array,
) -> bool:
    """Write the row's `separations`, which on input are NOT_A_REASON only where a condition fails.

    Return whether the rule has a condition that is met. If not, every feature is considered.
    """
    fields, feature_indices = candidates.layout.fields, workspace.feature_indices
    start, end = candidates.class_offsets[class_index], candidates.class_offsets[class_index + 1]
    compute_distances(
        candidates, workspace, row, start, start if candidates.averages_own_class else end
    )
    feature_count = 0
    for feature_index in range(len(row)):
        feature_indices[feature_count] = feature_index
        has_condition = get_term(rules, rule_index, fields[feature_index]) != ANY
        feature_count += has_condition and separations[feature_index] != NOT_A_REASON
        separations[feature_index] = NOT_A_REASON
    is_met = feature_count > 0
    feature_count = feature_count if is_met else len(row)
    for index in range(feature_count):
        feature_index = feature_indices[index] if is_met else index
        feature_indices[index] = feature_index
        term = get_term(rules, rule_index, fields[feature_index])
        workspace.own_mismatches[index] = compute_term_mismatch(
            candidates, workspace, feature_index, term
        )
    if candidates.averages_own_class:
        _average_own_class(candidates, workspace, start, end, feature_count)
    competitor_count = select_nearest(workspace.nearest, start, end, False)
    _write_separations(candidates, workspace, competitor_count, feature_count, is_met, separations)
    return is_met


@kernel
def compute_separations(
    args: CandidateArgs,
    rows: Float64Array,
    observed_rows: Float64Array,
    rules: Int64Array,
    rule_indices: Int64Array,
    predictions: AnyArray,
    failures: Int64Array,
) -> tuple[Float64Array, Int64Array]:
    """Return the separation and the key of each condition, both (row_count, feature_count).

    `rows` has the values that the model read, and `observed_rows` those that the caller sent.
    `rules` is (rule_count, at least word_count), and `rule_indices` and `predictions` are
    (row_count,). `failures` is (failure_count, 2), as `match_rules` returns it. A failed or absent
    condition gets NOT_A_REASON, unless all do; then the keys state only the row's own values.
    """
    candidates = args.items
    layout = candidates.layout
    feature_count = len(layout.fields)
    workspace = SeparationWorkspace(
        np.empty(feature_count, np.int64),
        np.empty(feature_count, np.float32),
        allocate_nearest(len(candidates.biases)),
        np.empty(feature_count, np.int64),
        np.empty(feature_count),
        np.empty((feature_count, COMPETITOR_COUNT), np.float32),
    )
    separations = np.zeros(rows.shape)
    condition_keys = np.empty(rows.shape, np.int64)
    for index in range(len(failures)):
        separations[failures[index, 0], failures[index, 1]] = NOT_A_REASON
    for row_index in range(len(rows)):
        class_index, rule_index = predictions[row_index]["class_index"], rule_indices[row_index]
        row_separations = separations[row_index]
        if class_index < 0 or predictions[row_index]["entry_index"] < 0:
            row_separations.fill(NOT_A_REASON)
            continue
        is_met = _separate_row(
            candidates, workspace, rows[row_index], class_index, rules, rule_index, row_separations
        )
        for feature_index in range(feature_count):
            if row_separations[feature_index] != NOT_A_REASON:
                term = get_term(rules, rule_index, layout.fields[feature_index]) if is_met else ANY
                condition_keys[row_index, feature_index] = encode_true_condition(
                    layout, feature_index, term, observed_rows[row_index, feature_index]
                )
    return separations, condition_keys
