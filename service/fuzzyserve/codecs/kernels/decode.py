"""Decodes examples of the form {"id": scalar, "features": object, array or bit string}.

Each `_read_*` function returns the offset after what it has read, or `NEEDS_FALLBACK`.
"""

from typing import NamedTuple

import numpy as np

from fuzzyserve.codecs.kernels.tokenize import (
    NEEDS_FALLBACK,
    NEWLINE,
    NULL_START,
    PADDING,
    QUOTE,
    get_byte,
    hash_normalized_string,
    read_null,
    read_number,
    read_string_or_bool,
    skip_scalar,
    skip_whitespace,
)
from ruleengine.core.features import UNSEEN_CATEGORY
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.intrinsics import float_to_bits
from ruleengine.utils.typing import Float64Array, Int64Array, UInt8Array

# A token is hashed with its context: the feature index for a category, or one of these for a key.
TOP_LEVEL_CONTEXT, FEATURE_NAME_CONTEXT = -1, -2
FEATURES_KEY, ID_KEY, WEIGHT_KEY = range(3)

# Bit flags for the JSON types that a feature accepts.
ACCEPTS_NUMBER, ACCEPTS_STRING, ACCEPTS_BOOLEAN = 1, 2, 4
REQUIRES_MATCH = 16  # an unknown token may stand for a category of another type
# For such a feature the row gets its token's offset times TOKEN_LENGTH_LIMIT, plus its length.
DEFERS_VALUE = 8
TOKEN_LENGTH_LIMIT = 1 << 8

# Columns of `spans`. The byte range is that of the id, or of the whole line if it is unparsed.
# SPAN_WEIGHT holds the bits of a float64, which is 1 unless the tables contain WEIGHT_KEY.
SPAN_STATE, SPAN_START, SPAN_END, SPAN_WEIGHT = range(4)
SPAN_COLUMN_COUNT = 4
LINE_PARSED, LINE_BLANK, LINE_UNPARSED = range(3)

LOCATION_SHIFT = 32

UNUSED = -1  # a key or an input that the model does not use
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_COLON, _COMMA, _LOWER_T, _LOWER_F = b":,tf"
_ZERO, _ONE, _QUESTION_MARK = b"01?"
_PADDING_SIZE = len(PADDING)


class DecoderTables(NamedTuple):
    """An open-addressing hash table of a model's keys and categories, and its feature metadata."""

    hashes: Int64Array  # (slot_count,), a power of two; 0 in empty slots
    values: Float64Array  # (slot_count,); a key or category index, UNSEEN_CATEGORY in empty slots
    type_masks: UInt8Array  # (feature_count,); ACCEPTS_* flags
    feature_indices: Int64Array  # (input_count,); the feature index of each input, or UNUSED
    required_count: int  # of the inputs that are not UNUSED
    bit_values: Float64Array  # (feature_count, 2), the encodings of 0 and 1; (0, 2) if not binary


class FieldLocator(NamedTuple):
    """The fields that a policy reads, and where each line has their values."""

    tables: DecoderTables  # in which the fields take the place of features
    field_by_feature: Int64Array  # (feature_count,); the field index of each feature, or UNUSED
    locations: Int64Array  # (line_count, field_count); start << LOCATION_SHIFT | end


# `tables`, `is_ndjson`, `rows`, `spans` and `locator`, as described in `decode_examples`.
type DecodeArgs = tuple[DecoderTables, bool, Float64Array, Int64Array, FieldLocator]


@inline
def find_slot(tables: DecoderTables, token_hash: int) -> int:
    """Return the slot that holds `token_hash`, or the first empty one. Stored hashes are odd."""
    slot_mask = len(tables.hashes) - 1
    slot = (token_hash >> 32) & slot_mask
    while tables.hashes[slot] != token_hash | 1 and tables.hashes[slot] != 0:
        slot = (slot + 1) & slot_mask
    return slot


