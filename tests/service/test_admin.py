import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.datasets import (
    NORTH_FEATURES,
    fit_large_rule_base,
    make_alarm_rule_base,
    serialize_estimator,
)
from tests.support.processes import ADMIN_TOKEN, ServerProcess

MODEL_PATH = "/admin/models/default"
GLOBAL_KEYS = {"fuzzyserve:store", "fuzzyserve:workers"}


def fetch_versions(server):
    (model,) = server.admin_client.get("/admin/models").json()["models"]
    return model["version"], [version["version"] for version in model["versions"]]


def fetch_class_and_version(server, **query):
    prediction = server.post_classify(NORTH_FEATURES, **query).json()
    return prediction["class"], prediction["version"]


def test_upload_activate_and_roll_back(server):
    assert [
        server.push_model(make_alarm_rule_base("a")),
        server.push_model(make_alarm_rule_base("b")),
    ] == [1, 2]
    assert server.push_model(make_alarm_rule_base("c"), activate=False) == 3
    assert fetch_class_and_version(server) == ("b", 2)
    response = server.admin_client.post(
        f"{MODEL_PATH}/activate?force=true", content='{"version": 3}'
    )
    assert response.json() == {"version": 3}
    assert fetch_class_and_version(server) == ("c", 3)
    for expected in (("b", 2), ("a", 1)):
        assert server.admin_client.post(f"{MODEL_PATH}/rollback").json() == {"version": expected[1]}
        assert fetch_class_and_version(server) == expected
    assert server.admin_client.post(f"{MODEL_PATH}/rollback").status_code == 409
    response = server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 9})
    assert response.status_code == 404
    response = server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": "3"})
    assert response.status_code == 422
    assert fetch_versions(server) == (1, [1, 2, 3])


def test_unknown_parameter_is_rejected(server):
    server.push_model(make_alarm_rule_base("a"))
    server.push_model(make_alarm_rule_base("b"))
    for response in (
        server.admin_client.delete(f"{MODEL_PATH}?version=1"),
        server.admin_client.post(f"{MODEL_PATH}/rollback?version=1"),
        server.admin_client.post(f"{MODEL_PATH}/rollback", json={"version": 1}),
        server.admin_client.post(f"{MODEL_PATH}/activate?version=2", json={"version": 1}),
    ):
        assert (response.status_code, response.json()["field"]) == (422, "version")
    assert fetch_versions(server) == (2, [1, 2])


def test_inactive_upload_is_not_served(server):
    server.push_model(make_alarm_rule_base(), activate=False)
    assert server.post_classify(NORTH_FEATURES).status_code == 404
    assert fetch_versions(server) == (None, [1])


def test_models_are_independent_and_delete_removes_all_keys(server, shared_redis):
    server.push_model(make_alarm_rule_base("a"))
    server.push_model(make_alarm_rule_base("b"), "other-1.x")
    assert fetch_class_and_version(server) == ("a", 1)
    assert fetch_class_and_version(server, model="other-1.x") == ("b", 1)
    assert server.admin_client.delete(MODEL_PATH).json() == {"deleted": "default"}
    response = server.post_classify(NORTH_FEATURES)
    assert response.status_code == server.admin_client.delete(MODEL_PATH).status_code == 404
    assert fetch_class_and_version(server, model="other-1.x") == ("b", 1)
    server.admin_client.delete("/admin/models/other-1.x")
    assert shared_redis.list_key_names() == GLOBAL_KEYS


def test_retention_keeps_rollback_target(server, shared_redis):
    for number in range(1, 9):
        server.push_model(make_alarm_rule_base(str(number)), activate=number <= 3)
    assert fetch_versions(server) == (3, [2, 3, 7, 8])
    assert sum(key.endswith(":head") for key in shared_redis.list_key_names()) == 4
    assert server.admin_client.post(f"{MODEL_PATH}/rollback").json() == {"version": 2}


def test_export_returns_uploaded_bytes_from_compact_hashes(server, shared_redis):
    content = serialize_estimator(fit_large_rule_base(20_000))
    server.push_model(content)
    server.push_model(make_alarm_rule_base())
    response = server.admin_client.get(f"{MODEL_PATH}/export?version=1")
    assert (response.content, response.headers["etag"]) == (content, '"1"')
    buckets = [key for key in shared_redis.list_key_names() if key.rsplit(":")[-1].isdigit()]
    assert len(buckets) > 200
    assert {shared_redis.client.object("encoding", key) for key in buckets} == {b"listpack"}


