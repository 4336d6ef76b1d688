"""A pipeline's triggers and tags over a bag, for the incidents that the robot would keep."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.needs import Wanted
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import LiveConfig, LiveTopic
from thadam_ros.config.topics import TopicSelection
from thadam_ros.conversion.jobs import bag_definitions, time_range
from thadam_ros.conversion.sources import SourceBag
from thadam_ros.incidents.cutting import key_of, stage_incident
from thadam_ros.incidents.resets import find_resets
from thadam_ros.incidents.triggers import Silence, Window, silence_of
from thadam_ros.incidents.watch import Watch
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.model.batch import START, Channel, Message, MessageBatch
from thadam_ros.model.errors import UnreadableError, UsageError
from thadam_ros.model.result import Control
from thadam_ros.model.topics import matches
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.records import INCIDENTS, TAGS, Changes, RecordingEntry
from thadam_ros.store.tags import TagChange, changes_in, read_tags, stage_tags
from thadam_ros.system import disk
from thadam_ros.system.disk import NoRoomError
from thadam_ros.wal.events import is_event
from thadam_ros.wal.latched import LatchedMessages, is_latched
from thadam_ros.wal.received import Route

log = logging.getLogger(__name__)

_BATCH_BYTES = 4 * 2**20


class _Stretch(NamedTuple):
    """One batch of a run: the positions that it lies between, and its range of log times."""

    after: int
    last: int
    start: int
    end: int


class _Silences:
    """Fires a watch's `silent_for` triggers."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.topics = {
            id: _of_topic(trigger.when.topic)
            for id, trigger in watch.triggers.items()
            if trigger.when and trigger.when.topic
        }
        """What each of them listens to, by its id."""
        self._tests = self._new_tests()

    def _new_tests(self) -> dict[str, Silence]:
        triggers = self._watch.triggers
        return {id: silence for id in self.topics if (silence := silence_of(triggers[id]))}

    def feed(self, batch: MessageBatch) -> None:
        """Take in the next messages."""
        for id, silence in self._tests.items():
            for time in silence.add(batch.on(self.topics[id]).log_time):
                self._watch.fire(id, time)

    def end(self, now: int) -> None:
        """Learn that the clock's run ends at this time. The next one has heard nothing yet."""
        for id, silence in self._tests.items():
            for time in silence.advance(now):
                self._watch.fire(id, time)
        self._tests = self._new_tests()


