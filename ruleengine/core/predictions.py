"""`PredictionBatch`, the output buffers into which every model kind writes its predictions."""

from typing import NamedTuple

import numpy as np

from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array

# Sentinel class indices. Those below NO_CLASS are errors.
NO_CLASS = -1  # the row is valid, but the model predicts no class
ALL_MISSING = -2
INFINITE_VALUE = -3

ROW_ERROR_MESSAGES = {
    ALL_MISSING: "every feature is missing, among those that the model uses",
    INFINITE_VALUE: "a value is infinite",
}

PREDICTION_DTYPE = np.dtype(
    [
        ("class_index", np.int32),  # an index into `Manifest.classes`, or a sentinel
        ("entry_index", np.int32),  # the deciding entry, for `explain_rows`; -1 if none
        ("covered", np.bool_),  # an entry matches the row, by the criterion of the model kind
        ("novel", np.bool_),  # a value is an unseen category, or far outside the training range
        ("by_scan", np.bool_),  # a linear scan found the entry, not the index
        ("imputed", np.bool_),  # a missing value was imputed or marginalized
    ],
    align=True,
)


class PredictionBatch(NamedTuple):
    """The predictions for a batch of rows. An optional array that was not requested has 0 rows."""

    predictions: AnyArray  # (row_count,) of PREDICTION_DTYPE
    probabilities: Float64Array  # (row_count, class_count); optional
    novel_mask: BoolArray  # (row_count, feature_count); optional

    @classmethod
    def allocate_buffers(
        cls, rows: Float64Array, class_count: int, *, probabilities: bool, novel: bool
    ) -> PredictionBatch:
        row_count = len(rows)
        return cls(
            np.zeros(row_count, PREDICTION_DTYPE),
            np.empty((row_count if probabilities else 0, class_count)),
            np.empty((row_count if novel else 0, rows.shape[1]), np.bool_),
        )

    def slice_rows(self, row_range: slice) -> PredictionBatch:
        """Return a view of the rows in `row_range`."""
        return PredictionBatch(
            self.predictions[row_range], self.probabilities[row_range], self.novel_mask[row_range]
        )

    def get_confidences(self) -> Float64Array:
        """Return the probability of each row's predicted class, or 0 if it has no class."""
        class_indices = self.predictions["class_index"]
        class_count = self.probabilities.shape[1]
        if class_count == 0:
            return np.zeros(len(class_indices))
        flat_indices = np.arange(len(class_indices)) * class_count + class_indices
        confidences = self.probabilities.take(flat_indices, mode="clip")
        return np.where(class_indices >= 0, confidences, 0.0)
