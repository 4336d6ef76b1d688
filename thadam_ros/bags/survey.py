"""Surveying the times of all of a bag's messages, on the way past them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import BATCH_BYTES, EVERYTHING, Needs, Part
from thadam_ros.messages.codecs import codec_for, has_type
from thadam_ros.messages.definitions import Definitions, standard_definitions
from thadam_ros.messages.glimpses import StampReader
from thadam_ros.messages.types import CLOCK, is_bulky
from thadam_ros.model.arrays import Ints, Mask
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import LATEST
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.timing.survey import Survey
from thadam_ros.timing.timeline import Timeline


class Surveyor:
    """Adds raw messages to `survey`. With no `definitions` it takes only their log times."""

    def __init__(self, definitions: Definitions | None) -> None:
        self.survey = Survey()
        self._definitions = definitions
        self._stamp_reader = cache(self._find_stamp_reader)

    def add(self, batch: MessageBatch, needs: Needs = EVERYTHING) -> None:
        """Take in messages, of which at least what is needed has been read."""
        topics = {channel.topic: number for number, channel in enumerate(batch.channels)}
        numbers = np.array([topics[channel.topic] for channel in batch.channels], np.uint16)
        readers = [
            None if needs.part(own) is Part.TIME else self._stamp_reader(own)
            for own in batch.channels
        ]
        stamps = _stamps(batch, readers)
        owners = numbers[batch.channel]
        order = np.argsort(owners, kind="stable")
        counts = np.bincount(owners)
        ends = np.cumsum(counts)
        for number in np.flatnonzero(counts).tolist():
            rows = order[ends[number] - counts[number] : ends[number]]
            own = stamps[rows] if readers[number] else None
            topic = batch.channels[number].topic
            self.survey.add(topic, batch.position[rows], batch.log_time[rows], own)

    def _find_stamp_reader(self, channel: Channel) -> StampReader | None:
        return _stamp_reader(channel, self._definitions) if self._definitions else None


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
        wider = _SurveyNeeds(needs, self._stamp_reader)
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
    for batch in bag.batches(needs=_SurveyNeeds(Needs(lambda _: False), lambda _: None)):
        for topic in sorted({batch.channels[index].topic for index in batch.counts()} & {*topics}):
            rows = np.array([channel.topic == topic for channel in batch.channels])[batch.channel]
            yield topic, batch.position[rows], batch.log_time[rows]


def is_clock(channel: Channel) -> bool:
    """Whether a channel is a simulator's /clock."""
    return channel.topic == CLOCK_TOPIC and has_type(channel, CLOCK)


def clock_values(ticks: MessageBatch) -> Ints:
    """The times that some messages of /clock show."""
    definitions = standard_definitions()
    readers = [_stamp_reader(own, definitions) if is_clock(own) else None for own in ticks.channels]
    return _stamps(ticks, readers)


def _stamp_reader(channel: Channel, definitions: Definitions) -> StampReader | None:
    try:
        return codec_for(channel).stamp_reader(channel, definitions)
    except UnreadableError:
        return None


def _stamps(batch: MessageBatch, readers: Sequence[StampReader | None]) -> Ints:
    """Each message's stamp, or 0 if it has none. `readers` has that of each channel."""
    stamps = np.zeros(len(batch), np.int64)
    for reader in filter(None, set(readers)):
        if (rows := np.array([own == reader for own in readers])[batch.channel]).any():
            stamps[rows] = reader.read(batch.keep(rows))
    return stamps


class _SurveyNeeds(Needs):
    """What another reader needs, and the times of all else. No image is read for its stamp."""

    def __init__(self, inner: Needs, stamp_reader: Callable[[Channel], StampReader | None]) -> None:
        super().__init__()
        self._inner = inner
        self._stamp_reader = stamp_reader

    def part(self, channel: Channel) -> Part:
        if self._inner.wanted(channel):
            return self._inner.part(channel)
        reader = None if is_bulky(channel.type_name) else self._stamp_reader(channel)
        return Part.TIME if reader is None else Part.WHOLE if reader.needs_whole else Part.HEAD

    def ends_suffice(self, partial: MessageBatch) -> Mask:
        if self._inner.wanted(partial.channels[partial.channel[0]]):
            return self._inner.ends_suffice(partial)
        return np.ones(len(partial), bool)
