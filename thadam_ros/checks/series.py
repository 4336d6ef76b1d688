"""Checks on the messages of one frame or one set of joints, each against those before it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from thadam_ros.model.arrays import Array, Ints, Mask
from thadam_ros.model.batch import START
from thadam_ros.model.findings import (
    Episodes,
    Evidence,
    EvidenceKind,
    Finding,
    Severity,
    finding,
    format_span,
)
from thadam_ros.model.times import SECOND, YEAR_2000
from thadam_ros.timing.gaps import FEWEST_INTERVALS
from thadam_ros.timing.losses import Losses
from thadam_ros.timing.offsets import OffsetSample
from thadam_ros.timing.simulated import SimulatedClock

_SMALLEST_STEP_BACK = SECOND // 1000
_FROZEN_SPAN = SECOND
_FROZEN_MESSAGES = 5
_FEWEST_REPEATS = 5
_REPEATED_SHARE = 0.01
_SMALLEST_JUMP = 1.0
_SLOWEST_JUMP = 5.0
_JUMP_FACTOR = 5


class Subject(NamedTuple):
    """What a finding is about: a topic's rows in a table, or one series of them."""

    topic: str
    table: str
    series: Mapping[str, str]

    def __str__(self) -> str:
        names = " to ".join(filter(None, self.series.values()))
        return f"{self.topic} ({names})" if names else self.topic

    def finding(
        self, code: str, message: str, when: Episodes, kind: EvidenceKind, names: Sequence[str] = ()
    ) -> Finding:
        """A finding about it, which this `kind` of evidence shows."""
        evidence = Evidence(kind, self.table, self.series, names)
        return finding(code, self.topic, message, when, evidence=evidence)


class Series:
    """The checks of one series that start afresh in each period."""

    def __init__(self, clock: SimulatedClock, counts_losses: bool) -> None:
        self.stamps = Stamps(clock)
        self.motion = Motion()
        self.offsets = OffsetSample()
        self._clock = clock
        self._losses = [Losses() for _ in range(2 + bool(clock)) if counts_losses]
        """By stamps, by log times, and by simulated times."""
        self.unstamped = Episodes()
        """Its messages with no stamp. The first stamp clears those before, as a clock is set."""
        self._position = START
        self._stamp = 0

    def add(self, positions: Ints, log_times: Ints, stamps: Ints) -> None:
        """Take in the next rows. A stamp of 0 means that there is none."""
        is_new = np.diff(positions, prepend=self._position) != 0
        self._position = int(positions[-1])
        if not is_new.all():
            log_times = log_times[is_new]
            stamps = stamps[is_new]
        is_zero = stamps == 0
        stamped = ~is_zero if is_zero.any() else slice(None)
        if not self.stamps.count and not is_zero.all():
            self.unstamped = Episodes()
            is_zero &= np.logical_or.accumulate(~is_zero)
        self.unstamped.add(log_times[is_zero])
        self.stamps.add(log_times[stamped], stamps[stamped])
        if self._losses and len(stamps):
            goes_on = (np.diff(stamps, prepend=self._stamp) != 0) & (stamps != 0)
            self._stamp = int(stamps[-1])
            self._losses[0].add(stamps[goes_on], log_times[goes_on])
            self._losses[1].add(log_times, log_times)
            if self._clock:
                self._losses[2].add(self._clock.times(log_times), log_times)

    @property
    def lacks_stamps(self) -> bool:
        """Whether many of its messages have no stamp."""
        return self.unstamped.count > max(FEWEST_INTERVALS, _REPEATED_SHARE * self.stamps.count)

    def losses(self) -> Losses | None:
        """What it misses here and there, unless it is whole on any of its clocks."""
        for own in self._losses:
            own.count_waiting()
        measured = [own for own in self._losses if own.is_measured]
        if not (measured and all(own.is_lossy for own in measured)):
            return None
        # A simulated sensor is sampled on its simulator's ticks, whatever its own rate.
        return None if self._clock and measured[0].is_regular else measured[0]


