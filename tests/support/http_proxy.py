"""An HTTP proxy on loopback in front of a real server, which can fail selected requests."""

import re
import threading
from contextlib import suppress
from enum import Enum, auto
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_HOP_HEADERS = {"connection", "content-length", "transfer-encoding"}


class Fault(Enum):
    HANG = auto()  # neither forwards nor responds
    BAD_GATEWAY = auto()  # responds with an HTML page, and does not forward
    DROP_RESPONSE = auto()  # forwards, and closes the connection
    TRUNCATE_RESPONSE = auto()  # forwards, and responds without the last line
    REPEAT_REQUEST = auto()  # forwards twice, as a browser does after a broken connection


class _ProxyHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _forward_request(self, body):
        connection = HTTPConnection("127.0.0.1", self.server.target_port, timeout=120)
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        content = response.read()
        connection.close()
        return response.status, response.getheaders(), content

    def _send_response(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
        self.send_header("content-length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def _handle_request(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        fault = self.server.find_fault(f"{self.command} {self.path}")
        if fault is Fault.HANG:
            self.server.hung_count += 1
            self.server.release_event.wait()
            return
        if fault is Fault.BAD_GATEWAY:
            self._send_response(502, [], b"<html>Bad Gateway</html>")
            return
        for _ in range(2 if fault is Fault.REPEAT_REQUEST else 1):
            status, headers, content = self._forward_request(body)
        if fault is Fault.TRUNCATE_RESPONSE:
            content = b"".join(content.splitlines(keepends=True)[:-1])
        if fault is not Fault.DROP_RESPONSE:
            self._send_response(status, headers, content)

    def handle(self):
        with suppress(OSError):  # the browser has aborted the request
            super().handle()

    do_GET = do_POST = do_PUT = do_DELETE = _handle_request  # noqa: N815


class HttpProxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.target_port = server.port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.hung_count = 0
        self.release_event = threading.Event()
        self.set_fault(None)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def set_fault(self, fault, pattern=""):
        """Apply `fault` to each request whose "METHOD /path?query" matches `pattern`."""
        self._fault_and_pattern = fault, pattern

    def find_fault(self, request_line):
        fault, pattern = self._fault_and_pattern
        return fault if re.search(pattern, request_line) else None

    def __exit__(self, *_):
        self.release_event.set()
        self.shutdown()
        self.server_close()
