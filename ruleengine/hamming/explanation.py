"""Presents a Hamming model as explanations of its votes and as membership curves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ruleengine.core.curves import (
    CurvePoints,
    MembershipCurve,
    make_unknown_rule_error,
    select_continuous_features,
)
from ruleengine.core.features import Feature
from ruleengine.core.model import Explanation
from ruleengine.core.scalars import to_int_if_integral
from ruleengine.hamming.binarizer import format_condition_pair, unpack_keys
from ruleengine.hamming.kernels import binarize, predict
from ruleengine.hamming.settings import BitCondition
from ruleengine.jit.compile import KernelArgs
from ruleengine.utils.typing import Float64Array, Int64Array

# Both are indexed by the state of a bit: 0 for false, 1 for true and 2 for missing.
_BIT_VALUES = (False, True, None)
_BIT_CHARACTER_TABLE = bytes.maketrans(bytes(range(3)), b"01?")


class NeighborQuery(NamedTuple):
    """A reusable search that counts the votes at each distance. Its args refer to its arrays."""

    radius: int
    rows: Float64Array  # (row_count, feature_count)
    keys: Int64Array  # (row_count, 2 * word_count)
    distance_counts: Float64Array  # (row_count, bit_count + 1)
    binarize_args: KernelArgs[binarize.BinarizeArgs]
    predict_args: KernelArgs[predict.HammingPredictArgs]

    def explain_rows(self, rows: Float64Array, predicate_texts: list[str]) -> list[Explanation]:
        self.rows[:] = rows
        self.distance_counts[:] = 0
        binarize.binarize_rows(self.binarize_args)
        predict.predict_keys(self.predict_args)
        return _build_explanations(predicate_texts, self.radius, self.keys, self.distance_counts)


def _group_counts_by_row(distance_counts: Float64Array) -> list[dict[int, float]]:
    """Return the nonzero counts of each row, keyed by distance in ascending order."""
    row_indices, distances = distance_counts.nonzero()
    counts = distance_counts[row_indices, distances]
    histograms: list[dict[int, float]] = [{} for _ in range(len(distance_counts))]
    for row, distance, count in zip(
        row_indices.tolist(), distances.tolist(), counts.tolist(), strict=True
    ):
        histograms[row][distance] = count
    return histograms


def _build_explanations(
    predicate_texts: list[str], radius: int, keys: Int64Array, distance_counts: Float64Array
) -> list[Explanation]:
    bits, missing_flags = unpack_keys(keys, len(predicate_texts))
    bit_states = bits + missing_flags + missing_flags
    explanations = []
    for row, histogram in enumerate(_group_counts_by_row(distance_counts)):
        row_states = bit_states[row].tobytes()
        bit_values = map(_BIT_VALUES.__getitem__, row_states)
        neighbor_count = to_int_if_integral(math.fsum(histogram.values()))
        neighborhood = {
            "text": _format_summary(neighbor_count, list(histogram), radius),
            "radius": radius,
            "neighbours": neighbor_count,
            "distances": {
                str(distance): to_int_if_integral(count) for distance, count in histogram.items()
            },
            "code": row_states.translate(_BIT_CHARACTER_TABLE).decode(),
            "questions": dict(zip(predicate_texts, bit_values, strict=True)),
        }
        explanations.append({"neighbourhood": neighborhood})
    return explanations


def _format_summary(neighbor_count: object, distances: list[int], radius: int) -> str:
    if not distances:
        return f"no record within distance {radius}"
    noun = "record" if neighbor_count == 1 else "records"
    count_text = f"{neighbor_count:,} {noun}"
    if distances[0] > radius:
        return f"no record within distance {radius}; {count_text} at distance {distances[0]}"
    return f"{count_text} within distance {radius}, the nearest at {distances[0]}"


def _make_step_curve(threshold: float) -> CurvePoints:
    return [(threshold, 0.0), (math.nextafter(threshold, math.inf), 1.0)]


def compute_membership_curves(
    features: Sequence[Feature],
    conditions: Sequence[BitCondition],
    feature_indices: Sequence[int],
    rule_id: str | None,
) -> list[MembershipCurve]:
    """Return a step function for each threshold. Any `rule_id` is unknown: there are no rules."""
    if rule_id is not None:
        raise make_unknown_rule_error()
    curves = []
    for feature_index, feature in select_continuous_features(features, feature_indices).items():
        for condition in conditions:
            if condition.feature == feature.name and condition.above is not None:
                text, _ = format_condition_pair(condition, feature)
                points = _make_step_curve(condition.above)
                curves.append(MembershipCurve(feature_index, text, points))
    return curves
