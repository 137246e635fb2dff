"""Starts, changes, describes and ends a model's rollout. Every call blocks."""

import secrets
from datetime import UTC, datetime
from typing import Any

from fuzzyserve.admin.activation import VersionSwitch, open_version_switch
from fuzzyserve.admin.checkpoint_copy import stage_checkpoint_copy
from fuzzyserve.admin.confirmation import wait_for_workers
from fuzzyserve.errors import ConflictError, NotFoundError, WriteConflictError
from fuzzyserve.serving.comparison import (
    ANSWERED_FIELD,
    SKIPPED_FIELD,
    compute_agreement,
    describe_role,
)
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.regression_check import describe_regression
from fuzzyserve.store.catalog import ModelVersion, Rollout, VersionCatalog
from fuzzyserve.store.coordination import WorkerStatus
from fuzzyserve.store.repository import ModelStore
from ruleengine.core.model import count_pinned_rules

_FLUSH_TIMEOUT_SECONDS = 1.0


def summarize_rollout(rollout: Rollout) -> dict[str, Any]:
    return {
        "version": rollout.version,
        "shadow": not rollout.fraction,
        "fraction": rollout.fraction,
        "state": "running" if rollout.stop_reason is None else "stopped",
    }


class RolloutAdmin:
    def __init__(self, store: ModelStore, manager: ModelManager, timeout_seconds: float) -> None:
        self._store = store
        self._manager = manager
        self._timeout_seconds = timeout_seconds

    def set_rollout(
        self,
        name: str,
        version_number: int,
        fraction: float,
        migrate_pinned: bool,
        force: bool,
        if_match: str | None,
    ) -> None:
        """Return once every worker runs the rollout. A `fraction` of 0 makes it a shadow."""
        catalog = self._store.get_catalog(name)
        version = catalog.get_version(version_number)
        catalog.check_if_match(if_match)
        if catalog.get_version(None) == version:
            raise ConflictError(f"version {version_number} of {name!r} is active", "version")
        rollout = Rollout(
            id=secrets.token_hex(8),
            change_id=secrets.token_hex(8),
            version=version_number,
            fraction=fraction,
            migrates_pinned=migrate_pinned,
            started=datetime.now(UTC).replace(microsecond=0),
        )
        if catalog.running_rollout and catalog.candidate_number == version_number:
            changes = rollout.model_dump(include={"change_id", "fraction"})
            rollout = catalog.running_rollout.model_copy(update=changes)
            self._change_fraction(catalog, rollout, force, if_match)
        else:
            self._start_rollout(catalog, rollout, force, if_match)
        self._wait_for_workers(name)

    def _check_canary(
        self, switch: VersionSwitch, catalog: VersionCatalog, rollout: Rollout, force: bool
    ) -> None:
        """A shadow answers no caller, so it may be incompatible."""
        version = catalog.get_version(rollout.version)
        if rollout.fraction and not (force or switch.has_same_upload(version)):
            switch.check_compatibility(self._store.get_manifest(catalog.get_table_keys(version)))
        if rollout.fraction and not force:
            switch.check_rollout_results(version)

    def _change_fraction(
        self, initial_catalog: VersionCatalog, rollout: Rollout, force: bool, if_match: str | None
    ) -> None:
        def replace_rollout(catalog: VersionCatalog) -> None:
            if not catalog.running_rollout or catalog.rollout_id != rollout.id:
                raise WriteConflictError
            catalog.rollout = rollout

        name = initial_catalog.name
        with open_version_switch(self._store, self._manager, name, if_match) as switch:
            previous = initial_catalog.running_rollout
            self._check_canary(
                switch, initial_catalog, rollout, force or bool(previous and previous.fraction)
            )
            self._store.update_catalog(name, replace_rollout)

    def _start_rollout(
        self, initial_catalog: VersionCatalog, rollout: Rollout, force: bool, if_match: str | None
    ) -> None:
        store, name = self._store, initial_catalog.name
        version = initial_catalog.get_version(rollout.version)
        loaded, _ = self._manager.extra_versions.load_version(
            initial_catalog, version, is_candidate=True
        )

        def add_rollout(catalog: VersionCatalog) -> None:
            switch.check_active_unchanged(catalog)
            candidate = catalog.get_version(rollout.version)
            if candidate.uid != version.uid or catalog.active_uid != initial_catalog.active_uid:
                raise WriteConflictError
            has_own_pins = count_pinned_rules(loaded.model) > switch.migrated_rule_count
            if rollout.migrates_pinned and not has_own_pins:
                candidate = _copy_pin_lineage(candidate, catalog.get_version(None))
            catalog.replace_version(candidate.model_copy(update={"checkpoint": None}))
            catalog.rollout = rollout
            checkpoint_copy.add_to_catalog(catalog)

        with (
            stage_checkpoint_copy(store, name, version, loaded) as checkpoint_copy,
            open_version_switch(store, self._manager, name, if_match) as switch,
        ):
            self._check_canary(switch, initial_catalog, rollout, force)
            if rollout.migrates_pinned:
                keys = initial_catalog.get_table_keys(version)
                switch.migrate_pinned_rules(keys, loaded, version.pin_lineage, allow_oom=False)
            store.update_catalog(name, add_rollout, checkpoint_copy.keys, switch.precondition)

    def delete_rollout(self, name: str, if_match: str | None) -> int:
        """Return the number of its version, which stays stored with what it has learned."""
        version_number = 0

        def remove_rollout(catalog: VersionCatalog) -> None:
            nonlocal version_number
            version_number = _require_rollout(catalog).version
            catalog.check_if_match(if_match)
            catalog.rollout = None

        self._store.update_catalog(name, remove_rollout)
        self._wait_for_workers(name)
        return version_number

    def _wait_for_workers(self, name: str) -> None:
        def are_updated(statuses: list[WorkerStatus]) -> bool:
            # The latest one, since a later change may have replaced the caller's.
            rollout = self._store.get_catalog(name, replicated=False).running_rollout
            return all(
                status.rollout_change_ids.get(name) == (rollout and rollout.change_id)
                for status in statuses
                if name in status.serving
            )

        wait_for_workers(self._store, self._manager, self._timeout_seconds, are_updated)

    def describe_rollout(self, name: str) -> dict[str, Any]:
        replica = self._manager.replicas.get(name)
        if running_rollout := replica and replica.rollout:
            running_rollout.mirror.flush_counts(_FLUSH_TIMEOUT_SECONDS)
        catalog = self._store.get_catalog(name, replicated=False)
        rollout = _require_rollout(catalog)
        counts, totals = self._store.rollouts.read_results(name)

        def describe_version(role: str, number: int, summed_loss: float) -> dict[str, Any]:
            log_loss = summed_loss / totals.label_count if totals.label_count else None
            return {"version": number, "log_loss": log_loss, **describe_role(counts, role)}

        return {
            "name": name,
            **summarize_rollout(rollout),
            "stop_reason": rollout.stop_reason,
            "started": rollout.started,
            "examples": counts["examples"],
            "skipped": counts[SKIPPED_FIELD],
            "answered": counts[ANSWERED_FIELD],
            "agreement": compute_agreement(counts, "classes"),
            "decision_agreement": compute_agreement(counts, "decisions"),
            "labels": totals.label_count,
            "unlearned": totals.unlearned_count,
            "unlearned_reason": totals.unlearned_reason,
            "left_behind": self._store.count_unmirrored_examples(
                catalog, catalog.get_version(rollout.version)
            ),
            "regression": describe_regression(counts, totals),
            "log_loss_difference": totals.compute_loss_difference(),
            "active": describe_version("active", catalog.history[-1], totals.active_loss),
            "candidate": describe_version("candidate", rollout.version, totals.candidate_loss),
        }


def _copy_pin_lineage(version: ModelVersion, source: ModelVersion) -> ModelVersion:
    provenance = version.provenance.replace(pin_lineage=source.pin_lineage)
    return version.model_copy(update={"provenance": provenance})


def _require_rollout(catalog: VersionCatalog) -> Rollout:
    catalog.check_exists()
    if catalog.rollout is None:
        raise NotFoundError(f"the model {catalog.name!r} has no rollout", "rollout")
    return catalog.rollout
