"""Counts what two versions predict for the same rows, and how often they agree."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fuzzyserve.serving.predictor import RowScores
from ruleengine.core.predictions import NO_CLASS
from ruleengine.core.scalars import Scalar, format_scalar, make_scalar_key
from ruleengine.utils.typing import Int64Array

ROLES = ("active", "candidate")
ANSWERED_FIELD = "answered"
SKIPPED_FIELD = "skipped"

type _Output = Literal["classes", "decisions"]


class _Column(NamedTuple):
    values: Sequence[Scalar | None]
    indices: Int64Array  # into `values`, for each row


def count_results(row_count: int, results: Sequence[RowScores | None]) -> Counter[str]:
    """`results` has one item for each of `ROLES`, which is `None` if that version failed."""
    row_count = next((len(scores.class_indices) for scores in results if scores), row_count)
    counts = Counter({"examples": row_count})
    is_comparable = np.ones(row_count, np.bool_)
    columns: dict[_Output, list[_Column]] = {"classes": [], "decisions": []}
    for role, scores in zip(ROLES, results, strict=True):
        if scores is None:
            counts[f"{role}:errors"] = row_count
            continue
        is_valid = scores.class_indices >= NO_CLASS
        is_comparable &= is_valid
        counts[f"{role}:errors"] = row_count - int(is_valid.sum())
        for output, column in _get_columns(scores).items():
            columns[output].append(column)
            for index, count in enumerate(np.bincount(column.indices[is_valid]).tolist()):
                counts[f"{role}:{output}:{_format_value(column.values[index])}"] += count
    for output, pair in columns.items():
        if len(pair) == len(ROLES):
            codes: dict[object, int] = {}
            active_codes, candidate_codes = (
                _encode_values(values, codes)[indices[is_comparable]] for values, indices in pair
            )
            counts[f"compared:{output}"] = len(active_codes)
            counts[f"agreed:{output}"] = int(np.count_nonzero(active_codes == candidate_codes))
    return +counts


def _get_columns(scores: RowScores) -> dict[_Output, _Column]:
    classes = _Column((None, *scores.classes), scores.class_indices - NO_CLASS)
    if scores.decisions is None:
        return {"classes": classes}
    return {"classes": classes, "decisions": _Column(scores.decisions, scores.outcomes)}


def _format_value(value: Scalar | None) -> str:
    return "null" if value is None else format_scalar(value)


def _encode_values(values: Sequence[Scalar | None], codes: dict[object, int]) -> Int64Array:
    """Number `values`, since two versions may order their classes differently."""
    keys = (None if value is None else make_scalar_key(value) for value in values)
    return np.array([codes.setdefault(key, len(codes)) for key in keys])


def compute_agreement(counts: Mapping[str, int], output: _Output) -> float | None:
    compared_count = counts.get(f"compared:{output}")
    return counts.get(f"agreed:{output}", 0) / compared_count if compared_count else None


def count_error_differences(counts: Counter[str]) -> tuple[int, int, int]:
    """Return the examples that only the active version rejects, both or neither, and the rest."""
    incomparable_count = counts["examples"] - counts["compared:classes"]
    only_active_count = incomparable_count - counts["candidate:errors"]
    only_candidate_count = incomparable_count - counts["active:errors"]
    equal_count = counts["examples"] - only_active_count - only_candidate_count
    return only_active_count, equal_count, only_candidate_count


def describe_role(counts: Counter[str], role: str) -> dict[str, Any]:
    """Return a version's error count, and its counts of classes and of decisions by size."""
    description: dict[str, Any] = {"errors": counts[f"{role}:errors"]}
    for output in ("classes", "decisions"):
        prefix = f"{role}:{output}:"
        description[output] = {
            field.removeprefix(prefix): count
            for field, count in counts.most_common()
            if field.startswith(prefix)
        }
    return description
