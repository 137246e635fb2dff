"""`fuzzyserve transfer`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fuzzyserve.cli.options import (
    DEFAULT_ENCODING,
    EncodingOption,
    ModelFileArgument,
    NoHeaderOption,
    WorksheetOption,
    check_output_path,
    make_whole_file_sources,
)
from fuzzyserve.cli.output import show_progress
lazy from ruleengine.core.persistence import load_model, save_model
lazy from ruleengine.core.scalars import escape_unprintable
lazy from ruleengine.io.paths import resolve_locations
lazy from ruleengine.io.prediction_data import find_target_column, read_update_files
lazy from ruleengine.preprocessing.frames import get_feature_columns
lazy from ruleengine.preprocessing.schema_extension import encode_examples
lazy from ruleengine.transfer.pipeline import TransferReport, transfer_model
lazy from ruleengine.transfer.selection import get_transfer_adapter

_MAX_LISTED_FEATURES = 20


def transfer(
    file: ModelFileArgument,
    data: Annotated[str, Argument(help="Labelled rows from the new domain.")],
    out: Annotated[Path, Option(metavar="FILE", help="The model file to write.")],
    target: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The class column. Default: the only non-input column."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    no_header: NoHeaderOption = False,
    sheet: WorksheetOption = None,
    encoding: EncodingOption = DEFAULT_ENCODING,
) -> None:
    """Adapt a rule model to a new domain, from a few labelled rows."""
    files = resolve_locations([data], encoding)
    check_output_path(out, files)
    sources = make_whole_file_sources(files)
    with show_progress("Reading") as progress:
        source_model = load_model(file)
        manifest = source_model.manifest
        get_transfer_adapter(manifest)  # rejects an unsupported model before the rows are read
        target = target or find_target_column(sources[0], manifest, not no_header, sheet)
        frame, classes = read_update_files(sources, manifest, target, not no_header, sheet)
        examples = encode_examples(manifest, get_feature_columns(frame, manifest), classes)
        model, report = transfer_model(list(source_model.iter_changes()), examples, progress)
    save_model(model, out)
    print(report.model_dump_json() if as_json else "\n".join(_format_transfer_report(report, out)))


def _format_transfer_report(report: TransferReport, output_path: Path) -> list[str]:
    lines = [f"Features whose labels moved: {len(report.moved) or 'none'}"]
    for shift in report.moved[:_MAX_LISTED_FEATURES]:
        sign = "-" if shift.offset < 0 else "+"
        lines.append(
            f"  {escape_unprintable(shift.feature)}: x becomes {shift.scale:.4g} * x "
            f"{sign} {abs(shift.offset):.4g}"
        )
    if len(report.moved) > _MAX_LISTED_FEATURES:
        lines.append("  and more, which --json lists")
    if report.unmovable:
        lines.append(
            f"Features that cannot move, as the model records no mean and deviation of them: "
            f"{len(report.unmovable):,}"
        )
    return [
        *lines,
        f"Learning from {report.rows:,} rows: {report.learned or 'nothing that was tried helped'}",
        f"{output_path}: {report.rules_after:,} rules, from {report.rules_before:,}; "
        f"the graphs differ by {report.difference:.3f}",
        f"Accuracy on {report.tested_rows:,} held-out rows: {report.accuracy_before:.1%} before, "
        f"{report.accuracy_after:.1%} after",
    ]
