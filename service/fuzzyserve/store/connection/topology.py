"""Finds the primaries: the URL's own server, the one that Sentinels name, or a cluster's."""

import re
from collections.abc import Hashable
from typing import Any

import redis
from redis.cluster import RedisCluster
from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.exceptions import RedisClusterException
from redis.sentinel import MasterNotFoundError, Sentinel

from fuzzyserve.errors import IncompatibleRedisError
from fuzzyserve.store.connection.node import (
    NodePool,
    check_replies,
    make_probe_options,
    pair_fields,
)
from fuzzyserve.store.connection.url import Address, ConnectionOptions, RedisUrl
from fuzzyserve.store.keys import STORE_KEY

_MIN_MAJOR_VERSION = 7


class Topology:
    """A single server. Its address is `None`, and may lead to another server after a failover."""

    # False while this worker may be on the minority side of a network partition.
    has_majority = True
    _server_address: object = None
    _server_count = 0

    def discover_primaries(self, is_degraded: bool) -> list[Address | None]:
        """`is_degraded` says that a failover or a resharding may be in progress."""
        return [None]

    def get_address(self, key: str) -> Address | None:
        return None

    def find_key(self, address: Address | None) -> str:
        """Return a key that the primary at `address` would hold."""
        keys = (f"fuzzyserve:{{{index}}}" for index in range(REDIS_CLUSTER_HASH_SLOTS))
        return next((key for key in keys if self.get_address(key) == address), STORE_KEY)

    def fetch_term(self, probe: NodePool, info: object) -> Hashable:
        """Return a value that differs after each promotion. `info` is `INFO replication`."""
        if isinstance(info, bytes) and (match := re.search(rb"master_replid:(\w+)", info)):
            return match[1]
        (client_info,) = probe.execute_commands(("CLIENT", "INFO"))
        server_address = re.findall(r"laddr=(\S+)", str(client_info))
        self._server_count += server_address != self._server_address
        self._server_address = server_address
        return self._server_count

    def fetch_replica_count(self, address: Address | None) -> int:
        """Return how many healthy replicas the primary has, if a third party knows."""
        return 0

    def close(self) -> None:
        """Close the connections that discovery uses."""


class SentinelTopology(Topology):
    def __init__(self, url: RedisUrl, password: str | None) -> None:
        options = {key: value for key, value in url.options.items() if key.startswith("ssl_")}
        options["ssl"] = issubclass(url.options["connection_class"], redis.SSLConnection)
        options |= {"password": password, "protocol": 2}
        self._sentinels = Sentinel(url.sentinels, 0, make_probe_options(options)).sentinels
        self._service_name = url.service_name
        self._address: Address | None = None
        self._epoch = 0
        self._latest_sentinel: Any = self._sentinels[0]

    def discover_primaries(self, is_degraded: bool) -> list[Address | None]:
        # `Sentinel.discover_master` believes the first answer, which may predate a failover.
        answers = []
        errors = []
        for sentinel in self._sentinels:
            try:
                answers.append((*self._query_sentinel(sentinel), sentinel))
            except redis.RedisError as error:
                errors.append(error)
        if not answers:
            raise self._explain_failure(errors[-1])
        self._epoch, self.has_majority, self._address, self._latest_sentinel = max(
            answers, key=lambda answer: answer[:2]
        )
        return [self._address]

    def _query_sentinel(self, sentinel: Any) -> tuple[int, bool, Address]:
        pipeline = sentinel.pipeline(transaction=False)
        # During a failover only the second command names the promoted replica.
        for subcommand in ("MASTER", "GET-MASTER-ADDR-BY-NAME", "CKQUORUM"):
            pipeline.execute_command("SENTINEL", subcommand, self._service_name)
        *replies, quorum_reply = pipeline.execute(raise_on_error=False)
        state, (host, port) = check_replies(replies)
        epoch = int(pair_fields(state)[b"config-epoch"])
        return epoch, not isinstance(quorum_reply, Exception), (host.decode(), int(port))

    def _explain_failure(self, error: redis.RedisError) -> Exception:
        if isinstance(error, redis.AuthenticationError):
            return IncompatibleRedisError(
                f"a Sentinel refused the login; check FUZZYSERVE_REDIS_SENTINEL_PASSWORD: {error}"
            )
        return MasterNotFoundError(
            f"no Sentinel names a primary for the service {self._service_name!r}: {error}"
        )

    def get_address(self, key: str) -> Address | None:
        return self._address

    def fetch_term(self, probe: NodePool, info: object) -> Hashable:
        return self._epoch

    def fetch_replica_count(self, address: Address | None) -> int:
        replicas = self._latest_sentinel.execute_command("SENTINEL", "REPLICAS", self._service_name)
        return sum(
            b"down" not in fields[b"flags"] and fields.get(b"master-link-status") == b"ok"
            for fields in map(pair_fields, replicas)
        )

    def close(self) -> None:
        for sentinel in self._sentinels:
            sentinel.close()


