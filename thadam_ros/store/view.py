"""A data folder as it was at one moment, while its node commits, compacts and trims.

The catalog is copied into memory, and the files that the copy lists are held open, so they can be
read after the node has deleted them. If one has gone in between, all that is done again. Nothing is
locked. More can be committed to the copy, and those files stay in a scratch folder.
"""

from __future__ import annotations

import os
import resource
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from thadam_ros.model.batch import RECORD_BITS
from thadam_ros.model.errors import Code, Problem, ThadamError
from thadam_ros.store.attachments import Incident, next_tag_file
from thadam_ros.store.catalog import Catalog
from thadam_ros.store.folder import STAGING, Folder, moves_of
from thadam_ros.store.footers import share_a_number
from thadam_ros.store.reader import FolderReader
from thadam_ros.store.records import TAGS, Changes, Checkpoint, FileState
from thadam_ros.store.status import is_node_running
from thadam_ros.store.tree import FileTree
from thadam_ros.store.unfinished import (
    Unfinished,
    committed_cursor,
    has_uncut_incidents,
    recovery_needed,
    undone_moves,
    unfinished_bags,
)
from thadam_ros.system.disk import Closing
from thadam_ros.wal.reader import wal_file, wal_paths
from thadam_ros.wal.scan import WalFile

T = TypeVar("T")

_ATTEMPTS = 20
_OPEN_FILES = Path("/proc/self/fd")


