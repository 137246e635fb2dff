"""Reads single JSON tokens. Each reader returns the offset after its token, or `NEEDS_FALLBACK`.

The text must end in `PADDING`, which terminates every loop and makes eight-byte loads safe.
"""

import numpy as np

from ruleengine.jit.compile import inline
from ruleengine.jit.intrinsics import count_trailing_zeros, fused_multiply_add, load_word

PADDING = bytes(8)
NEEDS_FALLBACK = -1

QUOTE, NEWLINE = b'"\n'
NULL_START = ord("n")
_BACKSLASH, _MINUS, _PLUS, _DECIMAL_POINT, _ZERO, _LOWER_E, _SPACE = b"\\-+.0e "
_COMMA, _UPPER_A, _UPPER_Z = b",AZ"
_WHITESPACE_MASK = sum(1 << byte for byte in b" \t\r\n")
_NULL, _TRUE, _FALSE = (int.from_bytes(token, "little") for token in (b"null", b"true", b"false"))

# The lowest and the highest bit of each byte of an int64.
_LOW_BITS = 0x0101010101010101
_HIGH_BITS = -0x7F7F7F7F7F7F7F80
_HASH_MULTIPLIER = -0x61C8864680B583EB
_MAX_DIGITS = 18  # always fits in an int64
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])  # exact in float64


@inline
def get_byte(text: bytes, offset: int) -> int:
    return int(load_word(text, offset) & 0xFF)


@inline
def skip_whitespace(text: bytes, offset: int, stop_at_newline: bool) -> int:
    while True:
        byte = get_byte(text, offset)
        if (
            byte > _SPACE
            or not _WHITESPACE_MASK >> byte & 1
            or (byte == NEWLINE and stop_at_newline)
        ):
            return offset
        offset += 1


@inline
def mix_hash(token_hash: int, chunk: int) -> int:
    token_hash = (token_hash ^ chunk) * _HASH_MULTIPLIER
    return (token_hash ^ ((token_hash >> 32) & 0xFFFFFFFF)) * _HASH_MULTIPLIER


@inline
def read_string_or_bool(text: bytes, offset: int, context: int) -> tuple[int, int, bool]:
    """Read a string, `true` or `false`.

    Return the end offset, a 64-bit hash of the token's bytes and `context`, and whether the token
    is ASCII without escapes. Any other token may be invalid, or another encoding of a known one.
    """
    token_hash = mix_hash(1, context)
    chunk = load_word(text, offset)
    if chunk & 0xFF != QUOTE:
        if chunk & 0xFFFFFFFF == _TRUE:
            return offset + 4, mix_hash(~token_hash, 1), True
        end = offset + 5 if chunk & 0xFFFFFFFFFF == _FALSE else NEEDS_FALLBACK
        return end, mix_hash(~token_hash, 2), True
    offset += 1
    is_plain_ascii = True
    while True:
        chunk = load_word(text, offset)
        quotes = chunk ^ (QUOTE * _LOW_BITS)
        backslashes = chunk ^ (_BACKSLASH * _LOW_BITS)
        # The lowest set bit of `stops` is in the first quote, backslash or control character.
        stops = (
            (quotes - _LOW_BITS) | (backslashes - _LOW_BITS) | (chunk - _SPACE * _LOW_BITS)
        ) & ~chunk
        stops &= _HIGH_BITS
        length = count_trailing_zeros(stops) >> 3 if stops else 8
        chunk &= (1 << (8 * length)) - 1 if stops else -1
        token_hash = mix_hash(token_hash, chunk)
        offset += length
        is_plain_ascii &= chunk & _HIGH_BITS == 0
        if stops and get_byte(text, offset) == QUOTE:
            return offset + 1, token_hash, is_plain_ascii
        if stops:
            if get_byte(text, offset) != _BACKSLASH or get_byte(text, offset + 1) < _SPACE:
                return NEEDS_FALLBACK, token_hash, False
            token_hash = mix_hash(token_hash, load_word(text, offset) & 0xFFFF)
            offset += 2
            is_plain_ascii = False


