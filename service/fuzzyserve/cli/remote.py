"""`fuzzyserve push` and `fuzzyserve pull`, and helpers for all commands that call a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
lazy import json

from typer import Argument, Option

from fuzzyserve.cli.options import DataDirOption, ModelFileArgument
lazy from fuzzyserve.client.client import Client
lazy from fuzzyserve.client.errors import ClientError
lazy from fuzzyserve.client.transport import load_admin_token
lazy from fuzzyserve.client.types import SwitchResponse
lazy from fuzzyserve.errors import ServiceError
lazy from fuzzyserve.settings import load_settings

ModelNameOption = Annotated[str, Option(help="The model's name on the server.")]
UrlOption = Annotated[str | None, Option(help="The server. Default: http://127.0.0.1:8000.")]
DropPinnedOption = Annotated[
    bool, Option("--drop-pinned", help="Do not migrate pinned rules to the new version.")
]
ForceOption = Annotated[
    bool, Option("--force", help="Proceed even if it breaks callers, or did worse in a rollout.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the server's whole response as JSON.")]

_MAX_RETRIES = 2  # low, because the commands are interactive
# The parameters that the server's errors recommend.
_FLAG_BY_QUERY_PARAMETER = {
    "?force=true": "--force",
    "?model=": "--name ",
    "?pinned=drop": "--drop-pinned",
}


@contextmanager
def open_client(
    url: str | None, data_dir: Path | None, use_admin_token: bool = False
) -> Iterator[Client]:
    """With `use_admin_token`, the admin token also goes to the classification routes."""
    try:
        token = (
            load_admin_token(load_settings(url=url, data_dir=data_dir)) if use_admin_token else None
        )
        with Client(url, token=token, data_dir=data_dir, retries=_MAX_RETRIES) as client:
            yield client
    except ClientError as error:
        message = str(error)
        for parameter, flag in _FLAG_BY_QUERY_PARAMETER.items():
            message = message.replace(parameter, flag)
        raise ServiceError(message) from None


def print_json(value: object, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent, ensure_ascii=False))


def push(
    file: ModelFileArgument,
    name: ModelNameOption = "default",
    url: UrlOption = None,
    activate: Annotated[bool, Option(help="Switch to it, or only store it.")] = True,
    drop_pinned: DropPinnedOption = False,
    force: ForceOption = False,
    note: Annotated[
        str | None, Option(help="Shown in the list of versions. Default: the file's name.")
    ] = None,
    data_dir: DataDirOption = None,
) -> None:
    """Upload a model as a new version."""
    with open_client(url, data_dir) as client:
        response = client.push(
            file, name, activate=activate, drop_pinned=drop_pinned, force=force, note=note
        )
    print(
        f"{name}: version {response['version']} is {'live' if activate else 'stored, not active'}"
    )
    print_switch_effects(response)


def print_switch_effects(response: SwitchResponse) -> None:
    if "ended_rollout" in response:
        print(f"The rollout of version {response['ended_rollout']} has ended")
    if "left_behind" in response:
        print(f"Learned examples that stay in the version before: {response['left_behind']:,}")
    if "carried" in response:
        print(f"Pinned rules carried over: {response['carried']:,}")
    if "pruned" in response:
        print(f"Old versions deleted: {', '.join(map(str, response['pruned']))}")


def pull(
    file: Annotated[Path, Argument(metavar="FILE", help="The model file to write.")],
    name: ModelNameOption = "default",
    url: UrlOption = None,
    version: Annotated[int | None, Option(help="Default: the active one.")] = None,
    data_dir: DataDirOption = None,
) -> None:
    """Download a model."""
    with open_client(url, data_dir) as client:
        pulled_version = client.pull(file, name, version=version)
    print(f"{name}: version {pulled_version} is in {file}")
