import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest, ttest_rel
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score

from ruleengine.metrics.intervals import (
    compute_difference,
    measure_auc,
    measure_balanced_accuracy,
    measure_fraction,
    measure_log_loss,
)

MEASURES = {
    "accuracy": lambda p, y: measure_fraction(p.argmax(axis=1) == y, np.ones(len(y))),
    "balanced accuracy": lambda p, y: measure_balanced_accuracy(p.argmax(axis=1) == y, y),
    "auc": measure_auc,
    "log loss": measure_log_loss,
}


def simulate_models(rng, row_count):
    """Return the classes, and the probabilities of two equally good, correlated models."""
    y = rng.choice(3, row_count, p=[0.6, 0.3, 0.1])
    scores = 1.5 * np.eye(3)[y] + rng.normal(size=(row_count, 3))
    return y, *(softmax(scores + rng.normal(0, 0.4, scores.shape), axis=1) for _ in range(2))


def test_estimates_match_scikit_learn():
    y, probabilities, _ = simulate_models(np.random.default_rng(0), 500)
    tied = softmax(np.log(probabilities).round(), axis=1)
    expected = [
        np.mean(tied.argmax(axis=1) == y),
        balanced_accuracy_score(y, tied.argmax(axis=1)),
        roc_auc_score(y, tied, multi_class="ovr"),
        log_loss(y, tied),
    ]
    assert [measure(tied, y).estimate for measure in MEASURES.values()] == pytest.approx(expected)


@pytest.mark.parametrize("correct_count", [0, 17, 20])
def test_fraction_has_wilson_interval(correct_count):
    interval = measure_fraction(np.arange(20) < correct_count, np.ones(20)).compute_interval(0.9)
    expected = binomtest(correct_count, 20).proportion_ci(0.9, "wilson")
    assert (interval.low, interval.high) == pytest.approx(expected)


def test_log_loss_difference_is_paired_t_interval():
    y, first, second = simulate_models(np.random.default_rng(0), 30)
    interval = compute_difference(measure_log_loss(first, y), measure_log_loss(second, y), 0.95)
    losses = [-np.log(probabilities[np.arange(30), y]) for probabilities in (second, first)]
    assert (interval.low, interval.high) == pytest.approx(ttest_rel(*losses).confidence_interval())


@pytest.mark.parametrize("measure", MEASURES.values(), ids=list(MEASURES))
def test_intervals_cover_at_their_level(measure):
    rng = np.random.default_rng(0)
    y, probabilities, _ = simulate_models(rng, 50_000)
    true_score = measure(probabilities, y).estimate
    hits = []
    for _ in range(300):
        y, first, second = simulate_models(rng, 400)
        single = measure(first, y).compute_interval(0.95)
        difference = compute_difference(measure(first, y), measure(second, y), 0.95)
        hits.append([single.low < true_score < single.high, difference.low < 0 < difference.high])
    assert np.mean(hits, axis=0) == pytest.approx([0.955, 0.955], abs=0.03)


@pytest.mark.parametrize(("lost_count", "is_conclusive"), [(0, False), (4, False), (6, True)])
def test_few_differing_rows_are_inconclusive(lost_count, is_conclusive):
    first, second = (
        measure_fraction(np.arange(1000) >= count, np.ones(1000)) for count in (50, 50 + lost_count)
    )
    assert (compute_difference(first, second, 0.95).high < 0) == is_conclusive


def test_difference_of_fractions_stays_within_its_range():
    first, second = (
        measure_fraction(np.array(is_correct), np.ones(3))
        for is_correct in ([True, False, False], [False, True, True])
    )
    interval = compute_difference(first, second, 0.95)
    assert (interval.low, interval.estimate, interval.high) == pytest.approx((-1, 1 / 3, 1))
