"""Reading rosbag2's sqlite3 storage, of every schema version."""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from thadam_ros.bags.split import (
    BATCH_BYTES,
    BagContents,
    Report,
    Wanted,
    everything,
    offers_latching,
)
from thadam_ros.model.arrays import Ints
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.errors import UnreadableError

MAGIC = b"SQLite format 3\0"
MAX_ROW_ID = 2**49 - 1
_ROW_BYTES = 64
"""What a message costs in a batch, beyond its payload."""
_MAX_FAILED_SEEKS = 10_000
_FIRST_ROW_LIMIT = 1024
_ROW_LIMIT_GROWTH = 16
_ROW_LIMIT_SHRINKAGE = 4
_NO_TOPIC = 2**62
"""Ends the sorted topic ids, so that a search past the last one still lands on an entry."""

# Fields of an SQLite file's header.
_PAGE_SIZE = slice(16, 18)
_FORMAT_VERSIONS = slice(18, 20)
_WAL_VERSIONS = b"\2\2"
_MAX_PAGE_BYTES = 65_536
"""The header writes this page size as 1."""


class _RowHeads(NamedTuple):
    """Everything about some rows of the messages table but their payloads."""

    ids: Ints
    topics: Ints
    times: Ints
    sizes: Ints

    def first(self, count: int) -> _RowHeads:
        """The first `count` rows."""
        return _RowHeads(*(column[:count] for column in self))


