"""Filling in the catalog's list of files after a migration, a few files at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq

from thadam_ros.model.columns import PARTITION
from thadam_ros.store.age import age_by_wall_clock
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.history import folder_name
from thadam_ros.store.parquet_writer import EPOCH_DIGITS, FILE_NAME, numbers_in
from thadam_ros.store.records import QUARANTINE, FileEntry, FileState, TableKey

FILES_PER_STEP = 200


class FileLister:
    """Finds the files that a format 1 catalog committed, and adds them to what is pending.

    It can be interrupted at any point, since the next one passes over what is listed already.
    """

    def __init__(self, folder: DataFolder) -> None:
        self.is_done = folder.catalog.lists_all_files()
        self._folder = folder
        self._files = self._find_files()

    def step(self) -> None:
        """Look at the next few files. The caller then commits."""
        pending = self._folder.pending
        if self.is_done or pending.found_files:
            return
        files = list(islice(self._files, FILES_PER_STEP))
        for path, key in files:
            if not (self._folder.catalog.file(path) or path in self._folder.stuck):
                with suppress(FileNotFoundError):
                    pending.found_files.append(read_entry(self._folder.root, path, key))
        if len(files) < FILES_PER_STEP:
            pending.completes_listing = True
            self.is_done = True

    def finish(self) -> None:
        """List and commit all the rest. Not for live capture, whose commits need the WAL synced."""
        while not self.is_done:
            self.step()
            self._folder.commit()

    def _find_files(self) -> Iterator[tuple[str, TableKey]]:
        """Each file that is named as one of a known table and recording is."""
        root = self._folder.root
        keys = {
            (key.table, key.epoch[:EPOCH_DIGITS]): key for key in self._folder.catalog.checkpoints()
        }
        for table, versions in list(self._folder.schemas.items()):
            folders = [folder_name(table, number) for number in range(1, len(versions) + 1)]
            for folder in (*folders, f"{QUARANTINE}/{table}"):
                for path in (root / folder).glob(f"{PARTITION}=*/*.parquet"):
                    name = FILE_NAME.fullmatch(path.name)
                    if name and (key := keys.get((table, name["epoch"]))):
                        yield str(path.relative_to(root)), key


def read_entry(root: Path, path: str, key: TableKey) -> FileEntry:
    """A finished file's entry, from its footer."""
    status = (root / path).stat()
    parts = len(numbers_in(Path(path).name))
    age = age_by_wall_clock(status.st_mtime_ns)
    unreadable = FileEntry(
        path, key, 0, status.st_size, 0, 0, 0, 0, FileState.UNREADABLE, parts, age
    )
    try:
        footer = pq.read_metadata(root / path)
        span = footer.metadata[b"thadam.wal_range"].rpartition(b":")[2]
        first, last = map(int, span.split(b"-"))
        start, end = log_time_range(footer)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return unreadable
    ranges = (start, end, first, last)
    return FileEntry(path, key, footer.num_rows, status.st_size, *ranges, parts=parts, age=age)


def damage_of(root: Path, listed: FileEntry) -> str | None:
    """How a file differs from what the catalog says was written, if it does."""
    found = read_entry(root, listed.path, listed.key)
    if found.size != listed.size:
        return f"it has {found.size:,} bytes, and was written with {listed.size:,}"
    if found.state is FileState.UNREADABLE or found.rows != listed.rows:
        return "its footer is not the one that was written"
    return None


def log_time_range(footer: pq.FileMetaData) -> tuple[int, int]:
    """The first and the last log time in one of our files, in nanoseconds."""
    is_micros = "microseconds" in str(footer.schema.column(0).logical_type)
    scale = 1000 if is_micros else 1
    groups = [footer.row_group(i).column(0).statistics for i in range(footer.num_row_groups)]
    first = min(statistics.min_raw for statistics in groups)
    last = max(statistics.max_raw for statistics in groups)
    return first * scale, last * scale
