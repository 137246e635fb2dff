import polars as pl
import pytest

from ruleengine.io.chunking import split_file
from ruleengine.io.chunks import WholeFileChunk
from ruleengine.io.paths import resolve_locations
from ruleengine.io.table import ReadOptions
from ruleengine.io.training_data import read_training_data


@pytest.fixture
def save_file(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(params=["whole", "chunks"])
def read_data(request):
    """Return a function that reads training data, from whole files or from tiny chunks."""

    def read(path, target="kind", has_header=True, encoding="utf-8"):
        locations = resolve_locations([path], encoding)
        sources = list(map(WholeFileChunk, locations))
        if request.param == "chunks":
            options = ReadOptions([target], has_header)
            sources = [
                info.chunk for location in locations for info in split_file(location, options, 100)
            ]
        return read_training_data(sources, target, has_header)

    return read


@pytest.fixture
def read_rows(read_data):
    """Return a function that reads each row's features and class as a tuple."""

    def read(*arguments, **options):
        data = read_data(*arguments, **options)
        return pl.DataFrame([*data.features, data.classes]).rows()

    return read
