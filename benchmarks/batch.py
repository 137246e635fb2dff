"""Throughput of `/classify/batch` through curl, relative to parsing the same lines with orjson."""

import sys
from functools import partial

import orjson

from benchmarks.common import encode_request_lines, measure_min_times
from benchmarks.serving import (
    DATASET_NAMES,
    deploy_default_model,
    post_batch_with_curl,
    run_temporary_server,
)

MIN_THROUGHPUT_RATIO = 0.5
LINE_COUNT = 400_000


def parse_lines(lines: list[bytes]) -> None:
    for line in lines:
        orjson.loads(line)


def run_benchmark() -> bool:
    passed = True
    with run_temporary_server() as server:
        upload_path = server.directory / "upload.ndjson"
        post_batch = partial(post_batch_with_curl, server, upload_path)
        for name in sys.argv[1:] or DATASET_NAMES:
            features = deploy_default_model(server, name)
            for row_format in ("objects", "arrays"):
                lines = encode_request_lines(features, use_feature_names=row_format == "objects")
                lines *= LINE_COUNT // len(features)
                upload_path.write_bytes(b"".join(lines))
                parse_time, batch_time = measure_min_times(partial(parse_lines, lines), post_batch)
                summary = orjson.loads(post_batch().read_bytes().splitlines()[-1])["summary"]
                ratio = parse_time / batch_time
                print(
                    f"{name:8} {row_format:8} orjson {len(lines) / parse_time:>10,.0f}/s  "
                    f"batch {len(lines) / batch_time:>10,.0f}/s  {ratio:.0%}",
                    flush=True,
                )
                passed &= ratio >= MIN_THROUGHPUT_RATIO and summary["errors"] == 0
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
