"""Splits each prediction's log-odds among the tables, and describes the largest shares."""

from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels import explanation_tokens as grammar
from ruleengine.additive.kernels.layout import (
    FIRST_PEAK_TERM,
    MISSING_TERM,
    AxisLayout,
    FiringRules,
    Memberships,
    TableLayout,
    UInt32Array,
    append_table_rules,
    fuzzify_block,
    list_firing_rules,
)
from ruleengine.additive.kernels.offsets import find_block_offsets
from ruleengine.core.kernels.json_tokens import (
    HEX_KIND,
    append_literal,
    append_number,
    append_token,
    round_to_digits,
)
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

# A condition is an integer. On a categorical axis it is the feature's term. On a continuous one it
# is MISSING_TERM, or RANGE_FLAG with the terms of the lower and upper peak, 0 for an open end.
RANGE_BITS = 8
RANGE_FLAG = 1 << 21
ROUNDED_CONDITION = -1  # the value is not a category, and was rounded to one

_RANGE_TOLERANCE = 0.25  # within a range, the contribution changes by at most this fraction
_MIN_PROBABILITY = 1e-300  # smaller ones underflow, and no longer order the classes
_MIN_CONTRIBUTION = 1 / grammar.DECIMAL_SCALE


class AdditiveExplainArgs(NamedTuple):
    axis_layout: AxisLayout
    table_layout: TableLayout
    contributions: Float64Array  # (entry_count * width,), as in `AdditivePredictArgs`
    supports: Float64Array  # (entry_count,)
    is_binary: bool
    memberships: Memberships
    firing: FiringRules
    class_scores: Float64Array  # (width,)
    offsets: UInt32Array  # (block_rows,): each row's first entry in the current table
    signs: Float64Array  # (block_rows,): with two classes, 1 if the second is predicted, else -1
    classes: Int64Array  # (block_rows, 2): with more, the predicted class and the runner-up
    table_scores: Float64Array  # (block_rows, table_count)
    rule_tables: Int64Array  # (block_rows,): the table of the rule that contributes most
    rule_scores: Float64Array  # (block_rows,): that rule's contribution
    line_entries: Int64Array  # (8,)
    selected_tables: Int64Array  # (table_count,)
    tokens: Int64Array  # (max_token_count, 2): the output


@inline
def _get_margin(args: AdditiveExplainArgs, entry: int, row: int) -> float:
    """Return the entry's contribution to the log-odds of the row's class against its runner-up."""
    values = args.contributions
    if args.is_binary:
        return float(values[np.uint64(entry)] * args.signs[row])
    offset = entry * len(args.class_scores)
    return float(values[offset + args.classes[row, 0]] - values[offset + args.classes[row, 1]])


@inline
def _find_runner_up(scores: Float64Array, best_class: int) -> int:
    runner_up, max_score = best_class, -np.inf
    for class_index in range(len(scores)):
        if class_index != best_class and scores[class_index] > max_score:
            runner_up, max_score = class_index, scores[class_index]
    return runner_up


@inline
def _set_classes(
    args: AdditiveExplainArgs, row: int, best_class: int, probabilities: Float64Array
) -> None:
    """`probabilities` are those of the row, or empty."""
    if args.is_binary:
        args.signs[row] = 2 * best_class - 1
        return
    runner_up = _find_runner_up(probabilities, best_class)
    if not (len(probabilities) and probabilities[runner_up] > _MIN_PROBABILITY):
        scores, firing = args.class_scores, args.firing
        scores[:] = 0.0
        for index in range(list_firing_rules(args.table_layout, args.memberships, row, firing)):
            contributions = args.contributions[firing.entries[index] * len(scores) :]
            for class_index in range(len(scores)):
                scores[class_index] += firing.degrees[index] * contributions[class_index]
        runner_up = _find_runner_up(scores, best_class)
    args.classes[row, 0], args.classes[row, 1] = best_class, runner_up


