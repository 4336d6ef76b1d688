"""A bag's first messages on each channel, which show whether a definition fits them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection
from functools import cache
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import Needs, Wanted
from thadam_ros.messages.libraries import DISTROS, Standard
from thadam_ros.messages.schemas import type_of
from thadam_ros.model.batch import START, Channel, MessageBatch

_KEPT = 20
_KEPT_BYTES = 256 * 1024
_KEPT_OF_ONE_SIZE = 3
_SEEN = 2000
"""Arrays are often empty at first, and only a message that has elements can show their type."""
_BATCH_BYTES = 2**20


class _Sample:
    """A few of each size, from a channel's first `wanted` messages."""

    def __init__(self, wanted: int) -> None:
        self.payloads: list[bytes] = []
        self._wanted = wanted
        self._sizes = Counter[int]()

    @property
    def needs_more(self) -> bool:
        has_room = len(self.payloads) < _KEPT and sum(map(len, self.payloads)) < _KEPT_BYTES
        return has_room and self._wanted > 0

    def add(self, batch: MessageBatch) -> None:
        for row, size in enumerate(batch.size[: self._wanted].tolist()):
            if self._sizes[size] < _KEPT_OF_ONE_SIZE and self.needs_more:
                self._sizes[size] += 1
                self.payloads.append(batch.payload(row))
        self._wanted -= min(len(batch), self._wanted)


class FirstMessages:
    """Reads as far as it must, and on the way keeps those of the channels that are `likely`.

    Any thread may ask. What it finds wrong with the bag is left for the bag's readers to report.
    """

    def __init__(self, bag: Bag, likely: Wanted) -> None:
        self._bag = bag
        self._likely = likely
        self._lock = threading.Lock()
        self._sample = cache(self._new_sample)
        self._cursor = START

    @property
    def path(self) -> Path:
        """The bag's."""
        return self._bag.files.path

    @property
    def epoch(self) -> str:
        """The bag's."""
        return self._bag.id.epoch.hex()

    @property
    def channels(self) -> Collection[Channel]:
        """Those of the bag that have messages."""
        return self._bag.contents.counts.keys()

    def first_messages(self, channel: Channel) -> MessageBatch:
        """The same ones, whatever has been asked before."""
        with self._lock:
            if self._sample(channel).needs_more and self._likely(channel):
                self._cursor = self._read(channel, self._likely, self._cursor)
            elif self._sample(channel).needs_more:
                self._read(channel, channel.__eq__, START)
            payloads = self._sample(channel).payloads
        zeros = [0] * len(payloads)
        return MessageBatch.of([channel], zeros, payloads, zeros, zeros)

    def _new_sample(self, channel: Channel) -> _Sample:
        """A standard type has few versions, which any message tells apart."""
        is_known = channel.schema or Standard(DISTROS[-1]).find(type_of(channel)) is not None
        return _Sample(min(self._bag.contents.counts[channel], _KEPT if is_known else _SEEN))

    def _read(self, channel: Channel, kept: Wanted, after: int) -> int:
        """Read until `channel` has its sample, and return the position that was reached."""
        waiting = {own for own in self.channels if kept(own) and self._sample(own).needs_more}
        with Bag(self._bag.files, self._bag.reader) as bag:
            for batch in bag.batches(after, Needs(waiting.__contains__), _BATCH_BYTES):
                after = int(batch.position[-1])
                for own in waiting & {batch.channels[index] for index in batch.counts()}:
                    self._sample(own).add(batch.on(own.__eq__))
                    if not self._sample(own).needs_more:
                        waiting.remove(own)
                if channel not in waiting:
                    break
        return after
