"""Decisions that are recorded before they are answered."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ADMIN_TOKEN, ServerProcess, encode_ndjson, wait_until
from tests.support.streams import make_labeled_example

LOW_FEATURES = {"load": 0, "region": "north"}


def get_decision(server, identifier, method="GET"):
    return server.admin_client.request(method, f"/decisions/{quote(str(identifier), safe='')}")


@pytest.mark.parametrize("identifier", [42, "a/b {x} ü?", "007"])
def test_record_holds_example_response_and_model_hash_until_erased(server, identifier):
    server.push_model(make_alarm_rule_base())
    features = NORTH_FEATURES | {"unused": "kept"}
    response = server.post_record(identifier, features).json()
    assert (response["id"], len(response["reasons"]) > 0) == (identifier, True)
    decision = get_decision(server, identifier).json()
    assert (decision["features"], decision["response"]) == (features, response)
    assert decision["feedback"] is None
    export = server.admin_client.get("/admin/models/default/export")
    assert decision["model_hash"] == export.headers["model-hash"]
    assert get_decision(server, identifier, "DELETE").json() == {"deleted": str(identifier)}
    for method in ("GET", "DELETE"):
        assert get_decision(server, identifier, method).status_code == 404


def test_model_hash_follows_content_and_not_version(server):
    def record_hash(identifier):
        server.post_record(identifier, NORTH_FEATURES).raise_for_status()
        return get_decision(server, identifier).json()["model_hash"]

    server.push_model(make_alarm_rule_base())
    uploaded_hash = record_hash(1)
    server.post_learn([make_labeled_example("new", 5, "east")]).raise_for_status()
    learned_hash = record_hash(2)
    server.push_model(server.download_model())
    assert record_hash(3) == learned_hash != uploaded_hash


def test_recording_needs_request_token_and_id(server, shared_redis):
    server.push_model(make_alarm_rule_base())
    body = {"id": 1, "features": NORTH_FEATURES}
    server.admin_client.post("/classify", json=body).raise_for_status()
    for path in ("/classify", "/classify/batch"):
        assert server.http_client.post(f"{path}?record=true", json=body).status_code == 401
    assert server.http_client.get("/decisions/1").status_code == 401
    for identifier in (None, "", "a\n", "x" * 256, 1.5, True, [1]):
        response = server.post_record(identifier, NORTH_FEATURES)
        assert (response.status_code, response.json()["field"]) == (422, "id")
    assert server.post_record(1, {"load": 1}).json()["field"] == "region"
    assert not shared_redis.client.keys("*decision:*")


def test_repeated_id_gets_first_response_or_conflict_even_after_deletion(server):
    server.push_model(make_alarm_rule_base())
    with ThreadPoolExecutor(8) as executor:
        responses = list(
            executor.map(lambda load: server.post_record("id", [load, "north"]), range(8))
        )
    assert sorted(response.status_code for response in responses) == [200] + [409] * 7
    first_response = server.post_record(7, NORTH_FEATURES).json()
    server.delete_models()
    assert server.push_model({"features": [{"name": "other", "categories": ["a"]}]}) == 2
    reordered = dict(reversed(NORTH_FEATURES.items()))
    assert server.post_record("7", reordered).json() == first_response


def test_batches_record_each_valid_line(server):
    server.push_model(make_alarm_rule_base())
    first_response = server.post_record("a", NORTH_FEATURES).json()
    examples = [{"id": key, "features": NORTH_FEATURES} for key in "ab"]
    examples += [{"id": "a", "features": LOW_FEATURES}, {"features": LOW_FEATURES}]
    csv_body = "id,load,region\nc,0,north\nd,high,north\ne,0,north\n"
    json_response = server.post_record("e", LOW_FEATURES | {"unused": 1}).json()
    ndjson_lines, csv_lines = (
        [json.loads(line) for line in response.text.splitlines()]
        for body in (encode_ndjson(examples), csv_body)
        for response in [server.admin_client.post("/classify/batch?record=true", content=body)]
    )
    assert ndjson_lines[:2] == [first_response, get_decision(server, "b").json()["response"]]
    assert [(line["line"], line["field"]) for line in ndjson_lines[2:4]] == [(3, "id"), (4, "id")]
    assert ndjson_lines[4]["summary"]["errors"] == 2
    decision = get_decision(server, "c").json()
    assert (decision["features"], decision["response"]) == (LOW_FEATURES, csv_lines[0])
    assert csv_lines[2] == json_response
    assert (csv_lines[1]["line"], get_decision(server, "d").status_code) == (3, 404)


def test_pipelined_requests_after_recorded_one_are_answered_in_order(server):
    server.push_model(make_alarm_rule_base())
    requests = b""
    for features in (NORTH_FEATURES, LOW_FEATURES):
        body = json.dumps({"id": 1, "features": features})
        requests += (
            "POST /classify?record=true HTTP/1.1\r\nhost: localhost\r\n"
            f"authorization: Bearer {ADMIN_TOKEN}\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        ).encode()
    with server.open_socket(requests + b"stray\r\n") as connection:
        responses = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [response[:3] for response in responses if response[:1].isdigit()] == [
        b"200",
        b"409",
        b"400",
    ]


def test_full_budget_refuses_records_until_they_expire_and_spares_models(tmp_path, redis_server):
    settings = {"keep_record_days": 3 / 86_400, "max_record_bytes": 5000}
    with ServerProcess(tmp_path, redis_url=redis_server.url, **settings) as server:
        server.push_model(make_alarm_rule_base())
        responses = [server.post_record(index, NORTH_FEATURES) for index in range(10)]
        assert {response.status_code for response in responses} == {200, 507}
        assert "budget of 5,000 bytes" in responses[-1].text
        assert server.post_record(0, NORTH_FEATURES).json() == responses[0].json()
        assert 3000 < server.fetch_metric_sum("record_bytes") <= 5000
        get_decision(server, 0, "DELETE").raise_for_status()
        server.post_record("after erasing", NORTH_FEATURES).raise_for_status()
        wait_until(lambda: get_decision(server, "after erasing").status_code == 404)
        assert server.post_feedback([(1, "ok")]).json()["unknown_ids"] == [1]
        wait_until(lambda: server.post_record("later", NORTH_FEATURES).is_success)

        used_bytes = redis_server.client.info()["used_memory"]
        redis_server.client.config_set("maxmemory", int(1.3 * used_bytes))
        assert "reserved for models" in server.post_record("last", NORTH_FEATURES).text
        assert server.post_learn([make_labeled_example("ok", 5)]).is_success
