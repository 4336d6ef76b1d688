"""What a data folder was given and has not yet put into its tables, and how to finish it."""

from __future__ import annotations

import json
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from thadam_ros.model.errors import Code, Problem
from thadam_ros.model.times import LATEST
from thadam_ros.store.catalog import Catalog, Moves
from thadam_ros.store.folder import STUCK_REMEDY, DataFolder, describe_move
from thadam_ros.store.records import REBUILT, Checkpoint, LiveSettings, NodeRunState
from thadam_ros.store.status import is_node_running
from thadam_ros.wal.reader import list_files
from thadam_ros.wal.scan import WalFile
from thadam_ros.wal.spool import spool_folder

_MOVING_SECONDS = 0.5
"""A process that is at work makes its moves within this time."""


class Unfinished(NamedTuple):
    """Some work that is left. With no `epoch`, it may be that of any recording."""

    epoch: str | None
    problem: Problem


def unfinished_work(root: Path, catalog: Catalog) -> list[Unfinished]:
    """All that is left in a folder. What a running node has in hand does not count."""
    return [*_of_recordings(root, catalog), *undone_moves(root, catalog.moves())]


def recovery_needed(root: Path) -> Problem:
    """The problem that a folder's WAL has more than its tables."""
    message = (
        f"the node on {root} ended before all that it had received was in tables; "
        f"finish them with: thadam recover {shlex.quote(str(root))}"
    )
    return Problem(Code.UNFINISHED, message)


def problems_left(folder: DataFolder) -> list[Problem]:
    """One for each piece of work that is left in a folder that this process owns."""
    left = _of_recordings(folder.root, folder.catalog)
    return [*(own.problem for own in left), *folder.stuck_problems()]


def _of_recordings(root: Path, catalog: Catalog) -> list[Unfinished]:
    live = catalog.live_settings()
    found = list(unfinished_bags(catalog))
    if live and not is_node_running(root) and has_backlog(root, catalog, live):
        found.append(Unfinished(live.epoch, recovery_needed(root)))
    return found


def unfinished_bags(catalog: Catalog) -> Iterator[Unfinished]:
    """One for each bag whose conversion has begun and not ended."""
    checkpoints = catalog.checkpoints().values()
    begun = {own.key.epoch for own in checkpoints if not own.finished and own.settings != REBUILT}
    for entry in catalog.recordings().values():
        if entry.path and (entry.is_unfinished or entry.epoch in begun):
            message = (
                f"the conversion of {entry.path} has not finished, so some of its rows are "
                "missing; run the same command again, or `thadam remove` it"
            )
            yield Unfinished(entry.epoch, Problem(Code.UNFINISHED, message))


def has_backlog(root: Path, catalog: Catalog, live: LiveSettings) -> bool:
    """Whether the last node left anything that it had received out of the files."""
    return (
        has_uncut_incidents(catalog)
        or has_tail(catalog, live, lambda: list_files(root / "wal"))
        or has_spool(root, live)
    )


def has_uncut_incidents(catalog: Catalog) -> bool:
    """Whether a trigger has fired, and its incident is not written yet."""
    return bool(json.loads(catalog.live_progress().watch).get("windows"))


def has_tail(catalog: Catalog, live: LiveSettings, files: Callable[[], list[WalFile]]) -> bool:
    """Whether the WAL, which has these `files`, may hold rows that no finished file does."""
    run = catalog.last_node_run()
    if run and run.state is NodeRunState.RUNNING:
        return True
    committed = committed_cursor(catalog, live)
    return any(file.frames and file.end > committed for file in files())


def has_spool(root: Path, live: LiveSettings) -> bool:
    """Whether messages wait in shared memory for the WAL."""
    wal = root / "wal"
    try:
        return bool(os.listdir(spool_folder(wal, live.epoch)))
    except OSError as error:
        return isinstance(error, PermissionError)  # Only the node's user may look into it.


def committed_cursor(catalog: Catalog, live: LiveSettings) -> int:
    """The position up to which nothing needs the WAL."""
    return min(catalog.live_progress().cursor, slowest_cursor(live, catalog.checkpoints().values()))


def slowest_cursor(live: LiveSettings, checkpoints: Iterable[Checkpoint]) -> int:
    """How far all the tables of a live recording's present pipeline have committed."""
    tables = live.tables()
    fed = (own for own in checkpoints if own.key.epoch == live.epoch and own.key.table in tables)
    return min((own.cursor for own in fed), default=LATEST)


def undone_moves(root: Path, moves: Moves) -> Iterator[Unfinished]:
    """One, if any of these has not been made and nobody is making it."""

    def is_undone(final: str, staged: str | None) -> bool:
        return (root / (staged or final)).exists()

    undone = [move for move in moves.items() if is_undone(*move)]
    if undone:
        time.sleep(_MOVING_SECONDS)
    for final, staged in [move for move in undone if is_undone(*move)][:1]:
        message = f"{describe_move(root / final, staged)} yet; {STUCK_REMEDY}"
        yield Unfinished(None, Problem(Code.STUCK, message))
