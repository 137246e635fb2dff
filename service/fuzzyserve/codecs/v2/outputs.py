"""Encodes predictions as the output tensors `class`, `confidence` and `covered`.

A policy adds `decision` and `decided_by`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.json import encode

from fuzzyserve.codecs.v2.datatypes import NUMPY_DTYPES, infer_datatype
from fuzzyserve.codecs.v2.indexed_values import CHUNK_BYTES, IndexedValueEncoder
from fuzzyserve.codecs.v2.messages import DEFAULT_PARAMETERS, RequestMessage
from ruleengine.core.scalars import Scalar, format_scalar
from ruleengine.policy.evaluator import Decision
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array

CLASS_OUTPUT, CONFIDENCE_OUTPUT, COVERED_OUTPUT = MODEL_OUTPUT_NAMES = (
    "class",
    "confidence",
    "covered",
)

_ARRAY_INDEX_BY_OUTPUT = {
    name: index for index, name in enumerate(MODEL_OUTPUT_NAMES)
} | dict.fromkeys(Decision._fields, len(MODEL_OUTPUT_NAMES))
_JSON_VALUES_PER_CHUNK = 1 << 12

# The name of each requested output, and whether to encode it as binary data.
type OutputSelection = Sequence[tuple[str, bool]]


class OutputArrays(NamedTuple):
    """The values of the outputs, in the order of `MODEL_OUTPUT_NAMES`, and then the outcomes."""

    class_indices: AnyArray  # (row_count,)
    confidences: Float64Array  # (row_count,)
    is_covered: BoolArray  # (row_count,)
    outcomes: AnyArray  # (row_count,); indices into the policy's decisions, if there is one

    def get_output(self, name: str) -> AnyArray:
        return self[_ARRAY_INDEX_BY_OUTPUT[name]]

    @classmethod
    def allocate(cls, row_count: int) -> OutputArrays:
        return cls(
            np.empty(row_count, np.int16),
            np.empty(row_count),
            np.empty(row_count, np.bool_),
            np.empty(row_count, np.int16),
        )


class TensorOutputEncoder:
    """Encodes the output tensors of a model with the given classes, and its policy's decisions."""

    def __init__(self, classes: Sequence[Scalar], decisions: Sequence[Decision] = ()) -> None:
        datatype = infer_datatype(classes)
        if datatype == "BYTES":
            names = [format_scalar(value) for value in classes]
            if len(set(names)) < len(names):  # JSON distinguishes classes such as 1 and "1"
                names = [encode(value).decode() for value in classes]
            classes = names
        self._no_class_sentinel = _select_no_class_sentinel(datatype, classes)
        # `NO_CLASS` is the index -1.
        self._indexed = {
            CLASS_OUTPUT: IndexedValueEncoder(datatype, classes, self._no_class_sentinel)
        }
        for name, values in zip(Decision._fields, zip(*decisions, strict=True), strict=False):
            texts = ["" if value is None else format_scalar(value) for value in values]
            self._indexed[name] = IndexedValueEncoder("BYTES", texts, "")
        self.output_names = (*MODEL_OUTPUT_NAMES, *(Decision._fields if decisions else ()))
        self._datatypes = {CONFIDENCE_OUTPUT: "FP64", COVERED_OUTPUT: "BOOL"} | {
            name: encoder.datatype for name, encoder in self._indexed.items()
        }

    def describe_tensors(self) -> list[dict[str, Any]]:
        tensors = [self._describe_tensor(name, -1) for name in self.output_names]
        tensors[0]["parameters"] = {"no_class": self._no_class_sentinel}
        return tensors

    def _describe_tensor(self, name: str, row_count: int) -> dict[str, Any]:
        return {"name": name, "datatype": self._datatypes[name], "shape": [row_count]}

    def build_single_row_tensors(
        self, selection: OutputSelection, values: Sequence[Any]
    ) -> list[Any]:
        """Return the JSON tensors of one prediction, whose `values` are as in `OutputArrays`."""
        tensors = []
        for name, _ in selection:
            value = values[_ARRAY_INDEX_BY_OUTPUT[name]]
            data = (self._indexed[name].values[value] if name in self._indexed else value,)
            tensors.append(
                {"name": name, "datatype": self._datatypes[name], "shape": (1,), "data": data}
            )
        return tensors

    def iter_json_chunks(
        self, metadata: dict[str, Any], selection: OutputSelection, arrays: OutputArrays
    ) -> Iterator[bytes]:
        """Yield the response JSON in chunks of bounded size: `metadata`, then "outputs"."""
        yield encode(metadata)[:-1] + b',"outputs":['
        for output_index, (name, is_binary) in enumerate(selection):
            values = arrays.get_output(name)
            separator = b"," if output_index > 0 else b""
            prefix = separator + encode(self._describe_tensor(name, len(values)))[:-1]
            if is_binary:
                size = self.compute_binary_size(name, arrays)
                yield b'%b,"parameters":{"binary_data_size":%d}}' % (prefix, size)
                continue
            yield prefix + b',"data":['
            encoder = self._indexed.get(name)
            chunk_size = min(
                _JSON_VALUES_PER_CHUNK, encoder.values_per_chunk if encoder else CHUNK_BYTES
            )
            for start in range(0, len(values), chunk_size):
                chunk = values[start : start + chunk_size]
                if encoder:
                    elements = encoder.encode_json_elements(chunk)
                else:
                    elements = encode(chunk.tolist())[1:-1]
                yield b"," + elements if start > 0 else elements
            yield b"]}"
        yield b"]}"

    def compute_binary_size(self, name: str, arrays: OutputArrays) -> int:
        values = arrays.get_output(name)
        encoder = self._indexed.get(name)
        return encoder.compute_binary_size(values) if encoder else values.nbytes

    def iter_binary_chunks(self, name: str, arrays: OutputArrays) -> Iterator[bytes]:
        values = arrays.get_output(name)
        if encoder := self._indexed.get(name):
            yield from encoder.iter_binary_chunks(values)
            return
        values = values.astype(NUMPY_DTYPES[self._datatypes[name]], copy=False)
        chunk_size = CHUNK_BYTES // values.itemsize
        for start in range(0, len(values), chunk_size):
            yield values[start : start + chunk_size].tobytes()


def parse_requested_outputs(
    request: RequestMessage, output_names: Sequence[str]
) -> OutputSelection:
    is_binary_default = (request.parameters or DEFAULT_PARAMETERS).binary_data_output
    if not request.outputs:
        return [(name, is_binary_default) for name in output_names]
    selection: dict[str, bool] = {}
    for output in request.outputs:
        if output.name in selection:
            message = f"the output {format_value(output.name)} is requested twice"
            raise InputError(message, "outputs")
        if output.name not in output_names:
            message = (
                f"there is no output {format_value(output.name)}, only {', '.join(output_names)}"
            )
            raise InputError(message, "outputs")
        is_binary = (output.parameters or DEFAULT_PARAMETERS).binary_data
        selection[output.name] = is_binary_default if is_binary is None else is_binary
    return list(selection.items())


def _select_no_class_sentinel(datatype: str, classes: Sequence[Scalar]) -> Scalar:
    """Return the value for a row without a class, because a tensor has no null.

    It differs from every class, except in BOOL, where it is false.
    """
    if datatype == "BOOL":
        return False
    candidates: Iterator[Scalar]
    if datatype == "BYTES":
        candidates = ("?" * length for length in itertools.count())
    else:
        candidates = itertools.count(2**64 - 1 if datatype == "UINT64" else -1, -1)
    return next(candidate for candidate in candidates if candidate not in classes)
