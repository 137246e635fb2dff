"""`fuzzyserve rollout`, which runs a stored version as a shadow or a canary."""

from collections.abc import Iterator
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option, Typer

from fuzzyserve.cli.options import FAILED_CHECK_EXIT_STATUS, DataDirOption
from fuzzyserve.cli.output import format_display_name, print_table
from fuzzyserve.cli.remote import (
    DropPinnedOption,
    ForceOption,
    JsonOption,
    ModelNameOption,
    UrlOption,
    open_client,
    print_json,
    print_switch_effects,
)
lazy from fuzzyserve.client.types import RolloutResponse
lazy from fuzzyserve.errors import ServiceError
lazy from ruleengine.core.scalars import escape_unprintable

app = Typer(help="Try a stored version on live traffic.", no_args_is_help=True)

_MAX_LISTED_VALUES = 10


@app.command("start")
def start_rollout(
    version: Annotated[int, Argument(help="A stored version, as from `push --no-activate`.")],
    fraction: Annotated[
        float | None, Option(min=0, max=1, help="Let it answer this fraction of the requests.")
    ] = None,
    shadow: Annotated[bool, Option("--shadow", help="Compare it, and answer nothing.")] = False,
    name: ModelNameOption = "default",
    url: UrlOption = None,
    drop_pinned: DropPinnedOption = False,
    force: ForceOption = False,
    data_dir: DataDirOption = None,
) -> None:
    """Start a rollout, or change the fraction of the running one."""
    if shadow == bool(fraction):
        raise BadParameter("pass either --shadow, or a --fraction above 0")
    with open_client(url, data_dir) as client:
        rollout = client.put_rollout(
            version,
            name,
            fraction=fraction or 0,
            shadow=shadow,
            drop_pinned=drop_pinned,
            force=force,
        )
    _check_running(rollout)
    print(_format_state(rollout))
    if rollout["left_behind"]:
        print(f"Examples that only the active version has learned: {rollout['left_behind']:,}")


@app.command("status")
def print_rollout(
    name: ModelNameOption = "default",
    url: UrlOption = None,
    as_json: JsonOption = False,
    data_dir: DataDirOption = None,
) -> None:
    """Compare the two versions. Exit with 3 if the candidate is clearly worse or was stopped."""
    with open_client(url, data_dir) as client:
        rollout = client.get_rollout(name)
    if as_json:
        print_json(rollout)
    else:
        _print_comparison(rollout)
    if rollout["stop_reason"] or rollout["regression"]:
        raise Exit(FAILED_CHECK_EXIT_STATUS)


@app.command("promote")
def promote_rollout(
    name: ModelNameOption = "default",
    url: UrlOption = None,
    drop_pinned: DropPinnedOption = False,
    force: ForceOption = False,
    data_dir: DataDirOption = None,
) -> None:
    """Activate the version of the running rollout, with what it has learned."""
    with open_client(url, data_dir) as client:
        rollout = client.get_rollout(name)
        if not force:
            _check_running(rollout, ". To proceed anyway, pass --force")
        response = client.activate(
            rollout["version"],
            name,
            drop_pinned=drop_pinned,
            force=force,
            if_version=rollout["active"]["version"],
        )
    print(f"{name}: version {rollout['version']} is live")
    print_switch_effects(response)


@app.command("stop")
def delete_rollout(
    name: ModelNameOption = "default", url: UrlOption = None, data_dir: DataDirOption = None
) -> None:
    """End the rollout and delete its results. Its version stays stored."""
    with open_client(url, data_dir) as client:
        version = client.delete_rollout(name)
    print(f"{name}: the rollout of version {version} has ended")


def _check_running(rollout: RolloutResponse, message_suffix: str = "") -> None:
    if rollout["stop_reason"]:
        raise ServiceError(_format_state(rollout) + message_suffix)


def _format_state(rollout: RolloutResponse) -> str:
    subject = f"{rollout['name']}: version {rollout['version']}"
    if rollout["stop_reason"]:
        return f"{subject} was stopped: {escape_unprintable(rollout['stop_reason'])}"
    if rollout["shadow"]:
        return f"{subject} is a shadow"
    return f"{subject} is a canary for {100 * rollout['fraction']:g}% of the requests"


def _print_comparison(rollout: RolloutResponse) -> None:
    print(_format_state(rollout))
    if rollout["regression"] and not rollout["stop_reason"]:
        print(f"It is clearly worse: {rollout['regression']}.")
    skipped = f", and skipped {rollout['skipped']:,}" if rollout["skipped"] else ""
    print(f"Compared {rollout['examples']:,} examples{skipped}.")
    for output, agreement in (
        ("class", rollout["agreement"]),
        ("decision", rollout["decision_agreement"]),
    ):
        if agreement is not None:
            print(f"The {output} is the same in {agreement:.2%}.")
    versions = (rollout["active"], rollout["candidate"])
    rows = [
        *_iter_mix_rows(rollout, "classes", "class"),
        *_iter_mix_rows(rollout, "decisions", "decision"),
        ("errors", *(f"{version['errors']:,}" for version in versions)),
    ]
    difference = rollout["log_loss_difference"]
    if difference:
        rows.append(("log loss", *(f"{version['log_loss']:.4f}" for version in versions)))
    print()
    print_table(("", *(f"version {version['version']}" for version in versions)), rows)
    print()
    if difference:
        print(
            f"On {rollout['labels']:,} labels, the log loss of version {rollout['version']} "
            f"differs by {difference['mean']:+.4f} (95% interval {difference['low']:+.4f} to "
            f"{difference['high']:+.4f}). Lower is better."
        )
    else:
        print("The log loss is unknown until both versions have learned from feedback.")
    if rollout["unlearned"]:
        print(
            f"Version {rollout['version']} rejected {rollout['unlearned']:,} labeled examples. "
            f"The last error: {escape_unprintable(rollout['unlearned_reason'] or '')}"
        )


def _iter_mix_rows(
    rollout: RolloutResponse, output: Literal["classes", "decisions"], heading: str
) -> Iterator[tuple[str, ...]]:
    mixes = (rollout["active"][output], rollout["candidate"][output])
    values = sorted(mixes[0] | mixes[1], key=lambda value: -sum(mix.get(value, 0) for mix in mixes))
    for value in values[:_MAX_LISTED_VALUES]:
        fractions = (mix.get(value, 0) / max(1, sum(mix.values())) for mix in mixes)
        yield f"{heading} {format_display_name(value)}", *(f"{item:.1%}" for item in fractions)
