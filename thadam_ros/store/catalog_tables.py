"""The catalog's SQL tables, how changes are written to them, and migrating earlier formats.

Format 1 kept its checkpoints in `chains`, and all else as JSON in `notes`. It did not list its
files. That is left to `listing.py`, so that the migration's time does not depend on their number.
"""

from __future__ import annotations

import json
import os
import re
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from thadam_ros.model.batch import START
from thadam_ros.model.counts import TopicCount
from thadam_ros.model.errors import Code, Problem, unread
from thadam_ros.model.topics import matches_any
from thadam_ros.store.age import FolderClock, Reading
from thadam_ros.store.history import SchemaVersion
from thadam_ros.store.records import (
    Changes,
    Checkpoint,
    FileEntry,
    FileState,
    LiveProgress,
    LiveSettings,
    RecordingEntry,
    UploadState,
)
from thadam_ros.version import CATALOG_FORMAT

_KEY = "sink TEXT NOT NULL, dataset TEXT NOT NULL, epoch TEXT NOT NULL"
_IS_KEY = "sink = ? AND dataset = ? AND epoch = ?"
TOPICS_TABLE = """CREATE TABLE topics (
    epoch TEXT NOT NULL, topic TEXT NOT NULL, stored INTEGER NOT NULL, dropped INTEGER NOT NULL,
    paused INTEGER NOT NULL, lost INTEGER NOT NULL, loss_unknown INTEGER NOT NULL,
    PRIMARY KEY (epoch, topic))"""
