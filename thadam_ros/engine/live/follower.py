"""Following the WAL with every table of a live pipeline."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from thadam_ros.engine.live.backlog import Backlog
from thadam_ros.engine.live.commits import LiveCommits
from thadam_ros.engine.live.new_topics import NewTopics
from thadam_ros.engine.live.reconfigure import LivePipeline
from thadam_ros.engine.tables.table import Table
from thadam_ros.model.batch import START, MessageBatch
from thadam_ros.model.topic_counts import TopicCounts
from thadam_ros.store.records import LiveProgress
from thadam_ros.wal.reader import end_of_frame


class Deadline:
    """When work must stop, because the process must end. Any thread may set it."""

    def __init__(self) -> None:
        self._at = math.inf

    def set(self, seconds: float) -> None:
        """Allow this much more time."""
        self._at = time.monotonic() + seconds

    @property
    def has_passed(self) -> bool:
        """Whether the time is up."""
        return time.monotonic() > self._at


class WalFollower:
    """Feeds the tables what the WAL has for them, and counts each message once as stored."""

    def __init__(
        self, backlog: Backlog, live: LivePipeline, new_topics: NewTopics, commits: LiveCommits
    ) -> None:
        self.cursor = commits.saved.cursor
        """How far the WAL has been read at least once. Tables in error may be behind it."""
        self.topics = TopicCounts(commits.saved.topics)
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
            self._count(batch.after(self.cursor))
            self._live.tables.feed(batch, after, until)
            self.cursor = max(self.cursor, until)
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
        progress = LiveProgress(self.cursor, self.topics.snapshot())
        self._commits.commit(tables, progress, everything)

    def _count(self, unread: MessageBatch) -> None:
        if len(unread):
            self._new_topics.add_datasets(unread, self.cursor)
            for index, count in unread.counts().items():
                self.topics[unread.channels[index].topic].stored += count
