"""Writes a whole table to Redis, and reads one while it may be learning."""

import dataclasses
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from msgspec.structs import asdict, replace

from fuzzyserve.store import buckets
from fuzzyserve.store.change_feed import FeedBuffer
from fuzzyserve.store.checksums import aggregate_digests, compute_digest
from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.head import HEAD_FIELDS, TableHead, make_corruption_error, parse_head
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.lua import load_script
from fuzzyserve.store.table_update import PENDING_FIELDS, TableUpdate
from ruleengine.core.changes import Change, parse_manifest
from ruleengine.core.manifest import Manifest
from ruleengine.core.manifest_patch import ManifestPatch, apply_manifest_patch
from ruleengine.core.model import OnlineModel
from ruleengine.core.persistence import build_model

_FEED_POLL_INTERVAL_SECONDS = 0.1
_PATCH_SCAN_COUNT = 2000

_WRITE_HEAD_SCRIPT = load_script("write_head")


class LoadedModel(NamedTuple):
    model: OnlineModel
    head: TableHead


class TableWriter:
    """A model's entries, ready to write. The table's head continues from `base_head`."""

    def __init__(self, name: str, changes: Iterator[Change], base_head: TableHead) -> None:
        merged_change = Change.concatenate_changes(list(changes))
        if merged_change.manifest is None:
            raise ValueError("a model's changes must hold its manifest")
        self._manifest_json = merged_change.manifest.model_dump_json()
        self._entries = merged_change
        entry_count, checksum = aggregate_digests(
            [compute_digest(merged_change)], assume_unique=True
        )
        self.keys = TableKeys(name, secrets.token_hex(8), buckets.compute_bucket_count(entry_count))
        self.head = replace(
            base_head,
            entries=entry_count,
            checksum=checksum,
            splits=0,
            manifest_format=merged_change.manifest.format,
            pending_chunks=0,
        )

    def write_table(self, client: RedisClient, renew_lease: Callable[[], None]) -> None:
        for batch in buckets.iter_entry_batches(self._entries, self.keys, 0):
            renew_lease()
            buckets.write_entries(client, self.keys, batch)
        fields = asdict(self.head) | {"manifest": self._manifest_json}
        arguments = (item for field in fields.items() for item in field)
        client.write_script(_WRITE_HEAD_SCRIPT, [self.keys.head], *arguments)


class TableReader:
    """Reading a table is not atomic, so the commits made since the start are applied on top."""

    def __init__(self, client: RedisClient, keys: TableKeys) -> None:
        self._manifest_json, pending_change, pending_patch, *values = client.execute(
            "HMGET", keys.head, "manifest", *PENDING_FIELDS, *HEAD_FIELDS
        )
        if self._manifest_json is None:
            raise make_corruption_error(keys)
        self._client = client
        self._keys = keys
        self._start_head = parse_head(keys, values)
        self._feed_buffer = FeedBuffer(client, keys, self._start_head)
        self._pending_updates = (
            [TableUpdate.from_bytes(pending_change, pending_patch)] if pending_change else []
        )

    def iter_entries(self) -> Iterator[Change]:
        """Yield changes without manifests, then raise unless they match the count and checksum."""
        digests = []
        for change in self._iter_unverified_entries():
            digests.append(compute_digest(change))
            yield change
        head = self._feed_buffer.head
        is_unique = self._start_head == head and not self._pending_updates
        if aggregate_digests(digests, assume_unique=is_unique) != (head.entries, head.checksum):
            raise make_corruption_error(self._keys)

    def _iter_unverified_entries(self) -> Iterator[Change]:
        start = 0
        while start < (stop := self._keys.initial_bucket_count + self._feed_buffer.head.splits):
            read_count, change = buckets.read_buckets(self._client, self._keys, range(start, stop))
            start += read_count
            self._feed_buffer.fetch_commits()
            yield change
        for update in self._list_later_updates():
            yield dataclasses.replace(update.change, manifest=None)

    def _list_later_updates(self) -> list[TableUpdate]:
        return self._pending_updates + [commit.update for commit in self._feed_buffer.commits]

    def _scan_patch(self) -> ManifestPatch:
        patch: ManifestPatch = {}
        cursor = None
        while cursor != b"0":
            cursor, items = self._client.execute(
                "HSCAN", self._keys.manifest_patch, cursor or 0, "COUNT", _PATCH_SCAN_COUNT
            )
            texts = list(map(bytes.decode, items))
            patch.update(zip(texts[::2], texts[1::2], strict=True))
            self._feed_buffer.fetch_commits()
        return patch

    def _build_manifest(self, patch: ManifestPatch) -> Manifest:
        """Return the manifest at the buffered head, given the result of an earlier scan."""
        manifest = None
        for update in self._list_later_updates():
            manifest = update.change.manifest or manifest
            patch |= update.patch
        return apply_manifest_patch(manifest or parse_manifest(self._manifest_json), patch)

    def read_manifest(self) -> Manifest:
        return self._build_manifest(self._scan_patch())

    def read_changes(self) -> list[Change]:
        patch = self._scan_patch()
        entries = list(self.iter_entries())
        changes = [Change(self._build_manifest(patch)), *entries]
        self._feed_buffer.commits.clear()
        return changes

    def load_online_model(self) -> LoadedModel:
        """Build the online model, and apply the commits that arrive while it is indexed."""
        changes = self.read_changes()
        feed_buffer = self._feed_buffer
        with ThreadPoolExecutor(1) as executor:
            build_future = executor.submit(
                lambda: build_model(_iter_and_clear(changes)).to_online_model()
            )
            while not wait([build_future], _FEED_POLL_INTERVAL_SECONDS).done:
                feed_buffer.fetch_commits()
        model = build_future.result()
        while feed_buffer.commits:
            model.prepare_change(feed_buffer.commits.pop(0).update.to_change(model.manifest))()
            feed_buffer.fetch_commits()
        return LoadedModel(model, feed_buffer.head)


def _iter_and_clear(changes: list[Change]) -> Iterator[Change]:
    """Drop the list's references, so that the builder can free each change after use."""
    yield from changes
    changes.clear()
