import io
import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score
from typer.testing import CliRunner

from fuzzyserve.cli import app
from ruleengine import ChiClassifier, load
from ruleengine.mapreduce.partitioning import LabeledReadOptions
from ruleengine.mapreduce.prediction import evaluate_in_chunks, predict_in_chunks
from ruleengine.model_selection.summaries import Breakdown
from ruleengine.policy.spec import parse_policy
from ruleengine.utils.errors import InputError

POLICY = {
    "rules": [
        {"name": "minor", "if": {"age": {"lt": 18}}, "then": "decline"},
        {"name": "embargo", "if": {"country": {"in": ["XA"]}}, "then": "decline"},
        {"name": "unsure", "probability": {"bad": {"gte": 0.3}}, "then": "review"},
    ],
    "default": "approve",
}
CHI_OPTIONS = "--method chi --labels 5 --features all --exclude age --exclude country"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    debt = rng.uniform(0, 10, 600).round(2)
    return pl.DataFrame(
        {
            "debt": debt,
            "age": rng.integers(15, 60, 600),
            "country": rng.choice(["DE", "XA", "FR", ""], 600),
            "outcome": np.where(debt + rng.normal(0, 2, 600) > 7, "bad", "good"),
        }
    )


@pytest.fixture
def run_cli(tmp_path, monkeypatch, table):
    monkeypatch.chdir(tmp_path)
    table.write_csv("loans.csv")
    (tmp_path / "policy.json").write_text(json.dumps(POLICY))
    estimator = ChiClassifier(labels=5, features="all", exclude=["age", "country"])
    estimator.fit(table.drop("outcome"), table["outcome"]).save("model")

    def run_command(line, status=0):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output if status else result.stdout

    return run_command


def predict_risks(table):
    estimator = load("model")
    return estimator.predict_proba(table.drop("outcome"))[:, list(estimator.classes_).index("bad")]


def compute_rule_names(table):
    conditions = [table["age"] < 18, table["country"] == "XA", predict_risks(table) >= 0.3]
    return np.select(list(map(np.asarray, conditions)), ["minor", "embargo", "unsure"], "default")


def test_predict_adds_decision_and_rule(run_cli, table):
    output = run_cli("predict model loans.csv --policy policy.json")
    predictions = pl.read_csv(output.encode())
    assert predictions["decided_by"].to_list() == compute_rule_names(table).tolist()
    assert set(predictions["decision"]) == {"decline", "review", "approve"}
    options = {"has_header": True, "explain": False, "identifiers": [], "worksheet": None}
    policy = parse_policy(json.dumps(POLICY).encode())
    buffer = io.BytesIO()
    predict_in_chunks(
        load("model").model_, "loans.csv", buffer, None, 2000, policy=policy, **options
    )
    assert buffer.getvalue().decode() == output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("debt,country\n1,DE\n", "the policy reads 'age', but"),
        ("debt,age,country\n1,30,DE\n1,old,DE\n", "line 3, column 'age'"),
        ("debt;age;country\n1,5;1.234;DE\n", "a fraction or thousands"),
    ],
)
def test_predict_rejects_unreadable_policy_field(run_cli, tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        run_cli("predict model bad.csv --policy policy.json")


def test_commands_reject_policy_with_unknown_class(run_cli, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(POLICY).replace('"bad"', '"late"'))
    for line in (
        "predict model loans.csv",
        "evaluate model loans.csv --target outcome",
        f"evaluate loans.csv --target outcome {CHI_OPTIONS}",
    ):
        with pytest.raises(InputError, match="no class 'late'"):
            run_cli(f"{line} --policy other.json")


def test_evaluate_scores_equal_scikit_learn_for_each_group(run_cli, table):
    line = "evaluate model loans.csv --target outcome --by country --policy policy.json"
    report = json.loads(run_cli(f"{line} --json"))
    assert [group["group"] for group in report["groups"]] == ["DE", "FR", "XA", None]
    subsets = [table.filter(country=group["group"] or "") for group in report["groups"]]
    for scores, subset in zip([report, *report["groups"]], [table, *subsets], strict=True):
        risks, is_bad = predict_risks(subset), (subset["outcome"] == "bad").to_numpy()
        assert (scores["rows"], scores["positive_class"]) == (len(subset), "bad")
        assert scores["auc"] == pytest.approx(roc_auc_score(is_bad, risks))
        assert scores["average_precision"] == pytest.approx(average_precision_score(is_bad, risks))
        assert scores["log_loss"] == pytest.approx(log_loss(is_bad, risks))
        for row in scores["thresholds"]:
            is_flagged = risks >= row["threshold"]
            assert row["rows"] == is_flagged.sum()
            assert row["recall"] == pytest.approx(is_flagged[is_bad].mean())
        rule_names = compute_rule_names(subset)
        for decision in scores["decisions"]:
            is_selected = np.isin(rule_names, list(decision["decided_by"]))
            class_counts = {share["class"]: share["rows"] for share in decision["classes"]}
            assert decision["rows"] == is_selected.sum()
            assert class_counts["bad"] == is_bad[is_selected].sum()
    text = " ".join(run_cli(line).split())
    assert f"AUC {report['auc']:.4f}" in text
    assert f"decline {report['decisions'][0]['rows']}" in text
    assert f"(missing) {report['groups'][-1]['rows']}" in text


def test_chunked_evaluation_matches_whole_file(run_cli):
    line = "evaluate model loans.csv --target outcome --by country --policy policy.json --json"
    expected = json.loads(run_cli(line))
    breakdown = Breakdown(parse_policy(json.dumps(POLICY).encode()), "country")
    options = LabeledReadOptions("outcome", chunk_bytes=2000)
    actual = evaluate_in_chunks(load("model").model_, "loans.csv", options, breakdown=breakdown)
    assert actual.auc == pytest.approx(expected["auc"], abs=1e-3)
    assert actual.log_loss == pytest.approx(expected["log_loss"])
    for name in ("thresholds", "decisions"):
        expected_counts = [item["rows"] for item in expected["groups"][0][name]]
        assert [item.rows for item in getattr(actual.groups["DE"], name)] == expected_counts


def test_cross_validation_reads_excluded_columns(run_cli, table):
    line = f"evaluate loans.csv --target outcome {CHI_OPTIONS} --policy policy.json --by country"
    report = json.loads(run_cli(f"{line} --json --positive good"))
    assert (report["positive_class"], report["auc"] > 0.8) == ("good", True)
    assert report["decisions"][0]["decided_by"]["minor"] == (table["age"] < 18).sum()
    embargoed = report["groups"][2]
    assert (
        embargoed["decisions"][0]["rows"] == embargoed["rows"] == (table["country"] == "XA").sum()
    )
    assert "do not apply" in run_cli(f"{line} --stream", 2)


def test_evaluate_averages_auc_over_more_than_two_classes(run_cli, table):
    table = table.with_columns(
        outcome=pl.when(pl.col("debt") < 2).then(pl.lit("none")).otherwise("outcome")
    )
    table.write_csv("three.csv")
    run_cli(f"train three.csv --target outcome --out three {CHI_OPTIONS}")
    report = json.loads(run_cli("evaluate three three.csv --target outcome --json"))
    probabilities = load("three").predict_proba(table.drop("outcome"))
    expected = roc_auc_score(table["outcome"], probabilities, multi_class="ovr")
    assert (report["positive_class"], report["auc"]) == (None, pytest.approx(expected))
    assert {row["class"] for row in report["thresholds"]} == {"bad", "good", "none"}
