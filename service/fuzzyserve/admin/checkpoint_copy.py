"""Preserves a checkpoint that is about to learn, as a copy under a new version number."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from fuzzyserve.errors import StorageFullError
from fuzzyserve.store.catalog import ModelVersion, VersionCatalog
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.repository import ModelSnapshot, ModelStore
from fuzzyserve.store.tables import LoadedModel


class CheckpointCopy(NamedTuple):
    keys: TableKeys | None = None  # `None` if there is no copy
    add_to_catalog: Callable[[VersionCatalog], None] = lambda _: None


@contextmanager
def stage_checkpoint_copy(
    store: ModelStore, name: str, version: ModelVersion, loaded: LoadedModel
) -> Iterator[CheckpointCopy]:
    def add_to_catalog(catalog: VersionCatalog) -> None:
        source = catalog.get_version(version.number)
        provenance = catalog.derive_provenance(source, staged.head.revision)
        copy = staged.create_version(catalog.last_number + 1, provenance, version.checkpoint)
        catalog.add_version(copy, False, store.retention)

    checkpoint_copy = CheckpointCopy()
    with ExitStack() as stack:
        if version.checkpoint:
            with suppress(StorageFullError):  # a switch must succeed even if Redis is full
                snapshot = ModelSnapshot.from_model(*loaded)
                staged = stack.enter_context(store.stage_table(name, snapshot))
                checkpoint_copy = CheckpointCopy(staged.keys, add_to_catalog)
        yield checkpoint_copy
