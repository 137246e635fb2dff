"""The routes that report and reset the drift of a model's inputs and predictions."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fuzzyserve.http.access import require_admin_token
from fuzzyserve.http.routes.admin import ModelNamePath
from fuzzyserve.http.schemas import ERROR_RESPONSES
from fuzzyserve.metrics.drift.monitor import DriftMonitor
from fuzzyserve.metrics.drift.publisher import DriftPublisher
from fuzzyserve.metrics.drift.report import DriftReport, FeatureSelection, build_report
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.settings import Settings
from fuzzyserve.store.drift import MAX_HOURS
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.repository import ModelStore
from ruleengine.core.features import FrozenModel


class DriftVersionOption(FrozenModel):
    version: int | None = Field(default=None, ge=1, description="By default the active one")


class DriftOptions(DriftVersionOption, FeatureSelection):
    hours: int | None = Field(
        default=None,
        ge=1,
        le=MAX_HOURS,
        description="Report all rows of this many clock hours, instead of the latest rows",
    )


def create_drift_router(
    store: ModelStore,
    manager: ModelManager,
    monitor: DriftMonitor,
    publisher: DriftPublisher,
    settings: Settings,
) -> APIRouter:
    router = APIRouter(
        prefix="/admin/models/{name}/drift",
        tags=["admin"],
        dependencies=require_admin_token(settings),
        responses=ERROR_RESPONSES,
    )

    def prepare_version(name: str, number: int | None) -> tuple[int, TableKeys]:
        catalog = store.get_catalog(name, replicated=False)
        version = catalog.get_version(number)
        publisher.publish_counts(name)  # so that this worker's latest rows are included
        return version.number, catalog.get_table_keys(version)

    @router.get("")
    def get_drift(name: ModelNamePath, options: Annotated[DriftOptions, Query()]) -> DriftReport:
        """Compare the latest rows that all workers have served with the training data."""
        number, _ = prepare_version(name, options.version)
        window = monitor.compare_window(
            manager.fetch_version_replica(name, number), options.hours or 0
        )
        max_rows = None if options.hours else settings.drift_window_rows
        return build_report(name, number, window, max_rows, options)

    @router.delete("", status_code=204)
    def reset_drift(name: ModelNamePath, options: Annotated[DriftVersionOption, Query()]) -> None:
        """Discard the counts, including a reference that was taken from a first window."""
        store.drift.delete_counts(prepare_version(name, options.version)[1])

    return router
