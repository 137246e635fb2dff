"""Hamming models in the service, alone and alongside a rule base."""

import json

import numpy as np
import pytest

from ruleengine import HammingClassifier
from tests.support.datasets import (
    NORTH_FEATURES,
    generate_mixed_data,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)
from tests.support.processes import ServerProcess, encode_ndjson

FRAME, CLASSES = generate_mixed_data(200)
REVISION_KEYS = ("model", "version", "revision")


def generate_bit_strings(count, bits, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.choice(list("01?"), (count, bits), p=[0.7, 0.29, 0.01])
    return list(map("".join, rows)), rng.choice(list("abc"), count).tolist()


def make_examples(texts, classes):
    return [
        {"features": text, "class": class_value}
        for text, class_value in zip(texts, classes, strict=True)
    ]


def classify_batch(server, content, **query):
    response = server.http_client.post(
        "/classify/batch", content=content, params=query
    ).raise_for_status()
    return list(map(json.loads, response.text.splitlines()))


@pytest.fixture
def multi_model_server(server):
    server.push_model(serialize_estimator(make_grid_classifier(3).fit(FRAME, CLASSES)))
    server.push_model(
        serialize_estimator(HammingClassifier(2, bits="all").fit(FRAME, CLASSES)), "near"
    )
    server.push_model(make_alarm_rule_base(), "alarm")
    return server


@pytest.mark.parametrize("bits", [12, 70])
def test_hamming_model_learns_and_swaps_without_compiling(server, bits):
    initial_kernels = server.list_compiled_kernels()
    (texts, classes) = generate_bit_strings(3000, bits)
    classes[-1] = "new"
    estimator = HammingClassifier(2, bits="all").fit(texts[:100], classes[:100])
    initial_content = serialize_estimator(estimator)
    server.push_model(initial_content)
    assert server.download_model() == initial_content
    for chunk in (slice(100, 101), slice(101, 200), slice(200, None)):
        server.post_learn(make_examples(texts[chunk], classes[chunk])).raise_for_status()
        estimator.partial_fit(texts[chunk], classes[chunk])
    queries = texts[::100] + generate_bit_strings(30, bits, seed=1)[0]
    lines = classify_batch(
        server, encode_ndjson({"features": text} for text in queries), explain=True
    )
    assert lines[:-1] == estimator.explain(queries)
    single = server.post_classify(queries[0], explain=True).json()
    assert {key: single[key] for key in single if key not in REVISION_KEYS} == lines[0]
    assert server.download_model() == serialize_estimator(estimator)
    assert server.fetch_model_listing()["versions"][0]["codes"] == len(set(texts))

    server.admin_client.post("/admin/models/default/checkpoint").raise_for_status()
    server.push_model(make_alarm_rule_base())
    assert server.post_classify(NORTH_FEATURES).json()["class"] == "alert"
    server.admin_client.post("/admin/models/default/rollback").raise_for_status()
    assert server.post_classify(queries[0], explain=True).json() == single
    assert server.list_compiled_kernels() == initial_kernels


def test_second_replica_loads_and_follows_hamming_model(server, shared_redis, tmp_path):
    texts, classes = generate_bit_strings(400, 30)
    estimator = HammingClassifier(4, bits="all").fit(texts[:20], classes[:20])
    server.push_model(serialize_estimator(estimator))
    server.post_learn(make_examples(texts[20:200], classes[20:200])).raise_for_status()
    with ServerProcess(tmp_path, redis_url=shared_redis.url) as replica:
        revision = server.post_learn(make_examples(texts[200:], classes[200:])).json()["revision"]
        body = encode_ndjson({"features": text} for text in texts)
        lines = classify_batch(replica, body, explain=True, min_revision=revision)
    assert lines[:-1] == estimator.partial_fit(texts[20:], classes[20:]).explain(texts)


def test_hamming_model_rejects_rule_edits(multi_model_server):
    assert multi_model_server.admin_client.get("/rules?model=near").json()["rules"] == []
    response = multi_model_server.admin_client.post(
        "/rules?model=near", json={"id": "00", "delete": True}
    )
    assert response.status_code == 422
    assert "a Hamming model has no rules to edit; it learns from examples" in response.text
    multi_model_server.admin_client.post(
        "/rules?model=alarm", json={"if": {"load": "low"}, "then": "alert"}
    )
    response = multi_model_server.admin_client.put(
        "/admin/models/alarm?force=true", content=multi_model_server.download_model("near")
    )
    assert (response.status_code, response.json()["field"]) == (409, "pinned")


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("010", "has 3 values"),
        ("01x101", "must look like"),
        ("", "must look like"),
        ("010101", "not binary"),
    ],
)
def test_invalid_bit_string_is_rejected_with_cause(multi_model_server, features, message):
    learn_response = multi_model_server.post_learn(
        [{"features": features, "class": "big"}], model="near"
    )
    for response in (multi_model_server.post_classify(features, model="near"), learn_response):
        assert (response.status_code, message in response.text) == (422, True)


