"""Routes that describe a model: its features and classes, and its membership curves."""

import asyncio
from collections import defaultdict
from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from fuzzyserve.http.access import has_valid_token, require_classify_token
from fuzzyserve.http.body import parse_json_body
from fuzzyserve.http.capacity import get_resources
from fuzzyserve.http.schemas import ERROR_RESPONSES, ModelOption, describe_request_body
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.predictor import Predictor
from fuzzyserve.settings import Settings
from ruleengine.core.curves import MembershipCurve
from ruleengine.core.features import ContinuousFeature, Feature, FrozenModel, get_example_inputs
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import EditableRuleModel
from ruleengine.core.scalars import Scalar, format_scalar
from ruleengine.utils.errors import InputError, format_value

_MAX_CURVE_FEATURES = 24


class MetadataOptions(ModelOption):
    categories: int = Field(
        default=1000, ge=0, le=20_000, description="How many of a feature's categories to list"
    )


class NumberFeature(BaseModel):
    name: str
    type: Literal["continuous"] = "continuous"
    low: float
    high: float
    example: Scalar | None = Field(description="A valid value")


class DateFeature(BaseModel):
    name: str
    type: Literal["date"] = "date"
    parts: list[str] = Field(description="The names of the features that are derived from it")
    example: Scalar | None = Field(description="A valid value")


class CategoryFeature(BaseModel):
    name: str
    type: Literal["categorical"] = "categorical"
    categories: list[Scalar] = Field(description="The first categories; rare ones need a token")
    count: int = Field(description="The total number of categories")
    example: Scalar | None = Field(description="A valid value")


type FeatureDescription = NumberFeature | CategoryFeature | DateFeature


class Metadata(BaseModel):
    model: str
    version: int
    revision: int
    features: list[FeatureDescription] = Field(description="The inputs that it uses")
    inputs: list[str] = Field(description="The columns of an example sent as an array")
    classes: list[Scalar]
    class_names: list[str] = Field(description="The classes as rule text formats them")
    editable: bool = Field(description="Whether POST /rules can edit and pin its rules")


class Subject(FrozenModel):
    features: list[str] = Field(
        max_length=_MAX_CURVE_FEATURES, description="The names of the features to sample"
    )
    rule: str | None = Field(default=None, description="A rule's id, to get its conditions instead")


class DrawnShape(BaseModel):
    feature: str
    name: str = Field(description="A label's name, or a condition's text")
    points: list[tuple[float, float]] = Field(
        description="(value, degree) points of a piecewise linear curve, constant beyond its ends"
    )


class Sketch(BaseModel):
    model: str
    version: int
    shapes: list[DrawnShape]


def _describe_inputs(
    manifest: Manifest, max_categories: int, redact: bool
) -> list[FeatureDescription]:
    features_by_input = defaultdict(list)
    for feature in manifest.features:
        features_by_input[feature.input_name].append(feature)
    return [
        _describe_input(features, max_categories, redact) for features in features_by_input.values()
    ]


def _describe_input(
    features: list[Feature], max_categories: int, redact: bool
) -> FeatureDescription:
    feature = features[0]
    ((name, example),) = get_example_inputs(features).items()
    if feature.date:
        return DateFeature(name=name, parts=[part.name for part in features], example=example)
    if isinstance(feature, ContinuousFeature):
        return NumberFeature(name=name, low=feature.low, high=feature.high, example=example)
    categories = feature.iter_public_categories() if redact else feature.categories
    return CategoryFeature(
        name=name,
        categories=list(islice(categories, max_categories)),
        count=len(feature.categories),
        example=example,
    )


def create_metadata_router(manager: ModelManager, settings: Settings) -> APIRouter:
    router = APIRouter(
        tags=["classify"], dependencies=require_classify_token(settings), responses=ERROR_RESPONSES
    )

    @router.get("/metadata")
    def metadata(options: Annotated[MetadataOptions, Query()], request: Request) -> Metadata:
        """Get the features and classes of the version being served."""
        predictor = manager.get_predictor(options.model)
        with predictor.model_lock.acquire_read():
            manifest = predictor.model.manifest
            model_revision = predictor.model_revision
        redact = not has_valid_token(request.scope, settings)
        return Metadata(
            **model_revision._asdict(),
            features=_describe_inputs(manifest, options.categories, redact),
            inputs=list(manifest.input_names),
            classes=list(manifest.classes),
            class_names=list(map(format_scalar, manifest.classes)),
            editable=isinstance(predictor.model, EditableRuleModel),
        )

    return router


def _build_curve_response(predictor: Predictor, curve_request: Subject, redact: bool) -> Sketch:
    feature_names = [feature.name for feature in predictor.model.manifest.features]
    if unknown_names := sorted(set(curve_request.features).difference(feature_names)):
        raise InputError(f"the model uses no feature {format_value(unknown_names[0])}", "features")
    feature_indices = [feature_names.index(name) for name in dict.fromkeys(curve_request.features)]
    if curve_request.rule is None:
        # The lock is released after each feature, so that updates can run in between.
        index_groups = [[feature_index] for feature_index in feature_indices]
    else:
        index_groups = [feature_indices]
    curves: list[MembershipCurve] = []
    for index_group in index_groups:
        with predictor.model_lock.acquire_read():
            curves += predictor.model.get_membership_curves(index_group, curve_request.rule, redact)
    shapes = [
        DrawnShape(feature=feature_names[curve.feature_index], name=curve.name, points=curve.points)
        for curve in curves
    ]
    model_revision = predictor.model_revision
    return Sketch(model=model_revision.model, version=model_revision.version, shapes=shapes)


def create_curve_router(manager: ModelManager, settings: Settings) -> APIRouter:
    router = APIRouter(
        tags=["classify"], dependencies=require_classify_token(settings), responses=ERROR_RESPONSES
    )

    @router.post(
        "/sketch",
        openapi_extra=describe_request_body(Subject.model_json_schema(), {"features": []}),
    )
    async def sketch(options: Annotated[ModelOption, Query()], request: Request) -> Sketch:
        """Get the membership curves of the features' labels, or of a rule's conditions."""
        curve_request = await parse_json_body(
            request, Subject, settings.max_example_bytes, settings
        )
        predictor = manager.get_predictor(options.model)
        redact = not has_valid_token(request.scope, settings)
        loop = asyncio.get_running_loop()
        pool = get_resources(request.scope).curve_pool
        return await loop.run_in_executor(
            pool, _build_curve_response, predictor, curve_request, redact
        )

    return router
