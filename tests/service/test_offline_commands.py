"""`fuzzyserve compare` and `fuzzyserve export`."""

import json
import os
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

from fuzzyserve.cli import app, compare
from ruleengine.comparison.scores import METRICS
from tests.support.databases import open_duckdb
from tests.support.datasets import make_alarm_rule_base

ROWS = "9,north,alert,x\n0,south,OK,x\n0,north,alert,\x1b[2J\n9,north,?,x\n"


@pytest.fixture(autouse=True)
def write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document = make_alarm_rule_base() | {"weights": "fixed-rules"}
    Path("good.json").write_text(json.dumps(document))
    document["rules"][0]["then"] = "ok"
    Path("bad.json").write_text(json.dumps(document))
    Path("few.csv").write_text(f"load,region,kind,site\n{ROWS}")
    Path("many.csv").write_text(f"load,region,kind,site\n{ROWS * 30}")


def run_command(line, status=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_compare(arguments, status=0):
    return run_command(f"compare {arguments} --target kind", status)


def test_compare_scores_equal_those_of_evaluate():
    report = json.loads(run_compare("good.json bad.json many.csv few.csv --json").stdout)
    assert (report["rows"], report["unlabeled_rows"]) == (93, 31)
    assert list(report["scores"]) == list(compare.Metric) == list(METRICS)
    for key, path in [("a", "good.json"), ("b", "bad.json")]:
        line = f"evaluate {path} many.csv few.csv --target kind --json"
        expected = json.loads(run_command(line).stdout)
        for metric, score in report["scores"].items():
            assert score[key]["estimate"] == pytest.approx(expected[metric])
    assert report["disagreement"]["transitions"] == [
        {"a": "alert", "b": "ok", "rows": 31, "a_correct": 31, "b_correct": 0}
    ]
    assert report["rules"][0]["class"] == "alert"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("good.json bad.json many.csv", 0, ""),
        ("good.json bad.json many.csv --fail-if-worse", 3, "B is worse than A in accuracy"),
        ("bad.json good.json many.csv --fail-if-worse --strict", 0, ""),
        ("good.json good.json many.csv --fail-if-worse --strict", 0, ""),
        ("good.json bad.json few.csv --fail-if-worse", 0, ""),
        ("good.json bad.json few.csv --fail-if-worse --strict --json", 3, "B may be worse"),
        ("good.json bad.json many.csv --fail-if-worse --metric accuracy --tolerance 0.5", 0, ""),
        ("good.json bad.json many.csv --tolerance 0.5", 2, "need --fail-if-worse"),
    ],
)
def test_compare_exit_status(arguments, status, message):
    assert message in run_compare(arguments, status).stderr


def test_compare_prints_each_section_with_escaped_text():
    output = run_compare("good.json bad.json many.csv --by site").stdout
    for text in ("disagree on 30 of the rows", "load is 9", "THEN alert", "\\x1b[2J"):
        assert text in output
    assert "\x1b" not in output


def test_compare_reads_chunks_and_pipes_like_files(monkeypatch):
    expected = run_compare("good.json bad.json many.csv --json --by site").stdout
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb"):
        with open(write_descriptor, "wb") as pipe:
            pipe.write(Path("many.csv").read_bytes())
        line = f"good.json bad.json /dev/fd/{read_descriptor} --json --by site"
        assert run_compare(line).stdout == expected
    monkeypatch.setattr(compare, "should_use_mapreduce", lambda files, is_requested: True)
    header, *lines = Path("many.csv").read_text().splitlines(keepends=True)
    for index, part in enumerate([lines[:50], lines[50:]]):
        Path(f"part-{index}.csv").write_text(header + "".join(part))
    assert run_compare("good.json bad.json part-*.csv --json --by site").stdout == expected


def test_export_writes_query_that_scores_named_table():
    query = run_command("export good.json --format sql --table Readings --id site").stdout
    run_command("export good.json --table Readings --id site --output query.sql")
    assert Path("query.sql").read_text() == query
    with open_duckdb() as database:
        database.load_table(pl.read_csv("few.csv"), "readings")
        result = database.run_query(query)
    assert result.columns[:2] == ["site", "class"]
    assert result["class"].to_list() == ["alert", "ok", "ok", "alert"]
    assert "overwrite the model" in run_command("export good.json --output good.json", 2).stderr
