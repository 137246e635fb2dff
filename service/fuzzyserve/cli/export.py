"""`fuzzyserve export`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Option

from fuzzyserve.cli.options import ModelFileArgument
lazy from ruleengine.sql.export import export_sql
lazy from ruleengine.utils.files import open_atomic

_JIT_NOTICE = "Run `SET jit = off` before this query: PostgreSQL can take minutes to compile it."


def export(
    file: ModelFileArgument,
    _: Annotated[Literal["sql"], Option("--format")] = "sql",
    dialect: Annotated[
        Literal["duckdb", "postgres"], Option(help="The database that will run the query.")
    ] = "duckdb",
    table: Annotated[
        str, Option(metavar="NAME", help="The table or view to score, such as sales.leads.")
    ] = "data",
    identifiers: Annotated[
        list[str] | None,
        Option("--id", metavar="COLUMN", help="Copy this column to the result. Repeatable."),
    ] = None,
    output_path: Annotated[
        Path | None,
        Option("--output", "--out", metavar="FILE", help="Default: standard output."),
    ] = None,
) -> None:
    """Write an additive or compact model as one SQL query."""
    if output_path and output_path.exists() and output_path.samefile(file):
        raise BadParameter("the output would overwrite the model", param_hint="--output")
    query = export_sql(file, table, dialect=dialect, ids=identifiers or []).encode()
    if dialect == "postgres":
        print(_JIT_NOTICE, file=sys.stderr)
    if output_path is None:
        sys.stdout.buffer.write(query)
        return
    with open_atomic(output_path) as output:
        output.write(query)
