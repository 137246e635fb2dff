from functools import cache

import numpy as np
import polars as pl
import pytest

from ruleengine import AdditiveClassifier, InputError, compare, create_estimator
from ruleengine.comparison import records
from ruleengine.core.registry import METHODS
from tests.support.datasets import generate_mixed_data, load_json_classifier, make_alarm_rule_base


def generate_loans(row_count, seed, penalty=0.0):
    """With `penalty`, freelancers default more often."""
    rng = np.random.default_rng(seed)
    income, age = rng.normal(size=(2, row_count))
    job = rng.choice(["clerk", "nurse", "freelance", "driver"], row_count)
    risk = -2 * income + penalty * (job == "freelance") + rng.logistic(size=row_count)
    return pl.DataFrame({"income": income, "age": age, "job": job}), np.where(risk > 0, "bad", "ok")


@cache
def fit_loans(penalty):
    return AdditiveClassifier(1).fit(*generate_loans(3000, 0, penalty))


X, Y = generate_loans(2000, 1)


def test_planted_change_is_found_in_segments_features_and_rules():
    a, b = fit_loans(0), fit_loans(4)
    comparison = compare(a, b, X, Y, by=X["job"])
    assert comparison.find_regressions() == ["accuracy", "log_loss"]
    assert comparison.scores["accuracy"].b.estimate == pytest.approx(b.score(X, Y))
    assert comparison.disagreement.rows == np.count_nonzero(a.predict(X) != b.predict(X))
    transition = comparison.disagreement.transitions[0]
    assert (transition.a, transition.b) == ("ok", "bad")
    assert transition.a_correct + transition.b_correct == transition.rows
    segment = comparison.segments[0]
    assert (segment.text, segment.rows) == ("job is freelance", (X["job"] == "freelance").sum())
    assert "age" not in [segment.feature for segment in comparison.segments]
    assert comparison.features[0].name == "job"
    rule = next(rule for rule in comparison.rules if rule.model == "b")
    assert rule.text == "IF job is freelance THEN bad"
    assert rule.b_probability > rule.a_probability + 0.3
    worse = [item.group for item in comparison.groups if item.scores["accuracy"].outcome == "worse"]
    assert worse == ["freelance"]
    reverse = compare(b, a, X, Y)
    assert {score.outcome for score in reverse.scores.values()} == {"better"}
    assert reverse.find_regressions(strict=True) == []


def test_identical_models_pass_even_strictly():
    comparison = compare(fit_loans(0), fit_loans(0), X, Y)
    assert {score.outcome for score in comparison.scores.values()} == {"equal"}
    assert comparison.find_regressions(list(comparison.scores), strict=True) == []
    assert comparison.disagreement.rows == 0
    assert comparison.segments == comparison.features == comparison.rules == []


def test_tolerance_and_strict_use_the_ends_of_the_interval():
    comparison = compare(fit_loans(0), fit_loans(4), X, Y)
    difference = comparison.scores["accuracy"].difference
    assert comparison.find_regressions(["accuracy"], -difference.high - 1e-6) == ["accuracy"]
    assert comparison.find_regressions(["accuracy"], -difference.estimate) == []
    assert comparison.find_regressions(["accuracy"], -difference.estimate, True) == ["accuracy"]
    assert comparison.find_regressions(["accuracy"], -difference.low, True) == []


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"auto"}))
def test_any_kind_with_other_features_and_classes(method):
    frame, y = generate_mixed_data(300)
    is_kept = y != "red"
    a = AdditiveClassifier(1).fit(frame.filter(is_kept).select("size", "flag"), y[is_kept])
    b = create_estimator(method).fit(frame.select("size", "colour"), np.char.upper(y))
    frame, y = generate_mixed_data(300, 1)
    comparison = compare(a, b, frame, y)
    assert comparison.b.method == method
    assert (comparison.b.extra_classes, comparison.b.extra_inputs) == (["RED"], ["colour"])
    assert (comparison.a.not_in_model, comparison.b.not_in_model) == (sum(y == "red"), 0)
    assert comparison.scores["accuracy"].b.estimate == pytest.approx(b.score(frame, y))
    assert comparison.scores["accuracy"].outcome == "better"
    assert comparison.segments[0].text == "colour is red"
    assert (comparison.features[0].name, comparison.features[0].a_effect) == ("colour", None)


def test_rows_without_prediction_are_wrong_and_have_no_log_loss():
    a = load_json_classifier(make_alarm_rule_base())
    b = load_json_classifier(make_alarm_rule_base() | {"fallback": None})
    frame = pl.DataFrame({"load": [10] * 21, "region": "south"})
    comparison = compare(a, b, frame, ["alert"] * 20 + [None])
    assert (comparison.rows, comparison.unlabeled_rows, comparison.b.no_class) == (20, 1, 20)
    assert comparison.disagreement.transitions[0].b is None
    assert comparison.find_regressions() == ["accuracy"]
    with pytest.raises(InputError, match="log_loss is undefined"):
        comparison.find_regressions(["log_loss"])


def test_spellings_of_one_true_class_are_merged():
    def compare_labels(*labels):
        return compare(fit_loans(0), fit_loans(4), X[:7], labels).scores

    expected = compare_labels("ok", "ok", "bad", "bad", "réglé", "réglé", None)
    assert compare_labels("ok", "OK ", "Bad", "bad.", "réglé", "RE\u0301GLÉ", "n/a") == expected


def test_scores_use_all_rows_when_the_rest_is_sampled(monkeypatch):
    expected = compare(fit_loans(0), fit_loans(4), X, Y)
    monkeypatch.setattr(records, "_MAX_SAMPLE_ROWS", 500)
    comparison = compare(fit_loans(0), fit_loans(4), X, Y)
    assert (comparison.sample_rows, comparison.scores) == (500, expected.scores)
    assert comparison.segments[0].text == "job is freelance"


def test_invalid_arguments_name_the_cause():
    model = fit_loans(0)
    with pytest.raises(InputError, match="at least 2 rows"):
        compare(model, model, X[:1], Y[:1])
    with pytest.raises(InputError, match="neither model has"):
        compare(model, model, X, X["job"])
    with pytest.raises(InputError, match="have 4,002 classes"):
        compare(model, model, pl.concat([X, X]), np.arange(4000))
    with pytest.raises(InputError, match="confidence must be"):
        compare(model, model, X, Y, confidence=95)
    with pytest.raises(InputError, match="by must have a value for each"):
        compare(model, model, X, Y, by="job")
    comparison = compare(model, model, X, Y)
    with pytest.raises(InputError, match="not 'f1'"):
        comparison.find_regressions(["f1"])
    with pytest.raises(InputError, match="tolerance must be"):
        comparison.find_regressions(tolerance=float("nan"))
