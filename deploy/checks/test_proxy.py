"""Compose's nginx.conf in front of two real replicas."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.nginx import run_proxy
from tests.support.processes import (
    ADMIN_TOKEN,
    RedisProcess,
    ServerProcess,
    build_environment,
    encode_ndjson,
)

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replicas")
    with ExitStack() as stack:
        redis = stack.enter_context(RedisProcess(directory / "redis"))
        settings = {"redis_url": redis.url, "linger_seconds": 2}
        servers = [
            stack.enter_context(ServerProcess(directory / name, **settings)) for name in ("a", "b")
        ]
        servers[0].push_model(make_alarm_rule_base())
        yield servers


@pytest.fixture
def proxy_client(replicas, tmp_path):
    with run_proxy(replicas, tmp_path) as client:
        yield client


@pytest.mark.parametrize("has_content_length", [True, False])
def test_batch_upload_of_500_mb_returns_all_predictions(proxy_client, has_content_length):
    chunk = encode_ndjson(
        {"id": index, "features": NORTH_FEATURES, "note": "x" * 150} for index in range(10_000)
    )
    chunk_count = 500_000_000 // len(chunk) + 1
    headers = {"content-length": str(len(chunk) * chunk_count)} if has_content_length else {}
    content = iter([chunk] * chunk_count)
    response = proxy_client.post("/classify/batch", content=content, headers=headers)
    *lines, summary_line = response.content.splitlines()
    expected_summary = {"rows": 10_000 * chunk_count, "errors": 0, "version": 1}
    assert json.loads(summary_line)["summary"] == expected_summary
    assert [json.loads(line)["id"] for line in lines[:10_000]] == [*range(10_000)]
    assert lines == lines[:10_000] * chunk_count


def test_proxy_errors_use_service_error_schema(proxy_client, replicas, tmp_path_factory):
    responses = [
        proxy_client.get("/metrics"),
        proxy_client.post("/learn", content=b" " * (33 << 20)),
    ]
    low_rate_limit = [("rate=10000r/s", "rate=1r/m"), ("burst=10000", "burst=1")]
    with run_proxy(replicas, tmp_path_factory.mktemp("limited"), *low_rate_limit) as limited_client:
        burst_responses = [limited_client.get("/healthz") for _ in range(3)]
    responses.append(burst_responses[-1])
    assert [response.status_code for response in responses] == [404, 413, 429]
    assert all(set(response.json()) == {"error", "field"} for response in responses)
    assert responses[-1].headers["retry-after"] == "1"


def test_mixed_load_test_passes_and_reaches_both_replicas(proxy_client, replicas):
    command = [sys.executable, "-m", "loadtest", "mixed", "--seconds", "10"]
    env = build_environment(url=proxy_client.base_url, admin_token=ADMIN_TOKEN)
    subprocess.run(command, cwd=REPOSITORY_ROOT, env=env, check=True)
    assert all(replica.fetch_metric_sum("requests_total", route="/learn") for replica in replicas)


def test_proxy_fails_over_on_shutdown_and_returns_503_without_replicas(proxy_client, replicas):
    def post_classify():
        return proxy_client.post("/classify", json={"features": NORTH_FEATURES})

    def classify_until_stopped(_):
        status_codes = set()
        while replicas[0].process.poll() is None:
            status_codes.add(post_classify().status_code)
        return status_codes

    with ThreadPoolExecutor(4) as executor:
        results = executor.map(classify_until_stopped, range(4))
        replicas[0].process.terminate()
        assert list(results) == [{200}] * 4
    replicas[1].stop()
    response = post_classify()
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
