"""The times of one asset's samples in one run, which wait in a scratch file."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thadam_ros.join.sample_file import SampleFile
from thadam_ros.model.arrays import Array, Ints, Mask
from thadam_ros.model.times import LATEST
from thadam_ros.source.selection import Span
from thadam_ros.timing.offsets import NO_STAMP, Offsets, without_strays
from thadam_ros.timing.timeline import Run, Stretches, intersection

SAMPLE = np.dtype([(name, "i8") for name in ("stamp", "header", "number", "row", "position")])
"""A sample's time on the clock of a join and its header's, or NO_STAMP; and where it is kept."""


class SeriesKey(NamedTuple):
    """Which series it is. `asset` has the values of its identity levels."""

    recording: str
    run: int
    asset: tuple[str, ...] = ()


class Series:
    """If it `is_mended`, a stamp that is missing or stray is told from the sample's log time."""

    def __init__(self, key: SeriesKey, span: Span, path: Path, is_mended: bool) -> None:
        self.key = key
        self.span = span
        self.run = span.timeline.runs[key.run - 1]
        self.topic = ""
        self.domains: set[str] = set()
        self.is_mended = is_mended
        self._file = SampleFile(path, SAMPLE)
        self._offsets: dict[str, Offsets] = {}

    def append(self, steady_times: Ints, samples: Array) -> None:
        """Take in the next samples."""
        self._file.append(self.run.log_times(steady_times), samples)

    def blocks(self) -> Iterator[tuple[Ints, Array]]:
        """Its log times and its samples, in the order of arrival."""
        return self._file.blocks()

    def offsets(self, column: str = "stamp") -> Offsets:
        """Those of one of its two kinds of stamp."""
        if column not in self._offsets:
            blocks = ((log, without_strays(log, own[column])) for log, own in self.blocks())
            self._offsets[column] = Offsets(blocks, self._file.count)
        return self._offsets[column]

    def stamps(self, log_times: Ints, samples: Array, column: str = "stamp") -> Ints:
        """The stamps of a block. Of a series that has none, these are its log times."""
        stamps: Ints = samples[column]
        if not self.is_mended:
            return stamps
        stamps = without_strays(log_times, stamps)
        if not (is_missing := stamps == NO_STAMP).any():
            return stamps
        return np.where(is_missing, self.offsets(column).stamps_at(log_times), stamps)

    def count_untimed(self) -> int:
        """How many samples have no stamp that can be used."""
        return sum(
            int(
                np.count_nonzero(
                    (without_strays(log, own["stamp"]) if self.is_mended else own["stamp"])
                    == NO_STAMP
                )
            )
            for log, own in self.blocks()
        )

    def is_selected(self, log_times: Ints) -> Mask:
        """Which samples of a block are."""
        return self.span.holds(self.run.steady_times(log_times))


class GridSpan:
    """Finds a series' first and last time, between which a grid has its rows."""

    def __init__(self, span: Span, run: Run, offsets: Offsets) -> None:
        """`offsets` are those of the grid's clock, and false for log time."""
        self.whole: list[tuple[int, int]] = []
        """Its first and last time, selected or not, if it has any."""
        self._stretches = intersection(span.stretches, [(run.start, run.end)])
        self._run = run
        self._offsets = offsets

    def add(self, log_times: Ints, times: Ints) -> None:
        """Take in some samples. Those with stray log times do not count."""
        steady = self._run.steady_times(log_times)
        own = times[(times != NO_STAMP) & (steady >= self._run.start) & (steady <= self._run.end)]
        if len(own):
            ends = [int(own.min()), int(own.max()), *chain.from_iterable(self.whole)]
            self.whole = [(min(ends), max(ends))]

    @property
    def selected(self) -> Stretches:
        """The parts of `whole` that the selection takes."""
        run = self._run
        steady = np.array(self._stretches, np.int64).ravel()
        times = np.maximum.accumulate(self._offsets.stamps_at(run.log_times(steady)))
        firsts = np.where(steady[::2] == run.start, -LATEST, times[::2])
        lasts = np.where(steady[1::2] == run.end, LATEST, times[1::2])
        return intersection(list(zip(firsts.tolist(), lasts.tolist(), strict=True)), self.whole)
