"""The entry point of every request: host validation, load shedding, routing and metrics."""

import logging
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from fastapi import FastAPI
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fuzzyserve.errors import (
    MisdirectedRequestError,
    ServiceError,
    UnavailableError,
    get_status_code,
)
from fuzzyserve.http.asgi import (
    FastPathBinder,
    FastPathHandler,
    FastPathResponse,
    get_header,
    send_error,
)
from fuzzyserve.http.hosts import make_host_filter
from fuzzyserve.http.protocol import ARRIVAL_SCOPE_KEY
from fuzzyserve.http.request_queue import RequestQueue
from fuzzyserve.http.routes.v2_infer import get_route_pattern
from fuzzyserve.settings import Settings
from fuzzyserve.telemetry.counters import RequestLabels, RequestMetrics
from ruleengine.utils.errors import InputError, format_value

logger = logging.getLogger(__name__)

CLIENT_CLOSED_REQUEST = 499  # nginx's convention

_LOAD_SHEDDING_EXEMPT_PATHS = (
    "/healthz",
    "/readyz",
    "/metrics",
    "/v2/health/live",
    "/v2/health/ready",
)
HTTP_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"))
_OTHER_LABEL = "other"  # replaces unknown routes and methods, to bound metric cardinality


class FastPathRoute(NamedTuple):
    """Serves every request with the line and headers of `scope`, whatever its body's length."""

    scope: Scope
    pattern: str
    handle_body: FastPathHandler


class RequestDispatcher:
    """Dispatches prediction routes directly to their handlers, and all others to FastAPI."""

    def __init__(
        self,
        direct_routes: dict[str, ASGIApp],
        fast_paths: dict[str, FastPathBinder],
        api: FastAPI,
        request_metrics: RequestMetrics,
        settings: Settings,
        on_shutdown: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_shutdown` is called for each open connection, before the requests are drained."""
        self.on_shutdown = on_shutdown
        self.direct_routes = direct_routes
        self.request_queue = RequestQueue()
        self._fast_paths = fast_paths
        self._api = api
        self._record_metrics = request_metrics.record_request
        self._max_requests = settings.max_requests
        self._is_access_log_enabled = settings.access_log
        self._is_allowed_host = make_host_filter(settings.allowed_hosts)

    def find_fast_path(self, scope: Scope) -> FastPathRoute | None:
        """Validate the headers of a POST, and return `None` if it must use its ASGI route."""
        pattern = get_route_pattern(scope["path"])
        bind_handler = self._fast_paths.get(pattern)
        hosts = [value for name, value in scope["headers"] if name == b"host"]
        # uvicorn rejects a request with any other number of them.
        if not (bind_handler and len(hosts) == 1 and self._is_allowed_host(hosts[0])):
            return None
        try:
            handler = bind_handler(scope)
        except Exception:  # the ASGI route raises it again, and reports and logs it
            return None
        return FastPathRoute(scope, pattern, handler) if handler else None

    def try_fast_path(
        self, route: FastPathRoute, body: bytes, arrival_time: float, in_flight_count: int
    ) -> FastPathResponse | None:
        """Return the response body, or `None` if the request must use its ASGI route."""
        if in_flight_count >= self._max_requests:
            return None
        try:
            response_body = route.handle_body(body)
        except Exception:  # as in `find_fast_path`
            return None
        if type(response_body) is bytes:
            self.record_response(route, 200, arrival_time)
        return response_body

    def record_response(self, route: FastPathRoute, status: int, arrival_time: float) -> None:
        """Count a request. Call this if `try_fast_path` has returned a future."""
        request_labels = (route.pattern, "POST", status)
        self._record_request(route.scope, request_labels, perf_counter() - arrival_time)

    def _record_request(self, scope: Scope, request_labels: RequestLabels, seconds: float) -> None:
        self._record_metrics(request_labels, seconds)
        if self._is_access_log_enabled:
            _log_access(scope, *request_labels, seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        arrival_time, in_flight_count, _ = scope[ARRIVAL_SCOPE_KEY]
        route = get_route_pattern(scope["path"])
        status = 500
        handler = self.direct_routes.get(route)
        try:
            host = get_header(scope, b"host")
            if not self._is_allowed_host(host):
                raise MisdirectedRequestError(
                    f"the host {format_value(host.decode('latin-1'))} is not allowed; use "
                    "localhost or an IP address, or add the name to FUZZYSERVE_ALLOWED_HOSTS",
                    "Host",
                )
            if in_flight_count >= self._max_requests and route not in _LOAD_SHEDDING_EXEMPT_PATHS:
                raise UnavailableError(
                    f"the server is overloaded, with {in_flight_count:,} requests in flight; "
                    "retry the request"
                )
            if handler is None:
                status = await self._dispatch_to_fastapi(scope, receive, send)
            else:
                await handler(scope, receive, send)
                status = 200
        except (ServiceError, InputError) as error:
            status = get_status_code(error)
            await send_error(send, error)
        except ClientDisconnect:
            status = CLIENT_CLOSED_REQUEST
        finally:
            if handler is None:
                route = getattr(scope.get("route"), "path", _OTHER_LABEL)
            method = scope["method"] if scope["method"] in HTTP_METHODS else _OTHER_LABEL
            self._record_request(scope, (route, method, status), perf_counter() - arrival_time)

    async def _dispatch_to_fastapi(self, scope: Scope, receive: Receive, send: Send) -> int:
        """Pass the request to FastAPI, and return the status code of its response."""
        status = CLIENT_CLOSED_REQUEST

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        await self._api(scope, receive, send_and_record_status)
        return status


def _log_access(scope: Scope, route: str, method: str, status: int, seconds: float) -> None:
    """Log the route pattern but not the URL, which can contain arbitrary client data."""
    fields = {"route": route, "method": method, "status": status, "seconds": round(seconds, 6)}
    fields["client"] = scope["client"] and scope["client"][0]
    logger.info("%s %s %d", method, route, status, extra={"fields": fields})
