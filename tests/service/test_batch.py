import gzip
import json
import socket

import psutil
import pytest
import requests

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess, wait_until

LINE = json.dumps({"features": NORTH_FEATURES}).encode() + b"\n"
GZIP_HEADERS = {"content-encoding": "gzip"}


def classify_batch(server, content, **options):
    response = server.http_client.post("/classify/batch", content=content, **options)
    assert response.status_code == 200
    return list(map(json.loads, response.content.splitlines()))


def open_upload(server):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(
        b"POST /classify/batch HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"
    )
    return connection


def send_chunk(connection, data):
    connection.sendall(b"%x\r\n%b\r\n" % (len(data), data))


def receive_until(connection, terminator):
    received = b""
    while terminator not in received:
        chunk = connection.recv(65536)
        assert chunk, received
        received += chunk
    return received


def test_invalid_line_does_not_affect_other_lines(server):
    server.push_model(make_alarm_rule_base())
    lines = [
        b"\xef\xbb\xbf" + LINE,
        b"\r\n",
        b"{oops\n",
        b'{"id": 4, "features": [0, "south"]}\r\n',
        b'{"features": [null, null]}\n',
        b'{"id": "' + b"x" * 300_000 + b'"}\n',
        b'{"features": [1, "\xff"]}\n',
        LINE.strip(),
    ]
    *predictions, summary_line = classify_batch(server, b"".join(lines))
    assert [prediction.get("class") or prediction["line"] for prediction in predictions] == [
        "alert",
        3,
        "ok",
        5,
        6,
        7,
        "alert",
    ]
    assert predictions[2] == {
        "id": 4,
        "class": "ok",
        "confidence": pytest.approx(0.9),
        "covered": True,
    }
    assert "longer than the limit" in predictions[4]["error"]
    assert summary_line == {"summary": {"rows": 7, "errors": 4, "version": 1}}


def test_empty_upload_and_empty_model_are_accepted(server):
    server.push_model({"features": make_alarm_rule_base()["features"]})
    assert classify_batch(server, b"") == [{"summary": {"rows": 0, "errors": 0, "version": 1}}]
    assert classify_batch(server, LINE)[0] == {"class": None, "confidence": 0, "covered": False}


def test_multi_member_gzip_is_decoded(server):
    server.push_model(make_alarm_rule_base())
    content = gzip.compress(LINE * 20_000) + gzip.compress(LINE * 5)
    assert classify_batch(server, content, headers=GZIP_HEADERS)[-1]["summary"]["rows"] == 20_005


def test_invalid_encoding_is_reported(server):
    server.push_model(make_alarm_rule_base())
    content = gzip.compress(LINE * 20_000)
    assert (
        classify_batch(server, content[:-9], headers=GZIP_HEADERS)[-1]["error"]
        == "the gzip body is truncated"
    )
    for body, headers, status in (
        (LINE, GZIP_HEADERS, 400),
        (content, {}, 400),
        (LINE, {"content-encoding": "br"}, 415),
    ):
        response = server.http_client.post("/classify/batch", content=body, headers=headers)
        assert response.status_code == status


@pytest.mark.parametrize("client", ["httpx", "requests"])
def test_large_upload_completes_when_client_reads_last(server, client):
    server.push_model(make_alarm_rule_base())
    row_count = 2_000_000
    chunk_size = 20_000
    memory_samples = []

    def iter_body():
        for start in range(0, row_count, chunk_size):
            memory_samples.append(server.get_rss_bytes())
            yield b"".join(
                b'{"id":%d,%b' % (row, LINE[1:]) for row in range(start, start + chunk_size)
            )

    if client == "httpx":
        content = server.http_client.post("/classify/batch", content=iter_body()).content
    else:
        content = requests.post(
            f"{server.url}/classify/batch", data=iter_body(), timeout=120
        ).content
    *predictions, summary_line = content.splitlines()
    assert [int(line[6 : line.index(b",")]) for line in predictions] == list(range(row_count))
    assert json.loads(summary_line) == {"summary": {"rows": row_count, "errors": 0, "version": 1}}
    assert max(memory_samples) - memory_samples[0] < len(content) / 4


def test_response_streams_from_single_version(server):
    server.push_model(make_alarm_rule_base("first"))
    with open_upload(server) as connection:
        send_chunk(connection, LINE)
        receive_until(connection, b'"first"')
        server.push_model(make_alarm_rule_base("second"))
        assert server.post_classify(NORTH_FEATURES).json()["class"] == "second"
        send_chunk(connection, LINE)
        send_chunk(connection, b"")
        rest = receive_until(connection, b'"version":1}}')
    assert b'"first"' in rest


def test_client_disconnect_closes_spool_file(server):
    count_open_files = psutil.Process(server.process.pid).num_fds
    server.push_model(make_alarm_rule_base())
    initial_count = count_open_files()
    with open_upload(server) as connection:
        send_chunk(connection, LINE * 200_000)
        wait_until(lambda: count_open_files() > initial_count)
    wait_until(lambda: count_open_files() <= initial_count)


def test_exceeded_limit_ends_response_with_error(tmp_path):
    limits = {"max_batch_bytes": 60_000_000, "max_spool_bytes": 1_000_000, "stall_seconds": 1}
    with ServerProcess(tmp_path, **limits) as server:
        server.push_model(make_alarm_rule_base())
        assert "waiting to be read" in classify_batch(server, LINE * 1_000_000)[-1]["error"]
        bomb = gzip.compress(b" " * 61_000_000)
        response = server.http_client.post("/classify/batch", content=bomb, headers=GZIP_HEADERS)
        assert response.status_code == 413
        with open_upload(server) as connection:
            send_chunk(connection, LINE)
            assert b"summary" not in receive_until(connection, b"stalled")
