"""Complex fuzzy rules and transfer, on the command line and in the service."""

import json
import shlex

import polars as pl
import pytest
from typer.testing import CliRunner

import ruleengine
from fuzzyserve.cli import app, format_error
from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
    InputError,
)
from tests.support.datasets import generate_mixed_data, make_grid_classifier, serialize_estimator
from tests.support.processes import encode_ndjson

FRAME, CLASSES = generate_mixed_data(400)
SOURCE = FRAME[:300], CLASSES[:300]
TARGET = FRAME[300:].with_columns(pl.col("size") * 3 + 200, pl.col("gaps") / 9), CLASSES[300:]
EXAMPLES = [
    {"features": row, "class": class_value}
    for row, class_value in zip(TARGET[0].rows(), TARGET[1].tolist(), strict=True)
]
MODEL_PATH = "/admin/models/default"


def run_cli(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_commands_match_python_api(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (X, y) in {"old.csv": SOURCE, "new.csv": TARGET}.items():
        X.with_columns(kind=y).write_csv(name)
    assert "Held-out" in run_cli(
        "train old.csv --target kind --method complex --labels 4 --out old"
    )
    assert "phase AND" in run_cli("rules old --limit 1")
    expected = ComplexFuzzyClassifier(4).fit(*SOURCE).transfer(*TARGET)
    output = run_cli("transfer old new.csv --out new")
    assert "  size: x becomes " in output
    assert f"{expected.transfer_report_.accuracy_after:.1%} after" in output
    assert ruleengine.load("new").explain(TARGET[0]) == expected.explain(TARGET[0])

    TARGET[0].with_columns(kind=TARGET[1], note=1).write_csv("new.csv")
    with pytest.raises(InputError, match="class column with `target`") as raised:
        run_cli("transfer old new.csv --out new")
    assert "class column with --target" in format_error(raised.value)
    report = json.loads(run_cli("transfer old new.csv --out new --target kind --json"))
    assert report == expected.transfer_report_.model_dump()


@pytest.mark.parametrize(
    "estimator",
    [
        ComplexFuzzyClassifier(),
        make_grid_classifier(3),
        ChiClassifier(),
        CompactClassifier(),
        AdditiveClassifier(),
    ],
)
def test_transfer_route_stores_inactive_version(server, estimator):
    server.push_model(serialize_estimator(estimator.fit(*SOURCE)))
    expected = estimator.transfer(*TARGET)
    response = server.admin_client.post(
        f"{MODEL_PATH}/transfer", content=encode_ndjson(EXAMPLES)
    ).json()
    assert response == expected.transfer_report_.model_dump() | {"version": 2, "source": 1}
    assert response["accuracy_after"] > response["accuracy_before"]
    assert server.fetch_model_listing()["version"] == 1
    assert server.download_model() == serialize_estimator(estimator)
    server.admin_client.post(f"{MODEL_PATH}/activate", json={"version": 2}).raise_for_status()
    prediction = server.fetch_explanation(EXAMPLES[0]["features"])
    assert prediction.items() >= expected.explain(TARGET[0][:1])[0].items()


def test_served_complex_model_learns_and_accepts_edits(server):
    estimator = ComplexFuzzyClassifier().fit(*SOURCE)
    server.push_model(serialize_estimator(estimator))
    new_example = {"features": [9, 1, None, "violet", True, 0], "class": "odd"}
    server.post_learn([*EXAMPLES, new_example]).raise_for_status()
    estimator.partial_fit(*TARGET).partial_fit([new_example["features"]], ["odd"])
    assert server.download_model() == serialize_estimator(estimator)
    (rule,) = server.admin_client.get("/rules?class=odd").json()["rules"]
    server.admin_client.post("/rules", json={"id": rule["id"], "then": "big"}).raise_for_status()
    assert server.post_classify(new_example["features"]).json()["class"] == "big"
    server.push_model(serialize_estimator(estimator))
    # The pinned rule was migrated.
    assert server.post_classify(new_example["features"]).json()["class"] == "big"


def test_transfer_route_rejects_invalid_requests_with_cause(server):
    def post_transfer(body=None, query="", **headers):
        content = encode_ndjson(EXAMPLES) if body is None else body
        response = server.admin_client.post(
            f"{MODEL_PATH}/transfer{query}", content=content, headers=headers
        )
        return response.status_code, response.json()["error"]

    assert post_transfer()[0] == 404
    server.push_model(serialize_estimator(ComplexFuzzyClassifier().fit(*SOURCE)))
    assert (
        server.http_client.post(
            f"{MODEL_PATH}/transfer", content=encode_ndjson(EXAMPLES)
        ).status_code
        == 401
    )
    assert post_transfer(query="?version=9")[0] == 404
    assert post_transfer(**{"if-match": '"7"'})[0] == 412
    for body, message in [
        (b"", "no example"),
        (b"[", "line 1"),
        (encode_ndjson(EXAMPLES[:3]), "not 3"),
    ]:
        status, error = post_transfer(body)
        assert (status, message in error) == (422, True), error
    server.push_model(serialize_estimator(HammingClassifier(1, bits=6).fit(*SOURCE)))
    assert post_transfer() == (422, "a hamming model has no fuzzy labels to shift; retrain it")
    assert len(server.fetch_model_listing()["versions"]) == 2
