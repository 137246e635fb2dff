import json

import pytest
from typer.testing import CliRunner

from fuzzyserve.cli import app
from tests.support.datasets import make_alarm_rule_base


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules.json").write_text(json.dumps(make_alarm_rule_base()))
    rows = "9,north,alert\n0,south,OK\n0,north,alert\n9,north,[red]new\n?,?,ok\n"
    (tmp_path / "few.csv").write_text("load,region,kind\n" + rows)
    rows = "".join(f"{row % 10},{'ab'[row % 10 > 4]}\n" for row in range(59))
    (tmp_path / "many.csv").write_text(f"size,kind\n{rows}3,rare\n")

    def run_command(line, status=0):
        result = CliRunner().invoke(app, [*line.split(), "--target=kind"], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run_command


def test_unknown_class_and_unclassified_row_count_as_errors(run_cli):
    report = json.loads(run_cli("evaluate rules.json few.csv --json"))
    assert (report["accuracy"], report["coverage"], report["geometric_mean"]) == (0.4, 0.8, 0)
    assert report["balanced_accuracy"] == pytest.approx(1 / 3)
    assert report["confusion"] == [[1, 0, 0], [1, 1, 0], [0, 1, 0]]
    counts = [
        (scores["class"], scores["no_class"], scores["not_in_model"])
        for scores in report["classes"]
    ]
    assert counts == [("ok", 1, 0), ("alert", 0, 0), ("[red]new", 0, 1)]
    assert "[red]new (1)" in run_cli("evaluate rules.json few.csv")
    assert "saved model" in run_cli("evaluate rules.json few.csv --labels 3", 2)


def test_cross_validation_is_deterministic_and_handles_rare_class(run_cli):
    line = "evaluate many.csv --labels 5 --features all --class-weight rare=1 --format json"
    assert run_cli(line) == run_cli(line)
    report = json.loads(run_cli(line))
    assert (report["rows"], report["classes"][2]["not_in_model"]) == (60, 1)
    assert report["accuracy"] > 0.8
    assert json.loads(run_cli(f"{line} --validation time --folds 2"))["rows"] == 40


def test_train_prints_bounded_column_summary(run_cli, tmp_path):
    output = " ".join(run_cli("train few.csv --out model --labels 5 --features all").split())
    assert "load category (2) 1 region category (2) 1 kind target (4)" in output
    rows = [
        [*(f"c{index}" for index in range(500)), "kind"],
        *([str(index)] * 501 for index in range(4)),
    ]
    (tmp_path / "wide.csv").write_text("\n".join(map(",".join, rows)))
    assert len(run_cli("train wide.csv --out model --labels 5 --features all").splitlines()) < 30


def test_stream_evaluation_reports_last_class_baseline(run_cli, tmp_path):
    report = json.loads(run_cli("evaluate many.csv --method chi --stream --forgetting 0 --json"))
    assert (report["rows"], report["last_class_accuracy"]) == (60, pytest.approx(47 / 60))
    assert (report["accuracy"] > 0.7, report["classes"][0]["no_class"]) == (True, 1)
    (tmp_path / "new.csv").write_text("load,region,kind\n" + "9,east,odd\n9,NORTH,alert\n" * 5)
    output = " ".join(run_cli("evaluate rules.json new.csv --stream").split())
    assert "accuracy 0.9000 repeating the last class 0.0000" in output
    assert "no folds" in run_cli("evaluate many.csv --stream --folds 3", 2)
    assert "from 0 to 1" in run_cli("train many.csv --out model --forgetting much", 2)


def test_hamming_evaluation_reports_fuzziness(run_cli):
    assert "codes from 60 rows" in run_cli("train many.csv --out model --method hamming --bits 4")
    for line in ("model many.csv", "many.csv --method hamming --radius 0 --fallback none"):
        report = json.loads(run_cli(f"evaluate {line} --json"))
        assert 0.9 < report["accuracy"] <= report["fuzzy_accuracy"]
        assert 0 < report["fuzziness"] < 1
        assert report["uncovered"] == pytest.approx(1 - report["coverage"])
    assert "fuzzy accuracy" in run_cli("evaluate model many.csv")
    assert "fuzziness" not in run_cli("evaluate rules.json few.csv --json")
    assert (
        json.loads(run_cli("evaluate many.csv --method hamming --stream --json"))["accuracy"] > 0.6
    )
    assert "does not apply" in run_cli("train many.csv --out model --method hamming --labels 3", 2)
    assert "does not apply" in run_cli("train many.csv --out model --radius 3", 2)
