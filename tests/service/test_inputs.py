"""Nulls, spellings, weights and new classes through every HTTP interface."""

import io
import json
import subprocess

import numpy as np
import polars as pl
import pytest

from fuzzyserve.client.client import Client
from fuzzyserve.updates import planning
from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from ruleengine.core.persistence import read_model
from ruleengine.utils.errors import InputError
from tests.support.datasets import make_grid_classifier, serialize_estimator
from tests.support.processes import ADMIN_TOKEN, FUZZYSERVE_COMMAND, encode_ndjson

RNG = np.random.default_rng(0)
X = pl.DataFrame(
    {"income": RNG.normal(50, 15, 400), "state": RNG.choice(["Ohio", "New York"], 400)}
)
Y = np.where((X["state"] == "Ohio") & (X["income"] > 40), "fraud", "ok")
ESTIMATORS = [
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
]


def classify_batch(server, body, **query):
    response = server.http_client.post("/classify/batch", content=body, params=query)
    return [json.loads(line) for line in response.iter_lines()][:-1]


def infer_tensors(server, incomes, states):
    columns = (("income", "FP64", incomes), ("state", "BYTES", states))
    inputs = [
        {"name": name, "datatype": datatype, "shape": [len(data)], "data": data}
        for name, datatype, data in columns
    ]
    return server.http_client.post("/v2/models/default/infer", json={"inputs": inputs}).json()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_all_interfaces_match_category_spellings(server, estimator):
    server.push_model(serialize_estimator(estimator().fit(X, Y)))
    expected = server.post_classify([70, "Ohio"]).json()
    assert expected["class"] == "fraud"
    for spelling in ("ohio", " OHIO ", "Ohio."):
        assert server.post_classify([70, spelling]).json() == expected
        bodies = (encode_ndjson([{"features": [70, spelling]}]), f"income,state\n70,{spelling}\n")
        for body in bodies:
            assert classify_batch(server, body)[0].items() <= expected.items()
        assert infer_tensors(server, [70], [spelling])["outputs"][0]["data"] == ["fraud"]

    server.post_learn([{"features": [70, "ohio"], "class": "Fraud "}]).raise_for_status()
    metadata = server.admin_client.get("/metadata").json()
    assert metadata["classes"] == ["fraud", "ok"]
    assert metadata["features"][1]["categories"] == ["New York", "Ohio"]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_all_interfaces_report_and_count_imputed_values(server, estimator):
    server.push_model(serialize_estimator(estimator().fit(X, Y)))
    count_before = server.fetch_metric_sum("imputed_total", model="default")
    rows = [[None, "Ohio"], [70, "Ohio"], [70, None], [None, "New York"], [70, "N/A"]]
    expected = [["income"], None, ["state"], ["income"], ["state"]]
    single_predictions = [server.post_classify(row).json() for row in rows]
    assert [prediction.get("imputed") for prediction in single_predictions] == expected

    csv = "income,state\n,Ohio\n70,Ohio\n70,\nNA,New York\n70,N/A\n"
    for body in (encode_ndjson({"features": row} for row in rows), csv):
        for explain in (False, True):
            predictions = classify_batch(server, body, explain=explain)
            assert [prediction.get("imputed") for prediction in predictions] == expected
            assert [prediction["confidence"] for prediction in predictions] == [
                single["confidence"] for single in single_predictions
            ]

    assert infer_tensors(server, [70], [""])["parameters"]["imputed"] == "state"
    assert (
        infer_tensors(server, [None, 70], ["Ohio", ""])["parameters"]["imputed"] == "income,state"
    )
    assert "imputed" not in infer_tensors(server, [70], ["Ohio"])["parameters"]
    assert server.fetch_metric_sum("imputed_total", model="default") - count_before == 5 * 4 + 3


