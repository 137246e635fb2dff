"""`PolicyEvaluator`, which applies a policy to the predictions of one model."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ruleengine.core.manifest import Manifest
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.scalars import Scalar
from ruleengine.jit.compile import bind_kernel
from ruleengine.policy.fields import (
    PolicyField,
    create_field,
    encode_fields,
    find_class_indices,
    find_model_inputs,
)
from ruleengine.policy.kernels.evaluate import (
    FEATURE_SOURCE,
    FIELD_SOURCE,
    PROBABILITY_SOURCE,
    evaluate_batch,
    evaluate_row,
    pack_row_args,
    pack_tables,
)
from ruleengine.policy.schema import DEFAULT_RULE_NAME, Policy
from ruleengine.policy.tables import EncodedCondition, build_tables, encode_condition
from ruleengine.utils.typing import Float64Array, Int64Array

_ALWAYS_TRUE = EncodedCondition(matches_missing=True)


class Decision(NamedTuple):
    """Field names are keys of responses."""

    decision: Scalar | None  # `None` if it is the class, and the model predicts none
    decided_by: str  # a rule's name, or `DEFAULT_RULE_NAME`


class PolicyEvaluator:
    """Immutable. It accepts any policy: a class that the model lacks has the probability 0.

    Numeric features are read from the model's rows. `fields` are the other ones that the policy
    reads; their encoded values are passed as `field_values`, (row_count, len(fields)).
    An outcome is an index into `decisions`.
    """

    def __init__(self, policy: Policy, manifest: Manifest) -> None:
        self.policy = policy
        self._classes = manifest.classes
        self._model_inputs = find_model_inputs(policy, manifest)
        self.fields: list[PolicyField] = []
        conditions: dict[tuple[int, int], list[tuple[int, EncodedCondition]]] = defaultdict(list)
        for name, by_rule in policy.conditions_by_field.items():
            field = create_field(name, list(by_rule.values()), self._model_inputs[name])
            if field.feature_index is None:
                column = FIELD_SOURCE, len(self.fields)
                self.fields.append(field)
            else:
                column = FEATURE_SOURCE, field.feature_index
            conditions[column] = [
                (rule_index, encode_condition(item, field)) for rule_index, item in by_rule.items()
            ]
        unsatisfiable_rules = set()
        class_indices = find_class_indices(policy, manifest.classes)
        for rule_index, rule in enumerate(policy.rules):
            for name, probability_condition in rule.probability.items():
                encoded = EncodedCondition(*probability_condition.get_interval())
                if (class_index := class_indices[name]) is not None:
                    conditions[PROBABILITY_SOURCE, class_index].append((rule_index, encoded))
                    continue
                # A constant needs no column, but a block needs at least one.
                conditions[FEATURE_SOURCE, 0].append((rule_index, _ALWAYS_TRUE))
                if not encoded.low <= 0 < encoded.high:
                    unsatisfiable_rules.add(rule_index)
        self._tables = build_tables(policy, conditions, unsatisfiable_rules)
        self._packed_tables = pack_tables(self._tables)
        defaults = [None, *manifest.classes] if policy.default is None else [policy.default]
        self.decisions = [Decision(rule.then, rule.name) for rule in policy.rules]
        self.decisions += [Decision(value, DEFAULT_RULE_NAME) for value in defaults]

    def is_valid_for(self, manifest: Manifest) -> bool:
        """Return whether an evaluator for `manifest`, a later revision, would be the same."""
        return (
            manifest.classes == self._classes
            and find_model_inputs(self.policy, manifest) == self._model_inputs
        )

    def decide_example(
        self, inputs: Mapping[str, object], row: Float64Array, batch: PredictionBatch
    ) -> Decision:
        """Decide one example, given the model's `row`, (1, feature_count), and its prediction."""
        field_values = np.array([encode_fields(self.fields, inputs)], np.float64)
        return self.decisions[self.evaluate_rows(row, field_values, batch).item()]

    def evaluate_rows(
        self, rows: Float64Array, field_values: Float64Array, batch: PredictionBatch
    ) -> Int64Array:
        """Return each row's outcome. `batch` must have been computed with `probabilities`."""
        sources = self._check_sources(rows, field_values, batch)
        # Any other memory layout would compile the kernel again.
        rows, field_values, probabilities = (
            array if array.flags.carray else array.copy() for array in sources
        )
        return evaluate_batch(
            self._packed_tables, rows, field_values, probabilities, batch.predictions
        )

    def bind_buffers(
        self, row: Float64Array, field_values: Float64Array, batch: PredictionBatch
    ) -> Callable[[], int]:
        """Return a function that gives the outcome for the current contents of one-row buffers."""
        sources = self._check_sources(row, field_values, batch)
        buffers = np.empty(1, np.int64), np.empty(1, np.int64), np.empty(1)
        return bind_kernel(
            evaluate_row, pack_row_args((self._tables, sources, batch.predictions, *buffers))
        )

    def _check_sources(
        self, rows: Float64Array, field_values: Float64Array, batch: PredictionBatch
    ) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Return the kernels' sources. They check no bounds."""
        assert field_values.shape == (len(rows), len(self.fields))
        assert batch.probabilities.shape == (len(rows), len(self._classes))
        return rows, field_values, batch.probabilities
