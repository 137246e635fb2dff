"""Converts text to UTF-8 with line feeds, which is what the text readers take."""

import codecs
import io
from contextlib import suppress
from typing import IO

from ruleengine.io.table import DEFAULT_ENCODING, SourceInfo
from ruleengine.utils.errors import InputError, format_value

_READ_CHUNK_BYTES = 1 << 20


def normalize_encoding_name(encoding: str) -> str:
    """Return the canonical name of a text encoding, or raise `InputError`."""
    try:
        name = codecs.lookup(encoding).name
        "a".encode(name)  # rejects codecs such as base64
    except LookupError, TypeError, ValueError:
        raise InputError(
            "`encoding` must name a text encoding, such as cp1252 or utf-16, "
            f"not {format_value(encoding)}"
        ) from None
    return DEFAULT_ENCODING if name == "utf-8-sig" else name


def _make_decoding_error(
    source: SourceInfo, line_number: int, encoding: str, reason: str
) -> InputError:
    message = (
        f"this is not {encoding.upper()} text ({reason}); specify the file's encoding with "
        "`encoding`, such as cp1252 or utf-16"
    )
    return source.make_error(line_number, None, message)


class Utf8Transcoder:
    """Reads a binary stream of text in `encoding` as UTF-8."""

    def __init__(self, stream: IO[bytes], source: SourceInfo, encoding: str) -> None:
        self._stream = stream
        self._source = source
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._buffer = bytearray()
        self._line_number = 1
        self._is_eof = False

    def read(self, size: int = -1, /) -> bytes:
        while not self._is_eof and not 0 <= size <= len(self._buffer):
            self._transcode_block()
        size = len(self._buffer) if size < 0 else size
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def _transcode_block(self) -> None:
        block = self._stream.read(_READ_CHUNK_BYTES)
        self._is_eof = not block
        _, decoder_flags = self._decoder.getstate()
        try:
            text = self._decoder.decode(block, self._is_eof).encode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                with suppress(UnicodeError):
                    self._decoder.setstate((b"", decoder_flags))
                    valid_text = self._decoder.decode(error.object[: error.start])
                    self._line_number += valid_text.count("\n")
            reason = getattr(error, "reason", str(error))
            raise _make_decoding_error(
                self._source, self._line_number, self._encoding, reason
            ) from None
        self._line_number += text.count(b"\n")
        self._buffer += text


def normalize_utf8(data: bytes, source: SourceInfo, encoding: str = DEFAULT_ENCODING) -> bytes:
    """Return `data` as valid UTF-8, without a byte-order mark and with line feeds."""
    if encoding != DEFAULT_ENCODING:
        data = Utf8Transcoder(io.BytesIO(data), source, encoding).read()
    elif not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError as error:
            line_number = len(data[: error.start + 1].splitlines())
            raise _make_decoding_error(source, line_number, encoding, error.reason) from None
    if b"\0" in data[:4]:  # UTF-16 without a byte-order mark can be valid UTF-8
        raise _make_decoding_error(source, 1, encoding, "it has NUL characters")
    data = data.removeprefix(codecs.BOM_UTF8)
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
