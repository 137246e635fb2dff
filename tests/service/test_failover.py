"""A promoted Redis replica has every write that was acknowledged, and workers serve no other."""

import pytest

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.failover_history import FAULTS, FailoverHistory, run_server_pair
from tests.support.processes import ServerProcess, wait_until
from tests.support.redis_topologies import ClusterRedis, ReplicatedRedis, SentinelRedis
from tests.support.streams import make_labeled_example

RESTRICTED_USER = ("--user", "app", "on", ">secret", "~fuzzyserve:*", "+@all", "-@dangerous")
EXAMPLES = [make_labeled_example("ok", 5)]


@pytest.mark.parametrize("topology_class", [SentinelRedis, ClusterRedis])
def test_history_is_consistent_over_failovers(tmp_path, topology_class):
    with topology_class(tmp_path) as topology, run_server_pair(tmp_path, topology) as servers:
        history = FailoverHistory(topology, servers, seed=0)
        with history.run_clients():
            for fault in FAULTS:
                history.run_failover(fault)
        history.check_history()


def is_redis_usable(server):
    return server.http_client.get("/readyz").json()["redis"]


def list_model_names(server):
    return [model["name"] for model in server.admin_client.get("/admin/models").json()["models"]]


@pytest.mark.parametrize("login", ["", "app:secret@"], ids=["default user", "restricted user"])
def test_unreplicated_write_is_neither_acknowledged_nor_served(tmp_path, login):
    with ReplicatedRedis(tmp_path, *RESTRICTED_USER) as topology:
        (shard,) = topology.shards
        with ServerProcess(tmp_path, redis_url=topology.url.replace("//", f"//{login}")) as server:
            server.push_model(make_alarm_rule_base())
            first_response = server.post_learn(EXAMPLES, "first").json()
            old_primary = shard.primary
            old_primary.proxy.freeze_replication()
            for _attempt in range(2):
                response = server.post_learn(EXAMPLES, "second")
                assert (response.status_code, "replicas" in response.text) == (503, True)
            assert server.admin_client.delete("/admin/models/default").status_code == 503
            wait_until(lambda: not is_redis_usable(server))
            assert server.post_classify(NORTH_FEATURES).json()["revision"] == 1
            assert list_model_names(server) == ["default"]

            topology.force_failover(shard)  # the former primary stays alive, without a replica
            assert (
                wait_until(lambda: server.post_learn(EXAMPLES, "second").json().get("revision"))
                == 2
            )
            assert server.post_learn(EXAMPLES, "first").json() == first_response
            assert server.fetch_model_listing()["learned"] == 2
            wait_until(lambda: is_redis_usable(server))
            log = server.log_path.read_text()
            assert ("Some writes cannot succeed" in log, "from memory" in log) == (True, False)


def test_primary_that_lost_its_replica_refuses_writes_and_still_starts_workers(tmp_path):
    with ReplicatedRedis(tmp_path) as topology:
        (shard,) = topology.shards
        (replica,) = shard.replicas
        with ServerProcess(tmp_path, redis_url=shard.primary.url) as server:
            server.push_model(make_alarm_rule_base())
            replica.client.replicaof("NO", "ONE")
            wait_until(lambda: not is_redis_usable(server))
            assert "0 of the 1 required" in server.post_learn(EXAMPLES).json()["error"]

            shard.primary.client.config_set("min-replicas-to-write", 1)
            with ServerProcess(
                tmp_path, redis_url=shard.primary.url, redis_replicas=1
            ) as late_server:
                assert late_server.post_classify(NORTH_FEATURES).json()["revision"] == 0
                replica.follow(shard.primary)
                wait_until(lambda: is_redis_usable(late_server))
                assert late_server.post_learn(EXAMPLES).json()["revision"] == 1


def test_connections_to_demoted_primary_are_replaced(tmp_path):
    with (
        ReplicatedRedis(tmp_path) as topology,
        ServerProcess(tmp_path, redis_url=topology.url) as server,
    ):
        (shard,) = topology.shards
        old_primary, new_primary = shard.nodes
        server.push_model(make_alarm_rule_base())
        new_primary.client.replicaof("NO", "ONE")
        old_primary.follow(new_primary)
        wait_until(lambda: not is_redis_usable(server))
        assert "is a replica" in server.post_learn(EXAMPLES).json()["error"]
        topology.endpoint.target_port = new_primary.port
        wait_until(lambda: is_redis_usable(server))
        assert server.post_learn(EXAMPLES).json()["revision"] == 1
        assert server.push_model(make_alarm_rule_base()) == 2
