"""Transfer learning, for every kind of rule model."""

import numpy as np
import polars as pl
import pytest

import ruleengine
from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    InputError,
)
from ruleengine.complex.transfer import adapt_rules
from ruleengine.core.model import LabeledBatch
from ruleengine.core.persistence import build_model
from ruleengine.preprocessing.moments import compute_moments
from ruleengine.rules.training.transfer import can_retrain
from ruleengine.transfer.selection import select_if_significant
from tests.support.datasets import (
    load_json_classifier,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)


def generate_domain(row_count, seed, positive_fraction=0.5, separation=2.5):
    rng = np.random.default_rng(seed)
    y = rng.random(row_count) < positive_fraction
    a, b = rng.normal(size=(2, row_count)) + separation * y
    flag = (rng.random(row_count) < 0.3 + 0.4 * y).astype(int)
    a[rng.random(row_count) < 0.05] = np.nan
    return pl.DataFrame(
        {"a": a, "b": b, "flag": flag, "side": rng.choice(["l", "r"], row_count)}
    ), y


def rescale_features(X, y):
    return X.with_columns(pl.col("a") * 30 + 500, pl.col("flag") * 2 + 3), y


@pytest.fixture(
    scope="module",
    params=[AdditiveClassifier, ComplexFuzzyClassifier, ChiClassifier, CompactClassifier],
)
def source(request):
    return request.param().fit(*generate_domain(500, 0), estimate=True)


def test_transfer_shifts_rescaled_features_and_preserves_source(source, tmp_path):
    before = serialize_estimator(source)
    test = generate_domain(1000, 2)
    adapted = source.transfer(*rescale_features(*generate_domain(120, 1)))
    assert adapted.score(*rescale_features(*test)) > source.score(*test) - 0.02
    assert (type(adapted), adapted.get_params()) == (type(source), source.get_params())
    assert serialize_estimator(source) == before
    report = adapted.transfer_report_
    moved = {move.feature: (move.scale, move.offset) for move in report.moved}
    assert moved["a"] == pytest.approx((30, 500), rel=0.15)
    assert moved.get("flag", (2, 3)) == (2, 3)
    assert report.accuracy_after > report.accuracy_before + 0.05
    assert report.accuracy_after == pytest.approx(adapted.score(*rescale_features(*test)), abs=0.06)
    assert (report.rows, report.rules_after, adapted.held_out_) == (120, adapted.n_rules_, None)
    assert not any(
        "novel" in prediction for prediction in adapted.explain(rescale_features(*test)[0][:50])
    )
    adapted.save(tmp_path / "model")
    assert ruleengine.load(tmp_path / "model").explain(test[0][:9]) == adapted.explain(test[0][:9])


@pytest.mark.parametrize("positive_fraction", [0.5, 0.12])
def test_transfer_keeps_labels_without_feature_shift(source, positive_fraction):
    adapted = source.transfer(*generate_domain(120, 3, positive_fraction))
    test = generate_domain(1000, 4, positive_fraction)
    assert adapted.transfer_report_.moved == []
    assert adapted.score(*test) >= source.score(*test) - 0.005


def test_reported_accuracy_is_out_of_sample():
    source = ComplexFuzzyClassifier().fit(*generate_domain(100, 0))
    X, _ = rescale_features(*generate_domain(200, 1))
    report = source.transfer(X, np.random.default_rng(5).random(200) < 0.5).transfer_report_
    assert report.accuracy_after < 0.6


@pytest.mark.parametrize("estimator_class", [ComplexFuzzyClassifier, make_grid_classifier])
def test_transfer_learns_new_class_and_category(estimator_class):
    def generate_data(row_count, seed, has_new_values):
        X, y = generate_domain(row_count, seed)
        classes = np.where(has_new_values & (X["b"] > 2.5), "new", y.astype(str))
        return X.with_columns(pl.col("side").replace("l", "m" if has_new_values else "l")), classes

    adapted = (
        estimator_class().fit(*generate_data(300, 0, False)).transfer(*generate_data(150, 1, True))
    )
    report = adapted.transfer_report_
    assert report.learned
    assert 0 < report.difference < 1
    assert adapted.score(*generate_data(500, 2, True)) > 0.8


def generate_rotated_domain(row_count, seed):
    """Return a domain whose boundary is orthogonal to that of `generate_domain`."""
    X, _ = generate_domain(row_count, seed)
    X = X.with_columns(pl.col("a").fill_nan(0))
    return X, (X["a"] > X["b"]).to_numpy()


