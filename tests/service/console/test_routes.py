"""The console's files, and the routes that it uses."""

import re
from importlib.resources import files

import numpy as np
import polars as pl
import pytest

from ruleengine import AdditiveClassifier
from tests.support.datasets import (
    NORTH_FEATURES,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)
from tests.support.loans import LOAN_POLICY, find_declined_payer, fit_loan_model


def test_console_files_are_served_with_strict_csp(server):
    directory = files("fuzzyserve") / "console"
    for name in (path.relative_to(directory).as_posix() for path in directory.rglob("*.*")):
        response = server.http_client.get("/" if name == "index.html" else f"/console/{name}")
        assert response.is_success
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert set(re.findall(r"'(.+?)'", policy)) == {"none", "self", "script"}
    for path in ("/console/absent.js", "/console/index.html", "/console/..%2Fserver.py"):
        assert server.http_client.get(path).status_code == 404


def test_metadata_has_example_and_requested_category_count(server):
    locations = [f"place {number}" for number in range(1500)]
    server.push_model(
        {
            "features": [
                make_alarm_rule_base()["features"][0],
                {"name": "where", "categories": locations},
            ]
        }
    )
    load, where = server.http_client.get("/metadata").json()["features"]
    assert load == {"name": "load", "type": "continuous", "low": 0, "high": 10, "example": 5}
    assert (where["categories"], where["count"]) == (locations[:1000], 1500)
    assert server.post_classify([load["example"], where["example"]]).is_success
    response = server.http_client.get("/metadata?categories=2000")
    assert response.json()["features"][1]["categories"] == locations


def test_sketch_returns_label_or_rule_curves(server):
    server.push_model(make_alarm_rule_base())
    request_body = {"features": ["load", "region"]}
    high = {"feature": "load", "name": "high", "points": [[5, 0], [10, 1]]}
    assert server.http_client.post("/sketch", json=request_body).json()["shapes"][2:] == [high]
    request_body["rule"] = server.post_classify(NORTH_FEATURES, explain=True).json()["rule"]["id"]
    response = server.http_client.post("/sketch", json=request_body)
    assert response.json()["shapes"] == [
        high | {"name": "load is high (about 10)"},
        {"feature": "region", "name": "region is north", "points": []},
    ]


@pytest.mark.parametrize(
    ("request_body", "field"),
    [
        ({}, "features"),
        ({"features": ["other"]}, "features"),
        ({"features": ["load"] * 25}, "features"),
        ({"features": [], "rule": "0909"}, "rule"),
    ],
)
def test_invalid_sketch_request_is_rejected(server, request_body, field):
    server.push_model(make_alarm_rule_base())
    response = server.http_client.post("/sketch", json=request_body)
    assert (response.status_code, response.json()["field"]) == (422, field)


def test_activity_returns_metrics_and_requires_admin_token(server):
    server.push_model(make_alarm_rule_base(), "counted")
    for features in (NORTH_FEATURES, NORTH_FEATURES, {"load": 9, "region": "east"}):
        server.post_classify(features, model="counted")
    server.post_learn(
        [{"features": NORTH_FEATURES, "class": class_value} for class_value in ("alert", "ok")],
        model="counted",
    )
    assert server.http_client.get("/activity").status_code == 401
    (model,) = server.admin_client.get("/activity").json()["models"]
    counts = {"answers": 3, "uncovered": 1, "novel": 1, "learned": 2, "accuracy": 0.5}
    assert model.items() >= (counts | {"name": "counted", "version": 1, "revision": 1}).items()
    assert model["sizes"]["rules"] == server.fetch_metric_sum("model_size", of="rules")


def test_models_checks_token_and_lists_all_only_with_one(server):
    for name in ("a", "b"):
        server.push_model(make_alarm_rule_base(), name)
    model = {
        "kind": "rules",
        "version": 1,
        "revision": 0,
        "original": False,
        "policy_revision": None,
    }
    assert server.http_client.get("/models?model=b").json() == {
        "token": None,
        "complete": False,
        "models": [model | {"name": "b"}],
    }
    listing = server.admin_client.get("/models").json()
    assert (listing["token"], [item["name"] for item in listing["models"]]) == ("admin", ["a", "b"])
    assert (
        server.http_client.get("/models", headers={"authorization": "Bearer x"}).status_code == 401
    )


def fetch_typical_example(client):
    return {item["name"]: item["typical"] for item in client.get("/profile").json()["inputs"]}


def test_profile_has_medians_and_modes_by_importance(server):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "noise": rng.normal(size=1000),
            "job": rng.choice(
                np.array(["artist", "clerk", None]), 1000, p=[0.2, 0.6, 0.2]
            ).tolist(),
            "income": [None if index % 5 == 0 else rng.lognormal(8) for index in range(1000)],
        }
    )
    classes = (frame["income"].fill_null(0) > 3000) | (frame["job"].eq_missing("artist"))
    estimator = AdditiveClassifier().fit(frame, classes)
    server.push_model(serialize_estimator(estimator))
    example = fetch_typical_example(server.http_client)
    assert list(example)[:2] == ["income", "job"]
    assert example["job"] == "clerk"
    assert example["income"] == pytest.approx(frame["income"].median(), rel=0.05)