@kernel
def insert_tokens(
    tables: DecoderTables,
    text: bytes,
    contexts: Int64Array,
    values: Float64Array,
    exact_count: int,
) -> int:
    """Insert the JSON tokens concatenated in `text` into `tables.hashes` and `tables.values`.

    `contexts` and `values` are (token_count,). Tokens from index `exact_count` on are hashed in
    normalized form. `text` must end in `PADDING`. Return the number of slots that were empty. A
    token with the value UNSEEN_CATEGORY is deleted, but keeps its slot until `copy_tokens`.
    """
    offset = new_slot_count = 0
    for token_index in range(len(contexts)):
        start = offset
        context = contexts[token_index]
        offset, token_hash, _ = read_string_or_bool(text, start, context)
        if token_index >= exact_count:
            token_hash, _ = hash_normalized_string(text, start + 1, offset - 1, context)
        slot = find_slot(tables, token_hash)
        new_slot_count += tables.hashes[slot] == 0
        tables.hashes[slot] = token_hash | 1
        tables.values[slot] = values[token_index]
    return new_slot_count


@kernel
def copy_tokens(source: DecoderTables, target: DecoderTables) -> int:
    """Insert the undeleted tokens of `source` into the empty `target`, and count them."""
    token_count = 0
    for source_slot, token_hash in enumerate(source.hashes):
        if source.values[source_slot] != UNSEEN_CATEGORY:
            slot = find_slot(target, token_hash)
            target.hashes[slot], target.values[slot] = token_hash, source.values[source_slot]
            token_count += 1
    return token_count


@inline
def _lookup_token(
    tables: DecoderTables, text: bytes, offset: int, context: int
) -> tuple[int, float]:
    """Return the end offset and value of a token. An unknown one must be unescaped ASCII."""
    offset, token_hash, is_plain_ascii = read_string_or_bool(text, offset, context)
    value = tables.values[find_slot(tables, token_hash)]
    return offset if is_plain_ascii or value != UNSEEN_CATEGORY else NEEDS_FALLBACK, value


@inline
def _read_key(
    tables: DecoderTables, text: bytes, offset: int, context: int, is_ndjson: bool
) -> tuple[int, int]:
    """Return the offset of the key's value, and the key's index or `UNUSED`."""
    if get_byte(text, offset) != QUOTE:
        return NEEDS_FALLBACK, UNUSED
    offset, key_index = _lookup_token(tables, text, offset, context)
    if offset == NEEDS_FALLBACK:
        return NEEDS_FALLBACK, UNUSED
    offset = skip_whitespace(text, offset, is_ndjson)
    if get_byte(text, offset) != _COLON:
        return NEEDS_FALLBACK, UNUSED
    return skip_whitespace(text, offset + 1, is_ndjson), int(key_index)


@inline
def _read_value(
    tables: DecoderTables, text: bytes, offset: int, feature_index: int
) -> tuple[int, float]:
    first_byte = get_byte(text, offset)
    type_mask = tables.type_masks[feature_index]
    if type_mask == DEFERS_VALUE:
        end = skip_scalar(text, offset)
        is_short = end - offset < TOKEN_LENGTH_LIMIT
        return end if is_short else NEEDS_FALLBACK, float(
            offset * TOKEN_LENGTH_LIMIT + end - offset
        )
    if first_byte == NULL_START:
        return read_null(text, offset), np.nan
    if first_byte in (QUOTE, _LOWER_T, _LOWER_F):
        start = offset
        offset, value = _lookup_token(tables, text, start, feature_index)
        if value == UNSEEN_CATEGORY and first_byte == QUOTE and offset != NEEDS_FALLBACK:
            token_hash, has_punctuation = hash_normalized_string(
                text, start + 1, offset - 1, feature_index
            )
            value = tables.values[find_slot(tables, token_hash)]
            offset = NEEDS_FALLBACK if value == UNSEEN_CATEGORY and has_punctuation else offset
        if value == UNSEEN_CATEGORY and type_mask & REQUIRES_MATCH:
            return NEEDS_FALLBACK, value
        type_flag = ACCEPTS_STRING if first_byte == QUOTE else ACCEPTS_BOOLEAN
        return offset if type_mask & type_flag else NEEDS_FALLBACK, value
    offset, value = read_number(text, offset)
    return offset if type_mask & ACCEPTS_NUMBER and not np.isnan(value) else NEEDS_FALLBACK, value


