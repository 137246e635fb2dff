"""Runs the service: the listening socket, the workers and, if needed, an embedded Redis."""

import logging.config
import signal
import socket
import sys
import threading
from contextlib import ExitStack, closing, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import uvicorn
from pydantic import SecretStr
from uvicorn.config import STARTUP_FAILURE

from fuzzyserve.auth import get_token_path, load_or_create_token
from fuzzyserve.client.transport import format_local_url
from fuzzyserve.concurrency import terminate_with_parent, wait_until
from fuzzyserve.disk import translate_write_errors
from fuzzyserve.errors import IncompatibleRedisError, ServiceError, UnavailableError
from fuzzyserve.http.app import create_app
from fuzzyserve.http.dispatcher import RequestDispatcher
from fuzzyserve.http.fast_path import FastPathHttpProtocol
from fuzzyserve.server.embedded_redis import run_embedded_redis
from fuzzyserve.server.first_start import compile_missing_kernels
from fuzzyserve.server.supervisor import WorkerSupervisor
from fuzzyserve.settings import Settings
from fuzzyserve.store.aof_directory import AofDirectory
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.telemetry.logging import DecisionLog, build_logging_config

# Lazy, because it imports the learners.
lazy from fuzzyserve.server.demo import DEMO_KINDS, format_curl_command, install_demo_models

logger = logging.getLogger(__name__)


def run_server(settings: Settings) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwinds the stack, which stops Redis
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        listener = stack.enter_context(_bind_socket(settings.host, settings.port))
        address, port, *_ = listener.getsockname()
        url = format_local_url(settings.host, port)
        startup_messages = [
            f"fuzzyserve is ready at {url} (console: {url}/, API documentation: {url}/docs)"
        ]
        with translate_write_errors("the server's data", settings.data_dir):
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if settings.admin_token is None:
            startup_messages.append(f"The admin token is in {get_token_path(settings.data_dir)}")
        if settings.decision_log:
            # An invalid path fails here rather than in each worker.
            DecisionLog(settings.decision_log).close()
        if settings.redis_password and not settings.redis_url:
            raise ServiceError(
                "a Redis password needs a Redis URL; the embedded Redis has no password"
            )
        logging.config.dictConfig(build_logging_config(settings))  # starting Redis may log
        aof_directory = None if settings.redis_url else AofDirectory(settings.data_dir)
        redis_url = settings.redis_url or SecretStr(
            stack.enter_context(run_embedded_redis(settings.data_dir))
        )
        with translate_write_errors("the admin token", settings.data_dir):
            admin_token = settings.admin_token or load_or_create_token(settings.data_dir)
        settings = settings.model_copy(
            update={
                "redis_url": redis_url,
                "admin_token": admin_token,
                "allowed_hosts": resolve_allowed_hosts(settings, address),
            }
        )
        metrics_directory = None
        if settings.workers > 1:
            with translate_write_errors("the workers' metrics", settings.data_dir):
                temp_directory = TemporaryDirectory(prefix="metrics-", dir=settings.data_dir)
            metrics_directory = Path(stack.enter_context(temp_directory))
        config = uvicorn.Config(
            partial(_create_worker_app, settings, metrics_directory, aof_directory),
            factory=True,
            workers=settings.workers,
            loop="uvloop",
            http=partial(FastPathHttpProtocol, settings.stall_seconds),  # type: ignore[arg-type]
            ws="none",
            lifespan="on",
            log_config=build_logging_config(settings),
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_lame_duck=settings.linger_seconds,
            timeout_graceful_shutdown=settings.drain_seconds,
            timeout_worker_healthcheck=60,
        )
        logger.info("Starting")
        with closing(ModelStore(settings)) as store:
            _check_redis(store)
            demo_kinds = DEMO_KINDS if settings.demo else ()
            stack.enter_context(compile_missing_kernels(store, demo_kinds))
            if settings.demo:
                try:
                    requests = install_demo_models(store)
                except ServiceError:
                    if aof_directory:
                        aof_directory.check_space()
                    raise
                needs_token = settings.classify_token is not None
                startup_messages.append("Try:")
                startup_messages += [
                    format_curl_command(url, request, needs_token) for request in requests
                ]

        threading.Thread(
            target=_print_when_ready, args=(url, startup_messages), daemon=True
        ).start()
        if settings.workers == 1:
            uvicorn.Server(config).run([listener])
        else:
            supervisor = WorkerSupervisor(config, [listener])
            supervisor.run()
            if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
                raise ServiceError("a worker failed to start; the log above has the cause")


def resolve_allowed_hosts(settings: Settings, bound_address: str) -> tuple[str, ...]:
    """Return the patterns of the host names that the server accepts.

    A server that is not bound to loopback accepts any name unless `settings.allowed_hosts` is set,
    because its names are unknown.
    """
    if settings.allowed_hosts or ip_address(bound_address).is_loopback:
        return (*settings.allowed_hosts, settings.host.lower())
    return ("*",)


def _bind_socket(host: str, port: int) -> socket.socket:
    """Bind the address before any slow step. Connections are refused until a worker listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ServiceError(
            f"cannot listen on {host} port {port}: {error.strerror}; try another --port or --host"
        ) from None
    return listener


def _check_redis(store: ModelStore) -> None:
    try:
        store.check_redis()
    except IncompatibleRedisError:
        raise
    except UnavailableError:
        logger.warning("Redis is not reachable yet; the service will be ready once it is")


def _create_worker_app(
    settings: Settings, metrics_directory: Path | None, aof_directory: AofDirectory | None
) -> RequestDispatcher:
    terminate_with_parent()
    return create_app(settings, metrics_directory, aof_directory)


def _print_when_ready(url: str, startup_messages: list[str]) -> None:
    with httpx.Client(trust_env=False, verify=False) as client:  # plain HTTP: no need of CA files

        def is_ready() -> bool:
            with suppress(httpx.TransportError):
                return client.get(f"{url}/readyz").is_success
            return False

        wait_until(is_ready, interval=0.1)
    print("\n".join(startup_messages), flush=True)
