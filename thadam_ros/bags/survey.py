"""Surveying the times of all of a bag's messages, on the way past them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cache

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import BATCH_BYTES, EVERYTHING, Needs, Part, Wanted
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.types import TF_MESSAGE, MessageType, is_bulky
from thadam_ros.messages.view import HEADER_STAMP
from thadam_ros.model.arrays import Ints, Mask, gather
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.timing.survey import Survey
from thadam_ros.timing.timeline import Timeline

_ENCAPSULATION = 4
_STAMP_BYTES = 8
_CLOCK_TYPE = "rosgraph_msgs/msg/Clock"


class Surveyor:
    """Adds raw messages to `survey`. With no `definitions` it takes only their log times."""

    def __init__(self, definitions: Definitions | None) -> None:
        self.survey = Survey()
        self._definitions = definitions
        self._stamp_place = cache(self._find_stamp)

    def add(self, batch: MessageBatch, needs: Needs = EVERYTHING) -> None:
        """Take in messages, of which at least what is needed has been read."""
        topics = {channel.topic: number for number, channel in enumerate(batch.channels)}
        numbers = np.array([topics[channel.topic] for channel in batch.channels], np.uint16)
        places = [needs.part(c) is not Part.TIME and self._stamp_place(c) for c in batch.channels]
        stamps = _stamps(batch, np.array([place or 0 for place in places])[batch.channel])
        owners = numbers[batch.channel]
        order = np.argsort(owners, kind="stable")
        counts = np.bincount(owners)
        ends = np.cumsum(counts)
        for number in np.flatnonzero(counts).tolist():
            rows = order[ends[number] - counts[number] : ends[number]]
            own = stamps[rows] if places[number] else None
            topic = batch.channels[number].topic
            self.survey.add(topic, batch.position[rows], batch.log_time[rows], own)

    def _find_stamp(self, channel: Channel) -> int | None:
        """The byte at which a channel's messages have their stamp, if that is always the same."""
        if self._definitions is None or channel.encoding != "cdr":
            return None
        try:
            message = self._definitions.of(channel)
        except UnreadableError:
            return None
        if message.name == _CLOCK_TYPE or _begins_with_header(message):
            return _ENCAPSULATION
        return _ENCAPSULATION + 4 if message.name == TF_MESSAGE else None


class SurveyedBag(Surveyor):
    """A bag that adds all that it reads to `survey`, whatever its reader needs."""

    def __init__(self, bag: Bag, definitions: Definitions | None) -> None:
        super().__init__(definitions)
        self._bag = bag

    @property
    def progress(self) -> float:
        """How much has been read, from 0 to 1."""
        return self._bag.progress

    def batches(
        self, after: int, needs: Needs, batch_bytes: int, until: int
    ) -> Iterator[MessageBatch]:
        """The messages past position `after`, up to `until`, whatever their times."""
        wider = _SurveyNeeds(needs, lambda channel: self._stamp_place(channel) is not None)
        for batch in self._bag.batches(after, wider, batch_bytes, until):
            self.add(batch, wider)
            yield batch

    def read_all(self) -> Survey:
        """Survey it for no other reader."""
        for _ in self.batches(START, Needs(lambda _: False), BATCH_BYTES, LATEST):
            pass
        return self.survey


def timeline_of_bag(bag: Bag) -> Timeline:
    """That which a bag's log times alone give."""
    return Timeline(SurveyedBag(bag, None).read_all())


def message_times(bag: Bag, topics: Collection[str]) -> Iterator[tuple[str, Ints, Ints]]:
    """The positions and the log times of some topics' messages, a topic at a time in each batch."""
    for batch in bag.batches(needs=_SurveyNeeds(Needs(lambda _: False), lambda _: False)):
        for topic in sorted({batch.channels[index].topic for index in batch.counts()} & {*topics}):
            rows = np.array([channel.topic == topic for channel in batch.channels])[batch.channel]
            yield topic, batch.position[rows], batch.log_time[rows]


def is_clock(channel: Channel) -> bool:
    """Whether a channel is a simulator's /clock."""
    return (channel.topic, channel.type_name, channel.encoding) == (CLOCK_TOPIC, _CLOCK_TYPE, "cdr")


def clock_values(ticks: MessageBatch) -> Ints:
    """The times that some messages of /clock show."""
    return _stamps(ticks, np.full(len(ticks), _ENCAPSULATION))


def _begins_with_header(message: MessageType) -> bool:
    for name in HEADER_STAMP:
        first = next(iter(message.members), None)
        if not first or first.name != name or first.length or isinstance(first.type, str):
            return False
        message = first.type
    return True


def _stamps(batch: MessageBatch, places: Ints) -> Ints:
    """The stamp at each message's place, or 0 if it has none."""
    has_stamp = (places > 0) & (batch.size >= places + _STAMP_BYTES)
    if not has_stamp.any():
        return np.zeros(len(batch), np.int64)
    starts = np.where(has_stamp, batch.start, 0)
    halves = gather(batch.data, starts + places * has_stamp, "<u8").view("<i4").reshape(-1, 2)
    if (is_big_endian := batch.data[starts + 1] == 0).any():
        halves[is_big_endian] = halves[is_big_endian].byteswap()
    stamps: Ints = (halves[:, 0].astype(np.int64) * SECOND + halves[:, 1]) * has_stamp
    return stamps


class _SurveyNeeds(Needs):
    """What another reader needs, and the times of all else. No image is read for its stamp."""

    def __init__(self, inner: Needs, has_stamp: Wanted) -> None:
        super().__init__()
        self._inner = inner
        self._has_stamp = has_stamp

    def part(self, channel: Channel) -> Part:
        if self._inner.wanted(channel):
            return self._inner.part(channel)
        is_read = not is_bulky(channel.type_name) and self._has_stamp(channel)
        return Part.HEAD if is_read else Part.TIME

    def ends_suffice(self, partial: MessageBatch) -> Mask:
        if self._inner.wanted(partial.channels[partial.channel[0]]):
            return self._inner.ends_suffice(partial)
        return np.ones(len(partial), bool)
