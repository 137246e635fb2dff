"""Models on a Redis Cluster."""

import itertools
import time

from tests.support.background import repeat_in_background
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess, encode_ndjson, wait_until
from tests.support.redis_topologies import ClusterRedis
from tests.support.streams import assert_learned_exactly, fit_model_bytes, generate_examples

INITIAL_EXAMPLES = generate_examples(3000, seed=0)


def test_models_spread_over_shards_and_survive_resharding_under_load(tmp_path):
    with (
        ClusterRedis(tmp_path, replica_count=0) as cluster,
        ServerProcess(tmp_path, redis_url=cluster.url) as server,
    ):
        content = fit_model_bytes(INITIAL_EXAMPLES)
        for name in ("default", "a", "b", "c"):
            server.push_model(content, name)
        assert all(shard.primary.client.keys("*:catalog") for shard in cluster.shards)
        examples = list(INITIAL_EXAMPLES)
        seeds = itertools.count(1)

        def learn_examples():
            batch = generate_examples(20, next(seeds))
            server.post_learn(batch).raise_for_status()
            examples.extend(batch)

        def classify_example():
            server.post_classify(examples[0]["features"], min_revision=0).raise_for_status()

        def upload_inactive_version():
            server.push_model(content, activate=False)

        with repeat_in_background(learn_examples, classify_example, upload_inactive_version):
            for shard in cluster.shards * 2:
                if shard is not cluster.get_shard("default"):
                    cluster.migrate_model("default", shard, lambda: time.sleep(0.01))
                    target_count = len(examples) + 40
                    wait_until(lambda count=target_count: len(examples) > count)
        streamed_examples = generate_examples(5, next(seeds))
        client = cluster.get_shard("default").primary.client
        client.xadd("fuzzyserve:{default}:inbox", {"example": encode_ndjson(streamed_examples)})
        wait_until(lambda: client.xlen("fuzzyserve:{default}:inbox") == 0)
        assert_learned_exactly(server.download_model(), examples + streamed_examples)
        assert server.admin_client.get("/admin/models/default/drift").json()["window"]["rows"]

        server.delete_models()
        key_names = set().union(*(shard.primary.list_key_names() for shard in cluster.shards))
        assert key_names == {"fuzzyserve:store", "fuzzyserve:workers"}
        assert "Traceback" not in server.log_path.read_text()


def test_unreadable_model_gets_503_and_does_not_keep_others_from_loading(tmp_path, redis_server):
    with ServerProcess(tmp_path, redis_url=redis_server.url) as server:
        for name in ("default", "unreadable"):
            server.push_model(make_alarm_rule_base(), name)
    redis_server.client.set("fuzzyserve:{unreadable}:garbage", "of the wrong type")
    with ServerProcess(tmp_path, redis_url=redis_server.url) as server:
        assert server.post_classify(NORTH_FEATURES).is_success
        assert server.post_classify(NORTH_FEATURES, model="unreadable").status_code == 503
        redis_server.client.delete("fuzzyserve:{unreadable}:garbage")
        wait_until(lambda: server.post_classify(NORTH_FEATURES, model="unreadable").is_success)
