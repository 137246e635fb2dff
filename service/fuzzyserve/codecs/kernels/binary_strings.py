"""Deduplicates the elements of a binary BYTES tensor, so that Python decodes only distinct ones.

An element is a 4-byte little-endian length, followed by that many bytes.
"""

from fuzzyserve.codecs.kernels.tokenize import PADDING, mix_hash
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import load_word
from ruleengine.utils.typing import Int32Array, Int64Array

LENGTH_PREFIX_BYTES = 4

_MAX_PROBES = 4  # bounds the cost of colliding hashes, which then only cause duplicate spans
_PADDING_SIZE = len(PADDING)


@inline
def _load_masked_word(data: bytes, offset: int, end: int) -> int:
    """Load the word at `offset`, with zeros for the bytes from `end` on."""
    return load_word(data, offset) & ((1 << 8 * (end - offset)) - 1 if end - offset < 8 else -1)


@inline
def _is_equal(data: bytes, start: int, end: int, other_start: int, other_end: int) -> bool:
    if end - start != other_end - other_start:
        return False
    difference = 0
    for offset in range(start, end, 8):
        other_word = _load_masked_word(data, other_start + offset - start, other_end)
        difference |= _load_masked_word(data, offset, end) ^ other_word
    return difference == 0


@kernel
def index_strings(
    data: bytes, offset: int, slots: Int32Array, spans: Int64Array, indices: Int32Array
) -> tuple[int, int, int]:
    """Read elements from `offset` until `spans` or `indices` is full, or no whole one remains.

    Write the start and end of each distinct string to `spans`, (max_span_count, 2), and each
    element's row in it to `indices`, (max_element_count,). A string may get several rows. `slots`
    is a zeroed hash table whose size is a power of two, and `data` must end in `PADDING`. Return
    the offset of the first unread element, the number of elements and the number of spans.
    """
    size = len(data) - _PADDING_SIZE
    element_count = span_count = 0
    while element_count < len(indices) and span_count < len(spans):
        start = offset + LENGTH_PREFIX_BYTES
        end = start + (load_word(data, offset) & 0xFFFFFFFF)
        if end > size:
            break
        string_hash = end - start
        for word_offset in range(start, end, 8):
            string_hash = mix_hash(string_hash, _load_masked_word(data, word_offset, end))
        span_index = slot = -1
        for probe_index in range(_MAX_PROBES):
            slot = ((string_hash >> 32) + probe_index) & (len(slots) - 1)
            other = slots[slot] - 1
            if other < 0 or _is_equal(data, start, end, spans[other, 0], spans[other, 1]):
                span_index = other
                break
        if span_index < 0:
            span_index = span_count
            spans[span_index, 0], spans[span_index, 1] = start, end
            span_count += 1
            slots[slot] = span_count
        indices[element_count] = span_index
        element_count += 1
        offset = end
    return offset, element_count, span_count
