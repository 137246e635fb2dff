"""Splits the NDJSON or CSV body of a batch into jobs, each of which predicts a chunk of rows."""

import asyncio
import io
import re
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from fuzzyserve.decisions.batch import RecordingPredictor
from fuzzyserve.serving.csv import make_csv_mirror_job, predict_csv_rows
from fuzzyserve.serving.multi_model import MultiModelPredictor
from fuzzyserve.serving.predictor import ExplainOptions, ResponseChunk, encode_error_line
from fuzzyserve.serving.traffic_mirror import MirrorJob
from ruleengine.utils.errors import InputError, format_value

# Lazy, and first used on the executor, so that NDJSON requests never wait for this import.
lazy from ruleengine.io.csv_stream import (
    CsvRowBatch,
    CsvStream,
    is_delimited_text,
    make_header_error,
    open_csv_stream,
)

CSV_MEDIA_TYPES = ("text/csv", "text/tab-separated-values")

_MAX_CHUNK_BYTES = 1 << 20
_MAX_PREFIX_LINES = 100  # a CSV header must be within this many lines
_NEWLINE = ord("\n")
# The signatures of a JSON array of records, a workbook (ZIP), Parquet and ARFF.
_UNSUPPORTED_FORMAT_PATTERN = re.compile(
    rb"\s*+\[\s*+\{|PK\x03\x04|PAR1|(?:\s++|%[^\r\n]*+)*+@(?i:relation)\s"
)
_JSON_START_PATTERN = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")

type BatchJob = Callable[[], ResponseChunk]
type RowMirror = Callable[[MirrorJob], None]  # receives each chunk during a rollout


class LineChunk(NamedTuple):
    first_line_number: int  # 1-based
    line_count: int
    text: bytes | None  # `None` for a single line that exceeds the length limit


