"""Chooses between a model's active version and the canary of its rollout."""

import codecs
import hashlib
import random
from typing import Any

import msgspec

from fuzzyserve.serving.prediction_telemetry import CONSOLE_ID
from fuzzyserve.serving.replica import Replica, RunningRollout
from fuzzyserve.store.catalog import Rollout

_HASH_BYTES = 8


class _IdentifiedExample(msgspec.Struct):
    id: Any = None


_decode_example = msgspec.json.Decoder(_IdentifiedExample).decode


def is_canary_id(settings: Rollout, identifier: object) -> bool:
    """A larger fraction only adds ids. Each version gets other ids, and 7 is the same as "7"."""
    if identifier is None:
        return random.random() < settings.fraction
    is_text = isinstance(identifier, str)
    text = str(identifier).encode() if is_text else msgspec.json.encode(identifier, order="sorted")
    digest = hashlib.blake2b(b"%d:%b" % (settings.version, text), digest_size=_HASH_BYTES).digest()
    return int.from_bytes(digest) < settings.fraction * (1 << 8 * _HASH_BYTES)


def _read_id(body: bytes) -> object:
    try:
        return _decode_example(body.removeprefix(codecs.BOM_UTF8)).id
    except ValueError, RecursionError:  # the predictor reports the error
        return None


def is_console_example(body: bytes) -> bool:
    return CONSOLE_ID in body and msgspec.json.encode(_read_id(body)) == CONSOLE_ID


def select_example_replica(active: Replica, rollout: RunningRollout, body: bytes) -> Replica:
    is_canary = rollout.settings.fraction and is_canary_id(rollout.settings, _read_id(body))
    return rollout.candidate if is_canary else active


def select_batch_replica(active: Replica, rollout: RunningRollout) -> Replica:
    """A batch has one version, and could expose a canary to far more rows than its fraction."""
    return rollout.candidate if rollout.settings.fraction == 1 else active
