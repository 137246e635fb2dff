"""The totals from which each version's served predictions are scored against their feedback."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from fuzzyserve.store.connection import RedisClient, pair_fields
from fuzzyserve.store.keys import ModelKeys
from ruleengine.metrics.scores import (
    CALIBRATION_BIN_COUNT,
    compute_confidence_bins,
    compute_log_losses,
)
from ruleengine.utils.typing import BoolArray, Float64Array


class Outcomes(NamedTuple):
    """Predictions beside their labels. Each array has one element for each label."""

    is_correct: BoolArray
    confidences: Float64Array
    label_probabilities: Float64Array

    def select_rows(self, mask: BoolArray) -> Outcomes:
        return Outcomes(
            self.is_correct[mask], self.confidences[mask], self.label_probabilities[mask]
        )


class ScoreTotals(msgspec.Struct):
    count: int = 0
    correct: int = 0
    log_loss: float = 0
    # For each confidence bin, the summed confidence less the number of correct predictions.
    bin_errors: list[float] = msgspec.field(default_factory=lambda: [0.0] * CALIBRATION_BIN_COUNT)

    def add_outcomes(self, outcomes: Outcomes) -> None:
        is_correct, confidences, label_probabilities = outcomes
        self.count += len(is_correct)
        self.correct += int(is_correct.sum())
        self.log_loss += float(compute_log_losses(label_probabilities).sum())
        bin_errors = np.bincount(
            compute_confidence_bins(confidences), confidences - is_correct, CALIBRATION_BIN_COUNT
        )
        self.bin_errors = (bin_errors + self.bin_errors).tolist()

    def summarize_scores(self) -> dict[str, float] | None:
        if not self.count:
            return None
        return {
            "labels": self.count,
            "accuracy": self.correct / self.count,
            "log_loss": self.log_loss / self.count,
            "calibration_error": sum(map(abs, self.bin_errors)) / self.count,
        }


class VersionScores(msgspec.Struct):
    served: ScoreTotals = msgspec.field(default_factory=ScoreTotals)
    original: ScoreTotals = msgspec.field(default_factory=ScoreTotals)  # on the same examples


def _parse_scores(reply: list[bytes]) -> dict[int, VersionScores]:
    return {
        int(number): msgspec.json.decode(text, type=VersionScores)
        for number, text in pair_fields(reply).items()
    }


class ScoreStore:
    """The commit that learns feedback writes the totals."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    def read_scores(self, name: str) -> dict[int, VersionScores]:
        """Return the totals by version number."""
        return _parse_scores(self._client.execute("HGETALL", ModelKeys(name).scores))

    def read_available_scores(self, names: Sequence[str]) -> dict[str, dict[int, VersionScores]]:
        """Return `read_scores` for each of the models that can be read now."""
        replies = self._client.read_each([("HGETALL", ModelKeys(name).scores) for name in names])
        return {
            name: _parse_scores(reply)
            for name, reply in zip(names, replies, strict=True)
            if reply is not None
        }
