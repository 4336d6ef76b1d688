"""Taking a live recording up where the last process left it, for a node or to finish it."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from thadam_ros.capture.builder import News, TableBuilder
from thadam_ros.capture.follower import WalFollower
from thadam_ros.capture.latched import LatchedRows
from thadam_ros.config.pipeline import LackingStepError, Pipeline
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.housekeeping.background import upload_targets
from thadam_ros.housekeeping.expiry import DiskLimit
from thadam_ros.incidents.wal_feed import WalFeed
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.counts import Result, TopicCounts
from thadam_ros.model.errors import ConfigError, ThadamError
from thadam_ros.signals.facts import FactSearch
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.rebuild import rebuild_if_damaged
from thadam_ros.store.records import (
    QUARANTINE,
    Changes,
    LiveProgress,
    LiveSettings,
    NodeRun,
    NodeRunState,
    RecordingEntry,
)
from thadam_ros.store.unfinished import has_backlog, problems_left
from thadam_ros.system.disk import NoRoomError, Room
from thadam_ros.system.machine import is_same_machine, this_machine
from thadam_ros.tables.live import (
    LivePipeline,
    NewTopics,
    check_can_start,
    configure_logs,
    live_plans,
    with_generated,
)
from thadam_ros.tables.live_recording import LiveRecording
from thadam_ros.tables.schemas import check_can_resume
from thadam_ros.wal.log import Wal
from thadam_ros.wal.logs import Logs
from thadam_ros.wal.reader import end_of_frame, holes_in
from thadam_ros.wal.spool import Spool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recovery:
    """How a folder's live recording goes on: under `wanted` as a node run, or with None not at all.

    If the settings have changed, the backlog gets the `former` ones.
    """

    folder: DataFolder
    wanted: Pipeline | None
    stored: LiveSettings | None
    epoch: str
    saved: LiveProgress
    former: Pipeline | None
    current: Pipeline
    automatic: AutoDatasets | None
    is_changed: bool
    is_last_chance: bool
    """Whether the recording will end with this backlog."""

    @classmethod
    def plan(
        cls,
        folder: DataFolder,
        wanted: Pipeline | None,
        is_new: bool = False,
        is_last_chance: bool = False,
    ) -> Recovery:
        """Check what is wanted, changing nothing. Before a new recording, the WAL must be empty."""
        stored = None if is_new else folder.catalog.live_settings()
        former = _former(folder, stored, wanted) if stored else None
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
        saved = LiveProgress(saved.cursor) if is_new else saved
        pipelines = (former, current, automatic)
        return cls(folder, wanted, stored, epoch, saved, *pipelines, is_changed, is_last_chance)

    def open_logs(self) -> Logs:
        """Open the WAL and any ring, and cut off what a crash tore."""
        root = self.folder.root
        checkpoints = self.folder.catalog.checkpoints().values()
        used = [own.cursor for own in checkpoints if own.key.epoch == self.epoch]
        committed = end_of_frame(max([self.saved.cursor, *used]))
        wal = Wal(root / "wal", self.current.options.wal, Room(root), committed)
        logs = Logs(wal, Spool(wal, self.epoch), TopicCounts(self.saved.topics))
        for pipeline in filter(None, (self.former, self.current)):
            configure_logs(logs, pipeline)
        return logs

    def run(self, logs: Logs, announce: Callable[[News], None] = lambda news: None) -> TableBuilder:
        """The tables behind these logs, recovered and ready to go on."""
        builder = self._assemble(logs, announce)
        self._note_absence(logs.topics)
        for hole in holes_in(logs.wal.files, builder.follower.slowest()):
            builder.live.recording.note_damage(hole)
        if self.wanted or self.is_last_chance:
            builder.limit.adopt(self.current.sinks)
            builder.limit.make_room()
        self._recover_spool(logs, builder)
        if self.former and self.wanted:
            current = self.current
            if self.is_changed:
                log.info("the pipeline has changed; its backlog is finished under the old settings")
                builder.follower.advance()
                current = with_generated(self.wanted, self.automatic)
            builder.adopt(current)
        builder.follower.commit()
        if self.epoch not in self.folder.catalog.live_recordings():
            raise ThadamError(
                f"nothing can be written to {self.folder.root}; check its room and permissions"
            )
        return builder

    def _assemble(self, logs: Logs, announce: Callable[[News], None]) -> TableBuilder:
        folder = self.folder
        pipeline = self.former or self.current
        state = json.loads(self.saved.watch)
        inventory = Inventory(folder)
        latched = LatchedRows(inventory, self.epoch, state)
        inventory.is_kept = latched.may_be_in
        inventory.targets = upload_targets(self.current)
        limit = DiskLimit(inventory, logs.wal.room, logs.size)
        search = FactSearch(Definitions(), state)
        live = LivePipeline(
            pipeline, folder, logs.wal, self._recording(logs.wal), self.saved.cursor, search.facts
        )
        quarantine = live.output.quarantine
        quarantine.measure = lambda: inventory.usage(QUARANTINE, quarantine.limit * 9 // 10)
        feed = WalFeed(pipeline, folder, logs, state, search, limit.make_room)
        new_topics = NewTopics(live, self.automatic)
        follower = WalFollower(logs, inventory, live, new_topics, feed, latched, announce)
        return TableBuilder(follower, limit, announce)

    def _recording(self, wal: Wal) -> LiveRecording:
        catalog = self.folder.catalog
        entry = catalog.recordings().get(self.epoch) or RecordingEntry(self.epoch, "")
        if self.stored and not self.wanted:
            return LiveRecording(self.folder, wal, entry, self.stored.machine, None)
        number = last.number + 1 if (last := catalog.last_node_run()) else 1
        now = time.time_ns()
        run = NodeRun(number, self.current.node_id, now, now, wal.end + 1, self.epoch)
        return LiveRecording(self.folder, wal, entry, this_machine(), run)

    def _note_absence(self, topics: TopicCounts) -> None:
        last = self.folder.catalog.last_node_run()
        has_crashed = last is not None and last.state is NodeRunState.RUNNING
        if last and has_crashed:
            crashed = replace(last, state=NodeRunState.CRASHED)
            self.folder.add(Changes(node_runs={last.number: crashed}))
        if self.wanted or has_crashed:
            # Nobody counted what was sent while no node was running.
            for topic in topics.snapshot():
                topics[topic].loss_unknown += 1

    def _recover_spool(self, logs: Logs, builder: TableBuilder) -> None:
        """Take in what was waiting for the disk when the last process ended, making room for it."""
        refused_at = None
        while True:
            try:
                logs.spool.recover()
                return
            except (OSError, NoRoomError) as error:
                why = str(error)
            if refused_at == logs.wal.end:
                break
            refused_at = logs.wal.end
            logs.wal.roll()
            builder.flush()
        if not self.wanted:
            builder.tables.close()
            raise ThadamError(
                f"messages still wait in {logs.spool.folder}; make room and try again: {why}"
            )
        dropped = logs.spool.abandon()
        logs.topics.add_dropped(dropped)
        log.warning("%d messages from before the restart are dropped: %s", dropped.total(), why)


def _former(folder: DataFolder, stored: LiveSettings, wanted: Pipeline | None) -> Pipeline | None:
    """The pipeline that ran last. Once it has no backlog, another can go on without its steps."""
    try:
        former = Pipeline.restore(stored.pipeline)
        check_can_resume(folder, live_plans(former))
        return former
    except (LackingStepError, ConfigError) as error:
        if not wanted or has_backlog(folder.root, folder.catalog, stored):
            raise ThadamError(f"{folder.root} is left as it is, since {error}") from error
        log.warning("the steps that have changed begin afresh, since %s", error)
        return None


def _row_settings(pipeline: Pipeline) -> object:
    """All that decides which rows, incidents and tags the WAL's messages give."""
    watched = (pipeline.options.triggers, pipeline.followed_tags, set(pipeline.fixed_tags))
    return pipeline.config_hash, pipeline.ros_source, watched


