"""Compares labels with the predictions that were served, and with those of other models."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from fuzzyserve.codecs.json import ExampleDecoder
from fuzzyserve.store.scores import Outcomes
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import OnlineModel
from ruleengine.core.scalars import Scalar, format_scalar, make_scalar_key

_decoder_cache: WeakKeyDictionary[OnlineModel, tuple[Manifest, ExampleDecoder]] = (
    WeakKeyDictionary()
)


class ServedPrediction(msgspec.Struct):
    """The fields of a recorded response that scoring needs."""

    version: int
    confidence: float
    probabilities: dict[str, float]
    class_value: Any = msgspec.field(name="class")


def score_served(predictions: Sequence[ServedPrediction], classes: Sequence[Scalar]) -> Outcomes:
    pairs = list(zip(predictions, classes, strict=True))
    return Outcomes(
        np.array(
            [
                make_scalar_key(served.class_value) == make_scalar_key(label)
                for served, label in pairs
            ]
        ),
        np.array([served.confidence for served in predictions]),
        np.array([served.probabilities.get(format_scalar(label), 0.0) for served, label in pairs]),
    )


def score_model(model: OnlineModel, lines: Sequence[bytes], classes: Sequence[Scalar]) -> Outcomes:
    """Classify the JSON examples `lines`. One that `model` rejects counts as an error."""
    manifest = model.manifest
    decoder_manifest, decoder = _decoder_cache.get(model) or (manifest, ExampleDecoder(manifest))
    if decoder_manifest is not manifest:
        decoder.prepare_update(manifest)()
    _decoder_cache[model] = manifest, decoder
    rows = decoder.decode_lines(b"\n".join(lines), len(lines)).rows
    batch = model.classify_rows(rows, probabilities=True, use_threads=False)
    predicted = batch.predictions["class_index"]
    index_by_key = {make_scalar_key(value): index for index, value in enumerate(manifest.classes)}
    expected = np.array([index_by_key.get(make_scalar_key(label), -1) for label in classes])
    # The last column stands for an unknown class, and for no prediction.
    probabilities = np.pad(
        np.where(predicted[:, None] < 0, 0, batch.probabilities), [(0, 0), (0, 1)]
    )
    row_indices = np.arange(len(lines))
    return Outcomes(
        (predicted == expected) & (expected >= 0),
        probabilities[row_indices, np.maximum(predicted, -1)],
        probabilities[row_indices, expected],
    )
