"""The I/O primitives in which `Client` and `AsyncClient` differ."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, closing
from typing import IO, Any, Protocol

import httpx

from ruleengine.utils.pool import ObjectPool

# Without a limit, `asyncio.gather` opens a socket for each call.
_MAX_CONCURRENT_REQUESTS = 32


class Backend(Protocol):
    @property
    def http_client(self) -> httpx.Client | httpx.AsyncClient: ...

    def wrap_stream(self, chunks: Iterable[bytes]) -> Iterable[bytes] | AsyncIterable[bytes]:
        """Return `chunks` as a request body for `http_client`."""

    async def send_request(self, request: httpx.Request, output: IO[bytes]) -> httpx.Response:
        """Return the closed response. A success's body is in `output`, an error's in `content`."""

    async def run_blocking[*Args, T](self, function: Callable[[*Args], T], *args: *Args) -> T: ...

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


class BlockingBackend:
    """Blocks the calling thread. Its coroutines never suspend, so they need no event loop."""

    def __init__(self, http_options: dict[str, Any]) -> None:
        self.http_client = httpx.Client(**http_options)

    def wrap_stream(self, chunks: Iterable[bytes]) -> Iterable[bytes]:
        return chunks

    async def send_request(self, request: httpx.Request, output: IO[bytes]) -> httpx.Response:
        with closing(self.http_client.send(request, stream=True)) as response:
            if response.is_success:
                for chunk in response.iter_bytes():
                    output.write(chunk)
            else:
                response.read()
        return response

    async def run_blocking[*Args, T](self, function: Callable[[*Args], T], *args: *Args) -> T:
        return function(*args)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self.http_client.close()


class AsyncioBackend:
    """Uses the event loop for sockets, and its default executor for other blocking work.

    Concurrent requests have separate httpx clients, because a client scans all its connections and
    waiting requests on every event, which doubles the cost of a request.
    """

    def __init__(self, http_options: dict[str, Any]) -> None:
        ssl_context = httpx.create_ssl_context(http_options["verify"])  # slow, so it is shared
        self._http_options: dict[str, Any] = http_options | {"verify": ssl_context}
        self._clients: list[httpx.AsyncClient] = []
        self._client_pool = ObjectPool[httpx.AsyncClient]()
        self.http_client = self._create_client()
        self._client_pool.release(self.http_client)
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

    def _create_client(self) -> httpx.AsyncClient:
        self._clients.append(httpx.AsyncClient(**self._http_options))
        return self._clients[-1]

    @asynccontextmanager
    async def _acquire_client(self) -> AsyncIterator[httpx.AsyncClient]:
        async with self._semaphore:
            if self.http_client.is_closed:
                raise RuntimeError("the client is closed")
            client = self._client_pool.acquire(self._create_client)
            try:
                yield client
            finally:
                self._client_pool.release(client)

    async def wrap_stream(self, chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
        iterator = iter(chunks)
        while (chunk := await asyncio.to_thread(next, iterator, None)) is not None:
            yield chunk

    async def send_request(self, request: httpx.Request, output: IO[bytes]) -> httpx.Response:
        async with (
            self._acquire_client() as client,
            aclosing(await client.send(request, stream=True)) as response,
        ):
            if response.is_success:
                async for chunk in response.aiter_bytes():
                    output.write(chunk)
            else:
                await response.aread()
        return response

    async def run_blocking[*Args, T](self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await asyncio.to_thread(function, *args)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        for client in self._clients:
            await client.aclose()
