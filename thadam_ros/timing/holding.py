"""How long a sample holds, judged by the arrivals up to it and by none after.

An `Expiry` knows all of a stream. The node cannot wait for that, and a condition must mean the same
at a desk, so conditions use this.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from thadam_ros.model.arrays import Ints
from thadam_ros.model.times import LATEST
from thadam_ros.timing.gaps import FEWEST_INTERVALS, GAP_FACTOR, Cadence, GapFinder

_KEPT = 256
_LOOKS = (FEWEST_INTERVALS + 1, 52, *(_KEPT << doubling for doubling in range(40)))
"""After so many arrivals, it looks for a rate. One that all the kept arrivals show is final."""


@dataclass
class Holding:
    """That of one stream. Its fields are data that JSON can hold."""

    count: int = 0
    limit: int = LATEST
    latest: list[int] = field(default_factory=list)
    """The times of its last arrivals."""

    def limits(self, times: Ints, is_steady: Callable[[Cadence, int], bool]) -> Ints:
        """How long each of the next samples holds. `is_steady` is also told which one is asking."""
        rising = np.maximum.accumulate(np.append(np.array(self.latest, np.int64), times))
        is_new = np.append(True, np.diff(rising) > 0)
        known = rising[is_new]
        places = np.cumsum(is_new)[len(self.latest) :] - 1
        counts = places + 1 + self.count - len(self.latest)
        limits = np.full(len(times), self.limit)
        for look in (own for own in _LOOKS if self.count < own <= counts[-1]):
            if not self._is_final(look):
                row = int(np.searchsorted(counts, look))
                finder = GapFinder(lambda _: None)
                finder.add(known[: places[row] + 1][-_KEPT:])
                cadence = finder.finish()
                self.limit = cadence.longest_allowed if is_steady(cadence, row) else LATEST
                limits[row:] = self.limit
        self.count = int(counts[-1])
        self.latest = known[-3 if self._is_final(self.count + 1) else -_KEPT :].tolist()
        # A stream that has slowed down has a new pace, and not a gap after each sample.
        steps = np.diff(known, prepend=known[0])
        pace = np.minimum(steps[places], steps[np.maximum(places - 1, 0)])
        return np.where(pace > limits, GAP_FACTOR * np.minimum(pace, LATEST // GAP_FACTOR), limits)

    def _is_final(self, count: int) -> bool:
        return count > _KEPT and self.limit < LATEST

    def shift(self, size: int) -> None:
        """Learn that its clock has been set by this much."""
        self.latest = [time + size for time in self.latest]
