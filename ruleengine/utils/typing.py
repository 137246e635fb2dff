"""Type aliases for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type Int64Array = NDArray[np.int64]
type Int32Array = NDArray[np.int32]
type UInt8Array = NDArray[np.uint8]
type BoolArray = NDArray[np.bool_]
type AnyArray = NDArray[Any]


def as_readonly(array: AnyArray) -> AnyArray:
    """Return a contiguous read-only view, so that a kernel is compiled for only one array type."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
