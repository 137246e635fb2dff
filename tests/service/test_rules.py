"""`/rules`, and the migration of pinned rules between versions."""

import subprocess

import pytest

from fuzzyserve import Client
from ruleengine import ComplexFuzzyClassifier
from tests.support.datasets import (
    NORTH_FEATURES,
    generate_mixed_data,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)
from tests.support.processes import ADMIN_TOKEN, FUZZYSERVE_COMMAND, build_environment
from tests.support.streams import (
    fit_model_bytes,
    generate_examples,
    make_empty_rule_base,
    make_labeled_example,
)

MODEL_PATH = "/admin/models/default"
SOUTH_FEATURES = {"load": 10, "region": "south"}
RULE = {"if": {"load": "high", "region": "south"}}


def post_edits(server, edits):
    return server.admin_client.post("/rules", json=edits)


def fetch_rules(server, **query):
    return server.admin_client.get("/rules", params=query).raise_for_status().json()["rules"]


def test_rule_can_be_added_changed_and_deleted(server):
    server.push_model(make_alarm_rule_base() | {"fallback": None})
    response = post_edits(server, RULE | {"then": "alert", "weight": 0.7})
    assert response.json() == {"edited": 1, "version": 1, "revision": 1}
    rule = server.post_classify(SOUTH_FEATURES, explain=True).json()["rule"]
    assert (rule["weight"], rule["text"].endswith("THEN alert")) == (0.7, True)
    post_edits(server, {"rules": [{"id": rule["id"], "then": "ok"}]})
    assert server.post_classify(SOUTH_FEATURES).json()["class"] == "ok"
    post_edits(server, [RULE | {"delete": True}])
    assert server.post_classify(SOUTH_FEATURES).json()["class"] is None
    server.push_model(server.download_model(), "copy")
    assert fetch_rules(server, model="copy") == fetch_rules(server)


def test_pinned_rule_is_not_updated_until_released(server):
    server.push_model(make_empty_rule_base(classes=["ok", "alert"]))
    post_edits(server, RULE | {"then": "alert"})
    contradicting_examples = [make_labeled_example("ok", **SOUTH_FEATURES)] * 20
    server.post_learn(contradicting_examples)
    assert server.post_classify(SOUTH_FEATURES).json()["class"] == "alert"
    post_edits(server, RULE | {"release": True})
    server.post_learn(contradicting_examples)
    assert server.post_classify(SOUTH_FEATURES).json()["class"] == "ok"
    assert fetch_rules(server, pinned=True) == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b"[]", "send one edit"),
        (b"7", "send one edit"),
        (b'[{"if": {"load": "low"}, "delete": true}, {"if": {"a": 1}, "then": "ok"}]', "rule 1"),
        (b'{"id": "0909", "delete": true}', "no rule has the id"),
    ],
)
def test_edit_rules_with_invalid_edit_changes_nothing(server, body, message):
    server.push_model(make_alarm_rule_base())
    initial_rules = fetch_rules(server)
    response = server.admin_client.post("/rules", content=body)
    assert (response.status_code, message in response.json()["error"]) == (422, True), response.text
    assert fetch_rules(server) == initial_rules


def test_edit_rules_honors_idempotency_key(server):
    server.push_model(make_alarm_rule_base())
    body = {"if": {"load": "low"}, "delete": True}
    headers = {"idempotency-key": "key"}
    responses = [
        server.admin_client.post("/rules", json=body, headers=headers).json() for _ in range(2)
    ]
    assert responses == [{"edited": 1, "version": 1, "revision": 1}] * 2


def test_rules_are_paginated_and_filtered(server):
    server.push_model(fit_model_bytes(generate_examples(100, seed=0)))
    server.post_learn(generate_examples(100, seed=1))
    all_rules = fetch_rules(server, limit=1000)
    listed_rules = []
    page = {"cursor": ""}
    while page["cursor"] is not None:
        page = server.admin_client.get(
            "/rules", params={"limit": 30, "cursor": page["cursor"]}
        ).json()
        listed_rules += page["rules"]
    assert listed_rules == all_rules
    assert sum(rule["examples"] for rule in listed_rules) == 200
    condition_text = listed_rules[0]["text"].split(" AND ")[1]
    expected = [
        rule for rule in listed_rules if rule["then"] is True and condition_text in rule["text"]
    ]
    assert (
        fetch_rules(server, **{"class": "true", "text": condition_text.upper()}) == expected != []
    )
    for name, value in (("limit", 0), ("cursor", "zz"), ("class", "other"), ("colour", "red")):
        response = server.admin_client.get("/rules", params={name: value})
        assert (response.status_code, response.json()["field"]) == (422, name)
    assert server.admin_client.get("/rules?model=other").status_code == 404


