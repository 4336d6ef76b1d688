"""Removing WAL files: those that are done with, and others when room must be made."""

from __future__ import annotations

import time

from thadam_ros.capture.backlog import Backlog
from thadam_ros.capture.commits import LiveCommits
from thadam_ros.capture.follower import WalFollower
from thadam_ros.capture.pipeline import LivePipeline
from thadam_ros.housekeeping.disk_limit import DiskLimit
from thadam_ros.incidents.wal_feed import LiveWatcher
from thadam_ros.model.times import SECOND
from thadam_ros.tables.table import Table, TableState
from thadam_ros.wal.reader import WalFile


class WalRetention:
    """Decides which of the WAL's files may go, and what to give up when it is crowded."""

    def __init__(
        self,
        backlog: Backlog,
        live: LivePipeline,
        follower: WalFollower,
        watcher: LiveWatcher,
        commits: LiveCommits,
        limit: DiskLimit,
    ) -> None:
        self._limit = limit
        self._appended_at_commit = 0
        self._wal = backlog.wal
        self._backlog = backlog
        self._live = live
        self._follower = follower
        self._watcher = watcher
        self._commits = commits

    def trim(self) -> None:
        """Remove the files that are done with, and more of them if the WAL is crowded."""
        self._keep_small()
        self._remove_committed()
        self._watcher.trim_ring()
        self._limit.make_room()
        if self._watcher.ring and self._wal.is_short_of_disk():
            self._watcher.ring.clear()
        while self._wal.is_crowded() and not self._follower.deadline.has_passed:
            if not self._wal.closed_files():
                self._wal.roll()
            closed = self._wal.closed_files()
            if not closed or not self._release(closed[0]):
                return
            self._wal.remove(closed[0])

    def _keep_small(self) -> None:
        """Commit early, or the WAL would push most of the old files off a small disk."""
        grown = min(self._wal.appended - self._appended_at_commit, self._wal.size)
        if grown > self._limit.wal_share:
            self._appended_at_commit = self._wal.appended
            self._wal.roll()
            self._follower.advance()
            self._follower.commit(self._live.tables)

    def _remove_committed(self) -> None:
        if not self._commits.is_saved():
            return
        is_in_the_way = self._limit.is_reached and self._wal.size > self._limit.wal_share
        retain_seconds = 0 if is_in_the_way else (self._wal.options.retain_for or 0) / SECOND
        cursors = [table.checkpoint.cursor for table in self._live.tables]
        committed = min([self._commits.saved.cursor, *cursors])
        closed = self._wal.closed_files()
        for file in self._watcher.expendable(self._wal.files)[: len(closed)]:
            if file.end > committed or time.monotonic() - file.closed_at < retain_seconds:
                return
            self._wal.remove(file)

    def _release(self, file: WalFile) -> bool:
        """Get every table past `file`: by committing early or, failing that, by giving up."""
        if self._follower.slowest() < file.end:
            self._follower.advance()
        if self._follower.slowest() < file.end:
            return False
        self._follower.commit(self._needing(file))
        stuck = self._needing(file)
        keeps_old = self._wal.options.on_full == "block"
        if keeps_old and any(table.state is TableState.BLOCKED for table in stuck):
            return False
        if stuck:
            self._backlog.skip(self._live.tables, stuck, [file])
            self._follower.commit()
        return not keeps_old or self._commits.is_saved()

    def _needing(self, file: WalFile) -> list[Table]:
        return [table for table in self._live.tables if table.checkpoint.cursor < file.end]
