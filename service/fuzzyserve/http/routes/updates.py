"""The routes `/learn`, `/feedback` and `/rules`."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response

from fuzzyserve.errors import ServiceError, UnavailableError, get_status_code, serialize_error
from fuzzyserve.http.access import require_admin_token
from fuzzyserve.http.alongside import AlongsideOptions, get_alongside_predictor
from fuzzyserve.http.asgi import get_header
from fuzzyserve.http.body import read_full_body
from fuzzyserve.http.disk_guard import DiskGuard
from fuzzyserve.http.routes.rule_search import create_rule_search_router
from fuzzyserve.http.schemas import (
    ERROR_RESPONSES,
    NDJSON_MEDIA_TYPE,
    SAMPLE_LABELED_EXAMPLE,
    SAMPLE_RULE_EDIT,
    Edited,
    FeedbackLearned,
    Labelled,
    Learned,
    ModelQuery,
    RuleList,
    RuleOptions,
    describe_request_body,
)
from fuzzyserve.serving.consistency import RevisionWaiter
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.multi_model import merge_alongside_responses
from fuzzyserve.serving.predictor import Predictor
from fuzzyserve.settings import Settings
from fuzzyserve.store.keys import validate_model_name
from fuzzyserve.store.update_stream import EXAMPLE_KIND, FEEDBACK_KIND, RULES_KIND
from fuzzyserve.updates import planning
from fuzzyserve.updates.queue import UpdateQueues
from ruleengine.core.model import ListableRuleModel, RuleFilter, RulePage
from ruleengine.utils.errors import InputError

IdempotencyKeyHeader = Annotated[
    str | None, Header(description="A retry with the same key gets the original response")
]

_MAX_IDEMPOTENCY_KEY_LENGTH = 255
_PAGE_TIMEOUT_SECONDS = 0.2
_SAMPLE_FEEDBACK = {"id": "application-17", "class": "alert"}


def _make_json_response(body: bytes) -> Response:
    return Response(body, media_type="application/json")


def _build_multi_model_response(
    alongside_names: Sequence[str], results: Sequence[bytes | BaseException]
) -> Response:
    """Merge the models' results. The first is the primary model's, and sets the status code."""
    bodies = []
    for result in results:
        if isinstance(result, ServiceError | InputError):
            error_body = serialize_error(result) | {"status": get_status_code(result)}
            bodies.append(msgspec.json.encode(error_body))
        elif isinstance(result, BaseException):
            raise result
        else:
            bodies.append(result)
    body = merge_alongside_responses(bodies[0], alongside_names, bodies[1:])
    primary_result = results[0]
    if isinstance(primary_result, ServiceError | InputError):
        headers = getattr(primary_result, "headers", None)
        return Response(body, get_status_code(primary_result), headers, "application/json")
    return _make_json_response(body)


def create_update_router(
    manager: ModelManager,
    queues: UpdateQueues,
    revision_waiter: RevisionWaiter,
    disk_guard: DiskGuard,
    settings: Settings,
) -> APIRouter:
    router = APIRouter(
        tags=["learn"], dependencies=require_admin_token(settings), responses=ERROR_RESPONSES
    )

    async def commit_update(name: str, update: planning.UpdateRequest) -> bytes:
        disk_guard.check_space(len(update.body))
        async with disk_guard.translate_errors():
            queues.submit_request(name, update)
            return await asyncio.wrap_future(update.response_future)

    async def submit_update(
        kind: str, name: str, request: Request, has_key: bool, alongside_names: tuple[str, ...] = ()
    ) -> Response:
        key = get_header(request.scope, b"idempotency-key") if has_key else None
        if key is not None and not 0 < len(key) <= _MAX_IDEMPOTENCY_KEY_LENGTH:
            message = f"an Idempotency-Key must have 1 to {_MAX_IDEMPOTENCY_KEY_LENGTH} characters"
            raise InputError(message, "Idempotency-Key")
        validate_model_name(name, "model")
        body = await read_full_body(
            request.scope, request.receive, settings.max_update_bytes, settings
        )
        if not alongside_names:
            return _make_json_response(
                await commit_update(name, planning.UpdateRequest(kind, body, key))
            )
        # An unknown model name rejects the whole request. The writer waits for a loading model.
        with suppress(UnavailableError):
            manager.get_predictor(name)
        for alongside_name in alongside_names:
            with suppress(UnavailableError):
                get_alongside_predictor(manager, alongside_name)
        commits = (
            commit_update(model_name, planning.UpdateRequest(kind, body, key))
            for model_name in (name, *alongside_names)
        )
        results = await asyncio.gather(*commits, return_exceptions=True)
        return _build_multi_model_response(alongside_names, results)

    ndjson_content = {
        "schema": {"type": "string"},
        "example": msgspec.json.encode(SAMPLE_LABELED_EXAMPLE).decode(),
    }

    @router.post(
        "/learn",
        response_model=Learned,
        openapi_extra=describe_request_body(
            Labelled.model_json_schema(),
            SAMPLE_LABELED_EXAMPLE,
            **{NDJSON_MEDIA_TYPE: ndjson_content},
        ),
    )
    async def learn(
        options: Annotated[AlongsideOptions, Query()],
        request: Request,
        idempotency_key: IdempotencyKeyHeader = None,
    ) -> Response:
        """Learn one labelled example, or one on each line: all of them, or none.

        With `alongside`, each model commits independently, and the status is that of `model`.
        """
        return await submit_update(
            EXAMPLE_KIND,
            options.model,
            request,
            idempotency_key is not None,
            options.parse_alongside_names(),
        )

    @router.post(
        "/feedback",
        response_model=FeedbackLearned,
        openapi_extra=describe_request_body(
            {"type": "object", "required": ["id", "class"]},
            _SAMPLE_FEEDBACK,
            **{NDJSON_MEDIA_TYPE: ndjson_content | {"example": json.dumps(_SAMPLE_FEEDBACK)}},
        ),
    )
    async def send_feedback(options: ModelQuery, request: Request) -> Response:
        """Score and learn the label of a recorded decision, or one on each line, exactly once."""
        return await submit_update(FEEDBACK_KIND, options.model, request, has_key=False)

    @router.post(
        "/rules",
        response_model=Edited,
        openapi_extra=describe_request_body({"type": ["object", "array"]}, SAMPLE_RULE_EDIT),
    )
    async def edit_rules(
        options: ModelQuery, request: Request, idempotency_key: IdempotencyKeyHeader = None
    ) -> Response:
        """Add, change, delete or release rules: one edit, a list, or `{"rules": [...]}`.

        A rule that is added or changed is pinned: learning does not change it until it is released.
        """
        return await submit_update(RULES_KIND, options.model, request, idempotency_key is not None)

    @router.get("/rules", response_model=RuleList)
    async def list_rules(options: Annotated[RuleOptions, Query()]) -> Response:
        """List the active version's rules. A page may be short; only the last has no `cursor`."""
        await revision_waiter.wait_for_revision(options.model)
        predictor = manager.get_loaded_replica(options.model).predictor
        return _make_json_response(await asyncio.to_thread(_encode_rule_page, predictor, options))

    router.include_router(create_rule_search_router(manager, revision_waiter))
    return router


def _encode_rule_page(predictor: Predictor, options: RuleOptions) -> bytes:
    """Encode a page of rules. The lock is released between scans, so that updates can run."""
    rule_filter = RuleFilter(options.consequent, options.text, options.pinned)
    rules: list[dict[str, Any]] = []
    cursor = options.cursor
    deadline = time.monotonic() + _PAGE_TIMEOUT_SECONDS
    while True:
        with predictor.model_lock.acquire_read():
            if isinstance(predictor.model, ListableRuleModel):
                page = predictor.model.list_rules(rule_filter, cursor, options.limit - len(rules))
            else:
                page = RulePage([], None)
            model_revision = predictor.model_revision
        rules += page.rules
        cursor = page.cursor
        if cursor is None or len(rules) >= options.limit or time.monotonic() > deadline:
            return msgspec.json.encode(
                {"rules": rules, "cursor": cursor, **model_revision._asdict()}
            )
