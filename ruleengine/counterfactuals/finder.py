"""`CounterfactualFinder`, which runs a model's search and verifies the result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ruleengine.core.counterfactuals import MAX_CHANGES, CounterfactualModel, SearchBuffers
from ruleengine.core.model import Model
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.scalars import Scalar
from ruleengine.counterfactuals.conditions import evaluate_conditions
from ruleengine.counterfactuals.space import SpaceBuilder
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.schema import Policy
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import Float64Array

type Counterfactual = dict[str, Any]  # `changes`, `class` and `decision`

_CLASS_POLICY = Policy(rules=())  # decides the class


def require_counterfactuals(model: Model) -> CounterfactualModel:
    """Return `model`, or raise `InputError` if it is not a `CounterfactualModel`."""
    if not isinstance(model, CounterfactualModel):
        raise InputError(
            f"counterfactuals need an additive model, but this model's kind is "
            f"{model.manifest.kind!r}; train with the method additive",
            "counterfactual",
        )
    return model


class CounterfactualFinder:
    """Finds a change to another decision of `evaluator`, or to another class. Not thread-safe."""

    def __init__(self, model: Model, evaluator: PolicyEvaluator | None) -> None:
        self._model = model
        self._searchable_model = require_counterfactuals(model)
        manifest = model.manifest
        self._policy_evaluator = evaluator
        self._classes = manifest.classes
        self._evaluator = evaluator or PolicyEvaluator(_CLASS_POLICY, manifest)
        self._builder = SpaceBuilder(self._evaluator, manifest)
        feature_count = len(manifest.features)
        self._values = np.zeros(feature_count + len(self._evaluator.fields))
        self._row, self._field_values = np.hsplit(self._values[np.newaxis], [feature_count])
        self._batch = PredictionBatch.allocate_buffers(
            self._row, len(manifest.classes), probabilities=True, novel=False
        )
        self._evaluate_policy = self._evaluator.bind_buffers(
            self._row, self._field_values, self._batch
        )
        self.is_exhaustive = True  # the last search ended within its work limit
        self._build_space()
        self.bind_model()

    def _build_space(self) -> None:
        self._manifest = self._model.manifest
        self._space, self._domains, self._fields = self._builder.build_space(self._manifest)
        self._feature_indices = self._space.domains["feature_index"].tolist()
        self._buffers = SearchBuffers(
            self._row,
            np.empty(len(self._space.decision_rules.condition_rules), np.bool_),
            np.empty(MAX_CHANGES, np.int64),
            np.empty(MAX_CHANGES),
        )

    def is_valid_for(self, evaluator: PolicyEvaluator | None) -> bool:
        """Return whether `bind_model` suffices to search the current model with `evaluator`."""
        return evaluator is self._policy_evaluator and self._model.manifest.classes == self._classes

    def bind_model(self) -> None:
        """Call this after the model has changed."""
        if self._model.manifest is not self._manifest:
            self._build_space()
        self._classify_row = self._model.bind_buffers(self._row, self._batch)
        self._search = self._searchable_model.bind_counterfactual_search(self._space, self._buffers)

    def find_counterfactual(
        self,
        row: Float64Array,
        field_values: Float64Array | Sequence[float],
        is_text: Callable[[int], bool] | None = None,
        redact: bool = False,
    ) -> Counterfactual | None:
        """Return the counterfactual of a valid example, or `None` if the search finds none.

        `row` and `field_values` are as for the evaluator. `is_text` tells whether the caller wrote
        the feature at an index as text, as its change then is. With `redact`, no rare category is
        proposed.
        """
        self._row[:], self._field_values[:] = row, field_values
        decision_index = self._builder.decision_indices[self._decide_row()]
        if self._fields:
            self._buffers.is_met[:] = evaluate_conditions(self._fields, self._values.tolist())
        change_count, self.is_exhaustive = self._search(decision_index, redact)
        changes = self._apply_changes(change_count, is_text)
        if not changes:
            return None
        outcome = self._decide_row()
        if self._builder.decision_indices[outcome] == decision_index:
            return None
        decision = self._evaluator.decisions[outcome].decision
        return {
            "changes": changes,
            "class": self._manifest.classes[self._batch.predictions.item(0)[0]],
            "decision": decision if self._policy_evaluator else None,
        }

    def _decide_row(self) -> int:
        self._classify_row()
        return self._evaluate_policy()

    def _apply_changes(
        self, change_count: int, is_text: Callable[[int], bool] | None
    ) -> dict[str, Scalar]:
        """Return the search's changes as a caller writes them, and decode those into the row."""
        changes = {}
        domain_indices = self._buffers.domain_indices[:change_count].tolist()
        for domain_index, encoded_value in zip(
            domain_indices, self._buffers.values.tolist(), strict=False
        ):
            domain, feature_index = self._domains[domain_index], self._feature_indices[domain_index]
            feature = domain.feature
            if encoded_value == self._values[feature_index]:
                continue  # the work limit cut off the search among fewer features
            value = domain.decode_value(encoded_value)
            if domain.accepts_text and is_text and is_text(feature_index):
                value = domain.format_number(value)
            changes[feature.input_name] = value
            self._values[feature_index] = feature.encode_input(value)
            if domain.field:
                self._values[domain.field.value_index] = domain.field.encoder.encode_value(
                    value, is_typed=False
                )
        return changes
