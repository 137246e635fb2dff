import csv
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from loadtest.checks import InvalidResponseError, check_batch_response, check_single_response
from loadtest.policies import check_counterfactual_changes, check_decision, verify_counterfactual
from ruleengine import AdditiveClassifier
from tests.support.datasets import (
    NORTH_FEATURES,
    generate_mixed_data,
    make_alarm_rule_base,
    serialize_estimator,
)
from tests.support.processes import ADMIN_TOKEN, build_environment, wait_until


def start_load_test(server, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "loadtest", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=build_environment(url=server.url, admin_token=ADMIN_TOKEN),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def fit_additive_model_file():
    return serialize_estimator(AdditiveClassifier().fit(*generate_mixed_data(300)))


@pytest.mark.parametrize("create_model", [make_alarm_rule_base, fit_additive_model_file])
def test_mixed_scenario_passes_without_modifying_served_model(server, tmp_path, create_model):
    server.push_model(create_model())
    process = start_load_test(
        server, "mixed", "--seconds", 3, "--swap-seconds", 0.2, "--csv", tmp_path / "run"
    )
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    with (tmp_path / "run_stats.csv").open() as file:
        names = {row["Name"] for row in csv.DictReader(file)}
    assert names >= {"/classify", "/classify/batch", "/learn", "/admin/models/{name}"}
    (model,) = server.admin_client.get("/admin/models").json()["models"]
    assert (model["name"], model["version"], model["revision"]) == ("default", 1, 0)


@pytest.mark.parametrize("create_model", [make_alarm_rule_base, fit_additive_model_file])
def test_decisions_scenario_verifies_every_guarantee(server, tmp_path, create_model):
    server.push_model(create_model())
    options = ["--seconds", 3, "--users", 10, "--swap-seconds", 0.5, "--batch-rows", 50]
    process = start_load_test(server, "decisions", *options, "--csv", tmp_path / "run")
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    verified = set(re.findall(r"[1-9]\d* (\w+)", re.search("Verified:.*", output)[0]))
    assert verified - {"counterfactuals"} == {"decisions", "records", "labels"}, output
    assert ("counterfactuals" in verified) == (create_model is fit_additive_model_file), output
    statistics = (tmp_path / "run_stats.csv").read_text()
    assert "{name}/policy" in statistics
    assert "{name}/rollback" in statistics
    (model,) = server.admin_client.get("/admin/models").json()["models"]
    assert (model["revision"], bool(model["policy_revision"])) == (0, False)


def test_rollouts_scenario_verifies_routes_and_promotions(server):
    server.push_model(make_alarm_rule_base())
    options = ["--seconds", 3, "--users", 10, "--swap-seconds", 2, "--batch-rows", 50]
    process = start_load_test(server, "rollouts", *options)
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    assert re.search(r"Verified: [1-9]\d* routes, [1-9]\d* promotions", output), output


def test_decision_checks_reject_violations():
    rules = [
        {"name": "minor", "if": {"age": {"lt": 18}}, "then": "decline"},
        {"name": "risk", "probability": {"bad": {"gte": 0.3}}, "then": "review"},
    ]
    policy = {"rules": rules, "default": "approve", "immutable": ["age"]}
    outcomes = {"minor": "decline", "risk": "review", "default": "approve"}
    for age, probabilities, allowed_rules in (
        (17, {"bad": 0.9}, {"minor"}),
        (18, {"bad": 0.9}, {"risk"}),
        (None, {"bad": 0.1}, {"default"}),
        (18, None, {"risk", "default"}),
    ):
        for rule, decision in outcomes.items():
            prediction = {"probabilities": probabilities, "decision": decision, "decided_by": rule}
            with nullcontext() if rule in allowed_rules else pytest.raises(InvalidResponseError):
                check_decision(policy, {"age": age}, prediction)

    state = {"version": 1, "revision": 0, "policy_revision": 1}
    counterfactual = {"changes": {"debt": 1}, "class": "good", "decision": "approve"}
    prediction = state | {"class": "bad", "decision": "review", "counterfactual": counterfactual}
    check_counterfactual_changes(policy, prediction)
    for invalid_fields in ({"changes": {}}, {"changes": {"age": 30}}, {"decision": "review"}):
        invalid_prediction = prediction | {"counterfactual": counterfactual | invalid_fields}
        with pytest.raises(InvalidResponseError):
            check_counterfactual_changes(policy, invalid_prediction)
    assert verify_counterfactual(prediction, state | counterfactual)
    assert not verify_counterfactual(prediction, prediction | {"revision": 1})
    with pytest.raises(InvalidResponseError):
        verify_counterfactual(prediction, prediction)


def test_invalid_predictions_fail_load_test(server):
    server.push_model(make_alarm_rule_base())
    # The run's examples fit this too, but get a class that the run does not know.
    other_rule_base = make_alarm_rule_base("other") | {
        "rules": [{"if": {"region": "north"}, "then": "other"}]
    }
    initial_count = server.fetch_metric_sum("requests_total", route="/metadata")
    process = start_load_test(server, "single", "--seconds", 1)
    wait_until(
        lambda: server.fetch_metric_sum("requests_total", route="/metadata") > initial_count, 100
    )
    server.push_model(other_rule_base)
    output = process.communicate(timeout=200)[0]
    assert (process.returncode, "not one of the model's" in output) == (1, True), output


def test_response_checks_reject_invalid_responses(server):
    server.push_model(make_alarm_rule_base())
    example = {"id": 1, "features": NORTH_FEATURES}
    classes = ["ok", "alert"]
    prediction = server.http_client.post("/classify", json=example).json()
    check_single_response(prediction, example, classes)
    for invalid_fields in (
        {"id": 2},
        {"class": None},
        {"confidence": 2},
        {"probabilities": {"ok": 0.5}},
    ):
        with pytest.raises(InvalidResponseError):
            check_single_response(prediction | invalid_fields, example, classes)
    with pytest.raises(InvalidResponseError, match="line for line"):
        check_batch_response([prediction], [example], classes)
