"""A data folder that this process owns, and the commit that makes files appear in it.

A commit has three steps:

1. the staged files, their folder and (live) the WAL are synced;
2. cursors, states, counters and the list of renames go into the catalog in one transaction;
3. the files are renamed into place, and the folders are synced.

A crash before step 2 ends leaves files that nothing refers to, and opening the folder deletes
them. A crash after it leaves renames on record, and opening the folder finishes them. So every
message up to a chain's cursor is in its files exactly once, and none past it is.
"""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from thadam_ros.model.errors import ThadamError
from thadam_ros.store.catalog import Catalog, Checkpoint, TableKey
from thadam_ros.system import disk

log = logging.getLogger(__name__)

STAGING = "state/staging"
RESERVED = ("quarantine", "wal", "state", "snapshots")


class DataFolder:
    def __init__(self, root: Path) -> None:
        self.root = root = root.absolute()
        self._unsaved: dict[str, Any] = {}
        self._cleanup = ExitStack()
        try:
            (root / STAGING).mkdir(parents=True, exist_ok=True)
            self._lock()
            self.catalog = Catalog(root, writable=True)
            self._cleanup.callback(self.catalog.close)
            for folder in (root / "state", root):
                disk.sync(folder)
            with suppress(PermissionError):
                disk.sync(root.parent)
            self._owed = self.catalog.moves()
            self._settle()
            self.sweep()
        except OSError as error:
            self.close()
            raise ThadamError(f"{root} cannot be used as a data folder: {error}") from error
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> DataFolder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def _lock(self) -> None:
        fd = os.open(self.root / "state" / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        self._cleanup.callback(os.close, fd)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ThadamError(
                f"{self.root} is in use by another process; stop it, or use another data folder"
            ) from None

    def sweep(self) -> None:
        """Delete what is in staging and was never committed. No chain may be running."""
        owed = {self.root / staged for staged in self._owed.values() if staged}
        for entry in (self.root / STAGING).iterdir():
            if not any(path.is_relative_to(entry) for path in owed):
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else disk.discard(entry)

    def note(self, name: str) -> Any:
        return self._unsaved[name] if name in self._unsaved else self.catalog.note(name)

    def set_note(self, name: str, value: Any) -> None:
        """Remember something. It is saved with the next commit that succeeds."""
        self._unsaved[name] = value

    def make_room_for(self, checkpoint: Checkpoint) -> None:
        """Create the folders that a checkpoint's files go to, so that step 3 seldom fails."""
        for folder in {Path(segment.final).parent for segment in checkpoint.segments}:
            (self.root / folder).mkdir(parents=True, exist_ok=True)

    def commit(
        self,
        checkpoints: Sequence[Checkpoint] = (),
        forgotten: Sequence[TableKey] = (),
        deleted: Sequence[Path] = (),
    ) -> None:
        """If this raises, nothing was committed."""
        moves = self._owed | dict.fromkeys(str(path.relative_to(self.root)) for path in deleted)
        moves |= {s.final: s.staged for point in checkpoints for s in point.segments}
        self._sync_folders(
            {Path(staged).parent for staged in moves.values() if staged}, Path("state")
        )
        self.catalog.write(checkpoints, forgotten, self._unsaved, moves)
        self._unsaved, self._owed = {}, moves
        self._settle()

    @property
    def owes_files(self) -> bool:
        """Whether some committed file could not be put in place yet."""
        return bool(self._owed)

    def _settle(self) -> None:
        """Step 3. It can be repeated, and what fails stays on record for the next time."""
        done = {}
        for final, staged in self._owed.items():
            try:
                if staged is None:
                    (self.root / final).unlink(missing_ok=True)
                elif (self.root / staged).exists():
                    (self.root / final).parent.mkdir(parents=True, exist_ok=True)
                    os.rename(self.root / staged, self.root / final)
                done[final] = staged
            except OSError as error:
                log.error("%s cannot be put in place yet: %s", final, error)
        try:
            self._sync_folders({Path(final).parent for final in done})
            self._sync_folders(
                {Path(staged).parent for staged in done.values() if staged}, Path("state")
            )
        except OSError as error:
            log.error("the folders of new files cannot be synced yet: %s", error)
        else:
            self._owed = {
                final: staged for final, staged in self._owed.items() if final not in done
            }

    def _sync_folders(self, folders: set[Path], below: Path | None = None) -> None:
        """Sync folders and their parents, any of which may be new, or just moved away by a user."""
        chain = {parent for folder in folders for parent in (folder, *folder.parents)}
        for folder in sorted(chain, reverse=True):
            if below is None or below in folder.parents:
                with suppress(FileNotFoundError):
                    disk.sync(self.root / folder)
