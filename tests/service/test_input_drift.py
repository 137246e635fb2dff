"""The drift of served inputs, through real servers and Redis."""

import numpy as np
import polars as pl
import pytest

from ruleengine import AdditiveClassifier
from tests.support.datasets import make_alarm_rule_base, serialize_estimator
from tests.support.processes import ServerProcess, encode_ndjson, wait_until

DRIFT_PATH = "/admin/models/default/drift"
ROLLOUT_PATH = "/admin/models/default/rollout"


def generate_table(row_count, seed, age_shift=0.0):
    rng = np.random.default_rng(seed)
    age, noise = rng.normal(40 + age_shift, 10, row_count), rng.normal(size=row_count)
    return pl.DataFrame({"age": age, "noise": noise, "job": rng.choice(["a", "b"], row_count)})


@pytest.fixture(scope="module")
def model_file():
    X = generate_table(3000, 0)
    X[0, "job"] = "astronaut"
    return serialize_estimator(AdditiveClassifier(max_conditions=1).fit(X, X["age"] > 45))


def classify_table(server, table, **query):
    body = encode_ndjson({"features": row} for row in table.to_dicts())
    server.post_batch(body, with_token=True, **query)


def fetch_drift(server, **query):
    return server.admin_client.get(DRIFT_PATH, params=query).raise_for_status().json()


def list_drifted_names(report):
    return [feature["name"] for feature in report["features"] if feature["drifted"]]


def test_training_distribution_is_reported_without_traffic(server, model_file):
    server.push_model(model_file)
    report = fetch_drift(server)
    assert (report["status"], report["window"]["rows"]) == ("too_few_rows", 0)
    assert report["reference"] == {"source": "training", "rows": 3000}
    age = report["features"][0]
    assert (age["name"], age["score"], age["drifted"]) == ("age", None, False)
    assert [item["reference"] for item in age["bins"]] == pytest.approx(
        [0, *[0.1] * 10, 0, 0], abs=0.001
    )
    assert {item["current"] for item in age["bins"]} == {None}
    assert [item.get("value") for item in report["predictions"]["bins"]][:2] == [False, True]
    (job,) = fetch_drift(server, feature="job", bins=False)["features"]
    assert (job["name"], job["bins"]) == ("job", [])
    assert len(fetch_drift(server, limit=2)["features"]) == 2


def test_invalid_requests_are_refused(server, model_file):
    assert server.admin_client.get(DRIFT_PATH).status_code == 404
    server.push_model(model_file)
    assert server.http_client.get(DRIFT_PATH).status_code == 401
    assert server.http_client.delete(DRIFT_PATH).status_code == 401
    assert server.admin_client.get(DRIFT_PATH, params={"version": 9}).status_code == 404
    for field, value in (("feature", "height"), ("hours", 25), ("limit", -1), ("other", 1)):
        response = server.admin_client.get(DRIFT_PATH, params={field: value})
        assert (response.status_code, response.json()["field"]) == (422, field)


def test_shift_after_long_traffic_is_named_and_clears(server, model_file):
    server.push_model(model_file)
    classify_table(server, generate_table(30_000, 1))
    assert fetch_drift(server)["status"] == "stable"
    classify_table(server, generate_table(10_000, 3))
    classify_table(server, generate_table(2000, 2, age_shift=-5).with_columns(pl.col("noise") + 1))
    report = fetch_drift(server)
    age, noise, _ = report["features"]
    assert list_drifted_names(report) == ["age", "noise"]
    assert noise["score"] > age["score"] > 0.15
    assert report["predictions"]["drifted"]
    assert 1750 < report["window"]["rows"] <= 2000
    wait_until(lambda: server.fetch_metric_sum("drifted_features", model="default") == 2)
    assert server.fetch_metric_sum("feature_drift_score", feature="age") == age["score"]
    assert "astronaut" not in server.http_client.get("/metrics").text
    hours_report = fetch_drift(server, hours=2)
    assert (hours_report["status"], hours_report["window"]["rows"]) == ("stable", 42_000)
    classify_table(server, generate_table(2000, 4))
    assert fetch_drift(server)["status"] == "stable"


def test_every_path_counts_valid_rows_only(server, model_file):
    server.push_model(model_file)
    server.push_model(model_file, "primary")
    features = {"age": 30, "noise": None, "job": "unknown"}
    client = server.admin_client
    for row_count in (1, 2):
        inputs = [
            {"name": name, "shape": [row_count], "datatype": datatype, "data": [value] * row_count}
            for name, datatype, value in (
                ("age", "FP32", 30),
                ("noise", "FP64", 0),
                ("job", "BYTES", "a"),
            )
        ]
        client.post("/v2/models/default/infer", json={"inputs": inputs}).raise_for_status()
    server.post_classify(features).raise_for_status()
    server.post_classify(features, model="primary", alongside="default").raise_for_status()
    server.post_record("first", features).raise_for_status()
    lines = encode_ndjson([{"id": 1, "features": features}, {"features": [None] * 3}]) + b"\n?\n"
    for query in ({}, {"record": True}, {"model": "primary", "alongside": "default"}):
        client.post("/classify/batch", content=lines, params=query).raise_for_status()
    csv_text = "age,noise,job\n30,,unknown\ntext,0,a\n"
    client.post("/classify/batch", content=csv_text, headers={"content-type": "text/csv"})
    client.post("/classify", json={"id": "console", "features": features}).raise_for_status()
    assert server.post_classify([None] * 3).status_code == 422
    server.post_learn([{"features": features | {"job": "new"}, "class": True}]).raise_for_status()
    report = fetch_drift(server)
    by_name = {feature["name"]: feature for feature in report["features"]}
    assert (report["status"], report["window"]["rows"]) == ("too_few_rows", 10)
    assert by_name["noise"]["missing"] == {"reference": 0, "current": 0.7}
    assert by_name["job"]["unseen"]["current"] == 0.7
    assert "feature_drift_score{" not in client.get("/metrics").text


