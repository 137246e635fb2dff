import json
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from sklearn.metrics import recall_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import ruleengine
from ruleengine import CompactClassifier, InputError
from ruleengine.compact.michigan import evaluate_population
from ruleengine.core.model import RuleFilter
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.preprocessing.schema_extension import encode_examples
from ruleengine.rules.export import iter_json_lines
from tests.support import reference
from tests.support.datasets import generate_mixed_data, serialize_estimator

SEARCHES = pytest.mark.parametrize("search", ["auto", "michigan"])
FOLDS = StratifiedKFold(3, shuffle=True, random_state=0)


def count_conditions(model):
    return [np.count_nonzero(rule.terms) for rule in model.model_.iter_rules()]


@parametrize_with_checks(
    [CompactClassifier(), CompactClassifier(search="michigan", generations=10)]
)
@pytest.mark.filterwarnings("ignore")
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("weights", "classes", "certainties", "predictions", "fitness", "cost"),
    [
        ([1, 1], [0, 1], [1 / 3, 1 / 2], [0, 0, 0, 1], [1, 1], 1),
        ([0.5, 1], [None, 1], [0, 5 / 7], [1, 1, 1, 1], [0, 1], 1),
        ([0.25, 1], [1, 1], [1 / 3, 11 / 13], [1, 1, 1, 1], [-0.25, 1.75], 0.5),
    ],
)
def test_evaluate_population_matches_worked_example(
    weights, classes, certainties, predictions, fitness, cost
):
    x = np.array([0.1, 0.3, 0.4, 0.8])
    class_indices = np.array([0, 0, 1, 1])
    dataset = Dataset(
        x[:, np.newaxis], class_indices, np.take(weights, class_indices), np.ones(4), np.arange(4)
    )
    evaluation = evaluate_population(np.array([1 - x, x]), dataset, 2)
    assert np.where(evaluation.certainties > 0, evaluation.class_indices, None).tolist() == classes
    assert evaluation.certainties == pytest.approx(certainties)
    assert evaluation.predictions.tolist() == predictions
    assert (evaluation.fitness.tolist(), evaluation.cost) == (fitness, cost)


def test_michigan_returns_best_generation_and_counts_rejections():
    X, y = load_breast_cancer(return_X_y=True)
    costs, rejected_counts = [], []
    for generations in (0, 5, 50):
        model = CompactClassifier(2, search="michigan", generations=generations, fallback=None)
        steps = []
        model.set_params(class_weight={0: 3}).fit(X, y, progress=steps.append)
        predicted = model.predict(X)
        costs.append(model.cost(X, y))
        rejected_counts.append(predicted.tolist().count(None))
        assert costs[-1] == np.where(y == 0, 3, 1)[predicted != y].sum()
        assert steps[-1] == f"Generation {generations} of {generations}: lowest cost {costs[-1]:g}"
    assert costs[0] >= costs[1] > costs[2]
    assert rejected_counts[0] > 0
    assert {len(feature.labels) for feature in model.model_.manifest.features} == {14}


@pytest.mark.parametrize("load_data", [load_iris, load_wine, load_breast_cancer, load_digits])
def test_accuracy_matches_tree_with_equal_leaf_count(load_data):
    X, y = load_data(return_X_y=True)
    model = CompactClassifier().fit(X, y)
    assert model.n_rules_ <= 16 + 2 * len(model.classes_)
    assert max(count_conditions(model)) <= 3
    tree = DecisionTreeClassifier(max_leaf_nodes=model.n_rules_, random_state=0)
    score, tree_score = (
        cross_val_score(estimator, X, y, cv=FOLDS).mean() for estimator in (model, tree)
    )
    assert score >= tree_score - 0.01


@SEARCHES
@pytest.mark.parametrize("max_rules", [1, 2, 7])
def test_max_rules_is_hard_limit(search, max_rules):
    X, y = load_digits(return_X_y=True)
    model = CompactClassifier(max_rules, search=search, generations=5).fit(X[:400], y[:400])
    assert 1 <= model.n_rules_ == model.model_.get_size_stats()["antecedents"] <= max_rules


@SEARCHES
def test_certainty_factors_match_weighted_reference(search):
    X, y = load_iris(return_X_y=True)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    model = CompactClassifier(5, search=search, class_weight={2: 3}).fit(X, y, weights).model_
    features = model.manifest.features
    rows = X[:, model.manifest.input_indices].tolist()
    for rule in model.iter_rules():
        degrees = [
            float(reference.compute_firing_strength(features, rule.terms, row, "product"))
            for row in rows
        ]
        *others, largest = sorted(sums := np.bincount(y, degrees * weights) * [1, 1, 3])
        assert rule.consequent == sums.argmax()
        assert rule.weight == pytest.approx((largest - np.mean(others)) / sums.sum())


