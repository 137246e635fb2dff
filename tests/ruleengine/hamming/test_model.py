import numpy as np
import polars as pl
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from ruleengine import HammingClassifier, InputError, ModelFormatError
from ruleengine.core.changes import Change
from ruleengine.core.persistence import build_model
from ruleengine.hamming.kernels.exhaustive import CORRECT, COVERED, evaluate_radii
from ruleengine.hamming.model import HammingModel
from ruleengine.model_selection.evaluation import Fuzziness, evaluate_model
from ruleengine.preprocessing.columns import factorize_column
from tests.support.datasets import generate_mixed_data, make_grid_classifier, serialize_estimator

CELLS = [f"{cell:04b}" for cell in range(16)]


def fit_worked_example(**settings):
    return HammingClassifier(1, **settings).fit(["0000", "0011", "0001"], list("ABA"))


def copy_with_settings(estimator, **settings):
    manifest = estimator.model_.manifest
    changed = manifest.copy_with(settings=manifest.settings | settings)
    return HammingClassifier.from_model(HammingModel.from_changes(changed, []))


@parametrize_with_checks([HammingClassifier()])
@pytest.mark.filterwarnings("ignore")
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_vote_table_matches_worked_example():
    counts = {"0000": (2, 0), "0001": (2, 1), "0010": (1, 1), "0011": (1, 1)}
    counts |= dict.fromkeys(["0100", "0101", "1000", "1001"], (1, 0))
    counts |= dict.fromkeys(["0111", "1011"], (0, 1))
    model = fit_worked_example(fallback=None)
    table = model.model_.index.vote_table
    assert [tuple(table[int(cell[::-1], 2)]) for cell in CELLS] == [
        counts.get(cell, (0, 0)) for cell in CELLS
    ]
    assert [predicted is not None for predicted in model.predict(CELLS)] == [
        cell in counts for cell in CELLS
    ]


def test_explanation_lists_predicates_and_neighbors():
    prediction = fit_worked_example().explain(["11?0"])[0]
    assert (prediction["class"], prediction["covered"]) == ("A", False)
    assert prediction["neighbourhood"] == {
        "text": "no record within distance 1; 1 record at distance 2",
        "radius": 1,
        "neighbours": 1,
        "distances": {"2": 1},
        "code": "11?0",
        "questions": {"x0 > 0.5": True, "x1 > 0.5": True, "x2 is 1": None, "x3 is 1": False},
    }


def test_fuzziness_measures_match_worked_example():
    rows = np.array([list(map(float, cell)) for cell in ("0000", "0001", "0111", "1111")])
    y_true = factorize_column(np.array(list("ABAB")), "y")
    for fallback, fuzzy_accuracy in ((None, 0.5), ("nearest", 0.75)):
        evaluation = evaluate_model(
            fit_worked_example(fallback=fallback).model_, [(rows, y_true, np.ones(4))]
        )
        assert evaluation.fuzziness == Fuzziness(0.25, fuzzy_accuracy, 0.25)


def test_predicate_texts_match_their_values():
    frame, classes = generate_mixed_data(300)
    model = HammingClassifier(bits="all").fit(frame, classes)
    assert {"colour is grün", "flag is true", "bit is 1", "count > 2.5"} <= set(model.questions_)
    for row, prediction in zip(frame[:40].to_dicts(), model.explain(frame[:40]), strict=True):
        for text, actual in prediction["neighbourhood"]["questions"].items():
            name, operator, value = text.split(" ", 2)
            if row[name] is None:
                assert actual is None
            else:
                is_above = operator == ">" and row[name] > float(value)
                assert actual == (
                    is_above or (operator == "is" and str(row[name]).lower() == value)
                )


