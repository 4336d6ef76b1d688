"""Scratch copies of the splits that cannot be read where they lie."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

from thadam_ros.bags.compression import inflate_file
from thadam_ros.bags.discovery import BagFile
from thadam_ros.bags.split import Report
from thadam_ros.bags.sqlite_reader import apply_journal, torn_bytes
from thadam_ros.system import disk
from thadam_ros.system.disk import scratch_folder

_KEPT_SHARE = 0.25
"""Copies are kept for a whole command until they take this share of the room that was free."""


class Copies:
    """Decompressed and repaired copies in one scratch folder, which `close` removes."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._folder: Path | None = None
        self._made: dict[Path, tuple[Path, list[str]]] = {}
        """For each original, its copy and the damage that making it brought to light."""
        self._size = 0
        self._owner = os.getpid()

    def __contains__(self, file: BagFile) -> bool:
        return file.path in self._made

    @property
    def has_room(self) -> bool:
        """Whether one more may be kept. A forked worker only reads those of its parent."""
        if os.getpid() != self._owner:
            return False
        free = disk.free_bytes(self._folder) if self._folder else 1
        return self._size < _KEPT_SHARE * (self._size + free)

    def of(self, file: BagFile, report: Report) -> Path:
        """A file's copy, which is made at the first call."""
        if file not in self:
            self._folder = self._folder or self._cleanup.enter_context(scratch_folder())
            suffix = ".db3" if file.storage == "sqlite3" else ".mcap"
            copy = self._folder / f"{uuid.uuid4().hex}{suffix}"
            damage: list[str] = []
            _copy_and_repair(file, copy, damage.append)
            self._made[file.path] = copy, damage
            self._size += copy.stat().st_size
        copy, damage = self._made[file.path]
        for what in damage:
            report(what)
        return copy

    def close(self) -> None:
        """Remove them all."""
        self._cleanup.close()
        self._folder = None
        self._made = {}
        self._size = 0


_KEPT: ContextVar[Copies | None] = ContextVar("kept_copies", default=None)


@contextmanager
def keeping_copies() -> Iterator[None]:
    """Let all the bags that are opened meanwhile share copies, so a split is inflated once."""
    if _KEPT.get():
        yield
        return
    with closing(Copies()) as copies:
        token = _KEPT.set(copies)
        try:
            yield
        finally:
            _KEPT.reset(token)


def readable_copy(file: BagFile, own: Copies, report: Report) -> Path:
    """A copy that is kept if there is room, and otherwise takes the place of the last in `own`."""
    kept = _KEPT.get()
    if kept and (file in kept or kept.has_room):
        return kept.of(file, report)
    if file not in own:
        own.close()
    return own.of(file, report)


def journals_of(path: Path) -> list[Path]:
    """The SQLite journals beside `path` that are not empty."""
    sidecars = (Path(f"{path}{suffix}") for suffix in ("-wal", "-journal"))
    return [sidecar for sidecar in sidecars if sidecar.is_file() and sidecar.stat().st_size]


def _copy_and_repair(file: BagFile, copy: Path, report: Report) -> None:
    """Write a decompressed copy of `file`, with no torn page and with its journal applied."""
    if file.compressed:
        inflate_file(file.path, copy, report)
    else:
        for source in (file.path, *journals_of(file.path)):
            suffix = source.name.removeprefix(file.path.name)
            shutil.copyfile(source, f"{copy}{suffix}")
    if file.storage == "sqlite3":
        torn = torn_bytes(copy)
        if torn:
            os.truncate(copy, copy.stat().st_size - torn)
            report("it is cut short in the middle of a page")
    if journals_of(copy):
        apply_journal(copy)
