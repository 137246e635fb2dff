"""Routes that try a policy without storing it, and that say what one of its rules reads."""

import asyncio
from typing import Annotated, Any

import msgspec
import numpy as np
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from fuzzyserve.codecs.json import decode_example_reference
from fuzzyserve.errors import NotFoundError
from fuzzyserve.http.access import require_admin_token, require_classify_token
from fuzzyserve.http.body import read_full_body
from fuzzyserve.http.routes.admin import EmptyQuery, ModelNamePath
from fuzzyserve.http.routes.policies import SAMPLE_POLICY
from fuzzyserve.http.schemas import (
    ERROR_RESPONSES,
    SAMPLE_EXAMPLE,
    ModelOption,
    describe_request_body,
)
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.predictor import Predictor
from fuzzyserve.settings import Settings
from ruleengine.core.explanation import PredictionFormatter
from ruleengine.core.model import Model
from ruleengine.core.predictions import NO_CLASS, ROW_ERROR_MESSAGES
from ruleengine.core.scalars import Scalar
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.schema import DEFAULT_RULE_NAME
from ruleengine.policy.spec import MAX_DOCUMENT_BYTES, Policy, check_policy, parse_policy
from ruleengine.utils.errors import InputError, format_value

_TRIAL_SCHEMA = {
    "type": "object",
    "properties": {"policy": {"type": "object"}, "example": {"type": "object"}},
    "required": ["policy"],
    "additionalProperties": False,
}


class _TrialRequest(msgspec.Struct, forbid_unknown_fields=True):
    policy: msgspec.Raw  # as text, since `parse_policy` rejects duplicate keys
    example: msgspec.Raw = msgspec.Raw()


class TrialAnswer(BaseModel):
    class_value: Scalar | None = Field(alias="class")
    confidence: float
    covered: bool
    probabilities: dict[str, float]
    decision: Scalar | None
    decided_by: str


class Trial(BaseModel):
    model: str
    version: int
    revision: int
    answer: TrialAnswer | None = Field(description="null without an example")


class PolicyRuleOptions(ModelOption):
    name: str = Field(description="An answer's decided_by")


class PolicyRuleOutline(BaseModel):
    policy_revision: int
    fields: list[str] = Field(description="The fields that the rule reads")
    probability: dict[str, list[str]] = Field(
        description="Its operators by class. For the default: the classes that any rule reads"
    )


def _compute_answer(model: Model, policy: Policy, example: bytes) -> dict[str, Any]:
    evaluator = PolicyEvaluator(policy, model.manifest)
    decoded = decode_example_reference(model.manifest, example, evaluator.fields)
    rows = np.array([decoded.row], np.float64)
    batch = model.classify_rows(rows, probabilities=True, novel=True, use_threads=False)
    class_index, _, is_covered, *_ = batch.predictions.item(0)
    if class_index < NO_CLASS:
        raise InputError(ROW_ERROR_MESSAGES[class_index], "features")
    outcomes = evaluator.evaluate_rows(rows, np.array([decoded.field_values], np.float64), batch)
    prediction = PredictionFormatter(model.manifest).format_prediction(
        class_index, is_covered, batch.probabilities[0].tolist()
    )
    return prediction | evaluator.decisions[outcomes.item()]._asdict()


def _run_trial(predictor: Predictor, body: bytes) -> bytes:
    try:
        request = msgspec.json.decode(body, type=_TrialRequest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f'expected {{"policy": ..., "example": ...}}: {error}') from None
    policy, example = parse_policy(bytes(request.policy)), bytes(request.example)
    with predictor.model_lock.acquire_read():
        check_policy(policy, predictor.model.manifest)
        answer = _compute_answer(predictor.model, policy, example) if example else None
        return msgspec.json.encode(predictor.model_revision._asdict() | {"answer": answer})


def _describe_rule(policy: Policy, revision: int, name: str) -> PolicyRuleOutline | None:
    if name == DEFAULT_RULE_NAME:
        class_names = (class_name for rule in policy.rules for class_name in rule.probability)
        return PolicyRuleOutline(
            policy_revision=revision, fields=[], probability={key: [] for key in class_names}
        )
    rule = next((rule for rule in policy.rules if rule.name == name), None)
    if rule is None:
        return None
    operators = {key: list(condition.model_dump()) for key, condition in rule.probability.items()}
    return PolicyRuleOutline(
        policy_revision=revision, fields=list(rule.conditions), probability=operators
    )


def create_policy_inspection_router(manager: ModelManager, settings: Settings) -> APIRouter:
    router = APIRouter(responses=ERROR_RESPONSES)

    @router.post(
        "/admin/models/{name}/policy/trial",
        tags=["admin"],
        dependencies=require_admin_token(settings),
        response_model=Trial,
        openapi_extra=describe_request_body(
            _TRIAL_SCHEMA, {"policy": SAMPLE_POLICY, "example": SAMPLE_EXAMPLE}
        ),
    )
    async def try_policy(name: ModelNamePath, _: EmptyQuery, request: Request) -> Response:
        """Validate a policy and decide an example with it. Nothing is stored, counted or logged."""
        max_bytes = MAX_DOCUMENT_BYTES + settings.max_example_bytes
        body = await read_full_body(request.scope, request.receive, max_bytes, settings)
        result = await asyncio.to_thread(_run_trial, manager.get_predictor(name), body)
        return Response(result, media_type="application/json")

    @router.get("/policy/rule", tags=["classify"], dependencies=require_classify_token(settings))
    async def get_policy_rule(options: Annotated[PolicyRuleOptions, Query()]) -> PolicyRuleOutline:
        """Get what a rule of the served policy reads, without its thresholds and lists."""
        current = manager.get_predictor(options.model).policy
        outline = current.policy and _describe_rule(current.policy, current.revision, options.name)
        if not outline:
            message = f"the model has no policy with the rule {format_value(options.name)}"
            raise NotFoundError(message, "name")
        return outline

    return router
