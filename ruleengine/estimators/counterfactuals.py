"""The estimators' interface to counterfactuals."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ruleengine.counterfactuals.finder import Counterfactual, CounterfactualFinder
from ruleengine.estimators.base import BaseClassifier
from ruleengine.estimators.prior import find_all_missing_rows
from ruleengine.policy.columns import encode_field_column
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.fields import make_absent_field_error
from ruleengine.policy.spec import check_policy, parse_policy
from ruleengine.preprocessing.containers import as_frame
from ruleengine.utils.typing import Float64Array


class CounterfactualClassifier(BaseClassifier):
    """The base of the estimators whose models can be additive."""

    def find_counterfactuals(
        self, X: Any, policy: Mapping[str, Any] | None = None
    ) -> list[Counterfactual | None]:
        """Return each row's counterfactual or `None`, as `POST /classify?counterfactual=true` does.

        A counterfactual is the smallest change to at most three features that changes the decision
        of `policy`, a JSON document as a dictionary, or without one the class. A model that is not
        additive raises `InputError`.
        """
        rows, batch = self._classify_with_errors(X)
        empty_rows = set(find_all_missing_rows(batch).tolist())
        self._resolve_row_errors(batch)
        evaluator, field_values = None, np.empty((len(rows), 0))
        if policy is not None:
            parsed_policy = parse_policy(json.dumps(dict(policy)).encode())
            check_policy(parsed_policy, self.model_.manifest)
            evaluator = PolicyEvaluator(parsed_policy, self.model_.manifest)
            field_values = self._encode_fields(X, evaluator)
        finder = CounterfactualFinder(self.model_, evaluator)
        return [
            None if index in empty_rows else finder.find_counterfactual(row, field_values[index])
            for index, row in enumerate(rows)
        ]

    def _encode_fields(self, X: Any, evaluator: PolicyEvaluator) -> Float64Array:
        manifest = self.model_.manifest
        field_names = [field.name for field in evaluator.fields]
        frame = as_frame(X, list(dict.fromkeys([*manifest.required_names, *field_names])))
        names = list(frame.names or manifest.input_names)
        field_values = np.empty((frame.row_count, len(field_names)))
        for index, field in enumerate(evaluator.fields):
            if field.name not in names:
                raise make_absent_field_error(field.name)
            column = frame.columns[names.index(field.name)]
            field_values[:, index], errors = encode_field_column(field, column, is_typed=False)
            for _, error in errors:
                raise error
        return field_values
