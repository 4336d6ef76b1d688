"""Replacing some files of a day's folder, so that a reader sees the old or the new and never both.

The new files are put into a draft of the folder. All else is linked in, and the two are exchanged.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from thadam_ros.model.errors import ThadamError
from thadam_ros.system import disk

_PREFIX = "day-"
_REPLACED = "replaced.json"


class DayDraft:
    """A folder in staging. After the exchange, `files` is the folder that has the old files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = path / "files"

    @classmethod
    def create(cls, staging: Path) -> DayDraft:
        """An empty draft."""
        draft = cls(staging / f"{_PREFIX}{uuid.uuid4().hex}")
        draft.files.mkdir(parents=True)
        return draft

    @classmethod
    def holding(cls, staged: Path) -> DayDraft | None:
        """The draft that a staged file is in, if it is in one."""
        path = staged.parents[1]
        return (
            cls(path) if staged.parent.name == "files" and path.name.startswith(_PREFIX) else None
        )

    def replaces(self, names: Iterable[str]) -> None:
        """Record which files the new ones stand for."""
        (self.path / _REPLACED).write_text(json.dumps(list(names)))
        disk.sync(self.path / _REPLACED)

    def put_in_place(self, day: Path, new: Collection[str]) -> None:
        """Have its `new` files stand in the day's folder. Nothing may be committed meanwhile."""
        # What an earlier attempt has linked in may have been deleted from the day since.
        for name in set(os.listdir(self.files)) - set(new):
            (self.files / name).unlink()
        try:
            self.exchange_with(day)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self._move_one_by_one(day, new)

    def replaced(self) -> set[str]:
        """The names of the files that the new ones stand for."""
        return set(json.loads((self.path / _REPLACED).read_text("utf-8")))

    def exchange_with(self, day: Path) -> None:
        """Take the day's place in one step."""
        day.mkdir(parents=True, exist_ok=True)
        for name in set(os.listdir(day)) - self.replaced():
            with suppress(FileExistsError, FileNotFoundError):
                os.link(day / name, self.files / name, follow_symlinks=False)
        shutil.copymode(day, self.files)
        disk.sync(self.files)
        disk.exchange(self.files, day)

    def _move_one_by_one(self, day: Path, new: Collection[str]) -> None:
        """The staged files go last, so that after a crash the move is still seen to be undone."""
        for name in new:
            with suppress(FileExistsError, FileNotFoundError):
                os.link(self.files / name, day / name)
        disk.sync(day)
        for name in self.replaced():
            (day / name).unlink(missing_ok=True)
        disk.sync(day)
        for name in new:
            (self.files / name).unlink(missing_ok=True)

    def can_replace(self, day: Path) -> bool:
        """Whether a day's folder can be moved. One in a lower layer of an overlay cannot."""
        try:
            os.rename(day, self.path)  # This is not empty, so it always fails.
        except OSError as error:
            return error.errno != errno.EXDEV
        raise AssertionError(f"{self.path} was empty")

    def remove(self) -> None:
        """Delete it."""
        shutil.rmtree(self.path, ignore_errors=True)


def check_can_exchange(staging: Path) -> None:
    """Raise ThadamError on a file system that has no hard links, or cannot exchange folders."""
    draft = DayDraft.create(staging)
    try:
        draft.replaces([])
        (draft.path / "day").mkdir()
        (draft.path / "day" / "file").touch()
        draft.exchange_with(draft.path / "day")
    except OSError as error:
        if disk.is_lack_of_room(error):
            raise
        raise ThadamError(
            f"the file system of {staging.parents[1]} cannot link files and exchange folders "
            f"({error.strerror}), so nothing is compacted; use one such as ext4 [compact.refused]"
        ) from error
    finally:
        draft.remove()
