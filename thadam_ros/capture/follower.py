"""Following the WAL with every table of a live pipeline, and committing. Nothing stops capture."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping

from thadam_ros.capture.latched import LatchedRows
from thadam_ros.incidents.wal_feed import WalFeed
from thadam_ros.model.batch import START, MessageBatch
from thadam_ros.model.errors import ThadamError
from thadam_ros.store.committer import Committer
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.records import Changes, Checkpoint, FileEntry, LiveProgress
from thadam_ros.system.disk import NoRoomError
from thadam_ros.system.process import Deadline
from thadam_ros.tables.live import LivePipeline, NewTopics
from thadam_ros.tables.live_recording import count_stored
from thadam_ros.tables.table import Table
from thadam_ros.wal.logs import Logs
from thadam_ros.wal.reader import LIVE_BATCH_BYTES, WalReader, end_of_frame


class WalFollower:
    """Feeds the tables what the WAL has for them, and counts each message once as stored.

    It commits them with all else that a restart needs. A table whose commit fails goes back to its
    checkpoint. `on_file` is told of each new file.
    """

    def __init__(
        self,
        logs: Logs,
        inventory: Inventory,
        live: LivePipeline,
        new_topics: NewTopics,
        feed: WalFeed,
        latched: LatchedRows,
        on_file: Callable[[FileEntry], None],
    ) -> None:
        self.logs = logs
        self.inventory = inventory
        self.live = live
        self.new_topics = new_topics
        self.feed = feed
        self.saved = inventory.folder.catalog.live_progress()
        """The progress that the catalog has."""
        self.cursor = self.saved.cursor
        """How far the WAL has been read at least once. Tables in error may be behind it."""
        self.error: str | None = None
        """Why the last commit failed, if no table was in it to say so."""
        self.deadline = Deadline()
        self._folder = inventory.folder
        self._latched = latched
        self._on_file = on_file
        self._reader = WalReader(live.recording.note_damage)

    def advance(self, retry_now: bool = False) -> None:
        """Bring every working table to the end of the WAL, committing files as they fill.

        Tables in error are tried again if their pause is over, or with `retry_now` at once.
        """
        files = self.logs.wal.files
        for table in self.live.tables:
            table.retry(at_once=retry_now)
        after = self.slowest()
        for batch in self._reader.batches(files, after, LIVE_BATCH_BYTES):
            until = end_of_frame(int(batch.position[-1]))
            self._meet(batch.after(self.cursor))
            self.cursor = max(self.cursor, until)
            self.live.tables.feed(batch, after, until)
            after = until
            # A table that is retrying commits after one batch, so that failing again wastes little.
            if retrying := self.live.tables.retrying():
                self.commit(retrying)
            if full := self.live.tables.full():
                self.commit(full, everything=False)
            if self.deadline.has_passed:
                return
        end = max((file.end for file in files), default=START)
        self.live.tables.move_cursors(after, end)
        self.cursor = max(self.cursor, end)

    def slowest(self) -> int:
        """The position up to which every working table has been fed."""
        return min(self.cursor, self.live.tables.cursor())

    def _meet(self, unread: MessageBatch) -> None:
        """Do what is done once for each message, however often tables read it."""
        if len(unread):
            self.new_topics.add_datasets(unread, self.cursor)
            self._latched.add(unread)
            self.live.recording.note_messages(unread)
            self.feed.feed(unread)
            count_stored(self.logs.topics, unread)

    def commit(self, tables: Iterable[Table] = (), everything: bool = True) -> None:
        """Commit these tables, and in any case the counts and whatever else is pending.

        Whatever goes wrong is left in their `error`.
        """
        watch = json.dumps(self.feed.save(self.live.recording.id) | self._latched.save())
        progress = LiveProgress(self.cursor, self.logs.topics.snapshot(), watch)
        checkpoints = self.live.tables.checkpoints(tables, everything)
        if not (checkpoints or self._folder.has_pending or progress != self.saved):
            return
        self._folder.add(Changes(live_progress=progress))
        self.live.recording.note_node_run()
        committer = Committer(self.inventory, self.live.pipeline.sinks)
        try:
            self.logs.wal.sync()
            self.new_topics.save()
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
        self.live.output.quarantine.recount()

    def _give_up(
        self, checkpoints: Mapping[Table, Checkpoint], committer: Committer, error: Exception
    ) -> None:
        for table, checkpoint in checkpoints.items():
            committer.discard(checkpoint)
            # No table is to blame, so none may be skipped forward as a failed one is.
            table.fail(NoRoomError(str(error)))
            # A transaction that reports an error may have been stored all the same.
            self._folder.add_checkpoint(table.checkpoint)
        if not checkpoints:
            self.error = f"the catalog could not be updated: {error}"
            self.live.warn(self.error)

    def is_saved(self) -> bool:
        """Whether the catalog has the checkpoint that each table would go back to."""
        return not self._folder.pending_checkpoints()
