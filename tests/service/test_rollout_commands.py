"""The `rollout` and `drift` commands, which also cover the client's methods."""

import json

import pytest
from typer.testing import CliRunner

from fuzzyserve.cli import app
from fuzzyserve.errors import ServiceError
from ruleengine import AdditiveClassifier
from tests.support.datasets import generate_mixed_data, serialize_estimator
from tests.support.processes import ADMIN_TOKEN, encode_ndjson, wait_until
from tests.support.streams import fit_model_bytes, generate_examples

EXAMPLES = generate_examples(200, seed=0)


@pytest.fixture
def run_cli(server, monkeypatch):
    monkeypatch.setenv("FUZZYSERVE_URL", server.url)
    monkeypatch.setenv("FUZZYSERVE_ADMIN_TOKEN", ADMIN_TOKEN)

    def run_command(*arguments, exit_code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run_command


def test_rollout_commands_start_compare_and_promote(server, run_cli, tmp_path):
    server.push_model(fit_model_bytes(EXAMPLES))
    (tmp_path / "new.fuzzy").write_bytes(fit_model_bytes(EXAMPLES))
    run_cli("push", tmp_path / "new.fuzzy", "--no-activate")
    assert server.fetch_model_listing()["versions"][1]["note"] == "new.fuzzy"
    features = json.dumps(EXAMPLES[0]["features"])
    assert json.loads(run_cli("classify", "--features", features, "--version", 2))["version"] == 2
    assert "--shadow" in run_cli("rollout", "start", 2, exit_code=2)
    assert run_cli("rollout", "start", 2, "--shadow") == "default: version 2 is a shadow\n"
    run_cli("classify", "--features", features)
    wait_until(lambda: "The class is the same in 100.00%" in run_cli("rollout", "status"))
    assert "canary for 5% of" in run_cli("rollout", "start", 2, "--fraction", 0.05)
    assert run_cli("rollout", "promote") == "default: version 2 is live\n"
    run_cli("rollout", "start", 1, "--shadow")
    assert run_cli("rollout", "stop") == "default: the rollout of version 1 has ended\n"


def test_stopped_canary_fails_status_and_is_not_promoted(server, run_cli):
    server.push_model(fit_model_bytes(EXAMPLES))
    flipped_examples = [item | {"class": not item["class"]} for item in EXAMPLES]
    server.push_model(fit_model_bytes(flipped_examples), activate=False)
    run_cli("rollout", "start", 2, "--fraction", 0.5)
    lines = encode_ndjson(item | {"id": index} for index, item in enumerate(EXAMPLES))
    server.admin_client.post("/classify/batch?record=true", content=lines)
    server.post_feedback(enumerate(item["class"] for item in EXAMPLES))
    output = run_cli("rollout", "status", exit_code=3)
    assert "version 2 was stopped" in output
    assert "On 200 labels, the log loss of version 2 differs by +" in output
    with pytest.raises(ServiceError, match=r"was stopped.*pass --force"):
        run_cli("rollout", "promote")
    assert server.fetch_model_listing()["version"] == 1


def test_drift_command_names_shifted_feature(server, run_cli):
    frame, classes = generate_mixed_data(1000)
    server.push_model(serialize_estimator(AdditiveClassifier().fit(frame, classes)))
    assert "too few rows" in run_cli("drift", "--fail-on-drift")
    shifted_frame = frame.with_columns(frame["size"] + 40)
    server.http_client.post("/classify/batch", content=shifted_frame.write_csv())
    output = wait_until(lambda: "has drifted" in (text := run_cli("drift")) and text)
    assert output.splitlines()[3].split()[:2] == ["size", "yes"]
    report = json.loads(run_cli("drift", "--json", "--limit", 1, "--fail-on-drift", exit_code=3))
    assert [feature["name"] for feature in report["features"]] == ["size"]
    assert "(0 rows)" in run_cli("drift", "--reset")
