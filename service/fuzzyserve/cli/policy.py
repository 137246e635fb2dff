"""`fuzzyserve policy`, which manages a served model's policy."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from fuzzyserve.cli.options import DataDirOption
from fuzzyserve.cli.output import print_table
from fuzzyserve.cli.remote import ModelNameOption, UrlOption, open_client, print_json
lazy from ruleengine.policy.spec import READ_ONLY_KEYS

app = Typer(help="Manage a served model's policy.", no_args_is_help=True)


IfRevisionOption = Annotated[
    int | None,
    Option(min=0, metavar="N", help="Fail unless the policy has this revision; 0 for no policy."),
]


@app.command("put")
def put_policy(
    file: Annotated[Path, Argument(metavar="FILE", help="The policy, as JSON.")],
    name: ModelNameOption = "default",
    url: UrlOption = None,
    if_revision: IfRevisionOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Upload a policy."""
    with open_client(url, data_dir) as client:
        response = client.put_policy(file, name, if_revision=if_revision)
    print(f"{name}: policy revision {response['revision']} is live")


@app.command("get")
def print_policy(
    name: ModelNameOption = "default",
    url: UrlOption = None,
    revision: Annotated[int | None, Option(metavar="N", help="Default: the current one.")] = None,
    data_dir: DataDirOption = None,
) -> None:
    """Print the policy as JSON, which `put` and `--policy` accept."""
    with open_client(url, data_dir) as client:
        policy = client.get_policy(name, revision=revision)
    print(f"{name}: policy revision {policy['revision']}", file=sys.stderr)
    print_json({key: value for key, value in policy.items() if key not in READ_ONLY_KEYS})


@app.command("history")
def print_policy_history(
    name: ModelNameOption = "default", url: UrlOption = None, data_dir: DataDirOption = None
) -> None:
    """List the policy's revisions."""
    with open_client(url, data_dir) as client:
        history = client.get_policy_history(name)
    rows = (
        (str(entry["revision"]), entry["created"], "delete" if entry["deleted"] else "put")
        for entry in history
    )
    print_table(("revision", "created", "change"), rows, left_aligned_count=3)


@app.command("delete")
def delete_policy(
    name: ModelNameOption = "default",
    url: UrlOption = None,
    if_revision: IfRevisionOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Stop applying the policy. Its revisions remain readable."""
    with open_client(url, data_dir) as client:
        response = client.delete_policy(name, if_revision=if_revision)
    print(f"{name}: the policy is deleted as of revision {response['revision']}")