def resume(
    folder: DataFolder, wanted: Pipeline | None, is_last_chance: bool = False
) -> TableBuilder:
    """A folder's live tables, for a caller that has no sources, and so no `Capture`."""
    recovery = Recovery.plan(folder, wanted, is_last_chance=is_last_chance)
    return recovery.run(recovery.open_logs())


def recover(data_dir: Path, close_windows: bool = False) -> Result:
    """Turn what is left in the WAL into Parquet, under the settings that captured it."""
    lost = rebuild_if_damaged(data_dir)
    with DataFolder(data_dir) as folder:
        result = Result(folder.root)
        if folder.catalog.live_settings():
            result = _finish_backlog(resume(folder, None), close_windows)
        Inventory(folder).complete()
        result.add_problems(lost)
        result.add_problems(problems_left(folder))
        return result


def end_if_foreign(folder: DataFolder, wanted: Pipeline) -> bool:
    """End the folder's live recording if another robot made it, and say whether it did.

    Two copies of a folder that both went on with it would give different rows the same event IDs.
    """
    stored = folder.catalog.live_settings()
    why = stored and _why_foreign(folder, stored, wanted)
    if not why:
        return False
    check_can_start(wanted, folder.root, folder.schemas)
    log.info("%s %s, so a new recording begins", folder.root, why)
    builder = resume(folder, None, is_last_chance=True)
    try:
        _finish_backlog(builder, close_windows=True)
    except ThadamError as error:
        raise ThadamError(
            f"{folder.root} {why}, and that recording cannot be finished: {error}; "
            "fix that, or use another data folder"
        ) from error
    for own in builder.follower.logs:
        own.clear()
        own.latched.clear()
    return True


def _why_foreign(folder: DataFolder, stored: LiveSettings, wanted: Pipeline) -> str | None:
    names = {run.node_id for run in folder.catalog.node_runs(stored.epoch)}
    names.add(stored.pipeline["options"]["pipeline"]["node_id"])
    if others := sorted(names - {wanted.node_id}):
        return f"was recorded by {others[0]}"
    if stored.machine and not is_same_machine(stored.machine, this_machine()):
        return "was recorded on another machine"
    return None


def _finish_backlog(builder: TableBuilder, close_windows: bool) -> Result:
    before = sum(table.checkpoint.counts.written for table in builder.tables)
    try:
        errors = [*builder.flush(close_windows), *builder.finish_incidents()]
    finally:
        builder.tables.close()
    if errors:
        raise ThadamError("\n".join(errors))
    folders = builder.live.output.folders
    counts = {folders[table.plan.name]: table.checkpoint.counts for table in builder.tables}
    added_rows = sum(own.written for own in counts.values()) - before
    problems = list(map(str, builder.live.recording.new_problems))
    return Result(builder.inventory.folder.root, counts, problems, added_rows)
