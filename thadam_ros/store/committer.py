"""Committing tables' checkpoints within the sinks' budgets, for bags and live capture alike."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from thadam_ros.model.errors import ThadamError
from thadam_ros.model.options import format_size
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.options import SinkOptions
from thadam_ros.store.parquet_writer import FILE_NAME
from thadam_ros.store.records import Checkpoint, FileEntry, TableKey
from thadam_ros.system import disk
from thadam_ros.system.disk import NoRoomError

log = logging.getLogger(__name__)

_KEPT_SHARE = 0.1
"""This much of a sink's budget is divided among its datasets, to keep their newest files."""


class CommitResult(NamedTuple):
    """The files that a commit made visible, and why it left some checkpoints out."""

    files: list[FileEntry]
    refused: dict[TableKey, Exception]


class Committer:
    """Takes checkpoints to a data folder. A table that has no room holds up no other."""

    def __init__(self, folder: DataFolder, sinks: Sequence[SinkOptions]) -> None:
        self._folder = folder
        self._sinks = sinks

    def commit(self, checkpoints: Sequence[Checkpoint], all_or_none: bool = False) -> CommitResult:
        """Commit those that fit, with what is pending. If this raises, nothing was committed."""
        # Each budget is counted afresh, as users may have emptied its folder since the last time.
        budgets = {
            sink.id: _SinkBudget(self._folder, sink, sink.config.max_disk)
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
        files = self._folder.commit(accepted, evicted)
        for sink, budget in budgets.items():
            if budget.evicted:
                log.info("%s is full: its %d oldest files were deleted", sink, len(budget.evicted))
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

    def __init__(self, folder: DataFolder, sink: SinkOptions, limit: int) -> None:
        self.evicted: list[str] = []
        self._folder = folder
        self._sink = sink
        self._limit = limit
        self._claimed = 0

    @cached_property
    def _stored(self) -> dict[Path, int]:
        """The size of each file that this commit leaves, oldest first."""
        root = self._folder.root
        replaced = {root / path for path in self._folder.pending.deleted_files}
        files = list(disk.files_under(root / self._sink.id))
        files.sort(key=lambda file: (file[0].parent.name, file[1].st_mtime_ns))
        return {path: status.st_size for path, status in files if path not in replaced}

    def claim(self, checkpoint: Checkpoint) -> None:
        """Find room for a checkpoint's files, or raise NoRoomError."""
        size = sum(file.entry.size for file in checkpoint.files if not file.entry.is_quarantine)
        if not size:
            return
        excess = sum(self._stored.values()) + self._claimed + size - self._limit
        if excess > 0 and self._sink.config.on_full == "block":
            raise NoRoomError(
                f"the sink {self._sink.id} is at its max_disk of {format_size(self._limit)}; "
                "move finished files away, or raise it [sink.full]"
            )
        for path in self._expendable(checkpoint.key.dataset) if excess > 0 else ():
            self.evicted.append(str(path.relative_to(self._folder.root)))
            excess -= self._stored.pop(path)
            if excess <= 0:
                break
        self._claimed += size

    def _expendable(self, growing: str) -> list[Path]:
        """Our own files, oldest first, less the newest few of each dataset.

        A topic such as /tf_static is written once, and all that comes later needs it. Only the
        dataset that is `growing` can do without its newest file.
        """
        datasets = {
            path: path.parents[1].name.partition(".")[0]
            for path in self._stored
            if FILE_NAME.fullmatch(path.name)
        }
        share = self._limit * _KEPT_SHARE / max(len(set(datasets.values())), 1)
        newer_bytes = Counter[str]()
        expendable = []
        for path, dataset in reversed(datasets.items()):
            is_newest = dataset not in newer_bytes and dataset != growing
            newer_bytes[dataset] += self._stored[path]
            if not is_newest and newer_bytes[dataset] > share:
                expendable.append(path)
        return expendable[::-1]
