"""A data folder that this process owns, and the commit that makes files appear in it.

A commit has three steps:

1. the staged files, their folder and (live) the WAL are synced;
2. cursors, states, counts and the list of renames go into the catalog in one transaction;
3. the files are renamed into place, and the folders are synced.

A crash before step 2 ends leaves files that nothing refers to, and opening the folder deletes
them. A crash after it leaves renames on record, and opening the folder finishes them. So every
message up to a table's cursor is in its files exactly once, and none past it is.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import Code, Problem, ThadamError
from thadam_ros.store.catalog import CATALOG, Catalog, CatalogDamagedError, DeferringCatalog, Moves
from thadam_ros.store.exchange import DayDraft
from thadam_ros.store.footers import FILE_NAME, share_a_number
from thadam_ros.store.history import SchemaVersion
from thadam_ros.store.records import (
    FACTS_FILE,
    QUARANTINE,
    Attachment,
    Changes,
    Checkpoint,
    FileEntry,
    LiveSettings,
    TableKey,
)
from thadam_ros.system import disk
from thadam_ros.system.disk import Closing

log = logging.getLogger(__name__)

STATE = "state"
STAGING = f"{STATE}/staging"
RESERVED = (QUARANTINE, "wal", STATE, "snapshots")
LIVE_SETTINGS = f"{STATE}/live.json"
"""A copy of the catalog's live settings, from which a lost catalog is rebuilt."""
STUCK_REMEDY = "the node or `thadam recover` tries again, once the disk allows it [move.stuck]"
_STAGED_NAME = re.compile(
    r"[0-9a-f]{32}\.(staged|spill)|(attempt|day|bag)-[0-9a-f]{32}"
    r"|snapshot_[\d_-]{19}(-[0-9a-f]{4})?"
)


class Folder:
    """A catalog and a place to stage files. What is added waits for the next commit to succeed."""

    is_scratch = False
    """Whether all that is written is thrown away soon, and so need never reach the disk."""

    def __init__(self, root: Path, catalog: Catalog) -> None:
        self.root = root
        self.catalog = catalog
        self.schemas = catalog.schemas()
        """Each table's schema versions, the pending ones included."""
        self._pending = Changes()

    def set_schemas(self, table: str, versions: list[SchemaVersion]) -> None:
        """Replace a table's schema history, as of the next commit."""
        self.schemas[table] = versions
        self._pending.schemas[table] = versions

    def add(self, changes: Changes) -> None:
        """Have the next commit make these changes too."""
        self._pending.add(changes)

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Have the next commit save this, in place of what its table has."""
        self._pending.add_checkpoint(checkpoint)

    def forget(self, tables: Sequence[TableKey], epochs: Iterable[str]) -> None:
        """Have the next commit delete these tables and recordings, with all their files."""
        files = [file.path for key in tables for file in self.catalog.files(key)]
        self.add(
            Changes(deleted_files=files, forgotten_tables=[*tables], forgotten_recordings=[*epochs])
        )

    def drop_pending(self) -> None:
        """Give up all that has been added since the last commit."""
        self._pending = Changes()

    @property
    def has_pending(self) -> bool:
        """Whether anything waits for a commit."""
        return bool(self._pending)

    def pending_checkpoints(self) -> dict[TableKey, Checkpoint]:
        """Those that wait for a commit."""
        return dict(self._pending.checkpoints)

    def pending_attachments(self) -> list[Attachment]:
        """The incidents and the files of tags that wait for a commit."""
        return list(self._pending.attachments.values())

    def pending_deletions(self) -> set[str]:
        """The files that the next commit deletes."""
        return set(self._pending.deleted_files)

    def new_staged_bag(self) -> Path:
        """A name in staging for a bag's folder."""
        return self.root / STAGING / f"bag-{uuid.uuid4().hex}"

    def commit(
        self, checkpoints: Sequence[Checkpoint] = (), expired: Sequence[str] = (), unsent: int = 0
    ) -> list[FileEntry]:
        """Save what is pending and these checkpoints, delete these files, and return the new ones.

        `unsent` of the files were waiting for upload. If this raises, nothing was committed, and
        what was pending still is.
        """
        changes = self._pending.copy()
        changes.expire(expired)
        changes.deleted_unsent += unsent
        for checkpoint in checkpoints:
            changes.add_checkpoint(checkpoint)
        for epoch in changes.forgotten_recordings:
            changes.deleted_files += [own.path for own in self.catalog.attachments_of(epoch)]
        self.commit_apart(changes)
        self.drop_pending()
        return [file.entry for file in changes.staged_files]

    def commit_apart(self, changes: Changes) -> None:
        """Save these changes alone. What is pending stays so, as it may need the WAL synced."""
        raise NotImplementedError


