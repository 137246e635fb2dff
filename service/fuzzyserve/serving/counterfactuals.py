"""Finds counterfactuals for a predictor, as its model learns and its policy is replaced."""

from functools import partial

from fuzzyserve.codecs.json import decode_json, extract_feature_values
from fuzzyserve.serving.policy import CompiledPolicy
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model
from ruleengine.counterfactuals.finder import Counterfactual, CounterfactualFinder
from ruleengine.utils.typing import Float64Array


class CounterfactualCache:
    """Prepares a finder on first use, so that neither an update nor a swap pays for it.

    Its user needs exclusive access, and must keep the model from changing meanwhile.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._finder: CounterfactualFinder | None = None
        self._is_bound = False

    def invalidate_binding(self) -> None:
        """Call this whenever the model changes."""
        self._is_bound = False

    def prepare_finder(self, policy: CompiledPolicy | None) -> None:
        """Raise `InputError` if the model is of a kind without counterfactuals."""
        evaluator = policy.evaluator if policy else None
        if not self._finder or not self._finder.is_valid_for(evaluator):
            self._finder = CounterfactualFinder(self._model, evaluator)
        elif not self._is_bound:
            self._finder.bind_model()
        self._is_bound = True

    def find_counterfactual(
        self, body: bytes, row: Float64Array, field_values: Float64Array, redact: bool
    ) -> Counterfactual | None:
        """`row` and `field_values` were decoded from `body`, for the policy of `prepare_finder`."""
        assert self._finder
        is_text = partial(_is_sent_as_text, self._model.manifest, body)
        return self._finder.find_counterfactual(row, field_values, is_text, redact)


def _is_sent_as_text(manifest: Manifest, body: bytes, feature_index: int) -> bool:
    values = extract_feature_values(manifest, decode_json(body, "the example"))
    return isinstance(values[feature_index], str)
