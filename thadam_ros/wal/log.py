"""The write-ahead log: rolling MCAP files, each named by the number of its first frame.

Frames are numbered for as long as the data folder lasts, so a position names one message for
ever. One thread appends, while others sync, read and remove.
"""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from thadam_ros.bags.mcap_reader import McapScan
from thadam_ros.bags.split import Report
from thadam_ros.model.batch import RECORD_BITS, MessageBatch
from thadam_ros.model.options import format_size
from thadam_ros.system import disk
from thadam_ros.wal import wal_file
from thadam_ros.wal.options import WalOptions
from thadam_ros.wal.wal_file import Entry, Stream, WalFileWriter

log = logging.getLogger(__name__)

_CROWDED = 0.75
_LATCHED_MESSAGES, _LATCHED_BYTES = 32, 16 * 2**20


def end_of_frame(position: int) -> int:
    """The cursor that stands after every message of the frame that holds `position`."""
    return position | (1 << RECORD_BITS) - 1


@dataclass
class WalFile:
    """`size` and `frames` cover only whole chunks."""

    path: Path
    first_frame: int
    frames: int = 0
    size: int = 0
    sealed: bool = False
    closed_at: float = field(default_factory=time.monotonic)

    @property
    def end(self) -> int:
        """The cursor after its last message."""
        return (self.first_frame + self.frames << RECORD_BITS) - 1


def list_files(folder: Path) -> list[WalFile]:
    """The files of a WAL as they are, oldest first. Refuses those of a newer release."""
    files = []
    for path in sorted(folder.glob("*.mcap")):
        if re.fullmatch(r"\d{12}", path.stem, re.ASCII):
            with suppress(FileNotFoundError):
                wal_file.check_version(path)
                size, frames, sealed = wal_file.sound_extent(path)
                files.append(WalFile(path, int(path.stem), frames, size, sealed))
    return files


class Wal:
    def __init__(self, folder: Path, options: WalOptions, min_free: int, committed: int) -> None:
        """Open the WAL and cut off what a crash tore. `committed` is the greatest cursor."""
        self.folder = folder
        self.options, self._min_free = options, min_free
        self._segment = min(options.segment_bytes, options.max_disk // 8)
        self._lock, self._sync_lock = threading.Lock(), threading.Lock()
        self._writer: WalFileWriter | None = None
        self._latched: dict[Stream, deque[tuple[int, Entry]]] = {}
        folder.mkdir(exist_ok=True)
        self._files = [file for file in list_files(folder) if self._mend(file)]
        self.end = max([committed, *(file.end for file in self._files)])
        self.appended = 0
        """The bytes written by this process."""
        self._unsynced = {folder.parent, folder, *(file.path for file in self._files)}

    @staticmethod
    def _mend(file: WalFile) -> bool:
        if not file.frames:
            disk.discard(file.path)
        elif not file.sealed:
            try:
                wal_file.repair(file.path, file.size, file.frames)
            except OSError as error:
                log.warning("%s cannot be sealed, but is still read: %s", file.path, error)
        return bool(file.frames)

    @property
    def files(self) -> list[WalFile]:
        """A copy that later appends do not change."""
        return [replace(file) for file in self._files[:]]

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files[:])

    @property
    def next_frame(self) -> int:
        return self.end + 1 >> RECORD_BITS

    def is_crowded(self) -> bool:
        """Whether room should be made now, so that appends need not be refused."""
        if self.size > _CROWDED * self.options.max_disk:
            return True
        return bool(self._files) and disk.free_bytes(self.folder) < self._min_free + self._segment

    def append(self, entries: Sequence[Entry], size: int) -> None:
        """Write entries of `size` bytes in all as one frame, or raise and write none of them."""
        if self.size + size > self.options.max_disk:
            limit = format_size(self.options.max_disk)
            raise disk.NoRoomError(f"the WAL is at its max_disk of {limit} [wal.full]")
        if self._min_free and disk.free_bytes(self.folder) - size < self._min_free:
            limit = format_size(self._min_free)
            raise disk.NoRoomError(f"the disk is at its min_free_disk of {limit} [disk.low]")
        with self._lock:
            if self._writer and len(self._writer.ids) + len(entries) > wal_file.MAX_CHANNELS:
                self._seal()
            frame = self.next_frame
            if self._writer is None:
                path = self.folder / f"{frame:012d}.mcap"
                self._writer = WalFileWriter(path)
                self._files.append(WalFile(path, frame))
                self._unsynced.add(self.folder)
            file = self._files[-1]
            try:
                self._writer.append(entries)
            except OSError:
                self._seal()
                raise
            self._unsynced.add(file.path)
            self._files[-1] = replace(file, size=self._writer.size, frames=self._writer.chunks)
            self.end, self.appended = self._files[-1].end, self.appended + size
            for entry in entries:
                if entry[4].latched:
                    self._remember(frame, entry)
            if self._writer.size >= self._segment:
                self._seal()

    def _remember(self, frame: int, entry: Entry) -> None:
        kept = self._latched.setdefault(entry[4], deque(maxlen=_LATCHED_MESSAGES))
        kept.append((frame, entry))
        while len(kept) > 1 and sum(len(old[3]) for _, old in kept) > _LATCHED_BYTES:
            kept.popleft()

    def latched_before(self, frame: int) -> list[Entry]:
        """The last messages of latched topics that came before `frame`."""
        with self._lock:
            found = [pair for kept in self._latched.values() for pair in kept if pair[0] < frame]
        return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]

    def roll(self) -> None:
        """Seal the file being written. The next append starts another."""
        with self._lock:
            self._seal()

    def _seal(self) -> None:
        writer, self._writer = self._writer, None
        if writer is None:
            return
        with suppress(OSError):
            writer.seal()
        file = self._files[-1]
        file.closed_at = time.monotonic()
        self._unsynced.add(file.path)
        if not file.frames:
            disk.discard(self._files.pop().path)

    def sync(self) -> None:
        """Make all that was appended before this call survive a power cut."""
        with self._sync_lock:
            with self._lock:
                paths, self._unsynced = self._unsynced, set()
            try:
                for path in sorted(paths, reverse=True):
                    with suppress(FileNotFoundError):
                        disk.sync(path)
            except OSError:
                with self._lock:
                    self._unsynced |= paths
                raise

    def closed_files(self) -> list[WalFile]:
        with self._lock:
            return self._files[:-1] if self._writer else self._files[:]

    def remove(self, file: WalFile) -> None:
        with suppress(FileNotFoundError):
            os.unlink(file.path)
        with self._lock:
            self._files = [other for other in self._files if other.path != file.path]


class WalReader:
    """Reads WAL files with the bag reader, and picks up where it left off in a growing one."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._paused: tuple[Path, int, McapScan] | None = None

    def batches(
        self, files: Sequence[WalFile], after: int, batch_bytes: int
    ) -> Iterator[MessageBatch]:
        for file in files:
            if file.end <= after:
                continue
            paused, self._paused = self._paused, None
            try:
                if paused and paused[:2] == (file.path, after):
                    scan = paused[2]
                else:
                    scan = McapScan(file.path, partial(self._name, file.path), file.first_frame)
                yield from filter(
                    len, scan.batches(after, batch_bytes=batch_bytes, limit=file.size)
                )
                self._paused = file.path, file.end, scan
            except FileNotFoundError:
                self._name(file.path, "it was removed before it was read")

    def _name(self, path: Path, what: str) -> None:
        self._report(f"{path}: {what}")
