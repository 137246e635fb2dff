"""`/learn` on one server."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import ruleengine
from tests.support.datasets import (
    CHI_FAMILIES,
    NORTH_FEATURES,
    fit_chi_family,
    generate_mixed_data,
    make_alarm_rule_base,
    serialize_estimator,
)
from tests.support.processes import encode_ndjson
from tests.support.streams import (
    assert_learned_exactly,
    fit_model_bytes,
    generate_examples,
    make_empty_rule_base,
    make_labeled_example,
)


def test_empty_model_learns_classes_and_categories(server):
    server.push_model(make_empty_rule_base())
    assert server.post_classify(NORTH_FEATURES).json()["class"] is None
    response = server.admin_client.post(
        "/learn", content=json.dumps(make_labeled_example("alert"), indent=2)
    )
    assert response.json() == {"learned": 1, "version": 1, "revision": 1}
    more_examples = [
        make_labeled_example("ok", 0),
        make_labeled_example("grün {x}", 5, "öst"),
        make_labeled_example("gap", None, "south"),
    ]
    assert server.post_learn(more_examples).json() == {"learned": 3, "version": 1, "revision": 2}
    for example in (make_labeled_example("alert"), *more_examples):
        prediction = server.post_classify(example["features"]).json()
        assert (prediction["class"], prediction["revision"]) == (example["class"], 2)
        assert "novel" not in prediction
    lines = server.http_client.post(
        "/classify/batch", content=encode_ndjson(more_examples)
    ).text.splitlines()
    assert [json.loads(line)["class"] for line in lines[:-1]] == ["ok", "grün {x}", "gap"]


def test_learn_accepts_gzip_bom_and_crlf(server):
    server.push_model(make_empty_rule_base())
    body = b"\xef\xbb\xbf" + encode_ndjson(
        [make_labeled_example(1), make_labeled_example(2, 0)]
    ).replace(b"\n", b"\r\n\r\n")
    headers = {"content-encoding": "gzip"}
    response = server.admin_client.post("/learn", content=gzip.compress(body), headers=headers)
    assert response.json()["learned"] == 2
    assert server.post_classify([0, "north"]).json()["class"] == 2


def test_stream_equals_offline_fit_with_compact_hashes(server, shared_redis):
    examples = generate_examples(12_000, seed=0)
    server.push_model(fit_model_bytes(examples[:20]))
    for start, stop in ((20, 21), (21, 300), (300, 6000), (6000, None)):
        server.post_learn(examples[start:stop]).raise_for_status()
    assert_learned_exactly(server.download_model(), examples)
    buckets = [key for key in shared_redis.list_key_names() if key.rsplit(":")[-1].isdigit()]
    assert len(buckets) > 20
    assert max(map(shared_redis.client.hlen, buckets)) < 400
    server.delete_models()
    assert shared_redis.list_key_names() == {"fuzzyserve:store", "fuzzyserve:workers"}


@pytest.mark.parametrize("family", CHI_FAMILIES)
def test_stored_model_predicts_like_learning_worker(server, family):
    (frame, classes) = generate_mixed_data(400)
    (more_frame, more_classes) = generate_mixed_data(900, seed=1)
    server.push_model(serialize_estimator(fit_chi_family(family, frame, classes)))
    pairs = zip(more_frame.to_dicts(), more_classes.tolist(), strict=True)
    examples = [{"features": row, "class": class_value} for row, class_value in pairs]
    for example in examples[300::3]:
        example["features"] |= {"colour": "violet", "size": None}
        example["class"] = "new"
    for start in range(0, len(examples), 300):
        server.post_learn(examples[start : start + 300]).raise_for_status()
    server.push_model(server.download_model(), "copy")

    def fetch_classes(name):
        response = server.http_client.post(
            f"/classify/batch?model={name}", content=encode_ndjson(examples)
        )
        return [json.loads(line)["class"] for line in response.text.splitlines()[:-1]]

    assert fetch_classes("default") == fetch_classes("copy")
    assert "new" in fetch_classes("default")


@pytest.mark.parametrize(
    ("line", "field", "message"),
    [
        (b"{", None, "not valid JSON"),
        (b"\xff", None, "not valid JSON"),
        (b"[]", "features", "must look like"),
        (b"load,region,class", None, "not a table"),
        (b'{"features": [1], "class": "ok"}', "features", "takes 2"),
        (b'{"features": {"load": 1}, "class": "ok"}', "region", "is absent"),
        (b'{"features": ["1", "north"], "class": "ok"}', "load", "must be a number"),
        (b'{"features": [1e308, "north"], "class": "ok"}', "load", "exceeds 1e+300"),
        (b'{"features": [1, 2], "class": "ok"}', "region", "must be text"),
        (b'{"features": [1, ["a"]], "class": "ok"}', "region", "must be text"),
        (b'{"features": [null, null], "class": "ok"}', "features", "missing"),
        (b'{"features": [1, "north"]}', "class", "missing"),
        (b'{"features": [1, "north"], "class": null}', "class", "missing"),
        (b'{"features": [1, "north"], "class": 1}', "class", "must be like"),
        (b'{"features": [1, "north"], "class": ["ok"]}', "class", "must be text"),
        (b'{"features": [1, "north"], "class": {}}', "class", "must be text"),
        (b'{"features": [1, "north"], "class": 1e999}', None, "not valid JSON"),
        (b'{"features": [1, "north"], "class": "\\ud800"}', None, "not valid JSON"),
        (b'{"features": [1, "north"], "class": "\xff"}', None, "not valid JSON"),
    ],
)
def test_invalid_line_rejects_request_with_line_number(server, line, field, message):
    server.push_model(make_alarm_rule_base())
    initial_content = server.download_model()
    valid_examples = encode_ndjson([make_labeled_example("new", 5, "east")])
    response = server.post_learn(valid_examples + b"\n" + line + b"\n" + valid_examples)
    assert response.status_code == 422
    assert response.json()["line"] == 3
    assert response.json()["field"] == field
    assert message in response.json()["error"]
    assert server.download_model() == initial_content
    assert server.post_classify(NORTH_FEATURES).json()["revision"] == 0


def test_invalid_requests_are_rejected_with_cause(server):
    server.push_model(make_alarm_rule_base())
    valid_examples = [make_labeled_example("ok")]
    for response, status, message in (
        (server.post_learn(b" \n"), 422, "no example"),
        (server.post_learn(valid_examples * 20_000), 413, "1,000,000 bytes"),
        (server.post_learn(valid_examples, model="other"), 404, "'other'"),
        (server.post_learn(valid_examples, model="a}b"), 422, "not a model name"),
        (server.post_learn(valid_examples, modle="default"), 422, "modle"),
        (server.post_learn(valid_examples, ""), 422, "Idempotency-Key"),
        (server.post_learn(valid_examples, "k" * 256), 422, "Idempotency-Key"),
        (server.post_learn(encode_ndjson(valid_examples * 2).replace(b"\n", b"")), 422, "curl -d"),
    ):
        assert (response.status_code, message in response.json()["error"]) == (status, True), (
            response.text
        )
    assert server.fetch_model_listing()["revision"] == 0


def test_grouped_requests_succeed_or_fail_independently(server):
    initial_examples = generate_examples(20, seed=0)
    batches = [generate_examples(1 + seed % 7, seed) for seed in range(1, 121)]
    server.push_model(fit_model_bytes(initial_examples))
    bodies = [
        encode_ndjson(chunk) + b"bad" * (index % 5 == 0) for index, chunk in enumerate(batches)
    ]
    with ThreadPoolExecutor(16) as executor:
        responses = [response.json() for response in executor.map(server.post_learn, bodies)]
    for index, (chunk, response) in enumerate(zip(batches, responses, strict=True)):
        assert (
            response["learned"] == len(chunk) if index % 5 else response["line"] == len(chunk) + 1
        )
    valid_examples = [
        example for index, chunk in enumerate(batches) if index % 5 for example in chunk
    ]
    assert_learned_exactly(server.download_model(), initial_examples + valid_examples)


def test_retry_returns_first_response_after_swap(server):
    server.push_model(make_alarm_rule_base())
    examples = [make_labeled_example("ok"), make_labeled_example("ok", 5)]
    key = "a key {with} spaces:*"
    with ThreadPoolExecutor() as executor:
        responses = list(executor.map(lambda _: server.post_learn(examples, key).json(), range(6)))
    assert responses == [{"learned": 2, "version": 1, "revision": 1}] * 6
    server.push_model(make_alarm_rule_base())
    assert server.post_learn(examples, key).json() == responses[0]
    conflict = server.post_learn(examples[:1], key)
    assert (conflict.status_code, conflict.json()["field"]) == (409, "Idempotency-Key")
    assert [example["learned"] for example in server.fetch_model_listing()["versions"]] == [2, 0]


def test_learn_accepts_idempotency_key_of_rejected_request(server):
    server.push_model(make_alarm_rule_base())
    assert server.post_learn([make_labeled_example(None)], "key").status_code == 422
    assert server.post_learn([make_labeled_example("ok")], "key").json()["learned"] == 1


def test_listing_reports_prequential_accuracy(server):
    server.push_model(make_empty_rule_base())
    assert server.fetch_model_listing()["accuracy"] is None
    server.post_learn([make_labeled_example("a")])
    server.post_learn([make_labeled_example("a")] * 3)
    assert server.fetch_model_listing()["accuracy"] == 0.75
    assert server.fetch_model_listing()["learned"] == 4
    server.post_learn([make_labeled_example("a")] * 1900 + [make_labeled_example("b", 0)] * 100)
    (version,) = server.fetch_model_listing()["versions"]
    assert (version["accuracy"], version["accuracy_window"], version["rules"]) == (0.9, 1000, 2)


def test_evicted_rules_are_deleted_from_redis(server, shared_redis):
    server.push_model(make_empty_rule_base(max_rules=10))
    for start in range(0, 60, 6):
        server.post_learn(
            [make_labeled_example("ok", 0, f"r{start + index}") for index in range(6)]
        )
    (bucket,) = (
        key for key in shared_redis.list_key_names() if key.endswith(":0") and "original" not in key
    )
    assert shared_redis.client.hlen(bucket) == 1 + 10
    server.push_model(server.download_model(), "copy")
    assert server.fetch_model_listing("copy")["versions"][0]["antecedents"] == 10


def test_unreached_min_revision_returns_503(server):
    server.push_model(make_alarm_rule_base())
    response = server.post_classify(NORTH_FEATURES, min_revision=1)
    assert (response.status_code, response.json()["field"]) == (503, "min_revision")
    assert server.post_classify(NORTH_FEATURES, min_revision=-1).status_code == 422
    assert server.post_classify(NORTH_FEATURES, min_revision=1, model="other").status_code == 404


@pytest.mark.parametrize("estimator_name", ["HammingClassifier", "ComplexFuzzyClassifier"])
def test_evictions_are_stored_in_redis(server, estimator_name):
    examples = generate_examples(600, seed=0)
    rows, classes = ([example[key] for example in examples] for key in ("features", "class"))
    parameters = {"bits": 24} if estimator_name == "HammingClassifier" else {}
    estimator = getattr(ruleengine, estimator_name)(max_rules=50, **parameters)
    server.push_model(serialize_estimator(estimator.fit(rows[:300], classes[:300])))
    for start in range(300, 600, 30):
        server.post_learn(examples[start : start + 30]).raise_for_status()
        estimator.partial_fit(rows[start : start + 30], classes[start : start + 30])
    assert 50 in estimator.model_.get_size_stats().values()
    assert server.download_model() == serialize_estimator(estimator)
