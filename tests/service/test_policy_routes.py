"""A policy's revisions, and how it reaches every worker and outlasts versions and data loss."""

from tests.support.background import repeat_in_background
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess, wait_until

MODEL_PATH = "/admin/models/default"
POLICY_PATH = f"{MODEL_PATH}/policy"


def make_policy(decision):
    return {"rules": [{"name": "overload", "if": {"load": {"gt": 5}}, "then": decision}]}


def put_policy(server, policy, if_match=None):
    headers = {} if if_match is None else {"if-match": if_match}
    return server.admin_client.put(POLICY_PATH, json=policy, headers=headers)


def fetch_decision(server):
    return server.post_classify(NORTH_FEATURES).raise_for_status().json().get("decision")


def test_policy_has_revisions_history_and_preconditions(server):
    client = server.admin_client
    assert put_policy(server, make_policy("page")).status_code == 404
    server.push_model(make_alarm_rule_base())
    assert server.http_client.put(POLICY_PATH, json=make_policy("page")).status_code == 401
    assert client.get(POLICY_PATH).status_code == client.delete(POLICY_PATH).status_code == 404
    assert put_policy(server, make_policy("page"), "*").status_code == 412
    response = put_policy(server, make_policy("page"), "0")
    assert (response.json(), response.headers["etag"]) == ({"revision": 1}, '"1"')
    assert put_policy(server, make_policy("mail"), "0").status_code == 412
    assert put_policy(server, make_policy("mail"), '"1"').json() == {"revision": 2}
    assert server.fetch_model_listing()["policy_revision"] == 2

    assert client.delete(POLICY_PATH).json() == {"revision": 3}
    assert client.get(POLICY_PATH).status_code == 404
    first_revision = client.get(POLICY_PATH, params={"revision": 1}).json()
    assert first_revision["rules"] == make_policy("page")["rules"]
    assert [item["deleted"] for item in first_revision["history"]] == [False, False, True]
    assert put_policy(server, first_revision).json() == {"revision": 4}

    server.delete_models()
    server.push_model(make_alarm_rule_base())
    assert client.get(POLICY_PATH, params={"revision": 1}).status_code == 404


def test_policy_must_fit_model_and_new_versions(server):
    server.push_model(make_alarm_rule_base())
    rule = {"name": "risk", "probability": {"absent": {"gte": 0.5}}, "then": "page"}
    response = put_policy(server, {"rules": [rule]})
    assert (response.status_code, "absent" in response.text) == (422, True)
    rule["probability"] = {"alert": {"gte": 0.5}}
    put_policy(server, {"rules": [rule]}).raise_for_status()
    response = server.admin_client.put(MODEL_PATH, json=make_alarm_rule_base("renamed"))
    assert (response.status_code, response.json()["field"]) == (409, "policy")


def test_policy_holds_on_every_worker_across_swaps_and_data_loss(tmp_path, redis_server):
    with (
        ServerProcess(tmp_path, redis_url=redis_server.url, wait=False) as first,
        ServerProcess(tmp_path, redis_url=redis_server.url) as second,
    ):
        wait_until(first.is_ready)
        first.push_model(make_alarm_rule_base())
        put_policy(first, make_policy("1"))
        acknowledged_number = 1

        def check_decisions():
            for server in (first, second):
                min_number = acknowledged_number
                assert int(fetch_decision(server)) >= min_number

        def swap_and_roll_back():
            second.push_model(make_alarm_rule_base())
            first.admin_client.post(f"{MODEL_PATH}/rollback").raise_for_status()

        with repeat_in_background(check_decisions, swap_and_roll_back):
            for number in range(2, 30):
                put_policy((first, second)[number % 2], make_policy(str(number))).raise_for_status()
                acknowledged_number = number
        with repeat_in_background(check_decisions):
            redis_server.client.flushall()
            wait_until(lambda: first.admin_client.get(POLICY_PATH).json().get("revision") == 29)