@inline
def _score_table(
    args: AdditiveExplainArgs, table_index: int, row_count: int, continuous_count: int
) -> None:
    """Write the table's score in each row of a block, and track the table of the strongest rule."""
    layout, fractions = args.table_layout, args.memberships.fractions
    axes, strides = layout.table_axes[table_index], layout.strides[table_index]
    axis_fractions = (fractions[axes[0]], fractions[axes[1]], fractions[axes[2]])
    axis_strides = (strides[0], strides[1], strides[2])
    for row in range(np.uint64(row_count)):
        table_score = max_score = 0.0
        for corner in range(1 << continuous_count):
            entry, degree = int(np.int64(args.offsets[row])), 1.0
            for position in range(continuous_count):
                is_upper, fraction = corner >> position & 1, axis_fractions[position][row]
                entry += is_upper * axis_strides[position]
                degree *= fraction if is_upper else 1.0 - fraction
            score = degree * _get_margin(args, entry, row)
            table_score += score
            max_score = max(max_score, score)
        args.table_scores[row, table_index] = table_score
        is_stronger = (max_score > args.rule_scores[row]) & (table_index > 0)
        args.rule_tables[row] = table_index if is_stronger else args.rule_tables[row]
        args.rule_scores[row] = max_score if is_stronger else args.rule_scores[row]


@inline
def _score_block(args: AdditiveExplainArgs, row_count: int) -> None:
    layout, offsets = args.table_layout, args.offsets[:row_count]
    args.rule_tables[:] = 0
    args.rule_scores[:] = 0.0
    for table_index in range(len(layout.tables)):
        find_block_offsets(layout, table_index, args.memberships, args.contributions, 1, offsets)
        # The constants let the compiler unroll the loops over a rule's corners.
        match layout.tables[table_index]["continuous_count"]:
            case 0:
                _score_table(args, table_index, row_count, 0)
            case 1:
                _score_table(args, table_index, row_count, 1)
            case 2:
                _score_table(args, table_index, row_count, 2)
            case _:
                _score_table(args, table_index, row_count, 3)


@inline
def _find_strongest_rule(args: AdditiveExplainArgs, row: int) -> int:
    """Return the index in `firing` of the rule that contributes most."""
    layout, firing = args.table_layout, args.firing
    rule_count = append_table_rules(layout, args.rule_tables[row], args.memberships, row, firing, 0)
    best_index, best_score = 0, -np.inf
    for index in range(rule_count):
        score = firing.degrees[index] * _get_margin(args, firing.entries[index], row)
        if score > best_score:
            best_index, best_score = index, score
    return best_index


