"""The rate of `/classify?record=true` on the durable embedded Redis, relative to `/classify`."""

import statistics
import sys

from benchmarks.common import (
    encode_request_lines,
    read_dataset,
    split_features_target,
    split_train_test,
)
from benchmarks.serving import run_temporary_server
from benchmarks.wrk import WrkProcess
from ruleengine import AutoClassifier
from tests.support.datasets import serialize_estimator
from tests.support.processes import ADMIN_TOKEN

DATASET_NAMES = ["credit_scoring", "telco_churn", "airline_satisfaction"]
CONNECTION_COUNT = 64
ROUND_COUNT = 5
MIN_RATE_RATIO = 0.25


def compare_rates(name: str) -> bool:
    train, test = split_train_test(read_dataset(name))
    bodies = encode_request_lines(test.drop("class")[:2000])
    with run_temporary_server() as server:
        server.push_model(serialize_estimator(AutoClassifier().fit(*split_features_target(train))))
        rounds = [
            [
                WrkProcess(
                    f"{server.url}/classify{query}",
                    bodies,
                    server.directory,
                    seconds=2,
                    connection_count=CONNECTION_COUNT,
                    token=ADMIN_TOKEN,
                ).wait()
                for query in ("", "?explain=true", "?record=true")
            ]
            for _ in range(ROUND_COUNT)
        ]
    plain, explained, recorded = (
        statistics.median(result.requests_per_second for result in results)
        for results in zip(*rounds, strict=True)
    )
    failure_count = sum(result.failure_count for results in rounds for result in results)
    print(
        f"{name:22} {plain:7,.0f}/s, explained {explained:7,.0f}/s, recorded {recorded:7,.0f}/s: "
        f"{recorded / plain:.0%}, {failure_count} failures",
        flush=True,
    )
    return recorded / plain >= MIN_RATE_RATIO and not failure_count


if __name__ == "__main__":
    sys.exit(not all([compare_rates(name) for name in sys.argv[1:] or DATASET_NAMES]))  # noqa: C419
