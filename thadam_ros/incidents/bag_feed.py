"""A pipeline's triggers and tags over a bag, for the incidents that the robot would keep.

One pass reads the signals' messages, and only the times of all others. So a camera's bytes are
read only inside the windows, wherever the bag's storage lets a reader pass over them.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import Needs, Part, Wanted
from thadam_ros.bags.survey import SurveyedBag
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.topics import TopicSelection
from thadam_ros.incidents.cutting import key_of, stage_incident
from thadam_ros.incidents.time_range import TimeRange
from thadam_ros.incidents.triggers import Firing, Silences, Window
from thadam_ros.incidents.watch import Watch
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.model.arrays import Ints
from thadam_ros.model.batch import START, Channel, Message, MessageBatch
from thadam_ros.model.errors import Problem, UnreadableError, unread
from thadam_ros.model.times import LATEST
from thadam_ros.signals.facts import bag_facts
from thadam_ros.store.attachments import TagChange, changes_in, read_tags, stage_tags
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.records import INCIDENTS, TAGS, Attachment, Changes, RecordingEntry
from thadam_ros.store.tables import FileTree
from thadam_ros.system import disk
from thadam_ros.system.disk import NoRoomError
from thadam_ros.timing.leaps import Leap
from thadam_ros.timing.timeline import Timeline
from thadam_ros.wal.latched import LatchedMessages, is_latched
from thadam_ros.wal.received import Route, is_event

log = logging.getLogger(__name__)

_BATCH_BYTES = 4 * 2**20


class _Stretch(NamedTuple):
    """One batch of a run: the positions that it lies between, and its range of log times."""

    after: int
    last: int
    start: int
    end: int


class _WatchNeeds(Needs):
    """The messages that a watch reads, and the times of the rest."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._signals = list(watch.signals.values())

    def part(self, channel: Channel) -> Part:
        is_read = is_event(channel) or any(signal.takes(channel) for signal in self._signals)
        return Part.WHOLE if is_read else Part.TIME


