"""A model's policies by revision. Its catalog says which one is in force."""

from datetime import UTC, datetime
from typing import NamedTuple

from fuzzyserve.store.catalog import VersionCatalog
from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.keys import ModelKeys

MAX_POLICY_HISTORY = 1000


class StoredPolicy(NamedTuple):
    revision: int = 0
    time: int = 0  # in Unix milliseconds; unlike the revision, it does not restart after a delete
    document: str = ""  # JSON; empty if the policy was deleted or never set


class PolicyRevision(NamedTuple):
    revision: int
    created: datetime
    deleted: bool


class PolicyStore:
    """`ModelStore.update_catalog` writes the revisions."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    def read_policy(self, catalog: VersionCatalog, revision: int) -> StoredPolicy | None:
        """Return a revision of the policy, or `None` if it is not stored. Revision 0 is empty."""
        if revision == 0:
            return StoredPolicy()
        document, time = self._client.execute(
            "HMGET", ModelKeys(catalog.name).policies, revision, f"{revision}:time"
        )
        return (
            None if time is None else StoredPolicy(revision, int(time), (document or b"").decode())
        )

    def list_revisions(self, catalog: VersionCatalog) -> list[PolicyRevision]:
        key = ModelKeys(catalog.name).policies
        latest = catalog.policy_revision
        revisions = range(max(0, latest - MAX_POLICY_HISTORY) + 1, latest + 1)
        field_names, times = self._client.read(
            [("HKEYS", key), ("HMGET", key, *(f"{revision}:time" for revision in revisions))]
        )
        stored_names = set(field_names)
        return [
            PolicyRevision(
                revision,
                datetime.fromtimestamp(int(time) / 1000, UTC),
                b"%d" % revision not in stored_names,
            )
            for revision, time in zip(revisions, times, strict=True)
            if time is not None
        ]
