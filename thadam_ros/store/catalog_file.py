"""Opening the catalog's SQLite file, for its one writer and for readers who may change nothing."""

from __future__ import annotations

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from thadam_ros.system.disk import scratch_folder

BUSY_SECONDS = 10.0
"""How long to wait for another process that is reading or writing the catalog."""


def connect(path: Path, mode: str) -> sqlite3.Connection:
    """A connection in one of SQLite's modes, such as `ro`, that any thread may use."""
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    db = sqlite3.connect(
        uri, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
    )
    db.row_factory = sqlite3.Row
    return db


def connect_to_read(path: Path) -> sqlite3.Connection:
    """What a killed writer left half done is rolled back in a copy, as a reader may not write."""
    db = connect(path, "ro")
    try:
        db.execute("PRAGMA user_version")
        return db
    except sqlite3.Error as error:
        db.close()
        if "readonly" not in str(error):
            raise
    with scratch_folder() as scratch:
        for name in (f"{path.name}-journal", path.name):
            shutil.copyfile(path.with_name(name), scratch / name)
        return moved_to_memory(connect(scratch / path.name, "rw"))


def moved_to_memory(stored: sqlite3.Connection) -> sqlite3.Connection:
    """A copy of a database, whose own connection is closed."""
    with closing(stored):
        copy = connect(Path(), "memory")
        stored.backup(copy)
        return copy
