"""What the name and the footer of one of our Parquet files say."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

import pyarrow.parquet as pq

from thadam_ros.model.batch import RecordingId
from thadam_ros.model.columns import PARTITION
from thadam_ros.store.age import age_by_wall_clock
from thadam_ros.store.records import FileEntry, FileState, TableKey

EPOCH_DIGITS = 16
FILE_NAME = re.compile(
    r"(?P<stem>[\w-]+-(?P<epoch>[0-9a-f]{16}))-(?P<number>\d{6,})(?:_(?P<last>\d{6,}))?\.parquet",
    re.ASCII,
)
"""The recording's title, the start of its epoch, and the file's number within its table.

A merged file has the numbers of its first part and its last.
"""
RANGE_KEY = "thadam.wal_range"
NODE_KEY = "thadam.node_id"
CONSTANTS_KEY = "thadam.constants"
DROPS_ROWS_KEY = "thadam.drops_rows"
"""In the footer of a table whose steps have dropped or merged rows."""
_TITLE_LENGTH = 80


def read_entry(root: Path, path: str, key: TableKey) -> FileEntry:
    """A finished file's entry, from its footer."""
    status = (root / path).stat()
    parts = len(numbers_in(Path(path).name))
    age = age_by_wall_clock(status.st_mtime_ns)
    unreadable = FileEntry(
        path, key, 0, status.st_size, 0, 0, 0, 0, FileState.UNREADABLE, parts, age
    )
    try:
        entry = entry_of(pq.read_metadata(root / path), path, key, status.st_size)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return unreadable
    return replace(entry, parts=parts, age=age)


def entry_of(footer: pq.FileMetaData, path: str, key: TableKey, size: int) -> FileEntry:
    """What a footer says of its file."""
    span = footer.metadata[RANGE_KEY.encode()].rpartition(b":")[2]
    first, last = map(int, span.split(b"-"))
    return FileEntry(path, key, footer.num_rows, size, *log_time_range(footer), first, last)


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


def title_in_name(recording: RecordingId) -> str:
    """A recording's title as the name of a file has it."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", recording.title)[:_TITLE_LENGTH].lstrip("_-") or "bag"


def file_stem(recording: RecordingId) -> str:
    """How the names of a recording's files begin."""
    return f"{title_in_name(recording)}-{recording.epoch.hex()[:EPOCH_DIGITS]}"


def file_name(recording: RecordingId, number: int) -> str:
    """The name of a recording's file with this number."""
    return f"{file_stem(recording)}-{number:06d}.parquet"


def day_of(path: Path) -> str:
    """The date that a table's file is stored under, such as 2026-06-01."""
    return path.parent.name.removeprefix(f"{PARTITION}=")


def numbers_in(name: str) -> range:
    """The numbers that a file stands for: none if it is not named as ours, or several if merged."""
    match = FILE_NAME.fullmatch(name)
    if not match:
        return range(0)
    return range(int(match["number"]), int(match["last"] or match["number"]) + 1)


def share_a_number(first: str, second: str) -> bool:
    """Whether two files of a table, by their names, stand for some of the same rows."""
    ours = FILE_NAME.fullmatch(first)
    theirs = FILE_NAME.fullmatch(second)
    if not (ours and theirs and ours["epoch"] == theirs["epoch"]):
        return False
    numbers = numbers_in(first)
    others = numbers_in(second)
    return numbers.start < others.stop and others.start < numbers.stop


def without_merged_parts(paths: list[Path]) -> list[Path]:
    """A copy that is kept up with no deleting has a merged file beside those that it replaced."""
    merged: dict[Path, list[str]] = {}
    for path in paths:
        if len(numbers_in(path.name)) > 1:
            merged.setdefault(path.parent, []).append(path.name)

    def is_a_part(path: Path) -> bool:
        size = len(numbers_in(path.name))
        larger = (own for own in merged.get(path.parent, ()) if len(numbers_in(own)) > size)
        return any(share_a_number(path.name, own) for own in larger)

    return list(filterfalse(is_a_part, paths)) if merged else paths


def recording_of(footer: pq.FileMetaData) -> RecordingId:
    """The recording of all the rows in a file."""
    return RecordingId.named(footer.metadata[RANGE_KEY.encode()].rpartition(b":")[0].decode())


def recording_in_name(path: Path) -> RecordingId | None:
    """A file's recording, with its title as names spell it. None if the file has been renamed."""
    name = FILE_NAME.fullmatch(path.name)
    return RecordingId.named(name["stem"]) if name else None