def test_predict_command_reports_imputed_values(tmp_path):
    ChiClassifier().fit(X, Y).save(tmp_path / "model")
    (tmp_path / "rows.csv").write_text("income,state\n,Ohio\n70,Ohio\n,Ohio\n")
    command = [*FUZZYSERVE_COMMAND, "predict", tmp_path / "model", tmp_path / "rows.csv"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr == "Imputed 2 missing values of 'income'.\n"
    assert result.stdout.count("fraud") == 3


@pytest.mark.parametrize(
    "estimator",
    [
        AdditiveClassifier(forgetting=0),
        make_grid_classifier(forgetting=0),
        ComplexFuzzyClassifier(),
        HammingClassifier(),
    ],
)
def test_learn_applies_weights_like_partial_fit(server, estimator):
    server.push_model(serialize_estimator(estimator.fit(X, Y)))
    weights = np.tile([0, 0.25, 3, 1e-30], 25)
    with Client(server.url, token=ADMIN_TOKEN) as client:
        assert client.learn(X[:100], Y[::-1][:100], weights=weights)["learned"] == 75
    estimator.partial_fit(X[:100], Y[::-1][:100], sample_weight=weights)
    served_estimator = estimator.from_model(read_model(io.BytesIO(server.download_model())))
    assert served_estimator.predict_proba(X) == pytest.approx(estimator.predict_proba(X))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_zero_weight_example_does_not_change_model(server, estimator):
    server.push_model(model_file := serialize_estimator(estimator().fit(X, Y)))
    response = server.post_learn([{"features": [None, "Utah"], "class": "new", "weight": 0}])
    assert response.json()["learned"] == 0
    assert server.download_model() == model_file


@pytest.mark.parametrize("weight", [-1, "2", True, None, 1e60, [1], 10**400])
def test_learn_rejects_invalid_weight(server, weight):
    server.push_model(serialize_estimator(make_grid_classifier().fit(X, Y)))
    example = {"features": [70, "Ohio"], "class": "ok"}
    body = "\n".join(map(json.dumps, [example, example | {"weight": weight}])).encode()
    response = server.post_learn(body)
    assert (response.status_code, response.json()["line"]) == (422, 2)
    assert server.fetch_model_listing()["learned"] == 0


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_learn_rejects_more_than_twenty_new_classes(server, estimator):
    server.push_model(serialize_estimator(estimator().fit(X, Y)))
    examples = [{"features": [70, "Ohio"], "class": f"id-{number}"} for number in range(21)]
    response = server.post_learn(examples)
    assert (response.status_code, response.json()["field"]) == (422, "class")
    assert "would add 21 classes" in response.json()["error"]
    assert server.post_learn(examples[:20]).json()["learned"] == 20


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_new_class_is_rejected_over_class_sum_limit(estimator, monkeypatch):
    model = estimator().fit(X, Y).model_.to_online_model()
    monkeypatch.setattr(
        planning, "MAX_CLASS_SUM_BYTES", 8 * 3 * max(model.get_size_stats().values())
    )
    lines = [
        encode_ndjson([{"features": [70, "Ohio"], "class": name}]) for name in ("id-1", "id-2")
    ]
    assert planning.plan_examples(model, lines[:1]).results == [1]
    with pytest.raises(InputError, match=r"4 classes in each of \d+ entries would exceed"):
        planning.plan_examples(model, lines)


@pytest.mark.parametrize("estimator", [ChiClassifier, CompactClassifier, ComplexFuzzyClassifier])
def test_rule_routes_accept_any_class_spelling(server, estimator):
    server.push_model(serialize_estimator(estimator().fit(X, Y)))
    rules = server.admin_client.get("/rules?class=ok").json()["rules"]
    assert server.admin_client.get("/rules?class=OK").json()["rules"] == rules
    server.admin_client.post(
        "/rules", json={"id": rules[0]["id"], "then": " FRAUD"}
    ).raise_for_status()
    assert rules[0]["id"] in server.admin_client.get("/rules?class=fraud").text


def test_written_rule_accepts_any_category_spelling(server):
    features = [{"name": "state", "categories": ["Ohio", "New York"]}]
    rule = {"if": {"state": "ohio"}, "then": "Fraud"}
    server.push_model({"features": features, "classes": ["fraud", "ok"], "rules": [rule]})
    server.admin_client.post("/rules", json={"if": {"state": {"not": ["OHIO "]}}, "then": "OK"})
    rules = server.admin_client.get("/rules").json()["rules"]
    assert [(rule["if"]["state"], rule["then"]) for rule in rules] == [
        ("Ohio", "fraud"),
        ({"not": ["Ohio"]}, "ok"),
    ]


def test_rule_base_without_classes_accepts_many_in_first_request(server):
    server.push_model({"features": [{"name": "load", "labels": {"low": 0, "high": 99}}]})
    examples = [{"features": [number], "class": number} for number in range(100)]
    assert server.post_learn(examples).json()["learned"] == 100
