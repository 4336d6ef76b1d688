"""Building live tables from the WAL, a step at a time and on the caller's thread."""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Callable

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.engine.live.backlog import Backlog
from thadam_ros.engine.live.commits import LiveCommits
from thadam_ros.engine.live.follower import WalFollower
from thadam_ros.engine.live.new_topics import NewTopics, is_automatic
from thadam_ros.engine.live.reconfigure import LivePipeline, live_plans
from thadam_ros.engine.live.recording import LiveRecording
from thadam_ros.engine.live.retention import WalRetention
from thadam_ros.engine.tables.schemas import check_schemas
from thadam_ros.engine.tables.table_set import TableSet
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.topic_counts import TopicCounts
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.listing import FileLister
from thadam_ros.store.records import FileEntry, NodeRun, RunState
from thadam_ros.system.disk import NoRoomError
from thadam_ros.wal.log import Wal
from thadam_ros.wal.reader import end_of_frame
from thadam_ros.wal.spool import Spool

log = logging.getLogger(__name__)


class TableBuilder:
    """A data folder's WAL and the tables behind it, recovered and ready to go on.

    It has no threads, and is not for two at once. Others may append to `wal` meanwhile.
    """

    def __init__(
        self,
        folder: DataFolder,
        wanted: Pipeline | None,
        on_file: Callable[[FileEntry], None] = lambda file: None,
    ) -> None:
        """Go on under `wanted`, as a run of the node. With None, only recover what is there.

        If the settings have changed, the backlog gets the old ones.
        """
        stored = folder.catalog.live_settings()
        former = Pipeline.restore(stored.pipeline) if stored else None
        automatic = None
        if is_automatic(former) or is_automatic(wanted):
            automatic = AutoDatasets(folder.root, folder.schemas)
        current = _with_generated(wanted, automatic) if wanted else former
        if current is None:
            raise ThadamError(f"{folder.root} has never been used for live capture")
        if wanted:
            check_schemas(folder, live_plans(current))
        is_changed = former is not None and _row_settings(former) != _row_settings(current)
        if former and is_changed:
            # The old settings have one chance at the backlog, which a full sink must not cost them.
            former = former.with_sink_options({"max_disk": None})

        epoch = stored.epoch if stored else os.urandom(16).hex()
        cursor = folder.catalog.live_progress().cursor
        options = current.options
        self.folder = folder
        self.reported: deque[str] = deque()
        """Problems that the sources have met, for the catalog. Any thread may add to it."""
        self.pauses: deque[tuple[int, int]] = deque()
        """The log times at which pauses began and ended. Any thread may add to it."""
        used = [c.cursor for key, c in folder.catalog.checkpoints().items() if key.epoch == epoch]
        committed = end_of_frame(max([cursor, *used]))
        self.wal = Wal(folder.root / "wal", options.wal, options.pipeline.min_free_disk, committed)
        self.spool = Spool(self.wal, epoch)
        self.backlog = Backlog(self.wal, folder, LiveRecording(folder, epoch))
        self.live = LivePipeline(former or current, folder, self.backlog, cursor)
        new_topics = NewTopics(self.live, automatic, self.backlog.recording)
        run = _new_run(folder, current, self.wal) if wanted else None
        self._commits = LiveCommits(folder, self.wal, self.live, new_topics, run, on_file)
        self.follower = WalFollower(self.backlog, self.live, new_topics, self._commits)
        self._retention = WalRetention(self.backlog, self.live, self.follower, self._commits)
        self.lister = FileLister(folder)

        last_run = folder.catalog.last_node_run()
        if wanted or (last_run and last_run.state is RunState.RUNNING):
            # Nobody counted what was sent while no node was running.
            for topic in self.topics.snapshot():
                self.topics[topic].loss_unknown += 1
        self._recover_spool(may_drop=wanted is not None)
        if former and wanted:
            if is_changed:
                log.info("the pipeline has changed; its backlog is finished under the old settings")
                self.follower.advance()
                current = _with_generated(wanted, automatic)
            self.live.adopt(current, self.follower.cursor)
        self.follower.commit()
        if not folder.catalog.live_settings():
            raise ThadamError(
                f"nothing can be written to {folder.root}; check its room and permissions"
            )

    @property
    def tables(self) -> TableSet:
        """The tables of the present pipeline."""
        return self.live.tables

    @property
    def topics(self) -> TopicCounts:
        """Each live topic's counts, which the sources add to."""
        return self.follower.topics

    def step(self) -> None:
        """Do what is due: read the WAL, commit the tables whose time has come, and trim it."""
        self._record_reported()
        self.follower.advance()
        self.lister.step()
        due = self.tables.due()
        if due or self.folder.pending:
            self.follower.commit(due)
        self._retention.trim()

    def flush(self, close_windows: bool = False) -> list[str]:
        """Put all that the WAL has into finished files, and return what stood in the way."""
        self._record_reported()
        self.follower.advance(retry_now=True)
        if close_windows:
            self.tables.finish()
        self.follower.commit(self.tables)
        self._retention.trim()
        errors = [f"{table.plan.name}: {table.error}" for table in self.tables if table.error]
        if self.folder.has_pending_moves:
            errors.append("some files could not be put in place")
        return errors

    def close(self, state: RunState = RunState.STOPPED) -> None:
        """Record how the run ended, and drop what is not committed. The WAL still has that."""
        self._commits.end_run(state)
        self.follower.commit()
        self.tables.close()

    def _record_reported(self) -> None:
        while self.reported:
            self.backlog.recording.add_problem(self.reported.popleft())
        while self.pauses:
            self._commits.note_pause(*self.pauses.popleft())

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


def _with_generated(pipeline: Pipeline, automatic: AutoDatasets | None) -> Pipeline:
    return automatic.merged(pipeline) if automatic and is_automatic(pipeline) else pipeline


def _row_settings(pipeline: Pipeline) -> object:
    """All that decides which rows the WAL's messages give."""
    return pipeline.config_hash, pipeline.node_id, pipeline.ros_source


def _new_run(folder: DataFolder, pipeline: Pipeline, wal: Wal) -> NodeRun:
    last = folder.catalog.last_node_run()
    now = time.time_ns()
    return NodeRun(last.number + 1 if last else 1, pipeline.node_id, now, now, wal.end + 1)
