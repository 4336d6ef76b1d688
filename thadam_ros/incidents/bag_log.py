"""A bag as a log that windows are cut from, for a trigger's incidents and for `find`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.latched import LatchedMessages, is_carried
from thadam_ros.bags.split import Needs, Part, Wanted
from thadam_ros.bags.survey import SurveyedBag
from thadam_ros.config.sources import LiveConfig
from thadam_ros.config.topics import TopicSelection
from thadam_ros.incidents.triggers import Window
from thadam_ros.messages.codecs import codec_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints
from thadam_ros.model.batch import START, Channel, Message, MessageBatch
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import LATEST
from thadam_ros.signals.facts import bag_facts
from thadam_ros.timing.leaps import Leap
from thadam_ros.timing.timeline import Timeline
from thadam_ros.wal.received import Route, is_event

_BATCH_BYTES = 4 * 2**20


class _Stretch(NamedTuple):
    """One batch of a run: the positions that it lies between, and its range of log times."""

    after: int
    last: int
    start: int
    end: int


class TimesAnd(Needs):
    """The messages that are read, and the times of the rest."""

    def __init__(self, is_read: Wanted) -> None:
        super().__init__()
        self._is_read = is_read

    def part(self, channel: Channel) -> Part:
        return Part.WHOLE if self._is_read(channel) else Part.TIME


class BagLog:
    """`walk` it once for each of its `readings`, and then ask for its windows in order.

    With no `selection`, it has all of its topics.
    """

    def __init__(
        self, bag: Bag, definitions: Definitions, selection: TopicSelection | None
    ) -> None:
        self.bag = bag
        self.selection = selection or TopicSelection(LiveConfig())
        self.definitions = definitions
        self.facts = bag_facts(bag, definitions)
        self.timeline = Timeline.between(None, None)
        self._has_all_topics = selection is None
        self._read_all: Callable[[int, Needs, int, int], Iterator[MessageBatch]] = bag.batches
        self._runs: dict[int, list[_Stretch]] = {}
        """Each run of the bag's clock, by the position that it follows."""
        self._latched = LatchedMessages()
        self._latched_until = START
        self._defined = cache(self._with_definition)

    def readings(self) -> Iterator[None]:
        """One, and another if that shows its clock to have been set. Raises UnreadableError."""
        surveyed = SurveyedBag(self.bag, None)
        self._read_all = surveyed.batches
        yield
        self.timeline = Timeline(surveyed.survey)
        if self.timeline.is_shuffled:
            raise UnreadableError(
                "its log times go back all the time; sort it with ros2 bag convert"
            )
        if len(self.timeline.cuts) or self.timeline.leaps:
            self._read_all = self.bag.batches
            yield

    def walk(self, needs: Needs, stop: threading.Event) -> Iterator[tuple[int, MessageBatch]]:
        """All of it in parts, each after the position that its run follows."""
        self._runs = {START: []}
        after = START
        for whole in self._read_all(START, needs, _BATCH_BYTES, LATEST):
            if stop.is_set():
                return
            for reset, part in _cut_at(self.timeline.cuts, whole):
                last = int(part.position[-1])
                times = int(part.log_time.min()), int(part.log_time.max())
                self._runs.setdefault(reset, []).append(_Stretch(after, last, *times))
                after = last
                yield reset, part

    def leaps_in(self, number: int) -> list[Leap]:
        """Those of a pass. The node's own bags have theirs as events, which a watch reads."""
        leaps = list(self.timeline.leaps_of_pass(number))
        return [] if leaps and any(map(is_event, self.bag.contents.counts)) else leaps

    def route(self, channel: Channel) -> Route | None:
        if self._has_all_topics:
            return Route.WAL
        return self.selection.route(channel.topic, channel.type_name)

    def latched(self, window: Window) -> list[Message]:
        after, stretches = self._stretches_from(window)
        needs = Needs(cache(lambda channel: is_carried(channel) and bool(self.route(channel))))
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
        return is_inside and self.timeline.are_cuts_clean and not self.bag.problems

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
        return codec_for(channel).with_definition(channel, self.definitions)


def _cut_at(resets: Ints, batch: MessageBatch) -> Iterator[tuple[int, MessageBatch]]:
    """The parts of a batch between resets, each after the position that its run follows."""
    runs = np.searchsorted(resets, batch.position)
    for run in np.unique(runs).tolist():
        yield int(resets[run - 1]) if run else START, batch.keep(runs == run)
