"""Binds the decoder and a policy to a predictor's buffers for a single example."""

import numpy as np

from fuzzyserve.codecs.json import ExampleDecoder
from fuzzyserve.serving.policy import CompiledPolicy
from fuzzyserve.serving.response_codecs import CodecCache
from fuzzyserve.telemetry.counters import PredictionCounters


class RowBinding:
    """Valid until the manifest changes. Its user needs exclusive access to the buffers."""

    def __init__(
        self,
        decoder: ExampleDecoder,
        codecs: CodecCache,
        policy: CompiledPolicy | None,
        counters: PredictionCounters,
    ) -> None:
        self.policy = policy
        self.field_buffer = np.zeros((1, len(policy.evaluator.fields) if policy else 0))
        self.decode_example = decoder.bind_row_buffer(
            codecs.row_buffer, policy.field_decoder if policy else None, self.field_buffer
        )
        if policy:
            self.decision_counts = policy.get_decision_counts(counters)
            self.evaluate_policy = policy.evaluator.bind_buffers(
                codecs.row_buffer, self.field_buffer, codecs.prediction_buffer
            )