def moves_of(changes: Changes) -> dict[str, str]:
    """Where each new file and incident is staged, by its final path."""
    attachments = {own.path: staged for staged, own in changes.attachments.items()}
    return attachments | {file.entry.path: file.staged for file in changes.staged_files}


class DataFolder(Folder, Closing):
    """Holds a data folder's lock, and commits to it. Threads use its catalog only under `lock`."""

    def __init__(self, root: Path, makes_room: bool = False, is_scratch: bool = False) -> None:
        """With `makes_room`, commits succeed on a full disk, and `catalog.save` must follow."""
        disk.check_utf8(root)
        self.root = root.absolute()
        self.is_scratch = is_scratch
        self.lock = threading.RLock()
        self.stuck: Mapping[str, str] = {}
        """Why each committed move could not be made yet, by its path. It is replaced whole."""
        try:
            with ExitStack() as cleanup:
                (self.root / STAGING).mkdir(parents=True, exist_ok=True)
                lock_folder(self.root, cleanup)
                check_catalog_exists(self.root)
                catalog = (
                    DeferringCatalog(self.root)
                    if makes_room
                    else Catalog(self.root, True, is_scratch=is_scratch)
                )
                super().__init__(self.root, cleanup.enter_context(catalog))
                self._moves = self.catalog.moves()
                if not is_scratch:
                    self._recover()
                self._identity = _identity_of(self.root / CATALOG)
                self._cleanup = cleanup.pop_all()
        except OSError as error:
            raise ThadamError(f"{self.root} cannot be used as a data folder: {error}") from error

    def _recover(self) -> None:
        """Finish what the last owner committed, and remove what it did not."""
        disk.sync(self.root / STATE)
        disk.sync(self.root)
        with suppress(PermissionError):
            disk.sync(self.root.parent)
        self.make_moves()
        self.sweep()

    def close(self) -> None:
        """Give the folder up. What is still pending is lost."""
        self._cleanup.close()

    def on_close(self, release: Callable[[], None]) -> None:
        """Have something that goes with the folder given up along with it."""
        self._cleanup.callback(release)

    def is_removed(self) -> bool:
        """Whether the folder or its catalog has been deleted or moved since it was opened."""
        return _identity_of(self.root / CATALOG) != self._identity

    def sweep(self) -> None:
        """Delete what we staged and never committed. No table may be running."""
        committed = {self.root / staged for staged in self._moves.values() if staged}
        for entry in (self.root / STAGING).iterdir():
            is_ours = _STAGED_NAME.fullmatch(entry.name)
            if not is_ours or any(path.is_relative_to(entry) for path in committed):
                continue
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                disk.discard(entry)

    def commit_apart(self, changes: Changes, more_moves: Moves | None = None) -> None:
        moves = {
            **self._moves,
            **dict.fromkeys(changes.deleted_files),
            **dict.fromkeys(self._unmerged_parts(changes.deleted_files)),
            **(more_moves or {}),
            **moves_of(changes),
        }
        self._sync_staging(moves)
        if changes.live_settings:
            self._copy_live_settings(changes.live_settings)
        self.catalog.write(changes, moves)
        self._moves = moves
        self.make_moves()

    def _unmerged_parts(self, deleted: Iterable[str]) -> Iterator[str]:
        """The files that still stand in for any of these, since its merge is stuck."""
        for path in map(Path, deleted if self._moves else ()):
            staged = self._moves.get(str(path))
            if draft := staged and DayDraft.holding(self.root / staged):
                parts = (name for name in draft.replaced() if share_a_number(name, path.name))
                yield from (str(path.with_name(name)) for name in parts)

    def _copy_live_settings(self, settings: LiveSettings) -> None:
        path = self.root / LIVE_SETTINGS
        data = json.dumps(vars(settings)).encode()
        with suppress(OSError):  # A full disk must not stop the commit that would make room.
            if not path.exists() or path.read_bytes() != data:
                disk.replace_file(path, data)

    def stuck_problems(self) -> list[Problem]:
        """One on the moves that could not be made, if there are any. Any thread may ask."""
        lines = list(self.stuck.values())
        more = f" (and {len(lines) - 1:,} more like it)" if lines[1:] else ""
        return [Problem(Code.STUCK, f"{line}{more}; {STUCK_REMEDY}") for line in lines[:1]]

    def make_moves(self) -> None:
        """Step 3. It can be repeated, and what fails stays on record for the next time."""
        if not self._moves:
            return
        done = {}
        errors = {}
        for final, staged in self._moves.items():
            try:
                self._move(final, staged)
                done[final] = staged
            except OSError as error:
                errors[final] = error
        try:
            self._sync_folders(_folders_above(done))
            self._sync_staging(done)
        except OSError as error:
            errors |= dict.fromkeys(done, error)
            done = {}
        self._moves = {final: self._moves[final] for final in errors}
        was_stuck = self.stuck
        self.stuck = {
            final: f"{describe_move(self.root / final, staged)}: {errors[final].strerror}"
            for final, staged in self._moves.items()
        }
        if self.stuck and not was_stuck:
            log.error("%s", *self.stuck_problems())
        for folder in {Path(final).parent for final, staged in done.items() if staged is None}:
            if folder.name.startswith(f"{PARTITION}="):
                with suppress(OSError):  # It has other files.
                    os.rmdir(self.root / folder)

    def _move(self, final: str, staged: str | None) -> None:
        target = self.root / final
        if staged is None:
            self._delete(target)
        elif not (self.root / staged).exists():
            return
        elif draft := DayDraft.holding(self.root / staged):
            moving = map(Path, filter(None, self._moves.values()))
            draft.put_in_place(
                target.parent, {p.name for p in moving if p.parent == Path(staged).parent}
            )
        elif not target.is_dir():  # After a power cut, an incident may be under both its names.
            target.parent.mkdir(parents=True, exist_ok=True)
            os.rename(self.root / staged, target)

    def _delete(self, path: Path) -> None:
        if not path.is_dir():
            path.unlink(missing_ok=True)
            return
        # An incident vanishes whole or, where it cannot be moved, first stops being listed.
        doomed = self.new_staged_bag()
        try:
            os.rename(path, doomed)
        except OSError as error:
            if error.errno != errno.EXDEV and not disk.is_lack_of_room(error):
                raise
            (path / FACTS_FILE).unlink(missing_ok=True)
            shutil.rmtree(path)
        disk.sync(path.parent)
        shutil.rmtree(doomed, ignore_errors=True)

    def _sync_staging(self, moves: Moves) -> None:
        folders = _folders_above(filter(None, moves.values()))
        self._sync_folders({folder for folder in folders if folder.is_relative_to(STAGING)})

    def _sync_folders(self, folders: set[Path]) -> None:
        """Sync the deepest first. Any of them may just have been moved away by a user."""
        for folder in () if self.is_scratch else sorted(folders, reverse=True):
            with suppress(FileNotFoundError):
                disk.sync(self.root / folder)


