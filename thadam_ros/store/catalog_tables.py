"""The catalog's SQL tables, and how each kind of change is written to them."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable

from thadam_ros.model.batch import START
from thadam_ros.store.records import Changes, Checkpoint, FileEntry, RecordingEntry
from thadam_ros.version import CATALOG_FORMAT

_KEY = "sink TEXT NOT NULL, dataset TEXT NOT NULL, epoch TEXT NOT NULL"
_IS_KEY = "sink = ? AND dataset = ? AND epoch = ?"
_STATEMENTS = (
    # A bag's path and a problem may hold any bytes, so the one is a blob and the other JSON.
    """CREATE TABLE recordings (
        epoch TEXT PRIMARY KEY, title TEXT NOT NULL, path BLOB, topics TEXT,
        first_time INTEGER, last_time INTEGER, problems TEXT NOT NULL,
        openings TEXT NOT NULL, left_out TEXT NOT NULL, empty_topics TEXT NOT NULL,
        expired_until INTEGER)""",
    """CREATE TABLE splits (
        epoch TEXT NOT NULL, number INTEGER NOT NULL, fingerprint TEXT NOT NULL,
        PRIMARY KEY (epoch, number))""",
    f"""CREATE TABLE checkpoints (
        {_KEY}, settings TEXT NOT NULL, cursor INTEGER NOT NULL, finished INTEGER NOT NULL,
        counts TEXT NOT NULL, unreadable TEXT NOT NULL, PRIMARY KEY (sink, dataset, epoch))""",
    """CREATE TABLE IF NOT EXISTS states (
        sink TEXT, dataset TEXT, epoch TEXT, stage TEXT, state BLOB,
        PRIMARY KEY (sink, dataset, epoch, stage))""",
    f"""CREATE TABLE files (
        path TEXT PRIMARY KEY, {_KEY}, rows INTEGER NOT NULL, bytes INTEGER NOT NULL,
        first_time INTEGER NOT NULL, last_time INTEGER NOT NULL,
        first_position INTEGER NOT NULL, last_position INTEGER NOT NULL, state TEXT NOT NULL)""",
    "CREATE INDEX files_by_table ON files (sink, dataset, epoch)",
    "CREATE TABLE IF NOT EXISTS moves (final TEXT PRIMARY KEY, staged TEXT)",
    """CREATE TABLE schemas (
        name TEXT NOT NULL, version INTEGER NOT NULL, description TEXT NOT NULL,
        PRIMARY KEY (name, version))""",
    """CREATE TABLE node_runs (
        number INTEGER PRIMARY KEY, node_id TEXT NOT NULL, started INTEGER NOT NULL,
        ended INTEGER NOT NULL, first_position INTEGER NOT NULL, state TEXT NOT NULL)""",
    """CREATE TABLE pauses (
        run INTEGER NOT NULL, started INTEGER NOT NULL, ended INTEGER NOT NULL,
        PRIMARY KEY (run, started))""",
    """CREATE TABLE topics (
        topic TEXT PRIMARY KEY, stored INTEGER NOT NULL, dropped INTEGER NOT NULL,
        paused INTEGER NOT NULL, lost INTEGER NOT NULL, loss_unknown INTEGER NOT NULL)""",
    # These two have at most one row.
    "CREATE TABLE live_settings (epoch TEXT NOT NULL, pipeline TEXT NOT NULL)",
    "CREATE TABLE progress (live_cursor INTEGER NOT NULL, files_listed INTEGER NOT NULL)",
)


def create_tables(db: sqlite3.Connection, files_listed: bool) -> None:
    """Make the tables. `states` and `moves` are as in format 1, and may be there already."""
    for statement in _STATEMENTS:
        db.execute(statement)
    db.execute("INSERT INTO progress VALUES (?, ?)", (START, files_listed))
    db.execute(f"PRAGMA user_version = {CATALOG_FORMAT}")


def write_changes(db: sqlite3.Connection, changes: Changes) -> None:
    """Apply `changes` within the caller's transaction."""
    for recording in changes.recordings.values():
        _write_recording(db, recording)
    _write_files(db, changes.found_files)
    if changes.completes_listing:
        db.execute("UPDATE progress SET files_listed = 1")
    _forget(db, changes)

    for checkpoint in changes.checkpoints.values():
        _write_checkpoint(db, checkpoint)
    _write_files(db, [file.entry for file in changes.staged_files])
    for name, versions in changes.schemas.items():
        db.execute("DELETE FROM schemas WHERE name = ?", (name,))
        for number, version in enumerate(versions, 1):
            _put(db, "schemas", name, number, json.dumps(version.plain()))
    _write_live(db, changes)


