"""The tail of a live recording: the rows that are only in its WAL so far.

They are made as a flush would make them, by the folder's own pipeline from its committed state, and
are committed to a view of the folder. Only the tables that a question needs are fed.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from thadam_ros.bags.survey import Surveyor
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.incidents.wal_feed import WalFeed
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.counts import TopicCounts
from thadam_ros.model.errors import Problem, ThadamError
from thadam_ros.model.times import LATEST
from thadam_ros.signals.facts import FactSearch
from thadam_ros.signals.fixes import has_fix
from thadam_ros.source.needs import Needed
from thadam_ros.source.periods import CLOCK_SLACK
from thadam_ros.source.selection import Selection
from thadam_ros.store.catalog import CATALOG, Catalog, CatalogDamagedError
from thadam_ros.store.reader import FolderReader, RecordingInfo
from thadam_ros.store.records import Changes, LiveProgress, LiveSettings
from thadam_ros.store.unfinished import (
    Unfinished,
    committed_cursor,
    has_spool,
    has_tail,
    recovery_needed,
)
from thadam_ros.store.view import FolderView
from thadam_ros.system.disk import Room, Scratch
from thadam_ros.tables.live import LivePipeline, NewTopics
from thadam_ros.tables.live_recording import LiveRecording, count_stored
from thadam_ros.wal.log import Wal
from thadam_ros.wal.logs import Logs
from thadam_ros.wal.reader import LIVE_BATCH_BYTES, WalReader, end_of_frame, holes_in
from thadam_ros.wal.scan import WalFile
from thadam_ros.wal.spool import Spool


def with_tail(
    folder: FolderReader, selection: Selection, needed: Needed, scratch: Scratch
) -> FolderReader:
    """A view of the folder with its tail, if a node has written to it, and else the folder."""
    root = folder.root
    if not (folder.tree.is_local and (root / "wal").is_dir() and (root / CATALOG).is_file()):
        return folder
    try:
        view = FolderView(root, scratch.new_folder(), partial(_may_reach_tail, selection, folder))
    except CatalogDamagedError:
        return folder
    scratch.cleanup.enter_context(view)
    live = view.scratch.catalog.live_settings()
    if live and view.has_wal:
        try:
            _add_tail(view, live, needed)
        except (OSError, ThadamError) as error:
            view.note_lack(live.epoch, "the newest rows", error)
    return view


def _may_reach_tail(selection: Selection, folder: FolderReader, catalog: Catalog) -> bool:
    live = catalog.live_settings()
    if not live:
        return False
    if isinstance(selection.end, int) and selection.end < _tail_start(catalog, live):
        return False
    return selection.may_choose(RecordingInfo(catalog.recordings()[live.epoch].id, folder))


def _tail_start(catalog: Catalog, live: LiveSettings) -> int:
    """A log time that the tail comes after. Only the wall clock can be relied on to go forward."""
    cursor = committed_cursor(catalog, live)
    run = catalog.last_node_run()
    now: int = json.loads(catalog.live_progress().watch).get("now", 0)
    if not run or run.first_position > cursor + 1 or abs(now - run.end) > CLOCK_SLACK:
        return -LATEST
    condition = "epoch = ? AND last_position BETWEEN ? AND ? ORDER BY last_position DESC LIMIT 1"
    last_files = catalog.files_where(condition, live.epoch, run.first_position, cursor)
    return min(max([run.start, *(file.end for file in last_files)]), now) - CLOCK_SLACK


def _add_tail(view: FolderView, live: LiveSettings, needed: Needed) -> None:
    catalog = view.scratch.catalog
    files = view.wal_files()
    if has_tail(catalog, live, lambda: list(files.values())):
        _Tail(view, live, needed).read(files)
    if not view.is_running and has_spool(view.root, live):
        view.left.append(Unfinished(live.epoch, recovery_needed(view.root)))


class _Tail:
    """A node's tables, tags and counts, taken up from a view's catalog."""

    def __init__(self, view: FolderView, settings: LiveSettings, needed: Needed) -> None:
        folder = view.scratch
        pipeline = Pipeline.restore(settings.pipeline)
        progress = folder.catalog.live_progress()
        state = json.loads(progress.watch)
        search = FactSearch(Definitions(), state)
        # The node's parts are given an empty WAL, so that they have no way to change the real one.
        wal = Wal(folder.root / "wal", pipeline.options.wal, Room(folder.root), LATEST)
        logs = Logs(wal, Spool(wal, settings.epoch), TopicCounts(progress.topics))
        entry = folder.catalog.recordings()[settings.epoch]
        self._view = view
        self._settings = settings
        self._needed = needed
        self._cursor = progress.cursor
        self._topics = logs.topics
        self._recording = LiveRecording(folder, wal, entry, settings.machine, None)
        self._live = LivePipeline(
            pipeline, folder, wal, self._recording, self._cursor, search.facts
        )
        self._committed = {own.plan.name: own.checkpoint.cursor for own in self._live.tables}
        self._feed = WalFeed(pipeline, folder, logs, state, search, lambda _: None)
        automatic = None
        if pipeline.is_automatic:
            automatic = AutoDatasets(view.root, folder.schemas, logging.DEBUG)
        self._new_topics = NewTopics(self._live, automatic)
        self._surveyor = Surveyor(Definitions())

    def read(self, files: Mapping[Path, WalFile]) -> None:
        """Feed it the WAL's files, which are by their own paths, and commit all that gives."""
        paths = {file.path: path for path, file in files.items()}

        def report(problem: Problem) -> None:
            self._recording.add_problem(replace(problem, path=paths.get(problem.path or Path())))

        after = min(self._cursor, self._live.tables.cursor())
        for hole in holes_in([*files.values()], after):
            report(hole)
        for batch in WalReader(report).batches([*files.values()], after, LIVE_BATCH_BYTES):
            until = end_of_frame(int(batch.position[-1]))
            self._meet(batch.after(self._cursor))
            self._cursor = max(self._cursor, until)
            self._live.tables.feed(batch.on(self._is_fed), after, until)
            self._survey(batch)
            after = until
        self._live.tables.move_cursors(after, self._cursor)
        self._commit()

    def _meet(self, unread: MessageBatch) -> None:
        if len(unread):
            self._new_topics.add_datasets(unread.on(self._needed.takes_channel), self._cursor)
            self._recording.note_messages(unread)
            self._feed.feed(unread)
            count_stored(self._topics, unread)

    def _is_fed(self, channel: Channel) -> bool:
        return any(
            self._needed.takes_table(plan.name, plan.match.topic, has_fix(plan.columns))
            for plan in self._live.tables.plans_for(channel)
        )

    def _survey(self, batch: MessageBatch) -> None:
        """The recording's timeline depends on every topic, whichever are asked about."""
        is_automatic = self._live.pipeline.is_automatic
        kept = batch.on(
            lambda channel: (
                self._live.tables.wants(channel) or (is_automatic and not channel.origin)
            )
        )
        if len(kept):
            self._recording.widen(int(kept.log_time.min()), int(kept.log_time.max()))
        undecoded = kept.on(lambda channel: not self._is_fed(channel))
        in_files_until = np.full(len(undecoded.channels), START)
        for index in undecoded.counts():
            plans = self._live.tables.plans_for(undecoded.channels[index])
            cursors = (self._committed.get(plan.name, START) for plan in plans)
            in_files_until[index] = max(cursors, default=START)
        if len(new := undecoded.keep(undecoded.position > in_files_until[undecoded.channel])):
            self._surveyor.add(new)

    def _commit(self) -> None:
        tables = self._live.tables
        self._feed.watch.advance(self._feed.now)
        watch = json.dumps(self._feed.save(self._recording.id))
        progress = LiveProgress(self._cursor, self._topics.snapshot(), watch)
        self._view.scratch.add(Changes(live_progress=progress))
        self._view.commit(list(tables.checkpoints(tables).values()))
        self._view.undecoded_times[self._settings.epoch] = self._surveyor.survey
        for table in tables:
            plan = table.plan
            if table.error and self._needed.takes_table(plan.name, plan.match.topic):
                what = f"the newest rows of {plan.name}"
                self._view.note_lack(self._settings.epoch, what, table.error)
