"""The routes of a model's rollout."""

from datetime import datetime
from typing import Annotated, Self

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field, Strict, StrictBool, model_validator

from fuzzyserve.admin.rollouts import RolloutAdmin
from fuzzyserve.http.access import require_admin_token
from fuzzyserve.http.body import MAX_ADMIN_BODY_BYTES, parse_json_body, require_complete_body
from fuzzyserve.http.capacity import run_in_admin_pool
from fuzzyserve.http.disk_guard import DiskGuard
from fuzzyserve.http.routes.admin import EmptyQuery, IfMatchHeader, ModelNamePath
from fuzzyserve.http.schemas import (
    ERROR_RESPONSES,
    ActivateOptions,
    RolloutSummary,
    VersionNumber,
    describe_request_body,
)
from fuzzyserve.settings import Settings


class RolloutRequest(VersionNumber):
    fraction: Annotated[float, Strict(), Field(ge=0, le=1)] = Field(
        default=0, description="The fraction of requests that a canary answers"
    )
    shadow: StrictBool = Field(default=False, description="Compare it, and answer nothing with it")

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.shadow == bool(self.fraction):
            raise ValueError('send either "shadow": true, or a "fraction" above 0 and at most 1')
        return self


class ComparedVersion(BaseModel):
    version: int
    classes: dict[str, int] = Field(description="The number of examples for each class")
    decisions: dict[str, int] = Field(description="Likewise; empty without a policy")
    errors: int = Field(description="The examples that it rejected or failed on")
    log_loss: float | None = Field(description="On the labels from /feedback")


class LossDifference(BaseModel):
    """The candidate's log loss less the active version's, with a 95% confidence interval."""

    mean: float
    low: float
    high: float


class RolloutReport(RolloutSummary):
    """Both versions are scored on the same examples, whichever has answered them."""

    name: str
    stop_reason: str | None
    started: datetime
    examples: int = Field(description="The examples that were compared")
    skipped: int = Field(description="Those that were not, to keep within the CPU budget")
    answered: int = Field(description="The examples that were routed to a canary")
    agreement: float | None = Field(description="The fraction with the same class")
    decision_agreement: float | None = Field(description="The fraction with the same decision")
    labels: int
    unlearned: int = Field(description="Labeled examples that the candidate rejected")
    unlearned_reason: str | None = Field(description="The error of the latest one")
    left_behind: int = Field(description="Examples that only the active version has learned")
    regression: str | None = Field(description="How the candidate is clearly worse, if it is")
    log_loss_difference: LossDifference | None
    active: ComparedVersion
    candidate: ComparedVersion


def create_rollout_router(
    admin: RolloutAdmin, disk_guard: DiskGuard, settings: Settings
) -> APIRouter:
    router = APIRouter(
        prefix="/admin/models/{name}/rollout",
        tags=["admin"],
        dependencies=require_admin_token(settings),
        responses=ERROR_RESPONSES,
    )
    sample_request = {"version": 2, "fraction": 0.05}

    @router.put(
        "", openapi_extra=describe_request_body(RolloutRequest.model_json_schema(), sample_request)
    )
    async def set_rollout(
        name: ModelNamePath,
        options: Annotated[ActivateOptions, Query()],
        request: Request,
        if_match: IfMatchHeader = None,
    ) -> RolloutReport:
        """Run a stored version as a shadow or a canary, or change the running one's fraction."""
        body = await parse_json_body(request, RolloutRequest, MAX_ADMIN_BODY_BYTES, settings)
        async with disk_guard.translate_errors():
            await run_in_admin_pool(
                request,
                admin.set_rollout,
                *(name, body.version, body.fraction),
                *(options.should_migrate_pinned, options.force, if_match),
            )
        return RolloutReport(**await run_in_admin_pool(request, admin.describe_rollout, name))

    @router.get("")
    def get_rollout(name: ModelNamePath, _: EmptyQuery) -> RolloutReport:
        """Compare the candidate with the active version."""
        return RolloutReport(**admin.describe_rollout(name))

    @router.delete("", dependencies=require_complete_body(settings))
    def delete_rollout(
        name: ModelNamePath, _: EmptyQuery, if_match: IfMatchHeader = None
    ) -> VersionNumber:
        """End the rollout and delete its results. Its version stays stored."""
        return VersionNumber(version=admin.delete_rollout(name, if_match))

    return router
