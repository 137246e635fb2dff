"""Encodes the JSON values of a policy's fields, whose tokens `decode_examples` has located.

`PolicyField.encode_value` defines the results, and gets every token that is left `UNDECIDED`.
"""

import numpy as np

from fuzzyserve.codecs.kernels.decode import (
    LINE_PARSED,
    LOCATION_SHIFT,
    SPAN_STATE,
    DecoderTables,
    find_slot,
)
from fuzzyserve.codecs.kernels.tokenize import (
    NULL_START,
    QUOTE,
    get_byte,
    hash_normalized_string,
    read_number,
    read_string_or_bool,
)
from ruleengine.core.features import UNSEEN_CATEGORY
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.utils.typing import Float64Array, Int64Array

# A field's entry in `type_masks`. A CODE_FIELD lists numbers, or text that starts like one.
NUMBER_FIELD, DATE_FIELD, TEXT_FIELD, CODE_FIELD, BOOLEAN_FIELD = range(5)
NUMBER_START_CHARACTERS = "+,-.0123456789"
UNDECIDED = np.inf
# Added to a category's index in the tables, where UNSEEN_CATEGORY marks an empty slot.
STORED_INDEX_OFFSET = 1.0

_SPACE, _PLUS, _MINUS, _PERIOD, _ZERO, _NINE = b" +-.09"

# `tables`; each field's feature index, or any if it has none; each field's value for that feature's
# categories, (field_count, category_count) and padded with UNDECIDED; and `rows`, `spans`,
# `locations` and `values`, as described in `encode_fields`.
type FieldArgs = tuple[
    DecoderTables, Int64Array, Float64Array, Float64Array, Int64Array, Int64Array, Float64Array
]


@inline
def _is_canonical_integer(text: bytes, start: int, end: int) -> bool:
    for offset in range(start, end):
        if not _ZERO <= get_byte(text, offset) <= _NINE:
            return False
    return end - start == 1 or get_byte(text, start) != _ZERO


@inline
def _lookup_spelling(
    tables: DecoderTables, text: bytes, start: int, end: int, field_index: int
) -> float:
    """Return the category of `text[start:end]`, which is a number or unescaped ASCII."""
    token_hash, _ = hash_normalized_string(text, start, end, field_index)
    stored_index = float(tables.values[find_slot(tables, token_hash)])
    if stored_index != UNSEEN_CATEGORY:
        return stored_index - STORED_INDEX_OFFSET
    while start < end and get_byte(text, start) == _SPACE:
        start += 1
    while start < end and get_byte(text, end - 1) == _SPACE:
        end -= 1
    # These are the cases in which `make_category_key` does more than normalize the text.
    field_type = tables.type_masks[field_index]
    may_be_number = field_type == CODE_FIELD and _PLUS <= get_byte(text, start) <= _NINE
    if (
        field_type == BOOLEAN_FIELD
        or get_byte(text, end - 1) == _PERIOD
        or (may_be_number and not _is_canonical_integer(text, start, end))
    ):
        return UNDECIDED
    return UNSEEN_CATEGORY


@inline
def _encode_token(tables: DecoderTables, text: bytes, location: int, field_index: int) -> float:
    start, end = location >> LOCATION_SHIFT, location & ((1 << LOCATION_SHIFT) - 1)
    first_byte = get_byte(text, start)
    field_type = tables.type_masks[field_index]
    if first_byte == NULL_START:
        return np.nan
    is_number = first_byte == _MINUS or _ZERO <= first_byte <= _NINE
    if field_type == NUMBER_FIELD and is_number:
        _, number = read_number(text, start)
        return UNDECIDED if np.isnan(number) else number
    if field_type in (NUMBER_FIELD, DATE_FIELD):
        return UNDECIDED
    if is_number:
        return _lookup_spelling(tables, text, start, end, field_index)
    _, token_hash, is_plain_ascii = read_string_or_bool(text, start, field_index)
    stored_index = float(tables.values[find_slot(tables, token_hash)])
    if stored_index != UNSEEN_CATEGORY:
        return stored_index - STORED_INDEX_OFFSET
    if first_byte != QUOTE or not is_plain_ascii:
        return UNDECIDED
    return _lookup_spelling(tables, text, start + 1, end - 1, field_index)


@kernel
def pack_field_args(items: FieldArgs) -> KernelArgs[FieldArgs]:
    """Pack the arguments of `encode_fields`, which states their shapes, without copying."""
    return KernelArgs(items)


@kernel
def encode_fields(args: KernelArgs[FieldArgs], text: bytes) -> int:
    """Fill `values` from the tokens at `locations`, and return the number that are `UNDECIDED`.

    `locations` and `values` are (line_count, field_count). `text`, `rows`, `spans` and `locations`
    are those of `decode_examples`. A line that is not `LINE_PARSED` gets NaN.
    """
    tables, feature_indices, category_values, rows, spans, locations, values = args.items
    category_count = category_values.shape[1]
    undecided_count = 0
    for line_index in range(len(values)):
        if spans[line_index, SPAN_STATE] != LINE_PARSED:
            values[line_index] = np.nan
            continue
        for field_index in range(values.shape[1]):
            # Most values are categories that the decoder has already looked up for the model.
            category_index = rows[line_index, np.uint64(feature_indices[field_index])]
            value = UNDECIDED
            if 0 <= category_index < category_count:
                value = category_values[field_index, np.uint64(int(category_index))]
            if value == UNDECIDED:
                value = _encode_token(tables, text, locations[line_index, field_index], field_index)
                undecided_count += value == UNDECIDED
            values[line_index, field_index] = value
    return undecided_count
