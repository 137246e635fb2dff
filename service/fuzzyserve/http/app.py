"""Assembles the ASGI application of one worker."""

import asyncio
import gc
import logging
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from importlib.metadata import metadata
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp
from uvicorn.config import STARTUP_FAILURE

from fuzzyserve.admin.checkpoints import CheckpointManager
from fuzzyserve.admin.policies import PolicyAdmin
from fuzzyserve.admin.rollouts import RolloutAdmin
from fuzzyserve.admin.versions import VersionAdmin
from fuzzyserve.concurrency import reduce_gil_switch_interval, wait_until_async
from fuzzyserve.decisions.recorder import DecisionRecorder
from fuzzyserve.errors import MethodNotAllowedError, ServiceError, make_error_body
from fuzzyserve.http.asgi import FastPathBinder, send_error
from fuzzyserve.http.capacity import RESOURCES_KEY, WorkerResources
from fuzzyserve.http.disk_guard import DiskGuard
from fuzzyserve.http.dispatcher import (
    CLIENT_CLOSED_REQUEST,
    HTTP_METHODS,
    RequestDispatcher,
)
from fuzzyserve.http.openapi import build_openapi_document
from fuzzyserve.http.routes.admin import create_admin_router
from fuzzyserve.http.routes.classify import ClassifyRoutes
from fuzzyserve.http.routes.console import create_console_api_router, create_console_router
from fuzzyserve.http.routes.decisions import create_decision_router
from fuzzyserve.http.routes.drift import create_drift_router
from fuzzyserve.http.routes.metadata import create_curve_router, create_metadata_router
from fuzzyserve.http.routes.monitoring import (
    create_activity_router,
    create_metrics_router,
    create_probe_router,
)
from fuzzyserve.http.routes.policies import create_policy_router
from fuzzyserve.http.routes.rollouts import create_rollout_router
from fuzzyserve.http.routes.updates import create_update_router
from fuzzyserve.http.routes.v2_infer import INFERENCE_ROUTES, InferenceRoute
from fuzzyserve.http.routes.v2_metadata import create_v2_metadata_router
from fuzzyserve.metrics.collection import MetricsExchange, MetricsSampler
from fuzzyserve.metrics.drift.monitor import DriftMonitor
from fuzzyserve.metrics.drift.publisher import DriftPublisher
from fuzzyserve.metrics.stored_metrics import StoredMetricsCollector
from fuzzyserve.serving.consistency import RevisionWaiter
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.warmup import cancel_waits, load_cached_kernels
from fuzzyserve.settings import Settings
from fuzzyserve.store.aof_directory import AofDirectory
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.telemetry.counters import RequestMetrics
from fuzzyserve.telemetry.logging import DecisionLog
from fuzzyserve.updates.queue import UpdateQueues
from fuzzyserve.updates.writer import UpdateWriter
from ruleengine.utils.errors import InputError

logger = logging.getLogger(__name__)


