"""The entries of an additive model in memory, with the layout that indexes them."""

import copy
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from ruleengine.additive.entries import (
    CONTRIBUTION_COLUMNS,
    EntrySet,
    count_columns,
    find_entries,
    pad_columns,
)
from ruleengine.additive.kernels.layout import SUPPORT
from ruleengine.additive.layout import AdditiveLayout, build_layout, count_spare_terms
from ruleengine.additive.settings import AdditiveSettings
from ruleengine.core.changes import INCOMPATIBLE_CHANGE_MESSAGE
from ruleengine.core.manifest import Manifest
from ruleengine.utils.errors import InputError, ModelFormatError
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array


class AdditiveState:
    """The entries of a model under one manifest. Call `refresh_entries` after any write."""

    def __init__(
        self,
        manifest: Manifest,
        settings: AdditiveSettings,
        layout: AdditiveLayout,
        values: Float64Array,
    ) -> None:
        self.manifest = manifest
        self.settings = settings
        self.layout = layout
        self.values = values  # (entry_count, column_count)
        self.is_binary = len(manifest.classes) == 2
        width = 1 if self.is_binary else len(manifest.classes)
        self.contributions = np.empty((len(values), width))  # as in `AdditivePredictArgs`
        self.has_support = np.empty(len(values), np.bool_)
        self.unused_categories: dict[int, BoolArray] = {}  # the cache of `category_usage`
        self.refresh_entries(slice(None))

    def refresh_entries(self, entries: Int64Array | slice) -> None:
        """Derive `contributions` and `has_support` from `values`."""
        self.has_support[entries] = self.values[entries, SUPPORT] != 0
        contributions = self.values[entries, CONTRIBUTION_COLUMNS]
        self.contributions[entries] = np.diff(contributions) if self.is_binary else contributions

    def get_stored_entries(self) -> EntrySet:
        entries = np.flatnonzero(self.values.any(axis=1))
        return EntrySet(self.layout.tables.keys[entries], self.values[entries])

    def extend_to(self, manifest: Manifest) -> AdditiveState:
        """Return the state for an extension of the manifest. It shares the entries if they fit."""
        settings = self.settings
        if manifest.settings != self.manifest.settings:
            settings = AdditiveSettings.from_manifest(manifest)
            if (settings.tables, settings.constraints) != (
                self.settings.tables,
                self.settings.constraints,
            ):
                raise InputError(INCOMPATIBLE_CHANGE_MESSAGE)
        has_same_classes = len(manifest.classes) == len(self.manifest.classes)
        if has_same_classes and self.layout.has_capacity(manifest.features):
            state = copy.copy(self)
            state.manifest, state.settings = manifest, settings
            if _list_category_tables(manifest) != _list_category_tables(self.manifest):
                state.layout = self.layout.with_features(manifest.features)
            return state
        entries = self.get_stored_entries()
        if spare_counts := count_spare_terms(manifest.features, settings.constraints):
            with suppress(InputError):  # the model may still fit the size limit without them
                return build_state(manifest, settings, entries, spare_counts)
        return build_state(manifest, settings, entries)


def _list_category_tables(manifest: Manifest) -> list[object]:
    return [feature.table for feature in manifest.features if feature.type == "categorical"]


def build_state(
    manifest: Manifest,
    settings: AdditiveSettings,
    entries: EntrySet,
    spare_counts: Mapping[int, int] = {},
) -> AdditiveState:
    class_count = len(manifest.classes)
    entries = entries.apply_deletions()
    layout = build_layout(
        manifest.features,
        settings.tables,
        settings.constraints,
        class_count,
        entries.keys,
        spare_counts,
    )
    values = np.zeros((layout.entry_count, count_columns(class_count)))
    values[_require_entries(layout, entries.keys)] = pad_columns(entries.values, class_count)
    return AdditiveState(manifest, settings, layout, values)


def _require_entries(layout: AdditiveLayout, keys: Int64Array) -> Int64Array:
    entries = find_entries(layout, keys)
    if (entries < 0).any():
        raise ModelFormatError("a code is not that of a rule in any of the model's tables")
    return entries
