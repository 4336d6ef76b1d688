"""The clock by which files age. It never goes back, and a leap of the wall clock is not age."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from thadam_ros.model.times import DAY, SECOND

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_EARLIEST_TRUE_TIME = 1_577_836_800 * SECOND
"""2020. A wall clock that shows less has not been set."""
_LONGEST_POWER_OFF = 7 * DAY
"""A longer time between two boots cannot be told from a leap."""


class Reading(NamedTuple):
    """The folder's clock beside the machine's, all in nanoseconds."""

    folder_time: int
    boot: str
    uptime: int
    wall_time: int


def uptime() -> int:
    """The nanoseconds since the machine started, including any that it slept."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def age_by_wall_clock(wall_time: int) -> int:
    """How long ago the wall clock showed this, or 0 if it cannot have been right."""
    return max(time.time_ns() - wall_time, 0) if wall_time >= _EARLIEST_TRUE_TIME else 0


class FolderClock:
    """The time that has passed over a data folder. It goes on from a `saved` reading."""

    def __init__(self, saved: Reading | None) -> None:
        self._boot = ""
        with suppress(OSError):
            self._boot = _BOOT_ID.read_text().strip()
        if saved is None:
            self._offset = -uptime()
        elif saved.boot == self._boot and saved.uptime <= uptime():
            self._offset = saved.folder_time - saved.uptime
        else:
            away = age_by_wall_clock(saved.wall_time)
            counted = away if away <= _LONGEST_POWER_OFF else 0
            self._offset = saved.folder_time + counted - uptime()

    def now(self) -> int:
        """The folder's time."""
        return uptime() + self._offset

    def read(self) -> Reading:
        """A reading to save."""
        since_boot = uptime()
        return Reading(since_boot + self._offset, self._boot, since_boot, time.time_ns())
