"""Matches the input tensors of a request to a model's features, and encodes them as rows."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from fuzzyserve.codecs.v2.datatypes import FLOAT_DATATYPES, compute_roundings, infer_datatype
from fuzzyserve.codecs.v2.decoding import (
    DecodedTensor,
    InternTable,
    decode_tensor,
    factorize_interned,
    make_tensor_error,
    split_binary_data,
)
from fuzzyserve.codecs.v2.messages import InputMessage
from fuzzyserve.codecs.v2.policy_inputs import encode_field_tensor, fits_numeric_matrix
from fuzzyserve.errors import ContentTooLargeError
from ruleengine.core.features import (
    CategoricalFeature,
    Feature,
    convert_typed_input,
    is_large_feature,
    is_numeric_feature,
)
from ruleengine.core.kernels.category_lookup import find_nearby_categories
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import to_int_if_integral
from ruleengine.policy.fields import PolicyField
from ruleengine.preprocessing.columns import get_binary_values
from ruleengine.preprocessing.conversion import convert_columns
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array

MATRIX_INPUT_NAME = "features"
MAX_ROWS = 1 << 22

_NARROW_FLOAT_DATATYPES = FLOAT_DATATYPES - {"FP64"}
_BYTES_PER_INTERNED_VALUE = 64
_MAX_ROW_CACHE_BYTES = 32 << 20
_DEDUPLICATION_THRESHOLD = 32  # up to this many rows, `np.unique` costs more than it saves


class _RoundedCategories(NamedTuple):
    """A feature's numeric categories, indexed by their rounded values in a float datatype."""

    rounded_values: Float64Array  # (value_count,), sorted
    categories: Float64Array  # (value_count,)
    is_ambiguous: BoolArray  # (value_count,); the rounded value does not identify the category

    @classmethod
    def from_feature(cls, feature: Feature, datatype: str) -> _RoundedCategories | None:
        """Build the index, or return `None` if `datatype` represents every category exactly."""
        if not isinstance(feature, CategoricalFeature) or datatype not in FLOAT_DATATYPES:
            return None
        has_numbers = not feature.table.type_counts.keys().isdisjoint((int, float))
        if not has_numbers or (feature.is_numeric and datatype == "FP64"):
            return None
        exact_values = [value for value in feature.categories if type(value) in (int, float)]
        rounded_values = compute_roundings(np.array(exact_values, np.float64), datatype)[0]
        is_exact = rounded_values.tolist() == exact_values
        return None if is_exact else cls.from_values(exact_values, datatype)

    @classmethod
    def from_values(cls, exact_values: Sequence[Any], datatype: str) -> _RoundedCategories:
        categories = np.array(exact_values, np.float64)
        roundings = compute_roundings(categories, datatype)
        pairs = np.concatenate(
            [np.column_stack([rounding, range(len(exact_values))]) for rounding in roundings]
        )
        rounded_values, category_indices = np.unique(pairs, axis=0).T
        rounded_values, first_indices, category_counts = np.unique(
            rounded_values, return_index=True, return_counts=True
        )
        category_indices = category_indices[first_indices].astype(np.int64)
        exceeds_float64 = np.array([float(value) != value for value in exact_values])
        is_ambiguous = (
            (category_counts > 1) | np.isinf(rounded_values) | exceeds_float64[category_indices]
        )
        return cls(rounded_values, categories[category_indices], is_ambiguous)


