"""Following the WAL with every table of a live pipeline."""

from __future__ import annotations

from collections.abc import Iterable

from thadam_ros.capture.backlog import Backlog
from thadam_ros.capture.commits import LiveCommits
from thadam_ros.capture.pipeline import LivePipeline, NewTopics
from thadam_ros.incidents.deadline import Deadline
from thadam_ros.incidents.wal_feed import LiveWatcher
from thadam_ros.model.batch import START, MessageBatch
from thadam_ros.model.counts import TopicCounts
from thadam_ros.store.records import LiveProgress
from thadam_ros.tables.table import Table
from thadam_ros.wal.events import is_event
from thadam_ros.wal.reader import end_of_frame


class WalFollower:
    """Feeds the tables what the WAL has for them, and counts each message once as stored."""

    def __init__(
        self,
        backlog: Backlog,
        live: LivePipeline,
        new_topics: NewTopics,
        watcher: LiveWatcher,
        commits: LiveCommits,
        topics: TopicCounts,
    ) -> None:
        self.cursor = commits.saved.cursor
        """How far the WAL has been read at least once. Tables in error may be behind it."""
        self._topics = topics
        self._watcher = watcher
        self.deadline = Deadline()
        self._backlog = backlog
        self._live = live
        self._new_topics = new_topics
        self._commits = commits

    def advance(self, retry_now: bool = False) -> None:
        """Bring every working table to the end of the WAL, committing files as they fill.

        Tables in error are tried again if their pause is over, or with `retry_now` at once.
        """
        files = self._backlog.wal.files
        for table in self._live.tables:
            table.retry(at_once=retry_now)
        after = self.slowest()
        for batch in self._backlog.batches(files, after):
            until = end_of_frame(int(batch.position[-1]))
            self._meet(batch.after(self.cursor))
            self.cursor = max(self.cursor, until)
            self._live.tables.feed(batch, after, until)
            after = until
            # A table that is retrying commits after one batch, so that failing again wastes little.
            if retrying := self._live.tables.retrying():
                self.commit(retrying)
            if full := self._live.tables.full():
                self.commit(full, everything=False)
            if self.deadline.has_passed:
                return
        end = max((file.end for file in files), default=START)
        self._live.tables.move_cursors(after, end)
        self.cursor = max(self.cursor, end)

    def slowest(self) -> int:
        """The position up to which every working table has been fed."""
        return min(self.cursor, self._live.tables.cursor())

    def commit(self, tables: Iterable[Table] = (), everything: bool = True) -> None:
        """Commit these tables, and in any case the counts and whatever else is pending."""
        progress = LiveProgress(self.cursor, self._topics.snapshot(), self._watcher.save())
        self._commits.commit(tables, progress, everything)

    def _meet(self, unread: MessageBatch) -> None:
        """Do what is done once for each message, however often tables read it."""
        if len(unread):
            self._new_topics.add_datasets(unread, self.cursor)
            self._watcher.feed(unread)
            for index, count in unread.counts().items():
                if not is_event(channel := unread.channels[index]):
                    self._topics[channel.topic].stored += count
