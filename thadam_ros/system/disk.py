"""Durable file operations, and budgets for folders."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from thadam_ros.model.errors import ThadamError, UsageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class NoRoomError(ThadamError):
    """A budget is used up, or the disk is as full as it may get."""


def check_utf8(path: Path) -> None:
    """Refuse a path that Arrow and DuckDB cannot open."""
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError:
        raise UsageError(f"the path {path.absolute()} is not UTF-8; rename it") from None


def is_lack_of_room(error: BaseException) -> bool:
    """Whether waiting for the disk, and not a repair, is what will cure `error`."""
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return True
    if isinstance(error, NoRoomError):
        return True
    return any(os.strerror(code) in str(error) for code in _NO_ROOM)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_all(fd: int, data: bytes) -> None:
    """Write the whole of `data`, however many calls that takes."""
    view = memoryview(data)
    while view:
        written = os.write(fd, view)
        view = view[written:]


def replace_file(path: Path, data: bytes) -> None:
    """Write a file so that a crash leaves either its old content or its new."""
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.write_bytes(data)
        sync(draft)
        os.rename(draft, path)
    finally:
        discard(draft)
    sync(path.parent)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, which takes no room where the file system has hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def exchange(first: Path, second: Path) -> None:
    """Swap two paths in one step."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "renameat2"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(second))


def discard(path: Path) -> None:
    """Remove a file that nothing depends on, if that can be done."""
    with suppress(OSError):
        os.unlink(path)


def free_bytes(path: Path) -> int:
    """The space that an ordinary user has left on the file system of `path`."""
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize


def files_under(folder: Path, suffix: str = ".parquet") -> Iterator[tuple[Path, os.stat_result]]:
    """Each file with this suffix at any depth of `folder`, and its status.

    Users may remove finished files at any moment, so those that vanish are passed over.
    """
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.endswith(suffix):
                path = Path(parent, name)
                with suppress(FileNotFoundError):
                    yield path, path.stat()


def bytes_under(folder: Path, suffix: str = ".parquet") -> int:
    """The size of all the files with this suffix at any depth of `folder`."""
    return sum(status.st_size for _, status in files_under(folder, suffix))


class Budget:
    """The bytes that some files may take. `measure` gives those that they do."""

    def __init__(self, measure: Callable[[], int], limit: int) -> None:
        self.measure = measure
        self.limit = limit
        self._used: int | None = None
        self._lock = threading.Lock()

    def recount(self) -> None:
        """Measure again before the next decision."""
        self._used = None

    @property
    def room(self) -> int:
        """The bytes that are left; negative if the folder is over its limit."""
        if self._used is None:
            self._used = self.measure()
        return self.limit - self._used

    def share_among(self, processes: int) -> None:
        """Leave this process only its share of the room."""
        if processes > 1:
            self.reserve(max(self.room, 0) * (processes - 1) // processes)

    def reserve(self, size: int) -> bool:
        """Count `size` more bytes as used if they fit, and say whether they did."""
        with self._lock:
            room = self.room
            if size > room:
                return False
            self._used = self.limit - room + size
            return True
