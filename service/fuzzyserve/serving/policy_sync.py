"""Keeps a replica's policy equal to the stored one."""

import logging

from fuzzyserve.errors import WriteConflictError
from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.catalog import VersionCatalog
from fuzzyserve.store.repository import ModelStore

logger = logging.getLogger(__name__)


def sync_policy(store: ModelStore, replica: Replica, *, replicated: bool = True) -> bool:
    """Return false if the replica's version is no longer stored. It then keeps its policy.

    Calls for one replica must not overlap. `replicated` is as in `get_catalog`.
    """
    catalog = store.get_catalog(replica.keys.name, replicated=replicated)
    if not catalog.has_lineage(replica.version.lineage):
        return False
    if catalog.policy_time < replica.policy.time:
        logger.warning("Redis has lost the policy of %r; storing it again", catalog.name)
        store.update_catalog(catalog.name, lambda latest: restore_policy(latest, replica))
    elif catalog.policy_time > replica.policy.time:
        policy = store.policies.read_policy(catalog, catalog.policy_revision)
        if policy is None or policy.time != catalog.policy_time:
            raise WriteConflictError
        replica.set_policy(policy)
    return True


def restore_policy(catalog: VersionCatalog, replica: Replica) -> None:
    """Give `catalog` the replica's policy if it has an older one, which only data loss causes."""
    if not catalog.has_lineage(replica.version.lineage):
        raise WriteConflictError
    revision, time, document = replica.policy
    if catalog.policy_time < time:
        catalog.set_policy(max(revision, catalog.policy_revision), time, document)