class TensorColumnEncoder:
    """Encodes a tensor column of one datatype as the row values of one feature."""

    def __init__(self, feature: Feature, datatype: str) -> None:
        self._feature = feature
        self._datatype = datatype
        # Each new category would invalidate the index, so a large feature has one for each column.
        self._indexes_each_column = (
            is_large_feature(feature) and feature.is_numeric and datatype in _NARROW_FLOAT_DATATYPES
        )
        self._rounded_categories = (
            None
            if self._indexes_each_column
            else _RoundedCategories.from_feature(feature, datatype)
        )
        # All columns of a tensor share a datatype, so 0 and 1 are interchangeable with booleans.
        is_bool_tensor = datatype == "BOOL"
        self._is_numeric = (
            is_numeric_feature(feature)
            and not feature.date
            and (not is_bool_tensor or get_binary_values(feature) == (0, 1))
        )
        self._is_boolean = is_bool_tensor or (
            isinstance(feature, CategoricalFeature) and feature.table.type_counts.keys() == {bool}
        )
        self._has_empty_category = (
            isinstance(feature, CategoricalFeature) and "" in feature.encoded_values
        )
        self.is_identity = self._is_numeric and not (
            self._rounded_categories or self._indexes_each_column
        )

    def _get_rounded_categories(self, column: AnyArray) -> _RoundedCategories | None:
        if not (self._indexes_each_column and is_large_feature(self._feature)):
            return self._rounded_categories
        # Rounding is monotonic, so the categories that round to a value are adjacent to it.
        keys = compute_roundings(column, self._datatype)[0]
        categories = find_nearby_categories(self._feature, np.unique(keys)).tolist()
        return _RoundedCategories.from_values(categories, self._datatype) if categories else None

    def encode_column(self, column: AnyArray, interned_values: list[Any] | None) -> AnyArray:
        """Encode `column`, which holds indices into `interned_values` unless that is `None`."""
        if interned_values is None:
            if rounded_categories := self._get_rounded_categories(column):
                column = self._restore_exact_categories(column, rounded_categories)
            if self._is_numeric:
                return column
        if len(column) <= _DEDUPLICATION_THRESHOLD:
            return np.array(
                [self._encode_value(value, interned_values) for value in column.tolist()]
            )
        if interned_values is not None:
            return self._encode_interned_column(column, interned_values)
        unique_values, inverse_indices = np.unique(column, return_inverse=True)
        encoded = [self._encode_value(value, None) for value in unique_values.tolist()]
        return np.array(encoded)[inverse_indices]

    def _encode_interned_column(self, column: AnyArray, interned_values: list[Any]) -> AnyArray:
        feature = self._feature
        if feature.unit or feature.date:
            cells = np.array([interned_values[index] for index in column.tolist()], object)
            return np.asarray(convert_columns([feature], [cells])[0])
        unique_indices, inverse_indices = factorize_interned(column, len(interned_values))
        indices = unique_indices.tolist()
        encoded = np.full(len(indices), np.nan)
        if isinstance(feature, CategoricalFeature) and feature.is_text:  # most match exactly
            values = map(interned_values.__getitem__, indices)
            matches = map(feature.encoded_values.get, values, repeat(np.nan))
            encoded = np.fromiter(matches, np.float64, len(indices))
        for offset in np.isnan(encoded).nonzero()[0].tolist():
            encoded[offset] = self._encode_value(indices[offset], interned_values)
        return encoded.take(inverse_indices)

    def _encode_value(self, value: Any, interned_values: list[Any] | None) -> float:
        if interned_values is not None:
            value = interned_values[value]
            if value == "" and not self._has_empty_category:
                value = None
        elif value != value:  # NaN
            value = None
        elif self._is_boolean and value in (0, 1):
            value = bool(value)
        value = None if value is None else to_int_if_integral(value)
        return self._feature.encode_value(convert_typed_input(self._feature, value))

    def _restore_exact_categories(
        self, column: AnyArray, rounded: _RoundedCategories
    ) -> Float64Array:
        """Replace rounded values with their categories: in FP32, 0.1 arrives as 0.10000000149."""
        keys = compute_roundings(column, self._datatype)[0]
        max_index = len(rounded.rounded_values) - 1
        indices = np.searchsorted(rounded.rounded_values, keys).clip(max=max_index)
        is_known = rounded.rounded_values[indices] == keys
        is_ambiguous = is_known & rounded.is_ambiguous[indices]
        if is_ambiguous.any():
            name = self._feature.name
            category = to_int_if_integral(float(rounded.categories[indices[is_ambiguous.argmax()]]))
            raise InputError(
                f"{self._datatype} cannot distinguish the category {category} of feature "
                f"{format_value(name)} from others; send a wider or an integer datatype",
                name,
            )
        return np.where(is_known, rounded.categories[indices], column)


class _MatrixLayout(NamedTuple):
    """How to convert a single (row_count, input_count) tensor to rows."""

    column_indices: list[int] | None  # the column of each feature; `None` for all, in order
    column_encoders: list[tuple[int, TensorColumnEncoder]]  # omits the features that need none


