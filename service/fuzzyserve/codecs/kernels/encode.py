"""Assembles the NDJSON lines of a batch response from fragments that a JSON library encoded."""

import numpy as np

from fuzzyserve.codecs.kernels.decode import (
    LINE_BLANK,
    LINE_PARSED,
    SPAN_END,
    SPAN_START,
    SPAN_STATE,
)
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import copy_bytes
from ruleengine.utils.typing import AnyArray, Int64Array, UInt8Array

# The first fragments. They are followed by one for `NO_CLASS`, and then one for each class.
FIXED_FRAGMENTS = [b"{", b'{"id":', b",", b',"covered":false}\n', b',"covered":true}\n']
_OPEN_INDEX, _OPEN_WITH_ID_INDEX, _SEPARATOR_INDEX, FIRST_SUFFIX_INDEX = range(4)
_NO_CLASS_INDEX = len(FIXED_FRAGMENTS)
_COMMA = ord(",")


@inline
def _append_bytes(output: UInt8Array, size: int, source: bytes, start: int, end: int) -> int:
    """Copy `source[start:end]` to `output` at offset `size`, and return the new size."""
    copy_bytes(output, size, source, start, end - start)
    return size + end - start


@kernel
def encode_response_lines(
    fragments: bytes,
    offsets: Int64Array,
    suffix_indices: Int64Array,
    text: bytes,
    spans: Int64Array,
    predictions: AnyArray,
    confidences: bytes,
    decisions: bytes,
    decision_offsets: Int64Array,
    outcomes: Int64Array,
) -> UInt8Array:
    """Return the response as a new (byte_count,) array.

    A `LINE_PARSED` line gives its prediction, a `LINE_UNPARSED` line gives its span of `text`, and
    a blank line gives nothing. `offsets` is (fragment_count + 1,) and delimits `fragments`.
    `suffix_indices` is (line_count,) and selects each line's last fragment. `spans` is
    (line_count, SPAN_COLUMN_COUNT), and `predictions` is (line_count,). `confidences` is a JSON
    array with one number for every line. `outcomes` is (line_count,), or empty without a policy,
    and selects each line's fragment of `decisions`, which `decision_offsets` delimits.
    """
    capacity = len(confidences)
    for line_index in range(len(spans)):
        if spans[line_index, SPAN_STATE] != LINE_BLANK:
            capacity += spans[line_index, SPAN_END] - spans[line_index, SPAN_START]
        if spans[line_index, SPAN_STATE] == LINE_PARSED:
            class_fragment = _NO_CLASS_INDEX + 1 + predictions[line_index]["class_index"]
            suffix_index = suffix_indices[line_index]
            capacity += offsets[_NO_CLASS_INDEX]  # an upper bound for the fixed fragments
            capacity += offsets[class_fragment + 1] - offsets[class_fragment]
            capacity += offsets[suffix_index + 1] - offsets[suffix_index]
            if len(outcomes):
                outcome = outcomes[line_index]
                capacity += decision_offsets[outcome + 1] - decision_offsets[outcome]
    output = np.empty(capacity, np.uint8)
    size = 0
    number_end = 0
    for line_index in range(len(spans)):
        number_start = number_end = number_end + 1
        while number_end < len(confidences) - 1 and confidences[number_end] != _COMMA:
            number_end += 1
        state = spans[line_index, SPAN_STATE]
        start, end = spans[line_index, SPAN_START], spans[line_index, SPAN_END]
        if state == LINE_BLANK:
            continue
        if state != LINE_PARSED:
            size = _append_bytes(output, size, text, start, end)
            continue
        if start == end:
            size = _append_bytes(
                output, size, fragments, offsets[_OPEN_INDEX], offsets[_OPEN_INDEX + 1]
            )
        else:
            size = _append_bytes(
                output,
                size,
                fragments,
                offsets[_OPEN_WITH_ID_INDEX],
                offsets[_OPEN_WITH_ID_INDEX + 1],
            )
            size = _append_bytes(output, size, text, start, end)
            size = _append_bytes(
                output, size, fragments, offsets[_SEPARATOR_INDEX], offsets[_SEPARATOR_INDEX + 1]
            )
        class_fragment = _NO_CLASS_INDEX + 1 + predictions[line_index]["class_index"]
        suffix_index = suffix_indices[line_index]
        size = _append_bytes(
            output, size, fragments, offsets[class_fragment], offsets[class_fragment + 1]
        )
        size = _append_bytes(output, size, confidences, number_start, number_end)
        if len(outcomes):
            outcome = outcomes[line_index]
            size = _append_bytes(
                output, size, decisions, decision_offsets[outcome], decision_offsets[outcome + 1]
            )
        size = _append_bytes(
            output, size, fragments, offsets[suffix_index], offsets[suffix_index + 1]
        )
    return output[:size]
