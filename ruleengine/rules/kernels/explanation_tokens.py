"""Writes the JSON tokens that explain a prediction by a learned rule."""

import numpy as np

from ruleengine.core.kernels.json_tokens import (
    FIRST_CUSTOM_KIND,
    HEX_KIND,
    MAX_DECIMALS,
    append_literal,
    append_number,
    append_token,
    round_to_digits,
)
from ruleengine.jit.compile import inline, kernel
from ruleengine.rules.kernels.competitors import (
    CONTRIBUTION_DECIMALS,
    CRISP_MARKER,
    KEY_FIELD_BITS,
    rank_reasons,
)
from ruleengine.rules.kernels.explain import (
    RULE_CLASS,
    RULE_EXAMPLE_COUNT,
    RULE_SUPPORT,
    RULE_WEIGHT,
    ExplainArgs,
    extract_rule_details,
    match_rules,
)
from ruleengine.rules.kernels.layout import ANY
from ruleengine.rules.kernels.mismatch import CandidateArgs
from ruleengine.rules.kernels.separation import compute_separations
from ruleengine.utils.typing import (
    AnyArray,
    BoolArray,
    Float64Array,
    Int32Array,
    Int64Array,
    UInt8Array,
)

DISPLAY_DIGITS = 12  # the significant digits of a rule's numbers
TERM_BITS = 32  # a token's value can be a feature index, followed by a term of this many bits
# Upper bounds on the tokens of a row.
MAX_FIXED_TOKENS = 30
MAX_FEATURE_TOKENS = 6
MAX_REASON_TOKENS = 3

PLACEHOLDER_TEXT = b"\0"  # stands for the line of a row that is skipped; JSON cannot contain it
LITERALS = {
    (_PLACEHOLDER := 0): PLACEHOLDER_TEXT,
    (_RULE_ID := 1): b'{"rule":{"id":"',
    (_QUOTE := 2): b'"',
    (_NO_RULE_ID := 3): b'{"rule":{"id":null',
    (_MATCHING := 4): b',"matching":',
    (_SUPPORT := 5): b',"support":',
    (_WITHHELD := 6): b',"withheld":true',
    (_END_OF_RULE := 7): b"}}\n",
    (_REASONS := 8): b'},"reasons":[',
    (_NEXT_REASON := 9): b"},",
    (_END := 10): b"]}\n",
    (_END_AFTER_REASON := 11): b"}]}\n",
    (_FAILED := 12): b',"failed":["',
    (_ASSUMED := 13): b',"assumed":["',
    (_UNKNOWN := 14): b',"unknown":["',
    (_NEXT_ITEM := 15): b'","',
    (_END_OF_LIST := 16): b'"]',
}

# The comments give a token's value, and its text.
BYTE_KIND = FIRST_CUSTOM_KIND  # a byte: its two hexadecimal digits
RULE_TEXT_KIND = BYTE_KIND + 1  # whether the rule has conditions: the text before them
CONSEQUENT_KIND = RULE_TEXT_KIND + 1  # a class: from the last condition to the weight
REASON_KIND = CONSEQUENT_KIND + 1  # a condition key: the reason, up to its contribution
WITHHELD_REASON_KIND = REASON_KIND + 1  # a feature and a term: the same, without numbers
NAME_KIND = WITHHELD_REASON_KIND + 1  # a feature: its name
# A feature and a term: the condition. The kind adds a redaction level and any of the two flags.
FIRST_CONDITION_KIND = NAME_KIND + 1
UNREDACTED, REDACTED, WITHHELD = range(3)
UNMET_FLAG, CONJUNCTION_FLAG = 4, 8

# The flags of a row's feature, each for the list of the same name.
_FAILED_FLAG, _ASSUMED_FLAG, _UNKNOWN_FLAG = 1, 2, 4

# The range of `round_to_digits`.
_MIN_NUMBER, _MAX_NUMBER = 10.0 ** (DISPLAY_DIGITS - 1 - MAX_DECIMALS), 10.0**DISPLAY_DIGITS


@inline
def _append_rule_id(tokens: Int64Array, count: int, code: UInt8Array) -> int:
    count = append_literal(tokens, count, _RULE_ID)
    word_end = len(code) - len(code) % 8
    for start in range(0, word_end, 8):
        word = 0
        for index in range(start, start + 8):
            word = word << 8 | code[index]
        count = append_token(tokens, count, HEX_KIND, word)
    for index in range(word_end, len(code)):
        count = append_token(tokens, count, BYTE_KIND, code[index])
    return append_literal(tokens, count, _QUOTE)


