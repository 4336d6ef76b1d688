"""Committing live tables, with all else that a restart needs. Nothing here stops capture."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from thadam_ros.capture.pipeline import LivePipeline, NewTopics
from thadam_ros.model.errors import ThadamError
from thadam_ros.store.committer import Committer
from thadam_ros.store.records import (
    QUARANTINE,
    Checkpoint,
    FileEntry,
    LiveProgress,
    NodeRun,
    Pause,
    RunState,
)
from thadam_ros.store.stock import Stock
from thadam_ros.system.disk import NoRoomError
from thadam_ros.tables.table import Table
from thadam_ros.wal.log import Wal


class LiveCommits:
    """Commits tables together with the topics' counts and the record of this run.

    A table whose commit fails goes back to its checkpoint. `on_file` is told of each new file.
    """

    def __init__(
        self,
        stock: Stock,
        wal: Wal,
        live: LivePipeline,
        new_topics: NewTopics,
        run: NodeRun | None,
        on_file: Callable[[FileEntry], None],
    ) -> None:
        self.saved = stock.folder.catalog.live_progress()
        """The progress that the catalog has."""
        self.error: str | None = None
        """Why the last commit failed, if no table was in it to say so."""
        self._stock = stock
        self._folder = stock.folder
        self._wal = wal
        self._live = live
        self._new_topics = new_topics
        self._run = run
        self._on_file = on_file
        quarantine = live.output.quarantine
        quarantine.measure = lambda: stock.inventory.usage(QUARANTINE, quarantine.limit * 9 // 10)

    def note_pause(self, start: int, end: int) -> None:
        """Record a pause with the next commit, in place of any that began at the same time."""
        if self._run:
            self._folder.pending.pauses.append(Pause(self._run.number, start, end))

    def end_run(self, state: RunState) -> None:
        """Record with the next commit how this run of the node ended."""
        if self._run:
            self._run = replace(self._run, state=state)
            self._folder.pending.node_runs[self._run.number] = self._run

    def commit(self, tables: Iterable[Table], progress: LiveProgress, everything: bool) -> None:
        """Make these tables' rows visible. Whatever goes wrong is left in their `error`."""
        checkpoints = self._live.tables.checkpoints(tables, everything)
        folder = self._folder
        if not (checkpoints or folder.pending or progress != self.saved):
            return
        folder.pending.live_progress = progress
        if self._run:
            folder.pending.node_runs[self._run.number] = replace(self._run, end=time.time_ns())
        committer = Committer(self._stock, self._live.pipeline.sinks)
        try:
            self._wal.sync()
            self._new_topics.save()
            result = committer.commit(list(checkpoints.values()))
        except (OSError, ThadamError) as error:
            self._give_up(checkpoints, committer, error)
            return

        self.saved = progress
        self.error = None
        for table, checkpoint in checkpoints.items():
            if table.key in result.refused:
                table.fail(result.refused[table.key])
            else:
                table.committed(checkpoint)
        for file in result.files:
            self._on_file(file)
        self._live.output.quarantine.recount()

    def _give_up(
        self, checkpoints: Mapping[Table, Checkpoint], committer: Committer, error: Exception
    ) -> None:
        for table, checkpoint in checkpoints.items():
            committer.discard(checkpoint)
            # No table is to blame, so none may be skipped forward as a failed one is.
            table.fail(NoRoomError(str(error)))
            # A transaction that reports an error may have been stored all the same.
            self._folder.pending.add_checkpoint(table.checkpoint)
        if not checkpoints:
            self.error = f"the catalog could not be updated: {error}"
            self._live.warn(self.error)

    def is_saved(self) -> bool:
        """Whether the catalog has the checkpoint that each table would go back to."""
        return not self._folder.pending.checkpoints
