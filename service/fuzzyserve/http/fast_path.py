"""Responds to a small request from the HTTP protocol, with no task and one write.

uvicorn's task, request cycle and two writes cost several times as much as the prediction. Any other
request, and any that fails or whose body is late, is replayed to uvicorn and handled by the ASGI
route. A recorded decision is answered later, by a callback.
"""

import asyncio
from http import HTTPStatus
from time import monotonic, perf_counter
from typing import Any, cast

from httptools import HttpParserError
from msgspec.json import encode

from fuzzyserve.errors import get_status_code, serialize_error
from fuzzyserve.http.asgi import DeferredResult, get_header
from fuzzyserve.http.dispatcher import FastPathRoute, RequestDispatcher
from fuzzyserve.http.head_template import HeadTemplate
from fuzzyserve.http.protocol import ARRIVAL_SCOPE_KEY, LimitedHttpProtocol

_MAX_AWAITED_BODY_BYTES = 1 << 16  # a larger body needs the limits of the ASGI route
_OK_STATUS = b"200 OK"
_RESPONSE_TEMPLATE = (
    b"HTTP/1.1 %b\r\n%bcontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
)


class _DeferredCycle:
    """What uvicorn's protocol uses of a `RequestResponseCycle`, once the request is complete."""

    response_started = response_complete = more_body = disconnected = False
    keep_alive = True
    message_event = asyncio.Event()  # nothing waits for it

    def __init__(
        self, route: FastPathRoute, future: asyncio.Future[DeferredResult], arrival_time: float
    ) -> None:
        self.route = route
        self.scope = route.scope
        self.future = future
        self.arrival_time = arrival_time


