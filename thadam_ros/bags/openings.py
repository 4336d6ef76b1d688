"""Knowing a bag again by its first and its last messages, however it has been stored since."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import islice

import numpy as np
import xxhash

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.needs import Needs
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.times import EARLIEST, SECOND

_MESSAGES = 256
_COMPARED = 192
"""Reindexing may reorder messages a little, so the last few of an opening need not match."""
_MAX_BYTES = 16 * 2**20
_BATCH_BYTES = 2**20
_HASH_DIGITS = 16
NEARBY = SECOND

Closing = Mapping[str, tuple[int, str]]
"""The log time and the hash of some topics' last messages."""


class Lack(IntEnum):
    """What a bag has in place of some message, from the least telling to the most."""

    UNCOVERED = 1
    """Nothing on its topic around that time."""
    MISSING = 2
    """Other messages on its topic, around that time."""
    DIFFERENT = 3
    """Another message on its topic, at that very time."""


def read_opening(bag: Bag) -> str:
    """The hashes of a bag's first messages, end to end."""
    hashes: list[str] = []
    size = 0
    for batch in bag.batches(batch_bytes=_BATCH_BYTES):
        for row in islice(range(len(batch)), _MESSAGES - len(hashes)):
            hashes.append(_hash(batch, row))
            size += int(batch.size[row])
            if len(hashes) == _MESSAGES or size >= _MAX_BYTES:
                return "".join(hashes)
    return "".join(hashes)


def _hash(batch: MessageBatch, row: int) -> str:
    topic = batch.channels[batch.channel[row]].topic
    label = f"{topic} {batch.log_time[row]} ".encode()
    return xxhash.xxh3_64_hexdigest(label + batch.payload(row))


def read_closing(bag: Bag, since: int = EARLIEST) -> Closing:
    """The last message of each topic that has any from this log time on."""
    last = {}
    for batch in bag.batches(needs=Needs(start=since)):
        for index in batch.counts():
            rows = np.flatnonzero((batch.channel == index) & (batch.log_time >= since))
            for row in rows[-1:].tolist():
                last[batch.channels[index].topic] = int(batch.log_time[row]), _hash(batch, row)
    return last


def look_up(closing: Closing, bag: Bag) -> set[Lack]:
    """The ways in which a bag lacks the messages that another closes with."""
    times = [time for time, _ in closing.values()]
    lacks = dict.fromkeys(closing, Lack.UNCOVERED)
    needs = Needs(start=min(times, default=0) - NEARBY, end=max(times, default=0) + NEARBY)
    for batch in bag.batches(needs=needs) if closing else ():
        for index in batch.counts():
            topic = batch.channels[index].topic
            if topic in lacks:
                time, digest = closing[topic]
                own = np.flatnonzero(batch.channel == index)
                distances = np.abs(batch.log_time[own] - time)
                hashes = {_hash(batch, row) for row in own[distances == 0].tolist()}
                if digest in hashes:
                    del lacks[topic]
                elif distances.min() <= NEARBY:
                    lacks[topic] = max(lacks[topic], Lack.DIFFERENT if hashes else Lack.MISSING)
    return set(lacks.values())


def hashes_of(opening: str) -> Sequence[str]:
    """An opening's hash of each message."""
    return [opening[at : at + _HASH_DIGITS] for at in range(0, len(opening), _HASH_DIGITS)]


def begin_alike(first: str, second: str) -> bool:
    """Whether two splits begin with the same messages, as far as the shorter goes."""
    shorter, longer = sorted((first, second), key=len)
    return bool(shorter) and set(hashes_of(shorter)[:_COMPARED]) <= set(hashes_of(longer))
