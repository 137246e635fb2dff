"""Late labels, joined to recorded decisions by id."""

import json

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss

from fuzzyserve.store.head import GuardState
from fuzzyserve.store.scores import Outcomes, ScoreTotals
from fuzzyserve.updates.feedback import split_into_commits
from fuzzyserve.updates.learning_guard import update_guard
from ruleengine import AdditiveClassifier
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base, serialize_estimator
from tests.support.processes import encode_ndjson, wait_until
from tests.support.streams import assert_learned_exactly, fit_model_bytes, generate_examples

INITIAL_EXAMPLES = generate_examples(200, seed=0)
UPDATE_STREAM_KEY = "fuzzyserve:{default}:inbox"


def classify_examples(server, examples, first_id=0, **query):
    """Return the responses, and the (id, class) pairs."""
    labels = [(index, example["class"]) for index, example in enumerate(examples, first_id)]
    body = encode_ndjson(
        {"id": index, "features": example["features"]}
        for index, example in enumerate(examples, first_id)
    )
    text = server.admin_client.post("/classify/batch", content=body, params=query).text
    return [json.loads(line) for line in text.splitlines()[:-1]], labels


def test_each_label_is_learned_once_by_http_or_stream_across_swap(server, shared_redis):
    content = fit_model_bytes(INITIAL_EXAMPLES)
    server.push_model(content)
    examples = generate_examples(600, seed=1)
    _, labels = classify_examples(server, examples, record=True)
    counts = server.post_feedback([*labels[:300], labels[0], ("absent", True)]).json()
    assert counts == {
        "learned": 300,
        "duplicates": 1,
        "unknown": 1,
        "unknown_ids": ["absent"],
        "version": 1,
        "revision": 2,
    }
    feedback = server.admin_client.get("/decisions/0").json()["feedback"]
    assert (feedback["class"], feedback["revision"]) == (labels[0][1], 1)

    server.push_model(content)
    for identifier, value in [*labels[290:310], ("absent", True)]:
        entry = {"feedback": json.dumps({"id": identifier, "class": value})}
        shared_redis.client.xadd(UPDATE_STREAM_KEY, entry)
    wait_until(lambda: shared_redis.client.xlen(UPDATE_STREAM_KEY) == 0)
    ((_, dead_letter),) = shared_redis.client.xrange("fuzzyserve:{default}:dead-letters")
    assert b"absent" in dead_letter[b"error"]
    assert server.post_feedback(labels).json()["duplicates"] == 310
    assert_learned_exactly(server.download_model(version=1), INITIAL_EXAMPLES + examples[:300])
    assert_learned_exactly(server.download_model(version=2), INITIAL_EXAMPLES + examples[300:])
    first, second = server.fetch_model_listing()["versions"]
    assert (first["served"]["labels"], first["served"]["original"]["labels"]) == (600, 600)
    assert second["served"] is None


def test_scores_are_those_of_served_and_of_original_predictions(server):
    server.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    examples = generate_examples(300, seed=1)
    original_responses, _ = classify_examples(server, examples, explain=True)
    server.post_learn(generate_examples(3000, seed=2)).raise_for_status()
    responses, labels = classify_examples(server, examples, record=True)
    server.post_learn(generate_examples(3000, seed=3)).raise_for_status()
    server.post_feedback(labels).raise_for_status()
    scores = server.fetch_model_listing()["versions"][0]["served"]
    y_true = [value for _, value in labels]
    for actual, source, predictions in (
        (scores, "served", responses),
        (scores["original"], "original", original_responses),
    ):
        accuracy = accuracy_score(y_true, [item["class"] for item in predictions])
        loss = log_loss(y_true, [item["probabilities"]["true"] for item in predictions])
        assert (actual["accuracy"], actual["log_loss"]) == pytest.approx((accuracy, loss))
        assert 0 < actual["calibration_error"] < 0.5
        metric = server.fetch_metric_sum("served_accuracy", model="default", version="1", of=source)
        assert metric == pytest.approx(accuracy)


@pytest.mark.parametrize(
    "line",
    [
        b"{",
        b'{"id": 1}',
        b'{"id": null, "class": "ok"}',
        b'{"id": 1, "class": 5}',
        b'{"id": 1, "class": "N/A"}',
        b"1,ok",
    ],
)
def test_malformed_line_refuses_request(server, line):
    server.push_model(make_alarm_rule_base())
    server.post_record(1, NORTH_FEATURES).raise_for_status()
    response = server.admin_client.post("/feedback", content=b'{"id": 1, "class": "ok"}\n' + line)
    assert (response.status_code, response.json()["line"]) == (422, 2)
    assert server.admin_client.get("/decisions/1").json()["feedback"] is None


