"""`/classify` and `/classify/batch`, as plain ASGI: FastAPI's layers would halve the throughput."""

import asyncio
from functools import lru_cache, partial
from typing import NamedTuple
from urllib.parse import parse_qsl

from pydantic import Field, ValidationError
from starlette.types import Receive, Scope, Send

from fuzzyserve.auth import check_token
from fuzzyserve.decisions.batch import RecordingPredictor
from fuzzyserve.decisions.recorder import DecisionRecorder
from fuzzyserve.decisions.recording import classify_for_recording
from fuzzyserve.errors import UnauthorizedError
from fuzzyserve.http.access import check_classify_request, has_valid_token
from fuzzyserve.http.alongside import AlongsideOptions, get_alongside_predictor
from fuzzyserve.http.asgi import FastPathHandler, FastPathResponse, get_header, send_json
from fuzzyserve.http.batch import BatchHandler
from fuzzyserve.http.body import read_full_body
from fuzzyserve.http.capacity import get_resources
from fuzzyserve.http.protocol import cancel_on_disconnect
from fuzzyserve.serving.consistency import RevisionWaiter
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.multi_model import MultiModelPredictor
from fuzzyserve.serving.predictor import ExplainOptions, Predictor
from fuzzyserve.serving.replica import Replica
from fuzzyserve.serving.routing import (
    is_console_example,
    select_batch_replica,
    select_example_replica,
)
from fuzzyserve.serving.warmup import Stage, WarmupTask
from fuzzyserve.settings import Settings
from ruleengine.core.reasons import DEFAULT_REASON_COUNT, MAX_REASON_COUNT
from ruleengine.utils.errors import InputError


class ClassifyOptions(AlongsideOptions):
    explain: bool = Field(
        default=False, description="Add each prediction's reasons, and its rule or neighbourhood"
    )
    reasons: int = Field(
        default=DEFAULT_REASON_COUNT,
        ge=0,
        le=MAX_REASON_COUNT,
        description="The maximum number of reasons; 0 omits them. It implies explain=true",
    )
    min_revision: int = Field(default=0, ge=0, description="Wait briefly for this revision")
    version: int | None = Field(
        default=None, ge=1, description="Ask this stored version. It needs the admin token"
    )
    record: bool = Field(
        default=False,
        description="Store the example and its response under its id. It needs a token, and "
        "implies explain=true",
    )
    counterfactual: bool = Field(
        default=False,
        description="Add the smallest change that gives another decision. It needs an additive "
        "model, and is not available for a batch",
    )


class _ParsedOptions(NamedTuple):
    name: str
    explain: ExplainOptions | None
    min_revision: int
    alongside_names: tuple[str, ...]
    is_recorded: bool
    version: int | None


@lru_cache(maxsize=256)
def _parse_options(query: bytes) -> _ParsedOptions:
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    alongside = [value for key, value in pairs if key == "alongside"]
    try:
        options = ClassifyOptions.model_validate(dict(pairs) | {"alongside": alongside})
    except ValidationError as error:
        raise InputError.from_validation(error) from None
    should_explain = options.explain
    if options.model_fields_set & {"explain", "reasons"} == {"reasons"}:
        should_explain = True
    explain = ExplainOptions(redact=True, reason_count=options.reasons) if should_explain else None
    if options.record:
        explain = ExplainOptions(redact=True, reason_count=options.reasons or DEFAULT_REASON_COUNT)
    if options.counterfactual:
        explain = explain or ExplainOptions(redact=True, explanation=False)
        explain = explain._replace(counterfactual=True)
    alongside_names = options.parse_alongside_names()
    return _ParsedOptions(
        options.model,
        explain,
        options.min_revision,
        alongside_names,
        options.record,
        options.version,
    )


@lru_cache(maxsize=256)
def _remove_redaction(options: _ParsedOptions) -> _ParsedOptions:
    assert options.explain
    return options._replace(explain=options.explain._replace(redact=False))


async def _load_counterfactual_kernels(scope: Scope, replica: Replica) -> None:
    task = WarmupTask(Stage.COUNTERFACTUALS, replica.model.manifest.kind)
    if not task.is_loaded():
        pool = get_resources(scope).version_pool
        await asyncio.get_running_loop().run_in_executor(pool, task.wait_for_kernels)


