"""What a rollout's candidate learns, and when a canary is stopped."""

import itertools
import json
import math

import msgspec
import pytest

from fuzzyserve.store.rollouts import MirroredUpdate
from tests.support.background import repeat_in_background
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import encode_ndjson, wait_until
from tests.support.rollouts import MODEL_PATH, fetch_rollout, put_rollout
from tests.support.streams import (
    assert_learned_exactly,
    fit_model_bytes,
    generate_examples,
    make_labeled_example,
)

INITIAL_EXAMPLES = generate_examples(200, seed=0)
CANDIDATE_EXAMPLES = generate_examples(200, seed=1)
BACKLOG_KEY = "fuzzyserve:{default}:rollout-backlog"
SOUTH_FEATURES = {"load": 10, "region": "south"}


def push_versions(server, candidate_examples=CANDIDATE_EXAMPLES):
    server.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    server.push_model(fit_model_bytes(candidate_examples), activate=False)


def promote_version(server, version=2):
    server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": version}).raise_for_status()


def record_examples(server, examples):
    """Return the (id, class) pairs."""
    lines = ({"id": index, "features": item["features"]} for index, item in enumerate(examples))
    server.admin_client.post("/classify/batch?record=true", content=encode_ndjson(lines))
    return [(index, example["class"]) for index, example in enumerate(examples)]


def test_both_versions_learn_once_from_every_source(server, shared_redis):
    push_versions(server)
    put_rollout(server, fraction=0.5)
    examples = generate_examples(90, seed=2)
    for _ in range(2):
        server.post_learn(examples[:30], idempotency_key="once").raise_for_status()
        server.post_feedback(record_examples(server, examples[30:60])).raise_for_status()
    assert server.post_learn([examples[0], {"features": []}]).status_code == 422
    assert [version["learned"] for version in server.fetch_model_listing()["versions"]] == [60, 60]
    for example in examples[60:]:
        entry = {"example": json.dumps(example, indent=1)}
        shared_redis.client.xadd("fuzzyserve:{default}:inbox", entry)
    wait_until(lambda: server.fetch_model_listing()["versions"][1]["learned"] == 90)
    assert_learned_exactly(server.download_model(version=1), INITIAL_EXAMPLES + examples)
    assert_learned_exactly(server.download_model(version=2), CANDIDATE_EXAMPLES + examples)
    assert shared_redis.client.xlen(BACKLOG_KEY) == 0


def test_promotion_during_learning_loses_and_repeats_nothing(server):
    """The candidate is the older version, which would otherwise learn a retried request again."""
    server.push_model(fit_model_bytes(CANDIDATE_EXAMPLES))
    server.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    put_rollout(server, version=1, shadow=True)
    batches = {}
    seeds = itertools.count(2)

    def learn_batch():
        seed = next(seeds)
        examples = generate_examples(3, seed)
        server.post_learn(examples, idempotency_key=str(seed)).raise_for_status()
        batches[str(seed)] = examples

    with repeat_in_background(learn_batch, learn_batch):
        wait_until(lambda: len(batches) > 10)
        promote_version(server, 1)
        target_count = len(batches) + 10
        wait_until(lambda: len(batches) > target_count)
    for key, examples in batches.items():
        server.post_learn(examples, idempotency_key=key).raise_for_status()
    expected = CANDIDATE_EXAMPLES + list(itertools.chain(*batches.values()))
    assert_learned_exactly(server.download_model(), expected)
    assert server.fetch_model_listing()["rollout"] is None


def test_promotion_learns_backlog_of_failed_writer_even_when_paused(server, shared_redis):
    push_versions(server)
    put_rollout(server, shadow=True)
    examples = generate_examples(5, seed=2)
    update = MirroredUpdate("example", [encode_ndjson(examples)])
    shared_redis.client.xadd(BACKLOG_KEY, {"update": msgspec.msgpack.encode(update)})
    server.admin_client.patch(MODEL_PATH, json={"learning": False})
    promote_version(server)
    assert_learned_exactly(server.download_model(), CANDIDATE_EXAMPLES + examples)
    assert server.post_classify(examples[0]["features"]).json()["revision"] == 1


def test_promotion_reports_examples_from_before_the_rollout(server):
    push_versions(server)
    server.post_learn(generate_examples(7, seed=2))
    assert put_rollout(server, shadow=True).json()["left_behind"] == 7
    server.post_learn(generate_examples(3, seed=3))
    server.admin_client.delete(f"{MODEL_PATH}/rollout")
    assert put_rollout(server, fraction=0.5).json()["left_behind"] == 7
    server.post_learn(generate_examples(2, seed=4))
    response = server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 2})
    assert response.json() == {"version": 2, "left_behind": 7}


def test_candidate_with_other_input_order_learns_arrays_by_name(server):
    rule_base = make_alarm_rule_base()
    server.push_model(rule_base)
    server.push_model(rule_base | {"features": rule_base["features"][::-1]}, activate=False)
    put_rollout(server, shadow=True)
    server.post_learn([{"features": [5, "south"], "class": "new"}] * 5)
    assert fetch_rollout(server)["unlearned"] == 0
    assert server.fetch_explanation(["south", 5], version=2)["class"] == "new"