@inline
def _read_bit_string(
    tables: DecoderTables, text: bytes, offset: int, rows: Float64Array, row_index: int
) -> int:
    for feature_index in tables.feature_indices:
        offset += 1
        digit = get_byte(text, offset)
        is_known = (digit == _ZERO) | (digit == _ONE)  # `or` would add an unpredictable branch
        if not is_known and digit != _QUESTION_MARK:
            return NEEDS_FALLBACK
        if feature_index != UNUSED:
            rows[row_index, feature_index] = (
                tables.bit_values[feature_index, digit - _ZERO] if is_known else np.nan
            )
    return offset + 2 if get_byte(text, offset + 1) == QUOTE else NEEDS_FALLBACK


@inline
def _find_field(locator: FieldLocator, text: bytes, key_offset: int, feature_index: int) -> int:
    """Return the field index of an object's key, or `UNUSED`."""
    if feature_index != UNUSED:
        return int(locator.field_by_feature[feature_index])
    return int(_lookup_token(locator.tables, text, key_offset, FEATURE_NAME_CONTEXT)[1])


@inline
def _read_features(
    tables: DecoderTables,
    locator: FieldLocator,
    text: bytes,
    offset: int,
    is_ndjson: bool,
    rows: Float64Array,
    row_index: int,
) -> int:
    field_count = locator.locations.shape[1]
    if get_byte(text, offset) == QUOTE and len(tables.bit_values) and not field_count:
        return _read_bit_string(tables, text, offset, rows, row_index)
    is_object = get_byte(text, offset) == _OPEN_OBJECT
    if not is_object and get_byte(text, offset) != _OPEN_ARRAY:
        return NEEDS_FALLBACK
    if is_object:
        for feature_index in range(rows.shape[1]):
            rows[row_index, feature_index] = np.inf  # means unset, which detects duplicate keys
    for field_index in range(field_count):
        locator.locations[row_index, field_index] = 0
    item_count = filled_count = located_count = 0
    while item_count == 0 or get_byte(text, offset) == _COMMA:
        item_offset = offset = skip_whitespace(text, offset + 1, is_ndjson)
        if is_object:
            offset, feature_index = _read_key(tables, text, offset, FEATURE_NAME_CONTEXT, is_ndjson)
            if offset == NEEDS_FALLBACK or (
                feature_index != UNUSED and rows[row_index, feature_index] != np.inf
            ):
                return NEEDS_FALLBACK
        elif item_count < len(tables.feature_indices):
            feature_index = tables.feature_indices[item_count]
        else:
            return NEEDS_FALLBACK
        value_offset = offset
        if feature_index == UNUSED:
            offset = skip_scalar(text, offset)
        else:
            offset, rows[row_index, feature_index] = _read_value(
                tables, text, offset, feature_index
            )
            filled_count += 1
        if offset == NEEDS_FALLBACK:
            return NEEDS_FALLBACK
        if field_count:
            field_index = (
                _find_field(locator, text, item_offset, feature_index)
                if is_object
                else locator.tables.feature_indices[item_count]
            )
            if field_index != UNUSED:  # of duplicate keys, the last one counts
                located_count += locator.locations[row_index, field_index] == 0
                locator.locations[row_index, field_index] = value_offset << LOCATION_SHIFT | offset
        offset = skip_whitespace(text, offset, is_ndjson)
        item_count += 1
    is_complete = (
        filled_count == tables.required_count
        and located_count == field_count
        and (is_object or item_count == len(tables.feature_indices))
    )
    is_closed = get_byte(text, offset) == (_CLOSE_OBJECT if is_object else _CLOSE_ARRAY)
    return offset + 1 if is_complete and is_closed else NEEDS_FALLBACK


