"""Substitutes values that a model has no training data for, before it predicts or learns.

- A missing value becomes the `impute` value of its feature.
- In an `ordinal` feature, any other number is rounded to the nearest category.
- A number that equals a category in float32 precision becomes that category.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import numpy as np

from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.core.kernels.category_lookup import NO_LOOKUP, build_category_lookups
from ruleengine.core.kernels.imputation import (
    IMPUTATION_RULE_DTYPE,
    ROUNDED_FLAG,
    ImputationArgs,
    needs_substitution,
    pack_imputation_args,
    substitute_values,
)
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import LabeledBatch
from ruleengine.core.predictions import PredictionBatch
from ruleengine.jit.compile import bind_kernel
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, as_readonly


class Substitution(NamedTuple):
    """Rows before and after substitution."""

    original_rows: Float64Array  # (row_count, feature_count)
    rows: Float64Array  # (row_count, feature_count)
    mask: BoolArray  # (row_count, feature_count): the value was imputed or rounded
    is_imputed: BoolArray  # (row_count,): a masked value of the row was missing

    def get_observed_rows(self) -> Float64Array:
        """Return the rows without imputation and rounding, as pinned rules must match them."""
        return np.where(self.mask, self.original_rows, self.rows)

    def get_rounded_mask(self) -> BoolArray:
        return self.mask & ~np.isnan(self.original_rows)


# Revises, in place, the predictions for rows with substituted values.
type CorrectionCallback = Callable[[Substitution, PredictionBatch], None]


class Imputer:
    """Applies the substitutions of a manifest. Thread-safe.

    With `marginalize`, missing values are reported as imputed but remain NaN.
    """

    def __init__(self, manifest: Manifest, *, marginalize: bool = False) -> None:
        rules = np.zeros(len(manifest.features), IMPUTATION_RULE_DTYPE)
        categories: list[float] = []
        self._lookups, lookup_indices = build_category_lookups(manifest.features)
        for feature_index, feature in enumerate(manifest.features):
            start = len(categories)
            lookup_index = lookup_indices[feature_index]
            if not _rounds_values(feature):
                lookup_index = NO_LOOKUP
            elif lookup_index == NO_LOOKUP:
                categories += sorted(feature.encoded_values.values())
            fill_value = np.nan if marginalize else feature.encode_imputed_value()
            has_imputation = feature.impute is not None
            is_ordinal = isinstance(feature, CategoricalFeature) and feature.ordinal
            rules[feature_index] = (
                fill_value,
                start,
                len(categories),
                lookup_index,
                has_imputation,
                is_ordinal,
            )
        self._rules = rules
        self._categories = np.array(categories, np.float64)
        self._allows_all_missing = manifest.allows_all_missing
        self._precheck_table = _build_precheck_table(rules, categories)
        self._has_rules = bool(self._precheck_table[:2].any())

    def _make_args(self, rows: Float64Array) -> ImputationArgs:
        return ImputationArgs(
            rules=self._rules,
            categories=self._categories,
            lookups=self._lookups,
            allows_all_missing=self._allows_all_missing,
            rows=rows,
            output_rows=np.empty(rows.shape),
            mask=np.empty(rows.shape, np.bool_),
            is_imputed=np.empty(len(rows), np.bool_),
        )

    def compute_substitution(self, rows: AnyArray) -> Substitution | None:
        """Return the substitution for `rows`, or `None` if the model can read them unchanged."""
        if not self._has_rules or rows.dtype.kind != "f" or rows.shape[1] != len(self._rules):
            return None
        rows = as_readonly(rows.astype(np.float64, copy=False))
        if not needs_substitution(self._precheck_table, rows):
            return None
        args = self._make_args(rows)
        substitute_values(pack_imputation_args(args))
        return Substitution(rows, args.output_rows, args.mask, args.is_imputed)

    def transform_rows(self, rows: Float64Array) -> Float64Array:
        substitution = self.compute_substitution(rows)
        return substitution.rows if substitution else rows

    def transform_examples(self, examples: LabeledBatch) -> LabeledBatch:
        return examples._replace(rows=self.transform_rows(examples.rows))

    def classify_imputed(
        self,
        classify_into: Callable[[AnyArray, PredictionBatch], None],
        correct_predictions: CorrectionCallback | None,
        rows: AnyArray,
        batch: PredictionBatch,
    ) -> None:
        """Call `classify_into` on the substituted `rows`, then `correct_predictions` on `batch`."""
        substitution = self.compute_substitution(rows)
        classify_into(substitution.rows if substitution else rows, batch)
        if substitution:
            batch.predictions["imputed"] = substitution.is_imputed
            _mark_rounded_as_novel(substitution, batch)
            if correct_predictions:
                correct_predictions(substitution, batch)

    def bind_substitution(self, rows: Float64Array) -> tuple[Float64Array, Callable[[], object]]:
        """Return a buffer, and a function that fills it with `transform_rows(rows)`."""
        if not self._has_rules:
            return rows, lambda: None
        args = self._make_args(as_readonly(rows))
        return args.output_rows, bind_kernel(substitute_values, pack_imputation_args(args))

    def bind_buffers(
        self,
        bind_kernels: Callable[[Float64Array, PredictionBatch], Callable[[], None]],
        correct_predictions: CorrectionCallback | None,
        rows: Float64Array,
        batch: PredictionBatch,
    ) -> Callable[[], None]:
        """Return the equivalent of `classify_imputed`, bound to the buffers `rows` and `batch`."""
        if not self._has_rules:
            return bind_kernels(rows, batch)
        args = self._make_args(as_readonly(rows))
        substitute_rows = bind_kernel(substitute_values, pack_imputation_args(args))
        classify_rows = bind_kernels(args.output_rows, batch)
        substitution = Substitution(rows, args.output_rows, args.mask, args.is_imputed)
        # Copying between memoryviews costs a fraction of copying between arrays.
        is_imputed, source_flags = batch.predictions["imputed"].data, args.is_imputed.data

        def classify_buffers() -> None:
            flags = substitute_rows()
            classify_rows()
            is_imputed[:] = source_flags
            if flags & ROUNDED_FLAG:
                _mark_rounded_as_novel(substitution, batch)
            if flags and correct_predictions:
                correct_predictions(substitution, batch)

        return classify_buffers


def _rounds_values(feature: Feature) -> TypeGuard[CategoricalFeature]:
    """Return whether other numbers may be rounded to the categories of `feature`."""
    return isinstance(feature, CategoricalFeature) and (feature.ordinal or feature.has_fractions)


def _build_precheck_table(rules: AnyArray, categories: list[float]) -> Float64Array:
    """Return the table for `needs_substitution`, which would not vectorize over `rules`."""
    starts, ends = rules["start"], rules["end"]
    padded_categories = np.append(categories, [0.0, 0.0])
    first_categories = padded_categories[starts]
    second_categories = np.where(ends > starts + 1, padded_categories[starts + 1], first_categories)
    has_lookup = rules["lookup_index"] != NO_LOOKUP
    first_categories[has_lookup] = second_categories[has_lookup] = np.nan  # equal to no value
    has_categories = (ends > starts) | has_lookup
    return np.array(
        [rules["has_imputation"], has_categories, first_categories, second_categories], np.float64
    )


def _mark_rounded_as_novel(substitution: Substitution, batch: PredictionBatch) -> None:
    if len(batch.novel_mask):
        is_rounded = substitution.get_rounded_mask()
        batch.novel_mask[is_rounded] = True
        batch.predictions["novel"] |= is_rounded.any(axis=1)
