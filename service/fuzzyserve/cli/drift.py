"""`fuzzyserve drift`, which compares a served model's inputs with its reference distributions."""

from typing import Annotated, Any

from typer import Exit, Option

from fuzzyserve.cli.options import FAILED_CHECK_EXIT_STATUS, DataDirOption
from fuzzyserve.cli.output import format_display_name, print_table
from fuzzyserve.cli.remote import JsonOption, ModelNameOption, UrlOption, open_client, print_json
lazy from fuzzyserve.client.types import DriftResponse

_SUMMARY_BY_STATUS = {
    "no_reference": "has no reference yet; its first window becomes one",
    "too_few_rows": "has served too few rows to tell",
    "stable": "is stable",
    "drifted": "has drifted",
}


def print_drift(
    name: ModelNameOption = "default",
    url: UrlOption = None,
    version: Annotated[int | None, Option(metavar="N", help="Default: the active one.")] = None,
    hours: Annotated[
        int | None, Option(metavar="N", help="Use all rows of N hours, not the latest rows.")
    ] = None,
    limit: Annotated[int, Option(min=0, metavar="N", help="List at most N features.")] = 20,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help=f"Exit with {FAILED_CHECK_EXIT_STATUS} on drift.")
    ] = False,
    reset: Annotated[
        bool, Option("--reset", help="First empty the window, and a first-window reference.")
    ] = False,
    as_json: JsonOption = False,
    data_dir: DataDirOption = None,
) -> None:
    """Show which served inputs have drifted."""
    with open_client(url, data_dir) as client:
        if reset:
            client.reset_drift(name, version=version)
        drift = client.get_drift(name, version=version, limit=limit, hours=hours)
    if as_json:
        print_json(drift)
    else:
        _print_report(drift)
    if fail_on_drift and drift["status"] == "drifted":
        raise Exit(FAILED_CHECK_EXIT_STATUS)


def _print_report(drift: DriftResponse) -> None:
    summary = _SUMMARY_BY_STATUS[drift["status"]]
    row_count = drift["window"]["rows"]
    print(f"{drift['model']}: version {drift['version']} {summary} ({row_count:,} rows)")
    if drift["predictions"]["score"] is None:
        return
    rows = [_format_row(format_display_name(item["name"]), item) for item in drift["features"]]
    rows.append(_format_row("(predictions)", drift["predictions"]))
    print()
    print_table(
        ("feature", "drifted", "largest change", "PSI", "missing", "unseen"),
        rows,
        left_aligned_count=3,
    )


def _format_row(name: str, item: dict[str, Any]) -> tuple[str, ...]:
    largest = max(item["bins"], key=lambda values: abs(values["current"] - values["reference"]))
    change = (
        f"{format_display_name(largest['label'])}: "
        f"{largest['reference']:.1%} -> {largest['current']:.1%}"
    )
    return (
        name,
        "yes" if item["drifted"] else "no",
        change if item["drifted"] else "",
        f"{item['score']:.3f}",
        *(f"{item[key]['current']:.1%}" if key in item else "" for key in ("missing", "unseen")),
    )
