"""Classifies requests with one version of a model, and encodes the responses."""

import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from msgspec.json import encode

from fuzzyserve.codecs.json import DecodedLines, ExampleDecoder
from fuzzyserve.codecs.kernels.decode import (
    LINE_BLANK,
    LINE_PARSED,
    LINE_UNPARSED,
    SPAN_END,
    SPAN_START,
    SPAN_STATE,
)
from fuzzyserve.concurrency import ReadWriteLock
from fuzzyserve.errors import ServiceError, make_error_body
from fuzzyserve.serving.classified_rows import ClassifiedRows, classify_and_decide
from fuzzyserve.serving.counterfactuals import CounterfactualCache
from fuzzyserve.serving.explained_lines import encode_explained_lines
from fuzzyserve.serving.policy import CompiledPolicy, PolicyRevision
from fuzzyserve.serving.prediction_telemetry import CONSOLE_ID, PredictionTelemetry
from fuzzyserve.serving.response_codecs import CodecCache, prepend_id
from fuzzyserve.serving.row_binding import RowBinding
from fuzzyserve.telemetry.counters import (
    BY_SCAN_FLAG,
    IMPUTED_FLAG,
    NOVEL_FLAG,
    PredictionCounters,
)
from fuzzyserve.telemetry.logging import DecisionLog
from ruleengine.core.changes import Change
from ruleengine.core.features import Feature, get_example_inputs
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import ExplanationEncoder, OnlineModel
from ruleengine.core.predictions import ALL_MISSING, NO_CLASS, ROW_ERROR_MESSAGES, PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.core.scalars import Scalar
from ruleengine.policy.spec import Policy
from ruleengine.preprocessing.category_eviction import remap_evicted_categories
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import Float64Array, Int64Array

ERROR_LINE_PREFIX = b'{"line":'

_EXPLAIN_COST_FACTOR = 8


class ModelRevision(NamedTuple):
    """Identifies the model state that made a prediction."""

    model: str
    version: int
    revision: int


class ExplainOptions(NamedTuple):
    """How to explain predictions. `None` in its place means no explanation."""

    redact: bool = False  # for a caller without a token
    reason_count: int = DEFAULT_REASON_COUNT
    # Only `predict_json` reads these.
    explanation: bool = True
    counterfactual: bool = False


class RowPrediction(NamedTuple):
    values: tuple[int, float, bool, int]  # the class index, confidence, coverage and outcome
    imputed_names: list[str]
    model_revision: ModelRevision


# Returns the rows for a manifest, and the values of the fields that the policy reads.
type RowEncoder = Callable[[Manifest], tuple[Float64Array, Float64Array]]


class ResponseChunk(NamedTuple):
    """The NDJSON response to a chunk of input lines."""

    text: bytes | memoryview
    row_count: int
    error_count: int
    alongside_error_counts: tuple[int, ...] = ()  # for each `alongside` model


class RowScores(NamedTuple):
    """Predictions that were neither counted nor logged, one for each non-blank line or row."""

    classes: tuple[Scalar, ...]
    class_indices: Int64Array  # NO_CLASS for no class, and less than that for an invalid row
    decisions: list[Scalar | None] | None  # for each outcome; `None` without a policy
    outcomes: Int64Array  # empty without a policy, and meaningless for an invalid row


def make_example_request(manifest: Manifest) -> dict[str, Any]:
    """Return a request body that the model accepts."""
    return {"features": get_example_inputs(manifest.features)}


def encode_error_line(line: int, error: InputError | ServiceError) -> bytes:
    return encode({"line": line, **make_error_body(error, error.field)}) + b"\n"


