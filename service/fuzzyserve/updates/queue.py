"""Queues a worker's updates by model, so that concurrent updates share a commit."""

import logging
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from fuzzyserve.errors import ServiceError, UnavailableError
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.update_stream import RULES_KIND
from fuzzyserve.updates.planning import MAX_COMMIT_BATCH_BYTES, UpdateRequest
from fuzzyserve.updates.writer import UpdateWriter

logger = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 256 << 20

_MAX_CONCURRENT_MODELS = 16


@dataclass
class _ModelQueue:
    requests: deque[UpdateRequest] = field(default_factory=deque)
    has_stream_entries: bool = False

    def pop_batch(self) -> list[UpdateRequest]:
        """Remove consecutive requests of one kind with distinct keys, or one request of edits."""
        first = self.requests.popleft()
        batch = [first]
        batch_bytes = len(first.body)
        key_hashes = {first.key_hash}
        while self.requests and first.kind == self.requests[0].kind != RULES_KIND:
            request = self.requests[0]
            batch_bytes += len(request.body)
            if batch_bytes > MAX_COMMIT_BATCH_BYTES or (
                request.key_hash and request.key_hash in key_hashes
            ):
                break
            key_hashes.add(request.key_hash)
            batch.append(self.requests.popleft())
        return batch


class UpdateQueues:
    """A model has a queue only while a task for it is running or scheduled."""

    def __init__(self, store: ModelStore, manager: ModelManager, writer: UpdateWriter) -> None:
        self._store = store
        self._manager = manager
        self._writer = writer
        self._queues: dict[str, _ModelQueue] = {}
        self._queued_bytes = 0
        self._lock = threading.Lock()
        self._thread_pool = ThreadPoolExecutor(_MAX_CONCURRENT_MODELS, thread_name_prefix="writer")

    def submit_request(self, name: str, request: UpdateRequest) -> None:
        with self._lock:
            if self._queued_bytes > MAX_QUEUED_BYTES:
                raise UnavailableError(
                    f"the queued updates exceed {MAX_QUEUED_BYTES >> 20} MiB; retry the request"
                )
            self._queued_bytes += len(request.body)
            self._get_or_create_queue(name).requests.append(request)

    def poll_update_streams(self) -> None:
        """Schedule the models that have stream entries, until the worker stops."""
        manager = self._manager
        while not manager.stop_event.wait(manager.compute_poll_interval()):
            for name in self._store.update_streams.list_pending_models(list(manager.replicas)):
                with self._lock:
                    self._get_or_create_queue(name).has_stream_entries = True

    def _get_or_create_queue(self, name: str) -> _ModelQueue:
        if name not in self._queues:
            self._queues[name] = _ModelQueue()
            self._thread_pool.submit(self._process_next_batch, name)
        return self._queues[name]

    def _process_next_batch(self, name: str) -> None:
        with self._lock:
            queue = self._queues[name]
            batch = queue.pop_batch() if queue.requests else []
            has_entries = queue.has_stream_entries
            queue.has_stream_entries = False
        if batch:
            self._process_requests(name, batch)
        has_more = has_entries and self._consume_stream_batch(name)
        with self._lock:
            self._queued_bytes -= sum(len(request.body) for request in batch)
            queue.has_stream_entries |= has_more
            has_work = queue.requests or queue.has_stream_entries
            if has_work and not self._manager.stop_event.is_set():
                self._thread_pool.submit(self._process_next_batch, name)  # behind the other models
            else:
                del self._queues[name]

    def _process_requests(self, name: str, batch: list[UpdateRequest]) -> None:
        try:
            self._writer.process_requests(name, batch)
        except Exception as error:
            for request in batch:
                if not request.response_future.done():
                    request.response_future.set_exception(error)

    def _consume_stream_batch(self, name: str) -> bool:
        try:
            return self._writer.consume_stream_batch(name)
        except Exception as error:  # the entries stay pending, for any worker's next poll
            is_unexpected = not isinstance(error, ServiceError)
            logger.warning(
                "Could not learn from the update stream of %r: %s",
                name,
                error,
                exc_info=is_unexpected,
            )
            self._manager.stop_event.wait(1)
            return False
