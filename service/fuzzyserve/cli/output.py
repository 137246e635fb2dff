"""Terminal output: progress, and tables whose cells are never interpreted as markup."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
lazy from rich.table import Column, Table
lazy from rich.text import Text

lazy from ruleengine.core.scalars import Scalar, escape_unprintable, format_scalar

_MAX_NAME_LENGTH = 40
_UNLIMITED_WIDTH = 10_000  # a wrapped line is better than a truncated number


@contextmanager
def show_progress(first_step: str) -> Iterator[Callable[[str], object]]:
    """Yield a callback that reports a step on stderr: live on a terminal, else one per line."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step: console.print(Text(step))
        return
    columns = (SpinnerColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task(first_step, total=None)
        yield lambda step: progress.update(task, description=step)


def format_display_name(value: Scalar) -> str:
    """Format a name or class with a bounded length and with control characters escaped."""
    text = format_scalar(value)
    if len(text) > _MAX_NAME_LENGTH:
        text = f"{text[:_MAX_NAME_LENGTH]}..."
    return escape_unprintable(text)


def format_optional_name(value: Scalar | None, placeholder: str) -> str:
    return placeholder if value is None else format_display_name(value)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], left_aligned_count: int = 1
) -> None:
    """Print a table with the first `left_aligned_count` columns left-aligned, the rest right."""
    columns = (
        Column(Text(heading), justify="left" if column_index < left_aligned_count else "right")
        for column_index, heading in enumerate(headings)
    )
    table = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=_UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(map(str.rstrip, captured.get().splitlines())))
