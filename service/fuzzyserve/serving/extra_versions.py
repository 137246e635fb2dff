"""Loads inactive versions within a worker's memory limit. Loading blocks."""

import gc
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType, ModuleType
from typing import NamedTuple

import numpy as np

from fuzzyserve.concurrency import lower_priority
from fuzzyserve.errors import ReplicationGapError, StorageFullError
from fuzzyserve.serving.policy_sync import sync_policy
from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.catalog import ModelVersion, VersionCatalog
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.tables import LoadedModel

_IDLE_TIMEOUT_SECONDS = 300
_MIN_ENTRY_BYTES = 16  # rejects a version that is far too large without loading it


class _CachedVersion(NamedTuple):
    replica: Replica
    size_bytes: int
    last_use_time: float


def measure_memory_bytes(root: object) -> int:
    """Return the size of the data that `root` references, without code and modules."""
    pending = [root]
    visited_ids = set()
    total_bytes = 0
    while pending:
        item = pending.pop()
        if id(item) not in visited_ids and not isinstance(item, type | ModuleType | FunctionType):
            visited_ids.add(id(item))
            total_bytes += sys.getsizeof(item)
            pending += gc.get_referents(item)
            if isinstance(item, np.ndarray):
                # numba owns the buffer of an array that a kernel allocated.
                is_uncounted = not (item.flags.owndata or isinstance(item.base, np.ndarray | bytes))
                total_bytes += is_uncounted * item.nbytes
                pending.append(item.base)
    return total_bytes


class ExtraVersions:
    """Candidates have priority. Versions that requests name share the rest, in LRU order."""

    def __init__(
        self, store: ModelStore, max_bytes: int, get_candidate_sizes: Callable[[], dict[str, int]]
    ) -> None:
        """`get_candidate_sizes` returns the size of each model's loaded candidate."""
        self._store = store
        self._max_bytes = max_bytes
        self._cache: dict[str, _CachedVersion] = {}  # by uid
        self._get_candidate_sizes = get_candidate_sizes
        self._lock = threading.Lock()
        self._load_lock = threading.Lock()  # so that at most one version is not yet counted

    def fetch_replica(self, catalog: VersionCatalog, version: ModelVersion) -> Replica:
        """Return `version` with all of its commits and the model's current policy."""
        replica = self._get_cached_replica(version.uid) or self._load_replica(catalog, version)
        try:
            replica.apply_new_commits()
        except ReplicationGapError:
            replica = self._load_replica(catalog, version)
        if replica.policy.time != catalog.policy_time:
            with replica.policy_lock:
                sync_policy(self._store, replica)
        return replica

    def _get_cached_replica(self, uid: str) -> Replica | None:
        with self._lock:
            cached = self._cache.pop(uid, None)
            if cached is None or cached.replica.needs_reload:
                return None
            self._cache[uid] = cached._replace(last_use_time=time.monotonic())
            return cached.replica

    def _load_replica(self, catalog: VersionCatalog, version: ModelVersion) -> Replica:
        with self._load_lock:
            if replica := self._get_cached_replica(version.uid):
                return replica
            loaded, size_bytes = self.load_version(catalog, version)
            replica = Replica(self._store, catalog, version, loaded)
            with self._lock:
                self._cache[version.uid] = _CachedVersion(replica, size_bytes, time.monotonic())
                self._evict_excess(self._get_candidate_sizes())
            return replica

    def load_version(
        self, catalog: VersionCatalog, version: ModelVersion, is_candidate: bool = False
    ) -> tuple[LoadedModel, int]:
        """Return a version and its size, or raise `StorageFullError` if it cannot fit."""
        keys = catalog.get_table_keys(version)
        replaced_name = catalog.name if is_candidate else None
        min_bytes = _MIN_ENTRY_BYTES * self._store.get_head(keys).entries
        self._check_capacity(version, min_bytes, replaced_name)
        # On a thread of its own, because the caller's priority could not be raised again.
        with ThreadPoolExecutor(1, initializer=lower_priority) as executor:
            loaded = executor.submit(self._store.load_online_model, keys).result()
            size_bytes = executor.submit(measure_memory_bytes, loaded.model).result()
        self._check_capacity(version, size_bytes, replaced_name)
        return loaded, size_bytes

    def _check_capacity(
        self, version: ModelVersion, size_bytes: int, replaced_name: str | None
    ) -> None:
        reservations = self._get_candidate_sizes().items()
        reserved_bytes = sum(size for name, size in reservations if name != replaced_name)
        if reserved_bytes + size_bytes > self._max_bytes:
            raise StorageFullError(
                f"version {version.number} needs at least {size_bytes:,} bytes of memory, but "
                f"FUZZYSERVE_MAX_EXTRA_VERSION_BYTES is {self._max_bytes:,}, and rollouts use "
                f"{reserved_bytes:,} of that",
                "version",
            )

    def load_candidate(self, catalog: VersionCatalog, version: ModelVersion) -> tuple[Replica, int]:
        """Load the version of a model's rollout, and return it with its size."""
        with self._load_lock:
            loaded, size_bytes = self.load_version(catalog, version, is_candidate=True)
            with self._lock:
                self._cache.pop(version.uid, None)
                self._evict_excess(self._get_candidate_sizes() | {catalog.name: size_bytes})
        return Replica(self._store, catalog, version, loaded), size_bytes

    def _evict_excess(self, candidate_sizes: dict[str, int]) -> None:
        cached_bytes = sum(cached.size_bytes for cached in self._cache.values())
        excess_bytes = cached_bytes + sum(candidate_sizes.values()) - self._max_bytes
        while excess_bytes > 0 and self._cache:
            excess_bytes -= self._cache.pop(next(iter(self._cache))).size_bytes

    def evict_idle_versions(self) -> None:
        min_time = time.monotonic() - _IDLE_TIMEOUT_SECONDS
        with self._lock:
            self._cache = {
                uid: cached
                for uid, cached in self._cache.items()
                if cached.last_use_time > min_time
            }
