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

from thadam_ros.model.batch import RECORD_BITS
from thadam_ros.model.options import format_size
from thadam_ros.system import disk
from thadam_ros.wal.latched import LatchedMessages
from thadam_ros.wal.options import WalOptions
from thadam_ros.wal.reader import WalFile, list_files
from thadam_ros.wal.received import Received
from thadam_ros.wal.repair import rewrite, seal_crashed
from thadam_ros.wal.wal_file import MAX_CHANNELS, WalFileWriter

log = logging.getLogger(__name__)

_CROWDED_SHARE = 0.75
_MIN_FILES = 8
"""Files are kept small enough for this many to fit, since room is made a file at a time."""


class Wal:
    """Appends frames to the newest file, and keeps the list of files and their budget."""

    def __init__(self, folder: Path, options: WalOptions, min_free: int, committed: int) -> None:
        """Open the WAL and cut off what a crash tore. `committed` is the greatest cursor."""
        self.folder = folder
        self.options = options
        self._min_free = min_free
        self._file_bytes = min(options.segment_bytes, options.max_disk // _MIN_FILES)
        self._lock = threading.Lock()
        self._sync_lock = threading.Lock()
        self._writer: WalFileWriter | None = None
        self._latched = LatchedMessages()

        folder.mkdir(exist_ok=True)
        found = list_files(folder)
        for file in found:
            _repair(file)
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
    def next_frame(self) -> int:
        """The number that the next frame will get."""
        return (self.end + 1) >> RECORD_BITS

    def is_crowded(self) -> bool:
        """Whether room should be made now, so that appends need not be refused."""
        if self.size > _CROWDED_SHARE * self.options.max_disk:
            return True
        floor = self._min_free + self._file_bytes
        return bool(self._files) and disk.free_bytes(self.folder) < floor

    def append(self, messages: Received) -> None:
        """Write the messages as one frame, or raise and write none of them."""
        size = messages.size
        self._check_room(size)
        with self._lock:
            frame = self.next_frame
            writer = self._writer_for(messages)
            try:
                writer.append(messages)
            except OSError:
                self._seal()
                raise
            file = replace(self._files[-1], size=writer.size, frames=writer.summary.frames)
            self._files[-1] = file
            self._unsynced.add(file.path)
            self.end = file.end
            self.appended += size
            self._latched.remember(frame, messages)
            if writer.size >= self._file_bytes:
                self._seal()

    def _check_room(self, size: int) -> None:
        if self.size + size > self.options.max_disk:
            limit = format_size(self.options.max_disk)
            raise disk.NoRoomError(f"the WAL is at its max_disk of {limit} [wal.full]")
        if self._min_free and disk.free_bytes(self.folder) - size < self._min_free:
            limit = format_size(self._min_free)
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

    def latched_before(self, frame: int) -> Received:
        """The last messages of latched topics that came before `frame`."""
        with self._lock:
            return self._latched.before(frame)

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
        file = replace(self._files[-1], closed_at=time.monotonic())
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

    def remove(self, file: WalFile) -> None:
        """Delete a closed file."""
        with suppress(FileNotFoundError):
            os.unlink(file.path)
        self._failed_syncs.discard(file.path)
        with self._lock:
            self._files = [other for other in self._files if other.path != file.path]


def _repair(file: WalFile) -> None:
    if not file.frames:
        disk.discard(file.path)
    elif not (file.sealed or file.is_damaged):
        try:
            seal_crashed(file.path, file.size, file.frames)
        except OSError as error:
            log.warning("%s cannot be sealed, but is still read: %s", file.path, error)
