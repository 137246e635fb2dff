"""Latency of `GET /rules` and of the console's `GET /rules/search` on a million rules."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.serving import get_cpu_time, run_temporary_server
from benchmarks.workloads import generate_wide_workload
from ruleengine import ComplexFuzzyClassifier
from tests.support.processes import ServerProcess

ROW_COUNT = 1_050_000
FEATURE_COUNT = 28
PAGE_SIZE = 20
MAX_PAGE_SECONDS = 0.1
MAX_SEARCH_SECONDS = 1.0


def iter_fitted_estimators() -> Iterator[Any]:
    workload = generate_wide_workload(ROW_COUNT, FEATURE_COUNT, std=0.45)
    yield workload.fit_estimator(np.arange(ROW_COUNT))
    yield ComplexFuzzyClassifier(labels=3).fit(workload.X, workload.y)


def fetch_full_page(
    server: ServerProcess, cursor: str = "", **filters: str
) -> list[dict[str, Any]]:
    """Follow the cursor until `PAGE_SIZE` rules or the end, because a response may be partial."""
    rules: list[dict[str, Any]] = []
    while cursor is not None and len(rules) < PAGE_SIZE:
        params = filters | {"cursor": cursor, "limit": PAGE_SIZE - len(rules)}
        page = server.admin_client.get("/rules", params=params).raise_for_status().json()
        rules += page["rules"]
        cursor = page["cursor"]
    return rules


def fetch_search_page(server: ServerProcess, **params: str) -> list[dict[str, Any]]:
    response = server.admin_client.get("/rules/search", params=params).raise_for_status()
    rules: list[dict[str, Any]] = response.json()["rules"]
    return rules


def check_latency(
    server: ServerProcess,
    title: str,
    max_seconds: float,
    fetch_page: Callable[..., list[dict[str, Any]]] = fetch_full_page,
    **params: str,
) -> bool:
    samples = []
    for _ in range(3):
        start_time = time.perf_counter()
        start_cpu_time = get_cpu_time(server)
        rule_count = len(fetch_page(server, **params))
        samples.append((time.perf_counter() - start_time, get_cpu_time(server) - start_cpu_time))
    wall_time, cpu_time = np.median(samples, axis=0)
    print(
        f"  {title:<14}{rule_count:>3} rules {wall_time * 1e3:>7,.0f} ms, "
        f"CPU {cpu_time * 1e3:>7,.0f} ms"
    )
    return bool(wall_time <= max_seconds)


def run_benchmark() -> bool:
    passed = True
    with run_temporary_server() as server:
        model_path = server.directory / "model.fuzzy"
        for estimator in iter_fitted_estimators():
            estimator.save(model_path)
            server.push_model(model_path)
            print(f"{type(estimator).__name__}: {estimator.n_rules_:,} rules", flush=True)
            rule = server.fetch_explanation([0.1] * FEATURE_COUNT)["rule"]
            conditions = fetch_full_page(server)[0]["text"].split(" AND ")
            passed &= check_latency(server, "first page", MAX_PAGE_SECONDS)
            passed &= check_latency(server, "later page", MAX_PAGE_SECONDS, cursor=rule["id"])
            search_texts = {
                "common phrase": conditions[-2],
                "rare phrase": " AND ".join(conditions[2:]),
                "absent word": "absent",
            }
            for title, text in search_texts.items():
                passed &= check_latency(server, title, MAX_SEARCH_SECONDS, text=text)
            sorted_queries = {
                "sorted": {},
                "sorted, last": {"offset": str(estimator.n_rules_ - PAGE_SIZE)},
                "sorted, value": {"feature": conditions[-2].split()[0], "value": "0.1"},
                "sorted, phrase": {"text": conditions[-2]},
            }
            for title, params in sorted_queries.items():
                passed &= check_latency(
                    server, title, MAX_SEARCH_SECONDS, fetch_search_page, **params
                )
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
