"""Applies a loaded model's new commits, policy and rollout, on a pool of threads."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from fuzzyserve.errors import ServiceError
from fuzzyserve.serving.policy_sync import sync_policy
from fuzzyserve.serving.replica import Replica
from fuzzyserve.serving.rollout_sync import RolloutFollower
from fuzzyserve.store.repository import ModelStore

logger = logging.getLogger(__name__)

_THREAD_COUNT = 8


class ReplicaSyncPool:
    """After an error in any task, the next periodic sync schedules it again.

    A task stops being pending only under its lock, so that a busy model blocks at most one
    waiting thread for each type of task.
    """

    def __init__(
        self,
        store: ModelStore,
        replicas: Mapping[str, Replica],
        rollout_follower: RolloutFollower,
        stop_event: threading.Event,
        on_change: Callable[[str], None],
    ) -> None:
        """`on_change` gets the name of a model that must be reloaded, or whose status changed."""
        self._store = store
        self._replicas = replicas
        self._rollout_follower = rollout_follower
        self._stop_event = stop_event
        self._on_change = on_change
        self._pending_commit_names: set[str] = set()
        self._pending_policy_names: set[str] = set()
        self._pending_rollout_names: set[str] = set()
        self._pool = ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="replication")

    def schedule_commit_sync(self, name: str) -> None:
        self._schedule_task(name, self._pending_commit_names, self._sync_commits)

    def schedule_policy_sync(self, name: str) -> None:
        self._schedule_task(name, self._pending_policy_names, self._sync_policy)

    def schedule_rollout_sync(self, name: str) -> None:
        self._schedule_task(name, self._pending_rollout_names, self._sync_rollout)

    def _schedule_task(
        self, name: str, pending_names: set[str], task: Callable[[Replica], bool]
    ) -> None:
        def run_task(replica: Replica) -> None:
            with suppress(ServiceError):
                if task(replica):
                    self._on_change(name)

        replica = self._replicas.get(name)
        if replica and name not in pending_names and not self._stop_event.is_set():
            pending_names.add(name)
            self._pool.submit(run_task, replica)

    def _sync_commits(self, replica: Replica) -> bool:
        with replica.update_lock:
            self._pending_commit_names.discard(replica.keys.name)
            if replica.needs_reload:
                return False
            replica.follow_feed()
            return replica.needs_reload

    def _sync_policy(self, replica: Replica) -> bool:
        with replica.policy_lock:
            self._pending_policy_names.discard(replica.keys.name)
            previous_policy = replica.policy
            try:
                with suppress(ServiceError):
                    sync_policy(self._store, replica)
            except Exception:
                logger.exception("Could not apply the policy of %r", replica.keys.name)
            return replica.policy is not previous_policy

    def _sync_rollout(self, replica: Replica) -> bool:
        name = replica.keys.name
        with replica.rollout_lock:
            self._pending_rollout_names.discard(name)
            previous_change_id = replica.rollout_change_id
            if replica is self._replicas.get(name):
                self._rollout_follower.sync_rollout(replica)
            return replica.rollout_change_id != previous_change_id
