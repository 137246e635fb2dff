"""Extracts the data that explains predictions: the winning rules, and how they match the rows."""

import sys

import numpy as np

from ruleengine.jit.compile import KernelArgs, kernel
from ruleengine.jit.intrinsics import bits_to_float
from ruleengine.rules.kernels.layout import AntecedentLayout, encode_antecedents, get_term
from ruleengine.rules.kernels.membership import compute_term_degree
from ruleengine.rules.kernels.search_tree import WEIGHT_BITS
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, LOG2_SCALE, compute_total_sum
from ruleengine.utils.typing import AnyArray, Float64Array, Int32Array, Int64Array, UInt8Array

# Columns of the details from `extract_rule_details`.
RULE_CLASS, RULE_WEIGHT, RULE_SUPPORT, RULE_EXAMPLE_COUNT, RULE_LOG2_SCALE = range(5)

_MIN_FIRING_STRENGTH = sys.float_info.min  # reported if a firing rule's strength underflows

# The layout, and whether the t-norm is the minimum.
type ExplainArgs = KernelArgs[tuple[AntecedentLayout, bool]]


@kernel
def pack_explain_args(layout: AntecedentLayout, use_minimum: bool) -> ExplainArgs:
    """Pack the first argument of `extract_rule_details` and `match_rules`."""
    return KernelArgs((layout, use_minimum))


@kernel
def extract_rule_details(
    args: ExplainArgs,
    rules: Int64Array,
    rule_stats: Float64Array,
    consequents: Int32Array,
    rule_indices: Int64Array,
) -> tuple[UInt8Array, Int64Array, Int64Array, Float64Array]:
    """Return the codes, code offsets, terms and details of the rules at `rule_indices`.

    `rules` is (rule_count, word_count + 2), `rule_stats` is (rule_count, FIRST_SUM + class_count),
    `consequents` is (rule_count,) and `rule_indices` is (selected_count,). The results are
    (byte_count,), (selected_count + 1,), (selected_count, feature_count) and (selected_count, 5).
    """
    fields = args.items[0].fields
    selected_rules = np.empty((len(rule_indices), rules.shape[1]), np.int64)
    details = np.empty((len(rule_indices), 5))
    terms = np.empty((len(rule_indices), len(fields)), np.int64)
    for output_index, rule_index in enumerate(rule_indices):
        for column in range(rules.shape[1]):
            selected_rules[output_index, column] = rules[rule_index, column]
        for feature_index, field in enumerate(fields):
            terms[output_index, feature_index] = get_term(rules, rule_index, field)
        log2_scale = rule_stats[rule_index, LOG2_SCALE]
        details[output_index, RULE_CLASS] = consequents[rule_index]
        details[output_index, RULE_WEIGHT] = bits_to_float(rules[rule_index, WEIGHT_BITS])
        details[output_index, RULE_SUPPORT] = compute_total_sum(rule_stats, rule_index) * np.exp2(
            log2_scale
        )
        details[output_index, RULE_EXAMPLE_COUNT] = rule_stats[rule_index, EXAMPLE_COUNT]
        details[output_index, RULE_LOG2_SCALE] = log2_scale
    codes, offsets = encode_antecedents(fields, selected_rules)
    return codes, offsets, terms, details


@kernel
def match_rules(
    args: ExplainArgs,
    rules: Int64Array,
    rule_indices: Int64Array,
    predictions: AnyArray,
    rows: Float64Array,
) -> tuple[Float64Array, Int64Array]:
    """Return the firing strength of each row's rule, and the conditions that have degree 0.

    `rules` is (rule_count, word_count + 2), `rule_indices` and `predictions` are (row_count,), and
    `rows` is (row_count, feature_count). The strengths are (row_count,), with 0 for an uncovered
    row. The conditions are (failure_count, 2): pairs of a row index and a feature index.
    """
    layout, use_minimum = args.items
    strengths = np.zeros(len(rows))
    failures = np.empty((rows.size, 2), np.int64)
    failure_count = 0
    for row_index in range(len(rows)):
        strength = 1.0
        if predictions[row_index]["entry_index"] >= 0:
            for feature_index in range(rows.shape[1]):
                field = layout.fields[feature_index]
                term = get_term(rules, rule_indices[row_index], field)
                degree = compute_term_degree(layout, field, term, rows[row_index, feature_index])
                strength = min(strength, degree) if use_minimum else strength * degree
                if degree == 0.0:
                    failures[failure_count, 0] = row_index
                    failures[failure_count, 1] = feature_index
                    failure_count += 1
        if predictions[row_index]["covered"]:
            strengths[row_index] = max(strength, _MIN_FIRING_STRENGTH)
    return strengths, failures[:failure_count]
