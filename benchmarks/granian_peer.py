"""Two applications for Granian, which serve a two-class LightGBM model compiled by tl2cgen.

`PEER_DIRECTORY` has `model.so` and `schema.json`. Each way to call the model has the interface
that was fastest for it, among ASGI, RSGI and WSGI.
"""

import ctypes
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tl2cgen

DIRECTORY = Path(os.environ["PEER_DIRECTORY"])
SCHEMA = msgspec.json.decode((DIRECTORY / "schema.json").read_bytes())
CLASSES, FEATURE_NAMES = SCHEMA["classes"], SCHEMA["features"]
CATEGORY_CODES = [
    (FEATURE_NAMES.index(name), {value: code for code, value in enumerate(categories)})
    for name, categories in SCHEMA["categories"].items()
]
HEADERS = [("content-type", "application/json")]
(MISSING,) = struct.unpack("d", b"\xff" * 8)  # a NaN, whose bits the compiled code reads as -1

Features = msgspec.defstruct(
    "Features",
    [
        (f"field_{index}", (str if name in SCHEMA["categories"] else float) | None)
        for index, name in enumerate(FEATURE_NAMES)
    ],
    rename={f"field_{index}": name for index, name in enumerate(FEATURE_NAMES)},
)
decode_request = msgspec.json.Decoder(msgspec.defstruct("Request", [("features", Features)])).decode
predictor = tl2cgen.Predictor(DIRECTORY / "model.so", nthread=1)
library = ctypes.PyDLL(str(DIRECTORY / "model.so"))
row_struct = struct.Struct(f"{len(FEATURE_NAMES)}d")
row_buffer = ctypes.create_string_buffer(row_struct.size)
result_buffer = (ctypes.c_double * 1)()


def predict_with_api(row: list[float]) -> float:
    """Call the model as tl2cgen documents it."""
    return predictor.predict(tl2cgen.DMatrix(np.array([row]))).item()


def predict_with_ctypes(row: list[float]) -> float:
    """Call the generated C function, which bypasses tl2cgen's runtime."""
    row_struct.pack_into(row_buffer, 0, *row)
    result_buffer[0] = 0.0
    library.predict(row_buffer, 0, result_buffer)
    return result_buffer[0]


def classify_body(predict: Callable[[list[float]], float], body: bytes) -> bytes:
    values = list(msgspec.structs.astuple(decode_request(body).features))
    for index, codes in CATEGORY_CODES:
        values[index] = codes.get(values[index])
    probability = predict([MISSING if value is None else value for value in values])
    return msgspec.json.encode(
        {
            "class": CLASSES[probability > 0.5],
            "probabilities": dict(zip(CLASSES, (1 - probability, probability), strict=True)),
        }
    )


async def handle_rsgi(scope: Any, protocol: Any) -> None:
    protocol.write_bytes(200, HEADERS, classify_body(predict_with_api, await protocol.read()))


def handle_wsgi(environ: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
    response = classify_body(predict_with_ctypes, environ["wsgi.input"].read())
    start_response("200 OK", HEADERS)
    return [response]
