"""Delays a request until this worker has applied a given revision (`min_revision`)."""

import asyncio
from contextlib import suppress

from fuzzyserve.concurrency import wait_until_async
from fuzzyserve.errors import UnavailableError
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.store.keys import is_model_name
from fuzzyserve.store.repository import ModelStore
from ruleengine.utils.errors import format_value

_REVISION_TIMEOUT_SECONDS = 2
_REDIS_TIMEOUT_SECONDS = 0.5


class RevisionWaiter:
    """Revisions count within a version, so only Redis can tell which version a client means."""

    def __init__(self, store: ModelStore, manager: ModelManager) -> None:
        self._store = store
        self._manager = manager

    async def wait_for_revision(self, name: str, revision: int | None = None) -> None:
        """Wait for `revision`, or by default for the latest one that is committed."""

        async def has_revision() -> bool:
            nonlocal revision
            is_reached, revision = await self._check_revision(name, revision)
            return is_reached

        if not await wait_until_async(
            has_revision, interval=0.001, max_interval=0.05, timeout=_REVISION_TIMEOUT_SECONDS
        ):
            raise UnavailableError(
                f"the model {format_value(name)} has not reached revision {revision} here after "
                f"{_REVISION_TIMEOUT_SECONDS} seconds",
                "min_revision",
            )

    async def _check_revision(self, name: str, revision: int | None) -> tuple[bool, int | None]:
        if self._manager.redis_error is None:
            with suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(_REDIS_TIMEOUT_SECONDS):
                    return await asyncio.to_thread(self._check_revision_in_store, name, revision)
        local_revision = self._manager.get_loaded_replica(name).head.revision
        return local_revision >= (revision or 0), revision

    def _check_revision_in_store(self, name: str, revision: int | None) -> tuple[bool, int]:
        """Return whether the wait is over, and `revision` with its default resolved."""
        replica = self._manager.replicas.get(name)
        if not is_model_name(name):
            return True, 0
        state = self._store.read_model_states({name: replica.keys.uid if replica else ""}).get(name)
        if state is None:
            raise UnavailableError(f"Redis is unavailable for the model {format_value(name)}")
        active_uid, latest_revision = state.active_uid, state.revision
        if revision is None:
            revision = latest_revision
        if replica is None:
            return not active_uid, revision  # with no such model, there is nothing to wait for
        is_active = replica.keys.uid == active_uid and not replica.needs_reload
        is_applied = replica.head.revision >= revision
        # A canary repeats each update, under a revision of its own.
        if (rollout := replica.rollout) and rollout.settings.fraction:
            rollout.candidate.apply_new_commits()
        if revision <= latest_revision:
            return is_active and is_applied, revision
        return is_applied or (is_active and self._is_in_inactive_version(name, revision)), revision

    def _is_in_inactive_version(self, name: str, revision: int) -> bool:
        """Return whether `revision` may belong to a version that has since been replaced."""
        catalog = self._store.get_catalog(name, replicated=False)
        return any(
            self._store.get_head(catalog.get_table_keys(version)).revision >= revision
            for version in catalog.versions
            if version != catalog.active_version
        )
