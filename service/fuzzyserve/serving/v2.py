"""Runs one V2 inference request, from its body to the chunks of the response."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.json import encode

from fuzzyserve.codecs.v2.inputs import MATRIX_INPUT_NAME, TensorBatch, TensorInputSchema
from fuzzyserve.codecs.v2.messages import RequestMessage
from fuzzyserve.codecs.v2.outputs import OutputArrays, TensorOutputEncoder, parse_requested_outputs
from fuzzyserve.codecs.v2.policy_inputs import describe_field_tensors
from fuzzyserve.serving.policy import CompiledPolicy, PolicyRevision
from fuzzyserve.serving.predictor import ModelRevision, Predictor, RowScores
from ruleengine.core.features import count_terms
from ruleengine.core.manifest import Manifest
from ruleengine.core.predictions import NO_CLASS, ROW_ERROR_MESSAGES
from ruleengine.policy.fields import PolicyField
from ruleengine.utils.errors import RowError
from ruleengine.utils.typing import Float64Array

_SMALL_MODEL_MAX_TERMS = 20_000
_BYTES_PER_PREDICTION = 13


class ModelSignature(NamedTuple):
    input_schema: TensorInputSchema
    output_encoder: TensorOutputEncoder
    is_small_model: bool  # whether its categories are few enough to scan on the event loop
    policy: CompiledPolicy | None

    @property
    def fields(self) -> Sequence[PolicyField]:
        return self.policy.evaluator.fields if self.policy else ()

    def describe_inputs(self) -> list[dict[str, object]]:
        schema = self.input_schema
        return schema.describe_tensors() + describe_field_tensors(self.fields, schema.manifest)


_signature_cache: WeakKeyDictionary[Predictor, ModelSignature] = WeakKeyDictionary()


def get_signature(
    predictor: Predictor, manifest: Manifest, policy: PolicyRevision
) -> ModelSignature:
    signature = _signature_cache.get(predictor)
    compiled = policy.compile_for(manifest)
    if (
        signature is None
        or signature.input_schema.manifest is not manifest
        or signature.policy is not compiled
    ):
        is_small_model = sum(map(count_terms, manifest.features)) <= _SMALL_MODEL_MAX_TERMS
        decisions = compiled.evaluator.decisions if compiled else ()
        output_encoder = TensorOutputEncoder(manifest.classes, decisions)
        signature = ModelSignature(
            TensorInputSchema(manifest), output_encoder, is_small_model, compiled
        )
        _signature_cache[predictor] = signature
    return signature


class EncodedResponse(NamedTuple):
    chunks: Iterable[bytes]
    json_size: int | None = None  # if binary data follows
    total_size: int | None = None  # `None` for JSON that is encoded as it is sent


class InferenceTask:
    """Classifies all rows with one version and one policy, or fails as a whole."""

    def __init__(self, predictor: Predictor, message: RequestMessage, binary: memoryview) -> None:
        self._predictor = predictor
        self._request_id = message.id
        self._policy = predictor.policy
        signature = get_signature(predictor, predictor.model.manifest, self._policy)
        self._requested_outputs = parse_requested_outputs(
            message, signature.output_encoder.output_names
        )
        self._binary_output_names = [
            name for name, is_binary in self._requested_outputs if is_binary
        ]
        self._rows = TensorBatch(signature.input_schema, message.inputs, binary, signature.fields)
        self._imputed_names: set[str] = set()
        self.row_count = self._rows.row_count
        self.can_run_inline = self.row_count == 1 and signature.is_small_model
        self.has_binary_output = bool(self._binary_output_names)

    def predict_single_row(self) -> EncodedResponse:
        """Run on the event loop, if `can_run_inline`."""
        encode_row = partial(self._encode_rows, slice(0, 1))
        values, imputed_names, model_revision = self._predictor.predict_row(
            encode_row, encode(self._request_id), self._policy
        )
        self._imputed_names.update(imputed_names)
        if self.has_binary_output:
            arrays = OutputArrays._make(np.array([value]) for value in values)
            return self._encode_response(arrays, model_revision)
        outputs = self._get_output_encoder().build_single_row_tensors(
            self._requested_outputs, values
        )
        body = encode(self._build_response_metadata(model_revision) | {"outputs": outputs})
        return EncodedResponse((body,), None, len(body))

    def estimate_memory_bytes(self) -> int:
        """Estimate the memory that the task needs in addition to the request body."""
        return self._rows.estimate_memory_bytes() + _BYTES_PER_PREDICTION * self.row_count

    def iter_steps(self) -> Iterator[EncodedResponse | None]:
        """Run in a worker thread. The last step yields the response.

        The read lock is released between steps, so an update waits for at most one.
        """
        row_ranges = self._split_row_ranges()
        for row_range in row_ranges:
            self._validate_rows(row_range)
            yield None
        arrays = OutputArrays.allocate(self.row_count)
        revisions = []
        for row_range in row_ranges:
            revisions.append(self._predict_chunk(row_range, arrays))
            yield None
        yield self._encode_response(arrays, min(revisions, default=self._predictor.model_revision))

    def score_rows(self) -> RowScores:
        """Classify all rows without counting them, for a rollout's comparison."""
        chunks = [
            self._predictor.score_rows(partial(self._encode_rows, row_range))
            for row_range in self._split_row_ranges()
        ]
        return chunks[-1]._replace(
            class_indices=np.concatenate([chunk.class_indices for chunk in chunks]),
            outcomes=np.concatenate([chunk.outcomes for chunk in chunks]),
        )

    def _split_row_ranges(self) -> list[slice]:
        chunk_size = self._predictor.get_max_chunk_lines(explain=False)
        return [
            slice(start, min(start + chunk_size, self.row_count))
            for start in range(0, self.row_count, chunk_size)
        ]

    def _validate_rows(self, row_range: slice) -> None:
        """Reject an invalid row before any prediction is counted or logged."""
        model = self._predictor.model
        with self._predictor.model_lock.acquire_read():
            rows, _ = self._encode_rows(row_range, model.manifest)
            if (is_finite := np.isfinite(rows)).all():
                return
            candidate_rows = np.flatnonzero(np.isinf(rows).any(axis=1) | ~is_finite.any(axis=1))
            class_indices = model.classify_rows(
                rows[candidate_rows], use_threads=False
            ).predictions["class_index"]
        if (is_invalid := class_indices < NO_CLASS).any():
            first_invalid = is_invalid.argmax()
            raise RowError(
                row_range.start + int(candidate_rows[first_invalid]),
                ROW_ERROR_MESSAGES[class_indices[first_invalid]],
                MATRIX_INPUT_NAME,
            )

    def _predict_chunk(self, row_range: slice, arrays: OutputArrays) -> ModelRevision:
        batch, outcomes, imputed_names, model_revision = self._predictor.predict_rows(
            partial(self._encode_rows, row_range),
            partial(self._encode_identifiers, row_range),
            self._policy,
            later_row_count=self.row_count - row_range.stop,
        )
        self._imputed_names.update(imputed_names)
        arrays.class_indices[row_range] = batch.predictions["class_index"]
        arrays.confidences[row_range] = batch.get_confidences()
        arrays.is_covered[row_range] = batch.predictions["covered"]
        if len(outcomes):
            arrays.outcomes[row_range] = outcomes
        return model_revision

    def _encode_response(
        self, arrays: OutputArrays, model_revision: ModelRevision
    ) -> EncodedResponse:
        encoder = self._get_output_encoder()
        binary_names = self._binary_output_names
        metadata = self._build_response_metadata(model_revision)
        iter_json = partial(encoder.iter_json_chunks, metadata, self._requested_outputs, arrays)
        if not binary_names:
            return EncodedResponse(iter_json())
        json_chunks: Iterable[bytes]
        if len(binary_names) == len(self._requested_outputs):
            json_chunks = [b"".join(iter_json())]
            json_size = sum(map(len, json_chunks))
        else:  # encoded twice, as a header needs its size and it may be too large to buffer
            json_chunks = iter_json()
            json_size = sum(map(len, iter_json()))
        binary_size = sum(encoder.compute_binary_size(name, arrays) for name in binary_names)
        binary_chunks = [encoder.iter_binary_chunks(name, arrays) for name in binary_names]
        chunks = chain(json_chunks, *binary_chunks)
        return EncodedResponse(chunks, json_size, json_size + binary_size)

    def _encode_rows(
        self, row_range: slice, manifest: Manifest
    ) -> tuple[Float64Array, Float64Array]:
        """Return the rows, and the values of the fields that the policy reads."""
        signature = get_signature(self._predictor, manifest, self._policy)
        rows = self._rows.encode_rows(signature.input_schema, row_range)
        return rows, self._rows.encode_fields(signature.fields, manifest, row_range)

    def _encode_identifiers(self, row_range: slice) -> dict[int, bytes]:
        """Return the decision log's ids: the request's id, with the row index if it has several."""
        if self.row_count == 1:
            return {0: encode(self._request_id)}
        return {
            row_index - row_range.start: encode((self._request_id, row_index))
            for row_index in range(row_range.start, row_range.stop)
        }

    def _get_output_encoder(self) -> TensorOutputEncoder:
        """Classes are only ever appended, so the latest encoder covers every class index."""
        return get_signature(
            self._predictor, self._predictor.model.manifest, self._policy
        ).output_encoder

    def _build_response_metadata(self, model_revision: ModelRevision) -> dict[str, Any]:
        parameters: dict[str, int | str] = {"revision": model_revision.revision}
        parameters |= self._policy.get_response_fields()
        if self._predictor.is_original:
            parameters["original"] = True
        if self._imputed_names:  # the protocol allows no list here
            parameters["imputed"] = ",".join(sorted(self._imputed_names))
        metadata = {
            "model_name": model_revision.model,
            "model_version": str(model_revision.version),
            "parameters": parameters,
        }
        return metadata if self._request_id is None else metadata | {"id": self._request_id}
