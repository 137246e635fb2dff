"""Joins labels to their records, and commits their scores and their learning together.

The commit appends each label to its record, and fails if that has changed. A label is therefore
learned once, whichever worker, version or interface receives it again.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from fuzzyserve.errors import ContentTooLargeError, format_line_error
from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.commit_log import FeedbackWrites
from fuzzyserve.store.coordination import Lease
from fuzzyserve.store.decisions import StoredDecision
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.rollouts import MirroredUpdate
from fuzzyserve.store.scores import Outcomes, VersionScores
from fuzzyserve.store.update_stream import FEEDBACK_KIND
from fuzzyserve.updates.feedback_input import Label
from fuzzyserve.updates.feedback_scoring import ServedPrediction, score_model, score_served
from fuzzyserve.updates.learning_guard import LabelAssessment, assess_labels
from fuzzyserve.updates.planning import plan_examples
from ruleengine.core.scalars import Scalar
from ruleengine.preprocessing.columns import as_column
from ruleengine.preprocessing.schema_extension import encode_classes
from ruleengine.utils.errors import InputError

# A commit may rewrite most of a model, so a long backlog gets large ones. They shrink toward its
# end, because the guard judges the live model as it was before each commit.
_MIN_LABELS_PER_COMMIT, _MAX_LABELS_PER_COMMIT = 250, 2000
_MAX_CELLS_PER_COMMIT = 100_000  # labels times inputs, which bounds the memory for their records
_BACKLOG_DIVISOR = 8

_PREDICTION_DECODER = msgspec.json.Decoder(ServedPrediction)


class _JoinedLabel(NamedTuple):
    label: Label
    decision: StoredDecision
    line: bytes  # the labeled example


def commit_feedback(
    store: ModelStore, replica: Replica, lease: Lease, labels: Sequence[Label], allow_oom: bool
) -> None:
    """Set each label's `outcome`. After a conflict, call it again to continue with the rest."""
    pending_labels = [label for label in labels if label.outcome is None]
    for batch in split_into_commits(pending_labels, len(replica.model.manifest.input_names)):
        joined, repeats = _join_records(store, replica.keys.name, batch)
        groups = [joined] if joined else []
        while groups:
            group = groups.pop()
            try:
                _commit_labels(store, replica, lease, group, allow_oom)
            except (InputError, ContentTooLargeError) as error:  # a limit of the model
                if middle := len(group) // 2:
                    groups += [group[middle:], group[:middle]]
                else:
                    group[0].label.outcome = _explain_rejection(error)
        if repeats:  # an earlier line with their id may have been rejected
            commit_feedback(store, replica, lease, repeats, allow_oom)


def split_into_commits(labels: Sequence[Label], input_count: int) -> Iterator[Sequence[Label]]:
    max_size = min(_MAX_LABELS_PER_COMMIT, _MAX_CELLS_PER_COMMIT // input_count)
    start = 0
    while remaining_count := len(labels) - start:
        size = max(_MIN_LABELS_PER_COMMIT, min(max_size, remaining_count // _BACKLOG_DIVISOR))
        yield labels[start : start + size]
        start += min(size, remaining_count)


def _join_records(
    store: ModelStore, name: str, labels: Sequence[Label]
) -> tuple[list[_JoinedLabel], list[Label]]:
    """Return the labels to learn, and those that repeat one of their ids."""
    decisions = store.decisions.read_records(
        name, [label.identifier for label in labels], replicated=True
    )
    joined = {}
    repeats = []
    for label, decision in zip(labels, decisions, strict=True):
        if decision is None or decision.feedback:
            label.outcome = "duplicate" if decision else "unknown"
        elif label.identifier in joined:
            repeats.append(label)
        else:
            example = {"features": decision.record.features, "class": label.class_value}
            line = msgspec.json.encode(example).replace(b"\n", b" ")
            joined[label.identifier] = _JoinedLabel(label, decision, line)
    return list(joined.values()), repeats


def _commit_labels(
    store: ModelStore, replica: Replica, lease: Lease, joined: list[_JoinedLabel], allow_oom: bool
) -> None:
    with replica.split_buckets_in_background():
        pending_commit, results = plan_examples(replica.model, [item.line for item in joined])
    is_valid = [isinstance(result, int) for result in results]
    if pending_commit:
        valid = list(compress(joined, is_valid))
        manifest = pending_commit.change.manifest or replica.model.manifest
        class_column = as_column([item.label.class_value for item in valid])
        all_classes, class_indices = encode_classes(manifest.classes, class_column)
        classes = [all_classes[index] for index in class_indices.tolist()]
        lines = [item.line for item in valid]
        assessment = assess_labels(replica, lines, classes)
        probabilities = assessment.served_probabilities.tolist()
        replica.commit_change(
            lease,
            pending_commit._replace(
                feedback=_build_writes(store, replica, valid, classes, assessment),
                mirrored_update=MirroredUpdate(FEEDBACK_KIND, lines, classes, probabilities),
                allow_oom=allow_oom,
            ),
        )
    for item, result in zip(joined, results, strict=True):
        item.label.outcome = "learned" if isinstance(result, int) else _explain_rejection(result)


def _explain_rejection(error: Exception) -> InputError:
    cause = format_line_error(error)
    return InputError(f"the active version cannot learn the recorded example: {cause}")


def _build_writes(
    store: ModelStore,
    replica: Replica,
    joined: list[_JoinedLabel],
    classes: list[Scalar],
    assessment: LabelAssessment,
) -> FeedbackWrites:
    feedback = {
        "time": datetime.now(UTC),
        "version": replica.version.number,
        "revision": replica.head.revision + 1,
    }
    return FeedbackWrites(
        [item.label.identifier for item in joined],
        [item.decision.size for item in joined],
        [msgspec.json.encode({"class": value} | feedback) for value in classes],
        _compute_scores(store, replica, joined, classes, assessment.original_outcomes),
        assessment.guard,
    )


def _compute_scores(
    store: ModelStore,
    replica: Replica,
    joined: list[_JoinedLabel],
    classes: list[Scalar],
    active_outcomes: Outcomes | None,
) -> dict[int, VersionScores]:
    """Return the new totals of each stored version that has served one of the predictions."""
    predictions = [_PREDICTION_DECODER.decode(item.decision.record.response) for item in joined]
    served_outcomes = score_served(predictions, classes)
    version_numbers = np.array([prediction.version for prediction in predictions])
    catalog = store.get_catalog(replica.keys.name, replicated=False)
    stored_scores = store.scores.read_scores(replica.keys.name)
    new_scores = {}
    for version in catalog.versions:
        if not (mask := version_numbers == version.number).any():
            continue
        scores = new_scores[version.number] = stored_scores.get(version.number, VersionScores())
        scores.served.add_outcomes(served_outcomes.select_rows(mask))
        if version.number == replica.version.number:
            if active_outcomes:
                scores.original.add_outcomes(active_outcomes.select_rows(mask))
        elif original := replica.originals.get_original(catalog, version):
            lines = [item.line for item in compress(joined, mask)]
            scores.original.add_outcomes(
                score_model(original, lines, list(compress(classes, mask)))
            )
    return new_scores
