"""Header and response helpers for the routes that implement ASGI directly."""

import asyncio
from collections.abc import Callable, Mapping

import msgspec
from starlette.types import Scope, Send

from fuzzyserve.errors import ServiceError, get_status_code, serialize_error
from ruleengine.utils.errors import InputError

type DeferredResult = bytes | InputError | ServiceError
type FastPathResponse = bytes | asyncio.Future[DeferredResult]
# Returns the JSON response to a complete body or its future, or `None` to use the ASGI route.
type FastPathHandler = Callable[[bytes], FastPathResponse | None]
# Validates a request's headers. Its result serves later requests with the same ones, so it must
# depend only on them and on the settings.
type FastPathBinder = Callable[[Scope], FastPathHandler | None]

JSON_CONTENT_TYPE_HEADER = (b"content-type", b"application/json")


def get_header(scope: Scope, name: bytes) -> bytes:
    """Return the first value of the header with the lowercase `name`, or `b""` if absent."""
    headers: list[tuple[bytes, bytes]] = scope["headers"]
    for key, value in headers:
        if key == name:
            return value
    return b""


async def send_json(
    send: Send, status: int, body: bytes, extra_headers: Mapping[str, str] | None = None
) -> None:
    headers = [JSON_CONTENT_TYPE_HEADER, (b"content-length", b"%d" % len(body))]
    if extra_headers:
        headers += [(name.encode(), value.encode()) for name, value in extra_headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_error(send: Send, error: ServiceError | InputError) -> None:
    body = msgspec.json.encode(serialize_error(error))
    await send_json(send, get_status_code(error), body, getattr(error, "headers", None))
