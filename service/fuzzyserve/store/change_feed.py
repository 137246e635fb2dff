"""Reads a version's change feed: a stream in which revision r has the id `r-0`."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from fuzzyserve.errors import CorruptVersionError, ReplicationGapError
from fuzzyserve.store.connection import RedisClient, pair_fields
from fuzzyserve.store.head import HEAD_FIELDS, TableHead, parse_head
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.table_update import TableUpdate

# When a read waits for the Redis replicas to have its result.
type ReplicationWait = Literal["never", "commits", "always"]

_COMMIT_BATCH_SIZE = 32


class FeedCommit(NamedTuple):
    # For all but the latest commit, only `revision`, `commit`, `entries` and `checksum` are exact.
    head: TableHead
    update: TableUpdate
    packed_records: bytes


def read_feed(
    client: RedisClient, keys: TableKeys, after: TableHead, replication: ReplicationWait = "never"
) -> tuple[TableHead, list[FeedCommit]]:
    """Return the table's head, and the next batch of commits that follow `after`."""
    values, entries = client.read(
        [
            ("HMGET", keys.head, *HEAD_FIELDS),
            ("XRANGE", keys.feed, after.revision + 1, "+", "COUNT", _COMMIT_BATCH_SIZE),
        ],
        lambda replies: replication == "always" or (replication == "commits" and replies[1]),
    )
    try:
        latest_head = parse_head(keys, values)
    except CorruptVersionError as error:
        raise ReplicationGapError(str(error)) from None
    commits = []
    current_head = after
    for fields in (pair_fields(fields) for _, fields in entries):
        if (
            current_head.commit == latest_head.commit
            or fields[b"parent"].decode() != current_head.commit
        ):
            break
        current_head = replace(
            current_head, revision=current_head.revision + 1, commit=fields[b"id"].decode()
        )
        if b"content" in fields:  # format 2 lacks it
            entry_count, checksum = map(int, fields[b"content"].split())
            current_head = replace(current_head, entries=entry_count, checksum=checksum)
        head = latest_head if current_head.commit == latest_head.commit else current_head
        update = TableUpdate.from_bytes(
            fields[b"change"], fields.get(b"patch", b"{}"), fields.get(b"monitor", b"")
        )
        commits.append(FeedCommit(head, update, fields[b"receipts"]))
    if not commits and after.commit != latest_head.commit:
        raise ReplicationGapError(
            f"the change feed of {keys.name!r} does not lead from revision {after.revision} to "
            f"revision {latest_head.revision}"
        )
    return latest_head, commits


def has_ancestor(
    client: RedisClient, keys: TableKeys, latest_head: TableHead, ancestor: TableHead
) -> bool:
    """Return whether the table's history includes `ancestor`, as far as its feed shows."""
    if latest_head.revision <= ancestor.revision:
        return latest_head.commit == ancestor.commit
    entries = client.execute("XRANGE", keys.feed, ancestor.revision + 1, ancestor.revision + 1)
    return all(pair_fields(fields)[b"parent"].decode() == ancestor.commit for _, fields in entries)


class FeedBuffer:
    """Collects the commits that arrive while a table is being loaded, before they are trimmed."""

    def __init__(self, client: RedisClient, keys: TableKeys, head: TableHead) -> None:
        self.head = head
        self.commits: list[FeedCommit] = []
        self._client = client
        self._keys = keys

    def fetch_commits(self) -> None:
        while True:
            latest_head, commits = read_feed(self._client, self._keys, self.head)
            self.commits += commits
            if not commits or commits[-1].head == latest_head:
                self.head = latest_head
                return
            self.head = commits[-1].head
