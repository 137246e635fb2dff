"""Each complete request gets its own response before the error for the input that follows it."""

import json
import re
import socket

import pytest

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ADMIN_TOKEN

EXAMPLE = json.dumps({"features": NORTH_FEATURES, "class": "alert"}).encode()
STRAY_BYTES = b"\x00 stray bytes\r\n\r\n"


def build_head(request_line, framing_header):
    headers = f"host: localhost\r\nauthorization: Bearer {ADMIN_TOKEN}\r\n{framing_header}"
    return f"{request_line} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


def build_request(request_line, body=b""):
    return build_head(request_line, f"content-length: {len(body)}") + body


def build_malformed_request(request_line):
    """Return a request with one valid chunk, followed by an invalid chunk size."""
    head = build_head(request_line, "transfer-encoding: chunked")
    return head + b"%x\r\n%b\r\nzz\r\n" % (len(EXAMPLE), EXAMPLE)


LEARN = build_request("POST /learn", EXAMPLE)
CLASSIFY = build_request("POST /classify", json.dumps({"features": NORTH_FEATURES}).encode())
BATCH = build_request("POST /classify/batch", b"load,region\n9,north\n")


def read_statuses(connection):
    with connection.makefile("rb") as file:
        return list(map(int, re.findall(rb"HTTP/1\.1 (\d+) ", file.read())))


@pytest.fixture(autouse=True)
def push_model(server):
    server.push_model(make_alarm_rule_base())


@pytest.mark.parametrize("half_close", [False, True])
@pytest.mark.parametrize(
    ("requests", "expected_statuses"),
    [
        ([LEARN, STRAY_BYTES], [200, 400]),
        ([CLASSIFY, STRAY_BYTES], [200, 400]),
        ([build_request("POST /classify", b"{"), STRAY_BYTES], [422, 400]),
        (
            [CLASSIFY, LEARN, BATCH, build_request("GET /absent"), LEARN, STRAY_BYTES],
            [200] * 3 + [404, 200, 400],
        ),
        ([LEARN, build_malformed_request("POST /learn")], [200, 400]),
        ([LEARN, LEARN, build_malformed_request("POST /learn")], [200, 200, 400]),
        ([LEARN, b"GET /healthz HTTP/1.1\r\n\r\n", LEARN], [200, 400]),
        ([LEARN, b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"], [200, 400]),
        ([build_malformed_request("POST /learn"), LEARN], [400]),
        ([build_malformed_request("POST /classify")], [400]),
        ([build_malformed_request("POST /classify/batch")], [400]),
        ([build_malformed_request("DELETE /admin/models/default")], [400]),
    ],
)
def test_responses_match_commits(server, requests, expected_statuses, half_close):
    with server.open_socket(b"".join(requests)) as connection:
        if half_close:
            connection.shutdown(socket.SHUT_WR)
        assert read_statuses(connection) == expected_statuses
    learned_count = requests[: len(expected_statuses) - 1].count(LEARN)
    assert server.post_learn(EXAMPLE).json()["revision"] == learned_count + 1


@pytest.mark.parametrize(
    ("prefix", "expected_status"), [(b"\x00", 400), (b"GET / HTTP/1.1\r\nname: ", 431)]
)
def test_large_invalid_input_does_not_reset_connection(server, prefix, expected_status):
    with server.open_socket(LEARN + prefix + b"x" * 20_000_000) as connection:
        assert read_statuses(connection) == [200, expected_status]


def test_rejected_request_gets_no_second_response_for_its_body(server):
    with server.open_socket(build_head("POST /absent", "transfer-encoding: chunked")) as connection:
        connection.recv(1, socket.MSG_PEEK)
        connection.sendall(b"zz\r\n")
        assert read_statuses(connection) == [404]


def test_delete_waits_for_complete_request(server):
    head = build_head("DELETE /admin/models/default", "content-length: 2\r\nexpect: 100-continue")
    with server.open_socket(head) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 100 ")
        assert server.fetch_model_listing()
        connection.sendall(b"{}" + STRAY_BYTES)
        assert read_statuses(connection) == [200, 400]
    assert not server.fetch_model_listing()
