"""Appends and reads commits, which are the only way in which a stored table changes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from fuzzyserve.errors import ContentTooLargeError, ServiceError, WriteConflictError
from fuzzyserve.store import buckets, change_feed, idempotency, update_stream
from fuzzyserve.store.checksums import aggregate_digests, compute_digest
from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.coordination import Lease
from fuzzyserve.store.decisions import FEEDBACK_SEPARATOR, format_decision_keys
from fuzzyserve.store.format_guard import FormatGuard
from fuzzyserve.store.head import GuardState, TableHead, generate_commit_id
from fuzzyserve.store.idempotency import IdempotencyRecord
from fuzzyserve.store.keys import COMMITS_CHANNEL, ModelKeys, TableKeys
from fuzzyserve.store.lua import load_script, set_oom_flag
from fuzzyserve.store.originals import copy_original_table
from fuzzyserve.store.rollouts import BacklogProgress, MirroredUpdate
from fuzzyserve.store.scores import VersionScores
from fuzzyserve.store.table_update import TableUpdate, apply_pending_update
from ruleengine.core.changes import Change
from ruleengine.core.model import OnlineModel
from ruleengine.utils.typing import BoolArray

MAX_COMMIT_BYTES = 64 << 20
ACCURACY_WINDOW_SIZE = 1000

_MAX_INLINE_CHUNKS = 4  # a larger update is applied after its commit, so as not to block Redis

_COMMIT_SCRIPT = load_script("commit", COMMITS_CHANNEL=COMMITS_CHANNEL)
_SET_SIZE_STATS_SCRIPT = load_script("set_size_stats")


class FeedbackWrites(NamedTuple):
    """The first three fields have one item for each label."""

    identifiers: Sequence[str] = ()
    record_sizes: Sequence[int] = ()  # as they were read; a record with feedback is longer
    feedback_texts: Sequence[bytes] = ()
    scores: Mapping[int, VersionScores] = {}  # the new totals, by version number
    guard: GuardState | None = None

    def encode_arguments(self) -> tuple[bytes, bytes]:
        suffixes = [(FEEDBACK_SEPARATOR + text).decode() for text in self.feedback_texts]
        encode = msgspec.json.encode
        return (
            encode(list(zip(self.record_sizes, suffixes, strict=True))),
            encode({number: encode(totals).decode() for number, totals in self.scores.items()}),
        )


class PendingCommit(NamedTuple):
    """A change, and the data that must be stored atomically with it."""

    change: Change
    is_correct: BoolArray | None = None  # as in `UpdateResult`; `None` for rule edits
    idempotency_records: Sequence[IdempotencyRecord] = ()
    acknowledgement: update_stream.Acknowledgement = update_stream.Acknowledgement()
    allow_oom: bool = False  # whether to commit even if Redis is at its memory limit
    feedback: FeedbackWrites = FeedbackWrites()
    mirrored_update: MirroredUpdate | None = None  # for the backlog, if a rollout is running
    backlog_progress: BacklogProgress | None = None  # if the change comes from the backlog

    def encode_rollout_arguments(self, rollout_id: str) -> tuple[str | bytes, ...]:
        update, progress = self.mirrored_update, self.backlog_progress
        return (
            rollout_id,
            msgspec.msgpack.encode(update) if rollout_id and update and not progress else b"",
            *(progress.encode_arguments() if progress else ("", "")),
        )


class CommitLog:
    def __init__(self, client: RedisClient, format_guard: FormatGuard, max_feed_bytes: int) -> None:
        self._client = client
        self._format_guard = format_guard
        self._max_feed_bytes = max_feed_bytes

    def read_commits(
        self, keys: TableKeys, after: TableHead, is_replicated: bool
    ) -> tuple[TableHead, list[change_feed.FeedCommit]]:
        """Return only what a failover cannot undo. `is_replicated` says that `after` is such."""
        replication: change_feed.ReplicationWait = "commits" if is_replicated else "always"
        return change_feed.read_feed(self._client, keys, after, replication)

    def has_ancestor(self, keys: TableKeys, latest_head: TableHead, ancestor: TableHead) -> bool:
        return change_feed.has_ancestor(self._client, keys, latest_head, ancestor)

    def append_commit(
        self,
        lease: Lease,
        keys: TableKeys,
        model: OnlineModel,
        head: TableHead,
        pending_commit: PendingCommit,
    ) -> TableHead:
        """Store and replicate a change to `model`, which is at `head`, and return the new head.

        Raises `WriteConflictError` if the table, the active version, the rollout or an idempotency
        record has changed.
        """
        client = self._client
        change = pending_commit.change
        entry_bytes = buckets.compute_mean_entry_bytes(change)
        if entry_bytes * len(change.codes) + len(change.deleted_codes.data) > MAX_COMMIT_BYTES:
            raise ContentTooLargeError(
                f"the update changes over {MAX_COMMIT_BYTES >> 20} MiB of the model; split it"
            )
        self._format_guard.prepare_write()
        head = apply_pending_update(client, keys, head)
        new_head = _compute_next_head(head, lease, model, pending_commit)
        # A backlog in the update stream may be what fills Redis, and only commits can clear it.
        allow_oom = pending_commit.allow_oom or bool(pending_commit.acknowledgement.entry_ids)
        if head.revision == 0:
            copy_original_table(client, keys, head, model.manifest, allow_oom)
        if len(change.codes):
            # Up to twice the target load is left to `Replica.split_buckets_in_background`.
            head = buckets.split_buckets(client, keys, head, new_head.entries // 2)
        fields = {}
        update = TableUpdate(change, {})
        if change.manifest and head.manifest_format == change.manifest.format:
            update = TableUpdate.from_change(change, model.manifest)
        elif change.manifest:  # the stored one was migrated on loading, so no patch fits it
            fields["manifest"] = change.manifest.model_dump_json()
            new_head = replace(new_head, manifest_format=change.manifest.format)
        chunk_count = update.count_chunks()
        if is_deferred := chunk_count > _MAX_INLINE_CHUNKS:
            apply_args = buckets.ApplyArgs([], update.change.to_bytes(), b"")
        else:
            apply_args = buckets.build_apply_args(update.change, keys, head.splits)
        new_head = replace(new_head, splits=head.splits, pending_chunks=is_deferred * chunk_count)
        model_keys = ModelKeys(keys.name)
        key_names = (
            *(model_keys.catalog, keys.head, keys.feed, keys.manifest_patch),
            *model_keys.persistent_keys,
            *format_decision_keys(keys.name, pending_commit.feedback.identifiers),
            *apply_args.bucket_keys,
        )
        arguments = (
            *(keys.name, lease.active_uid, head.commit, head.splits),
            *(new_head.commit, new_head.revision, self._max_feed_bytes),
            idempotency.pack_records(pending_commit.idempotency_records),
            msgspec.json.encode(pending_commit.acknowledgement),
            *(int(pending_commit.is_correct is not None), change.monitor_update),
            *(int(is_deferred), msgspec.json.encode(update.patch), *apply_args[1:]),
            *pending_commit.feedback.encode_arguments(),
            f"{new_head.entries} {new_head.checksum}",
            *pending_commit.encode_rollout_arguments(lease.rollout_id),
            *(item for field in (asdict(new_head) | fields).items() for item in field),
        )
        if not client.write_script(set_oom_flag(_COMMIT_SCRIPT, allow_oom), key_names, *arguments):
            raise WriteConflictError
        with suppress(ServiceError):  # the commit stands, and the next writer resumes this
            new_head = apply_pending_update(client, keys, new_head, update)
        return new_head

    def split_buckets(self, keys: TableKeys, head: TableHead) -> TableHead:
        head = apply_pending_update(self._client, keys, head)
        return buckets.split_buckets(self._client, keys, head, head.entries)

    def save_size_stats(self, keys: TableKeys, head: TableHead, size_stats: dict[str, int]) -> None:
        """Store the sizes for the listing. They are known only after the commit is applied."""
        with suppress(ServiceError):
            self._client.run_script(
                _SET_SIZE_STATS_SCRIPT, [keys.head], head.commit, msgspec.json.encode(size_stats)
            )


def _compute_next_head(
    head: TableHead, lease: Lease, model: OnlineModel, pending_commit: PendingCommit
) -> TableHead:
    change = pending_commit.change
    code_groups = [codes for codes in (change.deleted_codes, change.codes) if len(codes)]
    is_unique = len(code_groups) <= 1
    old_digests = [
        compute_digest(model.get_entries(codes)) for codes in code_groups or [change.codes]
    ]
    old_count, old_sum = aggregate_digests(old_digests, assume_unique=is_unique)
    new_count, new_sum = aggregate_digests([compute_digest(change)], assume_unique=is_unique)
    entry_ids = pending_commit.acknowledgement.entry_ids
    head = replace(
        head,
        entries=head.entries + new_count - old_count,
        checksum=(head.checksum + new_sum - old_sum) % 2**64,
        revision=head.revision + 1,
        commit=generate_commit_id(lease.timestamp_ms),
        inbox=entry_ids[-1] if entry_ids else head.inbox,
        **(pending_commit.feedback.guard or head.guard)._asdict(),
    )
    if (is_correct := pending_commit.is_correct) is None:
        return replace(head, edits=head.edits + 1)
    if pending_commit.backlog_progress:
        mirrored_count = head.count_mirrored_examples(lease.active_uid) + len(is_correct)
        head = replace(head, mirrored=mirrored_count, mirror_source=lease.active_uid)
    digits = (is_correct[-ACCURACY_WINDOW_SIZE:].view("u1") + ord("0")).tobytes().decode()
    recent = (head.recent + digits)[-ACCURACY_WINDOW_SIZE:]
    return replace(head, learned=head.learned + len(is_correct), recent=recent)
