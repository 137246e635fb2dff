"""Accepts `NaN` and `Infinity`, which Python's `json` writes although they are not JSON."""

import re

# Skips strings and other tokens, up to the next constant or the end.
_CONSTANT_PATTERN = re.compile(
    rb'((?:[^"NI]++|"(?:[^"\\\n]++|\\.)*+"?|N(?!aN)|I(?!nfinity))*+)(NaN|Infinity|\Z)'
)
_REPLACEMENTS = {b"NaN": b"null", b"Infinity": b"1e999", b"": b""}


def replace_json_constants(text: bytes) -> bytes:
    """Replace `NaN` with null, and `Infinity` with a number that `float` parses as infinite.

    >>> replace_json_constants(b'{"NaN": NaN, "b": -Infinity}')
    b'{"NaN": null, "b": -1e999}'
    """
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    return _CONSTANT_PATTERN.sub(lambda match: match[1] + _REPLACEMENTS[match[2]], text)
