import gzip
import hashlib
import json
import select
import struct
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from pathlib import Path

import pytest

from ruleengine.core.persistence import FILE_SIGNATURE
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import (
    ADMIN_TOKEN,
    RedisProcess,
    ServerProcess,
    encode_ndjson,
    wait_until,
)

LINE = encode_ndjson([{"features": NORTH_FEATURES}])
ROUTES = ["POST /classify", "POST /classify/batch", "POST /learn", "PUT /admin/models/default"]
INFER_ROUTE = "POST /v2/models/default/infer"
MAX_MEMORY_GROWTH = 150 << 20  # while the server rejects requests


def build_headers(route, length, *headers):
    lines = [
        f"{route} HTTP/1.1",
        f"authorization: Bearer {ADMIN_TOKEN}",
        f"content-length: {length}",
    ]
    return "\r\n".join([*lines, "host: localhost", *headers, "", ""]).encode()


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read().splitlines()[-1])


def get_peak_memory(server):
    with open(f"/proc/{server.process.pid}/status") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def run_limited_server(directory, **limits):
    with (
        RedisProcess(directory / "redis") as redis,
        ServerProcess(directory, redis_url=redis.url, **limits) as server,
    ):
        server.push_model(make_alarm_rule_base())
        before = get_peak_memory(server)
        yield server
        assert server.post_classify(NORTH_FEATURES).is_success
        assert get_peak_memory(server) - before < MAX_MEMORY_GROWTH
    assert "Traceback" not in server.log_path.read_text()


@pytest.fixture(scope="module")
def short_timeout_server(tmp_path_factory):
    yield from run_limited_server(tmp_path_factory.mktemp("impatient"), stall_seconds=1)


@pytest.fixture(scope="module")
def low_capacity_server(tmp_path_factory):
    yield from run_limited_server(tmp_path_factory.mktemp("small"), max_requests=4, max_batches=2)


def test_stalled_request_returns_408(short_timeout_server):
    prefixes = [build_headers(route, 100) + body for route in ROUTES for body in (b"", b"{")]
    with ExitStack() as stack:
        idle_connection = stack.enter_context(short_timeout_server.open_socket())
        stalled_connections = [
            stack.enter_context(short_timeout_server.open_socket(prefix))
            for prefix in [*prefixes, b"POST /"]
        ]
        assert [read_response(connection)[0] for connection in stalled_connections] == [408] * len(
            stalled_connections
        )
        for connection in [idle_connection, *stalled_connections]:
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_repeated_headers_without_body_return_408(short_timeout_server):
    headers = build_headers("POST /classify", len(LINE))
    with short_timeout_server.open_socket(headers + LINE) as connection:
        assert read_response(connection)[0] == 200
        connection.sendall(headers)
        assert read_response(connection)[0] == 408


def test_idle_keep_alive_connection_is_closed(short_timeout_server):
    with short_timeout_server.open_socket() as connection:
        for _ in range(2):
            connection.sendall(build_headers("POST /classify", len(LINE)) + LINE)
            assert read_response(connection)[1]["class"] == "alert"
        assert connection.recv(1) == b""


def test_client_that_never_reads_is_disconnected(short_timeout_server):
    before = short_timeout_server.fetch_metric_sum("requests_total", route="/classify/batch")
    body = LINE * 400_000
    with short_timeout_server.open_socket(build_headers("POST /classify/batch", len(body)) + body):
        wait_until(
            lambda: (
                short_timeout_server.fetch_metric_sum("requests_total", route="/classify/batch")
                > before
            )
        )


@pytest.mark.parametrize("route", ROUTES)
def test_oversized_compressed_and_nested_bodies_are_rejected(low_capacity_server, route):
    with low_capacity_server.open_socket(build_headers(route, 1 << 50)) as connection:
        assert read_response(connection)[0] == 413
    bomb = gzip.compress(b" " * (1 << 22)) * 2500  # 10 GB
    method, path = route.split()
    response = low_capacity_server.admin_client.request(
        method, path, content=bomb, headers={"content-encoding": "gzip"}
    )
    assert (response.status_code, "limit" in response.text) == (413, True)
    nested = b'{"features":' + b"[" * 1_000_000 + b"\n"
    response = low_capacity_server.admin_client.request(method, path, content=nested)
    assert response.status_code == (200 if "batch" in path else 422)
    assert "error" in json.loads(response.text.splitlines()[0])


@pytest.mark.parametrize("terminator", [b"", b"\r\n\r\n"])
def test_oversized_headers_return_431_and_invalid_http_400(low_capacity_server, terminator):
    with low_capacity_server.open_socket(
        b"GET /healthz HTTP/1.1\r\nx: " + b"a" * 66_000 + terminator
    ) as connection:
        assert read_response(connection)[0] == 431
    with low_capacity_server.open_socket(b"not HTTP\r\n" + terminator) as connection:
        status, body = read_response(connection)
    assert (status, set(body)) == (400, {"error", "field"})


@pytest.mark.parametrize("field_index", range(7))
def test_model_file_with_oversized_length_field_is_rejected(low_capacity_server, field_index):
    content = bytearray(low_capacity_server.download_model()[:-32])
    struct.pack_into("<I", content, len(FILE_SIGNATURE) + 4 + 4 * field_index, 2**32 - 1)
    content += hashlib.sha256(content).digest()
    response = low_capacity_server.admin_client.put("/admin/models/absurd", content=bytes(content))
    assert response.status_code == 422, response.text


