import base64
import json
import sys
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import polars as pl
import pytest
from typer.testing import CliRunner

from fuzzyserve.cli import app
from ruleengine import InputError, load
from ruleengine.report import render
from tests.support.datasets import generate_customer_table, make_alarm_rule_base

MARKUP = '<script>"$x^$'
GRID = "--method chi --labels 3 --partition uniform --features all --weights own-cell"


class ReportPage(HTMLParser):
    """Collects the tags, the URLs, and the cells of each table that has an id."""

    def __init__(self):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.tables = {}
        self.text = ""
        self._rows = []
        self._in_cell = False
        self.feed(Path("report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]
        if tag == "table":
            self._rows = self.tables[dict(attributes).get("id")] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self._rows[-1][-1] += data


def list_svg_texts(url):
    svg = ElementTree.fromstring(base64.b64decode(url.partition(",")[2]))
    return list(map(str.strip, svg.itertext()))


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = (
        generate_customer_table(900)
        .sample(fraction=1, shuffle=True, seed=0)
        .rename({"age": MARKUP})
    )
    table.with_columns(pl.col("kind", "region") + MARKUP).write_csv("data.csv")

    def run_command(line):
        return CliRunner().invoke(app, [*line.split(), "--target=kind"], catch_exceptions=False)

    return run_command


def test_report_matches_predictions_and_escapes_text(run_cli):
    run_cli(f"train data.csv --out model {GRID} --maps 6 --fusion average")
    run_cli("report model data.csv")
    page = ReportPage()
    model = load("model")
    table = pl.read_csv("data.csv")
    table = table.rename({table.columns[0]: MARKUP})  # polars leaves a name's quotes doubled
    assert "script" not in page.tags
    assert len(page.urls) == 4
    assert all(url.startswith("data:image/svg+xml;base64,") for url in page.urls)

    scores = json.loads(run_cli("evaluate model data.csv --json").stdout)
    matrix = page.tables["confusion"][1:]
    assert [row[0] for row in matrix] == list(model.classes_)
    assert [list(map(int, row[1:4])) for row in matrix] == scores["confusion"]

    wins = Counter(
        prediction["rule"]["text"] for prediction in model.explain(table) if prediction["covered"]
    )
    top_rules = page.tables["busiest"][1:]
    assert [int(row[2]) for row in top_rules] == [count for _, count in wins.most_common(20)]
    assert all(wins[row[0]] == int(row[2]) for row in top_rules)
    assert f"{len(wins)} of {model.n_rules_} rules win" in page.text

    kinds = page.tables["kinds"][1:]
    assert [row[0] for row in kinds] == ["unique", "repeated", "conflicting"]
    assert sum(int(row[1]) for row in kinds) == model.n_rules_
    assert sum(int(row[3]) for row in kinds) == wins.total()


def test_plot_shows_written_label_name_verbatim(run_cli):
    Path("rules.json").write_text(
        json.dumps(make_alarm_rule_base()).replace('"high"', json.dumps(MARKUP))
    )
    Path("few.csv").write_text("load,region,kind\n9,north,alert\n0,south,ok\n")
    run_cli("report rules.json few.csv")
    (url,) = ReportPage().urls
    assert MARKUP in list_svg_texts(url)
    assert "MapReduce" not in ReportPage().text


def test_hamming_report_has_confusion_matrix_without_rules(run_cli):
    run_cli("train data.csv --out model --method hamming --bits 6 --radius 1")
    run_cli("report model data.csv")
    assert len(ReportPage().tables["confusion"]) == 4
    assert "busiest" not in ReportPage().tables


@pytest.mark.parametrize("method", ["additive", "chi", "compact", "complex", "hamming"])
def test_report_lists_feature_importances(run_cli, method):
    run_cli(f"train data.csv --out model --method {method}")
    run_cli("report model data.csv")
    model = load("model")
    importances = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    names = sorted(model.model_.manifest.feature_names, key=lambda name: -importances[name])
    assert [row[:2] for row in ReportPage().tables["importances"]] == [
        [name, f"{importances[name]:.1%}"] for name in names
    ]


def test_additive_report_plots_each_table_and_escapes_text(run_cli, monkeypatch):
    run_cli("train data.csv --out model --method additive")
    run_cli("report model data.csv")
    page = ReportPage()
    table_count = load("model").model_.get_size_stats()["tables"]
    assert "script" not in page.tags
    assert len(page.urls) == table_count > 4
    svg_texts = {text for url in page.urls for text in list_svg_texts(url)}
    assert MARKUP in svg_texts

    monkeypatch.setattr(render, "_MAX_TABLE_PLOTS", 2)
    run_cli("report model data.csv")
    assert ReportPage().urls == page.urls[:2]
    assert f"the 2 strongest of {table_count} tables" in ReportPage().text


def test_report_requires_extra_and_does_not_overwrite_input(run_cli, monkeypatch):
    run_cli(f"train data.csv --out model {GRID}")
    assert "would overwrite" in run_cli("report model data.csv --out model").output
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(InputError, match=r"needs matplotlib .* pip install '\.\[report\]'"):
        run_cli("report model data.csv")
