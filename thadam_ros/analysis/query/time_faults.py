"""Noticing the times that make a match mislead: those that are missing, or that start again."""

from __future__ import annotations

import logging

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Ints, to_numpy
from thadam_ros.model.times import CLOCK_JUMP, YEAR_2000

log = logging.getLogger(__name__)


class ResetWatcher:
    """Finds where simulated time goes back, in any of several series."""

    def __init__(self) -> None:
        self.reset: set[object] = set()
        """The series in which it has."""
        self._last: dict[object, int] = {}

    def add(self, series: object, times: Ints) -> None:
        """Take in a series' next times, in the order in which they were recorded."""
        if len(times):
            steps = np.diff(times, prepend=self._last.get(series, times[0]))
            if ((steps < -CLOCK_JUMP) & (times < YEAR_2000)).any():
                self.reset.add(series)
            self._last[series] = int(times[-1])


class TimeFaults:
    """Watches one input's times on the clock of a join."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._timeless = 0
        self._resets = ResetWatcher()

    def observe(self, recording: str, times: pa.Array) -> None:
        """Take in the times of one recording's next samples."""
        self._timeless += times.null_count
        self._resets.add(recording, to_numpy(times.drop_null()))

    def warn(self) -> None:
        """Say what was found."""
        if self._timeless:
            log.warning(
                "%s has %s sample(s) with no time on this clock, which are never matched; "
                "--clock log has a time for each",
                self._name,
                f"{self._timeless:,}",
            )
        for recording in sorted(map(str, self._resets.reset)):
            log.warning(
                "%s: the times of %s go back, as when a simulator is reset, so its runs are mixed; "
                "another clock, such as --clock log, may keep them apart",
                recording,
                self._name,
            )
