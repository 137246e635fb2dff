"""A TCP proxy on loopback in front of a real server, which can drop or replace responses."""

import socket
import threading
import time
from contextlib import suppress


class FaultProxy:
    """Each of `faults` corrupts one response: it maps its first bytes to those sent instead."""

    def __init__(self, server, *faults):
        self.pending_faults = list(faults)
        self.accepted_count = 0
        self.forwarded_bytes = b""
        self.accept_times = []
        self._server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._threads = []
        self._start_thread(self._accept_connections)

    def _start_thread(self, target, *arguments):
        self._threads.append(threading.Thread(target=target, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self.accepted_count += 1
                self.accept_times.append(time.monotonic())
                self._start_thread(self._forward_responses, client)

    def _forward_requests(self, client, server):
        with suppress(OSError):
            while data := client.recv(1 << 16):
                self.forwarded_bytes += data
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _forward_responses(self, client):
        with client, self._server.open_socket() as server, suppress(OSError):
            self._start_thread(self._forward_requests, client, server)
            while (data := server.recv(1 << 16)) and not self.pending_faults:
                client.sendall(data)
            if data:
                client.sendall(self.pending_faults.pop(0)(data))
            client.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for thread in self._threads:
            thread.join(10)


def drop_response(_response):
    return b""


def replace_response(status, body=b"", headers=""):
    """The body ends when the connection closes, as in HTTP/1.0."""
    return lambda _response: f"HTTP/1.0 {status}\r\n{headers}\r\n".encode() + body
