"""A bag's first messages on each channel, which show whether a definition fits them."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import Needs, Wanted
from thadam_ros.model.batch import START, Channel, MessageBatch

_MESSAGES = 20
_BYTES = 256 * 1024
"""A channel's sample ends with the message that reaches either of these."""
_BATCH_BYTES = 2**20


class FirstMessages:
    """Reads as far as it must, and on the way keeps those of the channels that are `likely`.

    Any thread may ask. What it finds wrong with the bag is left for the bag's readers to report.
    """

    def __init__(self, bag: Bag, likely: Wanted) -> None:
        self._bag = bag
        self._likely = likely
        self._lock = threading.Lock()
        self._payloads: dict[Channel, list[bytes]] = defaultdict(list)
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
            if self._needs_more(channel):
                if self._likely(channel):
                    self._cursor = self._read(channel, self._likely, self._cursor)
                else:
                    self._payloads[channel].clear()
                    self._read(channel, channel.__eq__, START)
            payloads = self._payloads[channel]
        zeros = [0] * len(payloads)
        return MessageBatch.of([channel], zeros, payloads, zeros, zeros)

    def _needs_more(self, channel: Channel) -> bool:
        held = self._payloads[channel]
        most = min(self._bag.contents.counts[channel], _MESSAGES)
        return len(held) < most and sum(map(len, held)) < _BYTES

    def _read(self, channel: Channel, kept: Wanted, after: int) -> int:
        """Read until `channel` has its sample, and return the position that was reached."""
        waiting = {own for own in self._bag.contents.counts if kept(own) and self._needs_more(own)}
        with Bag(self._bag.files, self._bag.reader) as bag:
            for batch in bag.batches(after, Needs(waiting.__contains__), _BATCH_BYTES):
                after = int(batch.position[-1])
                usable = batch.on(waiting.__contains__)
                for index in usable.counts():
                    own = usable.channels[index]
                    for row in np.flatnonzero(usable.channel == index)[:_MESSAGES].tolist():
                        if self._needs_more(own):
                            self._payloads[own].append(usable.payload(row))
                    if not self._needs_more(own):
                        waiting.discard(own)
                if channel not in waiting:
                    break
        return after
