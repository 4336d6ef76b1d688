"""Reading the rows of a bag's `messages` table in bulk, so that Python sees no single row."""

from __future__ import annotations

import sqlite3
from typing import Any, NamedTuple

import numpy as np

from thadam_ros.bags.needs import HEAD_BYTES, TAIL_BYTES, Part
from thadam_ros.model.arrays import Array, Ints

MAX_ROW_ID = 2**49 - 1
_TOPIC = "CAST(ifnull(topic_id, -1) AS INTEGER)"
_TIME = "CAST(ifnull(timestamp, 0) AS INTEGER)"


class RowHeads(NamedTuple):
    """Everything about some rows but their payloads."""

    ids: Ints
    topics: Ints
    times: Ints
    sizes: Ints

    def take(self, rows: Array | slice) -> RowHeads:
        """The chosen rows."""
        return RowHeads(*(column[rows] for column in self))


def row_heads(db: sqlite3.Connection, after: int, limit: int) -> RowHeads:
    """The next rows past the id `after`."""
    columns = db.execute(
        "SELECT group_concat(id), group_concat(topic), group_concat(time), group_concat(size)"
        f" FROM (SELECT rowid AS id, {_TOPIC} AS topic, {_TIME} AS time,"
        " ifnull(length(data), 0) AS size"
        f" FROM messages WHERE rowid > ? AND rowid <= {MAX_ROW_ID} ORDER BY rowid LIMIT ?)",
        (after, limit),
    ).fetchone()
    heads = RowHeads(*np.array([np.fromstring(text or b"", np.int64, sep=",") for text in columns]))
    if (np.diff(heads.ids, prepend=after) <= 0).any():
        raise sqlite3.DatabaseError("rows are out of order")
    return heads


def payloads(db: sqlite3.Connection, chosen: RowHeads, is_every_row: bool, hollow: Ints) -> bytes:
    """The payloads of these rows, end to end.

    Unless `is_every_row` from their first to their last, they are all of those that have their
    topics and times, less the ids in `hollow`.
    """
    if not len(chosen.ids):
        return b""
    rows = f"FROM messages NOT INDEXED WHERE rowid BETWEEN {chosen.ids[0]} AND {chosen.ids[-1]}"
    if not is_every_row:
        rows += (
            f" AND {_TOPIC} IN ({_listed(np.unique(chosen.topics))})"
            f" AND {_TIME} BETWEEN {chosen.times.min()} AND {chosen.times.max()}"
            f" AND rowid NOT IN ({_listed(hollow)})"
        )
    size = chosen.sizes.sum()
    data = db.execute(f"SELECT CAST(group_concat(data, '') AS BLOB) {rows}").fetchone()[0] or b""
    if len(data) != size:  # Older versions of SQLite stop joining at a zero byte.
        fetched = db.execute(f"SELECT CAST(data AS BLOB) {rows}")
        data = b"".join(payload or b"" for (payload,) in fetched)
    if len(data) != size:
        raise sqlite3.DatabaseError("a payload is not a blob")
    return bytes(data)


def _listed(numbers: Ints) -> str:
    return ", ".join(map(str, numbers.tolist()))


class BlobReader:
    """Reads parts of single payloads, which Python's own sqlite3 can do only from 3.11 on."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._db: Any = None

    def close(self) -> None:
        """Let go of the file."""
        if self._db:
            self._db.close()

    def read(self, row_id: int, part: Part, room: Array) -> None:
        """Read part of a payload into `room`, which is of its whole size."""
        import apsw

        try:
            flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
            self._db = self._db or apsw.Connection(self._uri, flags)
            with self._db.blob_open("main", "messages", "data", row_id, False) as blob:
                blob.read_into(room.data, 0, len(room) if part is Part.WHOLE else HEAD_BYTES)
                if part is Part.ENDS:
                    blob.seek(len(room) - TAIL_BYTES)
                    blob.read_into(room.data, len(room) - TAIL_BYTES, TAIL_BYTES)
        except (apsw.Error, ValueError) as error:
            raise sqlite3.DatabaseError(str(error)) from error
