import asyncio
import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuzzyserve.http.batch_input import BatchReader
from fuzzyserve.serving.multi_model import MultiModelPredictor
from fuzzyserve.serving.predictor import ModelRevision, Predictor
from tests.support.datasets import load_json_classifier, make_alarm_rule_base

IRREGULAR_CSV = (
    b"\xef\xbb\xbfReport\r\n\r\nID; Load ;region\r\n"
    b"007;1,5;South\r\n"
    b'"two\r\nlines";9;north\r\n'
    b"c;nine;north\r\n"
    b'd;9;"north\r\n'
    b";;\r\n"
    b'e;9;"north"\r\n'
    b"f;?;NA\r\n"
    b"g;9;\xff\r\n"
    b"h;1.234;north\r\n"
    b"i;9;" + b"x" * 300 + b"\r\n"
    b"j;9\r\n"
    b"Total;38;"
)


def classify_csv(body, chunk_size):
    async def iter_chunks():
        for start in range(0, len(body), chunk_size):
            yield body[start : start + chunk_size]

    async def run_jobs(executor):
        predictor = Predictor(
            load_json_classifier(make_alarm_rule_base()).model_.to_online_model(),
            ModelRevision("a", 1, 0),
        )
        jobs = BatchReader(MultiModelPredictor([predictor]), None, None, 200, executor).iter_jobs(
            iter_chunks(), b""
        )
        return b"".join([bytes(job().text) async for job in jobs])

    with ThreadPoolExecutor(1) as executor:
        return list(map(json.loads, asyncio.run(run_jobs(executor)).splitlines()))


def test_invalid_row_is_isolated_for_any_chunk_size():
    expected = classify_csv(IRREGULAR_CSV, len(IRREGULAR_CSV))
    identifiers = [line.get("id") or line["line"] for line in expected]
    assert identifiers == ["007", "two\nlines", 7, 8, "e", *range(11, 17)]
    assert (expected[0]["class"], expected[2]["field"]) == ("ok", "load")
    for chunk_size in (1, 2, 3, 7, 50):
        assert classify_csv(IRREGULAR_CSV, chunk_size) == expected


@pytest.mark.parametrize("content_type", ["text/csv", "application/x-www-form-urlencoded"])
def test_csv_response_equals_ndjson_response(server, content_type):
    server.push_model(make_alarm_rule_base())
    rows = [{"id": str(row), "features": [row % 11, "north"]} for row in range(30_000)]
    table = "region\tload\tid\r" + "".join(f"north\t{row % 11}\t{row}\r" for row in range(30_000))
    headers = {"content-type": content_type, "content-encoding": "gzip"}
    for route in ("/classify/batch", "/classify/batch?explain=true"):
        response = server.http_client.post(
            route, content=gzip.compress(table.encode()), headers=headers
        )
        expected = server.http_client.post(route, content="\n".join(map(json.dumps, rows)))
        assert response.content == expected.content


@pytest.mark.parametrize("header", ["", "load region\n"])
def test_space_separated_upload_gives_single_error(server, header):
    server.push_model(make_alarm_rule_base())
    response = server.http_client.post("/classify/batch", content=header + "1 north\n" * 50)
    assert (response.status_code, "instead of spaces" in response.json()["error"]) == (422, True)


def test_missing_column_gives_single_error(server):
    server.push_model(make_alarm_rule_base())
    response = server.http_client.post(
        "/classify/batch", content="load,area\n" + "1,north\n" * 1000
    )
    assert (response.status_code, response.json()["field"]) == (422, "region")
    assert "text/csv" in server.http_client.get("/openapi.json").text


@pytest.mark.parametrize(
    "body", [b"PK\x03\x04\x14\0\n", b"PAR1\x15\4", b"% a\n@RELATION b\n@data\n", b'[\n {"a": 1}]']
)
def test_unsupported_file_format_is_rejected_by_name(server, body):
    server.push_model(make_alarm_rule_base())
    response = server.http_client.post("/classify/batch", content=body)
    assert (response.status_code, "Parquet or ARFF" in response.json()["error"]) == (422, True)
