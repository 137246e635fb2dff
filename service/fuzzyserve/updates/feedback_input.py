"""Parses feedback: labels that name a recorded decision by its id."""

from dataclasses import dataclass
from typing import Literal

from fuzzyserve.codecs.json import decode_json
from fuzzyserve.codecs.labeled_json import MAX_NEW_CLASSES, normalize_ndjson
from fuzzyserve.errors import LineError
from fuzzyserve.store.decisions import normalize_decision_id
from ruleengine.core.manifest import Manifest
from ruleengine.core.spelling import MISSING_TEXTS, normalize_text
from ruleengine.preprocessing.columns import as_column
from ruleengine.preprocessing.schema_extension import encode_classes
from ruleengine.utils.errors import InputError, RowError

MAX_FEEDBACK_LINES = 200_000

_FORMAT_MESSAGE = 'feedback must look like {"id": ..., "class": ...}, one on each line'
_MISSING_NEWLINE_HINT = "; each label must end in a line feed (curl -d drops them)"


@dataclass(slots=True)
class Label:
    sent_id: object  # as the caller wrote it
    identifier: str
    class_value: object
    outcome: Literal["learned", "duplicate", "unknown"] | InputError | None = None


def parse_feedback(body: bytes, manifest: Manifest) -> list[Label]:
    """Raise `InputError` for the whole body if any line is malformed, as `/learn` does."""
    if not body.strip():
        raise InputError(_FORMAT_MESSAGE)
    lines = normalize_ndjson(body).split(b"\n", MAX_FEEDBACK_LINES)
    if len(lines) > MAX_FEEDBACK_LINES:
        raise LineError(len(lines), f"a request may have at most {MAX_FEEDBACK_LINES:,} lines")
    labels = {}
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                labels[line_number] = _parse_label(line)
        except InputError as error:
            raise LineError(line_number, str(error), error.field) from None
    try:
        classes, _ = encode_classes(
            manifest.classes, as_column([label.class_value for label in labels.values()])
        )
    except RowError as error:
        raise LineError(list(labels)[error.row_index], error.reason, error.field) from None
    for new_class in classes[len(manifest.classes) :]:
        if isinstance(new_class, str) and normalize_text(new_class) in MISSING_TEXTS:
            line_number = next(key for key, item in labels.items() if item.class_value == new_class)
            raise LineError(line_number, f"the class {new_class!r} means a missing value", "class")
    if (new_count := len(classes) - len(manifest.classes)) > MAX_NEW_CLASSES:
        raise InputError(
            f"the request would add {new_count:,} classes; the limit for one request is "
            f"{MAX_NEW_CLASSES}. Check that 'class' does not hold identifiers",
            "class",
        )
    return list(labels.values())


def _parse_label(line: bytes) -> Label:
    item = decode_json(line, "the label", _MISSING_NEWLINE_HINT)
    if not (isinstance(item, dict) and item.keys() == {"id", "class"}):
        raise InputError(_FORMAT_MESSAGE)
    if isinstance(item["class"], list | dict):
        raise InputError("the class must be text, a number, true or false", "class")
    return Label(item["id"], normalize_decision_id(item["id"]), item["class"])


def summarize_outcomes(labels: list[Label]) -> dict[str, object]:
    unknown_ids = [label.sent_id for label in labels if label.outcome == "unknown"]
    rejected = [
        {"id": label.sent_id, "error": str(label.outcome)}
        for label in labels
        if isinstance(label.outcome, InputError)
    ]
    lists = {"unknown_ids": unknown_ids, "rejected": rejected}
    return {
        "learned": sum(label.outcome == "learned" for label in labels),
        "duplicates": sum(label.outcome == "duplicate" for label in labels),
        "unknown": len(unknown_ids),
        **{key: items for key, items in lists.items() if items},
    }
