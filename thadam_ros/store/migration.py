"""Bringing a catalog of an earlier format up to date.

Format 1 kept its checkpoints in `chains`, and all else as JSON in `notes`. It did not list its
files. That is left to `listing.py`, so that the migration's time does not depend on their number.
"""

from __future__ import annotations

import json
import re
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from thadam_ros.model.counts import TopicCount
from thadam_ros.model.problems import Code, Problem, unread
from thadam_ros.model.topics import matches_any
from thadam_ros.store.age import FolderClock
from thadam_ros.store.catalog_tables import LIVE_EPOCH, TOPICS_TABLE, create_tables, write_changes
from thadam_ros.store.history import SchemaVersion
from thadam_ros.store.records import Changes, LiveProgress, LiveSettings, RecordingEntry
from thadam_ros.version import CATALOG_FORMAT

_RECORDING_NOTE = "recording:"
_SENTENCE_ON_TOPIC = re.compile(r"(?!.*/wal/)(/\S*)?")
"""A node of format 2 wrote of damage to a WAL file, or else began with the topic that it lacked."""


def migrate_from_format_2(db: sqlite3.Connection) -> None:
    """Add to the catalog within the caller's transaction. Format 2 had one live recording."""
    for statement in (
        "ALTER TABLE recordings ADD closing TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE recordings ADD is_unfinished INTEGER NOT NULL DEFAULT 0",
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
