"""The route that tells a caller what its token allows, and which models it can classify with."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from fuzzyserve.auth import check_token
from fuzzyserve.errors import UnauthorizedError
from fuzzyserve.http.access import require_classify_token
from fuzzyserve.http.asgi import get_header
from fuzzyserve.http.schemas import ERROR_RESPONSES, ModelOption
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.predictor import Predictor
from fuzzyserve.settings import Settings

type TokenScope = Literal["admin", "classify"]


class LiveModel(BaseModel):
    name: str
    kind: str
    version: int
    revision: int
    original: bool = Field(description="Whether the original upload answers")
    policy_revision: int | None = Field(description="null without a policy")


class LiveModels(BaseModel):
    token: TokenScope | None = Field(description="Which token the request had")
    complete: bool = Field(description="If false, only the model that was named is listed")
    models: list[LiveModel]


def find_token_scope(authorization: bytes, settings: Settings) -> TokenScope | None:
    """Return `None` without a token, and raise `UnauthorizedError` for a wrong one."""
    if not authorization:
        return None
    try:
        check_token(authorization, settings.admin_token)
    except UnauthorizedError:
        check_token(authorization, settings.classify_token)
        return "classify"
    return "admin"


def _describe_model(predictor: Predictor) -> LiveModel:
    name, version, revision = predictor.model_revision
    policy = predictor.policy
    return LiveModel(
        name=name,
        kind=predictor.model.manifest.kind,
        version=version,
        revision=revision,
        original=predictor.is_original,
        policy_revision=policy.revision if policy.policy else None,
    )


def create_live_model_router(manager: ModelManager, settings: Settings) -> APIRouter:
    router = APIRouter(
        tags=["classify"], dependencies=require_classify_token(settings), responses=ERROR_RESPONSES
    )

    @router.get("/models")
    async def list_live_models(
        options: Annotated[ModelOption, Query()], request: Request
    ) -> LiveModels:
        """Check the token, and list what this worker serves. It makes no call to Redis.

        Without a token only `model` is listed, except in a demo. A wrong token gets 401.
        """
        scope = find_token_scope(get_header(request.scope, b"authorization"), settings)
        is_complete = bool(scope or settings.demo)
        models = [
            _describe_model(replica.served_predictor)
            for name, replica in sorted(manager.replicas.copy().items())
            if is_complete or name == options.model
        ]
        return LiveModels(token=scope, complete=is_complete, models=models)

    return router
