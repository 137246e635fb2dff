"""Versions that would break or misread the callers of the active one."""

import numpy as np
import polars as pl
import pytest

from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from tests.support.datasets import (
    NORTH_FEATURES,
    generate_mixed_data,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)
from tests.support.streams import make_labeled_example

MODEL_PATH = "/admin/models/default"
LOAD, REGION = make_alarm_rule_base()["features"]
ACTIVE = {"features": [LOAD, REGION], "classes": [0, 1]}


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"features": [REGION, LOAD]}, "'region' moves from array index 1 to 0"),
        ({"features": [LOAD]}, "lacks the inputs 'region'"),
        ({"inputs": ["id", "load", "region"]}, "adds the inputs 'id'"),
        ({"features": [LOAD | {"name": "heat"}, REGION]}, "adds the inputs 'heat'"),
        ({"features": [LOAD, LOAD | {"name": "region"}]}, "takes a number instead of text"),
        ({"features": [LOAD, REGION | {"categories": ["N", "S"]}]}, "none of its current"),
        ({"classes": [0]}, "lacks the classes 1 (it has 0)"),
        ({"classes": ["0", "1"]}, "lacks the classes 0, 1 (it has '0', '1')"),
        ({"classes": [False, True]}, "lacks the classes 0, 1"),
    ],
)
def test_incompatible_version_needs_force(server, shared_redis, changes, difference):
    server.push_model(ACTIVE)
    keys = shared_redis.list_key_names()
    responses = [server.admin_client.put(MODEL_PATH, json=ACTIVE | changes)]
    assert shared_redis.list_key_names() == keys
    server.push_model(ACTIVE | changes, activate=False, force=False)
    responses.append(server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 2}))
    for response in responses:
        assert (response.status_code, response.json()["field"]) == (409, "force")
        assert difference in response.json()["error"]
    assert server.post_classify(NORTH_FEATURES).json()["version"] == 1
    assert server.admin_client.post(
        f"{MODEL_PATH}/activate?force=true", json={"version": 2}
    ).is_success
    assert server.admin_client.post(f"{MODEL_PATH}/rollback").json() == {"version": 1}


def test_dry_run_returns_differences_and_stores_nothing(server, shared_redis):
    def preview_upload(rule_base):
        return server.admin_client.put(f"{MODEL_PATH}?dry_run=true", json=rule_base).json()

    assert preview_upload(ACTIVE)["problems"] == []
    server.push_model(ACTIVE)
    keys = shared_redis.list_key_names()
    assert preview_upload({"features": [LOAD | {"name": "heat"}, REGION], "classes": [1, 2]}) == {
        "kind": "rules",
        "added_inputs": ["heat"],
        "removed_inputs": ["load"],
        "added_classes": [2],
        "removed_classes": [0],
        "problems": [
            "it adds the inputs 'heat'",
            "it lacks the inputs 'load'",
            "it lacks the classes 0 (it has 1, 2)",
        ],
    }
    assert shared_redis.list_key_names() == keys


def test_note_is_listed_and_inherited_by_checkpoint(server):
    server.push_model(ACTIVE, note="März <b>")
    server.admin_client.post(f"{MODEL_PATH}/checkpoint")
    server.push_model(ACTIVE)
    notes = [version["note"] for version in server.fetch_model_listing()["versions"]]
    assert notes == ["März <b>", "März <b>", None]
    response = server.admin_client.put(MODEL_PATH, params={"note": "x" * 201}, json=ACTIVE)
    assert (response.status_code, response.json()["field"]) == (422, "note")


def test_uploaded_data_file_gets_training_hint(server):
    response = server.admin_client.put(MODEL_PATH, content=b"age,job\n30,clerk\n")
    assert response.status_code == 422
    assert "`fuzzyserve train`" in response.json()["error"]


def test_other_feature_subset_and_new_classes_or_categories_need_no_force(server):
    server.push_model(ACTIVE)
    for changes in (
        {"features": [LOAD], "inputs": ["load", "region"]},
        {"features": [REGION], "inputs": ["load", "region"]},
        {"features": [LOAD, REGION | {"categories": ["North", "east"]}], "classes": [2, 1, 0]},
    ):
        server.push_model(ACTIVE | changes, force=False)
    assert server.fetch_model_listing()["version"] == 4


@pytest.mark.parametrize(
    ("old_category", "new_category"),
    [
        ("New York", "new  york"),
        ("north", "North."),
        ("7", "7.0"),
        ("2024-01-05", "2024-01-05T00:00"),
    ],
)
def test_respelled_category_needs_no_force(server, old_category, new_category):
    server.push_model(ACTIVE | {"features": [LOAD, REGION | {"categories": [old_category, "a"]}]})
    successor = ACTIVE | {"features": [LOAD, REGION | {"categories": [new_category, "b"]}]}
    assert server.push_model(successor, force=False) == 2


def test_retrain_with_any_method_needs_no_force(server):
    estimators = [make_grid_classifier(2), ChiClassifier(), CompactClassifier()]
    estimators += [ComplexFuzzyClassifier(), HammingClassifier(1, bits=8), make_grid_classifier(2)]
    estimators += [AdditiveClassifier(), AdditiveClassifier(1), ChiClassifier()]
    for seed, estimator in enumerate(estimators):
        frame, classes = generate_mixed_data(100, seed)
        if seed % 2:  # a two-valued column becomes continuous, and back
            frame = frame.with_columns(bit=pl.Series(np.linspace(0, 1, 100)))
        assert (
            server.push_model(serialize_estimator(estimator.fit(frame, classes)), force=False)
            == seed + 1
        )


def test_learned_class_blocks_upload_but_not_checkpoint(server):
    server.push_model(make_alarm_rule_base())
    server.admin_client.post(f"{MODEL_PATH}/checkpoint")
    server.post_learn([make_labeled_example("fraud")])
    assert (
        "lacks the classes 'fraud'"
        in server.admin_client.put(MODEL_PATH, json=make_alarm_rule_base()).json()["error"]
    )
    assert server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 2}).is_success
