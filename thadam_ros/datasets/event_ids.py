"""Event IDs, and dropping messages whose ID was seen a short while ago.

An ID is xxh3_128 of a message's place or of its key. These encodings never change.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from thadam_ros.datasets.options import Dedup
from thadam_ros.model.arrays import Array, Ints, Mask, to_numpy
from thadam_ros.timing.runs import goes_back

ID = np.dtype("V16")
_ID_WORDS = ID.itemsize // 8
BYTES_PER_KEY = 180
"""A key's true cost in memory, with the set at its emptiest, just after it has grown."""
_TIME_BYTES = 8


def place_ids(epoch: bytes, positions: Ints) -> Array:
    """Hash the epoch and then the position, as 8 little-endian bytes."""
    return derived_ids(np.frombuffer(epoch, ID), positions)


def derived_ids(prefix: Array, *numbers: Ints | int) -> Array:
    """Hash 16 bytes and then each number, as 8 little-endian bytes."""
    count = len(np.atleast_1d(numbers[0]))
    keys = np.empty((count, _ID_WORDS + len(numbers)), "<i8")
    keys[:, :_ID_WORDS] = np.ascontiguousarray(prefix).view("<i8").reshape(-1, _ID_WORDS)
    for column, values in enumerate(numbers, _ID_WORDS):
        keys[:, column] = values
    return _hash(keys.view(f"V{8 * keys.shape[1]}").ravel().tolist())


def key_ids(values: Sequence[pa.Array]) -> Array:
    """Hash `length:bytes` for each value in turn, so that no two keys share an encoding."""
    parts = []
    for array in map(_key_bytes, values):
        lengths = pc.binary_length(array).cast(pa.string()).view(pa.binary())
        parts += [lengths, b":", array]
    keys = pc.binary_join_element_wise(*parts, b"").fill_null(b"")
    return _hash(keys.to_pylist())


def _key_bytes(array: pa.Array) -> pa.Array:
    """The bytes that stand for each value of a key. Widening its type does not change them."""
    if pa.types.is_floating(array.type):
        # Adding zero makes -0.0 into 0.0, and every NaN is given the same bits.
        numbers = to_numpy(array).astype("<f8") + 0.0
        return fixed_binary(np.where(np.isnan(numbers), np.nan, numbers)).cast(pa.binary())
    if pa.types.is_timestamp(array.type):
        array = array.view(pa.int64())
    if array.type == pa.binary():
        return array
    return array.cast(pa.string()).view(pa.binary())


def _hash(keys: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(map(xxh3_128_digest, keys)), ID)


def fixed_binary(values: Array) -> pa.Array:
    """The bytes of each value, as an Arrow array of fixed-size binary."""
    buffer = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(pa.binary(values.itemsize), len(values), [None, buffer])


def ids_of(column: pa.Array) -> Array:
    """The IDs in an `_event_id` column, uncopied."""
    data = column.buffers()[1]
    return np.frombuffer(data or b"", ID, len(column), ID.itemsize * column.offset)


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
            elif goes_back(now, time):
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