class Stamps:
    """Finds header stamps that go back, stand still or come twice."""

    def __init__(self, clock: SimulatedClock) -> None:
        self.repeated = Episodes()
        """The second message of each stamp that has several."""
        self._clock = clock
        self.count = 0
        self.backwards = Episodes()
        self.furthest_back = 0
        self.frozen = Episodes()
        self.ran_before_freezing = False
        self._stamp = 0
        self._changes = 0
        self._repeats = 0
        self._changed_at = 0

    def add(self, log_times: Ints, stamps: Ints) -> None:
        """Take in the next messages that have stamps."""
        if not len(stamps):
            return
        steps = np.diff(stamps, prepend=self._stamp or stamps[0] - 1)
        is_back = steps <= -_SMALLEST_STEP_BACK
        self.backwards.add(log_times[is_back])
        self.furthest_back = max(self.furthest_back, -int(steps.min()))
        if steps.all():
            self._repeats = 0
            self._changed_at = int(log_times[-1])
        else:
            self._note_repeats(log_times, steps != 0, may_pause=stamps[0] < YEAR_2000)
        self._changes += int(np.count_nonzero(steps))
        self.count += len(stamps)
        self._stamp = int(stamps[-1])

    def _note_repeats(self, log_times: Ints, is_change: Mask, may_pause: bool) -> None:
        rows = np.arange(len(log_times))
        last_change = np.maximum.accumulate(np.where(is_change, rows, -1 - self._repeats))
        since = np.where(last_change >= 0, log_times[np.maximum(last_change, 0)], self._changed_at)
        repeats = rows - last_change
        is_frozen = (repeats >= _FROZEN_MESSAGES) & (log_times - since >= _FROZEN_SPAN)
        if may_pause and self._clock and is_frozen.any():
            is_frozen &= self._clock.times(log_times) - self._clock.times(since) >= _FROZEN_SPAN
        self.repeated.add(log_times[repeats == 1])
        if is_frozen.any() and not self.frozen:
            first = int(np.argmax(is_frozen))
            changes = self._changes + int(is_change[:first].sum())
            self.ran_before_freezing = 2 * changes > self.count + first - repeats[first] + 2
        self.frozen.add(since[is_frozen], log_times[is_frozen])
        self._repeats = int(repeats[-1])
        self._changed_at = int(since[-1])

    def findings(self, subject: Subject, has_one_publisher: bool) -> Iterator[Finding]:
        """Stamps that go back all the time are the mark of several publishers."""
        if self.backwards:
            is_rare = 10 * self.backwards.count < self.count
            times = "" if self.backwards.count == 1 else f" {self.backwards.count:,} times"
            by = "by" if self.backwards.count == 1 else "by up to"
            message = (
                f"the stamps of {subject} go back{times} {by} {format_span(self.furthest_back)}"
            )
            is_sure = has_one_publisher and is_rare
            message += "" if is_sure else ", perhaps because it has several publishers"
            severity: Severity = "error" if is_sure else "warning"
            found = subject.finding("stamp_backwards", message, self.backwards, "stamps")
            yield replace(found, severity=severity)
        if self.frozen:
            span = format_span(self.frozen.longest)
            message = f"the stamps of {subject} stand still for {span} while messages keep coming"
            severity = "error" if has_one_publisher and self.ran_before_freezing else "warning"
            found = subject.finding("stamp_frozen", message, self.frozen, "stamps")
            yield replace(found, severity=severity)

    def repeat_findings(self, subject: Subject) -> Iterator[Finding]:
        """For a series whose every message should have a stamp of its own."""
        count = self.repeated.count
        if count >= max(_FEWEST_REPEATS, _REPEATED_SHARE * self._changes):
            message = (
                f"the stamps of {subject} come in duplicates: "
                f"{count:,} of {self._changes:,} are on more than one message"
            )
            yield subject.finding("stamp_repeated", message, self.repeated, "stamp steps")


class Motion:
    """Finds a position that moves far more in one step than it did in the step before."""

    def __init__(self) -> None:
        self.jumps = Episodes()
        self.longest = 0.0
        self._axis = 0
        """That along which the first jump went furthest."""
        self._last: tuple[int, Array] | None = None
        self._step = (math.inf, 1.0)
        """The metres and the seconds of the last step that moved at all."""

    def add(self, log_times: Ints, axes: Array) -> None:
        """Take in the next positions, which have a row for each axis."""
        valid = np.isfinite(axes).all(axis=0)
        if not valid.all():
            log_times = log_times[valid]
            axes = axes[:, valid]
        if len(log_times) and not self._last:
            self._last = int(log_times[0]), axes[:, :1].copy()
            log_times = log_times[1:]
            axes = axes[:, 1:]
        if not (len(log_times) and self._last):
            return
        time, place = self._last
        self._last = int(log_times[-1]), axes[:, -1:].copy()
        with np.errstate(all="ignore"):
            squares = np.diff(axes, prepend=place) ** 2
            metres = np.sqrt(squares.sum(axis=0))
            moved = np.flatnonzero(metres)
            if not len(moved):
                self._step = (0.0, 1.0) if math.isinf(self._step[0]) else self._step
                return
            if moved[0] > 0 and math.isinf(self._step[0]):
                self._step = (0.0, 1.0)
            seconds = np.maximum(np.diff(log_times, prepend=time)[moved] / SECOND, 1e-9)
            is_jump = self._find_jumps(metres[moved], seconds)
        if is_jump.any() and not self.jumps:
            self._axis = int(squares[:, moved[is_jump][0]].argmax())
        self.jumps.add(log_times[moved[is_jump]])

    def _find_jumps(self, metres: Array, seconds: Array) -> Mask:
        stretch = np.maximum(seconds / np.append(self._step[1], seconds[:-1]), 1)
        expected = np.append(self._step[0], metres[:-1]) * stretch
        is_far = metres > np.maximum(_SMALLEST_JUMP, _JUMP_FACTOR * expected)
        is_jump: Mask = is_far & (metres > _SLOWEST_JUMP * seconds)
        self.longest = float(metres[is_jump].max(initial=self.longest))
        self._step = (float(metres[-1]), float(seconds[-1]))
        return is_jump

    def findings(self, subject: Subject, columns: Sequence[str]) -> Iterator[Finding]:
        """The jumps, if there were any."""
        if self.jumps:
            times = "" if self.jumps.count == 1 else f" {self.jumps.count:,} times, by up to"
            message = f"the position in {subject} jumps{times} {self.longest:.3g} m"
            axes = [*columns[self._axis :], *columns[: self._axis]]
            yield subject.finding("pose_jump", message, self.jumps, "fields", axes)
