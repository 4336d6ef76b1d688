"""Reading rosbag2's sqlite3 storage, of every version, in bulk so that Python sees no row."""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from thadam_ros.bags.split import (
    BATCH_BYTES,
    EVERYTHING,
    HEAD_BYTES,
    PARTIAL_FROM,
    SPANNED_BYTES,
    TAIL_BYTES,
    BagContents,
    Needs,
    Part,
    Report,
    offers_latching,
    sparse_buffer,
)
from thadam_ros.messages.schemas import stored_schema
from thadam_ros.model.arrays import Array, Ints, Mask, offsets_of
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import LATEST

MAX_ROW_ID = 2**49 - 1
_TOPIC = "CAST(ifnull(topic_id, -1) AS INTEGER)"
_TIME = "CAST(ifnull(timestamp, 0) AS INTEGER)"
MAGIC = b"SQLite format 3\0"
_ROW_BYTES = 64
"""What a message costs in a batch, beyond its payload."""
_MAX_FAILED_SEEKS = 10_000
_FIRST_ROW_LIMIT = 1024
_ROW_LIMIT_GROWTH = 16
_ROW_LIMIT_SHRINKAGE = 4
_ROW_LIMIT_SLACK = 16
_NO_TOPIC = 2**62
"""Ends the sorted topic ids, so that a search past the last one still lands on an entry."""

# Fields of an SQLite file's header.
_PAGE_SIZE = slice(16, 18)
_FORMAT_VERSIONS = slice(18, 20)
_WAL_VERSIONS = b"\2\2"
_MAX_PAGE_BYTES = 65_536
"""The header writes this page size as 1."""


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


