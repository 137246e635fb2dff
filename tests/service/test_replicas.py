"""Two replicas that learn one model, through swaps, pauses and a Redis that loses data."""

import itertools
import json
import signal
from collections import defaultdict

import pytest

from tests.support.background import repeat_in_background, suspend_process
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import (
    RedisProcess,
    ServerProcess,
    encode_ndjson,
    forget_deleted_models,
    wait_until,
)
from tests.support.streams import (
    assert_learned_exactly,
    count_learned_examples,
    fit_model_bytes,
    generate_examples,
    make_empty_rule_base,
    make_labeled_example,
)

MODEL_PATH, UPDATE_STREAM_KEY = "/admin/models/default", "fuzzyserve:{default}:inbox"
INITIAL_EXAMPLES = generate_examples(20, seed=0)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    """It persists only on an explicit `save`."""
    with RedisProcess(tmp_path_factory.mktemp("redis")) as process:
        yield process


@pytest.fixture(scope="module")
def running_pair(tmp_path_factory, redis):
    directory = tmp_path_factory.mktemp("pair")
    settings = {"max_feed_bytes": 200_000, "wait": False}
    with (
        ServerProcess(directory, redis_url=redis.url, **settings) as first,
        ServerProcess(directory, redis_url=redis.url, **settings) as second,
    ):
        wait_until(lambda: first.is_ready() and second.is_ready(), 300)
        initial_kernels = first.list_compiled_kernels(), second.list_compiled_kernels()
        yield first, second
    assert (first.list_compiled_kernels(), second.list_compiled_kernels()) == initial_kernels
    assert "Traceback" not in first.log_path.read_text() + second.log_path.read_text()


@pytest.fixture
def pair(running_pair, redis):
    wait_until(lambda: redis.client.hlen("fuzzyserve:workers") == 2)
    yield running_pair
    running_pair[0].delete_models()
    forget_deleted_models(redis.client)


def fetch_revision(server, **query):
    prediction = server.post_classify(INITIAL_EXAMPLES[0]["features"], **query).json()
    return prediction.get("version"), prediction.get("revision")


def count_examples_in_memory(server):
    count = 0
    page = {"cursor": ""}
    while page["cursor"] is not None:
        response = server.admin_client.get(
            "/rules", params={"limit": 1000, "cursor": page["cursor"]}
        )
        if response.status_code == 503:
            return None
        page = response.json()
        count += sum(rule["examples"] for rule in page["rules"])
    return count


def assert_replicas_learned(pair, examples):
    wait_until(lambda: [count_examples_in_memory(server) for server in pair] == [len(examples)] * 2)
    assert_learned_exactly(pair[0].download_model(), examples)


def test_min_revision_waits_for_update_on_other_replica_across_swap(pair):
    for version in (1, 2):
        pair[0].push_model(make_empty_rule_base())
        for step in range(20):
            writer, reader = pair[:: 1 if step % 2 else -1]
            region = f"{version} {step}"
            revision = writer.post_learn([make_labeled_example(region, 0, region)]).json()[
                "revision"
            ]
            prediction = reader.post_classify([0, region], min_revision=revision).json()
            assert (prediction["class"], prediction["revision"]) == (region, step + 1)
    pair[0].push_model(make_empty_rule_base())
    assert pair[1].post_classify(NORTH_FEATURES, min_revision=revision).json()["version"] == 3


def test_replica_applies_commits_without_requests(pair):
    pair[0].push_model(fit_model_bytes(INITIAL_EXAMPLES))
    for revision in range(1, 6):
        pair[0].post_learn(generate_examples(5, seed=revision))
        wait_until(
            lambda expected_revision=revision: fetch_revision(pair[1]) == (1, expected_revision)
        )


