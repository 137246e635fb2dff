"""Named models and their versions in Redis. Every call blocks, and is thread-safe."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

import msgspec
from pydantic import SecretStr

from fuzzyserve.errors import (
    CorruptVersionError,
    ServiceError,
    UnavailableError,
    WriteConflictError,
)
from fuzzyserve.settings import Settings
from fuzzyserve.store import garbage, model_state
from fuzzyserve.store.catalog import (
    Checkpoint,
    ModelVersion,
    Provenance,
    RetentionPolicy,
    VersionCatalog,
)
from fuzzyserve.store.commit_log import CommitLog
from fuzzyserve.store.connection import RedisClient, check_server
from fuzzyserve.store.coordination import (
    CheckpointSchedule,
    PauseFlags,
    WorkerRegistry,
    WriterLock,
)
from fuzzyserve.store.decisions import DecisionStore
from fuzzyserve.store.drift import DriftStore
from fuzzyserve.store.format_guard import FormatGuard
from fuzzyserve.store.head import HEAD_FIELDS, TableHead, generate_commit_id, parse_head
from fuzzyserve.store.idempotency import IdempotencyRecord, IdempotencyStore, pack_records
from fuzzyserve.store.keys import (
    EVENTS_CHANNEL,
    LEGACY_GARBAGE_KEY,
    ModelKeys,
    TableKeys,
)
from fuzzyserve.store.lua import load_script
from fuzzyserve.store.model_state import ModelState
from fuzzyserve.store.policies import MAX_POLICY_HISTORY, PolicyStore
from fuzzyserve.store.registry import ModelRegistry
from fuzzyserve.store.rollouts import RolloutStore
from fuzzyserve.store.scores import ScoreStore
from fuzzyserve.store.tables import LoadedModel, TableReader, TableWriter
from fuzzyserve.store.update_stream import UpdateStreams
from ruleengine.core.changes import Change
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model, OnlineModel, count_pinned_rules
from ruleengine.core.persistence import build_model

logger = logging.getLogger(__name__)

_REPLACE_CATALOG_SCRIPT = load_script(
    "replace_catalog", EVENTS_CHANNEL=EVENTS_CHANNEL, MAX_POLICY_HISTORY=MAX_POLICY_HISTORY
)


class Precondition(NamedTuple):
    """A field of a head that must still have this value, where 0 also matches a missing field."""

    head_key: str
    field: str
    expected_value: int | str


class RestoredState(NamedTuple):
    """What Redis must regain together with an active version that is restored from memory."""

    activation_time: int
    idempotency_records: Sequence[IdempotencyRecord] = ()
    last_entry_id: str = ""  # of the update stream


class StagedTable(NamedTuple):
    """A table that is written and verified, and that no catalog references yet."""

    keys: TableKeys
    head: TableHead
    kind: str
    size_stats: dict[str, int]

    def create_version(
        self,
        number: int,
        provenance: Provenance,
        checkpoint: Checkpoint | None = None,
        restored_lineage: str | None = None,
    ) -> ModelVersion:
        return ModelVersion(
            number=number,
            uid=self.keys.uid,
            buckets=self.keys.initial_bucket_count,
            kind=self.kind,
            sizes=self.size_stats,
            created=datetime.now(UTC).replace(microsecond=0),
            checkpoint=checkpoint,
            restores=restored_lineage,
            provenance=provenance,
        )


class ModelSnapshot(NamedTuple):
    """A model's content at one moment."""

    changes: Iterator[Change]
    kind: str
    size_stats: dict[str, int]
    base_head: TableHead

    @classmethod
    def from_model(cls, model: OnlineModel, base_head: TableHead | None = None) -> ModelSnapshot:
        """`base_head` is the head of the table that the model comes from, if any."""
        if base_head is None:
            base_head = TableHead(0, 0, 0, generate_commit_id(0), edits=count_pinned_rules(model))
        return cls(model.iter_changes(), model.manifest.kind, model.get_size_stats(), base_head)


