"""Options that several commands share, and the helpers that interpret them."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

lazy from ruleengine.io.chunking import fits_in_memory
lazy from ruleengine.io.chunks import WholeFileChunk
lazy from ruleengine.io.paths import FileLocation
lazy from ruleengine.io.table import TableSource
lazy from ruleengine.policy.spec import MAX_DOCUMENT_BYTES, Policy, parse_policy
lazy from ruleengine.utils.errors import InputError
lazy from ruleengine.utils.files import check_writable

FAILED_CHECK_EXIT_STATUS = 3  # 1 is an error, and 2 a mistake in the arguments
DEFAULT_ENCODING = "utf-8"  # importing the library's constant would slow down `--help`
DATA_FORMATS_HELP = "CSV, TSV, JSON, NDJSON, Parquet, xlsx, ARFF or KEEL"

ModelFileArgument = Annotated[
    Path, Argument(metavar="FILE", help="A model file or a JSON rule base.")
]
DataDirOption = Annotated[
    Path | None, Option(help="The directory of the admin token and the embedded Redis's data.")
]
TargetOption = Annotated[str, Option(metavar="COLUMN", help="The column that holds the class.")]
WeightColumnOption = Annotated[
    str | None, Option(metavar="COLUMN", help="The column of row weights. It is not a feature.")
]
WorksheetOption = Annotated[
    str | None, Option(metavar="NAME", help="The worksheet to read, if a workbook has several.")
]
EncodingOption = Annotated[
    str, Option(metavar="NAME", help="The encoding of text files, such as cp1252 or utf-16.")
]
NoHeaderOption = Annotated[
    bool, Option("--no-header", help="The first row is data. Columns are then x0, x1, ...")
]
PolicyOption = Annotated[
    Path | None,
    Option("--policy", metavar="FILE", help="A JSON policy that turns predictions into decisions."),
]
SchedulerOption = Annotated[
    str | None,
    Option(metavar="ADDRESS|local", help="Run on this Dask cluster, or on a new local one."),
]
MapCountOption = Annotated[
    int | None, Option(min=1, metavar="N", help="Train on N partitions of the rows, then fuse.")
]
FusionOption = Annotated[
    Literal["exact", "average", "max"],
    Option(help="How the maps' rules are fused. Only exact does not depend on --maps."),
]


def should_use_mapreduce(files: list[FileLocation], is_requested: bool) -> bool:
    """Return whether to process `files` in chunks: on request, or if they exceed memory."""
    if is_requested and any(file.is_local and not Path(file.address).is_file() for file in files):
        raise BadParameter("a pipe cannot be read in chunks; save its data as a file")
    return is_requested or not fits_in_memory(files)


def make_whole_file_sources(files: list[FileLocation]) -> list[TableSource]:
    return list(map(WholeFileChunk, files))


def load_policy(path: Path | None) -> Policy | None:
    if path is None:
        return None
    with path.open("rb") as file:
        document = file.read(MAX_DOCUMENT_BYTES + 1)
    try:
        return parse_policy(document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def check_output_path(output_path: Path, inputs: list[FileLocation]) -> None:
    """Check that `output_path` is writable and is not one of `inputs`."""
    check_writable(output_path)
    if output_path.exists() and any(
        file.is_local and output_path.samefile(file.address) for file in inputs
    ):
        raise BadParameter("the output would overwrite the data", param_hint="--out")
