"""The inference and explanation kernels of additive models, against a plain reference."""

import numpy as np
import pytest
from scipy.special import softmax

from ruleengine import ModelFormatError
from ruleengine.additive.entries import CONTRIBUTION_COLUMNS
from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.training.statistics import add_entry_sums, compute_table_scores
from ruleengine.core.changes import Change
from ruleengine.core.features import CategoricalFeature
from ruleengine.core.model import RuleFilter
from ruleengine.core.persistence import build_model
from ruleengine.core.reasons import MAX_REASON_COUNT
from tests.support.additive import compute_reference_scores, make_random_model, make_random_rows
from tests.support.reasons import assert_reason_is_true


@pytest.fixture(scope="module", params=[2, 3, 9], ids="{} classes".format)
def case(request):
    model = make_random_model(request.param, request.param)
    rows = make_random_rows(model.manifest, 140, request.param)  # more than one block
    return model, rows, compute_reference_scores(model, rows)


def explain_rows(model, rows, **options):
    return model.explain_rows(rows, model.classify_rows(rows, probabilities=True), **options)


def decode_row(features, row):
    example = {}
    for feature, value in zip(features, row.tolist(), strict=True):
        if isinstance(feature, CategoricalFeature) and not feature.is_numeric and value >= 0:
            value = feature.categories[int(value)]
        example[feature.name] = None if value != value else value
    return example


def test_probabilities_equal_reference(case):
    model, rows, table_scores = case
    expected = softmax(table_scores.sum(axis=1), axis=1)
    for candidate in (model, build_model(model.iter_changes())):
        batch = candidate.classify_rows(rows, probabilities=True)
        assert batch.probabilities == pytest.approx(expected, rel=1e-9)
        assert np.array_equal(batch.predictions["class_index"], expected.argmax(axis=1))


def test_table_scores_equal_reference_and_entry_sums_are_their_transpose(case):
    model, rows, table_scores = case
    layout, contributions = model.state.layout, model.state.values[:, CONTRIBUTION_COLUMNS]
    assert compute_table_scores(layout, rows, contributions) == pytest.approx(table_scores)
    row_values = np.random.default_rng(0).normal(size=(len(rows), contributions.shape[1]))
    sums = np.zeros(contributions.shape)
    add_entry_sums(layout, rows, row_values, sums)
    expected = (table_scores.sum(axis=1) * row_values).sum(axis=0)
    assert (sums * contributions).sum(axis=0) == pytest.approx(expected)


@pytest.mark.parametrize("reason_count", [1, 4, MAX_REASON_COUNT])
def test_reasons_are_strongest_tables_and_sum_to_log_odds(case, reason_count):
    model, rows, table_scores = case
    probabilities = model.classify_rows(rows, probabilities=True).probabilities
    explanations = explain_rows(model, rows, reason_count=reason_count)
    for explanation, scores, row_probabilities in zip(
        explanations, table_scores, probabilities, strict=True
    ):
        runner_up, best = row_probabilities.argsort()[-2:]
        contributions = [reason["contribution"] for reason in explanation["reasons"]]
        total = explanation["baseline"] + sum(contributions) + explanation["remainder"]
        log_odds = np.log(row_probabilities[best] / row_probabilities[runner_up])
        assert total == pytest.approx(log_odds, abs=1e-6)
        baseline, *margins = scores[:, best] - scores[:, runner_up]
        expected = sorted(margins, key=abs, reverse=True)[:reason_count]
        assert sorted(contributions) == pytest.approx(sorted(expected), abs=1e-8)
        assert explanation["baseline"] == pytest.approx(baseline, abs=1e-8)


def test_runner_up_is_found_without_usable_probabilities(case):
    model, rows, _ = case
    expected = explain_rows(model, rows)
    assert model.explain_rows(rows, model.classify_rows(rows)) == expected
    batch = model.classify_rows(rows, probabilities=True)
    batch.probabilities[:] = 0.0  # as after an underflow
    assert model.explain_rows(rows, batch) == expected


def test_every_reason_is_true_of_example(case):
    model, rows, _ = case
    features = model.manifest.features
    explanations = explain_rows(model, rows, reason_count=MAX_REASON_COUNT)
    for row, explanation in zip(rows, explanations, strict=True):
        for reason in explanation["reasons"]:
            assert_reason_is_true(reason, decode_row(features, row), features)


def test_rule_is_listed_and_withheld_if_rare(case):
    model, rows, _ = case
    listed = {rule["id"]: rule for rule in model.list_rules(RuleFilter(), None, 10**6).rules}
    for full, redacted in zip(
        explain_rows(model, rows), explain_rows(model, rows, redact=True), strict=True
    ):
        rule = full["rule"]
        assert rule["support"] == listed[rule["id"]]["support"]
        assert rule["weight"] > 0
        assert 0 < rule["matching"] <= 1
        assert (redacted["rule"]["id"] is None) == (rule["support"] < 5)
        assert redacted["reasons"] == full["reasons"]


def test_pages_list_each_matching_rule_once(case):
    model = case[0]
    all_rules = model.list_rules(RuleFilter(), None, 10**6).rules
    assert len(all_rules) == len(model.state.values)
    rules, cursor = [], ""
    while cursor is not None:
        page, cursor = model.list_rules(RuleFilter("class 1", "TEXT IS B"), cursor, 7)
        rules += page
    expected = [
        rule for rule in all_rules if rule["then"] == "class 1" and "text is b" in rule["text"]
    ]
    assert rules == expected != []


def test_deleted_combination_falls_back_to_default_entry_in_place_as_in_rebuilt_model():
    model = make_random_model(0, 2)
    rows = make_random_rows(model.manifest, 2000, 0)
    history = list(model.iter_changes())
    codes = Change.concatenate_changes(history).codes
    change = Change(deleted_codes=codes.select_codes(np.arange(len(codes) - 10, len(codes))))
    model.prepare_change(change)()
    changed, replayed, reloaded = (
        candidate.classify_rows(rows, probabilities=True).probabilities
        for candidate in (model, build_model([*history, change]), build_model(model.iter_changes()))
    )
    assert np.array_equal(changed, replayed)
    assert np.array_equal(changed, reloaded)


@pytest.mark.parametrize(
    "settings",
    [
        {"tables": []},
        {"tables": [[[], False], [[[6, None]], False]]},
        {"tables": [[[], False], [[[0, None], [0, None]], False]]},
        {"tables": [[[], False], [[[0, [3, 1]]], False]]},
        {"tables": [[[], False], [[[0, [9]]], False]]},
        {"tables": [[[], False], [[[0, []]], False]]},
        {"tables": [[[], False], [[[0, None], [4, None]], True]]},
        {"constraints": [[0, 2, 1]]},
        {"constraints": [[0, 1, 0]]},
    ],
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(ModelFormatError):
        AdditiveModel(make_random_model(0, 2).manifest.copy_with(settings=settings))