class ClassifyRoutes:
    def __init__(
        self,
        manager: ModelManager,
        revision_waiter: RevisionWaiter,
        recorder: DecisionRecorder,
        settings: Settings,
    ) -> None:
        self._manager = manager
        self._revision_waiter = revision_waiter
        self._recorder = recorder
        self._settings = settings
        self._max_example_bytes = settings.max_example_bytes

    def _validate_request(self, scope: Scope) -> _ParsedOptions:
        check_classify_request(scope, self._settings)
        options = _parse_options(scope["query_string"])
        if options.version:
            check_token(get_header(scope, b"authorization"), self._settings.admin_token)
        if options.explain and has_valid_token(scope, self._settings):
            return _remove_redaction(options)
        if options.is_recorded:
            raise UnauthorizedError("record=true needs the admin or the classify token", "record")
        return options

    async def _fetch_replica(self, scope: Scope, options: _ParsedOptions) -> Replica:
        """Return the requested version, by default the active one."""
        if options.min_revision:
            await self._revision_waiter.wait_for_revision(options.name, options.min_revision)
        if options.version is None:
            return self._manager.get_loaded_replica(options.name)
        return await asyncio.get_running_loop().run_in_executor(
            get_resources(scope).version_pool,
            self._manager.fetch_version_replica,
            options.name,
            options.version,
        )

    def _get_alongside_predictors(self, options: _ParsedOptions) -> list[Predictor]:
        return [get_alongside_predictor(self._manager, name) for name in options.alongside_names]

    async def handle_single(self, scope: Scope, receive: Receive, send: Send) -> None:
        options = self._validate_request(scope)
        message = await receive()
        body = message.get("body", b"")
        # Nearly every body is uncompressed JSON that arrives in one message.
        if message.get("more_body", True) or not self._is_small_json_object(body):
            body = await read_full_body(
                scope, receive, self._max_example_bytes, self._settings, message
            )
        replica = await self._fetch_replica(scope, options)
        if (
            (rollout := replica.rollout)
            and options.version is None
            and not is_console_example(body)
        ):
            replica = select_example_replica(replica, rollout, body)
            rollout.mirror.add_example(body, replica is rollout.candidate)
        if options.explain and options.explain.counterfactual:
            await _load_counterfactual_kernels(scope, replica)
        response = self._predict_example(replica, options, body)
        result = response if isinstance(response, bytes) else await response
        if isinstance(result, Exception):
            raise result
        await send_json(send, 200, result)

    def bind_fast_path(self, scope: Scope) -> FastPathHandler | None:
        options = self._validate_request(scope)
        may_wait_for_kernels = options.explain and options.explain.counterfactual
        if options.min_revision or options.version or may_wait_for_kernels:
            return None
        return partial(self._try_fast_path, options)

    def _try_fast_path(self, options: _ParsedOptions, body: bytes) -> FastPathResponse | None:
        if not self._is_small_json_object(body):
            return None
        replica = self._manager.get_loaded_replica(options.name)
        if (rollout := replica.rollout) is None or is_console_example(body):
            return self._predict_example(replica, options, body)
        replica = select_example_replica(replica, rollout, body)
        response = self._predict_example(replica, options, body)
        # Last, because `handle_single` gets the request again after an error.
        rollout.mirror.add_example(body, replica is rollout.candidate)
        return response

    def _is_small_json_object(self, body: bytes) -> bool:
        return body[:1] == b"{" and len(body) <= self._max_example_bytes

    def _predict_example(
        self, replica: Replica, options: _ParsedOptions, body: bytes
    ) -> FastPathResponse:
        name, explain, _, alongside_names, is_recorded, _ = options
        if not (alongside_names or is_recorded):
            return replica.served_predictor.predict_json(body, explain)
        alongside = self._get_alongside_predictors(options)
        if is_recorded and explain:
            decision = classify_for_recording(replica, alongside, body, explain)
            return self._recorder.submit_decision(name, decision)
        return MultiModelPredictor([replica.served_predictor, *alongside]).predict_json(
            body, explain
        )

    async def handle_batch(self, scope: Scope, receive: Receive, send: Send) -> None:
        options = self._validate_request(scope)
        if options.explain and options.explain.counterfactual:
            raise InputError(
                "counterfactual=true is not available for a batch; send each example to /classify",
                "counterfactual",
            )
        replica = await self._fetch_replica(scope, options)
        mirror_rows = None
        if (rollout := replica.rollout) and options.version is None:
            replica = select_batch_replica(replica, rollout)
            mirror_rows = partial(rollout.mirror.add_rows, replica is rollout.candidate)
        alongside = self._get_alongside_predictors(options)
        predictor = (
            RecordingPredictor(self._recorder, replica, alongside)
            if options.is_recorded
            else MultiModelPredictor([replica.served_predictor, *alongside])
        )
        handler = BatchHandler(predictor, options.explain, mirror_rows, self._settings)
        with get_resources(scope).batch_limiter.acquire_slot():
            async with cancel_on_disconnect(scope):
                await handler.handle_request(scope, receive, send)