@SEARCHES
def test_recall_increases_with_class_or_sample_weight(search):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    y = X[:, 0] + X[:, 1] + rng.normal(size=3000) > 0.5
    recalls = []
    for weight in (0.3, 1.1, 4.5):
        model = CompactClassifier(search=search, class_weight={True: weight}).fit(X[:600], y[:600])
        row_weighted = CompactClassifier(search=search).fit(
            X[:600], y[:600], np.where(y, weight, 1)[:600]
        )
        assert (row_weighted.predict(X) == model.predict(X)).all()
        recalls.append(recall_score(y[600:], model.predict(X[600:])))
    assert all(higher > lower + 0.05 for lower, higher in pairwise(recalls))


@SEARCHES
def test_seed_determines_model_for_any_row_order(search):
    frame, classes = generate_mixed_data(300)
    first, other = (
        CompactClassifier(search=search, random_state=seed).fit(frame, classes) for seed in (1, 2)
    )
    repeated = CompactClassifier(search=search, random_state=1).fit(frame[::-1], classes[::-1])
    assert serialize_estimator(repeated) == serialize_estimator(first)
    assert list(other.model_.iter_rules()) != list(first.model_.iter_rules())


def test_categories_and_missing_values_become_conditions():
    rng = np.random.default_rng(0)
    job = rng.choice([f"job {n}" for n in range(80)], 3000)
    age = rng.uniform(18, 80, 3000)
    job[:2400] = rng.choice(["nurse", "pilot", "cook", "judge", "miner"], 2400)
    is_missing = rng.random(3000) < 0.15
    frame = pl.DataFrame(
        {"job": job, "age": np.where(is_missing, np.nan, age), "noise": rng.random(3000)}
    )
    classes = np.where(is_missing, "ask", np.where(np.isin(job, ["nurse", "pilot"]), "yes", "no"))
    model = CompactClassifier().fit(frame, classes)
    assert (model.score(frame, classes), list(model.unused_columns_)) == (1, ["noise"])
    queries = [{"job": "cook", "age": None}, {"job": "pilot", "age": 30}, {"job": "new", "age": 30}]
    texts = [prediction["rule"]["text"] for prediction in model.explain(queries)]
    assert texts[0] == "IF age is missing THEN ask"
    assert "job is nurse or pilot" in texts[1]
    assert texts[2].endswith("THEN no")


def test_tuned_labels_fit_boundary_and_have_rounded_peaks():
    X = np.random.default_rng(0).uniform(0, 1000, (4000, 2))
    y = (X[:, 0] > 120) & (X[:, 0] < 370) & (X[:, 1] > 580)
    model = CompactClassifier().fit(X, y)
    assert model.score(X, y) > 0.985
    for feature in model.model_.manifest.features:
        assert feature.is_strong_partition
        assert all(float(f"{label.peak:.3g}") == label.peak for label in feature.labels)
    fixed_features = CompactClassifier(labels=3).fit(X, y).model_.manifest.features
    assert [label.name for label in fixed_features[0].labels] == ["low", "medium", "high"]


def test_labels_resolve_rare_class_and_many_classes():
    X = np.random.default_rng(0).random((12_000, 3))
    for y in (X[:, 0] > 0.995, (X[:, 0] * 10).astype(int)):
        predictions = CompactClassifier().fit(X[:6000], y[:6000]).predict(X[6000:])
        assert recall_score(y[6000:], predictions, average=None).min() > 0.75


@SEARCHES
def test_search_finds_informative_features_among_thousands(search):
    rng = np.random.default_rng(0)
    y = np.arange(260) % 2
    X = rng.normal(size=(260, 2000))
    X[:, 1000:1010] += 1.8 * y[:, np.newaxis]
    model = CompactClassifier(search=search).fit(X[:60], y[:60])
    assert model.n_rules_ <= {"auto": 10, "michigan": 20}[search]
    assert model.score(X[60:], y[60:]) > {"auto": 0.9, "michigan": 0.75}[search]


