"""Building live tables from the WAL a step at a time, on the caller's thread, and trimming it."""

from __future__ import annotations

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from thadam_ros.capture.follower import WalFollower
from thadam_ros.config.file import idle_steps
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.housekeeping.background import upload_targets
from thadam_ros.housekeeping.expiry import DiskLimit
from thadam_ros.incidents.cutting import NewIncident
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import Problem
from thadam_ros.model.times import SECOND
from thadam_ros.store.records import FileEntry, NodeRunState
from thadam_ros.tables.live import (
    check_can_replace,
    check_can_start,
    with_generated,
)
from thadam_ros.tables.table import Table, TableState
from thadam_ros.tables.table_set import TableSet
from thadam_ros.wal.scan import WalFile

log = logging.getLogger(__name__)

_HUNG_SECONDS = 20
News = FileEntry | NewIncident


class TableStatus(NamedTuple):
    """One table at one moment."""

    name: str
    counts: TableCounts
    error: str | None


class TablesStatus(NamedTuple):
    """The tables, the triggers and the tags at one moment."""

    tables: Sequence[TableStatus]
    errors: Sequence[str | None]
    warnings: Sequence[str]
    left_out: Mapping[str, str]
    """A line on each topic that is received and has no table."""
    incidents: Mapping[tuple[str, bool], int]
    """How many this process has kept, by their trigger and whether they are complete."""
    idle_steps: Sequence[str]


class TableBuilder:
    """The tables behind a folder's WAL. `announce` is told of each incident once it is in place.

    It has no threads, and is not for two at once. Others may append to the logs meanwhile.
    """

    def __init__(
        self, follower: WalFollower, limit: DiskLimit, announce: Callable[[News], None]
    ) -> None:
        self.follower = follower
        self.limit = limit
        self.inventory = follower.inventory
        self.live = follower.live
        self.feed = follower.feed
        self.reported: deque[Problem] = deque()
        """Problems that the sources have met, for the catalog. Any thread may add to it."""
        self.pauses: deque[tuple[int, int]] = deque()
        """The log times at which pauses began and ended. Any thread may add to it."""
        self._folder = follower.inventory.folder
        self._wal = follower.logs.wal
        self._announce = announce
        self._kept = Counter[tuple[str, bool]]()
        self._retention = WalRetention(follower, limit)
        self._end = follower.cursor
        """Where the WAL ended at the last step."""

    @property
    def tables(self) -> TableSet:
        """The tables of the present pipeline."""
        return self.live.tables

    def status(self) -> TablesStatus:
        """A snapshot, which any thread may take."""
        tables = [TableStatus(own.plan.name, own.counts, own.error) for own in self.tables]
        errors = [self.follower.error, self.feed.error, *self.feed.watch.problems.copy().values()]
        errors += self.hung()
        warnings = [*map(str, self._folder.stuck_problems()), *self.feed.warnings]
        left_out = self.follower.new_topics.left_out
        idle = idle_steps(self.live.pipeline.options)
        return TablesStatus(tables, errors, warnings, left_out, dict.copy(self._kept), idle)

    def hung(self, seconds: float = _HUNG_SECONDS) -> list[str]:
        """A line on a table that has been computing one batch for this long. Any thread may ask."""
        since = time.monotonic() - seconds
        return [
            f"a step of {own.plan.name} does not return, and holds up every table [table.failed]"
            for own in self.tables
            if (writer := own.writer) and writer.busy_since < since
        ]

    def reload(self, wanted: Pipeline) -> None:
        """Finish the backlog, and go on under `wanted`. If it is refused, nothing has changed."""
        folder = self._folder
        check_can_replace(self.live.pipeline, wanted)
        self.follower.advance(retry_now=True)
        self.follower.new_topics.save()
        check_can_start(wanted, folder.root, folder.schemas)
        automatic = AutoDatasets(folder.root, folder.schemas) if wanted.is_automatic else None
        self.adopt(with_generated(wanted, automatic))
        self.limit.adopt(wanted.sinks)
        self.follower.new_topics.restart(automatic)
        self.follower.commit()

    def adopt(self, pipeline: Pipeline) -> None:
        """Go on under this pipeline, from where the WAL has been read to."""
        self.live.adopt(pipeline, self.follower.cursor)
        self.feed.adopt(pipeline)
        self.inventory.targets = upload_targets(pipeline)

    def step(self, now: int | None = None) -> None:
        """Do what is due: read the WAL, cut incidents, commit tables, and trim the WAL.

        `now` is a log time by which the WAL has all that was received.
        """
        self._advance(now)
        self.feed.cut_due(self.live.recording.id, self.follower.deadline)
        self.inventory.add_older_files()
        due = self.tables.due()
        self._folder.make_moves()
        if due or self._folder.has_pending or self.feed.cut or self.feed.has_new_parts:
            self._commit(due)
        self._retention.trim()

    def _advance(self, now: int | None, retry_now: bool = False) -> None:
        while self.reported:
            self.live.recording.add_problem(self.reported.popleft())
        while self.pauses:
            self.live.recording.note_pause(*self.pauses.popleft())
        end = self._wal.end
        self.follower.advance(retry_now)
        # A time from before the last message must not be taken for a clock that went back.
        if now and self.follower.cursor >= end and (now > self.feed.now or self._end == end):
            self.feed.advance(now, self.follower.cursor)
        self._end = self.follower.cursor

    def _commit(self, tables: Iterable[Table]) -> None:
        self.follower.commit(tables)
        if self._folder.has_pending:
            return
        self.feed.note_commit()
        for incident in [own for own in self.feed.cut if own.path not in self._folder.stuck]:
            self.feed.cut.remove(incident)
            remark = "" if incident.facts.complete else ", which lacks part of its window"
            log.info("kept the incident %s%s", self._folder.root / incident.path, remark)
            self._kept[incident.facts.trigger, incident.facts.complete] += 1
            self._announce(incident)

    def finish_incidents(self, now: int | None = None) -> list[str]:
        """Cut every incident that has fired, with what there is. Returns what stood in the way."""
        self._advance(now)
        if self.follower.cursor >= self._wal.end:
            self.feed.cut_due(self.live.recording.id, self.follower.deadline, everything=True)
        self._commit(())
        return list(filter(None, [self.feed.error, self.follower.error]))

    def flush(self, close_windows: bool = False) -> list[str]:
        """Put all that the WAL has into finished files, and return what stood in the way."""
        self._advance(None, retry_now=True)
        if close_windows:
            self.tables.finish()
        self._commit(self.tables)
        self._retention.trim()
        self._folder.make_moves()
        return [f"{table.plan.name}: {table.error}" for table in self.tables if table.error]

    def close(self, state: NodeRunState = NodeRunState.STOPPED) -> None:
        """Record how the node run ended, and drop what is not committed. The WAL still has that."""
        self.live.recording.note_node_run(state)
        self.follower.commit()
        self.tables.close()


