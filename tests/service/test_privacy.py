"""What a caller without a token may learn about the training examples."""

import json
import re

import numpy as np
import polars as pl
import pytest

from ruleengine import (
    AdditiveClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from ruleengine.rules.export import iter_json_lines
from tests.support.datasets import (
    CHI_FAMILIES,
    NORTH_FEATURES,
    fit_chi_family,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)
from tests.support.processes import ServerProcess, encode_ndjson
from tests.support.releases import get_fixture_path

TRAINED_SECRET, LEARNED_SECRET = "ann@example.org", "bob@example.org"
RNG = np.random.default_rng(0)
JOBS = [*[TRAINED_SECRET] * 4, *RNG.choice(["clerk", "nurse"], 296)]
X = pl.DataFrame(
    {"income": RNG.uniform(1e3, 9e3, 300), "debt": RNG.uniform(1e3, 9e3, 300), "job": JOBS}
)
Y = np.where((X["income"] > X["debt"]) ^ (X["job"] == "nurse"), "repaid", "defaulted")
PROBES = [
    [income, debt, job]
    for income, debt in RNG.integers(1000, 9000, (40, 2)).tolist()
    for job in ("clerk", "nurse", "unseen", None)
]
ESTIMATORS = {
    "additive": AdditiveClassifier(),
    "compact": CompactClassifier(),
    "complex": ComplexFuzzyClassifier(),
    "hamming": HammingClassifier(2, bits="all"),
}


def fit_method(method):
    return fit_chi_family(method, X, Y) if method in CHI_FAMILIES else ESTIMATORS[method].fit(X, Y)


def explain_batch(client, rows):
    body = encode_ndjson({"features": row} for row in rows)
    response = client.post("/classify/batch?explain=true", content=body)
    return [json.loads(line) for line in response.iter_lines()][:-1]


def collect_responses(client):
    """Return the text of all open routes' responses, for probes that name no secret."""
    paths = ("/metadata", "/openapi.json", "/v2/models/default", "/metrics")
    texts = [client.get(path).text for path in paths]
    texts += [json.dumps(explain_batch(client, PROBES))]
    for row in (PROBES[2], PROBES[3], [1, 2, 3]):
        texts += [client.post("/classify?explain=true", json={"features": row}).text]
    for term in range(2, 8):  # rule ids can be guessed
        for rule_id in (f"0202{term:02x}", f"0202{term:06x}0101"):
            texts += [client.post("/sketch", json={"features": [], "rule": rule_id}).text]
    return "\n".join(texts)


@pytest.mark.parametrize("method", [*CHI_FAMILIES, *ESTIMATORS])
def test_category_is_private_until_five_examples_have_it(server, method):
    server.push_model(serialize_estimator(fit_method(method)))
    example = {"features": [5000, 5000, LEARNED_SECRET], "class": "defaulted"}
    for _ in range(2):
        server.post_learn([example] * 2).raise_for_status()
        public_text = collect_responses(server.http_client)
        assert "@example.org" not in public_text
        assert "nurse" in public_text
    assert all(
        secret in server.admin_client.get("/metadata").text
        for secret in (TRAINED_SECRET, LEARNED_SECRET)
    )

    server.push_model(server.download_model())
    assert "@example.org" not in collect_responses(server.http_client)
    server.post_learn([example]).raise_for_status()
    response = server.http_client.get("/metadata")
    assert response.json()["features"][2]["categories"] == [
        "clerk",
        "nurse",
        LEARNED_SECRET,
    ]


@pytest.mark.parametrize("method", ["cells", "prototypes", "grid", "complex"])
def test_rule_with_few_examples_is_redacted_without_token(server, method):
    server.push_model(serialize_estimator(fit_method(method)))
    rules = server.admin_client.get("/rules?limit=1000").json()["rules"]
    key = "support" if method == "complex" else "examples"
    example_counts = {rule["id"]: rule[key] for rule in rules}
    withheld_count = 0
    for public, full in zip(
        *(explain_batch(client, PROBES) for client in (server.http_client, server.admin_client)),
        strict=True,
    ):
        redacted_keys = {"rule": None, "reasons": None}
        assert public | redacted_keys == full | redacted_keys
        assert "withheld" not in full["rule"]
        if example_counts[full["rule"]["id"]] >= 5:
            assert public == full
            continue
        withheld_count += 1
        rule = public["rule"]
        assert (rule["id"], rule["withheld"]) == (None, True)
        assert not re.search(
            r"\d", json.dumps([rule.get(key) for key in ("text", "failed", "assumed")])
        )
        assert rule["text"].endswith(f"THEN {public['class']}")
        for reason, full_reason in zip(public["reasons"], full["reasons"], strict=True):
            assert not re.search(r"\d", reason["text"])
            assert reason["features"] == full_reason["features"]
            assert reason["contribution"] == float(f"{full_reason['contribution']:.1g}")
    assert withheld_count


@pytest.mark.parametrize("method", ["cells", "complex"])
def test_reasons_about_date_parts_of_withheld_rule_have_no_numbers(server, method):
    rng = np.random.default_rng(1)
    times = pl.Series(np.datetime64("2024-01-01", "ms") + rng.integers(0, 3 * 10**10, 300))
    frame = X.with_columns(opened=times)
    classes = np.where((times.dt.hour() > 11) ^ (times.dt.month() > 6), "repaid", "defaulted")
    estimator = (
        ComplexFuzzyClassifier().fit(frame, classes)
        if method == "complex"
        else fit_chi_family(method, frame, classes)
    )
    server.push_model(serialize_estimator(estimator))
    rows = frame.with_columns(pl.col("opened").dt.to_string("iso")).rows()[:60]
    responses = explain_batch(server.http_client, rows)
    responses += [server.post_classify(row, explain=True).json() for row in rows]
    texts = [
        reason["text"]
        for response in responses
        for reason in response["reasons"]
        if response["rule"].get("withheld") and reason["features"] == ["opened"]
    ]
    assert [text for text in texts if re.search(r"\d", text)] == []
    assert any(text.startswith("the hour of opened is ") for text in texts)


def test_additive_rule_of_rare_category_is_redacted_without_token(server):
    server.push_model(serialize_estimator(fit_method("additive")))
    (rule, *_) = server.admin_client.get("/rules", params={"text": TRAINED_SECRET}).json()["rules"]
    body = {"features": [], "rule": rule["id"]}
    assert TRAINED_SECRET in server.admin_client.post("/sketch", json=body).text
    assert server.http_client.post("/sketch", json=body).status_code == 422

    # One heavy example makes its category's rule the strongest.
    frame = pl.DataFrame({"job": JOBS[3:]})
    classes = np.where(frame["job"] == "clerk", "repaid", "defaulted")
    weights = np.where(frame["job"] == TRAINED_SECRET, 50.5, 1)
    server.push_model(serialize_estimator(AdditiveClassifier().fit(frame, classes, weights)))
    (public,), (full,) = (
        explain_batch(client, [[TRAINED_SECRET]])
        for client in (server.http_client, server.admin_client)
    )
    assert (public["rule"]["id"], public["rule"]["withheld"]) == (None, True)
    assert full["rule"]["id"]
    assert public | {"rule": None} == full | {"rule": None}


def count_withheld(server):
    return sum(
        "withheld" in prediction["rule"] for prediction in explain_batch(server.http_client, PROBES)
    )


@pytest.mark.parametrize("method", [*CHI_FAMILIES, "compact", "complex"])
def test_rule_pinned_by_id_stays_private(server, method):
    server.push_model(serialize_estimator(fit_method(method)))
    had_withheld_rules = count_withheld(server) > 0
    rules = server.admin_client.get("/rules?limit=1000").json()["rules"]
    edits = [{"id": rule["id"], "weight": 0.5} for rule in rules]
    server.admin_client.post("/rules", json=edits).raise_for_status()
    # The last upload migrates the pinned rules.
    for content in (
        None,
        server.download_model(),
        serialize_estimator(fit_method(method)),
    ):
        if content:
            server.push_model(content)
        assert "@example.org" not in collect_responses(server.http_client)
        assert count_withheld(server) >= had_withheld_rules


@pytest.mark.parametrize("method", [*CHI_FAMILIES, "compact"])
def test_edited_export_keeps_learned_rules_private(server, method):
    model = fit_method(method).model_
    document = json.loads("".join(iter_json_lines(model, model.iter_rules())))
    expected = [rule.example_count < 5 for rule in model.iter_rules()]
    document["rules"][0]["weight"] = 0.123
    server.push_model(document)
    assert "@example.org" not in collect_responses(server.http_client)
    rules = server.admin_client.get("/rules?limit=1000").json()["rules"]
    assert all(rule["pinned"] for rule in rules)
    assert sum(rule.get("withheld", False) for rule in rules) >= sum(expected)
    response = (
        server.admin_client.put("/admin/models/default", json=document).raise_for_status().json()
    )
    assert "carried" not in response


def test_rule_written_again_by_its_conditions_is_public(server):
    server.push_model(serialize_estimator(make_grid_classifier().fit(X, Y)))
    rule = server.fetch_explanation(X.row(0))["rule"]
    server.admin_client.post("/rules", json={"id": rule["id"], "weight": 1}).raise_for_status()
    assert server.post_classify(X.row(0), explain=True).json()["rule"]["withheld"]
    (listing,) = server.admin_client.get("/rules?pinned=true").json()["rules"]
    server.admin_client.post("/rules", json={key: listing[key] for key in ("if", "then")})
    assert server.post_classify(X.row(0), explain=True).json()["rule"]["id"] == rule["id"]


def test_caller_sees_rare_category_that_it_sent(server):
    server.push_model(serialize_estimator(make_grid_classifier().fit(X, Y)))
    rule = server.post_classify(X.row(0), explain=True).json()["rule"]
    assert f"job is {TRAINED_SECRET}" in rule["text"]


def test_written_rules_and_declared_categories_are_public(server):
    server.push_model(make_alarm_rule_base())
    server.post_learn([{"features": [5, LEARNED_SECRET], "class": "ok"}])
    response = server.http_client.get("/metadata")
    assert response.json()["features"][1]["categories"] == [
        "north",
        "south",
    ]
    response = server.post_classify(NORTH_FEATURES, explain=True)
    assert response.json() == server.fetch_explanation(NORTH_FEATURES)


def test_wrong_token_is_anonymous_and_classify_token_sees_all(server, shared_redis, tmp_path):
    server.push_model(serialize_estimator(make_grid_classifier().fit(X, Y)))
    headers = {"authorization": "Bearer classify-token"}
    assert TRAINED_SECRET not in server.http_client.get("/metadata", headers=headers).text
    with ServerProcess(
        tmp_path, redis_url=shared_redis.url, classify_token="classify-token"
    ) as token_server:
        assert TRAINED_SECRET in token_server.http_client.get("/metadata", headers=headers).text


@pytest.mark.parametrize("name", ["chi", "complex", "hamming"])
def test_category_learned_once_in_format_2_is_private(server, name):
    server.push_model(get_fixture_path(2, f"{name}.fuzzy"))
    (public, full) = (
        next(
            feature["categories"]
            for feature in client.get("/metadata").json()["features"]
            if feature["name"] == "colour"
        )
        for client in (server.http_client, server.admin_client)
    )
    assert "new" in full
    assert "new" not in public
    assert "red" in public
