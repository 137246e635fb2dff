"""Decodes JSON and binary tensor data in chunks, so that no call holds the GIL for long."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fuzzyserve.codecs.kernels.binary_strings import LENGTH_PREFIX_BYTES, index_strings
from fuzzyserve.codecs.kernels.tokenize import PADDING
from fuzzyserve.codecs.v2.datatypes import NUMPY_DTYPES, decode_bfloat16, get_element_type
from fuzzyserve.codecs.v2.messages import InputMessage
from fuzzyserve.errors import ContentTooLargeError
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.typing import AnyArray

MAX_INTERNED_VALUES = 1 << 20

_JSON_CHUNK_BYTES = 1 << 14
_DISTINCT_STRINGS_PER_CHUNK = 1 << 11
_ELEMENTS_PER_CHUNK = 1 << 18
_MAX_TABLE_SIZE_RATIO = 64  # of a lookup table to a column; above it, sorting is faster
_FLOAT64_EXACT_INT_LIMIT = 2**53
_NESTED_ARRAY_PATTERN = re.compile(rb"\[\s*\[")
_ROW_SEPARATOR_PATTERN = re.compile(rb"\]\s*+,")
_VALUE_SEPARATOR_PATTERN = re.compile(rb",")

# Assigns an index to each distinct value that a float64 cannot hold: strings and large integers.
type InternTable = dict[Any, int]


class DecodedTensor(NamedTuple):
    datatype: str
    values: AnyArray  # (row_count, column_count)
    is_interned: bool = False  # whether `values` holds indices from an `InternTable`


def factorize_interned(column: AnyArray, interned_count: int) -> tuple[AnyArray, AnyArray]:
    """Return `np.unique(column, return_inverse=True)` for indices below `interned_count`."""
    if interned_count > _MAX_TABLE_SIZE_RATIO * len(column):
        return np.unique(column, return_inverse=True)
    indices = column.astype(np.intp)
    is_present = np.zeros(interned_count, np.bool_)
    is_present[indices] = True
    unique_indices = is_present.nonzero()[0]
    ranks = np.empty(interned_count, np.intp)
    ranks[unique_indices] = np.arange(len(unique_indices))
    return unique_indices, ranks.take(indices)


def make_tensor_error(tensor: InputMessage, message: str) -> InputError:
    return InputError(f"the input {format_value(tensor.name)} {message}", tensor.name)


def split_binary_data(
    tensors: list[InputMessage], binary_data: memoryview
) -> dict[str, memoryview | None]:
    """Return each tensor's slice of the bytes after the JSON, or `None` if its data is JSON."""
    data_by_name: dict[str, memoryview | None] = {}
    offset = 0
    for tensor in tensors:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if tensor.name in data_by_name:
            raise make_tensor_error(tensor, "occurs twice")
        if (size is None) != bool(tensor.data):
            raise make_tensor_error(tensor, "needs either data or the parameter binary_data_size")
        data_by_name[tensor.name] = None if size is None else binary_data[offset : offset + size]
        offset += size or 0
    if offset != len(binary_data):
        raise InputError(
            f"the inputs declare {offset:,} bytes of binary data, but {len(binary_data):,} follow "
            "the JSON, whose size the header Inference-Header-Content-Length gives",
            "inputs",
        )
    return data_by_name


def decode_tensor(
    tensor: InputMessage, binary_data: memoryview | None, intern_table: InternTable
) -> DecodedTensor:
    """Decode one tensor, and extend `intern_table`, which the tensors of a request share."""
    datatype = tensor.datatype
    element_count = math.prod(tensor.shape)
    shape = tensor.shape if len(tensor.shape) == 2 else (element_count, 1)
    if datatype == "BYTES":
        if binary_data is None:
            indices = _intern_json_values(tensor, intern_table)
        else:
            indices = _intern_binary_strings(tensor, binary_data, intern_table)
        return DecodedTensor(datatype, indices.reshape(shape), is_interned=True)
    if binary_data is not None:
        expected_bytes = element_count * NUMPY_DTYPES[datatype].itemsize
        if len(binary_data) != expected_bytes:
            raise make_tensor_error(
                tensor,
                f"has {len(binary_data):,} bytes, "
                f"but {datatype} {tensor.shape} takes {expected_bytes:,}",
            )
        values = np.frombuffer(binary_data, NUMPY_DTYPES[datatype]).reshape(shape)
        if datatype == "BOOL" and values.max(initial=0) > 1:
            raise make_tensor_error(tensor, "is BOOL, and so each byte must be 0 or 1")
        return DecodedTensor(datatype, decode_bfloat16(values) if datatype == "BF16" else values)
    try:
        values = _concatenate_chunks(
            tensor, [np.array(chunk, np.float64) for chunk in _iter_json_chunks(tensor)]
        )
    except OverflowError:
        raise make_tensor_error(tensor, "has a number outside the range of float64") from None
    if datatype.endswith("INT64") and (np.abs(values) >= _FLOAT64_EXACT_INT_LIMIT).any():
        indices = _intern_json_values(tensor, intern_table)
        return DecodedTensor(datatype, indices.reshape(shape), is_interned=True)
    return DecodedTensor(datatype, values.reshape(shape))


