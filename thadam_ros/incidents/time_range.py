"""The part of a bag that a `start` and an `end` select."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.latched import LatchedMessages, is_carried
from thadam_ros.bags.split import Needs
from thadam_ros.bags.survey import timeline_of_bag
from thadam_ros.model.arrays import Ints
from thadam_ros.model.batch import START, MessageBatch
from thadam_ros.model.options import Moment
from thadam_ros.model.times import EARLIEST, LATEST
from thadam_ros.timing.moments import stretches_of
from thadam_ros.timing.timeline import Stretches, Timeline, places_in


class TimeRange:
    """It begins with the last latched messages from before its start, as an incident does."""

    def __init__(
        self, bag: Bag | None = None, start: Moment | None = None, end: Moment | None = None
    ) -> None:
        self.is_whole = start is None and end is None
        self.start = EARLIEST
        self.end = LATEST
        """The log times outside which a reader may leave out all but the carried messages."""
        self.carried_until = START
        """The last position of a latched message from before the start."""
        self._timeline = Timeline.between(None, None)
        self._stretches: Stretches = [(EARLIEST, LATEST)]
        self._carried: list[int] = []
        if bag is None or self.is_whole:
            return
        if isinstance(start, str) or isinstance(end, str):
            self._timeline = timeline_of_bag(bag)
        self._stretches = stretches_of(self._timeline, start, end)
        if self._stretches and self._timeline.is_plain:
            self.start, self.end = self._stretches[0]
        if start is not None and self._stretches:
            self._carry(bag)

    @property
    def last_log_time(self) -> int:
        """The log time at which it ends."""
        last = self._stretches[-1][1] if self._stretches else EARLIEST
        return last if last == LATEST else self._timeline.log_time(last)

    def _carry(self, bag: Bag) -> None:
        first = self._stretches[0][0]
        if self._timeline.log_time(first) > (bag.contents.end or 0):
            return
        latched = LatchedMessages()
        needs = Needs(is_carried, end=self.start if self._timeline.is_plain else LATEST)
        for whole in bag.batches(needs=needs) if any(map(is_carried, bag.contents.counts)) else ():
            batch = whole.on(is_carried)
            # It keeps no positions, so they go in the place of sequence numbers.
            latched.add(replace(batch, sequence=batch.position).keep(self._steady(batch) < first))
        self._carried = [message.sequence for message in latched.messages()]
        self.carried_until = max(self._carried, default=START)

    def _steady(self, batch: MessageBatch) -> Ints:
        if self._timeline.is_plain:
            return batch.log_time
        times = np.empty_like(batch.log_time)
        for index in batch.counts():
            own = batch.channel == index
            topic = batch.channels[index].topic
            times[own] = self._timeline.steady(topic, batch.position[own], batch.log_time[own])
        return times

    def select(self, batch: MessageBatch) -> MessageBatch:
        """The messages that are in it. Those that are carried are logged at its start."""
        if self.is_whole:
            return batch
        is_inside = places_in(self._stretches, self._steady(batch)) >= 0
        if not (is_carried := np.isin(batch.position, self._carried)).any():
            return batch.keep(is_inside)
        start = self._timeline.log_time(self._stretches[0][0])
        moved = replace(batch, log_time=np.where(is_carried, start, batch.log_time))
        return moved.keep(is_inside | is_carried)