@inline
def _read_example(
    tables: DecoderTables,
    locator: FieldLocator,
    text: bytes,
    offset: int,
    is_ndjson: bool,
    rows: Float64Array,
    spans: Int64Array,
    row_index: int,
) -> int:
    if get_byte(text, offset) != _OPEN_OBJECT:
        return NEEDS_FALLBACK
    spans[row_index, SPAN_START] = spans[row_index, SPAN_END] = 0
    spans[row_index, SPAN_WEIGHT] = float_to_bits(1.0)
    is_first_key = True
    has_features = False
    while is_first_key or get_byte(text, offset) == _COMMA:
        is_first_key = False
        start = skip_whitespace(text, offset + 1, is_ndjson)
        start, key = _read_key(tables, text, start, TOP_LEVEL_CONTEXT, is_ndjson)
        if start == NEEDS_FALLBACK:
            return NEEDS_FALLBACK
        if key == FEATURES_KEY:
            offset = _read_features(tables, locator, text, start, is_ndjson, rows, row_index)
            has_features = True
        elif key == WEIGHT_KEY:
            offset, weight = read_number(text, start)
            spans[row_index, SPAN_WEIGHT] = float_to_bits(weight)
            offset = NEEDS_FALLBACK if np.isnan(weight) else offset
        else:
            offset = skip_scalar(text, start)
        if offset == NEEDS_FALLBACK:
            return NEEDS_FALLBACK
        if key == ID_KEY:
            spans[row_index, SPAN_START], spans[row_index, SPAN_END] = start, offset
        offset = skip_whitespace(text, offset, is_ndjson)
    if not has_features or get_byte(text, offset) != _CLOSE_OBJECT:
        return NEEDS_FALLBACK
    return skip_whitespace(text, offset + 1, is_ndjson)


@kernel
def pack_decode_args(items: DecodeArgs) -> KernelArgs[DecodeArgs]:
    """Pack the arguments of `decode_examples`, which states their shapes, without copying."""
    return KernelArgs(items)


@kernel
def decode_examples(args: KernelArgs[DecodeArgs], text: bytes) -> int:
    """Decode `text` into `rows` and `spans` in place, and return the number of unparsed lines.

    `rows` is (line_count, feature_count), and `spans` is (line_count, SPAN_COLUMN_COUNT). Unless
    `is_ndjson` is set, all of `text` is one example. `text` must end in `PADDING`. Only the rows of
    `LINE_PARSED` lines are valid, and likewise `locator.locations`. A line that lacks one of the
    locator's fields is unparsed.
    """
    tables, is_ndjson, rows, spans, locator = args.items
    text_size = len(text) - _PADDING_SIZE
    start = 0
    unparsed_count = 0
    for row_index in range(len(rows)):
        end = skip_whitespace(text, start, is_ndjson)
        is_blank = is_ndjson and (end == text_size or get_byte(text, end) == NEWLINE)
        if not is_blank:
            end = _read_example(tables, locator, text, end, is_ndjson, rows, spans, row_index)
        if end == text_size or (end != NEEDS_FALLBACK and get_byte(text, end) == NEWLINE):
            spans[row_index, SPAN_STATE] = LINE_BLANK if is_blank else LINE_PARSED
        else:
            end = start if is_ndjson else text_size
            while end < text_size and get_byte(text, end) != NEWLINE:
                end += 1
            spans[row_index, SPAN_STATE] = LINE_UNPARSED
            spans[row_index, SPAN_START], spans[row_index, SPAN_END] = start, end
            unparsed_count += 1
        start = min(end + 1, text_size)
    return unparsed_count