def test_label_is_not_used_up_by_pause_or_by_incompatible_version(server):
    server.push_model(make_alarm_rule_base())
    server.post_record(1, NORTH_FEATURES).raise_for_status()
    server.admin_client.patch("/admin/models/default", json={"learning": False})
    assert server.post_feedback([(1, "ok")]).status_code == 409
    server.admin_client.patch("/admin/models/default", json={"learning": True})
    server.push_model({"features": [{"name": "other", "categories": ["a"]}]})
    (rejected,) = server.post_feedback([(1, "ok")]).json()["rejected"]
    assert (rejected["id"], "other" in rejected["error"]) == (1, True)
    server.admin_client.post("/admin/models/default/rollback").raise_for_status()
    assert server.post_feedback([(1, " OK")]).json()["learned"] == 1
    assert server.admin_client.get("/decisions/1").json()["feedback"]["class"] == "ok"


def test_original_is_served_while_learning_does_worse(server):
    training = generate_examples(3000, seed=0)
    X, y = [item["features"] for item in training], [item["class"] for item in training]
    server.push_model(serialize_estimator(AdditiveClassifier(random_state=0).fit(np.array(X), y)))
    probe = generate_examples(200, seed=1)
    original_responses, _ = classify_examples(server, probe)

    def send_labels(seed, count, is_flipped=False):
        examples = generate_examples(count, seed)
        _, labels = classify_examples(server, examples, 10_000 * seed, record=True)
        server.post_feedback([(key, value != is_flipped) for key, value in labels])
        return server.fetch_model_listing()["serving_original"]

    assert not send_labels(2, 1000)
    assert not send_labels(3, 2000, is_flipped=True)
    assert send_labels(4, 250)
    assert classify_examples(server, probe)[0] == original_responses
    response = server.post_classify(probe[0]["features"]).json()
    assert (response["original"], response["revision"]) == (True, 0)
    assert server.fetch_metric_sum("serving_original") == 1
    # With a lasting change of concept the live model is the better one.
    assert not send_labels(5, 2000, is_flipped=True)
    assert "original" not in server.post_classify(probe[0]["features"]).json()


def test_served_log_loss_of_impossible_label_is_that_of_evaluate():
    totals = ScoreTotals()
    totals.add_outcomes(Outcomes(np.array([False]), np.ones(1), np.zeros(1)))
    assert totals.log_loss == pytest.approx(log_loss([True], [0.0], labels=[False, True]))


@pytest.mark.parametrize(
    ("label_count", "input_count", "max_size"),
    [(2000, 10, 250), (50_001, 10, 2000), (9000, 7000, 250)],
)
def test_commits_grow_with_backlog_and_end_small(label_count, input_count, max_size):
    batches = list(split_into_commits(range(label_count), input_count))
    assert [label for batch in batches for label in batch] == list(range(label_count))
    assert len(batches[0]) == max(map(len, batches)) == max_size
    assert max(map(len, batches[-7:])) == 250


def test_large_request_is_learned_in_few_commits(server):
    server.push_model(make_alarm_rule_base())
    lines = encode_ndjson({"id": index, "features": NORTH_FEATURES} for index in range(17_000))
    server.admin_client.post("/classify/batch?record=true", content=lines).raise_for_status()
    result = server.post_feedback([(index, "alert") for index in range(17_000)]).json()
    assert (result["learned"], result["unknown"]) == (17_000, 0)
    assert result["revision"] < 30


def test_guard_ignores_noise_and_earlier_lead():
    rng = np.random.default_rng(0)
    true_probabilities = rng.uniform(0.5, 1, 20_000)
    is_likely = rng.random(len(true_probabilities)) < true_probabilities
    live, original = (
        np.where(is_likely, noisy, 1 - noisy)
        for noisy in (true_probabilities + rng.normal(0, 0.05, (2, len(is_likely)))).clip(0, 1)
    )
    state = GuardState(0, 0, 0)
    for batch in np.split(np.arange(len(live)), 200):
        state = update_guard(state, live[batch], original[batch])
        assert not state.serves_original
    state = update_guard(state, live, 1 - original)
    assert update_guard(state, 1 - live[:200], original[:200]).serves_original
