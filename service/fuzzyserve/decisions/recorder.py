"""Stores the decisions of concurrent requests by group commit."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from fuzzyserve.decisions.recording import DecisionResult, PendingDecision, store_decisions
from fuzzyserve.errors import ServiceError, StorageFullError, UnavailableError
from fuzzyserve.store.decisions import DecisionStore

logger = logging.getLogger(__name__)

_MAX_CONCURRENT_MODELS = 16

type _Waiter = tuple[PendingDecision, asyncio.Future[DecisionResult]]


class DecisionRecorder:
    """A model has one group commit in flight while the next one collects."""

    def __init__(self, store: DecisionStore, check_disk_space: Callable[[], None]) -> None:
        self._store = store
        self._check_disk_space = check_disk_space
        self._waiters: dict[str, list[_Waiter]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._pool = ThreadPoolExecutor(_MAX_CONCURRENT_MODELS, "recorder")

    def store_decisions(
        self, name: str, decisions: Sequence[PendingDecision]
    ) -> list[DecisionResult]:
        """Store `decisions` in a commit of their own. The call blocks, and is thread-safe."""
        try:
            results = store_decisions(self._store, name, decisions)
        except UnavailableError:
            self._check_disk_space()
            raise
        if any(isinstance(result, StorageFullError) for result in results):
            self._check_disk_space()  # an embedded Redis reports a full disk as full memory
        return results

    def submit_decision(
        self, name: str, decision: PendingDecision
    ) -> asyncio.Future[DecisionResult]:
        """Call it only on the event loop."""
        future: asyncio.Future[DecisionResult] = asyncio.Future()
        if name not in self._waiters:
            self._waiters[name] = []
            task = asyncio.create_task(self._commit_until_idle(name))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._waiters[name].append((decision, future))
        return future

    async def _commit_until_idle(self, name: str) -> None:
        loop = asyncio.get_running_loop()
        while waiters := self._waiters[name]:
            self._waiters[name] = []
            decisions, futures = zip(*waiters, strict=True)
            results: list[DecisionResult]
            try:
                results = await loop.run_in_executor(
                    self._pool, self.store_decisions, name, decisions
                )
            except Exception as error:
                results = [_to_service_error(error)] * len(futures)
            for future, result in zip(futures, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)
        del self._waiters[name]


def _to_service_error(error: Exception) -> ServiceError:
    if isinstance(error, ServiceError):
        return error
    logger.error("Could not record decisions", exc_info=error)
    return ServiceError("the decision could not be recorded; the log has the cause")