LIVE_EPOCH = "(SELECT epoch FROM live_settings ORDER BY rowid DESC LIMIT 1)"
_STATEMENTS = (
    # A bag's path and a problem may hold any bytes, so the one is a blob and the other JSON.
    """CREATE TABLE recordings (
        epoch TEXT PRIMARY KEY, title TEXT NOT NULL, path BLOB, topics TEXT,
        first_time INTEGER, last_time INTEGER, problems TEXT NOT NULL,
        openings TEXT NOT NULL, left_out TEXT NOT NULL, empty_topics TEXT NOT NULL,
        expired_until INTEGER, closing TEXT NOT NULL DEFAULT '{}',
        is_unfinished INTEGER NOT NULL DEFAULT 0, latched_topics TEXT NOT NULL DEFAULT '[]',
        leaps TEXT NOT NULL DEFAULT '[]')""",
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
        first_position INTEGER NOT NULL, last_position INTEGER NOT NULL, state TEXT NOT NULL,
        parts INTEGER NOT NULL, area TEXT NOT NULL, written INTEGER NOT NULL, survey TEXT)""",
    "CREATE INDEX files_by_table ON files (sink, dataset, epoch, written)",
    "CREATE INDEX files_by_age ON files (area, written)",
    """CREATE TABLE attachments (
        path TEXT PRIMARY KEY, epoch TEXT NOT NULL, bytes INTEGER NOT NULL, key TEXT NOT NULL,
        area TEXT NOT NULL, written INTEGER NOT NULL)""",
    # These let a commit know its room, and housekeeping its work, without reading all of `files`.
    "CREATE TABLE usage (area TEXT PRIMARY KEY, bytes INTEGER NOT NULL)",
    """CREATE TABLE loose_days (
        folder TEXT PRIMARY KEY, sink TEXT NOT NULL, written INTEGER NOT NULL)""",
    "CREATE TABLE upload_targets (url TEXT, area TEXT, PRIMARY KEY (url, area))",
    """CREATE TABLE outbox (
        path TEXT NOT NULL, url TEXT NOT NULL, area TEXT NOT NULL, bytes INTEGER NOT NULL,
        written INTEGER NOT NULL, state TEXT NOT NULL, PRIMARY KEY (path, url))""",
    "CREATE INDEX outbox_by_age ON outbox (url, area, written)",
    "CREATE TABLE IF NOT EXISTS moves (final TEXT PRIMARY KEY, staged TEXT)",
    """CREATE TABLE schemas (
        name TEXT NOT NULL, version INTEGER NOT NULL, description TEXT NOT NULL,
        PRIMARY KEY (name, version))""",
    """CREATE TABLE node_runs (
        number INTEGER PRIMARY KEY, node_id TEXT NOT NULL, started INTEGER NOT NULL,
        ended INTEGER NOT NULL, first_position INTEGER NOT NULL, state TEXT NOT NULL,
        epoch TEXT NOT NULL)""",
    """CREATE TABLE pauses (
        run INTEGER NOT NULL, started INTEGER NOT NULL, ended INTEGER NOT NULL,
        PRIMARY KEY (run, started))""",
    TOPICS_TABLE,
    # The last row is that of the recording that goes on.
    "CREATE TABLE live_settings (epoch TEXT NOT NULL, pipeline TEXT NOT NULL, machine TEXT)",
    # This has one row.
    """CREATE TABLE progress (
        live_cursor INTEGER NOT NULL, files_listed INTEGER NOT NULL, watch TEXT NOT NULL,
        deleted_unsent INTEGER NOT NULL, clock TEXT)""",
)
_RECORDING_NOTE = "recording:"
_SENTENCE_ON_TOPIC = re.compile(r"(?!.*/wal/)(/\S*)?")
"""A node of format 2 wrote of damage to a WAL file, or else began with the topic that it lacked."""


def create_tables(db: sqlite3.Connection, files_listed: bool) -> None:
    """Make the tables. `states` and `moves` are as in format 1, and may be there already."""
    for statement in _STATEMENTS:
        db.execute(statement)
    db.execute("INSERT INTO progress VALUES (?, ?, '{}', 0, NULL)", (START, files_listed))
    db.execute(f"PRAGMA user_version = {CATALOG_FORMAT}")


def write_changes(db: sqlite3.Connection, changes: Changes, clock: Reading) -> None:
    """Apply `changes` within the caller's transaction."""
    now = clock.folder_time
    db.execute(
        "UPDATE progress SET clock = ?, deleted_unsent = deleted_unsent + ?",
        (json.dumps(clock), changes.deleted_unsent),
    )
    for recording in changes.recordings.values():
        _write_recording(db, recording)
    for epoch, is_so in changes.unfinished.items():
        db.execute("UPDATE recordings SET is_unfinished = ? WHERE epoch = ?", (is_so, epoch))
    _write_files(db, changes.found_files, now)
    if changes.completes_listing:
        db.execute("UPDATE progress SET files_listed = 1")
    _forget(db, changes)

    for checkpoint in changes.checkpoints.values():
        _write_checkpoint(db, checkpoint)
    _write_files(db, [file.entry for file in changes.staged_files], now)
    for attachment in changes.attachments.values():
        _put(db, "attachments", *attachment, attachment.area, now)
        _enqueue(db, attachment.path, attachment.area, attachment.size, now)
    for folder in changes.compacted_days:
        db.execute("DELETE FROM loose_days WHERE folder = ?", (folder,))
    _write_uploads(db, changes)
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
    for path in changes.gone_files:
        _free_room_of(db, path)
        db.execute("UPDATE files SET state = ? WHERE path = ?", (FileState.GONE.value, path))
    for path in (*changes.deleted_files, *changes.merged_files):
        _free_room_of(db, path)
        for table in ("files", "attachments", "outbox"):
            db.execute(f"DELETE FROM {table} WHERE path = ?", (path,))
    for key in changes.forgotten_tables:
        db.execute(f"DELETE FROM checkpoints WHERE {_IS_KEY}", key)
        db.execute(f"DELETE FROM states WHERE {_IS_KEY}", key)
    for epoch in changes.forgotten_recordings:
        db.execute("DELETE FROM recordings WHERE epoch = ?", (epoch,))
        db.execute("DELETE FROM splits WHERE epoch = ?", (epoch,))


def _write_recording(db: sqlite3.Connection, recording: RecordingEntry) -> None:
    path = None if recording.path is None else os.fsencode(recording.path)
    topics = None if recording.topics is None else json.dumps(sorted(recording.topics))
    facts = {
        "problems": [problem.plain() for problem in recording.problems],
        "openings": recording.first_hashes,
        "left_out": recording.left_out,
        "empty_topics": recording.empty_topics,
        "closing": recording.last_hashes,
        "latched_topics": sorted(recording.latched_topics),
        "leaps": recording.leaps,
    }
    names = ["title", "path", "topics", *facts]
    db.execute(
        f"""INSERT INTO recordings (epoch, {", ".join(names)}) VALUES (?{", ?" * len(names)})
        ON CONFLICT (epoch) DO UPDATE SET {", ".join(f"{n} = excluded.{n}" for n in names)}""",
        (recording.epoch, recording.title, path, topics, *map(json.dumps, facts.values())),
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
        json.dumps(checkpoint.unreadable, default=Problem.plain),
    )
    db.execute(f"DELETE FROM states WHERE {_IS_KEY}", checkpoint.key)
    for stage, state in checkpoint.states.items():
        _put(db, "states", *checkpoint.key, stage, state)


