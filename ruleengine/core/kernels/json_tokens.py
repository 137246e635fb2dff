"""Writes JSON text from tokens, so that a kernel's results need no Python objects.

A token is a row (kind, value) of an int64 array. A kind from 1 to `MAX_DECIMALS` is a number with
that many decimals, whose digits are the value. Python formats the text of each distinct token of
`FLOAT_KIND` or above, once.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.hashing import find_or_insert_row
from ruleengine.jit.intrinsics import copy_bytes, float_to_bits, fused_multiply_add
from ruleengine.utils.typing import Int64Array, UInt8Array

FRAGMENT_KIND = 0  # the value is the index of a fragment of text
MAX_DECIMALS = 19
HEX_KIND = MAX_DECIMALS + 1  # the value is written as 16 hexadecimal digits
FLOAT_KIND = HEX_KIND + 1  # the value has the bits of a float
FIRST_CUSTOM_KIND = FLOAT_KIND + 1

OUTPUT_TOO_SMALL = -1

_MAX_NUMBER_BYTES = 24
# A JSON library writes smaller numbers with an exponent, and more digits are not always exact.
_MIN_PLAIN_NUMBER, _MAX_EXACT_DIGITS = 1e-5, 1e15
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(MAX_DECIMALS + 1)])
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_ZERO, _POINT, _MINUS = b"0.-"
_TEN = np.uint64(10)


class TokenBuffers(NamedTuple):
    tokens: Int64Array  # (max_token_count, 2)
    keys: Int64Array  # (max_fragment_count, 2): the token that each fragment is the text of
    slots: Int64Array  # the hash table of `keys`
    text: UInt8Array  # of all fragments
    offsets: Int64Array  # (max_fragment_count + 1,): delimits the fragments in `text`
    output: UInt8Array


@inline
def append_token(tokens: Int64Array, count: int, kind: int, value: int) -> int:
    """Write `tokens[count]`, and return the new count."""
    tokens[np.uint64(count), 0], tokens[np.uint64(count), 1] = kind, value
    return count + 1


@inline
def append_number(tokens: Int64Array, count: int, value: float, decimals: int) -> int:
    """Append `value`, rounded to `decimals`. Its text is the same as that of msgspec."""
    digits = np.rint(value * _POWERS_OF_TEN[decimals])
    if digits == 0 or (abs(value) >= _MIN_PLAIN_NUMBER and abs(digits) < _MAX_EXACT_DIGITS):
        return append_token(tokens, count, decimals, int(digits))
    return append_token(tokens, count, FLOAT_KIND, float_to_bits(digits / _POWERS_OF_TEN[decimals]))


@inline
def round_to_digits(value: float, digit_count: int) -> tuple[float, int]:
    """Round as the format `.{digit_count}g` does, and also return the decimals of the result.

    `value` must be 0, or from 10^(digit_count - 1 - MAX_DECIMALS) to below 10^digit_count.
    """
    decimals, min_digits = 0, _POWERS_OF_TEN[digit_count - 1]
    while decimals < MAX_DECIMALS and value * _POWERS_OF_TEN[decimals] < min_digits:
        decimals += 1
    scale = _POWERS_OF_TEN[decimals]
    product = value * scale
    digits = np.rint(product)
    if abs(product - digits) == 0.5:
        # The product's error decides a tie: the float 0.15 is below 0.15, and 0.45 is above 0.45.
        digits = np.rint(product + 0.25 * np.sign(fused_multiply_add(value, scale, -product)))
    return float(digits / scale), max(decimals, 1)


@inline
def append_literal(tokens: Int64Array, count: int, literal: int) -> int:
    return append_token(tokens, count, FRAGMENT_KIND, literal)


@inline
def _write_number(output: UInt8Array, size: int, value: int, decimals: int) -> int:
    output[size] = _MINUS
    size += value < 0
    digits = np.uint64(abs(value))
    while decimals > 1 and digits % _TEN == 0:
        digits, decimals = digits // _TEN, decimals - 1
    point = size + 1
    while (
        point - size + decimals < MAX_DECIMALS and digits >= _POWERS_OF_TEN[point - size + decimals]
    ):
        point += 1
    output[point] = _POINT
    for index in range(point + decimals - 1, size - 1, -1):
        output[np.uint64(index + (index >= point))] = np.uint64(_ZERO) + digits % _TEN
        digits //= _TEN
    return point + 1 + decimals


@kernel
def pack_token_buffers(buffers: TokenBuffers) -> KernelArgs[TokenBuffers]:
    """Pack `buffers` without copying its arrays."""
    return KernelArgs(buffers)


@kernel
def write_tokens(args: KernelArgs[TokenBuffers], token_count: int, fragment_count: int) -> int:
    """Write the tokens to `output`, and return the byte count or `OUTPUT_TOO_SMALL`.

    Each token that Python formats is first replaced with a fragment. If n of those are new, this
    only appends them to `keys`, and returns `OUTPUT_TOO_SMALL - n`.
    """
    tokens, keys, slots, text, offsets, output = args.items
    key_count = fragment_count
    for index in range(token_count):
        if tokens[index, 0] >= FLOAT_KIND:
            fragment, is_new = find_or_insert_row(slots, keys, key_count, tokens, index, 2)
            append_token(tokens, index, FRAGMENT_KIND, fragment)
            key_count += is_new
    if key_count > fragment_count:
        return OUTPUT_TOO_SMALL - (key_count - fragment_count)
    size = 0
    for index in range(token_count):
        kind, value = tokens[index, 0], tokens[index, 1]
        is_fragment = kind == FRAGMENT_KIND
        byte_count = offsets[value + 1] - offsets[value] if is_fragment else _MAX_NUMBER_BYTES
        if size + byte_count > len(output):
            return OUTPUT_TOO_SMALL
        if is_fragment:
            copy_bytes(output, size, text, offsets[value], byte_count)  # type: ignore[arg-type]
            size += byte_count
        elif kind == HEX_KIND:
            for shift in range(60, -1, -4):
                output[size] = _HEX_DIGITS[value >> shift & 15]
                size += 1
        else:
            size = _write_number(output, size, value, kind)
    return size
