"""`fuzzyserve predict`."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

from fuzzyserve.cli.options import (
    DATA_FORMATS_HELP,
    DEFAULT_ENCODING,
    EncodingOption,
    ModelFileArgument,
    NoHeaderOption,
    PolicyOption,
    SchedulerOption,
    WorksheetOption,
    load_policy,
    make_whole_file_sources,
    should_use_mapreduce,
)
from ruleengine.core.reasons import DEFAULT_REASON_COUNT, MAX_REASON_COUNT
lazy from ruleengine.core.persistence import load_model
lazy from ruleengine.io.paths import resolve_locations
lazy from ruleengine.io.prediction_data import write_predictions
lazy from ruleengine.mapreduce.prediction import predict_in_chunks
lazy from ruleengine.policy.spec import check_policy


def predict(
    file: ModelFileArgument,
    data: Annotated[
        str, Argument(help=f"A data file, directory or glob pattern: {DATA_FORMATS_HELP}.")
    ],
    identifiers: Annotated[
        list[str] | None,
        Option("--id", metavar="COLUMN", help="Copy this column to the output. Repeatable."),
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Add each row's reasons, and its rule or neighbourhood.")
    ] = False,
    reasons: Annotated[
        int | None,
        Option(
            "--reasons",
            metavar="N",
            min=0,
            max=MAX_REASON_COUNT,
            help=f"Explain with up to N reasons, instead of {DEFAULT_REASON_COUNT}.",
        ),
    ] = None,
    keep_empty: Annotated[
        bool, Option("--keep-empty", help="Output no class for a row of only missing values.")
    ] = False,
    policy_path: PolicyOption = None,
    no_header: NoHeaderOption = False,
    sheet: WorksheetOption = None,
    encoding: EncodingOption = DEFAULT_ENCODING,
    scheduler: SchedulerOption = None,
) -> None:
    """Classify a data file, writing CSV to standard output."""
    model = load_model(file)
    if policy := load_policy(policy_path):
        check_policy(policy, model.manifest)
    files = resolve_locations([data], encoding)
    output = sys.stdout.buffer
    options: dict[str, Any] = {
        "has_header": not no_header,
        "explain": explain or reasons is not None,
        "reason_count": DEFAULT_REASON_COUNT if reasons is None else reasons,
        "identifiers": identifiers or [],
        "worksheet": sheet,
        "keep_empty": keep_empty,
        "policy": policy,
    }
    if should_use_mapreduce(files, bool(scheduler) or len(files) > 1):
        imputed_counts = predict_in_chunks(model, files, output, scheduler, **options)
    else:
        source = make_whole_file_sources(files)[0]
        imputed_counts = write_predictions(model, source, output, **options)
    for name, count in imputed_counts.items():
        noun = "value" if count == 1 else "values"
        print(f"Imputed {count:,} missing {noun} of {name!r}.", file=sys.stderr)
