"""A compact rule base on the command line and in the service."""

import io
import json
import shlex

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import ruleengine
from fuzzyserve.cli import app
from ruleengine import CompactClassifier, InputError
from ruleengine.core.persistence import read_model
from tests.support.datasets import generate_mixed_data, serialize_estimator

FRAME, CLASSES = generate_mixed_data(300)
WEIGHTS = np.random.default_rng(0).integers(0, 9, 300) / 4
TRAIN = "train data.csv --target kind --method compact --out model --weight-column cost"


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.with_columns(cost=WEIGHTS, kind=CLASSES).write_csv("data.csv")

    def run_command(line):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return run_command


@pytest.mark.parametrize(("search", "step"), [("auto", "round 5"), ("michigan", "Generation 50")])
def test_train_applies_weights_and_seed(run_cli, search, step):
    result = run_cli(f"{TRAIN} --search {search} --seed 7 --max-rules 5 --class-weight red=3")
    assert step in result.stderr
    assert "Held-out accuracy" in result.stdout
    expected = CompactClassifier(5, search=search, random_state=7, class_weight={"red": 3})
    expected.fit(FRAME, CLASSES, WEIGHTS)
    assert ruleengine.load("model").explain(FRAME) == expected.explain(FRAME)


def test_evaluate_reports_weighted_cost(run_cli):
    run_cli(f"{TRAIN} --class-weight red=3")
    is_wrong = ruleengine.load("model").predict(FRAME) != CLASSES
    for options, weights in {
        "": np.where(CLASSES == "red", 3, 1),
        "--weight-column cost": np.where(CLASSES == "red", 3, 1) * WEIGHTS,
        "--class-weight big=5": np.where(CLASSES == "big", 5, 1),
    }.items():
        report = json.loads(
            run_cli(f"evaluate model data.csv --target kind --json {options}").stdout
        )
        assert report["cost"] == weights[is_wrong].sum() > 0
        assert report["relative_cost"] == pytest.approx(np.average(is_wrong, weights=weights))
    assert "relative cost" in run_cli("evaluate model data.csv --target kind").stdout

    line = "evaluate data.csv --target kind --method compact --class-weight big=5 --json"
    report = json.loads(run_cli(line).stdout)
    error_counts = [sum(row) - row[index] for index, row in enumerate(report["confusion"])]
    assert report["cost"] == np.dot(error_counts, [5, 1, 1])


@pytest.mark.parametrize("cell", ["-1", "", "heavy"])
def test_invalid_weight_is_rejected_with_line_number(run_cli, tmp_path, cell):
    (tmp_path / "data.csv").write_text(f"x,cost,kind\n1,1,a\n2,{cell},b\n3,2,b\n")
    with pytest.raises(InputError, match="line 3, column 'cost'"):
        run_cli(TRAIN)


def test_markdown_output_escapes_names(run_cli):
    name, category, class_value = "a|b <i>_x_", "[c](http://d) **e** `f` &amp; \\", "~~g~~\nh"
    is_selected = np.arange(40) % 2 == 0
    frame = pl.DataFrame({name: np.where(is_selected, category, "other")})
    CompactClassifier().fit(frame, np.where(is_selected, class_value, "no")).save("model")
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(run_cli("rules model --format markdown").stdout)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert len(cells) == 3 * 5
    assert {token.type for cell in cells for token in cell} == {"text"}
    texts = {"".join(token.content for token in cell) for cell in cells}
    assert {f"{name} is {category}", "~~g~~\\nh"} <= texts
    assert len(run_cli("rules model").stdout.splitlines()) == 2


@pytest.mark.parametrize("search", ["auto", "michigan"])
def test_learning_changes_weights_without_adding_rules(server, search):
    initial_kernels = server.list_compiled_kernels()
    model = CompactClassifier(8, search=search).fit(FRAME, CLASSES)
    server.push_model(serialize_estimator(model))
    prediction = server.post_classify(FRAME.row(0), explain=True).json()
    assert prediction["rule"] == model.explain(FRAME[:1])[0]["rule"]
    before = {
        rule["id"]: rule["weight"] for rule in server.admin_client.get("/rules").json()["rules"]
    }

    shifted = {"big": "other", "other": "red", "red": "big"}
    pairs = zip(FRAME.rows(), map(shifted.get, CLASSES), strict=True)
    examples = [{"features": row, "class": class_value} for row, class_value in pairs]
    for chunk in (examples[:1], examples * 10):
        server.post_learn(chunk).raise_for_status()
    assert server.post_classify(FRAME.row(0)).json()["class"] == shifted[prediction["class"]]
    server.post_learn(
        [{"features": [1e9, None, 3, "new", None, 0], "class": "new"}]
    ).raise_for_status()
    after = {
        rule["id"]: rule["weight"] for rule in server.admin_client.get("/rules").json()["rules"]
    }
    assert after.keys() == before.keys()
    assert all(after[key] != before[key] for key in before)
    stored = read_model(io.BytesIO(server.download_model()))
    assert {rule.id: rule.weight for rule in stored.iter_rules()} == after
    assert server.list_compiled_kernels() == initial_kernels


def test_exported_json_can_be_edited_and_uploaded(run_cli, server):
    run_cli(TRAIN)
    document = json.loads(run_cli("rules model --format json").stdout)
    server.push_model(document)
    predicted = ruleengine.load("model").predict(FRAME[:20]).tolist()
    assert [server.post_classify(row).json()["class"] for row in FRAME[:20].rows()] == predicted
    for rule in document["rules"]:
        rule["then"] = "red"
    server.push_model(document)
    server.post_learn(
        [{"features": row, "class": "big"} for row in FRAME.rows()]
    ).raise_for_status()
    assert {server.post_classify(row).json()["class"] for row in FRAME[:20].rows()} == {"red"}
    assert len(server.admin_client.get("/rules").json()["rules"]) == len(document["rules"])
