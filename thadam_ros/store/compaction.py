"""Merging the small files of a day's folder, while readers and the node go on using it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from thadam_ros.model.errors import ThadamError
from thadam_ros.store.exchange import DayDraft, check_can_exchange
from thadam_ros.store.folder import STAGING
from thadam_ros.store.merging import footer_of, lineage_of, merge_files, merged_entry
from thadam_ros.store.options import ParquetOptions
from thadam_ros.store.parquet_writer import FILE_NAME, numbers_in
from thadam_ros.store.records import Changes, FileEntry, FileState, UploadState, UploadUpdate
from thadam_ros.store.registered import registered_names
from thadam_ros.store.stock import Stock
from thadam_ros.system import disk
from thadam_ros.system.disk import NoRoomError
from thadam_ros.system.room import Room

LISTING_SECONDS = 0.5
"""How long an old folder is left whole, for readers who had just begun to list it."""


_IMMOVABLE = (
    "cannot be moved, as in a container image's own layers, and is not compacted; "
    "copy the data folder to a volume [compact.refused]"
)


class StoppedError(Exception):
    """The work was given up, because the process must end."""


class _Day(NamedTuple):
    """A day's folder at one moment: the files that may be merged, and what each waits for."""

    files: dict[str, FileEntry]
    """By their names."""
    unsent: dict[str, frozenset[str]]


@dataclass
class Compacted:
    """How many files went into how many, and what could not be merged."""

    before: int = 0
    after: int = 0
    problems: list[str] = field(default_factory=list)


class Compactor:
    """Compacts one day at a time. It holds the folder's lock only to look and to commit."""

    def __init__(self, stock: Stock, room: Room, stop: threading.Event) -> None:
        self.done = Compacted()
        self._stock = stock
        self._folder = stock.folder
        self._root = stock.folder.root
        self._room = room
        self._stop = stop
        self._retired: list[tuple[float, DayDraft]] = []
        check_can_exchange(self._root / STAGING)

    def __enter__(self) -> Compactor:
        return self

    def __exit__(self, *_: object) -> None:
        if self._retired:
            self._stop.wait(LISTING_SECONDS)
        for _at, draft in self._retired:
            draft.remove()

    def compact(self, day: str, options: ParquetOptions) -> None:
        """Merge what can be of a day. If its files change meanwhile, it is left for next time."""
        while self._retired and time.monotonic() - self._retired[0][0] > LISTING_SECONDS:
            self._retired.pop(0)[1].remove()
        with self._folder.lock:
            if self._is_stuck(day):
                return
            seen = self._look_at(day)
        groups = [group for group in self._groups(day, seen, options) if len(group) > 1]
        needed = sum(file.size for group in groups for file in group)
        if groups and not self._room.has(needed):
            raise NoRoomError(f"there is no room to compact {day} [disk.low]")
        draft = DayDraft.create(self._root / STAGING)
        try:
            if groups and not draft.can_replace(self._root / day):
                self.done.problems.append(f"{self._root / day} {_IMMOVABLE}")
                groups = []
            merged = dict(self._merge_each(groups, draft, options))
            draft.replaces(Path(file.path).name for group in merged.values() for file in group)
        except BaseException:
            draft.remove()
            raise
        with self._folder.lock:
            # A draft whose commit raised may be on record all the same, so it is left to `sweep`.
            if not self._is_stuck(day) and self._look_at(day) == seen:
                self._commit(day, seen, merged, draft)
                if self._is_stuck(day):
                    return
        self._retired.append((time.monotonic(), draft))

    def _is_stuck(self, day: str) -> bool:
        return any(path.startswith(f"{day}/") for path in self._folder.stuck)

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise StoppedError

    def _look_at(self, day: str) -> _Day:
        self._check_stop()
        registered = registered_names(self._root, Path(day))
        seen = _Day({}, {})
        for file in self._stock.inventory.files_in(day):
            name = Path(file.path).name
            states = self._stock.outbox.states(file.path)
            # One that may have been sent unrecorded would arrive again under its new name.
            is_certain = set(states.values()) <= {UploadState.WAITING}
            is_there = file.state is FileState.PRESENT and (self._root / file.path).exists()
            if is_there and is_certain and name not in registered:
                seen.files[name] = file
                seen.unsent[name] = frozenset(states)
        return seen

    def _groups(self, day: str, seen: _Day, options: ParquetOptions) -> Iterator[list[FileEntry]]:
        """Runs of alike files. None skips a file, so the order of names stays that of the rows."""
        entries = list(os.scandir(self._root / day)) if len(seen.files) > 1 else []
        if any(entry.is_dir(follow_symlinks=False) for entry in entries):
            self.done.problems.append(f"{self._root / day} holds a folder, and is not compacted")
            return
        matches = filter(None, (FILE_NAME.fullmatch(entry.name) for entry in entries))
        names = [m[0] for m in sorted(matches, key=lambda m: (m["stem"], numbers_in(m[0]).start))]
        for kind, run in groupby(names, lambda name: self._kind(name, seen)):
            if kind:
                yield from _within_limits([seen.files[name] for name in run], options)

    def _kind(self, name: str, seen: _Day) -> tuple[object, ...] | None:
        """What is equal for files that may be merged, or None for one that may not be."""
        if name not in seen.files:
            return None
        path = self._root / seen.files[name].path
        try:
            return seen.unsent[name], *lineage_of(footer_of(path))
        except (OSError, pa.ArrowException, LookupError, ValueError) as error:
            self.done.problems.append(f"{path} cannot be read, and is not merged: {error}")
            return None

    def _merge_each(
        self, groups: Sequence[list[FileEntry]], draft: DayDraft, options: ParquetOptions
    ) -> Iterator[tuple[FileEntry, list[FileEntry]]]:
        for group in groups:
            entry = merged_entry(group)
            sources = [self._root / file.path for file in group]
            target = draft.files / Path(entry.path).name
            size = options.row_group_bytes
            try:
                yield merge_files(sources, target, entry, size, self._check_stop), group
            except (OSError, pa.ArrowException, ThadamError) as error:
                if disk.is_lack_of_room(error):
                    raise
                self.done.problems.append(f"{sources[0].parent} is not merged: {error}")

    def _commit(
        self, day: str, seen: _Day, merged: dict[FileEntry, list[FileEntry]], draft: DayDraft
    ) -> None:
        changes = Changes(found_files=list(merged), compacted_days=[day])
        moves = {}
        for entry, group in merged.items():
            changes.merged_files += [file.path for file in group]
            unsent = seen.unsent[Path(group[0].path).name]
            for url in set(self._stock.outbox.urls_of(entry.area)) - unsent:
                changes.uploads.append(UploadUpdate(url, entry.path, UploadState.SENT))
            # Moving any one of them exchanges the folder, and so moves them all.
            moves[entry.path] = str((draft.files / Path(entry.path).name).relative_to(self._root))
        self._folder.commit_apart(changes, moves)
        self.done.before += len(changes.merged_files)
        self.done.after += len(merged)


def _within_limits(files: list[FileEntry], options: ParquetOptions) -> Iterator[list[FileEntry]]:
    rotation = options.rotation
    group: list[FileEntry] = []
    size = 0
    rows = 0
    for file in files:
        size += file.size
        rows += file.rows
        if group and (size > rotation.max_bytes or rows > (rotation.max_rows or rows)):
            yield group
            group = []
            size = file.size
            rows = file.rows
        group.append(file)
    yield group
