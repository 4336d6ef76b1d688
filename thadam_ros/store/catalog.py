"""The catalog: a SQLite file that knows a data folder's recordings, files and checkpoints."""

from __future__ import annotations

import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from thadam_ros.model.arrays import Ints
from thadam_ros.model.counts import TableCounts, TopicCount
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.store.age import FolderClock, Reading
from thadam_ros.store.catalog_file import connect, connect_to_read, moved_to_memory
from thadam_ros.store.catalog_tables import (
    LIVE_EPOCH,
    create_tables,
    migrate_from_format_1,
    migrate_from_format_2,
    stored_problem,
    write_changes,
)
from thadam_ros.store.history import SchemaVersion
from thadam_ros.store.records import (
    CARRIED,
    Attachment,
    Changes,
    Checkpoint,
    FileEntry,
    FileState,
    LiveProgress,
    LiveSettings,
    NodeRun,
    NodeRunState,
    Pause,
    RecordingEntry,
    TableKey,
)
from thadam_ros.system.disk import Closing, NoRoomError
from thadam_ros.timing.timeline import KnownLeap
from thadam_ros.version import CATALOG_FORMAT

CATALOG = "state/catalog.sqlite"
_DAMAGE = ("malformed", "not a database", "no such table", "no such column", "Could not decode")
_LACK_OF_ROOM = ("disk is full", "readonly", "disk I/O")

Moves = Mapping[str, str | None]
"""Committed changes to files: for each final path, its staged file, or None to delete it."""


class CatalogDamagedError(ThadamError):
    """The catalog is corrupt, or is gone from a folder that has files."""

    def __init__(self, root: Path, what: str) -> None:
        super().__init__(
            f"the catalog {root / CATALOG} {what}; rebuild it with: thadam recover {root}"
        )


