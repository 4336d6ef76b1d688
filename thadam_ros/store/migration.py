"""Bringing a catalog of format 1 up to format 2.

Format 1 kept its checkpoints in `chains`, and all else as JSON in `notes`. It did not list its
files. That is left to `listing.py`, so that the migration's time does not depend on their number.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from thadam_ros.model.topic_counts import TopicCount
from thadam_ros.store.age import FolderClock
from thadam_ros.store.catalog_tables import create_tables, write_changes
from thadam_ros.store.history import SchemaVersion
from thadam_ros.store.records import Changes, LiveProgress, LiveSettings, RecordingEntry

_RECORDING_NOTE = "recording:"


def migrate_from_format_1(db: sqlite3.Connection) -> None:
    """Rewrite the catalog within the caller's transaction."""
    notes = {name: json.loads(value) for name, value in db.execute("SELECT name, value FROM notes")}
    create_tables(db, files_listed=False)
    db.execute("INSERT INTO checkpoints SELECT * FROM chains")
    db.execute("DROP TABLE chains")
    db.execute("DROP TABLE notes")
    write_changes(db, _changes_from(notes), FolderClock(None).read())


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
                problems=tuple(note["problems"]),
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
