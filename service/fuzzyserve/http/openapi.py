"""Builds the OpenAPI document from FastAPI's routes and the routes that bypass FastAPI."""

import csv
import io
import json
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query
from fastapi.openapi.utils import get_openapi
from fastapi.responses import Response

from fuzzyserve.http.access import BEARER_SCHEME
from fuzzyserve.http.batch_input import CSV_MEDIA_TYPES
from fuzzyserve.http.routes.classify import ClassifyOptions
from fuzzyserve.http.routes.v2_schemas import create_infer_docs_router
from fuzzyserve.http.schemas import (
    ERROR_RESPONSES,
    NDJSON_MEDIA_TYPE,
    SAMPLE_EXAMPLE,
    Answer,
    Example,
)
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.predictor import make_example_request
from fuzzyserve.settings import Settings
from ruleengine.core.scalars import format_scalar

_BATCH_DESCRIPTION = """\
One JSON example on each line, or CSV whose header names the features and optionally an `id`.
Either may have `Content-Encoding: gzip`.

The response has one line for each example, with `class`, `confidence` and `covered`, and with
a policy `decision` and `decided_by`; or with `line` and `error`. It ends with a `summary`;
a response without one is incomplete."""


def _classify_single_stub(options: Annotated[ClassifyOptions, Query()], example: Example) -> None:
    """Declare the route's parameters for the OpenAPI document. Never called."""


def _classify_batch_stub(options: Annotated[ClassifyOptions, Query()]) -> None:
    """Declare the route's parameters for the OpenAPI document. Never called."""


def _format_csv_example(features: dict[str, Any], separator: str) -> str:
    buffer = io.StringIO()
    row = {"id": 1} | {
        name: "" if value is None else format_scalar(value) for name, value in features.items()
    }
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows([row, row.values()])
    return buffer.getvalue()


def build_openapi_document(
    app: FastAPI, manager: ModelManager, settings: Settings
) -> dict[str, Any]:
    """Build the document. Its examples match the default model, unless a classify token is set."""
    replica = None if settings.classify_token else manager.replicas.get("default")
    example = make_example_request(replica.model.manifest) if replica else SAMPLE_EXAMPLE
    ndjson_example = "".join(
        json.dumps({"id": example_id, **example}) + "\n" for example_id in (1, 2)
    )
    text_content: dict[str, Any] = {"schema": {"type": "string"}}
    batch_content = {NDJSON_MEDIA_TYPE: text_content | {"example": ndjson_example}}
    for media_type, separator in zip(CSV_MEDIA_TYPES, ",\t", strict=True):
        csv_example = _format_csv_example(example["features"], separator)
        batch_content[media_type] = text_content | {"example": csv_example}

    router = APIRouter(
        tags=["classify"],
        dependencies=[Depends(BEARER_SCHEME)] if settings.classify_token else [],
        responses=ERROR_RESPONSES,
    )
    router.post(
        "/classify",
        name="classify",
        description="Classify one example.",
        response_model=Answer,
        openapi_extra={"requestBody": {"content": {"application/json": {"example": example}}}},
    )(_classify_single_stub)
    router.post(
        "/classify/batch",
        name="classify_batch",
        description=_BATCH_DESCRIPTION,
        response_class=Response,
        responses={200: {"content": {NDJSON_MEDIA_TYPE: text_content}}},
        openapi_extra={"requestBody": {"content": batch_content}},
    )(_classify_batch_stub)
    routes = [*router.routes, *app.routes, *create_infer_docs_router(example, settings).routes]
    return get_openapi(title=app.title, version=app.version, summary=app.summary, routes=routes)