@pytest.mark.parametrize(
    ("route", "capacity"), [("POST /classify", 4), ("POST /classify/batch", 2)]
)
def test_overload_returns_503_except_for_probes(low_capacity_server, route, capacity):
    with ExitStack() as stack:
        connections = []
        for _ in range(capacity):
            connections.append(
                low_capacity_server.open_socket(
                    build_headers(route, len(LINE), "expect: 100-continue")
                )
            )
            assert stack.enter_context(connections[-1]).recv(100).startswith(b"HTTP/1.1 100")
        rejected = low_capacity_server.http_client.post(route.split()[1], content=LINE)
        assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
        assert "overloaded" in rejected.json()["error"]
        assert low_capacity_server.http_client.get("/readyz").is_success
        assert (
            low_capacity_server.fetch_metric_sum(
                "requests_total", route=route.split()[1], status="503"
            )
            == 1
        )
        for connection in connections:
            connection.sendall(LINE)
            assert read_response(connection)[0] == 200
    assert low_capacity_server.http_client.post(route.split()[1], content=LINE).is_success


def test_incomplete_bodies_share_memory_limit(server):
    prefix = build_headers("POST /learn", 1_000_000) + b" " * 999_999
    with ExitStack() as stack:
        connections = [stack.enter_context(server.open_socket(prefix)) for _ in range(280)]
        (rejected, *_) = wait_until(lambda: select.select(connections, [], [], 0)[0])
        status, body = read_response(rejected)
        assert (status, "partially received" in body["error"]) == (503, True)
    server.push_model(make_alarm_rule_base())
    wait_until(lambda: server.post_learn([{"features": NORTH_FEATURES, "class": "ok"}]).is_success)


def test_disconnect_cancels_batch_processing(low_capacity_server):
    row_count = 15_000_000  # of bad lines, which would take minutes
    body = gzip.compress(b"{\n" * row_count)
    prefix = build_headers("POST /classify/batch", len(body), "content-encoding: gzip")
    with low_capacity_server.open_socket(prefix + body) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    wait_until(
        lambda: low_capacity_server.fetch_metric_sum(
            "requests_total", route="/classify/batch", status="499"
        )
    )


def test_disconnect_during_upload_removes_temporary_file(low_capacity_server):
    def list_temporary_files():
        links = Path(f"/proc/{low_capacity_server.process.pid}/fd").iterdir()
        return [link for link in links if "(deleted)" in str(link.resolve())]

    with low_capacity_server.open_socket(
        build_headers("PUT /admin/models/cut", 1 << 20) + FILE_SIGNATURE
    ):
        wait_until(list_temporary_files)
    wait_until(lambda: not list_temporary_files())
    assert low_capacity_server.fetch_model_listing("cut") == {}


def test_proxied_batch_response_waits_for_upload_end(low_capacity_server):
    before = low_capacity_server.fetch_metric_sum("answers_total")
    prefix = build_headers("POST /classify/batch", 2 * len(LINE), "x-forwarded-for: 127.0.0.1")
    with low_capacity_server.open_socket(prefix + LINE) as connection:
        wait_until(lambda: low_capacity_server.fetch_metric_sum("answers_total") > before)
        assert select.select([connection], [], [], 0.2)[0] == []
        connection.sendall(LINE)
        assert read_response(connection)[1]["summary"]["rows"] == 2


def test_shutdown_lingers_then_drains_requests(tmp_path, redis_server):
    with ServerProcess(tmp_path, redis_url=redis_server.url, linger_seconds=1) as server:
        server.push_model(make_alarm_rule_base())

        def is_port_closed():
            try:
                server.open_socket().close()
            except ConnectionRefusedError, ConnectionResetError:
                return True

        with server.open_socket(
            build_headers("POST /classify/batch", 2 * len(LINE)) + LINE
        ) as connection:
            wait_until(lambda: server.fetch_metric_sum("answers_total"))
            server.process.terminate()
            wait_until(is_port_closed)
            connection.sendall(LINE)
            assert read_response(connection)[1]["summary"]["rows"] == 2
        assert server.process.wait(30) == 0


def test_v2_overload_returns_503_except_for_probes(low_capacity_server):
    with ExitStack() as stack:
        for _ in range(4):
            connection = stack.enter_context(
                low_capacity_server.open_socket(
                    build_headers(INFER_ROUTE, 9, "expect: 100-continue")
                )
            )
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
        rejected = low_capacity_server.http_client.post(INFER_ROUTE.split()[1], content=LINE)
        assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
        assert low_capacity_server.http_client.get("/v2/health/ready").is_success
    route = "/v2/models/{name}/infer"
    wait_until(
        lambda: (
            low_capacity_server.fetch_metric_sum("requests_total", route=route, status="499") == 4
        )
    )


def test_tensor_memory_limit_is_released_on_disconnect(server):
    server.push_model(make_alarm_rule_base())
    prefix = build_headers(INFER_ROUTE, 64 << 20, "inference-header-content-length: 2")
    zeros = bytes(60 << 20)
    with ExitStack() as stack:
        connections = [stack.enter_context(server.open_socket(prefix + zeros)) for _ in range(10)]
        (rejected, *_) = wait_until(lambda: select.select(connections, [], [], 0)[0])
        status, body = read_response(rejected)
        assert (status, "bytes of tensors" in body["error"]) == (503, True)
    wait_until(
        lambda: (
            server.http_client.post(INFER_ROUTE.split()[1], content=zeros[:99]).status_code == 422
        )
    )
