"""The routes of a model's policy."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel, Field

from fuzzyserve.admin.policies import PolicyAdmin
from fuzzyserve.http.access import require_admin_token
from fuzzyserve.http.body import read_full_body, require_complete_body
from fuzzyserve.http.disk_guard import DiskGuard
from fuzzyserve.http.routes.admin import EmptyQuery, ModelNamePath
from fuzzyserve.http.schemas import ERROR_RESPONSES, describe_request_body
from fuzzyserve.settings import Settings
from ruleengine.core.features import FrozenModel
from ruleengine.policy.spec import MAX_DOCUMENT_BYTES, Policy, parse_policy

IfMatchHeader = Annotated[
    str | None, Header(description="Proceed only if the policy has this revision; 0 for none")
]

SAMPLE_POLICY = {
    "rules": [{"name": "overload", "if": {"load": {"gt": 9}}, "then": "page"}],
    "default": "ignore",
}


class PolicyOptions(FrozenModel):
    revision: int | None = Field(default=None, ge=1, description="By default the current one")


class PolicyChanged(BaseModel):
    revision: int


def create_policy_router(
    admin: PolicyAdmin, disk_guard: DiskGuard, settings: Settings
) -> APIRouter:
    router = APIRouter(
        prefix="/admin/models/{name}/policy",
        tags=["admin"],
        dependencies=require_admin_token(settings),
        responses=ERROR_RESPONSES,
    )

    async def store_policy(
        name: str, policy: Policy | None, if_match: str | None, response: Response
    ) -> PolicyChanged:
        async with disk_guard.translate_errors():
            revision = await asyncio.to_thread(admin.set_policy, name, policy, if_match)
        response.headers["etag"] = f'"{revision}"'
        return PolicyChanged(revision=revision)

    @router.put("", openapi_extra=describe_request_body({"type": "object"}, SAMPLE_POLICY))
    async def set_policy(
        name: ModelNamePath,
        _: EmptyQuery,
        request: Request,
        response: Response,
        if_match: IfMatchHeader = None,
    ) -> PolicyChanged:
        """Replace the policy. The response is sent once every running worker applies it."""
        body = await read_full_body(request.scope, request.receive, MAX_DOCUMENT_BYTES, settings)
        policy = await asyncio.to_thread(parse_policy, body)
        return await store_policy(name, policy, if_match, response)

    @router.get("")
    def get_policy(
        name: ModelNamePath, options: Annotated[PolicyOptions, Query()], response: Response
    ) -> dict[str, Any]:
        """Get the policy with its `revision`, its `created` time and the `history` of revisions."""
        description = admin.describe_policy(name, options.revision)
        response.headers["etag"] = f'"{description["revision"]}"'
        return description

    @router.delete("", dependencies=require_complete_body(settings))
    async def delete_policy(
        name: ModelNamePath, _: EmptyQuery, response: Response, if_match: IfMatchHeader = None
    ) -> PolicyChanged:
        """Stop applying the policy. Its history is kept."""
        return await store_policy(name, None, if_match, response)

    return router