def test_threshold_predicate_is_missing_only_if_undecided():
    rng = np.random.default_rng(0)
    rows = rng.choice([0, 1, np.nan], (60, 150), p=[0.45, 0.45, 0.1])
    members = [rng.permutation(150)[:5].tolist() for _ in range(70)]
    thresholds = rng.integers(1, 6, 70).tolist()
    tallies = [
        {"at_least": count, "yes": member_indices[:3], "no": member_indices[3:]}
        for count, member_indices in zip(thresholds, members, strict=True)
    ]
    estimator = HammingClassifier(0, bits="all").fit(rows, np.arange(60) % 2)
    for row, prediction in zip(
        rows, copy_with_settings(estimator, tallies=tallies).explain(rows), strict=True
    ):
        true_counts = np.array(
            [(row[member_indices] == [1, 1, 1, 0, 0]).sum() for member_indices in members]
        )
        max_counts = true_counts + np.isnan(row[members]).sum(axis=1)
        expected = np.where(
            true_counts >= thresholds, "1", np.where(max_counts >= thresholds, "?", "0")
        )
        assert prediction["neighbourhood"]["code"] == "".join(expected)
    tally = {"at_least": 2, "yes": [0, 2], "no": [1]}
    predicate_texts = copy_with_settings(estimator, tallies=[tally]).questions_
    assert predicate_texts == ["at least 2 of (x0 is 1, x1 is 0, x2 is 1)"]


def test_evaluate_radii_equals_separate_fits():
    rng = np.random.default_rng(0)
    rows = rng.choice([0, 1, np.nan], (200, 70), p=[0.8, 0.19, 0.01])
    classes = np.arange(200) % 3
    models = {
        radius: HammingClassifier(radius, bits="all").fit(rows[50:], classes[50:]).model_
        for radius in (0, 12, 16, 70)
    }
    keys = models[0].binarizer.transform_rows(rows)
    results = evaluate_radii(
        keys[:50], classes[:50], keys[50:].T.copy(), classes[50:], np.ones(150), 3, 70
    )
    for radius, model in models.items():
        predictions = model.classify_rows(rows[:50]).predictions
        assert np.array_equal(
            results[CORRECT, :, radius], predictions["class_index"] == classes[:50]
        )
        assert np.array_equal(results[COVERED, :, radius], predictions["covered"])


@pytest.mark.parametrize("load_data", [load_breast_cancer, load_digits])
def test_default_accuracy_is_close_to_svm(load_data):
    X, X_test, y, y_test = train_test_split(*load_data(return_X_y=True), random_state=0)
    model = HammingClassifier().fit(X, y)
    assert model.score(X_test, y_test) > SVC().fit(X, y).score(X_test, y_test) - 0.03
    assert model.held_out_["accuracy"] > 0.9


@pytest.mark.parametrize("bits", ["auto", 3])
def test_bit_selection_finds_parity_bits_among_noise(bits):
    rows = np.random.default_rng(0).integers(2, size=(1500, 16))
    parity = rows[:, [2, 7, 11]].sum(axis=1) % 2
    model = HammingClassifier(bits=bits).fit(rows[:1000], parity[:1000])
    assert model.score(rows[1000:], parity[1000:]) > 0.97
    assert len(model.questions_) == 3 or bits == "auto"


@pytest.mark.parametrize("bits", [5, 64, 100])
def test_all_bit_encodings_give_same_predictions(bits):
    rows = np.random.default_rng(bits).integers(2, size=(90, bits))
    classes = np.arange(60) % 3
    texts = ["".join(map(str, row)) for row in rows]
    expected = HammingClassifier(1, bits="all").fit(rows[:60], classes).explain(rows * 1.0)
    word_frame = pl.DataFrame(np.array(["no", "yes"])[rows].tolist(), orient="row")
    for encoding in (
        texts,
        rows.astype(np.uint8),
        rows == 1,
        rows.astype("f4"),
        2 * rows - 1,
        word_frame,
    ):
        model = HammingClassifier(1, bits="all").fit(encoding[:50], classes[:50])
        model.partial_fit(texts[50:60], classes[50:])
        for X in (encoding, texts):
            assert model.predict(X).tolist() == [prediction["class"] for prediction in expected]


def test_rule_base_accepts_bit_strings():
    model = make_grid_classifier().fit(["00", "01", "11"], list("abc"))
    assert model.explain(["01", "1?"]) == model.explain([[0, 1], [1, None]])


def test_cold_start_stream_equals_batch_fit():
    rng = np.random.default_rng(0)
    rows = rng.integers(2, size=(1200, 12))
    classes = rng.integers(3, size=1200)
    streamed = HammingClassifier(2, bits="all")
    batch = HammingClassifier(2, bits="all")
    predictions = streamed.predict_then_learn(rows, classes)
    assert predictions[-1] == batch.fit(rows[:-1], classes[:-1]).predict(rows[-1:])[0]
    order = np.argsort(streamed.classes_)
    probabilities = streamed.predict_proba(rows)[:, order]
    assert np.array_equal(probabilities, batch.fit(rows, classes).predict_proba(rows))