class ModelStore:
    def __init__(self, settings: Settings) -> None:
        if settings.redis_url is None:
            raise ValueError("the store needs a Redis URL")
        self._client = client = RedisClient(
            settings.redis_url.get_secret_value(),
            _reveal_secret(settings.redis_password),
            _reveal_secret(settings.redis_sentinel_password),
            settings.redis_replicas,
        )
        self.retention = RetentionPolicy(
            settings.keep_versions,
            settings.keep_checkpoints,
            timedelta(days=settings.keep_learned_days),
            self._has_learned_examples,
        )
        self.format_guard = FormatGuard(client)
        self.commit_log = CommitLog(client, self.format_guard, settings.max_feed_bytes)
        self.decisions = DecisionStore(client, settings.max_record_bytes, settings.keep_record_days)
        self.policies = PolicyStore(client)
        self.rollouts = RolloutStore(client)
        self.scores = ScoreStore(client)
        self.drift = DriftStore(client, settings.drift_window_rows)
        self.registry = ModelRegistry(client)
        self.workers = WorkerRegistry(client)
        self.writer_lock = WriterLock(client)
        self.idempotency = IdempotencyStore(client)
        self.update_streams = UpdateStreams(client)
        self.checkpoint_schedule = CheckpointSchedule(client)
        self.pause_flags = PauseFlags(client, self.format_guard)

    def close(self) -> None:
        self._client.close()

    def check_redis(self) -> None:
        """Raise unless Redis is reachable and has a supported version, policy and format."""
        check_server(self._client)
        self.format_guard.refresh_version()

    def get_outage_message(self) -> str | None:
        """Return why Redis does not accept writes for some model, or `None`. It does not block."""
        return self._client.monitor.get_error_message()

    def get_catalog(self, name: str, *, replicated: bool = True) -> VersionCatalog:
        """Return a model's catalog, which is empty if there is no such model.

        Unless `replicated`, the call also works when no replica answers, but a failover may undo
        its result. Nothing may then be acknowledged because of it, not even by a 404.
        """
        return _parse_catalog(name, self._read_catalog_json(name, replicated))

    def _read_catalog_json(self, name: str, replicated: bool) -> bytes:
        (text,) = self._client.read([("GET", ModelKeys(name).catalog)], lambda _: replicated)
        return text or b""

    def get_head(self, keys: TableKeys) -> TableHead:
        return parse_head(keys, self._client.execute("HMGET", keys.head, *HEAD_FIELDS))

    def count_unmirrored_examples(self, catalog: VersionCatalog, version: ModelVersion) -> int:
        """Return the examples that the active version has learned, and `version` has not."""
        head = self.get_head(catalog.get_table_keys(version))
        active_head = self.get_head(catalog.get_table_keys(catalog.get_version(None)))
        return active_head.learned - head.count_mirrored_examples(catalog.active_uid)

    def _has_learned_examples(self, keys: TableKeys) -> bool:
        return self._client.execute("HGET", keys.head, "learned") not in (None, b"0")

    def has_table(self, keys: TableKeys) -> bool:
        return bool(self._client.execute("HEXISTS", keys.head, "commit"))

    def get_size_stats(self, keys: TableKeys) -> dict[str, int]:
        """Return the size statistics that learning has changed."""
        text = self._client.execute("HGET", keys.head, "sizes") or b"{}"
        return msgspec.json.decode(text, type=dict[str, int])

    def get_manifest(self, keys: TableKeys) -> Manifest:
        return TableReader(self._client, keys).read_manifest()

    def read_model(self, keys: TableKeys) -> Model:
        """Read a version's model, and verify its checksum."""
        return build_model(self._read_table(keys, TableReader.read_changes))

    def load_online_model(self, keys: TableKeys) -> LoadedModel:
        """Read and verify a version's model, and prepare it for online learning."""
        return self._read_table(keys, TableReader.load_online_model)

    def _read_table[Result](self, keys: TableKeys, read: Callable[[TableReader], Result]) -> Result:
        with suppress(CorruptVersionError):  # a failover may have undone a commit during the read
            return read(TableReader(self._client, keys))
        self.get_catalog(keys.name)  # fails on a former primary, which may lack the table
        return read(TableReader(self._client, keys))

    @contextmanager
    def stage_table(self, name: str, snapshot: ModelSnapshot) -> Iterator[StagedTable]:
        """Write and verify a table. It is deleted unless the block adds it to a catalog."""
        self.check_redis()
        self.format_guard.prepare_write()
        writer = TableWriter(name, snapshot.changes, snapshot.base_head)
        keys = writer.keys
        head = writer.head
        is_complete = False
        renew_lease = partial(garbage.renew_table_lease, self._client, keys)
        try:
            garbage.acquire_table_lease(self._client, keys)
            self.registry.register_name(name)
            writer.write_table(self._client, renew_lease)
            del writer
            for _ in TableReader(self._client, keys).iter_entries():
                renew_lease()
            is_complete = True
            yield StagedTable(keys, head, snapshot.kind, snapshot.size_stats)
        except BaseException:
            with suppress(ServiceError):  # if Redis is unreachable, the lease expires
                garbage.release_table_lease(self._client, keys, maybe_published=is_complete)
                self.collect_garbage(name)
            raise

    def add_version(
        self,
        staged: StagedTable,
        *,
        activate: bool,
        prepare: Callable[[VersionCatalog], None] = lambda _: None,
        checkpoint: Checkpoint | None = None,
        precondition: Precondition | None = None,
        provenance: Provenance | None = None,
    ) -> tuple[ModelVersion, list[int]]:
        """Make a staged table the next version. `prepare` may raise, or edit the catalog first.

        Returns that version, and the numbers of those that were pruned for it.
        """

        def append_version(catalog: VersionCatalog) -> None:
            prepare(catalog)
            version = staged.create_version(
                catalog.last_number + 1, provenance or Provenance(), checkpoint
            )
            catalog.add_version(version, activate, self.retention)

        catalog = self.update_catalog(staged.keys.name, append_version, staged.keys, precondition)
        return catalog.versions[-1], catalog.pruned_numbers

    def update_catalog(
        self,
        name: str,
        edit_catalog: Callable[[VersionCatalog], RestoredState | None],
        staged_keys: TableKeys | None = None,
        precondition: Precondition | None = None,
    ) -> VersionCatalog:
        """Apply `edit_catalog` atomically. The tables that it drops become garbage."""
        keys = ModelKeys(name)
        key_names = [keys.catalog, keys.garbage, *keys.persistent_keys]
        key_names += [precondition.head_key] if precondition else []
        staged_names = (str(staged_keys), str(staged_keys.original)) if staged_keys else ("", "")
        while True:
            old_json = self._read_catalog_json(name, replicated=True)
            catalog = _parse_catalog(name, old_json)
            old_tables = catalog.get_referenced_tables()
            old_uid = catalog.active_uid
            old_rollout_id = catalog.rollout_id
            old_numbers = {version.number for version in catalog.versions}
            if not old_json:  # recorded decisions name versions, so their numbers are never reused
                catalog.last_number = self.registry.get_deleted_last_number(name)
            restored = edit_catalog(catalog)
            self.format_guard.prepare_write()
            if not catalog.versions:
                self.registry.record_deletion(name, catalog.activation_time, catalog.last_number)
            elif restored:
                # Not the current time, which would hide a later version that is also lost.
                catalog.activation_time = max(catalog.activation_time, restored.activation_time)
            elif catalog.active_uid != old_uid:
                catalog.activation_time = self._compute_activation_time(catalog)
            _, records, last_entry_id = restored or RestoredState(0)
            result = self._client.write_script(
                _REPLACE_CATALOG_SCRIPT,
                key_names,
                *(name, old_json, catalog.model_dump_json() if catalog.versions else ""),
                *(*staged_names, *(precondition[1:] if precondition else ("", ""))),
                *(pack_records(records), last_entry_id),
                msgspec.json.encode(old_numbers - {version.number for version in catalog.versions}),
                _encode_new_policy(catalog),
                int(catalog.rollout_id != old_rollout_id or not catalog.running_rollout),
                int(catalog.rollout_id != old_rollout_id),
                *map(str, old_tables - catalog.get_referenced_tables()),
            )
            if result == b"conflict":
                raise WriteConflictError
            if result == b"done":
                for number in catalog.pruned_numbers:
                    logger.info("Pruned version %d of %r", number, name)
                return catalog
            if result == b"expired":
                raise UnavailableError(garbage.LEASE_EXPIRED_MESSAGE)

    def _compute_activation_time(self, catalog: VersionCatalog) -> int:
        """Return the current time, or a later one if another worker's clock was ahead."""
        previous_time = catalog.activation_time or self.registry.get_deleted_activation_time(
            catalog.name
        )
        return max(time.time_ns() // 1_000_000, (previous_time or 0) + 1)

    def is_deleted(self, name: str, activation_time: int) -> bool:
        """Return whether the model may have been deleted since it had `activation_time`."""
        deleted_time = self.registry.get_deleted_activation_time(name)
        if deleted_time is None:  # a worker of an earlier release records no deletion
            return not activation_time and self.format_guard.is_earlier_format()
        return deleted_time >= activation_time

    def collect_garbage(self, name: str) -> None:
        garbage.delete_expired_tables(self._client, ModelKeys(name).garbage)
        self.registry.unregister_if_unused(name)

    def collect_legacy_garbage(self) -> None:
        garbage.delete_expired_tables(self._client, LEGACY_GARBAGE_KEY)

    def read_model_states(self, known_uids: Mapping[str, str]) -> dict[str, ModelState]:
        return model_state.read_model_states(self._client, known_uids)

    def watch_events(
        self, get_interval: Callable[[bool], float], on_commit: Callable[[str], None]
    ) -> Iterator[str | None]:
        return model_state.watch_events(self._client, get_interval, on_commit)


def _encode_new_policy(catalog: VersionCatalog) -> bytes:
    policy = (catalog.policy_revision, str(catalog.policy_time), catalog.new_policy)
    return msgspec.json.encode(() if catalog.new_policy is None else policy)


def _reveal_secret(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


def _parse_catalog(name: str, text: bytes) -> VersionCatalog:
    return VersionCatalog.model_validate_json(text) if text else VersionCatalog(name=name)