def test_readers_never_see_partial_update(pair):
    regions = [str(number) for number in range(300)]
    features = [{"name": "region", "categories": regions}]
    rows = encode_ndjson(
        {"features": [region]} for region in (regions[0], regions[150], regions[-1])
    )

    def make_rules(class_value):
        return [{"if": {"region": region}, "then": class_value} for region in regions]

    def check_batch_and_rules(server):
        lines = server.http_client.post("/classify/batch", content=rows).text.splitlines()[:-1]
        assert len({json.loads(line)["class"] for line in lines}) == 1
        page = server.admin_client.get("/rules?limit=1000").json()
        assert {rule["then"] for rule in page["rules"]} == {page["revision"] % 2}

    def check_single_prediction(server):
        prediction = server.post_classify([regions[-1]]).json()
        assert prediction["class"] == prediction["revision"] % 2

    pair[0].push_model({"features": features, "classes": [0, 1], "rules": make_rules(0)})
    with repeat_in_background(
        *(
            lambda check=job, replica=server: check(replica)
            for job in (check_batch_and_rules, check_single_prediction)
            for server in pair
        )
    ):
        for revision in range(1, 25):
            pair[0].admin_client.post("/rules", json=make_rules(revision % 2)).raise_for_status()


def test_update_concurrent_with_swap_commits_to_reported_version(pair):
    content = fit_model_bytes(INITIAL_EXAMPLES)
    seeds = itertools.count(1)
    examples_by_version = defaultdict(list)

    def learn_batch(server):
        examples = generate_examples(5, next(seeds))
        examples_by_version[
            server.post_learn(examples).raise_for_status().json()["version"]
        ].extend(examples)

    pair[0].push_model(content)
    with repeat_in_background(
        *(lambda replica=server: learn_batch(replica) for server in pair * 2)
    ):
        for server in pair * 2:
            version = server.push_model(content)
            wait_until(lambda latest_version=version: examples_by_version[latest_version])
        pair[1].admin_client.post(f"{MODEL_PATH}/rollback").raise_for_status()
        before = len(examples_by_version[4])
        wait_until(lambda: len(examples_by_version[4]) > before)
    for version in range(1, 6):
        assert_learned_exactly(
            pair[0].download_model(version=version), INITIAL_EXAMPLES + examples_by_version[version]
        )


def test_export_is_consistent_during_concurrent_learning(pair):
    examples = list(INITIAL_EXAMPLES)

    def learn_batch():
        examples.extend(chunk := generate_examples(40, seed=len(examples)))
        pair[0].post_learn(chunk).raise_for_status()

    pair[0].push_model(fit_model_bytes(INITIAL_EXAMPLES))
    with repeat_in_background(learn_batch):
        wait_until(lambda: len(examples) > 400)
        exports = [pair[1].download_model() for _ in range(8)]
    for export in exports:
        assert count_learned_examples(export) % 40 == len(INITIAL_EXAMPLES)
        assert_learned_exactly(export, examples[: count_learned_examples(export)])


def test_replica_behind_trimmed_feed_reloads(pair):
    (first, second) = pair
    examples = generate_examples(8000, seed=1)
    first.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    with suspend_process(second):
        for start in range(0, len(examples), 1000):
            first.post_learn(examples[start : start + 1000]).raise_for_status()
    wait_until(lambda: fetch_revision(second) == (1, 8))
    assert "does not lead from revision 0 to revision 8" in second.log_path.read_text()
    assert_replicas_learned(pair, INITIAL_EXAMPLES + examples)


@pytest.mark.parametrize("loss", ["older", "empty"])
def test_lost_updates_are_restored_without_duplicates(pair, redis, loss):
    (first, second) = pair
    batches = [generate_examples(30, seed) for seed in range(1, 5)]
    first.push_model(fit_model_bytes(INITIAL_EXAMPLES), activate=False)
    redis.client.xadd(UPDATE_STREAM_KEY, {"example": encode_ndjson(batches[0])})
    redis.client.save()
    first.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 1})
    wait_until(lambda: fetch_revision(first) == (1, 1))
    response = first.post_learn(batches[1], "key").json()
    assert fetch_revision(second, min_revision=2) == (1, 2)
    redis.kill()
    if loss == "empty":
        (redis.directory / "dump.rdb").unlink()
    redis.start()
    assert wait_until(lambda: second.post_learn(batches[2]).json().get("revision")) == 3
    assert first.post_learn(batches[1], "key").json() == response
    assert_replicas_learned(pair, INITIAL_EXAMPLES + batches[0] + batches[1] + batches[2])
    assert len(first.fetch_model_listing()["versions"]) == 1


