"""Requests that are resent with their idempotency keys after a switch."""

import pytest

from tests.support.streams import assert_learned_exactly, fit_model_bytes, generate_examples

MODEL_PATH = "/admin/models/default"
INITIAL_EXAMPLES, EARLY_EXAMPLES, LATE_EXAMPLES = (generate_examples(20, seed) for seed in range(3))


def post_admin_action(server, action, **body):
    return server.admin_client.post(f"{MODEL_PATH}/{action}", json=body).raise_for_status().json()


def test_retry_after_checkpoint_learns_only_what_checkpoint_lacks(server):
    server.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    early_response = server.post_learn(EARLY_EXAMPLES, "early").json()
    version_number = post_admin_action(server, "checkpoint")["version"]
    server.post_learn(LATE_EXAMPLES, "late")
    for _ in range(2):
        response = post_admin_action(server, "activate", version=version_number)
        for _ in range(2):
            assert server.post_learn(EARLY_EXAMPLES, "early").json() == early_response
            expected = {"learned": 20, "version": version_number, "revision": 2}
            assert server.post_learn(LATE_EXAMPLES, "late").json() == expected
        assert_learned_exactly(
            server.download_model(), INITIAL_EXAMPLES + EARLY_EXAMPLES + LATE_EXAMPLES
        )
        version_number = response["checkpoint"]
    post_admin_action(
        server, "activate", version=post_admin_action(server, "checkpoint")["version"]
    )
    assert server.post_learn(LATE_EXAMPLES, "late").json() == expected
    assert server.post_learn(EARLY_EXAMPLES, "late").status_code == 409
    assert_learned_exactly(
        server.download_model(), INITIAL_EXAMPLES + EARLY_EXAMPLES + LATE_EXAMPLES
    )


@pytest.mark.parametrize(("action", "version_number"), [("reset", 3), ("rollback", 1)])
def test_retry_after_reset_or_rollback_is_learned_once_per_version(server, action, version_number):
    server.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    server.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    first_response = server.post_learn(LATE_EXAMPLES, "key").json()
    post_admin_action(server, action)
    for _ in range(2):
        response = server.post_learn(LATE_EXAMPLES, "key")
        assert response.json() == first_response | {"version": version_number}
    assert_learned_exactly(server.download_model(), INITIAL_EXAMPLES + LATE_EXAMPLES)
    post_admin_action(server, "activate", version=2)
    assert server.post_learn(LATE_EXAMPLES, "key").json() == first_response
    assert_learned_exactly(server.download_model(), INITIAL_EXAMPLES + LATE_EXAMPLES)


def test_retry_after_upload_of_export_is_not_learned_twice(server):
    server.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    server.post_learn(LATE_EXAMPLES, "key")
    server.push_model(server.download_model())
    expected = {"learned": 20, "version": 1, "revision": 1}
    assert server.post_learn(LATE_EXAMPLES, "key").json() == expected
    server.post_learn(EARLY_EXAMPLES)
    post_admin_action(server, "reset")
    assert server.post_learn(LATE_EXAMPLES, "key").json() == expected
    assert_learned_exactly(server.download_model(), INITIAL_EXAMPLES + LATE_EXAMPLES)


def test_retry_of_dropped_edit_reports_that_nothing_was_edited(server):
    server.push_model(fit_model_bytes(INITIAL_EXAMPLES))
    edit = {"id": server.admin_client.get("/rules").json()["rules"][0]["id"], "weight": 0.5}
    request = {"json": edit, "headers": {"idempotency-key": "key"}}
    server.admin_client.post("/rules", **request).raise_for_status()
    post_admin_action(server, "reset?pinned=drop")
    expected = {"edited": 0, "duplicates": 1, "version": 1, "revision": 1}
    assert server.admin_client.post("/rules", **request).json() == expected
