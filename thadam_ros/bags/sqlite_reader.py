"""Reading rosbag2's sqlite3 storage, of every schema version."""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from thadam_ros.bags.split import BATCH_BYTES, BagContents, Report, Wanted, everything
from thadam_ros.model.arrays import Ints
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.errors import UnreadableError

MAGIC = b"SQLite format 3\0"
MAX_ROW_ID = 2**49 - 1
_ROW_BYTES = 64
"""What a message costs in a batch, beyond its payload."""
_MAX_FAILED_SEEKS = 10_000


class SqliteSplit:
    """A message's position is its row id."""

    def __init__(self, path: Path, report: Report) -> None:
        self._path, self._report = path, report
        self.progress = 0.0

    def distro(self) -> str | None:
        with closing(self._connect()) as db:
            rows = _optional(db, "SELECT ros_distro FROM schema")
        return _text(rows[0][0]) if rows else None

    def survey(self) -> BagContents:
        with closing(self._connect()) as db:
            channels, survey = self._channels(db), BagContents()
            try:
                for topic, count, first, last in db.execute(
                    "SELECT topic_id, count(*), CAST(min(timestamp) AS INTEGER), "
                    "CAST(max(timestamp) AS INTEGER) FROM messages NOT INDEXED GROUP BY topic_id"
                ):
                    if topic in channels:
                        survey.add(BagContents(Counter({channels[topic]: count}), first, last))
            except sqlite3.DatabaseError:
                return BagContents.of(self.batches())
        return survey

    def batches(
        self, after: int = START, wanted: Wanted = everything, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[MessageBatch]:
        with closing(self._connect()) as db:
            by_id = dict(sorted(self._channels(db).items()))
            ids, channels = np.array([*by_id, 2**62]), list(by_id.values())
            last = (_optional(db, "SELECT max(rowid) FROM messages") or [(0,)])[0][0] or 0
            for facts, data in self._runs(db, after, batch_bytes):
                positions, topics, times, sizes = facts
                places = np.searchsorted(ids[:-1], topics)
                known = ids[places] == topics
                if not known.all():
                    self._report("some messages name a topic that is not listed, and are left out")
                self.progress = positions[-1] / max(last, positions[-1], 1)
                yield MessageBatch.packed(channels, places, data, sizes, times, positions).keep(
                    known
                )

    def _runs(
        self, db: sqlite3.Connection, after: int, batch_bytes: int
    ) -> Iterator[tuple[Ints, bytes]]:
        """Runs of rows of about `batch_bytes`. A damaged page costs only the rows on it."""
        limit, failures = 1024, 0
        while failures < _MAX_FAILED_SEEKS:
            try:
                facts = _facts(db, after, limit)
                if not facts.size:
                    return
                costs = np.cumsum(facts[3] + _ROW_BYTES)
                facts = facts[:, : max(np.searchsorted(costs, batch_bytes, "right"), 1)]
                data = _payloads(db, after, int(facts[0, -1]), int(facts[3].sum()))
            except (sqlite3.DatabaseError, UnicodeDecodeError):
                if limit == 1:
                    if not failures:
                        self._report(f"it is damaged or cut short after message {max(after, 0):,}")
                    after, failures = after + 1, failures + 1
                limit = max(limit // 4, 1)
                continue
            yield facts, data
            fitting = int(len(costs) * batch_bytes / costs[-1]) + 1
            after, limit, failures = int(facts[0, -1]), min(fitting, 16 * limit), 0

    def _connect(self) -> sqlite3.Connection:
        # `immutable` keeps SQLite from creating lock or journal files beside the user's bag.
        uri = f"{self._path.absolute().as_uri()}?mode=ro&immutable=1"
        db = sqlite3.connect(uri, uri=True, check_same_thread=False)
        db.text_factory = bytes
        _optional(db, "PRAGMA trusted_schema = OFF")
        _optional(db, "PRAGMA writable_schema = ON")  # Lets a file that was cut short open.
        _optional(db, "PRAGMA cell_size_check = ON")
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
        definitions = {
            type_name: (_text(encoding), text or b"")
            for type_name, encoding, text in _optional(
                db,
                "SELECT topic_type, encoding, CAST(encoded_message_definition AS BLOB) "
                "FROM message_definitions",
            )
        }
        return {
            id: Channel(
                _text(name), _text(kind), _text(form) or "cdr", *definitions.get(kind, ("", b""))
            )
            for id, name, kind, form in rows
        }


def _facts(db: sqlite3.Connection, after: int, limit: int) -> Ints:
    """The ids, topics, times and sizes of some rows. SQLite joins them, so Python sees no row."""
    columns = db.execute(
        "SELECT group_concat(id), group_concat(topic), group_concat(time), group_concat(size)"
        " FROM (SELECT rowid AS id, CAST(ifnull(topic_id, -1) AS INTEGER) AS topic,"
        " CAST(ifnull(timestamp, 0) AS INTEGER) AS time, ifnull(length(data), 0) AS size"
        f" FROM messages WHERE rowid > ? AND rowid <= {MAX_ROW_ID} ORDER BY rowid LIMIT ?)",
        (after, limit),
    ).fetchone()
    facts = np.array([np.fromstring(text or b"", np.int64, sep=",") for text in columns])
    if (np.diff(facts[0], prepend=after) <= 0).any():
        raise sqlite3.DatabaseError("rows are out of order")
    return facts


def _payloads(db: sqlite3.Connection, after: int, last: int, size: int) -> bytes:
    rows = "FROM messages WHERE rowid > ? AND rowid <= ?"
    (data,) = db.execute(
        f"SELECT CAST(group_concat(data, '') AS BLOB) {rows}", (after, last)
    ).fetchone()
    if len(data or b"") != size:  # Older versions of SQLite stop joining at a zero byte.
        fetched = db.execute(f"SELECT CAST(data AS BLOB) {rows}", (after, last))
        data = b"".join(payload or b"" for (payload,) in fetched)
    if len(data or b"") != size:
        raise sqlite3.DatabaseError("a payload is not a blob")
    return bytes(data or b"")


def torn_bytes(path: Path) -> int:
    """How much of a last page is there. SQLite would take the rest for zeros, and say nothing."""
    with path.open("rb") as stream:
        page = int.from_bytes(stream.read(18)[16:], "big")
    return path.stat().st_size % (page if page > 1 else 65_536)


def fold_journal(copy: Path) -> None:
    """Apply to our own copy of a database the journal that a killed recorder left beside it."""
    try:
        with closing(sqlite3.connect(copy)) as db:
            db.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.DatabaseError as error:
        raise UnreadableError(f"its journal cannot be applied ({error})") from error


def _optional(db: sqlite3.Connection, query: str) -> list[Any]:
    """The rows of a query about a table that older versions do not have."""
    try:
        return db.execute(query).fetchall()
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        return []


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else ""
