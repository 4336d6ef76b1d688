"""The SQLite catalog: each chain's cursor, state and counters, and the renames still owed."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from thadam_ros.model.batch import START
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.store.parquet_writer import StagedFile
from thadam_ros.system.disk import NoRoomError
from thadam_ros.version import FORMAT_VERSION

CATALOG = "state/catalog.sqlite"
_TABLES = (
    "CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE chains (sink TEXT, dataset TEXT, epoch TEXT, settings TEXT, cursor INTEGER,"
    " finished INTEGER, counts TEXT, unreadable TEXT, PRIMARY KEY (sink, dataset, epoch))",
    "CREATE TABLE states (sink TEXT, dataset TEXT, epoch TEXT, stage TEXT, state BLOB,"
    " PRIMARY KEY (sink, dataset, epoch, stage))",
    "CREATE TABLE moves (final TEXT PRIMARY KEY, staged TEXT)",
)
_OWN = "sink = ? AND dataset = ? AND epoch = ?"


class TableKey(NamedTuple):
    sink: str
    dataset: str
    epoch: str

    @property
    def table(self) -> str:
        return f"{self.sink}/{self.dataset}"


@dataclass
class Checkpoint:
    """All that a chain needs in order to go on as if it had never stopped."""

    key: TableKey
    settings: str
    cursor: int = START
    finished: bool = False
    counts: TableCounts = field(default_factory=TableCounts)
    unreadable: dict[str, str] = field(default_factory=dict)
    states: dict[str, bytes] = field(default_factory=dict)
    segments: list[StagedFile] = field(default_factory=list)
    """Staged files that become visible with this checkpoint."""


class Catalog:
    def __init__(self, root: Path, writable: bool) -> None:
        self._path = root / CATALOG
        if not writable and not self._path.is_file():
            raise UsageError(f"{root} is not a data folder: it has no {CATALOG}")
        with self._errors():
            # Not mode=ro: a reader must be able to roll back what a killed writer left half done.
            uri = f"{self._path.absolute().as_uri()}?mode={'rwc' if writable else 'rw'}"
            self._db = sqlite3.connect(
                uri, uri=True, timeout=10, isolation_level=None, check_same_thread=False
            )
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT_VERSION:
                self._db.close()
                raise UsageError(
                    f"{self._path} has format {version}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade thadam_ros, or use another data folder"
                )
            self._is_empty = not version
            if writable:
                # A journal that stays allocated lets a commit through on a nearly full disk.
                self._db.execute("PRAGMA journal_mode = PERSIST")
                self._db.execute("PRAGMA synchronous = FULL")
        if writable and self._is_empty:
            with self.transaction():
                for statement in (*_TABLES, f"PRAGMA user_version = {FORMAT_VERSION}"):
                    self._db.execute(statement)
            self._is_empty = False

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            is_full = any(words in str(error) for words in ("disk is full", "readonly", "disk I/O"))
            kind = NoRoomError if is_full else ThadamError
            raise kind(f"the catalog {self._path} cannot be used: {error}") from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._errors():
            self._db.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._db.execute("COMMIT")
            finally:
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")

    def _select(self, query: str, *values: object) -> list[Any]:
        with self._errors():
            return [] if self._is_empty else self._db.execute(query, values).fetchall()

    def note(self, name: str) -> Any:
        rows = self._select("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def notes(self, prefix: str) -> dict[str, Any]:
        rows = self._select("SELECT name, value FROM notes WHERE instr(name, ?) = 1", prefix)
        return {name.removeprefix(prefix): json.loads(value) for name, value in rows}

    def checkpoints(self) -> dict[TableKey, Checkpoint]:
        """Every chain, without the states, which can be large."""
        found = {}
        for *key, settings, cursor, finished, counts, unreadable in self._select(
            "SELECT * FROM chains"
        ):
            counts = TableCounts.from_plain(json.loads(counts))
            found[TableKey(*key)] = Checkpoint(
                TableKey(*key), settings, cursor, bool(finished), counts, json.loads(unreadable)
            )
        return found

    def states(self, key: TableKey) -> dict[str, bytes]:
        return dict(self._select(f"SELECT stage, state FROM states WHERE {_OWN}", *key))

    def moves(self) -> dict[str, str | None]:
        """Each final path that was owed a staged file, or (None) its deletion."""
        return dict(self._select("SELECT final, staged FROM moves"))

    def write(
        self,
        checkpoints: Sequence[Checkpoint],
        forgotten: Sequence[TableKey],
        notes: Mapping[str, Any],
        moves: Mapping[str, str | None],
    ) -> None:
        """One transaction. A note of None is removed, and `moves` replaces those on record."""
        with self.transaction():
            for key in (*forgotten, *(checkpoint.key for checkpoint in checkpoints)):
                self._db.execute(f"DELETE FROM chains WHERE {_OWN}", key)
                self._db.execute(f"DELETE FROM states WHERE {_OWN}", key)
            for point in checkpoints:
                counts = json.dumps(point.counts.plain()), json.dumps(point.unreadable)
                row = (*point.key, point.settings, point.cursor, point.finished, *counts)
                self._db.execute("INSERT INTO chains VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
                states = [(*point.key, stage, state) for stage, state in point.states.items()]
                self._db.executemany("INSERT INTO states VALUES (?, ?, ?, ?, ?)", states)
            for name, value in notes.items():
                self._db.execute("DELETE FROM notes WHERE name = ?", (name,))
                if value is not None:
                    self._db.execute("INSERT INTO notes VALUES (?, ?)", (name, json.dumps(value)))
            self._db.execute("DELETE FROM moves")
            self._db.executemany("INSERT INTO moves VALUES (?, ?)", moves.items())
