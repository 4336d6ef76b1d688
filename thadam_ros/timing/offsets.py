"""Whether two series are on one clock, told from their offsets: stamps less log times."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from thadam_ros.model.arrays import Ints
from thadam_ros.model.findings import format_span
from thadam_ros.model.times import EARLIEST, SECOND
from thadam_ros.timing.leaps import Leaps
from thadam_ros.timing.timeline import Run, Timeline

SHARED_WITHIN = 2 * SECOND
"""Offsets that differ by more than this are those of two clocks."""
UNSTAMPED_WITHIN = SECOND // 10
"""Stamps that are this near to log time can be compared with the log times of other topics."""

NO_STAMP = EARLIEST

_NEIGHBOURS = 3
"""How many samples on each side show what a sample's offset should be."""
_POINTS = 4096
_SAMPLED_POINTS = 256
_MOST_JUMPS = 0.1
_END_SHARE = 0.1


def without_strays(log_times: Ints, stamps: Ints, distance: int = SHARED_WITHIN) -> Ints:
    """These stamps, with NO_STAMP for each that is far from its neighbours.

    That is this `distance`, and as much more as a clock can drift between their log times.
    """
    rows = np.flatnonzero(stamps != NO_STAMP)
    times = log_times[rows]
    offsets = stamps[rows] - times
    width = 2 * _NEIGHBOURS + 1
    if len(rows) < width or np.abs(np.diff(offsets)).max() <= distance:
        return stamps
    usual = np.sort(sliding_window_view(offsets, width), axis=1)[:, _NEIGHBOURS]
    passed = np.abs(times[width - 1 :] - times[: 1 - width])
    usual, passed = (np.pad(own, _NEIGHBOURS, "edge") for own in (usual, passed))
    kept = stamps.copy()
    kept[rows[np.abs(offsets - usual) > distance + passed]] = NO_STAMP
    return kept


