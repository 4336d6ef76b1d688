"""Times as nanoseconds since 1970: reading them exactly, and the leaps of a wall clock."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from thadam_ros.model.arrays import Ints

SECOND = 10**9
NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND}
DAY = 86_400 * SECOND
YEAR_2000 = 946_684_800 * SECOND
"""A time before this is taken to be simulated."""
EARLIEST = -(2**63)
LATEST = 2**63 - 1
CLOCK_JUMP = SECOND
"""Ingest time that falls further behind than this has jumped; by less, no time has passed."""
_EPOCH = datetime(1970, 1, 1)
_MAX_EXPONENT = 20
"""A number with a greater power of ten is past LATEST in any unit, so it is not scaled."""
_OFFSET = r"[Zz]|[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?"
_RFC3339 = re.compile(
    rf"(\d{{4}})-(\d\d)-(\d\d)[Tt ](\d\d):(\d\d):([0-5]\d|60)(?:\.(\d+))?({_OFFSET})?", re.ASCII
)
_NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d{0,60}|\.\d{1,60})([eE][+-]?\d{1,3})?", re.ASCII)
_SMALLEST_LEAP = SECOND // 10
_MAX_LEAPS = 16


def offset_seconds(text: str) -> int:
    """The seconds that a UTC offset such as +02:00 is ahead of UTC."""
    if not re.fullmatch(_OFFSET, text):
        raise ValueError(f"{text!r} is not a UTC offset; write one like '+02:00' or 'Z'")
    if text in "Zz":
        return 0
    minutes = text[3:].removeprefix(":") or "0"
    seconds = int(text[1:3]) * 3600 + int(minutes) * 60
    return -seconds if text[0] == "-" else seconds


@dataclass(frozen=True)
class TimeFormat:
    """How a payload spells a time. With no `unit`, numbers are ns and text may be RFC 3339."""

    unit: str | None = None
    default_offset: str | None = None

    @property
    def scale(self) -> int | None:
        """Nanoseconds in one unit; None if numbers are not expected."""
        return NANOSECONDS.get(self.unit or "ns")

    def parse(self, value: str | int | Decimal) -> int | None:
        """The time in nanoseconds, or None if `value` is not one."""
        if isinstance(value, str) and not _NUMBER.fullmatch(value):
            time = self._from_text(value) if self.unit in (None, "rfc3339") else None
        else:
            number = Decimal(value)
            if self.scale is None or not number.is_finite() or number.adjusted() > _MAX_EXPONENT:
                return None
            time = round(number * self.scale)
        return time if time is not None and abs(time) <= LATEST else None

    def _from_text(self, text: str) -> int | None:
        match = _RFC3339.fullmatch(text)
        if not match:
            return None
        offset = match[8] or self.default_offset
        if not offset:
            return None
        year, month, day, hour, minute, second = map(int, match.groups()[:6])
        try:
            since = datetime(year, month, day, hour, minute) - _EPOCH
        except ValueError:
            return None
        seconds = since.days * 86_400 + since.seconds + second - offset_seconds(offset)
        fraction = match[7] or ""
        return seconds * SECOND + int(fraction.ljust(9, "0")[:9])


def format_time(nanoseconds: int) -> str:
    """A time as RFC 3339 text in UTC, to the millisecond."""
    moment = _EPOCH + timedelta(microseconds=nanoseconds // 1000)
    return moment.isoformat(timespec="milliseconds") + "Z"


class Leap(NamedTuple):
    """The clock showed `start`, and then `size` nanoseconds more although no time had passed."""

    start: int
    size: int

    def shifted(self, due: int) -> int:
        """What the clock will show at a moment that was reckoned before the leap."""
        return due + self.size if due > self.start else due


class Leaps:
    """The latest leaps of a clock, oldest first. *Steady* times are its times less those."""

    def __init__(self, saved: Iterable[Iterable[int]] = ()) -> None:
        self.all = [Leap(*leap) for leap in saved]

    def add(self, leap: Leap) -> None:
        """Learn of the next one. One thread may do so while others ask."""
        self.all = [*self.all, leap][-_MAX_LEAPS:]

    def clear(self) -> None:
        """Forget them all, as the clock has been set back."""
        self.all = []

    def steady(self, log_time: int) -> int:
        """The steady time of a log time."""
        return log_time - sum(min(max(log_time - start, 0), size) for start, size in self.all)

    def steady_times(self, log_times: Ints) -> Ints:
        """`steady`, for many."""
        steady: Ints = log_times - sum(np.clip(log_times - at, 0, size) for at, size in self.all)
        return steady

    def log_time(self, steady: int) -> int:
        """The log time of a steady time."""
        for leap in self.all:
            steady = leap.shifted(steady)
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
