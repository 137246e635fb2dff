"""Follows failovers: keeps a connection pool and a replica quorum for each current primary."""

import logging
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

from fuzzyserve.errors import ServiceError, UnavailableError
from fuzzyserve.store.connection.barrier import INFO_COMMAND, count_replicas
from fuzzyserve.store.connection.errors import translate_redis_errors
from fuzzyserve.store.connection.node import NodePool, make_probe_options
from fuzzyserve.store.connection.quorum import ReplicaCounts, ReplicaQuorum
from fuzzyserve.store.connection.topology import (
    Topology,
    create_topology,
    fetch_server_properties,
)
from fuzzyserve.store.connection.url import Address, ConnectionOptions, RedisUrl

logger = logging.getLogger(__name__)

_PROBE_INTERVAL_SECONDS = 0.25
_DEGRADED_INTERVAL_SECONDS = 0.1
_ERROR_GRACE_SECONDS = 1  # a single slow probe is not an outage


@dataclass(frozen=True, eq=False)
class Primary:
    """One server, from its promotion to its demotion."""

    term: Hashable
    node: NodePool
    quorum: ReplicaQuorum
    has_info: bool  # whether `INFO_COMMAND` reports its replicas


class PrimaryMonitor:
    """Its thread starts with the first call of `get_primary`."""

    def __init__(
        self, url: RedisUrl, sentinel_password: str | None, replica_count: int | None
    ) -> None:
        self._url = url
        self._sentinel_password = sentinel_password
        self._replica_count = replica_count
        self._topology: Topology | None = None
        self._primaries: dict[Address | None, Primary] = {}
        self._probes: dict[Address | None, NodePool] = {}
        # Includes former primaries, to which an outdated Sentinel or cluster node may lead back.
        self._quorums: dict[tuple[Address | None, Hashable], ReplicaQuorum] = {}
        self._error: ServiceError | None = None
        self._is_outage_logged = False
        self._healthy_time = self._refresh_time = time.monotonic()
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="redis-monitor", daemon=True)

    def get_error_message(self) -> str | None:
        """Return why some primary does not accept writes, or `None`."""
        error = self._error
        is_lasting = time.monotonic() - self._healthy_time > _ERROR_GRACE_SECONDS
        return str(error) if error and is_lasting else None

    def get_primary(self, key: str) -> Primary:
        if primary := self.find_primary(key):
            return primary
        self.refresh_primaries(is_degraded=True)
        if primary := self.find_primary(key):
            return primary
        error = self._error or UnavailableError("Redis is unavailable: it has no primary")
        raise type(error)(str(error))  # a copy, since other threads raise it too

    def find_primary(self, key: str) -> Primary | None:
        """Return the primary for `key` if it is known, without blocking."""
        with suppress(UnavailableError), translate_redis_errors():
            if self._topology:
                return self._primaries.get(self._topology.get_address(key))
        return None

    def close(self) -> None:
        self._stop_event.set()
        with self._lock:
            self._remove_nodes(set(self._probes))
            if self._topology:
                self._topology.close()

    def _run(self) -> None:
        while not self._stop_event.wait(
            _DEGRADED_INTERVAL_SECONDS if self._error else _PROBE_INTERVAL_SECONDS
        ):
            try:
                self.refresh_primaries(is_degraded=False)
            except Exception:  # if this thread ended, no failover would be noticed
                logger.exception("Could not check the Redis primaries")

    def refresh_primaries(self, is_degraded: bool) -> None:
        """Discover and probe the primaries. Concurrent callers share one refresh."""
        request_time = time.monotonic()
        with self._lock:
            if self._stop_event.is_set() or self._refresh_time > request_time:
                return
            if self._thread.ident is None:
                self._thread.start()
            self._refresh_time = time.monotonic()
            errors = self._refresh_locked(is_degraded or self._error is not None)
            self._error = errors[0] if errors else None
            if not errors:
                self._healthy_time = time.monotonic()
            self._log_transition()

    def _log_transition(self) -> None:
        message = self.get_error_message()
        if message and not self._is_outage_logged:
            logger.warning("Some writes cannot succeed: %s", message)
        elif self._is_outage_logged and not message:
            logger.info("Redis accepts writes again")
        self._is_outage_logged = bool(message)

    def _refresh_locked(self, is_degraded: bool) -> list[ServiceError]:
        errors = []
        addresses = list(self._probes)
        try:
            with translate_redis_errors():
                if self._topology is None:
                    self._topology = create_topology(self._url, self._sentinel_password)
                addresses = self._topology.discover_primaries(is_degraded)
        except ServiceError as error:
            errors.append(error)
        if self._topology is None:
            return errors
        may_decrease = not errors and self._topology.has_majority
        is_first_contact = not self._quorums
        self._remove_nodes(self._probes.keys() - addresses)
        # New primaries come first, so that a hung one does not delay them.
        for address in sorted(addresses, key=self._primaries.__contains__):
            try:
                with translate_redis_errors():
                    self._probe_node(self._topology, address, is_first_contact, may_decrease)
            except ServiceError as error:
                errors.append(error)
                self._probes[address].close_idle_connections()  # its name may lead elsewhere now
        return errors

    def _get_options(self, address: Address | None) -> ConnectionOptions:
        return self._url.options | ({"host": address[0], "port": address[1]} if address else {})

    def _probe_node(
        self,
        topology: Topology,
        address: Address | None,
        is_first_contact: bool,
        may_decrease: bool,
    ) -> None:
        if address not in self._probes:
            self._probes[address] = NodePool(make_probe_options(self._get_options(address)))
        probe = self._probes[address]
        if fetch_server_properties(probe)[b"role"] != b"master":
            self._replace_primary(address, None)
            raise UnavailableError("Redis is unavailable: the server is a replica, not the primary")
        (info,) = probe.execute_commands(INFO_COMMAND)
        term = topology.fetch_term(probe, info)
        if (address, term) not in self._quorums:
            # A worker that starts during a failover has not seen the replicas that are gone.
            initial_count = topology.fetch_replica_count(address) if is_first_contact else 0
            self._quorums[address, term] = ReplicaQuorum(self._replica_count, initial_count)
        quorum = self._quorums[address, term]
        info_counts = ReplicaCounts.from_info(info)
        counts = info_counts or count_replicas(
            probe, topology.find_key(address), quorum.required_count
        )
        quorum.record_counts(counts, may_decrease=may_decrease)
        primary = self._primaries.get(address)
        if primary is None or primary.term != term:
            node = NodePool(self._get_options(address))
            self._replace_primary(address, Primary(term, node, quorum, info_counts is not None))
        if not quorum.is_met():
            raise UnavailableError(format_shortage(quorum))

    def _replace_primary(self, address: Address | None, primary: Primary | None) -> None:
        previous_primary = self._primaries.get(address)
        if primary:
            self._primaries[address] = primary
        else:
            self._primaries.pop(address, None)
        if previous_primary:
            previous_primary.node.close()

    def _remove_nodes(self, addresses: set[Address | None]) -> None:
        for address in addresses:
            self._probes.pop(address).close_idle_connections()
            self._replace_primary(address, None)


def format_shortage(quorum: ReplicaQuorum) -> str:
    return (
        f"only {quorum.responsive_count} of the {quorum.required_count} required Redis replicas "
        "answer, so writes are refused"
    )
