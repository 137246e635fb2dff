"""Reads data files against the manifest of a fitted model, and writes its predictions as CSV."""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import polars as pl

from ruleengine.core.explanation import PredictionFormatter
from ruleengine.core.features import UNSEEN_CATEGORY, is_numeric_feature
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Explanation, Model
from ruleengine.core.predictions import ALL_MISSING, NO_CLASS, ROW_ERROR_MESSAGES, PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.core.registry import KINDS
from ruleengine.core.scalars import Scalar, format_scalar
from ruleengine.core.spelling import MISSING_TOKENS
from ruleengine.io.formats import read_raw_table
from ruleengine.io.group_column import factorize_groups
from ruleengine.io.index_columns import is_index_name
from ruleengine.io.parsing import (
    ClassMatcher,
    parse_numbers,
)
from ruleengine.io.row_encoding import (
    encode_table_columns,
    require_policy_column,
    resolve_field_day_order,
)
from ruleengine.io.table import (
    CELL_BATCH_SIZE,
    RawTable,
    ReadOptions,
    TableSource,
    cast_to_text,
    make_series,
)
from ruleengine.io.training_data import read_weights, validate_classes
from ruleengine.policy.evaluator import Decision, PolicyEvaluator
from ruleengine.policy.fields import PolicyField
from ruleengine.policy.schema import Policy
from ruleengine.preprocessing.columns import FactorizedColumn
from ruleengine.preprocessing.containers import InputFrame, make_default_names
from ruleengine.preprocessing.conversion import resolve_day_order
from ruleengine.preprocessing.text_inference import has_many_fractions
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import AnyArray, Float64Array

_PREDICTION_COLUMNS = ("class", "confidence", "covered")
_LOG_ODDS_KEYS = ("baseline", "remainder")


class EncodedTable(NamedTuple):
    rows: Float64Array  # (row_count, feature_count)
    table: RawTable
    column_by_input: dict[str, str]  # the column name of each model input that `table` contains
    field_values: Float64Array  # (row_count, field_count); the fields that a policy reads


def add_model_columns(options: ReadOptions, manifest: Manifest, is_labeled: bool) -> ReadOptions:
    """Return `options` for a file that also has the inputs of `manifest`."""
    return options._replace(
        columns=[*manifest.required_names, *options.columns],
        allows_single_column=len(manifest.input_names) == 1 and not is_labeled,
    )


def read_encoded_table(
    path: Path | TableSource,
    manifest: Manifest,
    options: ReadOptions,
    non_input_columns: Sequence[str] = (),
    fields: Sequence[PolicyField] = (),
) -> EncodedTable:
    """Read a table and encode its features and a policy's `fields`.

    `options.columns` names the columns needed in addition to the features. Those that are also in
    `non_input_columns`, such as the target, are skipped when inputs are matched by position.
    """
    table = read_raw_table(path, add_model_columns(options, manifest, bool(non_input_columns)))
    excluded_names = list(map(table.require_column, non_input_columns))
    column_by_input = _match_input_columns(table, manifest, excluded_names)
    for name in manifest.required_names:
        column_by_input[name] = column_by_input.get(name) or table.require_column(name)
    columns = [table.get_scalar_column(column_by_input[name]) for name in manifest.source_names]
    features = list(map(resolve_day_order, manifest.features, columns, strict=True))
    column_by_name = column_by_input | {
        field.name: column_by_input.get(field.name) or require_policy_column(table, field.name)
        for field in fields
    }
    field_columns = [table.get_scalar_column(column_by_name[field.name]) for field in fields]
    rows, errors, field_values = encode_table_columns(
        features,
        columns + field_columns,
        table.decimal_separator,
        fields=list(map(resolve_field_day_order, fields, field_columns, strict=True)),
    )
    if error := next(errors, None):
        raise table.make_error(error.row_index, column_by_name[str(error.field)], error.reason)
    return EncodedTable(rows, table, column_by_input, field_values)