class TensorInputSchema:
    """The input tensors that one manifest accepts."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._source_names = manifest.source_names
        self._has_name_conflict = MATRIX_INPUT_NAME in self._source_names
        self._encoder_cache: dict[tuple[int, str], TensorColumnEncoder] = {}
        self._layout_cache: dict[tuple[str, bool], _MatrixLayout] = {}

    def describe_tensors(self) -> list[dict[str, object]]:
        input_names = self.manifest.input_names
        if self.manifest.is_all_numeric:
            return [
                {
                    "name": MATRIX_INPUT_NAME,
                    "datatype": "FP64",
                    "shape": [-1, len(input_names)],
                    "parameters": {"columns": input_names},
                }
            ]
        datatypes = {
            feature.input_name: _get_feature_datatype(feature) for feature in self.manifest.features
        }
        return [
            {"name": name, "datatype": datatype, "shape": [-1]}
            for name, datatype in datatypes.items()
        ]

    def select_tensors(self, tensors: list[InputMessage]) -> tuple[list[InputMessage], bool]:
        """Return the tensors that the model uses, in feature order, and whether it is a matrix."""
        input_count = len(self.manifest.input_names)
        if len(tensors) == 1:
            tensor = tensors[0]
            # Clients generate names such as "input-1", so a matrix may have any name. A single
            # column may not, because it could be a different feature.
            has_matrix_name = tensor.name == MATRIX_INPUT_NAME
            if tensor.shape[1:] == [input_count] and (input_count > 1 or has_matrix_name):
                return tensors, True
            if has_matrix_name and not self._has_name_conflict:
                message = f"must have the shape [rows, {input_count}], not {tensor.shape}"
                raise make_tensor_error(tensor, message)
        tensor_by_name = {tensor.name: tensor for tensor in tensors}
        absent_names = [name for name in self.manifest.required_names if name not in tensor_by_name]
        if absent_names:
            suffix = f" (and {len(absent_names) - 1} more)" if len(absent_names) > 1 else ""
            raise InputError(
                f"feature {format_value(absent_names[0])}{suffix} is absent; "
                "send a tensor for each feature, "
                f"or just one named {MATRIX_INPUT_NAME!r} of shape [rows, {input_count}]",
                absent_names[0],
            )
        selected = [tensor_by_name[name] for name in self._source_names]
        for tensor in selected:
            _check_column_shape(tensor, selected[0].shape[0])
        return selected, False

    def get_column_encoder(self, feature_index: int, datatype: str) -> TensorColumnEncoder:
        key = (feature_index, datatype)
        if key not in self._encoder_cache:
            feature = self.manifest.features[feature_index]
            self._encoder_cache[key] = TensorColumnEncoder(feature, datatype)
        return self._encoder_cache[key]

    def get_matrix_layout(self, datatype: str, is_interned: bool) -> _MatrixLayout:
        key = (datatype, is_interned)
        if key not in self._layout_cache:
            input_indices = self.manifest.input_indices
            uses_all_columns = input_indices == list(range(len(self.manifest.input_names)))
            column_encoders = []
            for feature_index in range(len(input_indices)):
                encoder = self.get_column_encoder(feature_index, datatype)
                if is_interned or not encoder.is_identity:
                    column_encoders.append((feature_index, encoder))
            column_indices = None if uses_all_columns else input_indices
            self._layout_cache[key] = _MatrixLayout(column_indices, column_encoders)
        return self._layout_cache[key]


class TensorBatch:
    """The decoded input tensors of a request.

    Rows are encoded one range at a time, because the model may learn categories in between.
    """

    def __init__(
        self,
        schema: TensorInputSchema,
        tensors: list[InputMessage],
        binary_data: memoryview,
        fields: Sequence[PolicyField] = (),
    ) -> None:
        """`fields` are those of the policy. Their tensors may accompany a matrix."""
        data_by_name = split_binary_data(tensors, binary_data)
        manifest = schema.manifest
        extra_names = (
            {field.name for field in fields}.difference(manifest.required_names) if fields else ()
        )
        selected, self._is_matrix = schema.select_tensors(
            [tensor for tensor in tensors if tensor.name not in extra_names]
        )
        self.row_count = selected[0].shape[0]
        if self.row_count > MAX_ROWS:
            raise ContentTooLargeError(f"a request may have {MAX_ROWS:,} rows at most", "inputs")
        intern_table: InternTable = {}
        self._tensors = [
            decode_tensor(tensor, data_by_name[tensor.name], intern_table) for tensor in selected
        ]
        self._field_tensors = {}
        for tensor in tensors if extra_names else ():
            if tensor.name in extra_names:
                _check_column_shape(tensor, self.row_count)
                data = data_by_name[tensor.name]
                self._field_tensors[tensor.name] = decode_tensor(tensor, data, intern_table)
        self._interned_values = list(intern_table)
        # Rows are read for validation and again for prediction, and text is slow to encode.
        self._row_cache: dict[slice, tuple[TensorInputSchema, Float64Array]] = {}
        self._row_bytes = np.dtype(np.float64).itemsize * len(manifest.features)
        max_cached_rows = _MAX_ROW_CACHE_BYTES // self._row_bytes if intern_table else 0
        self._cached_row_count = min(self.row_count, max_cached_rows)
        for field in fields:
            self._find_field_tensor(field, manifest)

    def _find_field_tensor(
        self, field: PolicyField, manifest: Manifest
    ) -> tuple[DecodedTensor, bool]:
        """Return the field's values as one column, and whether that is a column of the matrix."""
        name = field.name
        if name in self._field_tensors:
            return self._field_tensors[name], False
        is_feature = name in manifest.required_names
        if not self._is_matrix:
            if is_feature:
                return self._tensors[manifest.source_names.index(name)], False
        elif name in manifest.input_names:
            matrix = self._tensors[0]
            if is_feature or matrix.datatype == "BYTES" or fits_numeric_matrix(field, manifest):
                index = manifest.input_names.index(name)
                return matrix._replace(values=matrix.values[:, index : index + 1]), True
        raise InputError(
            f"the policy reads the field {format_value(name)}, which is absent; send a tensor of "
            "that name",
            name,
        )

    def encode_fields(
        self, fields: Sequence[PolicyField], manifest: Manifest, row_range: slice
    ) -> Float64Array:
        """Return the (row_count, field_count) values of the rows in `row_range`."""
        values = np.empty((row_range.stop - row_range.start, len(fields)))
        for index, field in enumerate(fields):
            tensor, is_matrix_column = self._find_field_tensor(field, manifest)
            values[:, index] = encode_field_tensor(
                field, tensor, self._interned_values, row_range, is_matrix_column
            )
        return values

    def estimate_memory_bytes(self) -> int:
        """Estimate the memory held in addition to the request body."""
        # A read-only array is a view of the body.
        arrays = (tensor.values for tensor in (*self._tensors, *self._field_tensors.values()))
        array_bytes = sum(array.nbytes for array in arrays if array.flags.writeable)
        array_bytes += self._cached_row_count * self._row_bytes
        return array_bytes + _BYTES_PER_INTERNED_VALUE * len(self._interned_values)

    def encode_rows(self, schema: TensorInputSchema, row_range: slice) -> Float64Array:
        """Encode the rows in `row_range`. An FP64 matrix that needs no conversion is not copied."""
        cached_schema, rows = self._row_cache.get(row_range, (None, None))
        if rows is None or cached_schema is not schema:
            rows = self._convert_rows(schema, row_range)
            if row_range.stop <= self._cached_row_count:
                self._row_cache[row_range] = schema, rows
        return rows

    def _convert_rows(self, schema: TensorInputSchema, row_range: slice) -> Float64Array:
        if not self._is_matrix:
            rows = np.empty((row_range.stop - row_range.start, len(self._tensors)))
            for feature_index, (datatype, values, is_interned) in enumerate(self._tensors):
                interned_values = self._interned_values if is_interned else None
                encoder = schema.get_column_encoder(feature_index, datatype)
                rows[:, feature_index] = encoder.encode_column(
                    values[row_range, 0], interned_values
                )
            return rows
        datatype, values, is_interned = self._tensors[0]
        column_indices, column_encoders = schema.get_matrix_layout(datatype, is_interned)
        values = values[row_range]
        if column_indices is not None:
            values = values.take(column_indices, axis=1)
        is_encoded = values.dtype == np.float64 and values.flags.aligned and not column_encoders
        rows = values if is_encoded else values.astype(np.float64)
        interned_values = self._interned_values if is_interned else None
        for feature_index, encoder in column_encoders:
            rows[:, feature_index] = encoder.encode_column(
                values[:, feature_index], interned_values
            )
        return rows


def _check_column_shape(tensor: InputMessage, row_count: int) -> None:
    if tensor.shape not in ([row_count], [row_count, 1]):
        message = f"must have the shape [{row_count}] or [{row_count}, 1], not {tensor.shape}"
        raise make_tensor_error(tensor, message)


def _get_feature_datatype(feature: Feature) -> str:
    if feature.date:
        return "BYTES"
    return infer_datatype(feature.categories) if isinstance(feature, CategoricalFeature) else "FP64"
