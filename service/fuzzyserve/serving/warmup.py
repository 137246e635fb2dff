"""Tracks which groups of kernels this process has loaded, and loads a group before its first use.

A kernel that is not in the cache takes seconds to compile. That must happen neither on the event
loop nor under a lock that predictions need, so such code first waits for its `WarmupTask`.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from fuzzyserve.concurrency import wait_until
from fuzzyserve.errors import UnavailableError
from fuzzyserve.serving import warmup_steps
from ruleengine.core.registry import KINDS, METHODS
from ruleengine.jit.kernel_dispatcher import KernelNotCachedError, forbid_compilation


class Stage(StrEnum):
    REQUESTS = "requests"
    CLASSIFICATION = "classification"  # the part of prediction that training needs
    PREDICTION = "prediction"
    UPDATES = "updates"
    COUNTERFACTUALS = "counterfactuals"
    TRAINING = "training"


_STEP_BY_STAGE = {
    Stage.REQUESTS: lambda _: warmup_steps.warm_up_requests(),
    Stage.CLASSIFICATION: warmup_steps.warm_up_classification,
    Stage.PREDICTION: warmup_steps.warm_up_prediction,
    Stage.UPDATES: warmup_steps.warm_up_updates,
    Stage.COUNTERFACTUALS: warmup_steps.warm_up_counterfactuals,
    Stage.TRAINING: warmup_steps.warm_up_training,
}
_POLL_SECONDS = 0.02

_loaded_tasks: set[WarmupTask] = set()
_futures: dict[WarmupTask, Future[None]] = {}  # concurrent waiters share one thread
_futures_lock = threading.Lock()
_cancel_event = threading.Event()


class WarmupTask(NamedTuple):
    stage: Stage
    name: str = ""  # a key in `METHODS` for training, else in `KINDS`; empty for requests

    def __str__(self) -> str:
        return f"{self.stage} ({self.name})" if self.name else self.stage.value

    def is_loaded(self) -> bool:
        return self in _loaded_tasks

    def load_kernels(self) -> None:
        """Block until the kernels are loaded. Those that are not in the cache are compiled."""
        if not self.is_loaded():
            _STEP_BY_STAGE[self.stage](self.name)
            _loaded_tasks.add(self)

    def wait_for_kernels(self) -> None:
        """Like `load_kernels`, but raise `UnavailableError` once `cancel_waits` is called."""
        if self.is_loaded():
            return
        with _futures_lock:
            future = _futures.get(self)
            if future is None or (future.done() and future.exception()):
                future = _futures[self] = self._start_loading()
        if not wait_until(future.done, interval=_POLL_SECONDS, stop_event=_cancel_event):
            raise UnavailableError(f"the server stopped while compiling the kernels for {self}")
        future.result()

    def _start_loading(self) -> Future[None]:
        future = Future[None]()

        def load_and_resolve() -> None:
            try:
                self.load_kernels()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        # numba cannot be interrupted, and only a daemon thread does not delay the process's exit.
        threading.Thread(target=load_and_resolve, daemon=True).start()
        return future


def cancel_waits() -> None:
    """Call this when the server begins to stop."""
    _cancel_event.set()


def list_prediction_tasks(kinds: Iterable[str]) -> list[WarmupTask]:
    """Return the tasks that models of `kinds` need in order to classify and explain."""
    return [*(WarmupTask(Stage.PREDICTION, kind) for kind in kinds), WarmupTask(Stage.REQUESTS)]


def list_training_tasks(method_name: str) -> list[WarmupTask]:
    """Return tasks that a fit by that method may need, and will not start with by itself."""
    names = METHODS[method_name].delegates or (method_name,)
    kinds = (METHODS[name].kind for name in reversed(names))
    return [
        *(WarmupTask(Stage.CLASSIFICATION, kind) for kind in kinds if kind),
        *(WarmupTask(Stage.TRAINING, name) for name in names[1:]),
    ]


def list_all_tasks() -> list[WarmupTask]:
    counterfactual_kinds = (name for name, kind in KINDS.items() if kind.has_counterfactuals)
    return [
        *list_prediction_tasks(KINDS),
        *(WarmupTask(Stage.COUNTERFACTUALS, kind) for kind in counterfactual_kinds),
        *(WarmupTask(Stage.UPDATES, kind) for kind in KINDS),
        *(WarmupTask(Stage.TRAINING, name) for name, method in METHODS.items() if method.warmup),
    ]


def load_cached_kernels() -> list[WarmupTask]:
    """Load every task whose kernels are all in the cache, and return the other tasks."""
    tasks = list_all_tasks()
    for task in tasks:
        with forbid_compilation(), suppress(KernelNotCachedError):
            task.load_kernels()
    return [task for task in tasks if not task.is_loaded()]