class HeldTree(FileTree, Closing):
    """The files on this machine, with some that are held open or are read from elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[Path, Path] = {}
        self._names: defaultdict[Path, set[str]] = defaultdict(set)
        self._staged: set[Path] = set()
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def hold(self, path: Path, staged: Path | None = None) -> bool:
        """Keep a file readable, and say whether it was there. It may be moving from `staged`."""
        for place in filter(None, (staged, path)):
            with suppress(FileNotFoundError):
                fd = os.open(place, os.O_RDONLY)
                self._cleanup.callback(os.close, fd)
                self.add(path, _OPEN_FILES / str(fd), is_staged=place is staged)
                return True
        return False

    def add(self, path: Path, place: Path, is_staged: bool = True) -> None:
        """Have the file at `place` seem to be at `path`."""
        self._staged |= {path} if is_staged else set()
        self._places[path] = place
        while path.name and path.name not in self._names[path.parent]:
            self._names[path.parent].add(path.name)
            path = path.parent

    def holds(self, path: Path) -> bool:
        """Whether a file can be read, whatever becomes of its path."""
        return path in self._places

    def is_lasting(self, path: Path) -> bool:
        return path not in self._staged

    def place(self, path: Path) -> str:
        return super().place(self._places.get(path, path))

    def names(self, folder: Path) -> list[str]:
        held = self._names.get(folder, set())
        others = set(super().names(folder)) - held
        merged = {name for name in others if any(share_a_number(name, own) for own in held)}
        return sorted(held | others - merged)


class _Scratch(Folder):
    """A copy of a catalog, whose new files stay where they were staged."""

    is_scratch = True

    def __init__(self, root: Path, catalog: Catalog, place: Callable[[str, Path], None]) -> None:
        super().__init__(root, catalog)
        self._place = place

    def commit_apart(self, changes: Changes) -> None:
        self.catalog.write(changes, self.catalog.moves())
        for final, staged in moves_of(changes).items():
            self._place(final, self.root / staged)


class FolderView(FolderReader, Closing):
    """A folder that a node has written to. Commit to `scratch` before asking it anything.

    `needs_wal` is asked of the catalog. If it says no, the WAL is not touched.
    """

    tree: HeldTree

    def __init__(self, root: Path, scratch: Path, needs_wal: Callable[[Catalog], bool]) -> None:
        super().__init__(root, HeldTree())
        self.is_running = is_node_running(root)
        self.left: list[Unfinished] = []
        """Why some of the WAL's rows cannot be given. It may be added to."""
        self.has_wal = False
        self._wal_paths: list[Path] = []
        (scratch / STAGING).mkdir(parents=True)
        try:
            self.scratch: Folder = _Scratch(scratch, self._look(needs_wal), self._add)
        except BaseException:
            self.tree.close()
            raise
        self._count_files()

    def close(self) -> None:
        self.tree.close()
        self.scratch.catalog.close()

    def _look(self, needs_wal: Callable[[Catalog], bool]) -> Catalog:
        """What two looks in a row list and do not find has been deleted, and not replaced."""
        before: Collection[object] = ()
        for _ in range(_ATTEMPTS):
            self.tree.close()
            self.tree = HeldTree()
            with ExitStack() as cleanup:
                catalog = cleanup.enter_context(Catalog(self.root, writable=False))
                catalog.copy_to_memory()
                missing = {*self._hold_tables(catalog), *self._hold_wal(catalog, needs_wal)}
                if all(own in before for own in missing):
                    cleanup.pop_all()
                    return catalog
            before = missing
        raise ThadamError(f"{self.root} changes too fast to be read; try again")

    def _hold_wal(self, catalog: Catalog, needs_wal: Callable[[Catalog], bool]) -> list[object]:
        """Gives the commit that the WAL has moved on from, if a file that it needs may be gone."""
        live = catalog.live_settings()
        self.left = []
        self._wal_paths = []
        self.has_wal = bool(live) and needs_wal(catalog)
        if not (live and self.has_wal):
            return []
        cursor = committed_cursor(catalog, live)
        try:
            # The oldest are removed first, so going back from the newest leaves no hole.
            for path in takewhile(self.tree.hold, reversed(wal_paths(self.root / "wal"))):
                self._wal_paths.insert(0, path)
                if int(path.stem) << RECORD_BITS <= cursor + 1:
                    return []
        except OSError as error:
            self.has_wal = False
            self.note_lack(live.epoch, "the newest rows", error)
        return [cursor] if self.is_running else []

    def note_lack(self, epoch: str, what: str, why: object) -> None:
        """Have it say that some of what its WAL holds cannot be given."""
        message = f"{what} of {self.root} cannot be read from its WAL: {why}"
        self.left.append(Unfinished(epoch, Problem(Code.UNFINISHED, message)))

    def _hold_tables(self, catalog: Catalog) -> Iterable[object]:
        """Hold as many of the newest days as there is room for. Gives the files that are gone."""
        moves = {path: self.root / own for path, own in catalog.moves().items() if own}
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = (soft_limit - len(os.listdir(_OPEN_FILES))) // 2
        paths = [*moves, *(catalog.newest_paths(room) if self.is_running else ())]
        for day in dict.fromkeys(path.rpartition("/")[0] for path in paths):
            files = [own.path for own in catalog.files_in(day) if own.state is not FileState.GONE]
            files += [path for path in moves if day == TAGS and path.startswith(day)]
            if len(files) <= room:
                room -= len(files)
                yield from (own for own in files if not self._hold(own, moves.get(own)))

    def _hold(self, path: str, staged: Path | None) -> bool:
        with suppress(PermissionError):  # That is reported if its rows are needed.
            return self.tree.hold(self.root / path, staged)
        return True

    def _add(self, final: str, staged: Path) -> None:
        self.tree.add(self.root / final, staged)
        self.added.add(self.root / final)

    def commit(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Have it show these checkpoints too, and all that is pending in `scratch`."""
        self.scratch.commit(checkpoints)
        self._count_files()

    def _count_files(self) -> None:
        catalog = self.scratch.catalog
        if live := catalog.live_settings():
            own = [each for key, each in catalog.checkpoints().items() if key.epoch == live.epoch]
            id = catalog.recordings()[live.epoch].id
            self.counted.count(id, own, next_tag_file(self.scratch, live.epoch))

    def wal_files(self) -> dict[Path, WalFile]:
        """The WAL's files that may have rows which no finished file does, by their own paths."""
        return {own: wal_file(Path(self.tree.place(own)), int(own.stem)) for own in self._wal_paths}

    def _ask(self, question: Callable[[Catalog], T], otherwise: T) -> T:
        return question(self.scratch.catalog)

    def unfinished(self) -> list[Unfinished]:
        catalog = self.scratch.catalog
        moves = catalog.moves().items()
        unheld = {path: staged for path, staged in moves if not self.tree.holds(self.root / path)}
        return [*unfinished_bags(catalog), *self.left, *undone_moves(self.root, unheld)]

    def incidents(self, damaged: list[Problem]) -> dict[Path, Incident]:
        if not self.is_running and has_uncut_incidents(self.scratch.catalog):
            damaged.append(recovery_needed(self.root))
        return super().incidents(damaged)