@pytest.mark.parametrize("bits", [8, 70])
def test_predict_then_learn_equals_row_by_row_updates(bits):
    rng = np.random.default_rng(bits)
    rows = rng.choice([0, 1, np.nan], (400, bits), p=[0.9, 0.08, 0.02])
    classes = np.arange(400) % (2 + np.arange(400) // 300)
    weights = rng.integers(0, 3, 400)
    streamed, stepped = (
        HammingClassifier(2, bits="all").fit(rows[:99], classes[:99]) for _ in "ab"
    )
    for row, predicted in enumerate(streamed.predict_then_learn(rows, classes, weights)):
        row_range = slice(row, row + 1)
        assert predicted == stepped.predict(rows[row_range])[0]
        stepped.partial_fit(rows[row_range], classes[row_range], sample_weight=weights[row_range])
    assert np.array_equal(streamed.predict_proba(rows), stepped.predict_proba(rows))
    assert streamed.model_.get_size_stats() == stepped.model_.get_size_stats()


def test_small_truth_table_is_learned():
    assert (
        HammingClassifier()
        .fit(["00", "01", "10", "11"] * 9, [0, 1, 1, 0] * 9)
        .score(["00", "01"], [0, 1])
        == 1
    )


def test_class_weights_multiply_votes():
    assert fit_worked_example(class_weight="balanced").model_.manifest.get_class_weights() == [
        0.75,
        1.5,
    ]
    assert fit_worked_example(class_weight={"B": 6}).predict_proba(["0001"]).tolist() == [
        [0.25, 0.75]
    ]


def test_fit_is_independent_of_row_order():
    frame, classes = generate_mixed_data(300)
    forward, backward = (
        HammingClassifier().fit(frame[::step], classes[::step]) for step in (1, -1)
    )
    assert serialize_estimator(forward) == serialize_estimator(backward)


@pytest.mark.parametrize(
    ("settings", "X", "message"),
    [
        ({"radius": -1}, ["0", "1"], "radius must be"),
        ({"radius": 1.5}, ["0", "1"], "radius must be"),
        ({"bits": 0}, ["0", "1"], "bits must be"),
        ({"fallback": "any"}, ["0", "1"], "fallback must be"),
        ({}, ["01", "0"], "row 1 must be a string of 2 0s"),
        ({}, ["01", "02"], "row 1 must be a string of 2 0s"),
        ({"bits": "all"}, ["0" * 17_000, "1" * 17_000], "17,000 bits; the limit is 16,384"),
    ],
)
def test_fit_rejects_invalid_input_with_cause(settings, X, message):
    with pytest.raises(InputError, match=message):
        HammingClassifier(**settings).fit(X, [0, 1])


def test_incompatible_bit_string_is_rejected():
    with pytest.raises(InputError, match="X has 3 features"):
        fit_worked_example().predict(["010"])
    with pytest.raises(InputError, match="'x0' is not binary"):
        HammingClassifier().fit([[1], [2], [3]], list("abc")).predict(["1"])


@pytest.mark.parametrize(
    "settings",
    [
        {"radius": 5},
        {"conditions": [{"feature": "nope", "above": 1.0}]},
        {"conditions": [{"feature": "x3", "equals": 7}]},
        {"conditions": [{"feature": "x3"}]},
        {"tallies": [{"at_least": 1, "yes": [4]}]},
        {"class_factors": [1, 1, 1]},
    ],
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(ModelFormatError):
        copy_with_settings(fit_worked_example(), **settings)


def test_change_of_predicates_is_rejected():
    model = fit_worked_example().model_
    other = copy_with_settings(
        fit_worked_example(), conditions=model.manifest.settings["conditions"][::-1]
    )
    with pytest.raises(InputError, match="alters the meaning"):
        model.prepare_change(Change(other.model_.manifest))
    with pytest.raises(InputError, match="alters the meaning"):
        build_model([*model.iter_changes(), Change(other.model_.manifest)])