class Catalog(Closing):
    """Reads and writes the catalog's records. Only the folder's owner opens it `writable`."""

    def __init__(
        self, root: Path, writable: bool, name: str = CATALOG, is_scratch: bool = False
    ) -> None:
        self._root = root
        self._path = root / name
        if not writable and not self._path.is_file():
            raise UsageError(f"{root} is not a data folder: it has no {CATALOG}")
        with self._errors():
            self._db = connect(self._path, "rwc") if writable else connect_to_read(self._path)
            try:
                self._prepare(writable, is_scratch)
                self.clock = self._saved_clock()
            except BaseException:
                self.close()
                raise

    def _prepare(self, writable: bool, is_scratch: bool) -> None:
        is_current = self._version() == CATALOG_FORMAT
        if writable:
            # A journal that stays allocated lets a commit through on a nearly full disk.
            self._db.execute("PRAGMA journal_mode = PERSIST")
            self._db.execute(f"PRAGMA synchronous = {'OFF' if is_scratch else 'FULL'}")
        elif not is_current:
            # A reader leaves an older catalog as it is, and migrates a copy.
            self.copy_to_memory()
        self._migrate()

    def copy_to_memory(self) -> None:
        """Go on with a copy of it as it is now, which nobody else sees or changes."""
        with self._errors():
            self._db = moved_to_memory(self._db)

    def _migrate(self) -> None:
        version = self._version()
        if version == 0:
            with self.transaction():
                create_tables(self._db, files_listed=True)
        elif version == 1:
            with self.transaction():
                migrate_from_format_1(self._db)
        elif version == 2:
            with self.transaction():
                migrate_from_format_2(self._db)

    def _saved_clock(self) -> FolderClock:
        saved = self.select("SELECT clock FROM progress")[0][0]
        return FolderClock(Reading(*self._json(saved)) if saved else None)

    def _version(self) -> int:
        version: int = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > CATALOG_FORMAT:
            raise UsageError(
                f"{self._path} has format {version}, and this release reads up to "
                f"{CATALOG_FORMAT}; upgrade thadam_ros, or use another data folder"
            )
        return version

    def save(self) -> None:
        """Store all that has been written. Here each write has done so already."""

    def close(self) -> None:
        """Let go of the file."""
        self._db.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if any(words in str(error) for words in _DAMAGE):
                raise CatalogDamagedError(self._root, f"is damaged ({error})") from error
            lacks_room = any(words in str(error) for words in _LACK_OF_ROOM)
            kind = NoRoomError if lacks_room else ThadamError
            raise kind(f"the catalog {self._path} cannot be used: {error}") from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make what is written inside durable as a whole, or not at all."""
        with self._errors():
            self._db.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._db.execute("COMMIT")
            finally:
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")

    def write(self, changes: Changes, moves: Moves) -> None:
        """Apply `changes` in one transaction. `moves` replace those on record."""
        with self.transaction():
            write_changes(self._db, changes, self.clock.read())
            self._db.execute("DELETE FROM moves")
            self._db.executemany("INSERT INTO moves VALUES (?, ?)", moves.items())

    def select(self, query: str, *values: object) -> list[Any]:
        """The rows of a query. It is for this package, which alone knows the tables."""
        with self._errors():
            return self._db.execute(query, values).fetchall()

    def check(self) -> None:
        """Read all of it, and raise CatalogDamagedError unless it is sound."""
        if self.select("PRAGMA quick_check")[0][0] != "ok":
            raise CatalogDamagedError(self._root, "is damaged")
        for read in (self.checkpoints, self.recordings, self.schemas, self.live_settings):
            read()

    def _json(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, TypeError) as error:
            raise CatalogDamagedError(self._root, "is damaged") from error

    def moves(self) -> Moves:
        """The moves of the last commit, which a crash may have left undone."""
        return dict(self.select("SELECT final, staged FROM moves"))

    def checkpoints(self) -> dict[TableKey, Checkpoint]:
        """Every checkpoint, without its states, which can be large."""
        found = {}
        for row in self.select("SELECT * FROM checkpoints"):
            key = _key(row)
            found[key] = Checkpoint(
                key,
                row["settings"],
                row["cursor"],
                bool(row["finished"]),
                TableCounts.from_plain(self._json(row["counts"])),
                {
                    topic: stored_problem(own, topic)
                    for topic, own in self._json(row["unreadable"]).items()
                },
            )
        return found

    def with_states(self, checkpoint: Checkpoint) -> Checkpoint:
        """A stored checkpoint with its states, ready to go on from."""
        query = "SELECT stage, state FROM states WHERE sink = ? AND dataset = ? AND epoch = ?"
        return replace(checkpoint, states=dict(self.select(query, *checkpoint.key)))

    def in_files_until(self, checkpoint: Checkpoint) -> int:
        """The position up to which a table's rows are in its files, and none in its state."""
        key = "sink = ? AND dataset = ? AND epoch = ?"
        if self.select(
            f"SELECT 1 FROM states WHERE {key} AND stage GLOB ?", *checkpoint.key, f"{CARRIED}*"
        ):
            query = f"SELECT max(last_position) FROM files WHERE {key} AND +area = sink"
            return self.select(query, *checkpoint.key)[0][0] or checkpoint.cursor
        return checkpoint.cursor

    def recordings(self) -> dict[str, RecordingEntry]:
        """Every recording, by its epoch."""
        splits = defaultdict(list)
        for row in self.select("SELECT * FROM splits ORDER BY epoch, number"):
            splits[row["epoch"]].append(row["fingerprint"])
        return {
            row["epoch"]: RecordingEntry(
                row["epoch"],
                row["title"],
                None if row["path"] is None else Path(os.fsdecode(row["path"])),
                tuple(splits[row["epoch"]]),
                None if row["topics"] is None else frozenset(self._json(row["topics"])),
                row["first_time"],
                row["last_time"],
                tuple(
                    stored_problem(own, is_live=row["path"] is None)
                    for own in self._json(row["problems"])
                ),
                tuple(self._json(row["openings"])),
                self._json(row["left_out"]),
                tuple(self._json(row["empty_topics"])),
                row["expired_until"],
                {topic: tuple(last) for topic, last in self._json(row["closing"]).items()},
                bool(row["is_unfinished"]),
                frozenset(self._json(row["latched_topics"])),
                tuple(KnownLeap(*leap) for leap in self._json(row["leaps"])),
            )
            for row in self.select("SELECT * FROM recordings")
        }

    def files(self, key: TableKey) -> list[FileEntry]:
        """The files of one table of one recording, with those of its quarantine."""
        return self.files_where("sink = ? AND dataset = ? AND epoch = ? ORDER BY path", *key)

    def files_of_recording(self, epoch: str) -> list[FileEntry]:
        """The files of all of a recording's tables."""
        return self.files_where("epoch = ?", epoch)

    def file_surveys(self) -> dict[str, str]:
        """The survey of each file that has one, by its path."""
        rows = self.select("SELECT path, survey FROM files WHERE survey IS NOT NULL")
        return {row["path"]: row["survey"] for row in rows}

    def files_where(self, condition: str, *values: object) -> list[FileEntry]:
        """The files that a SQL condition selects."""
        now = self.clock.now()
        rows = self.select(f"SELECT * FROM files WHERE {condition}", *values)
        return [_file(row, now) for row in rows]

    def newest_paths(self, count: int) -> list[str]:
        """Those of the files that were written last, other than any known to be gone."""
        query = "SELECT path FROM files WHERE state != ? ORDER BY written DESC LIMIT ?"
        return [path for (path,) in self.select(query, FileState.GONE.value, count)]

    def files_in(self, day: str) -> list[FileEntry]:
        """The files of one day folder."""
        return self.files_where("path > ? AND path < ?", f"{day}/", f"{day}0")

    def attachments(self, area: str) -> list[Attachment]:
        """The incidents or the files of tags, oldest first."""
        return self._attachments_where("area = ? ORDER BY written, path", area)

    def attachment(self, path: str) -> Attachment | None:
        """The incident or the file of tags at this path, if it is listed."""
        return next(iter(self._attachments_where("path = ?", path)), None)

    def attachments_of(self, epoch: str) -> list[Attachment]:
        """All that one recording has beside its tables."""
        return self._attachments_where("epoch = ? ORDER BY path", epoch)

    def _attachments_where(self, condition: str, value: str) -> list[Attachment]:
        query = f"SELECT path, epoch, bytes, key FROM attachments WHERE {condition}"
        return [Attachment(*row) for row in self.select(query, value)]

    def file(self, path: str) -> FileEntry | None:
        """The entry of a file, if it is listed."""
        return next(iter(self.files_where("path = ?", path)), None)

    def lists_all_files(self) -> bool:
        """False from a migration until the files from before it have been listed."""
        return bool(self.select("SELECT files_listed FROM progress")[0][0])

    def schemas(self) -> dict[str, list[SchemaVersion]]:
        """Each table's schema versions, oldest first."""
        found: dict[str, list[SchemaVersion]] = {}
        for row in self.select("SELECT * FROM schemas ORDER BY name, version"):
            version = SchemaVersion.from_plain(self._json(row["description"]))
            found.setdefault(row["name"], []).append(version)
        return found

    def node_runs(self, epoch: str) -> list[NodeRun]:
        """The node runs of one live recording, oldest first."""
        rows = self.select("SELECT * FROM node_runs WHERE epoch = ? ORDER BY number", epoch)
        return [_node_run(row) for row in rows]

    def file_ranges(self, epoch: str) -> Ints:
        """For each file with rows, its range of positions and then that of its log times."""
        query = "SELECT first_position, last_position, first_time, last_time FROM files"
        rows = self.select(f"{query} WHERE epoch = ? AND rows", epoch)
        return np.array(list(map(tuple, rows)), np.int64).reshape(-1, 4)

    def last_node_run(self) -> NodeRun | None:
        """The newest node run, if there has been one."""
        rows = self.select("SELECT * FROM node_runs ORDER BY number DESC LIMIT 1")
        return _node_run(rows[0]) if rows else None

    def pauses(self) -> list[Pause]:
        """Every pause of live capture, oldest first."""
        return [Pause(*row) for row in self.select("SELECT * FROM pauses ORDER BY run, started")]

    def live_recordings(self) -> dict[str, LiveSettings]:
        """The settings of each recording that a node has made, by its epoch and oldest first."""
        rows = self.select("SELECT * FROM live_settings ORDER BY rowid")
        return {
            epoch: LiveSettings(epoch, self._json(pipeline), machine and self._json(machine))
            for epoch, pipeline, machine in rows
        }

    def live_settings(self) -> LiveSettings | None:
        """Those of the recording that goes on. None if there has never been live capture."""
        return next(reversed(self.live_recordings().values()), None)

    def topic_counts(self, epoch: str) -> dict[str, TopicCount]:
        """Those of one live recording."""
        rows = self.select("SELECT * FROM topics WHERE epoch = ?", epoch)
        return {topic: TopicCount(*counts) for _, topic, *counts in rows}

    def live_progress(self) -> LiveProgress:
        """How far the WAL has been counted, and the counts of the recording that goes on."""
        cursor, watch, epoch = self.select(
            f"SELECT live_cursor, watch, {LIVE_EPOCH} FROM progress"
        )[0]
        return LiveProgress(cursor, self.topic_counts(epoch), watch)


