"""Knowing a split again by its first messages, however it has been stored since."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import xxhash

from thadam_ros.bags.bag import Bag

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
            topic = batch.channels[batch.channel[row]].topic
            label = f"{topic} {batch.log_time[row]} ".encode()
            hashes.append(xxhash.xxh3_64_hexdigest(label + batch.payload(row)))
            size += int(batch.size[row])
            if len(hashes) == _MESSAGES or size >= _MAX_BYTES:
                return "".join(hashes)
    return "".join(hashes)


def hashes_of(opening: str) -> Sequence[str]:
    """An opening's hash of each message."""
    return [opening[at : at + _HASH_DIGITS] for at in range(0, len(opening), _HASH_DIGITS)]


def begin_alike(first: str, second: str) -> bool:
    """Whether two splits begin with the same messages, as far as the shorter goes."""
    shorter, longer = sorted((first, second), key=len)
    return bool(shorter) and set(hashes_of(shorter)[:_COMPARED]) <= set(hashes_of(longer))