def test_classify_includes_alongside_predictions_or_errors(multi_model_server):
    row = FRAME.row(0, named=True)
    url = "/classify?explain=true&alongside=near,alarm&alongside=near"
    prediction = multi_model_server.http_client.post(url, json={"id": 7, "features": row}).json()
    assert prediction.pop("alongside") == {
        name: multi_model_server.post_classify(row, model=name, explain=True).json()
        for name in ("near", "alarm")
    }
    assert prediction == {"id": 7} | multi_model_server.post_classify(row, explain=True).json()
    assert multi_model_server.post_classify(NORTH_FEATURES, alongside="alarm").status_code == 422


@pytest.mark.parametrize("explain", [False, True])
@pytest.mark.parametrize("body_format", ["csv", "ndjson"])
def test_batch_includes_alongside_prediction_in_each_line(multi_model_server, body_format, explain):
    frame = FRAME.with_row_index("id")
    if body_format == "csv":
        body = frame.write_csv().encode() + b"\n1,2\n"
    else:
        body = (
            encode_ndjson({"id": row["id"], "features": row} for row in frame.to_dicts())
            + b"\nbad\n"
        )
    *lines, error_line, summary = classify_batch(
        multi_model_server, body, alongside="near", explain=explain
    )
    *primary_lines, primary_error_line, _ = classify_batch(
        multi_model_server, body, explain=explain
    )
    alongside_lines = classify_batch(multi_model_server, body, model="near", explain=explain)[:-2]
    assert [{"id": line["id"]} | line.pop("alongside")["near"] for line in lines] == alongside_lines
    assert (lines, error_line) == (primary_lines, primary_error_line)
    assert summary["summary"]["alongside"] == {"near": {"errors": 1, "version": 1}}


def test_batch_reports_errors_of_incompatible_alongside_model(multi_model_server):
    line, summary = classify_batch(
        multi_model_server, encode_ndjson([{"features": FRAME.row(0)}]), alongside="alarm"
    )
    assert "class" in line
    assert "takes 2" in line["alongside"]["alarm"]["error"]
    assert summary["summary"]["alongside"]["alarm"]["errors"] == 1
    response = multi_model_server.http_client.post(
        "/classify/batch?alongside=alarm", content=FRAME.write_csv()
    )
    assert (response.status_code, "'alarm'" in response.text, "load" in response.text) == (
        422,
        True,
        True,
    )


def test_learn_commits_each_model_independently_and_once(multi_model_server):
    examples = make_examples(FRAME[:3].to_dicts(), ["big", "new", "red"])
    response = multi_model_server.post_learn(
        examples, idempotency_key="once", alongside="near,alarm"
    )
    report = response.json()
    committed = {"learned": 3, "version": 1, "revision": 1}
    error = report["alongside"].pop("alarm")
    assert report == committed | {"alongside": {"near": committed}}
    assert (error["status"], error["field"], error["line"]) == (422, "load", 1)
    assert (
        multi_model_server.post_learn(
            examples, idempotency_key="once", alongside="near,alarm"
        ).json()
        == response.json()
    )

    response = multi_model_server.post_learn(examples, model="alarm", alongside="near")
    assert (response.status_code, response.json()["field"]) == (422, "load")
    assert response.json()["alongside"] == {"near": committed | {"revision": 2}}
    assert [
        multi_model_server.fetch_model_listing(name)["learned"]
        for name in ("default", "near", "alarm")
    ] == [
        3,
        6,
        0,
    ]


@pytest.mark.parametrize(
    ("alongside", "status"),
    [("absent", 404), ("default", 422), ("", 422), ("a%b", 422), ("a,b,c,d,e,f,g,h,i", 422)],
)
def test_invalid_alongside_name_rejects_request(multi_model_server, alongside, status):
    example = {"features": FRAME.row(0), "class": "big"}
    for route in ("/classify", "/classify/batch", "/learn"):
        response = multi_model_server.admin_client.post(
            route, params={"alongside": alongside}, json=example
        )
        assert (response.status_code, response.json()["field"]) == (status, "alongside")
    assert multi_model_server.fetch_model_listing()["learned"] == 0
