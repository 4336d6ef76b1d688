"""Building live tables from the WAL, a step at a time and on the caller's thread."""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from thadam_ros.capture.backlog import Backlog
from thadam_ros.capture.commits import LiveCommits
from thadam_ros.capture.follower import WalFollower
from thadam_ros.capture.pipeline import (
    LivePipeline,
    NewTopics,
    check_can_replace,
    check_can_start,
    with_generated,
)
from thadam_ros.capture.recording import LiveRecording
from thadam_ros.capture.retention import WalRetention
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.housekeeping.background import upload_targets
from thadam_ros.housekeeping.disk_limit import DiskLimit
from thadam_ros.incidents.wal_feed import LiveWatcher
from thadam_ros.model.counts import TopicCounts
from thadam_ros.model.errors import ThadamError
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.incidents import Incident
from thadam_ros.store.listing import FileLister
from thadam_ros.store.records import FileEntry, LiveProgress, NodeRun, RunState
from thadam_ros.store.stock import Stock
from thadam_ros.system.disk import NoRoomError, Room
from thadam_ros.system.machine import this_machine
from thadam_ros.tables.table import Table
from thadam_ros.tables.table_set import TableSet
from thadam_ros.wal.log import Wal
from thadam_ros.wal.reader import end_of_frame
from thadam_ros.wal.spool import Spool

log = logging.getLogger(__name__)


class NewIncident(NamedTuple):
    """An incident that is in place. `path` is relative to the data folder."""

    path: str
    facts: Incident


News = FileEntry | NewIncident


