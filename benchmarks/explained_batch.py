"""What `explain=true` costs `/classify/batch`, in the server's CPU time, without a token."""

import statistics
import sys

from benchmarks.common import encode_request_lines, read_dataset, split_train_test
from benchmarks.policy_cost import MAX_TRAINING_ROWS, measure_cpu_rate
from benchmarks.serving import post_batch_with_curl, run_temporary_server
from ruleengine import create_estimator
from tests.support.processes import ServerProcess

DATASET_NAMES = ["penguins", "adult", "magic", "letter"]
METHOD_NAMES = ["additive", "chi"]
LINE_COUNT = 100_000
ROUND_COUNT = 5
MAX_COST_RATIO = 4.0


def measure_cost_ratio(server: ServerProcess, name: str, method: str) -> float:
    train, test = split_train_test(read_dataset(name))
    train, bodies = train[:MAX_TRAINING_ROWS], encode_request_lines(test.drop("class"))
    model_path, upload_path = server.directory / "model.fuzzy", server.directory / "upload"
    create_estimator(method).fit(train.drop("class"), train["class"]).save(model_path)
    server.push_model(model_path)
    bodies *= LINE_COUNT // len(bodies)
    upload_path.write_bytes(b"".join(bodies))

    def measure_row_time(query: str) -> float:
        def send_load() -> int:
            post_batch_with_curl(server, upload_path, query)
            return len(bodies)

        return 1e6 / measure_cpu_rate(server, send_load)

    rounds = [(measure_row_time(""), measure_row_time("?explain=true")) for _ in range(ROUND_COUNT)]
    plain_time, explained_time = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(explained / plain for plain, explained in rounds)
    print(
        f"| {name} | {method} | {plain_time:.1f} | {explained_time:.1f} | {ratio:.1f}x |",
        flush=True,
    )
    return ratio


def run_benchmark() -> bool:
    print("| Data | Model | Plain, µs a row | Explained | Ratio |")
    with run_temporary_server() as server:
        ratios = [
            measure_cost_ratio(server, name, method)
            for method in METHOD_NAMES
            for name in sys.argv[1:] or DATASET_NAMES
        ]
    return max(ratios) <= MAX_COST_RATIO


if __name__ == "__main__":
    sys.exit(not run_benchmark())
