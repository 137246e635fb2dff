"""Stored versions by number, shadows and canaries, and their comparison."""

import json
from collections import Counter

import pytest

from fuzzyserve.serving.regression_check import describe_error_regression
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess, encode_ndjson, wait_until
from tests.support.rollouts import MODEL_PATH, ROLLOUT_PATH, fetch_rollout, put_rollout

LOW_FEATURES = {"load": 0, "region": "north"}
V2_INPUTS = [
    {"name": "load", "shape": [1], "datatype": "FP64", "data": [9]},
    {"name": "region", "shape": [1], "datatype": "BYTES", "data": ["north"]},
]
POLICY = {
    "rules": [{"name": "risk", "probability": {"alert": {"gte": 0.5}}, "then": "page"}],
    "default": "ignore",
}


@pytest.fixture
def two_versions(server):
    """Version 2 is inactive, lists its classes in another order, and never predicts `alert`."""
    rule_base = make_alarm_rule_base()
    server.push_model(rule_base)
    rules = [rule | {"then": "ok"} for rule in rule_base["rules"]]
    server.push_model(rule_base | {"classes": ["alert", "ok"], "rules": rules}, activate=False)
    return server


def classify_id(server, identifier, **query):
    body = {"id": identifier, "features": NORTH_FEATURES}
    return server.admin_client.post("/classify", json=body, params=query).json()


def test_version_parameter_asks_stored_version_with_admin_token(two_versions):
    server = two_versions
    assert server.post_classify(NORTH_FEATURES, version=1).status_code == 401
    assert classify_id(server, 1, version=1)["class"] == "alert"
    answer_count = server.fetch_metric_sum("answers_total")
    server.admin_client.put(f"{MODEL_PATH}/policy", json=POLICY)
    response = classify_id(server, 1, version=2, explain=True)
    assert (response["version"], response["class"], response["decision"]) == (2, "ok", "ignore")
    assert response["rule"]["text"].endswith("THEN ok")
    row, summary = server.post_batch("load,region\n9,north\n", with_token=True, version=2)
    assert (row["class"], summary["summary"]["version"]) == ("ok", 2)
    assert server.fetch_metric_sum("answers_total") == answer_count

    server.admin_client.delete(f"{MODEL_PATH}/policy")
    assert "decision" not in classify_id(server, 1, version=2)
    server.admin_client.delete(f"{MODEL_PATH}/versions/2")
    assert "has no version 2" in classify_id(server, 1, version=2)["error"]
    assert classify_id(server, 1, version=0)["field"] == "version"
    assert classify_id(server, 1, version=1, model="a b")["field"] == "model"


def test_shadow_compares_every_input_form_and_changes_no_response(two_versions):
    server = two_versions
    server.admin_client.put(f"{MODEL_PATH}/policy", json=POLICY)
    examples = [{"features": NORTH_FEATURES}, {"features": LOW_FEATURES}, {"features": {}}]

    def send_traffic():
        """Send 6 examples on which the versions differ, 3 on which they agree, and 3 invalid."""
        client = server.admin_client
        return [
            *(client.post("/classify", json=example).text for example in examples),
            client.post("/classify", content=json.dumps(examples[0], indent=1)).text,
            server.post_batch(encode_ndjson(examples) + b"\n"),
            server.post_batch("load,region\n9,north\n0,north\nmuch,north\n"),
            client.post("/v2/models/default/infer", json={"inputs": V2_INPUTS}).text,
            classify_id(server, "recorded", record=True),
        ]

    expected_responses = send_traffic()
    answer_count = server.fetch_metric_sum("answers_total")
    assert put_rollout(server, shadow=True).json()["examples"] == 0
    assert send_traffic() == expected_responses
    report = wait_until(lambda: (report := fetch_rollout(server))["examples"] >= 12 and report)
    assert report["active"] == {
        "version": 1,
        "classes": {"alert": 6, "ok": 3},
        "decisions": {"page": 6, "ignore": 3},
        "errors": 3,
        "log_loss": None,
    }
    assert (report["candidate"]["classes"], report["candidate"]["errors"]) == ({"ok": 9}, 3)
    assert report["agreement"] == report["decision_agreement"] == pytest.approx(1 / 3)
    assert (report["examples"], report["skipped"], report["answered"]) == (12, 0, 0)
    assert server.fetch_metric_sum("answers_total") == answer_count + 9


