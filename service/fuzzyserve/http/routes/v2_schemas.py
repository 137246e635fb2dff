"""The OpenAPI schemas of the Open Inference Protocol's messages and `infer` routes."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query
from pydantic import BaseModel, Field

from fuzzyserve.codecs.v2.datatypes import infer_datatype
from fuzzyserve.codecs.v2.messages import MAX_ID_LENGTH, Datatype
from fuzzyserve.http.access import BEARER_SCHEME
from fuzzyserve.http.routes.v2_infer import INFERENCE_ROUTES, InferenceOptions
from fuzzyserve.http.schemas import ERROR_RESPONSES
from fuzzyserve.http.v2_body import JSON_SIZE_HEADER_NAME
from fuzzyserve.settings import Settings
from ruleengine.core.scalars import Scalar

V2_OPENAPI_TAG = "Open Inference Protocol"

ModelNamePath = Annotated[str, Path(examples=["default"])]
VersionPath = Annotated[str, Path(examples=["1"])]
_InferenceQuery = Annotated[InferenceOptions, Query()]

_INFER_DESCRIPTION = f"""\
Classify a tensor `features` of shape `[rows, inputs]`, or one for each feature.

With the binary tensor extension, tensors' bytes follow the JSON, whose size is in the header
`{JSON_SIZE_HEADER_NAME}`. Only the active version is served."""


class Live(BaseModel):
    live: bool


class Ready(Live):
    ready: bool


class ModelReady(BaseModel):
    name: str
    ready: bool


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: Datatype
    shape: list[int]
    parameters: dict[str, Any] | None = None


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = Field(description="Only the active version, since no other is served")
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class InputTensor(TensorMetadata):
    data: list[Any] = Field(default=[], description="Flat or nested. null is a missing value")


class OutputTensor(TensorMetadata):
    data: list[Scalar] = Field(default=[], description="Omitted for binary output")


class RequestedOutput(BaseModel):
    name: str = Field(description="class, confidence, covered, decision or decided_by")
    parameters: dict[str, Any] | None = None


class InferenceRequest(BaseModel):
    id: str | None = Field(default=None, max_length=MAX_ID_LENGTH, description="Echoed")
    parameters: dict[str, Any] | None = None
    inputs: list[InputTensor]
    outputs: list[RequestedOutput] | None = Field(default=None, description="By default all")


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, int | str] = Field(
        description="The model's revision, its policy's, and any imputed features"
    )
    outputs: list[OutputTensor]


def _infer_by_name_stub(
    name: ModelNamePath, options: _InferenceQuery, request: InferenceRequest
) -> None:
    """Declare the route's parameters for the OpenAPI document. Never called."""


def _infer_by_version_stub(
    name: ModelNamePath, version: VersionPath, options: _InferenceQuery, request: InferenceRequest
) -> None:
    """Declare the route's parameters for the OpenAPI document. Never called."""


def create_infer_docs_router(example: dict[str, Any], settings: Settings) -> APIRouter:
    """Create a router that documents the `infer` routes. `example` is a `/classify` body."""
    inputs = [
        {"name": name, "datatype": infer_datatype([value]), "shape": [1], "data": [value]}
        for name, value in example["features"].items()
    ]
    binary_content = {
        "application/octet-stream": {"schema": {"type": "string", "format": "binary"}}
    }
    router = APIRouter(
        tags=[V2_OPENAPI_TAG],
        dependencies=[Depends(BEARER_SCHEME)] if settings.classify_token else [],
        responses=ERROR_RESPONSES,
    )
    stubs = {"infer": _infer_by_name_stub, "infer_with_version": _infer_by_version_stub}
    for path, (name, stub) in zip(INFERENCE_ROUTES, stubs.items(), strict=True):
        router.add_api_route(
            path,
            stub,  # type: ignore[arg-type]
            methods=["POST"],
            name=name,
            description=_INFER_DESCRIPTION,
            response_model=InferenceResponse,
            responses={200: {"content": binary_content}},
            openapi_extra={
                "requestBody": {"content": {"application/json": {"example": {"inputs": inputs}}}}
            },
        )
    return router
