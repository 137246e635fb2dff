"""Compiles the kernels that are missing from the cache, beginning with those of served models."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from fuzzyserve.errors import ServiceError
from fuzzyserve.serving.compiler_pool import compile_in_background
from fuzzyserve.serving.warmup import list_prediction_tasks, load_cached_kernels
from fuzzyserve.store.repository import ModelStore
from ruleengine.utils.errors import InputError

logger = logging.getLogger(__name__)


@contextmanager
def compile_missing_kernels(store: ModelStore, demo_kinds: Sequence[str]) -> Iterator[None]:
    """Compile while the block runs. The workers load each kernel when they first need it."""
    tasks = load_cached_kernels()
    if not tasks:
        yield
        return
    logger.info(
        "Compiling the kernels, which only a first start does. The server is ready once it can "
        "classify with its models, and compiles the rest in the background."
    )
    kinds = {*demo_kinds, *_find_served_kinds(store)}
    with compile_in_background(tasks, list_prediction_tasks(kinds), logger.info):
        yield


def _find_served_kinds(store: ModelStore) -> set[str]:
    """Return the kinds of the active versions that can be read now."""
    kinds = set()
    with suppress(ServiceError, InputError):
        for name in store.registry.list_names():
            catalog = store.get_catalog(name, replicated=False)
            if catalog.active_version:
                kinds.add(store.get_manifest(catalog.get_table_keys(catalog.active_version)).kind)
    return kinds
