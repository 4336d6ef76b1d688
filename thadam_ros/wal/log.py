"""The write-ahead log: rolling MCAP files, each named by the number of its first frame.

Frames are numbered for as long as the data folder lasts, so a position names one message for
ever. One thread appends, while others sync, read and remove.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from thadam_ros.bags.latched import is_latched
from thadam_ros.model.batch import RECORD_BITS
from thadam_ros.model.options import format_size
from thadam_ros.system import disk
from thadam_ros.system.disk import Room
from thadam_ros.wal.latched import LatchedStore
from thadam_ros.wal.options import WalOptions
from thadam_ros.wal.reader import list_files
from thadam_ros.wal.received import Received
from thadam_ros.wal.scan import WalFile, rewrite, seal_crashed, valid_extent
from thadam_ros.wal.wal_file import MAX_CHANNELS, WalFileWriter

log = logging.getLogger(__name__)

_MAX_HOLES = 1000
_CROWDED_SHARE = 0.75
_MIN_FILES = 8
"""Files are kept small enough for this many to fit, since room is made a file at a time."""
_FILES_IN_HEADROOM = 4
_SMALL_FILE = 64 * 2**10


class Holes:
    """Any thread may add to it. Past its limit, the oldest are taken for one."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        self._open_since: int | None = None
        self._lock = threading.Lock()

    def open(self, start: int) -> None:
        """Note that messages are missing from this time on, until `close`."""
        self._open_since = start

    def close(self, end: int) -> None:
        """End the span that `open` began."""
        if self._open_since is not None:
            self.add(min(self._open_since, end), end)
        self._open_since = None

    def add(self, start: int, end: int) -> None:
        """Note that messages may be missing in this span, which includes both ends."""
        with self._lock:
            self._spans.append((start, end))
            if len(self._spans) > _MAX_HOLES:
                starts, ends = zip(*self._spans[:2], strict=True)
                self._spans[:2] = [(min(starts), max(ends))]

    def overlap(self, start: int, end: int) -> bool:
        """Whether messages may be missing in this span."""
        since = self._open_since
        if since is not None and since <= end:
            return True
        with self._lock:
            return any(first <= end and last >= start for first, last in self._spans)

    def clear(self) -> None:
        """Forget them all, since the clock has been set back."""
        with self._lock:
            self._spans.clear()


