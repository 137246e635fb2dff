"""Redis users with few permissions, as on a managed service."""

import re
from contextlib import closing

import pytest

from fuzzyserve.errors import IncompatibleRedisError, UnavailableError
from fuzzyserve.settings import Settings
from fuzzyserve.store.repository import ModelStore
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.manual import REPOSITORY_ROOT
from tests.support.processes import RedisProcess, ServerProcess, encode_ndjson, wait_until
from tests.support.redis_topologies import ClusterRedis
from tests.support.streams import make_labeled_example

MANUAL_TEXT = (REPOSITORY_ROOT / "docs" / "redis.md").read_text()
LEAST_PERMISSIONS = re.search(r">PASSWORD(.*?)```", MANUAL_TEXT, re.DOTALL)[1].split()


def create_user(redis, *rules):
    redis.client.execute_command("ACL", "SETUSER", "app", "on", ">secret", *rules)
    return redis.url.replace("//", "//app:secret@")


def test_documented_least_permissions_suffice(tmp_path, redis_server):
    url = create_user(redis_server, *LEAST_PERMISSIONS)
    with (
        ServerProcess(tmp_path, redis_url=url, wait=False, checkpoint_seconds=0.2) as first,
        ServerProcess(tmp_path, redis_url=url) as second,
    ):
        wait_until(first.is_ready)
        first.push_model(make_alarm_rule_base())
        examples = [make_labeled_example("new", 5, f"region {index}") for index in range(500)]
        assert first.post_learn(examples, "key").json() == second.post_learn(examples, "key").json()
        assert second.post_classify([5, "region 7"], min_revision=1).json()["class"] == "new"
        drift_path = "/admin/models/default/drift"
        wait_until(lambda: first.admin_client.get(drift_path).json()["window"]["rows"] == 1)
        second.admin_client.delete(drift_path).raise_for_status()
        for body in (b"not JSON", encode_ndjson(examples[:1])):
            redis_server.client.xadd("fuzzyserve:{default}:inbox", {"example": body})
        wait_until(lambda: second.fetch_model_listing()["learned"] == 501)
        assert redis_server.client.xlen("fuzzyserve:{default}:dead-letters") == 1
        wait_until(lambda: len(second.fetch_model_listing()["versions"]) > 1)
        assert first.download_model() == second.download_model()
        admin_client = second.admin_client
        admin_client.patch("/admin/models/default", json={"learning": False}).raise_for_status()
        admin_client.post("/admin/models/default/reset").raise_for_status()
        assert first.post_classify(NORTH_FEATURES).json()["revision"] == 0
        second.delete_models()
        assert first.post_classify(NORTH_FEATURES).status_code == 404
        assert first.http_client.get("/readyz").json()["redis"]
    denials = redis_server.client.acl_log(128)
    optional_commands = {"info", "publish", "subscribe", "memory|usage", "client|setinfo"}
    assert {denial["object"] for denial in denials} <= optional_commands


def test_documented_permissions_suffice_on_cluster(tmp_path):
    cluster_permissions = ("+cluster|slots", "+cluster|info", "+command")
    with ClusterRedis(tmp_path) as cluster:
        urls = [
            create_user(node, *LEAST_PERMISSIONS, *cluster_permissions) for node in cluster.nodes
        ]
        with closing(ModelStore(Settings(redis_url=urls[-1]))) as store:  # a replica's
            store.registry.register_name("default")
            assert store.registry.list_names() == ["default"]
            for shard in cluster.shards:
                shard.primary.proxy.freeze_replication()
            with pytest.raises(UnavailableError, match="0 of the 1 required"):
                store.registry.register_name("other")


def check_redis(url):
    with closing(ModelStore(Settings(redis_url=url))) as store:
        store.check_redis()


def test_denied_script_command_is_named_before_any_write(redis_server):
    url = create_user(redis_server, "~fuzzyserve:*", "+@all", "-xadd", "-copy")
    with pytest.raises(IncompatibleRedisError, match="may not run COPY, XADD"):
        check_redis(url)
    assert not redis_server.list_key_names()


def test_server_without_info_command_is_accepted(tmp_path):
    with RedisProcess(tmp_path, "--rename-command", "INFO", "") as redis:
        check_redis(redis.url)
        assert redis.client.ping()


def test_sentinel_behind_plain_url_is_rejected_with_hint(tmp_path):
    with (
        RedisProcess(tmp_path, "--sentinel", config="") as sentinel,
        pytest.raises(IncompatibleRedisError, match=r"use redis\+sentinel://"),
    ):
        check_redis(sentinel.url)
