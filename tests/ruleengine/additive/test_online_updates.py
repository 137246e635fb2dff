"""The changes of an additive model, and its learning kernels against a plain reference."""

import pickle

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax

from ruleengine import AdditiveClassifier
from ruleengine.additive.entries import CLASS_SUPPORT_COLUMNS, CONTRIBUTION_COLUMNS
from ruleengine.additive.kernels.layout import SUPPORT
from ruleengine.additive.layout import get_peaks
from ruleengine.additive.online.kernels import class_mix, drift, gradient, recency
from ruleengine.additive.online.monitor import create_monitor
from ruleengine.additive.online.trainer import LEARNING_RATE, OnlineTrainer
from ruleengine.core.changes import Change
from ruleengine.core.persistence import build_model
from tests.ruleengine.rules.test_label_order import (
    IN_PLACE,
    change_settings,
    generate_data,
    generate_jobs,
    learn_examples,
    make_examples,
)
from tests.ruleengine.rules.test_online import get_entries_by_code


@pytest.fixture(scope="module")
def load_model():
    content = pickle.dumps(AdditiveClassifier().fit(*generate_jobs(1500, 0)).model_)
    return lambda: pickle.loads(content)


def generate_eventful_stream():
    """Return a stream with sorted classes, a new class, a new category and a change of concept."""
    X, y = generate_jobs(900, 1)
    order = np.r_[np.argsort(y[:300], kind="stable"), 300:900]
    X, y = X[order], y[order].astype(object)
    y[300:360] = "new"
    y[400:] = np.where(y[400:] == "low", "high", "low")
    is_pilot = pl.int_range(len(y)).is_between(380, 390)
    return X.with_columns(job=pl.when(is_pilot).then(pl.lit("pilot")).otherwise("job")), y


