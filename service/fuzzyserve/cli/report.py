"""`fuzzyserve report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fuzzyserve.cli.options import (
    DEFAULT_ENCODING,
    EncodingOption,
    ModelFileArgument,
    NoHeaderOption,
    TargetOption,
    WorksheetOption,
    check_output_path,
)
lazy from ruleengine.core.persistence import load_model
lazy from ruleengine.io.paths import resolve_locations
lazy from ruleengine.mapreduce.partitioning import LabeledReadOptions
lazy from ruleengine.report.render import render_report
lazy from ruleengine.report.statistics import compute_report_statistics
lazy from ruleengine.utils.files import open_atomic
lazy from ruleengine.utils.imports import import_optional


def report(
    file: ModelFileArgument,
    data: Annotated[list[str], Argument(help="Files of labelled rows.")],
    target: TargetOption,
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    no_header: NoHeaderOption = False,
    sheet: WorksheetOption = None,
    encoding: EncodingOption = DEFAULT_ENCODING,
) -> None:
    """Write an HTML report of a model's performance on data files."""
    # Report a missing extra before the lazy imports of `ruleengine.report` fail on it.
    for module in ("matplotlib", "jinja2"):
        import_optional(module, "report", "a report")

    files = resolve_locations(data, encoding)
    check_output_path(out, [*files, *resolve_locations([file])])
    model = load_model(file)
    read_options = LabeledReadOptions(target, not no_header, sheet)
    statistics = compute_report_statistics(model, files, read_options)
    data_file_names = [Path(location.name).name for location in files]
    html = render_report(model, statistics, file.name, data_file_names)
    with open_atomic(out) as output_file:
        output_file.write(html.encode(errors="replace"))
    evaluation = statistics.evaluation
    print(f"{out}: {evaluation.rows:,} rows, accuracy {evaluation.accuracy:.1%}")
