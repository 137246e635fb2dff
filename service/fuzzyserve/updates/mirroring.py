"""Repeats the active version's updates in the candidate of a rollout.

The active version's commit appends each update to a backlog, and the candidate's commit removes it.
The candidate therefore learns it exactly once, and its failure cannot fail the caller's request.
"""

import logging
from collections.abc import Sequence
from itertools import compress

import msgspec
import numpy as np

from fuzzyserve.codecs.json import extract_named_inputs
from fuzzyserve.codecs.labeled_json import normalize_ndjson
from fuzzyserve.errors import (
    ContentTooLargeError,
    ServiceError,
    StorageFullError,
    UnavailableError,
    format_line_error,
)
from fuzzyserve.serving.regression_check import describe_loss_regression
from fuzzyserve.serving.replica import Replica
from fuzzyserve.serving.rollout_sync import stop_rollout
from fuzzyserve.store.catalog import Rollout
from fuzzyserve.store.commit_log import FeedbackWrites, PendingCommit
from fuzzyserve.store.coordination import Lease
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.rollouts import BacklogEntry, LearningTotals
from fuzzyserve.store.update_stream import FEEDBACK_KIND, RULES_KIND
from fuzzyserve.updates.learning_guard import assess_labels
from fuzzyserve.updates.pinned_rules import plan_pin_migration
from fuzzyserve.updates.planning import plan_examples
from ruleengine.core.manifest import Manifest
from ruleengine.utils.errors import InputError

logger = logging.getLogger(__name__)


def update_candidate(store: ModelStore, active: Replica, lease: Lease) -> None:
    """Drain the backlog if this worker has the candidate. It never raises."""
    rollout = active.rollout
    if rollout is None or rollout.settings.id != lease.rollout_id:
        return
    try:
        reason = _try_drain_backlog(store, active, rollout.candidate, rollout.settings, lease)
        if reason:
            stop_rollout(store, active.keys.name, lease.rollout_id, reason)
    except ServiceError:
        return  # the next update or the promotion resumes it


def _try_drain_backlog(
    store: ModelStore, active: Replica, candidate: Replica, settings: Rollout, lease: Lease
) -> str | None:
    """Return why the rollout must stop, if it must."""
    try:
        totals = drain_backlog(store, active, candidate, settings, lease)
    except UnavailableError, StorageFullError:
        raise
    except Exception as error:
        if not isinstance(error, InputError | ContentTooLargeError):
            logger.exception("Could not update the candidate of %r", active.keys.name)
        return f"version {settings.version} cannot repeat an update of the active version: {error}"
    return describe_loss_regression(totals) if totals and settings.fraction else None


def drain_backlog(
    store: ModelStore, active: Replica, candidate: Replica, settings: Rollout, lease: Lease
) -> LearningTotals | None:
    """Return the new totals if the backlog had feedback. Needs `active.update_lock`."""
    totals = None
    with candidate.update_lock:
        candidate.apply_new_commits()
        while entry := store.rollouts.read_oldest_entry(active.keys.name):
            if entry.update.kind != RULES_KIND:
                _repeat_examples(store, active.model.manifest, candidate, lease, entry)
            else:
                if settings.migrates_pinned:
                    _repeat_rule_edits(active, candidate, lease)
                store.rollouts.skip_entry(active.keys.name, entry.progress)
            if entry.update.kind == FEEDBACK_KIND:
                totals = entry.progress.totals
            if entry.is_last:
                break
    return totals


def _repeat_rule_edits(active: Replica, candidate: Replica, lease: Lease) -> None:
    """Migrate the pinned rules, since an edit may name a rule by a code of the active version."""
    has_same_lineage = candidate.version.pin_lineage == active.version.pin_lineage
    plan_pin_migration(active.model, candidate.model, has_same_lineage).commit_changes(
        candidate.model,
        lambda change: candidate.commit_change(lease, PendingCommit(change, allow_oom=True)),
    )


def _repeat_examples(
    store: ModelStore, manifest: Manifest, candidate: Replica, lease: Lease, entry: BacklogEntry
) -> None:
    """`manifest` is the active version's. An example that the candidate rejects is skipped."""
    update, progress, _ = entry
    bodies = update.bodies
    if manifest.input_names != candidate.model.manifest.input_names:
        bodies = [_name_inputs(manifest, line) for line in _split_lines(bodies)]
    with candidate.split_buckets_in_background():
        pending_commit, results = plan_examples(candidate.model, bodies)
        if any(isinstance(result, Exception) for result in results):
            pending_commit, results = plan_examples(candidate.model, _split_lines(bodies))
    is_learned = [isinstance(result, int) for result in results]
    if errors := [result for result in results if isinstance(result, Exception)]:
        progress.totals.unlearned_count += len(errors)
        progress.totals.unlearned_reason = format_line_error(errors[-1])
    if pending_commit is None:
        store.rollouts.skip_entry(candidate.keys.name, progress)
        return
    guard = None
    if update.kind == FEEDBACK_KIND:
        assessment = assess_labels(
            candidate,
            list(compress(bodies, is_learned)),
            list(compress(update.classes, is_learned)),
        )
        active_probabilities = np.array(update.active_probabilities)[is_learned]
        progress.totals.add_labels(active_probabilities, assessment.served_probabilities)
        guard = assessment.guard
    # The backlog may be what fills Redis.
    candidate.commit_change(
        lease,
        pending_commit._replace(
            backlog_progress=progress, feedback=FeedbackWrites(guard=guard), allow_oom=True
        ),
    )


def _split_lines(bodies: Sequence[bytes]) -> list[bytes]:
    return [line for body in bodies for line in normalize_ndjson(body).split(b"\n") if line.strip()]


def _name_inputs(manifest: Manifest, line: bytes) -> bytes:
    """Convert an array of features to an object, which a version with other inputs reads alike."""
    example = msgspec.json.decode(line)
    return msgspec.json.encode(example | {"features": extract_named_inputs(manifest, example)})