class BagWatch:
    """Commits one bag's incidents and tags. A second run adds only what is new."""

    def __init__(
        self, pipeline: Pipeline, folder: DataFolder, source: SourceBag, recording: RecordingEntry
    ) -> None:
        self.problems: list[str] = []
        self._pipeline = pipeline
        self._folder = folder
        self._source = source
        self._recording = recording
        self._runs: dict[int, list[_Stretch]] = {START: []}
        """Each run of the bag's clock, by the position that it follows."""
        self._are_runs_certain = True
        config = source.config
        topics = [LiveTopic(name=name) for name in config.topics or ()] or None
        live = pipeline.sources[source.source].config
        given = live if isinstance(live, LiveConfig) else LiveConfig(with_blobs=True)
        chosen = given.model_copy(update={"topics": topics, "exclude": config.exclude})
        self._selection = TopicSelection(chosen, pipeline, source.source)

    def run(self, overwrite: bool, control: Control) -> None:
        """With `overwrite`, the recording's incidents that no trigger asks for now are deleted."""
        pipeline = self._pipeline
        start = self._recording.start or 0
        fixed = [TagChange(*tag, start, START) for tag in pipeline.fixed_tags.items()]
        if not (pipeline.options.triggers or pipeline.followed_tags):
            self._save_tags(fixed)
            self._drop_others((), overwrite)
            return
        with Bag(self._source.files, self._source.config.reader) as bag:
            definitions = bag_definitions(bag, self._source.config, pipeline.base)
            try:
                watch = self._watch(bag, definitions, control)
            except UnreadableError as error:
                self.problems.append(f"{bag.files.path}: no trigger or tag is followed: {error}")
                return
            if control.stop.is_set():
                return
            self._save_tags([*fixed, *watch.tag_changes])
            self._cut_all(bag, definitions, watch.windows.pending, overwrite, control)
        self.problems += [f"{bag.files.path}: {line}" for line in watch.problems.values()]

    def _watch(self, bag: Bag, definitions: Definitions, control: Control) -> Watch:
        watch = Watch(self._pipeline, definitions, {})
        times = time_range(bag, self._source.config, lambda _: None)
        resets = find_resets(bag, control)
        if resets.positions:
            log.info("%s: the clock goes back, so each run has its own incidents", bag.files.path)
        self._are_runs_certain = resets.is_certain
        silences = _Silences(watch)
        run = self._runs[START]

        def end_run() -> int:
            end = max((stretch.end for stretch in run), default=0)
            until = end if times.end is None else min(end, times.end)
            watch.advance(until)
            silences.end(until)
            return end

        after = START
        for whole in bag.batches(batch_bytes=_BATCH_BYTES):
            if control.stop.is_set():
                return watch
            for reset, part in _cut_at(resets.positions, whole):
                if reset not in self._runs:
                    watch.set_clock_back(reset, end_run(), int(part.log_time[0]))
                    run = self._runs[reset] = []
                last = int(part.position[-1])
                run.append(
                    _Stretch(after, last, int(part.log_time.min()), int(part.log_time.max()))
                )
                after = last
                selected = times.select(part)
                watch.feed(selected)
                silences.feed(selected)
        end_run()
        _warn_of_unused(bag, watch, silences)
        return watch

    def _save_tags(self, changes: list[TagChange]) -> None:
        """Give these keys these rows, in place of any that they had. Other keys keep theirs."""
        if not changes:
            return
        folder = self._folder
        own = folder.catalog.attachments_of(self._recording.epoch)
        old = [file.path for file in own if file.area == TAGS]
        paths = [folder.root / path for path in old]
        known = changes_in(read_tags(path for path in paths if path.exists()))
        keys = {change.key for change in changes}
        rows = [change for change in known if change.key not in keys] + changes
        if sorted(rows) != sorted(known):
            stage_tags(folder, self._recording.id, rows)
            folder.pending.deleted_files += old
            folder.commit()

    def _cut_all(
        self,
        bag: Bag,
        definitions: Definitions,
        windows: list[Window],
        overwrite: bool,
        control: Control,
    ) -> None:
        folder = self._folder
        recording = self._recording.id
        own = folder.catalog.attachments_of(self._recording.epoch)
        known = {incident.key: incident.path for incident in own if incident.area == INCIDENTS}
        in_order = sorted(windows, key=attrgetter("after_position", "start"))
        wanted = {key_of(window, recording): window for window in in_order}
        latched = _LatchedReader(bag)
        for key, window in wanted.items():
            if control.stop.is_set():
                return
            if key in known and (folder.root / known[key]).exists():
                continue
            if key in known:
                folder.commit_apart(Changes(deleted_files=[known[key]]))
            if disk.free_bytes(folder.root) < self._pipeline.options.pipeline.min_free_disk:
                raise NoRoomError(f"{folder.root} has no room for an incident [disk.low]")
            self._cut(bag, definitions, window, latched)
        self._drop_others(wanted, overwrite)

    def _drop_others(self, keys: Collection[str], overwrite: bool) -> None:
        own = self._folder.catalog.attachments_of(self._recording.epoch)
        others = [bag.path for bag in own if bag.area == INCIDENTS and bag.key not in keys]
        if others and overwrite:
            self._folder.commit_apart(Changes(deleted_files=others))
        elif others:
            log.info("%d incidents are from other triggers; --overwrite deletes them", len(others))

    def _cut(
        self, bag: Bag, definitions: Definitions, window: Window, reader: _LatchedReader
    ) -> None:
        @cache
        def is_wanted(channel: Channel) -> bool:
            route = self._selection.route(channel.topic, channel.type_name)
            if route in (None, Route.NOWHERE) or is_event(channel):
                return False
            return self._selection.is_in_incident(window.topics, channel, route or Route.WAL)

        run = self._runs[window.after_position]
        after = next((own for own in run if own.end >= window.start), run[-1]).after
        stretches = [own for own in run if own.after >= after]
        latched = reader.until(after)
        # A bag need not be stored in the order of its times.
        last_early = max((own.last for own in stretches if own.start < window.start), default=after)
        for batch in _batches(bag, after, last_early, is_latched):
            latched.add(batch.keep(batch.log_time < window.start))
        last = max((own.last for own in stretches if own.start <= window.end), default=after)
        messages = (
            message
            for batch in _batches(bag, after, last, is_wanted)
            for message in batch.between(window.start, window.end).messages()
        )
        first = [message for message in latched.messages() if is_wanted(message.channel)]
        start = min(own.start for own in run)
        is_inside = start <= window.start and window.end <= max(own.end for own in run)
        defined = _defining(definitions)
        path, _ = stage_incident(
            self._folder,
            self._recording.id,
            window,
            map(defined, first),
            map(defined, messages),
            lambda: is_inside and self._are_runs_certain and not bag.problems,
        )
        self._folder.commit()
        log.info("kept the incident %s", self._folder.root / path)


