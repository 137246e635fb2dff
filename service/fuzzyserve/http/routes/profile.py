"""The route with the importance and a typical value of each input."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from fuzzyserve.http.access import has_valid_token, require_classify_token
from fuzzyserve.http.capacity import get_resources
from fuzzyserve.http.schemas import ERROR_RESPONSES, ModelOption
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.predictor import Predictor
from fuzzyserve.settings import Settings
from ruleengine.core.scalars import Scalar
from ruleengine.report.typical import find_typical_example


class InputProfile(BaseModel):
    name: str
    importance: float = Field(description="They sum to 1, or are all 0")
    typical: Scalar | None = Field(description="The median or mode, or a value that a rule covers")


class Profile(BaseModel):
    model: str
    version: int
    revision: int
    inputs: list[InputProfile] = Field(description="Those in use, the most important first")
    policy_fields: list[str] = Field(description="Other fields that the policy needs")


def _build_profile(predictor: Predictor, redact: bool) -> Profile:
    with predictor.model_lock.acquire_read():
        model, model_revision = predictor.model, predictor.model_revision
        source_names = model.manifest.source_names
        feature_importances = model.compute_feature_importances().tolist()
        example = find_typical_example(model, redact)
    importances = dict.fromkeys(example, 0.0)
    for name, importance in zip(source_names, feature_importances, strict=True):
        importances[name] += importance
    inputs = [
        InputProfile(name=name, importance=importance, typical=example[name])
        for name, importance in sorted(importances.items(), key=lambda item: -item[1])
    ]
    policy = predictor.policy.policy
    field_names = policy.conditions_by_field if policy else {}
    return Profile(
        **model_revision._asdict(),
        inputs=inputs,
        policy_fields=[name for name in field_names if name not in example],
    )


def create_profile_router(manager: ModelManager, settings: Settings) -> APIRouter:
    router = APIRouter(
        tags=["classify"], dependencies=require_classify_token(settings), responses=ERROR_RESPONSES
    )

    @router.get("/profile")
    async def get_profile(options: Annotated[ModelOption, Query()], request: Request) -> Profile:
        """Get each input's importance, and a typical example."""
        predictor = manager.get_predictor(options.model)
        redact = not has_valid_token(request.scope, settings)
        pool = get_resources(request.scope).curve_pool
        return await asyncio.wrap_future(pool.submit(_build_profile, predictor, redact))

    return router
