"""The WAL as the tables see it: messages still to be read, or to be given up."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from thadam_ros.capture.recording import LiveRecording
from thadam_ros.model.batch import MessageBatch
from thadam_ros.store.folder import DataFolder
from thadam_ros.tables.table import Table
from thadam_ros.tables.table_set import TableSet
from thadam_ros.wal.log import Wal
from thadam_ros.wal.reader import WalFile, WalReader

log = logging.getLogger(__name__)

BATCH_BYTES = 8 * 2**20
"""Small enough that no one call on a batch holds the GIL against a drain for long."""


class Backlog:
    """Reads the WAL for the tables, and reports the damage that it meets."""

    def __init__(self, wal: Wal, folder: DataFolder, recording: LiveRecording) -> None:
        self.wal = wal
        self.recording = recording
        self._folder = folder
        self._reader = WalReader(self._note_damage)

    def batches(self, files: Sequence[WalFile], after: int) -> Iterator[MessageBatch]:
        """The messages of these files that are past position `after`."""
        return self._reader.batches(files, after, BATCH_BYTES)

    def skip(self, tables: TableSet, chosen: Sequence[Table], files: Sequence[WalFile]) -> None:
        """Move the chosen tables past these files, counting what they miss."""
        if not chosen or not files:
            return
        missed = dict.fromkeys(chosen, 0)
        after = min(table.checkpoint.cursor for table in chosen)
        # A reader of its own, so that the other keeps its place in the newest file.
        for batch in WalReader(self._note_damage).batches(files, after, BATCH_BYTES):
            for table, part in tables.route(batch).items():
                if table in missed:
                    missed[table] += len(part.after(table.checkpoint.cursor))
        for table, count in missed.items():
            table.skip(files[-1].end, count)
            self._folder.pending.add_checkpoint(table.checkpoint)

    def _note_damage(self, path: Path, what: str) -> None:
        problem = f"{path}: {what}"
        if kept := self.wal.set_aside(path):
            problem += f"; the file is kept as {kept}"
        if problem not in self.recording.new_problems:
            self.recording.add_problem(problem)
            log.error("%s [wal.damaged]", problem)
