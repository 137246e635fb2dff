"""`fuzzyserve compare`: two models on the same rows, optionally as a check in a pipeline."""

import sys
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from fuzzyserve.cli.comparison_output import (
    format_regression,
    print_comparison_json,
    print_comparison_tables,
)
from fuzzyserve.cli.options import (
    DATA_FORMATS_HELP,
    DEFAULT_ENCODING,
    FAILED_CHECK_EXIT_STATUS,
    EncodingOption,
    NoHeaderOption,
    TargetOption,
    WeightColumnOption,
    WorksheetOption,
    make_whole_file_sources,
    should_use_mapreduce,
)
lazy from ruleengine.comparison.inputs import compare_files, list_required_inputs
lazy from ruleengine.core.persistence import load_model
lazy from ruleengine.io.paths import resolve_locations
lazy from ruleengine.mapreduce.partitioning import LabeledReadOptions, split_into_chunks
lazy from ruleengine.mapreduce.scheduler import open_executor


class Metric(StrEnum):
    ACCURACY = auto()
    BALANCED_ACCURACY = auto()
    AUC = auto()
    LOG_LOSS = auto()
    RELATIVE_COST = auto()


_METRIC_HELP = f"The score to check: {', '.join(Metric)}. Repeatable. Default: accuracy, log_loss."


def compare(
    a_path: Annotated[Path, Argument(metavar="A", help="The current model.")],
    b_path: Annotated[Path, Argument(metavar="B", help="The candidate.")],
    data: Annotated[
        list[str],
        Argument(metavar="DATA...", help=f"Rows that neither has learned: {DATA_FORMATS_HELP}."),
    ],
    target: TargetOption,
    fail_if_worse: Annotated[
        bool,
        Option(
            "--fail-if-worse",
            help=f"Exit with {FAILED_CHECK_EXIT_STATUS} if B is worse beyond noise.",
        ),
    ] = False,
    metrics: Annotated[
        list[Metric] | None,
        Option("--metric", metavar="NAME", help=_METRIC_HELP),
    ] = None,
    tolerance: Annotated[
        float, Option(min=0, metavar="LOSS", help="By how much B may be worse, such as 0.01.")
    ] = 0.0,
    strict: Annotated[
        bool, Option("--strict", help="Also fail if the rows cannot rule out a greater loss.")
    ] = False,
    confidence: Annotated[
        float, Option(min=0.5, max=0.999999, metavar="LEVEL", help="The level of the intervals.")
    ] = 0.95,
    group_column: Annotated[
        str | None,
        Option("--by", metavar="COLUMN", help="Also compare on each value of this column."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    weight_column: WeightColumnOption = None,
    no_header: NoHeaderOption = False,
    sheet: WorksheetOption = None,
    encoding: EncodingOption = DEFAULT_ENCODING,
) -> None:
    """Compare two models on the same labeled rows."""
    if (metrics or tolerance or strict) and not fail_if_worse:
        raise BadParameter("--metric, --tolerance and --strict need --fail-if-worse")
    models = [load_model(a_path), load_model(b_path)]
    files = resolve_locations(data, encoding)
    options = LabeledReadOptions(target, not no_header, sheet, weight_column)
    sources = make_whole_file_sources(files)
    if should_use_mapreduce(files, is_requested=False):
        read_options = options.to_read_options(list_required_inputs(models))
        with open_executor(None) as executor:
            chunk_infos = split_into_chunks(files, read_options, executor, options.chunk_bytes)
            sources = [info.chunk for info in chunk_infos]
    comparison = compare_files(models, sources, options, group_column, confidence)
    metric_names = [metric.value for metric in metrics] if metrics else None
    regressions = comparison.find_regressions(metric_names, tolerance, strict)
    if as_json:
        print_comparison_json(comparison, group_column, regressions)
    else:
        print_comparison_tables(comparison, (a_path, b_path), group_column)
    if fail_if_worse and regressions:
        for metric in regressions:
            print(format_regression(comparison, metric, tolerance), file=sys.stderr)
        raise Exit(FAILED_CHECK_EXIT_STATUS)
