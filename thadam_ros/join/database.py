"""A DuckDB connection that keeps to a little memory and to this machine."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.system.process import import_extra

QUERY_MEMORY = "256MB"
_THREADS = 2
_CTRL_C = re.compile(r"([\w ]+: )?(INTERRUPT Error|Query interrupted)")
"""How DuckDB reports it, by itself or through Arrow."""


@contextmanager
def database(scratch: Path, purpose: str, memory_limit: str) -> Iterator[Any]:
    """A new database that spills into `scratch`, and whose errors come out as ours."""
    duckdb = import_extra("duckdb", "duckdb", purpose)
    settings = {
        "memory_limit": memory_limit,
        "threads": _THREADS,
        "temp_directory": str(scratch / "spill"),
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    try:
        with duckdb.connect(config=settings) as db:
            db.execute("SET enable_progress_bar = false")
            db.execute("SET TimeZone = 'UTC'")
            yield db
    except (duckdb.Error, RuntimeError, pa.ArrowException) as error:
        if _CTRL_C.match(str(error)):
            raise KeyboardInterrupt from None
        if isinstance(error, (duckdb.ProgrammingError, duckdb.DataError)):
            raise UsageError(str(error)) from error
        first_line = str(error).partition("\n")[0]
        raise ThadamError(f"{purpose} failed: {first_line}") from error


def keeps_nanoseconds() -> bool:
    """Whether DuckDB has a type for UTC times in nanoseconds. On Python 3.10, no version does."""
    return int(import_extra("duckdb", "duckdb", "sql").__version__.partition(".")[0]) >= 2


def read_result(relation: Any, batch_rows: int) -> pa.RecordBatchReader:
    """A query's rows, a batch at a time."""
    read = getattr(relation, "to_arrow_reader", None) or relation.fetch_arrow_reader
    return read(batch_rows)


def quoted(name: str) -> str:
    """A name as SQL takes it, whatever its characters."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Text as an SQL string."""
    return "'" + text.replace("'", "''") + "'"