def _match_input_columns(
    table: RawTable, manifest: Manifest, excluded_names: list[str]
) -> dict[str, str]:
    column_by_input = {
        name: column for name in manifest.input_names if (column := table.find_column(name))
    }
    partition_inputs = {
        name: column
        for name, column in column_by_input.items()
        if column in table.partition_columns
    }
    input_names = [name for name in manifest.input_names if name not in partition_inputs]
    positional_names = [name for name in table.positional_columns if name not in excluded_names]
    column_count = len(positional_names)
    if column_count == len(input_names):
        return dict(zip(input_names, positional_names, strict=True)) | partition_inputs
    # A file without a header may still contain the target column of the training file.
    has_extra_column = column_count == len(input_names) + 1
    if positional_names and not (
        has_extra_column and set(input_names) <= set(make_default_names(column_count))
    ):
        qualifier = " besides the target" if excluded_names else ""
        raise InputError(
            f"{table.source} has {column_count} columns{qualifier}, "
            f"but the model takes {len(input_names)}"
        )
    return column_by_input


def find_target_column(
    path: Path | TableSource, manifest: Manifest, has_header: bool, worksheet: str | None
) -> str:
    """Return the name of the only column that is not an input of the model."""
    table = read_raw_table(path, ReadOptions(manifest.required_names, has_header, worksheet))
    input_columns = set(map(table.find_column, manifest.input_names))
    ignored_names = {*input_columns, table.weight_column, *filter(is_index_name, table.columns)}
    candidates = [name for name in table.columns if name not in ignored_names]
    if table.positional_columns or len(candidates) != 1:
        raise InputError(f"{table.source}: specify the class column with `target`")
    return candidates[0]


def read_labeled_rows(
    path: Path | TableSource,
    manifest: Manifest,
    target: str,
    has_header: bool,
    worksheet: str | None = None,
    weight_column: str | None = None,
) -> tuple[Float64Array, FactorizedColumn, Float64Array]:
    """Return the rows, classes and weights. A known class has the model's spelling and type.

    A row without a class has the class index -1.
    """
    return read_evaluation_rows(path, manifest, target, has_header, worksheet, weight_column)[0]


def read_evaluation_rows(
    path: Path | TableSource,
    manifest: Manifest,
    target: str,
    has_header: bool,
    worksheet: str | None,
    weight_column: str | None,
    fields: Sequence[PolicyField] = (),
    group_column: str | None = None,
) -> tuple[
    tuple[Float64Array, FactorizedColumn, Float64Array], Float64Array, FactorizedColumn | None
]:
    """Return the result of `read_labeled_rows`, the values of `fields`, and each row's group."""
    rows, table, column_by_input, field_values = _read_labeled_table(
        path, manifest, [target, weight_column], has_header, worksheet, fields
    )
    groups = None
    if group_column is not None:
        name = column_by_input.get(group_column) or table.require_column(group_column)
        groups = factorize_groups(table.get_scalar_column(name))
    classes = _read_classes(table, target, manifest)
    return (rows, classes, read_weights(table, weight_column)), field_values, groups


def read_update_data(
    path: Path | TableSource,
    manifest: Manifest,
    target: str,
    has_header: bool,
    worksheet: str | None = None,
    weight_column: str | None = None,
) -> tuple[InputFrame, AnyArray, Float64Array]:
    """Return the inputs, classes and weights of the labeled rows, for a model update.

    Unlike `read_labeled_rows`, this keeps the values of unseen categories.
    """
    rows, table, column_by_input, _ = _read_labeled_table(
        path, manifest, [target, weight_column], has_header, worksheet
    )
    column_by_name: dict[str, AnyArray] = {}
    for feature, values in zip(manifest.features, rows.T, strict=True):
        if feature.date or not is_numeric_feature(feature):
            cells = table.get_scalar_column(column_by_input[feature.input_name])
            column_by_name[feature.input_name] = np.array(cells.to_list(), object)
        else:
            column_by_name[feature.input_name] = values
    frame = InputFrame(list(column_by_name), list(column_by_name.values()), len(rows))
    classes, class_indices = _read_classes(table, target, manifest)
    labeled_indices = np.flatnonzero(class_indices >= 0)
    if unlabeled_count := len(rows) - len(labeled_indices):
        message = f"{table.source}: rows skipped because they have no class: {unlabeled_count:,}"
        warnings.warn(message, stacklevel=2)
    return (
        frame.select_rows(labeled_indices),
        np.array(classes, object)[class_indices[labeled_indices]],
        read_weights(table, weight_column)[labeled_indices],
    )


def read_update_files(
    paths: Sequence[Path | TableSource],
    manifest: Manifest,
    target: str,
    has_header: bool,
    worksheet: str | None,
) -> tuple[InputFrame, AnyArray]:
    """Return the concatenated inputs and classes that `read_update_data` gives for `paths`."""
    updates = [read_update_data(path, manifest, target, has_header, worksheet) for path in paths]
    frames, class_arrays, _ = zip(*updates, strict=True)
    classes = np.concatenate(class_arrays)
    chunks_by_column = zip(*(frame.columns for frame in frames), strict=True)
    columns = [np.concatenate(chunks) for chunks in chunks_by_column]
    return InputFrame(frames[0].names, columns, len(classes)), classes


