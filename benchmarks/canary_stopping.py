"""How soon a canary with a 10% higher log loss is stopped, and how often an equal one is.

The active version is the default model of each business set. A canary distorts its log-odds just
enough to reach a given loss on the held-out rows, from which each run draws its labels. The rule
is checked after every five labels.
"""

import sys
from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from benchmarks.business_sets import BUSINESS_DATASET_NAMES, load_split
from fuzzyserve.store.scores import compute_log_losses
from ruleengine import AutoClassifier
from ruleengine.metrics.confidence_sequence import compute_histogram, exceeds_mean

RUN_COUNT = 200
CHECK_INTERVAL = 5
MAX_WORSE_LABELS = 5_000
EQUAL_LABEL_COUNT = 20_000
MAX_FALSE_STOP_RATE = 0.05

type Distortion = Callable[[np.ndarray, float], np.ndarray]


def make_distortions(shape: tuple[int, ...], rng: np.random.Generator) -> dict[str, Distortion]:
    noise = rng.normal(size=shape)
    return {
        "noisy": lambda logits, strength: logits + strength * noise,
        "overconfident": lambda logits, strength: logits * (1 + strength),
        "underconfident": lambda logits, strength: logits / (1 + strength),
        "biased": lambda logits, strength: logits + strength * (np.arange(shape[1]) == 0),
    }


def compute_losses(logits: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    return compute_log_losses(softmax(logits, axis=1)[np.arange(len(logits)), class_indices])


def distort_to_loss(
    logits: np.ndarray, class_indices: np.ndarray, distortion: Distortion, target_loss: float
) -> np.ndarray:
    """Return each row's loss under the distortion whose mean loss is `target_loss`."""

    def compute_excess(strength: float) -> float:
        return compute_losses(distortion(logits, strength), class_indices).mean() - target_loss

    return compute_losses(distortion(logits, brentq(compute_excess, 0, 1000)), class_indices)


def simulate_stops(
    differences: np.ndarray, label_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the number of labels after which each run stops, or infinity."""
    row_histograms = np.array([compute_histogram(row) for row in differences[:, None]])
    stop_counts = np.full(RUN_COUNT, np.inf)
    for run_index in range(RUN_COUNT):
        row_indices = rng.integers(len(differences), size=label_count)
        histograms = row_histograms[row_indices].cumsum(axis=0)
        totals = differences[row_indices].cumsum()
        for index in range(CHECK_INTERVAL - 1, label_count, CHECK_INTERVAL):
            if totals[index] > 0 and exceeds_mean(histograms[index], totals[index], 0):
                stop_counts[run_index] = index + 1
                break
    return stop_counts


def run_benchmark() -> bool:
    rng = np.random.default_rng(0)
    is_passed = True
    for name in sys.argv[1:] or BUSINESS_DATASET_NAMES:
        split = load_split(name)
        classifier = AutoClassifier().fit(split.X_train, split.y_train)
        logits = np.log(np.maximum(classifier.predict_proba(split.X_test), 1e-15))
        class_indices = np.searchsorted(classifier.classes_, split.y_test)
        losses = compute_losses(logits, class_indices)
        worse_losses = {
            kind: distort_to_loss(logits, class_indices, distortion, 1.1 * losses.mean())
            for kind, distortion in make_distortions(logits.shape, rng).items()
        }
        # Two distortions with the same loss are equal on average, but differ on every row.
        for (kind, canary_losses), other_losses in zip(
            worse_losses.items(), np.roll(list(worse_losses.values()), 1, axis=0), strict=True
        ):
            stop_counts = simulate_stops(canary_losses - losses, MAX_WORSE_LABELS, rng)
            false_stops = simulate_stops(canary_losses - other_losses, EQUAL_LABEL_COUNT, rng)
            stop_rate, false_rate = np.isfinite(stop_counts).mean(), np.isfinite(false_stops).mean()
            print(
                f"{name:22} loss {losses.mean():.3f}  {kind:15} stopped {stop_rate:6.1%}  "
                f"median {np.median(stop_counts):6,.0f}  max {stop_counts.max():6,.0f} labels  "
                f"equal stopped {false_rate:5.1%}",
                flush=True,
            )
            is_passed &= stop_rate == 1 and false_rate <= MAX_FALSE_STOP_RATE
    return is_passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
