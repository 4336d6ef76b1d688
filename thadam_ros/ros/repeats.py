"""Recognising a message that two subscriptions to one topic have both delivered."""

from __future__ import annotations

from array import array
from collections import deque

from xxhash import xxh3_64_intdigest

from thadam_ros.ros.take import Taken

_REMEMBERED = 10_000
"""Twice the deepest queue, which is as far as one subscription can lag another."""


class Repeats:
    """It remembers from the start, as a latched subscription added later replays the past."""

    def __init__(self) -> None:
        self._recent: deque[array[int]] = deque()
        self._count = 0
        self._seen: set[int] | None = None

    def expect(self) -> None:
        """Start dropping repeats. Until this is called, there can be none."""
        if self._seen is None:
            self._seen = {key for keys in self._recent for key in keys}

    def fresh(self, taken: list[Taken]) -> list[Taken]:
        keys = [
            xxh3_64_intdigest(
                payload,
                info["source_timestamp"] + ((info.get("publication_sequence_number") or 0) << 40)
                & 2**64 - 1,
            )
            for payload, info in taken
        ]
        if (seen := self._seen) is not None:
            new = {key: item for key, item in zip(keys, taken, strict=True) if key not in seen}
            keys, taken = list(new), list(new.values())
            seen.update(keys)
        if keys:
            self._recent.append(array("Q", keys))
            self._count += len(keys)
        while self._count > _REMEMBERED + len(keys):
            self._count -= len(oldest := self._recent.popleft())
            if seen is not None:
                seen.difference_update(oldest)
        return taken
