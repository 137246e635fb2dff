"""Classifies an example for recording, and stores such decisions. `store_decisions` blocks."""

import codecs
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from fuzzyserve.codecs.json import decode_json
from fuzzyserve.errors import ConflictError, ServiceError, StorageFullError
from fuzzyserve.serving.multi_model import MultiModelPredictor
from fuzzyserve.serving.policy import PolicyRevision
from fuzzyserve.serving.predictor import ExplainOptions, Predictor
from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.decisions import (
    DecisionRecord,
    DecisionStore,
    StoredDecision,
    normalize_decision_id,
)
from fuzzyserve.store.model_hash import ModelContent
from ruleengine.utils.errors import InputError, format_value, release_frames

type DecisionResult = bytes | InputError | ServiceError  # the response to send, or an error


class _IdentifiedExample(msgspec.Struct):
    features: msgspec.Raw
    id: object = None


_EXAMPLE_DECODER = msgspec.json.Decoder(_IdentifiedExample)


class PendingDecision(NamedTuple):
    identifier: str
    features: msgspec.Raw
    # With an error there is nothing to store, but the id may have a record from an earlier version.
    response: bytes | InputError
    content: ModelContent


def classify_for_recording(
    replica: Replica,
    alongside: Sequence[Predictor],
    body: bytes,
    explain: ExplainOptions,
    policies: Sequence[PolicyRevision] = (),
) -> PendingDecision:
    """`policies` has one for each model, by default its current one."""
    while True:
        predictor, revision, content = replica.get_served_state()
        response: bytes | InputError
        try:
            responder = MultiModelPredictor([predictor, *alongside], policies)
            response = responder.predict_json(body, explain)
        except InputError as error:
            response = release_frames(error)
        if predictor.model_revision.revision == revision:  # otherwise `content` is outdated
            break
    try:
        example = _EXAMPLE_DECODER.decode(body.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError) as error:
        is_rejected = isinstance(response, InputError)
        raise response if is_rejected else InputError(str(error)) from None  # type: ignore[misc]
    return PendingDecision(normalize_decision_id(example.id), example.features, response, content)


def store_decisions(
    store: DecisionStore, name: str, decisions: Sequence[PendingDecision]
) -> list[DecisionResult]:
    """Return each decision's result, which for a repeated id is that of its first request."""
    timestamp = datetime.now(UTC).isoformat().replace("+00:00", "Z")
    results: list[DecisionResult] = [decision.response for decision in decisions]
    indices, identifiers, records = [], [], []
    for index, (identifier, features, response, content) in enumerate(decisions):
        if isinstance(response, bytes):
            indices.append(index)
            identifiers.append(identifier)
            records.append(
                DecisionRecord(features, msgspec.Raw(response), timestamp, content.model_hash)
            )
    try:
        existing = store.write_records(name, identifiers, records) if records else {}
    except StorageFullError as error:
        existing = {}
        for index in indices:
            results[index] = error
    first_decisions = {indices[offset]: stored for offset, stored in existing.items()}
    if failed := [index for index, result in enumerate(results) if isinstance(result, Exception)]:
        found = store.read_records(
            name, [decisions[index].identifier for index in failed], replicated=True
        )
        first_decisions |= {
            index: stored for index, stored in zip(failed, found, strict=True) if stored
        }
    for index, stored in first_decisions.items():
        results[index] = _resolve_repeat(decisions[index], stored)
    return results


def _resolve_repeat(decision: PendingDecision, stored: StoredDecision) -> DecisionResult:
    features = (decision.features, stored.record.features)
    try:
        new_value, first_value = (decode_json(bytes(text), "features") for text in features)
    except InputError as error:
        return error
    if new_value == first_value:
        return bytes(stored.record.response)
    if isinstance(decision.response, InputError):
        return decision.response
    difference = "other features"
    if isinstance(new_value, dict) and isinstance(first_value, dict):
        # Both are valid, so a key that only one has is not read. A CSV batch records no such key.
        names = [name for name, value in new_value.items() if first_value.get(name, value) != value]
        if not names:
            return bytes(stored.record.response)
        difference += f": {format_value(names[0])} differs"
    return ConflictError(
        f"the id {format_value(decision.identifier)} has been recorded with {difference}", "id"
    )