class FastPathHttpProtocol(LimitedHttpProtocol):
    def __init__(self, stall_seconds: float, **kwargs: Any) -> None:
        super().__init__(stall_seconds, **kwargs)
        self._dispatcher = cast(RequestDispatcher, self.app)
        # These two are those of the latest request that the parser has read, if it was eligible.
        self._route: FastPathRoute | None = None
        self._template: HeadTemplate | None = None
        self._held_head = b""  # it matches `_template`, and the parser has not seen it
        self._held_content_length = 0
        self._queued_request: tuple[bytes, bytes, float] | None = None  # data, body, arrival time
        # The body of a fast-path request, which uvicorn has not seen.
        self._buffered_body: list[bytes] | None = None
        self._is_between_requests = True
        self._may_use_fast_path = False
        self._request_start = b""  # the current read, if it starts with the current request
        self._default_headers: object = None
        self._encoded_default_headers = b""

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        if self._queued_request:
            self._dispatcher.request_queue.flush()
        if head := self._held_head:
            body, content_length = data, self._held_content_length
            data, self._held_head = head + data, b""
        elif (
            self._is_between_requests
            and (template := self._template)
            and (request := template.split_request(data))
        ):
            content_length, body = request
        else:
            return self._parse_data(data, may_use_fast_path=True)
        if len(body) == content_length and self._is_ready():
            self._queued_request = data, body, perf_counter()
            self._dispatcher.request_queue.add_connection(self, self.loop)
        elif content_length and not body and self._is_ready():
            self._held_head, self._held_content_length = data, content_length
            self._has_progressed = True
        else:
            self._parse_data(data, may_use_fast_path=True)
        return None

    def handle_queued_request(self) -> bytes:
        assert self._queued_request
        data, body, arrival_time = self._queued_request
        self._queued_request = None
        if (response := self._try_handler(body, arrival_time)) is None:
            self._parse_data(data, may_use_fast_path=False)
        return response or b""

    def _parse_data(self, data: bytes, may_use_fast_path: bool) -> None:
        self._may_use_fast_path = may_use_fast_path
        self._request_start = data if self._is_between_requests else b""
        LimitedHttpProtocol.data_received(self, data)
        self._request_start = b""
        if self._buffered_body is not None:
            content_length = get_header(cast(Any, self.scope), b"content-length")
            if not content_length or int(content_length) > _MAX_AWAITED_BODY_BYTES:
                self._replay_incomplete_request()

    def _replay_incomplete_request(self) -> None:
        if self._queued_request:
            self._dispatcher.request_queue.flush()
        if head := self._held_head:
            self._held_head = b""
            self._parse_data(head, may_use_fast_path=False)
        elif self._buffered_body is not None and self._error_response is None:
            try:
                self._replay_request()
            except HttpParserError:  # uvicorn validates the Host header only during the replay
                self.send_400_response("")

    def eof_received(self) -> bool:  # type: ignore[override]
        self._dispatcher.request_queue.flush()
        return super().eof_received()

    # A request that is queued or awaits its body has no cycle, which these four methods act on.

    def _check_timeouts(self) -> None:
        self._replay_incomplete_request()
        super()._check_timeouts()

    def connection_lost(self, exc: Exception | None) -> None:
        self._replay_incomplete_request()
        super().connection_lost(exc)

    def retire(self, within: float) -> None:
        self._replay_incomplete_request()
        super().retire(within)

    def shutdown(self) -> None:
        self._dispatcher.on_shutdown()
        self._replay_incomplete_request()
        super().shutdown()

    def _is_ready(self) -> bool:
        """Return whether a response can be written now, and leave the connection open."""
        return (
            (self.cycle is None or self.cycle.response_complete)
            and self._error_response is None
            and not self.flow.write_paused
            and monotonic() < self.deadline
        )

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        LimitedHttpProtocol.on_message_begin(self)

    def begin_request(self) -> None:
        parser, may_use_fast_path = self.parser, self._may_use_fast_path
        # Only one request per read uses the fast path, so pipelining cannot starve other clients.
        self._may_use_fast_path = False
        self._route = self._template = None
        if (
            may_use_fast_path
            and parser.get_method() == b"POST"
            and self._is_ready()
            and not self.expect_100_continue
            and parser.should_keep_alive()
            and parser.get_http_version() == "1.1"
            and self.url.isascii()  # uvicorn rejects other URLs, but only from this callback
        ):
            path, _, query = self.url.partition(b"?")
            scope = cast(dict[str, Any], self.scope)
            scope["method"], scope["path"], scope["query_string"] = "POST", path.decode(), query
            self._route = self._dispatcher.find_fast_path(scope)
        if self._route:
            self._template = HeadTemplate.from_request(self._request_start)
            self._buffered_body = []
        else:
            LimitedHttpProtocol.begin_request(self)

    def on_body(self, body: bytes) -> None:
        if self._buffered_body is None:
            LimitedHttpProtocol.on_body(self, body)
        else:
            self._header_bytes = 0
            self._buffered_body.append(body)

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        if self._buffered_body is not None:
            arrival_time = cast(Any, self.scope)[ARRIVAL_SCOPE_KEY][0]
            response = self._try_handler(b"".join(self._buffered_body), arrival_time)
            if response is not None:
                self._buffered_body = None
                self.transport.write(response)
                return
            self._replay_request()
        LimitedHttpProtocol.on_message_complete(self)

    def _try_handler(self, body: bytes, arrival_time: float) -> bytes | None:
        """Return the response of `_route`, b"" if it is deferred, or `None` for the ASGI route."""
        assert self._route
        result = self._dispatcher.try_fast_path(self._route, body, arrival_time, len(self.tasks))
        if result is None:
            return None
        self._has_progressed, self._header_bytes = True, 0
        if isinstance(result, bytes):
            return self._encode_response(_OK_STATUS, result)
        self._defer_response(_DeferredCycle(self._route, result, arrival_time))
        return b""

    def _replay_request(self) -> None:
        """Pass the buffered request to uvicorn."""
        body = b"".join(self._buffered_body or ())
        self._buffered_body = None
        LimitedHttpProtocol.begin_request(self)
        if body:
            LimitedHttpProtocol.on_body(self, body)

    def _defer_response(self, cycle: _DeferredCycle) -> None:
        """Respond when the future completes. Meanwhile uvicorn queues any pipelined request."""
        self.cycle = self._running_cycle = cast(Any, cycle)
        self.tasks.add(cast(Any, cycle.future))  # for load shedding and a graceful shutdown
        cycle.future.add_done_callback(lambda _: self._send_deferred_response(cycle))

    def _send_deferred_response(self, cycle: _DeferredCycle) -> None:
        self.tasks.discard(cast(Any, cycle.future))
        cycle.response_complete = True
        if cycle.future.cancelled():
            return self.transport.close()
        result = cycle.future.result()
        status, status_lines = HTTPStatus.OK, _OK_STATUS
        if not isinstance(result, bytes):
            status = HTTPStatus(get_status_code(result))
            headers = getattr(result, "headers", {}).items()
            lines = [f"{status} {status.phrase}", *(f"{name}: {value}" for name, value in headers)]
            status_lines = "\r\n".join(lines).encode()
            result = encode(serialize_error(result))
        self._dispatcher.record_response(cycle.route, int(status), cycle.arrival_time)
        if cycle.disconnected or self.transport.is_closing():
            return None
        status_lines += b"\r\nconnection: close" * (not cycle.keep_alive)
        self.transport.write(self._encode_response(status_lines, result))
        return self.on_response_complete() if cycle.keep_alive else self.transport.close()

    def _encode_response(self, status_lines: bytes, body: bytes) -> bytes:
        headers = self.server_state.default_headers  # replaced each second to update Date
        if headers is not self._default_headers:
            self._default_headers = headers
            self._encoded_default_headers = b"".join(b"%b: %b\r\n" % header for header in headers)
        return _RESPONSE_TEMPLATE % (status_lines, self._encoded_default_headers, len(body), body)