def test_incompatible_version_can_be_shadow_but_needs_force_as_canary(server):
    server.push_model(make_alarm_rule_base())
    features = [{"name": "heat", "labels": {"low": 0, "high": 1}}]
    server.push_model({"features": features, "classes": ["other"]}, activate=False)
    assert put_rollout(server, shadow=True).is_success
    assert server.admin_client.put(f"{MODEL_PATH}/policy", json=POLICY).is_success
    assert server.post_classify(NORTH_FEATURES).json()["decision"] == "page"
    assert server.admin_client.post(
        "/v2/models/default/infer", json={"inputs": V2_INPUTS}
    ).is_success
    assert server.post_learn([{"features": NORTH_FEATURES, "class": "ok"}] * 3).is_success
    report = wait_until(lambda: (report := fetch_rollout(server))["examples"] == 2 and report)
    assert (report["active"]["errors"], report["candidate"]["errors"]) == (0, 2)
    assert (report["state"], report["agreement"], report["unlearned"]) == ("running", None, 3)
    assert put_rollout(server, fraction=0.5).status_code == 409
    assert put_rollout(server, fraction=0.5, query={"force": True}).json()["examples"] == 2
    assert "feature 'heat' is absent" in report["unlearned_reason"]

    server.post_batch(encode_ndjson([{"features": NORTH_FEATURES}] * 20))
    stop_reason = wait_until(lambda: fetch_rollout(server)["stop_reason"])
    assert stop_reason == "the candidate rejects 22 of 22 examples, and the active version 0"


@pytest.mark.parametrize(
    ("active_errors", "candidate_errors", "shared_errors", "is_worse"),
    [(0, 50, 0, False), (0, 200, 0, True), (3000, 3000, 3000, False), (500, 500, 0, False)],
)
def test_error_regression_needs_excess_above_one_percent(
    active_errors, candidate_errors, shared_errors, is_worse
):
    counts = Counter(
        {
            "examples": 10_000,
            "active:errors": active_errors,
            "candidate:errors": candidate_errors,
            "compared:classes": 10_000 - active_errors - candidate_errors + shared_errors,
        }
    )
    assert bool(describe_error_regression(counts)) == is_worse


def test_canary_gives_an_id_one_version_on_every_replica(two_versions, shared_redis, tmp_path):
    def find_canary_ids(server):
        return {index for index in range(300) if classify_id(server, index)["version"] == 2}

    first = two_versions
    put_rollout(first, fraction=0.2).raise_for_status()
    canary_ids = find_canary_ids(first)
    assert 40 < len(canary_ids) < 80
    assert wait_until(lambda: fetch_rollout(first)["answered"] == len(canary_ids))
    with ServerProcess(tmp_path, redis_url=shared_redis.url) as second:
        assert find_canary_ids(second) == canary_ids
        for index in range(20):
            expected_version = 1 + (index in canary_ids)
            assert classify_id(first, str(index), record=True)["version"] == expected_version
            body = {"id": str(index), "inputs": V2_INPUTS}
            response = first.http_client.post("/v2/models/default/infer", json=body).json()
            assert response["model_version"] == str(expected_version)
        put_rollout(first, fraction=0.6).raise_for_status()
        assert find_canary_ids(second) > canary_ids
        wait_until(lambda: fetch_rollout(first)["examples"] == 940)
        assert first.admin_client.delete(ROLLOUT_PATH).json() == {"version": 2}
        assert not find_canary_ids(second)
    assert first.admin_client.get(ROLLOUT_PATH).status_code == 404
    assert not any("rollout" in key for key in shared_redis.list_key_names())