def _free_room_of(db: sqlite3.Connection, path: str) -> None:
    query = "SELECT bytes, area FROM files WHERE path = ? AND state != ?"
    for size, area in db.execute(query, (path, FileState.GONE.value)).fetchall():
        db.execute("UPDATE usage SET bytes = bytes - ? WHERE area = ?", (size, area))


def _enqueue(db: sqlite3.Connection, path: str, area: str, size: int, written: int) -> None:
    db.execute(
        """INSERT OR REPLACE INTO outbox
        SELECT ?, url, area, ?, ?, ? FROM upload_targets WHERE area = ?""",
        (path, size, written, UploadState.WAITING.value, area),
    )


def _write_uploads(db: sqlite3.Connection, changes: Changes) -> None:
    """A file that has no row in the outbox of one of its area's targets has been sent there."""
    for url, area in changes.upload_targets:
        db.execute("INSERT OR IGNORE INTO upload_targets VALUES (?, ?)", (url, area))
        for table in ("files", "attachments"):
            db.execute(
                f"""INSERT OR IGNORE INTO outbox
                SELECT path, ?, area, bytes, written, ? FROM {table} WHERE area = ?""",
                (url, UploadState.WAITING.value, area),
            )
    for url, path in changes.lost_uploads:
        for table in ("files", "attachments"):
            db.execute(
                f"""INSERT OR IGNORE INTO outbox
                SELECT path, ?, area, bytes, written, ? FROM {table} WHERE path = ?""",
                (url, UploadState.TRIED.value, path),
            )
    for url, path, state in changes.uploads:
        if state is UploadState.SENT:
            db.execute("DELETE FROM outbox WHERE path = ? AND url = ?", (path, url))
        else:
            query = "UPDATE outbox SET state = ? WHERE path = ? AND url = ?"
            db.execute(query, (state.value, path, url))


def _write_files(db: sqlite3.Connection, files: Iterable[FileEntry], now: int) -> None:
    for file in files:
        written = now - file.age
        ranges = (file.start, file.end, file.first_position, file.last_position)
        facts = (file.rows, file.size, *ranges, file.state.value, file.parts, file.area, written)
        _free_room_of(db, file.path)
        _put(db, "files", file.path, *file.key, *facts, file.survey)
        db.execute(
            """INSERT INTO usage VALUES (?, ?)
            ON CONFLICT (area) DO UPDATE SET bytes = bytes + excluded.bytes""",
            (file.area, file.size),
        )
        db.execute(
            """INSERT INTO loose_days VALUES (?, ?, ?)
            ON CONFLICT (folder) DO UPDATE SET written = max(written, excluded.written)""",
            (file.path.rpartition("/")[0], file.key.sink, written),
        )
        _enqueue(db, file.path, file.area, file.size, written)
        if file.rows:
            _widen_span(db, file.key.epoch, file.start, file.end)


def _write_live(db: sqlite3.Connection, changes: Changes) -> None:
    for run in changes.node_runs.values():
        facts = (run.node_id, run.start, run.end, run.first_position, run.state.value, run.epoch)
        _put(db, "node_runs", run.number, *facts)
    for pause in changes.pauses:
        _put(db, "pauses", *pause)
    if settings := changes.live_settings:
        db.execute("DELETE FROM live_settings WHERE epoch = ?", (settings.epoch,))
        _put(
            db,
            "live_settings",
            settings.epoch,
            *map(json.dumps, (settings.pipeline, settings.machine)),
        )
    if progress := changes.live_progress:
        db.execute(
            "UPDATE progress SET live_cursor = ?, watch = ?", (progress.cursor, progress.watch)
        )
        for topic, count in progress.topics.items():
            db.execute(
                f"INSERT OR REPLACE INTO topics VALUES ({LIVE_EPOCH}, ?, ?, ?, ?, ?, ?)",
                (topic, *vars(count).values()),
            )


