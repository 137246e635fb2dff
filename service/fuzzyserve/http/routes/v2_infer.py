"""The Open Inference Protocol's `infer` routes, as plain ASGI like `/classify`."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from urllib.parse import parse_qsl

from pydantic import Field, ValidationError
from starlette.types import Receive, Scope, Send

from fuzzyserve.codecs.v2.messages import decode_request_message
from fuzzyserve.errors import NotFoundError
from fuzzyserve.http.access import check_classify_request
from fuzzyserve.http.asgi import JSON_CONTENT_TYPE_HEADER, FastPathHandler, get_header
from fuzzyserve.http.capacity import get_resources
from fuzzyserve.http.protocol import cancel_on_disconnect
from fuzzyserve.http.v2_body import (
    JSON_SIZE_HEADER_KEY,
    MemoryReservation,
    parse_json_size_header,
    read_tensor_body,
    split_body,
)
from fuzzyserve.serving.consistency import RevisionWaiter
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.replica import Replica
from fuzzyserve.serving.routing import is_canary_id, select_batch_replica
from fuzzyserve.serving.traffic_mirror import MirrorJob
from fuzzyserve.serving.v2 import EncodedResponse, InferenceTask
from fuzzyserve.settings import Settings
from ruleengine.core.features import FrozenModel
from ruleengine.utils.errors import InputError, format_value

INFERENCE_ROUTES = ("/v2/models/{name}/infer", "/v2/models/{name}/versions/{version}/infer")

_INFER_PATH_PATTERN = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_BINARY_CONTENT_TYPE_HEADER = (b"content-type", b"application/octet-stream")
_MAX_INLINE_BODY_BYTES = 1 << 14  # bodies up to this size are parsed on the event loop
_SEND_CHUNK_BYTES = 1 << 16
_TIME_SLICE_SECONDS = 0.02


class InferenceOptions(FrozenModel):
    min_revision: int = Field(default=0, ge=0, description="Wait briefly for this revision")
    version: str | None = Field(default=None, description="Like the version in the path")


@lru_cache(maxsize=256)
def get_route_pattern(path: str) -> str:
    """Return the route pattern of an `infer` path, and any other path unchanged."""
    match = _INFER_PATH_PATTERN.fullmatch(path)
    if match is None:
        return path
    return INFERENCE_ROUTES[0] if match[2] is None else INFERENCE_ROUTES[1]


def get_version_replica(active: Replica, version: str | None) -> Replica:
    """Return the active version or a rollout's, and raise `NotFoundError` for any other."""
    rollout = active.rollout
    if version is None or version == str(active.version.number):
        return active
    if rollout and version == str(rollout.settings.version):
        return rollout.candidate
    raise NotFoundError(
        f"version {format_value(version)} of {format_value(active.keys.name)} is not being "
        f"served; the active version is {active.version.number}",
        "version",
    )


def _create_task(
    active: Replica, version: str | None, json_data: bytes | memoryview, binary_data: memoryview
) -> tuple[InferenceTask, Callable[[], None] | None]:
    """In a rollout, also return the function that mirrors the request on the event loop."""
    replica = get_version_replica(active, version)
    message = decode_request_message(json_data)
    task = InferenceTask(replica.served_predictor, message, binary_data)
    rollout = active.rollout
    if rollout is None or replica is not active or not task.row_count:
        return task, None
    if version is None and task.row_count > 1:
        replica = select_batch_replica(active, rollout)
    elif version is None and is_canary_id(rollout.settings, message.id):
        replica = rollout.candidate
    if replica is not active:
        task = InferenceTask(replica.served_predictor, message, binary_data)
    job = MirrorJob(
        lambda predictor: InferenceTask(predictor, message, binary_data).score_rows(),
        task.row_count,
        len(json_data) + len(binary_data),
    )
    return task, partial(rollout.mirror.add_rows, replica is not active, job)


@lru_cache(maxsize=256)
def _parse_request_target(path: str, query: bytes) -> tuple[str, str | None, int]:
    """Return the model name, the version if there is one, and the minimum revision."""
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    try:
        options = InferenceOptions.model_validate(dict(pairs))
    except ValidationError as error:
        raise InputError.from_validation(error) from None
    ((name, version),) = _INFER_PATH_PATTERN.findall(path)
    return name, version or options.version, options.min_revision


