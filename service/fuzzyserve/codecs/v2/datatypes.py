"""The protocol's datatypes: their binary layout, JSON element type and rounding."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ruleengine.core.scalars import Scalar
from ruleengine.utils.typing import AnyArray, Float32Array, Float64Array

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("u1"),
    "BF16": np.dtype("<u2"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
FLOAT_DATATYPES = frozenset(("FP16", "BF16", "FP32", "FP64"))


def infer_datatype(values: Sequence[Scalar]) -> str:
    """Return a datatype that represents all `values` exactly. BYTES represents any, as text."""
    value_types = set(map(type, values))
    numbers: Sequence[Any] = values
    if value_types == {bool}:
        return "BOOL"
    if value_types == {int} and max(numbers) < 2**63:
        return "INT64"
    if value_types == {int} and min(numbers) >= 0:
        return "UINT64"
    is_numeric = bool(value_types) and value_types <= {int, float}
    if is_numeric and all(float(number) == number for number in numbers):
        return "FP64"
    return "BYTES"


def get_element_type(datatype: str) -> Any:
    """Return the type against which msgspec validates a JSON element of `datatype`."""
    if "INT" not in datatype:
        return {"BOOL": bool, "BYTES": str}.get(datatype, float)
    limits = np.iinfo(NUMPY_DTYPES[datatype])
    return Annotated[int, Meta(ge=limits.min, le=limits.max if limits.max < 2**63 else None)]


def decode_bfloat16(bits: AnyArray) -> Float32Array:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def compute_roundings(values: AnyArray, datatype: str) -> list[Float64Array]:
    """Return each way in which a client may round `values` to one of `FLOAT_DATATYPES`.

    The first rounds to nearest. For BF16 a second one truncates, as tritonclient does.
    """
    with np.errstate(over="ignore"):
        if datatype != "BF16":
            return [values.astype(NUMPY_DTYPES[datatype]).astype(np.float64)]
        float32_bits = values.astype(np.float32).view(np.uint32)
    rounded_bits = float32_bits + 0x7FFF + (float32_bits >> 16 & 1)
    return [decode_bfloat16(bits >> 16).astype(np.float64) for bits in (rounded_bits, float32_bits)]
