"""A complete model kind in one module, which shows what a new kind must implement.

It counts the classes of the rows on each side of the middle of the first feature.
"""

from functools import partial

import numpy as np

from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.imputation import Imputer
from ruleengine.core.learner import Learner
from ruleengine.core.model import LabeledBatch, UpdateResult
from ruleengine.core.model_base import OnlineModelBase
from ruleengine.core.predictions import ALL_MISSING, INFINITE_VALUE
from ruleengine.core.reasons import (
    DEFAULT_REASON_COUNT,
    format_missing_condition,
    format_range_condition,
)
from ruleengine.core.registry import LearningMethod, ModelKind
from ruleengine.core.warmup import WARMUP_MANIFEST
from ruleengine.estimators.base import BaseClassifier
from ruleengine.preprocessing.dataset import prepare_training_data
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.utils.errors import InputError
from ruleengine.utils.formatting import format_distinct

KIND = ModelKind(
    "tests.support.minimal_kind:MinimalModel",
    "tests.support.minimal_kind:build_sample_model",
    "tests.support.minimal_kind:warm_up_kernels",
    explanation_key="side",
)
METHOD = LearningMethod(
    "tests.support.minimal_kind:MinimalLearner",
    "tests.support.minimal_kind:MinimalClassifier",
    "minimal_kind",
)

SIDE_NAMES = {b"<": "low", b">": "high"}


class MinimalModel(OnlineModelBase):
    def __init__(self, manifest, changes=()):
        self.manifest = manifest
        self._counts = {}
        self._first_feature = manifest.features[0]
        self._middle = (self._first_feature.low + self._first_feature.high) / 2
        self._imputer = Imputer(manifest)
        for change in changes:
            self._apply_change(self._validate_change(change, manifest), manifest)

    def _validate_change(self, change, manifest):
        values = change.values
        if values.shape[1] > len(manifest.classes) or not (values >= 0).all():
            raise InputError("the values must be one nonnegative count for each class")
        if not set(change.codes.to_list()) <= SIDE_NAMES.keys():
            raise InputError("a code must be b'<' or b'>'")
        return change

    def _apply_change(self, change, manifest):
        self.manifest = manifest
        self._imputer = Imputer(manifest)
        self._counts |= zip(change.codes.to_list(), change.values, strict=True)

    def _compute_sides(self, rows):
        return [b">" if value > self._middle else b"<" for value in rows[:, 0]]

    def _get_class_counts(self, sides, manifest):
        counts = np.zeros((len(sides), len(manifest.classes)))
        for row, side in zip(counts, sides, strict=True):
            stored_counts = self._counts.get(side, ())
            row[: len(stored_counts)] = stored_counts
        return counts

    def _classify_into(self, rows, batch):
        votes = self._get_class_counts(self._compute_sides(rows), self.manifest) + 1
        predictions = batch.predictions
        predictions[:] = (0, -1, True, False, False, False)
        predictions["class_index"] = votes.argmax(axis=1)
        predictions["novel"] = rows[:, 0] > 2 * self._first_feature.high - self._first_feature.low
        predictions["class_index"][np.isnan(rows).all(axis=1)] = ALL_MISSING
        predictions["class_index"][np.isinf(rows).any(axis=1)] = INFINITE_VALUE
        if len(batch.probabilities):
            batch.probabilities[:] = votes / votes.sum(axis=1, keepdims=True)
        if len(batch.novel_mask):
            batch.novel_mask[:] = False
            batch.novel_mask[:, 0] = predictions["novel"]

    def explain_rows(self, rows, batch, redact=False, reason_count=DEFAULT_REASON_COUNT):
        explanations = []
        for value, side in zip(rows[:, 0], self._compute_sides(rows), strict=True):
            explanation = {"side": {"text": f"{self._first_feature.name} is {SIDE_NAMES[side]}"}}
            if reason_count:
                explanation["reasons"] = [self._make_reason(value)]
            explanations.append(explanation)
        return explanations

    def _make_reason(self, value):
        name = self._first_feature.name
        (middle,) = format_distinct([self._middle])
        bounds = (middle, None) if value > self._middle else (None, middle)
        text = format_range_condition(self._first_feature, *bounds)
        if np.isnan(value):
            text = format_missing_condition(name)
        return {"text": text, "features": [name], "contribution": 1.0}

    def compute_class_totals(self):
        return self._get_class_counts(list(SIDE_NAMES), self.manifest).sum(axis=0)

    def compute_feature_importances(self):
        return np.eye(len(self.manifest.features))[0]

    def get_membership_curves(self, feature_indices, rule_id=None, redact=False):
        return []

    def get_size_stats(self):
        return {"sides": len(self._counts)}

    def iter_changes(self):
        entries = self.get_entries(PackedCodes.from_list(list(SIDE_NAMES)))
        return iter([Change(self.manifest, entries.codes, entries.values)])

    def compute_update(self, examples):
        manifest, rows, class_indices, weights = examples
        sides, side_indices = np.unique(self._compute_sides(rows), return_inverse=True)
        counts = self._get_class_counts(sides.tolist(), manifest)
        np.add.at(counts, (side_indices, class_indices), weights)
        new_manifest = None if manifest is self.manifest else manifest
        is_correct = self.classify_rows(rows).predictions["class_index"] == class_indices
        return UpdateResult(
            Change(new_manifest, PackedCodes.from_list(sides.tolist()), counts), is_correct
        )

    def get_entries(self, codes):
        sides = [side for side in codes.to_list() if side in self._counts]
        return Change(
            None, PackedCodes.from_list(sides), self._get_class_counts(sides, self.manifest)
        )

    def prepare_change(self, change):
        manifest = change.manifest or self.manifest
        self._check_manifest(manifest)
        return partial(self._apply_change, self._validate_change(change, manifest), manifest)


class MinimalLearner(Learner):
    def fit_model(self, X, y, weights, estimate, progress):
        base_manifest, dataset, *_ = prepare_training_data(
            X, y, weights, None, ColumnOptions(), drop_columns=True
        )
        model = MinimalModel(base_manifest.copy_with(kind="minimal_kind"))
        examples = LabeledBatch(
            model.manifest, dataset.rows, dataset.class_indices, dataset.weights
        )
        model.learn_in_place(examples, return_predictions=False)
        return model


class MinimalClassifier(MinimalLearner, BaseClassifier):
    pass


def build_sample_model():
    return MinimalModel(WARMUP_MANIFEST.copy_with(kind="minimal_kind"))


def warm_up_kernels(warm_up_model):
    model = build_sample_model()
    warm_up_model(model)
    print(f"The minimal kind has warmed up with {len(model.manifest.classes)} classes")
