"""Rows at a fixed rate. Row k is at k/rate seconds since 1970, rounded to the nanosecond."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain

import numpy as np

from thadam_ros.model.arrays import Ints
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.timing.leaps import Leaps
from thadam_ros.timing.timeline import intersection

MAX_GRID_ROWS = 10**9
_MIN_RATE = 1e-9


class Grid:
    """Making one raises UsageError for a rate in Hz that is not possible."""

    def __init__(self, rate: float) -> None:
        if not _MIN_RATE <= rate <= SECOND:
            raise UsageError(f"a rate of {rate} Hz is not possible; give a positive one")
        # This gives back the fraction that was meant, such as 2997/100 or 30000/1001.
        self._period = SECOND / Fraction(rate).limit_denominator(SECOND)

    def rows_between(self, first: int, last: int, leaps: Leaps) -> list[range]:
        """The numbers of the rows from one time to another. There are none within a leap."""
        ends = [(start, start + size + 1) for start, size in leaps.all]
        bounds = [-LATEST, *chain.from_iterable(ends), LATEST]
        half = Fraction(1, 2)
        return [
            range(math.ceil((low - half) / self._period), math.ceil((high + half) / self._period))
            for low, high in intersection(
                list(zip(bounds[::2], bounds[1::2], strict=True)), [(first, last)]
            )
        ]

    def times(self, rows: range, batch_rows: int) -> Iterator[Ints]:
        """The times of these rows, a batch at a time."""
        whole, part = divmod(self._period, 1)
        for start in range(0, len(rows), batch_rows):
            numbers = np.arange(min(batch_rows, len(rows) - start))
            origin, rest = divmod(rows[start] * self._period + Fraction(1, 2), 1)
            yield origin + numbers * whole + (float(rest) + numbers * float(part)).astype(np.int64)


def check_grid(parts: Iterable[range]) -> None:
    """Refuse a rate that gives too many rows."""
    rows = sum(part.stop - part.start for part in parts)
    if rows > MAX_GRID_ROWS:
        raise UsageError(
            f"that rate gives {rows:,} rows, and the limit is {MAX_GRID_ROWS:,}; lower it, "
            "or select less"
        )
