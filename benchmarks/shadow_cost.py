"""What a shadow costs `/classify` and `/classify/batch`, and how much of the traffic it compares.

Runs alternate between a model without a rollout and the same model with a shadow. They are timed by
the server's CPU time, with the server on one core, so the comparison competes with the requests.
"""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial

from benchmarks.policy_cost import (
    compare_rates,
    get_process_cpu_time,
    iter_loads,
    measure_cpu_rate,
)
from tests.support.processes import ServerProcess, wait_until

MAX_COST = 0.30
ROUND_COUNT = 5
REPEAT_COUNT = 5  # of the load in each run, so that the queue reaches its limit
MODEL_NAME = "policy"
ROLLOUT_PATH = f"/admin/models/{MODEL_NAME}/rollout"


def measure_with_shadow(
    server: ServerProcess, send_load: Callable[[], float], counts: Counter[str]
) -> float:
    """Return the rate, and add the numbers of sent and of compared rows to `counts`."""
    client = server.admin_client
    version = server.fetch_model_listing(MODEL_NAME)["versions"][-1]["version"]
    client.put(ROLLOUT_PATH, json={"version": version, "shadow": True}).raise_for_status()
    start_time = get_process_cpu_time(server.process.pid)
    row_count = send_load()
    rate = row_count / (get_process_cpu_time(server.process.pid) - start_time)

    def fetch_complete_report() -> dict[str, int] | None:
        report = client.get(ROLLOUT_PATH).json()
        return report if report["examples"] + report["skipped"] >= row_count else None

    counts.update(sent=row_count, compared=wait_until(fetch_complete_report, 120)["examples"])
    client.delete(ROLLOUT_PATH).raise_for_status()
    return rate


def repeat_load(send_load: Callable[[str], float]) -> float:
    return sum(send_load(MODEL_NAME) for _ in range(REPEAT_COUNT))


def run_benchmark() -> bool:
    costs = []
    for label, server, post_load, _ in iter_loads():
        server.push_model(server.download_model(MODEL_NAME), MODEL_NAME, activate=False)
        counts = Counter[str]()
        send_load = partial(repeat_load, post_load)
        runs = {
            "plain": partial(measure_cpu_rate, server, send_load),
            "shadow": partial(measure_with_shadow, server, send_load, counts),
        }
        costs.append(compare_rates(label, runs, ROUND_COUNT))
        print(f"{'':32} compared {counts['compared'] / counts['sent']:.0%} of the rows")
    return max(costs) <= MAX_COST


if __name__ == "__main__":
    sys.exit(not run_benchmark())
