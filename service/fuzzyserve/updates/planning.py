"""Computes the commit for a batch of updates.

An update is one request or one stream entry. It is applied atomically, or rejected.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from fuzzyserve.codecs.json import decode_json
from fuzzyserve.codecs.labeled_json import LabeledExampleDecoder, normalize_ndjson
from fuzzyserve.errors import ServiceError
from fuzzyserve.store.commit_log import PendingCommit
from fuzzyserve.store.idempotency import IdempotencyRecord
from fuzzyserve.store.rollouts import MirroredUpdate
from fuzzyserve.store.update_stream import EXAMPLE_KIND, RULES_KIND
from ruleengine.core.features import is_large_feature
from ruleengine.core.model import LabeledBatch, OnlineModel, require_editable
from ruleengine.preprocessing.category_eviction import clear_used_categories
from ruleengine.utils.errors import InputError, RowError, release_frames
from ruleengine.utils.typing import BoolArray

MAX_COMMIT_BATCH_BYTES = 2 << 20  # of bodies in one commit, unless a single one is larger
# Half the default limit of an upload, so that an exported version can be pushed again.
MAX_CLASS_SUM_BYTES = 1 << 30

_decoder_cache: WeakKeyDictionary[OnlineModel, LabeledExampleDecoder] = WeakKeyDictionary()


class UpdatePlan(NamedTuple):
    pending_commit: PendingCommit | None  # `None` if every update is rejected
    results: Sequence[int | InputError | ServiceError]  # each update's count, or its error


def plan_edits(model: OnlineModel, body: bytes) -> UpdatePlan:
    edits = decode_json(body, "the body")
    if isinstance(edits, dict):
        edits = edits["rules"] if edits.keys() == {"rules"} else [edits]
    if not isinstance(edits, list) or not edits:
        raise InputError('send one edit, a list of edits or {"rules": [...]}', "rules")
    try:
        change = require_editable(model).compute_edit(edits)
    except RowError as error:
        raise InputError(f"rule {error.row_index}: {error.reason}", error.field) from None
    mirrored_update = MirroredUpdate(RULES_KIND)
    return UpdatePlan(PendingCommit(change, mirrored_update=mirrored_update), [len(edits)])


def plan_examples(model: OnlineModel, bodies: Sequence[bytes]) -> UpdatePlan:
    decoder = _decoder_cache.get(model)
    if decoder is None:
        decoder = _decoder_cache[model] = LabeledExampleDecoder(model.manifest)
    decoder.update_manifest(model.manifest)
    batches: list[LabeledBatch] = []
    results = _parse_with_bisection(decoder, model, bodies, batches)
    if not batches:
        return UpdatePlan(None, results)
    examples = batches[-1]  # its manifest includes the extensions of all earlier batches
    if len(batches) > 1:
        _, *arrays = zip(*batches, strict=True)
        examples = LabeledBatch(examples.manifest, *map(np.concatenate, arrays))
    _check_class_capacity(model, len(examples.manifest.classes))
    valid_bodies = list(compress(bodies, (isinstance(result, int) for result in results)))
    mirrored_update = MirroredUpdate(EXAMPLE_KIND, valid_bodies)
    return UpdatePlan(
        PendingCommit(*model.compute_update(examples), mirrored_update=mirrored_update), results
    )


def _check_class_capacity(model: OnlineModel, class_count: int) -> None:
    """Limit new classes: they use no space in Redis, but widen every entry in memory."""
    if class_count > len(model.manifest.classes):
        entry_count = max(model.get_size_stats().values())
        if 8 * entry_count * class_count > MAX_CLASS_SUM_BYTES:
            raise InputError(
                f"{class_count:,} classes in each of {entry_count:,} entries would exceed the "
                f"limit of {MAX_CLASS_SUM_BYTES >> 20:,} MiB. "
                "Check that 'class' holds no identifiers",
                "class",
            )


def _parse_with_bisection(
    decoder: LabeledExampleDecoder,
    model: OnlineModel,
    bodies: Sequence[bytes],
    batches: list[LabeledBatch],
) -> list[int | InputError]:
    """Append the valid bodies' examples to `batches`, and return their counts or errors.

    The bodies are decoded together, and bisected after an error.
    """
    try:
        texts = list(map(normalize_ndjson, bodies))
        latest_manifest = batches[-1].manifest if batches else model.manifest
        find_unused = partial(_find_unused_categories, model, batches)
        examples, line_offsets = decoder.decode_lines(
            b"\n".join(texts), latest_manifest, find_unused
        )
    except InputError as error:
        if len(bodies) == 1:
            return [release_frames(error)]
    else:
        batches.append(examples)
        body_ends = np.cumsum([len(text) + 1 for text in texts])
        return list(np.diff(np.searchsorted(line_offsets, body_ends), prepend=0).tolist())
    middle = len(bodies) // 2
    results = _parse_with_bisection(decoder, model, bodies[:middle], batches)
    return results + _parse_with_bisection(decoder, model, bodies[middle:], batches)


def _find_unused_categories(
    model: OnlineModel, batches: Sequence[LabeledBatch], feature_index: int
) -> BoolArray:
    """Return the mask of the categories that neither `model` nor the pending `batches` use."""
    if not is_large_feature(model.manifest.features[feature_index]):
        return np.zeros(0, np.bool_)
    is_unused = model.find_unused_categories(feature_index)
    for batch in batches:
        feature = batch.manifest.features[feature_index]
        assert is_large_feature(feature)
        clear_used_categories(is_unused, feature, batch.rows[:, feature_index])
    return is_unused


def _compute_fingerprint(*chunks: bytes) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:32]


class UpdateRequest:
    """An update that came by HTTP, with the future of its response."""

    def __init__(self, kind: str, body: bytes, idempotency_key: bytes | None) -> None:
        self.kind = kind
        self.body = body
        self.key_hash = None if idempotency_key is None else _compute_fingerprint(idempotency_key)
        self.record_key = ""  # the key of the idempotency record; empty without `key_hash`
        self.response_future: Future[bytes] = Future()
        # A client that disconnects must not cancel the update.
        self.response_future.set_running_or_notify_cancel()

    @cached_property
    def _content_hash(self) -> str:
        return _compute_fingerprint(self.kind.encode(), self.body)

    @property
    def _count_field(self) -> str:
        return "learned" if self.kind == EXAMPLE_KIND else "edited"

    def make_idempotency_record(self, count: int, version: int, revision: int) -> IdempotencyRecord:
        response = {self._count_field: count, "version": version, "revision": revision}
        request_hash = self._content_hash if self.key_hash else ""
        return IdempotencyRecord(
            self.record_key, request_hash, msgspec.json.encode(response).decode()
        )

    def matches_record(self, record: IdempotencyRecord) -> bool:
        return record.request_hash == self._content_hash

    def format_duplicate_response(self, record: IdempotencyRecord) -> bytes:
        """Return the response to a retry that another version committed, and that is skipped."""
        response = msgspec.json.decode(record.response)
        counts = {self._count_field: 0, "duplicates": response[self._count_field]}
        return msgspec.json.encode(response | counts)
