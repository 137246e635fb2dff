"""Commits batches of updates under a model's writer lock. Every call blocks."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import msgspec

from fuzzyserve.concurrency import wait_until
from fuzzyserve.errors import (
    ConflictError,
    ContentTooLargeError,
    ReplicationGapError,
    UnavailableError,
    WriteConflictError,
)
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.catalog import ModelVersion
from fuzzyserve.store.commit_log import PendingCommit
from fuzzyserve.store.coordination import LOCK_TIMEOUT_SECONDS, Lease
from fuzzyserve.store.idempotency import IdempotencyRecord, IdempotencyStore
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.update_stream import (
    EXAMPLE_KIND,
    FEEDBACK_KIND,
    RULES_KIND,
    Acknowledgement,
    DeadLetter,
    StreamEntry,
)
from fuzzyserve.updates.feedback_sources import FeedbackRequests, consume_feedback_entries
from fuzzyserve.updates.mirroring import update_candidate
from fuzzyserve.updates.planning import (
    MAX_COMMIT_BATCH_BYTES,
    UpdatePlan,
    UpdateRequest,
    plan_edits,
    plan_examples,
)
from ruleengine.core.changes import Change
from ruleengine.utils.errors import InputError

# Short, since a killed writer blocks the others until it expires. A slow writer retries with more.
_INITIAL_LEASE_SECONDS = 1.0
_RETRY_DELAY_SECONDS = 0.02


class _CommitPosition(msgspec.Struct):
    """The commit that the response in an idempotency record names."""

    version: int
    revision: int


def resolve_retries(
    record_store: IdempotencyStore,
    name: str,
    active: ModelVersion,
    requests: Sequence[UpdateRequest],
) -> None:
    """Complete the requests that must not be applied to `active`, and leave the others pending.

    A request that is applied again gets another record, under a key for that version.
    """
    version_numbers = (active.number, *active.provenance.ancestors)
    keys_by_request = {
        request: [
            request.key_hash,
            *(
                _get_versioned_key(request.key_hash, version_number)
                for version_number in version_numbers
            ),
        ]
        for request in requests
        if request.key_hash
    }
    records_by_key = record_store.find_records(
        name, [key for keys in keys_by_request.values() for key in keys]
    )
    for request, keys in keys_by_request.items():
        request.record_key = keys[0]
        if previous_records := [records_by_key[key] for key in keys if key in records_by_key]:
            request.record_key = keys[1]
            _resolve_retry(request, previous_records, active)


def _get_versioned_key(key: str, version_number: int) -> str:
    return f"{key}@{version_number}"


def _resolve_retry(
    request: UpdateRequest, previous_records: list[IdempotencyRecord], active: ModelVersion
) -> None:
    if not request.matches_record(previous_records[0]):
        message = "this Idempotency-Key has been used for another request"
        request.response_future.set_exception(ConflictError(message, "Idempotency-Key"))
        return
    positions = [
        msgspec.json.decode(record.response, type=_CommitPosition) for record in previous_records
    ]
    for record, position in zip(previous_records, positions, strict=True):
        if active.contains_revision(position.version, position.revision):
            request.response_future.set_result(record.response.encode())
            return
    if active.upload_number > positions[0].version:
        # A later upload replaces the content, and may have been made from an export that has it.
        request.response_future.set_result(previous_records[0].response.encode())
    elif request.kind != EXAMPLE_KIND:
        # Activating this version may have migrated the edit. Examples stay pending, to be learned.
        request.response_future.set_result(request.format_duplicate_response(previous_records[0]))


class UpdateWriter:
    def __init__(self, store: ModelStore, manager: ModelManager, max_body_bytes: int) -> None:
        self._store = store
        self._manager = manager
        self._max_body_bytes = max_body_bytes

    def process_requests(self, name: str, requests: list[UpdateRequest]) -> None:
        """Complete each request's future. `requests` are of one kind, and have distinct keys."""
        if requests[0].kind == FEEDBACK_KIND:
            self._run_with_lease(name, FeedbackRequests(self._store, requests).process_requests)
        else:
            self._run_with_lease(name, partial(self._process_requests_locked, requests))

    def consume_stream_batch(self, name: str) -> bool:
        """Commit one batch of a model's update stream, and return whether more entries remain."""
        return self._run_with_lease(name, self._consume_stream_batch_locked)

    def commit_change(self, name: str, plan_change: Callable[[Replica], Change]) -> None:
        """Commit a change that is computed from the up-to-date active version."""
        self._run_with_lease(
            name,
            lambda replica, lease: replica.commit_change(
                lease, PendingCommit(plan_change(replica))
            ),
        )

    def _run_with_lease[Result](self, name: str, job: Callable[[Replica, Lease], Result]) -> Result:
        lease_seconds = _INITIAL_LEASE_SECONDS
        if loaded_replica := self._manager.replicas.get(name):
            loaded_replica.load_update_kernels()

        def try_job() -> tuple[Result] | None:
            """The result is wrapped in a tuple, because it may be falsy."""
            nonlocal lease_seconds
            with self._store.writer_lock.acquire(name, lease_seconds) as lease:
                start_time = time.monotonic()
                try:
                    if replica := self._manager.get_replica(name, lease.active_uid):
                        with replica.update_lock:
                            replica.apply_new_commits()
                            return (job(replica, lease),)
                except WriteConflictError, ReplicationGapError:
                    lease_seconds = max(lease_seconds, 2 * (time.monotonic() - start_time))
            return None

        if results := wait_until(
            try_job, interval=_RETRY_DELAY_SECONDS, timeout=LOCK_TIMEOUT_SECONDS
        ):
            return results[0]
        raise UnavailableError(
            f"timed out after {LOCK_TIMEOUT_SECONDS:g} s updating the model {name!r}, which is "
            "still loading or busy; retry the request"
        )

    def _process_requests_locked(
        self, requests: list[UpdateRequest], replica: Replica, lease: Lease
    ) -> None:
        requests = [request for request in requests if not request.response_future.done()]
        name = replica.keys.name
        resolve_retries(self._store.idempotency, name, replica.version, requests)
        if pending := [request for request in requests if not request.response_future.done()]:
            if pending[0].kind == EXAMPLE_KIND:
                lease.check_learning(name)
            _commit_with_bisection(replica, pending, partial(self._commit_requests, replica, lease))

    def _commit_requests(
        self, replica: Replica, lease: Lease, requests: Sequence[UpdateRequest], plan: UpdatePlan
    ) -> None:
        records = {
            request: request.make_idempotency_record(
                count, replica.version.number, replica.head.revision + 1
            )
            for request, count in zip(requests, plan.results, strict=True)
            if isinstance(count, int)
        }
        if plan.pending_commit:
            keyed_records = [record for record in records.values() if record.key]
            replica.commit_change(
                lease, plan.pending_commit._replace(idempotency_records=keyed_records)
            )
            update_candidate(self._store, replica, lease)
        for request, result in zip(requests, plan.results, strict=True):
            if isinstance(result, int):
                request.response_future.set_result(records[request].response.encode())
            else:
                request.response_future.set_exception(result)

    def _consume_stream_batch_locked(self, replica: Replica, lease: Lease) -> bool:
        if lease.is_paused:
            return False
        max_bytes = self._max_body_bytes
        entries, has_more = self._store.update_streams.read_entries(
            replica.keys.name, min(MAX_COMMIT_BATCH_BYTES, max_bytes), max_bytes
        )
        commit = partial(self._commit_entries, replica, lease)
        if entries and len(entries[0].body) > max_bytes:
            error = ContentTooLargeError(
                f"the entry is larger than the limit of {max_bytes:,} bytes"
            )
            commit(entries, UpdatePlan(None, [error]))
            return has_more
        for is_feedback, group in groupby(entries, lambda entry: entry.kind == FEEDBACK_KIND):
            if is_feedback:
                consume_feedback_entries(self._store, replica, lease, list(group))
            else:
                _commit_with_bisection(replica, list(group), commit)
        update_candidate(self._store, replica, lease)
        return has_more

    def _commit_entries(
        self, replica: Replica, lease: Lease, entries: Sequence[StreamEntry], plan: UpdatePlan
    ) -> None:
        dead_letters = [
            DeadLetter(entry.id, str(error), error.field or "")
            for entry, error in zip(entries, plan.results, strict=True)
            if not isinstance(error, int)
        ]
        acknowledgement = Acknowledgement([entry.id for entry in entries], dead_letters)
        if plan.pending_commit:
            replica.commit_change(
                lease, plan.pending_commit._replace(acknowledgement=acknowledgement)
            )
        else:
            self._store.update_streams.acknowledge_entries(replica.keys.name, acknowledgement)


