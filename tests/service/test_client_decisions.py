"""Policies, records and feedback through the client and the command line."""

import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from fuzzyserve import Client, ClientError
from fuzzyserve.auth import get_token_path
from fuzzyserve.cli import app
from fuzzyserve.client import encoding
from ruleengine import InputError
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.fault_proxy import FaultProxy, drop_response
from tests.support.processes import ADMIN_TOKEN, encode_ndjson

POLICY = {
    "rules": [{"name": "overload", "if": {"load": {"gt": 8}}, "then": "page"}],
    "default": "ignore",
}


@pytest.fixture
def client(server, tmp_path):
    """It has only the stored token, which `record=True` must therefore send."""
    get_token_path(tmp_path).write_text(ADMIN_TOKEN)
    with Client(server.url, data_dir=tmp_path) as client:
        client.push(make_alarm_rule_base())
        yield client


@pytest.fixture
def run_command(server, client, tmp_path):
    def invoke_app(*arguments, input=None):
        options = ["--url", server.url, "--data-dir", tmp_path]
        return CliRunner().invoke(app, list(map(str, [*arguments, *options])), input=input)

    return invoke_app


def record_examples(client, ids):
    assert not client.classify_batch([NORTH_FEATURES] * len(ids), ids=ids, record=True).summary[
        "errors"
    ]


def get_counts(response):
    return response["learned"], response["duplicates"], response["unknown"]


def test_policy_methods_manage_revisions(client):
    assert client.put_policy(POLICY, if_revision=0) == {"revision": 1}
    assert client.classify(NORTH_FEATURES)["decided_by"] == "overload"
    assert client.put_policy(client.get_policy() | {"default": "log"}) == {"revision": 2}
    assert client.get_policy(revision=1)["default"] == "ignore"
    with pytest.raises(ClientError, match="412"):
        client.delete_policy(if_revision=1)
    assert client.delete_policy(if_revision=2) == {"revision": 3}
    assert [entry["deleted"] for entry in client.get_policy_history()] == [False, False, True]


def test_decision_id_is_encoded_as_one_path_segment(client):
    for identifier in ("a/b?c#d", "..", ".", "%2F", "ü 1", np.int64(7)):
        response = client.classify(NORTH_FEATURES, id=identifier, record=True)
        assert client.get_decision(identifier)["response"] == response
        client.delete_decision(identifier)
        with pytest.raises(ClientError, match="has no decision"):
            client.get_decision(identifier)


def test_recording_and_feedback_are_retried_without_repetition(server, client):
    with FaultProxy(server) as proxy, Client(proxy.url, token=ADMIN_TOKEN) as proxied_client:
        proxy.pending_faults.append(drop_response)
        responses = [proxied_client.classify(NORTH_FEATURES, id="a", record=True)]
        proxy.pending_faults.append(drop_response)
        responses += proxied_client.classify_batch(
            pl.DataFrame([NORTH_FEATURES]), ids=["b"], record=True
        )
        proxy.pending_faults.append(drop_response)
        assert get_counts(proxied_client.send_feedback("a", "ok")) == (0, 1, 0)
    assert proxy.accepted_count == 4
    assert responses == [client.get_decision(identifier)["response"] for identifier in "ab"]
    assert server.fetch_model_listing()["learned"] == 1


def test_feedback_batch_merges_responses_of_several_requests(client, monkeypatch):
    monkeypatch.setattr(encoding, "_FEEDBACK_BATCH_SIZE", 2)
    record_examples(client, [1, 2])
    response = client.send_feedback_batch(np.array([8, 1, 1, 9, 2]), pl.Series(["ok"] * 5))
    assert (get_counts(response), response["unknown_ids"]) == ((2, 1, 2), [8, 9])
    empty_response = client.send_feedback_batch([], [])
    assert (get_counts(empty_response), empty_response["revision"]) == ((0, 0, 0), 2)
    with pytest.raises(ValueError, match="classes must have one value for each row"):
        client.send_feedback_batch([1, 2], ["ok"])


def test_feedback_file_keeps_id_text_and_matches_class_type(client, tmp_path):
    client.push(make_alarm_rule_base() | {"classes": [0, 1], "rules": []}, force=True)
    record_examples(client, ["007", "07", 7, 8])
    (tmp_path / "labels.csv").write_text("Ref;Class\n007;1\n07;0\n7;\n")
    with pytest.warns(UserWarning, match="no class: 1"):
        client.send_feedback_file(tmp_path / "labels.csv", id_column="ref")
    pl.DataFrame({"id": [8.0], "class": ["1"]}).write_parquet(tmp_path / "labels.parquet")
    client.send_feedback_file(tmp_path / "labels.parquet")
    labels = [client.get_decision(identifier)["feedback"] for identifier in ("007", "07", 7, 8)]
    assert [label and label["class"] for label in labels] == [1, 0, None, 1]


def test_invalid_feedback_file_sends_nothing(client, tmp_path):
    record_examples(client, ["a"])
    for row, message in (("b,alret", "'alret' is not one of"), (",ok", "the id is missing")):
        (tmp_path / "labels.csv").write_text(f"id,class\na,ok\n{row}\n")
        with pytest.raises(InputError, match=f"line 3, column .*{message}"):
            client.send_feedback_file(tmp_path / "labels.csv")
    assert client.get_decision("a")["feedback"] is None


def test_policy_commands_round_trip(run_command, tmp_path):
    path = tmp_path / "policy.json"
    path.write_text(json.dumps(POLICY))
    assert "revision 1 is live" in run_command("policy", "put", path).output
    path.write_text(run_command("policy", "get").stdout)
    assert json.loads(path.read_text()) == POLICY
    assert "412" in str(run_command("policy", "put", path, "--if-revision", 0).exception)
    assert "revision 2 is live" in run_command("policy", "put", path, "--if-revision", 1).output
    assert "revision 3" in run_command("policy", "delete").output
    history_lines = run_command("policy", "history").output.splitlines()
    assert [line.split()[-1] for line in history_lines] == ["change", "put", "put", "delete"]


def test_decision_commands_record_label_and_erase(run_command, tmp_path):
    result = run_command(
        "classify", "--features", json.dumps(NORTH_FEATURES), "--id", "007", "--record"
    )
    record = json.loads(run_command("decision", "get", "007").output)
    assert record["response"] == json.loads(result.output)
    assert "not one of" in str(run_command("decision", "feedback", "007", "alret").exception)
    assert json.loads(run_command("decision", "feedback", "007", "ok").output)["learned"] == 1

    body = encode_ndjson(
        {"id": identifier, "features": NORTH_FEATURES} for identifier in ("b", None)
    )
    result = run_command("classify", "-", "--record", input=body)
    assert ["error" in json.loads(line) for line in result.stdout.splitlines()] == [False, True]
    assert "1 of 2 rows failed" in str(result.exception)
    (tmp_path / "labels.csv").write_text("id,outcome\n007,ok\nb,ok\n7,ok\n")
    result = run_command("feedback", tmp_path / "labels.csv", "--target", "outcome")
    assert (result.exit_code, get_counts(json.loads(result.output))) == (0, (1, 1, 1))

    assert "erased" in run_command("decision", "delete", "b").output
    assert "no id matches" in str(run_command("decision", "feedback", "b", "ok").exception)
    for arguments in ([], ["-", "--counterfactual"], ["--features", "{load: 9}"]):
        assert run_command("classify", *arguments).exit_code == 2
