"""An `Executor` that runs tasks on Dask."""

import logging
import pickle
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from dask import delayed
from distributed import Client, KilledWorker, LocalCluster, get_client
from distributed.client import FutureCancelledError

from ruleengine.mapreduce.executors import (
    MapFunction,
    MergeFunction,
    ThreadExecutor,
    iter_ordered_results,
    tree_reduce,
)
from ruleengine.utils.errors import InputError

_LOOPBACK_HOST = "127.0.0.1"
_EPHEMERAL_ADDRESS = "127.0.0.1:0"
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 120


class DaskExecutor:
    """Implements `Executor` with a `distributed.Client`, or with Dask's threads if that is `None`.

    Items may contain `Delayed` objects, such as the partitions of a Dask frame.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        if client is not None:
            _wait_for_worker(client)

    @property
    def core_count(self) -> int:
        if self._client is None:
            return ThreadExecutor().core_count
        return max(1, sum(self._client.nthreads().values()))

    def map_ordered[Result](
        self, function: MapFunction[Result], items: Iterable[Any]
    ) -> Iterator[Result]:
        if self._client is None:
            return ThreadExecutor().map_ordered(
                lambda item: delayed(_run_task)(function, item).compute(), items
            )
        with _ignore_large_graph_warning():
            function_future = self._client.compute(_make_function_task(function))
        return iter_ordered_results(
            lambda item: self._client.compute(delayed(_run_task)(function_future, item)),
            items,
            3 * self.core_count,
        )

    def map_reduce[Result](
        self,
        function: MapFunction[Result],
        items: Sequence[Any],
        merge: MergeFunction[Result],
        finalize: Callable[[Result], Any] | None = None,
    ) -> Any:
        function_task = _make_function_task(function)
        merge_task = _make_function_task(merge)
        # Dask queues tasks that share a key name, and assigns each to the next idle worker.
        key_name = f"map-{uuid.uuid4().hex}"
        map_tasks = (
            delayed(_run_task)(function_task, item, dask_key_name=(key_name, index))
            for index, item in enumerate(items)
        )
        result = tree_reduce(map_tasks, lambda group: delayed(_run_task)(merge_task, group))
        if finalize:
            result = delayed(_run_task)(_make_function_task(finalize), result)
        with _ignore_large_graph_warning():
            return result.compute(scheduler=self._client)


def _wait_for_worker(client: Any) -> None:
    if client.nthreads():
        return
    # An adaptive cluster starts workers only for pending tasks.
    pending_task = client.submit(int, pure=False)
    try:
        client.wait_for_workers(1, _WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise InputError(
            f"the Dask scheduler has no workers after {_WORKER_TIMEOUT_SECONDS} s"
        ) from None
    finally:
        pending_task.release()


def create_local_cluster(worker_count: int) -> Any:
    """Start a cluster of single-threaded worker processes that listens only on loopback."""
    # Dask serves HTTP even without its dashboard, by default on every interface.
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        memory_limit=None,
        host=_LOOPBACK_HOST,
        dashboard_address=_EPHEMERAL_ADDRESS,
        worker_dashboard_address=_EPHEMERAL_ADDRESS,
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )


@contextmanager
def open_dask_executor(scheduler: Any) -> Iterator[DaskExecutor]:
    """Yield an executor for `scheduler`, and convert cluster failures to `InputError`.

    `None` selects Dask's current client if there is one, and otherwise its threads.
    """
    with ExitStack() as stack:
        client = scheduler
        if scheduler is None:
            with suppress(ValueError):
                client = get_client()
        elif isinstance(scheduler, str):
            if scheduler == "local":
                scheduler = stack.enter_context(create_local_cluster(ThreadExecutor().core_count))
            try:
                client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                raise InputError(f"no Dask scheduler responds at {scheduler}: {error}") from None
            stack.enter_context(client)
        try:
            yield DaskExecutor(client)
        except KilledWorker:
            raise InputError(
                "a task killed every Dask worker that ran it; the workers may be out of memory, "
                "or may not have fuzzyserve installed"
            ) from None
        except FutureCancelledError as error:
            raise InputError(f"the Dask scheduler canceled the job: {error}") from None


def _run_task[Result](function: MapFunction[Result], item: Any) -> Result:
    return function(item)


def _make_function_task(function: Callable[..., Any]) -> Any:
    """Return a task whose result is `function`. Unlike scattered data, it survives worker loss."""
    # Pickled here, or the scheduler would unpickle it and rebuild the index of any model in it.
    return delayed(pickle.loads)(pickle.dumps(function), dask_key_name=f"step-{uuid.uuid4().hex}")


@contextmanager
def _ignore_large_graph_warning() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield
