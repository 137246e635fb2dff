"""Merges the responses of the `alongside` models into those of the primary model."""

from collections.abc import Sequence

from msgspec.json import encode

from fuzzyserve.errors import make_error_body
from fuzzyserve.serving.policy import PolicyRevision
from fuzzyserve.serving.predictor import ERROR_LINE_PREFIX, ExplainOptions, Predictor, ResponseChunk
from ruleengine.utils.errors import InputError


def _encode_key_prefixes(names: Sequence[str]) -> list[bytes]:
    """Return the JSON text that precedes each model's response."""
    return [
        (b"," if index else b',"alongside":{') + encode(name) + b":"
        for index, name in enumerate(names)
    ]


def merge_alongside_responses(
    primary: bytes, names: Sequence[str], responses: Sequence[bytes]
) -> bytes:
    """Add the named models' responses to the JSON object `primary`."""
    members = map(bytes.__add__, _encode_key_prefixes(names), responses, strict=True)
    return b"".join([primary[:-1], *members, b"}}"])


class MultiModelPredictor:
    """The primary model comes first. An example that it rejects gets only that error.

    It keeps the policies that it starts with, so that one batch never mixes two revisions.
    """

    def __init__(
        self, predictors: Sequence[Predictor], policies: Sequence[PolicyRevision] = ()
    ) -> None:
        self.predictors = predictors
        self.policies = policies or [predictor.policy for predictor in predictors]
        self.alongside_names = [predictor.model_revision.model for predictor in predictors[1:]]

    def predict_json(self, body: bytes, explain: ExplainOptions | None) -> bytes:
        primary = self.predictors[0].predict_json(body, explain, policy=self.policies[0])
        if not self.alongside_names:
            return primary
        alongside_responses = []
        for predictor, policy in zip(self.predictors[1:], self.policies[1:], strict=True):
            try:
                alongside_responses.append(
                    predictor.predict_json(body, explain, include_id=False, policy=policy)
                )
            except InputError as error:
                alongside_responses.append(encode(make_error_body(error, error.field)))
        return merge_alongside_responses(primary, self.alongside_names, alongside_responses)

    def predict_lines(
        self, text: bytes, first_line: int, line_count: int, explain: ExplainOptions | None
    ) -> ResponseChunk:
        return self.merge_responses(
            [
                predictor.predict_lines(
                    text,
                    first_line,
                    line_count,
                    explain,
                    include_ids=index == 0,
                    policy=self.policies[index],
                )
                for index, predictor in enumerate(self.predictors)
            ]
        )

    def merge_responses(self, responses: Sequence[ResponseChunk]) -> ResponseChunk:
        """Merge, line by line, each model's responses to the same input lines."""
        if len(responses) == 1:
            return responses[0]
        # Slice assignment fills one column at a time, as a loop over lines would dominate the cost.
        primary_lines = bytes(responses[0].text).split(b"}\n")[:-1]
        line_template = [b""]
        for prefix in _encode_key_prefixes(self.alongside_names):
            line_template += [prefix, b""]
        line_template.append(b"}}\n")
        stride = len(line_template)
        fragments = line_template * len(primary_lines)
        fragments[::stride] = primary_lines
        for model_index, response in enumerate(responses[1:], 1):
            fragments[2 * model_index :: stride] = bytes(response.text).split(b"\n")[:-1]
        if responses[0].error_count:
            error_suffix = [b"}\n"] + [b""] * (stride - 2)
            for line, text in enumerate(primary_lines):
                if text.startswith(ERROR_LINE_PREFIX):
                    fragments[line * stride + 1 : (line + 1) * stride] = error_suffix
        error_counts = tuple(response.error_count for response in responses[1:])
        return responses[0]._replace(text=b"".join(fragments), alongside_error_counts=error_counts)
