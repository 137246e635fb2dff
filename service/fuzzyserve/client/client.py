"""`Client`, which runs the methods of `AsyncClient` on blocking I/O, without an event loop."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import wraps
from typing import Concatenate, Self, cast

from fuzzyserve.client.async_client import AsyncClient
from fuzzyserve.client.backends import BlockingBackend
from fuzzyserve.client.base import StrPath


class _BlockingAsyncClient(AsyncClient):
    _backend_type = BlockingBackend


def _run_to_completion[T](awaitable: Awaitable[T]) -> T:
    try:
        next(awaitable.__await__())
    except StopIteration as stop:
        return cast(T, stop.value)
    raise RuntimeError("a method of AsyncClient awaited something other than its backend")


def _wrap_coroutine[**P, T](
    method: Callable[Concatenate[AsyncClient, P], Awaitable[T]],
) -> Callable[Concatenate[Client, P], T]:
    @wraps(method)
    def call_method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _run_to_completion(method(self._async_client, *args, **kwargs))

    return call_method


def _wrap_generator[**P, T](
    method: Callable[Concatenate[AsyncClient, P], AsyncIterator[T]],
) -> Callable[Concatenate[Client, P], Iterator[T]]:
    @wraps(method)
    def iter_items(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self._async_client, *args, **kwargs)
        try:
            while True:
                yield _run_to_completion(anext(items))
        except StopAsyncIteration:
            return

    return iter_items


class Client:
    """A thread-safe client for one server, with the parameters and methods of `AsyncClient`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        data_dir: StrPath | None = None,
        timeout: float = 60,
        retries: int = 5,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        self._async_client = _BlockingAsyncClient(
            url, token=token, data_dir=data_dir, timeout=timeout, retries=retries, verify=verify
        )
        self.url = self._async_client.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _wrap_coroutine(AsyncClient.close)
    is_ready = _wrap_coroutine(AsyncClient.is_ready)
    metadata = _wrap_coroutine(AsyncClient.metadata)
    classify = _wrap_coroutine(AsyncClient.classify)
    classify_batch = _wrap_coroutine(AsyncClient.classify_batch)
    learn = _wrap_coroutine(AsyncClient.learn)
    edit_rules = _wrap_coroutine(AsyncClient.edit_rules)
    rules = _wrap_generator(AsyncClient.rules)
    models = _wrap_coroutine(AsyncClient.models)
    push = _wrap_coroutine(AsyncClient.push)
    pull = _wrap_coroutine(AsyncClient.pull)
    activate = _wrap_coroutine(AsyncClient.activate)
    rollback = _wrap_coroutine(AsyncClient.rollback)
    reset = _wrap_coroutine(AsyncClient.reset)
    configure = _wrap_coroutine(AsyncClient.configure)
    checkpoint = _wrap_coroutine(AsyncClient.checkpoint)
    transfer = _wrap_coroutine(AsyncClient.transfer)
    delete = _wrap_coroutine(AsyncClient.delete)
    delete_version = _wrap_coroutine(AsyncClient.delete_version)
    put_policy = _wrap_coroutine(AsyncClient.put_policy)
    get_policy = _wrap_coroutine(AsyncClient.get_policy)
    get_policy_history = _wrap_coroutine(AsyncClient.get_policy_history)
    delete_policy = _wrap_coroutine(AsyncClient.delete_policy)
    put_rollout = _wrap_coroutine(AsyncClient.put_rollout)
    get_rollout = _wrap_coroutine(AsyncClient.get_rollout)
    delete_rollout = _wrap_coroutine(AsyncClient.delete_rollout)
    get_drift = _wrap_coroutine(AsyncClient.get_drift)
    reset_drift = _wrap_coroutine(AsyncClient.reset_drift)
    send_feedback = _wrap_coroutine(AsyncClient.send_feedback)
    send_feedback_batch = _wrap_coroutine(AsyncClient.send_feedback_batch)
    send_feedback_file = _wrap_coroutine(AsyncClient.send_feedback_file)
    get_decision = _wrap_coroutine(AsyncClient.get_decision)
    delete_decision = _wrap_coroutine(AsyncClient.delete_decision)
