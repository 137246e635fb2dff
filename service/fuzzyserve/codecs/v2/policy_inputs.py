"""Reads the fields of a policy from the input tensors of a request."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuzzyserve.codecs.v2.datatypes import infer_datatype
from fuzzyserve.codecs.v2.decoding import DecodedTensor, factorize_interned
from ruleengine.core.manifest import Manifest
from ruleengine.policy.columns import encode_field_column
from ruleengine.policy.fields import CategoryField, NumberField, PolicyField
from ruleengine.policy.values import BOOLEAN_KEYS
from ruleengine.utils.errors import RowError
from ruleengine.utils.typing import Float64Array


def get_field_datatype(field: PolicyField) -> str:
    if isinstance(field, NumberField):
        return "BYTES" if field.feature.date else "FP64"
    return infer_datatype(field.values) if field.values else "BYTES"


def fits_numeric_matrix(field: PolicyField, manifest: Manifest) -> bool:
    """Return whether a column of numbers can hold `field`, and is not just a placeholder."""
    lists_text = isinstance(field, CategoryField) and any(
        isinstance(key, str) and key not in BOOLEAN_KEYS and index == index  # not NaN
        for key, index in field.index_by_key.items()
    )
    is_date = isinstance(field, NumberField) and field.feature.date is not None
    return field.name in manifest.input_names and not lists_text and not is_date


def describe_field_tensors(
    fields: Sequence[PolicyField], manifest: Manifest
) -> list[dict[str, object]]:
    """Describe the tensors that the policy needs in addition to the model's."""
    return [
        {"name": field.name, "datatype": get_field_datatype(field), "shape": [-1]}
        for field in fields
        if field.name not in manifest.required_names
        and not (manifest.is_all_numeric and fits_numeric_matrix(field, manifest))
    ]


def encode_field_tensor(
    field: PolicyField,
    tensor: DecodedTensor,
    interned_values: list[Any],
    row_range: slice,
    is_matrix_column: bool,
) -> Float64Array:
    """Encode `row_range` of a one-column `tensor`, or raise `RowError`."""
    column = tensor.values[row_range, 0]
    if tensor.is_interned:
        indices, cell_indices = factorize_interned(column, len(interned_values))
        cells = [interned_values[index] for index in indices.tolist()]
    else:
        # The columns of a matrix share a datatype, so it may have 0 and 1 for booleans.
        is_boolean = tensor.datatype == "BOOL" and not is_matrix_column
        if isinstance(field, CategoryField):
            is_boolean = not field.index_by_key.keys().isdisjoint(BOOLEAN_KEYS)
        elif not (is_boolean or field.feature.date or np.isinf(column).any()):
            return column.astype(np.float64)
        numbers, cell_indices = np.unique(column, return_inverse=True)
        cells = [bool(item) if is_boolean and item in (0, 1) else item for item in numbers.tolist()]
    values, errors = encode_field_column(field, np.array(cells, object), not is_matrix_column)
    for cell_index, error in errors:
        row_index = row_range.start + int((cell_indices == cell_index).argmax())
        raise RowError(row_index, str(error), field.name)
    return values[cell_indices]
