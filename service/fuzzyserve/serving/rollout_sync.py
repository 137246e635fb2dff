"""Keeps each replica's rollout, and the candidate version in it, equal to the stored ones."""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from fuzzyserve.errors import (
    CorruptVersionError,
    ServiceError,
    UnavailableError,
)
from fuzzyserve.serving.comparison import count_error_differences
from fuzzyserve.serving.extra_versions import ExtraVersions
from fuzzyserve.serving.predictor import Predictor
from fuzzyserve.serving.regression_check import find_regression
from fuzzyserve.serving.replica import Replica, RunningRollout
from fuzzyserve.serving.traffic_mirror import TrafficMirror
from fuzzyserve.store.catalog import Rollout, VersionCatalog
from fuzzyserve.store.repository import ModelStore
from ruleengine.utils.errors import InputError

logger = logging.getLogger(__name__)


def stop_rollout(store: ModelStore, name: str, rollout_id: str, reason: str) -> None:
    """Stop a rollout on every worker. `reason` may quote an example, so it is not logged."""
    store.update_catalog(name, lambda catalog: catalog.stop_rollout(rollout_id, reason))
    logger.warning("Stopped the rollout of %r; GET /admin/models/%s/rollout says why", name, name)


def _get_served_predictors(*replicas: Replica) -> Sequence[Predictor]:
    return [replica.served_predictor for replica in replicas]


class RolloutFollower:
    def __init__(self, store: ModelStore, extra_versions: ExtraVersions) -> None:
        self._store = store
        self._extra_versions = extra_versions
        self._cpu_budget_lock = threading.Lock()

    def sync_rollout(self, replica: Replica) -> None:
        """Needs `replica.rollout_lock`."""
        rollout = replica.rollout
        if rollout and not rollout.candidate.needs_reload:
            rollout.candidate.follow_feed()
        needs_reload = rollout and rollout.candidate.needs_reload
        if needs_reload or replica.rollout_change_id != replica.stored_change_id:
            catalog = self._store.get_catalog(replica.keys.name)
            # After an activation, ids keep their version until the successor is loaded.
            if catalog.active_uid == replica.keys.uid:
                self.apply_catalog(replica, catalog)

    def apply_catalog(self, replica: Replica, catalog: VersionCatalog) -> None:
        """A candidate that one worker cannot load is stopped, so that an id sees one version."""
        settings = catalog.running_rollout
        if settings is None:
            return replica.set_rollout(None)
        try:
            return self._start_rollout(replica, catalog, settings)
        except Exception as error:
            if isinstance(error, UnavailableError) and not isinstance(error, CorruptVersionError):
                raise
            if not isinstance(error, ServiceError | InputError):
                logger.exception("Could not load the candidate of %r", catalog.name)
            reason = f"a worker could not load version {settings.version}: {error}"
            return stop_rollout(self._store, catalog.name, settings.id, reason)

    def _store_counts(self, replica: Replica, rollout_id: str, counts: Counter[str]) -> None:
        """Also stop a canary that rejects clearly more examples than the active version."""
        name = replica.keys.name
        self._store.rollouts.add_counts(name, rollout_id, counts)
        rollout = replica.rollout
        if rollout and rollout.settings.fraction and count_error_differences(counts)[-1]:
            with suppress(ServiceError):  # `counts` are stored, and the next error retries this
                if reason := find_regression(self._store, name):
                    stop_rollout(self._store, name, rollout_id, reason)

    def _start_rollout(self, replica: Replica, catalog: VersionCatalog, settings: Rollout) -> None:
        previous = replica.rollout
        if previous and previous.settings.id == settings.id and not previous.candidate.needs_reload:
            replica.set_rollout(previous._replace(settings=settings))
            return
        version = catalog.get_version(settings.version)
        candidate, size_bytes = self._extra_versions.load_candidate(catalog, version)
        candidate.select_served_predictor()
        # Loading is slow, and the end of a rollout does not wait for a worker that lacks it.
        latest = self._store.get_catalog(catalog.name, replicated=False).running_rollout
        if latest is None or latest.id != settings.id:
            return
        mirror = TrafficMirror(
            partial(_get_served_predictors, replica, candidate),
            partial(self._store_counts, replica, settings.id),
            self._cpu_budget_lock,
        )
        replica.set_rollout(RunningRollout(latest, candidate, size_bytes, mirror))