class ClusterTopology(Topology):
    """`RedisCluster` keeps the slot map. It cannot send `WAIT` on the connection of a write."""

    def __init__(self, options: ConnectionOptions) -> None:
        if options.get("db") or "path" in options:
            raise IncompatibleRedisError(
                "a Redis Cluster needs a URL with a host and port, and has only database 0"
            )
        # Asked last, in case every known node has changed its address.
        self._seed_address = (options.get("host", "localhost"), options.get("port", 6379))
        excluded = ("db", "retry", "timeout")
        self._cluster: Any = RedisCluster(
            require_full_coverage=False,
            ssl=issubclass(options["connection_class"], redis.SSLConnection),
            **make_probe_options({key: options[key] for key in options.keys() - excluded}),
        )

    def discover_primaries(self, is_degraded: bool) -> list[Address | None]:
        if is_degraded:
            self._cluster.nodes_manager.initialize(
                [self._seed_address], disconnect_startup_nodes_pools=False
            )
        return [(node.host, node.port) for node in self._cluster.get_primaries()]

    def get_address(self, key: str) -> Address | None:
        node = self._cluster.get_node_from_key(key)
        return node.host, node.port

    def fetch_term(self, probe: NodePool, info: object) -> Hashable:
        (cluster_info,) = check_replies(probe.execute_commands(("CLUSTER", "INFO")))
        if b"cluster_state:ok" not in cluster_info:
            raise RedisClusterException("the cluster is down")
        return tuple(re.findall(rb"cluster_my_epoch:(\d+)", cluster_info))

    def fetch_replica_count(self, address: Address | None) -> int:
        shards = self._cluster.nodes_manager.slots_cache.values()
        return next(
            (len(nodes) - 1 for nodes in shards if (nodes[0].host, nodes[0].port) == address), 0
        )

    def close(self) -> None:
        self._cluster.close()


def fetch_server_properties(probe: NodePool) -> dict[bytes, Any]:
    """Return the server's version, mode and role. Unlike `INFO`, `HELLO` needs no permission."""
    (reply,) = check_replies(probe.execute_commands(("HELLO", 2)))
    properties = pair_fields(reply)
    version = properties[b"version"].decode()
    if int(version.split(".")[0]) < _MIN_MAJOR_VERSION:
        raise IncompatibleRedisError(f"Redis {version} is too old; 7.0 or later is needed")
    if properties[b"mode"] == b"sentinel":
        raise IncompatibleRedisError(
            "the Redis URL leads to a Sentinel; use redis+sentinel://HOST:PORT/SERVICE"
        )
    return properties


def create_topology(url: RedisUrl, sentinel_password: str | None) -> Topology:
    """Return the topology of `url`. Unless that names Sentinels, its server must be reachable."""
    if url.sentinels:
        return SentinelTopology(url, sentinel_password)
    probe = NodePool(url.options)
    try:
        is_cluster = fetch_server_properties(probe)[b"mode"] == b"cluster"
    finally:
        probe.close_idle_connections()
    return ClusterTopology(url.options) if is_cluster else Topology()
