"""Real DuckDB and PostgreSQL databases, which load polars frames and run queries."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import polars as pl
import psycopg
from psycopg import sql

from tests.support.processes import wait_until

_POSTGRES_TYPES = {
    pl.Boolean: "boolean",
    pl.Date: "date",
    pl.Datetime: "timestamp",
    pl.Decimal: "numeric",
    pl.Float32: "real",
    pl.Float64: "double precision",
    pl.Int32: "integer",
    pl.Int64: "bigint",
    pl.Null: "text",
    pl.String: "text",
    pl.Time: "time",
}


class Database:
    def __init__(self, connection):
        self.connection = connection

    def run_query(self, query):
        cursor = self.connection.execute(query)
        names = [column[0] for column in cursor.description]
        return pl.DataFrame(cursor.fetchall(), names, orient="row", infer_schema_length=None)


class DuckDatabase(Database):
    dialect = "duckdb"

    def load_table(self, frame, name="data"):
        self.connection.register("frame", frame.to_arrow())
        table = sql.Identifier(name).as_string()
        self.run_query(f"CREATE OR REPLACE TABLE {table} AS SELECT * FROM frame")


class PostgresDatabase(Database):
    dialect = "postgres"

    def load_table(self, frame, name="data"):
        def get_type(dtype):
            is_zoned = getattr(dtype, "time_zone", None)
            return "timestamptz" if is_zoned else _POSTGRES_TYPES[dtype.base_type()]

        table = sql.Identifier(name).as_string()
        columns = ", ".join(
            f"{sql.Identifier(column).as_string()} {get_type(dtype)}"
            for column, dtype in frame.schema.items()
        )
        self.connection.execute(f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({columns})")
        with self.connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in frame.iter_rows():
                copy.write_row(row)
        self.connection.execute(f"ANALYZE {table}")


@contextmanager
def open_duckdb():
    config = {"threads": 1, "autoinstall_known_extensions": False}
    with duckdb.connect(config=config) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        yield DuckDatabase(connection)


def _find_postgres_directory():
    """Debian does not put the server's programs on PATH."""
    debian_directories = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    path = shutil.which("initdb", path=os.pathsep.join([os.environ["PATH"], *debian_directories]))
    assert path, "PostgreSQL is not installed; run `scripts/install postgres`"
    return Path(path).resolve().parent


@contextmanager
def run_postgres():
    """Start a server with default settings, which listens only on a Unix socket."""
    programs = _find_postgres_directory()
    # pytest's directories are private to their owner, and PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory, "stdout": subprocess.DEVNULL}
        if os.getuid() == 0:
            options["user"] = "nobody"
            shutil.chown(directory, "nobody")
        initialize = [programs / "initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8"]
        subprocess.run([*initialize, "--no-locale", "--no-sync"], check=True, **options)
        # The port only names the socket, and overrides PGPORT.
        command = [programs / "postgres", "-D", "data", "-k", directory, "-h", "", "-p", "5432"]
        with subprocess.Popen([*command, "-F", "--log_min_messages=fatal"], **options) as process:

            def try_connect():
                assert process.poll() is None, "PostgreSQL has exited"
                with suppress(psycopg.OperationalError):
                    return psycopg.connect(
                        host=directory, port=5432, user="test", dbname="postgres", autocommit=True
                    )

            try:
                with wait_until(try_connect, timeout=120) as connection:
                    connection.execute("SET TimeZone = 'UTC'")
                    yield PostgresDatabase(connection)
            finally:
                process.send_signal(signal.SIGINT)
