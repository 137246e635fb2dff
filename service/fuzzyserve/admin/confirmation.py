"""Waits until every live worker has applied a stored change. The call blocks."""

from collections.abc import Callable

from fuzzyserve.concurrency import wait_until
from fuzzyserve.errors import UnavailableError, UnconfirmedChangeError
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.store.coordination import WorkerStatus
from fuzzyserve.store.repository import ModelStore


def wait_for_workers(
    store: ModelStore,
    manager: ModelManager,
    timeout_seconds: float,
    are_updated: Callable[[list[WorkerStatus]], bool],
) -> None:
    def is_confirmed() -> bool:
        is_reconnecting = manager.is_reconnecting()
        # This worker accepts requests during its warm-up, before it first reports to Redis.
        statuses = [manager.get_worker_status(), *store.workers.list_statuses()]
        return are_updated(statuses) and not is_reconnecting

    try:
        if wait_until(is_confirmed, interval=0.002, max_interval=0.1, timeout=timeout_seconds):
            return
    except UnavailableError as error:
        raise make_unconfirmed_error(error) from None
    raise UnconfirmedChangeError(
        "the change is stored, but not every worker has loaded it after "
        f"{timeout_seconds:g} seconds"
    )


def make_unconfirmed_error(error: UnavailableError) -> UnconfirmedChangeError:
    return UnconfirmedChangeError(f"the change is stored, but not confirmed: {error}")
