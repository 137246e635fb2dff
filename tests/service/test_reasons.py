"""Reasons through every interface of a real server, and through the command line."""

import csv
import json
import math
import subprocess

import pytest

import ruleengine
from fuzzyserve import Client
from tests.support.datasets import generate_mixed_data, make_alarm_rule_base, serialize_estimator
from tests.support.processes import ADMIN_TOKEN, FUZZYSERVE_COMMAND, encode_ndjson

FRAME, CLASSES = generate_mixed_data(300)
EXAMPLES = FRAME[:12]


@pytest.fixture(scope="module", params=["additive", "chi", "compact", "complex", "hamming"])
def estimator(request):
    return ruleengine.create_estimator(request.param).fit(FRAME, CLASSES)


def list_reasons(predictions):
    return [prediction.get("reasons") for prediction in predictions]


@pytest.mark.parametrize("reason_count", [None, 0, 1, 1000])
def test_every_route_returns_estimator_reasons(server, estimator, reason_count):
    for name in ("default", "other"):
        server.push_model(serialize_estimator(estimator), name)
    options = {} if reason_count is None else {"reasons": reason_count}
    expected = list_reasons(estimator.explain(EXAMPLES, **options))
    options |= {"explain": True, "alongside": "other"}
    rows = EXAMPLES.to_dicts()
    responses = [[server.fetch_explanation(row, **options) for row in rows]]
    for body in (encode_ndjson({"features": row} for row in rows), EXAMPLES.write_csv()):
        response = server.admin_client.post("/classify/batch", content=body, params=options)
        responses.append(list(map(json.loads, response.iter_lines()))[:-1])
    with Client(server.url, token=ADMIN_TOKEN) as client:
        responses.append([client.classify(row, **options) for row in rows])
        responses.append(list(client.classify_batch(rows, **options)))
    for predictions in responses:
        assert list_reasons(predictions) == expected
        assert list_reasons(item["alongside"]["other"] for item in predictions) == expected


def test_explained_batch_lines_equal_single_responses(server, estimator):
    server.push_model(serialize_estimator(estimator))
    rows = FRAME[:16].to_dicts()
    for index, (name, value) in enumerate(rows[0].items()):
        rows[2 * index + 1][name] = None
        rows[2 * index + 2][name] = {str: 'un"seen', float: 1e9}.get(type(value), value)
    examples = [
        {"features": row} | ({"id": f'"{index}\n'} if index % 2 else {})
        for index, row in enumerate(rows)
    ]
    body = b"\n{}\n" + encode_ndjson(examples)
    response = server.http_client.post("/classify/batch?explain=true", content=body)
    error, *predictions, _ = map(json.loads, response.iter_lines())
    assert error["line"] == 2
    for example, prediction in zip(examples, predictions, strict=True):
        expected = server.http_client.post("/classify?explain=true", json=example).json()
        for key in ("model", "version", "revision"):
            del expected[key]
        assert list(prediction.items()) == list(expected.items())


@pytest.mark.parametrize("reason_count", [1, 4, 1000])
def test_additive_reasons_sum_to_log_odds(server, reason_count):
    server.push_model(serialize_estimator(ruleengine.AdditiveClassifier().fit(FRAME, CLASSES)))
    rows = EXAMPLES.to_dicts()
    with Client(server.url, token=ADMIN_TOKEN) as client:
        predictions = [client.classify(row, reasons=reason_count) for row in rows]
        predictions += client.classify_batch(rows, reasons=reason_count)
    predictions += [server.post_classify(row, reasons=reason_count).json() for row in rows]
    for prediction in predictions:
        *_, runner_up, best = sorted(prediction["probabilities"].values())
        terms = [reason["contribution"] for reason in prediction["reasons"]]
        terms += [prediction["baseline"], prediction["remainder"]]
        assert sum(terms) == pytest.approx(math.log(best / runner_up), abs=1e-6)


def test_reasons_parameter_implies_explain_and_is_validated(server):
    server.push_model(make_alarm_rule_base())
    example = [9, "north"]
    assert "reasons" not in server.post_classify(example).json()
    assert "reasons" not in server.post_classify(example, reasons=2, explain=False).json()
    assert {"rule", "reasons"} <= server.post_classify(example, reasons=2).json().keys()
    for path in ("/classify", "/classify/batch"):
        for value in ("-1", "1001", "1.5", "all", ""):
            response = server.http_client.post(
                path, json={"features": example}, params={"explain": True, "reasons": value}
            )
            assert (response.status_code, response.json()["field"]) == (422, "reasons")


def test_reasons_follow_rule_edits(server):
    server.push_model(make_alarm_rule_base())
    (reason,) = server.fetch_explanation([9, "north"])["reasons"]
    assert reason["text"] == "load is about 7.5 or more"
    edit = {"if": {"load": "high", "region": "south"}, "then": "ok", "weight": 1}
    server.admin_client.post("/rules", json=[edit]).raise_for_status()
    assert server.fetch_explanation([9, "north"])["reasons"][0]["text"] == "region is north"


def format_reason_cell(prediction):
    terms = [(reason["text"], reason["contribution"]) for reason in prediction["reasons"]]
    terms += [(key, prediction[key]) for key in ("baseline", "remainder") if key in prediction]
    return "; ".join(f"{text} ({value:+.3g})" for text, value in terms)


@pytest.mark.parametrize("method", ["additive", "chi"])
def test_predict_command_writes_reason_column(tmp_path, method):
    estimator = ruleengine.create_estimator(method).fit(FRAME, CLASSES)
    estimator.save(tmp_path / "model")
    EXAMPLES.write_csv(tmp_path / "data.csv")

    def run_predict(*options):
        command = [*FUZZYSERVE_COMMAND, "predict", "model", "data.csv", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for options, reason_count in ((["--explain"], 4), (["--reasons", "1"], 1)):
        rows = csv.DictReader(run_predict(*options).stdout.splitlines())
        predictions = estimator.explain(EXAMPLES, reasons=reason_count)
        assert [row["reasons"] for row in rows] == list(map(format_reason_cell, predictions))
    assert run_predict("--reasons", "0").stdout.startswith("class,confidence,covered,rule\n")
    assert "--reasons" in run_predict("--reasons", "-1").stderr