def _commit_with_bisection[Update: (UpdateRequest, StreamEntry)](
    replica: Replica,
    updates: Sequence[Update],
    commit: Callable[[Sequence[Update], UpdatePlan], None],
) -> None:
    """Commit `updates` together, and bisect them if together they exceed a limit of the model."""
    try:
        with replica.split_buckets_in_background():
            plan = _plan_updates(replica, updates)
        return commit(updates, plan)
    except (InputError, ContentTooLargeError) as error:
        if len(updates) == 1:
            return commit(updates, UpdatePlan(None, [error]))
    middle = len(updates) // 2
    _commit_with_bisection(replica, updates[:middle], commit)
    return _commit_with_bisection(replica, updates[middle:], commit)


def _plan_updates[Update: (UpdateRequest, StreamEntry)](
    replica: Replica, updates: Sequence[Update]
) -> UpdatePlan:
    if updates[0].kind == RULES_KIND:
        return plan_edits(replica.model, updates[0].body)
    bodies = [update.body for update in updates if update.kind == EXAMPLE_KIND]
    pending_commit, results = plan_examples(replica.model, bodies) if bodies else (None, [])
    kind_error = InputError(
        f"an entry needs one of the fields {EXAMPLE_KIND!r}, {FEEDBACK_KIND!r} and {RULES_KIND!r}"
    )
    example_results = iter(results)
    return UpdatePlan(
        pending_commit,
        [
            next(example_results) if update.kind == EXAMPLE_KIND else kind_error
            for update in updates
        ],
    )
