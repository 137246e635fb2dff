"""Sets, reads and deletes a model's policy. Every call blocks."""

import time
from typing import Any

import msgspec

from fuzzyserve.admin.confirmation import wait_for_workers
from fuzzyserve.errors import NotFoundError, PreconditionFailedError
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.store.catalog import VersionCatalog, parse_entity_tags
from fuzzyserve.store.coordination import WorkerStatus
from fuzzyserve.store.repository import ModelStore
from ruleengine.policy.spec import Policy, check_policy


class PolicyAdmin:
    def __init__(self, store: ModelStore, manager: ModelManager, timeout_seconds: float) -> None:
        self._store = store
        self._manager = manager
        self._timeout_seconds = timeout_seconds

    def set_policy(self, name: str, policy: Policy | None, if_match: str | None) -> int:
        """Store `policy`, or delete it if `None`. Return its revision once every worker has it."""

        def edit_catalog(catalog: VersionCatalog) -> None:
            catalog.check_exists()
            _check_if_match(catalog, if_match)
            if policy:
                version = catalog.active_version or catalog.versions[-1]
                check_policy(policy, self._store.get_manifest(catalog.get_table_keys(version)))
            elif not catalog.has_policy:
                raise _make_no_policy_error(name)
            timestamp = max(time.time_ns() // 1_000_000, catalog.policy_time + 1)
            document = policy.model_dump_json() if policy else ""
            catalog.set_policy(catalog.policy_revision + 1, timestamp, document)

        catalog = self._store.update_catalog(name, edit_catalog)

        def are_updated(statuses: list[WorkerStatus]) -> bool:
            if not self._store.get_catalog(name, replicated=False).policy_time:
                return True  # the model has since been deleted
            return all(
                status.policy_times.get(name, 0) >= catalog.policy_time
                for status in statuses
                if name in status.serving
            )

        wait_for_workers(self._store, self._manager, self._timeout_seconds, are_updated)
        return catalog.policy_revision

    def describe_policy(self, name: str, revision: int | None) -> dict[str, Any]:
        """Return a revision, by default the current one, with the history."""
        catalog = self._store.get_catalog(name, replicated=False)
        catalog.check_exists()
        policy = self._store.policies.read_policy(catalog, revision or catalog.policy_revision)
        if not (policy and policy.document):
            raise _make_no_policy_error(name, revision)
        history = {item.revision: item for item in self._store.policies.list_revisions(catalog)}
        return {
            **msgspec.json.decode(policy.document),
            "revision": policy.revision,
            "created": history[policy.revision].created if policy.revision in history else None,
            "history": [item._asdict() for item in history.values()],
        }


def _check_if_match(catalog: VersionCatalog, if_match: str | None) -> None:
    """The tags are revisions of the policy. The tag 0 matches if there is none."""
    matching_tags = {str(catalog.policy_revision), "*" if catalog.has_policy else "0"}
    if if_match is not None and not parse_entity_tags(if_match) & matching_tags:
        current = catalog.policy_revision if catalog.has_policy else "none"
        raise PreconditionFailedError(
            f"If-Match failed: the policy's revision is {current}", "If-Match"
        )


def _make_no_policy_error(name: str, revision: int | None = None) -> NotFoundError:
    suffix = f" at revision {revision}" if revision else ""
    return NotFoundError(f"the model {name!r} has no policy{suffix}", "policy")
