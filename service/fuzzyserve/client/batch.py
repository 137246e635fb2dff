"""Streams the request and response of a batch, so that memory use is bounded."""

import asyncio
import io
import os
import time
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Sized
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple, Self

import msgspec

from fuzzyserve.client.encoding import FeatureValues, encode_example_lines
from fuzzyserve.client.errors import ClientError, NoAnswerError
from fuzzyserve.client.types import BatchSummary, PredictionResponse

type BatchSource = str | os.PathLike[str] | IO[bytes] | IO[str] | Iterable[FeatureValues]

_CHUNK_BYTES = 1 << 17
_MAX_IN_MEMORY_BYTES = 4 << 20
_FLUSH_INTERVAL_SECONDS = 1  # a slow source must not look like a stalled upload
_ROWS_PER_EVENT_LOOP_ITERATION = 256  # so that `async for` does not starve other tasks
_GZIP_SIGNATURE = b"\x1f\x8b"


class ReplayableFileBody:
    """A request body that reads its file from the start on every iteration."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)

    def __iter__(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from _iter_file_chunks(file)


class _ReplayableRowsBody:
    """A request body that encodes its rows from the start on every iteration."""

    def __init__(self, rows: Iterable[FeatureValues], ids: Iterable[object] | None) -> None:
        self._rows = rows
        self._ids = ids

    def __iter__(self) -> Iterator[bytes]:
        return _buffer_lines(encode_example_lines(self._rows, self._ids))


def _is_collection(values: object) -> bool:
    return isinstance(values, Sized) and not isinstance(values, Iterator)


def _iter_file_chunks(file: Any) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk.encode() if isinstance(chunk, str) else chunk


def _buffer_lines(lines: Iterator[bytes]) -> Iterator[bytes]:
    """Join `lines` into chunks, and yield each when it is full or the flush interval has passed."""
    buffer = bytearray()
    deadline = time.monotonic() + _FLUSH_INTERVAL_SECONDS
    for line in lines:
        buffer += line
        if len(buffer) >= _CHUNK_BYTES or time.monotonic() > deadline:
            yield bytes(buffer)
            buffer = bytearray()
            deadline = time.monotonic() + _FLUSH_INTERVAL_SECONDS
    yield bytes(buffer)


class BatchRequestBody(NamedTuple):
    body: Iterable[bytes]
    headers: dict[str, str]
    is_replayable: bool

    @classmethod
    def from_source(cls, source: Any, ids: Iterable[object] | None, is_recorded: bool) -> Self:
        is_path = isinstance(source, str | os.PathLike)
        if not (is_path or hasattr(source, "read")):
            if is_recorded and ids is None:
                raise TypeError("record=True needs ids, such as ids=frame['id']")
            body = _ReplayableRowsBody(source, ids)
            if is_recorded and _is_collection(source) and _is_collection(ids):
                return cls(body, {}, is_replayable=True)
            return cls(iter(body), {}, is_replayable=False)
        if ids is not None:
            raise TypeError("ids must be None for a file, which contains its own ids")
        chunks = iter(ReplayableFileBody(source)) if is_path else _iter_file_chunks(source)
        first_chunk = next(chunks, b"")
        headers = {"content-encoding": "gzip"} if first_chunk.startswith(_GZIP_SIGNATURE) else {}
        if is_path and Path(source).is_file():  # a pipe can be read only once
            return cls(ReplayableFileBody(source), headers, is_replayable=True)
        return cls(chain([first_chunk], chunks), headers, is_replayable=False)


def create_spool_file() -> IO[bytes]:
    return SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)


class Batch(Iterator[PredictionResponse], AsyncIterator[PredictionResponse]):
    """An iterator over the predictions of a batch, in input order, for `for` and `async for`.

    An invalid row raises `ClientError` when it is reached, and iteration can continue after it.
    The response is spooled to a temporary file, so a slow consumer blocks neither a connection nor
    the server.
    """

    def __init__(self, response_file: IO[bytes], keep_errors: bool) -> None:
        """Take ownership of `response_file`."""
        self._should_keep_errors = keep_errors
        self._file = response_file
        self._finalizer = weakref.finalize(self, self._file.close)
        self.summary = self._read_summary()
        self._remaining_count = self.summary["rows"]
        self._file.seek(0)

    def _read_summary(self) -> BatchSummary:
        self._file.seek(max(0, self._file.seek(0, io.SEEK_END) - _CHUNK_BYTES))
        last_line = self._file.read().rstrip().rpartition(b"\n")[2]
        with suppress(msgspec.DecodeError):
            trailer = msgspec.json.decode(last_line, type=dict[str, Any])
            if "summary" in trailer:
                return trailer["summary"]  # type: ignore[no-any-return]
            if "error" in trailer and "line" not in trailer:
                raise ClientError(trailer["error"], None, trailer)
        raise NoAnswerError("the response was truncated before its summary")

    def __next__(self) -> PredictionResponse:
        if self._remaining_count == 0:
            self._finalizer()
            raise StopIteration
        self._remaining_count -= 1
        prediction = msgspec.json.decode(self._file.readline())
        if "error" in prediction and not self._should_keep_errors:
            raise ClientError(prediction["error"], None, prediction)
        return prediction  # type: ignore[no-any-return]

    async def __anext__(self) -> PredictionResponse:
        if self._remaining_count % _ROWS_PER_EVENT_LOOP_ITERATION == 0:
            await asyncio.sleep(0)
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None
