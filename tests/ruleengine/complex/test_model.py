"""The complex fuzzy model, against a direct implementation of its formulas."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.utils.estimator_checks import parametrize_with_checks

from ruleengine import ComplexFuzzyClassifier, InputError, ModelFormatError
from ruleengine.complex.layout import (
    compute_condition_costs,
    compute_firings,
    compute_gaussian_width,
    compute_phase_inputs,
    evaluate_complex_gaussian,
    find_best_antecedents,
    fit_fuzzy_c_means,
)
from ruleengine.complex.model import ComplexModel
from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.features import ContinuousFeature, make_strong_partition
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import RuleFilter
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame
from tests.support.datasets import generate_mixed_data, serialize_estimator

FRAME, CLASSES = generate_mixed_data(400)


@pytest.fixture
def fitted():
    return ComplexFuzzyClassifier().fit(FRAME[:300], CLASSES[:300])


def iter_reference_degrees(model, row):
    """Yield each feature's memberships by amplitude term, and by phase term if it has any."""
    scaled = {
        index: np.clip((row[index] - feature.low) / (feature.high - feature.low), 0, 1)
        for index, feature in enumerate(model.manifest.features)
        if isinstance(feature, ContinuousFeature) and not np.isnan(row[index])
    }
    for index, feature in enumerate(model.manifest.features):
        phase = model.settings.phases[index]
        if index in scaled:
            peaks = [
                (label.peak - feature.low) / (feature.high - feature.low)
                for label in feature.labels
            ]
            value = scaled[index]
            width = compute_gaussian_width(peaks) * model.settings.breadth
            amplitudes = [evaluate_complex_gaussian(value, peak, width).real for peak in peaks]
            angle = (value - np.mean([*scaled.values()])) ** 2 + (value - phase.mean) ** 2
            yield (
                [0, 2**-8 * max(amplitudes), *amplitudes],
                [0]
                + [
                    evaluate_complex_gaussian(
                        angle, center, compute_gaussian_width(phase.centres)
                    ).real
                    for center in phase.centres
                ],
            )
        elif np.isnan(row[index]):
            is_wildcard = not feature.missing
            yield [0, 1] + [1 if is_wildcard else 2**-8] * 9, phase and [1] + [is_wildcard] * 9
        else:
            yield (
                [0, 2**-8]
                + [
                    1 if encoded == row[index] else 2**-8
                    for encoded in feature.encoded_values.values()
                ],
                None,
            )


def compute_reference_firings(model, row):
    rules = model.graph.get_sorted_rules()
    degrees = list(iter_reference_degrees(model, row))
    lengths = np.prod(
        [
            np.take(term_degrees, rules.terms[:, level])
            for level, (term_degrees, _) in enumerate(degrees)
        ],
        0,
    )
    phases = [
        np.take(term_degrees, rules.phases[:, level])
        for level, (_, term_degrees) in enumerate(degrees)
        if term_degrees
    ]
    return lengths * np.exp(1j * np.pi / 2 * (1 - np.mean(phases or [1], axis=0)))


@parametrize_with_checks([ComplexFuzzyClassifier()])
@pytest.mark.filterwarnings("ignore")
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_phase_inputs_match_worked_example():
    rows = np.array([[0.0, 10], [5, 30], [10, 20]])
    model = ComplexFuzzyClassifier().fit(rows, [0, 1, 1]).model_
    expected = [[0.25, 0.25], [0.0625, 0.3125], [0.3125, 0.0625]]
    assert compute_phase_inputs(model.layout, rows) == pytest.approx(np.array(expected))


def test_gaussian_matches_worked_example():
    assert evaluate_complex_gaussian(1, 0, 2) == pytest.approx(0.882497 - 0.220624j, abs=1e-6)


def test_firing_matches_worked_example():
    width = compute_gaussian_width([0, 1])
    row = np.array([[width, width / 2]])
    phase_input = (width / 4) ** 2  # each value's squared distance from the row's mean
    # The means equal the values, so both are `phase_input`: 0 and 1 widths from a centre.
    centers = [[phase_input, phase_input + 1], [phase_input + width, phase_input + width + 1]]
    phases = [
        {"mean": mean, "centres": feature_centers}
        for mean, feature_centers in zip(row[0], centers, strict=True)
    ]
    features = [
        ContinuousFeature(
            name=name, labels=make_strong_partition(["low", "high"], [0, 1]), low=0, high=1
        )
        for name in "ab"
    ]
    manifest = Manifest(kind="complex", features=features, classes=[0], settings={"phases": phases})
    model = ComplexModel(
        manifest, [Change(None, PackedCodes.from_list([bytes([2, 2, 1, 1])]), np.array([[0, 1.0]]))]
    )
    rule = ComplexFuzzyClassifier.from_model(model).explain(row)[0]["rule"]
    real = 2 ** model.graph.infer(model.layout, row)[1][0, 0]
    expected = (0.535261, 0.309030, 0.509906)
    assert (rule["matching"], rule["phase"], real) == pytest.approx(expected, abs=1e-6)


