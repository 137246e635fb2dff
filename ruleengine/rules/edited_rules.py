"""Prediction in which imputed values do not satisfy the conditions of edited rules.

An index evaluates all rules on the same row. If an edited rule could affect a prediction, the rules
are scanned instead: edited rules on the observed values, and the others on the imputed values.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.core.imputation import Substitution
from ruleengine.core.predictions import NO_CLASS, PredictionBatch
from ruleengine.rules.kernels.cost import DISTANCE
from ruleengine.rules.kernels.layout import AntecedentLayout
from ruleengine.rules.kernels.predict import RuleIndex
from ruleengine.rules.kernels.search import NO_RULE, SearchTree, scan_imputed_row
from ruleengine.rules.kernels.statistics import compute_probabilities
from ruleengine.rules.table import get_edited_mask
from ruleengine.utils.typing import Float64Array, Int32Array, Int64Array


class ScanSegment(NamedTuple):
    search_tree: SearchTree
    rule_stats: Float64Array  # (capacity, FIRST_SUM + class_count)
    rule_count: int  # the number of leading rules to scan
    first_entry: int  # the entry index of the segment's first rule


class RuleScanner(NamedTuple):
    segments: Sequence[ScanSegment]
    # Returns the rules, statistics and consequents at the given entry indices.
    gather_rules: Callable[[Int64Array], tuple[Int64Array, Float64Array, Int32Array]]
    layout: AntecedentLayout  # of the gathered rules
    rule_index: RuleIndex
    priors: Float64Array  # (class_count,)

    def correct_predictions(self, substitution: Substitution, batch: PredictionBatch) -> None:
        """Reclassify in place the rows of `batch` that an edited rule could affect."""
        predictions = batch.predictions
        is_imputed = substitution.mask
        row_indices = np.flatnonzero(
            is_imputed.any(axis=1) & (predictions["class_index"] >= NO_CLASS)
        )
        entries = predictions["entry_index"][row_indices].astype(np.int64)
        # Without the imputed values, only a rule with a MISSING condition can match better.
        needs_scan = (is_imputed[row_indices] & self.layout.fields["allows_missing"]).any(axis=1)
        # A number that is not rounded is an unseen category, which a negated list matches.
        needs_scan |= substitution.get_rounded_mask()[row_indices].any(axis=1)
        has_rule = entries != NO_RULE
        needs_scan[has_rule] |= get_edited_mask(self.gather_rules(entries[has_rule])[1])
        if needs_scan.any():
            observed_rows = substitution.get_observed_rows()
            for row_index in row_indices[needs_scan].tolist():
                row_views = np.array([substitution.rows[row_index], observed_rows[row_index]])
                self._classify_row(row_views, batch.slice_rows(slice(row_index, row_index + 1)))

    def _classify_row(self, row_views: Float64Array, batch: PredictionBatch) -> None:
        entry = self._find_best_entry(row_views, self.rule_index.cost_mode)
        is_covered = entry != NO_RULE
        if not is_covered and self.rule_index.use_nearest:
            entry = self._find_best_entry(row_views, DISTANCE)
        if entry != NO_RULE:
            _, rule_stats, (class_index,) = self.gather_rules(np.array([entry]))
            probabilities = compute_probabilities(
                rule_stats, np.array([is_covered]), self.rule_index.calibration
            )
        else:
            probabilities = self.priors[np.newaxis]
            has_default_class = self.rule_index.default_class != NO_CLASS
            class_index = self.priors.argmax() if has_default_class else NO_CLASS
        prediction = batch.predictions[0]
        prediction["class_index"] = class_index
        prediction["entry_index"] = entry
        prediction["covered"] = is_covered
        prediction["by_scan"] = True
        if len(batch.probabilities):
            batch.probabilities[:] = probabilities

    def _find_best_entry(self, row_views: Float64Array, cost_mode: int) -> int:
        best_entries = []
        for search_tree, rule_stats, rule_count, first_entry in self.segments:
            best_index = scan_imputed_row(search_tree, rule_count, rule_stats, row_views, cost_mode)
            if best_index != NO_RULE:
                best_entries.append(first_entry + best_index)
        if len(best_entries) < 2:
            return best_entries[0] if best_entries else NO_RULE
        rules, rule_stats, _ = self.gather_rules(np.array(best_entries))
        candidates = self.segments[0].search_tree._replace(layout=self.layout, rules=rules)
        best_index = scan_imputed_row(candidates, len(rules), rule_stats, row_views, cost_mode)
        return best_entries[best_index]
