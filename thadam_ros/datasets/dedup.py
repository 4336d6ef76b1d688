"""Dropping messages whose event ID was seen a short while ago."""

from __future__ import annotations

from collections import deque

import numpy as np

from thadam_ros.datasets.event_ids import ID
from thadam_ros.datasets.options import Dedup
from thadam_ros.model.arrays import Array, Ints, Mask
from thadam_ros.model.times import CLOCK_JUMP

BYTES_PER_KEY = 180
"""A key's true cost in memory, with the set at its emptiest, just after it has grown."""
_TIME_BYTES = 8


class Deduplicator:
    """Remembers recent event IDs, within a window of log time and a number of keys."""

    def __init__(self, options: Dedup) -> None:
        self._window = options.window
        self._max_keys = options.max_keys
        self._now = 0
        self._seen: set[bytes] = set()
        self._keys: deque[bytes] = deque()
        self._times: deque[int] = deque()

    def duplicates(self, ids: Array, log_times: Ints, valid: Mask) -> Mask:
        """Which messages are repeats. Of the others, only `valid` ones register their ID."""
        seen = self._seen
        keys = self._keys
        times = self._times
        now = self._now
        repeats = np.zeros(len(ids), bool)
        messages = zip(ids.tolist(), log_times.tolist(), valid.tolist(), strict=True)
        for row, (key, time, is_valid) in enumerate(messages):
            if time > now:
                now = time
                while times and now - times[0] > self._window:
                    times.popleft()
                    seen.remove(keys.popleft())
            elif now - time > CLOCK_JUMP:
                now = time
                seen.clear()
                keys.clear()
                times.clear()
            if key in seen:
                repeats[row] = True
            elif is_valid:
                seen.add(key)
                keys.append(key)
                times.append(now)
                if len(keys) > self._max_keys:
                    times.popleft()
                    seen.remove(keys.popleft())
        self._now = now
        return repeats

    def save(self) -> bytes:
        """The state as bytes, for `load`.

        They are the greatest time and each key's time as little-endian int64, then the keys.
        """
        return np.array([self._now, *self._times], "<i8").tobytes() + b"".join(self._keys)

    def load(self, state: bytes) -> None:
        """Take up the state that `save` gave."""
        count = (len(state) - _TIME_BYTES) // (_TIME_BYTES + ID.itemsize)
        self._now, *times = np.frombuffer(state, "<i8", count + 1).tolist()
        self._times = deque(times)
        keys_start = _TIME_BYTES * (count + 1)
        self._keys = deque(np.frombuffer(state[keys_start:], ID).tolist())
        self._seen = set(self._keys)