def test_fuzzy_c_means_finds_clusters_and_preserves_few_values():
    rng = np.random.default_rng(0)
    values = rng.choice([0.1, 0.3, 0.9], 900) + rng.normal(0, 0.01, 900)
    assert fit_fuzzy_c_means(values, np.ones(900), 3) == pytest.approx([0.1, 0.3, 0.9], abs=0.01)
    points = np.linspace(0, 1, 50) ** 2
    centers = fit_fuzzy_c_means(points, np.ones(50), 2)
    inverse_distances = (points - centers[:, np.newaxis]) ** -2
    memberships = (inverse_distances / inverse_distances.sum(axis=0)) ** 2
    assert centers == pytest.approx(memberships @ points / memberships.sum(axis=1))  # a fixed point
    assert fit_fuzzy_c_means(np.array([0, 1, np.nan, 0.5, 1]), np.ones(5), 5).tolist() == [
        0,
        0.5,
        1,
    ]


def test_equal_antecedents_merge_to_majority_class():
    model = ComplexFuzzyClassifier().fit([[0], [0], [0], [5], [9]], list("abbaa"))
    rule = model.explain([[0]])[0]["rule"]
    assert (model.n_rules_, rule["support"], rule["text"][-6:]) == (3, 2, "THEN b")


@pytest.mark.parametrize("seed", range(6))
def test_graph_inference_matches_linear_scan(seed):
    rng = np.random.default_rng(seed)
    (frame, classes) = generate_mixed_data(330, seed)
    frame = frame.select("colour", "flag") if seed == 5 else frame
    estimator = ComplexFuzzyClassifier(2 + seed, breadth=[0.5, 1, 3][seed % 3])
    weights = rng.random(200) * 10.0 ** (20 * (seed % 3 - 1))
    estimator.fit(frame[:200], classes[:200], weights)
    model = estimator.partial_fit(frame[200:300], classes[200:300], None, weights[:100]).model_
    rows = encode_frame(as_frame(frame[300:]), model.manifest)
    rows[:8, 0] = np.nan
    rows[8:12, 1] = 1e9
    rows[12:16, -1] = 7
    rows = Imputer(model.manifest).transform_rows(rows)
    rules = model.graph.get_sorted_rules()
    expected_firings = np.array([compute_reference_firings(model, row) for row in rows])
    rule_indices = np.tile(np.arange(len(rules.terms)), (len(rows), 1))
    costs, angles = compute_firings(model.layout, rows, rules.terms, rules.phases, rule_indices)
    assert 2**-costs * np.exp(1j * angles) == pytest.approx(expected_firings, rel=1e-6, abs=1e-300)

    scores = expected_firings.real @ (np.eye(3)[rules.counts.argmax(axis=1)] * rules.counts)
    assert (model.classify_rows(rows).predictions["class_index"] == scores.argmax(axis=1)).all()
    totals = scores.sum(axis=1, keepdims=True)
    actual = 2 ** model.graph.infer(model.layout, rows)[1]
    assert actual / totals == pytest.approx(scores / totals, abs=0.02)


@pytest.mark.parametrize("feature_count", [5, 8, 23, 41])
def test_subtree_bound_prunes_no_relevant_rule(feature_count):
    rng = np.random.default_rng(feature_count)
    prototypes = rng.integers(12, size=(6, feature_count))[rng.integers(6, size=500)]
    rows = (
        np.where(
            rng.random(prototypes.shape) < 0.15, rng.integers(12, size=prototypes.shape), prototypes
        )
        * 1.0
    )
    rows[rng.random(rows.shape) < 0.03], class_indices = np.nan, rng.integers(3, size=500)
    estimator = ComplexFuzzyClassifier(9, categorical=list(range(0, feature_count, 2)))
    model = (
        estimator.fit(rows[:300], class_indices[:300])
        .partial_fit(rows[300:460], class_indices[300:460])
        .model_
    )
    rows = encode_frame(as_frame(rows[460:]), model.manifest)
    rules = model.graph.get_sorted_rules()
    rule_indices = np.tile(np.arange(len(rules.terms)), (len(rows), 1))
    costs, angles = compute_firings(model.layout, rows, rules.terms, rules.phases, rule_indices)
    scores = (2**-costs * np.cos(angles)) @ (np.eye(3)[rules.counts.argmax(axis=1)] * rules.counts)
    predictions, log2_scores = model.graph.infer(model.layout, rows)
    predicted_scores = scores[np.arange(len(rows)), predictions["class_index"]]
    totals = scores.sum(1, keepdims=True)
    assert predicted_scores == pytest.approx(scores.max(axis=1), rel=1e-9, abs=0)
    assert 2**log2_scores / totals == pytest.approx(scores / totals, abs=0.02)


