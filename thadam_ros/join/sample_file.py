"""A series that waits on disk in order of time, and is looked into without being loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from thadam_ros.model.arrays import Array, Ints
from thadam_ros.model.times import LATEST

_BLOCK = 2**16


class SampleFile:
    """Times, and a record for each. Append them, call `finish`, and then `open` it to look."""

    def __init__(self, path: Path, record: np.dtype[Any]) -> None:
        self.count = 0
        self._paths = path.with_suffix(".times"), path.with_suffix(".records")
        self._record = record
        self._last = -LATEST
        self._is_rising = True

    def append(self, times: Ints, records: Array) -> None:
        """Add samples, in any order."""
        self._is_rising &= bool(times[0] > self._last and (times[1:] > times[:-1]).all())
        self._last = int(times[-1])
        self.count += len(times)
        for path, values in zip(self._paths, (times, records), strict=True):
            with path.open("ab") as stream:
                stream.write(np.ascontiguousarray(values).tobytes())

    def open(self) -> tuple[Ints, Array]:
        """Its times and records, mapped. Pages take memory only until the arrays are dropped."""
        times, records = self._paths
        return np.asarray(np.memmap(times, np.int64, "r")), np.asarray(
            np.memmap(records, self._record, "r")
        )

    def part(self, start: int, count: int) -> tuple[Ints, Array]:
        """Some consecutive samples."""
        count = min(count, self.count - start)
        times, records = (
            np.fromfile(path, kind, count, offset=start * kind.itemsize)
            for path, kind in zip(self._paths, (np.dtype(np.int64), self._record), strict=True)
        )
        return times, records

    def blocks(self) -> Iterator[tuple[Ints, Array]]:
        """All of it, a part at a time."""
        return (self.part(start, _BLOCK) for start in range(0, self.count, _BLOCK))

    def retime(self, time_of: Callable[[Array], Ints]) -> None:
        """Give each sample another time, from its record."""
        draft = self._paths[0].with_suffix(".draft")
        with draft.open("wb") as stream:
            stream.writelines(time_of(records).tobytes() for _, records in self.blocks())
        draft.replace(self._paths[0])
        self._is_rising = False

    def finish(self) -> None:
        """Put it in order. Of samples with one time, the last that was appended stays."""
        if self._is_rising:
            return
        times = self.open()[0]
        order = np.argsort(times, kind="stable")
        is_last = np.ones(len(order), bool)
        for start in range(0, len(order) - 1, _BLOCK):
            block = times[order[start : start + _BLOCK + 1]]
            is_last[start : start + len(block) - 1] = block[:-1] != block[1:]
        ordered = SampleFile(
            self._paths[0].with_name(f"{self._paths[0].stem}-ordered"), self._record
        )
        for start in range(0, len(order), _BLOCK):
            rows = order[start : start + _BLOCK][is_last[start : start + _BLOCK]]
            if len(rows):
                ordered.append(*(values[rows] for values in self.open()))
        for old, new in zip(self._paths, ordered._paths, strict=True):
            new.replace(old)
        self.count = ordered.count
        self._is_rising = True
