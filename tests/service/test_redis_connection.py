"""Redis URLs, and the number of replicas that a write waits for."""

import pytest
import redis

from fuzzyserve.errors import ServiceError
from fuzzyserve.store.connection import quorum
from fuzzyserve.store.connection.node import NodePool
from fuzzyserve.store.connection.quorum import ReplicaCounts, ReplicaQuorum
from fuzzyserve.store.connection.url import parse_redis_url
from tests.support.background import repeat_in_background


def test_sentinel_url_has_hosts_credentials_database_and_options():
    url = parse_redis_url("rediss+sentinel://app:p%40ss@a:1,b,[::1]:3/my%20set/2?ssl_ca_certs=x")
    assert (url.sentinels, url.service_name) == ((("a", 1), ("b", 26379), ("::1", 3)), "my set")
    expected = {"username": "app", "password": "p@ss", "db": 2, "ssl_ca_certs": "x"}
    assert url.options.items() >= (expected | {"connection_class": redis.SSLConnection}).items()
    assert parse_redis_url("redis+sentinel://a/set", "secret").options["password"] == "secret"


@pytest.mark.parametrize("remainder", ["a:1", "/set", "a:port/set", "a,/set", "a/set/x", "a/s?x=1"])
def test_invalid_sentinel_url_is_rejected(remainder):
    with pytest.raises(ServiceError, match="not valid"):
        parse_redis_url(f"redis+sentinel://{remainder}")


def test_replica_counts_exclude_synchronizing_and_lagging_replicas():
    states = ["online,offset=9,lag=1", "online,offset=2,lag=30", "wait_bgsave,offset=0,lag=0"]
    lines = [f"slave{index}:ip=a,port=1,state={state}" for index, state in enumerate(states)]
    info = "\r\n".join(["connected_slaves:3", *lines]).encode()
    assert ReplicaCounts.from_info(info) == (1, 2)
    assert ReplicaCounts.from_info(b"role:master") is None


def test_quorum_rises_at_once_and_falls_only_after_timeout(monkeypatch):
    replica_quorum = ReplicaQuorum(None)

    def record_counts(seconds, responsive, connected, may_decrease=True):
        monkeypatch.setattr(quorum, "monotonic", lambda: seconds)
        counts = ReplicaCounts(responsive, connected)
        replica_quorum.record_counts(counts, may_decrease=may_decrease)
        return replica_quorum.required_count

    assert record_counts(1, 2, 2) == 2
    assert [record_counts(seconds, 1, 2) for seconds in (2, 12, 13)] == [2, 2, 1]
    assert [record_counts(seconds, 0, 1) for seconds in (14, 999)] == [1, 1]
    assert [record_counts(seconds, 0, 0) for seconds in (1000, 1060)] == [1, 1]
    assert record_counts(1061, 0, 0, may_decrease=False) == 1
    assert record_counts(1061, 0, 0) == 0


def test_fixed_quorum_ignores_replica_counts():
    replica_quorum = ReplicaQuorum(1)
    replica_quorum.record_counts(ReplicaCounts(3, 3), may_decrease=True)
    assert (replica_quorum.required_count, replica_quorum.is_met()) == (1, True)


def test_closing_idle_connections_spares_concurrent_commands(shared_redis):
    node = NodePool(parse_redis_url(shared_redis.url).options)
    with repeat_in_background(node.close_idle_connections):
        assert all(node.execute_commands(["PING"]) == [b"PONG"] for _ in range(300))
    node.close_idle_connections()
