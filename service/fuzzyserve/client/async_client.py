"""`AsyncClient`, which has one method for each HTTP route. `Client` runs the same methods."""

import os
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

from msgspec.json import encode

from fuzzyserve.client import types
from fuzzyserve.client.admin import AdminMethods
from fuzzyserve.client.base import StrPath
from fuzzyserve.client.batch import (
    Batch,
    BatchRequestBody,
    BatchSource,
    create_spool_file,
)
from fuzzyserve.client.encoding import (
    FeatureValues,
    encode_example,
    encode_feedback_bodies,
    encode_id_segment,
    encode_labeled_lines,
    to_json_value,
)
from fuzzyserve.client.errors import ClientError
from fuzzyserve.client.transport import (
    RequestSpec,
    load_admin_token,
)
lazy from fuzzyserve.client.feedback_file import read_feedback_files  # imports polars

_RULE_PAGE_SIZE = 1000

type ModelNames = str | Sequence[str]


class AsyncClient(AdminMethods):
    """A client for one server, with persistent connections, for the tasks of one event loop.

    `url`, `token` and `data_dir` default to the FUZZYSERVE_ environment variables, as on the
    command line. `timeout` is the maximum time without network activity, in seconds. Idempotent
    requests are retried up to `retries` times.
    """

    async def is_ready(self) -> bool:
        try:
            await self._transport.fetch_json(
                RequestSpec("GET", "/readyz", None, is_idempotent=False)
            )
        except ClientError:
            return False
        return True

    async def metadata(self, model: str = "default") -> types.MetadataResponse:
        """Return the features and classes of the active version."""
        return await self._fetch_metadata(model, self._classify_token)

    async def _fetch_metadata(self, model: str, token: str | None) -> types.MetadataResponse:
        request = RequestSpec("GET", "/metadata", token, is_idempotent=True, query={"model": model})
        return cast(types.MetadataResponse, await self._transport.fetch_json(request))

    async def classify(
        self,
        features: FeatureValues,
        *,
        model: str = "default",
        id: object = None,
        explain: bool = False,
        reasons: int | None = None,
        alongside: ModelNames = (),
        min_revision: int | None = None,
        record: bool = False,
        version: int | None = None,
        counterfactual: bool = False,
    ) -> types.PredictionResponse:
        """Classify one example. `reasons` limits the number of reasons, and implies `explain`.

        `record` stores the response under `id`, and a repeated call returns the stored response.
        `version` asks any stored version.
        """
        query = _build_classify_query(model, explain, reasons, alongside, min_revision, record)
        query["version"] = version
        query["counterfactual"] = counterfactual or None
        token = self._get_classify_token(record, version)
        request = RequestSpec("POST", "/classify", token, is_idempotent=True, query=query)
        request.body = encode_example(features, id)
        return cast(types.PredictionResponse, await self._transport.fetch_json(request))

    async def classify_batch(
        self,
        source: BatchSource,
        *,
        model: str = "default",
        ids: Iterable[object] | None = None,
        explain: bool = False,
        reasons: int | None = None,
        alongside: ModelNames = (),
        min_revision: int | None = None,
        record: bool = False,
        version: int | None = None,
        keep_errors: bool = False,
    ) -> Batch:
        """Stream rows, a frame, or an NDJSON or CSV file, and return when all are classified.

        With `keep_errors` an invalid row yields `{"line", "error", "field"}` instead of raising.
        """
        body, headers, is_replayable = await self._backend.run_blocking(
            BatchRequestBody.from_source, source, ids, record
        )
        query = _build_classify_query(model, explain, reasons, alongside, min_revision, record)
        query["version"] = version
        token = self._get_classify_token(record, version)
        request = RequestSpec("POST", "/classify/batch", token, is_replayable, query, headers)
        request.body = body
        with ExitStack() as stack:
            response_file = stack.enter_context(create_spool_file())
            await self._transport.download_response(request, response_file)
            batch = Batch(response_file, keep_errors)
            stack.pop_all()
        return batch

    async def learn(
        self,
        rows: Iterable[FeatureValues],
        classes: Iterable[object],
        *,
        weights: Iterable[object] | None = None,
        model: str = "default",
        alongside: ModelNames = (),
        key: str | None = None,
    ) -> types.LearnResponse:
        """Learn the rows atomically. The idempotency `key` prevents a retry from repeating it."""
        query = {"model": model, "alongside": alongside}
        body = await self._backend.run_blocking(encode_labeled_lines, rows, classes, weights)
        return cast(types.LearnResponse, await self._send_update("/learn", body, query, key))

    async def send_feedback(
        self, id: object, class_value: object, *, model: str = "default"
    ) -> types.FeedbackResponse:
        """Learn the true class of the example that was recorded under `id`, at most once."""
        return await self.send_feedback_batch([id], [class_value], model=model)

    async def send_feedback_batch(
        self, ids: Iterable[object], classes: Iterable[object], *, model: str = "default"
    ) -> types.FeedbackResponse:
        """Send the class of each id, in as many requests as necessary, and return the totals."""
        token = load_admin_token(self._settings)
        responses = []
        for body in await self._backend.run_blocking(encode_feedback_bodies, ids, classes):
            request = RequestSpec(
                "POST", "/feedback", token, is_idempotent=True, query={"model": model}, body=body
            )
            responses.append(await self._transport.fetch_json(request))
        if not responses:  # the server rejects an empty body
            metadata = await self._fetch_metadata(model, token)
            responses = [{"version": metadata["version"], "revision": metadata["revision"]}]
        return _merge_feedback_responses(responses)

    async def send_feedback_file(
        self,
        path: StrPath,
        *,
        id_column: str = "id",
        class_column: str = "class",
        model: str = "default",
        has_header: bool = True,
        worksheet: str | None = None,
        encoding: str = "utf-8",
    ) -> types.FeedbackResponse:
        """Send the feedback in a data file, directory or glob pattern, if all of it is valid."""
        metadata = await self._fetch_metadata(model, load_admin_token(self._settings))
        ids, classes = await self._backend.run_blocking(
            lambda: read_feedback_files(  # also moves the lazy import off the event loop
                os.fspath(path),
                id_column,
                class_column,
                metadata["classes"],
                has_header,
                worksheet,
                encoding,
            )
        )
        return await self.send_feedback_batch(ids, classes, model=model)

    async def get_decision(self, id: object, model: str = "default") -> types.DecisionRecord:
        """Return the features, response and feedback that are recorded under `id`."""
        request = self._build_decision_request("GET", id, model)
        return cast(types.DecisionRecord, await self._transport.fetch_json(request))

    async def delete_decision(self, id: object, model: str = "default") -> None:
        """Erase the record of `id`. What the model has learned from its feedback remains."""
        await self._transport.fetch_json(self._build_decision_request("DELETE", id, model))

    async def edit_rules(
        self, *edits: Mapping[str, Any], model: str = "default", key: str | None = None
    ) -> types.EditResponse:
        """Add, change, delete or release rules, atomically and at most once for each `key`."""
        body = encode(to_json_value(edits))
        return cast(
            types.EditResponse, await self._send_update("/rules", body, {"model": model}, key)
        )

    async def rules(
        self,
        model: str = "default",
        *,
        then: types.Scalar | None = None,
        text: str | None = None,
        pinned: bool | None = None,
    ) -> AsyncIterator[dict[str, Any]]:
        """Yield the active version's rules, one page per request. `then` filters by class."""
        class_filter = to_json_value(then)
        if class_filter is not None and not isinstance(class_filter, str):
            class_filter = encode(class_filter).decode()
        query = {"model": model, "class": class_filter, "text": text, "pinned": pinned}
        token = load_admin_token(self._settings)
        cursor = version = None
        while version is None or cursor is not None:
            page_query = query | {"cursor": cursor, "limit": _RULE_PAGE_SIZE}
            request = RequestSpec("GET", "/rules", token, is_idempotent=True, query=page_query)
            page = await self._transport.fetch_json(request)
            if version not in (None, page["version"]):
                raise ClientError(f"version {version} was replaced while its rules were listed")
            cursor, version = page["cursor"], page["version"]
            for rule in page["rules"]:
                yield rule

    def _get_classify_token(self, is_recorded: bool, version: int | None) -> str | None:
        # Recording needs either token, and a version the admin token.
        if version is not None or (is_recorded and self._classify_token is None):
            return load_admin_token(self._settings)
        return self._classify_token

    def _build_decision_request(self, method: str, identifier: object, model: str) -> RequestSpec:
        """Build a request for a record. DELETE is not retried, because a repetition gets 404."""
        return RequestSpec(
            method,
            f"/decisions/{encode_id_segment(identifier)}",
            load_admin_token(self._settings),
            is_idempotent=method == "GET",
            query={"model": model},
        )

    async def _send_update(
        self, path: str, body: bytes, query: dict[str, Any], key: str | None
    ) -> Any:
        headers = {"idempotency-key": uuid.uuid4().hex if key is None else key}
        token = load_admin_token(self._settings)
        request = RequestSpec(
            "POST", path, token, is_idempotent=True, query=query, headers=headers, body=body
        )
        return await self._transport.fetch_json(request)


def _merge_feedback_responses(responses: list[dict[str, Any]]) -> types.FeedbackResponse:
    merged = dict(responses[-1])
    for key in ("learned", "duplicates", "unknown"):
        merged[key] = sum(response.get(key, 0) for response in responses)
    for key in ("unknown_ids", "rejected"):
        if items := [item for response in responses for item in response.get(key, ())]:
            merged[key] = items
    return cast(types.FeedbackResponse, merged)


def _build_classify_query(
    model: str,
    explain: bool,
    reasons: int | None,
    alongside: ModelNames,
    min_revision: int | None,
    record: bool,
) -> dict[str, Any]:
    return {
        "model": model,
        "explain": explain or None,
        "reasons": reasons,
        "alongside": alongside,
        "min_revision": min_revision,
        "record": record or None,
    }