def _count_newlines(chunk: bytes, start: int, size: int) -> int:
    """Count the newlines in `size` bytes from `start`, many times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8)[start : start + size] == _NEWLINE))


async def iter_line_chunks(
    chunks: AsyncIterator[bytes], max_line_bytes: int, max_lines: int
) -> AsyncIterator[LineChunk]:
    """Yield chunks of at most `max_lines` whole lines as soon as they are complete.

    The text of a line longer than `max_line_bytes` is discarded.
    """
    line_number = 1
    partial_line: list[bytes] = []
    partial_line_bytes = 0
    async for chunk in chunks:
        start = 0
        while start < len(chunk):
            window_bytes = min(_MAX_CHUNK_BYTES, max_line_bytes)
            while (line_count := _count_newlines(chunk, start, window_bytes)) > max_lines:
                window_bytes //= 2
            if line_count == 0:
                partial_line.append(chunk[start : start + window_bytes])
                partial_line_bytes += len(partial_line[-1])
                start += window_bytes
                if partial_line_bytes > max_line_bytes:
                    partial_line.clear()
                continue
            first_line_end = chunk.index(b"\n", start)
            if partial_line_bytes + first_line_end - start > max_line_bytes:
                end = first_line_end + 1
                line_count = 1
                yield LineChunk(line_number, line_count, None)
            else:
                end = chunk.rindex(b"\n", start, start + window_bytes) + 1
                text = b"".join([*partial_line, memoryview(chunk)[start:end]])
                yield LineChunk(line_number, line_count, text)
            line_number += line_count
            partial_line = []
            partial_line_bytes = 0
            start = end
    if partial_line_bytes:
        is_too_long = partial_line_bytes > max_line_bytes
        yield LineChunk(line_number, 1, None if is_too_long else b"".join(partial_line))


async def normalize_newlines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Convert every line ending to LF, including a CRLF that spans two chunks."""
    is_after_cr = False
    async for chunk in chunks:
        if chunk:
            text = chunk.removeprefix(b"\n") if is_after_cr else chunk
            is_after_cr = chunk.endswith(b"\r")
            yield text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class _BodyPrefix:
    """The first lines of a body, which may hold a CSV title or header."""

    def __init__(self, max_bytes: int) -> None:
        self.chunks: list[bytes] = []
        self.text = bytearray()
        self.has_json_line = self.is_complete = False
        self._max_bytes = max_bytes

    async def record_chunks(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Yield at most `max_bytes` of `chunks`, and keep each chunk for `replay_chunks`."""
        remaining_bytes = self._max_bytes
        while remaining_bytes > 0 and (chunk := await anext(chunks, None)) is not None:
            self.chunks.append(chunk)
            yield chunk[:remaining_bytes]
            remaining_bytes -= len(chunk)

    async def replay_chunks(self, remaining_chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        while self.chunks:
            yield self.chunks.pop(0)
        async for chunk in remaining_chunks:
            yield chunk

    def add_lines(self, line_chunk: LineChunk) -> None:
        lines = io.BytesIO(line_chunk.text or b"")
        for line_number, line in enumerate(lines, line_chunk.first_line_number):
            self.has_json_line = bool(_JSON_START_PATTERN.match(line))
            self.is_complete = self.has_json_line or line_number > _MAX_PREFIX_LINES
            if self.is_complete:
                return
            self.text += line


@dataclass(frozen=True)
class BatchReader:
    predictor: MultiModelPredictor
    explain: ExplainOptions | None
    mirror_rows: RowMirror | None
    max_line_bytes: int
    executor: Executor

    async def iter_jobs(
        self, chunks: AsyncIterator[bytes], content_type: bytes
    ) -> AsyncIterator[BatchJob]:
        """Yield the jobs of a body.

        The format is detected from the content, because clients often send a default content type.
        """
        prefix = _BodyPrefix(self.max_line_bytes)
        streams = None
        prefix_chunks = normalize_newlines(prefix.record_chunks(chunks))
        async for line_chunk in self._split_line_chunks(prefix_chunks):
            prefix.add_lines(line_chunk)
            if prefix.text.strip():
                streams = await self._run_in_executor(self._open_csv_streams, prefix)
            if streams or prefix.is_complete:
                break
        if (
            streams is None
            and prefix.chunks
            and _UNSUPPORTED_FORMAT_PATTERN.match(prefix.chunks[0])
        ):
            raise InputError(
                "a batch must be NDJSON or CSV, not a JSON array, a workbook, Parquet or ARFF"
            )
        if streams is None and prefix.text.strip() and not prefix.has_json_line:
            has_csv_media_type = content_type.decode("latin-1").lower().startswith(CSV_MEDIA_TYPES)
            await self._run_in_executor(self._raise_if_csv, prefix, has_csv_media_type)
        body = prefix.replay_chunks(chunks)
        jobs = self._iter_csv_jobs(streams, body) if streams else self._iter_json_jobs(body)
        async for job in jobs:
            yield job

    def _split_line_chunks(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[LineChunk]:
        max_lines = min(
            predictor.get_max_chunk_lines(bool(self.explain))
            for predictor in self.predictor.predictors
        )
        return iter_line_chunks(chunks, self.max_line_bytes, max_lines)

    def _run_in_executor[T](
        self, function: Callable[..., T], *arguments: object
    ) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self.executor, function, *arguments)

    def _open_csv_streams(self, prefix: _BodyPrefix) -> list[CsvStream] | None:
        """Return a CSV stream for each model, or `None` if `prefix` has no header for the first."""
        text = bytes(prefix.text)
        streams: list[CsvStream] = []
        for predictor, policy in zip(
            self.predictor.predictors, self.predictor.policies, strict=True
        ):
            manifest = predictor.model.manifest
            stream = open_csv_stream(
                text, manifest, self.max_line_bytes, policy.get_fields(manifest)
            )
            if stream and (not streams or stream.has_same_header(streams[0])):
                streams.append(stream)
            elif streams:
                error = make_header_error(text, predictor.model.manifest)
                raise InputError(
                    f"for the model {format_value(predictor.model_revision.model)}: {error}",
                    error.field,
                )
            else:
                return None
        return streams

    def _raise_if_csv(self, prefix: _BodyPrefix, has_csv_media_type: bool) -> None:
        """Raise the header error if a body without a usable header appears to be CSV."""
        if has_csv_media_type or is_delimited_text(bytes(prefix.text)):
            raise make_header_error(bytes(prefix.text), self.predictor.predictors[0].model.manifest)

    async def _iter_json_jobs(self, body: AsyncIterator[bytes]) -> AsyncIterator[BatchJob]:
        predict_lines = self.predictor.predict_lines
        async for first_line_number, line_count, text in self._split_line_chunks(body):
            if text is None:
                yield partial(self._build_line_length_error, first_line_number)
            else:
                if self.mirror_rows:
                    score_lines = methodcaller("score_lines", text, line_count)
                    self.mirror_rows(MirrorJob(score_lines, line_count, len(text)))
                yield partial(predict_lines, text, first_line_number, line_count, self.explain)

    async def _iter_csv_jobs(
        self, streams: list[CsvStream], body: AsyncIterator[bytes]
    ) -> AsyncIterator[BatchJob]:
        """Parse the chunks sequentially, since a row can span two. Only predictions overlap."""

        async def create_job(read_batch: Callable[[CsvStream], CsvRowBatch]) -> BatchJob:
            row_batches = await self._run_in_executor(lambda: list(map(read_batch, streams)))
            if self.mirror_rows and row_batches[0].line_numbers:
                self.mirror_rows(make_csv_mirror_job(row_batches[0]))
            if isinstance(self.predictor, RecordingPredictor):
                return partial(self.predictor.predict_csv_rows, row_batches[0], self.explain)
            return partial(predict_csv_rows, self.predictor, self.explain, row_batches)

        next_line_number = 1
        line_chunks = self._split_line_chunks(normalize_newlines(body))
        async for first_line_number, line_count, text in line_chunks:
            if text is None:
                yield await create_job(methodcaller("flush_rows", first_line_number, False))
                yield partial(self._build_line_length_error, first_line_number)
            else:
                yield await create_job(methodcaller("read_rows", text, first_line_number))
            next_line_number = first_line_number + line_count
        yield await create_job(methodcaller("flush_rows", next_line_number, True))

    def _build_line_length_error(self, line_number: int) -> ResponseChunk:
        error = InputError(f"the line is longer than the limit of {self.max_line_bytes:,} bytes")
        alongside_error_counts = (1,) * len(self.predictor.alongside_names)
        return ResponseChunk(encode_error_line(line_number, error), 1, 1, alongside_error_counts)
