"""Which versions are pruned when one is added."""

from datetime import UTC, datetime, timedelta

import pytest

from fuzzyserve.errors import ConflictError
from fuzzyserve.store.catalog import (
    MAX_LEARNED_VERSIONS,
    ModelVersion,
    RetentionPolicy,
    VersionCatalog,
)
from tests.support.datasets import make_alarm_rule_base
from tests.support.streams import make_labeled_example

MODEL_PATH = "/admin/models/default"


def list_versions(server):
    return [version["version"] for version in server.fetch_model_listing()["versions"]]


def upload_version(server, **query):
    return (
        server.admin_client.put(MODEL_PATH, json=make_alarm_rule_base(), params=query)
        .raise_for_status()
        .json()
    )


def set_inactive_days(redis, number, days):
    key = "fuzzyserve:{default}:catalog"
    catalog = VersionCatalog.model_validate_json(redis.client.get(key))
    last_active = datetime.now(UTC) - timedelta(days=days)
    catalog.replace_version(
        catalog.get_version(number).model_copy(update={"last_active": last_active})
    )
    redis.client.set(key, catalog.model_dump_json())


def test_learned_version_is_kept_for_30_days_after_it_was_active(server, shared_redis):
    upload_version(server)
    server.post_learn([make_labeled_example("ok")])
    pruned = [upload_version(server).get("pruned") for _ in range(6)]
    assert (pruned, list_versions(server)) == ([None] * 4 + [[2], [3]], [1, 4, 5, 6, 7])
    set_inactive_days(shared_redis, 1, 29.9)
    assert upload_version(server, activate=False)["pruned"] == [4]
    set_inactive_days(shared_redis, 1, 30.1)
    assert upload_version(server)["pruned"] == [1, 5]
    assert not any("original" in key for key in shared_redis.list_key_names())


def test_period_restarts_when_rollback_leaves_version(server, shared_redis):
    upload_version(server)
    upload_version(server)
    server.post_learn([make_labeled_example("ok")])
    set_inactive_days(shared_redis, 2, 99)
    server.admin_client.post(f"{MODEL_PATH}/rollback").raise_for_status()
    for _ in range(5):
        upload_version(server, activate=False)
    assert list_versions(server) == [1, 2, 5, 6, 7]


def test_checkpoint_and_reset_report_pruned_versions(server):
    for _ in range(5):
        upload_version(server)
    responses = [server.admin_client.post(f"{MODEL_PATH}/checkpoint").json() for _ in range(4)]
    assert [response.get("pruned") for response in responses] == [None, None, None, [6]]
    server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 7}).raise_for_status()
    server.post_learn([make_labeled_example("ok")])
    assert server.admin_client.post(f"{MODEL_PATH}/reset").json()["pruned"] == [2]


def test_delete_version_rejects_active_and_unknown_versions(server):
    for _ in range(3):
        upload_version(server)
    statuses = [
        server.admin_client.delete(f"{MODEL_PATH}/versions/{number}").status_code
        for number in (3, 9, 2)
    ]
    assert statuses == [409, 404, 200]
    assert server.admin_client.post(f"{MODEL_PATH}/rollback").json() == {"version": 1}


def test_catalog_rejects_upload_over_learned_version_limit():
    fields = {"buckets": 1, "kind": "rules", "sizes": {}, "created": datetime.now(UTC)}
    *versions, last, excess = (
        ModelVersion(number=number, uid=str(number), **fields)
        for number in range(1, MAX_LEARNED_VERSIONS + 3)
    )
    catalog = VersionCatalog(name="default", versions=versions, history=[MAX_LEARNED_VERSIONS])
    retention = RetentionPolicy(5, 3, timedelta(days=30), lambda _: True)
    catalog.add_version(last, True, retention)
    assert catalog.pruned_numbers == []
    with pytest.raises(ConflictError, match="limit of 1,000"):
        catalog.add_version(excess, True, retention)