class Predictor:
    """Thread-safe. Other code must read `model` within `model_lock.acquire_read()`."""

    def __init__(
        self, model: OnlineModel, model_revision: ModelRevision, is_original: bool = False
    ) -> None:
        self.model = model
        self.is_original = is_original  # whether it stands in for a live model that does worse
        self.model_lock = ReadWriteLock()
        # Single rows run on the event loop, which must never wait for a batch in `model_lock`.
        self._single_row_lock = threading.Lock()
        self._decoder = ExampleDecoder(model.manifest)
        self._counterfactuals = CounterfactualCache(model)
        self._bind_codecs(CodecCache(model.manifest), model_revision)
        self.policy = PolicyRevision(None, 0)
        self.set_telemetry(PredictionCounters(), None)
        self.warm_up()

    def set_policy(self, policy: Policy | None, revision: int) -> None:
        """Atomically replace the policy. `None` removes it. A running batch keeps its own."""
        policy_revision = PolicyRevision(policy, revision)
        policy_revision.compile_for(self.model.manifest)  # slow, so not within the lock
        with self._single_row_lock:
            self._row_binding = self._bind_row(policy_revision)
            self.policy = policy_revision

    def set_telemetry(self, counters: PredictionCounters, decision_log: DecisionLog | None) -> None:
        """Count and log from now on. The drift counts are those of this predictor's version."""
        telemetry = PredictionTelemetry(
            self.model, self.model_revision.version, counters, decision_log
        )
        with self._single_row_lock:
            self.counters = counters
            self._bind_manifest(telemetry)

    def _bind_manifest(self, telemetry: PredictionTelemetry) -> None:
        telemetry.bind_manifest(self._codecs)
        self._telemetry = telemetry
        self._row_binding = self._bind_row(self.policy)

    def _bind_row(self, policy: PolicyRevision) -> RowBinding:
        compiled = policy.compile_for(self.model.manifest)
        return RowBinding(self._decoder, self._codecs, compiled, self.counters)

    def _select_row_binding(self, policy: PolicyRevision) -> RowBinding:
        return self._row_binding if policy is self.policy else self._bind_row(policy)

    def get_size_stats(self) -> dict[str, int]:
        with self._single_row_lock:
            return self.model.get_size_stats()

    def _bind_codecs(self, codecs: CodecCache, model_revision: ModelRevision) -> None:
        self._codecs = codecs
        self.model_revision = model_revision
        self._classify_buffer = self.model.bind_buffers(codecs.row_buffer, codecs.prediction_buffer)
        self._counterfactuals.invalidate_binding()
        fields = model_revision._asdict() | ({"original": True} if self.is_original else {})
        self._response_suffix = b"," + encode(fields)[1:-1]
        self._encode_explanation: ExplanationEncoder | None = None  # bound on first use

    def warm_up(self) -> None:
        """Compile the kernels that this model needs, so that no request waits for them."""
        body = encode(make_example_request(self.model.manifest))
        for explain in (None, ExplainOptions()):
            self.predict_lines(body, 1, 1, explain, policy=PolicyRevision(None, 0))

    def get_max_chunk_lines(self, explain: bool) -> int:
        """Return the size of a batch's chunks. An update waits for the chunks in progress."""
        cost = _EXPLAIN_COST_FACTOR if explain or self._telemetry.decision_log else 1
        return 1 + self._codecs.max_chunk_lines // cost

    def prepare_change(self, change: Change) -> Callable[[int], None]:
        """Prepare `change` without blocking readers. The result applies it as a given revision."""
        apply_change = self.model.prepare_change(change)
        manifest = change.manifest
        codecs = CodecCache(manifest) if manifest else self._codecs
        update_decoder = self._decoder.prepare_update(manifest) if manifest else None
        if manifest:
            self.policy.compile_for(manifest)  # fills its cache outside the locks

        def apply_as_revision(revision: int) -> None:
            with self.model_lock.acquire_write(), self._single_row_lock:
                apply_change()
                self._bind_codecs(codecs, self.model_revision._replace(revision=revision))
                if update_decoder:
                    update_decoder()
                    self._bind_manifest(self._telemetry)

        return apply_as_revision

    def predict_json(
        self,
        body: bytes,
        explain: ExplainOptions | None,
        include_id: bool = True,
        policy: PolicyRevision | None = None,
    ) -> bytes:
        """`policy` is the current one by default."""
        with self._single_row_lock:
            codecs = self._codecs
            binding = self._select_row_binding(policy) if policy else self._row_binding
            if explain and explain.counterfactual:  # may raise, so before anything is counted
                self._counterfactuals.prepare_finder(binding.policy)
            identifier = binding.decode_example(body)
            batch = codecs.prediction_buffer
            class_index, is_covered, is_novel, is_imputed, outcome = self._predict_buffered_row(
                identifier, binding
            )
            response = codecs.encode_buffered_prefix(class_index, is_covered)
            if binding.policy:
                response += binding.policy.response_fragments[outcome]
            response += self._response_suffix
            if is_novel or is_imputed:
                response += codecs.encode_buffered_input_flags(is_novel, is_imputed)
            if explain and explain.explanation:
                self._encode_explanation = self._encode_explanation or self.model.bind_explanation(
                    codecs.row_buffer, batch
                )
                explanation = self._encode_explanation(explain.redact, explain.reason_count)
                response = b"%b,%b" % (response, explanation[1:-2])
            if explain and explain.counterfactual:
                counterfactual = self._counterfactuals.find_counterfactual(
                    body, codecs.row_buffer, binding.field_buffer, explain.redact
                )
                response += b',"counterfactual":' + encode(counterfactual)
            response += b"}"
        return prepend_id(identifier, response) if identifier and include_id else response

    def predict_row(
        self, encode_rows: RowEncoder, identifier: bytes, policy: PolicyRevision
    ) -> RowPrediction:
        with self._single_row_lock:
            codecs = self._codecs
            binding = self._select_row_binding(policy)
            codecs.row_buffer[:], binding.field_buffer[:] = encode_rows(self.model.manifest)
            class_index, is_covered, _, is_imputed, outcome = self._predict_buffered_row(
                identifier, binding
            )
            imputed_names = (
                codecs.formatter.get_imputed_names(codecs.row_buffer[0]) if is_imputed else []
            )
            probabilities = codecs.prediction_buffer.probabilities
            confidence = probabilities.item(class_index) if class_index >= 0 else 0.0
            values = class_index, confidence, is_covered, outcome
            return RowPrediction(values, imputed_names, self.model_revision)

    def _predict_buffered_row(
        self, identifier: bytes, binding: RowBinding
    ) -> tuple[int, bool, bool, bool, int]:
        """Classify, decide, log and count `row_buffer`.

        Return (class_index, covered, novel, imputed, outcome). Without a policy, `outcome` is 0.
        """
        batch = self._codecs.prediction_buffer
        self._classify_buffer()
        class_index, _, is_covered, is_novel, by_scan, is_imputed = self._codecs.read_prediction()
        if class_index < NO_CLASS:
            raise InputError(ROW_ERROR_MESSAGES[class_index], "features")
        policy = binding.policy
        outcome = binding.evaluate_policy() if policy else 0
        telemetry = self._telemetry
        if telemetry.decision_log:
            classified = ClassifiedRows(self._codecs.row_buffer, batch, policy, np.array([outcome]))
            telemetry.log_decisions({0: identifier}, classified, self.model_revision)
        flags = (
            is_covered + NOVEL_FLAG * is_novel + BY_SCAN_FLAG * by_scan + IMPUTED_FLAG * is_imputed
        )
        telemetry.class_counters[class_index][flags] += 1
        drift_counter = telemetry.drift_counter
        if drift_counter and identifier != CONSOLE_ID and telemetry.count_row_values():
            drift_counter.check_open_block()
        if policy:
            binding.decision_counts[outcome][0] += 1
        return class_index, is_covered, is_novel, is_imputed, outcome

    def predict_lines(
        self,
        text: bytes,
        first_line: int,
        line_count: int,
        explain: ExplainOptions | None,
        include_ids: bool = True,
        policy: PolicyRevision | None = None,
    ) -> ResponseChunk:
        """`policy` is the current one by default."""
        start_time = monotonic()
        line_numbers = range(first_line, first_line + line_count)
        with self.model_lock.acquire_read():
            compiled = (policy or self.policy).compile_for(self.model.manifest)
            field_decoder = compiled.field_decoder if compiled else None
            lines = self._decoder.decode_lines(text, line_count, field_decoder)
            return self._predict_and_encode(
                lines, line_numbers, explain, include_ids, compiled, start_time
            )

    def predict_decoded_lines(
        self,
        lines: DecodedLines,
        features: Sequence[Feature],
        line_numbers: Sequence[int],
        explain: ExplainOptions | None,
        include_ids: bool,
        policy: PolicyRevision,
    ) -> ResponseChunk:
        """`lines` were encoded for `policy` and `features`, which the model may have updated since.

        `line_numbers` has each line's number in the upload, for its error.
        """
        start_time = monotonic()
        with self.model_lock.acquire_read():
            manifest = self.model.manifest
            remap_evicted_categories(lines.rows, features, manifest.features)
            if features is not manifest.features:  # the policy must read the fields as before
                manifest = manifest.model_copy(update={"features": features})
            compiled = policy.compile_for(manifest)
            return self._predict_and_encode(
                lines, line_numbers, explain, include_ids, compiled, start_time
            )

    def _predict_and_encode(
        self,
        lines: DecodedLines,
        line_numbers: Sequence[int],
        explain: ExplainOptions | None,
        include_ids: bool,
        policy: CompiledPolicy | None,
        start_time: float,
    ) -> ResponseChunk:
        classified = classify_and_decide(self.model, lines.rows, lines.field_values, policy)
        class_indices = classified.batch.predictions["class_index"]
        states = lines.spans[:, SPAN_STATE]
        for line in np.flatnonzero((class_indices < NO_CLASS) & (states == LINE_PARSED)).tolist():
            lines.errors.setdefault(
                line, InputError(ROW_ERROR_MESSAGES[class_indices[line]], "features")
            )
        for line, error in lines.errors.items():
            lines.set_span(line, LINE_UNPARSED, encode_error_line(line_numbers[line], error))
        is_valid = states == LINE_PARSED
        if self._telemetry.decision_log:
            identifiers = lines.get_identifiers(is_valid)
            self._telemetry.log_decisions(identifiers, classified, self.model_revision)
        self._telemetry.count_rows(classified, is_valid, start_time)
        if not include_ids:
            lines.spans[is_valid, SPAN_END] = lines.spans[is_valid, SPAN_START]
        if explain:
            explanations = self.model.encode_explanations(
                lines.rows, classified.batch, explain.redact, explain.reason_count
            )
            response = encode_explained_lines(self._codecs, lines, classified, explanations)
        else:
            response = self._codecs.encode_lines(lines, classified)
        row_count = int(np.count_nonzero(states != LINE_BLANK))
        return ResponseChunk(response, row_count, len(lines.errors))

    def predict_rows(
        self,
        encode_rows: RowEncoder,
        encode_identifiers: Callable[[], dict[int, bytes]],
        policy: PolicyRevision,
        later_row_count: int = 0,
    ) -> tuple[PredictionBatch, Int64Array, list[str], ModelRevision]:
        """Classify rows that the caller has validated, and that `later_row_count` more will follow.

        Also return the policy's outcomes, and the names of all imputed features.
        """
        with self.model_lock.acquire_read():
            compiled = policy.compile_for(self.model.manifest)
            classified = classify_and_decide(
                self.model, *encode_rows(self.model.manifest), compiled
            )
            rows, batch, _, outcomes = classified
            if self._telemetry.decision_log:
                self._telemetry.log_decisions(encode_identifiers(), classified, self.model_revision)
            is_valid = np.ones(len(rows), np.bool_)
            self._telemetry.count_rows(classified, is_valid, monotonic(), later_row_count)
            formatter = self._codecs.formatter
            imputed_mask = formatter.find_imputed(rows[batch.predictions["imputed"]]).any(axis=0)
            imputed_names = formatter.select_feature_names(imputed_mask.tolist())
            return batch, outcomes, imputed_names, self.model_revision

    def score_lines(self, text: bytes, line_count: int) -> RowScores:
        """Classify and decide JSON lines with the current policy, without counting or logging."""
        with self.model_lock.acquire_read():
            compiled = self.policy.compile_for(self.model.manifest)
            field_decoder = compiled.field_decoder if compiled else None
            lines = self._decoder.decode_lines(text, line_count, field_decoder)
            scores = self._compute_scores(lines.rows, lines.field_values, compiled)
        scores.class_indices[list(lines.errors)] = ALL_MISSING
        is_row = lines.spans[:, SPAN_STATE] != LINE_BLANK
        return scores._replace(
            class_indices=scores.class_indices[is_row],
            outcomes=scores.outcomes[is_row] if compiled else scores.outcomes,
        )

    def score_rows(self, encode_rows: RowEncoder) -> RowScores:
        """Like `score_lines`. `encode_rows` must encode the fields of the current policy."""
        with self.model_lock.acquire_read():
            compiled = self.policy.compile_for(self.model.manifest)
            return self._compute_scores(*encode_rows(self.model.manifest), compiled)

    def _compute_scores(
        self, rows: Float64Array, field_values: Float64Array, policy: CompiledPolicy | None
    ) -> RowScores:
        _, batch, _, outcomes = classify_and_decide(self.model, rows, field_values, policy)
        return RowScores(
            self.model.manifest.classes,
            batch.predictions["class_index"].astype(np.int64),
            [item.decision for item in policy.evaluator.decisions] if policy else None,
            outcomes,
        )