def test_best_antecedent_has_maximum_memberships(fitted):
    model = fitted.model_
    rows = encode_frame(as_frame(FRAME[:30]), model.manifest)
    terms, phases = find_best_antecedents(model.layout, rows)
    costs = compute_condition_costs(model.layout, rows, terms[::-1].copy())
    for row, best_terms, angles, other, cost in zip(
        rows, terms, phases, terms[::-1], costs, strict=True
    ):
        degrees = list(iter_reference_degrees(model, row))
        assert best_terms.tolist() == [
            2 + np.argmax(term_degrees[2:]) if term_degrees[1] < 1 else 1
            for term_degrees, _ in degrees
        ]
        assert angles.tolist() == [np.argmax(term_degrees or [1]) for _, term_degrees in degrees]
        for (term_degrees, _), best, term, actual_cost in zip(
            degrees, best_terms, other, cost, strict=True
        ):
            assert actual_cost == pytest.approx(np.log2(term_degrees[best] / term_degrees[term]))


def test_strength_uses_row_memberships():
    model = ComplexFuzzyClassifier().fit([[0], [0], [5], [10]], list("aabb")).model_
    # Between two labels each has the degree one half, and the one with more rows is stronger.
    assert model.strength(np.array([2.5])) == pytest.approx(1.5 - 0.5**0.5, abs=1e-4)


def test_accuracy_holds_without_underflow_on_wide_data():
    X, y = load_breast_cancer(return_X_y=True)
    model = ComplexFuzzyClassifier().fit(X[::2], y[::2], estimate=True)
    assert min(model.score(X[1::2], y[1::2]), model.held_out_["accuracy"]) > 0.9
    wide = np.tile(X[:60], 40)
    model = ComplexFuzzyClassifier().fit(wide[:40], y[:40])
    assert np.isfinite(model.predict_proba(wide[40:])).all()
    assert model.score(wide[40:], y[40:60]) > 0.7


def test_predict_then_learn_equals_partial_fit(fitted):
    other = ComplexFuzzyClassifier().fit(FRAME[:300], CLASSES[:300])
    assert (other.predict_then_learn(FRAME[300:], CLASSES[300:]) == CLASSES[300:]).mean() > 0.7
    assert serialize_estimator(
        fitted.partial_fit(FRAME[300:], CLASSES[300:])
    ) == serialize_estimator(other)


@pytest.mark.parametrize("rule_filter", [RuleFilter(), RuleFilter("red", "SIZE IS LOW")])
def test_pagination_lists_every_rule_once_in_order(fitted, rule_filter):
    model = fitted.model_
    cursor = ""
    rule_ids = []
    while cursor is not None:
        rules, cursor = model.list_rules(rule_filter, cursor, 7)
        rule_ids += [rule["id"] for rule in rules]
    assert rule_ids == [
        rule["id"]
        for rule in model.formatter.iter_details(model.graph.get_sorted_rules())
        if not rule_filter.text or (rule["then"] == "red" and "size is low" in rule["text"])
    ]
    assert len(rule_ids) > 7


def test_edits_pin_release_delete_and_migrate(fitted):
    model = fitted.model_
    row = FRAME[:1]
    successor = ComplexModel(model.manifest, model.iter_changes())
    rule_id = fitted.explain(row)[0]["rule"]["id"]
    rule_count = fitted.n_rules_

    def apply_edit(**edit):
        model.prepare_change(model.compute_edit([{"id": rule_id} | edit]))()
        return model.list_rules(RuleFilter(pinned=True), None, 9).rules

    (pinned,) = apply_edit(then="red", weight=0.5)
    assert (pinned["then"], pinned["weight"], model.count_pinned_rules()) == ("red", 0.5, 1)
    fitted.partial_fit(row, ["big"], sample_weight=[9])
    successor.prepare_change(model.migrate_pinned_rules(successor))()
    for version in (model, successor):
        assert version.list_rules(RuleFilter(pinned=True), None, 9).rules == [pinned]
    with pytest.raises(InputError, match="same labels"):
        model.migrate_pinned_rules(ComplexFuzzyClassifier().fit(FRAME, CLASSES).model_)
    assert apply_edit(release=True) == apply_edit(delete=True) == []
    assert fitted.n_rules_ == rule_count - 1
    assert fitted.explain(row)[0]["rule"]["id"] != rule_id
    for edit, message in [
        ({"id": rule_id, "weight": 1.0}, "no rule has the id"),
        ({"id": "00", "then": "red"}, "no rule has the id"),
        ({"id": rule_id, "then": "blue"}, "no class"),
        ({"if": {}, "then": "red"}, 'identified by "id"'),
    ]:
        with pytest.raises(InputError, match=message):
            model.compute_edit([edit])


def test_invalid_parameters_and_settings_are_rejected(fitted):
    for name, value in {"labels": 10, "breadth": 0}.items():
        with pytest.raises(InputError, match=f"{name} must be"):
            ComplexFuzzyClassifier(**{name: value}).fit(FRAME, CLASSES)
    manifest = fitted.model_.manifest
    for invalid_settings in (
        {"phases": [None]},
        {"breadth": -1},
        {"learning": {"class_weights": ["x"]}},
    ):
        with pytest.raises(ModelFormatError):
            ComplexModel(manifest.copy_with(settings=manifest.settings | invalid_settings))