@inline
def _get_entry_term(args: AdditiveExplainArgs, table_index: int, position: int, entry: int) -> int:
    layout = args.table_layout
    term_count = args.axis_layout.axes[layout.table_axes[table_index, position]]["term_count"]
    offset = np.uint32(entry - layout.tables[table_index]["start"])
    stride = np.uint32(layout.strides[table_index, position])
    return int(np.int64(offset // stride % np.uint32(term_count)))  # unsigned division is faster


@inline
def _find_range(args: AdditiveExplainArgs, row: int, table_index: int, position: int) -> int:
    """Return the condition for the peaks around the row where the table's score is similar."""
    axis_index = args.table_layout.table_axes[table_index, position]
    stride = args.table_layout.strides[table_index, position]
    last_term = args.axis_layout.axes[axis_index]["term_count"] - 1
    rule_count = append_table_rules(
        args.table_layout, table_index, args.memberships, row, args.firing, 0
    )
    for index in range(rule_count):
        entry = args.firing.entries[index]
        entry_term = _get_entry_term(args, table_index, position, entry)
        args.line_entries[index] = entry - entry_term * stride

    score = args.table_scores[row, table_index]
    term = int(np.int64(args.memberships.terms[axis_index, row]))
    fraction = args.memberships.fractions[axis_index, row]
    lower, upper = term + int(fraction >= 1.0), term + int(fraction > 0.0)
    condition = RANGE_FLAG
    for step in (-1, 1):
        bound = probe = lower if step < 0 else upper
        while FIRST_PEAK_TERM <= probe <= last_term:
            peak_score = 0.0
            for index in range(rule_count):
                entry = args.line_entries[index] + probe * stride
                peak_score += args.firing.degrees[index] * _get_margin(args, entry, row)
            if abs(peak_score - score) > _RANGE_TOLERANCE * abs(score):
                break
            bound = probe
            probe += step
        if FIRST_PEAK_TERM <= probe <= last_term:
            condition |= bound << RANGE_BITS if step < 0 else bound
    return condition


@inline
def _get_peak_condition(
    args: AdditiveExplainArgs, table_index: int, position: int, entry: int
) -> int:
    term = _get_entry_term(args, table_index, position, entry)
    axis = args.axis_layout.axes[args.table_layout.table_axes[table_index, position]]
    lower = 0 if term == FIRST_PEAK_TERM else term
    upper = 0 if term == axis["term_count"] - 1 else term
    return RANGE_FLAG | lower << RANGE_BITS | upper


@inline
def _append_conditions(
    args: AdditiveExplainArgs,
    count: int,
    row: int,
    table_index: int,
    entry: int,
    row_pair: tuple[Float64Array, Float64Array],
) -> int:
    """Describe the rule `entry` or, if that is -1, all the table's firing rules together."""
    layout = args.table_layout
    values, original_values = row_pair
    axis_count: int = layout.tables[table_index]["axis_count"]
    for position in range(axis_count):
        axis_index = layout.table_axes[table_index, position]
        axis = args.axis_layout.axes[axis_index]
        feature_index = axis["feature_index"]
        condition = int(np.int64(args.memberships.terms[feature_index, row]))
        if np.isnan(original_values[feature_index]):
            condition = MISSING_TERM
        elif axis["is_continuous"] and entry >= 0:
            condition = _get_peak_condition(args, table_index, position, entry)
        elif axis["is_continuous"]:
            condition = _find_range(args, row, table_index, position)
        elif np.float32(values[feature_index]) != np.float32(original_values[feature_index]):
            condition = ROUNDED_CONDITION
        rank = layout.axis_positions[table_index, position]
        kind = grammar.FIRST_CONDITION_KIND + 2 * axis_index + (rank > 0)
        append_token(args.tokens, count + rank, kind, condition)
    return count + axis_count


@inline
def _select_tables(table_scores: Float64Array, selected: Int64Array) -> int:
    """Write the tables with the largest absolute scores in descending order; return their count."""
    count = 0
    threshold = _MIN_CONTRIBUTION
    for table_index in range(1, len(table_scores)):
        size = abs(table_scores[table_index])
        if size > threshold:
            count = min(count + 1, len(selected))
            rank = count - 1
            while rank and abs(table_scores[selected[rank - 1]]) < size:
                selected[rank] = selected[rank - 1]
                rank -= 1
            selected[rank] = table_index
            if count == len(selected):
                threshold = abs(table_scores[selected[-1]])
    return count


@inline
def _append_rule(
    args: AdditiveExplainArgs,
    count: int,
    row: int,
    row_pair: tuple[Float64Array, Float64Array],
    class_index: int,
    min_support: int,
) -> int:
    """Append the rule that contributes most, without its closing brace."""
    tokens, table_index = args.tokens, args.rule_tables[row]
    rule_index = _find_strongest_rule(args, row)
    entry, matching = args.firing.entries[rule_index], args.firing.degrees[rule_index]
    is_withheld = grammar.round_for_display(args.supports[entry]) < min_support
    if is_withheld:
        count = append_literal(tokens, count, grammar.NO_RULE_ID)
        matching, _ = round_to_digits(grammar.round_for_display(matching), 1)
    else:
        count = append_token(tokens, count, grammar.RULE_ID_KIND, table_index)
        count = append_token(tokens, count, HEX_KIND, args.table_layout.keys[entry, 1])
        count = append_literal(tokens, count, grammar.QUOTE)
    axis_count = args.table_layout.tables[table_index]["axis_count"]
    count = append_token(tokens, count, grammar.RULE_TEXT_KIND, axis_count)
    count = _append_conditions(args, count, row, table_index, entry, row_pair)
    count = append_token(tokens, count, grammar.CONSEQUENT_KIND, class_index)
    count = append_number(tokens, count, _get_margin(args, entry, row), grammar.DECIMALS)
    count = grammar.append_member(tokens, count, grammar.MATCHING, matching)
    count = grammar.append_member(tokens, count, grammar.SUPPORT, args.supports[entry])
    return append_literal(tokens, count, grammar.WITHHELD) if is_withheld else count


@inline
def _append_reasons(
    args: AdditiveExplainArgs,
    count: int,
    row: int,
    row_pair: tuple[Float64Array, Float64Array],
    reason_count: int,
) -> int:
    """Append the reasons, the baseline and the remainder."""
    tokens, table_scores = args.tokens, args.table_scores[row]
    selected = args.selected_tables[:reason_count]
    selected = selected[: _select_tables(table_scores, selected)]
    count = append_literal(tokens, count, grammar.REASONS)
    prefix = grammar.FIRST_REASON
    for is_supporting in (True, False):
        for table_index in selected:
            if (table_scores[table_index] > 0) == is_supporting:
                count = append_literal(tokens, count, prefix)
                count = _append_conditions(args, count, row, table_index, -1, row_pair)
                count = append_token(tokens, count, grammar.FEATURES_KIND, table_index)
                count = append_number(tokens, count, table_scores[table_index], grammar.DECIMALS)
                prefix = grammar.NEXT_REASON
    for table_index in selected:
        table_scores[table_index] = 0.0
    prefix = grammar.BASELINE_AFTER_REASON if len(selected) else grammar.BASELINE
    count = grammar.append_member(tokens, count, prefix, table_scores[0])
    return grammar.append_member(tokens, count, grammar.REMAINDER, table_scores[1:].sum())


@kernel
def pack_explain_args(args: AdditiveExplainArgs) -> KernelArgs[AdditiveExplainArgs]:
    """Pack `args` without copying its arrays. `AdditiveExplainArgs` gives their shapes."""
    return KernelArgs(args)


@kernel
def explain_predictions(
    packed_args: KernelArgs[AdditiveExplainArgs],
    rows: Float64Array,
    original_rows: Float64Array,
    predictions: AnyArray,
    probabilities: Float64Array,
    reason_count: int,
    min_support: int,
) -> int:
    """Write the tokens of a JSON line for each row, and return their number.

    `rows` is (row_count, feature_count), and is `original_rows` after imputation. `probabilities`
    may have no columns. A rule with less than `min_support` is withheld.
    """
    args = packed_args.items
    block_rows = len(args.offsets)
    count = 0
    for first_row in range(0, len(rows), block_rows):
        row_count = min(block_rows, len(rows) - first_row)
        fuzzify_block(args.axis_layout, rows, first_row, row_count, args.memberships)
        for block_row in range(row_count):
            row = first_row + block_row
            best_class = max(predictions[row]["class_index"], 0)
            _set_classes(args, block_row, best_class, probabilities[row])
        _score_block(args, row_count)
        for block_row in range(row_count):
            row = first_row + block_row
            class_index, row_pair = predictions[row]["class_index"], (rows[row], original_rows[row])
            suffix = grammar.NO_RULE
            if class_index >= 0:
                count = _append_rule(args, count, block_row, row_pair, class_index, min_support)
                suffix = grammar.END if reason_count else grammar.END_OF_RULE
                if reason_count:
                    count = _append_reasons(args, count, block_row, row_pair, reason_count)
            count = append_literal(args.tokens, count, suffix)
    return count