def payloads(db: sqlite3.Connection, chosen: RowHeads, is_every_row: bool, partial: Ints) -> bytes:
    """The payloads of these rows, end to end.

    Unless `is_every_row` from their first to their last, they are all of those that have their
    topics and times, less the ids in `partial`.
    """
    if not len(chosen.ids):
        return b""
    rows = f"FROM messages NOT INDEXED WHERE rowid BETWEEN {chosen.ids[0]} AND {chosen.ids[-1]}"
    if not is_every_row:
        rows += (
            f" AND {_TOPIC} IN ({_listed(np.unique(chosen.topics))})"
            f" AND {_TIME} BETWEEN {chosen.times.min()} AND {chosen.times.max()}"
            f" AND rowid NOT IN ({_listed(partial)})"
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


class _Selection:
    """Makes batches of those rows of one file that are needed."""

    def __init__(
        self, db: sqlite3.Connection, blobs: BlobReader, by_id: dict[int, Channel], needs: Needs
    ) -> None:
        self._db = db
        self._blobs = blobs
        self._needs = needs
        self._topic_ids = np.array([*by_id, _NO_TOPIC])
        self._channels = list(by_id.values())

    def _places(self, heads: RowHeads) -> Ints:
        return np.searchsorted(self._topic_ids[:-1], heads.topics)

    def has_known_topics(self, heads: RowHeads) -> Mask:
        """Which rows name a topic that is listed."""
        known: Mask = self._topic_ids[self._places(heads)] == heads.topics
        return known

    def next_batch(self, heads: RowHeads, batch_bytes: int) -> tuple[int, MessageBatch]:
        """How many of these rows make a batch of about `batch_bytes`, and that batch."""
        needs = self._needs
        parts = [*map(needs.part, self._channels), Part.NOTHING]
        places = self._places(heads)
        is_wanted = np.array([part is not Part.NOTHING for part in parts])[places]
        is_wanted &= self.has_known_topics(heads)
        is_wanted &= (heads.times >= needs.start) & (heads.times <= needs.end)
        is_time = np.array([part is Part.TIME for part in parts])[places]
        heads = heads._replace(sizes=heads.sizes * ~is_time)
        is_partial = np.array([part is not Part.WHOLE for part in parts])[places]
        is_partial &= is_wanted & (heads.sizes >= PARTIAL_FROM)
        spanned = heads.sizes * is_wanted
        held = np.where(is_partial, HEAD_BYTES, spanned) + _ROW_BYTES
        fits = (np.cumsum(held) <= batch_bytes) & (np.cumsum(spanned) <= SPANNED_BYTES)
        count = max(int(fits.sum()), 1)
        rows = np.flatnonzero(is_wanted[:count])
        is_every_row = len(rows) == count and not is_time[rows].any()
        return count, self._batch(heads.take(rows), is_partial[rows], is_every_row)

    def _batch(self, heads: RowHeads, is_partial: Mask, is_every_row: bool) -> MessageBatch:
        has_partial = bool(is_partial.any())
        whole = heads.take(~is_partial & (heads.sizes > 0))
        data = payloads(self._db, whole, is_every_row and not has_partial, heads.ids[is_partial])
        places = self._places(heads)
        batch = MessageBatch.packed(
            self._channels, places, data, heads.sizes, heads.times, heads.ids
        )
        if not has_partial:
            return batch
        # The partial ones lie after all the others.
        order = np.argsort(is_partial, kind="stable")
        batch.start[order] = offsets_of(heads.sizes[order])[:-1]
        buffer = sparse_buffer(int(heads.sizes.sum()))
        buffer[: len(data)] = batch.data
        batch = replace(
            batch, data=buffer, unread_bytes=int((heads.sizes[is_partial] - HEAD_BYTES).sum())
        )
        partial = batch.keep(is_partial)
        self._read_each(partial, self._needs.part)
        self._read_each(partial.keep(self._needs.to_fill(partial)), lambda _: Part.WHOLE)
        return batch

    def _read_each(self, batch: MessageBatch, part_of: Callable[[Channel], Part]) -> None:
        for row, row_id in enumerate(batch.position.tolist()):
            room = batch.data[batch.start[row] :][: batch.size[row]]
            self._blobs.read(row_id, part_of(batch.channels[batch.channel[row]]), room)


class SqliteSplit:
    """An sqlite3 file as one split of a bag. A message's position is its row id."""

    def __init__(self, path: Path, report: Report) -> None:
        # `immutable` keeps SQLite from creating lock or journal files beside the user's bag.
        self._uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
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
                return BagContents.of(self.batches(START, EVERYTHING, BATCH_BYTES, LATEST))
        return contents

    def position_at(self, share: float) -> int:
        with closing(self._connect()) as db:
            return round(share * min(_last_row_id(db), MAX_ROW_ID)) - 1

    def batches(
        self, after: int, needs: Needs, batch_bytes: int, until: int
    ) -> Iterator[MessageBatch]:
        with closing(self._connect()) as db, closing(BlobReader(self._uri)) as blobs:
            selection = _Selection(db, blobs, dict(sorted(self._channels(db).items())), needs)
            last_id = _last_row_id(db)
            for heads, batch in self._runs(db, selection, after, batch_bytes):
                if not selection.has_known_topics(heads).all():
                    self._report("some messages name a topic that is not listed, and are left out")
                self.progress = heads.ids[-1] / max(last_id, heads.ids[-1], 1)
                yield batch
                if heads.ids[-1] >= until:
                    return

    def _runs(
        self, db: sqlite3.Connection, selection: _Selection, after: int, batch_bytes: int
    ) -> Iterator[tuple[RowHeads, MessageBatch]]:
        """Runs of rows, and a batch of each. A damaged page costs only the rows on it."""
        limit = _FIRST_ROW_LIMIT
        failures = 0
        while failures < _MAX_FAILED_SEEKS:
            try:
                heads = row_heads(db, after, limit)
                if not len(heads.ids):
                    return
                count, batch = selection.next_batch(heads, batch_bytes)
            except (sqlite3.DatabaseError, UnicodeDecodeError):
                if limit == 1:
                    if not failures:
                        self._report(f"it is damaged or cut short after message {max(after, 0):,}")
                    after += 1
                    failures += 1
                limit = max(limit // _ROW_LIMIT_SHRINKAGE, 1)
                continue
            yield heads.take(slice(count)), batch
            if count < len(heads.ids):
                limit = count + count // _ROW_LIMIT_SLACK + 1
            else:
                held = np.minimum(batch.size, PARTIAL_FROM).sum() + _ROW_BYTES * count
                limit = min(int(count * batch_bytes / held) + 1, _ROW_LIMIT_GROWTH * limit)
            after = int(heads.ids[count - 1])
            failures = 0

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._uri, uri=True, check_same_thread=False)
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
        hashes = dict(_rows_or_empty(db, "SELECT rowid, type_description_hash FROM topics"))
        channels = {}
        for topic_id, name, type_name, serialization in rows:
            encoding = _text(serialization) or "cdr"
            schema_encoding, schema = stored_schema(definitions, _text(type_name))
            is_latched = offers_latching(_text(offers.get(topic_id)))
            channels[topic_id] = Channel(
                _text(name),
                _text(type_name),
                encoding,
                schema_encoding,
                schema,
                is_latched=is_latched,
                type_hash=_text(hashes.get(topic_id)),
            )
        return channels


def _definitions(db: sqlite3.Connection) -> dict[str, tuple[str, bytes]]:
    """The encoding and the text of each type's definition, if the bag has them."""
    rows = _rows_or_empty(
        db,
        "SELECT topic_type, encoding, CAST(encoded_message_definition AS BLOB) "
        "FROM message_definitions",
    )
    return {_text(name): (_text(encoding), text or b"") for name, encoding, text in rows}


def _last_row_id(db: sqlite3.Connection) -> int:
    """The greatest id of a message, or 0 if there is none or it cannot be read."""
    rows = _rows_or_empty(db, "SELECT max(rowid) FROM messages")
    if not rows:
        return 0
    return rows[0][0] or 0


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
