"""Stores a model's learned state as an inactive version, on request and on a schedule."""

import logging
from contextlib import suppress

from fuzzyserve.concurrency import lower_priority, release_free_memory
from fuzzyserve.errors import ServiceError, UnavailableError, WriteConflictError
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.store.catalog import Checkpoint, CheckpointTrigger, ModelVersion, VersionCatalog
from fuzzyserve.store.repository import ModelStore

logger = logging.getLogger(__name__)

_POLLS_PER_INTERVAL = 4
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.1, 10


class CheckpointManager:
    def __init__(self, store: ModelStore, manager: ModelManager) -> None:
        self._store = store
        self._manager = manager

    def create_checkpoint(
        self, name: str, if_match: str | None, trigger: CheckpointTrigger
    ) -> tuple[ModelVersion, int, list[int]]:
        """Return the new version, the revision that it copies, and the pruned version numbers."""
        initial_catalog = self._store.get_catalog(name)
        source = initial_catalog.get_version(None)
        initial_catalog.check_if_match(if_match)
        replica = self._manager.wait_for_replica(name, source.uid)
        replica.apply_new_commits()

        def require_source(catalog: VersionCatalog) -> None:
            catalog.check_if_match(if_match)
            if all(version.uid != source.uid for version in catalog.versions):
                raise WriteConflictError

        with self._store.stage_table(name, replica.create_snapshot()) as staged:
            checkpoint = Checkpoint(of=source.number, occasion=trigger)
            version, pruned = self._store.add_version(
                staged,
                activate=False,
                prepare=require_source,
                checkpoint=checkpoint,
                provenance=initial_catalog.derive_provenance(source, staged.head.revision),
            )
        with suppress(UnavailableError):  # the checkpoint is already stored
            self._store.checkpoint_schedule.mark_checkpointed(replica.keys, staged.head)
            self._store.collect_garbage(name)
        release_free_memory()
        return version, staged.head.revision, pruned

    def run_scheduler(self, interval_seconds: float) -> None:
        """Create the checkpoints that are due, until the worker stops."""
        lower_priority()
        poll_seconds = min(
            max(interval_seconds / _POLLS_PER_INTERVAL, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS
        )
        min_age = max(interval_seconds, _MIN_POLL_SECONDS)
        while not self._manager.stop_event.wait(poll_seconds):
            if self._store.format_guard.is_earlier_format():
                continue  # only a user's write may lock the workers of that release out
            for name, state in (self._manager.model_states or {}).items():
                if state.unsaved_ms >= 1000 * min_age:
                    with suppress(ServiceError):
                        self._claim_and_create_checkpoint(name, min_age)

    def _claim_and_create_checkpoint(self, name: str, min_age: float) -> None:
        """In the scheduler's loop, `replica` would keep a replaced model in memory."""
        replica = self._manager.replicas.get(name)
        if replica and self._store.checkpoint_schedule.claim_checkpoint(replica.keys, min_age):
            self._create_scheduled_checkpoint(name)

    def _create_scheduled_checkpoint(self, name: str) -> None:
        try:
            version, *_ = self.create_checkpoint(name, None, "scheduled")
            logger.info("Version %d of %r is a new checkpoint", version.number, name)
        except Exception as error:  # the scheduler thread must survive any failure
            is_unexpected = not isinstance(error, ServiceError)
            logger.error(
                "Could not make a checkpoint of %r: %s", name, error, exc_info=is_unexpected
            )