@pytest.mark.parametrize("request_size", [1, 70, 900])
def test_alternating_writers_equal_learning_in_place(load_model, request_size):
    X, y = generate_eventful_stream()
    expected = get_entries_by_code(learn_examples(load_model(), X, y, IN_PLACE).iter_changes())
    writers = [load_model(), load_model()]
    history = list(writers[0].iter_changes())
    for request_index, start in enumerate(range(0, len(y), request_size)):
        writer, rows = writers[request_index // 2 % 2], slice(start, start + request_size)
        writer.compute_update(make_examples(writer, X[:5], y[:5]))  # as if Redis had rejected it
        change = writer.compute_update(make_examples(writer, X[rows], y[rows])).change
        for model in writers:
            model.prepare_change(change)()
        history.append(Change.from_bytes(change.to_bytes()))
    for model in (*writers, build_model(history)):
        assert get_entries_by_code(model.iter_changes()) == expected


def test_updates_in_place_and_through_changes_can_alternate(load_model):
    X, y = generate_eventful_stream()
    expected, model = learn_examples(load_model(), X, y, IN_PLACE), load_model()
    for index, start in enumerate(range(0, len(y), 50)):
        rows = slice(start, start + 50)
        if index % 3:
            learn_examples(model, X[rows], y[rows], IN_PLACE)
        else:
            model.prepare_change(
                model.compute_update(make_examples(model, X[rows], y[rows])).change
            )()
    assert get_entries_by_code(model.iter_changes()) == get_entries_by_code(expected.iter_changes())


def test_change_holds_only_the_rules_that_fire(load_model):
    model = load_model()
    before = model.state.values.copy()
    change = model.compute_update(make_examples(model, *generate_jobs(1, 1))).change
    assert np.array_equal(model.state.values, before)
    assert len(change.codes) <= sum(2 ** len(table.axes) for table in model.state.settings.tables)


def test_class_index_outside_the_manifest_is_rejected(load_model):
    model = load_model()
    examples = make_examples(model, generate_jobs(1, 1)[0], np.array(["new"]))
    with pytest.raises(ValueError, match="not encoded"):
        model.compute_update(examples._replace(manifest=model.manifest))


def test_learning_follows_forgetting_of_current_manifest(load_model):
    X, _ = generate_jobs(300, 1)
    y = np.full(len(X), "high")
    for forgetting, is_followed in ((0.5, True), (0, False)):
        model = change_settings(
            learn_examples(load_model(), X[:1], y[:1], 1), forgetting=forgetting
        )
        estimator = AdditiveClassifier.from_model(learn_examples(model, X, y, 100))
        assert (estimator.score(X, y) > 0.9) == is_followed


def test_predict_equals_predict_then_learn_while_recency_is_active(load_model):
    X, y = generate_eventful_stream()
    expected = AdditiveClassifier.from_model(load_model()).predict_then_learn(X, y)
    estimator = AdditiveClassifier.from_model(load_model())
    assert np.mean(expected[:360] == y[:360]) > 0.9
    for row in range(500):
        assert estimator.predict(X[row])[0] == expected[row]
        assert estimator.predict_then_learn(X[row], y[row : row + 1])[0] == expected[row]


def compute_firing_matrix(state, rows):
    """Return the degree of each entry in each of the continuous `rows`."""
    blocks = []
    for table in state.settings.tables:
        degrees = np.ones((len(rows), 1))
        for axis in table.axes:
            peaks = get_peaks(state.manifest.features[axis.feature_index], axis)
            labels = np.eye(len(peaks) + 1)[:, 1:]  # the first term is a missing value
            memberships = [np.interp(rows[:, axis.feature_index], peaks, label) for label in labels]
            degrees = np.einsum("re,tr->ret", degrees, memberships).reshape(len(rows), -1)
        blocks.append(degrees)
    return np.hstack(blocks)


class ReferenceLearner:
    """The gradient steps with the label offset, for a stream without drift or replay."""

    def __init__(self, state):
        self.contributions = state.values[:, CONTRIBUTION_COLUMNS].copy()
        self.supports = state.values[:, CLASS_SUPPORT_COLUMNS].copy()
        self.accumulators = np.zeros_like(self.supports)
        self.rate = LEARNING_RATE / np.sqrt(len(state.settings.tables) - 1)
        self.uncertainty = 1 - state.manifest.training_info["held_out"]["accuracy"]
        self.counts = self.supports[0].copy()
        self.frequencies = np.array(
            [self.counts / self.counts.sum()] * len(class_mix.FREQUENCY_RATES)
        )
        self.posteriors = np.eye(class_mix.COMPONENT_COUNT)[[0, 0]]

    def learn_example(self, degrees, target):
        prior = self.counts / self.counts.sum()
        mixes = np.vstack([prior, self.frequencies])
        offsets = np.log(np.maximum(mixes, class_mix.MIN_PROBABILITY) / prior)
        probabilities = softmax(degrees @ self.contributions + offsets, axis=1)
        uncertainty_rate = 3 / (self.supports[0].sum() + 3)
        self.uncertainty += uncertainty_rate * (1 - probabilities[0].max() - self.uncertainty)
        skill = 1 - self.uncertainty / (1 - prior.max())
        rate = self.rate * (1 + gradient.SKILL_RATE_GAIN * skill**2)
        residuals = target - self.posteriors[1] @ probabilities
        residuals[abs(residuals) < gradient.MIN_GRADIENT] = 0
        totals = self.supports.sum(axis=1, keepdims=True)
        variances = self.supports * (1 - self.supports / np.maximum(totals, 1e-300))
        initial = gradient.TRAINED_ACCUMULATOR + gradient.SUPPORT_TO_ACCUMULATOR * variances
        initial[self.supports == 0] = gradient.MIN_ACCUMULATOR
        is_first_write = (np.outer(degrees, abs(residuals) + target) > 0) & (self.accumulators == 0)
        self.accumulators[is_first_write] = initial[is_first_write]
        self.supports += np.outer(degrees, target)
        gradients = np.outer(degrees[1:], residuals)
        self.accumulators[1:] += gradients**2
        self.contributions[1:] += rate * gradients / np.sqrt(self.accumulators[1:] + 1e-300)

        local_impurity = 1 - np.sum((self.posteriors[0] @ mixes) ** 2)
        diversity = min(local_impurity / (1 - prior @ prior), 1)
        self.counts += diversity * (target - class_mix.PRIOR_DECAY * self.counts)
        self.posteriors *= np.array([mixes, probabilities]) @ target + class_mix.MIN_PROBABILITY
        self.posteriors /= self.posteriors.sum(axis=1, keepdims=True)
        self.posteriors += class_mix.SWITCH_PROBABILITIES
        self.posteriors /= self.posteriors.sum(axis=1, keepdims=True)
        self.frequencies += np.c_[list(class_mix.FREQUENCY_RATES)] * (target - self.frequencies)


def test_drift_gives_each_class_the_mean_contributions_of_its_likeliest_classes():
    model = AdditiveClassifier().fit(*generate_data(1000, 0, 4)).model_
    X, y = generate_data(500, 1, 4)
    state, examples = model.state, make_examples(model, X, (y + 1) % 4)
    trainer = OnlineTrainer(state, state.values.copy())
    trainer.monitor.load_bytes(create_monitor(state).to_bytes())
    status, window = trainer.monitor.drift_test.status[0], trainer.monitor.drift_test.window
    for row in range(len(y)):
        before = trainer.values[1:, CONTRIBUTION_COLUMNS].copy()
        example_count = status["example_count"] + 1
        trainer.learn_examples(examples.select_rows(slice(row, row + 1)), uses_recency=False)
        if status["recovery_count"]:
            break
    counts = np.eye(4) * drift.IDENTITY_WEIGHT
    np.add.at(counts, tuple(window[:example_count].T), 1)
    expected = before @ (counts / counts.sum(axis=0))
    # The tolerance covers the last example's gradient step.
    assert trainer.values[1:, CONTRIBUTION_COLUMNS] == pytest.approx(expected, abs=0.02)


def add_precision(covariance, vector, curvature):
    return np.linalg.inv(np.linalg.inv(covariance) + curvature * np.outer(vector, vector))


class ReferenceRecency:
    """The recency correction, with explicit matrix inverses."""

    def __init__(self, state):
        self.state = recency.RecencyState._make(map(np.copy, state))
        self.last_class = 0

    def compute_correction(self, trends):
        self.state.terms[: recency.FILTER_COUNT] = self.state.slopes @ trends
        return self.state.term_weights @ self.state.terms

    def learn_example(self, scores, trends, target):
        _, slopes, covariances, terms, weights, term_covariance, transitions, _ = self.state
        residuals = target - softmax(scores + self.compute_correction(trends))
        term_covariance[:] = add_precision(term_covariance, terms @ residuals, 1)
        weights += term_covariance @ terms @ residuals
        term_covariance += recency.TERM_WEIGHT_NOISE * np.eye(len(weights))
        for index, (trend_noise, intercept_noise, decay) in enumerate(recency.FILTERS):
            probabilities = softmax(scores + terms[index])
            curvature = max(probabilities.max() * (1 - probabilities.max()), recency.MIN_CURVATURE)
            covariance = add_precision(covariances[index], trends, curvature)
            slopes[index] += np.outer(target - probabilities, covariance @ trends)
            slopes[index] *= 1 - decay
            noise = [intercept_noise] + [trend_noise / len(trends)] * (len(trends) - 1)
            covariances[index] = (1 - decay) ** 2 * covariance + np.diag(noise)
        frequencies = terms[recency.FILTER_COUNT : -1]
        frequencies += np.c_[list(recency.FREQUENCY_RATES)] * (target - frequencies)
        transitions[self.last_class] *= 1 - recency.TRANSITION_DECAY
        transitions[self.last_class] += target
        self.last_class = target.argmax()
        counts = transitions[self.last_class]
        terms[-1] = counts / (counts.sum() + recency.TRANSITION_PSEUDO_COUNT)


@pytest.mark.parametrize("uses_recency", [False, True])
@pytest.mark.parametrize(("seed", "class_count"), [(1, 2), (2, 4), (3, 4)])
def test_kernel_equals_reference(seed, class_count, uses_recency):
    X, y = generate_data(1200, seed, class_count)
    X[:, 1] *= np.sign(X[:, 2])  # so that there are tables of several features
    model = AdditiveClassifier().fit(X[:1000], y[:1000]).model_
    order = 1000 + np.lexsort((y[1000:], np.arange(200) // 50))
    state, examples = model.state, make_examples(model, X[order], y[order])
    trainer = OnlineTrainer(state, state.values.copy())
    trainer.monitor.load_bytes(create_monitor(state).to_bytes())
    learner, corrector = ReferenceLearner(state), ReferenceRecency(trainer.recency)
    trainer.learn_examples(examples, uses_recency=uses_recency)

    firing_matrix = compute_firing_matrix(state, examples.rows)
    trend_matrix = np.transpose(
        [
            firing_matrix[:, start:end] @ trainer.trends.entry_values[start:end]
            for _, start, end in trainer.trends.tables
        ]
    )
    targets = np.eye(class_count)[examples.class_indices]
    for degrees, trends, target in zip(firing_matrix, trend_matrix, targets, strict=True):
        corrector.learn_example(degrees @ learner.contributions, trends, target)
        learner.learn_example(degrees, target)
    expected_scores = firing_matrix @ learner.contributions
    if uses_recency:
        expected_scores += list(map(corrector.compute_correction, trend_matrix))
    scores = firing_matrix @ trainer.values[:, CONTRIBUTION_COLUMNS]
    assert scores == pytest.approx(expected_scores, abs=1e-7)
    added = trainer.values - state.values
    assert added[:, SUPPORT] == pytest.approx(firing_matrix.sum(axis=0))
    assert added[:, CLASS_SUPPORT_COLUMNS] == pytest.approx(firing_matrix.T @ targets)
