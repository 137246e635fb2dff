"""Handles the requests that one iteration of the event loop has read, then writes their responses.

A write to a socket evicts the handler's code and data from the processor's caches. Alternating
between the two takes about a third more time.
"""

import asyncio
from time import perf_counter
from typing import Protocol

_MAX_DELAY_SECONDS = 5e-4  # of a response, plus the time of one later request


class QueuedConnection(Protocol):
    transport: asyncio.Transport

    def handle_queued_request(self) -> bytes:
        """Return the complete response, or b"" if the connection will write it later."""


class RequestQueue:
    """All the connections of an event loop share one queue."""

    def __init__(self) -> None:
        self._connections: list[QueuedConnection] = []

    def add_connection(self, connection: QueuedConnection, loop: asyncio.AbstractEventLoop) -> None:
        """Schedule its request. It must call `flush` before it handles any other event."""
        if not self._connections:
            loop.call_soon(self.flush)
        self._connections.append(connection)

    def flush(self) -> None:
        connections, self._connections = iter(self._connections), []
        has_remaining = True
        while has_remaining:
            deadline, has_remaining = perf_counter() + _MAX_DELAY_SECONDS, False
            responses = []
            for connection in connections:
                responses.append((connection.transport, connection.handle_queued_request()))
                if has_remaining := perf_counter() > deadline:
                    break
            for transport, response in responses:
                if not transport.is_closing():
                    transport.write(response)
