"""Binary tensors through `/v2/.../infer`, relative to in-process `predict` on the same core."""

import http.client
import os
import sys

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

from benchmarks.common import (
    AVAILABLE_CORES,
    measure_min_times,
    pin_to_one_core,
    pin_to_other_cores,
    read_dataset,
    split_train_test,
)
from benchmarks.serving import get_cpu_time, run_temporary_server
from ruleengine import ChiClassifier
from tests.support.processes import ServerProcess

MIN_THROUGHPUT_RATIO = 0.5
ROW_COUNT = 200_000
REPEAT_COUNT = 15
_SMALL_GRID = {"labels": 3, "partition": "quantile", "features": "all", "weights": "own-cell"}
# The faster the model, the larger the relative transport overhead.
CASES = [("phoneme", "default", {}), ("magic", "default", {}), ("phoneme", "3 labels", _SMALL_GRID)]
_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


def make_input_tensor(rows: np.ndarray) -> InferInput:
    tensor = InferInput("features", list(rows.shape), np_to_triton_dtype(rows.dtype))
    return tensor.set_data_from_numpy(rows)


def measure_rates(server: ServerProcess, estimator: ChiClassifier, rows: np.ndarray) -> list[float]:
    """Return rows per second in process, through the server, and per second of server CPU time."""
    body, json_length = InferenceServerClient.generate_request_body([make_input_tensor(rows)])
    connection = http.client.HTTPConnection("127.0.0.1", server.port)

    def predict_in_process() -> np.ndarray:
        pin_to_one_core()
        return estimator.predict(rows)

    def post_infer() -> tuple[bytes, str]:
        """Return the unparsed response body and the length of its JSON header."""
        pin_to_other_cores()
        headers = {_JSON_LENGTH_HEADER: json_length}
        connection.request("POST", "/v2/models/default/infer", body, headers)
        response = connection.getresponse()
        return response.read(), response.headers[_JSON_LENGTH_HEADER]

    expected = predict_in_process()
    content, header_length = post_infer()
    result = InferenceServerClient.parse_response_body(content, header_length=header_length)
    assert (result.as_numpy("class").astype(expected.dtype) == expected).all()

    start_cpu_time = get_cpu_time(server)
    times = measure_min_times(predict_in_process, post_infer, repeat_count=REPEAT_COUNT)
    times.append((get_cpu_time(server) - start_cpu_time) / REPEAT_COUNT)
    connection.close()
    return [len(rows) / seconds for seconds in times]


def run_benchmark() -> bool:
    passed = True
    pin_to_one_core()
    with run_temporary_server() as server:
        model_path = server.directory / "model.fuzzy"
        for name, title, settings in CASES:
            os.sched_setaffinity(0, AVAILABLE_CORES)
            train, test = split_train_test(read_dataset(name))
            estimator = ChiClassifier(**settings)
            estimator.fit(train.drop("class").to_numpy(), train["class"]).save(model_path)
            server.push_model(model_path)
            rows = test.drop("class").sample(ROW_COUNT, with_replacement=True, seed=0).to_numpy()
            for dtype in (np.float64, np.float32):
                local_rate, server_rate, cpu_rate = measure_rates(
                    server, estimator, np.ascontiguousarray(rows, dtype)
                )
                ratio = server_rate / local_rate
                print(
                    f"{name:8} {title:8} {np_to_triton_dtype(dtype)}  {ratio:.2f}  "
                    f"in process {local_rate:,.0f} rows/s, "
                    f"served {server_rate:,.0f} ({cpu_rate:,.0f} by CPU)",
                    flush=True,
                )
                passed &= ratio >= MIN_THROUGHPUT_RATIO
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