def test_upload_and_activation_migrate_pinned_rules(server):
    server.push_model(make_alarm_rule_base())
    post_edits(server, RULE | {"then": "ok", "weight": 0.6})
    assert server.admin_client.put(MODEL_PATH, json=make_alarm_rule_base()).json() == {
        "version": 2,
        "carried": 1,
    }
    server.push_model(make_alarm_rule_base(), activate=False)
    response = server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 3})
    assert response.json() == {"version": 3, "carried": 1}
    server.push_model(server.download_model(), "copy")
    for name in ("default", "copy"):
        assert (
            server.post_classify(SOUTH_FEATURES, explain=True, model=name).json()["rule"]["weight"]
            == 0.6
        )


def test_upload_incompatible_with_pinned_rule_is_rejected(server, shared_redis):
    server.push_model(make_alarm_rule_base())
    post_edits(server, RULE | {"then": "alert"})
    initial_keys = shared_redis.list_key_names()
    response = server.admin_client.put(
        f"{MODEL_PATH}?force=true", json=make_alarm_rule_base("other")
    )
    assert (response.status_code, response.json()["field"]) == (409, "pinned")
    assert "region is south THEN alert" in response.json()["error"]
    assert shared_redis.list_key_names() == initial_keys
    assert server.post_classify(NORTH_FEATURES).json()["version"] == 1
    assert server.push_model(make_alarm_rule_base("other"), pinned="drop") == 2
    server.admin_client.post(f"{MODEL_PATH}/rollback")
    assert server.post_classify(SOUTH_FEATURES).json()["class"] == "alert"


def test_push_drops_pinned_rules_and_reports_left_behind(server, tmp_path):
    server.push_model(make_alarm_rule_base())
    post_edits(server, RULE | {"then": "alert"})
    server.post_learn([make_labeled_example("ok")] * 3)
    (tmp_path / "other.fuzzy").write_bytes(fit_model_bytes(generate_examples(20, seed=0)))
    command = [
        *FUZZYSERVE_COMMAND,
        "push",
        tmp_path / "other.fuzzy",
        "--url",
        server.url,
        "--drop-pinned",
        "--force",
    ]
    output = subprocess.check_output(
        command, env=build_environment(admin_token=ADMIN_TOKEN), text=True
    )
    assert output.splitlines() == [
        "default: version 2 is live",
        "Learned examples that stay in the version before: 3",
    ]


def roll_back(server, **query):
    return server.admin_client.post(f"{MODEL_PATH}/rollback", params=query)


def test_rollback_migrates_pinned_rules_even_if_redis_is_full(server, shared_redis):
    server.push_model(make_alarm_rule_base())
    server.push_model(make_alarm_rule_base())
    post_edits(server, {"if": {"load": "high", "region": "north"}, "then": "ok"})
    shared_redis.client.config_set("maxmemory", 1)
    try:
        assert roll_back(server).json() == {"version": 1, "carried": 1}
    finally:
        shared_redis.client.config_set("maxmemory", 0)
    assert server.post_classify(NORTH_FEATURES).json()["class"] == "ok"
    server.admin_client.post(f"{MODEL_PATH}/reset?pinned=drop").raise_for_status()
    assert server.post_classify(NORTH_FEATURES).json()["class"] == "alert"


def test_rollback_with_incompatible_pinned_rule_requires_drop(server):
    server.push_model(make_alarm_rule_base())
    server.push_model(make_alarm_rule_base("other"))
    post_edits(server, RULE | {"then": "other"})
    response = roll_back(server)
    assert (response.status_code, response.json()["field"]) == (409, "pinned")
    with Client(server.url, token=ADMIN_TOKEN) as client:
        assert client.rollback(drop_pinned=True) == {"version": 1}


@pytest.mark.parametrize("removal", ["delete", "release"])
@pytest.mark.parametrize("estimator", [make_grid_classifier(2), ComplexFuzzyClassifier()])
def test_rollback_does_not_restore_pin_that_was_removed(server, estimator, removal):
    content = serialize_estimator(estimator.fit(*generate_mixed_data(50)))
    server.push_model(content)
    removed_id, kept_id = (rule["id"] for rule in fetch_rules(server, limit=2))
    post_edits(server, [{"id": rule_id, "weight": 0.5} for rule_id in (removed_id, kept_id)])
    server.push_model(content)
    post_edits(server, {"id": removed_id, removal: True}).raise_for_status()
    assert roll_back(server).json() == {"version": 1, "carried": 1, "unpinned": 1}
    assert [rule["id"] for rule in fetch_rules(server, pinned=True)] == [kept_id]
    assert (removed_id in [rule["id"] for rule in fetch_rules(server)]) == (removal == "release")


def test_pin_deleted_several_versions_ago_is_not_restored_by_checkpoint(server):
    server.push_model(make_empty_rule_base(classes=["ok", "alert"]))
    post_edits(server, RULE | {"then": "alert"})
    server.admin_client.post(f"{MODEL_PATH}/checkpoint")
    post_edits(server, RULE | {"delete": True})
    for _ in range(2):
        server.push_model(make_empty_rule_base(classes=["ok", "alert"]))
    response = server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 2})
    assert (response.json()["unpinned"], fetch_rules(server)) == (1, [])
