"""Lists the models and their versions. It reads only Redis, so all replicas agree."""

from contextlib import suppress
from typing import Any

from fuzzyserve.admin.rollouts import summarize_rollout
from fuzzyserve.errors import CorruptVersionError
from fuzzyserve.store.catalog import ModelVersion, VersionCatalog
from fuzzyserve.store.head import TableHead
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.scores import VersionScores


def list_models(store: ModelStore) -> list[dict[str, Any]]:
    catalogs = (store.get_catalog(name, replicated=False) for name in store.registry.list_names())
    return [_describe_model(store, catalog) for catalog in catalogs if catalog.versions]


def _describe_model(store: ModelStore, catalog: VersionCatalog) -> dict[str, Any]:
    scores = store.scores.read_scores(catalog.name)
    versions = [
        _describe_version(store, catalog, version)
        | {"served": _describe_scores(scores.get(version.number))}
        for version in catalog.versions
    ]
    active = next((version for version in versions if version["active"]), {})
    active_fields = {key: active.get(key) for key in ("version", "revision", "learned", "accuracy")}
    previous = catalog.history[-2] if len(catalog.history) > 1 else None
    is_learning = not store.pause_flags.is_paused(catalog.name)
    return {
        "name": catalog.name,
        **active_fields,
        "learning": is_learning,
        "policy_revision": catalog.policy_revision if catalog.has_policy else None,
        "serving_original": active.get("serving_original", False),
        "previous": previous,
        "rollout": catalog.rollout and summarize_rollout(catalog.rollout),
        "versions": versions,
    }


def _describe_scores(scores: VersionScores | None) -> dict[str, Any] | None:
    if scores is None:
        return None
    return {
        **(scores.served.summarize_scores() or {}),
        "original": scores.original.summarize_scores(),
    }


def _describe_version(
    store: ModelStore, catalog: VersionCatalog, version: ModelVersion
) -> dict[str, Any]:
    keys = catalog.get_table_keys(version)
    head = TableHead(0, 0, 0, "")
    with suppress(CorruptVersionError):
        head = store.get_head(keys)
    return {
        "version": version.number,
        "active": version == catalog.active_version,
        "revision": head.revision,
        "kind": version.kind,
        "note": version.provenance.note,
        "created": version.created,
        "last_active": None if version == catalog.active_version else version.last_active,
        "checkpoint": version.checkpoint,
        "learned": head.learned,
        "accuracy": head.accuracy,
        "accuracy_window": len(head.recent),
        "serving_original": bool(head.serves_original),
        **version.sizes,
        **store.get_size_stats(keys),
    }
