"""Learning from sorted labels, from a changed concept and from single unusual examples."""

import io
import json
import pickle
from functools import cache

import numpy as np
import polars as pl
import pytest

from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from ruleengine.core.changes import Change
from ruleengine.core.model import RuleFilter
from ruleengine.core.persistence import build_model, read_model
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import get_feature_columns
from ruleengine.preprocessing.schema_extension import encode_examples
from ruleengine.rules.model import RuleBase
from tests.ruleengine.rules.test_online import get_entries_by_code
from tests.support.datasets import fit_chi_family, make_grid_classifier

CHI_DESIGNS = ["default", "ranges", "cells", "prototypes", "own-cell", "all-examples", "json"]
OTHER_KINDS = {
    "additive": AdditiveClassifier,
    "compact": CompactClassifier,
    "hamming": HammingClassifier,
    "complex": ComplexFuzzyClassifier,
}
IN_PLACE = None  # as a request size: `learn_in_place`, which `partial_fit` calls
PINNED = RuleFilter(pinned=True)


def generate_data(row_count, seed, class_count=2):
    """Noisy classes along x0 + x1; with two classes, about 30% are class 1."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    score = X[:, 0] + X[:, 1] + rng.normal(0, 0.5, row_count)
    return X, np.digitize(score, [0.8] if class_count == 2 else [-1, 0, 1])


def make_json_model(**settings):
    labels = {"very low": -2, "low": -1, "medium": 0, "high": 1, "very high": 2}
    features = [{"name": f"x{index}", "labels": labels} for index in range(3)]
    document = json.dumps({"features": features} | settings).encode()
    return read_model(io.BytesIO(document)).to_online_model()


def fit_model(design, X, y):
    if design == "json":
        return learn_examples(make_json_model(), X, y, IN_PLACE)
    if design in ("own-cell", "all-examples"):
        return make_grid_classifier(weights=design).fit(X, y).model_
    if design in ("ranges", "cells", "prototypes"):
        return fit_chi_family(design, X, y).model_
    return OTHER_KINDS.get(design, ChiClassifier)().fit(X, y).model_


@cache
def serialize_trained_model(design, class_count):
    return pickle.dumps(fit_model(design, *generate_data(4000, 0, class_count)))


def load_trained_model(design, class_count=2):
    return pickle.loads(serialize_trained_model(design, class_count)).to_online_model()


def make_examples(model, X, y):
    return encode_examples(model.manifest, get_feature_columns(as_frame(X), model.manifest), y)


def learn_examples(model, X, y, request_size):
    examples = make_examples(model, X, y)
    if request_size is IN_PLACE:
        model.learn_in_place(examples, return_predictions=False)
        return model
    for start in range(0, len(y), request_size):
        request = examples.select_rows(slice(start, start + request_size))
        model.prepare_change(
            model.compute_update(request._replace(manifest=model.manifest)).change
        )()
    return model


def compute_accuracy(model, X, y):
    examples = make_examples(model, X, y)
    return np.mean(
        model.classify_rows(examples.rows).predictions["class_index"] == examples.class_indices
    )


def sort_in_batches(y, batch_size):
    return np.lexsort((y, np.arange(len(y)) // batch_size))


def assert_order_costs_at_most_one_point(design, class_count, request_size):
    (X, y) = generate_data(4000, 1, class_count)
    test = generate_data(6000, 2, class_count)
    orders = [
        np.argsort(-y, kind="stable"),
        *(sort_in_batches(y, batch_size) for batch_size in (4000, 1000, 100)),
    ]
    models = (
        learn_examples(load_trained_model(design, class_count), X[order], y[order], request_size)
        for order in (slice(None), *orders)
    )
    shuffled_accuracy, *sorted_accuracies = (compute_accuracy(model, *test) for model in models)
    assert min(sorted_accuracies) >= shuffled_accuracy - 0.01


@pytest.mark.parametrize("request_size", [IN_PLACE, 70, 4000])
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("design", CHI_DESIGNS)
def test_sorted_labels_cost_at_most_one_point(design, class_count, request_size):
    assert_order_costs_at_most_one_point(design, class_count, request_size)


@pytest.mark.parametrize(
    ("design", "request_size"), [("default", 1), *((kind, 500) for kind in OTHER_KINDS)]
)
def test_sorted_labels_in_other_requests_and_kinds_cost_at_most_one_point(design, request_size):
    assert_order_costs_at_most_one_point(design, 2, request_size)


@pytest.mark.parametrize("batch_size", [50, 6000])
@pytest.mark.parametrize("sign", [1, -1])
def test_sorted_cold_start_keeps_both_classes(sign, batch_size):
    (X, y) = generate_data(6000, 1)
    (X_test, y_test) = generate_data(4000, 2)
    estimator = ChiClassifier()
    for batch in np.argsort(sign * y, kind="stable").reshape(-1, batch_size):
        estimator.partial_fit(X[batch], y[batch])
    assert (
        min(
            estimator.score(X_test[y_test == class_index], y_test[y_test == class_index])
            for class_index in (0, 1)
        )
        > 0.65
    )


@pytest.mark.parametrize("design", CHI_DESIGNS)
def test_stored_forgetting_evidence_does_not_apply_to_sorted_batch(design):
    (X, y) = generate_data(3000, 1)
    test = generate_data(3000, 2)
    order = sort_in_batches(y, len(y))
    models = (
        RuleBase(load_trained_model(design).table._replace(drift=drift)).to_online_model()
        for drift in (0, 1.25)
    )
    clean, with_evidence = (learn_examples(model, X[order], y[order], 500) for model in models)
    assert compute_accuracy(with_evidence, *test) == compute_accuracy(clean, *test) > 0.85


@pytest.mark.parametrize("minority_fraction", [0.9, 0.98, 1.0])
@pytest.mark.parametrize("design", ["default", "own-cell"])
def test_skewed_feed_moves_prior_slowly(design, minority_fraction):
    (X, y) = generate_data(6000, 1)
    test = generate_data(4000, 2)
    is_minority = np.random.default_rng(0).random(1200) < minority_fraction
    rows = np.where(is_minority, np.flatnonzero(y == 1)[:1200], np.flatnonzero(y == 0)[:1200])
    model = load_trained_model(design)
    before = compute_accuracy(model, *test)
    assert compute_accuracy(learn_examples(model, X[rows], y[rows], 100), *test) > before - 0.03


@pytest.mark.parametrize("request_size", [IN_PLACE, 100])
@pytest.mark.parametrize("class_count", [2, 4])
def test_misclassified_feed_does_not_trigger_remapping(class_count, request_size):
    (X, y) = generate_data(20_000, 1, class_count)
    test = generate_data(4000, 2, class_count)
    estimator = ChiClassifier().fit(*generate_data(20_000, 0, class_count))
    rows = np.flatnonzero(estimator.predict(X) != y)[:1500]
    before = estimator.score(*test)
    model = learn_examples(estimator.model_.to_online_model(), X[rows], y[rows], request_size)
    assert compute_accuracy(model, *test) > before - 0.05


@pytest.mark.parametrize("feed", ["predicted 0", "predicted 1", "one region", "review queue"])
def test_selective_feed_does_not_trigger_drift(feed):
    (X, y) = generate_data(30_000, 1)
    test = generate_data(4000, 2)
    estimator = ChiClassifier().fit(*generate_data(20_000, 0))
    predicted = estimator.predict(X)
    before = estimator.score(*test)
    is_selected = {
        "predicted 0": predicted == 0,
        "predicted 1": predicted == 1,
        "one region": X[:, 0] > 0.5,
        "review queue": (predicted != y) | (np.arange(len(y)) % 8 == 0),
    }[feed]
    model = learn_examples(
        estimator.model_.to_online_model(), X[is_selected][:6000], y[is_selected][:6000], 250
    )
    assert compute_accuracy(model, *test) > before - 0.015


def test_regional_drift_preserves_rules_of_other_regions():
    (X, _) = generate_data(60_000, 1)
    (X_test, y_test) = generate_data(6000, 2)
    model = load_trained_model("ranges")
    is_low = X_test[:, 0] + X_test[:, 1] < -0.5
    rows = X[X[:, 0] + X[:, 1] > 1.5][:5000]
    learn_examples(model, rows, (rows[:, 0] > 1).astype(int), 250)
    assert compute_accuracy(model, X_test[is_low], y_test[is_low]) > 0.95


def test_regrown_rules_reach_replica_and_survive_failed_commit():
    (X, y) = generate_data(5000, 1)
    (X_test, y_test) = generate_data(3000, 2)
    X[:, 1] *= -1
    X_test[:, 1] *= -1
    writer = load_trained_model("ranges")
    replica = load_trained_model("ranges")
    pin = writer.compute_edit(
        [
            {
                "if": {"x0": {"to": writer.manifest.features[0].labels[0].name}},
                "then": 0,
                "weight": 0.1,
            }
        ]
    )
    history = [*writer.iter_changes(), pin]
    for model in (writer, replica):
        model.prepare_change(pin)()
    for rows in np.arange(5000).reshape(-1, 500):
        # As if Redis had rejected it.
        writer.compute_update(make_examples(writer, X[rows], y[rows]))
        history.append(writer.compute_update(make_examples(writer, X[rows], y[rows])).change)
        writer.prepare_change(history[-1])()
        replica.prepare_change(Change.from_bytes(history[-1].to_bytes()))()
    assert get_entries_by_code(writer.iter_changes()) == get_entries_by_code(replica.iter_changes())
    assert get_entries_by_code(writer.iter_changes()) == get_entries_by_code(
        build_model(history).iter_changes()
    )
    assert writer.count_pinned_rules() == 1
    assert compute_accuracy(replica, X_test, y_test) > 0.86


def load_model_for_drift(design, class_count=2):
    """Uncalibrated cells and all-examples sums understate recall, so it has to be observed."""
    model = load_trained_model(design, class_count)
    if design in ("cells", "all-examples"):
        learn_examples(model, *generate_data(1500, 3, class_count), IN_PLACE)
    return model


@pytest.mark.parametrize("request_size", [IN_PLACE, 70, 5000])
@pytest.mark.parametrize("permutation", [[1, 0], [1, 2, 3, 0], [3, 1, 2, 0]])
@pytest.mark.parametrize("design", CHI_DESIGNS)
def test_permuted_classes_come_within_three_points_of_retraining(design, permutation, request_size):
    class_count = len(permutation)
    (X, y) = generate_data(5000, 1, class_count)
    (X_test, y_test) = generate_data(4000, 2, class_count)
    model = load_model_for_drift(design, class_count)
    retrained_accuracy = compute_accuracy(model, X_test, y_test)  # up to the classes' names
    learn_examples(model, X, np.take(permutation, y), request_size)
    assert compute_accuracy(model, X_test, np.take(permutation, y_test)) > retrained_accuracy - 0.03


@pytest.mark.parametrize("request_size", [IN_PLACE, 1, 5000])
@pytest.mark.parametrize("design", CHI_DESIGNS)
def test_rotated_boundary_comes_within_three_points_of_retraining(design, request_size):
    (X, y) = generate_data(5000, 1)
    (X_test, y_test) = generate_data(4000, 2)
    X[:, 1] *= -1
    X_test[:, 1] *= -1
    model = learn_examples(load_model_for_drift(design), X, y, request_size)
    retrained_accuracy = compute_accuracy(fit_model(design, X, y), X_test, y_test)
    assert compute_accuracy(model, X_test, y_test) > retrained_accuracy - 0.03


def test_remapping_preserves_pinned_rule_and_rule_limit():
    (X, y) = generate_data(6000, 1)
    test = generate_data(2000, 2)
    pinned_rule = {"if": {"x2": "very high"}, "then": 0, "weight": 0.1}
    writer = make_json_model(classes=[0, 1], rules=[pinned_rule], max_rules=100)
    learn_examples(writer, X[:4000], y[:4000], 1000)
    history = list(writer.iter_changes())
    (expected_rule,) = writer.list_rules(PINNED, None, 9).rules
    history.append(writer.compute_update(make_examples(writer, X[4000:], 1 - y[4000:])).change)
    assert get_entries_by_code(writer.iter_changes()) == get_entries_by_code(history[:-1])
    writer.prepare_change(history[-1])()
    assert get_entries_by_code(build_model(history).iter_changes()) == get_entries_by_code(
        writer.iter_changes()
    )
    assert writer.list_rules(PINNED, None, 9).rules == [expected_rule]
    assert writer.get_size_stats()["antecedents"] <= 100
    assert compute_accuracy(writer, test[0], 1 - test[1]) > 0.8


@pytest.mark.parametrize("request_size", [70, 500, 1300])
def test_alternating_writers_equal_single_writer(request_size):
    (X, y) = generate_data(5000, 1)
    (X_test, y_test) = generate_data(3000, 2)
    X[:, 1] *= -1
    X_test[:, 1] *= -1
    expected = learn_examples(load_trained_model("ranges"), X, y, request_size)
    writers = [load_trained_model("ranges") for _ in range(4)]
    for request_index, start in enumerate(range(0, len(y), request_size)):
        writer = writers[request_index % len(writers)]
        rows = slice(start, start + request_size)
        change = writer.compute_update(make_examples(writer, X[rows], y[rows])).change
        for model in writers:
            model.prepare_change(change)()
    assert get_entries_by_code(writers[0].iter_changes()) == get_entries_by_code(
        expected.iter_changes()
    )
    assert compute_accuracy(writers[0], X_test, y_test) > 0.86


@pytest.mark.parametrize("join_index", [3, 7, 12, 26])
def test_writer_loaded_during_drift_continues_learning(join_index):
    (X, y) = generate_data(5000, 1)
    (X_test, y_test) = generate_data(3000, 2)
    writers = [load_trained_model("ranges")]
    accuracy_before = compute_accuracy(writers[0], X_test, y_test)
    for request_index, rows in enumerate(np.arange(5000).reshape(-1, 100)):
        if request_index == join_index:
            writers.append(build_model(list(writers[0].iter_changes())).to_online_model())
        writer = writers[request_index // 3 % len(writers)]
        change = writer.compute_update(make_examples(writer, X[rows], 1 - y[rows])).change
        for model in writers:
            model.prepare_change(change)()
    assert compute_accuracy(writers[1], X_test, 1 - y_test) > accuracy_before - 0.03


def test_errors_of_pinned_rule_do_not_remap_learned_rules():
    X, y = generate_data(6000, 1)
    model = learn_examples(make_json_model(), X[:3000], y[:3000], IN_PLACE)
    model.prepare_change(
        model.compute_edit([{"if": {"x2": {"from": "high"}}, "then": 1, "weight": 1}])
    )()
    learn_examples(model, X[3000:], y[3000:], 100)
    assert model.table.class_totals.sum() == 6000


def change_settings(model, **settings):
    model.prepare_change(
        Change(model.manifest.copy_with(settings=model.manifest.settings | settings))
    )()
    return model


@pytest.mark.parametrize("request_size", [IN_PLACE, 10])
def test_learning_follows_forgetting_of_current_manifest(request_size):
    X, y = generate_data(400, 1)
    for forgetting, is_followed in ((0.5, True), (0, False)):
        model = change_settings(load_trained_model("own-cell"), forgetting=forgetting)
        learn_examples(model, X, 1 - y, request_size)
        assert (compute_accuracy(model, X, 1 - y) > 0.5) == is_followed


def test_learning_follows_max_rules_of_current_manifest():
    model = change_settings(make_json_model(classes=[0, 1]), max_rules=10)
    assert learn_examples(model, *generate_data(500, 1), 100).get_size_stats()["antecedents"] == 10


def generate_jobs(row_count, seed):
    rng = np.random.default_rng(seed)
    job = rng.integers(0, 8, row_count)
    (age, hours) = rng.normal(size=(2, row_count))
    score = age * (job % 2) + hours * (job < 4) + job / 4 + rng.normal(0, 1, row_count)
    frame = pl.DataFrame({"age": age, "hours": hours, "job": [f"job {code}" for code in job]})
    return frame, np.where(score > 1.2, "high", "low")


@cache
def serialize_job_model(design):
    return pickle.dumps(fit_model(design, *generate_jobs(6000, 0)))


@pytest.mark.parametrize("method", ["partial_fit", "predict_then_learn"])
@pytest.mark.parametrize(
    ("values", "new_class"),
    [({"job": "pilot"}, None), ({"age": 50.0}, None), ({}, None), ({}, "other")],
    ids=["new category", "outlier", "wrong label", "new class"],
)
@pytest.mark.parametrize("design", ["default", "ranges", "cells", "prototypes"])
def test_one_example_changes_at_most_half_a_percent(design, values, new_class, method):
    (X, y) = generate_jobs(12, 1)
    (X_test, _) = generate_jobs(3000, 2)
    content = serialize_job_model(design)
    before = ChiClassifier.from_model(pickle.loads(content)).predict(X_test)
    for row, class_value in zip(X.to_dicts(), y, strict=True):
        estimator = ChiClassifier.from_model(pickle.loads(content))
        wrong_class = "low" if class_value == "high" else "high"
        getattr(estimator, method)([row | values], [new_class or wrong_class])
        assert np.mean(estimator.predict(X_test) != before) <= 0.005


def test_new_category_rules_do_not_affect_other_categories():
    (X, _) = generate_jobs(300, 1)
    (X_test, _) = generate_jobs(3000, 2)
    estimator = ChiClassifier.from_model(pickle.loads(serialize_job_model("default")))
    before = estimator.predict(X_test)
    new_job_rows = X.with_columns(job=pl.lit("pilot"))
    is_uncovered = np.array(
        [not prediction["covered"] for prediction in estimator.explain(new_job_rows)]
    )
    new_job_rows = new_job_rows.filter(is_uncovered)
    estimator.partial_fit(new_job_rows, ["high"] * len(new_job_rows))
    assert len(new_job_rows) > 50
    assert np.mean(estimator.predict(new_job_rows) == "high") > 0.9
    assert np.mean(estimator.predict(X_test) != before) <= 0.005