class WalRetention:
    """Decides which of the WAL's files may go, and what to give up when it is crowded."""

    def __init__(self, follower: WalFollower, limit: DiskLimit) -> None:
        self._follower = follower
        self._limit = limit
        self._wal = follower.logs.wal
        self._live = follower.live
        self._appended_at_commit = 0

    def trim(self) -> None:
        """Remove the files that are done with, and more of them if the WAL is crowded."""
        self._keep_small()
        self._remove_committed()
        self._follower.feed.trim_ring()
        self._limit.make_room()
        if (ring := self._follower.logs.ring) and self._wal.is_short_of_disk():
            ring.roll()
            ring.give_way(ring.closed_files())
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
        if not self._follower.is_saved():
            return
        is_in_the_way = self._limit.is_reached and self._wal.size > self._limit.wal_share
        retain_seconds = 0 if is_in_the_way else (self._wal.options.retain_for or 0) / SECOND
        cursors = [table.checkpoint.cursor for table in self._live.tables]
        committed = min([self._follower.saved.cursor, *cursors])
        closed = self._wal.closed_files()
        for file in self._follower.feed.expendable(self._wal.files)[: len(closed)]:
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
            self._live.skip(stuck, [file])
            self._follower.commit()
        return not keeps_old or self._follower.is_saved()

    def _needing(self, file: WalFile) -> list[Table]:
        return [table for table in self._live.tables if table.checkpoint.cursor < file.end]
