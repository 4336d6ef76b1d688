"""Where files go, how they are written durably, and how much room they may take."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from thadam_ros.model.errors import ThadamError, UsageError

_SYNC_AHEAD_BYTES = 4 * 2**20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


Held = TypeVar("Held", bound="Closing")

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_PREFIX = ".thadam-scratch-"
_MARK = "in-use"


class Closing:
    """Something that a `with` block closes."""

    def close(self) -> None:
        """Let go of what it holds."""
        raise NotImplementedError

    def __enter__(self: Held) -> Held:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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


def uncache(path: Path) -> None:
    """Free the memory in which the kernel keeps what has been synced of a file, if it can."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class SyncAhead:
    """Syncs a growing file on a thread, so that the last sync has little left to wait for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._synced_bytes = 0
        self._thread = ThreadPoolExecutor(1, "thadam-sync")
        self._latest: Future[None] | None = None

    def note_size(self, size: int) -> None:
        """Begin a sync if the file has grown enough, and none is under way."""
        is_busy = self._latest and not self._latest.done()
        if size - self._synced_bytes >= _SYNC_AHEAD_BYTES and not is_busy:
            self._raise_failure()
            self._synced_bytes = size
            self._latest = self._thread.submit(sync, self._path)

    def finish(self) -> None:
        """Make all of the file survive a power cut."""
        self.abandon()
        self._raise_failure()
        sync(self._path)

    def abandon(self) -> None:
        """End the thread."""
        self._thread.shutdown()

    def _raise_failure(self) -> None:
        """Linux reports a failed write only once, so a later sync would pass."""
        if self._latest:
            self._latest.result()


def write_all(fd: int, data: bytes) -> None:
    """Write the whole of `data`, however many calls that takes."""
    view = memoryview(data)
    while view:
        written = os.write(fd, view)
        view = view[written:]


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """A name to write a file or a folder under, which becomes `path` if all goes well.

    A crash leaves either the old content or the new. By default the draft is beside `path`.
    """
    draft = draft or path.with_name(f".{path.name}.new")
    try:
        yield draft
        sync(draft)
        os.rename(draft, path)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        discard(draft)
        raise
    sync(path.parent)


def replace_file(path: Path, data: bytes) -> None:
    """Give a file this content, by `replacing` it."""
    with replacing(path) as draft:
        draft.write_bytes(data)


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


def swap_in(new: Path, old: Path) -> None:
    """Put a folder in another's place, and that one beside where the first was.

    It takes one step wherever the file system can `exchange`.
    """
    try:
        exchange(new, old)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
        aside = old.rename(new.with_name(f"{new.name}-old"))
        try:
            new.rename(old)
        except BaseException:
            aside.rename(old)
            raise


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


class Room:
    """Writing stops at `min_free`, unless it can be repaid by deleting old files.

    Whoever deletes those sets `overdraft` and `headroom` each time that it has done so.
    """

    def __init__(self, path: Path, min_free: int = 0) -> None:
        self.min_free = min_free
        self.overdraft = 0
        """The bytes that may be written below `min_free`."""
        self.headroom = 0
        """The bytes that are kept free above it, if that can be done."""
        self._path = path

    def has(self, size: int, spare: int = 0) -> bool:
        """Whether `size` bytes may be written, leaving `spare` for those who come first."""
        return self._debt_of(size, spare) is not None

    def take(self, size: int, spare: int = 0) -> bool:
        """`has`, for bytes that are then written."""
        debt = self._debt_of(size, spare) if self.min_free or spare else 0
        self.overdraft -= debt or 0
        return debt is not None

    def _debt_of(self, size: int, spare: int) -> int | None:
        """How many of these bytes would be overdrawn, or None if they may not be written."""
        spare = min(spare, self.headroom // 2) if self.headroom else spare
        free = free_bytes(self._path) - size
        if free >= self.min_free + spare:
            return 0
        debt = min(size, max(self.min_free - free, 0))
        return debt if min(self.overdraft - debt, free) > spare else None


def default_data_dir() -> Path:
    """`$ROS_HOME/thadam`."""
    return Path(os.environ.get("ROS_HOME") or "~/.ros").expanduser() / "thadam"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder in `parent`, or in the system's temporary folder. It is locked while in use.

    If this command is killed, the next one removes it.
    """
    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as name, locking(Path(name)):
        Path(name, _MARK).touch()  # Until now, another process could not tell that it was ours.
        yield Path(name)


def remove_abandoned(parent: Path) -> None:
    """Delete the scratch folders in `parent` whose process has died."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if (folder / _MARK).exists():
                with locking(folder):
                    shutil.rmtree(folder)


@contextmanager
def locking(
    path: Path, flags: int = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
) -> Iterator[None]:
    """Hold the lock of a folder, or of a file that is opened so. Raises BlockingIOError."""
    fd = os.open(path, flags, 0o666)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)


class Scratch(Closing):
    """A scratch folder that is made when it is first needed, and what must be closed before it."""

    def __init__(self, parent: Path | None = None) -> None:
        self.cleanup = ExitStack()
        self._parent = parent

    def close(self) -> None:
        self.cleanup.close()

    @cached_property
    def path(self) -> Path:
        """The folder."""
        return self.cleanup.enter_context(scratch_folder(self._parent))

    def new_folder(self) -> Path:
        """An empty folder in it."""
        return Path(tempfile.mkdtemp(dir=self.path))
