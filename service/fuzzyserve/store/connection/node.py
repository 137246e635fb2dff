"""A connection pool for one Redis server, whose blocked calls can be interrupted."""

import queue
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import redis

from fuzzyserve.store.connection.url import ConnectionOptions

type Command = Sequence[Any]

PROBE_TIMEOUT_SECONDS = 0.5

_DRAIN_SECONDS = 0.15


def make_probe_options(options: ConnectionOptions) -> ConnectionOptions:
    """Return `options` with timeouts short enough that a hung server cannot delay a failover."""
    return options | dict.fromkeys(
        ("socket_timeout", "socket_connect_timeout"), PROBE_TIMEOUT_SECONDS
    )


def make_script_command(script: str, keys: Sequence[str], *arguments: object) -> Command:
    return ("EVAL", script, len(keys), *keys, *arguments)


def send_commands(connection: Any, commands: Sequence[Command]) -> list[Any]:
    """Pipeline `commands`. Return each raw reply, or a `ResponseError` in its place."""
    replies = []
    try:
        connection.send_packed_command(connection.pack_commands(commands))
        for _ in commands:
            try:
                replies.append(connection.read_response())
            except redis.ResponseError as error:
                replies.append(error.with_traceback(None))
    except BaseException:
        connection.disconnect()  # unread replies must not reach its next user
        raise
    return replies


def check_replies(replies: list[Any]) -> list[Any]:
    """Raise the first error among `replies`, or return them."""
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def pair_fields(reply: list[Any]) -> dict[bytes, Any]:
    """Convert a reply of alternating names and values."""
    return dict(zip(reply[::2], reply[1::2], strict=True))


class NodePool:
    def __init__(self, options: ConnectionOptions) -> None:
        sockets = self._sockets = WeakSet[socket.socket]()
        lock = self._lock = threading.Lock()
        interrupted = self._interrupted = threading.Event()
        base_class: Any = options["connection_class"]

        class TrackedConnection(base_class):  # type: ignore[misc]
            def _connect(self) -> socket.socket:
                new_socket: socket.socket = super()._connect()
                with lock:
                    if not interrupted.is_set():
                        sockets.add(new_socket)
                        return new_socket
                new_socket.close()  # nothing would interrupt a call on it
                raise redis.ConnectionError("the server is no longer the primary")

        self.pool: Any = redis.BlockingConnectionPool(  # type: ignore[no-untyped-call]
            **options | {"connection_class": TrackedConnection}
        )

    def execute_commands(self, *commands: Command) -> list[Any]:
        """Return the result of `send_commands` on any connection."""
        connection = self.pool.get_connection()
        try:
            return send_commands(connection, commands)
        finally:
            self.pool.release(connection)

    def close_idle_connections(self) -> None:
        # `pool.disconnect` leaves them in the queue, where another thread could take one meanwhile.
        idle_connections = []
        with suppress(queue.Empty):
            while True:
                idle_connections.append(self.pool.pool.get_nowait())
        for connection in reversed(idle_connections):
            if connection:  # the queue has `None` for each one that is not created yet
                connection.disconnect()
            self.pool.pool.put_nowait(connection)

    def close(self) -> None:
        """Let running calls finish, and then interrupt those that a hung server still blocks."""
        self.close_idle_connections()
        timer = threading.Timer(_DRAIN_SECONDS, self._interrupt_calls)
        timer.daemon = True
        timer.start()

    def _interrupt_calls(self) -> None:
        # `Connection.disconnect` is not safe while another thread reads.
        with self._lock:
            self._interrupted.set()
            sockets = list(self._sockets)
        for open_socket in sockets:
            with suppress(OSError):
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)
        self.close_idle_connections()