@inline
def hash_normalized_string(text: bytes, start: int, end: int, context: int) -> tuple[int, bool]:
    """Hash the unescaped ASCII in `text[start:end]` as `spelling.normalize_text` would convert it.

    Also return whether it has punctuation that `spelling.make_match_key` may normalize further.
    """
    token_hash = mix_hash(2, context)
    length = 0
    needs_space = False
    has_punctuation = False
    for offset in range(start, end):
        byte = get_byte(text, offset)
        if byte != _SPACE:
            token_hash = mix_hash(token_hash, _SPACE) if needs_space else token_hash
            lowercase_byte = byte | _SPACE if _UPPER_A <= byte <= _UPPER_Z else byte
            token_hash = mix_hash(token_hash, lowercase_byte)
            has_punctuation |= _COMMA <= byte <= _DECIMAL_POINT  # the range includes the minus
            length += 1
        needs_space = byte == _SPACE and length > 0
    return token_hash, has_punctuation


@inline
def read_null(text: bytes, offset: int) -> int:
    return offset + 4 if load_word(text, offset) & 0xFFFFFFFF == _NULL else NEEDS_FALLBACK


@inline
def _read_digits(text: bytes, offset: int, value: int) -> tuple[int, int]:
    """Append the decimal digits at `offset` to `value`. Return the end offset and the result."""
    while True:
        digit = get_byte(text, offset) - _ZERO
        if not 0 <= digit <= 9:
            return offset, value
        value = value * 10 + digit
        offset += 1


@inline
def _convert_decimal_to_float(mantissa: int, exponent: int) -> float:
    """Return `mantissa * 10**exponent`, or NaN if correct rounding cannot be guaranteed."""
    if abs(exponent) >= len(_POWERS_OF_TEN):
        return np.nan
    high = float(mantissa)
    scale = float(_POWERS_OF_TEN[abs(exponent)])
    if mantissa <= 1 << 53:
        return high * scale if exponent >= 0 else high / scale
    if exponent > 0:
        return np.nan
    quotient = high / scale
    residual = (fused_multiply_add(-quotient, scale, high) + float(mantissa - int(high))) / scale
    rounded = quotient + residual * (1 + 1e-9)
    return rounded if rounded == quotient + residual * (1 - 1e-9) else np.nan


@inline
def read_number(text: bytes, offset: int) -> tuple[int, float]:
    """Return a number's end offset and value. NaN means that a library must convert it."""
    is_negative = get_byte(text, offset) == _MINUS
    start = offset + 1 if is_negative else offset
    offset, mantissa = _read_digits(text, start, 0)
    digit_count = offset - start
    exponent = 0
    if digit_count == 0 or (digit_count > 1 and get_byte(text, start) == _ZERO):
        return NEEDS_FALLBACK, np.nan
    if get_byte(text, offset) == _DECIMAL_POINT:
        fraction_start = start = offset + 1
        if mantissa == 0 and digit_count == 1:  # leading zeros cannot overflow the mantissa
            digit_count = 0
            while get_byte(text, start) == _ZERO:
                start += 1
        offset, mantissa = _read_digits(text, start, mantissa)
        digit_count += offset - start
        exponent = fraction_start - offset
        if offset == fraction_start:
            return NEEDS_FALLBACK, np.nan
    if get_byte(text, offset) | _SPACE == _LOWER_E:  # matches e and E
        sign = get_byte(text, offset + 1)
        start = offset + 2 if sign in (_MINUS, _PLUS) else offset + 1
        offset, explicit_exponent = _read_digits(text, start, 0)
        if not 0 < offset - start <= 2:
            return NEEDS_FALLBACK, np.nan
        exponent += -explicit_exponent if sign == _MINUS else explicit_exponent
    if digit_count > _MAX_DIGITS:
        return offset if digit_count <= 2 * _MAX_DIGITS else NEEDS_FALLBACK, np.nan
    value = float(mantissa) if exponent == 0 else _convert_decimal_to_float(mantissa, exponent)
    return offset, -value if is_negative else value


@inline
def skip_scalar(text: bytes, offset: int) -> int:
    first_byte = get_byte(text, offset)
    if first_byte == NULL_START:
        return read_null(text, offset)
    if first_byte == _MINUS or 0 <= first_byte - _ZERO <= 9:
        return read_number(text, offset)[0]
    end, _, is_plain_ascii = read_string_or_bool(text, offset, 0)
    return end if is_plain_ascii else NEEDS_FALLBACK
