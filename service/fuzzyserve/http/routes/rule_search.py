"""The route that searches a model's rules, and sorts and counts them."""

import asyncio
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from fuzzyserve.http.schemas import ModelOption
from fuzzyserve.serving.consistency import RevisionWaiter
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.predictor import Predictor
from ruleengine.core.model import RuleFilter
from ruleengine.core.rule_search import (
    RuleQuery,
    SearchableRuleModel,
    SearchResult,
    SortKey,
    search_rules,
)


class RuleSearchOptions(ModelOption):
    feature: str | None = Field(default=None, description="Only rules with a condition on it")
    value: str | None = Field(
        default=None, description="Only rules whose condition this value meets; empty for missing"
    )
    consequent: str | None = Field(
        default=None, alias="class", description="Only rules of this class"
    )
    text: str | None = Field(default=None, description="Only rules with this phrase, ignoring case")
    pinned: bool | None = Field(default=None, description="Only pinned or only unpinned rules")
    sort: SortKey = Field(
        default="influence", description="Descending. Influence is weight times support"
    )
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=20, ge=1, le=1000)


class RuleSearchPage(BaseModel):
    rules: list[dict[str, Any]] = Field(description="As GET /rules lists them")
    total: int = Field(description="The number of rules that match")
    model: str
    version: int
    revision: int


def _encode_search_page(predictor: Predictor, options: RuleSearchOptions) -> bytes:
    rule_filter = RuleFilter(options.consequent, options.text, options.pinned)
    query = RuleQuery(
        rule_filter, options.feature, options.value, options.sort, options.offset, options.limit
    )
    model_revision = predictor.model_revision
    result = SearchResult([], 0)
    if isinstance(predictor.model, SearchableRuleModel):
        result = search_rules(predictor.model, query, predictor.model_lock.acquire_read)
    return msgspec.json.encode(result._asdict() | model_revision._asdict())


def create_rule_search_router(manager: ModelManager, revision_waiter: RevisionWaiter) -> APIRouter:
    """The including router supplies the authorization."""
    router = APIRouter()
    search_lock = asyncio.Lock()  # a search copies every rule that it considers

    @router.get("/rules/search", response_model=RuleSearchPage, name="search_rules")
    async def get_search_page(options: Annotated[RuleSearchOptions, Query()]) -> Response:
        """Get a sorted page of the active version's rules, with the number that match."""
        await revision_waiter.wait_for_revision(options.model)
        predictor = manager.get_loaded_replica(options.model).predictor
        async with search_lock:
            body = await asyncio.to_thread(_encode_search_page, predictor, options)
        return Response(body, media_type="application/json")

    return router
