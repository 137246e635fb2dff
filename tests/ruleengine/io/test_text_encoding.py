import gzip
import json

import pytest

from ruleengine import ChiClassifier, InputError
from ruleengine.io import text_encoding
from ruleengine.mapreduce.partitioning import LabeledReadOptions
from ruleengine.mapreduce.training import JobConfig, train_in_chunks

ROWS = [(index, "Orléans €", "ab"[index % 2]) for index in range(20)]
BODY = "".join(f'{size},"{town}",{kind}\r\n' for size, town, kind in ROWS)
RECORDS = [dict(zip(("size", "town", "kind"), row, strict=True)) for row in ROWS]
TEXTS = {
    "a.csv": "size,town,kind\r\n" + BODY,
    "a.json": json.dumps(RECORDS, ensure_ascii=False),
    "a.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "a.dat": "@attribute size real\n@attribute town string\n@attribute kind {a,b}\n@data\n" + BODY,
}


@pytest.fixture(autouse=True)
def _split_characters_between_blocks(monkeypatch):
    monkeypatch.setattr(text_encoding, "_READ_CHUNK_BYTES", 37)


@pytest.mark.parametrize("encoding", ["cp1252", "UTF-16", "utf-16-be", "utf-8-sig"])
@pytest.mark.parametrize("name", TEXTS)
def test_text_is_read_in_given_encoding(save_file, read_rows, name, encoding):
    assert read_rows(save_file(name, TEXTS[name].encode(encoding)), encoding=encoding) == ROWS


def test_compressed_text_is_read_in_given_encoding(save_file, read_rows):
    path = save_file("a.csv.gz", gzip.compress(TEXTS["a.csv"].encode("utf-16")))
    assert read_rows(path, encoding="utf-16") == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", TEXTS)
def test_error_for_other_encoding_names_option(save_file, read_data, name, encoding):
    with pytest.raises(InputError, match=r"not UTF-8 text.*`encoding`"):
        read_data(save_file(name, TEXTS[name].encode(encoding)))


def test_decoding_error_names_line(save_file, read_data):
    content = ("\ufeff" + TEXTS["a.csv"] + "\ud800,a,b").encode("utf-16-be", "surrogatepass")
    with pytest.raises(InputError, match="line 22: this is not UTF-16 text"):
        read_data(save_file("a.csv", content), encoding="utf-16")


@pytest.mark.parametrize("encoding", ["klingon", "base64", "rot13", "undefined", "", None])
def test_invalid_encoding_is_rejected(save_file, read_data, encoding):
    with pytest.raises(InputError, match="`encoding` must name a text encoding"):
        read_data(save_file("a.csv", TEXTS["a.csv"]), encoding=encoding)


def test_read_options_carry_encoding_to_mapreduce(save_file):
    path = save_file("a.csv", TEXTS["a.csv"].encode("utf-16"))
    options = LabeledReadOptions("kind", chunk_bytes=100, encoding="utf-16")
    result = train_in_chunks(ChiClassifier(), path, options, JobConfig(map_count=2), False, str)
    assert result.row_count == len(ROWS)
