"""Several processes, and the failure of one of them."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from fuzzyserve.store.keys import FORMAT_VERSION
from tests.support.datasets import (
    NORTH_FEATURES,
    fit_large_rule_base,
    make_alarm_rule_base,
    serialize_estimator,
)
from tests.support.processes import (
    FUZZYSERVE_COMMAND,
    RedisProcess,
    ServerProcess,
    build_environment,
    wait_until,
)
from tests.support.streams import make_labeled_example

MODEL_PATH = "/admin/models/default"
NEW_CONNECTION = {"connection": "close"}


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def get_startup_error(tmp_path, **settings):
    env = build_environment(**{"data_dir": tmp_path, "port": 0} | settings)
    process = subprocess.run(
        [*FUZZYSERVE_COMMAND, "serve"], env=env, capture_output=True, text=True, timeout=60
    )
    assert process.returncode == 1
    return process.stderr.splitlines()[-1]


def test_swap_reaches_all_workers_without_failed_requests(tmp_path, redis_server):
    with (
        ServerProcess(tmp_path / "a", redis_url=redis_server.url, workers=2) as first,
        ServerProcess(tmp_path / "b", redis_url=redis_server.url) as second,
        ThreadPoolExecutor() as executor,
    ):
        wait_until(lambda: redis_server.client.hlen("fuzzyserve:workers") == 3)
        first.push_model(make_alarm_rule_base("v1"))
        latest_version = 1
        stop_event = threading.Event()

        def classify_until_stopped(server):
            count = 0
            while not stop_event.is_set():
                min_version = latest_version
                count = count + 1
                response = server.http_client.post(
                    "/classify", json={"features": NORTH_FEATURES}, headers=NEW_CONNECTION
                )
                prediction = response.raise_for_status().json()
                assert prediction["class"] == f"v{prediction['version']}"
                assert prediction["version"] >= min_version
            return count

        futures = [
            executor.submit(classify_until_stopped, server) for server in (first, first, second)
        ]
        try:
            for number in range(2, 30):
                latest_version = (first, second)[number % 2].push_model(
                    make_alarm_rule_base(f"v{number}")
                )
        finally:
            stop_event.set()
        assert all(future.result() > 10 for future in futures)

        second.process.kill()  # a dead worker delays a swap, but does not stop it
        assert first.push_model(make_alarm_rule_base()) == 30


def test_redis_outage_keeps_classification_and_rejects_writes(tmp_path, redis_server):
    with ServerProcess(tmp_path, redis_url=redis_server.url) as server:
        server.push_model(make_alarm_rule_base())
        exported = server.admin_client.get(f"{MODEL_PATH}/export").content
        redis_server.kill()
        wait_until(
            lambda: server.http_client.get("/readyz").json() == {"status": "ready", "redis": False}
        )
        assert server.post_classify(NORTH_FEATURES).json()["class"] == "alert"
        assert server.admin_client.get(f"{MODEL_PATH}/export").content == exported
        for method, path in (("PUT", ""), ("DELETE", ""), ("POST", "/rollback")):
            response = server.admin_client.request(method, MODEL_PATH + path, json={})
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")

        assert server.post_learn([make_labeled_example("ok")]).status_code == 503

        with ServerProcess(
            tmp_path / "late", redis_url=redis_server.url, wait=False
        ) as late_server:
            wait_until(lambda: "is not reachable yet" in late_server.log_path.read_text())
            wait_until(lambda: "Redis is unavailable" in late_server.log_path.read_text())
            wait_until(late_server.is_listening)
            assert (
                late_server.http_client.get("/readyz").status_code
                == late_server.post_classify(NORTH_FEATURES).status_code
                == 503
            )
            redis_server.start()
            wait_until(late_server.is_ready)
            assert late_server.post_classify(NORTH_FEATURES).json()["class"] == "alert"
        assert server.push_model(make_alarm_rule_base("back")) == 2


def test_model_is_restored_after_redis_flush(tmp_path, redis_server):
    with ServerProcess(tmp_path, redis_url=redis_server.url) as server:
        server.push_model(make_alarm_rule_base("a"))
        server.push_model(make_alarm_rule_base("b"))
        redis_server.client.flushall()
        (model,) = wait_until(lambda: server.admin_client.get("/admin/models").json()["models"])
        assert (model["version"], server.post_classify(NORTH_FEATURES).json()["class"]) == (2, "b")


def test_newer_versions_are_restored_after_redis_rollback(tmp_path):
    with (
        RedisProcess(tmp_path / "redis") as redis,
        ServerProcess(tmp_path / "a", redis_url=redis.url) as first,
        ServerProcess(tmp_path / "b", redis_url=redis.url) as second,
    ):
        for name in ("default", "unchanged"):
            first.push_model(make_alarm_rule_base("old"), name)
        redis.client.save()
        for name in ("default", "default", "added"):
            first.push_model(make_alarm_rule_base("new"), name)
        redis.kill()
        redis.start()

        def fetch_versions():
            models = first.admin_client.get("/admin/models").json().get("models", [])
            return {
                model["name"]: [version["version"] for version in model["versions"]]
                for model in models
            }

        wait_until(lambda: fetch_versions() == {"added": [1], "default": [1, 3], "unchanged": [1]})
        assert second.post_classify(NORTH_FEATURES).json()["class"] == "new"
        assert second.push_model(make_alarm_rule_base()) == 4


def test_upload_to_full_redis_fails_without_leaking_keys(tmp_path, redis_server):
    with ServerProcess(tmp_path, redis_url=redis_server.url) as server:
        server.push_model(make_alarm_rule_base())
        initial_keys = redis_server.list_key_names()
        redis_server.client.config_set(
            "maxmemory", redis_server.client.info()["used_memory"] + 1_500_000
        )
        response = server.admin_client.put(
            MODEL_PATH, content=serialize_estimator(fit_large_rule_base(100_000))
        )
        assert response.status_code == 507
        assert redis_server.list_key_names() == initial_keys
        assert server.post_classify(NORTH_FEATURES).json()["version"] == 1
        redis_server.client.config_set("maxmemory", 1)
        assert server.admin_client.delete(MODEL_PATH).is_success


def test_worker_killed_during_upload_leaks_no_keys(tmp_path, redis_server):
    content = serialize_estimator(fit_large_rule_base(400_000))
    with (
        ServerProcess(tmp_path / "a", redis_url=redis_server.url) as killed_server,
        ServerProcess(tmp_path / "b", redis_url=redis_server.url) as other_server,
        ThreadPoolExecutor() as executor,
    ):
        killed_server.push_model(make_alarm_rule_base())
        initial_keys = redis_server.list_key_names()
        upload = executor.submit(killed_server.push_model, content)
        wait_until(lambda: redis_server.client.dbsize() > len(initial_keys) + 10)
        killed_server.process.kill()
        assert isinstance(upload.exception(), httpx.TransportError)
        wait_until(lambda: redis_server.list_key_names() == initial_keys, timeout=40)
        assert other_server.post_classify(NORTH_FEATURES).json()["version"] == 1


@pytest.mark.parametrize(
    ("workers", "signal_number"), [(1, signal.SIGTERM), (1, signal.SIGKILL), (2, signal.SIGKILL)]
)
def test_embedded_redis_is_durable_and_exits_with_server(tmp_path, workers, signal_number):
    directory = tmp_path / ("a long name " * 10)  # too long for a socket's path
    with ServerProcess(directory, workers=workers) as server:
        server.push_model(make_alarm_rule_base())
        first_response = server.post_learn([make_labeled_example("new", 5)], "key").json()
        children = server.list_child_processes()
        server.process.send_signal(signal_number)
        wait_until(lambda: all(map(has_exited, children)))
    with ServerProcess(directory) as server:
        assert server.post_classify(NORTH_FEATURES).json()["class"] == "alert"
        assert server.post_classify([5, "north"]).json()["class"] == "new"
        assert server.post_learn([make_labeled_example("new", 5)], "key").json() == first_response


def test_embedded_redis_is_restarted_and_exclusive(tmp_path):
    with ServerProcess(tmp_path) as server:
        server.push_model(make_alarm_rule_base())
        (child,) = (
            process
            for process in server.list_child_processes()
            if process.name().endswith("-server")
        )
        child.kill()
        wait_until(
            lambda: server.admin_client.put(MODEL_PATH, json=make_alarm_rule_base()).is_success
        )
        assert "another fuzzyserve is using" in get_startup_error(tmp_path)
        assert "cannot listen" in get_startup_error(tmp_path / "other", port=server.port)


def test_incompatible_redis_is_rejected_at_startup(tmp_path):
    with RedisProcess(tmp_path, "--maxmemory-policy", "allkeys-lru") as redis:
        assert "may evict" in get_startup_error(tmp_path, redis_url=redis.url)
        redis.client.config_set("maxmemory-policy", "noeviction")
        redis.client.hset("fuzzyserve:store", "format", FORMAT_VERSION + 1)
        assert "upgrade fuzzyserve" in get_startup_error(tmp_path, redis_url=redis.url)
