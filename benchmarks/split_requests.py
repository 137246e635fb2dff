"""A load generator that sends each request's headers and body in separate packets, as httpx does.

wrk cannot split a request.
"""

import re
import socket
import time
from contextlib import ExitStack
from itertools import cycle, islice
from urllib.parse import urlsplit

_CONNECTION_COUNT = 32
_BODY_DELAY_SECONDS = 0.001  # so that the server reads the headers before the body arrives
_HEADER_TEMPLATE = (
    b"POST %b HTTP/1.1\r\nHost: %b\r\nAccept: */*\r\nAccept-Encoding: gzip, deflate\r\n"
    b"Connection: keep-alive\r\nUser-Agent: python-httpx\r\nContent-Length: %d\r\n"
    b"Content-Type: application/json\r\n\r\n"
)
_RESPONSE_HEAD = re.compile(rb"HTTP/1.1 200 .*?content-length: (\d+).*?\r\n\r\n", re.DOTALL)


def _read_response(connection: socket.socket) -> None:
    response = connection.recv(1 << 16)
    head = _RESPONSE_HEAD.match(response)
    assert head, response
    if missing_count := head.end() + int(head[1]) - len(response):
        connection.recv(missing_count, socket.MSG_WAITALL)


def post_split_requests(url: str, bodies: list[bytes], seconds: float) -> int:
    """Post `bodies` round-robin for `seconds`, and return the number of requests."""
    parts = urlsplit(url)
    target, host = url.partition(parts.netloc)[2].encode(), parts.netloc.encode()
    requests = cycle((_HEADER_TEMPLATE % (target, host, len(body)), body) for body in bodies)
    request_count = 0
    with ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection((parts.hostname, parts.port), 10))
            for _ in range(_CONNECTION_COUNT)
        ]
        for connection in connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for packets in zip(*islice(requests, _CONNECTION_COUNT), strict=True):
                for connection, packet in zip(connections, packets, strict=True):
                    connection.sendall(packet)
                time.sleep(_BODY_DELAY_SECONDS)
            for connection in connections:
                _read_response(connection)
            request_count += _CONNECTION_COUNT
    return request_count