@SEARCHES
def test_model_round_trips_through_file_and_json(search, tmp_path):
    frame, classes = generate_mixed_data(400)
    model = CompactClassifier(8, search=search, class_weight={"red": 2.0}).fit(frame, classes)
    model.save(tmp_path / "model")
    loaded = ruleengine.load(tmp_path / "model")
    assert (type(loaded), loaded.get_params()) == (CompactClassifier, model.get_params())
    assert loaded.explain(frame) == model.explain(frame)
    document = json.loads("".join(iter_json_lines(model.model_, model.model_.iter_rules())))
    (tmp_path / "rules.json").write_text(json.dumps(document))
    from_json = ruleengine.load(tmp_path / "rules.json")
    assert type(from_json) is CompactClassifier
    assert (from_json.predict(frame) == model.predict(frame)).all()


def test_estimate_does_not_change_rules():
    frame, classes = generate_mixed_data(400)
    default, estimated = (
        CompactClassifier().fit(frame, classes, estimate=estimate) for estimate in (0, 1)
    )
    assert (default.held_out_, default.explain(frame)) == (None, estimated.explain(frame))
    assert estimated.held_out_["accuracy"] == pytest.approx(
        default.score(*generate_mixed_data(2000, 1)), 0.06
    )


@SEARCHES
@pytest.mark.parametrize(
    ("X", "y"),
    [
        ([[1.0]], "a"),
        ([[1.0], [2], [3]], "aaa"),
        ([[5.0]] * 4, "abab"),
        ([[-1e300], [0], [1e-300], [1e300]], "aabb"),
        ([[1e15], [1e15 + 1], [1e15 + 2], [1e15 + 3]], "aabb"),
        ([[None, 1], [None, 2], [3.0, None], [4.0, 3]], "aabb"),
    ],
)
def test_degenerate_data_reaches_majority_baseline(search, X, y):
    model = CompactClassifier(search=search, generations=3).fit(X, list(y))
    assert model.score(X, list(y)) >= y.count("a") / len(y)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"max_rules": 501}, "max_rules must be an integer from 1 to 500"),
        ({"search": "pittsburgh"}, 'search must be "auto" or "michigan"'),
        ({"mutation": 2}, "mutation must be a number from 0 to 1"),
        ({"random_state": -1}, "random_state must be"),
        ({"class_weight": {"c": 2}}, "which is not a class"),
        ({}, "101 classes; a compact rule base supports at most 100"),
    ],
)
def test_invalid_parameters_and_class_count_are_rejected(parameters, message):
    with pytest.raises(InputError, match=message):
        CompactClassifier(**parameters).fit(np.arange(101.0)[:, np.newaxis], np.arange(101))


@SEARCHES
def test_online_update_reweights_rules_without_adding_any(search):
    (frame, classes) = generate_mixed_data(300)
    (later_frame, later_classes) = generate_mixed_data(200, 1)
    later_classes[:60] = "new"
    later_frame[list(range(0, 200, 7)), "colour"] = "black"
    fitted = CompactClassifier(8, search=search, class_weight={"red": 2}).fit(frame, classes)
    initial_rules = list(fitted.model_.iter_rules())
    model = fitted.model_.to_online_model()
    pinned_id = initial_rules[-1].id
    model.prepare_change(model.compute_edit([{"id": pinned_id, "weight": 0.25}]))()
    for row_range in (slice(1), slice(1, None)):
        columns = [later_frame[row_range][feature.name] for feature in model.manifest.features]
        examples = encode_examples(model.manifest, columns, later_classes[row_range])
        predictions = model.classify_rows(examples.rows).predictions["class_index"]
        update = model.compute_update(examples)
        assert (update.is_correct == (predictions == examples.class_indices)).all()
        model.prepare_change(update.change)()

    rules_by_id = {rule["id"]: rule for rule in model.list_rules(RuleFilter(), None, 100).rules}
    assert rules_by_id.keys() == {rule.id for rule in initial_rules}
    assert rules_by_id[pinned_id]["weight"] == 0.25
    features = fitted.model_.manifest.features
    model_classes = model.manifest.classes
    rows = pl.concat([frame, later_frame]).select(feature.name for feature in features).rows()
    class_indices = [model_classes.index(value) for value in (*classes, *later_classes)]
    for rule in initial_rules[:-1]:
        degrees = [
            float(reference.compute_firing_strength(features, rule.terms, row, "product"))
            for row in rows
        ]
        sums = np.bincount(class_indices, degrees) * [1, 1, 2, 1]
        assert rules_by_id[rule.id]["weight"] == pytest.approx(
            max(0, 1.5 * max(sums) / sum(sums) - 0.5)
        )
        assert rules_by_id[rule.id]["support"] == pytest.approx(sums.sum())
