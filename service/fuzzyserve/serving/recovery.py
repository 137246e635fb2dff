"""Restores data that Redis has lost, before a worker drops what may be the only copy.

A failover needs none of this, since a worker serves only replicated writes. It is for a Redis that
restarts empty or from an older snapshot, or whose primary fails while it has no replica.
"""

import logging
from contextlib import suppress

from fuzzyserve.errors import CorruptVersionError, WriteConflictError
from fuzzyserve.serving.policy_sync import restore_policy
from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.catalog import ModelVersion, Provenance, VersionCatalog
from fuzzyserve.store.head import TableHead
from fuzzyserve.store.repository import ModelStore, Precondition, RestoredState

logger = logging.getLogger(__name__)

_RESTORE_GRACE_SECONDS = 2  # lets a worker with a later revision restore that first


def restore_replica(store: ModelStore, replica: Replica) -> None:
    """Store `replica`, unless Redis has all of its commits or its version was deleted."""
    while replica.is_replicated:
        with suppress(WriteConflictError):  # another worker restores it concurrently
            return _RestoreAttempt(store, replica).run()
    return None


class _RestoreAttempt:
    """Compares a replica with the stored versions of its lineage, which share its upload."""

    def __init__(self, store: ModelStore, replica: Replica) -> None:
        self._store = store
        self._replica = replica
        self._name = replica.keys.name
        self._lineage = replica.version.lineage
        self._catalog = store.get_catalog(self._name)
        self._same_lineage_versions = self._find_same_lineage_versions(self._catalog)

    def _find_same_lineage_versions(self, catalog: VersionCatalog) -> list[ModelVersion]:
        return [version for version in catalog.versions if version.lineage == self._lineage]

    def _try_get_head(self, stored_version: ModelVersion) -> TableHead | None:
        with suppress(CorruptVersionError):
            return self._store.get_head(self._catalog.get_table_keys(stored_version))
        return None

    def run(self) -> None:
        with self._replica.update_lock:
            replica_head = self._replica.head
        outdated_version = precondition = None
        for stored_version in self._same_lineage_versions:
            keys = self._catalog.get_table_keys(stored_version)
            head = self._try_get_head(stored_version)
            if head and self._store.commit_log.has_ancestor(keys, head, replica_head):
                return self._reactivate_version(stored_version)
            if head is None or head.is_ancestor_of(replica_head):
                outdated_version = stored_version
                precondition = Precondition(keys.head, "commit", head.commit if head else 0)
        if self._same_lineage_versions or self._is_version_lost():
            self._write_back_replica(outdated_version, precondition)
        return None

    def _is_version_lost(self) -> bool:
        """Return whether the catalog lacks the version although nobody has deleted or pruned it."""
        catalog = self._catalog
        number = self._replica.version.number
        has_regressed = (
            self._is_activation_lost(catalog)
            or catalog.last_number < number
            or any(version.number == number for version in catalog.versions)
        )
        return has_regressed and not self._store.is_deleted(
            self._name, self._replica.activation_time
        )

    def _is_activation_lost(self, catalog: VersionCatalog) -> bool:
        return not catalog.history or catalog.activation_time < self._replica.activation_time

    def _should_activate(self, catalog: VersionCatalog) -> bool:
        """Return false if another version was activated since, or its lineage has diverged."""
        if self._find_same_lineage_versions(catalog) != self._same_lineage_versions or not (
            self._same_lineage_versions or self._is_version_lost()
        ):
            raise WriteConflictError
        return (
            self._is_activation_lost(catalog)
            and catalog.active_version not in self._same_lineage_versions
        )

    def _reactivate_version(self, stored_version: ModelVersion) -> None:
        def activate_version(catalog: VersionCatalog) -> RestoredState | None:
            if not self._should_activate(catalog):
                return None
            catalog.activate_version(stored_version)
            return RestoredState(self._replica.activation_time)

        if self._should_activate(self._catalog):
            self._store.update_catalog(self._name, activate_version)

    def _restore_provenance(self, number: int, revision: int) -> Provenance:
        """Return the replica's provenance as version `number`, given what Redis still holds."""
        version = self._replica.version
        original = None
        if revision:
            original = version.provenance.original
            for stored_version in self._same_lineage_versions:
                head = self._try_get_head(stored_version)
                if head is not None and head.revision == 0:
                    original = self._catalog.get_table_keys(stored_version)
                else:
                    original = self._catalog.get_original_keys(stored_version)
        if number != version.number:
            # Idempotency records may use the old number for another history.
            is_demo, note = version.provenance.is_demo, version.provenance.note
            return Provenance(original=original, is_demo=is_demo, note=note)
        return version.provenance.replace(original=original)

    def _write_back_replica(
        self, outdated_version: ModelVersion | None, precondition: Precondition | None
    ) -> None:
        store = self._store
        replica = self._replica

        def add_to_catalog(catalog: VersionCatalog) -> RestoredState | None:
            should_activate = self._should_activate(catalog)
            next_number = max(catalog.last_number + 1, replica.version.number)
            number = outdated_version.number if outdated_version else next_number
            provenance = self._restore_provenance(number, staged.head.revision)
            version = staged.create_version(number, provenance, restored_lineage=self._lineage)
            if outdated_version:
                catalog.replace_version(version)
            else:
                catalog.add_version(version, False, store.retention)
            if should_activate:
                catalog.activate_version(version)
            restore_policy(catalog, replica)
            if catalog.active_uid != version.uid:
                return None
            return RestoredState(replica.activation_time, records, staged.head.inbox)

        logger.warning("Redis has lost updates to %r; storing it again from memory", self._name)
        with replica.update_lock:
            snapshot = replica.create_snapshot()
            records = list(replica.idempotency_records)
        with store.stage_table(self._name, snapshot) as staged:
            store.writer_lock.suspend_writers(self._name, _RESTORE_GRACE_SECONDS)
            catalog = store.update_catalog(self._name, add_to_catalog, staged.keys, precondition)
        if catalog.active_uid != staged.keys.uid:
            (restored_version,) = (
                version for version in catalog.versions if version.uid == staged.keys.uid
            )
            logger.error(
                "%r has changed since Redis lost data; what was lost is its inactive version %d",
                self._name,
                restored_version.number,
            )
