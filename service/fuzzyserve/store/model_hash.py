"""Identifies a model by its content, at a cost that does not grow with its entries."""

import hashlib
from functools import cached_property

from fuzzyserve.store.checksums import aggregate_digests, compute_digest
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model


class _ManifestDigest:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    @cached_property
    def value(self) -> bytes:
        return hashlib.sha256(self.manifest.model_dump_json().encode()).digest()


class ModelContent:
    """One state of a model. Its hash is computed on first use."""

    def __init__(
        self,
        manifest: Manifest,
        entry_count: int,
        checksum: int,
        previous: ModelContent | None = None,
    ) -> None:
        self._manifest_digest: _ManifestDigest = (
            previous._manifest_digest
            if previous and previous._manifest_digest.manifest is manifest
            else _ManifestDigest(manifest)
        )
        self._table_summary = b"%d %d" % (entry_count, checksum)

    @classmethod
    def from_model(cls, model: Model) -> ModelContent:
        digests = [compute_digest(change) for change in model.iter_changes()]
        return cls(model.manifest, *aggregate_digests(digests, assume_unique=True))

    @cached_property
    def model_hash(self) -> str:
        return hashlib.sha256(self._manifest_digest.value + self._table_summary).hexdigest()
