"""Generates each example's best-matching antecedent under strong partitions, column by column."""

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.rules.kernels.layout import (
    FIRST_TERM,
    MISSING,
    PEAK,
    AntecedentLayout,
    find_category_term,
)
from ruleengine.rules.kernels.membership import RESCALE_BITS, RESCALE_FACTOR
from ruleengine.rules.kernels.statistics import add_to_class_sum
from ruleengine.utils.typing import Float64Array, Int64Array

_BLOCK_SIZE = 512  # rows; small enough for the scratch arrays to stay in the CPU cache


@inline
def _find_best_labels(
    peaks: Float64Array, values: Float64Array, terms: Int64Array, degrees: Float64Array
) -> None:
    """Write each value's best label to `terms` and its degree to `degrees`, without branches."""
    for row_index in range(len(values)):
        terms[row_index] = 0
    for label_index in range(1, len(peaks) - 1):
        peak = peaks[label_index]
        for row_index in range(len(values)):
            terms[row_index] += values[row_index] >= peak
    for row_index in range(len(values)):
        value = values[row_index]
        lower_index = np.uint64(terms[row_index])
        lower_peak = peaks[lower_index]
        upper_peak = peaks[lower_index + np.uint64(len(peaks) > 1)]
        lower_distance, upper_distance = value - lower_peak, upper_peak - value
        degree = max(lower_distance, upper_distance) / (upper_peak - lower_peak)
        degrees[row_index] = degree if degree < 1.0 else 1.0  # NaN also becomes 1
        is_upper_best = (lower_distance > upper_distance) & (upper_peak > lower_peak)
        terms[row_index] += FIRST_TERM + is_upper_best


@kernel
def generate_antecedents(
    layout: AntecedentLayout,
    columns: Float64Array,
    first_row: int,
    use_minimum: bool,
    antecedents: Int64Array,
    strengths: Float64Array,
    log2_scales: Int64Array,
) -> None:
    """Write the antecedent of each row's best labels, and its firing strength, from `first_row` on.

    `columns` is (feature_count, at least first_row + row_count). The outputs, written in place, are
    `antecedents`, (row_count, word_count), and `strengths` and `log2_scales`, both (row_count,).
    The firing strength is `strengths * 2**log2_scales`. A tie goes to the lower label.
    """
    peaks = layout.knots[:, PEAK].copy()
    terms = np.empty(_BLOCK_SIZE, np.int64)
    degrees = np.empty(_BLOCK_SIZE)
    block_words = np.empty((antecedents.shape[1], _BLOCK_SIZE), np.int64)
    for start in range(0, len(antecedents), _BLOCK_SIZE):
        block_strengths = strengths[start : start + _BLOCK_SIZE]
        block_scales = log2_scales[start : start + _BLOCK_SIZE]
        row_count = len(block_strengths)
        block_strengths[:] = 1.0
        block_scales[:] = 0
        block_words[:] = 0
        for feature_index, field in enumerate(layout.fields):
            values = columns[feature_index, first_row + start : first_row + start + row_count]
            words, shift = block_words[field["word"]], field["shift"]
            first_knot, knot_count = field["start"], field["count"]
            if field["is_continuous"]:
                feature_peaks = peaks[first_knot : first_knot + knot_count]
                _find_best_labels(feature_peaks, values, terms, degrees)
                for offset in range(row_count):
                    strength, degree = block_strengths[offset], degrees[offset]
                    block_strengths[offset] = (
                        min(strength, degree) if use_minimum else strength * degree
                    )
            else:
                for offset in range(row_count):
                    terms[offset] = find_category_term(layout, field, values[offset])
            for offset in range(row_count):
                is_present = values[offset] == values[offset]  # false for NaN
                words[offset] |= (terms[offset] if is_present else MISSING) << shift
            # Each degree is at least 0.5, so rescaling every RESCALE_BITS features is enough.
            if (feature_index + 1) % RESCALE_BITS == 0:
                for offset in range(row_count):
                    if block_strengths[offset] * RESCALE_FACTOR < 1.0:
                        block_strengths[offset] *= RESCALE_FACTOR
                        block_scales[offset] -= RESCALE_BITS
        for offset in range(row_count):
            for word_index in range(antecedents.shape[1]):
                antecedents[start + offset, word_index] = block_words[word_index, offset]


@kernel
def accumulate_own_cell_sums(
    rule_indices: Int64Array,
    class_indices: Int64Array,
    weights: Float64Array,
    log2_scales: Int64Array,
    rule_stats: Float64Array,
) -> None:
    """Add each example's `weights * 2**log2_scales` to the class sum of its rule, in place.

    `rule_stats` is (rule_count, FIRST_SUM + class_count). The other arrays are (row_count,).
    """
    for row_index, rule_index in enumerate(rule_indices):
        class_index = class_indices[row_index]
        add_to_class_sum(
            rule_stats, rule_index, class_index, weights[row_index], log2_scales[row_index]
        )
