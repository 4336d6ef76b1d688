"""Leaps of a clock that is set forward, in which no time passes."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from thadam_ros.model.arrays import Ints
from thadam_ros.model.times import SECOND

_SMALLEST_LEAP = SECOND // 10
_MAX_LEAPS = 16


class Leap(NamedTuple):
    """The clock showed `start`, and then `size` nanoseconds more although no time had passed."""

    start: int
    size: int

    def shifted(self, due: int) -> int:
        """What the clock will show at a moment that was reckoned before the leap."""
        return due + self.size if due > self.start else due


class Leaps:
    """The leaps of a clock, oldest first. *Steady* times are its times less those."""

    def __init__(self, saved: Iterable[Iterable[int]] = ()) -> None:
        self.all = [Leap(*leap) for leap in saved]

    def add(self, leap: Leap) -> None:
        """Learn of the next one, and forget the oldest. One thread may do so while others ask."""
        self.all = [*self.all, leap][-_MAX_LEAPS:]

    def clear(self) -> None:
        """Forget them all, as the clock has been set back."""
        self.all = []

    def steady(self, log_time: int) -> int:
        """The steady time of a log time."""
        return log_time - sum(min(max(log_time - start, 0), size) for start, size in self.all)

    def steady_times(self, log_times: Ints) -> Ints:
        """`steady`, for many."""
        if not self.all:
            return log_times
        steady: Ints = log_times - sum(np.clip(log_times - at, 0, size) for at, size in self.all)
        return steady

    def log_time(self, steady: int) -> int:
        """The log time of a steady time."""
        for leap in self.all:
            steady = leap.shifted(steady)
        return steady

    def log_times(self, steady: Ints) -> Ints:
        """`log_time`, for many."""
        for start, size in self.all:
            steady = steady + size * (steady > start)
        return steady

    def after(self, log_time: int, duration: int) -> int:
        """What the clock shows this much later or, if the duration is negative, earlier."""
        return self.log_time(self.steady(log_time) + duration) if duration else log_time


class LeapFinder:
    """Compares the wall clock with one that counts sleep, and that nobody sets."""

    def __init__(self) -> None:
        before = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        self._wall = time.time_ns()
        self._offset = self._wall - before

    def look(self) -> Leap | None:
        """The leap forward since the last look, if there was one."""
        before = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        wall = time.time_ns()
        # A thread can be held up between two readings, so only what both allow is believed.
        least = wall - time.clock_gettime_ns(time.CLOCK_BOOTTIME) - self._offset
        leap = Leap(self._wall, least)
        self._wall = wall
        if least > _SMALLEST_LEAP or wall - before < self._offset:
            self._offset = wall - before
        return leap if least > _SMALLEST_LEAP else None