def describe_move(path: Path, staged: str | None) -> str:
    """What a move that has not been made leaves undone."""
    return f"{path} cannot be {'put in place' if staged else 'deleted'}"


def _folders_above(files: Iterable[str]) -> set[Path]:
    """Every folder on the way to these files, since any of them may be new."""
    return {folder for file in files for folder in Path(file).parents}


def _identity_of(path: Path) -> int | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.stat().st_ino
    return None


def committed_files(root: Path) -> Iterator[tuple[Path, str]]:
    """Each file in a table or in the quarantine that is named as ours are, and its table."""
    for pattern in ("*/*", f"{QUARANTINE}/*/*"):
        for path in root.glob(f"{pattern}/{PARTITION}=*/*.parquet"):
            if FILE_NAME.fullmatch(path.name):
                yield path, f"{path.parents[2].name}/{path.parents[1].name.partition('.')[0]}"


def check_catalog_exists(root: Path) -> None:
    """Refuse a folder that has lost its catalog, since a new one would write its rows again."""
    path = root / CATALOG
    if not (path.exists() and path.stat().st_size) and (
        any(committed_files(root)) or any(root.glob("wal/*.mcap"))
    ):
        raise CatalogDamagedError(root, "is missing, though the folder has data")


def lock_folder(root: Path, cleanup: ExitStack) -> None:
    """Be a data folder's only writer, until `cleanup` ends."""
    try:
        cleanup.enter_context(disk.locking(root / STATE / "lock", os.O_RDWR | os.O_CREAT))
    except BlockingIOError:
        message = f"{root} is in use by another process; stop it, or use another data folder"
        raise ThadamError(message) from None
