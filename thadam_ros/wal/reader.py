"""Listing the WAL's files, and reading them as batches."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from thadam_ros.model.batch import RECORD_BITS, MessageBatch
from thadam_ros.model.errors import Problem, unread
from thadam_ros.wal.scan import FrameScan, WalFile, check_version, valid_extent

LIVE_BATCH_BYTES = 8 * 2**20
"""Small enough that no one call on a batch holds the GIL against a drain for long."""


def end_of_frame(position: int) -> int:
    """The cursor that stands after every message of the frame that holds `position`."""
    return position | ((1 << RECORD_BITS) - 1)


def files_before(files: Sequence[WalFile], log_time: int) -> Sequence[WalFile]:
    """The first of these files, which were written before the clock last came to this time."""
    begun = [i for i, file in enumerate(files) if file.times and file.times[0] < log_time]
    if not begun:
        return ()
    has_ended = files[begun[-1]].times[1] < log_time
    return files[: begun[-1] + has_ended]


def wal_paths(folder: Path) -> list[Path]:
    """Those of a WAL's files, oldest first. Each is named by the number of its first frame."""
    names = os.listdir(folder) if folder.is_dir() else ()
    return [folder / name for name in sorted(names) if re.fullmatch(r"[0-9]{12}\.mcap", name)]


def wal_file(path: Path, first_frame: int) -> WalFile:
    """One file as it is. Refuses that of a newer release."""
    check_version(path)
    return replace(valid_extent(path), first_frame=first_frame)


def list_files(folder: Path) -> list[WalFile]:
    """The files of a WAL as they are, oldest first."""
    files = []
    for path in wal_paths(folder):
        with suppress(FileNotFoundError):
            files.append(wal_file(path, int(path.stem)))
    return files


def holes_in(files: Sequence[WalFile], after: int) -> Iterator[Problem]:
    """A problem for each file that is missing between these, with messages past a position."""
    for old, new in pairwise(files):
        if not old.is_damaged and (new.first_frame << RECORD_BITS) - 1 > max(old.end, after):
            span = (old.times[1], new.times[0]) if old.times and new.times else None
            yield unread(new.path, "the part of the WAL before it is missing", span)


class _Bookmark(NamedTuple):
    """A scan that has read a file up to `cursor`, and can go on if the file grows."""

    path: Path
    cursor: int
    scan: FrameScan


class WalReader:
    """Reads WAL files, and picks up where it left off in a growing one.

    `report` is told of each part of a file that cannot be read.
    """

    def __init__(self, report: Callable[[Problem], None]) -> None:
        self._report = report
        self._bookmark: _Bookmark | None = None

    def batches(
        self, files: Sequence[WalFile], after: int, batch_bytes: int
    ) -> Iterator[MessageBatch]:
        """The messages of these files that are past position `after`. No batch is empty."""
        for file in files:
            if file.end <= after:
                continue
            try:
                scan = self._scan(file, after)
                yield from scan.batches(file.first_frame, after, file.size, batch_bytes)
                if scan.frames < file.frames:
                    self._report_damage(
                        file, f"its last {file.frames - scan.frames} frames are lost"
                    )
                self._bookmark = _Bookmark(file.path, file.end, scan)
            except FileNotFoundError:
                self._report_damage(file, "it was removed before it was read")

    def _scan(self, file: WalFile, after: int) -> FrameScan:
        bookmark = self._bookmark
        self._bookmark = None
        if bookmark and bookmark.path == file.path and bookmark.cursor == after:
            return bookmark.scan
        return FrameScan(file.path, partial(self._report_damage, file))

    def _report_damage(self, file: WalFile, what: str) -> None:
        span = (file.times[0], file.times[1]) if file.times else None
        self._report(unread(file.path, what, span))
