"""A simulator's time, which pauses and changes speed, and the streams that keep a rate on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from thadam_ros.model.arrays import Array, Ints
from thadam_ros.model.findings import Finding
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.timing.gaps import GRACE, Period, RisingTimes
from thadam_ros.timing.tracks import JITTER

_SPACING = SECOND // 20
_MAX_TICKS = 2**18
_NEIGHBOURS = 3
_PAUSE_FACTOR = 3
_SLOWEST = 1e-3
_LEAST_EVIDENCE = 0.1
_NOISE_EACH_SECOND = 1e-4


class _Steps(NamedTuple):
    """From each tick to the next: how far the clock moved, and for how much log time it ran."""

    sizes: Ints
    running: Array


class SimulatedClock:
    """Turns log times into simulated ones, which begin at the log time of the first tick.

    It is false until it has moved. Unless it `is_published`, its ticks are some topic's stamps, and
    it is taken to go on when that topic ends.
    """

    def __init__(self, is_published: bool = True) -> None:
        self.is_published = is_published
        self.is_lost = False
        """Whether its simulator is known to have gone. The caller sets it."""
        self.first_tick = LATEST
        self.last_tick = LATEST
        """The log times at which it began, and at which it last moved."""
        self._ticks: Ints = np.zeros((2, 0), np.int64)
        """A row of log times, and a row of the times that it showed then."""
        self._spacing = _SPACING
        self._value = 0
        self._elapsed = 0
        self._rising = RisingTimes()
        self._steps: _Steps | None = None

    def __bool__(self) -> bool:
        return self._ticks.shape[1] > 1 and not self.is_lost

    def add(self, log_times: Ints, values: Ints) -> None:
        """Take in the next ticks. One of 0 is not set, and no time passes in a reset."""
        log_times = self._rising.of(log_times[values != 0])
        values = values[values != 0]
        if not len(values):
            return
        steps = np.diff(values, prepend=self._value or values[0])
        start = self._elapsed if self._value else log_times[0]
        elapsed = start + np.cumsum(np.where(steps < -JITTER, 0, steps))
        self.first_tick = min(self.first_tick, int(log_times[0]))
        self._value = int(values[-1])
        self._elapsed = int(elapsed[-1])
        ticks = np.hstack([self._ticks, [log_times, elapsed]])
        has_moved = ticks[1, 1:] > np.maximum.accumulate(ticks[1, :-1])
        self._ticks = _thinned(ticks[:, np.append(True, has_moved)], self._spacing)
        while self._ticks.shape[1] > _MAX_TICKS:
            self._spacing *= 2
            self._ticks = _thinned(self._ticks, self._spacing)
        self.last_tick = int(self._ticks[0, -1])
        self._steps = None

    def forget_before(self, log_time: int) -> None:
        """Drop the ticks that no later time needs."""
        needed = int(np.searchsorted(self._ticks[0], log_time)) - 2 * _NEIGHBOURS - 1
        if needed > 0:
            self._ticks = self._ticks[:, needed:]
            self._steps = None

    def times(self, log_times: Ints) -> Ints:
        """What it showed at these log times.

        Nothing says where between two ticks a pause lay, so a message is placed from the nearer.
        """
        logged, shown = self._ticks
        self._steps = self._steps or _steps_of(logged, shown)
        place = np.clip(np.searchsorted(logged, log_times, "right") - 1, 0, len(logged) - 2)
        sizes, running = (own[place] for own in self._steps)
        since = np.maximum(log_times - logged[place], 0)
        until = logged[place + 1] - log_times
        shares = np.where(
            since < until, np.minimum(since / running, 1), 1 - np.minimum(until / running, 1)
        )
        if self.is_published:
            shares = np.minimum(shares, 2)
        times: Ints = shown[place] + (sizes * shares).astype(np.int64)
        return times

    def time(self, log_time: int) -> int:
        """`times`, for one."""
        return int(self.times(np.array([log_time]))[0])

    def log_time(self, time: int) -> int:
        """When it showed a time. After its last tick, it is taken to keep its last speed."""
        logged, shown = self._ticks
        place = int(np.clip(np.searchsorted(shown, time, "right") - 1, 0, len(shown) - 2))
        share = max(time - shown[place], 0) / (shown[place + 1] - shown[place])
        return int(logged[place]) + int(share * (logged[place + 1] - logged[place]))


def _thinned(ticks: Ints, spacing: int) -> Ints:
    """About one tick in each `spacing`, and those at the ends of any longer silence."""
    logged = ticks[0]
    kept = np.append(True, np.diff(logged // spacing) != 0)
    kept |= np.append(np.diff(logged) > 2 * spacing, True)
    return ticks[:, kept]


def _steps_of(logged: Ints, shown: Ints) -> _Steps:
    """A step that takes far longer than those around it would have has a pause in it."""
    sizes = np.diff(shown)
    spans = np.maximum(np.diff(logged), 1)
    around = sliding_window_view(np.pad(sizes / spans, _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1)
    usual = sizes / np.median(around, axis=1)
    return _Steps(sizes, np.where(spans > _PAUSE_FACTOR * usual, usual, spans))


class _Unevenness:
    """How much a stream's rate varies from second to second, on each of the two clocks."""

    def __init__(self) -> None:
        self._seconds = 0
        self._sums = np.zeros(2)
        self._squares = np.zeros(2)
        self._count = 0
        self._mark: Ints = np.zeros((3, 0), np.int64)
        """The number and the two times of the first message in the latest second."""

    def add(self, log_times: Ints, times: Ints) -> None:
        numbers = self._count + np.arange(len(times))
        self._count += len(times)
        marks = np.hstack([self._mark, [numbers, log_times, times]])
        marks = marks[:, np.append(True, np.diff(marks[1] // SECOND) != 0)]
        self._mark = marks[:, -1:]
        counts, logged, simulated = np.diff(marks)
        intervals = np.log([logged / counts, np.maximum(simulated, _SLOWEST * logged) / counts])
        self._seconds += len(counts)
        self._sums += intervals.sum(axis=1)
        self._squares += (intervals**2).sum(axis=1)

    def favours_simulated(self, by_default: bool) -> bool:
        """Both clocks do equally well while the simulator keeps one speed."""
        on_log, on_simulated = self._squares - self._sums**2 / max(self._seconds, 1)
        is_clear = abs(on_log - on_simulated) > _LEAST_EVIDENCE + _NOISE_EACH_SECOND * self._seconds
        return bool(on_simulated < on_log) if is_clear else by_default


class Watcher(Protocol):
    """Looks at when a stream's messages came."""

    def add(self, times: Ints) -> None:
        """Take in the next rising times."""


W = TypeVar("W", bound=Watcher)


class Paced(Generic[W]):
    """Watches a stream on log time, and on a simulated clock if there is one.

    A simulation also has nodes on wall timers, so the clock on which the stream is steadier counts.
    """

    def __init__(self, make: Callable[[Period], W], period: Period, clock: SimulatedClock) -> None:
        self.on_log = make(period)
        self.has_wall_stamps = False
        """If so, log time counts unless it does worse. The caller sets it."""
        self._make = make
        self._period = period
        self._clock = clock
        self._on_simulated: W | None = None
        self._rising = RisingTimes(), RisingTimes()
        self._unevenness = _Unevenness()
        self._first = LATEST

    def add(self, log_times: Ints) -> Ints:
        """Take in the next log times, and return them made to rise."""
        rising = self._rising[0].of(log_times)
        self.on_log.add(rising)
        if self._clock and len(rising):
            self._first = min(self._first, int(rising[0]))
            if len(ticked := rising[np.searchsorted(rising, self._clock.first_tick) :]):
                times = self._rising[1].of(self._clock.times(ticked))
                self._simulated().add(times)
                self._unevenness.add(ticked, times)
        return rising

    def _simulated(self) -> W:
        if self._on_simulated is None:
            period = self._period
            end = period.end if period.end == LATEST else self._clock.time(period.end)
            start = self._clock.time(period.start)
            self._on_simulated = self._make(replace(period, start=start, end=max(end, start)))
        return self._on_simulated

    @property
    def is_simulated(self) -> bool:
        """Whether the simulated clock counts."""
        if not self._clock or self._period.end <= self._clock.first_tick:
            return False
        has_begun_alone = self._first < self._clock.first_tick - 2 * GRACE
        return not has_begun_alone and self._unevenness.favours_simulated(not self.has_wall_stamps)

    @property
    def chosen(self) -> W:
        """The watcher on the clock that counts."""
        return self._simulated() if self.is_simulated else self.on_log

    @property
    def watchers(self) -> list[W]:
        """The one on log time, and the other if there is a simulated clock."""
        return [self.on_log, self._simulated()] if self._clock else [self.on_log]

    def placed(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """What the chosen watcher found, with log times."""
        if not self.is_simulated:
            yield from findings
            return
        period = self._period
        for found in findings:
            moved = found.retimed(
                lambda t: min(max(self._clock.log_time(t), period.start), period.end)
            )
            yield replace(moved, message=f"{found.message}, in simulated time")
