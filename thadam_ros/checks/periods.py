"""The stretches of a recording that are judged, each by itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from thadam_ros.model.arrays import Ints
from thadam_ros.model.times import LATEST


@dataclass(frozen=True)
class Period:
    """Log times during which everything was being recorded: a bag, or a run of the node.

    A pause ends one period and begins another of the same `run`.
    """

    start: int
    end: int
    grace: int = 0
    run: int = 0

    @property
    def _margin(self) -> int:
        """Half of a short period is still judged."""
        return min(self.grace, (self.end - self.start) // 4)

    @property
    def judged_start(self) -> int:
        """When the recorder has had time to connect to every topic."""
        return self.start + self._margin

    @property
    def judged_end(self) -> int:
        """Until when every topic should still be heard."""
        return self.end - self._margin

    def judged(self, times: Ints) -> Ints:
        """Those of these rising times that are judged."""
        first = np.searchsorted(times, self.judged_start)
        return times[first : np.searchsorted(times, self.judged_end, "right")]


class RisingTimes:
    """Makes log times that never go back, as those of two publishers can by a little."""

    def __init__(self) -> None:
        self.latest = -LATEST

    def of(self, times: Ints) -> Ints:
        """The next times, each raised to the greatest before it."""
        rising: Ints = np.maximum(np.maximum.accumulate(times), self.latest)
        if len(rising):
            self.latest = int(rising[-1])
        return rising
