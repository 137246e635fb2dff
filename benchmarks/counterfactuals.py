"""The cost of a counterfactual as a multiple of a single prediction, in process and through HTTP.

In process, that is the CPU time of a predictor from a JSON body to its response. Through HTTP, it
is the latency on one keep-alive connection of `http.client`. Each example's time is the minimum of
its repeats, and the ratios divide by the mean time of a prediction.
"""

import http.client
import json
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np
import polars as pl

from benchmarks.common import (
    encode_request_lines,
    measure_min_times,
    read_dataset,
    split_features_target,
)
from benchmarks.serving import run_temporary_server
from fuzzyserve.serving.predictor import ExplainOptions, ModelRevision, Predictor
from ruleengine import AdditiveClassifier
from ruleengine.additive.settings import Table
from ruleengine.core.features import CategoricalFeature
from ruleengine.counterfactuals.finder import CounterfactualFinder
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame
from tests.support.additive import draw_axis
from tests.support.counterfactuals import build_model, make_numeric_feature, set_intercepts
from tests.support.datasets import serialize_estimator

DATASET_NAMES = [
    "credit_scoring", "adult", "bank_marketing", "telco_churn", "insurance_fraud", "jm1", "caravan",
    "segment", "amazon_access",
]  # fmt: skip
MAX_TRAINING_ROWS = 20_000
EXAMPLE_COUNT = 200
REPEAT_COUNT = 3
MAX_MEAN_RATIO = 50  # through HTTP
COUNTERFACTUAL_OPTIONS = ExplainOptions(redact=True, explanation=False, counterfactual=True)


def measure_times(
    function: Callable[[bytes], object], bodies: list[bytes], clock: Callable[[], float]
) -> np.ndarray:
    times = np.empty((REPEAT_COUNT, len(bodies)))
    for repeat_index, body_index in np.ndindex(times.shape):
        start_time = clock()
        function(bodies[body_index])
        times[repeat_index, body_index] = clock() - start_time
    return times.min(axis=0)


def post_example(connection: http.client.HTTPConnection, path: str, body: bytes) -> bytes:
    connection.request("POST", path, body)
    response = connection.getresponse()
    content = response.read()
    assert response.status == http.HTTPStatus.OK, content
    return content


def measure_ratios(
    predict: Callable[[bytes], object],
    search: Callable[[bytes], object],
    bodies: list[bytes],
    clock: Callable[[], float],
) -> tuple[float, str]:
    """Return the mean ratio, and table cells with a prediction's time and the ratios."""
    prediction_time = measure_times(predict, bodies, clock).mean()
    ratios = measure_times(search, bodies, clock) / prediction_time
    percentile = np.percentile(ratios, 99)
    cells = f"{prediction_time * 1e6:.0f} µs | {ratios.mean():.1f}x | {percentile:.1f}x"
    return float(ratios.mean()), cells


def compute_exhaustive_fraction(estimator: AdditiveClassifier, examples: pl.DataFrame) -> float:
    finder, exhaustive_count = CounterfactualFinder(estimator.model_, None), 0
    for row in encode_frame(as_frame(examples), estimator.model_.manifest):
        finder.find_counterfactual(row, (), redact=True)
        exhaustive_count += finder.is_exhaustive
    return exhaustive_count / len(examples)


def report_worst_case() -> None:
    """Time a random model that exceeds every bound, on an example without a counterfactual."""
    rng = np.random.default_rng(0)
    categories = tuple(f"shop {index}" for index in range(3000))
    features = [
        *(make_numeric_feature(f"x{index}", np.sort(rng.random(128))) for index in range(400)),
        *(CategoricalFeature(name=f"c{index}", categories=categories) for index in range(100)),
    ]
    feature_sets = (rng.choice(500, 2 + index % 2, replace=False).tolist() for index in range(88))
    tables = [
        Table(tuple(draw_axis(features, index, rng) for index in indices))
        for indices in feature_sets
    ]
    model = build_model(features, tables, 2, rng, deviation=0.01)
    set_intercepts(model, [20, 0])
    finder, row = CounterfactualFinder(model, None), np.zeros(len(features))
    times = measure_min_times(
        partial(CounterfactualFinder, model, None),
        finder.bind_model,
        partial(finder.find_counterfactual, row, ()),
        clock=time.thread_time,
    )
    setup_ms, binding_ms, search_ms = (1e3 * seconds for seconds in times)
    print(
        f"400 numbers and 100 features of 3,000 categories: first use {setup_ms:.0f} ms, "
        f"after an update {binding_ms:.1f} ms, a search without a result {search_ms:.1f} ms"
    )


def run_benchmark(names: list[str]) -> bool:
    print(
        "| Data | Features | Found | Within the work limit | In process | Mean | p99 "
        "| HTTP | Mean | p99 |"
    )
    passed = True
    with run_temporary_server() as server:
        for name in names:
            table = read_dataset(name).sample(fraction=1, shuffle=True, seed=0)
            X, y = split_features_target(table[EXAMPLE_COUNT:].head(MAX_TRAINING_ROWS))
            # Every column of amazon_access is a code.
            categorical = X.columns if name == "amazon_access" else None
            estimator = AdditiveClassifier(categorical=categorical).fit(X, y)
            examples = table.head(EXAMPLE_COUNT).drop("class")
            bodies = encode_request_lines(examples)

            predictor = Predictor(estimator.model_.to_online_model(), ModelRevision(name, 1, 0))
            predict = partial(predictor.predict_json, explain=None)
            search = partial(predictor.predict_json, explain=COUNTERFACTUAL_OPTIONS)
            found = np.mean([bool(json.loads(search(body))["counterfactual"]) for body in bodies])
            _, process_cells = measure_ratios(predict, search, bodies, time.thread_time)

            server.push_model(serialize_estimator(estimator))
            with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
                predict = partial(post_example, connection, "/classify")
                search = partial(post_example, connection, "/classify?counterfactual=true")
                ratio, http_cells = measure_ratios(predict, search, bodies, time.perf_counter)
            exhaustive = compute_exhaustive_fraction(estimator, examples)
            print(
                f"| {name} | {X.width} | {found:.0%} | {exhaustive:.0%} | {process_cells} "
                f"| {http_cells} |",
                flush=True,
            )
            passed &= ratio <= MAX_MEAN_RATIO
    report_worst_case()
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark(sys.argv[1:] or DATASET_NAMES))