def test_each_version_has_its_own_window_until_it_is_deleted(server, shared_redis, model_file):
    server.push_model(model_file)
    classify_table(server, generate_table(500, 1, age_shift=20))
    server.push_model(model_file)
    classify_table(server, generate_table(300, 2))
    reports = fetch_drift(server, version=1), fetch_drift(server)
    assert [(item["version"], item["status"], item["window"]["rows"]) for item in reports] == [
        (1, "drifted", 500),
        (2, "stable", 300),
    ]
    server.admin_client.post("/admin/models/default/rollback").raise_for_status()
    classify_table(server, generate_table(100, 3))
    assert fetch_drift(server)["window"]["rows"] == 600
    classify_table(server, generate_table(100, 3))
    server.delete_models()
    wait_until(lambda: not shared_redis.client.keys("*:drift"))


def test_canary_has_its_own_window_and_a_shadow_none(server, model_file):
    server.push_model(model_file)
    server.push_model(model_file, activate=False)
    for rollout, expected_counts in (({"shadow": True}, [40, 0]), ({"fraction": 1}, [40, 40])):
        response = server.admin_client.put(ROLLOUT_PATH, json={"version": 2} | rollout)
        response.raise_for_status()
        classify_table(server, generate_table(40, 1))
        counts = [fetch_drift(server, version=number)["window"]["rows"] for number in (1, 2)]
        assert counts == expected_counts


def test_model_without_distributions_takes_its_first_window(server):
    def generate_loads(row_count, shift=0.0):
        loads = rng.lognormal(0, 0.5, row_count) + shift
        return pl.DataFrame({"load": loads, "region": rng.choice(["north", "west"], row_count)})

    rng = np.random.default_rng(0)
    server.push_model(make_alarm_rule_base())
    assert fetch_drift(server)["status"] == "no_reference"
    classify_table(server, generate_loads(500))
    report = fetch_drift(server)
    assert (report["status"], report["window"]["rows"]) == ("no_reference", 500)
    classify_table(server, generate_loads(10_000))
    classify_table(server, generate_loads(2000, shift=0.3))
    report = fetch_drift(server)
    assert report["reference"]["source"] == "first_window"
    assert 1750 < report["reference"]["rows"] <= 2000
    assert list_drifted_names(report) == ["load"]
    server.post_learn([{"features": [1, "west"], "class": "ok"}]).raise_for_status()
    classify_table(server, generate_loads(2000))
    assert fetch_drift(server)["status"] == "stable"
    assert server.admin_client.delete(DRIFT_PATH).status_code == 204
    assert fetch_drift(server)["status"] == "no_reference"


def test_replicas_share_a_window_and_keep_counts_while_redis_fails(
    tmp_path, redis_server, model_file
):
    settings = {"redis_url": redis_server.url, "classify_token": "secret"}
    with (
        ServerProcess(tmp_path, wait=False, **settings) as first,
        ServerProcess(tmp_path, **settings) as second,
    ):
        wait_until(first.is_ready)
        first.push_model(model_file)
        redis_server.client.config_set("maxmemory", 1)
        classify_table(first, generate_table(300, 1))
        classify_table(second, generate_table(200, 2))
        assert fetch_drift(first)["window"]["rows"] == 0
        redis_server.client.config_set("maxmemory", 0)
        wait_until(lambda: fetch_drift(first)["window"]["rows"] == 500)

        redis_server.kill()
        classify_table(second, generate_table(2000, 3))
        classify_table(first, generate_table(2000, 4, age_shift=10))
        assert first.admin_client.get(DRIFT_PATH).status_code == 503
        redis_server.start()
        # The later rows are the window, whichever replica publishes first.
        wait_until(
            lambda: (
                (
                    first.admin_client.get(DRIFT_PATH, params={"hours": 2}).json().get("window", {})
                ).get("rows")
                == 4500
            )
        )
        assert list_drifted_names(fetch_drift(second)) == ["age"]
        wait_until(lambda: second.fetch_metric_sum("feature_drifted", feature="age") == 1)
        public_text = second.http_client.get("/metrics").text
        assert 'drift_detected{model="default"} 1' in public_text
        assert "feature=" not in public_text
