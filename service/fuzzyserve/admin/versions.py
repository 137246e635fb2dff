"""Uploads, activates, exports and deletes model versions. Every call blocks."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import IO, NamedTuple

from fuzzyserve.admin.activation import open_version_switch
from fuzzyserve.admin.checkpoint_copy import stage_checkpoint_copy
from fuzzyserve.admin.compatibility import SchemaDifference, compare_schemas
from fuzzyserve.admin.confirmation import make_unconfirmed_error, wait_for_workers
from fuzzyserve.errors import (
    ConflictError,
    CorruptVersionError,
    UnavailableError,
    UnconfirmedChangeError,
)
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.store.catalog import ModelVersion, Provenance, VersionCatalog
from fuzzyserve.store.coordination import WorkerStatus
from fuzzyserve.store.repository import ModelSnapshot, ModelStore
from fuzzyserve.store.tables import LoadedModel
from ruleengine.core.model import Model, OnlineModel
from ruleengine.core.persistence import build_model, read_model

logger = logging.getLogger(__name__)


class SwitchResult(NamedTuple):
    version: int
    left_behind: int = 0  # the number of examples that the previous version has learned
    carried: int = 0  # the number of migrated pinned rules
    checkpoint: int = 0  # the version number of the inactive copy of an activated checkpoint
    unpinned: int = 0  # the number of pinned rules that the previous version deleted or released
    ended_rollout: int = 0  # the number of a candidate that was not promoted
    pruned: Sequence[int] = ()  # the numbers of the versions that were deleted


class VersionAdmin:
    def __init__(
        self, store: ModelStore, manager: ModelManager, swap_timeout_seconds: float
    ) -> None:
        self._store = store
        self._manager = manager
        self._swap_timeout_seconds = swap_timeout_seconds

    def check_upload(self, name: str, if_match: str | None) -> None:
        """Reject an upload that would fail, before its body is read."""
        self._store.get_catalog(name).check_if_match(if_match)
        self._store.check_redis()

    def preview_upload(self, name: str, file: IO[bytes]) -> tuple[str, SchemaDifference]:
        """Return the kind of the model in `file`, and how it differs from the active version."""
        manifest = active_manifest = read_model(file).manifest
        catalog = self._store.get_catalog(name, replicated=False)
        if catalog.active_version:
            with suppress(CorruptVersionError):  # an upload must be able to replace it
                keys = catalog.get_table_keys(catalog.active_version)
                active_manifest = self._store.get_manifest(keys)
        return manifest.kind, compare_schemas(active_manifest, manifest)

    def upload_version(
        self,
        name: str,
        file: IO[bytes],
        activate: bool,
        migrate_pinned: bool,
        force: bool,
        note: str | None,
        if_match: str | None,
    ) -> SwitchResult:
        store = self._store
        model = read_model(file).to_online_model()
        provenance = Provenance(note=note)
        if activate:
            return self._add_active_version(
                name, model, provenance, migrate_pinned, force, if_match
            )
        with store.stage_table(name, ModelSnapshot.from_model(model)) as staged:
            version, pruned = store.add_version(
                staged,
                activate=False,
                prepare=lambda catalog: catalog.check_if_match(if_match),
                provenance=provenance,
            )
        self._finalize_change(name, version, wait=False)
        return SwitchResult(version.number, pruned=pruned)

    def reset_model(self, name: str, migrate_pinned: bool, if_match: str | None) -> SwitchResult:
        """Activate a new version that holds the active version's original upload."""
        store = self._store
        catalog = store.get_catalog(name)
        active = catalog.get_version(None)
        catalog.check_if_match(if_match)
        if store.get_head(catalog.get_table_keys(active)).revision == 0:
            self._finalize_change(name, active)
            return SwitchResult(active.number)
        keys = catalog.get_original_keys(active)
        if not store.has_table(keys):
            raise ConflictError(
                f"the original upload of version {active.number} of {name!r} is not stored: the "
                "version learned under release 0.3.0 or earlier, or Redis lost data. Upload the "
                "model file again, or activate a checkpoint"
            )
        provenance = catalog.derive_provenance(active, 0)
        model = store.load_online_model(keys).model
        return self._add_active_version(
            name, model, provenance, migrate_pinned, True, str(active.number)
        )

    def _add_active_version(
        self,
        name: str,
        model: OnlineModel,
        provenance: Provenance,
        migrate_pinned: bool,
        force: bool,
        if_match: str | None,
    ) -> SwitchResult:
        store = self._store
        with (
            store.stage_table(name, ModelSnapshot.from_model(model)) as staged,
            ExitStack() as stack,
        ):
            with open_version_switch(store, self._manager, name, if_match) as switch:
                if not force:
                    switch.check_compatibility(model.manifest)
                loaded = LoadedModel(model, staged.head)
                lineage = provenance.pin_lineage
                if migrate_pinned:
                    loaded = switch.migrate_pinned_rules(
                        staged.keys, loaded, lineage, allow_oom=False
                    )
                stack.enter_context(self._manager.register_preloaded(staged.keys.uid, loaded))
                version, pruned = store.add_version(
                    staged,
                    activate=True,
                    prepare=switch.check_active_unchanged,
                    precondition=switch.precondition,
                    provenance=provenance.replace(
                        pin_lineage=switch.select_pin_lineage(lineage, migrate_pinned)
                    ),
                )
            self._finalize_change(name, version)
        return SwitchResult(
            version.number,
            left_behind=switch.learned_example_count,
            carried=switch.migrated_rule_count,
            unpinned=switch.unpinned_rule_count,
            ended_rollout=switch.get_ended_rollout(version.number),
            pruned=pruned,
        )

    def activate_version(
        self,
        name: str,
        version_number: int,
        migrate_pinned: bool,
        force: bool,
        if_match: str | None,
    ) -> SwitchResult:
        return self._switch_version(
            name,
            if_match,
            migrate_pinned,
            force,
            lambda catalog: catalog.get_version(version_number),
            VersionCatalog.activate_version,
        )

    def roll_back_model(
        self, name: str, migrate_pinned: bool, if_match: str | None
    ) -> SwitchResult:
        return self._switch_version(
            name,
            if_match,
            migrate_pinned,
            True,
            VersionCatalog.get_previous_version,
            lambda catalog, _: catalog.roll_back(),
        )

    def _switch_version(
        self,
        name: str,
        if_match: str | None,
        migrate_pinned: bool,
        force: bool,
        select_version: Callable[[VersionCatalog], ModelVersion],
        edit_catalog: Callable[[VersionCatalog, ModelVersion], None],
    ) -> SwitchResult:
        store = self._store
        initial_catalog = store.get_catalog(name)
        version = select_version(initial_catalog)
        initial_catalog.check_if_match(if_match)
        keys = initial_catalog.get_table_keys(version)
        # Loaded before the switch, so that a corrupt version never becomes active.
        loaded = store.load_online_model(keys)

        def apply_switch(catalog: VersionCatalog) -> None:
            switch.check_active_unchanged(catalog)
            if select_version(catalog).uid != version.uid:
                raise ConflictError("the model changed during the switch; retry the request")
            successor = version
            if catalog.active_uid != version.uid:
                lineage = switch.select_pin_lineage(version.pin_lineage, migrate_pinned)
                ancestors = version.provenance.ancestors | switch.inherited_revisions
                provenance = version.provenance.replace(pin_lineage=lineage, ancestors=ancestors)
                successor = version.model_copy(update={"provenance": provenance})
                catalog.replace_version(successor)
            edit_catalog(catalog, successor)
            checkpoint_copy.add_to_catalog(catalog)

        with (
            stage_checkpoint_copy(store, name, version, loaded) as checkpoint_copy,
            ExitStack() as stack,
        ):
            with open_version_switch(store, self._manager, name, if_match) as switch:
                if not (force or switch.has_same_upload(version)):
                    switch.check_compatibility(loaded.model.manifest)
                loaded = switch.drain_rollout_backlog(version, loaded)
                if not force:
                    switch.check_rollout_results(version)
                if migrate_pinned:
                    loaded = switch.migrate_pinned_rules(
                        keys, loaded, version.pin_lineage, allow_oom=True
                    )
                stack.enter_context(self._manager.register_preloaded(version.uid, loaded))
                final_catalog = store.update_catalog(
                    name,
                    apply_switch,
                    checkpoint_copy.keys,
                    switch.precondition,
                )
            self._finalize_change(name, version)
        checkpoint = final_catalog.last_number if checkpoint_copy.keys else 0
        return SwitchResult(
            version.number,
            left_behind=switch.missed_example_count,
            carried=switch.migrated_rule_count,
            checkpoint=checkpoint,
            unpinned=switch.unpinned_rule_count,
            ended_rollout=switch.get_ended_rollout(version.number),
            pruned=final_catalog.pruned_numbers,
        )

    def delete_version(self, name: str, version_number: int, if_match: str | None) -> None:
        def remove_version(catalog: VersionCatalog) -> None:
            version = catalog.get_version(version_number)
            catalog.check_if_match(if_match)
            if version == catalog.active_version:
                raise ConflictError(f"version {version_number} of {name!r} is active", "version")
            if version_number == catalog.candidate_number:
                raise ConflictError(
                    f"version {version_number} of {name!r} is in a rollout; delete that first",
                    "version",
                )
            catalog.remove_versions([version_number])

        self._store.update_catalog(name, remove_version)
        self._finalize_change(name, None, wait=False)

    def delete_model(self, name: str, if_match: str | None) -> None:
        def clear_catalog(catalog: VersionCatalog) -> None:
            catalog.check_exists()
            catalog.check_if_match(if_match)
            catalog.versions, catalog.history = [], []

        self._store.update_catalog(name, clear_catalog)
        self._finalize_change(name, None)

    def _finalize_change(self, name: str, version: ModelVersion | None, wait: bool = True) -> None:
        """Wait until every live worker serves `version`, then delete the dropped tables."""
        if wait:
            self._wait_for_workers(name, version)
        try:
            self._store.collect_garbage(name)
        except UnavailableError as error:
            raise make_unconfirmed_error(error) from None

    def _wait_for_workers(self, name: str, version: ModelVersion | None) -> None:
        accepted_uids = {version.uid if version else ""}

        def are_updated(statuses: list[WorkerStatus]) -> bool:
            active_uid = self._store.get_catalog(name, replicated=False).active_uid
            accepted_uids.add(active_uid)  # a later change may have replaced this one
            outdated = [
                status for status in statuses if status.serving.get(name, "") not in accepted_uids
            ]
            for status in outdated:
                failed_uid, message = status.failed.get(name, (None, ""))
                if failed_uid == active_uid:
                    raise UnconfirmedChangeError(
                        f"the change is stored, but a worker failed: {message}"
                    )
            return not outdated

        wait_for_workers(self._store, self._manager, self._swap_timeout_seconds, are_updated)

    def export_version(self, name: str, version_number: int | None) -> tuple[Model, int]:
        """Return a version's model and number. The served one exports even with Redis down."""
        try:
            catalog = self._store.get_catalog(name, replicated=False)
            version = catalog.get_version(version_number)
            return self._store.read_model(catalog.get_table_keys(version)), version.number
        except UnavailableError as error:
            replica = self._manager.replicas.get(name)
            if replica is None or version_number not in (None, replica.version.number):
                raise
            logger.warning("Exporting %r from memory: %s", name, error)
            return build_model(replica.create_snapshot().changes), replica.version.number
