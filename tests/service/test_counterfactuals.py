"""`/classify?counterfactual=true`, checked by applying the changes and classifying again."""

import numpy as np
import polars as pl
import pytest

from fuzzyserve.server.demo_loans import TARGET, generate_loans
from ruleengine import AdditiveClassifier
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base, serialize_estimator

POLICY_PATH = "/admin/models/default/policy"
LOANS = generate_loans(2000)
X, Y = LOANS.drop(TARGET), LOANS[TARGET]
ROWS = [row | {"country": "FR"} for row in X[:30].to_dicts()]
POLICY = {
    "rules": [
        {"name": "embargo", "if": {"country": {"in": ["XA"]}}, "then": "decline"},
        {"name": "minor", "if": {"age": {"lt": 18}}, "then": "decline"},
        {"name": "large", "if": {"amount": {"gt": 25_000}}, "then": "review"},
        {"name": "high-risk", "probability": {"defaulted": {"gte": 0.3}}, "then": "decline"},
        {"name": "unsure", "probability": {"defaulted": {"gte": 0.1}}, "then": "review"},
    ],
    "default": "approve",
    "immutable": ["age", "late_payments"],
}


@pytest.fixture(scope="module")
def estimator():
    return AdditiveClassifier().fit(X, Y)


def fetch_counterfactual(server, features, client=None):
    """Return the counterfactual, after checking that the server agrees with it."""
    client = client or server.admin_client
    response = client.post("/classify?counterfactual=true", json={"features": features})
    answer = response.raise_for_status().json()
    counterfactual = answer.pop("counterfactual")
    assert answer == server.post_classify(features).json()
    if counterfactual:
        changed = server.post_classify(features | counterfactual["changes"]).json()
        assert counterfactual["class"] == changed["class"]
        assert counterfactual["decision"] == changed.get("decision")
        key = "decision" if "decision" in answer else "class"
        assert changed[key] != answer[key]
    return counterfactual


def fetch_counterfactuals(server, rows=ROWS):
    return [fetch_counterfactual(server, row) for row in rows]


def test_counterfactuals_follow_the_policy(server, estimator):
    server.push_model(serialize_estimator(estimator))
    without_policy = fetch_counterfactuals(server)
    assert without_policy == estimator.find_counterfactuals(ROWS)

    server.admin_client.put(POLICY_PATH, json=POLICY).raise_for_status()
    counterfactuals = fetch_counterfactuals(server)
    assert counterfactuals == estimator.find_counterfactuals(ROWS, POLICY)
    assert {item["decision"] for item in counterfactuals} == {"approve", "review", "decline"}
    assert all(item["changes"].keys().isdisjoint(POLICY["immutable"]) for item in counterfactuals)
    for fixed_input in ({"age": 17}, {"country": "XA"}):
        assert fetch_counterfactual(server, ROWS[0] | fixed_input) is None

    server.admin_client.delete(POLICY_PATH).raise_for_status()
    assert fetch_counterfactuals(server) == without_policy


def test_counterfactuals_follow_learning(server, estimator):
    server.push_model(serialize_estimator(estimator))
    immutable = [name for name in X.columns if name != "job"]
    server.admin_client.put(POLICY_PATH, json={"immutable": immutable}).raise_for_status()
    history = [fetch_counterfactuals(server)]
    # These change only the contributions, then the categories, and then the classes.
    for job, class_value in (("freelance", "repaid"), ("pilot", "defaulted"), ("spy", "fraud")):
        examples = [{"features": row | {"job": job}, "class": class_value} for row in ROWS]
        others = [{"features": row, "class": Y[index]} for index, row in enumerate(ROWS)]
        pairs = zip(examples, others, strict=True)
        server.post_learn([item for pair in pairs for item in pair] * 20).raise_for_status()
        history.append(fetch_counterfactuals(server))
        assert history[-1] != history[-2]
    jobs = [{item["changes"]["job"] for item in items if item} for items in history]
    assert "pilot" in jobs[2]
    assert "spy" in jobs[3]


def test_rare_category_needs_a_token(server):
    frame = pl.DataFrame({"shop": ["north", "south"] * 100 + ["Jane Doe"] * 4})
    weights = np.where(frame["shop"] == "Jane Doe", 20.5, 1)
    estimator = AdditiveClassifier().fit(frame, frame["shop"] == "Jane Doe", weights)
    server.push_model(serialize_estimator(estimator))
    assert fetch_counterfactual(server, {"shop": "north"})["changes"] == {"shop": "Jane Doe"}
    assert fetch_counterfactual(server, {"shop": "north"}, server.http_client) is None


@pytest.mark.parametrize(("sent", "value_type"), [("12,50 €", str), (12.5, float), (None, float)])
def test_number_with_a_unit_is_written_as_it_was_sent(server, sent, value_type):
    prices = np.arange(200) * 0.37
    texts = [f"{price:.2f} €".replace(".", ",") for price in prices]
    estimator = AdditiveClassifier().fit(
        pl.DataFrame({"price": texts, "size": [1, 2] * 100}), prices > 50
    )
    server.push_model(serialize_estimator(estimator))
    price = fetch_counterfactual(server, {"price": sent, "size": 1})["changes"]["price"]
    assert type(price) is value_type
    assert value_type is float or (price.endswith(" €") and "." not in price)


def test_counterfactual_combines_with_other_options(server, estimator):
    server.push_model(serialize_estimator(estimator))
    server.push_model(serialize_estimator(estimator), "other")
    expected = fetch_counterfactual(server, ROWS[0])
    options = {"counterfactual": True, "explain": True, "alongside": "other"}
    answer = server.post_classify(list(X.row(0)), **options).json()
    for item in (answer, answer["alongside"]["other"]):
        assert item["counterfactual"] == expected
        assert item["reasons"]
    recorded = server.post_record("a17", ROWS[0], counterfactual=True).json()
    assert recorded["counterfactual"] == expected
    assert server.admin_client.get("/decisions/a17").json()["response"] == recorded
    assert "counterfactual" not in server.post_classify(ROWS[0], counterfactual=False).json()


def test_other_kinds_and_batches_are_rejected(server, estimator):
    server.push_model(make_alarm_rule_base())
    response = server.post_classify(NORTH_FEATURES, counterfactual=True)
    assert (response.status_code, response.json()["field"]) == (422, "counterfactual")
    assert "need an additive model" in response.json()["error"]

    server.push_model(serialize_estimator(estimator))
    response = server.http_client.post(
        "/classify/batch?counterfactual=true", json={"features": ROWS[0]}
    )
    assert (response.status_code, response.json()["field"]) == (422, "counterfactual")
