"""The routes of recorded decisions."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Path, Response
from pydantic import BaseModel, Field

from fuzzyserve.errors import NotFoundError
from fuzzyserve.http.access import require_admin_token
from fuzzyserve.http.body import require_complete_body
from fuzzyserve.http.schemas import ERROR_RESPONSES, Deleted, ModelQuery
from fuzzyserve.settings import Settings
from fuzzyserve.store.decisions import DecisionStore, normalize_decision_id
from fuzzyserve.store.keys import validate_model_name
from ruleengine.utils.errors import format_value

DecisionIdPath = Annotated[str, Path(alias="id", examples=["application-17"])]


class Decision(BaseModel):
    features: Any = Field(description="As the caller sent them")
    response: dict[str, Any] = Field(description="As it was served, with its reasons")
    time: datetime
    model_hash: str = Field(description="Identifies the content of the model that answered")
    feedback: dict[str, Any] | None = Field(description="The label, and the commit that learned it")


def _make_not_found_error(name: str, identifier: str) -> NotFoundError:
    return NotFoundError(
        f"the model {name!r} has no decision {format_value(identifier)}: it was not recorded, has "
        "expired or was erased. Another model's decisions need ?model=NAME",
        "id",
    )


def create_decision_router(store: DecisionStore, settings: Settings) -> APIRouter:
    router = APIRouter(
        tags=["decisions"], dependencies=require_admin_token(settings), responses=ERROR_RESPONSES
    )

    @router.get("/decisions/{id:path}", response_model=Decision)
    def get_decision(identifier: DecisionIdPath, options: ModelQuery) -> Response:
        """Show a recorded decision again."""
        name = validate_model_name(options.model, "model")
        (stored,) = store.read_records(name, [normalize_decision_id(identifier)])
        if stored is None:
            raise _make_not_found_error(name, identifier)
        feedback = msgspec.Raw(stored.feedback or b"null")
        body = msgspec.json.encode(msgspec.structs.asdict(stored.record) | {"feedback": feedback})
        return Response(body, media_type="application/json")

    @router.delete("/decisions/{id:path}", dependencies=require_complete_body(settings))
    def erase_decision(identifier: DecisionIdPath, options: ModelQuery) -> Deleted:
        """Erase a record with its feedback. What the model has learned from it stays."""
        name = validate_model_name(options.model, "model")
        if not store.erase_record(name, normalize_decision_id(identifier)):
            raise _make_not_found_error(name, identifier)
        return Deleted(deleted=identifier)

    return router
