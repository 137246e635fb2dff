"""The scores of a model's served rows against its reference, and the ranking of its features."""

from typing import Literal

import numpy as np

from ruleengine.core.manifest import Manifest
from ruleengine.drift.bins import Distributions
from ruleengine.drift.kernels.counting import EXTRA_BIN_COUNT, MISSING_BIN, UNSEEN_BIN
from ruleengine.drift.scoring import compute_drift_scores
from ruleengine.utils.typing import Float64Array, Int64Array

MIN_WINDOW_ROWS = 100  # a smaller window is not scored

type DriftStatus = Literal["no_reference", "too_few_rows", "stable", "drifted"]


class DriftComparison:
    """Columns are those of the distributions' `BinLayout`, so the last is the predicted class."""

    def __init__(
        self,
        manifest: Manifest,
        importances: Float64Array,
        reference: Distributions,
        current: Distributions,
    ) -> None:
        """Either distribution may have no rows. `scores` and `effects` are then `None`."""
        self.manifest = manifest
        self.importances = importances
        self.reference = reference
        self.current = current
        can_score = reference.row_count and current.row_count >= MIN_WINDOW_ROWS
        self.scores = scores = (
            compute_drift_scores(manifest, reference, current) if can_score else None
        )
        self.effects = importances * scores.moved_fractions[:-1] if scores else None
        self.is_drifted = scores.is_drifted if scores else np.zeros(len(importances) + 1, np.bool_)

    @property
    def status(self) -> DriftStatus:
        if self.scores:
            return "drifted" if self.is_drifted.any() else "stable"
        return "too_few_rows" if self.reference.row_count else "no_reference"

    @property
    def drifted_feature_count(self) -> int:
        return int(self.is_drifted[:-1].sum())

    def rank_features(self, priorities: Float64Array | None) -> Int64Array:
        """Return the feature indices: the drifted first, then by `priorities` and importance."""
        priorities = self.importances if priorities is None else priorities
        return np.lexsort((-self.importances, -priorities, ~self.is_drifted[:-1]))

    def get_fractions(self, distributions: Distributions, column: int) -> Float64Array | None:
        """Return the fraction of rows in each of a column's bins, or `None` without rows."""
        counts = distributions.counts[distributions.layout.get_bins(column)]
        return counts / counts.sum() if distributions.row_count and counts.any() else None

    def get_missing_fraction(self, distributions: Distributions, column: int) -> float | None:
        fractions = self.get_fractions(distributions, column)
        return None if fractions is None else fractions.item(MISSING_BIN - EXTRA_BIN_COUNT)

    def get_unseen_fraction(self, distributions: Distributions, column: int) -> float | None:
        """Return the fraction of unseen categories, or of numbers outside the reference's range."""
        fractions = self.get_fractions(distributions, column)
        if fractions is None or distributions.layout.is_categorical[column]:
            return None if fractions is None else fractions.item(UNSEEN_BIN - EXTRA_BIN_COUNT)
        ranges = slice(UNSEEN_BIN - EXTRA_BIN_COUNT)
        is_used = self.reference.counts[self.reference.layout.get_bins(column)][ranges] > 0
        is_inside = (is_used.cumsum() > 0) & (is_used[::-1].cumsum()[::-1] > 0)
        return float(fractions[ranges][~is_inside].sum()) if self.reference.row_count else None
