"""Rejects data files that expand beyond a size limit."""

import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import Element, iterparse

from ruleengine.io.table import SourceInfo
from ruleengine.utils.errors import InputError

MAX_COLUMNS = 100_000

_MIN_EXPANSION_LIMIT = 1 << 27
_MAX_EXPANSION_RATIO = 200
_MIN_CELL_XML_BYTES = len('<c t="s"><v>0</v></c>')


def get_expansion_limit(file_bytes: int) -> int:
    return max(_MIN_EXPANSION_LIMIT, _MAX_EXPANSION_RATIO * file_bytes)


def check_expansion_ratio(
    source: SourceInfo, file_bytes: int, expanded_size: int, unit: str
) -> None:
    if expanded_size > get_expansion_limit(file_bytes):
        raise InputError(
            f"{source} unpacks to over {_MIN_EXPANSION_LIMIT:,} {unit} and over "
            f"{_MAX_EXPANSION_RATIO} for each of its bytes, which is the limit; "
            "if that is intended, save it as plain CSV"
        )


def check_column_count(source: SourceInfo, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(f"{source} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}")


def measure_shared_strings(archive: zipfile.ZipFile, limit: int) -> int:
    """Return the total characters in the cells that refer to a workbook's shared strings.

    If a cheaper upper bound is at most `limit`, return that bound instead.
    """
    members = archive.infolist()
    lengths = [
        sum(map(len, string.itertext()))
        for member in members
        if member.filename.lower().endswith("sharedstrings.xml")
        for string in _iter_xml_elements(archive, member, "si")
    ]
    max_cells = sum(member.file_size for member in members) // _MIN_CELL_XML_BYTES
    max_length = max(lengths, default=0)
    if max_length * max_cells <= limit:
        return max_length * max_cells
    length_by_index = {str(index): length for index, length in enumerate(lengths)}
    return sum(
        length_by_index.get(cell.findtext("{*}v", ""), max_length)
        for member in members
        if _is_worksheet(archive, member)
        for cell in _iter_xml_elements(archive, member, "c")
        if cell.get("t") == "s" and len(cell)
    )


def _is_worksheet(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    """Check the content of `member`, because a worksheet may have any file name."""
    return b"sheetData" in archive.read(member)


def _iter_xml_elements(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, tag: str
) -> Iterator[Element]:
    with archive.open(member) as file:
        for _, element in iterparse(file):
            local_name = element.tag.rpartition("}")[2]
            if local_name == tag:
                yield element
            if local_name in (tag, "row"):
                element.clear()
