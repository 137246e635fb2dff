"""`fuzzyserve serve`."""

from typing import Annotated

from typer import Option

from fuzzyserve.cli.options import DataDirOption
lazy from fuzzyserve.server.main import run_server
lazy from fuzzyserve.settings import load_settings


def serve(
    demo: Annotated[bool, Option("--demo", help="Also serve three example models.")] = False,
    host: Annotated[str | None, Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="Default: 8000. With 0, any free port.")] = None,
    workers: Annotated[int | None, Option(help="Worker processes. Default: 1.")] = None,
    redis_url: Annotated[
        str | None, Option(help="Redis 7.0 or later, or Valkey. Default: run an embedded one.")
    ] = None,
    data_dir: DataDirOption = None,
) -> None:
    """Run the HTTP service."""
    options = {"host": host, "port": port, "workers": workers, "redis_url": redis_url}
    run_server(load_settings(demo=demo or None, data_dir=data_dir, **options))
