"""The `fuzzyserve` command. Its modules import the library lazily, so that `--help` is fast."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from io import TextIOWrapper
from typing import Annotated, cast
lazy from importlib.metadata import version

import typer

from fuzzyserve.cli import (
    classify,
    compare,
    decisions,
    drift,
    evaluate,
    export,
    policy,
    predict,
    remote,
    report,
    rollout,
    rules,
    serve,
    train,
    transfer,
)
from fuzzyserve.cli.learner_options import FLAG_BY_LEARNER_PARAMETER
lazy from fuzzyserve.cli.compilation import monitor_compilation
lazy from fuzzyserve.errors import ServiceError
lazy from ruleengine.core.learner import ParameterConflictError
lazy from ruleengine.utils.errors import InputError

# The parameters that library errors recommend, in backticks. `error.field` alone cannot select a
# flag, because it often holds the name of a data column, which may be "target" or "format".
_FLAG_BY_PARAMETER = {
    **{f"`{name}`": flag for name, flag in FLAG_BY_LEARNER_PARAMETER.items()},
    "`encoding`": "--encoding",
    "`format`": "--format",
    "`header=False`": "--no-header",
    "`keep_empty=True`": "--keep-empty",
    "`sample_weight`": "--weight-column",
    "`target`": "--target",
    "`worksheet`": "--sheet",
}

app = typer.Typer(
    help="Classify with fuzzy rules that explain every prediction.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fuzzyserve {version('fuzzyserve')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _add_compile_monitor(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command that runs kernels, to report compilation. The server logs it instead."""

    @wraps(command)
    def run_command(**arguments: object) -> None:
        with monitor_compilation(str(arguments.get("method", ""))):
            command(**arguments)

    return run_command


app.command()(serve.serve)
for command in (
    train.train,
    predict.predict,
    evaluate.evaluate,
    compare.compare,
    rules.rules,
    export.export,
    transfer.transfer,
    report.report,
):
    app.command()(_add_compile_monitor(command))
app.command()(remote.push)
app.command()(remote.pull)
app.add_typer(policy.app, name="policy")
app.add_typer(rollout.app, name="rollout")
app.command("drift")(drift.print_drift)
app.command()(classify.classify)
app.command("feedback")(decisions.send_feedback_file)
app.add_typer(decisions.app, name="decision")


def format_error(error: Exception) -> str:
    """Return the message of `error`, with command-line flags in place of Python parameters."""
    message = str(error)
    field = getattr(error, "field", None)
    if field in FLAG_BY_LEARNER_PARAMETER and message.startswith(f"{field} "):
        message = FLAG_BY_LEARNER_PARAMETER[field] + message.removeprefix(field)
    for parameter, flag in _FLAG_BY_PARAMETER.items():
        message = message.replace(parameter, flag)
    return f"error: {message}"


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    atexit.register(gc.freeze)  # collecting numba's objects at exit takes 0.2 s
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    try:
        app()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except MemoryError:
        sys.exit("error: the data does not fit in memory")
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        sys.exit(f"error: {message}")
    except Exception as error:
        if not isinstance(error, InputError | ServiceError):
            raise
        print(format_error(error), file=sys.stderr)
        sys.exit(2 if isinstance(error, ParameterConflictError) else 1)
