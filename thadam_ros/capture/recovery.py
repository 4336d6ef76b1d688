"""Finishing a live recording's work with no source running."""

from __future__ import annotations

import logging
from pathlib import Path

from thadam_ros.capture.builder import TableBuilder
from thadam_ros.capture.pipeline import check_can_start
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.result import Result
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.listing import FileLister
from thadam_ros.store.rebuild import rebuild_if_damaged
from thadam_ros.store.records import LiveSettings
from thadam_ros.store.unfinished import problems_left
from thadam_ros.system.machine import is_same_machine, this_machine

log = logging.getLogger(__name__)


def recover(data_dir: Path, close_windows: bool = False) -> Result:
    """Turn what is left in the WAL into Parquet, under the settings that captured it."""
    lost = rebuild_if_damaged(data_dir)
    with DataFolder(data_dir) as folder:
        result = Result(folder.root)
        if folder.catalog.live_settings():
            result = _finish_backlog(TableBuilder(folder, None), close_windows)
        FileLister(folder).finish()
        result.add_problems(lost)
        result.add_problems(problems_left(folder))
        return result


def end_if_foreign(folder: DataFolder, wanted: Pipeline) -> bool:
    """End the folder's live recording if another robot made it, and say whether it did.

    Two copies of a folder that both went on with it would give different rows the same event IDs.
    """
    stored = folder.catalog.live_settings()
    why = stored and _why_foreign(folder, stored, wanted)
    if not why:
        return False
    check_can_start(wanted, folder.root, folder.schemas)
    log.info("%s %s, so a new recording begins", folder.root, why)
    builder = TableBuilder(folder, None, is_last_chance=True)
    try:
        _finish_backlog(builder, close_windows=True)
    except ThadamError as error:
        raise ThadamError(
            f"{folder.root} {why}, and that recording cannot be finished: {error}; "
            "fix that, or use another data folder"
        ) from error
    for own in filter(None, (builder.wal, builder.watcher.ring)):
        own.clear()
        own.latched.clear()
    return True


def _why_foreign(folder: DataFolder, stored: LiveSettings, wanted: Pipeline) -> str | None:
    names = {run.node_id for run in folder.catalog.node_runs(stored.epoch)}
    names.add(stored.pipeline["options"]["pipeline"]["node_id"])
    if others := sorted(names - {wanted.node_id}):
        return f"was recorded by {others[0]}"
    if stored.machine and not is_same_machine(stored.machine, this_machine()):
        return "was recorded on another machine"
    return None


def _finish_backlog(builder: TableBuilder, close_windows: bool) -> Result:
    before = sum(table.checkpoint.counts.written for table in builder.tables)
    try:
        errors = [*builder.flush(close_windows), *builder.finish_incidents()]
    finally:
        builder.tables.close()
    if errors:
        raise ThadamError("\n".join(errors))
    folders = builder.live.output.folders
    counts = {folders[table.plan.name]: table.checkpoint.counts for table in builder.tables}
    added_rows = sum(own.written for own in counts.values()) - before
    return Result(builder.folder.root, counts, builder.backlog.recording.new_problems, added_rows)
