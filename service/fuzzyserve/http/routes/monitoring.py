"""Monitoring routes: Prometheus metrics, model activity as JSON, liveness and readiness."""

import time
from collections import defaultdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field

from fuzzyserve.errors import UnauthorizedError, UnavailableError
from fuzzyserve.http.access import check_classify_token, require_admin_token, require_classify_token
from fuzzyserve.http.schemas import ERROR_RESPONSES, Error, Health, NoOptions, Readiness
from fuzzyserve.metrics.collection import MetricsExchange
from fuzzyserve.metrics.exposition import PrometheusCollector
from fuzzyserve.metrics.stored_metrics import StoredMetricsCollector
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.settings import Settings

_FIELD_BY_METRIC = {
    "model_version": "version",
    "model_revision": "revision",
    "model_learned": "learned",
    "stream_accuracy": "accuracy",
    "answers": "answers",
    "uncovered": "uncovered",
    "novel": "novel",
}


class ModelActivity(BaseModel):
    name: str
    version: int
    revision: int
    sizes: dict[str, int]
    learned: int
    accuracy: float | None = Field(default=None, description="On the stream, before learning")
    answers: int = Field(default=0, description="Since the replica started, as are the next two")
    uncovered: int = 0
    novel: int = 0


class Activity(BaseModel):
    replica: str = Field(description="Counts are comparable only while this is unchanged")
    seconds: float = Field(description="On the replica's monotonic clock")
    models: list[ModelActivity]


def create_metrics_router(
    metrics_exchange: MetricsExchange, stored_metrics: StoredMetricsCollector, settings: Settings
) -> APIRouter:
    router = APIRouter(tags=["probes"], responses=ERROR_RESPONSES)

    @router.get("/metrics", response_class=PlainTextResponse)
    def metrics(request: Request) -> Response:
        """Get Prometheus metrics of all workers. Names of classes and features may need a token."""
        try:
            check_classify_token(request.scope, settings)
            include_class_names = True
        except UnauthorizedError:
            include_class_names = False
        collector = PrometheusCollector(
            metrics_exchange.collect_worker_metrics(), include_class_names
        )
        content = generate_latest(collector) + generate_latest(stored_metrics)
        content += generate_latest(stored_metrics.get_drift_collector(include_class_names))
        return Response(content, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def _collect_model_activity(collector: PrometheusCollector) -> list[ModelActivity]:
    models = defaultdict[str, dict[str, Any]](lambda: {"sizes": {}})
    for metric in collector.collect():
        name = metric.name.removeprefix("fuzzyserve_")
        for sample in metric.samples:
            if name == "model_size":
                models[sample.labels["model"]]["sizes"][sample.labels["of"]] = sample.value
            elif name in _FIELD_BY_METRIC:
                models[sample.labels["model"]][_FIELD_BY_METRIC[name]] = sample.value
    return [ModelActivity(name=name, **fields) for name, fields in sorted(models.items())]


def create_activity_router(metrics_exchange: MetricsExchange, settings: Settings) -> APIRouter:
    # A proxy that blocks /metrics would not block this route, so it is public only in a demo.
    require_token = require_classify_token if settings.demo else require_admin_token
    router = APIRouter(
        tags=["probes"], dependencies=require_token(settings), responses=ERROR_RESPONSES
    )

    @router.get("/activity")
    def activity(_: Annotated[NoOptions, Query()]) -> Activity:
        """List the models that this replica serves, with the counts of all its workers."""
        collector = PrometheusCollector(
            metrics_exchange.collect_worker_metrics(), include_class_names=False
        )
        models = _collect_model_activity(collector)
        return Activity(
            replica=metrics_exchange.instance_id, seconds=time.monotonic(), models=models
        )

    return router


def create_probe_router(manager: ModelManager) -> APIRouter:
    router = APIRouter(tags=["probes"])

    @router.get("/healthz")
    async def health() -> Health:
        """Return 200 while the worker runs."""
        return Health(status="ok")

    @router.get("/readyz", responses={503: {"model": Error}})
    async def readiness() -> Readiness:
        """Return 200 once the kernels are compiled and the models loaded."""
        if reason := manager.get_not_ready_reason():
            raise UnavailableError(reason)
        return Readiness(status="ready", redis=manager.redis_error is None)

    return router
