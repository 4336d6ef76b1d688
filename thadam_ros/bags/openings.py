"""Knowing a split again by its first messages, however it has been stored since."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import numpy as np
import xxhash

from thadam_ros.bags.bag import Bag
from thadam_ros.model.batch import MessageBatch

_MESSAGES = 256
_COMPARED = 192
"""Reindexing may reorder messages a little, so the last few of an opening need not match."""
_MAX_BYTES = 16 * 2**20
_BATCH_BYTES = 2**20
_HASH_DIGITS = 16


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


def ends_within(part: Bag, whole: Bag) -> bool:
    """Whether the last messages of each topic in `part` are in `whole` too. It reads both."""
    last: dict[str, tuple[int, str]] = {}
    for batch in part.batches():
        for index in batch.counts():
            row = int(np.flatnonzero(batch.channel == index)[-1])
            last[batch.channels[index].topic] = int(batch.log_time[row]), _hash(batch, row)
    times = [time for time, _ in last.values()]
    missing = {digest for _, digest in last.values()}
    for batch in whole.batches():
        rows = np.flatnonzero(np.isin(batch.log_time, times)).tolist()
        missing -= {_hash(batch, row) for row in rows}
        if not missing:
            break
    return not missing


def hashes_of(opening: str) -> Sequence[str]:
    """An opening's hash of each message."""
    return [opening[at : at + _HASH_DIGITS] for at in range(0, len(opening), _HASH_DIGITS)]


def begin_alike(first: str, second: str) -> bool:
    """Whether two splits begin with the same messages, as far as the shorter goes."""
    shorter, longer = sorted((first, second), key=len)
    return bool(shorter) and set(hashes_of(shorter)[:_COMPARED]) <= set(hashes_of(longer))
