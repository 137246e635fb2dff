"""Handles a batch prediction request of NDJSON or CSV.

Reading and sending in lockstep would deadlock with a client that sends its whole request before it
reads. So one task reads, predicts and writes to a spool, while another sends the spool's contents.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from contextlib import closing

import msgspec
from starlette.types import Message, Receive, Scope, Send

from fuzzyserve.errors import ServiceError, make_error_body
from fuzzyserve.http.asgi import get_header
from fuzzyserve.http.batch_input import BatchJob, BatchReader, RowMirror
from fuzzyserve.http.body import iter_body_chunks
from fuzzyserve.http.capacity import MAX_CONCURRENT_BATCH_JOBS, get_resources
from fuzzyserve.http.response_spool import ResponseSpool
from fuzzyserve.serving.multi_model import MultiModelPredictor
from fuzzyserve.serving.predictor import ExplainOptions, ResponseChunk
from fuzzyserve.settings import Settings

_NDJSON_CONTENT_TYPE_HEADER = (b"content-type", b"application/x-ndjson")
_PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-for", b"x-real-ip")


def _encode_json_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


class BatchHandler:
    """Handles one request, entirely with the model versions that were active at its start."""

    def __init__(
        self,
        predictor: MultiModelPredictor,
        explain: ExplainOptions | None,
        mirror_rows: RowMirror | None,
        settings: Settings,
    ) -> None:
        self._predictor = predictor
        self._explain = explain
        self._mirror_rows = mirror_rows
        self._settings = settings

    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        settings = self._settings
        pool = get_resources(scope).batch_pool
        response_allowed = asyncio.Event()
        if not _should_defer_response(scope, settings):
            response_allowed.set()

        async def receive_message() -> Message:
            message = await receive()
            if not message.get("more_body"):
                response_allowed.set()
            return message

        body_chunks = iter_body_chunks(scope, receive_message, settings.max_batch_bytes, settings)
        reader = BatchReader(
            self._predictor, self._explain, self._mirror_rows, settings.max_example_bytes, pool
        )
        jobs = reader.iter_jobs(body_chunks, get_header(scope, b"content-type"))
        # An error before the first job can still set the response's status code.
        first_job = await anext(jobs, None)
        with closing(ResponseSpool(settings.data_dir, settings.max_spool_bytes)) as spool:
            sender = asyncio.create_task(_send_spooled_response(spool, send, response_allowed))
            try:
                final_line = await self._run_jobs(first_job, jobs, spool, pool)
                spool.finish(_encode_json_line(final_line))
                response_allowed.set()
                await _drain_request_until_sent(receive, sender)
            finally:
                sender.cancel()

    async def _run_jobs(
        self,
        first_job: BatchJob | None,
        jobs: AsyncIterator[BatchJob],
        spool: ResponseSpool,
        pool: Executor,
    ) -> object:
        """Spool every job's predictions, and return the final line: the summary or an error."""
        loop = asyncio.get_running_loop()
        pending_jobs: asyncio.Queue[asyncio.Future[ResponseChunk] | Exception | None]
        pending_jobs = asyncio.Queue(MAX_CONCURRENT_BATCH_JOBS - 1)

        async def start_jobs(job: BatchJob | None) -> None:
            try:
                while job is not None:
                    await pending_jobs.put(loop.run_in_executor(pool, job))
                    job = await anext(jobs, None)
                await pending_jobs.put(None)
            except Exception as error:
                await pending_jobs.put(error)

        producer = asyncio.create_task(start_jobs(first_job))
        row_count = error_count = 0
        alongside_error_counts = Counter[int]()
        try:
            while (future := await pending_jobs.get()) is not None:
                if isinstance(future, Exception):
                    raise future
                chunk = await future
                await spool.write(chunk.text)
                row_count += chunk.row_count
                error_count += chunk.error_count
                alongside_error_counts.update(dict(enumerate(chunk.alongside_error_counts)))
        except ServiceError as error:
            return make_error_body(error, error.field)
        finally:
            producer.cancel()
        return {"summary": self._build_summary(row_count, error_count, alongside_error_counts)}

    def _build_summary(
        self, row_count: int, error_count: int, alongside_error_counts: Counter[int]
    ) -> dict[str, object]:
        primary, *alongside = (predictor.model_revision for predictor in self._predictor.predictors)
        summary: dict[str, object] = {
            "rows": row_count,
            "errors": error_count,
            "version": primary.version,
            **self._predictor.policies[0].get_response_fields(),
        }
        if self._predictor.predictors[0].is_original:
            summary["original"] = True
        if alongside:
            summary["alongside"] = {
                revision.model: {
                    "errors": alongside_error_counts[model_index],
                    "version": revision.version,
                    **self._predictor.policies[1 + model_index].get_response_fields(),
                }
                for model_index, revision in enumerate(alongside)
            }
        return summary


async def _drain_request_until_sent(receive: Receive, sender: asyncio.Task[None]) -> None:
    """Discard input until `sender` ends: after an error, the client may still be sending."""

    async def discard_messages() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    receiver = asyncio.create_task(discard_messages())
    try:
        await asyncio.wait([receiver, sender], return_when=asyncio.FIRST_COMPLETED)
    finally:
        receiver.cancel()


def _should_defer_response(scope: Scope, settings: Settings) -> bool:
    """Return whether the response must wait for the end of the request body.

    Proxies such as nginx stop forwarding a request body once the response has started.
    """
    if settings.hold_batch_replies is not None:
        return settings.hold_batch_replies
    return scope["http_version"] == "1.0" or any(get_header(scope, name) for name in _PROXY_HEADERS)


async def _send_spooled_response(
    spool: ResponseSpool, send: Send, response_allowed: asyncio.Event
) -> None:
    await response_allowed.wait()
    await send(
        {"type": "http.response.start", "status": 200, "headers": [_NDJSON_CONTENT_TYPE_HEADER]}
    )
    async for chunk in spool:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
