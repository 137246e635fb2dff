import json
import logging
import sys

import pytest

from fuzzyserve.errors import StorageFullError
from fuzzyserve.telemetry.logging import DecisionLog, DecisionRecord, JsonFormatter, TextFormatter
from ruleengine import HammingClassifier
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base, serialize_estimator
from tests.support.processes import ADMIN_TOKEN, ServerProcess, encode_ndjson, wait_until

SECRET = "a-private-value"
SOUTH_FEATURES = {"load": 1, "region": "south"}


def read_log_entries(path):
    return [json.loads(line) for line in path.read_text().splitlines() if line.startswith("{")]


def test_logs_are_json_without_tokens_or_feature_values(tmp_path, redis_server):
    decision_log_path = tmp_path / "decisions.ndjson"
    settings = {
        "redis_url": redis_server.url,
        "access_log": True,
        "decision_log": decision_log_path,
    }
    with ServerProcess(tmp_path, **settings) as server:
        server.push_model(make_alarm_rule_base())
        examples = [
            {"id": "a\nb", "features": NORTH_FEATURES},
            {"features": {"load": 1.2345, "region": SECRET}},
            {"id": 3, "features": {"load": SECRET, "region": "north"}},
        ]
        bodies = [
            json.dumps(example | {"id": [example.get("id")]}, indent=1) for example in examples
        ]
        predictions = [
            server.http_client.post("/classify?explain=1", content=body).json() for body in bodies
        ]
        decision_log_path.rename(tmp_path / "rotated")
        server.http_client.post("/classify/batch", content=encode_ndjson(examples))
        server.http_client.post("/classify/batch", content="id,load,region\nx,9,north\n")
        server.post_learn([examples[2] | {"class": "ok"}])
        server.http_client.get(
            f"/{SECRET}?token={ADMIN_TOKEN}", headers={"authorization": f"Bearer {SECRET}"}
        )
        wait_until(
            lambda: any(entry.get("status") == 404 for entry in read_log_entries(server.log_path))
        )

        single_entries = read_log_entries(tmp_path / "rotated")
        batch_entries = read_log_entries(decision_log_path)
        assert [entry["id"] for entry in single_entries + batch_entries] == [
            ["a\nb"],
            [None],
            "a\nb",
            None,
            "x",
        ]
        for prediction, *recorded in zip(
            predictions[:2], single_entries, batch_entries[:2], strict=True
        ):
            for entry in recorded:
                assert entry["rule"] == prediction["rule"]["id"]
                for key in ("class", "covered", "model", "version", "revision"):
                    assert entry[key] == prediction[key]
        assert decision_log_path.stat().st_mode & 0o777 == 0o600

        decision_log_path.unlink()
        server.push_model(
            serialize_estimator(
                HammingClassifier().fit([NORTH_FEATURES, SOUTH_FEATURES], ["a", "b"])
            ),
            "near",
        )
        for body in (encode_ndjson(examples[:1]), 'id,load,region\n"a\nb",9,north\n'):
            server.http_client.post("/classify/batch?alongside=near", content=body)
        logged_decisions = [
            (entry["id"], entry["model"], bool(entry["rule"]))
            for entry in read_log_entries(decision_log_path)
        ]
        assert logged_decisions == [("a\nb", "default", True), ("a\nb", "near", False)] * 2

        decision_log_path.unlink()
        decision_log_path.mkdir()
        assert server.post_classify(NORTH_FEATURES).status_code == 507
        assert server.fetch_metric_sum("answers_total", model="default") == 7
    requests = [
        (entry.get("route"), entry.get("status")) for entry in read_log_entries(server.log_path)
    ]
    assert {("/classify", 200), ("/learn", 422), ("/admin/models/{name}", 200)} <= set(requests)
    log_text = server.log_path.read_text() + (tmp_path / "rotated").read_text()
    assert not any(text in log_text for text in (SECRET, ADMIN_TOKEN, "1.2345"))


@pytest.mark.parametrize("formatter", [JsonFormatter(), TextFormatter()])
def test_unexpected_error_is_logged_without_message(formatter):
    try:
        float(SECRET)
    except ValueError as error:
        record = logging.LogRecord(
            "fuzzyserve", 40, "", 0, "%s %s", ("a\nb", error), sys.exc_info()
        )
    text = formatter.format(record)
    assert "ValueError" in text
    assert "test_logs.py" in text
    assert SECRET not in text
    assert "a\nb" not in text


def test_decision_log_raises_on_full_disk(tmp_path):
    (tmp_path / "log").symlink_to("/dev/full")
    log = DecisionLog(tmp_path / "log")
    with pytest.raises(StorageFullError, match="No space"):
        log.write_records([DecisionRecord(b"1", "ok", True, {})], {})
    log.close()
