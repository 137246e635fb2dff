"""Loads original uploads, to score feedback with and to serve while learning does worse."""

import logging
from functools import lru_cache, partial

from fuzzyserve.errors import CorruptVersionError
from fuzzyserve.store.catalog import ModelVersion, VersionCatalog
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.repository import ModelStore
from ruleengine.core.model import OnlineModel, count_pinned_rules, require_editable
from ruleengine.utils.errors import InputError

logger = logging.getLogger(__name__)

_MAX_CACHED_VERSIONS = 2  # besides its own


class OriginalModels:
    """Caches the originals of one model's versions. Not thread-safe.

    An original is `None` if it is not stored, as for a version that learned under release 0.3.0.
    """

    def __init__(
        self,
        store: ModelStore,
        catalog: VersionCatalog,
        version: ModelVersion,
        live_model: OnlineModel,
    ) -> None:
        """`live_model` is `version` with what it has learned."""
        self._store = store
        self._live_model = live_model
        self._own_tables = _get_tables(catalog, version)
        self._own_original: tuple[int, OnlineModel | None] | None = None
        # Caching a bound method would form a reference cycle.
        self._load_cached = lru_cache(_MAX_CACHED_VERSIONS)(partial(_load_original, store))

    def get_own_original(self, edit_count: int) -> OnlineModel | None:
        """Return `live_model`'s original, with the rules pinned after `edit_count`."""
        if self._own_original is None or self._own_original[0] != edit_count:
            model = _load_original(self._store, *self._own_tables)
            self._own_original = edit_count, model and self._add_pinned_rules(model)
        return self._own_original[1]

    def get_original(self, catalog: VersionCatalog, version: ModelVersion) -> OnlineModel | None:
        return self._load_cached(*_get_tables(catalog, version))

    def _add_pinned_rules(self, model: OnlineModel) -> OnlineModel | None:
        if count_pinned_rules(self._live_model):
            try:
                change = require_editable(self._live_model).migrate_pinned_rules(model)
            except InputError:  # such as a rule for a class that was learned later
                logger.warning("A pinned rule does not fit the original upload, so that is unused")
                return None
            model.prepare_change(change)()
        return model


def _load_original(
    store: ModelStore, original_keys: TableKeys, keys: TableKeys
) -> OnlineModel | None:
    try:
        if store.has_table(original_keys):
            return store.load_online_model(original_keys).model
        # A table is copied only at its first commit.
        if store.get_head(keys).revision == 0:
            model, head = store.load_online_model(keys)
            return model if head.revision == 0 else None
    except CorruptVersionError as error:
        logger.warning("Could not load an original upload: %s", error)
    return None


def _get_tables(catalog: VersionCatalog, version: ModelVersion) -> tuple[TableKeys, TableKeys]:
    return catalog.get_original_keys(version), catalog.get_table_keys(version)
