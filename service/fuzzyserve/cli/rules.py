"""`fuzzyserve rules`."""

import io
import sys
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Annotated, Literal

from typer import Option

from fuzzyserve.cli.options import ModelFileArgument
from ruleengine.core.registry import KINDS
lazy from ruleengine.core.persistence import MAX_JSON_BYTES, load_model, read_model
lazy from ruleengine.utils.errors import InputError, ModelFormatError


def encode_rule_base_json(lines: Iterable[str]) -> bytes:
    """Return `lines` as UTF-8, or raise `InputError` if `read_model` would reject them."""
    buffer = io.BytesIO()
    try:
        for line in lines:
            buffer.write(f"{line}\n".encode())
            if buffer.tell() > MAX_JSON_BYTES:
                break  # enough for `read_model` to reject it, so memory stays bounded
        read_model(buffer)
    except ModelFormatError as error:
        raise InputError(
            f"nothing was written, because the JSON could not be read back ({error}). To copy the "
            "model, push the model file itself; to edit it, use /rules, or export fewer rules "
            "with --limit"
        ) from None
    return buffer.getvalue()


def rules(
    file: ModelFileArgument,
    output_format: Annotated[
        Literal["text", "markdown", "json"],
        Option("--format", help="JSON can be edited and pushed."),
    ] = "text",
    limit: Annotated[
        int | None, Option(min=0, help="Only the rules with the most examples.")
    ] = None,
) -> None:
    """Print a model's rules as text."""
    model = load_model(file)
    printer = KINDS[model.manifest.kind].printer
    if printer is None:
        raise InputError(f"{file} is not a rule base")
    lines = resolve_name(printer)(model, output_format, limit)
    if output_format == "json":
        sys.stdout.buffer.write(encode_rule_base_json(lines))
    else:
        sys.stdout.writelines(f"{line}\n" for line in lines)
