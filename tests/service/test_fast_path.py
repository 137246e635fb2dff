"""The fast path must give the same responses as the ASGI routes."""

import json
import socket
import struct
import threading
import time
from contextlib import ExitStack
from functools import partial
from http.client import HTTPResponse

import httpx
import pytest
import uvicorn

from fuzzyserve.http.asgi import get_header, send_json
from fuzzyserve.http.dispatcher import RequestDispatcher
from fuzzyserve.http.fast_path import FastPathHttpProtocol
from fuzzyserve.settings import Settings
from fuzzyserve.telemetry.counters import RequestMetrics
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ADMIN_TOKEN, wait_until

BODY = json.dumps({"id": 7, "features": NORTH_FEATURES}).encode()
ASGI_HEADER = b"\r\nexpect: 100-continue\r\n"  # the fast path does not handle it
INFER_PATH = "/v2/models/default/infer"


def encode_tensors(row_count, **extra_fields):
    types = {"load": "FP64", "region": "BYTES"}
    inputs = [
        {"name": name, "datatype": types[name], "shape": [row_count], "data": [value] * row_count}
        for name, value in NORTH_FEATURES.items()
    ]
    return json.dumps({"inputs": inputs, **extra_fields}).encode()


def build_request(target="/classify", body=BODY, *headers, version="1.1"):
    lines = [f"POST {target} HTTP/{version}", "host: localhost", f"content-length: {len(body)}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode() + body


def send_in_two_packets(connection, data, offset):
    connection.sendall(data[:offset])
    time.sleep(0.02)
    connection.sendall(data[offset:])


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        assert response.getheader("date") or response.status == 400
        headers = {name.lower(): value for name, value in response.getheaders() if name != "date"}
        return response.status, headers, response.read()


@pytest.mark.parametrize(
    "raw_request",
    [
        build_request(),
        build_request("/classify?explain=true&model=default"),
        build_request("/classify?alongside=other"),
        build_request("/classif%79"),
        build_request("/classify?model=absent"),
        build_request("/classify?explain=maybe"),
        build_request("/classify?explain=true#part"),
        build_request("/classify?min_revision=0"),
        build_request("/classify/batch"),
        build_request("/absent"),
        build_request(INFER_PATH, encode_tensors(1)),
        build_request(INFER_PATH, encode_tensors(2)),
        build_request(INFER_PATH, encode_tensors(1, parameters={"binary_data_output": True})),
        build_request("/v2/models/default/versions/99/infer", encode_tensors(1)),
        build_request(body=b'{"features": {}}'),
        build_request(body=b" " + BODY),
        build_request(body=BODY + b" " * 100_000),
        build_request("/classify", BODY, "connection: close"),
        build_request("/classify", BODY, "host: localhost"),
        build_request(version="1.0"),
        b"POST /classify HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"
        + b"5\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:]),
    ],
    ids=range(21),
)
def test_response_is_independent_of_request_fragmentation(server, raw_request):
    for name in ("default", "other"):
        server.push_model(make_alarm_rule_base(), name)
    with server.open_socket(raw_request.replace(b"\r\n", ASGI_HEADER, 1)) as connection:
        expected = read_response(connection)
    is_kept_alive = expected[1].get("connection") != "close"
    body_start = raw_request.index(b"\r\n\r\n") + 4
    for offset in (len(raw_request), body_start, body_start + 5):
        with server.open_socket() as connection:
            for _ in range(2 if is_kept_alive else 1):  # repeated headers bypass the parser
                send_in_two_packets(connection, raw_request, offset)
                assert read_response(connection) == expected


@pytest.mark.parametrize("route", ["/classify", "/classify/batch"])
def test_upgrade_offer_is_declined_and_body_is_read(server, route):
    server.push_model(make_alarm_rule_base())
    raw_request = build_request(route, BODY, "connection: upgrade, http2-settings", "upgrade: h2c")
    with server.open_socket() as connection:
        for offset in (len(raw_request), len(raw_request) - len(BODY), len(raw_request) - 5):
            send_in_two_packets(connection, raw_request, offset)
            status, _, body = read_response(connection)
            assert (status, json.loads(body.splitlines()[0])["class"]) == (200, "alert")


def test_pipelined_requests_are_ordered_and_counted_once(server):
    server.push_model(make_alarm_rule_base())
    initial_count = server.fetch_metric_sum("requests_total", route="/classify")
    bodies = [
        json.dumps({"id": index, "features": NORTH_FEATURES if index % 3 else {}}).encode()
        for index in range(9)
    ]
    for order in (bodies, bodies[::-1]):
        raw_request = b"".join(build_request(body=body) for body in order)
        with server.open_socket(
            raw_request + build_request("/absent", b"", "connection: close")
        ) as connection:
            _, *responses, _ = connection.makefile("rb").read().split(b"HTTP/1.1 ")
        identifiers = [
            json.loads(response.partition(b"\r\n\r\n")[2]).get("id") for response in responses
        ]
        assert identifiers == [
            index if index % 3 else None for index in (json.loads(body)["id"] for body in order)
        ]
    assert server.fetch_metric_sum("requests_total", route="/classify") == initial_count + 2 * len(
        bodies
    )


def test_changed_headers_are_validated_again(server):
    server.push_model(make_alarm_rule_base())
    with server.open_socket() as connection:
        for index, token in enumerate([ADMIN_TOKEN, ADMIN_TOKEN, ADMIN_TOKEN[::-1], ADMIN_TOKEN]):
            body = json.dumps({"id": 10**index, "features": NORTH_FEATURES}).encode()
            header = f"authorization: Bearer {token}"
            connection.sendall(build_request("/classify?record=true", body, header))
            assert read_response(connection)[0] == (200 if token == ADMIN_TOKEN else 401)


@pytest.fixture
def loop_barrier():
    """The event loop waits here twice for the body "block"."""
    return threading.Barrier(2, timeout=60)


@pytest.fixture
def echo_address(monkeypatch, loop_barrier):
    """Serve a route whose response says which path it took, and for which body."""
    monkeypatch.setattr("fuzzyserve.http.protocol._MAX_CHECK_INTERVAL_SECONDS", 60)

    async def handle_asgi(scope, receive, send):
        await send_json(send, 200, b"asgi")

    def bind_fast_path(scope):
        def handle_body(body):
            for _ in range(2 * (body == b"block")):
                loop_barrier.wait()
            if body == b"fails":
                raise ValueError
            return b"fast %b %b" % (get_header(scope, b"content-length"), body)

        return handle_body

    routes = {"/classify": handle_asgi}, {"/classify": bind_fast_path}
    dispatcher = RequestDispatcher(*routes, None, RequestMetrics(), Settings())
    protocol = partial(FastPathHttpProtocol, 600)
    options = {"lifespan": "off", "ws": "none", "proxy_headers": False, "log_config": None}
    server = uvicorn.Server(uvicorn.Config(dispatcher, http=protocol, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_until(lambda: server.started)
        yield listener.getsockname()
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("offset", [1, -20, -7, -3, 1000])
def test_split_request_takes_fast_path(echo_address, offset):
    with socket.create_connection(echo_address, timeout=60) as connection:
        for body in (b"first..", b"second."):
            send_in_two_packets(connection, build_request(body=body), offset)
            assert read_response(connection)[2] == b"fast 7 " + body


def test_httpx_requests_take_fast_path_and_are_parsed_once(echo_address):
    with httpx.Client(base_url="http://{}:{}".format(*echo_address), trust_env=False) as client:
        for body in (b"first", b"a longer body", b"x"):
            assert client.post("/classify", content=body).content == b"fast 5 " + body
        assert client.post("/classify", content=iter([b"x" * 10**6])).content == b"asgi"


def test_body_that_equals_repeated_headers_is_not_a_request(echo_address):
    inner_request = build_request()
    raw_request = build_request(body=b" " + inner_request)
    with socket.create_connection(echo_address, timeout=60) as connection:
        for _ in range(2):
            send_in_two_packets(connection, raw_request, -len(inner_request))
            assert read_response(connection)[2].endswith(b" " + inner_request)


@pytest.mark.parametrize("max_delay_seconds", [0, 60])
def test_simultaneous_requests_get_their_own_responses(
    echo_address, loop_barrier, monkeypatch, max_delay_seconds
):
    monkeypatch.setattr("fuzzyserve.http.request_queue._MAX_DELAY_SECONDS", max_delay_seconds)
    bodies = [b"first", b"fails", b"reset", b"half-closed", b"last"]
    with ExitStack() as stack:
        blocker, *connections = (
            stack.enter_context(socket.create_connection(echo_address, timeout=60))
            for _ in range(1 + len(bodies))
        )
        for connection in connections:  # only a connection's later requests are queued
            connection.sendall(build_request(body=b"1"))
            read_response(connection)
        blocker.sendall(build_request(body=b"block"))
        loop_barrier.wait()
        for connection, body in zip(connections, bodies, strict=True):
            connection.sendall(build_request(body=body))
        connections[3].shutdown(socket.SHUT_WR)
        with connections.pop(2) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        loop_barrier.wait()
        assert [read_response(connection)[2] for connection in connections] == [
            b"fast 1 first",
            b"asgi",
            b"fast 1 half-closed",
            b"fast 1 last",
        ]
