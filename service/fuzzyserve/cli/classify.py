"""`fuzzyserve classify`, which classifies on a running server."""

import sys
from pathlib import Path
from typing import Annotated, Any
lazy import json

from typer import Argument, BadParameter, Option

from fuzzyserve.cli.options import DataDirOption
from fuzzyserve.cli.remote import ModelNameOption, UrlOption, open_client, print_json
lazy from fuzzyserve.client.batch import Batch
lazy from fuzzyserve.errors import ServiceError


def classify(
    data: Annotated[
        Path | None, Argument(help="An NDJSON or CSV file, gzipped or not; - for standard input.")
    ] = None,
    features: Annotated[
        str | None, Option(metavar="JSON", help="One example's features, instead of DATA.")
    ] = None,
    identifier: Annotated[
        str | None, Option("--id", metavar="ID", help="The id of the example in --features.")
    ] = None,
    record: Annotated[
        bool, Option("--record", help="Store each example and its response under its id.")
    ] = False,
    counterfactual: Annotated[
        bool, Option("--counterfactual", help="Add what would change the decision of --features.")
    ] = False,
    explain: Annotated[bool, Option("--explain", help="Add the reasons and the rule.")] = False,
    reasons: Annotated[
        int | None, Option(metavar="N", help="Explain with up to N reasons.")
    ] = None,
    version: Annotated[
        int | None, Option(metavar="N", help="Ask this stored version instead of the served one.")
    ] = None,
    name: ModelNameOption = "default",
    url: UrlOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Classify one example or a file on a server, writing JSON to standard output."""
    if (data is None) == (features is None):
        raise BadParameter("pass either DATA or --features")
    if features is None and (counterfactual or identifier is not None):
        raise BadParameter(
            "--id and --counterfactual need --features; DATA has a column or key 'id'"
        )
    options: dict[str, Any] = {
        "model": name,
        "explain": explain,
        "reasons": reasons,
        "record": record,
        "version": version,
    }
    with open_client(url, data_dir) as client:
        if features is not None:
            values = _parse_features(features)
            print_json(
                client.classify(values, id=identifier, counterfactual=counterfactual, **options)
            )
        else:
            source = sys.stdin.buffer if str(data) == "-" else str(data)
            _print_batch(client.classify_batch(source, keep_errors=True, **options))


def _parse_features(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadParameter(f"not JSON: {error}", param_hint="--features") from None


def _print_batch(batch: Batch) -> None:
    for line in batch:
        print_json(line, indent=None)
    if error_count := batch.summary["errors"]:
        raise ServiceError(
            f"{error_count:,} of {batch.summary['rows']:,} rows failed; their lines have 'error'"
        )
