"""Taking recordings out of a data folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from thadam_ros.analysis.recordings import RecordingInfo, list_recordings, recordings_named
from thadam_ros.model.errors import IncompleteError, UsageError
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.listing import FileLister
from thadam_ros.store.outbox import Outbox
from thadam_ros.store.records import INCIDENTS, Attachment, FileEntry, TableKey


@dataclass(frozen=True)
class Removal:
    """One recording, and what of it would be deleted."""

    recording: RecordingInfo
    tables: list[TableKey]
    files: list[FileEntry]
    incidents: list[Attachment]
    unsent: int
    """How many of its files and incidents wait for some upload."""


def plan_removal(folder: DataFolder, names: Sequence[str]) -> list[Removal]:
    """What removing these recordings would delete. Each name must mean just one."""
    FileLister(folder).finish()
    recordings = list_recordings(folder.root, [])
    chosen = {}
    for name in names:
        found = recordings_named(recordings, name)
        if len(found) > 1:
            raise UsageError(f"{name} could be {', '.join(info.name for info in found)}; say which")
        (info,) = found
        # Or else a second `remove run_1` would take run_10.
        if not info.is_named(name):
            raise UsageError(f"{name} is only the start of {info.name}; to remove that, name it")
        chosen[info.epoch] = info
    keys = folder.catalog.checkpoints()
    states = Outbox(folder).states
    plans = []
    for epoch, info in chosen.items():
        tables = [key for key in keys if key.epoch == epoch]
        files = [file for key in tables for file in folder.catalog.files(key)]
        incidents = [own for own in folder.catalog.attachments_of(epoch) if own.area == INCIDENTS]
        paths = [own.path for own in files] + [own.path for own in incidents]
        plans.append(Removal(info, tables, files, incidents, sum(map(bool, map(states, paths)))))
    return plans


def remove(folder: DataFolder, plans: Sequence[Removal]) -> None:
    """Delete them in one commit. Live capture keeps its cursors, or the WAL would refill it."""
    pending = folder.pending
    live = folder.catalog.live_settings()
    for plan in plans:
        pending.deleted_files += [file.path for file in plan.files]
        pending.deleted_files += [incident.path for incident in plan.incidents]
        if not (live and live.epoch == plan.recording.epoch):
            pending.forgotten_tables += plan.tables
            pending.forgotten_recordings.append(plan.recording.epoch)
    folder.commit()
    folder.catalog.save()
    for problem in folder.stuck_problems():
        raise IncompleteError(problem)