def test_if_match_admits_one_of_concurrent_uploads(server, shared_redis):
    def upload_if_match(tag):
        return server.admin_client.put(
            MODEL_PATH, json=make_alarm_rule_base(), headers={"if-match": tag}
        ).status_code

    assert [upload_if_match("*"), upload_if_match('"0"'), upload_if_match('"0"')] == [412, 200, 412]
    with ThreadPoolExecutor() as executor:
        assert sorted(executor.map(upload_if_match, ['"1"'] * 5)) == [200, 412, 412, 412, 412]
    assert sum(key.endswith(":head") for key in shared_redis.list_key_names()) == 2
    assert server.admin_client.delete(MODEL_PATH, headers={"if-match": "1"}).status_code == 412


def test_concurrent_uploads_get_distinct_versions(server):
    with ThreadPoolExecutor() as executor:
        assert sorted(executor.map(server.push_model, [make_alarm_rule_base()] * 8)) == list(
            range(1, 9)
        )
    assert fetch_class_and_version(server) == ("alert", 8)


def test_invalid_upload_changes_nothing(server, shared_redis):
    server.push_model(make_alarm_rule_base())
    initial_keys = shared_redis.list_key_names()
    content = serialize_estimator(fit_large_rule_base(5000))
    corrupt = content[:9000] + b"?" + content[9001:]
    for body, status in (
        (content[:-1], 422),
        (corrupt, 422),
        (b"{}", 422),
        (b"", 422),
        (content * 50, 413),
    ):
        assert server.admin_client.put(MODEL_PATH, content=body).status_code == status
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"PUT {MODEL_PATH} HTTP/1.1\r\nhost: localhost\r\n"
        head += f"authorization: Bearer {ADMIN_TOKEN}\r\n"
        connection.sendall(f"{head}content-length: {len(content)}\r\n\r\n".encode() + content[:-99])
    response = server.admin_client.put(f"{MODEL_PATH}?activte=false", content=content)
    assert response.status_code == 422
    assert fetch_class_and_version(server) == ("alert", 1)
    assert shared_redis.list_key_names() == initial_keys


@pytest.mark.parametrize("name", ["a%20b", "a%7Db", "a*", "a%0A", ".hidden", "x" * 65, "a:b"])
def test_invalid_model_name_is_rejected(server, name):
    response = server.admin_client.put(f"/admin/models/{name}", json=make_alarm_rule_base())
    assert (response.status_code, response.json()["field"]) == (422, "name")


def test_corrupt_version_is_not_activated(server, shared_redis):
    server.push_model(make_alarm_rule_base("a"))
    (bucket,) = (key for key in shared_redis.list_key_names() if key.endswith(":0"))
    server.push_model(make_alarm_rule_base("b"))
    value = shared_redis.client.hget(bucket, b"\x04\x02")
    shared_redis.client.hset(bucket, b"\x04\x02", value[:-8] + bytes(8))
    assert "checksum" in server.admin_client.post(f"{MODEL_PATH}/rollback").json()["error"]
    assert fetch_class_and_version(server) == ("b", 2)


def test_admin_routes_require_admin_token(server):
    paths = server.http_client.get("/openapi.json").json()["paths"]
    prefixes = ("/admin", "/learn", "/rules", "/feedback", "/decisions")
    protected_paths = (path for path in paths if path.startswith(prefixes))
    routes = [(method, path) for path in protected_paths for method in paths[path]]
    assert len(routes) >= 20
    for method, path in routes:
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": ADMIN_TOKEN}):
            response = server.http_client.request(
                method, path.format(name="a", version=1, id=1), headers=headers
            )
            assert response.status_code == 401


def test_classify_token_grants_only_classification(tmp_path):
    with ServerProcess(tmp_path, classify_token="reader") as server:
        server.push_model(serialize_estimator(fit_large_rule_base(10)))
        classify_headers = {"authorization": "Bearer reader"}
        example = {"features": [0] * 12}
        for route in ("/classify", "/classify/batch"):
            assert server.http_client.post(route, json=example).status_code == 401
            assert server.http_client.post(route, json=example, headers=classify_headers).is_success
            assert server.admin_client.post(route, json=example).is_success
        assert server.http_client.get("/admin/models", headers=classify_headers).status_code == 401
        assert "x11" not in server.http_client.get("/openapi.json").text
