"""How reliably drift is named on the business tables, and how often it is named wrongly.

Windows of held-out rows pass through a predictor's counters, and are scored as the route does. A
shifted window follows unshifted traffic, and has half a standard deviation added to one numeric
feature, or subtracted from it. The reference is the training data, and then a first window of
held-out rows. Arguments: a method, and names of tables.
"""

import sys
import time
from collections import Counter
from pkgutil import resolve_name

import numpy as np
import pandas as pd

from benchmarks.business_sets import BUSINESS_DATASET_NAMES, load_split
from fuzzyserve.serving.predictor import ModelRevision, Predictor
from fuzzyserve.settings import Settings
from fuzzyserve.telemetry.counters import PredictionCounters
from ruleengine.core.model import OnlineModel
from ruleengine.core.persistence import build_model
from ruleengine.core.registry import METHODS
from ruleengine.drift.bins import Distributions
from ruleengine.drift.comparison import DriftComparison
from ruleengine.drift.first_window import BinMerger
from ruleengine.drift.stored import read_distributions
from ruleengine.drift.window import slide_window, sum_blocks
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame

MAX_FALSE_ALARM_RATE = 0.01
SHIFT_DEVIATIONS = 0.5
SHIFTED_ROW_COUNT = 2000
UNSHIFTED_WINDOW_COUNT = 300
SMALL_WINDOW_ROWS = 200
WINDOW_ROWS = Settings.model_fields["drift_window_rows"].default


class WindowScorer:
    def __init__(self, model: OnlineModel, first_window: pd.DataFrame) -> None:
        """`first_window` is the reference if `model` has no training distributions."""
        self.manifest = model.manifest
        self._importances = model.compute_feature_importances()
        self._predictor = Predictor(model, ModelRevision("default", 1, 0))
        self._predictor.set_telemetry(PredictionCounters(WINDOW_ROWS), None)
        self._reference = read_distributions(model.manifest)
        self._merge_bins = lambda distributions: distributions
        if self._reference is None:
            fine_reference = self._count_window(self.encode_table(first_window))
            self._merge_bins = BinMerger(model.manifest, fine_reference).merge_bins
            self._reference = self._merge_bins(fine_reference)

    def encode_table(self, table: pd.DataFrame) -> np.ndarray:
        return encode_frame(as_frame(table), self.manifest)

    def _count_window(self, *batches: np.ndarray) -> Distributions:
        predictor = self._predictor
        for rows in batches:
            predictor.predict_rows(lambda _, rows=rows: (rows, rows[:, :0]), dict, predictor.policy)
        counter = predictor.counters.drift.collect_pending_counters()[1]
        blocks = slide_window(counter.take_counts().blocks, WINDOW_ROWS, time.monotonic())
        total = sum_blocks(blocks)
        return Distributions(counter.layout, total.counts, total.row_count)

    def score_traffic(self, *batches: np.ndarray) -> DriftComparison:
        """Serve `batches` in turn, and score the window that results."""
        current = self._merge_bins(self._count_window(*batches))
        return DriftComparison(self.manifest, self._importances, self._reference, current)


def measure_dataset(name: str, method: str) -> bool:
    X_train, X_test, y_train, _ = load_split(name)
    estimator = resolve_name(METHODS[method].estimator)().fit(X_train, y_train)
    training_info = estimator.model_.manifest.training_info.copy()
    del training_info["distributions"]
    bare_model = build_model(estimator.model_.iter_changes())
    bare_model.set_training_info(training_info)
    first_window = X_test.sample(WINDOW_ROWS, replace=len(X_test) < WINDOW_ROWS, random_state=1)
    results = []
    for source, model in (("training", estimator.model_), ("first window", bare_model)):
        scorer = WindowScorer(model.to_online_model(), first_window)
        results.append(measure_scorer(f"{name:21}{source:13}", scorer, X_train, X_test))
    return all(results)


def measure_scorer(
    label: str, scorer: WindowScorer, X_train: pd.DataFrame, X_test: pd.DataFrame
) -> bool:
    rows = scorer.encode_table(X_test)
    rng = np.random.default_rng(0)

    def draw_indices(row_count: int) -> np.ndarray:
        return rng.choice(len(rows), row_count, replace=len(rows) < row_count)

    false_alarms = Counter[int]()
    for window_rows in (WINDOW_ROWS, SMALL_WINDOW_ROWS):
        for _ in range(UNSHIFTED_WINDOW_COUNT):
            comparison = scorer.score_traffic(rows[draw_indices(window_rows)])
            false_alarms[window_rows] += comparison.status == "drifted"

    scores, missed_names, first_count = [], [], 0
    for column, feature_name in enumerate(scorer.manifest.feature_names):
        values = X_test.get(feature_name)
        if values is None or values.dtype.kind not in "iuf":
            continue
        for sign in (1, -1):
            shift = sign * SHIFT_DEVIATIONS * X_train[feature_name].std()
            table = X_test.iloc[draw_indices(SHIFTED_ROW_COUNT)]
            shifted = scorer.encode_table(
                table.assign(**{feature_name: table[feature_name] + shift})
            )
            comparison = scorer.score_traffic(rows, shifted)
            scores.append(comparison.scores.scores[column])
            first_count += comparison.rank_features(comparison.effects)[0] == column
            if not comparison.is_drifted[column]:
                missed_names.append(feature_name)
    print(
        f"{label} uses {len(scorer.manifest.features):2} of {X_train.shape[1]:2} columns  "
        f"named {len(scores) - len(missed_names):3} of {len(scores):3} shifts, "
        f"{first_count:3} first, lowest score {min(scores, default=np.nan):.2f}  "
        f"false alarms in {UNSHIFTED_WINDOW_COUNT} windows: {dict(false_alarms)}",
        *missed_names,
        flush=True,
    )
    max_false_alarms = MAX_FALSE_ALARM_RATE * UNSHIFTED_WINDOW_COUNT
    return not missed_names and max(false_alarms.values()) <= max_false_alarms


def run_benchmark() -> bool:
    method, *names = sys.argv[1:] or ["auto"]
    results = [measure_dataset(name, method) for name in names or BUSINESS_DATASET_NAMES]
    return all(results)


if __name__ == "__main__":
    sys.exit(not run_benchmark())
