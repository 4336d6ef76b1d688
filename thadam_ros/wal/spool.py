"""Copies, in shared memory, of the frames that are waiting for a slow disk.

Beside a heavy writer, one write to a journalled file system can take 400 ms. What is in
shared memory by then outlives the process, though not the machine, and the next start appends it.

A copy is named by its place in the queue. Before its frame is written, the frame's number is added
to the name, and the copy is deleted before the next one is begun. So a copy is already in the WAL
exactly when its name has a number that the WAL has used.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from thadam_ros.model.options import digest
from thadam_ros.system import disk
from thadam_ros.wal.log import Wal
from thadam_ros.wal.received import Received
from thadam_ros.wal.scan import KnownStreams, check_version, read_messages
from thadam_ros.wal.wal_file import write_whole

SHARED_MEMORY = Path("/dev/shm")
MAX_BYTES = 64 * 2**20
_LEFT_FREE = 0.5
"""DDS keeps its own buffers there, and a container may have only 64 MiB in all."""
_PAGE = 4096
_NAME = re.compile(r"(?P<place>\d{12})(?:-(?P<frame>\d+))?\.mcap", re.ASCII)


def spool_folder(wal_folder: Path, epoch: str) -> Path:
    """Where a WAL's copies are kept.

    A copy of a data folder has the same epoch, but must not take the original's messages.
    """
    return SHARED_MEMORY / f"thadam-{digest(epoch, wal_folder.stat().st_ino)[:32]}"


class _Copy(NamedTuple):
    """A frame's file, and the shared memory that it takes."""

    path: Path
    size: int


class _LeftOver(NamedTuple):
    """A copy that an earlier process made and did not append."""

    place: int
    path: Path
    messages: Received


class Spool:
    """Keeps a copy of each frame that waits in the queue. Not for two threads at once."""

    def __init__(self, wal: Wal, epoch: str) -> None:
        self.folder = spool_folder(wal.folder, epoch)
        self._wal = wal
        self._owners = (os.geteuid(), wal.folder.stat().st_uid)
        self._copies: dict[int, _Copy] = {}
        self._used = 0
        self._writing: dict[int, int] = {}
        """The place that is being appended, and the frame that it will be."""

    def __contains__(self, place: int) -> bool:
        return place in self._copies

    def add(self, place: int, messages: Received) -> None:
        """Copy the frame at `place` in the queue, or raise OSError or NoRoomError."""
        size = messages.size
        usage = shutil.disk_usage(SHARED_MEMORY)
        if self._used + size > MAX_BYTES or usage.free - size < usage.total * _LEFT_FREE:
            raise disk.NoRoomError(f"{SHARED_MEMORY} has no room for a copy")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if not self._is_ours():
            raise PermissionError(f"{self.folder} belongs to someone else")
        path = self._path(place, self._writing.get(place))
        try:
            taken = write_whole(path, messages) + _PAGE
        except OSError:
            disk.discard(path)
            raise
        self._copies[place] = _Copy(path, taken)
        self._used += taken

    def begin(self, place: int) -> None:
        """Call before the frame at `place` is appended, whether or not it has a copy yet."""
        frame = self._wal.next_frame
        self._writing = {place: frame}
        if copy := self._copies.get(place):
            try:
                self._copies[place] = _Copy(copy.path.rename(self._path(place, frame)), copy.size)
            except OSError:
                self.finish(place)

    def finish(self, place: int) -> None:
        """Call once that frame has been appended or refused."""
        if copy := self._copies.pop(place, None):
            self._used -= copy.size
            disk.discard(copy.path)
            if not self._copies:
                self._remove_folder()

    def recover(self) -> None:
        """Append what an earlier process left. If the WAL refuses some, raise and keep those."""
        for place, path, messages in self._left_over():
            marked = path.rename(self._path(place, self._wal.next_frame))
            self._wal.append(messages)
            marked.unlink()

    def abandon(self) -> Counter[str]:
        """Delete what an earlier process left, and return how many messages of each topic."""
        dropped = Counter[str]()
        for copy in self._left_over():
            dropped.update(copy.messages.by_topic())
            copy.path.unlink()
        return dropped

    def _left_over(self) -> Iterator[_LeftOver]:
        """The copies that the WAL lacks, in order. The others are deleted on the way."""
        if not self._is_ours():
            return
        names = [match for name in os.listdir(self.folder) if (match := _NAME.fullmatch(name))]
        streams: KnownStreams = {}
        for name in sorted(names, key=itemgetter("place")):
            path = self.folder / name.string
            check_version(path)
            is_new = name["frame"] is None or int(name["frame"]) >= self._wal.next_frame
            if is_new and (messages := read_messages(path, streams)):
                yield _LeftOver(int(name["place"]), path, messages)
            else:
                path.unlink()
        self._remove_folder()

    def _path(self, place: int, frame: int | None) -> Path:
        mark = "" if frame is None else f"-{frame}"
        return self.folder / f"{place:012d}{mark}.mcap"

    def _is_ours(self) -> bool:
        """Every user may make names in shared memory."""
        try:
            status = self.folder.lstat()
        except OSError:
            return False
        return stat.S_ISDIR(status.st_mode) and status.st_uid in self._owners

    def _remove_folder(self) -> None:
        with suppress(OSError):
            self.folder.rmdir()
