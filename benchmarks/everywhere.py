"""Every model kind through every interface, on the hard cases. Arguments: [CASE ...].

There is no target; the table shows which combinations are slow. Batch responses are verified
against the in-process model.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import httpx
import lightgbm
import msgspec
import numpy as np
import polars as pl
from tritonclient.http import InferenceServerClient, InferInput

from benchmarks.common import encode_labeled_examples, encode_request_lines, measure_min_times
from benchmarks.hard_cases import HARD_CASES
from benchmarks.serving import post_batch_with_curl, run_temporary_server
from benchmarks.wrk import WrkProcess
from tests.support.processes import FUZZYSERVE_COMMAND, ServerProcess

COLUMN_TITLES = (
    *("Case", "Model", "Covered, %", "`fit`, s", "`predict` command, s"),
    *("One row", "Batch", "`explain`", "`/classify`", "Explained", "V2, one row"),
    *("`/classify/batch`", "Explained", "V2, binary", "`/learn`", "Explained after it"),
)
_BATCH_SECONDS = 0.15  # the intended duration of one batch
_MAX_BATCH_VALUES = 1_500_000
_MAX_LEARNED_ROWS = 5000
_EXPLAIN_ROUTE = "/classify?explain=true"
_INFER_ROUTE = "/v2/models/default/infer"
_JSON_LENGTH_HEADER = "inference-header-content-length"


def measure_row_time(
    function: Callable[[], object], row_count: int, repeat_count: int = 3
) -> float:
    """Return the time per row in microseconds, which is the unit of every row time here."""
    (seconds,) = measure_min_times(function, repeat_count=repeat_count)
    return seconds / row_count * 1e6


def sample_batch(X: pl.DataFrame, row_time: float) -> pl.DataFrame:
    """Sample as many rows as take `_BATCH_SECONDS` at `row_time` microseconds per row."""
    row_count = min(int(_BATCH_SECONDS * 1e6 / row_time), _MAX_BATCH_VALUES // X.width)
    return X.sample(max(row_count, 10), with_replacement=True, seed=0)


def make_input_arrays(X: pl.DataFrame) -> dict[str, np.ndarray]:
    """Return one matrix if all columns are numeric, and otherwise one array per feature."""
    if all(dtype.is_numeric() for dtype in X.dtypes):
        return {"features": X.cast(pl.Float64).to_numpy(order="c")}
    columns = (
        column.cast(float) if column.dtype.is_numeric() else column.fill_null("") for column in X
    )
    return {column.name: column.to_numpy() for column in columns}


def make_tensor_metadata(name: str, array: np.ndarray) -> dict[str, Any]:
    datatype = "BYTES" if array.dtype == "O" else "FP64"
    return {"name": name, "shape": array.shape, "datatype": datatype}


def encode_json_tensors(X: pl.DataFrame) -> bytes:
    """Encode a V2 request without tritonclient, which would write NaN, and thus invalid JSON."""
    inputs = [
        make_tensor_metadata(name, array) | {"data": array.tolist()}
        for name, array in make_input_arrays(X).items()
    ]
    return msgspec.json.encode({"inputs": inputs}) + b"\n"


def encode_binary_tensors(X: pl.DataFrame) -> tuple[bytes, int]:
    """Return the body of a V2 request and the length of its JSON header."""
    inputs = [
        InferInput(**make_tensor_metadata(name, array)).set_data_from_numpy(array)
        for name, array in make_input_arrays(X).items()
    ]
    return InferenceServerClient.generate_request_body(inputs)


def measure_in_process(estimator: Any, X: pl.DataFrame) -> Iterator[float]:
    """Yield the row times of single-row `predict`, batch `predict` and batch `explain`."""
    rows = [X[index : index + 1] for index in range(min(len(X), 50))]
    yield measure_row_time(lambda: [estimator.predict(row) for row in rows], len(rows))
    head = X[:200]
    for method in (estimator.predict, estimator.explain):
        batch = sample_batch(X, measure_row_time(partial(method, head), len(head)))
        yield measure_row_time(partial(method, batch), len(batch))


def measure_route(server: ServerProcess, route: str, bodies: list[bytes]) -> float:
    """Return the time per request under load, in microseconds."""
    url = server.url + route
    result = WrkProcess(url, bodies, server.directory, seconds=1, connection_count=8).wait()
    assert result.failure_count == 0, route
    return 1e6 / result.requests_per_second


def measure_single_requests(server: ServerProcess, X: pl.DataFrame) -> Iterator[float]:
    lines = encode_request_lines(X)
    tensor_bodies = [encode_json_tensors(row) for row in X.iter_slices(1)]
    yield measure_route(server, "/classify", lines)
    yield measure_route(server, _EXPLAIN_ROUTE, lines)
    yield measure_route(server, _INFER_ROUTE, tensor_bodies)


def measure_ndjson_batch(
    server: ServerProcess, estimator: Any, batch: pl.DataFrame, query: str = ""
) -> float:
    upload_path = server.directory / "upload.ndjson"
    upload_path.write_bytes(b"".join(encode_request_lines(batch)))
    post_batch = partial(post_batch_with_curl, server, upload_path, query)
    row_time = measure_row_time(post_batch, len(batch))
    *lines, _ = post_batch().read_bytes().splitlines()
    classes = [msgspec.json.decode(line)["class"] for line in lines]
    assert classes == estimator.predict(batch).tolist()
    return row_time


def measure_binary_batch(server: ServerProcess, estimator: Any, batch: pl.DataFrame) -> float:
    body, json_length = encode_binary_tensors(batch)

    def post_infer() -> httpx.Response:
        headers = {_JSON_LENGTH_HEADER: str(json_length)}
        response = server.http_client.post(_INFER_ROUTE, content=body, headers=headers)
        return response.raise_for_status()

    row_time = measure_row_time(post_infer, len(batch))
    response = post_infer()
    result = InferenceServerClient.parse_response_body(
        response.content, header_length=response.headers[_JSON_LENGTH_HEADER]
    )
    assert np.allclose(result.as_numpy("confidence"), estimator.predict_proba(batch).max(axis=1))
    return row_time


def measure_learning(server: ServerProcess, table: pl.DataFrame) -> float:
    lines = encode_labeled_examples(table)
    server.post_learn(lines[0]).raise_for_status()  # warm-up
    return measure_row_time(
        lambda: server.post_learn(b"\n".join(lines)).raise_for_status(), len(lines), repeat_count=1
    )


def measure_estimator(
    server: ServerProcess, estimator: Any, train: pl.DataFrame, test: pl.DataFrame
) -> list[float]:
    """Return the numeric cells of a table row, in the order of `COLUMN_TITLES`."""
    model_path = server.directory / "model.fuzzy"
    data_path = server.directory / "data.csv"
    X = test.drop("class")

    start_time = time.perf_counter()
    estimator.fit(train.drop("class"), train["class"]).save(model_path)
    fit_time = time.perf_counter() - start_time
    explanations = estimator.explain(X[:1000])
    coverage = 100 * np.mean([explanation["covered"] for explanation in explanations])

    X.write_csv(data_path)
    command = [*FUZZYSERVE_COMMAND, "predict", model_path, data_path]
    (command_time,) = measure_min_times(
        lambda: subprocess.run(command, capture_output=True, check=True), repeat_count=1
    )
    single_time, predict_time, explain_time = measure_in_process(estimator, X)

    server.push_model(model_path)
    server_times = [
        *measure_single_requests(server, X[:200]),
        measure_ndjson_batch(server, estimator, sample_batch(X, predict_time)),
        measure_ndjson_batch(server, estimator, sample_batch(X, explain_time), "?explain=true"),
        measure_binary_batch(server, estimator, sample_batch(X, predict_time)),
        measure_learning(server, test[:_MAX_LEARNED_ROWS]),
        measure_route(server, _EXPLAIN_ROUTE, encode_request_lines(X[:200])),
    ]
    local_times = [fit_time, command_time, single_time, predict_time, explain_time]
    return [coverage, *local_times, *server_times]


def measure_lightgbm(train: pl.DataFrame, test: pl.DataFrame) -> list[float | None]:
    frame = pl.concat([train, test]).drop("class").cast({pl.String: pl.Categorical}).to_pandas()
    estimator = lightgbm.LGBMClassifier(reg_lambda=1, verbose=-1)
    (fit_time,) = measure_min_times(
        lambda: estimator.fit(frame[: len(train)], train["class"].to_numpy()), repeat_count=1
    )
    X = frame[len(train) :]
    batch = X.sample(min(5000, _MAX_BATCH_VALUES // X.shape[1]), replace=True, random_state=0)
    single_time = measure_row_time(partial(estimator.predict, X[:1]), 1)
    predict_time = measure_row_time(partial(estimator.predict, batch), len(batch))
    explain_time = measure_row_time(
        lambda: estimator.predict(batch[:100], pred_contrib=True), 100, repeat_count=1
    )
    return [None, fit_time, None, single_time, predict_time, explain_time]


def format_cell(value: float | None) -> str:
    """Round to two significant digits below 10, and otherwise to an integer."""
    if value is None:
        return ""
    return f"{float(f'{value:.2g}'):,.10g}" if value < 10 else f"{value:,.0f}"


def print_row(case_name: str, model_name: str, values: list[Any]) -> None:
    cells = [case_name, model_name, *map(format_cell, values)]
    cells += [""] * (len(COLUMN_TITLES) - len(cells))
    print("|", " | ".join(cells), "|", flush=True)


def run_benchmark() -> None:
    with run_temporary_server() as server:
        warmup_case = HARD_CASES["small"]  # loads the kernels
        for _, estimator in warmup_case.iter_estimators():
            measure_estimator(server, estimator, *warmup_case.load_split())
        print("In µs a row, where no unit is given.")
        print("|", " | ".join(COLUMN_TITLES), "|", flush=True)
        for name in sys.argv[1:] or HARD_CASES:
            case = HARD_CASES[name]
            train, test = case.load_split()
            for method, estimator in case.iter_estimators():
                print_row(name, method, measure_estimator(server, estimator, train, test))
            if not case.chi_settings:
                print_row(name, "LightGBM", measure_lightgbm(train, test))


if __name__ == "__main__":
    run_benchmark()
