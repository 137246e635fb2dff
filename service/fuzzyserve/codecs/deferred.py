"""Converts the dates and the numbers with units that the JSON kernel has only located.

The library's parsers convert them, so that no interface has a parser of its own.
"""

from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np

from fuzzyserve.codecs.kernels.decode import (
    LINE_PARSED,
    LINE_UNPARSED,
    SPAN_END,
    SPAN_START,
    SPAN_STATE,
    TOKEN_LENGTH_LIMIT,
)
from ruleengine.core.features import Feature
from ruleengine.core.manifest import Manifest
from ruleengine.preprocessing.conversion import parse_input_columns
from ruleengine.utils.typing import Float64Array, Int64Array

_NEWLINE = ord("\n")


class DeferredInput(NamedTuple):
    """The features that read one input. The kernel writes its location to the last one's column."""

    feature_indices: list[int]
    features: list[Feature]


def find_deferred_inputs(manifest: Manifest) -> list[DeferredInput]:
    features, get_input_name = manifest.features, manifest.source_names.__getitem__
    indices = [index for index, feature in enumerate(features) if feature.unit or feature.date]
    groups = [
        list(group) for _, group in groupby(sorted(indices, key=get_input_name), get_input_name)
    ]
    return [DeferredInput(group, [features[index] for index in group]) for group in groups]


def try_convert_row(inputs: list[DeferredInput], text: bytes, row_buffer: Float64Array) -> bool:
    """Convert the one row of `row_buffer` in place. Return false if a value is invalid."""
    for feature_indices, features in inputs:
        start, length = divmod(int(row_buffer[0, feature_indices[-1]]), TOKEN_LENGTH_LIMIT)
        try:
            value = msgspec.json.decode(text[start : start + length])
            for feature_index, feature in zip(feature_indices, features, strict=True):
                row_buffer[0, feature_index] = feature.encode_input(value)
        except ValueError:
            return False
    return True


def convert_lines(
    inputs: list[DeferredInput], text: bytes, rows: Float64Array, spans: Int64Array
) -> None:
    """Convert `rows` in place, and mark each line with an invalid value as unparsed."""
    if not inputs:
        return
    line_indices = np.flatnonzero(spans[:, SPAN_STATE] == LINE_PARSED)
    is_invalid = np.zeros(len(line_indices), np.bool_)
    for feature_indices, features in inputs:
        locations = rows[line_indices, feature_indices[-1]].astype(np.int64)
        starts, lengths = np.divmod(locations, TOKEN_LENGTH_LIMIT)
        ranges = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        values = msgspec.json.decode(
            b"[%b]" % b",".join([text[start:end] for start, end in ranges])
        )
        results = parse_input_columns(features, [np.array(values, object)] * len(features))
        for feature_index, parsed in zip(feature_indices, results, strict=True):
            rows[line_indices, feature_index] = parsed.values
            is_invalid |= parsed.is_invalid
    if is_invalid.any():
        invalid_lines = line_indices[is_invalid]
        line_ends = np.append(np.flatnonzero(np.frombuffer(text, np.uint8) == _NEWLINE), len(text))
        spans[invalid_lines, SPAN_STATE] = LINE_UNPARSED
        spans[invalid_lines, SPAN_START] = np.append(0, line_ends + 1)[invalid_lines]
        spans[invalid_lines, SPAN_END] = line_ends[invalid_lines]
