"""`fuzzyserve train`: fits a model, and reports how each column was interpreted."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from fuzzyserve.cli.learner_options import LearnerOptions, add_learner_options
from fuzzyserve.cli.options import (
    DATA_FORMATS_HELP,
    DEFAULT_ENCODING,
    EncodingOption,
    FusionOption,
    MapCountOption,
    NoHeaderOption,
    SchedulerOption,
    TargetOption,
    WeightColumnOption,
    WorksheetOption,
    check_output_path,
    should_use_mapreduce,
)
from fuzzyserve.cli.output import format_display_name, print_table, show_progress
from ruleengine.core.registry import METHODS, find_method
lazy from ruleengine.core.features import CategoricalFeature, Feature
lazy from ruleengine.core.manifest import HoldoutSummary, Manifest
lazy from ruleengine.core.persistence import save_model
lazy from ruleengine.io.paths import resolve_locations
lazy from ruleengine.io.training_data import (
    ColumnSummary,
    TableSummary,
    summarize_table,
)
lazy from ruleengine.mapreduce.partitioning import LabeledReadOptions
lazy from ruleengine.mapreduce.training import JobConfig, train_in_chunks
lazy from ruleengine.model_selection.diagnostics import Diagnostics, diagnose_training
lazy from ruleengine.preprocessing.schema_inference import EXCLUDED_REASON

_MAX_LISTED_COLUMNS = 60
_MAX_LISTED_LEAKS = 5


class _ColumnReportRow(NamedTuple):
    name: str
    kind: str
    distinct_count: int | None  # of categories or classes
    note: str
    missing_count: int

    def format_cells(self) -> list[str]:
        kind = self.kind
        if self.distinct_count is not None:
            kind += f" ({self.distinct_count:,})"
        return [
            format_display_name(self.name),
            kind,
            self.note,
            f"{self.missing_count:,}" if self.missing_count else "",
        ]


def _print_column_report(
    manifest: Manifest, table: TableSummary, unused_reasons: Mapping[str, str], total_row_count: int
) -> None:
    """Print the type and missing count of each column.

    `unused_reasons` says why the model does not use a column, such as "looks like an identifier".
    `table` summarizes a sample if it has fewer than `total_row_count` rows.
    """
    features_by_input = defaultdict(list)
    for feature in manifest.features:
        features_by_input[feature.input_name].append(feature)
    report_rows = [
        _describe_column(
            column,
            features_by_input[column.name],
            table.row_count,
            unused_reasons.get(column.name),
        )
        for column in table.columns
    ]
    omitted_rows: list[_ColumnReportRow] = []
    if len(report_rows) > _MAX_LISTED_COLUMNS:
        # List the rarest kinds, such as one categorical column among thousands of numeric ones.
        group_sizes = Counter((row.kind, row.note) for row in report_rows)
        report_rows.sort(key=lambda row: (group_sizes[row.kind, row.note], -row.missing_count))
        listed_count = _MAX_LISTED_COLUMNS // 3
        report_rows, omitted_rows = report_rows[:listed_count], report_rows[listed_count:]
    report_rows.append(_ColumnReportRow(table.target, "target", len(manifest.classes), "", 0))
    rows = [row.format_cells() for row in report_rows] + _summarize_omitted_columns(omitted_rows)
    missing_heading = "missing" if total_row_count == table.row_count else "missing in the sample"
    headings = ["column", "read as", "", missing_heading]
    nonempty_indices = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    headings = [headings[index] for index in nonempty_indices]
    rows = [[row[index] for index in nonempty_indices] for row in rows]
    left_aligned_count = len(headings) - headings.count(missing_heading)
    print_table(headings, rows, left_aligned_count)


def _describe_column(
    column: ColumnSummary, features: list[Feature], row_count: int, unused_reason: str | None
) -> _ColumnReportRow:
    """`features` are those that are derived from `column`."""
    name, missing_count, category_count = column
    if not features:
        note = f"not used: {unused_reason}"
        if missing_count == row_count:
            is_excluded = unused_reason == EXCLUDED_REASON
            return _ColumnReportRow(
                name,
                "" if is_excluded else "empty",
                None,
                note,
                0 if is_excluded else missing_count,
            )
        kind = "number" if category_count is None else "text"
        return _ColumnReportRow(name, kind, category_count, note, missing_count)
    feature = features[0]
    if feature.date:
        parts = ", ".join(feature.date.part for feature in features if feature.date)
        return _ColumnReportRow(name, "date", None, f"used for: {parts}", missing_count)
    if feature.unit:
        unit_text = format_display_name(feature.unit.format_number("").strip())
        note = f"unit: {unit_text}" if feature.unit.key else ""
        return _ColumnReportRow(name, "number", None, note, missing_count)
    if isinstance(feature, CategoricalFeature):
        return _ColumnReportRow(name, "category", len(feature.categories), "", missing_count)
    return _ColumnReportRow(name, "number", None, "", missing_count)


def _summarize_omitted_columns(omitted_rows: list[_ColumnReportRow]) -> list[list[str]]:
    """Return one table row for each group of omitted columns with the same kind and note."""
    column_counts = Counter[tuple[str, str]]()
    missing_counts = Counter[tuple[str, str]]()
    for row in omitted_rows:
        column_counts[row.kind, row.note] += 1
        missing_counts[row.kind, row.note] += row.missing_count
    summary_rows = [
        _ColumnReportRow(f"({count:,} more)", kind, None, note, missing_counts[kind, note])
        for (kind, note), count in column_counts.most_common()
    ]
    return [row.format_cells() for row in summary_rows]


@add_learner_options
def train(
    data: Annotated[list[str], Argument(help=f"Files with the same columns: {DATA_FORMATS_HELP}.")],
    target: TargetOption,
    out: Annotated[Path, Option(metavar="FILE", help="The model file to write.")],
    learner_options: LearnerOptions,
    weight_column: WeightColumnOption = None,
    no_header: NoHeaderOption = False,
    sheet: WorksheetOption = None,
    encoding: EncodingOption = DEFAULT_ENCODING,
    scheduler: SchedulerOption = None,
    maps: MapCountOption = None,
    fusion: FusionOption = "exact",
) -> None:
    """Train a model on data files."""
    files = resolve_locations(data, encoding)
    check_output_path(out, files)
    is_mapreduce_requested = bool(scheduler or maps) or fusion != "exact"
    is_mapreduce = should_use_mapreduce(files, is_mapreduce_requested)
    learner = learner_options.build_learner()
    if is_mapreduce and not is_mapreduce_requested:
        # A method without MapReduce support reads even large data into memory.
        is_mapreduce = bool(learner.fusion_modes)
    with show_progress("Reading") as progress:
        if is_mapreduce:
            read_options = LabeledReadOptions(target, not no_header, sheet, weight_column)
            job_config = JobConfig(scheduler, maps, fusion)
            model, row_count, summary, diagnostics = train_in_chunks(
                learner, files, read_options, job_config, True, progress
            )
        else:
            table = learner_options.read_training_data(
                files, target, not no_header, sheet, weight_column
            )
            learner = table.configure_learner(learner)
            model = table.fit_model(learner, True, progress)
            progress("Checking for leaks and for time order")
            diagnostics = diagnose_training(table, model.manifest, learner)
            row_count = table.features.height
            summary = summarize_table(table)
    manifest = model.manifest
    learner_options.check_class_weight(manifest.classes)
    save_model(model, out)
    _print_column_report(manifest, summary, manifest.get_unused_inputs(), row_count)
    if METHODS[learner_options.method].kind is None:
        print(f"Method: {_get_method_name(manifest)} (chosen by --method {learner_options.method})")
    unit, size = next(iter(model.get_size_stats().items()))
    continuous_count = sum(feature.type == "continuous" for feature in manifest.features)
    categorical_count = len(manifest.features) - continuous_count
    print(
        f"{out}: {size:,} {unit} from {row_count:,} rows, with "
        f"{continuous_count:,} continuous and {categorical_count:,} categorical features "
        f"and {len(manifest.classes):,} classes"
    )
    if summary.unlabeled_count:
        print(f"Rows skipped because they have no class: {summary.unlabeled_count:,}")
    print(_format_holdout_summary(manifest.training_info.get("held_out"), is_mapreduce))
    if diagnostics:
        _print_diagnostics(diagnostics)


def _print_diagnostics(diagnostics: Diagnostics) -> None:
    if latest := diagnostics.latest:
        evidence = "adjacent rows tend to have the same class"
        if latest.date_column:
            evidence = f"they are sorted by {format_display_name(latest.date_column)}"
        print(
            f"The rows seem to be in time order, as {evidence}. Trained on earlier rows, "
            f"accuracy on the latest {latest.row_count:,} is {latest.accuracy:.1%} (the commonest "
            f"class alone gets {latest.baseline:.1%})"
        )
    names = diagnostics.leaking_columns
    for name in names[:_MAX_LISTED_LEAKS]:
        print(
            f"The column {format_display_name(name)} alone predicts the class almost perfectly. "
            "If it is not known at the time of prediction, leave it out with --exclude"
        )
    if len(names) > _MAX_LISTED_LEAKS:
        print(f"So do {len(names) - _MAX_LISTED_LEAKS:,} more columns")


def _get_method_name(manifest: Manifest) -> str:
    model_method = find_method(manifest.kind, manifest.training_info.get("weights"))
    return next(name for name, method in METHODS.items() if method == model_method)


def _format_holdout_summary(holdout: HoldoutSummary | None, is_mapreduce: bool) -> str:
    if holdout is None and is_mapreduce:
        return "No held-out accuracy: use evaluate on other rows"
    if holdout is None:
        return "No held-out accuracy: that takes 30 rows and two classes"
    metric = holdout["metric"].replace("_", " ")
    metric_text = f", {metric} {holdout['score']:.3f}" if metric != "accuracy" else ""
    return (
        f"Held-out accuracy {holdout['accuracy']:.1%} on {holdout['rows']:,} rows "
        f"(the commonest class alone gets {holdout['baseline']:.1%}){metric_text}, "
        f"coverage {holdout['coverage']:.1%}"
    )
