"""What the catalog says of the live recording and of this node run, as of the next commit."""

from __future__ import annotations

import logging
import time
from dataclasses import replace

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.model.batch import MessageBatch, RecordingId
from thadam_ros.model.counts import TopicCounts
from thadam_ros.model.errors import Problem
from thadam_ros.store.folder import Folder
from thadam_ros.store.records import (
    Changes,
    LiveSettings,
    NodeRun,
    NodeRunState,
    Pause,
    RecordingEntry,
)
from thadam_ros.system.machine import Machine
from thadam_ros.timing.timeline import KnownLeap
from thadam_ros.timing.tracks import JITTER
from thadam_ros.wal.log import Wal
from thadam_ros.wal.received import events_in, is_event

log = logging.getLogger(__name__)

_MAX_PROBLEMS = 100
_MAX_LEAPS = 1000


class LiveRecording:
    """Keeps the title, the problems and the node run up to date. Mere recovery is no node run."""

    def __init__(
        self,
        folder: Folder,
        wal: Wal,
        entry: RecordingEntry,
        machine: Machine | None,
        node_run: NodeRun | None,
    ) -> None:
        self.epoch = entry.epoch
        self.new_problems: list[Problem] = []
        """Those that this process has met."""
        self._folder = folder
        self._wal = wal
        self._entry = entry
        self._machine = machine
        self._node_run = node_run

    @property
    def id(self) -> RecordingId:
        """The name and the epoch that its rows carry."""
        return self._entry.id

    def set_pipeline(self, pipeline: Pipeline) -> None:
        """Record the settings that it goes on under, and name it after the node."""
        self._save(replace(self._entry, title=pipeline.node_id))
        settings = LiveSettings(self.epoch, pipeline.stored(), self._machine)
        self._folder.add(Changes(live_settings=settings))

    def add_problem(self, problem: Problem) -> None:
        """Record for `inspect` and the report that some input is in no table."""
        if problem not in self.new_problems:
            self.new_problems.append(problem)
            entry = self._entry.with_problems([problem])
            self._save(replace(entry, problems=entry.problems[-_MAX_PROBLEMS:]))

    def note_damage(self, problem: Problem) -> None:
        """Record that part of a WAL file cannot be read, and keep the file."""
        if kept := problem.path and self._wal.set_aside(problem.path):
            problem = replace(problem, message=f"{problem.message}; the file is kept as {kept}")
        if problem not in self.new_problems:
            self.add_problem(problem)
            log.error("%s [wal.damaged]", problem)

    def note_messages(self, batch: MessageBatch) -> None:
        """Record which topics are latched, and the leaps of the wall clock, for questions."""
        entry = self._entry
        latched = {own.topic for own in batch.channels if own.is_latched} - entry.latched_topics
        events = events_in(batch)
        leaps = [KnownLeap(at, time, own.leap) for at, time, own in events if own.leap > JITTER]
        if latched or leaps:
            all_leaps = tuple(sorted({*entry.leaps, *leaps}))[-_MAX_LEAPS:]
            self._save(
                replace(entry, latched_topics=entry.latched_topics | latched, leaps=all_leaps)
            )

    def widen(self, start: int, end: int) -> None:
        """Record that it has messages at these log times, whether or not they are in a table."""
        entry = self._entry
        times = [start, end, *(own for own in (entry.start, entry.end) if own is not None)]
        self._save(replace(entry, start=min(times), end=max(times)))

    def note_pause(self, start: int, end: int) -> None:
        """Record a pause, in place of any that began at the same time."""
        if self._node_run:
            self._folder.add(Changes(pauses=[Pause(self._node_run.number, start, end)]))

    def note_node_run(self, state: NodeRunState | None = None) -> None:
        """Record that the node run has lasted until now and, given a `state`, how it has ended."""
        if run := self._node_run:
            self._node_run = replace(run, end=time.time_ns(), state=state or run.state)
            self._folder.add(Changes(node_runs={run.number: self._node_run}))

    def _save(self, entry: RecordingEntry) -> None:
        self._entry = entry
        self._folder.add(Changes(recordings={self.epoch: entry}))


def count_stored(topics: TopicCounts, batch: MessageBatch) -> None:
    """Count messages that have been read back from the WAL for the first time."""
    for index, count in batch.counts().items():
        if not is_event(channel := batch.channels[index]):
            topics[channel.topic].stored += count