def _concatenate_chunks(tensor: InputMessage, chunks: list[AnyArray]) -> AnyArray:
    values = chunks[0] if len(chunks) == 1 else np.concatenate(chunks or [np.empty(0, np.int32)])
    if len(values) != math.prod(tensor.shape):
        raise make_tensor_error(tensor, f"has {len(values):,} values, but the shape {tensor.shape}")
    return values


def _intern_values(tensor: InputMessage, values: list[Any], intern_table: InternTable) -> AnyArray:
    """Add the new ones among `values` to `intern_table`, and return the index of every value."""
    for value in set(values).difference(intern_table):
        intern_table[value] = len(intern_table)
    if len(intern_table) > MAX_INTERNED_VALUES:
        message = (
            f"the inputs have over {MAX_INTERNED_VALUES:,} distinct strings, which is the limit"
        )
        raise ContentTooLargeError(message, tensor.name)
    return np.fromiter(map(intern_table.__getitem__, values), np.int32, len(values))


def _intern_json_values(tensor: InputMessage, intern_table: InternTable) -> AnyArray:
    chunks = [_intern_values(tensor, chunk, intern_table) for chunk in _iter_json_chunks(tensor)]
    return _concatenate_chunks(tensor, chunks)


def _intern_binary_strings(
    tensor: InputMessage, binary_data: memoryview, intern_table: InternTable
) -> AnyArray:
    data = b"".join((binary_data, PADDING))
    max_element_count = 1 + len(binary_data) // LENGTH_PREFIX_BYTES
    indices = np.empty(min(max_element_count, _ELEMENTS_PER_CHUNK), np.int32)
    spans = np.empty((min(max_element_count, _DISTINCT_STRINGS_PER_CHUNK), 2), np.int64)
    chunks = []
    offset = 0
    while offset < len(binary_data):
        slots = np.zeros(2 << len(spans).bit_length(), np.int32)
        offset, element_count, span_count = index_strings(data, offset, slots, spans, indices)
        if element_count == 0:
            message = "is truncated: each element is a 4-byte length and its bytes"
            raise make_tensor_error(tensor, message)
        try:
            strings = [data[start:end].decode() for start, end in spans[:span_count].tolist()]
        except UnicodeDecodeError:
            raise make_tensor_error(tensor, "has text that is not UTF-8") from None
        chunks.append(_intern_values(tensor, strings, intern_table).take(indices[:element_count]))
    return _concatenate_chunks(tensor, chunks)


def warm_up_tensor_kernels() -> None:
    tensor = InputMessage(name="sample", datatype="BYTES", shape=[1])
    decode_tensor(tensor, memoryview(bytes(LENGTH_PREFIX_BYTES)), {})


@cache
def _get_json_decoder(datatype: str, is_nested: bool) -> Callable[[Any], list[Any]]:
    row_type: Any = list[get_element_type(datatype) | None]  # type: ignore[misc]
    return msgspec.json.Decoder(list[row_type] if is_nested else row_type).decode


def _iter_json_chunks(tensor: InputMessage) -> Iterator[list[Any]]:
    """Yield the values of `tensor.data` in chunks, in row-major order."""
    text = memoryview(tensor.data)
    is_nested = len(tensor.shape) == 2 and _NESTED_ARRAY_PATTERN.match(text) is not None
    decode = _get_json_decoder(tensor.datatype, is_nested)
    try:
        is_one_chunk = len(text) <= _JSON_CHUNK_BYTES or text[0] != ord("[")
        chunks = (
            [decode(text)] if is_one_chunk else _decode_array_in_chunks(text, decode, is_nested)
        )
        for chunk in chunks:
            if is_nested and set(map(len, chunk)) != {tensor.shape[1]}:
                message = f"has a row that does not fit the shape {tensor.shape}"
                raise make_tensor_error(tensor, message)
            yield list(chain.from_iterable(chunk)) if is_nested else chunk
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        reason = str(error).partition(" - at ")[0]
        message = f"is not {tensor.datatype} {tensor.shape}: {reason}"
        raise make_tensor_error(tensor, message) from None


def _decode_array_in_chunks(
    array: memoryview, decode: Callable[[bytes], list[Any]], is_nested: bool
) -> Iterator[list[Any]]:
    """Split a well-formed JSON array at commas, and decode each chunk.

    A chunk that ends inside a string is malformed, and is retried with a larger size.
    """
    separator_pattern = _ROW_SEPARATOR_PATTERN if is_nested else _VALUE_SEPARATOR_PATTERN
    start = 1
    chunk_bytes = _JSON_CHUNK_BYTES
    while start < len(array):
        match = separator_pattern.search(array, start + chunk_bytes)
        end = match.end() if match else len(array)
        try:
            chunk = decode(b"".join((b"[", array[start : end - 1], b"]")))
        except msgspec.DecodeError as error:
            if isinstance(error, msgspec.ValidationError) or not match:
                raise
            chunk_bytes = end - start + (end - start) // 16
            continue
        yield chunk
        start = end
        chunk_bytes = _JSON_CHUNK_BYTES
