"""The bytes under a walk: payloads scattered in a buffer, or payloads that share one layout."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.messages.coerce import as_text
from thadam_ros.messages.view import ReadResult
from thadam_ros.model.arrays import Array, Ints, bytes_of, gather, gather_ranges, ranks_of


class PayloadBytes:
    """The buffer that holds a batch, and the byte order of its payloads."""

    copies = 1
    """How many payloads each walked position stands for."""

    def __init__(self, data: Array, order: str, ends_strings: bool = True) -> None:
        self.data = data if len(data) >= 4 else np.resize(data, 4)
        self.order = order
        self.ends_strings = ends_strings
        """Whether a zero follows each string, as in CDR."""
        self._view = self.data.data
        self._unpack = struct.Struct(f"{order}I").unpack_from

    def counts(self, where: Ints) -> Ints:
        """The 32-bit counts at these offsets. Past the buffer's end they are arbitrary."""
        inside = np.minimum(where, len(self.data) - 4)
        return gather(self.data, inside, f"{self.order}u4").astype(np.int64)

    def count(self, where: int) -> int:
        """The 32-bit count at one offset, which must be inside the buffer."""
        return int(self._unpack(self._view, where)[0])

    def spread(self, counts: Ints) -> Ints:
        """Counts found by a walk, for every payload."""
        return counts

    def values(self, start: Ints, counts: Ints | int, dtype: np.dtype[Any]) -> Array:
        """The runs of values at these offsets, end to end."""
        if not isinstance(counts, int):
            same_length = len(counts) > 0 and 0 < counts.min() == counts.max()
            if not same_length:
                bounds, raw = bytes_of(gather_ranges(self.data, start, counts * dtype.itemsize))
                return raw[: bounds[-1]].view(dtype)
            counts = int(counts[0])
        return gather(self.data, start, f"V{counts * dtype.itemsize}").view(dtype)

    def strings(self, start: Ints, counts: Ints) -> ReadResult:
        """The strings at these offsets, each less its terminating zero if it has one."""
        if self.ends_strings:
            counts = counts - ((self.data[start + counts - 1] == 0) & (counts > 0))
        return as_text(gather_ranges(self.data, start, counts))


class SharedLayout(PayloadBytes):
    """Payloads of one size as the rows of a matrix. Only the first is walked.

    If the others have the same counts in the same places, every field is a column of the matrix.
    """

    def __init__(self, source: PayloadBytes, base: Ints, size: int) -> None:
        windows = np.lib.stride_tricks.sliding_window_view(source.data, size)
        self._matrix = windows[base]
        self._count_offsets: list[int] = []
        self.copies = len(base)
        super().__init__(self._matrix[0], source.order, source.ends_strings)

    def counts(self, where: Ints) -> Ints:
        self._count_offsets += where.tolist()
        return super().counts(where)

    def count(self, where: int) -> int:
        self._count_offsets.append(where)
        return super().count(where)

    def is_shared(self) -> bool:
        """Whether the walk would have gone the same way in every payload."""
        places = np.unique(np.array(self._count_offsets, np.int64))
        inside = places[places + 4 <= len(self.data)]
        counts = self._typed(np.dtype("u4"))[:, inside]
        return bool((counts == counts[0]).all())

    def _typed(self, dtype: np.dtype[Any]) -> Array:
        """The value of `dtype` that begins at each byte of the matrix."""
        shape = (self.copies, max(len(self.data) - dtype.itemsize + 1, 0))
        return np.ndarray(shape, dtype, self._matrix.data, strides=(len(self.data), 1))

    def spread(self, counts: Ints) -> Ints:
        return np.tile(counts, self.copies)

    def values(self, start: Ints, counts: Ints | int, dtype: np.dtype[Any]) -> Array:
        width = dtype.itemsize
        lengths = np.broadcast_to(counts, len(start))
        if len(start) == 1:
            return self._typed(dtype)[:, start[0] : start[0] + lengths[0] * width : width].flatten()
        columns = np.repeat(start, lengths) + ranks_of(lengths) * width
        return self._typed(dtype)[:, columns].flatten()

    def strings(self, start: Ints, counts: Ints) -> ReadResult:
        # Frame and joint names seldom change, and then are decoded once.
        runs = (self._matrix[:, at : at + count] for at, count in zip(start, counts, strict=True))
        if all(run.tobytes() == run[0].tobytes() * self.copies for run in runs):
            once = super().strings(start, counts)
            faults = None if once.faults is None else np.tile(once.faults, self.copies)
            return ReadResult(_repeated(once.values, self.copies), faults)
        everywhere = (np.arange(self.copies)[:, None] * len(self.data) + start).ravel()
        all_payloads = PayloadBytes(self._matrix.ravel(), self.order, self.ends_strings)
        return all_payloads.strings(everywhere, self.spread(counts))


def _repeated(strings: pa.Array, copies: int) -> pa.Array:
    """The whole of `strings`, `copies` times over."""
    bounds, raw = bytes_of(strings)
    offsets = np.zeros(len(strings) * copies + 1, np.int32)
    np.cumsum(np.tile(np.diff(bounds), copies), out=offsets[1:])
    data = raw[bounds[0] : bounds[-1]].tobytes() * copies
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
