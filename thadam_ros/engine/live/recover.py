"""Finishing a live capture's work with no source running."""

from __future__ import annotations

from pathlib import Path

from thadam_ros.engine.live.builder import TableBuilder
from thadam_ros.engine.result import Result
from thadam_ros.model.errors import ThadamError
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.listing import FileLister
from thadam_ros.store.rebuild import rebuild_if_damaged


def recover(data_dir: Path, close_windows: bool = False) -> Result:
    """Turn what is left in the WAL into Parquet, under the settings that captured it."""
    lost = rebuild_if_damaged(data_dir)
    with DataFolder(data_dir) as folder:
        result = Result(folder.root)
        if folder.catalog.live_settings():
            result = _finish_backlog(TableBuilder(folder, None), close_windows)
        FileLister(folder).finish()
        result.add_problems(lost)
        return result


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
