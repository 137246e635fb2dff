"""HTTP transport of the client: the server URL, the admin token, connection pooling and retries."""

import io
import ipaddress
import random
import ssl
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import IO, Any

import httpx
import msgspec

from fuzzyserve.auth import get_token_path
from fuzzyserve.client.backends import Backend
from fuzzyserve.client.errors import ClientError, NoAnswerError
from fuzzyserve.settings import Settings

_CONNECT_TIMEOUT_SECONDS = 10
# The server closes an idle connection after 5 seconds, and a request must not race with that.
_KEEPALIVE_EXPIRY_SECONDS = 3
_INITIAL_BACKOFF_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 10
_MAX_RETRY_AFTER_SECONDS = 60
_TRANSIENT_STATUS_CODES = (429, 502, 503, 504)
_TRANSIENT_ERRORS = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)


@dataclass
class RequestSpec:
    method: str
    path: str
    token: str | None
    is_idempotent: bool
    query: Mapping[str, Any] = field(default_factory=dict)  # `None` values are omitted
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | Iterable[bytes] | None = None  # iterated once for each attempt
    min_timeout_seconds: float = 0  # extends the client's timeout for a slow operation


class RetryingTransport:
    """Sends requests through a backend, and retries idempotent ones on transient errors."""

    def __init__(self, backend: Backend, timeout: float, max_retries: int) -> None:
        self._backend = backend
        self._netloc = backend.http_client.base_url.netloc.decode()
        self._timeout = timeout
        self._max_retries = max_retries

    async def fetch_json(self, request: RequestSpec) -> Any:
        body = io.BytesIO()
        await self.download_response(request, body)
        try:
            return msgspec.json.decode(body.getvalue())
        except msgspec.DecodeError:
            raise ClientError(f"the response from {self._netloc} is not JSON") from None

    async def download_response(self, request: RequestSpec, output: IO[bytes]) -> httpx.Headers:
        """Write the body of a successful response to `output`, or raise `ClientError`."""
        attempt = 0
        while True:
            error: ClientError
            try:
                response = await self._backend.send_request(self._build_request(request), output)
                if response.is_success:
                    return response.headers
                error = _parse_error_response(response)
                retry_delay = _parse_retry_after(response)
                is_transient = (
                    error.status in _TRANSIENT_STATUS_CODES
                    and retry_delay <= _MAX_RETRY_AFTER_SECONDS
                )
            except httpx.RequestError as request_error:
                reason = str(request_error) or type(request_error).__name__
                error = NoAnswerError(f"no response from {self._netloc}: {reason}")
                retry_delay = 0
                is_transient = isinstance(request_error, _TRANSIENT_ERRORS)
            if not (is_transient and request.is_idempotent and attempt < self._max_retries):
                error.key = request.headers.get("idempotency-key")
                raise error
            backoff = min(_INITIAL_BACKOFF_SECONDS * 2 ** min(attempt, 10), _MAX_BACKOFF_SECONDS)
            await self._backend.sleep(retry_delay + backoff * random.uniform(0.5, 1))
            output.seek(0)
            output.truncate()
            attempt += 1

    def _build_request(self, request: RequestSpec) -> httpx.Request:
        timeout = max(self._timeout, request.min_timeout_seconds)
        auth_headers = {"authorization": f"Bearer {request.token}"} if request.token else {}
        body = request.body
        return self._backend.http_client.build_request(
            request.method,
            request.path,
            params={name: value for name, value in request.query.items() if value is not None},
            headers=request.headers | auth_headers,
            content=body if isinstance(body, bytes | None) else self._backend.wrap_stream(body),
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT_SECONDS)),
        )


def build_http_options(url: httpx.URL, verify: ssl.SSLContext | bool) -> dict[str, Any]:
    return {
        "base_url": url,
        "limits": httpx.Limits(keepalive_expiry=_KEEPALIVE_EXPIRY_SECONDS),
        "trust_env": not is_loopback_url(url),  # a proxy must not receive the stored admin token
        "verify": verify,
    }


def format_local_url(host: str, port: int) -> str:
    """Return the URL that reaches a local server listening on `host` and `port`."""
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def resolve_server_url(settings: Settings) -> httpx.URL:
    url = settings.url or format_local_url(settings.host, settings.port)
    try:
        return httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise ClientError(f"the URL is not valid: {error}") from None


def is_loopback_url(url: httpx.URL) -> bool:
    try:
        return ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        return url.host == "localhost"


def load_admin_token(settings: Settings) -> str:
    """Return the configured admin token, or for a loopback URL the one in the data directory."""
    if settings.admin_token is not None:
        return settings.admin_token.get_secret_value()
    url = resolve_server_url(settings)
    path = get_token_path(settings.data_dir)
    if not is_loopback_url(url):  # the stored token must never be sent to another host
        raise ClientError(f"set FUZZYSERVE_ADMIN_TOKEN to the admin token of {url.host}")
    if not path.exists():
        raise ClientError(
            f"there is no admin token in {path}; start `fuzzyserve serve`, pass its "
            "--data-dir, or set FUZZYSERVE_ADMIN_TOKEN"
        )
    return path.read_text().strip()


def _parse_error_response(response: httpx.Response) -> ClientError:
    with suppress(msgspec.DecodeError, KeyError):  # a proxy may use another error format
        body = msgspec.json.decode(response.content, type=dict[str, Any])
        return ClientError(str(body["error"]), response.status_code, body)
    return ClientError(response.reason_phrase, response.status_code)


def _parse_retry_after(response: httpx.Response) -> float:
    """Return the delay in seconds from Retry-After, which holds seconds or a date."""
    header_value = response.headers.get("retry-after", "0")
    with suppress(ValueError):
        if header_value.isdigit():
            return float(header_value)
        return max(0, float(parsedate_to_datetime(header_value).timestamp()) - time.time())
    return 0
