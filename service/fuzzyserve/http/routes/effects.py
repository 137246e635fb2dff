"""The routes with the curves of single features and the grids of their combinations."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from fuzzyserve.http.access import require_admin_token
from fuzzyserve.http.capacity import get_resources
from fuzzyserve.http.schemas import ERROR_RESPONSES, ModelOption
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.predictor import Predictor
from fuzzyserve.settings import Settings
from ruleengine.core.model import Model
from ruleengine.core.rule_search import find_feature_index
from ruleengine.core.scalars import format_scalar
from ruleengine.core.score_grids import ScoreGrid
from ruleengine.report.effects import Effects, compute_feature_effects, compute_interaction_effects
from ruleengine.utils.errors import InputError, format_value

_MAX_GRIDS = 96

type _EffectFunction = Callable[[Model, int | None], Effects]  # takes the class index


class EffectOptions(ModelOption):
    class_name: str | None = Field(
        default=None, alias="class", description="By default the classes that are affected most"
    )


class FeatureEffectOptions(EffectOptions):
    feature: list[str] = Field(max_length=_MAX_GRIDS, description="Repeat it for several features")


class InteractionOptions(EffectOptions):
    size: int = Field(default=2, ge=2, le=3, description="The number of features in a grid")
    limit: int = Field(default=6, ge=1, le=_MAX_GRIDS)


class EffectAxis(BaseModel):
    name: str
    terms: list[str] = Field(description="The text of each value or category")
    positions: list[float] = Field(description="Of the first terms, if they are numbers")


class EffectSeries(BaseModel):
    class_name: str = Field(serialization_alias="class")
    scores: list[float] = Field(description="For each combination of terms, in row-major order")


class EffectGrid(BaseModel):
    features: list[str]
    importance: float = Field(description="Of an additive model's table; otherwise 0")
    axes: list[EffectAxis]
    series: list[EffectSeries]
    supports: list[float] = Field(description="The examples behind each score; all 0 if unknown")
    truncated: bool = Field(description="Whether less frequent categories are left out")


class EffectList(BaseModel):
    model: str
    version: int
    revision: int
    measure: Literal["log_odds", "probability"] = Field(
        description="An additive model's contributions, or else the probability of a typical "
        "example in which only these features change"
    )
    grids: list[EffectGrid]
    total: int = Field(description="The number of grids without a limit")


def _serialize_grid(grid: ScoreGrid, class_names: list[str]) -> EffectGrid:
    series = [
        EffectSeries(class_name=class_names[class_index], scores=scores.ravel().tolist())
        for class_index, scores in zip(grid.class_indices, grid.scores, strict=True)
    ]
    return EffectGrid(
        features=grid.feature_names,
        importance=grid.importance,
        axes=[
            EffectAxis(name=axis.name, terms=axis.term_names, positions=axis.peaks.tolist())
            for axis in grid.axes
        ],
        series=series if len(grid.axes) == 1 else series[:1],  # a heat map shows one class
        supports=grid.supports.ravel().tolist(),
        truncated=grid.is_truncated,
    )


def _build_effect_list(
    predictor: Predictor, class_name: str | None, compute_effects: _EffectFunction
) -> EffectList:
    with predictor.model_lock.acquire_read():
        model_revision = predictor.model_revision
        class_names = list(map(format_scalar, predictor.model.manifest.classes))
        if class_name is not None and class_name not in class_names:
            raise InputError(f"the model has no class {format_value(class_name)}", "class")
        class_index = None if class_name is None else class_names.index(class_name)
        measure, grids, total = compute_effects(predictor.model, class_index)
    return EffectList(
        **model_revision._asdict(),
        measure=measure,
        grids=[_serialize_grid(grid, class_names) for grid in grids],
        total=total,
    )


def create_effect_router(manager: ModelManager, settings: Settings) -> APIRouter:
    # A grid names rare categories and counts their examples.
    router = APIRouter(
        prefix="/effects",
        tags=["admin"],
        dependencies=require_admin_token(settings),
        responses=ERROR_RESPONSES,
    )

    async def list_effects(
        request: Request, options: EffectOptions, compute_effects: _EffectFunction
    ) -> EffectList:
        predictor = manager.get_predictor(options.model)
        pool = get_resources(request.scope).curve_pool
        return await asyncio.wrap_future(
            pool.submit(_build_effect_list, predictor, options.class_name, compute_effects)
        )

    @router.get("/features")
    async def list_feature_effects(
        options: Annotated[FeatureEffectOptions, Query()], request: Request
    ) -> EffectList:
        """Get the curve of each named feature. One without an effect of its own is left out."""

        def compute_effects(model: Model, class_index: int | None) -> Effects:
            indices = [find_feature_index(model.manifest, name) for name in options.feature]
            return compute_feature_effects(model, indices, class_index)

        return await list_effects(request, options, compute_effects)

    @router.get("/interactions")
    async def list_interaction_effects(
        options: Annotated[InteractionOptions, Query()], request: Request
    ) -> EffectList:
        """Get the grids of `size` features, the most important first."""

        def compute_effects(model: Model, class_index: int | None) -> Effects:
            return compute_interaction_effects(model, options.size, options.limit, class_index)

        return await list_effects(request, options, compute_effects)

    return router
