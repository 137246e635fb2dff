"""A worker's loaded models, which background threads keep in sync with the store."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from fuzzyserve.concurrency import lower_priority, release_free_memory, wait_until
from fuzzyserve.errors import (
    CorruptVersionError,
    NotFoundError,
    ReplicationGapError,
    ServiceError,
    UnavailableError,
)
from fuzzyserve.serving.extra_versions import ExtraVersions
from fuzzyserve.serving.policy_sync import sync_policy
from fuzzyserve.serving.predictor import Predictor
from fuzzyserve.serving.recovery import restore_replica
from fuzzyserve.serving.replica import MAX_CACHED_RECORDS, Replica
from fuzzyserve.serving.replica_sync import ReplicaSyncPool
from fuzzyserve.serving.rollout_sync import RolloutFollower
from fuzzyserve.store.catalog import VersionCatalog
from fuzzyserve.store.coordination import (
    HEARTBEAT_TIMEOUT_SECONDS,
    LOCK_TIMEOUT_SECONDS,
    WorkerStatus,
)
from fuzzyserve.store.keys import validate_model_name
from fuzzyserve.store.model_state import ModelState
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.tables import LoadedModel
from fuzzyserve.telemetry.counters import PredictionCounters
from fuzzyserve.telemetry.logging import DecisionLog
from ruleengine.utils.errors import InputError, format_value

logger = logging.getLogger(__name__)

_SYNC_INTERVAL_SECONDS = 1.0
_MIN_POLL_INTERVAL_SECONDS = 0.05
_POLL_SECONDS_PER_MODEL = 0.0005
_RETRY_DELAY_SECONDS = 0.1
_RECONNECT_GRACE_SECONDS = 1.0  # for the other workers to register again too
_RELOAD_DELAY_SECONDS = 10  # before retrying a version that failed to load
_UNREAD_MODEL_SECONDS = 10  # that a starting worker waits for a model whose state is unreadable
_POLL_INTERVAL_SECONDS = 0.01


class _LoadFailure(NamedTuple):
    uid: str
    message: str
    timestamp: float


class ModelManager:
    def __init__(
        self, store: ModelStore, decision_log: DecisionLog | None, max_extra_version_bytes: int
    ) -> None:
        self.replicas: dict[str, Replica] = {}  # a request reads this once, and so sees one version
        self.extra_versions = ExtraVersions(
            store, max_extra_version_bytes, self._get_candidate_sizes
        )
        self.stop_event = threading.Event()
        self._rollout_follower = RolloutFollower(store, self.extra_versions)
        self._sync_error: str | None = None
        self._is_initial_load_done = False  # the first attempt to load every model is over
        self._grace_deadline = 0.0
        self._store = store
        self._decision_log = decision_log
        self._worker_id = secrets.token_hex(8)
        self.model_states: dict[str, ModelState] | None = None  # replaced, never modified
        self._unread_names: set[str] = set()  # registered, but on an unavailable shard or slot
        self._initial_load_deadline = 0.0
        self._last_heartbeat: tuple[float, WorkerStatus] | None = None
        self._load_failures: dict[str, _LoadFailure] = {}
        self._preloaded_models: dict[str, LoadedModel] = {}
        self._loading_names: set[str] = set()
        self._lock = threading.Lock()
        self._sync_pool = ReplicaSyncPool(
            store, self.replicas, self._rollout_follower, self.stop_event, self._sync_with_store
        )

    @property
    def redis_error(self) -> str | None:
        """Why Redis does not accept this worker's writes, or `None`."""
        return self._sync_error or self._store.get_outage_message()

    def compute_poll_interval(self) -> float:
        """Return the period for a check of every model, whose cost grows with their number."""
        return max(_MIN_POLL_INTERVAL_SECONDS, _POLL_SECONDS_PER_MODEL * len(self.replicas))

    def start(self) -> None:
        for target in (self._watch_store, self._collect_garbage):
            threading.Thread(target=target, daemon=True).start()

    def stop(self) -> None:
        self.stop_event.set()
        with self._lock, suppress(UnavailableError):
            self._store.workers.deregister_worker(self._worker_id)

    def get_predictor(self, name: str) -> Predictor:
        replica = self.replicas.get(name) or self.get_loaded_replica(name)
        return replica.served_predictor

    def get_loaded_replica(self, name: str) -> Replica:
        if replica := self.replicas.get(name):
            return replica
        states = self.model_states
        if states is None or (
            states[name].active_uid if name in states else name in self._unread_names
        ):
            raise UnavailableError(self._format_not_loaded_message(name), "model")
        raise _make_not_served_error(name)

    def fetch_version_replica(self, name: str, number: int) -> Replica:
        """Return the replica of any stored version. It blocks, and may load the version."""
        if (active := self.replicas.get(name)) and (replica := active.find_version(number)):
            return replica
        catalog = self._store.get_catalog(validate_model_name(name, "model"), replicated=False)
        return self.extra_versions.fetch_replica(catalog, catalog.get_version(number))

    def get_replica(self, name: str, active_uid: str) -> Replica | None:
        """Return the replica of the version `active_uid`, or `None` if it is still loading."""
        replica = self.replicas.get(name)
        failure = self._load_failures.get(name)
        if replica and replica.keys.uid == active_uid and not replica.needs_reload:
            return replica
        if failure and failure.uid == active_uid:
            raise UnavailableError(self._format_not_loaded_message(name), "model")
        if not active_uid and replica is None:
            raise _make_not_served_error(name)
        return None

    def wait_for_replica(self, name: str, active_uid: str) -> Replica:
        replica = wait_until(
            lambda: self.get_replica(name, active_uid),
            interval=_POLL_INTERVAL_SECONDS,
            timeout=LOCK_TIMEOUT_SECONDS,
            stop_event=self.stop_event,
        )
        if replica is None:
            raise UnavailableError(self._format_not_loaded_message(name), "model")
        return replica

    def is_starting(self) -> bool:
        return not self._is_initial_load_done and self._sync_error is None

    def is_reconnecting(self) -> bool:
        """Return whether other workers may not have sent a heartbeat since a Redis outage."""
        return self._sync_error is not None or time.monotonic() < self._grace_deadline

    def get_worker_status(self) -> WorkerStatus:
        with self._lock:
            return self._build_worker_status()

    def get_not_ready_reason(self) -> str | None:
        """Return `None` once the initial load is done. Later loads do not affect readiness."""
        if not self._is_initial_load_done:
            return self._sync_error or "the kernels or the models are still loading"
        failed_names = [name for name in list(self._load_failures) if name not in self.replicas]
        if failed_names and not self.replicas:
            return self._format_not_loaded_message(failed_names[0])
        return None

    def _format_not_loaded_message(self, name: str) -> str:
        failure = self._load_failures.get(name)
        message = failure.message if failure else self.redis_error or "it is still loading"
        return f"the model {format_value(name)} is not loaded: {message}"

    @contextmanager
    def register_preloaded(self, uid: str, loaded: LoadedModel) -> Iterator[None]:
        """Let this worker use the caller's `loaded` model instead of loading the version `uid`."""
        self._preloaded_models[uid] = loaded
        try:
            yield
        finally:
            self._preloaded_models.pop(uid, None)

    def _watch_store(self) -> None:
        def get_interval(has_events: bool) -> float:
            return _SYNC_INTERVAL_SECONDS if has_events else self.compute_poll_interval()

        while not self.stop_event.is_set():
            try:
                self._store.check_redis()
                # An outage expires every heartbeat, so let the other workers reconnect first.
                prune_time = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
                for name in self._store.watch_events(get_interval, self._handle_commit):
                    if self.stop_event.is_set():
                        return
                    self._sync_with_store(name, may_prune=time.monotonic() > prune_time)
            except Exception as error:  # if this thread ended, the models would become stale
                if self._sync_error != str(error) and not self.stop_event.is_set():
                    message = f"{str(error).rstrip('.')}. Loaded models go on answering."
                    logger.warning(message, exc_info=not isinstance(error, ServiceError))
                self._sync_error = str(error)
                self.stop_event.wait(_RETRY_DELAY_SECONDS)

    def _handle_commit(self, name: str) -> None:
        self._sync_pool.schedule_commit_sync(name)
        if (replica := self.replicas.get(name)) and replica.rollout:
            self._sync_pool.schedule_rollout_sync(name)

    def _get_candidate_sizes(self) -> dict[str, int]:
        rollouts = ((name, replica.rollout) for name, replica in self.replicas.copy().items())
        return {name: rollout.size_bytes for name, rollout in rollouts if rollout}

    def _collect_garbage(self) -> None:
        trimmed_versions = None
        while not self.stop_event.wait(_SYNC_INTERVAL_SECONDS):
            self.extra_versions.evict_idle_versions()
            states = self.model_states or {}
            for name in [name for name, state in states.items() if state.needs_cleanup]:
                with suppress(ServiceError):
                    self._store.collect_garbage(name)
            with suppress(ServiceError):
                self._store.collect_legacy_garbage()
            versions = {
                name: (state.active_uid, state.last_number) for name, state in states.items()
            }
            if not (self._loading_names or self._preloaded_models) and trimmed_versions != versions:
                trimmed_versions = versions
                release_free_memory()

    def _build_worker_status(self) -> WorkerStatus:
        return WorkerStatus(
            {name: replica.keys.uid for name, replica in self.replicas.items()},
            {name: (failure.uid, failure.message) for name, failure in self._load_failures.items()},
            {
                name: replica.policy.time
                for name, replica in self.replicas.items()
                if replica.policy.time
            },
            {
                name: change_id
                for name, replica in self.replicas.items()
                if (change_id := replica.rollout_change_id)
            },
        )

    def _sync_with_store(self, name: str | None, may_prune: bool = False) -> None:
        """Follow the model `name`, or all models if that is `None`, and send a heartbeat."""
        with self._lock:
            if self.stop_event.is_set():
                return
            for model_name, state in self._refresh_model_states(name).items():
                self._reconcile_model(model_name, state)
            is_waiting = self._unread_names and time.monotonic() < self._initial_load_deadline
            self._is_initial_load_done |= not (self._loading_names or is_waiting)
            # Last, because a Redis that refuses writes can still be followed.
            self._send_heartbeat(may_prune)
            self._sync_error = None

    def _refresh_model_states(self, name: str | None) -> dict[str, ModelState]:
        """Update `model_states`, and return those that could be read."""
        previous_states = self.model_states or {}
        self._store.format_guard.refresh_version()
        name = None if self.model_states is None else name
        if name is None:
            names = set(self._store.registry.list_names())
            unregistered_names = self.replicas.keys() - names
            names |= unregistered_names
            kept_states = {key: previous_states[key] for key in names & previous_states.keys()}
        else:
            names, unregistered_names, kept_states = {name}, set(), previous_states
        states = self._store.read_model_states(
            {key: kept_states[key].active_uid if key in kept_states else "" for key in names}
        )
        model_states = kept_states | states
        if name is None:
            self._unread_names = names - model_states.keys()
            for key in self._load_failures.keys() - names:
                del self._load_failures[key]
        if self.model_states is None:
            self._initial_load_deadline = time.monotonic() + _UNREAD_MODEL_SECONDS
        self.model_states = model_states
        for key in unregistered_names & states.keys():
            if states[key].last_number:  # the registry's shard has lost data
                self._store.registry.register_name(key)
        return states

    def _send_heartbeat(self, may_prune: bool) -> None:
        now = time.monotonic()
        status = self._build_worker_status()
        if self._last_heartbeat and self._sync_error is None:
            last_time, last_status = self._last_heartbeat
            if status == last_status and now < last_time + _SYNC_INTERVAL_SECONDS / 2:
                return
        is_continuous = self._store.workers.send_heartbeat(self._worker_id, status, may_prune)
        if not is_continuous and (self._last_heartbeat or self._sync_error):
            self._grace_deadline = time.monotonic() + _RECONNECT_GRACE_SECONDS
        self._last_heartbeat = now, status

    def _reconcile_model(self, name: str, state: ModelState) -> None:
        replica = self.replicas.get(name)
        failure = self._load_failures.get(name)
        if replica and replica.policy.time != state.policy_time:
            self._sync_pool.schedule_policy_sync(name)
        if failure and failure.uid != state.active_uid:
            del self._load_failures[name]
        elif failure and time.monotonic() < failure.timestamp + _RELOAD_DELAY_SECONDS:
            return
        if name in self._loading_names:
            return
        if replica and replica.keys.uid == state.active_uid and not replica.needs_reload:
            if (
                replica.head.commit != state.commit_id
                or not replica.is_replicated
                or replica.has_outdated_predictor()
            ):
                self._sync_pool.schedule_commit_sync(name)
            replica.stored_change_id = state.rollout_change_id
            if replica.rollout or state.rollout_change_id:
                self._sync_pool.schedule_rollout_sync(name)
        elif replica or state.active_uid:
            self._loading_names.add(name)
            threading.Thread(
                target=self._replace_replica, args=(name, state.active_uid), daemon=True
            ).start()

    def _replace_replica(self, name: str, active_uid: str) -> None:
        lower_priority()
        try:
            self._load_active_version(name)
        except Exception as error:
            is_expected = isinstance(error, ServiceError | InputError)
            logger.error("Could not load or store %r: %s", name, error, exc_info=not is_expected)
            is_transient = isinstance(error, ServiceError) and not isinstance(
                error, CorruptVersionError
            )
            if active_uid and not is_transient:
                with self._lock:
                    self._load_failures[name] = _LoadFailure(
                        active_uid, str(error), time.monotonic()
                    )
            is_outage = type(error) in (UnavailableError, ReplicationGapError)
            self.stop_event.wait(2 * _RETRY_DELAY_SECONDS if is_outage else _SYNC_INTERVAL_SECONDS)
        with self._lock:
            self._loading_names.discard(name)
        with suppress(ServiceError):
            self._sync_with_store(name)

    def _load_active_version(self, name: str) -> None:
        store = self._store
        previous_replica = self.replicas.get(name)
        # A worker must be able to start while no Redis replica answers.
        needs_replication = self._is_initial_load_done
        catalog = store.get_catalog(name, replicated=needs_replication)
        if previous_replica:
            if (
                catalog.active_uid == previous_replica.keys.uid
                and not previous_replica.needs_reload
            ):
                return  # a failover has undone the change that was polled
            # After that read, so that data loss just before it cannot pass for a deletion.
            restore_replica(store, previous_replica)
            with previous_replica.policy_lock:  # which may be the only copy too
                sync_policy(store, previous_replica)
            if store.get_catalog(name, replicated=False) != catalog:
                return
        if catalog.active_version is None:
            with self._lock:
                self.replicas.pop(name, None)
            if previous_replica:
                previous_replica.retire_rollout()
            return
        replica = self._create_active_replica(catalog, previous_replica)
        replica.idempotency_records += store.idempotency.list_recent_records(
            name, MAX_CACHED_RECORDS
        )
        counters = (
            previous_replica.predictor.counters
            if previous_replica
            else PredictionCounters(store.drift.window_rows)
        )
        replica.set_telemetry(counters, self._decision_log)
        if needs_replication:
            replica.apply_new_commits()
        with replica.update_lock:
            replica.select_served_predictor()
        # The lock keeps the previous replica from confirming a policy that this one lacks.
        with previous_replica.policy_lock if previous_replica else nullcontext():
            if not sync_policy(store, replica, replicated=needs_replication):
                return
            # Before it serves, so that an id gets the same version here as on the other workers.
            with suppress(ServiceError):
                self._rollout_follower.apply_catalog(replica, catalog)
            with self._lock:
                self.replicas[name] = replica
                self._load_failures.pop(name, None)
        if previous_replica:
            previous_replica.retire_rollout()
        logger.info("Serving version %d of %r", replica.version.number, name)

    def _create_active_replica(self, catalog: VersionCatalog, previous: Replica | None) -> Replica:
        """A promoted candidate is not loaded again."""
        version = catalog.get_version(None)
        rollout = previous.rollout if previous else None
        if (
            rollout
            and rollout.candidate.keys.uid == version.uid
            and not rollout.candidate.needs_reload
        ):
            rollout.candidate.version = version
            rollout.candidate.activation_time = catalog.activation_time
            return rollout.candidate
        keys = catalog.get_table_keys(version)
        loaded = self._preloaded_models.pop(keys.uid, None) or self._store.load_online_model(keys)
        return Replica(self._store, catalog, version, loaded)


def _make_not_served_error(name: str) -> NotFoundError:
    return NotFoundError(f"no model named {format_value(name)} is being served", "model")
