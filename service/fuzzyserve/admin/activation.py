"""Switches a model from its active version to a successor, and migrates its pinned rules."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fuzzyserve.admin.compatibility import check_manifest_compatibility
from fuzzyserve.errors import (
    ConflictError,
    CorruptVersionError,
    UnavailableError,
    WriteConflictError,
)
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.regression_check import find_regression
from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.catalog import ModelVersion, VersionCatalog
from fuzzyserve.store.commit_log import PendingCommit
from fuzzyserve.store.coordination import Lease
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.repository import ModelStore, Precondition
from fuzzyserve.store.tables import LoadedModel
from fuzzyserve.updates.mirroring import drain_backlog
from fuzzyserve.updates.pinned_rules import plan_pin_migration
from ruleengine.core.changes import Change
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import (
    count_pinned_rules,
)
from ruleengine.policy.spec import check_policy, parse_policy
from ruleengine.utils.errors import InputError, ModelFormatError

_LEASE_SECONDS = 5
_DROP_PINNED_HINT = "pass ?pinned=drop"


class VersionSwitch:
    """The state of one switch. It is valid while the caller holds the model's writer lock."""

    def __init__(
        self, store: ModelStore, manager: ModelManager, lease: Lease, catalog: VersionCatalog
    ) -> None:
        self._store = store
        self._manager = manager
        self._lease = lease
        self.check_active_unchanged(catalog)
        self.precondition: Precondition | None = None  # detects updates if the lease expires
        self.migrated_rule_count = 0
        self.unpinned_rule_count = 0
        self.learned_example_count = 0
        self.inherited_revisions: dict[int, int] = {}  # the successor's new `ancestors`
        self.missed_example_count = 0  # of those that a promoted candidate has not learned
        self._edit_count = 0
        self._catalog = catalog
        self._active_version = catalog.active_version
        self._active_keys = (
            catalog.get_table_keys(catalog.active_version) if catalog.active_version else None
        )
        if self._active_keys:
            with suppress(CorruptVersionError):  # an upload must be able to replace it
                head = store.get_head(self._active_keys)
                self.learned_example_count = head.learned
                self._edit_count = head.edits

    def check_active_unchanged(self, catalog: VersionCatalog) -> None:
        if catalog.active_uid != self._lease.active_uid:
            raise WriteConflictError

    def has_same_upload(self, version: ModelVersion) -> bool:
        """Return whether `version` differs from the active one only by online learning."""
        return (
            self._active_version is not None
            and self._active_version.upload_number == version.upload_number
        )

    def check_compatibility(self, successor: Manifest) -> None:
        """Raise `ConflictError` if `successor` would break the policy or the current callers."""
        self._check_policy(successor)
        if (
            self._active_keys
            and self._active_version
            and not self._active_version.provenance.is_demo
        ):
            with suppress(CorruptVersionError, ModelFormatError):  # it has no callers to break
                check_manifest_compatibility(self._store.get_manifest(self._active_keys), successor)

    def _check_policy(self, successor: Manifest) -> None:
        policy = self._store.policies.read_policy(self._catalog, self._catalog.policy_revision)
        if policy and policy.document:
            try:
                check_policy(parse_policy(policy.document.encode()), successor)
            except InputError as error:
                raise ConflictError(
                    f"the policy does not fit the new version: {error}; change the policy first, "
                    "or pass ?force=true",
                    "policy",
                ) from None

    def check_rollout_results(self, version: ModelVersion) -> None:
        """Raise `ConflictError` if the model's rollout has shown `version` to be clearly worse."""
        rollout = self._catalog.rollout
        is_candidate = rollout and rollout.version == version.number
        if is_candidate and (regression := find_regression(self._store, self._catalog.name)):
            raise ConflictError(
                f"version {version.number} did worse in its rollout: {regression}. "
                "To proceed anyway, pass ?force=true",
                "force",
            )

    def get_ended_rollout(self, successor_number: int) -> int:
        """Return the version whose running rollout the switch ends without promoting it, or 0."""
        candidate_number = self._catalog.candidate_number or 0
        return 0 if candidate_number == successor_number else candidate_number

    def drain_rollout_backlog(self, version: ModelVersion, loaded: LoadedModel) -> LoadedModel:
        """If `version` is a rollout's candidate, give it every update of the active version."""
        rollout = self._catalog.running_rollout
        if rollout is None or rollout.version != version.number:
            return loaded
        active = self._manager.wait_for_replica(self._catalog.name, self._lease.active_uid)
        candidate = Replica(self._store, self._catalog, version, loaded)
        with active.update_lock:
            active.apply_new_commits()
            drain_backlog(self._store, active, candidate, rollout, self._lease)
            self.precondition = Precondition(active.keys.head, "commit", active.head.commit)
            self.inherited_revisions = {active.version.number: active.head.revision}
        self.missed_example_count = self._store.count_unmirrored_examples(self._catalog, version)
        return LoadedModel(candidate.model, candidate.head)

    def select_pin_lineage(self, successor_lineage: str | None, migrate_pinned: bool) -> str | None:
        """Return the successor's pin lineage after the switch."""
        if not migrate_pinned:
            return secrets.token_hex(8)
        if self._active_version and (self._edit_count or successor_lineage is None):
            return self._active_version.pin_lineage
        return successor_lineage

    def migrate_pinned_rules(
        self,
        keys: TableKeys,
        successor: LoadedModel,
        pin_lineage: str | None,
        *,
        allow_oom: bool,
    ) -> LoadedModel:
        """Commit the active version's pinned rules to another table.

        If that has the same `pin_lineage`, its other pinned rules have since been deleted or
        released, and it loses them too.
        """
        if self._active_version is None or self._active_keys is None or self._active_keys == keys:
            return successor
        edits_unchanged = Precondition(self._active_keys.head, "edits", self._edit_count)
        self.precondition = self.precondition or edits_unchanged
        model, head = successor
        is_superseded = (
            pin_lineage == self._active_version.pin_lineage and count_pinned_rules(model) > 0
        )
        if not (self._edit_count or is_superseded):
            return successor
        try:
            replica = self._manager.wait_for_replica(keys.name, self._active_keys.uid)
        except UnavailableError as error:
            raise UnavailableError(
                f"{error}; it may have pinned rules: {_DROP_PINNED_HINT}"
            ) from None

        def commit_change(change: Change) -> None:
            nonlocal head
            apply_change = model.prepare_change(change)
            pending_commit = PendingCommit(change, allow_oom=allow_oom)
            head = self._store.commit_log.append_commit(
                self._lease, keys, model, head, pending_commit
            )
            apply_change()
            self._store.commit_log.save_size_stats(keys, head, model.get_size_stats())

        try:
            with replica.update_lock:
                replica.apply_new_commits()
                migration = plan_pin_migration(replica.model, model, is_superseded)
            migration.commit_changes(model, commit_change)
        except InputError as error:
            raise ConflictError(
                f"{error}; release or delete it, or {_DROP_PINNED_HINT}", "pinned"
            ) from None
        self.migrated_rule_count = migration.rule_count
        self.unpinned_rule_count = len(migration.unpin_edits)
        return LoadedModel(model, head)


@contextmanager
def open_version_switch(
    store: ModelStore, manager: ModelManager, name: str, if_match: str | None
) -> Iterator[VersionSwitch]:
    with store.writer_lock.acquire(name, _LEASE_SECONDS) as lease:
        catalog = store.get_catalog(name)
        catalog.check_if_match(if_match)
        yield VersionSwitch(store, manager, lease, catalog)
