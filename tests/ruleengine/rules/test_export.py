"""A JSON rule base that `fuzzyserve rules` writes reads back as the same model."""

import io
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from fuzzyserve.cli import app
from ruleengine import ChiClassifier, CompactClassifier, ModelFormatError
from ruleengine.core.persistence import MAX_JSON_BYTES, iter_model_bytes, read_model, save_model
from ruleengine.rules.export import format_rule_base
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT
from tests.support.datasets import (
    CHI_FAMILIES,
    NORTH_FEATURES,
    fit_chi_family,
    generate_mixed_data,
    load_json_classifier,
    make_alarm_rule_base,
    make_grid_classifier,
)

FRAME, CLASSES = generate_mixed_data(400)
TRAINERS = {
    family: lambda f=family: fit_chi_family(f, FRAME, CLASSES) for family in CHI_FAMILIES
} | {
    "compact": lambda: CompactClassifier(8, class_weight={"red": 2.0}).fit(FRAME, CLASSES),
    "settings": lambda: make_grid_classifier(
        2,
        weights="all-examples",
        max_rules=60,
        forgetting=0.2,
        fallback="majority",
        class_weight={"red": 3.0},
        t_norm="minimum",
        algorithm="scan",
    ).fit(FRAME, CLASSES),
    "stream": lambda: ChiClassifier().partial_fit(FRAME, CLASSES),
}


def reload_model(model):
    return read_model(io.BytesIO(b"".join(iter_model_bytes(model))))


def export_json(model, limit=None):
    return "\n".join(format_rule_base(reload_model(model), "json", limit))


def import_json(text):
    return read_model(io.BytesIO(text.encode()))


def apply_edits(model, edits):
    online_model = model.to_online_model()
    online_model.prepare_change(online_model.compute_edit(edits))()
    return reload_model(online_model)


def assert_exact_copy(model, rows, classes):
    text = export_json(model)
    copy = import_json(text)
    assert export_json(copy) == text
    assert copy.manifest == model.manifest
    assert (
        copy.to_online_model().count_pinned_rules() == model.to_online_model().count_pinned_rules()
    )
    expected, actual = (
        ChiClassifier.from_model(candidate) for candidate in (reload_model(model), copy)
    )
    assert actual.explain(rows) == expected.explain(rows)
    for estimator in (expected, actual):
        estimator.partial_fit(rows, classes)
    assert actual.explain(rows) == expected.explain(rows)
    assert export_json(actual.model_) == export_json(expected.model_)


@pytest.mark.parametrize("name", TRAINERS)
def test_export_of_edited_model_predicts_and_learns_identically(name):
    model = reload_model(TRAINERS[name]().model_)
    first, second, *_ = model.iter_rules()
    edits = [
        {"id": first.id, "weight": 0.0},
        {"id": second.id, "then": "red", "weight": 0.3},
        {"if": {"colour": {"not": ["red"]}}, "then": "red", "weight": 0.1},
    ]
    rows, classes = generate_mixed_data(300, seed=1)
    assert_exact_copy(apply_edits(model, edits), rows, np.roll(classes, 1))


def test_written_rule_base_keeps_settings_and_zero_weights_without_statistics():
    settings = {"max_rules": 4, "forgetting": 0.5, "weights": "winner", "class_weights": [1, 3]}
    model = load_json_classifier(make_alarm_rule_base() | settings).model_
    model = apply_edits(model, [{"if": {"load": "medium"}, "then": "alert", "weight": 0.0}])
    document = json.loads(export_json(model))
    assert {key: document[key] for key in settings} == settings
    assert "statistics" not in document
    assert [rule.get("edited") for rule in document["rules"]] == [None, None, True]
    assert document["rules"][2]["weight"] == 0
    rows = [[load, region] for load in range(11) for region in ("north", "south")]
    assert_exact_copy(model, rows, ["ok", "alert"] * 11)


def test_export_preserves_group_order_for_tie_breaking():
    model = load_json_classifier(make_alarm_rule_base() | {"rules": []}).model_
    for condition, then in [({"from": "medium"}, "ok"), ({"to": "high"}, "alert")]:
        model = apply_edits(model, [{"if": {"load": condition}, "then": then}])
    assert load_json_classifier(json.loads(export_json(model))).predict(
        [NORTH_FEATURES]
    ).tolist() == ["ok"]
    assert_exact_copy(model, [NORTH_FEATURES], ["ok"])


def test_edited_document_pins_all_rules_at_their_weights():
    model = reload_model(fit_chi_family("ranges", FRAME, CLASSES).model_)
    document = json.loads(export_json(model))
    document["rules"][0]["weight"] = 0.25
    copy = load_json_classifier(document).model_
    assert copy.settings.rivals == model.settings.rivals > 1
    assert not copy.table.rule_stats[:, EXAMPLE_COUNT].any()
    expected = {rule.id: rule.weight for rule in model.iter_rules()} | {
        next(model.iter_rules()).id: 0.25
    }
    assert {rule.id: rule.weight for rule in copy.iter_rules()} == pytest.approx(expected)


def test_reformatting_keeps_statistics():
    text = export_json(fit_chi_family("grid", FRAME, CLASSES).model_)
    document = json.loads(
        text, parse_float=lambda text: int(text[:-2]) if text[-2:] == ".0" else float(text)
    )
    copy = import_json(json.dumps(document, indent=2, sort_keys=True))
    assert copy.table.rule_stats[:, EXAMPLE_COUNT].all()


@pytest.mark.parametrize("limit", [0, 3])
def test_limit_bounds_exported_rule_count(limit):
    model = fit_chi_family("grid", FRAME, CLASSES).model_
    assert import_json(export_json(model, limit)).get_size_stats()["antecedents"] == limit


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rivals": 2}, "rivals must be at most 1"),
        ({"class_weights": [1, 1, 1]}, "at most 2 numbers"),
        ({"class_totals": [-1]}, "class_totals"),
        ({"parameters": {"class_weight": {"new": "x"}}}, "valid number"),
        ({"features": [{"name": "a", "labels": {"x": 0}, "groups": ["x"]}]}, "ranges or lists"),
    ],
)
def test_invalid_settings_are_rejected(change, message):
    with pytest.raises(ModelFormatError, match=message):
        load_json_classifier(make_alarm_rule_base() | change)


@pytest.mark.parametrize(
    ("entries", "message"),
    [([], "0 entries for 1 rules"), ([[0, -1]], "negative"), ([[0] * 9], "more sums")],
)
def test_invalid_statistics_are_rejected(entries, message):
    document = json.loads(export_json(fit_chi_family("grid", FRAME, CLASSES).model_, 1))
    document["statistics"]["entries"] = entries
    with pytest.raises(ModelFormatError, match=message):
        load_json_classifier(document)


def test_oversized_document_is_rejected_before_any_output(tmp_path):
    name = "x" * (MAX_JSON_BYTES // 100)  # repeated in every rule
    rows = [{name: f"c{index}"} for index in range(101)]
    model = make_grid_classifier().fit(rows * 2, [index % 2 for index in range(101)] * 2).model_
    save_model(model, tmp_path / "model")
    command = ["rules", str(tmp_path / "model"), "--format", "json"]
    rejected = CliRunner().invoke(app, command)
    assert (rejected.exit_code, rejected.stdout) == (1, "")
    assert "--limit" in rejected.stderr + str(rejected.exception)
    limited = CliRunner().invoke(app, [*command, "--limit", "2"])
    assert import_json(limited.stdout).get_size_stats()["rules"] == 2
