"""Coordinates the workers: writer locks, heartbeats, the checkpoint schedule and pause flags."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import msgspec

from fuzzyserve.concurrency import wait_until
from fuzzyserve.errors import ConflictError, NotFoundError, ServiceError, UnavailableError
from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.format_guard import FormatGuard
from fuzzyserve.store.head import TableHead
from fuzzyserve.store.keys import WORKERS_KEY, ModelKeys, TableKeys
from fuzzyserve.store.lua import load_script

LOCK_TIMEOUT_SECONDS = 30
HEARTBEAT_TIMEOUT_SECONDS = 5

_ACQUIRE_LOCK_SCRIPT = load_script("acquire_lock")
_RELEASE_LOCK_SCRIPT = load_script("release_lock")
_SEND_HEARTBEAT_SCRIPT = load_script("send_heartbeat", LEASE_MS=1000 * HEARTBEAT_TIMEOUT_SECONDS)
_CLAIM_CHECKPOINT_SCRIPT = load_script("claim_checkpoint")
_MARK_SAVED_SCRIPT = load_script("mark_saved")
_SET_PAUSED_SCRIPT = load_script("set_paused")


@dataclass(frozen=True)
class Lease:
    active_uid: str  # the uid of the active version; empty if there is none
    timestamp_ms: int  # by Redis's clock
    is_paused: bool  # whether learning is paused
    rollout_id: str  # empty unless a rollout is running

    def check_learning(self, name: str) -> None:
        if self.is_paused:
            raise ConflictError(
                f"learning is paused for the model {name!r}, so nothing was learned; resume it "
                f'with PATCH /admin/models/{name} and {{"learning": true}}',
                "learning",
            )


class WriterLock:
    """Serializes a model's writers, for fairness. The commit script's checks ensure safety."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    @contextmanager
    def acquire(self, name: str, lease_seconds: float) -> Iterator[Lease]:
        keys = ModelKeys(name)
        token = secrets.token_hex(8)
        self._client.check_replicas(keys.lock)
        lease = self._wait_for_lease(keys, token, lease_seconds)
        try:
            yield lease
        finally:
            with suppress(ServiceError):  # the lease then expires
                self._client.run_script(_RELEASE_LOCK_SCRIPT, [keys.lock], token)

    def _wait_for_lease(self, keys: ModelKeys, token: str, lease_seconds: float) -> Lease:
        key_names = (keys.lock, keys.next_waiter, keys.catalog, keys.paused)
        arguments = (token, int(1000 * lease_seconds))
        result = wait_until(
            lambda: self._client.run_script(_ACQUIRE_LOCK_SCRIPT, key_names, *arguments),
            interval=0.0005,
            max_interval=0.005,
            timeout=LOCK_TIMEOUT_SECONDS,
        )
        if result is None:
            raise UnavailableError(
                f"timed out after {LOCK_TIMEOUT_SECONDS} s waiting for the writer lock of model "
                f"{keys.name!r}; retry the request"
            )
        return Lease(result[0].decode(), result[1], bool(result[2]), result[3].decode())

    def suspend_writers(self, name: str, seconds: float) -> None:
        """Block new writers for `seconds`."""
        self._client.execute("SET", ModelKeys(name).lock, "suspended", "PX", int(1000 * seconds))


class WorkerStatus(msgspec.Struct):
    """A worker's heartbeat. The dictionaries are keyed by model name."""

    serving: dict[str, str]  # the version's uid
    failed: dict[str, tuple[str, str]]  # the uid that it could not load, and why
    policy_times: dict[str, int] = {}  # of the models that have had a policy
    rollout_change_ids: dict[str, str] = {}  # of the running rollouts


class WorkerRegistry:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._last_heartbeat_ms = 0

    def send_heartbeat(self, worker_id: str, status: WorkerStatus, prune_expired: bool) -> bool:
        """Renew a worker's lease. `prune_expired` removes the workers whose leases have expired.

        Return whether Redis still had its recent heartbeats, as after a failover but not a restart.
        """
        arguments = (worker_id, msgspec.json.encode(status), int(prune_expired))
        sent_ms = self._last_heartbeat_ms
        stored_ms, self._last_heartbeat_ms = self._client.run_script(
            _SEND_HEARTBEAT_SCRIPT, [WORKERS_KEY], *arguments
        )
        return bool(stored_ms and stored_ms > sent_ms - 1000 * HEARTBEAT_TIMEOUT_SECONDS)

    def deregister_worker(self, worker_id: str) -> None:
        self._client.execute("HDEL", WORKERS_KEY, worker_id)

    def list_statuses(self) -> list[WorkerStatus]:
        texts = (value.partition(b" ")[2] for value in self._client.execute("HVALS", WORKERS_KEY))
        return [msgspec.json.decode(text, type=WorkerStatus) for text in texts]


class CheckpointSchedule:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    def claim_checkpoint(self, keys: TableKeys, seconds: float) -> bool:
        """Tell one caller that the table has an update older than `seconds` in no checkpoint."""
        return bool(
            self._client.run_script(_CLAIM_CHECKPOINT_SCRIPT, [keys.head], int(1000 * seconds))
        )

    def mark_checkpointed(self, keys: TableKeys, saved_head: TableHead) -> None:
        self._client.run_script(_MARK_SAVED_SCRIPT, [keys.head], saved_head.commit)


class PauseFlags:
    """A pause belongs to the model's name, so it persists across version switches."""

    def __init__(self, client: RedisClient, format_guard: FormatGuard) -> None:
        self._client = client
        self._format_guard = format_guard

    def is_paused(self, name: str) -> bool:
        return bool(self._client.execute("EXISTS", ModelKeys(name).paused))

    def set_paused(self, name: str, is_paused: bool) -> None:
        keys = ModelKeys(name)
        self._format_guard.prepare_write()  # a worker of an earlier release would ignore the pause
        if not self._client.write_script(
            _SET_PAUSED_SCRIPT, [keys.catalog, keys.paused], int(is_paused)
        ):
            raise NotFoundError(f"the model {name!r} has been deleted", "name")
