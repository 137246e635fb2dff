"""Selects the executor of a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ruleengine.mapreduce.executors import Executor, ThreadExecutor
from ruleengine.utils.imports import import_optional
lazy from ruleengine.mapreduce.dask import open_dask_executor  # Dask is optional


@contextmanager
def open_executor(scheduler: Any, needs_dask: bool = False) -> Iterator[Executor]:
    """Yield the executor for `scheduler`: `None`, "local", an address or a `distributed.Client`.

    `None` selects threads, unless `needs_dask` is set.
    """
    if scheduler is None and not needs_dask:
        yield ThreadExecutor()
        return
    import_optional("distributed", "cluster", "a Dask cluster")
    with open_dask_executor(scheduler) as executor:
        yield executor