@inline
def _flag_substitutions(
    flags: UInt8Array, terms: Int64Array, row: Float64Array, observed_row: Float64Array
) -> int:
    """Complete the `flags` of one row, and return their union."""
    all_flags = 0
    for index in range(len(flags)):
        if terms[index] != ANY and row[index] != observed_row[index] and not np.isnan(row[index]):
            flags[index] = flags[index] or _ASSUMED_FLAG
            flags[index] |= _UNKNOWN_FLAG * np.isnan(observed_row[index])
        all_flags |= flags[index]
    return all_flags


@inline
def _append_conditions(
    tokens: Int64Array, start: int, terms: Int64Array, flags: UInt8Array, level: int
) -> int:
    count = start + 1
    for index in range(len(terms)):
        if terms[index] != ANY and not flags[index] & _ASSUMED_FLAG:
            kind = FIRST_CONDITION_KIND + level + CONJUNCTION_FLAG * (count > start + 1)
            kind += UNMET_FLAG if flags[index] & _FAILED_FLAG else 0
            count = append_token(tokens, count, kind, index << TERM_BITS | terms[index])
    append_token(tokens, start, RULE_TEXT_KIND, int(count > start + 1))
    return count


@inline
def _append_flagged_lists(
    tokens: Int64Array, count: int, terms: Int64Array, flags: UInt8Array, level: int
) -> int:
    for flag, prefix in (
        (_FAILED_FLAG, _FAILED),
        (_ASSUMED_FLAG, _ASSUMED),
        (_UNKNOWN_FLAG, _UNKNOWN),
    ):
        start = count
        for index in range(len(terms)):
            if flags[index] & flag:
                count = append_literal(tokens, count, _NEXT_ITEM if count > start else prefix)
                kind, value = NAME_KIND, index
                if flag != _UNKNOWN_FLAG:
                    kind = FIRST_CONDITION_KIND + level + UNMET_FLAG
                    value = index << TERM_BITS | terms[index]
                count = append_token(tokens, count, kind, value)
        if count > start:
            count = append_literal(tokens, count, _END_OF_LIST)
    return count


@inline
def _append_rounded(tokens: Int64Array, count: int, value: float, is_withheld: bool) -> int:
    value, decimals = round_to_digits(value, DISPLAY_DIGITS)
    if is_withheld:
        value, decimals = round_to_digits(value, 1)
    return append_number(tokens, count, value, decimals)


@inline
def _has_plain_numbers(details: Float64Array, strength: float) -> bool:
    """Return whether a rule is learned, and `round_to_digits` accepts its numbers."""
    is_plain = bool(details[RULE_EXAMPLE_COUNT] != 0)
    for number in (strength or 1.0, details[RULE_WEIGHT], details[RULE_SUPPORT]):  # 0 is plain too
        is_plain &= _MIN_NUMBER <= number < _MAX_NUMBER
    return is_plain


@inline
def _append_rule(
    tokens: Int64Array,
    count: int,
    code: UInt8Array,
    terms: Int64Array,
    flags: UInt8Array,
    details: Float64Array,
    strength: float,
    level: int,
) -> int:
    """Append the rule without its lists and its closing brace."""
    is_withheld = level == WITHHELD
    if is_withheld:
        count = append_literal(tokens, count, _NO_RULE_ID)
    else:
        count = _append_rule_id(tokens, count, code)
    count = _append_conditions(tokens, count, terms, flags, level)
    count = append_token(tokens, count, CONSEQUENT_KIND, int(details[RULE_CLASS]))
    count = _append_rounded(tokens, count, details[RULE_WEIGHT], False)
    count = append_literal(tokens, count, _MATCHING)
    count = _append_rounded(tokens, count, strength, is_withheld)
    count = append_literal(tokens, count, _SUPPORT)
    count = _append_rounded(tokens, count, details[RULE_SUPPORT], False)
    return append_literal(tokens, count, _WITHHELD) if is_withheld else count


@inline
def _append_reasons(
    tokens: Int64Array,
    count: int,
    keys: Int64Array,
    contributions: Float64Array,
    terms: Int64Array,
    flags: UInt8Array,
    is_withheld: bool,
) -> int:
    count = append_literal(tokens, count, _REASONS)
    for index in range(len(keys)):
        if index:
            count = append_literal(tokens, count, _NEXT_REASON)
        kind, value, contribution = REASON_KIND, keys[index], contributions[index]
        if is_withheld:
            contribution, _ = round_to_digits(contribution, 1)
            feature_index = value >> 2 * KEY_FIELD_BITS
            is_range = (value >> KEY_FIELD_BITS & CRISP_MARKER) != CRISP_MARKER
            if is_range and terms[feature_index] != ANY and not flags[feature_index] & _FAILED_FLAG:
                kind = WITHHELD_REASON_KIND
                value = feature_index << TERM_BITS | terms[feature_index]
        count = append_token(tokens, count, kind, value)
        count = append_number(tokens, count, contribution, CONTRIBUTION_DECIMALS)
    return append_literal(tokens, count, _END_AFTER_REASON if len(keys) else _END)


@kernel
def write_explanation_tokens(
    args: ExplainArgs,
    tokens: Int64Array,
    candidate_args: CandidateArgs,
    rules: Int64Array,
    rule_stats: Float64Array,
    consequents: Int32Array,
    rule_indices: Int64Array,
    predictions: AnyArray,
    rows: Float64Array,
    observed_rows: Float64Array,
    is_skipped: BoolArray,
    reason_count: int,
    min_example_count: int,
) -> int:
    """Write the tokens of a JSON line for each row, and return their number.

    `extract_rule_details` and `compute_separations` give the shapes. A row that this cannot
    describe gets a placeholder, and is marked in the output `is_skipped`, (row_count,). Unless
    `min_example_count` is 0, rules are redacted, and those with fewer examples are withheld.
    """
    strengths, failures = match_rules(args, rules, rule_indices, predictions, rows)
    flags = np.zeros(rows.shape, np.uint8)
    for index in range(len(failures)):
        flags[failures[index, 0], failures[index, 1]] = _FAILED_FLAG
    rule_rows = np.empty(len(rows), np.int64)  # each row's index in the details
    selected_rules = np.empty(len(rows), np.int64)
    rule_count = 0
    for row in range(len(rows)):
        is_skipped[row] = predictions[row]["entry_index"] < 0
        rule_rows[row], selected_rules[rule_count] = rule_count, rule_indices[row]
        rule_count += not is_skipped[row]
    codes, offsets, terms, details = extract_rule_details(
        args, rules, rule_stats, consequents, selected_rules[:rule_count]
    )
    predictions = predictions.copy()
    for row in range(len(rows)):
        if not is_skipped[row]:
            is_skipped[row] = not _has_plain_numbers(details[rule_rows[row]], strengths[row])
        if is_skipped[row] or not reason_count:
            predictions[row]["entry_index"] = -1  # saves the search for its competitors
    separations, condition_keys = compute_separations(
        candidate_args, rows, observed_rows, rules, rule_indices, predictions, failures
    )
    keys, contributions, starts = rank_reasons(separations, condition_keys, max(reason_count, 1))

    count = 0
    for row in range(len(rows)):
        if is_skipped[row]:
            count = append_literal(tokens, count, _PLACEHOLDER)
            continue
        rule = rule_rows[row]
        is_withheld = details[rule, RULE_EXAMPLE_COUNT] < min_example_count
        level = WITHHELD if is_withheld else REDACTED if min_example_count else UNREDACTED
        code = codes[offsets[rule] : offsets[rule + 1]]
        rule_terms, row_flags = terms[rule], flags[row]
        all_flags = _flag_substitutions(row_flags, rule_terms, rows[row], observed_rows[row])
        count = _append_rule(
            tokens, count, code, rule_terms, row_flags, details[rule], strengths[row], level
        )
        if all_flags:
            count = _append_flagged_lists(tokens, count, rule_terms, row_flags, level)
        if reason_count:
            reasons = slice(starts[row], starts[row + 1])
            count = _append_reasons(
                tokens,
                count,
                keys[reasons],
                contributions[reasons],
                rule_terms,
                row_flags,
                is_withheld,
            )
        else:
            count = append_literal(tokens, count, _END_OF_RULE)
    return count
