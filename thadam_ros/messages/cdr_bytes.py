"""The bytes under a walk: payloads scattered in a buffer, or payloads that share one layout."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.messages.coerce import as_text
from thadam_ros.messages.view import Read
from thadam_ros.model.arrays import Array, Ints, bytes_of, gather, gather_ranges, ranks_of


class Bytes:
    """The buffer that holds a batch, and the byte order of its payloads."""

    copies = 1
    """How many payloads each walked position stands for."""

    def __init__(self, data: Array, order: str) -> None:
        self.data = data
        self.order = order
        self._view = data.data
        self._unpack = struct.Struct(f"{order}I").unpack_from

    def counts(self, where: Ints) -> Ints:
        """The 32-bit counts at these offsets. Past the buffer's end they are arbitrary."""
        inside = np.minimum(where, len(self.data) - 4)
        return gather(self.data, inside, f"{self.order}u4").astype(np.int64)

    def count(self, where: int) -> int:
        return int(self._unpack(self._view, where)[0])

    def spread(self, counts: Ints) -> Ints:
        """Counts found by a walk, for every payload."""
        return counts

    def values(self, start: Ints, counts: Ints | int, dtype: np.dtype[Any]) -> Array:
        """The runs of values at these offsets, end to end."""
        if not isinstance(counts, int):
            if not len(counts) or not 0 < counts.min() == counts.max():
                bounds, raw = bytes_of(gather_ranges(self.data, start, counts * dtype.itemsize))
                return raw[: bounds[-1]].view(dtype)
            counts = int(counts[0])
        return gather(self.data, start, f"V{counts * dtype.itemsize}").view(dtype)

    def strings(self, start: Ints, counts: Ints) -> Read:
        terminated = (self.data[start + counts - 1] == 0) & (counts > 0)
        return as_text(gather_ranges(self.data, start, counts - terminated))


class SharedLayout(Bytes):
    """Payloads of one size as the rows of a matrix. Only the first is walked.

    If the others have the same counts in the same places, every field is a column of the matrix.
    """

    def __init__(self, source: Bytes, base: Ints, size: int) -> None:
        windows = np.lib.stride_tricks.sliding_window_view(source.data, size)
        self._matrix = windows[base]
        self._counted: list[int] = []
        self.copies = len(base)
        super().__init__(self._matrix[0], source.order)

    def counts(self, where: Ints) -> Ints:
        self._counted += where.tolist()
        return super().counts(where)

    def count(self, where: int) -> int:
        self._counted.append(where)
        return super().count(where)

    def is_shared(self) -> bool:
        """Whether the walk would have gone the same way in every payload."""
        places = np.unique(np.array(self._counted, np.int64))
        counts = self._typed(np.dtype("u4"))[:, places[places + 4 <= len(self.data)] // 4]
        return bool((counts == counts[0]).all())

    def _typed(self, dtype: np.dtype[Any]) -> Array:
        """CDR aligns each value to its size, so it is an element of the matrix seen this way."""
        shape = (self.copies, len(self.data) // dtype.itemsize)
        return np.ndarray(shape, dtype, self._matrix.data, strides=(len(self.data), dtype.itemsize))

    def spread(self, counts: Ints) -> Ints:
        return np.tile(counts, self.copies)

    def values(self, start: Ints, counts: Ints | int, dtype: np.dtype[Any]) -> Array:
        first, lengths = start // dtype.itemsize, np.broadcast_to(counts, len(start))
        if len(start) == 1:
            return self._typed(dtype)[:, first[0] : first[0] + lengths[0]].flatten()
        return self._typed(dtype)[:, np.repeat(first, lengths) + ranks_of(lengths)].flatten()

    def strings(self, start: Ints, counts: Ints) -> Read:
        """Frame and joint names seldom change, and then are decoded once."""
        runs = (self._matrix[:, at : at + count] for at, count in zip(start, counts, strict=True))
        if all(run.tobytes() == run[0].tobytes() * self.copies for run in runs):
            once = super().strings(start, counts)
            faults = None if once.faults is None else np.tile(once.faults, self.copies)
            return Read(_repeated(once.values, self.copies), faults)
        everywhere = (np.arange(self.copies)[:, None] * len(self.data) + start).ravel()
        return Bytes(self._matrix.ravel(), self.order).strings(everywhere, self.spread(counts))


def _repeated(strings: pa.Array, copies: int) -> pa.Array:
    bounds, raw = bytes_of(strings)
    offsets = np.zeros(len(strings) * copies + 1, np.int32)
    np.cumsum(np.tile(np.diff(bounds), copies), out=offsets[1:])
    data = raw[bounds[0] : bounds[-1]].tobytes() * copies
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
