"""`fuzzyserve decision` and `fuzzyserve feedback`, which work on recorded decisions."""

from typing import Annotated

from typer import Argument, Option, Typer

from fuzzyserve.cli.options import (
    DATA_FORMATS_HELP,
    DEFAULT_ENCODING,
    DataDirOption,
    EncodingOption,
    NoHeaderOption,
    TargetOption,
    WorksheetOption,
)
from fuzzyserve.cli.remote import ModelNameOption, UrlOption, open_client, print_json
lazy from fuzzyserve.client.feedback_file import match_class
lazy from fuzzyserve.client.types import FeedbackResponse
lazy from fuzzyserve.errors import ServiceError

app = Typer(help="Read, label or erase one recorded decision.", no_args_is_help=True)

IdArgument = Annotated[str, Argument(metavar="ID", help="The id under which it was recorded.")]


@app.command("get")
def print_decision(
    identifier: IdArgument,
    name: ModelNameOption = "default",
    url: UrlOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Print the features, the response and any feedback, as JSON."""
    with open_client(url, data_dir) as client:
        print_json(client.get_decision(identifier, name))


@app.command("feedback")
def send_feedback(
    identifier: IdArgument,
    class_name: Annotated[str, Argument(metavar="CLASS", help="The true class.")],
    name: ModelNameOption = "default",
    url: UrlOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Send the true class."""
    with open_client(url, data_dir, use_admin_token=True) as client:
        class_value = match_class(class_name, client.metadata(name)["classes"])
        _print_feedback_result(client.send_feedback(identifier, class_value, model=name))


@app.command("delete")
def delete_decision(
    identifier: IdArgument,
    name: ModelNameOption = "default",
    url: UrlOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Erase the record."""
    with open_client(url, data_dir) as client:
        client.delete_decision(identifier, name)
    print(f"{name}: decision {identifier} is erased")


def send_feedback_file(
    data: Annotated[
        str, Argument(help=f"A data file, directory or glob pattern: {DATA_FORMATS_HELP}.")
    ],
    id_column: Annotated[
        str, Option("--id", metavar="COLUMN", help="The column that holds the recorded id.")
    ] = "id",
    target: TargetOption = "class",
    name: ModelNameOption = "default",
    url: UrlOption = None,
    no_header: NoHeaderOption = False,
    sheet: WorksheetOption = None,
    encoding: EncodingOption = DEFAULT_ENCODING,
    data_dir: DataDirOption = None,
) -> None:
    """Send the true classes of recorded decisions from a data file."""
    with open_client(url, data_dir) as client:
        response = client.send_feedback_file(
            data,
            id_column=id_column,
            class_column=target,
            model=name,
            has_header=not no_header,
            worksheet=sheet,
            encoding=encoding,
        )
    _print_feedback_result(response)


def _print_feedback_result(response: FeedbackResponse) -> None:
    """Print `response`. Fail if a label was rejected, or if no id matched a record."""
    print_json(response)
    if "rejected" in response:
        raise ServiceError(f"labels rejected by the server: {len(response['rejected']):,}")
    if response["unknown"] and not (response["learned"] or response["duplicates"]):
        raise ServiceError(
            "no id matches a record; check --name, and that records have not expired"
        )
