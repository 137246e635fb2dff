import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from fuzzyserve.telemetry.counters import MAX_NAMED_CLASSES
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess, encode_ndjson, wait_until

FEATURES = [
    NORTH_FEATURES,
    {"load": 1, "region": "north"},
    {"load": 99, "region": "east"},
    {"load": "x"},
]


def test_prediction_counts_include_singles_and_batches_across_swaps(server):
    server.push_model(make_alarm_rule_base())
    predictions = [server.post_classify(features).json() for features in FEATURES][:-1]
    server.push_model(make_alarm_rule_base())
    batch = b"\n" + encode_ndjson({"features": features} for features in FEATURES)
    server.http_client.post("/classify/batch", content=batch).raise_for_status()

    assert (
        server.fetch_metric_sum("answers_total") == server.fetch_metric_sum("race_wins_total") == 6
    )
    for name, count in Counter(prediction["class"] for prediction in predictions).items():
        assert server.fetch_metric_sum("classes_total", **{"class": name}) == 2 * count
    assert (
        server.fetch_metric_sum("uncovered_total")
        == 2 * sum(not prediction["covered"] for prediction in predictions)
        == 2
    )
    assert (
        server.fetch_metric_sum("novel_total")
        == 2 * sum("novel" in prediction for prediction in predictions)
        == 2
    )
    assert (
        server.fetch_metric_sum("model_version")
        == server.fetch_metric_sum("model_size", of="rules")
        == 2
    )


def test_metrics_reflect_learning_and_deletion(server):
    server.push_model(make_alarm_rule_base())
    server.post_learn([{"features": NORTH_FEATURES, "class": name} for name in ("alert", "new")])
    assert server.fetch_metric_sum("model_revision") == 1
    assert server.fetch_metric_sum("model_learned") == 2
    assert (
        server.fetch_metric_sum("stream_accuracy")
        == server.fetch_model_listing()["accuracy"]
        == 0.5
    )
    assert server.fetch_metric_sum("lag_revisions") == 0
    assert '{class="new",model="default"} 0' in server.http_client.get("/metrics").text
    server.delete_models()
    wait_until(lambda: 'model="default"' not in server.http_client.get("/metrics").text)


def test_label_values_are_escaped_and_bounded(server):
    special_class = 'a"} 1\n# \\'
    server.push_model(
        make_alarm_rule_base(special_class)
        | {"classes": ["ok", special_class, *map(str, range(900))]}
    )
    server.post_classify(NORTH_FEATURES)
    assert server.fetch_metric_sum("classes_total", **{"class": special_class}) == 1
    before = server.fetch_metric_sum(
        "requests_total", route="/admin/models/{name}/export", status="404"
    )
    server.admin_client.get("/admin/models/made-up/export")
    server.http_client.request("PURGE", "/made-up")
    server.post_classify(NORTH_FEATURES, model="made-up")
    text = server.http_client.get("/metrics").text
    assert "made-up" not in text
    assert "PURGE" not in text
    assert text.count("fuzzyserve_classes_total{") <= MAX_NAMED_CLASSES + 2
    after = server.fetch_metric_sum(
        "requests_total", route="/admin/models/{name}/export", status="404"
    )
    assert after == before + 1


def test_unloadable_version_is_reported_as_lag(server, shared_redis):
    server.push_model(make_alarm_rule_base())
    (head,) = shared_redis.client.keys("fuzzyserve:{default}:*:head")
    shared_redis.client.hset(head, mapping={"revision": 7, "commit": "f" * 24, "checksum": 1})
    wait_until(
        lambda: (
            server.fetch_metric_sum("lag_revisions") == 7
            and server.fetch_metric_sum("lag_seconds") > 0
        )
    )


def test_counters_sum_across_workers_and_survive_kill(tmp_path, redis_server):
    log = tmp_path / "decisions.ndjson"
    settings = {"redis_url": redis_server.url, "decision_log": log, "classify_token": "reader"}
    with ServerProcess(tmp_path, "--workers", "2", **settings) as server:
        wait_until(lambda: server.fetch_metric_sum("workers") == 2, 200)
        server.push_model(make_alarm_rule_base())
        server.admin_client.headers["connection"] = "close"  # so that any worker may get the next
        request_count = 0
        scraped_counts = []

        def classify_example(number):
            example = {"id": number, "features": NORTH_FEATURES}
            server.admin_client.post("/classify", json=example).raise_for_status()

        def has_load_on_both():
            nonlocal request_count
            with ThreadPoolExecutor(8) as executor:
                list(executor.map(classify_example, range(request_count, request_count + 50)))
            request_count += 50
            scraped_counts.append(server.fetch_metric_sum("answers_total"))
            return all(b"/classify" in path.read_bytes() for path in tmp_path.glob("*/*.msgpack"))

        wait_until(has_load_on_both, 100)
        assert scraped_counts == sorted(scraped_counts)
        wait_until(
            lambda: server.fetch_metric_sum("requests_total", route="/classify") == request_count
        )
        buckets = server.fetch_metric_sum(
            "request_duration_seconds_bucket", route="/classify", le="+Inf"
        )
        assert buckets == server.fetch_metric_sum("answers_total") == request_count
        assert sorted(json.loads(line)["id"] for line in log.read_text().splitlines()) == [
            *range(request_count)
        ]
        assert "alert" in server.admin_client.get("/metrics").text
        assert "alert" not in server.http_client.get("/metrics").text
        assert server.http_client.get("/metadata").status_code == httpx.codes.UNAUTHORIZED

        worker = next(
            process
            for process in server.list_child_processes()
            if "spawn_main" in str(process.cmdline())
        )
        worker.suspend()
        time.sleep(1)  # so that it dies during the supervisor's health check
        worker.kill()
        wait_until(lambda: not worker.is_running(), 20)
        assert server.fetch_metric_sum("answers_total") == request_count
    assert not list(tmp_path.glob("metrics-*"))
