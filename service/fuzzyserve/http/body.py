"""Reads request bodies in bounded chunks, with size limits and gzip or deflate decompression."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator

from fastapi import Depends, params
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope

from fuzzyserve.errors import (
    BadRequestError,
    ContentTooLargeError,
    RequestTimeoutError,
    UnsupportedEncodingError,
)
from fuzzyserve.http.asgi import get_header
from fuzzyserve.http.capacity import get_resources
from fuzzyserve.settings import Settings
from ruleengine.utils.errors import InputError, format_value

MAX_ADMIN_BODY_BYTES = 1 << 16

_DECOMPRESSION_CHUNK_BYTES = 1 << 18
_RATIO_CHECK_THRESHOLD_BYTES = 1 << 25  # smaller bodies may have any compression ratio
_GZIP_MEDIA_TYPES = (b"application/gzip", b"application/x-gzip")
_GZIP_SIGNATURE = b"\x1f\x8b"


class _StreamDecompressor:
    """Decompresses a gzip or deflate stream with any number of members."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._wbits = 31 if encoding == "gzip" else 15
        self._decompressor = zlib.decompressobj(self._wbits)

    def decompress_chunk(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._decompressor.eof:
                self._decompressor = zlib.decompressobj(self._wbits)
            try:
                yield self._decompressor.decompress(data, _DECOMPRESSION_CHUNK_BYTES)
                while not self._decompressor.eof:
                    tail = self._decompressor.unconsumed_tail
                    chunk = self._decompressor.decompress(tail, _DECOMPRESSION_CHUNK_BYTES)
                    if not chunk:
                        break
                    yield chunk
            except zlib.error as error:
                raise BadRequestError(f"the body is not valid {self._encoding}: {error}") from None
            data = self._decompressor.unused_data

    def check_complete(self) -> None:
        if not self._decompressor.eof:
            raise BadRequestError(f"the {self._encoding} body is truncated")


async def iter_body_chunks(
    scope: Scope,
    receive: Receive,
    max_bytes: int,
    settings: Settings,
    first_message: Message | None = None,
) -> AsyncIterator[bytes]:
    """Yield the decompressed body, which may have at most `max_bytes`.

    `first_message` is a message that the caller has already received.
    """
    size_error = ContentTooLargeError(f"the body is larger than the limit of {max_bytes:,} bytes")
    if int(get_header(scope, b"content-length") or 0) > max_bytes:
        raise size_error
    encoding = get_header(scope, b"content-encoding").strip().lower()
    if encoding not in (b"", b"identity", b"gzip", b"x-gzip", b"deflate"):
        encoding_name = format_value(encoding.decode("latin-1"))
        raise UnsupportedEncodingError(f"the encoding {encoding_name} is not supported; use gzip")
    content_type = get_header(scope, b"content-type")
    is_gzip = b"gzip" in encoding or content_type.startswith(_GZIP_MEDIA_TYPES)
    decompressor = _StreamDecompressor("gzip") if is_gzip else None
    if encoding == b"deflate":
        decompressor = _StreamDecompressor("deflate")
    stall_seconds = settings.stall_seconds
    body_bytes = received_bytes = 0
    has_more_body = True
    while has_more_body:
        try:
            async with asyncio.timeout(stall_seconds):
                message = first_message or await receive()
        except TimeoutError:
            raise RequestTimeoutError(f"the body stalled for {stall_seconds:g} seconds") from None
        first_message = None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        data = message.get("body", b"")
        has_more_body = message.get("more_body", False)
        if body_bytes == 0 and not is_gzip and data.startswith(_GZIP_SIGNATURE):
            raise BadRequestError("the body is gzip; send the header 'Content-Encoding: gzip'")
        received_bytes += len(data)
        max_inflated_bytes = max(
            _RATIO_CHECK_THRESHOLD_BYTES, settings.max_inflation * received_bytes
        )
        for chunk in decompressor.decompress_chunk(data) if decompressor else [data]:
            body_bytes += len(chunk)
            if body_bytes > max_bytes:
                raise size_error
            if body_bytes > max_inflated_bytes:
                raise ContentTooLargeError(
                    f"the body inflates to over {settings.max_inflation:,} times its size, which "
                    "is the limit; if that is intended, send it without gzip"
                )
            yield chunk
            if decompressor:
                await asyncio.sleep(0)  # one message can inflate to hundreds of megabytes
    if decompressor:
        decompressor.check_complete()


async def read_full_body(
    scope: Scope,
    receive: Receive,
    max_bytes: int,
    settings: Settings,
    first_message: Message | None = None,
) -> bytes:
    """Read the whole body, within the memory limit that the worker's requests share."""
    limiter = get_resources(scope).body_limiter
    chunks = []
    body_bytes = 0
    try:
        async for chunk in iter_body_chunks(scope, receive, max_bytes, settings, first_message):
            limiter.acquire(len(chunk), already_acquired=body_bytes)
            body_bytes += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        limiter.release(body_bytes)


async def parse_json_body[Schema: BaseModel](
    request: Request, schema: type[Schema], max_bytes: int, settings: Settings
) -> Schema:
    """Parse the body as JSON regardless of its content type. An empty body counts as `{}`."""
    body = await read_full_body(request.scope, request.receive, max_bytes, settings)
    try:
        return schema.model_validate_json(body or b"{}")
    except ValidationError as error:
        raise InputError.from_validation(error) from None


def require_complete_body(settings: Settings) -> list[params.Depends]:
    """Keep a route that has no use for the body from acting on an incomplete request."""

    async def discard_body(request: Request) -> None:
        await read_full_body(request.scope, request.receive, MAX_ADMIN_BODY_BYTES, settings)

    return [Depends(discard_body)]
