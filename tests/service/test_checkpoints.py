"""Checkpoints, and rollbacks to a model's learned state."""

from tests.support.datasets import NORTH_FEATURES
from tests.support.processes import ServerProcess, wait_until
from tests.support.streams import (
    assert_learned_exactly,
    fit_model_bytes,
    generate_examples,
    make_empty_rule_base,
    make_labeled_example,
)

MODEL_PATH = "/admin/models/default"


def test_upload_reports_left_behind_and_rollback_restores_learning(server):
    examples = generate_examples(100, seed=0)
    server.push_model(fit_model_bytes(examples[:20]))
    server.post_learn(examples[20:90])
    response = server.admin_client.put(f"{MODEL_PATH}?force=true", json=make_empty_rule_base())
    assert response.json() == {
        "version": 2,
        "left_behind": 70,
    }
    server.admin_client.post(f"{MODEL_PATH}/rollback")
    assert server.post_learn(examples[90:]).json() == {"learned": 10, "version": 1, "revision": 2}
    assert_learned_exactly(server.download_model(), examples)


def test_checkpoint_can_be_activated_repeatedly(server):
    server.push_model(make_empty_rule_base())
    server.post_learn([make_labeled_example("good")])
    initial_content = server.download_model()
    checkpoint = server.admin_client.post(f"{MODEL_PATH}/checkpoint").json()
    assert checkpoint == {"version": 2, "revision": 1}
    assert server.fetch_model_listing()["version"] == 1
    assert server.fetch_model_listing()["versions"][1]["checkpoint"] == {
        "of": 1,
        "occasion": "requested",
    }
    version_number = checkpoint["version"]
    for _ in range(2):
        server.post_learn([make_labeled_example("bad")] * 9)
        assert server.post_classify(NORTH_FEATURES).json()["class"] == "bad"
        version_number = server.admin_client.post(
            f"{MODEL_PATH}/activate", json={"version": version_number}
        ).json()["checkpoint"]
        assert server.post_classify(NORTH_FEATURES).json()["class"] == "good"
        assert server.download_model() == initial_content


def test_checkpoints_and_uploads_have_separate_quotas(server):
    assert server.admin_client.post(f"{MODEL_PATH}/checkpoint").status_code == 404
    server.push_model(make_empty_rule_base())
    server.push_model(make_empty_rule_base())
    response = server.admin_client.post(f"{MODEL_PATH}/checkpoint", headers={"if-match": "1"})
    assert response.status_code == 412
    for _ in range(5):
        server.admin_client.post(f"{MODEL_PATH}/checkpoint").raise_for_status()
    assert [version["version"] for version in server.fetch_model_listing()["versions"]] == [
        1,
        2,
        5,
        6,
        7,
    ]


def test_scheduled_checkpoints_are_created_only_after_learning(tmp_path, redis_server):
    settings = {"redis_url": redis_server.url, "checkpoint_seconds": 0.2, "keep_checkpoints": 2}
    with ServerProcess(tmp_path, **settings) as server:
        for name in ("default", "idle"):
            server.push_model(make_empty_rule_base(), name)

        def list_checkpoint_example_counts():
            return [
                version["learned"]
                for version in server.fetch_model_listing()["versions"]
                if version["checkpoint"]
            ]

        for expected in ([1], [1, 2], [2, 3]):
            server.post_learn([make_labeled_example("ok")])
            wait_until(lambda counts=expected: list_checkpoint_example_counts() == counts)
        assert server.fetch_model_listing()["versions"][-1]["checkpoint"] == {
            "of": 1,
            "occasion": "scheduled",
        }
        assert len(server.fetch_model_listing("idle")["versions"]) == 1
