"""Reuses a rule base's bound kernels, as packing their arguments takes as long as 1,000 rows."""

import sys
from collections.abc import Callable

import numpy as np

from ruleengine.core.predictions import PredictionBatch
from ruleengine.utils.pool import ObjectPool
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, as_readonly

# Takes the rows and the arrays of a `PredictionBatch`. All must be C-contiguous.
type BatchKernel = Callable[[Float64Array, AnyArray, Float64Array, BoolArray], None]

_NO_ROWS = as_readonly(np.empty((0, 0)))
EMPTY_BATCH = PredictionBatch.allocate_buffers(_NO_ROWS, 0, probabilities=False, novel=False)
EMPTY_BATCH_ARGS = (_NO_ROWS, *EMPTY_BATCH)  # the argument types of a `BatchKernel`


class KernelPool(ObjectPool[BatchKernel]):
    def classify_into(
        self, bind: Callable[[int], BatchKernel], rows: Float64Array, batch: PredictionBatch
    ) -> None:
        """Run an idle kernel, or else a new one from `bind`, which takes the maximum row count."""
        kernel = self.acquire(lambda: bind(sys.maxsize))
        kernel(np.ascontiguousarray(rows, np.float64), *batch)
        self.release(kernel)