def test_profile_hides_rare_mode_without_token(server):
    frame = pl.DataFrame({"person": ["ann", "ann", "bob"]})
    server.push_model(serialize_estimator(make_grid_classifier().fit(frame, [0, 0, 1])))
    assert fetch_typical_example(server.admin_client) == {"person": "ann"}
    assert fetch_typical_example(server.http_client)["person"] not in frame["person"]


@pytest.mark.parametrize(("copy_count", "is_public"), [(10, True), (2, False)])
def test_profile_moves_uncovered_example_into_rule_unless_it_is_withheld(
    server, copy_count, is_public
):
    corners = np.repeat([[0.0, 9, 9], [9, 0, 9], [9, 9, 0]], copy_count, axis=0)
    rows = corners + np.random.default_rng(0).random(corners.shape)
    estimator = make_grid_classifier(3, partition="uniform").fit(
        rows, np.repeat([*"abc"], copy_count)
    )
    server.push_model(serialize_estimator(estimator))
    assert server.post_classify(fetch_typical_example(server.admin_client)).json()["covered"]
    answer = server.post_classify(fetch_typical_example(server.http_client)).json()
    assert answer["covered"] == is_public


def test_additive_effects_equal_contributions_of_rules(server):
    server.push_model(fit_loan_model())
    query = {"feature": "job", "class": "defaulted"}
    (grid,) = server.admin_client.get("/effects/features", params=query).json()["grids"]
    rules = server.admin_client.get("/rules/search?feature=job&limit=1000").json()["rules"]
    expected = {
        rule["if"]["job"]: rule["contributions"]["defaulted"] - rule["contributions"]["repaid"]
        for rule in rules
        if len(rule["if"]) == 1
    }
    scores = dict(zip(grid["axes"][0]["terms"], grid["series"][0]["scores"], strict=True))
    assert scores == pytest.approx(expected)
    assert sum(grid["supports"]) == pytest.approx(2000)


def test_probed_effects_equal_probabilities_of_classify(server):
    server.push_model(make_alarm_rule_base())
    example = fetch_typical_example(server.admin_client)
    (grid,) = server.admin_client.get("/effects/features?feature=load").json()["grids"]
    probabilities = [
        server.post_classify(example | {"load": load}).json()["probabilities"]["alert"]
        for load in grid["axes"][0]["positions"]
    ]
    assert grid["series"] == [{"class": "alert", "scores": pytest.approx(probabilities)}]
    assert len(set(probabilities)) > 1


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/effects/features?feature=absent", "feature"),
        ("/effects/interactions?class=absent", "class"),
        ("/rules/search?feature=load&value=high", "value"),
        ("/rules/search?sort=name", "sort"),
    ],
)
def test_inspection_needs_admin_token_and_valid_query(server, path, field):
    server.push_model(make_alarm_rule_base())
    assert server.http_client.get(path).status_code == 401
    response = server.admin_client.get(path)
    assert (response.status_code, response.json()["field"]) == (422, field)


def test_policy_trial_decides_like_classify_without_storing_or_counting(loan_server):
    path, features = "/admin/models/default/policy/trial", find_declined_payer(loan_server)
    served = loan_server.post_classify(features).json()
    answer_count = loan_server.fetch_metric_sum("answers_total")
    body = {"policy": LOAN_POLICY, "example": {"features": features}}
    answer = loan_server.admin_client.post(path, json=body).json()["answer"]
    assert answer == {key: served[key] for key in answer}
    assert answer["decided_by"] == "high-risk"
    trial = loan_server.admin_client.post(path, json=body | {"policy": {"default": "other"}}).json()
    assert trial["answer"]["decision"] == "other"
    assert loan_server.fetch_metric_sum("answers_total") == answer_count > 0
    assert loan_server.fetch_model_listing()["policy_revision"] == 1
    for invalid_body in (
        {},
        {"policy": {"immutable": ["x"]}},
        body | {"example": {"features": {}}},
    ):
        assert loan_server.admin_client.post(path, json=invalid_body).status_code == 422


def test_policy_rule_outline_has_no_operands(loan_server):
    def fetch_outline(name):
        return loan_server.http_client.get("/policy/rule", params={"name": name})

    for name, fields, probability in (
        ("minor", ["age"], {}),
        ("high-risk", [], {"defaulted": ["gte"]}),
        ("default", [], {"defaulted": []}),
    ):
        expected = {"policy_revision": 1, "fields": fields, "probability": probability}
        assert fetch_outline(name).json() == expected
    assert fetch_outline("absent").status_code == 404
