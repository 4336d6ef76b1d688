"""A pipeline's triggers and tags over a bag, for the incidents that the robot would keep.

One pass reads the signals' messages, and only the times of all others. So a camera's bytes are
read only inside the windows, wherever the bag's storage lets a reader pass over them.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import Wanted
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.incidents.bag_log import BagLog, TimesAnd
from thadam_ros.incidents.cutting import key_of, stage_incident
from thadam_ros.incidents.time_range import TimeRange
from thadam_ros.incidents.triggers import EpisodeTurn, Firing, Silences, Window
from thadam_ros.incidents.watch import Watch
from thadam_ros.model.batch import START, MessageBatch
from thadam_ros.model.errors import Problem, ThadamError, UnreadableError, unread
from thadam_ros.store.attachments import TagChange, changes_in, incident_at, read_tags, stage_tags
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.records import (
    FACTS_FILE,
    INCIDENTS,
    TAGS,
    Attachment,
    Changes,
    RecordingEntry,
)
from thadam_ros.store.tree import FileTree
from thadam_ros.system import disk
from thadam_ros.system.disk import NoRoomError
from thadam_ros.wal.received import is_event

log = logging.getLogger(__name__)


class Foreseen(NamedTuple):
    """What the node's `Conditions` would give in a bag, each after the number of its pass.

    A pass ends where the log clock is set back. A change may lack its position.
    """

    firings: Sequence[tuple[int, Firing]] = ()
    turns: Sequence[tuple[int, EpisodeTurn]] = ()
    changes: Sequence[tuple[int, TagChange]] = ()
    problems: Sequence[str] = ()


class _Following:
    """Feeds a watch one reading of a bag."""

    def __init__(
        self, bag: BagLog, pipeline: Pipeline, times: TimeRange, foreseen: Foreseen
    ) -> None:
        self.watch = Watch(pipeline, bag.definitions, {}, bag.facts, is_live=False)
        self._bag = bag
        self._triggers = pipeline.options.triggers
        self._silences = Silences(self._triggers)
        self._times = times
        self._firings = foreseen.firings
        self._turns = foreseen.turns
        self._changes = deque(sorted(foreseen.changes, key=lambda own: (own[0], own[1].log_time)))
        self._pass = 0
        self._end = 0

    def read(self, stop: threading.Event) -> None:
        watch = self.watch
        signals = list(watch.signals.values())
        needs = TimesAnd(lambda c: is_event(c) or any(signal.takes(c) for signal in signals))
        watch.leaps.all = self._bag.leaps_in(0)
        after = START
        for reset, part in self._bag.walk(needs, stop):
            if reset != after:
                after = reset
                self._end_pass()
                watch.set_clock_back(reset, self._end, int(part.log_time[0]))
                self._pass += 1
                self._end = 0
                watch.leaps.all = self._bag.leaps_in(self._pass)
                self._silences = Silences(self._triggers)
            self._end = max(self._end, int(part.log_time.max()))
            self._set_tags(part)
            selected = self._times.select(part)
            watch.feed(selected)
            steady = watch.leaps.steady_times(selected.log_time)
            self._fire(self._silences.feed(replace(selected, log_time=steady)))
        self._end_pass()

    def _set_tags(self, part: MessageBatch) -> None:
        reached = np.maximum.accumulate(part.log_time)
        while self._changes and (self._changes[0][0], self._changes[0][1].log_time) <= (
            self._pass,
            reached[-1],
        ):
            change = self._changes.popleft()[1]
            row = min(int(np.searchsorted(reached, change.log_time)), len(part) - 1)
            self.watch.set_tag(change._replace(position=change.position or int(part.position[row])))

    def _end_pass(self) -> None:
        now = min(self._end, self._times.last_log_time)
        self.watch.advance(now)
        self._fire(self._silences.advance(self.watch.leaps.steady(now)))
        self.watch.fire(sorted(firing for number, firing in self._firings if number == self._pass))
        self.watch.turn(turn for number, turn in self._turns if number == self._pass)
        self.watch.cut_off_episodes(now)
        self.watch.label(self.watch.windows.pending)

    def _fire(self, firings: list[Firing]) -> None:
        self.watch.fire((id, self.watch.leaps.log_time(at)) for id, at in firings)


class BagFeed:
    """Commits one bag's incidents and tags. A second run adds only what is new.

    With `overwrite`, the recording's incidents that no trigger asks for now are deleted.
    """

    def __init__(
        self, pipeline: Pipeline, folder: DataFolder, recording: RecordingEntry, overwrite: bool
    ) -> None:
        self._pipeline = pipeline
        self._folder = folder
        self._recording = recording
        self._overwrite = overwrite
        self._fixed_tags = pipeline.fixed_tags
        self._is_complete = False
        with suppress(ThadamError):  # Whoever needs an incident's facts reports that.
            incident = incident_at(recording.path)
            self._fixed_tags = ((incident and incident.tags) or {}) | pipeline.fixed_tags
            self._is_complete = incident is None or incident.complete

    def label(self) -> None:
        """All that a pipeline needs that has no trigger, and no tag that follows a signal."""
        self._save_tags([])
        self._drop_others(())

    def run(
        self, bag: BagLog, times: TimeRange, foreseen: Foreseen, stop: threading.Event
    ) -> list[Problem]:
        """Follow the bag and cut its incidents. Returns what could not be followed."""
        path = bag.bag.files.path
        try:
            for _ in bag.readings():
                following = _Following(bag, self._pipeline, times, foreseen)
                following.read(stop)
        except UnreadableError as error:
            return [unread(path, f"no trigger or tag is followed: {error}")]
        if stop.is_set():
            return []
        if len(bag.timeline.cuts):
            log.info("%s: the clock goes back, so each run has its own incidents", path)
        watch = following.watch
        _warn_of_unused(bag.bag, watch, Silences(self._pipeline.options.triggers))
        self._save_tags(watch.tag_changes)
        self._cut_all(bag, watch.windows.pending, stop)
        return [unread(path, line) for line in (*watch.problems.values(), *foreseen.problems)]

    def _attachments(self, area: str) -> list[Attachment]:
        own = self._folder.catalog.attachments_of(self._recording.epoch)
        return [attachment for attachment in own if attachment.area == area]

    def _save_tags(self, followed: list[TagChange]) -> None:
        """Give the pipeline's tags their rows, in place of any they had. Others keep theirs."""
        start = self._recording.start or 0
        fixed = [TagChange(*tag, start, START) for tag in self._fixed_tags.items()]
        if not (changes := [*fixed, *followed]):
            return
        folder = self._folder
        old = [file.path for file in self._attachments(TAGS)]
        paths = [folder.root / path for path in old]
        known = changes_in(read_tags(FileTree(), (path for path in paths if path.exists())))
        keys = {change.key for change in changes}
        rows = [change for change in known if change.key not in keys] + changes
        if sorted(rows) != sorted(known):
            stage_tags(folder, self._recording.id, rows)
            folder.add(Changes(deleted_files=old))
            folder.commit()

    def _cut_all(self, bag: BagLog, windows: list[Window], stop: threading.Event) -> None:
        folder = self._folder
        recording = self._recording.id
        known = {incident.key: incident.path for incident in self._attachments(INCIDENTS)}
        in_order = sorted(windows, key=attrgetter("after_position", "start"))
        wanted = {key_of(window, recording): window for window in in_order}
        for key, window in wanted.items():
            if stop.is_set():
                return
            window.is_whole &= self._is_complete
            window.tags = self._fixed_tags | (window.tags or {})
            if key in known and (folder.root / known[key]).exists():
                _relabel(folder.root / known[key], window)
                continue
            if key in known:
                folder.commit_apart(Changes(deleted_files=[known[key]]))
            if disk.free_bytes(folder.root) < self._pipeline.options.pipeline.min_free_disk:
                raise NoRoomError(f"{folder.root} has no room for an incident [disk.low]")
            incident = stage_incident(folder, recording, window, bag.selection, [bag])
            folder.commit()
            log.info("kept the incident %s", folder.root / incident.path)
        self._drop_others(wanted)

    def _drop_others(self, keys: Collection[str]) -> None:
        others = [own.path for own in self._attachments(INCIDENTS) if own.key not in keys]
        if others and self._overwrite:
            self._folder.commit_apart(Changes(deleted_files=others))
        elif others:
            log.info("%d incidents are from other triggers; --overwrite deletes them", len(others))


def _relabel(bag: Path, window: Window) -> None:
    """Give an incident that an earlier run has cut the tags that it would get now."""
    with suppress(ThadamError):
        if (facts := incident_at(bag)) and (facts.tags or {}) != window.tags:
            disk.replace_file(bag / FACTS_FILE, replace(facts, tags=window.tags).encode())


def _warn_of_unused(bag: Bag, watch: Watch, silences: Silences) -> None:
    """Name the triggers and tags that the bag gave nothing to go by."""
    readers: dict[str, Wanted] = {name: signal.takes for name, signal in watch.signals.items()}
    readers |= {f"the trigger {test.trigger}": test.takes for test in silences.tests}
    for name, takes in readers.items():
        if not any(map(takes, bag.contents.counts)):
            log.warning("%s has no messages for %s", bag.files.path, name)
    for name, signal in watch.signals.items():
        if why := signal.unmatched():
            log.warning("%s: %s never had a sample: %s", bag.files.path, name, why)