def test_canary_answers_fraction_without_ids_and_batches_only_at_one(two_versions):
    server = two_versions
    body = encode_ndjson({"id": index, "features": NORTH_FEATURES} for index in range(50))
    put_rollout(server, fraction=0.5)
    versions = Counter(server.post_classify(NORTH_FEATURES).json()["version"] for _ in range(100))
    assert min(versions[1], versions[2]) > 15
    for fraction, expected_class, expected_version in ((0.99, "alert", 1), (1, "ok", 2)):
        put_rollout(server, fraction=fraction)
        *rows, summary = server.post_batch(body)
        assert {row["class"] for row in rows} == {expected_class}
        assert summary["summary"]["version"] == expected_version
    assert classify_id(server, "console")["version"] == 1
    assert classify_id(server, ["console"])["version"] == 2


def test_v2_routes_serve_version_only_during_its_rollout(two_versions):
    client, path = two_versions.http_client, "/v2/models/default/versions/2"

    def fetch_status_codes():
        inference = client.post(f"{path}/infer", json={"inputs": V2_INPUTS})
        return {
            item.status_code for item in (client.get(path), client.get(f"{path}/ready"), inference)
        }

    assert fetch_status_codes() == {404}
    put_rollout(two_versions, shadow=True)
    assert fetch_status_codes() == {200}
    assert client.get("/v2/models/default").json()["versions"] == ["1", "2"]
    response = client.post("/v2/models/default/infer?version=2", json={"inputs": V2_INPUTS}).json()
    assert (response["model_version"], response["outputs"][0]["data"]) == ("2", ["ok"])


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"version": 2}, 422),
        ({"version": 2, "fraction": 0}, 422),
        ({"version": 2, "fraction": 5}, 422),
        ({"version": 2, "fraction": "0.5"}, 422),
        ({"version": 2, "fraction": 0.5, "shadow": True}, 422),
        ({"version": 2, "percent": 5}, 422),
        ({"version": 1, "shadow": True}, 409),
        ({"version": 3, "shadow": True}, 404),
    ],
)
def test_invalid_rollout_changes_nothing(two_versions, body, status):
    assert two_versions.admin_client.put(ROLLOUT_PATH, json=body).status_code == status
    assert two_versions.fetch_model_listing()["rollout"] is None


def test_candidate_is_neither_pruned_nor_deleted_and_any_activation_ends_rollout(two_versions):
    server = two_versions
    assert put_rollout(server, shadow=True, headers={"if-match": '"2"'}).status_code == 412
    put_rollout(server, fraction=1)
    for _ in range(4):
        server.push_model(make_alarm_rule_base(), activate=False)
    assert server.admin_client.delete(f"{MODEL_PATH}/versions/2").status_code == 409
    listing = server.fetch_model_listing()
    assert listing["rollout"] == {"version": 2, "shadow": False, "fraction": 1, "state": "running"}
    assert [version["version"] for version in listing["versions"]] == [1, 2, 5, 6]
    response = server.admin_client.put(MODEL_PATH, json=make_alarm_rule_base()).json()
    assert (response["version"], response["ended_rollout"]) == (7, 2)
    assert server.post_classify(NORTH_FEATURES).json()["version"] == 7
    assert server.admin_client.get(ROLLOUT_PATH).status_code == 404


def test_worker_without_memory_for_candidate_stops_rollout(two_versions, shared_redis, tmp_path):
    with ServerProcess(tmp_path, redis_url=shared_redis.url, max_extra_version_bytes=100) as small:
        for response in (
            small.admin_client.post("/classify?version=2", json={"features": NORTH_FEATURES}),
            put_rollout(small, shadow=True),
        ):
            assert response.status_code == 507
            assert "FUZZYSERVE_MAX_EXTRA_VERSION_BYTES" in response.json()["error"]
        report = put_rollout(two_versions, fraction=1).json()
        assert report["state"] == "stopped"
        assert "could not load version 2" in report["stop_reason"]
        assert small.post_classify(NORTH_FEATURES).json()["version"] == 1
        wait_until(lambda: two_versions.post_classify(NORTH_FEATURES).json()["version"] == 1)
