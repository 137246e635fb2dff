"""`BaseClient`, which holds a client's settings and connections."""

import os
import ssl
from collections.abc import Callable
from typing import Any, Self

from fuzzyserve.client.backends import AsyncioBackend, Backend
from fuzzyserve.client.transport import (
    RetryingTransport,
    build_http_options,
    resolve_server_url,
)
from fuzzyserve.settings import load_settings

type StrPath = str | os.PathLike[str]


class BaseClient:
    _backend_type: Callable[[dict[str, Any]], Backend] = AsyncioBackend

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        data_dir: StrPath | None = None,
        timeout: float = 60,
        retries: int = 5,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        settings = load_settings(
            url=url, admin_token=token, classify_token=token, data_dir=data_dir
        )
        server_url = resolve_server_url(settings)
        secret = settings.classify_token
        self.url = str(server_url).rstrip("/")
        self._settings = settings
        self._classify_token = secret.get_secret_value() if secret else None
        self._backend = self._backend_type(build_http_options(server_url, verify))
        self._transport = RetryingTransport(self._backend, timeout, retries)

    async def close(self) -> None:
        await self._backend.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