@pytest.mark.parametrize(
    ("estimator_class", "row_count"),
    [(ChiClassifier, 80), (CompactClassifier, 80), (CompactClassifier, 1500)],
)
def test_rotated_boundary_retrains_within_source_limits(estimator_class, row_count, tmp_path):
    source = estimator_class(max_rules=12).fit(*generate_domain(300, 0))
    test = generate_rotated_domain(1000, 2)
    adapted = source.transfer(*generate_rotated_domain(row_count, 1))
    report = adapted.transfer_report_
    assert (report.learned, report.difference) == ("trained anew", 1)
    assert source.score(*test) < 0.6 < 0.82 < adapted.score(*test)
    assert adapted.predict_proba(test[0]).max(axis=1).mean() == pytest.approx(
        adapted.score(*test), abs=0.12
    )
    assert adapted.n_rules_ <= 12
    adapted.save(tmp_path / "model")
    loaded = ruleengine.load(tmp_path / "model")
    assert (type(loaded), loaded.get_params()) == (estimator_class, source.get_params())
    assert loaded.explain(test[0][:9]) == adapted.explain(test[0][:9])


def test_can_retrain_rejects_pinned_rules_fixed_grid_and_missing_class():
    def check_can_retrain(model, class_indices):
        return can_retrain(model, LabeledBatch(model.manifest, None, np.array(class_indices), None))

    model = CompactClassifier().fit(*generate_domain(100, 0)).model_
    assert check_can_retrain(model, [0, 1])
    assert not check_can_retrain(model, [0, 0])
    assert not check_can_retrain(
        make_grid_classifier().fit(*generate_domain(100, 0)).model_, [0, 1]
    )
    online_model = model.to_online_model()
    online_model.prepare_change(
        online_model.compute_edit([{"if": {}, "then": True, "weight": 0.1}])
    )()
    assert not check_can_retrain(build_model(online_model.iter_changes()), [0, 1])


def test_adapt_rules_copies_rule_and_replaces_farthest_condition():
    rows = np.array([[0.0, 0, 0], [10, 10, 10], [5, 5, 5], [10, 5, 0]])
    model = ComplexFuzzyClassifier().fit(rows, list("abbb")).model_
    row = np.array([[10.0, 0, 0]])
    assert model.classify_rows(row).predictions["class_index"][0] == 1
    adapt_rules(model, LabeledBatch(model.manifest, row, np.array([0]), np.ones(1)))
    assert model.classify_rows(row).predictions["class_index"][0] == 0
    rules = model.graph.get_sorted_rules()
    assert rules.terms[rules.counts[:, 0] > 0].tolist() == [[2, 2, 2], [4, 2, 2]]

    # Here the same rule would misclassify two rows to correct one.
    model = ComplexFuzzyClassifier().fit(rows, list("abbb")).model_
    adapt_rules(
        model, LabeledBatch(model.manifest, row.repeat(3, 0), np.array([0, 1, 1]), np.ones(3))
    )
    assert model.get_size_stats() == {"rules": 4}


def test_select_if_significant_requires_clear_gain():
    before = np.arange(20) < 10
    ones = np.ones(20)
    lucky, better = np.arange(20) >= 9, np.arange(20) < 15
    assert select_if_significant(before, [("lucky", lucky), ("same", before)], ones, 0.5) is None
    assert (
        select_if_significant(before, [("lucky", lucky), ("better", better)], ones, 0.5)[0]
        == "better"
    )


def test_moments_ignore_missing_values_and_resist_outliers():
    values = np.random.default_rng(0).normal(5, 2, 2000)
    contaminated = np.concatenate([values[:-2], [300, np.nan]])
    columns = np.stack([values, contaminated, values * 1e290, np.full(2000, 0.1)], axis=1)
    means, deviations = compute_moments(columns, np.ones(2000))
    assert means == pytest.approx([5, 5, 5e290, 0.1], rel=0.02)
    assert deviations == pytest.approx([2, 2, 2e290, 0], rel=0.03)


def test_report_lists_unmovable_features_of_written_rules():
    X = pl.DataFrame({"load": np.arange(20.0), "region": ["north"] * 20})
    report = (
        load_json_classifier(make_alarm_rule_base())
        .transfer(X, ["ok"] * 5 + ["alert"] * 15)
        .transfer_report_
    )
    assert (report.moved, report.unmovable) == ([], ["load"])


def test_invalid_target_data_is_rejected_with_cause():
    X, y = generate_domain(50, 0)
    source = ComplexFuzzyClassifier().fit(X, y)
    for rows, classes, message in [
        (X[:9], y[:9], "from 10 to 200,000 labelled rows"),
        (X.drop("b"), y, "no column 'b'"),
        (X, y[:20], "one class for each"),
        (X, y.astype(str), "must be like"),
        (X.with_columns(b=np.inf), y, "infinite"),
    ]:
        with pytest.raises(InputError, match=message):
            source.transfer(rows, classes)
