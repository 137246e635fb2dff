"""Resetting a model to its original upload, and `PATCH`."""

import io
import json

import pytest

from fuzzyserve import Client
from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from ruleengine.core.persistence import read_model
from tests.support.datasets import (
    NORTH_FEATURES,
    fit_large_rule_base,
    generate_mixed_data,
    make_alarm_rule_base,
    serialize_estimator,
)
from tests.support.processes import ADMIN_TOKEN, ServerProcess, wait_until
from tests.support.streams import (
    fit_model_bytes,
    generate_examples,
    make_empty_rule_base,
    make_labeled_example,
)

MODEL_PATH, UPDATE_STREAM_KEY = "/admin/models/default", "fuzzyserve:{default}:inbox"
ESTIMATORS = {
    "additive": AdditiveClassifier(),
    "chi": ChiClassifier(),
    "compact": CompactClassifier(),
    "complex": ComplexFuzzyClassifier(),
    "hamming": HammingClassifier(1, bits=8),
}


def reset_model(server, **query):
    return server.admin_client.post(f"{MODEL_PATH}/reset", params=query)


def count_tables(redis):
    return sum(key.endswith(":head") for key in redis.list_key_names())


def get_settings(content):
    return read_model(io.BytesIO(content)).manifest.settings


@pytest.mark.parametrize("method", ESTIMATORS)
def test_reset_restores_upload_and_keeps_learned_version(server, method):
    upload = serialize_estimator(ESTIMATORS[method].fit(*generate_mixed_data(100)))
    server.push_model(upload)
    frame, _ = generate_mixed_data(300, seed=1)
    examples = [{"features": row | {"colour": "new"}, "class": "new"} for row in frame.to_dicts()]
    for version in (2, 3):
        server.post_learn(examples).raise_for_status()
        learned_content = server.download_model()
        assert reset_model(server).json() == {"version": version, "left_behind": 300}
        assert server.download_model() == upload
        assert server.download_model(version=version - 1) == learned_content
    assert reset_model(server).json() == {"version": 3}


def test_original_is_stored_from_first_commit_until_no_version_needs_it(server, shared_redis):
    upload = fit_model_bytes(generate_examples(20, seed=0))
    server.push_model(upload)
    assert count_tables(shared_redis) == 1
    server.post_learn(generate_examples(3000, seed=1))
    assert count_tables(shared_redis) == 2
    version_number = server.admin_client.post(f"{MODEL_PATH}/checkpoint").json()["version"]
    for _ in range(2):  # the second time, the inactive copy of the first checkpoint
        response = server.admin_client.post(
            f"{MODEL_PATH}/activate", json={"version": version_number}
        )
        version_number = response.json()["checkpoint"]
    for version_number in (1, 2, 4):
        assert server.admin_client.delete(f"{MODEL_PATH}/versions/{version_number}").json() == {
            "deleted": version_number
        }
    assert (reset_model(server).json()["version"], server.download_model()) == (5, upload)
    server.admin_client.delete(f"{MODEL_PATH}/versions/3").raise_for_status()
    assert count_tables(shared_redis) == 1


def test_reset_migrates_pinned_rules_unless_dropped(server):
    server.push_model(make_alarm_rule_base())
    upload = server.download_model()
    server.admin_client.post(
        "/rules", json={"if": {"load": "high", "region": "north"}, "then": "ok"}
    )
    server.push_model(make_alarm_rule_base())
    assert reset_model(server).json() == {"version": 3, "carried": 1}
    assert server.post_classify(NORTH_FEATURES).json()["class"] == "ok"
    assert reset_model(server, pinned="drop").json() == {"version": 4}
    assert server.download_model() == upload


def test_large_original_is_complete_after_redis_was_full(tmp_path, redis_server):
    upload = serialize_estimator(fit_large_rule_base(200_000))
    example = {"features": [0.5] * 12, "class": True}
    with ServerProcess(tmp_path, redis_url=redis_server.url) as server:
        server.push_model(upload)
        keys = redis_server.list_key_names()
        client = redis_server.client
        client.config_set("maxmemory", client.info()["used_memory"] + 2_000_000)
        assert server.post_learn([example]).status_code == 507
        assert redis_server.list_key_names() == keys
        client.config_set("maxmemory", 0)
        server.post_learn([example]).raise_for_status()
        assert (reset_model(server).json()["version"], server.download_model()) == (2, upload)


def test_reset_after_redis_lost_original_gets_409(tmp_path, redis_server):
    with ServerProcess(tmp_path, redis_url=redis_server.url) as server:
        server.push_model(make_empty_rule_base())
        server.post_learn([make_labeled_example("ok")])
        redis_server.client.flushall()
        wait_until(server.fetch_model_listing)
        response = reset_model(server)
        assert (response.status_code, "is not stored" in response.text) == (409, True)