class DeferringCatalog(Catalog):
    """For commands that make room. On a full disk it goes on in memory, until `save`.

    A crash meanwhile leaves the folder as if a user had deleted or copied the files by hand.
    """

    def __init__(self, root: Path) -> None:
        self._unsaved: list[tuple[Changes, Moves]] | None = None
        super().__init__(root, writable=True)

    def _defer(self) -> None:
        self.copy_to_memory()
        self._unsaved = []

    def _migrate(self) -> None:
        try:
            super()._migrate()
        except NoRoomError:
            self._defer()
            super()._migrate()

    def write(self, changes: Changes, moves: Moves) -> None:
        try:
            super().write(changes, moves)
        except NoRoomError:
            self._defer()
            super().write(changes, moves)
        if self._unsaved is not None:
            self._unsaved.append((changes, moves))

    def save(self) -> None:
        """Store what was deferred, a commit at a time. Raises NoRoomError."""
        if self._unsaved:
            with Catalog(self._root, writable=True) as stored:
                for changes, moves in self._unsaved:
                    stored.write(changes, moves)


@contextmanager
def reading_catalog(root: Path) -> Iterator[Catalog | None]:
    """A folder's catalog for reading, or None if it has none yet."""
    if not (root / CATALOG).is_file():
        yield None
        return
    with Catalog(root, writable=False) as catalog:
        yield catalog


def _key(row: sqlite3.Row) -> TableKey:
    return TableKey(row["sink"], row["dataset"], row["epoch"])


def _file(row: sqlite3.Row, now: int) -> FileEntry:
    return FileEntry(
        row["path"],
        _key(row),
        row["rows"],
        row["bytes"],
        row["first_time"],
        row["last_time"],
        row["first_position"],
        row["last_position"],
        FileState(row["state"]),
        row["parts"],
        now - row["written"],
        row["survey"],
    )


def _node_run(row: sqlite3.Row) -> NodeRun:
    return NodeRun(
        row["number"],
        row["node_id"],
        row["started"],
        row["ended"],
        row["first_position"],
        row["epoch"],
        NodeRunState(row["state"]),
    )