def _read_labeled_table(
    path: Path | TableSource,
    manifest: Manifest,
    non_input_columns: list[str | None],
    has_header: bool,
    worksheet: str | None,
    fields: Sequence[PolicyField] = (),
) -> EncodedTable:
    names = [name for name in non_input_columns if name is not None]
    return read_encoded_table(
        path, manifest, ReadOptions(names, has_header, worksheet), names, fields
    )


def _decode_categories(categories: Sequence[Scalar], indices: Float64Array) -> AnyArray:
    """Return the category at each index, and `None` for a missing or unseen value."""
    lookup_table = np.array([*categories, None], object)
    return np.asarray(lookup_table[np.nan_to_num(indices, nan=-1).astype(int)])


def _read_classes(table: RawTable, target: str, manifest: Manifest) -> FactorizedColumn:
    column = table.get_scalar_column(table.require_column(target))
    class_indices = ClassMatcher(manifest.classes).encode_column(column)
    cells = _decode_categories(manifest.classes, class_indices).tolist()
    unseen_indices = np.flatnonzero(class_indices == UNSEEN_CATEGORY)
    if len(unseen_indices):
        unseen_cells = column.gather(unseen_indices)
        values = unseen_cells.to_list()
        if not table.is_typed_column(target):
            values = _coerce_to_class_type(cast_to_text(unseen_cells), manifest)
        for row_index, value in zip(unseen_indices.tolist(), values, strict=True):
            cells[row_index] = value
    return validate_classes(make_series(cells).alias(column.name), table.make_error)


def _coerce_to_class_type(text: pl.Series, manifest: Manifest) -> list[str | int | float]:
    """Convert `text` to numbers if it is continuous, or if the model has a numeric class."""
    strings: list[str] = text.to_list()
    numbers = parse_numbers([text], len(text)).values[0]
    has_numeric_class = not all(isinstance(value, str | bool) for value in manifest.classes)
    if not has_numeric_class and not has_many_fractions(numbers):
        return list(strings)
    values: list[str | int | float] = []
    for string, number in zip(strings, numbers.tolist(), strict=True):
        if abs(number) < 2**53:  # false for NaN
            values.append(int(number) if number.is_integer() else number)
        else:
            values.append(string)
    return values


def _escape_formulas(text: pl.Series) -> pl.Series:
    """Prefix with an apostrophe any text that a spreadsheet would run, except signed numbers."""
    is_formula = text.str.contains(r"^[=@\t\r+-]") & ~text.str.contains(r"^[+-][ \d.,]*$")
    return ("'" + text).zip_with(is_formula.fill_null(False), text)


