"""Recognising a message that two subscriptions to one topic have both delivered."""

from __future__ import annotations

from array import array
from collections import deque
from itertools import repeat
from operator import add, lshift

from xxhash import xxh3_64_intdigest

from thadam_ros.ros.take import Taken, TakenColumns

_REMEMBERED = 10_000
"""Twice the deepest queue, which is as far as one subscription can lag another."""
_SEQUENCE_SHIFT = 40


class Repeats:
    """Drops the messages of one topic that have been delivered before.

    It remembers from the start, as a latched subscription added later replays the past.
    """

    def __init__(self) -> None:
        self._recent: deque[array[int]] = deque()
        self._count = 0
        self._seen: set[int] | None = None

    def start_dropping(self) -> None:
        """Start dropping repeats. Until this is called, there can be none."""
        if self._seen is None:
            self._seen = {key for keys in self._recent for key in keys}

    def without_repeats(self, taken: list[Taken], in_order: bool) -> TakenColumns | None:
        """The messages that are not repeats, in the order received. They are remembered.

        Of two copies among these, the later in the list is kept.
        """
        columns = TakenColumns.of(taken)
        keys = _keys(columns)
        seen = self._seen
        if seen is not None:
            new = {key: item for key, item in zip(keys, taken, strict=True) if key not in seen}
            if not new:
                return None
            keys = list(new)
            kept = list(new.values())
            if not in_order:
                kept.sort(key=lambda item: item[1]["received_timestamp"])
            columns = TakenColumns.of(kept)
            seen.update(keys)
        self._recent.append(array("Q", keys))
        self._count += len(keys)
        while self._count > _REMEMBERED + len(keys):
            oldest = self._recent.popleft()
            self._count -= len(oldest)
            if seen is not None:
                seen.difference_update(oldest)
        return columns


def _keys(taken: TakenColumns) -> list[int]:
    """For each message, a hash of its bytes, when it was sent and its publisher's count."""
    seeds = map(add, taken.sent, map(lshift, taken.numbers, repeat(_SEQUENCE_SHIFT)))
    return list(map(xxh3_64_intdigest, taken.payloads, seeds))  # It wraps a seed to 64 bits.
