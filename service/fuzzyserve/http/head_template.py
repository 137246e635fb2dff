"""Recognizes a request whose line and headers repeat those of an earlier one on its connection.

The parser's callbacks cost more than a prediction, and most clients vary only `Content-Length`.
Bytes that the parser has accepted once have the same meaning at the start of any request.
"""

import re
from hmac import compare_digest

_HEAD_PATTERN = re.compile(
    rb"(POST [^\r\n]++\r\n(?:[^\r\n]++\r\n)*?content-length: )\d++(\r\n(?:[^\r\n]++\r\n)*+\r\n)",
    re.IGNORECASE,
)
_LENGTH_PATTERN = re.compile(rb"\d{1,5}")


class HeadTemplate:
    def __init__(self, prefix: bytes, suffix: bytes) -> None:
        """The arguments are the bytes before and after the value of `Content-Length`."""
        self._prefix_size, self._suffix_size = len(prefix), len(suffix)
        self._fixed_bytes = prefix + suffix

    @classmethod
    def from_request(cls, data: bytes) -> HeadTemplate | None:
        """`data` must start with a request whose headers the parser has accepted."""
        match = _HEAD_PATTERN.match(data)
        return match and cls(match[1], match[2])

    def split_request(self, data: bytes) -> tuple[int, bytes] | None:
        """Return the declared length and the bytes after the headers, if `data` matches."""
        digits = _LENGTH_PATTERN.match(data, self._prefix_size)
        if digits is None:
            return None
        suffix_start = digits.end()
        body_start = suffix_start + self._suffix_size
        fixed_bytes = data[: self._prefix_size] + data[suffix_start:body_start]
        # In constant time: behind a proxy, the template may have another client's token.
        if not compare_digest(fixed_bytes, self._fixed_bytes):
            return None
        return int(digits[0]), data[body_start:]
