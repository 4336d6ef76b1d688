"""Finding the samples of one series on each side of a join's rows."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from thadam_ros.join.sample_file import SampleFile
from thadam_ros.model.arrays import Ints, Mask
from thadam_ros.timing.gaps import Expiry
from thadam_ros.timing.offsets import NO_STAMP

_NUMBER = np.dtype("i8")


class Side(NamedTuple):
    """The sample on one side of each row, where one `exists`."""

    exists: Mask
    numbers: Ints
    ages: Ints
    """Nanoseconds from the sample to the row, so negative for one that comes after it."""


class Neighbours(NamedTuple):
    """Both sides of some rows, and how far from each a sample may be."""

    before: Side
    after: Side
    limits: Ints


class SampleIndex:
    """The numbers of a series' samples, by the times on which they are matched."""

    def __init__(self, path: Path, expiry: Expiry) -> None:
        self.by_time = SampleFile(path, _NUMBER)
        """It must be filled in order."""
        self.by_row = SampleFile(path.with_name(f"{path.name}-rows"), _NUMBER)
        """By their places in their table, if a join's rows are from that table too."""
        self._expiry = expiry

    def around(self, times: Ints, rows: Ints | None) -> Neighbours:
        """Of samples with one time, the last is the one before, and the first the one after.

        But one of the table's `rows` that is itself a sample has its own value.
        """
        before, after = (_side(self.by_time, times, is_after) for is_after in (False, True))
        if rows is not None:
            own = _side(self.by_row, rows, is_after=False)
            is_own = own.exists & (own.ages == 0)
            before = before._replace(numbers=np.where(is_own, own.numbers, before.numbers))
        # One limit holds for both ends of a silence.
        limits = self._expiry.limits(times - before.ages)
        return Neighbours(before, after, np.where(before.exists, limits, self._expiry.first_limit))


def _side(samples: SampleFile, times: Ints, is_after: bool) -> Side:
    if not samples.count:
        return Side(np.zeros(len(times), bool), *np.zeros((2, len(times)), np.int64))
    known, numbers = samples.open()
    places = np.searchsorted(known, times, "left" if is_after else "right") - (not is_after)
    exists = (places >= 0) & (places < len(known)) & (times != NO_STAMP)
    places *= exists
    return Side(exists, numbers[places], (times - known[places]) * exists)
