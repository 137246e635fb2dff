"""Reads the body of an inference request: JSON, optionally followed by binary tensors."""

from types import TracebackType
from typing import Self

import numpy as np
from starlette.types import Message, Receive, Scope

from fuzzyserve.errors import ContentTooLargeError
from fuzzyserve.http.asgi import get_header
from fuzzyserve.http.body import iter_body_chunks
from fuzzyserve.http.capacity import CapacityLimiter
from fuzzyserve.settings import Settings
from ruleengine.utils.errors import InputError

JSON_SIZE_HEADER_NAME = "Inference-Header-Content-Length"
JSON_SIZE_HEADER_KEY = JSON_SIZE_HEADER_NAME.lower().encode()
MAX_JSON_BYTES = 16 << 20  # scanning the JSON for tensors holds the GIL

_EMPTY_BINARY_DATA = memoryview(b"")
_ALIGNMENT_BYTES = 8
_INITIAL_CAPACITY_BYTES = 1 << 16


class MemoryReservation:
    """One request's reservation of the worker's tensor memory, released on exit."""

    def __init__(self, limiter: CapacityLimiter) -> None:
        self._limiter = limiter
        self._reserved_bytes = 0

    def reserve_bytes(self, size: int) -> None:
        self._limiter.acquire(size, already_acquired=self._reserved_bytes)
        self._reserved_bytes += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._limiter.release(self._reserved_bytes)


def parse_json_size_header(scope: Scope) -> int | None:
    if not (header_value := get_header(scope, JSON_SIZE_HEADER_KEY)):
        return None
    if not (header_value.isdigit() and len(header_value) < 20 and int(header_value)):
        raise InputError(
            f"{JSON_SIZE_HEADER_NAME} must be the size in bytes of the request's JSON",
            JSON_SIZE_HEADER_NAME,
        )
    json_size = int(header_value)
    _check_json_size(json_size)
    return json_size


def _check_json_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise ContentTooLargeError(
            f"the JSON is larger than the limit of {MAX_JSON_BYTES:,} bytes; send binary tensors, "
            "or fewer rows"
        )


def split_body(
    body: bytes | memoryview, json_size: int | None
) -> tuple[bytes | memoryview, memoryview]:
    """Return the JSON and the binary data of `body`."""
    if json_size is None:
        return body, _EMPTY_BINARY_DATA
    if json_size > len(body):
        raise InputError(
            f"{JSON_SIZE_HEADER_NAME} is more than the body's {len(body):,} bytes",
            JSON_SIZE_HEADER_NAME,
        )
    return body[:json_size], memoryview(body)[json_size:]


async def read_tensor_body(
    scope: Scope,
    receive: Receive,
    first_message: Message,
    settings: Settings,
    reservation: MemoryReservation,
) -> memoryview:
    """Read the body into a buffer in which the binary data is aligned, so it needs no copy."""
    max_bytes = settings.max_tensor_bytes
    json_size = parse_json_size_header(scope)
    content_length = int(get_header(scope, b"content-length") or 0)
    if json_size is None and content_length <= max_bytes:
        _check_json_size(content_length)
    start = end = -(json_size or 0) % _ALIGNMENT_BYTES
    # The pages of an uninitialized array use memory only once they are written.
    buffer = np.empty(start + min(content_length or _INITIAL_CAPACITY_BYTES, max_bytes), np.uint8)
    async for chunk in iter_body_chunks(scope, receive, max_bytes, settings, first_message):
        reservation.reserve_bytes(len(chunk))
        if json_size is None:
            _check_json_size(end + len(chunk))
        if end + len(chunk) > len(buffer):  # the body is compressed or has no Content-Length
            resized_buffer = np.empty(min(8 * (end + len(chunk)), start + max_bytes), np.uint8)
            resized_buffer[:end] = buffer[:end]
            buffer = resized_buffer
        buffer.data[end : end + len(chunk)] = chunk
        end += len(chunk)
    return buffer.data[start:end].toreadonly()