def test_pause_forgetting_and_original_are_shared_and_durable(tmp_path, redis_server):
    upload = fit_model_bytes(generate_examples(20, seed=0))
    examples = generate_examples(5, seed=1)
    settings = {"redis_url": redis_server.url, "checkpoint_seconds": 0}
    with ServerProcess(tmp_path / "b", **settings) as second:
        with (
            ServerProcess(tmp_path / "a", **settings) as first,
            Client(first.url, token=ADMIN_TOKEN) as client,
        ):
            client.push(make_empty_rule_base(), "other")
            first.push_model(upload)
            expected = {"learning": False, "forgetting": 0.25, "version": 1, "revision": 1}
            assert client.configure(learning=False, forgetting=0.25) == expected
            assert second.post_learn(examples).status_code == 409
            assert second.post_learn([make_labeled_example("ok")], model="other").is_success
        assert second.post_classify(examples[0]["features"], min_revision=1).is_success
        stored = second.download_model()
        assert get_settings(stored)["forgetting"] == 0.25
        assert get_settings(stored)["parameters"]["forgetting"] == 0.25
        redis_server.kill()
        assert second.download_model(from_memory=True) == stored
    redis_server.start()
    with (
        ServerProcess(tmp_path / "a", **settings) as first,
        Client(first.url, token=ADMIN_TOKEN) as client,
    ):
        assert (client.reset(), first.download_model()) == ({"version": 2}, upload)
        assert first.post_learn(examples).status_code == 409
        client.delete_version(1)
        assert [version["version"] for version in first.fetch_model_listing()["versions"]] == [2]


def test_pause_rejects_examples_and_keeps_stream_entries(server, shared_redis):
    server.push_model(make_alarm_rule_base())
    server.push_model(make_alarm_rule_base(), "other")
    first_response = server.post_learn([make_labeled_example("ok")], "before").json()
    server.admin_client.patch(MODEL_PATH, json={"learning": False}).raise_for_status()
    for stream_key in (UPDATE_STREAM_KEY, "fuzzyserve:{other}:inbox"):
        shared_redis.client.xadd(stream_key, {"example": json.dumps(make_labeled_example("ok"))})
    wait_until(lambda: server.fetch_model_listing("other")["learned"])
    response = server.post_learn([make_labeled_example("ok")], "during")
    assert (response.status_code, response.json()["field"]) == (409, "learning")
    assert server.post_learn([make_labeled_example("ok")], "before").json() == first_response
    assert server.admin_client.post(
        "/rules", json={"if": {"load": "low"}, "then": "alert"}
    ).is_success
    assert (server.fetch_model_listing()["learning"], server.fetch_model_listing()["learned"]) == (
        False,
        1,
    )

    assert server.admin_client.patch(MODEL_PATH, json={"learning": True}).json()["learning"] is True
    assert server.post_learn([make_labeled_example("ok")], "during").json()["learned"] == 1
    wait_until(lambda: server.fetch_model_listing()["learned"] == 3)


def test_deleting_model_ends_its_pause(server):
    server.push_model(make_alarm_rule_base())
    server.admin_client.patch(MODEL_PATH, json={"learning": False})
    server.delete_models()
    assert server.admin_client.patch(MODEL_PATH, json={"learning": False}).status_code == 404
    server.push_model(make_alarm_rule_base())
    assert server.post_learn([make_labeled_example("ok")]).is_success


@pytest.mark.parametrize("method", ["compact", "complex", "hamming"])
def test_forgetting_on_model_without_it_gets_422_and_changes_nothing(server, method):
    server.push_model(serialize_estimator(ESTIMATORS[method].fit(*generate_mixed_data(100))))
    response = server.admin_client.patch(MODEL_PATH, json={"forgetting": 0.1, "learning": False})
    assert (response.status_code, response.json()["field"]) == (422, "forgetting")
    assert (server.fetch_model_listing()["learning"], server.fetch_model_listing()["revision"]) == (
        True,
        0,
    )


def test_invalid_patch_changes_nothing(server):
    server.push_model(make_alarm_rule_base())
    for value in (2, -0.1, "0.1", True):
        assert server.admin_client.patch(MODEL_PATH, json={"forgetting": value}).status_code == 422
    for body in ({"learning": "false"}, {"learn": False}):
        assert server.admin_client.patch(MODEL_PATH, json=body).status_code == 422
    response = server.admin_client.patch(
        MODEL_PATH, json={"learning": False}, headers={"if-match": "2"}
    )
    assert response.status_code == 412
    assert (server.fetch_model_listing()["learning"], server.fetch_model_listing()["revision"]) == (
        True,
        0,
    )
