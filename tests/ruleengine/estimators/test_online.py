"""Online learning through the estimators."""

import itertools
import pickle

import numpy as np
import polars as pl
import pytest

import ruleengine
from ruleengine import AdditiveClassifier, ChiClassifier, ComplexFuzzyClassifier, InputError
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import get_feature_columns
from ruleengine.preprocessing.schema_extension import encode_examples
from ruleengine.rules.model import RuleBase
from tests.ruleengine.rules.test_online import get_entries_by_code
from tests.support.datasets import (
    CHI_FAMILIES,
    fit_chi_family,
    generate_mixed_data,
    make_grid_classifier,
)


def generate_ring_data(row_count, seed=0, noise=0.1, feature_count=3):
    """Return classes that are not linearly separable, with extra noise columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count))
    return X, ((X[:, :2] ** 2).sum(axis=1) > 1.4) ^ (rng.random(row_count) < noise)


def compute_prequential_accuracy(model, X, y, last_count=0):
    return (model.predict_then_learn(X, y) == y)[-last_count:].mean()


def test_partial_fit_with_fixed_labels_equals_fit():
    X, y = generate_ring_data(3000)
    settings = {"partition": "uniform", "ranges": [(-3, 3)] * 3, "forgetting": 0}
    stream = make_grid_classifier(**settings)
    order = np.argsort(y, kind="stable")
    for chunk in np.split(order, [1, 2, 40, 990, 1500]):
        stream.partial_fit(X[chunk], y[chunk])
    batch = make_grid_classifier(**settings).fit(X, y)
    stream_entries, batch_entries = (
        get_entries_by_code(estimator.model_.iter_changes()) for estimator in (stream, batch)
    )
    assert stream_entries.keys() == batch_entries.keys()
    assert all(
        stream_entries[code] == pytest.approx(batch_entries[code]) for code in stream_entries
    )


def test_predict_then_learn_is_independent_of_chunking():
    frame, classes = generate_mixed_data(1100)
    expected = ChiClassifier().predict_then_learn(frame, classes)
    model = ChiClassifier()
    cuts = [0, 1, 2, 31, 32, 33, 500, 999, 1000, 1001, 1100]
    assert expected[0] is None
    for start, end in itertools.pairwise(cuts):
        chunk = frame[start:end][:, ::-1] if start else frame[:end]
        assert not start or model.predict(chunk)[0] == expected[start]
        assert list(model.predict_then_learn(chunk, classes[start:end])) == list(
            expected[start:end]
        )
    assert (expected == classes)[100:].mean() > 0.75


def test_predict_then_learn_equals_updates_through_changes():
    X, y = generate_ring_data(1300)
    fast, reference = (ChiClassifier().partial_fit(X[:1000], y[:1000]) for _ in range(2))
    model = reference.model_
    expected = []
    for row, label in zip(X[1000:, np.newaxis], y[1000:, np.newaxis], strict=True):
        examples = encode_examples(
            model.manifest, get_feature_columns(as_frame(row), model.manifest), label
        )
        expected.append(
            model.manifest.classes[model.classify_rows(examples.rows).predictions["class_index"][0]]
        )
        model.prepare_change(model.compute_update(examples).change)()
    assert fast.predict_then_learn(X[1000:], y[1000:]).tolist() == expected


@pytest.mark.parametrize("feature_count", [3, 70])
def test_incremental_index_matches_linear_scan(feature_count):
    X, y = generate_ring_data(30_000, noise=0.4, feature_count=6)
    sparse = np.random.default_rng(1).integers(0, 400, (len(X), feature_count)) == 0
    X = np.column_stack([X, sparse])
    model = ChiClassifier().partial_fit(X[:1000], y[:1000]).partial_fit(X[1000:], y[1000:])
    table = model.model_.table
    manifest = table.manifest.copy_with(settings=table.manifest.settings | {"algorithm": "scan"})
    scan = ChiClassifier.from_model(RuleBase(table._replace(manifest=manifest)))
    assert model.n_rules_ > 5000
    assert [prediction["rule"] for prediction in model.explain(X[:200] + 0.1 * (X[:200] % 1))] == [
        prediction["rule"] for prediction in scan.explain(X[:200] + 0.1 * (X[:200] % 1))
    ]


@pytest.mark.parametrize("make_estimator", [ChiClassifier, make_grid_classifier])
def test_auto_forgetting_follows_drift_and_is_free_without_drift(make_estimator):
    X, y = generate_ring_data(20_000)
    steady = [
        compute_prequential_accuracy(make_estimator(forgetting=rate), X, y) for rate in ("auto", 0)
    ]
    assert steady[0] >= steady[1] - 0.002
    y[17_000:] ^= True
    drifting = [
        compute_prequential_accuracy(make_estimator(forgetting=rate), X, y, last_count=2000)
        for rate in ("auto", 0)
    ]
    assert drifting[0] > 0.8 * steady[0] > 0.5 > drifting[1]


@pytest.mark.parametrize("family", CHI_FAMILIES)
def test_partial_fit_on_same_distribution_keeps_accuracy(family):
    (X, y) = generate_ring_data(1500)
    (X_more, y_more) = generate_ring_data(10_000, seed=1)
    test = generate_ring_data(5000, seed=2, noise=0)
    model = fit_chi_family(family, X, y)
    before = model.score(*test)
    assert model.partial_fit(X_more, y_more).score(*test) >= before - 0.01


@pytest.mark.parametrize("make_estimator", [ChiClassifier, make_grid_classifier])
def test_rare_class_survives_forgetting_and_eviction(make_estimator):
    X, y = generate_ring_data(20_000)
    y = y.astype(int)
    rare = slice(0, 2000, 100)
    X[rare] = X[rare] / 10 + 3.5
    y[rare] = 2
    model = make_estimator(forgetting=1.0, max_rules=40)
    model.predict_then_learn(X, y)
    assert model.model_.get_size_stats()["antecedents"] <= 40
    assert (model.predict(X[rare]) == 2).all()


@pytest.mark.parametrize("weights", [{True: 6}, {"true": 6}, "balanced"])
def test_class_weight_applies_from_cold_start(weights):
    X, y = generate_ring_data(6000, noise=0.3)
    y &= np.random.default_rng(1).random(len(y)) < 0.4
    y[:40] = False
    unweighted, weighted = (ChiClassifier(class_weight=value) for value in (None, weights))
    positive_rates = [
        estimator.predict_then_learn(X, y)[3000:].mean() for estimator in (unweighted, weighted)
    ]
    assert positive_rates[1] > 2 * positive_rates[0]


def test_cold_start_drops_noise_categories_and_keeps_interacting_pair():
    (X, y) = generate_ring_data(6000, noise=0)
    rng = np.random.default_rng(1)
    pair = rng.random((2, len(y))) < 0.5
    users = rng.integers(0, 300, len(y)).astype(str)
    frame = pl.DataFrame(X).with_columns(a=pair[0], b=pair[1], user=users)
    model = ChiClassifier()
    assert compute_prequential_accuracy(model, frame, y ^ pair[0] ^ pair[1], last_count=2000) > 0.8
    assert model.unused_columns_ == {"user": "adds nothing"}


def test_new_classes_and_categories_are_accepted_at_any_time(tmp_path):
    model = ChiClassifier().partial_fit([{"size": 1, "kind": "a"}], ["z"], classes=["y", "z"])
    assert model.predict([{"size": 9, "kind": "b"}]) == ["z"]
    for index in range(3):
        rows = pl.DataFrame({"size": np.arange(600) % 50 / 2, "kind": [f"k{index}"] * 600})
        model = pickle.loads(pickle.dumps(model)).partial_fit(rows, [f"c{index}"] * 600)
    model.save(tmp_path / "model")
    model = ruleengine.load(tmp_path / "model").partial_fit([[None, "new"]], ["last"])
    assert model.classes_.tolist() == ["c0", "c1", "c2", "last", "y", "z"]
    assert model.predict([[3, "k0"], [3, "k2"], [None, "new"]]).tolist() == ["c0", "c2", "last"]


@pytest.mark.parametrize("initial_count", [1, 40, 1200])
@pytest.mark.parametrize("method", ["partial_fit", "predict_then_learn"])
def test_invalid_row_leaves_model_unchanged(initial_count, method):
    X, y = generate_ring_data(3000)
    model, reference = (
        ChiClassifier().partial_fit(X[:initial_count], y[:initial_count]) for _ in range(2)
    )
    invalid_rows = X.copy()
    invalid_rows[1500, 1] = np.inf
    with pytest.raises(InputError, match="infinite"):
        getattr(model, method)(invalid_rows, y)
    assert (model.predict_then_learn(X, y) == reference.predict_then_learn(X, y)).all()


def test_invalid_value_in_unused_column_is_rejected():
    model = ChiClassifier().partial_fit([[1.5, None]], ["a"])
    model.partial_fit([[2.5, 7], [3, 8]], ["b", "b"])
    with pytest.raises(InputError, match="'seven' is not a plain number"):
        model.partial_fit([[3.5, "seven"]], ["a"])
    model.partial_fit([[row / 2, row % 5] for row in range(50)], ["a"] * 50)
    assert model.unused_columns_ == {}


@pytest.mark.parametrize(("scale", "initial_scale"), [(1e-200, 0), (1, 0), (1e200, 0), (1, 1)])
def test_initially_uninformative_column_is_used_later(scale, initial_scale):
    X, _ = generate_ring_data(8000)
    y = np.concatenate([X[:1000, 0], X[1000:, 2]]) > 0
    X[:1000, 2] *= initial_scale
    X[:, :2] *= scale
    assert compute_prequential_accuracy(ChiClassifier(), X, y, last_count=1000) > 0.85


@pytest.mark.parametrize("estimator", [AdditiveClassifier, ChiClassifier, ComplexFuzzyClassifier])
def test_class_weight_may_name_class_not_yet_seen(estimator):
    model = estimator(class_weight={"later": 3})
    model.predict_then_learn([[0], [1], [5]], ["first", "first", "later"])
    assert model.model_.manifest.get_class_weights() == [1, 3]


@pytest.mark.parametrize("class_count", [2, 3, 5])
def test_chi_stream_reproduces_single_example_of_each_class(class_count):
    rows = np.arange(1, 2 * class_count + 1).reshape(-1, 2).tolist()
    classes = list("abcde"[:class_count])
    assert ChiClassifier().partial_fit(rows, classes).predict(rows).tolist() == classes


@pytest.mark.parametrize("estimator_class", [AdditiveClassifier, ChiClassifier])
@pytest.mark.parametrize("first_row_count", [10, 1100])
def test_partial_fit_skips_row_without_values(estimator_class, first_row_count):
    X = np.random.default_rng(0).normal(size=(first_row_count + 10, 3))
    y = X[:, 0] > 0
    X[[3, -5]] = np.nan
    estimator = estimator_class().partial_fit(X[:-10], y[:-10])
    reference = pickle.loads(pickle.dumps(estimator))
    assert len(estimator.predict_then_learn(X[-10:], y[-10:])) == 10
    estimator.partial_fit(X[[-5]], y[[-5]])
    reference.partial_fit(np.delete(X[-10:], 5, axis=0), np.delete(y[-10:], 5))
    np.testing.assert_array_equal(estimator.predict_proba(X), reference.predict_proba(X))
