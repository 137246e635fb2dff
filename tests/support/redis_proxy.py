"""A TCP proxy on loopback in front of a real Redis, which can freeze its replication links."""

import asyncio
import threading
from contextlib import suppress
from functools import cache

import uvloop

from tests.support.processes import find_free_port


@cache
def _get_event_loop():
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _run_coroutine(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _get_event_loop()).result()


class RedisProxy:
    """New connections go to `target_port`, so changing that is like changing a DNS record."""

    def __init__(self, target_port=None):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.target_port = target_port
        self._replication_links = set()
        self._frozen_links = set()
        self._server = _run_coroutine(self._start_server())

    async def _start_server(self):
        return await asyncio.start_server(self._handle_connection, "127.0.0.1", self.port)

    def freeze_replication(self, link_count=None):
        """Discard what the replicas would receive, on `link_count` links or on all of them."""
        self._frozen_links |= set(list(self._replication_links)[:link_count])

    def resume_replication(self):
        """Close the frozen links. Their replicas reconnect and request what they missed."""
        while self._frozen_links:
            _get_event_loop().call_soon_threadsafe(self._frozen_links.pop().close)

    async def _handle_connection(self, client_reader, client_writer):
        with suppress(OSError):
            reader, writer = await asyncio.open_connection("127.0.0.1", self.target_port)
            await asyncio.gather(
                self._forward(client_reader, writer, client_writer),
                self._forward(reader, client_writer, client_writer),
            )
        self._replication_links.discard(client_writer)
        client_writer.close()

    async def _forward(self, reader, writer, link):
        with suppress(OSError, RuntimeError):  # uvloop raises the latter for a closed transport
            while data := await reader.read(1 << 16):
                if b"\r\nPSYNC\r\n" in data[:32]:
                    self._replication_links.add(link)
                if link not in self._frozen_links:
                    writer.write(data)
                    await writer.drain()
        writer.close()

    async def _stop_server(self):
        self._server.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _run_coroutine(self._stop_server())
