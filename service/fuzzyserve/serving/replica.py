"""A worker's in-memory copy of a model's version, which follows its commit log."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fuzzyserve.errors import ReplicationGapError, ServiceError
from fuzzyserve.serving.originals import OriginalModels
from fuzzyserve.serving.predictor import ModelRevision, Predictor
from fuzzyserve.serving.traffic_mirror import TrafficMirror
from fuzzyserve.serving.warmup import Stage, WarmupTask, list_prediction_tasks
from fuzzyserve.store import buckets, idempotency
from fuzzyserve.store.catalog import ModelVersion, Rollout, VersionCatalog
from fuzzyserve.store.commit_log import PendingCommit
from fuzzyserve.store.coordination import Lease
from fuzzyserve.store.head import TableHead
from fuzzyserve.store.model_hash import ModelContent
from fuzzyserve.store.policies import StoredPolicy
from fuzzyserve.store.repository import ModelSnapshot, ModelStore
from fuzzyserve.store.tables import LoadedModel
from fuzzyserve.telemetry.counters import PredictionCounters
from fuzzyserve.telemetry.logging import DecisionLog
from ruleengine.core.changes import Change
from ruleengine.policy.spec import Policy, parse_policy

logger = logging.getLogger(__name__)

MAX_CACHED_RECORDS = 10_000


class ServedState(NamedTuple):
    predictor: Predictor
    revision: int
    content: ModelContent


class RunningRollout(NamedTuple):
    settings: Rollout
    candidate: Replica
    size_bytes: int  # of the candidate
    mirror: TrafficMirror


class Replica:
    """The model changes only by commits that Redis has accepted and replicated."""

    def __init__(
        self, store: ModelStore, catalog: VersionCatalog, version: ModelVersion, loaded: LoadedModel
    ) -> None:
        self.version = version
        self.keys = catalog.get_table_keys(self.version)
        self.activation_time = catalog.activation_time
        self.model, self.head = loaded
        for task in list_prediction_tasks([self.model.manifest.kind]):
            task.wait_for_kernels()
        self.predictor = Predictor(
            self.model, ModelRevision(catalog.name, self.version.number, self.head.revision)
        )
        self.is_replicated = False  # whether a failover can no longer undo what was loaded
        self.needs_reload = False  # it keeps serving until its replacement is loaded
        self.update_lock = threading.RLock()  # held while a change is computed or applied
        # Kept to restore them after data loss in Redis.
        self.idempotency_records = deque[idempotency.IdempotencyRecord](maxlen=MAX_CACHED_RECORDS)
        self.policy = StoredPolicy()
        self.policy_lock = threading.RLock()  # held while the policy is read and applied
        self.originals = OriginalModels(store, catalog, version, self.model)
        self.served_predictor = self.predictor  # the original's, while learning does worse
        self.rollout: RunningRollout | None = None  # only the active version has one
        self.stored_change_id = ""  # of the rollout in Redis, when that was last polled
        self.rollout_lock = threading.Lock()  # held while the rollout is read and applied
        self._commit_log = store.commit_log
        self._decision_log: DecisionLog | None = None
        self._parsed_policy: Policy | None = None
        content = ModelContent(self.model.manifest, self.head.entries, self.head.checksum)
        self._live_state = ServedState(self.predictor, self.head.revision, content)
        self._next_state = self._live_state  # differs only while a commit is being applied
        self._original_state: ServedState | None = None
        self._served_head = (0, 0)  # the `serves_original` and `edits` that it was chosen for

    def set_telemetry(self, counters: PredictionCounters, decision_log: DecisionLog | None) -> None:
        self._decision_log = decision_log
        for predictor in {self.predictor, self.served_predictor}:
            predictor.set_telemetry(counters, decision_log)

    @property
    def rollout_change_id(self) -> str:
        rollout = self.rollout
        return rollout.settings.change_id if rollout else ""

    def find_version(self, number: int) -> Replica | None:
        """Return this replica or its candidate, if that has the version `number`."""
        if self.version.number == number:
            return self
        rollout = self.rollout
        return rollout.candidate if rollout and rollout.settings.version == number else None

    def set_rollout(self, rollout: RunningRollout | None) -> None:
        """A new candidate gets this replica's policy and telemetry."""
        previous = self.rollout
        with self.policy_lock:
            if rollout and not (previous and previous.candidate is rollout.candidate):
                rollout.candidate.set_telemetry(self.predictor.counters, self._decision_log)
                rollout.candidate.set_policy(self.policy)
            self.rollout = rollout
        if previous and not (rollout and rollout.mirror is previous.mirror):
            previous.mirror.close()

    def retire_rollout(self) -> None:
        """End the rollout of a replica that has been replaced."""
        with self.rollout_lock:
            self.set_rollout(None)

    def set_policy(self, policy: StoredPolicy) -> None:
        with self.policy_lock:
            self._parsed_policy = (
                parse_policy(policy.document.encode()) if policy.document else None
            )
            for predictor in {self.predictor, self.served_predictor}:
                predictor.set_policy(self._parsed_policy, policy.revision)
            if self.rollout:
                self.rollout.candidate.set_policy(policy)
            self.policy = policy

    def get_served_state(self) -> ServedState:
        """Return what answers now. It is outdated once its predictor has another revision."""
        if original_state := self._original_state:
            return original_state
        state = self._next_state
        return (
            state if state.revision == self.predictor.model_revision.revision else self._live_state
        )

    def has_outdated_predictor(self) -> bool:
        return self._served_head != self._get_requested_head()

    def _get_requested_head(self) -> tuple[int, int]:
        return (1, self.head.edits) if self.head.serves_original else (0, 0)

    def select_served_predictor(self) -> None:
        """Serve the original upload or the live model, as the head says. Needs `update_lock`."""
        if not self.has_outdated_predictor():
            return
        state = None
        name = self.keys.name
        if self.head.serves_original and (
            original := self.originals.get_own_original(self.head.edits)
        ):
            predictor = Predictor(original, ModelRevision(name, self.version.number, 0), True)
            predictor.set_telemetry(self.predictor.counters, self._decision_log)
            state = ServedState(predictor, 0, ModelContent.from_model(original))
            logger.warning("Serving the original upload of %r, as learning does worse", name)
        elif self.served_predictor is not self.predictor:
            logger.info("Serving what %r has learned again", name)
        with self.policy_lock:
            if state:
                state.predictor.set_policy(self._parsed_policy, self.policy.revision)
            self._original_state = state
            self.served_predictor = state.predictor if state else self.predictor
        self._served_head = self._get_requested_head()

    def load_update_kernels(self) -> None:
        """Call this before an update, and outside the writer's lease, as it can take seconds."""
        WarmupTask(Stage.UPDATES, self.model.manifest.kind).wait_for_kernels()

    def _prepare_change(self, change: Change) -> Callable[[int], None]:
        self.load_update_kernels()
        return self.predictor.prepare_change(change)

    def _advance_head(
        self, head: TableHead, change: Change, apply_change: Callable[[int], None]
    ) -> None:
        manifest = change.manifest or self.model.manifest
        content = ModelContent(manifest, head.entries, head.checksum, self._live_state.content)
        self._next_state = ServedState(self.predictor, head.revision, content)
        apply_change(head.revision)
        self._live_state = self._next_state
        self.head = head

    def apply_new_commits(self) -> None:
        """Apply the commits of other workers."""
        with self.update_lock:
            latest_head = None
            while latest_head is None or self.head.commit != latest_head.commit:
                try:
                    latest_head, commits = self._commit_log.read_commits(
                        self.keys, self.head, self.is_replicated
                    )
                except ReplicationGapError:
                    self.needs_reload = True
                    raise
                self.is_replicated = True
                for head, update, packed_records in commits:
                    change = update.to_change(self.model.manifest)
                    self._advance_head(head, change, self._prepare_change(change))
                    self.idempotency_records.extend(idempotency.unpack_records(packed_records))
            self.head = latest_head
            self.select_served_predictor()

    def follow_feed(self) -> None:
        """Apply new commits, or set `needs_reload` if one is absent or cannot be applied."""
        try:
            self.apply_new_commits()
        except ReplicationGapError as error:
            logger.info("Leaving revision %d of %r: %s", self.head.revision, self.keys.name, error)
        except ServiceError:
            raise
        except Exception:
            logger.exception("Could not apply an update to %r", self.keys.name)
            self.needs_reload = True

    @contextmanager
    def split_buckets_in_background(self) -> Iterator[None]:
        """Let Redis split overfull buckets while the writer computes its next change."""
        if not buckets.needs_split(self.keys, self.head):
            yield
            return
        with ThreadPoolExecutor(1) as executor:
            split_future = executor.submit(self._commit_log.split_buckets, self.keys, self.head)
            try:
                yield
            finally:
                self.head = split_future.result()

    def commit_change(self, lease: Lease, pending_commit: PendingCommit) -> None:
        """The caller must hold `update_lock` from before it computes `pending_commit`."""
        size_stats = self.model.get_size_stats()
        # Prepared first, so that a change that the model rejects does not reach Redis.
        apply_change = self._prepare_change(pending_commit.change)
        head = self._commit_log.append_commit(
            lease, self.keys, self.model, self.head, pending_commit
        )
        self._advance_head(head, pending_commit.change, apply_change)
        with suppress(ServiceError):  # the commit stands, and the next sync retries this
            self.select_served_predictor()
        self.idempotency_records.extend(pending_commit.idempotency_records)
        if self.model.get_size_stats() != size_stats:
            self._commit_log.save_size_stats(self.keys, head, self.model.get_size_stats())

    def create_snapshot(self) -> ModelSnapshot:
        with self.update_lock:
            return ModelSnapshot.from_model(self.model, self.head)
