"""Extends uvicorn's HTTP protocol with the limits that an ASGI application cannot enforce."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from math import inf
from time import perf_counter
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from msgspec.json import encode
from starlette.requests import ClientDisconnect
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from fuzzyserve.errors import make_error_body

# Scope key of a tuple: the time at which the headers arrived, the worker's in-flight request count
# at that time, and a future that completes when the connection is lost.
ARRIVAL_SCOPE_KEY = "fuzzyserve.arrival"
MAX_HEADER_BYTES = 1 << 16

_MAX_CHECK_INTERVAL_SECONDS = 1.0


class LimitedHttpProtocol(HttpToolsProtocol):
    """Enforces timeouts with one periodic timer per connection instead of one per request."""

    def __init__(self, stall_seconds: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._stall_timeout_seconds = stall_seconds
        self._check_interval_seconds = min(_MAX_CHECK_INTERVAL_SECONDS, stall_seconds / 4)
        self._disconnect_future: asyncio.Future[None] = self.loop.create_future()
        self._header_bytes = self._write_buffer_bytes = 0
        self._has_progressed = self._is_awaiting_body = self._has_received_request = False
        self._inactive_seconds = 0.0
        self._running_cycle: RequestResponseCycle | None = None  # `cycle` may be a pipelined one
        self._is_body_incomplete = False  # of `cycle`
        # The response to invalid input, sent after those to the complete requests before it.
        self._error_response: bytes | None = None
        self._is_lingering = self._has_received_eof = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._check_interval_seconds, self._check_timeouts)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._disconnect_future.set_result(None)
        self._disconnect_running_request()
        super().connection_lost(exc)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Return whether to keep the connection open, for the responses that precede an error."""
        self._has_received_eof = True
        return self._error_response is not None and not self._is_lingering

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running_cycle = cycle
        HttpToolsProtocol._start_asgi_task(self, cycle, app)

    def _disconnect_running_request(self) -> None:
        if (cycle := self._running_cycle) and not cycle.response_complete:
            cycle.disconnected = True
            cycle.waiting_for_100_continue = False
            cycle.message_event.set()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._error_response is not None:
            return
        self._header_bytes += len(data)  # reset at the end of the headers and by body data
        try:
            self._feed_parser(data)
        except HttpParserError:
            self.send_400_response("")
        if self._header_bytes > MAX_HEADER_BYTES:
            self._reject_oversized_headers()

    def _feed_parser(self, data: bytes | memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":  # an upgrade regardless of its headers
                    raise HttpParserError from None
                data = self._strip_upgrade_header() + data[upgrade.args[0] :]

    def _strip_upgrade_header(self) -> bytes:
        """Reset the parser, and return the request line and headers without `Upgrade`.

        The parser skips the body of a request that offers an upgrade, such as to h2c.
        """
        method = self.parser.get_method()
        version = self.parser.get_http_version().encode()
        header_lines = (
            b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"
        )
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(header_lines))

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._is_body_incomplete = False
            HttpToolsProtocol.on_message_complete(self)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return  # `_feed_parser` parses it again without the Upgrade header
        if self._header_bytes > MAX_HEADER_BYTES:
            header_bytes = len(self.url) + sum(
                len(name) + len(value) for name, value in self.headers
            )
            if header_bytes > MAX_HEADER_BYTES:
                self._reject_oversized_headers()
                raise ValueError("the headers are too large")  # stops the parser
        self._header_bytes = 0
        self._has_progressed = self._has_received_request = True
        arrival = perf_counter(), len(self.tasks), self._disconnect_future
        self.scope[ARRIVAL_SCOPE_KEY] = arrival  # type: ignore[literal-required]
        self.begin_request()

    def begin_request(self) -> None:
        self._is_awaiting_body = True
        HttpToolsProtocol.on_headers_complete(self)
        self._is_body_incomplete = True

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._is_awaiting_body = False
        if not self.cycle.response_complete:  # the rest of a rejected body must time out
            self._has_progressed = True
        HttpToolsProtocol.on_body(self, body)

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        elif self._error_response is not None:
            self._send_final_response(self._error_response)
        elif not self.transport.is_closing():  # skips uvicorn's keep-alive timer
            self._has_progressed = True
            self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._has_progressed = True
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._reject_input(HTTPStatus.BAD_REQUEST, "this is not a valid HTTP/1.1 request")

    def _check_timeouts(self) -> None:
        self._timer = self.loop.call_later(self._check_interval_seconds, self._check_timeouts)
        is_handling_request = not (
            self.cycle is None or self.cycle.response_complete or self._is_lingering
        )
        if is_handling_request and self._is_awaiting_body:
            # An empty message moves `/classify` on to `iter_body_chunks`, which has a timeout.
            self._is_awaiting_body = False
            if self.cycle.more_body:
                self.cycle.message_event.set()
        unsent_bytes = self.transport.get_write_buffer_size()
        if (
            self._has_progressed
            or unsent_bytes != self._write_buffer_bytes
            or (is_handling_request and not unsent_bytes)
        ):
            self._has_progressed = False
            self._write_buffer_bytes = unsent_bytes
            self._inactive_seconds = 0
            return
        self._inactive_seconds += self._check_interval_seconds
        is_receiving = self._header_bytes or (self.cycle is not None and self.cycle.more_body)
        is_idle = self._has_received_request and not (is_receiving or unsent_bytes)
        is_idle |= self._is_lingering and not unsent_bytes
        idle_timeout = self.timeout_keep_alive if is_idle else inf
        if self._inactive_seconds < min(idle_timeout, self._stall_timeout_seconds):
            return
        if self._header_bytes and not unsent_bytes:
            message = f"the headers took over {self._stall_timeout_seconds:g} seconds"
            self._reject_input(HTTPStatus.REQUEST_TIMEOUT, message)
        else:
            self.transport.abort()

    def _reject_oversized_headers(self) -> None:
        message = f"the URL and headers are larger than the limit of {MAX_HEADER_BYTES:,} bytes"
        self._reject_input(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)

    def _reject_input(self, status: HTTPStatus, message: str) -> None:
        """Stop parsing, and send an error once every complete request has its response."""
        self._header_bytes = 0
        if self._error_response is not None:
            return
        body = encode(make_error_body(message))
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self._error_response = head.encode() + body
        if self._is_body_incomplete and not self.pipeline:
            # The error is in the running request, which must not get a second response.
            self._disconnect_running_request()
            self._send_final_response(b"" if self.cycle.response_started else self._error_response)
            return
        if self._is_body_incomplete:
            self.pipeline.popleft()
            assert self._running_cycle is not None
            self.cycle = self.pipeline[0][0] if self.pipeline else self._running_cycle
        if self.cycle is None or self.cycle.response_complete:
            self._send_final_response(self._error_response)

    def _send_final_response(self, response: bytes) -> None:
        """Send `response`, and discard input until the client closes or a timeout expires.

        Closing with unread input would reset the connection, which drops unsent responses.
        """
        if self.transport.is_closing():
            return
        self._is_lingering = self._has_progressed = True
        self.transport.write(response)
        if self._has_received_eof:
            self.transport.close()
        else:
            self.transport.write_eof()
            self.flow.resume_reading()

    def shutdown(self) -> None:
        if self._is_lingering:
            self.transport.close()
        else:
            super().shutdown()


@asynccontextmanager
async def cancel_on_disconnect(scope: Scope) -> AsyncIterator[None]:
    """Cancel the block and raise `ClientDisconnect` when the client disconnects.

    `receive` would report the disconnect only after the last byte of the body.
    """
    *_, disconnect_future = scope[ARRIVAL_SCOPE_KEY]
    timeout = asyncio.timeout(None)
    is_running = True

    def cancel_block(_: object) -> None:
        if is_running:
            timeout.reschedule(0)

    try:
        async with timeout:
            disconnect_future.add_done_callback(cancel_block)
            yield
    except TimeoutError:
        if not timeout.expired():
            raise
        raise ClientDisconnect from None
    finally:
        is_running = False
        disconnect_future.remove_done_callback(cancel_block)
