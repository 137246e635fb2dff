"""Measures the figures of docs/benchmarks.md. Exits with 1 if a target is missed."""

import argparse
import subprocess
import sys

from benchmarks.sources import DATASET_SOURCES, format_download_instructions

BENCHMARK_NAMES = [
    "versus_baseline",
    "race",
    "accuracy",
    "versus_catboost",
    "versus_lightgbm",
    "versus_compiled",
    "reasons",
    "counterfactuals",
    "real_files",
    "versus_ex_fuzzy",
    "reading",
    "everywhere",
    "tenfold",
    "offline",
    "first_start",
    "start_up",
    "one_row",
    "versus_river",
    "label_order",
    "additive_streams",
    "batch",
    "explained_batch",
    "policy_cost",
    "drift_cost",
    "drift_detection",
    "shadow_cost",
    "canary_stopping",
    "scale",
    "rule_pages",
    "versus_faiss",
    "hamming_accuracy",
    "transfer_protocol",
    "transfer_shifts",
    "uploads",
    "learning_http",
    "category_growth",
    "versus_granian",
    "binary_tensors",
    "soak",
    "recording",
    "flipped_labels",
    "failovers",
    "replication_cost",
    "eleven_million",
    "two_workers",
]


def parse_benchmark_names() -> list[str]:
    """Return the names on the command line, or all names if there are none."""
    instructions = format_download_instructions(*DATASET_SOURCES)
    parser = argparse.ArgumentParser(
        "scripts/benchmark",
        description=__doc__,
        epilog=f"names:\n  {' '.join(BENCHMARK_NAMES)}\n\npublic data:\n{instructions}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all benchmarks")
    names = parser.parse_args().names or BENCHMARK_NAMES
    if unknown_names := sorted(set(names).difference(BENCHMARK_NAMES)):
        parser.error(f"unknown benchmark {unknown_names[0]!r}; --help lists the valid names")
    return names


def main() -> None:
    failed_names = []
    for name in parse_benchmark_names():
        print(f"\n== {name}", flush=True)
        # A separate process, so that no benchmark inherits another's heap or CPU affinity.
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"\nmissed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