def test_canary_follows_pinned_rules(server):
    def edit_rule(features, **edit):
        rule = {"if": {"load": "high", "region": features["region"]}} | edit
        server.admin_client.post("/rules", json=rule).raise_for_status()

    def predict_classes():
        responses = [server.post_classify(item).json() for item in (NORTH_FEATURES, SOUTH_FEATURES)]
        assert {response["version"] for response in responses} == {2}
        return [response["class"] for response in responses]

    server.push_model(make_alarm_rule_base())
    server.push_model(make_alarm_rule_base(), activate=False)
    edit_rule(NORTH_FEATURES, then="ok")
    put_rollout(server, fraction=1).raise_for_status()
    assert predict_classes()[0] == "ok"
    edit_rule(SOUTH_FEATURES, then="ok")
    assert predict_classes() == ["ok", "ok"]
    edit_rule(SOUTH_FEATURES, then="alert")
    edit_rule(NORTH_FEATURES, delete=True)
    assert predict_classes()[1] == "alert"
    promote_version(server)
    rules = server.admin_client.get("/rules?text=high").json()["rules"]
    assert [rule["if"]["region"] for rule in rules] == ["south"]


def test_canary_stops_at_pinned_rule_that_it_cannot_express(server):
    rule_base = make_alarm_rule_base()
    load, region = rule_base["features"]
    server.push_model(rule_base)
    features = [load | {"labels": {"small": 0, "large": 3}}, region]
    server.push_model({"features": features, "classes": rule_base["classes"]}, activate=False)
    put_rollout(server, fraction=1)
    assert server.admin_client.post(
        "/rules", json={"if": {"load": "medium"}, "then": "ok"}
    ).is_success
    assert "cannot repeat an update" in fetch_rollout(server)["stop_reason"]
    wait_until(lambda: server.post_classify(NORTH_FEATURES).json()["version"] == 1)
    assert put_rollout(server, fraction=1).json()["field"] == "pinned"
    assert put_rollout(server, fraction=1, query={"pinned": "drop"}).json()["state"] == "running"


def test_checkpoint_in_rollout_keeps_frozen_copy(server):
    server.push_model(make_alarm_rule_base())
    server.admin_client.post(f"{MODEL_PATH}/checkpoint")
    put_rollout(server, shadow=True)
    server.post_learn([make_labeled_example("ok")])
    versions = server.fetch_model_listing()["versions"]
    states = [(version["learned"], bool(version["checkpoint"])) for version in versions]
    assert states == [(1, False), (1, False), (0, True)]


def test_log_losses_are_those_before_learning(server):
    push_versions(server)
    put_rollout(server, shadow=True)
    examples = generate_examples(40, seed=2)

    def compute_log_loss(version):
        responses = (
            server.fetch_explanation(item["features"], version=version) for item in examples
        )
        pairs = zip(responses, examples, strict=True)
        losses = [
            -math.log(item["probabilities"][json.dumps(example["class"])])
            for item, example in pairs
        ]
        return sum(losses) / len(losses)

    expected = [compute_log_loss(1), compute_log_loss(2)]
    server.post_feedback(record_examples(server, examples))
    report = fetch_rollout(server)
    assert report["labels"] == 40
    assert [report[role]["log_loss"] for role in ("active", "candidate")] == pytest.approx(expected)
    difference = report["log_loss_difference"]
    assert difference["low"] < 0 < difference["high"]
    assert difference["mean"] == pytest.approx(expected[1] - expected[0])


@pytest.mark.parametrize("is_shadow", [False, True])
def test_worse_canary_is_stopped_and_worse_candidate_needs_force(server, is_shadow):
    push_versions(server, [item | {"class": not item["class"]} for item in CANDIDATE_EXAMPLES])
    put_rollout(server, **({"shadow": True} if is_shadow else {"fraction": 1}))
    examples = generate_examples(200, seed=2)
    server.post_feedback(record_examples(server, examples))
    report = fetch_rollout(server)
    assert report["log_loss_difference"]["low"] > 0
    if is_shadow:
        assert report["state"] == "running"
        metrics_text = server.http_client.get("/metrics").text
        assert 'rollout_fraction{model="default",version="2"} 0' in metrics_text
        assert server.fetch_metric_sum("rollout_stopped") == 0
    else:
        assert (report["state"], report["labels"]) == ("stopped", 200)
        assert report["stop_reason"] == report["regression"]
        wait_until(lambda: server.fetch_metric_sum("rollout_stopped", model="default") == 1)
        wait_until(lambda: server.post_classify(examples[0]["features"]).json()["version"] == 1)
    for response in (
        put_rollout(server, fraction=0.1),
        server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 2}),
    ):
        assert response.status_code == 409
        assert "did worse in its rollout: the candidate's log loss" in response.json()["error"]
    assert put_rollout(server, fraction=0.1, query={"force": True}).json()["state"] == "running"
