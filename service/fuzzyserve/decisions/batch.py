"""Records the decisions of a batch. Each line gets the response that `/classify` would give it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

from fuzzyserve.decisions.recorder import DecisionRecorder
from fuzzyserve.decisions.recording import DecisionResult, classify_for_recording
from fuzzyserve.errors import StorageFullError
from fuzzyserve.serving.multi_model import MultiModelPredictor
from fuzzyserve.serving.predictor import ExplainOptions, Predictor, ResponseChunk, encode_error_line
from fuzzyserve.serving.replica import Replica
from ruleengine.utils.errors import InputError, release_frames

if TYPE_CHECKING:
    from ruleengine.io.csv_stream import CsvRowBatch


class RecordingPredictor(MultiModelPredictor):
    """Its calls block until their chunk is stored."""

    def __init__(
        self, recorder: DecisionRecorder, replica: Replica, alongside: Sequence[Predictor]
    ) -> None:
        super().__init__([replica.served_predictor, *alongside])
        self._recorder = recorder
        self._replica = replica

    def predict_lines(
        self, text: bytes, first_line: int, line_count: int, explain: ExplainOptions | None
    ) -> ResponseChunk:
        lines = enumerate(text.split(b"\n"), first_line)
        return self._record_examples(
            {number: line for number, line in lines if line.strip()}, explain
        )

    def predict_csv_rows(self, rows: CsvRowBatch, explain: ExplainOptions | None) -> ResponseChunk:
        identifiers = rows.identifiers or [None] * len(rows.line_numbers)
        examples = zip(rows.line_numbers, identifiers, rows.get_example_features(), strict=True)
        return self._record_examples(
            {
                number: rows.errors.get(index)
                or msgspec.json.encode({"id": identifier, "features": features})
                for index, (number, identifier, features) in enumerate(examples)
            },
            explain,
        )

    def _record_examples(
        self, examples: Mapping[int, bytes | InputError], explain: ExplainOptions | None
    ) -> ResponseChunk:
        """`examples` has each line's JSON or its error, by line number."""
        results: dict[int, DecisionResult] = dict(examples)
        decisions = {}
        for number, example in examples.items():
            try:
                if isinstance(example, bytes):
                    decisions[number] = classify_for_recording(
                        self._replica,
                        self.predictors[1:],
                        example,
                        explain or ExplainOptions(),
                        self.policies,
                    )
            except InputError as error:
                results[number] = release_frames(error)
        stored = self._recorder.store_decisions(self._replica.keys.name, list(decisions.values()))
        results.update(zip(decisions, stored, strict=True))
        if full_error := next(
            (item for item in stored if isinstance(item, StorageFullError)), None
        ):
            raise full_error
        text = b"".join(
            result + b"\n" if isinstance(result, bytes) else encode_error_line(number, result)
            for number, result in results.items()
        )
        error_count = sum(not isinstance(result, bytes) for result in results.values())
        return ResponseChunk(text, len(results), error_count)