def _put(db: sqlite3.Connection, table: str, *row: object) -> None:
    marks = ", ".join("?" * len(row))
    db.execute(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", row)


def _forget(db: sqlite3.Connection, changes: Changes) -> None:
    for path in changes.expired_files:
        for epoch, end in db.execute("SELECT epoch, last_time FROM files WHERE path = ?", (path,)):
            db.execute(
                """UPDATE recordings SET expired_until = max(coalesce(expired_until, :end), :end)
                WHERE epoch = :epoch""",
                {"epoch": epoch, "end": end},
            )
    for path in changes.deleted_files:
        db.execute("DELETE FROM files WHERE path = ?", (path,))
    for key in changes.forgotten_tables:
        db.execute(f"DELETE FROM checkpoints WHERE {_IS_KEY}", key)
        db.execute(f"DELETE FROM states WHERE {_IS_KEY}", key)
    for epoch in changes.forgotten_recordings:
        db.execute("DELETE FROM recordings WHERE epoch = ?", (epoch,))
        db.execute("DELETE FROM splits WHERE epoch = ?", (epoch,))


def _write_recording(db: sqlite3.Connection, recording: RecordingEntry) -> None:
    path = None if recording.path is None else os.fsencode(recording.path)
    topics = None if recording.topics is None else json.dumps(sorted(recording.topics))
    facts = (recording.problems, recording.openings, recording.left_out, recording.empty_topics)
    db.execute(
        """INSERT INTO recordings
        (epoch, title, path, topics, problems, openings, left_out, empty_topics)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (epoch) DO UPDATE SET title = excluded.title, path = excluded.path,
        topics = excluded.topics, problems = excluded.problems, openings = excluded.openings,
        left_out = excluded.left_out, empty_topics = excluded.empty_topics""",
        (recording.epoch, recording.title, path, topics, *map(json.dumps, facts)),
    )
    if recording.start is not None and recording.end is not None:
        _widen_span(db, recording.epoch, recording.start, recording.end)
    db.execute("DELETE FROM splits WHERE epoch = ?", (recording.epoch,))
    for number, fingerprint in enumerate(recording.splits):
        _put(db, "splits", recording.epoch, number, fingerprint)


def _widen_span(db: sqlite3.Connection, epoch: str, start: int, end: int) -> None:
    """A recording's span covers all that was ever known to be in it."""
    db.execute(
        """UPDATE recordings SET first_time = min(coalesce(first_time, :start), :start),
        last_time = max(coalesce(last_time, :end), :end) WHERE epoch = :epoch""",
        {"epoch": epoch, "start": start, "end": end},
    )


def _write_checkpoint(db: sqlite3.Connection, checkpoint: Checkpoint) -> None:
    _put(
        db,
        "checkpoints",
        *checkpoint.key,
        checkpoint.settings,
        checkpoint.cursor,
        checkpoint.finished,
        json.dumps(checkpoint.counts.plain()),
        json.dumps(checkpoint.unreadable),
    )
    db.execute(f"DELETE FROM states WHERE {_IS_KEY}", checkpoint.key)
    for stage, state in checkpoint.states.items():
        _put(db, "states", *checkpoint.key, stage, state)


def _write_files(db: sqlite3.Connection, files: Iterable[FileEntry]) -> None:
    for file in files:
        ranges = (file.start, file.end, file.first_position, file.last_position)
        _put(db, "files", file.path, *file.key, file.rows, file.size, *ranges, file.state.value)
        if file.rows:
            _widen_span(db, file.key.epoch, file.start, file.end)


def _write_live(db: sqlite3.Connection, changes: Changes) -> None:
    for run in changes.node_runs.values():
        facts = (run.node_id, run.start, run.end, run.first_position, run.state.value)
        _put(db, "node_runs", run.number, *facts)
    for pause in changes.pauses:
        _put(db, "pauses", *pause)
    if settings := changes.live_settings:
        db.execute("DELETE FROM live_settings")
        _put(db, "live_settings", settings.epoch, json.dumps(settings.pipeline))
    if progress := changes.live_progress:
        db.execute("UPDATE progress SET live_cursor = ?", (progress.cursor,))
        for topic, count in progress.topics.items():
            _put(db, "topics", topic, *vars(count).values())