class Wal:
    """Appends frames to the newest file, and keeps the list of files and their budget."""

    LATCHED_FILE = "state/wal.latched"
    """From the folder above its own."""

    def __init__(self, folder: Path, options: WalOptions, room: Room, committed: int) -> None:
        """Open the WAL and cut off what a crash tore. `committed` is the greatest cursor."""
        self.folder = folder
        self.options = options
        self.room = room
        self.holes = Holes()
        """When this process has lost or removed messages."""
        self.latched = LatchedStore(folder.parent / self.LATCHED_FILE)
        self._spare = 0
        """The bytes of the disk that it leaves to another log."""
        self._lock = threading.Lock()
        self._sync_lock = threading.Lock()
        self._writer: WalFileWriter | None = None

        folder.mkdir(exist_ok=True)
        found = [_repaired(file) for file in list_files(folder)]
        self._files = [file for file in found if file.frames]
        self._unsynced = {folder.parent, folder, *(file.path for file in self._files)}
        self.end = max([committed, *(file.end for file in self._files)])
        """The cursor after the last message."""
        self.appended = 0
        """The bytes written by this process."""
        self.losses = 0
        """How many times a failed sync has turned out to have lost what was appended."""
        self._failed_syncs: set[Path] = set()

    @property
    def files(self) -> list[WalFile]:
        """Every file as it is now, oldest first."""
        return self._files[:]

    def closed_files(self) -> list[WalFile]:
        """The files that will not grow, oldest first."""
        with self._lock:
            return self._files[:-1] if self._writer else self._files[:]

    @property
    def size(self) -> int:
        """The bytes of all files."""
        return sum(file.size for file in self.files)

    @property
    def file_bytes(self) -> int:
        """The size at which a file is sealed."""
        usual = min(self.options.segment_bytes, self.options.max_disk // _MIN_FILES)
        headroom = self.room.headroom
        return min(usual, max(headroom // _FILES_IN_HEADROOM, _SMALL_FILE)) if headroom else usual

    @property
    def next_frame(self) -> int:
        """The number that the next frame will get."""
        return (self.end + 1) >> RECORD_BITS

    def is_crowded(self) -> bool:
        """Whether room should be made now, so that appends need not be refused."""
        is_large = self.size > _CROWDED_SHARE * self.options.max_disk
        return is_large or (bool(self._files) and self.is_short_of_disk())

    def is_short_of_disk(self) -> bool:
        """Whether one more file would take the disk to its `min_free_disk`."""
        return not self.room.has(0, spare=self.file_bytes)

    def append(self, messages: Received) -> None:
        """Write the messages as one frame, or raise and write none of them."""
        size = messages.size
        self._check_room(size)
        with self._lock:
            writer = self._writer_for(messages)
            try:
                writer.append(messages)
            except OSError:
                self._seal()
                raise
            summary = writer.summary
            file = replace(
                self._files[-1], size=writer.size, frames=summary.frames, times=summary.time_range
            )
            self._files[-1] = file
            self._unsynced.add(file.path)
            self.end = file.end
            self.appended += size
            if writer.size >= self.file_bytes:
                self._seal()

    def _check_room(self, size: int) -> None:
        if self.size + size > self.options.max_disk:
            limit = format_size(self.options.max_disk)
            raise disk.NoRoomError(f"the WAL is at its max_disk of {limit} [wal.full]")
        if not self.room.take(size, self._spare):
            limit = format_size(self.room.min_free)
            raise disk.NoRoomError(f"the disk is at its min_free_disk of {limit} [disk.low]")

    def _writer_for(self, messages: Received) -> WalFileWriter:
        if self._writer and len(self._writer.summary.channel_ids) + len(messages) > MAX_CHANNELS:
            self._seal()
        if self._writer is None:
            path = self.folder / f"{self.next_frame:012d}.mcap"
            self._writer = WalFileWriter(path)
            self._files.append(WalFile(path, self.next_frame))
            self._unsynced.add(self.folder)
        return self._writer

    def roll(self) -> None:
        """Seal the file being written. The next append starts another."""
        with self._lock:
            self._seal()

    def _seal(self) -> None:
        writer = self._writer
        if writer is None:
            return
        self._writer = None
        with suppress(OSError):
            writer.seal()
        streams = writer.summary.channel_ids
        has_latched = any(stream.latched or is_latched(stream.channel) for stream in streams)
        file = replace(self._files[-1], closed_at=time.monotonic(), may_be_latched=has_latched)
        self._files[-1] = file
        self._unsynced.add(file.path)
        if not file.frames:
            disk.discard(self._files.pop().path)

    def sync(self) -> None:
        """Make all that was appended before this call survive a power cut."""
        with self._sync_lock:
            with self._lock:
                paths = self._unsynced
                self._unsynced = set()
            try:
                for path in sorted(paths, reverse=True):
                    with suppress(FileNotFoundError):
                        self._sync_one(path)
            except OSError:
                with self._lock:
                    self._unsynced |= paths
                raise

    def _sync_one(self, path: Path) -> None:
        if path in self._failed_syncs:
            self._rewrite(path)
        self._failed_syncs.add(path)
        disk.sync(path)
        self._failed_syncs.discard(path)

    def _rewrite(self, path: Path) -> None:
        """Write a file again whose sync failed. It is closed first, so that it cannot change."""
        with self._lock:
            if self._writer and self._files[-1].path == path:
                self._seal()
        for file in self.files:
            if file.path == path and not rewrite(path, file.size):
                self.losses += 1
                log.error("%s lost messages when it could not be synced [wal.damaged]", path)

    def set_aside(self, path: Path) -> Path | None:
        """Keep a damaged file for good under another name, and return that if it can be done."""
        kept = self.folder / "damaged" / path.name
        with suppress(OSError):
            kept.parent.mkdir(exist_ok=True)
            if not kept.exists():
                disk.link_or_copy(path, kept)
            return kept
        return None

    def clear(self) -> None:
        """Remove all that it holds but its latched messages."""
        self.roll()
        for file in self.closed_files():
            self.remove(file)

    def _holes_of(self, file: WalFile) -> Holes:
        """Those that a file's removal adds to."""
        return self.holes

    def remove(self, file: WalFile) -> None:
        """Delete a closed file, keeping its latched messages."""
        if file.may_be_latched:
            self.latched.keep_from(file.path)
        if file.times:
            self._holes_of(file).add(*file.times)
        with suppress(FileNotFoundError):
            os.unlink(file.path)
        self._failed_syncs.discard(file.path)
        with self._lock:
            self._files = [other for other in self._files if other.path != file.path]


def _repaired(file: WalFile) -> WalFile:
    if not file.frames:
        disk.discard(file.path)
    elif not (file.sealed or file.is_damaged):
        try:
            seal_crashed(file.path, file.size, file.frames)
            return replace(file, times=valid_extent(file.path).times)
        except OSError as error:
            log.warning("%s cannot be sealed, but is still read: %s", file.path, error)
    return file