def write_predictions(
    model: Model,
    path: Path | TableSource,
    output: IO[bytes],
    has_header: bool,
    explain: bool,
    identifiers: Sequence[str] = (),
    worksheet: str | None = None,
    keep_empty: bool = False,
    include_header: bool = True,
    reason_count: int = DEFAULT_REASON_COUNT,
    policy: Policy | None = None,
) -> Counter[str]:
    """Classify the rows of `path` and write CSV to `output`, copying the `identifiers` columns.

    `has_header` applies to the input, and `include_header` to the output.
    Return the number of imputed values of each feature.
    """
    manifest = model.manifest
    evaluator = PolicyEvaluator(policy, manifest) if policy else None
    options = ReadOptions(identifiers, has_header, worksheet)
    encoded = read_encoded_table(
        path, manifest, options, fields=evaluator.fields if evaluator else ()
    )
    rows, table, _, field_values = encoded
    explanation_key = KINDS[manifest.kind].explanation_key
    reserved_names = [*_PREDICTION_COLUMNS, explanation_key, *(Decision._fields if policy else ())]
    if explain and reason_count:
        reserved_names.append("reasons")
    id_columns = _select_id_columns(table, identifiers, reserved_names)
    batch = model.classify_rows(rows, probabilities=True)
    if not (keep_empty or table.is_typed):
        _reject_empty_rows(encoded, batch, model)
    class_names = _escape_formulas(
        pl.Series([*map(format_scalar, manifest.classes), None], dtype=pl.String)
    )
    chunk_size = max(1, CELL_BATCH_SIZE // rows.shape[1]) if explain else len(rows)
    for start in range(0, len(rows), chunk_size):
        row_range = slice(start, start + chunk_size)
        chunk = batch.slice_rows(row_range)
        class_indices = np.maximum(chunk.predictions["class_index"], NO_CLASS)
        columns = {name: column.slice(start, chunk_size) for name, column in id_columns.items()}
        columns |= {
            "class": class_names.gather(class_indices),
            "confidence": pl.Series(chunk.get_confidences()).round(6),
            "covered": pl.Series(chunk.predictions["covered"] & (class_indices != NO_CLASS)),
        }
        if evaluator:
            columns |= _format_decision_columns(
                evaluator, rows[row_range], field_values[row_range], chunk
            )
        if explain:
            results = model.explain_rows(rows[row_range], chunk, reason_count=reason_count)
            explanations = [result.get(explanation_key) for result in results]
            texts = [explanation and explanation["text"] for explanation in explanations]
            columns[explanation_key] = pl.Series(texts, dtype=pl.String)
            if reason_count:
                columns["reasons"] = _format_reason_column(results)
        csv_text = pl.DataFrame(columns).write_csv(include_header=include_header and start == 0)
        output.write(csv_text.encode())
    imputed_rows = rows[batch.predictions["imputed"]]
    imputed_counts = PredictionFormatter(manifest).find_imputed(imputed_rows).sum(axis=0).tolist()
    return +Counter(dict(zip(manifest.source_names, imputed_counts, strict=True)))


def _format_decision_columns(
    evaluator: PolicyEvaluator,
    rows: Float64Array,
    field_values: Float64Array,
    batch: PredictionBatch,
) -> dict[str, pl.Series]:
    """A row that the service would reject gets no decision."""
    outcomes = evaluator.evaluate_rows(rows, field_values, batch)
    outcomes[batch.predictions["class_index"] < NO_CLASS] = len(evaluator.decisions)
    columns = {}
    for name, values in zip(Decision._fields, zip(*evaluator.decisions, strict=True), strict=True):
        texts = [None if value is None else format_scalar(value) for value in (*values, None)]
        columns[name] = _escape_formulas(pl.Series(texts, dtype=pl.String)).gather(outcomes)
    return columns


def _format_reason_column(explanations: Sequence[Explanation]) -> pl.Series:
    """Join each row's reasons, and the rest of its log-odds if the model has them."""
    cells = []
    for explanation in explanations:
        parts = [
            f"{reason['text']} ({reason['contribution']:+.3g})"
            for reason in explanation.get("reasons", ())
        ]
        parts += [
            f"{key} ({explanation[key]:+.3g})" for key in _LOG_ODDS_KEYS if key in explanation
        ]
        cells.append("; ".join(parts) or None)
    return _escape_formulas(pl.Series(cells, dtype=pl.String))  # a cell starts with a feature name


def _select_id_columns(
    table: RawTable, identifiers: Sequence[str], reserved_names: Sequence[str]
) -> dict[str, pl.Series]:
    """Return the escaped `identifiers` columns by output name, which avoids `reserved_names`."""
    names = pl.Series(list(map(table.require_column, identifiers)), dtype=pl.String)
    columns = {}
    for name, escaped_name in zip(names, _escape_formulas(names), strict=True):
        output_name = f"input_{name}" if name in reserved_names else escaped_name
        columns[output_name] = _escape_formulas(cast_to_text(table.get_scalar_column(name)))
    return columns


def _reject_empty_rows(encoded: EncodedTable, batch: PredictionBatch, model: Model) -> None:
    """Raise for the first row without any input. A value that the model does not use suffices."""
    empty_indices = np.flatnonzero(batch.predictions["class_index"] == ALL_MISSING)
    required_names = set(model.manifest.required_names)
    for input_name, column_name in encoded.column_by_input.items():
        if len(empty_indices) and input_name not in required_names:
            cells = encoded.table.get_scalar_column(column_name).gather(empty_indices)
            is_missing = (
                cast_to_text(cells).str.to_lowercase().is_in(MISSING_TOKENS).fill_null(True)
            )
            empty_indices = empty_indices[is_missing.to_numpy()]
    if len(empty_indices):
        message = (
            f"{ROW_ERROR_MESSAGES[ALL_MISSING]}; with `keep_empty=True` such a row gets no class"
        )
        raise encoded.table.make_error(int(empty_indices[0]), None, message)