def create_app(
    settings: Settings, metrics_directory: Path | None, aof_directory: AofDirectory | None = None
) -> RequestDispatcher:
    """Create a worker's application.

    `settings` must have the Redis URL and the admin token, which `serve` provides. Multiple workers
    share their metrics through `metrics_directory`. `aof_directory` is that of an embedded Redis.
    """
    if settings.redis_url is None or settings.admin_token is None:
        raise ServiceError("the application needs a Redis URL and an admin token")
    store = ModelStore(settings)
    decision_log = DecisionLog(settings.decision_log) if settings.decision_log else None
    manager = ModelManager(store, decision_log, settings.max_extra_version_bytes)
    request_metrics = RequestMetrics()
    metrics_exchange = MetricsExchange(MetricsSampler(manager, request_metrics), metrics_directory)
    writer = UpdateWriter(store, manager, settings.max_update_bytes)
    queues = UpdateQueues(store, manager, writer)
    revision_waiter = RevisionWaiter(store, manager)
    admin = VersionAdmin(store, manager, settings.swap_seconds)
    checkpoints = CheckpointManager(store, manager)
    disk_guard = DiskGuard(aof_directory)
    drift_monitor = DriftMonitor(store.drift)
    drift_publisher = DriftPublisher(store, manager, disk_guard.check_space)

    def run_startup_tasks() -> None:
        try:
            load_cached_kernels()
            # A full collection of the libraries' objects would hold the GIL for 0.2 s, or for
            # seconds on a low-priority thread. No model is loaded yet, so none is frozen.
            gc.freeze()
            manager.start()
            threading.Thread(target=queues.poll_update_streams, daemon=True).start()
            threading.Thread(target=drift_publisher.run_publisher, daemon=True).start()
        except BaseException as error:
            # The log redacts exception messages, but this one cannot contain request data.
            logger.critical("The warm-up failed: %s", repr(error), exc_info=True)
            os._exit(STARTUP_FAILURE)  # makes uvicorn's supervisor stop the other workers
        if settings.checkpoint_seconds:
            checkpoints.run_scheduler(settings.checkpoint_seconds)

    async def has_started() -> bool:
        return not manager.is_starting()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, WorkerResources]]:
        reduce_gil_switch_interval()
        threading.Thread(target=run_startup_tasks, daemon=True).start()
        threading.Thread(
            target=metrics_exchange.run_publisher, args=(manager.stop_event,), daemon=True
        ).start()
        # Workers share a socket, so one that is not ready must not accept connections.
        if settings.workers > 1:
            await wait_until_async(has_started, interval=0.02)
        with closing(WorkerResources(settings)) as resources:
            yield {RESOURCES_KEY: resources}
            cancel_waits()
        await asyncio.to_thread(drift_publisher.publish_all_counts)
        await asyncio.to_thread(manager.stop)
        store.close()

    package_metadata = metadata("fuzzyserve")
    api = FastAPIOffline(  # /docs loads nothing from other hosts
        title=package_metadata["Name"],
        version=package_metadata["Version"],
        summary=package_metadata["Summary"],
        lifespan=lifespan,
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"validatorUrl": None},
        exception_handlers={
            ServiceError: _handle_error,
            InputError: _handle_error,
            RequestValidationError: _handle_validation_error,
            HTTPException: _handle_routing_error,
            ClientDisconnect: _handle_client_disconnect,
        },
    )
    api.include_router(create_update_router(manager, queues, revision_waiter, disk_guard, settings))
    api.include_router(create_admin_router(store, admin, checkpoints, writer, disk_guard, settings))
    policy_admin = PolicyAdmin(store, manager, settings.swap_seconds)
    api.include_router(create_policy_router(policy_admin, disk_guard, settings))
    rollout_admin = RolloutAdmin(store, manager, settings.swap_seconds)
    api.include_router(create_rollout_router(rollout_admin, disk_guard, settings))
    api.include_router(create_decision_router(store.decisions, settings))
    api.include_router(
        create_drift_router(store, manager, drift_monitor, drift_publisher, settings)
    )
    api.include_router(create_metadata_router(manager, settings))
    api.include_router(create_curve_router(manager, settings))
    api.include_router(create_activity_router(metrics_exchange, settings))
    api.include_router(create_console_api_router(manager, settings))
    api.include_router(create_console_router())
    api.include_router(create_probe_router(manager))
    api.include_router(create_v2_metadata_router(manager, settings))
    stored_metrics = StoredMetricsCollector(store, manager, drift_monitor)
    api.include_router(create_metrics_router(metrics_exchange, stored_metrics, settings))
    api.openapi = partial(build_openapi_document, api, manager, settings)  # type: ignore[method-assign]
    classify_routes = ClassifyRoutes(
        manager,
        revision_waiter,
        DecisionRecorder(store.decisions, disk_guard.check_space),
        settings,
    )
    direct_routes: dict[str, ASGIApp] = {
        "/classify": classify_routes.handle_single,
        "/classify/batch": classify_routes.handle_batch,
    }
    inference_route = InferenceRoute(manager, revision_waiter, settings)
    direct_routes |= dict.fromkeys(INFERENCE_ROUTES, inference_route)
    fast_paths: dict[str, FastPathBinder] = {"/classify": classify_routes.bind_fast_path}
    fast_paths |= dict.fromkeys(INFERENCE_ROUTES, inference_route.bind_fast_path)
    # A request that waits for a compilation could outlast the drain.
    return RequestDispatcher(
        direct_routes, fast_paths, api, request_metrics, settings, cancel_waits
    )


async def _handle_error(_: Request, error: Any) -> Any:
    return lambda _scope, _receive, send: send_error(send, error)


async def _handle_client_disconnect(_request: Request, _error: Any) -> Response:
    return Response(status_code=CLIENT_CLOSED_REQUEST)  # never reaches the client


async def _handle_validation_error(request: Request, error: Any) -> Any:
    first_error = error.errors()[0]
    name = str(first_error["loc"][-1])
    return await _handle_error(request, InputError(f"{name}: {first_error['msg']}", name))


async def _handle_routing_error(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.url.path}; /docs lists the routes"
    headers = error.headers
    if error.status_code == MethodNotAllowedError.status:
        # Starlette lists only the methods of the first matching route.
        allowed_methods = (method for method in sorted(HTTP_METHODS) if _has_route(request, method))
        headers = {"allow": ", ".join(allowed_methods)}
    return JSONResponse(make_error_body(message), error.status_code, headers)


def _has_route(request: Request, method: str) -> bool:
    scope = {"type": "http", "path": request.scope["path"], "method": method}
    return any(route.matches(scope)[0] == Match.FULL for route in request.app.routes)