def migrate_from_format_2(db: sqlite3.Connection) -> None:
    """Add to the catalog within the caller's transaction. Format 2 had one live recording."""
    for statement in (
        "ALTER TABLE recordings ADD closing TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE recordings ADD is_unfinished INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE recordings ADD latched_topics TEXT NOT NULL DEFAULT '[]'",
        "ALTER TABLE recordings ADD leaps TEXT NOT NULL DEFAULT '[]'",
        "ALTER TABLE files ADD survey TEXT",
        "ALTER TABLE live_settings ADD machine TEXT",
        "ALTER TABLE node_runs ADD epoch TEXT NOT NULL DEFAULT ''",
        f"UPDATE node_runs SET epoch = coalesce({LIVE_EPOCH}, '')",
        "ALTER TABLE topics RENAME TO old_topics",
        TOPICS_TABLE,
        f"INSERT OR IGNORE INTO topics SELECT {LIVE_EPOCH}, * FROM old_topics",
        "DROP TABLE old_topics",
        f"PRAGMA user_version = {CATALOG_FORMAT}",
    ):
        db.execute(statement)
    _mark_unbegun(db)


def _mark_unbegun(db: sqlite3.Connection) -> None:
    """A bag that has no table, and no reason to have none, was still waiting for its turn."""
    rows = db.execute("SELECT description FROM schemas")
    feeds = [SchemaVersion.from_plain(json.loads(text)).feed for (text,) in rows]
    filters = [feed.topic for feed in feeds if feed]
    query = """SELECT epoch, topics FROM recordings WHERE path IS NOT NULL AND problems = '[]'
        AND epoch NOT IN (SELECT epoch FROM checkpoints)"""
    for epoch, topics in db.execute(query).fetchall():
        if topics is None or any(matches_any(filters, topic) for topic in json.loads(topics)):
            db.execute("UPDATE recordings SET is_unfinished = 1 WHERE epoch = ?", (epoch,))


def migrate_from_format_1(db: sqlite3.Connection) -> None:
    """Rewrite the catalog within the caller's transaction."""
    notes = {name: json.loads(value) for name, value in db.execute("SELECT name, value FROM notes")}
    create_tables(db, files_listed=False)
    db.execute("INSERT INTO checkpoints SELECT * FROM chains")
    db.execute("DROP TABLE chains")
    db.execute("DROP TABLE notes")
    write_changes(db, _changes_from(notes), FolderClock(None).read())
    _mark_unbegun(db)


def _changes_from(notes: Mapping[str, Any]) -> Changes:
    changes = Changes()
    for name, note in notes.items():
        if name.startswith(_RECORDING_NOTE):
            epoch = name.removeprefix(_RECORDING_NOTE)
            changes.recordings[epoch] = RecordingEntry(
                epoch,
                note["title"],
                Path(note["path"]),
                tuple(note["splits"]),
                problems=tuple(map(stored_problem, note["problems"])),
            )
    for table, versions in notes.get("schemas", {}).items():
        changes.schemas[table] = [SchemaVersion.from_plain(version) for version in versions]
    if "live_epoch" in notes:
        epoch = notes["live_epoch"]
        pipeline = notes["settings"]
        node_id = pipeline["options"]["pipeline"]["node_id"]
        changes.live_settings = LiveSettings(epoch, pipeline)
        changes.recordings.setdefault(epoch, RecordingEntry(epoch, node_id))
    if progress := notes.get("topics"):
        topics = {topic: _topic_count(**count) for topic, count in progress["counts"].items()}
        changes.live_progress = LiveProgress(progress["cursor"], topics)
    return changes


def _topic_count(blind: int, **others: int) -> TopicCount:
    return TopicCount(**others, loss_unknown=blind)


def stored_problem(stored: Any, topic: str | None = None, is_live: bool = False) -> Problem:
    """A problem of a recording, or of a table's `topic`. Formats 1 and 2 kept only its sentence."""
    if not isinstance(stored, str):
        return Problem.from_plain(stored)
    if topic:
        return Problem(Code.LEFT_OUT, stored, topic)
    if is_live and (about_topic := _SENTENCE_ON_TOPIC.match(stored)):
        return Problem(Code.NOT_CAPTURED, stored, about_topic[1])
    return unread(None, stored)
