"""Scans large text with NumPy, which is about ten times as fast as `bytes.count` or `re`."""

from collections.abc import Iterator

import numpy as np

from ruleengine.utils.typing import UInt8Array

_BLOCK_BYTES = 1 << 18  # fits in the CPU's cache
_SPACE = ord(" ")
_LINE_FEED = ord("\n")
_WHITESPACE = b" \t\v\f"


def _iter_blocks(text: bytes, overlap: int = 0) -> Iterator[UInt8Array]:
    codes = np.frombuffer(text, np.uint8)
    for start in range(0, len(codes), _BLOCK_BYTES):
        yield codes[start : start + _BLOCK_BYTES + overlap]


def count_byte(text: bytes, byte: bytes) -> int:
    return sum(int(np.count_nonzero(block == ord(byte))) for block in _iter_blocks(text))


def has_padded_cells(text: bytes, separator: str) -> bool:
    """Return whether a cell of unquoted ASCII `text` may start or end with whitespace."""
    whitespace = _WHITESPACE.replace(separator.encode(), b"")
    if text[:1] in whitespace or text[-1:] in whitespace:
        return True
    for block in _iter_blocks(text, overlap=1):
        content = block.tobytes()
        if not any(code in content for code in whitespace):
            continue
        is_boundary = (block == ord(separator)) | (block == _LINE_FEED)
        is_space = (block <= _SPACE) > is_boundary
        if (is_space[1:] & is_boundary[:-1]).any() or (is_space[:-1] & is_boundary[1:]).any():
            return True
    return False