class InferenceRoute:
    def __init__(
        self, manager: ModelManager, revision_waiter: RevisionWaiter, settings: Settings
    ) -> None:
        self._manager = manager
        self._revision_waiter = revision_waiter
        self._settings = settings
        self._max_inline_bytes = min(_MAX_INLINE_BODY_BYTES, settings.max_tensor_bytes)

    def _validate_request(self, scope: Scope) -> tuple[str, str | None, int]:
        check_classify_request(scope, self._settings)
        return _parse_request_target(scope["path"], scope["query_string"])

    def _is_small_json_object(self, body: bytes) -> bool:
        return body[:1] == b"{" and len(body) <= self._max_inline_bytes

    def bind_fast_path(self, scope: Scope) -> FastPathHandler | None:
        name, version, min_revision = self._validate_request(scope)
        if min_revision or get_header(scope, JSON_SIZE_HEADER_KEY):
            return None
        return partial(self._try_fast_path, name, version)

    def _try_fast_path(self, name: str, version: str | None, body: bytes) -> bytes | None:
        if not self._is_small_json_object(body):
            return None
        active = self._manager.get_loaded_replica(name)
        task, mirror_request = _create_task(active, version, *split_body(body, None))
        if task.has_binary_output or not task.can_run_inline:
            return None
        response = b"".join(task.predict_single_row().chunks)
        if mirror_request:  # last, because `__call__` gets the request again after an error
            mirror_request()
        return response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, version, min_revision = self._validate_request(scope)
        json_size = parse_json_size_header(scope)
        if min_revision:
            await self._revision_waiter.wait_for_revision(name, min_revision)
        active = self._manager.get_loaded_replica(name)
        get_version_replica(active, version)  # fails before the body is read
        message = await receive()
        body = message.get("body", b"")
        with MemoryReservation(get_resources(scope).tensor_limiter) as reservation:
            # Nearly every single example is uncompressed JSON that arrives in one message.
            if message.get("more_body", True) or not self._is_small_json_object(body):
                body = await read_tensor_body(scope, receive, message, self._settings, reservation)
            is_small = len(body) <= self._max_inline_bytes
            create_task = partial(_create_task, active, version, *split_body(body, json_size))
            task, mirror_request = (
                create_task() if is_small else await _run_in_executor(scope, create_task)
            )
            if mirror_request:
                mirror_request()
            if is_small and task.can_run_inline:
                await _send_response(send, task.predict_single_row())
                return
            reservation.reserve_bytes(task.estimate_memory_bytes())
            async with cancel_on_disconnect(scope):
                steps = task.iter_steps()
                while (response := await _run_in_executor(scope, _run_time_slice, steps)) is None:
                    pass
                await _send_response(send, response)


def _run_in_executor[T](
    scope: Scope, function: Callable[..., T], *arguments: object
) -> asyncio.Future[T]:
    pool = get_resources(scope).tensor_pool
    return asyncio.get_running_loop().run_in_executor(pool, function, *arguments)


def _run_time_slice(steps: Iterator[EncodedResponse | None]) -> EncodedResponse | None:
    """Advance `steps` for one time slice, and return the response if it is complete.

    Time slices let requests share the threads, and let a disconnected request be cancelled.
    """
    deadline = time.monotonic() + _TIME_SLICE_SECONDS
    while (response := next(steps)) is None and time.monotonic() < deadline:
        pass
    return response


async def _send_response(send: Send, response: EncodedResponse) -> None:
    headers = [JSON_CONTENT_TYPE_HEADER]
    if response.json_size is not None:
        headers = [_BINARY_CONTENT_TYPE_HEADER, (JSON_SIZE_HEADER_KEY, b"%d" % response.json_size)]
    if response.total_size is not None:
        headers.append((b"content-length", b"%d" % response.total_size))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    buffered_chunks = []
    buffered_bytes = 0
    for chunk in response.chunks:
        buffered_chunks.append(chunk)
        buffered_bytes += len(chunk)
        if buffered_bytes >= _SEND_CHUNK_BYTES:
            body = b"".join(buffered_chunks)
            await send({"type": "http.response.body", "body": body, "more_body": True})
            buffered_chunks = []
            buffered_bytes = 0
            await asyncio.sleep(0)  # sending to a fast client never yields to the event loop
    await send({"type": "http.response.body", "body": b"".join(buffered_chunks)})
