"""The `Executor` protocol for running map and reduce tasks, and its thread pool implementation."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from ruleengine.utils.parallel import create_thread_pool, get_thread_count

_REDUCE_FAN_IN = 4

type MapFunction[Result] = Callable[[Any], Result]
type MergeFunction[Result] = Callable[[list[Result]], Result]


class Executor(Protocol):
    """Runs tasks in parallel. A task may be retried, so it must have no side effects."""

    @property
    def core_count(self) -> int: ...

    def map_ordered[Result](
        self, function: MapFunction[Result], items: Iterable[Any]
    ) -> Iterator[Result]:
        """Yield `function(item)` for each item in order, buffering a bounded number of results."""

    def map_reduce[Result](
        self,
        function: MapFunction[Result],
        items: Sequence[Any],
        merge: MergeFunction[Result],
        finalize: Callable[[Result], Any] | None = None,
    ) -> Any:
        """Apply `function` to `items`, and reduce the results with `merge` in a tree.

        With `finalize`, only `finalize(result)` is transferred to the caller.
        """


class ThreadExecutor:
    """An `Executor` with threads, which suffice because polars and the kernels release the GIL."""

    @property
    def core_count(self) -> int:
        return get_thread_count()

    def map_ordered[Result](
        self, function: MapFunction[Result], items: Iterable[Any]
    ) -> Iterator[Result]:
        with create_thread_pool(self.core_count) as pool:
            yield from iter_ordered_results(
                lambda item: pool.submit(function, item), items, 2 * self.core_count
            )

    def map_reduce[Result](
        self,
        function: MapFunction[Result],
        items: Sequence[Any],
        merge: MergeFunction[Result],
        finalize: Callable[[Result], Any] | None = None,
    ) -> Any:
        result = tree_reduce(self.map_ordered(function, items), merge)
        return finalize(result) if finalize else result


def tree_reduce[Result](results: Iterable[Result], merge: MergeFunction[Result]) -> Result:
    """Merge adjacent results as soon as a group is complete, so that few are in memory at once.

    >>> tree_reduce("abcdef", lambda group: f"({''.join(group)})")
    '((abcd)ef)'
    """
    stack: list[Result] = []
    result_count = 0
    for result in results:
        stack.append(result)
        del result  # so that merging frees it; `enumerate` would also keep a reference
        result_count += 1  # noqa: SIM113
        level_count = result_count
        while level_count % _REDUCE_FAN_IN == 0:
            stack[-_REDUCE_FAN_IN:] = [merge(stack[-_REDUCE_FAN_IN:])]
            level_count //= _REDUCE_FAN_IN
    return merge(stack) if len(stack) > 1 else stack[0]


def iter_ordered_results(
    submit: Callable[[Any], Any], items: Iterable[Any], max_pending: int
) -> Iterator[Any]:
    """Yield the result of each future `submit(item)` in order, with `max_pending` outstanding."""
    pending: deque[Future[Any]] = deque()
    try:
        for item in items:
            pending.append(submit(item))
            if len(pending) >= max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
