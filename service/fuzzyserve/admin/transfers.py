"""Creates an inactive version that is adapted to a new domain. The call blocks."""

from contextlib import suppress

from fuzzyserve.codecs.labeled_json import LabeledExampleDecoder, normalize_ndjson
from fuzzyserve.concurrency import release_free_memory
from fuzzyserve.errors import UnavailableError
from fuzzyserve.store.catalog import Provenance, VersionCatalog
from fuzzyserve.store.repository import ModelSnapshot, ModelStore
from ruleengine.transfer.pipeline import TransferReport, transfer_model
from ruleengine.transfer.selection import get_transfer_adapter


def transfer_version(
    store: ModelStore, name: str, version_number: int | None, if_match: str | None, body: bytes
) -> tuple[int, int, list[int], TransferReport]:
    """Return the numbers of the new, the source and the pruned versions, and the report."""
    catalog = store.get_catalog(name)
    version = catalog.get_version(version_number)
    catalog.check_if_match(if_match)
    source = store.read_model(catalog.get_table_keys(version))
    get_transfer_adapter(source.manifest)  # rejects an unsupported kind before decoding
    decoder = LabeledExampleDecoder(source.manifest)
    examples, _ = decoder.decode_lines(normalize_ndjson(body), source.manifest)
    changes = list(source.iter_changes())
    del source
    model, report = transfer_model(changes, examples)

    def require_source(latest_catalog: VersionCatalog) -> None:
        latest_catalog.check_exists()
        latest_catalog.check_if_match(if_match)

    with store.stage_table(name, ModelSnapshot.from_model(model.to_online_model())) as staged:
        new_version, pruned = store.add_version(
            staged,
            activate=False,
            prepare=require_source,
            provenance=Provenance(note=f"transfer of version {version.number}"),
        )
    with suppress(UnavailableError):  # the version is already stored
        store.collect_garbage(name)
    release_free_memory()
    return new_version.number, version.number, pruned, report
