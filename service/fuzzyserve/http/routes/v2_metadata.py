"""The Open Inference Protocol's routes for health and metadata."""

from importlib.metadata import version as get_package_version

from fastapi import APIRouter

from fuzzyserve.errors import UnavailableError
from fuzzyserve.http.access import require_classify_token
from fuzzyserve.http.routes.v2_infer import get_version_replica
from fuzzyserve.http.routes.v2_schemas import (
    V2_OPENAPI_TAG,
    Live,
    ModelMetadata,
    ModelNamePath,
    ModelReady,
    Ready,
    ServerMetadata,
    VersionPath,
)
from fuzzyserve.http.schemas import ERROR_RESPONSES
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.v2 import get_signature
from fuzzyserve.settings import Settings


def create_v2_metadata_router(manager: ModelManager, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=[V2_OPENAPI_TAG], responses=ERROR_RESPONSES)
    server_info = ServerMetadata(
        name="fuzzyserve",
        version=get_package_version("fuzzyserve"),
        extensions=["binary_tensor_data"],
    )

    token_dependencies = require_classify_token(settings)

    @router.get("")
    @router.get("/", include_in_schema=False)  # as the protocol's OpenAPI file spells it
    async def server_metadata() -> ServerMetadata:
        return server_info

    @router.get("/health/live")
    async def server_live() -> Live:
        """Equivalent to `/healthz`."""
        return Live(live=True)

    @router.get("/health/ready")
    async def server_ready() -> Ready:
        """Equivalent to `/readyz`."""
        if reason := manager.get_not_ready_reason():
            raise UnavailableError(reason)
        return Ready(live=True, ready=True)

    def build_model_metadata(name: str, version: str | None) -> ModelMetadata:
        active = manager.get_loaded_replica(name)
        predictor = get_version_replica(active, version).served_predictor
        rollout = active.rollout
        numbers = [active.version.number, *([rollout.settings.version] if rollout else [])]
        manifest = predictor.model.manifest
        signature = get_signature(predictor, manifest, predictor.policy)
        return ModelMetadata.model_validate(
            {
                "name": name,
                "versions": list(map(str, numbers)),
                "platform": f"fuzzyserve_{manifest.kind}",
                "inputs": signature.describe_inputs(),
                "outputs": signature.output_encoder.describe_tensors(),
            }
        )

    @router.get("/models/{name}", dependencies=token_dependencies, response_model_exclude_none=True)
    def model_metadata(name: ModelNamePath) -> ModelMetadata:
        """Get the input and output tensors of the active version."""
        return build_model_metadata(name, None)

    @router.get(
        "/models/{name}/versions/{version}",
        dependencies=token_dependencies,
        response_model_exclude_none=True,
    )
    def version_metadata(name: ModelNamePath, version: VersionPath) -> ModelMetadata:
        """Get a version's input and output tensors. It must be active or in a rollout."""
        return build_model_metadata(name, version)

    @router.get("/models/{name}/ready", dependencies=token_dependencies)
    async def model_ready(name: ModelNamePath) -> ModelReady:
        """Return 200 if the model is served, 503 while it loads, and otherwise 404."""
        manager.get_loaded_replica(name)
        return ModelReady(name=name, ready=True)

    @router.get("/models/{name}/versions/{version}/ready", dependencies=token_dependencies)
    async def version_ready(name: ModelNamePath, version: VersionPath) -> ModelReady:
        """Return the model's readiness if this version is active or in a rollout, else 404."""
        get_version_replica(manager.get_loaded_replica(name), version)
        return ModelReady(name=name, ready=True)

    return router