class SqliteSplit:
    """An sqlite3 file as one split of a bag. A message's position is its row id."""

    def __init__(self, path: Path, report: Report) -> None:
        self._path = path
        self._report = report
        self.progress = 0.0

    def distro(self) -> str | None:
        with closing(self._connect()) as db:
            rows = _rows_or_empty(db, "SELECT ros_distro FROM schema")
        return _text(rows[0][0]) if rows else None

    def read_contents(self) -> BagContents:
        with closing(self._connect()) as db:
            channels = self._channels(db)
            contents = BagContents(advertised=set(channels.values()))
            try:
                for topic, count, first, last in db.execute(
                    "SELECT topic_id, count(*), CAST(min(timestamp) AS INTEGER), "
                    "CAST(max(timestamp) AS INTEGER) FROM messages NOT INDEXED GROUP BY topic_id"
                ):
                    if topic in channels:
                        contents.add(BagContents(Counter({channels[topic]: count}), first, last))
            except sqlite3.DatabaseError:
                return BagContents.of(self.batches())
        return contents

    def batches(
        self, after: int = START, wanted: Wanted = everything, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[MessageBatch]:
        with closing(self._connect()) as db:
            by_id = dict(sorted(self._channels(db).items()))
            topic_ids = np.array([*by_id, _NO_TOPIC])
            channels = list(by_id.values())
            last_id = _last_row_id(db)
            for heads, data in self._runs(db, after, batch_bytes):
                indexes = np.searchsorted(topic_ids[:-1], heads.topics)
                known = topic_ids[indexes] == heads.topics
                if not known.all():
                    self._report("some messages name a topic that is not listed, and are left out")
                self.progress = heads.ids[-1] / max(last_id, heads.ids[-1], 1)
                batch = MessageBatch.packed(
                    channels, indexes, data, heads.sizes, heads.times, heads.ids
                )
                yield batch.keep(known)

    def _runs(
        self, db: sqlite3.Connection, after: int, batch_bytes: int
    ) -> Iterator[tuple[_RowHeads, bytes]]:
        """Runs of rows of about `batch_bytes`. A damaged page costs only the rows on it."""
        limit = _FIRST_ROW_LIMIT
        failures = 0
        while failures < _MAX_FAILED_SEEKS:
            try:
                heads = _row_heads(db, after, limit)
                if not len(heads.ids):
                    return
                costs = np.cumsum(heads.sizes + _ROW_BYTES)
                fitting = int(np.searchsorted(costs, batch_bytes, "right"))
                heads = heads.first(max(fitting, 1))
                last_id = int(heads.ids[-1])
                data = _payloads(db, after, last_id, int(heads.sizes.sum()))
            except (sqlite3.DatabaseError, UnicodeDecodeError):
                if limit == 1:
                    if not failures:
                        self._report(f"it is damaged or cut short after message {max(after, 0):,}")
                    after += 1
                    failures += 1
                limit = max(limit // _ROW_LIMIT_SHRINKAGE, 1)
                continue
            yield heads, data
            rows_per_batch = int(len(costs) * batch_bytes / costs[-1]) + 1
            limit = min(rows_per_batch, _ROW_LIMIT_GROWTH * limit)
            after = last_id
            failures = 0

    def _connect(self) -> sqlite3.Connection:
        # `immutable` keeps SQLite from creating lock or journal files beside the user's bag.
        uri = f"{self._path.absolute().as_uri()}?mode=ro&immutable=1"
        db = sqlite3.connect(uri, uri=True, check_same_thread=False)
        db.text_factory = bytes
        _rows_or_empty(db, "PRAGMA trusted_schema = OFF")
        _rows_or_empty(db, "PRAGMA writable_schema = ON")  # Lets a file that was cut short open.
        _rows_or_empty(db, "PRAGMA cell_size_check = ON")
        return db

    def _channels(self, db: sqlite3.Connection) -> dict[int, Channel]:
        try:
            tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            if not {(b"topics",), (b"messages",)} <= set(tables):
                raise UnreadableError("it is a database with no tables of topics and messages")
            topics = db.execute("SELECT rowid, name, type, serialization_format FROM topics")
            rows = topics.fetchall()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise UnreadableError(f"its list of topics cannot be read ({error})") from error
        definitions = _definitions(db)
        offers = dict(_rows_or_empty(db, "SELECT rowid, offered_qos_profiles FROM topics"))
        channels = {}
        for topic_id, name, type_name, serialization in rows:
            encoding = _text(serialization) or "cdr"
            schema_encoding, schema = definitions.get(type_name, ("", b""))
            is_latched = offers_latching(_text(offers.get(topic_id)))
            channels[topic_id] = Channel(
                _text(name),
                _text(type_name),
                encoding,
                schema_encoding,
                schema,
                is_latched=is_latched,
            )
        return channels


def _definitions(db: sqlite3.Connection) -> dict[bytes, tuple[str, bytes]]:
    """The encoding and the text of each type's definition, if the bag has them."""
    rows = _rows_or_empty(
        db,
        "SELECT topic_type, encoding, CAST(encoded_message_definition AS BLOB) "
        "FROM message_definitions",
    )
    return {type_name: (_text(encoding), text or b"") for type_name, encoding, text in rows}


def _last_row_id(db: sqlite3.Connection) -> int:
    """The greatest id of a message, or 0 if there is none or it cannot be read."""
    rows = _rows_or_empty(db, "SELECT max(rowid) FROM messages")
    if not rows:
        return 0
    return rows[0][0] or 0


def _row_heads(db: sqlite3.Connection, after: int, limit: int) -> _RowHeads:
    """The ids, topics, times and sizes of some rows. SQLite joins them, so Python sees no row."""
    columns = db.execute(
        "SELECT group_concat(id), group_concat(topic), group_concat(time), group_concat(size)"
        " FROM (SELECT rowid AS id, CAST(ifnull(topic_id, -1) AS INTEGER) AS topic,"
        " CAST(ifnull(timestamp, 0) AS INTEGER) AS time, ifnull(length(data), 0) AS size"
        f" FROM messages WHERE rowid > ? AND rowid <= {MAX_ROW_ID} ORDER BY rowid LIMIT ?)",
        (after, limit),
    ).fetchone()
    table = np.array([np.fromstring(text or b"", np.int64, sep=",") for text in columns])
    heads = _RowHeads(*table)
    if (np.diff(heads.ids, prepend=after) <= 0).any():
        raise sqlite3.DatabaseError("rows are out of order")
    return heads


def _payloads(db: sqlite3.Connection, after: int, last: int, size: int) -> bytes:
    """The payloads of a range of rows end to end, which must come to `size` bytes."""
    rows = "FROM messages WHERE rowid > ? AND rowid <= ?"
    query = f"SELECT CAST(group_concat(data, '') AS BLOB) {rows}"
    data = db.execute(query, (after, last)).fetchone()[0] or b""
    if len(data) != size:  # Older versions of SQLite stop joining at a zero byte.
        fetched = db.execute(f"SELECT CAST(data AS BLOB) {rows}", (after, last))
        data = b"".join(payload or b"" for (payload,) in fetched)
    if len(data) != size:
        raise sqlite3.DatabaseError("a payload is not a blob")
    return bytes(data)


def torn_bytes(path: Path) -> int:
    """How much of a last page is there. SQLite would take the rest for zeros, and say nothing."""
    with path.open("rb") as stream:
        header = stream.read(_PAGE_SIZE.stop)
    page_bytes = int.from_bytes(header[_PAGE_SIZE], "big")
    if page_bytes <= 1:
        page_bytes = _MAX_PAGE_BYTES
    return path.stat().st_size % page_bytes


def is_in_wal_mode(database: BinaryIO) -> bool:
    """Whether a database file that has just been opened is in SQLite's WAL mode."""
    header = database.read(_FORMAT_VERSIONS.stop)
    return header[_FORMAT_VERSIONS] == _WAL_VERSIONS


def apply_journal(copy: Path) -> None:
    """Apply to our own copy of a database the journal that a killed recorder left beside it."""
    try:
        with closing(sqlite3.connect(copy)) as db:
            db.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.DatabaseError as error:
        raise UnreadableError(f"its journal cannot be applied ({error})") from error


def _rows_or_empty(db: sqlite3.Connection, query: str) -> list[Any]:
    """The rows of a query about a table that older versions do not have."""
    try:
        return db.execute(query).fetchall()
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        return []


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else ""