class Offsets:
    """One series' offset over time. It is false if the series has no stamps."""

    def __init__(self, blocks: Iterable[tuple[Ints, Ints]] = (), count: int = 0) -> None:
        """It keeps a few thousand of the `count` log times and stamps in `blocks`."""
        every = count // _POINTS + 1
        parts = [np.zeros((2, 0), np.int64)]
        for log_times, stamps in blocks:
            rows = np.flatnonzero(stamps != NO_STAMP)
            rows = np.union1d(rows[::every], rows[-1:])
            parts.append(np.stack([log_times[rows], stamps[rows] - log_times[rows]]))
        points = np.hstack(parts)
        self.log_times: Ints
        self.offsets: Ints
        self.log_times, self.offsets = points[:, np.argsort(points[0], kind="stable")]

    @classmethod
    def of_log_time(cls, beside: Offsets) -> Offsets:
        """Those of a series that is stamped as it arrives, whenever another is."""
        return cls([(beside.log_times, beside.log_times)])

    def __bool__(self) -> bool:
        return bool(len(self.offsets))

    @property
    def usual(self) -> int:
        """The median offset, or 0 without stamps."""
        return int(np.sort(self.offsets)[len(self.offsets) // 2]) if self else 0

    @cached_property
    def is_unbroken(self) -> bool:
        """Whether its stamps are one clock's: they neither step back nor jump far ahead."""
        if len(self.offsets) < 2:
            return True
        passed = np.diff(self.log_times)
        changes = np.diff(self.offsets)
        # A simulator may run fast, and messages that were held up only regain their old offset.
        gain = max(float(np.median(changes / np.maximum(passed, 1))), 0)
        rises = self.offsets[1:] - np.maximum.accumulate(self.offsets)[:-1]
        jumps = rises > SHARED_WITHIN + 2 * gain * passed
        return not (jumps | (passed + changes < -SHARED_WITHIN)).any()

    @property
    def shows_clock(self) -> bool:
        """Whether its stamps have come in order for long enough for an offset to mean anything."""
        jumps = np.count_nonzero(np.abs(np.diff(self.offsets)) > SHARED_WITHIN)
        has_lasted = self and self.log_times[-1] - self.log_times[0] >= SECOND
        return bool(has_lasted and jumps <= _MOST_JUMPS * len(self.offsets))

    def stamps_at(self, log_times: Ints) -> Ints:
        """What its clock showed at these log times."""
        return log_times + _interpolated(log_times, self.log_times, self.offsets)

    def log_times_at(self, stamps: Ints) -> Ints:
        """When its clock showed these stamps."""
        known = np.maximum.accumulate(self.log_times + self.offsets)
        return stamps - _interpolated(stamps, known, self.offsets)

    def differences(self, other: Offsets) -> Ints:
        """How far its clock is ahead of the other's, at some times when both were heard."""
        denser, sparser = sorted((self, other), key=lambda own: -len(own.offsets))
        times = sparser.log_times
        is_shared = (times >= denser.log_times[0]) & (times <= denser.log_times[-1])
        nearest = [np.argmin(np.abs(times - denser.log_times[0]))]
        times = times[is_shared if is_shared.any() else nearest]
        return self.stamps_at(times) - other.stamps_at(times)

    def distance_from(self, other: Offsets) -> int | None:
        """How far its clock is ahead of the other's. None if their times can be compared."""
        if self and other:
            differences = self.differences(other)
        elif self or other:
            differences = self.offsets if self else -other.offsets
            if abs(usual := self.usual - other.usual) > UNSTAMPED_WITHIN:
                return usual
        else:
            return None
        # Clocks that agree before and after have not parted in between: the network has stalled.
        count = math.ceil(_END_SHARE * len(differences))
        parts = (differences, differences[:count], differences[-count:])
        medians = (int(np.sort(part)[len(part) // 2]) for part in parts)
        return next((own for own in medians if abs(own) > SHARED_WITHIN), None)

    def leaps(self, of_log_time: Leaps) -> Leaps:
        """Those leaps of the log clock that its stamps made too, on its own clock."""
        own = []
        for start, size in of_log_time.all if self else ():
            place = int(np.searchsorted(self.log_times, start + size // 2))
            # A message that is on its way during a leap has only one of its times after it.
            around = np.clip([place - 1, place + _NEIGHBOURS], 0, len(self.offsets) - 1)
            before, after = self.offsets[around]
            if 2 * abs(after - before) < size:
                own.append((start + int(before), size))
        return Leaps(own)


class OffsetSample:
    """Keeps enough of a series to give its offsets, when its length is not known beforehand."""

    def __init__(self) -> None:
        self._points: Ints = np.zeros((2, 0), np.int64)
        self._last = self._points
        self._count = 0
        self._every = 1

    def add(self, log_times: Ints, stamps: Ints) -> None:
        """Take in the next messages. A stamp of 0 means that there is none."""
        if not stamps.all():
            log_times, stamps = log_times[stamps != 0], stamps[stamps != 0]
        if not len(stamps):
            return
        while self._count + len(stamps) > _SAMPLED_POINTS * self._every:
            self._every *= 2
            self._points = self._points[:, ::2]
        rows = slice(-self._count % self._every, None, self._every)
        self._points = np.hstack([self._points, [log_times[rows], stamps[rows]]])
        self._last = np.array([log_times[-1:], stamps[-1:]])
        self._count += len(stamps)

    def offsets(self) -> Offsets:
        """Those of all that it was given."""
        return Offsets((own[0], own[1]) for own in (self._points, self._last))


def _interpolated(times: Ints, known: Ints, offsets: Ints) -> Ints:
    """Floats cannot hold today's nanoseconds, so only the change between two points is one."""
    if not len(known):
        return np.zeros(len(times), np.int64)
    before = np.maximum(np.searchsorted(known, times, "right") - 1, 0)
    after = np.minimum(before + 1, len(known) - 1)
    share = np.clip((times - known[before]) / np.maximum(known[after] - known[before], 1), 0, 1)
    change = np.rint((offsets[after] - offsets[before]) * share).astype(np.int64)
    result: Ints = offsets[before] + change
    return result


def describe_distance(ours: str, theirs: str, distance: int) -> str:
    """Such as `the stamps of b are 5 s behind the stamps of a`."""
    side = "ahead of" if distance > 0 else "behind"
    return f"{ours} are {format_span(abs(distance))} {side} {theirs}"


def describe_times(name: str, offsets: Offsets) -> str:
    """What a series would be matched on, for `describe_distance`."""
    return f"the {'stamps' if offsets else 'log times'} of {name}"


class Moments(NamedTuple):
    """When some rows are, on both clocks. Rows with no stamps have false `offsets`."""

    log_times: Ints
    stamps: Ints
    offsets: Offsets


class Axis(NamedTuple):
    """Turns one run's times on some clock into `t`: the time since the recording began."""

    leaps: Leaps
    origin: int

    @classmethod
    def of(cls, timeline: Timeline, run: Run, offsets: Offsets) -> Axis:
        """That of a series' stamps, which begins at its first log time. Without any, log time's."""
        if not offsets:
            return cls(run.leaps, timeline.start - run.shift)
        leaps = offsets.leaps(run.leaps)
        steady = run.steady_times(offsets.log_times)
        first = int(np.argmax(steady >= run.start))
        stamp = leaps.steady(int(offsets.log_times[first] + offsets.offsets[first]))
        return cls(leaps, stamp - (int(steady[first]) - timeline.start))

    def elapsed(self, times: Ints) -> Ints:
        """`t` in nanoseconds."""
        return self.leaps.steady_times(times) - self.origin
