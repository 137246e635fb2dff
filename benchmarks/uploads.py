"""A 500 MB upload through three HTTP clients, and the latency of concurrent single requests."""

import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import requests

from benchmarks.common import encode_request_lines
from benchmarks.serving import deploy_default_model, post_batch_with_curl, run_temporary_server
from benchmarks.wrk import WrkProcess
from tests.support.processes import ServerProcess

UPLOAD_BYTES = 500_000_000
MAX_P99_MS = 50


def upload_with_httpx(server: ServerProcess, path: Path) -> bytes:
    with path.open("rb") as file:
        return server.http_client.post("/classify/batch", content=file).content


def upload_with_requests(server: ServerProcess, path: Path) -> bytes:
    with path.open("rb") as file:
        return requests.post(f"{server.url}/classify/batch", data=file, timeout=300).content


def upload_with_curl(server: ServerProcess, path: Path) -> bytes:
    return post_batch_with_curl(server, path).read_bytes()


UPLOAD_FUNCTIONS = {
    "with_httpx": upload_with_httpx,
    "with_requests": upload_with_requests,
    "with_curl": upload_with_curl,
}


def write_upload_file(path: Path, bodies: list[bytes]) -> int:
    """Repeat `bodies` with sequential ids up to `UPLOAD_BYTES`, and return the row count."""
    row_count = 0
    with path.open("wb") as file:
        while file.tell() < UPLOAD_BYTES:
            body = bodies[row_count % len(bodies)]
            file.write(b'{"id":%d,%s' % (row_count, body.removeprefix(b"{")))
            row_count += 1
    return row_count


def measure_peak_rss(server: ServerProcess, function: Callable[[], bytes]) -> tuple[bytes, int]:
    """Call `function`. Return its result and the server's peak resident set size meanwhile."""
    peak_rss = server.get_rss_bytes()
    stop_event = threading.Event()

    def poll_rss() -> None:
        nonlocal peak_rss
        while not stop_event.wait(0.05):
            peak_rss = max(peak_rss, server.get_rss_bytes())

    threading.Thread(target=poll_rss, daemon=True).start()
    try:
        return function(), peak_rss
    finally:
        stop_event.set()


def run_benchmark() -> bool:
    passed = True
    with run_temporary_server() as server:
        url = f"{server.url}/classify"
        bodies = encode_request_lines(deploy_default_model(server, "magic"))
        upload_path = server.directory / "upload.ndjson"
        row_count = write_upload_file(upload_path, bodies)
        for title, upload_file in UPLOAD_FUNCTIONS.items():
            wrk = WrkProcess(url, bodies, server.directory, seconds=600, connection_count=1)
            initial_rss = server.get_rss_bytes()
            start_time = time.perf_counter()
            content, peak_rss = measure_peak_rss(server, partial(upload_file, server, upload_path))
            seconds = time.perf_counter() - start_time
            result = wrk.stop()
            *predictions, last_line = map(msgspec.json.decode, content.splitlines())
            ids = [prediction["id"] for prediction in predictions]
            is_complete = ids == list(range(row_count)) and "summary" in last_line
            print(
                f"{title:14} {row_count:,} rows in {seconds:.1f} s, whole: {is_complete}; "
                f"memory +{(peak_rss - initial_rss) / 1e6:.0f} MB; "
                f"single requests: p99 {result.p99_ms:.1f} ms, "
                f"longest {result.max_latency_ms:.0f} ms, {result.failure_count} failed",
                flush=True,
            )
            passed &= is_complete and result.p99_ms <= MAX_P99_MS and result.failure_count == 0
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