class BagLog:
    """A bag as a `Log`. It must have been followed, and is then asked for its windows in order."""

    def __init__(self, bag: Bag, definitions: Definitions, selection: TopicSelection) -> None:
        self.bag = bag
        self.selection = selection
        self._definitions = definitions
        self._runs: dict[int, list[_Stretch]] = {}
        """Each run of the bag's clock, by the position that it follows."""
        self._timeline = Timeline.between(None, None)
        self._facts = bag_facts(bag, definitions)
        self._latched = LatchedMessages()
        self._latched_until = START
        self._defined = cache(self._with_definition)

    def follow(self, pipeline: Pipeline, times: TimeRange, stop: threading.Event) -> Watch:
        """Feed a watch all of it. If its clock turns out to have been set, that is done again."""
        surveyed = SurveyedBag(self.bag, None)
        watch = self._feed(pipeline, times, stop, surveyed.batches)
        self._timeline = Timeline(surveyed.survey)
        if self._timeline.is_shuffled:
            raise UnreadableError(
                "its log times go back all the time; sort it with ros2 bag convert"
            )
        if not (len(self._timeline.cuts) or self._timeline.leaps):
            return watch
        if len(self._timeline.cuts):
            path = self.bag.files.path
            log.info("%s: the clock goes back, so each run has its own incidents", path)
        return self._feed(pipeline, times, stop, self.bag.batches)

    def _feed(
        self,
        pipeline: Pipeline,
        times: TimeRange,
        stop: threading.Event,
        read: Callable[[int, Needs, int, int], Iterator[MessageBatch]],
    ) -> Watch:
        watch = Watch(pipeline, self._definitions, {}, self._facts)
        silences = Silences(pipeline.options.triggers)
        run: list[_Stretch] = []
        self._runs = {START: run}

        def end_run() -> int:
            end = max((stretch.end for stretch in run), default=0)
            now = min(end, times.last_log_time)
            watch.advance(now)
            fire(silences.advance(watch.leaps.steady(now)))
            return end

        def fire(firings: list[Firing]) -> None:
            watch.fire((id, watch.leaps.log_time(at)) for id, at in firings)

        after = START
        watch.leaps.all = self._leaps_in(0)
        for whole in read(START, _WatchNeeds(watch), _BATCH_BYTES, LATEST):
            if stop.is_set():
                return watch
            for reset, part in _cut_at(self._timeline.cuts, whole):
                if reset not in self._runs:
                    watch.set_clock_back(reset, end_run(), int(part.log_time[0]))
                    watch.leaps.all = self._leaps_in(len(self._runs))
                    run = self._runs[reset] = []
                    silences = Silences(pipeline.options.triggers)
                last = int(part.position[-1])
                run.append(
                    _Stretch(after, last, int(part.log_time.min()), int(part.log_time.max()))
                )
                after = last
                selected = times.select(part)
                watch.feed(selected)
                steady = watch.leaps.steady_times(selected.log_time)
                fire(silences.feed(replace(selected, log_time=steady)))
        end_run()
        return watch

    def _leaps_in(self, number: int) -> list[Leap]:
        """The node's own bags have their leaps as events, which the watch reads itself."""
        leaps = list(self._timeline.leaps_of_pass(number))
        return [] if leaps and any(map(is_event, self.bag.contents.counts)) else leaps

    def route(self, channel: Channel) -> Route | None:
        return self.selection.route(channel.topic, channel.type_name)

    def latched(self, window: Window) -> list[Message]:
        after, stretches = self._stretches_from(window)
        needs = Needs(cache(lambda channel: is_latched(channel) and bool(self.route(channel))))
        for batch in self._read(self._latched_until, after, needs):
            self._latched.add(batch)
        self._latched_until = after
        latched = LatchedMessages(self._latched.messages())
        # A bag need not be stored in the order of its times.
        last = max((own.last for own in stretches if own.start < window.start), default=after)
        for batch in self._read(after, last, Needs(needs.wanted, end=window.start)):
            latched.add(batch.keep(window.follows(batch)))
        return latched.messages()

    def batches(self, window: Window, wanted: Wanted) -> Iterator[MessageBatch]:
        after, stretches = self._stretches_from(window)
        last = max((own.last for own in stretches if own.start <= window.end), default=after)
        return self._read(after, last, Needs(wanted, window.start, window.end))

    def has_all(self, window: Window) -> bool:
        run = self._runs[window.after_position]
        start = min(own.start for own in run)
        is_inside = start <= window.start and window.end <= max(own.end for own in run)
        return is_inside and self._timeline.are_cuts_clean and not self.bag.problems

    def _stretches_from(self, window: Window) -> tuple[int, list[_Stretch]]:
        """The position up to which all is before the window, and the rest of the window's run."""
        run = self._runs[window.after_position]
        after = next((own for own in run if own.end >= window.start), run[-1]).after
        return after, [own for own in run if own.after >= after]

    def _read(self, after: int, last: int, needs: Needs) -> Iterator[MessageBatch]:
        for batch in self.bag.batches(after, needs, _BATCH_BYTES, last) if last > after else ():
            yield replace(batch.on(needs.wanted), channels=list(map(self._defined, batch.channels)))

    def _with_definition(self, channel: Channel) -> Channel:
        """Gives a channel the definition that its bag lacks, so that the incident stands alone."""
        with suppress(UnreadableError):
            if channel.encoding == "cdr" and not channel.schema:
                schema = render_bundle(self._definitions.of(channel)).encode()
                return replace(channel, schema_encoding="ros2msg", schema=schema)
        return channel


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

    def label(self) -> None:
        """All that a pipeline needs that has no trigger, and no tag that follows a signal."""
        self._save_tags([])
        self._drop_others(())

    def run(self, bag: BagLog, times: TimeRange, stop: threading.Event) -> list[Problem]:
        """Follow the bag and cut its incidents. Returns what could not be followed."""
        path = bag.bag.files.path
        try:
            watch = bag.follow(self._pipeline, times, stop)
        except UnreadableError as error:
            return [unread(path, f"no trigger or tag is followed: {error}")]
        if stop.is_set():
            return []
        _warn_of_unused(bag.bag, watch, Silences(self._pipeline.options.triggers))
        self._save_tags(watch.tag_changes)
        self._cut_all(bag, watch.windows.pending, stop)
        return [unread(path, line) for line in watch.problems.values()]

    def _attachments(self, area: str) -> list[Attachment]:
        own = self._folder.catalog.attachments_of(self._recording.epoch)
        return [attachment for attachment in own if attachment.area == area]

    def _save_tags(self, followed: list[TagChange]) -> None:
        """Give the pipeline's tags their rows, in place of any they had. Others keep theirs."""
        start = self._recording.start or 0
        fixed = [TagChange(*tag, start, START) for tag in self._pipeline.fixed_tags.items()]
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
            if key in known and (folder.root / known[key]).exists():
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


def _cut_at(resets: Ints, batch: MessageBatch) -> Iterator[tuple[int, MessageBatch]]:
    """The parts of a batch between resets, each after the position that its run follows."""
    runs = np.searchsorted(resets, batch.position)
    for run in np.unique(runs).tolist():
        yield int(resets[run - 1]) if run else START, batch.keep(runs == run)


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
