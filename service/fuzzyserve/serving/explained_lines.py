"""Assembles the NDJSON response to an explained batch, with no Python object for a line."""

import numpy as np
from msgspec.json import encode

from fuzzyserve.codecs.json import DecodedLines
from fuzzyserve.codecs.kernels.decode import (
    LINE_BLANK,
    LINE_PARSED,
    SPAN_END,
    SPAN_START,
    SPAN_STATE,
)
from fuzzyserve.serving.classified_rows import ClassifiedRows
from fuzzyserve.serving.response_codecs import CodecCache
from ruleengine.core.json_writer import SpanTable
from ruleengine.core.predictions import NO_CLASS
from ruleengine.utils.typing import Int64Array

_COVERED_FRAGMENTS = [b',"covered":%b,"probabilities":{' % flag for flag in (b"false", b"true")]


def _add_separated_items(table: SpanTable, text: bytes, separator: bytes, trim: int) -> Int64Array:
    """Add the items that `separator` terminates, without `trim` bytes on each side."""
    ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(separator))
    return table.add_spans(text, np.append(0, ends[:-1] + 1) + trim, ends - trim)


def _list_input_flags(
    codecs: CodecCache, classified: ClassifiedRows
) -> tuple[list[bytes], Int64Array]:
    """Return the fragments with `novel` and `imputed`, and the index of each row's."""
    rows, batch, _, _ = classified
    is_novel, is_imputed = batch.predictions["novel"], batch.predictions["imputed"]
    flagged = np.flatnonzero(is_novel | is_imputed)
    novel_masks, imputed_masks = (
        np.where(flags[flagged], masks.view(f"V{rows.shape[1]}").ravel().astype(object), b"")
        for flags, masks in (
            (is_novel, batch.novel_mask[flagged]),
            (is_imputed, codecs.formatter.find_imputed(rows[flagged])),
        )
    )
    indices = np.zeros(len(rows), np.int64)
    indices[flagged] = np.arange(1, len(flagged) + 1)
    return [b"", *map(codecs.encode_input_flags, novel_masks, imputed_masks, strict=True)], indices


def encode_explained_lines(
    codecs: CodecCache, lines: DecodedLines, classified: ClassifiedRows, explanations: bytes
) -> memoryview:
    """`explanations` is from `Model.encode_explanations`. An invalid line's span is its error."""
    _, batch, policy, outcomes = classified
    states, starts, ends = lines.spans[:, [SPAN_STATE, SPAN_START, SPAN_END]].T
    class_indices = np.maximum(batch.predictions["class_index"], NO_CLASS)
    is_parsed, has_id = states == LINE_PARSED, ends > starts
    table = SpanTable()
    empty, brace, id_prefix, comma, probabilities_end, line_end = table.add_fragments(
        [b"", b"{", b'{"id":', b",", b"}", b"}\n"]
    )
    line_spans = table.add_spans(lines.text, starts, ends)
    # The last number is the confidence without a class. A model may have no classes.
    numbers = encode([*batch.probabilities.ravel().tolist(), 0.0])[1:-1] + b","
    number_spans = _add_separated_items(table, numbers, b",", 0)
    probabilities, zero = number_spans[:-1].reshape(batch.probabilities.shape), number_spans[-1]
    keys = table.add_fragments(codecs.probability_keys)
    confidences = np.c_[probabilities, np.full(len(states), zero)]  # NO_CLASS is -1
    flag_fragments, flag_indices = _list_input_flags(codecs, classified)
    decisions = empty
    if policy:
        offsets = policy.line_fragment_offsets
        spans = table.add_spans(policy.line_fragments, offsets[:-1], offsets[1:])
        decisions = spans.take(outcomes, mode="clip")
    prefix = [
        np.where(has_id, id_prefix, brace),
        line_spans,
        np.where(has_id, comma, empty),
        table.add_fragments(codecs.class_prefixes)[class_indices + 1],
        confidences[np.arange(len(states)), class_indices],
        table.add_fragments(_COVERED_FRAGMENTS)[batch.predictions["covered"].view(np.uint8)],
    ]
    suffix = [
        probabilities_end,
        table.add_fragments(flag_fragments)[flag_indices],
        comma,
        _add_separated_items(table, explanations, b"\n", 1),
        decisions,
        line_end,
    ]
    span_indices = np.empty((len(states), len(prefix) + 2 * len(keys) + len(suffix)), np.int64)
    for column, indices in (*enumerate(prefix), *enumerate(suffix, -len(suffix))):
        span_indices[:, column] = indices
    members = span_indices[:, len(prefix) : -len(suffix)]
    members[:, ::2], members[:, 1::2] = keys, probabilities
    span_indices[~is_parsed] = empty
    span_indices[:, 1] = np.where(states == LINE_BLANK, empty, line_spans)
    return table.concatenate_spans(span_indices.ravel())