class TableBuilder:
    """A data folder's WAL and the tables behind it, recovered and ready to go on.

    It has no threads, and is not for two at once. Others may append to `wal` meanwhile.
    """

    def __init__(
        self,
        folder: DataFolder,
        wanted: Pipeline | None,
        announce: Callable[[News], None] = lambda news: None,
        is_new_recording: bool = False,
        is_last_chance: bool = False,
    ) -> None:
        """Go on under `wanted`, as a run of the node. With None, only recover what is there.

        If the settings have changed, the backlog gets the old ones. `announce` is told of each
        file and incident once it is in place. Before a new recording, the WAL must be empty.
        `is_last_chance` says that the recording will end with this backlog.
        """
        stored = None if is_new_recording else folder.catalog.live_settings()
        former = Pipeline.restore(stored.pipeline) if stored else None
        automatic = None
        if any(pipeline and pipeline.is_automatic for pipeline in (former, wanted)):
            automatic = AutoDatasets(folder.root, folder.schemas)
        current = with_generated(wanted, automatic) if wanted else former
        if current is None:
            raise ThadamError(f"{folder.root} has never been used for live capture")
        if wanted:
            check_can_start(wanted, folder.root, folder.schemas)
        is_changed = former is not None and _row_settings(former) != _row_settings(current)
        if former and (is_changed or is_last_chance):
            # The old settings have one chance at the backlog, which a full sink must not cost them.
            former = former.with_sink_options({"max_disk": None})

        epoch = stored.epoch if stored else os.urandom(16).hex()
        saved = folder.catalog.live_progress()
        cursor = saved.cursor
        if is_new_recording:
            saved = LiveProgress(cursor)
        options = current.options
        self.folder = folder
        self.topics = TopicCounts(saved.topics)
        """Each live topic's counts, which the sources add to."""
        self._announce = announce
        self._end = cursor
        """Where the WAL ended at the last step."""
        self.reported: deque[str] = deque()
        """Problems that the sources have met, for the catalog. Any thread may add to it."""
        self.pauses: deque[tuple[int, int]] = deque()
        """The log times at which pauses began and ended. Any thread may add to it."""
        used = [c.cursor for key, c in folder.catalog.checkpoints().items() if key.epoch == epoch]
        committed = end_of_frame(max([cursor, *used]))
        room = Room(folder.root, options.pipeline.min_free_disk)
        self.wal = Wal(folder.root / "wal", options.wal, room, committed)
        self.spool = Spool(self.wal, epoch)
        machine = stored.machine if stored and not wanted else this_machine()
        self.backlog = Backlog(self.wal, folder, LiveRecording(folder, epoch, machine))
        self.live = LivePipeline(former or current, folder, self.backlog, cursor)
        self.watcher = LiveWatcher(former or current, folder, self.backlog, saved, self.topics)
        self.stock = Stock(folder)
        self.stock.is_kept = self.watcher.latched.may_be_in
        self.stock.targets = upload_targets(current)
        self.new_topics = NewTopics(self.live, automatic, self.backlog.recording)
        self.limit = DiskLimit(self.stock, room, self.log_bytes)
        self.watcher.make_room = self.limit.make_room
        run = _new_run(folder, current, self.wal, epoch) if wanted else None
        self.commits = LiveCommits(self.stock, self.wal, self.live, self.new_topics, run, announce)
        self.follower = WalFollower(
            self.backlog, self.live, self.new_topics, self.watcher, self.commits, self.topics
        )
        self._retention = WalRetention(
            self.backlog, self.live, self.follower, self.watcher, self.commits, self.limit
        )
        self.lister = FileLister(folder)

        last_run = folder.catalog.last_node_run()
        has_crashed = last_run is not None and last_run.state is RunState.RUNNING
        if last_run and has_crashed:
            folder.pending.node_runs[last_run.number] = replace(last_run, state=RunState.CRASHED)
        if wanted or has_crashed:
            # Nobody counted what was sent while no node was running.
            for topic in self.topics.snapshot():
                self.topics[topic].loss_unknown += 1
        if wanted or is_last_chance:
            self.limit.adopt(current.sinks)
            self.limit.make_room()
        self._recover_spool(may_drop=wanted is not None)
        if former and wanted:
            if is_changed:
                log.info("the pipeline has changed; its backlog is finished under the old settings")
                self.follower.advance()
                current = with_generated(wanted, automatic)
            self._adopt(current)
        self.follower.commit()
        if epoch not in folder.catalog.live_recordings():
            raise ThadamError(
                f"nothing can be written to {folder.root}; check its room and permissions"
            )

    @property
    def tables(self) -> TableSet:
        """The tables of the present pipeline."""
        return self.live.tables

    def log_bytes(self) -> int:
        """The size of the WAL and the ring."""
        return sum(own.size for own in (self.wal, self.watcher.ring) if own)

    def reload(self, wanted: Pipeline) -> None:
        """Finish the backlog, and go on under `wanted`. If it is refused, nothing has changed."""
        folder = self.folder
        check_can_replace(self.live.pipeline, wanted)
        self.follower.advance(retry_now=True)
        self.new_topics.save()
        check_can_start(wanted, folder.root, folder.schemas)
        automatic = AutoDatasets(folder.root, folder.schemas) if wanted.is_automatic else None
        self._adopt(with_generated(wanted, automatic))
        self.limit.adopt(wanted.sinks)
        self.new_topics.restart(automatic)
        self.follower.commit()

    def _adopt(self, pipeline: Pipeline) -> None:
        self.live.adopt(pipeline, self.follower.cursor)
        self.wal.room.min_free = pipeline.options.pipeline.min_free_disk
        self.watcher.adopt(pipeline)
        self.stock.targets = upload_targets(pipeline)

    def step(self, now: int | None = None) -> None:
        """Do what is due: read the WAL, cut incidents, commit tables, and trim the WAL.

        `now` is a log time by which the WAL has all that was received.
        """
        self._advance(now)
        self.watcher.cut_due(self.follower.deadline)
        self.lister.step()
        due = self.tables.due()
        self.folder.make_moves()
        if due or self.folder.pending or self.watcher.cut:
            self._commit(due)
        self._retention.trim()

    def _advance(self, now: int | None, retry_now: bool = False) -> None:
        self._record_reported()
        end = self.wal.end
        self.follower.advance(retry_now)
        # A time from before the last message must not be taken for a clock that went back.
        if now and self.follower.cursor >= end and (now > self.watcher.now or self._end == end):
            self.watcher.advance(now, self.follower.cursor)
        self._end = self.follower.cursor

    def _commit(self, tables: Iterable[Table]) -> None:
        self.follower.commit(tables)
        if self.folder.pending:
            return
        placed = [
            (path, facts) for path, facts in self.watcher.cut if path not in self.folder.stuck
        ]
        for path, facts in placed:
            self.watcher.cut.remove((path, facts))
            remark = "" if facts.complete else ", which lacks part of its window"
            log.info("kept the incident %s%s", self.folder.root / path, remark)
            self._announce(NewIncident(path, facts))

    def finish_incidents(self, now: int | None = None) -> list[str]:
        """Cut every incident that has fired, with what there is. Returns what stood in the way."""
        self._advance(now)
        if self.follower.cursor >= self.wal.end:
            self.watcher.cut_due(self.follower.deadline, everything=True)
        self._commit(())
        return list(filter(None, [self.watcher.error, self.commits.error]))

    def flush(self, close_windows: bool = False) -> list[str]:
        """Put all that the WAL has into finished files, and return what stood in the way."""
        self._advance(None, retry_now=True)
        if close_windows:
            self.tables.finish()
        self._commit(self.tables)
        self._retention.trim()
        self.folder.make_moves()
        return [f"{table.plan.name}: {table.error}" for table in self.tables if table.error]

    def close(self, state: RunState = RunState.STOPPED) -> None:
        """Record how the run ended, and drop what is not committed. The WAL still has that."""
        self.commits.end_run(state)
        self.follower.commit()
        self.tables.close()

    def _record_reported(self) -> None:
        while self.reported:
            self.backlog.recording.add_problem(self.reported.popleft())
        while self.pauses:
            self.commits.note_pause(*self.pauses.popleft())

    def _recover_spool(self, may_drop: bool) -> None:
        """Take in what was waiting for the disk when the last process ended, making room for it."""
        refused_at = None
        while True:
            try:
                self.spool.recover()
                return
            except (OSError, NoRoomError) as error:
                why = str(error)
            if refused_at == self.wal.end:
                break
            refused_at = self.wal.end
            self.wal.roll()
            self.flush()
        if not may_drop:
            self.tables.close()
            raise ThadamError(
                f"messages still wait in {self.spool.folder}; make room and try again: {why}"
            )
        dropped = self.spool.abandon()
        self.topics.add_dropped(dropped)
        log.warning("%d messages from before the restart are dropped: %s", dropped.total(), why)


def _row_settings(pipeline: Pipeline) -> object:
    """All that decides which rows, incidents and tags the WAL's messages give."""
    watched = (pipeline.options.triggers, pipeline.followed_tags, set(pipeline.fixed_tags))
    return pipeline.config_hash, pipeline.ros_source, watched


def _new_run(folder: DataFolder, pipeline: Pipeline, wal: Wal, epoch: str) -> NodeRun:
    last = folder.catalog.last_node_run()
    now = time.time_ns()
    return NodeRun(last.number + 1 if last else 1, pipeline.node_id, now, now, wal.end + 1, epoch)