def test_most_recent_replica_restores_stale_redis(pair, redis):
    (first, second) = pair
    batches = [generate_examples(30, seed) for seed in range(1, 4)]
    first.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    redis.client.save()
    first.post_learn(batches[0])
    assert fetch_revision(second, min_revision=1) == (1, 1)
    with suspend_process(second):
        first.post_learn(batches[1])
        redis.kill()
    redis.start()
    assert_replicas_learned(pair, INITIAL_EXAMPLES + batches[0] + batches[1])
    first.admin_client.post(f"{MODEL_PATH}/reset").raise_for_status()
    assert_replicas_learned(pair, INITIAL_EXAMPLES)


def test_forked_history_keeps_both_branches(pair, redis):
    (first, second) = pair
    lost_examples = generate_examples(30, seed=1)
    later_examples = generate_examples(40, seed=2)
    first.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    redis.client.save()
    with suspend_process(second):
        first.post_learn(lost_examples)
        redis.kill()
        first.process.send_signal(signal.SIGSTOP)
    try:
        redis.start()
        assert wait_until(lambda: second.post_learn(later_examples).json().get("revision")) == 1
    finally:
        first.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "what was lost is its inactive version 2" in first.log_path.read_text())
    assert_replicas_learned(pair, INITIAL_EXAMPLES + later_examples)
    assert_learned_exactly(first.download_model(version=2), INITIAL_EXAMPLES + lost_examples)


def test_worker_that_started_later_restores_idempotency_records(tmp_path):
    with RedisProcess(tmp_path / "redis") as redis:
        with ServerProcess(tmp_path, redis_url=redis.url) as first:
            first.push_model(fit_model_bytes(INITIAL_EXAMPLES))
            response = first.post_learn(generate_examples(5, seed=1), "key").json()
        with ServerProcess(tmp_path, redis_url=redis.url) as later:
            wait_until(lambda: later.admin_client.get("/rules").is_success)
            redis.client.flushall()
            wait_until(later.fetch_model_listing)
            assert later.post_learn(generate_examples(5, seed=1), "key").json() == response
            assert later.fetch_model_listing()["learned"] == 5


def test_lost_upload_is_restored_after_edits_of_other_models(pair, redis):
    (first, second) = pair
    first.push_model(make_alarm_rule_base("old"))
    redis.client.save()
    with suspend_process(second):
        redis.client.delete("fuzzyserve:workers")  # so that the upload does not wait for it
        first.push_model(make_alarm_rule_base("new"))
        first.post_learn([make_labeled_example("ok", 5)]).raise_for_status()
        first.process.send_signal(signal.SIGSTOP)
        redis.kill()
        redis.start()
    try:
        for _ in range(3):
            wait_until(
                lambda: (
                    second.admin_client.put(
                        "/admin/models/other?activate=false", json=make_alarm_rule_base()
                    ).is_success
                )
            )
    finally:
        first.process.send_signal(signal.SIGCONT)
    wait_until(lambda: second.post_classify(NORTH_FEATURES).json()["class"] == "new")
    assert (second.fetch_model_listing()["version"], second.fetch_model_listing()["learned"]) == (
        2,
        1,
    )


def test_paused_worker_does_not_restore_deleted_model(pair, redis):
    (first, second) = pair
    for _ in range(2):
        first.push_model(make_alarm_rule_base("deleted"))
    with suspend_process(second):
        redis.client.delete("fuzzyserve:workers")
        first.admin_client.delete(MODEL_PATH).raise_for_status()
        first.push_model(make_alarm_rule_base("recreated"))
    wait_until(lambda: second.post_classify(NORTH_FEATURES).json()["class"] == "recreated")
    assert len(second.fetch_model_listing()["versions"]) == 1
