"""Checks on the messages of one frame or one set of joints, each against those before it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from thadam_ros.model.arrays import Array, Ints, Mask
from thadam_ros.model.findings import Episodes, Finding, Severity, finding, format_span
from thadam_ros.model.times import SECOND

_SMALLEST_STEP_BACK = SECOND // 1000
_FROZEN_SPAN = SECOND
_FROZEN_MESSAGES = 5
_SMALLEST_JUMP = 1.0
_SLOWEST_JUMP = 5.0
_JUMP_FACTOR = 5


class Stamps:
    """Finds header stamps that go back or stand still."""

    def __init__(self) -> None:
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
        """Take in the next messages. A stamp of 0 means that there is none."""
        if not stamps.all():
            log_times = log_times[stamps != 0]
            stamps = stamps[stamps != 0]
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
            self._note_repeats(log_times, steps != 0)
        self._changes += int(np.count_nonzero(steps))
        self.count += len(stamps)
        self._stamp = int(stamps[-1])

    def _note_repeats(self, log_times: Ints, is_change: Mask) -> None:
        rows = np.arange(len(log_times))
        last_change = np.maximum.accumulate(np.where(is_change, rows, -1 - self._repeats))
        since = np.where(last_change >= 0, log_times[np.maximum(last_change, 0)], self._changed_at)
        repeats = rows - last_change
        is_frozen = (repeats >= _FROZEN_MESSAGES) & (log_times - since >= _FROZEN_SPAN)
        if is_frozen.any() and not self.frozen:
            first = int(np.argmax(is_frozen))
            changes = self._changes + int(is_change[:first].sum())
            self.ran_before_freezing = 2 * changes > self.count + first - repeats[first] + 2
        self.frozen.add(since[is_frozen], log_times[is_frozen])
        self._repeats = int(repeats[-1])
        self._changed_at = int(since[-1])

    def findings(self, topic: str, subject: str, has_one_publisher: bool) -> Iterator[Finding]:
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
            yield finding("stamp_backwards", topic, message, self.backwards, severity)
        if self.frozen:
            span = format_span(self.frozen.longest)
            message = f"the stamps of {subject} stand still for {span} while messages keep coming"
            severity = "error" if has_one_publisher and self.ran_before_freezing else "warning"
            yield finding("stamp_frozen", topic, message, self.frozen, severity)


class Motion:
    """Finds a position that moves far more in one step than it did in the step before."""

    def __init__(self) -> None:
        self.jumps = Episodes()
        self.longest = 0.0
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
            metres = np.sqrt((np.diff(axes, prepend=place) ** 2).sum(axis=0))
            moved = np.flatnonzero(metres)
            if not len(moved):
                self._step = (0.0, 1.0) if math.isinf(self._step[0]) else self._step
                return
            if moved[0] > 0 and math.isinf(self._step[0]):
                self._step = (0.0, 1.0)
            seconds = np.maximum(np.diff(log_times, prepend=time)[moved] / SECOND, 1e-9)
            self._find_jumps(log_times[moved], metres[moved], seconds)

    def _find_jumps(self, log_times: Ints, metres: Array, seconds: Array) -> None:
        stretch = np.maximum(seconds / np.append(self._step[1], seconds[:-1]), 1)
        expected = np.append(self._step[0], metres[:-1]) * stretch
        is_far = metres > np.maximum(_SMALLEST_JUMP, _JUMP_FACTOR * expected)
        is_jump = is_far & (metres > _SLOWEST_JUMP * seconds)
        self.jumps.add(log_times[is_jump])
        self.longest = float(metres[is_jump].max(initial=self.longest))
        self._step = (float(metres[-1]), float(seconds[-1]))

    def findings(self, topic: str, subject: str) -> Iterator[Finding]:
        """The jumps, if there were any."""
        if self.jumps:
            times = "" if self.jumps.count == 1 else f" {self.jumps.count:,} times, by up to"
            message = f"the position in {subject} jumps{times} {self.longest:.3g} m"
            yield finding("pose_jump", topic, message, self.jumps)
