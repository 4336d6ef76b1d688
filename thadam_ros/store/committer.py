"""Committing tables' checkpoints within the sinks' budgets, for bags and live capture alike."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from thadam_ros.model.errors import ThadamError
from thadam_ros.model.options import format_size
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.options import SinkOptions
from thadam_ros.store.records import Checkpoint, FileEntry, TableKey
from thadam_ros.system import disk
from thadam_ros.system.disk import NoRoomError

log = logging.getLogger(__name__)


class CommitResult(NamedTuple):
    """The files that a commit made visible, and why it left some checkpoints out."""

    files: list[FileEntry]
    refused: dict[TableKey, Exception]


class Committer:
    """Takes checkpoints to a data folder. A table that has no room holds up no other."""

    def __init__(self, inventory: Inventory, sinks: Sequence[SinkOptions]) -> None:
        self._inventory = inventory
        self._folder = inventory.folder
        self._sinks = sinks

    def commit(self, checkpoints: Sequence[Checkpoint], all_or_none: bool = False) -> CommitResult:
        """Commit those that fit, with what is pending. If this raises, nothing was committed."""
        budgets = {
            sink.id: _SinkBudget(self._inventory, sink, sink.config.max_disk)
            for sink in self._sinks
            if sink.config.max_disk
        }
        accepted = []
        refused: dict[TableKey, Exception] = {}
        for checkpoint in checkpoints:
            try:
                self._make_folders(checkpoint)
                if budget := budgets.get(checkpoint.key.sink):
                    budget.claim(checkpoint)
                accepted.append(checkpoint)
            except (OSError, ThadamError) as error:
                if all_or_none:
                    raise
                refused[checkpoint.key] = error
                self.discard(checkpoint)
        evicted = [path for budget in budgets.values() for path in budget.evicted]
        unsent = sum(budget.unsent for budget in budgets.values())
        files = self._folder.commit(accepted, evicted, unsent)
        for sink, budget in budgets.items():
            if budget.evicted:
                log.info("%s is full: its %d oldest files were deleted", sink, len(budget.evicted))
            if budget.unsent:
                log.warning("%d of them had not been uploaded [upload.dropped]", budget.unsent)
        return CommitResult(files, refused)

    def discard(self, checkpoint: Checkpoint) -> None:
        """Delete the staged files of a checkpoint that will never be committed."""
        for file in checkpoint.files:
            disk.discard(self._folder.root / file.staged)

    def _make_folders(self, checkpoint: Checkpoint) -> None:
        """Create the folders that the files go to now, so that moving them seldom fails."""
        for folder in {Path(file.entry.path).parent for file in checkpoint.files}:
            (self._folder.root / folder).mkdir(parents=True, exist_ok=True)


class _SinkBudget:
    """A sink's room during one commit. The files in `evicted` are deleted by that commit."""

    def __init__(self, inventory: Inventory, sink: SinkOptions, limit: int) -> None:
        self.evicted: dict[str, int] = {}
        """Their sizes, by their paths."""
        self.unsent = 0
        self._inventory = inventory
        self._sink = sink
        self._limit = limit
        self._claimed = 0
        self._replaced = inventory.folder.pending_deletions()

    @cached_property
    def _replaced_bytes(self) -> int:
        files = self._inventory.present_files(self._sink.id) if self._replaced else ()
        return sum(file.size for file in files if file.path in self._replaced)

    def claim(self, checkpoint: Checkpoint) -> None:
        """Find room for a checkpoint's files, or raise NoRoomError."""
        size = sum(file.entry.size for file in checkpoint.files if not file.entry.is_quarantine)
        if not size:
            return
        freed = self._replaced_bytes + sum(self.evicted.values())
        room = self._limit + freed - self._claimed - size
        excess = self._inventory.usage(self._sink.id, room) - room
        chosen: dict[str, FileEntry] = {}
        expendable = self._inventory.expendable(self._sink, self._limit, checkpoint.key.dataset)
        for file in expendable if excess > 0 else ():
            if not any(file.path in taken for taken in (chosen, self.evicted, self._replaced)):
                chosen[file.path] = file
                excess -= file.size
            if excess <= 0:
                break
        if excess > 0 and self._sink.config.on_full == "block":
            raise NoRoomError(
                f"the sink {self._sink.id} is at its max_disk of {format_size(self._limit)}; "
                "move finished files away, or raise it [sink.full]"
            )
        self.evicted |= {path: file.size for path, file in chosen.items()}
        self.unsent += sum(map(self._inventory.is_waiting, chosen.values()))
        self._claimed += size
