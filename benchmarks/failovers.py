"""Checks the history of concurrent clients over many failovers, and times the resumption of writes.

Arguments: any of the keys of `TOPOLOGIES`, and a number of failovers for each. The default is 200.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from tests.support.failover_history import FAULTS, FailoverHistory, run_server_pair
from tests.support.redis_topologies import ClusterRedis, SentinelRedis

TOPOLOGIES = {"sentinel": SentinelRedis, "cluster": ClusterRedis}
FAILOVER_COUNT = 200
MAX_RESUME_SECONDS = 2


def check_topology(name: str, failover_count: int, directory: Path) -> bool:
    with TOPOLOGIES[name](directory) as topology, run_server_pair(directory, topology) as servers:
        history = FailoverHistory(topology, servers, seed=1)
        with history.run_clients():
            for index in range(failover_count):
                history.run_failover(FAULTS[index % len(FAULTS)])
        history.check_history()
    print(f"{name}: no violation in", ", ".join(f"{n:,} {k}" for k, n in history.counts.items()))
    for fault, seconds in history.resume_seconds.items():
        print(
            f"  {fault:22} writes resume in {statistics.median(seconds):.2f} s, "
            f"at most {max(seconds):.2f} s",
            flush=True,
        )
    return max(map(max, history.resume_seconds.values())) <= MAX_RESUME_SECONDS


def run_benchmark() -> bool:
    failover_count = next((int(text) for text in sys.argv[1:] if text.isdecimal()), FAILOVER_COUNT)
    passed = True
    for name in [text for text in sys.argv[1:] if text in TOPOLOGIES] or TOPOLOGIES:
        with tempfile.TemporaryDirectory() as directory:
            passed &= check_topology(name, failover_count, Path(directory))
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
