import pytest

from tests.support.databases import open_duckdb, run_postgres


@pytest.fixture(scope="session", params=[open_duckdb, run_postgres], ids=["duckdb", "postgres"])
def database(request):
    with request.param() as opened:
        yield opened
