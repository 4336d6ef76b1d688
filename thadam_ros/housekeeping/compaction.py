"""Merging the small files of a day's folder, while readers and the node go on using it.

Their rows, schema and lineage stay unchanged. Files that Iceberg refers to are never merged.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.errors import ThadamError
from thadam_ros.store.exchange import DayDraft, check_can_exchange
from thadam_ros.store.folder import STAGING, STATE
from thadam_ros.store.footers import DROPS_ROWS_KEY, FILE_NAME, RANGE_KEY, numbers_in
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.options import ParquetOptions
from thadam_ros.store.parquet_writer import OpenFile
from thadam_ros.store.records import Changes, FileEntry, FileState, UploadState, UploadUpdate
from thadam_ros.system import disk
from thadam_ros.system.disk import Closing, NoRoomError, Room
from thadam_ros.timing.survey import merged_surveys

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


class Compactor(Closing):
    """Compacts one day at a time. It holds the folder's lock only to look and to commit."""

    def __init__(self, inventory: Inventory, room: Room, stop: threading.Event) -> None:
        self.done = Compacted()
        self._inventory = inventory
        self._folder = inventory.folder
        self._root = inventory.folder.root
        self._room = room
        self._stop = stop
        self._retired: list[tuple[float, DayDraft]] = []
        check_can_exchange(self._root / STAGING)

    def close(self) -> None:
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
        for file in self._folder.catalog.files_in(day):
            name = Path(file.path).name
            states = self._inventory.outbox.states(file.path)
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
            for url in set(self._inventory.outbox.urls_of(entry.area)) - unsent:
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


def footer_of(path: Path) -> dict[str, str]:
    """Our own keys in a file's footer."""
    pairs = (pq.read_metadata(path).metadata or {}).items()
    return {key.decode(): value.decode() for key, value in pairs if key.startswith(b"thadam.")}


def lineage_of(footer: dict[str, str]) -> tuple[object, ...]:
    """What must be equal in files that are merged: the recording, the schema and the settings."""
    others = {key: value for key, value in footer.items() if key not in (RANGE_KEY, DROPS_ROWS_KEY)}
    return footer[RANGE_KEY].rpartition(":")[0], *sorted(others.items())


def merged_entry(files: Sequence[FileEntry]) -> FileEntry:
    """The entry of the file that these make, less its size. It is as young as the youngest."""
    day, _, name = files[0].path.rpartition("/")
    first = FILE_NAME.fullmatch(name)
    assert first is not None
    last = numbers_in(Path(files[-1].path).name)[-1]
    return replace(
        files[0],
        path=f"{day}/{first['stem']}-{first['number']}_{last:06d}.parquet",
        rows=sum(file.rows for file in files),
        start=min(file.start for file in files),
        end=max(file.end for file in files),
        first_position=min(file.first_position for file in files),
        last_position=max(file.last_position for file in files),
        parts=sum(file.parts for file in files),
        age=min(file.age for file in files),
        survey=merged_surveys([file.survey for file in files]),
    )


def merge_files(
    sources: Sequence[Path],
    target: Path,
    entry: FileEntry,
    group_bytes: int,
    check: Callable[[], None],
) -> FileEntry:
    """Write the rows of `sources` in turn, and return `entry` with the new file's size.

    `check` is called between row groups, and raises if the work must stop.
    """
    largest = pq.ParquetFile(max(sources, key=lambda path: path.stat().st_size))
    schema = largest.schema_arrow.remove_metadata()
    footer = footer_of(sources[0]) | footer_of(sources[-1])
    recording = footer[RANGE_KEY].rpartition(":")[0]
    footer[RANGE_KEY] = f"{recording}:{entry.first_position}-{entry.last_position}"
    file = OpenFile(target, 0, schema, _options_like(largest.metadata.row_group(0)))
    try:
        for group in _row_groups(sources, group_bytes):
            check()
            file.write(group)
        if file.rows != entry.rows:
            raise ThadamError(f"its files have {file.rows:,} rows, and {entry.rows:,} were written")
        file.close(schema, footer)
    except BaseException:
        file.abandon()
        raise
    return replace(entry, size=file.size)


def _row_groups(sources: Sequence[Path], group_bytes: int) -> Iterator[pa.Table]:
    parts: list[pa.Table] = []
    size = 0
    for path in sources:
        with pq.ParquetFile(path, pre_buffer=False) as file:
            for number in range(file.num_row_groups):
                part = file.read_row_group(number, use_threads=False)
                if parts and size + part.nbytes > group_bytes:
                    yield pa.concat_tables(parts)
                    parts = []
                    size = 0
                parts.append(part.replace_schema_metadata())
                size += part.nbytes
    yield pa.concat_tables(parts)


def _options_like(group: pq.RowGroupMetaData) -> dict[str, Any]:
    """The writer's options that give each column the dictionary and the codec that it had."""
    columns = {group.column(i).path_in_schema: group.column(i) for i in range(group.num_columns)}
    codecs = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}
    return {
        "use_dictionary": [path for path, column in columns.items() if column.has_dictionary_page],
        "write_statistics": [path for path, column in columns.items() if column.is_stats_set],
        "compression": {
            path: codecs.get(c.compression, c.compression) for path, c in columns.items()
        },
    }


def _list_of(root: Path, day: Path) -> Path:
    return root / STATE / "registered" / day


def registered_names(root: Path, day: Path) -> set[str]:
    """The names of a day folder's files that are registered. `day` is relative to `root`."""
    path = _list_of(root, day)
    return set(path.read_text("utf-8").split("/")) if path.exists() else set()


def note_registered(root: Path, files: Iterable[Path]) -> None:
    """Remember these files. It needs no lock, so a node may be running."""
    by_day: dict[Path, set[str]] = {}
    for file in files:
        by_day.setdefault(file.parent.relative_to(root), set()).add(file.name)
    for day, names in by_day.items():
        known = registered_names(root, day)
        if not names <= known:
            _list_of(root, day).parent.mkdir(parents=True, exist_ok=True)
            disk.replace_file(_list_of(root, day), "/".join(sorted(known | names)).encode())