class _LatchedReader:
    """Goes through a bag once, for the latched messages before each of its incidents."""

    def __init__(self, bag: Bag) -> None:
        self._bag = bag
        self._cursor = START
        self._latched = LatchedMessages()

    def until(self, position: int) -> LatchedMessages:
        """A copy of the last ones up to this position, which never goes back."""
        for batch in _batches(self._bag, self._cursor, position, is_latched):
            self._latched.add(batch)
        self._cursor = position
        return LatchedMessages(self._latched.messages())


def _cut_at(resets: list[int], batch: MessageBatch) -> Iterator[tuple[int, MessageBatch]]:
    """The parts of a batch between resets, each after the position that its run follows."""
    runs = np.searchsorted(np.array(resets, np.int64), batch.position)
    for run in np.unique(runs).tolist():
        yield resets[run - 1] if run else START, batch.keep(runs == run)


def _warn_of_unused(bag: Bag, watch: Watch, silences: _Silences) -> None:
    """Name the triggers and tags that the bag gave nothing to go by."""
    readers: dict[str, Wanted] = {name: signal.takes for name, signal in watch.signals.items()}
    readers |= {f"the trigger {id}": takes for id, takes in silences.topics.items()}
    for name, takes in readers.items():
        if not any(map(takes, bag.contents.counts)):
            log.warning("%s has no messages for %s", bag.files.path, name)
    for name, signal in watch.signals.items():
        try:
            if signal.bound:
                signal.bound.check_matched()
        except UsageError as error:
            log.warning("%s: %s never had a sample: %s", bag.files.path, name, error)


def _batches(bag: Bag, after: int, last: int, wanted: Wanted) -> Iterator[MessageBatch]:
    """The wanted messages past position `after`, up to `last`."""
    for batch in bag.batches(after, batch_bytes=_BATCH_BYTES) if last > after else ():
        yield batch.keep(batch.position <= last).on(wanted)
        if batch.position[-1] >= last:
            return


def _of_topic(topic: str) -> Wanted:
    return lambda channel: matches(topic, channel.topic)


def _defining(definitions: Definitions) -> Callable[[Message], Message]:
    """Gives a message the definition that its bag lacks, so that the incident stands alone."""

    @cache
    def with_definition(channel: Channel) -> Channel:
        with suppress(UnreadableError):
            if channel.encoding == "cdr" and not channel.schema:
                schema = render_bundle(definitions.of(channel)).encode()
                return replace(channel, schema_encoding="ros2msg", schema=schema)
        return channel

    return lambda message: message._replace(channel=with_definition(message.channel))
