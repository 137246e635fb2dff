"""Decisions in HTTP responses, metrics and the decision log."""

import json
import struct

from fuzzyserve.telemetry.counters import MAX_NAMED_DECISIONS, PredictionCounters
from tests.support.datasets import make_alarm_rule_base
from tests.support.processes import ServerProcess, encode_ndjson

POLICY = {
    "rules": [
        {"name": "muted", "if": {"site": {"in": ["lab"]}}, "then": "ignore"},
        {"name": "likely", "probability": {"alert": {"gte": 0.5}}, "then": "page"},
    ]
}
ALERT = {"load": 9, "region": "north", "site": "plant"}


def deploy_policy(server, policy=POLICY, name="default"):
    server.push_model(make_alarm_rule_base(), name)
    response = server.admin_client.put(f"/admin/models/{name}/policy", json=policy)
    return response.raise_for_status().json()["revision"]


def test_responses_carry_decision_and_policy_revision(server):
    revision = deploy_policy(server)
    server.push_model(make_alarm_rule_base(), "plain")
    for query in ({}, {"explain": True}, {"alongside": "plain"}):
        response = server.post_classify(ALERT, **query).json()
        assert (response["decision"], response["decided_by"]) == ("page", "likely")
        assert (response["class"], response["policy_revision"]) == ("alert", revision)
    response = server.post_classify(ALERT, model="plain", alongside="default").json()
    assert ("decision" in response, response["alongside"]["default"]["decision"]) == (False, "page")
    error = server.post_classify([9, "north"])
    assert (error.status_code, error.json()["field"]) == (422, "site")

    examples = [ALERT | {"site": "LAB"}, {"load": 9, "region": "north"}, ALERT | {"load": 0}]
    muted, absent, calm, summary = server.post_batch(
        encode_ndjson({"features": x} for x in examples)
    )
    assert (muted["decision"], absent["field"]) == ("ignore", "site")
    assert (calm["decision"], calm["decided_by"]) == (calm["class"], "default")
    assert summary["summary"]["policy_revision"] == revision
    line, summary = server.post_batch(
        "load,region,site\n9,north,lab", model="plain", alongside="default"
    )
    assert line["alongside"]["default"]["decided_by"] == "muted"
    assert summary["summary"]["alongside"]["default"]["policy_revision"] == revision
    error = server.http_client.post("/classify/batch", content="load,region\n9,north\n")
    assert (error.status_code, error.json()["field"]) == (422, "site")


def test_policy_follows_learned_class_and_categories(server):
    deploy_policy(server)
    features = {"load": 0, "region": "east", "site": None}
    learned = server.post_learn([{"features": features, "class": "fire"}] * 20).json()
    response = server.post_classify(features, min_revision=learned["revision"]).json()
    assert (response["decision"], response["decided_by"]) == ("fire", "default")
    assert server.post_batch("load,region,site\n0,east,\n")[0]["decision"] == "fire"


def test_v2_describes_and_returns_policy_tensors(server):
    revision = deploy_policy(server)
    metadata = server.http_client.get("/v2/models/default").json()
    assert [tensor["name"] for tensor in metadata["inputs"]] == list(ALERT)
    assert [tensor["name"] for tensor in metadata["outputs"]][3:] == ["decision", "decided_by"]
    inputs = [
        {"name": tensor["name"], "datatype": tensor["datatype"], "shape": [1], "data": [value]}
        for tensor, value in zip(metadata["inputs"], ALERT.values(), strict=True)
    ]
    path = "/v2/models/default/infer"
    response = server.http_client.post(path, json={"inputs": inputs}).json()
    assert response["parameters"]["policy_revision"] == revision
    assert [output["data"] for output in response["outputs"][3:]] == [["page"], ["likely"]]
    outputs = [{"name": "decision", "parameters": {"binary_data": True}}]
    binary = server.http_client.post(path, json={"inputs": inputs, "outputs": outputs})
    assert binary.content.endswith(struct.pack("<I", 4) + b"page")
    error = server.http_client.post(path, json={"inputs": inputs[:2]})
    assert (error.status_code in (400, 422), "'site'" in error.json()["error"]) == (True, True)


def test_metrics_and_log_carry_decision_across_swap(tmp_path, redis_server):
    log_path = tmp_path / "decisions.ndjson"
    settings = {"redis_url": redis_server.url, "decision_log": log_path, "classify_token": "c" * 32}
    with ServerProcess(tmp_path / "server", **settings) as server:
        revision = deploy_policy(server)
        server.admin_client.post("/classify", json={"features": ALERT}).raise_for_status()
        server.push_model(make_alarm_rule_base())
        body = encode_ndjson([{"features": ALERT}, {"features": {}}])
        server.admin_client.post("/classify/batch", content=body).raise_for_status()
        labels = {"decision": "page", "rule": "likely"}
        assert server.fetch_metric_sum("decisions_total", **labels) == 2
        assert "likely" not in server.http_client.get("/metrics").raise_for_status().text
    entries = list(map(json.loads, log_path.read_text().splitlines()))
    expected = {"decision": "page", "decided_by": "likely", "policy_revision": revision}
    assert [{key: entry[key] for key in expected} for entry in entries] == [expected] * 2


def test_decision_labels_are_bounded():
    counters = PredictionCounters()
    decisions = [("decline", f"rule {index}") for index in range(MAX_NAMED_DECISIONS + 50)]
    for count in counters.get_decision_counters(decisions):
        count[0] += 1
    counts = counters.copy_decision_counts()
    assert (len(counts), counts[-1]) == (MAX_NAMED_DECISIONS + 1, ("(other)", "(other)", 50))
