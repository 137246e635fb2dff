"""Changes how a served model learns. Every call blocks."""

from functools import partial
from typing import Literal, NamedTuple

from pydantic import JsonValue

from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.updates.writer import UpdateWriter
from ruleengine.core.changes import Change
from ruleengine.core.manifest import Manifest
from ruleengine.utils.errors import InputError

type ForgettingSetting = Literal["auto"] | float


class ModelConfiguration(NamedTuple):
    learning: bool
    forgetting: JsonValue
    version: int | None
    revision: int | None


def configure_model(
    store: ModelStore,
    writer: UpdateWriter,
    name: str,
    learning: bool | None,
    forgetting: ForgettingSetting | None,
    if_match: str | None,
) -> ModelConfiguration:
    """Apply the settings that are not `None`. `forgetting` is first, since it may be rejected."""

    def plan_change(value: ForgettingSetting, replica: Replica) -> Change:
        store.get_catalog(name).check_if_match(if_match)
        return Change(_replace_forgetting(replica.model.manifest, value))

    catalog = store.get_catalog(name)
    catalog.check_exists()
    catalog.check_if_match(if_match)
    if forgetting is not None:
        writer.commit_change(name, partial(plan_change, forgetting))
    if learning is not None:
        store.pause_flags.set_paused(name, not learning)
    catalog = store.get_catalog(name)
    is_learning = not store.pause_flags.is_paused(name)
    if catalog.active_version is None:
        return ModelConfiguration(is_learning, None, None, None)
    keys = catalog.get_table_keys(catalog.active_version)
    current_forgetting = _get_forgetting(store.get_manifest(keys))
    return ModelConfiguration(
        is_learning,
        current_forgetting,
        catalog.active_version.number,
        store.get_head(keys).revision,
    )


def _get_forgetting(manifest: Manifest) -> JsonValue:
    """Return `None` if the model never forgets. With fixed rules the stored value is ignored."""
    has_fixed_rules = manifest.training_info.get("weights") == "fixed-rules"
    return None if has_fixed_rules else manifest.settings.get("forgetting")


def _replace_forgetting(manifest: Manifest, forgetting: ForgettingSetting) -> Manifest:
    if _get_forgetting(manifest) is None:
        raise InputError("this kind of model has no forgetting setting", "forgetting")
    settings = manifest.settings | {"forgetting": forgetting}
    parameters = settings.get("parameters")
    if isinstance(parameters, dict) and "forgetting" in parameters:
        settings["parameters"] = parameters | {"forgetting": forgetting}
    return manifest.copy_with(settings=settings)
