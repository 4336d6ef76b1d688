"""Checks on the numbers of one sensor, frame or set of joints: NaN, and values that stand still."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from thadam_ros.checks.series import Subject
from thadam_ros.model.arrays import Array, Ints, Mask, is_null, list_lengths, offsets_of, to_numpy
from thadam_ros.model.findings import Episodes, Finding, Severity, counted, format_span, some_of
from thadam_ros.model.times import SECOND
from thadam_ros.signals.shapes import TableShape

_FEWEST_CHANGES = 4
_NOISY_STEPS = 20
_CHANGING_SHARE = 0.9
_TURNING_SHARE = 0.4
_STILL_STEPS = 10
_STILL_SPAN = SECOND

Columns = dict[str, tuple[Array, Mask | None]]
"""Each column's values, and which of them are there if not all are."""


class NotFinite:
    """When one field is NaN or infinite, and whether that looks like a way to say "none"."""

    def __init__(self) -> None:
        self.after_finite = Episodes()
        self.was_finite = False
        self.was_nan_first = False
        self.span = (0, 0)
        """The log times of its first and its last value."""
        self._count = 0
        self._changes = Episodes()
        """By the numbers of the values, which a simulator's pause does not spread out."""
        self._is_finite: bool | None = None

    def add(self, log_times: Ints, is_finite: Mask) -> None:
        """Take in the next values that are not null."""
        if not len(log_times):
            return
        if self._is_finite is None:
            self._is_finite = self.was_finite = bool(is_finite[0])
            self.was_nan_first = not self.was_finite
            self.span = (int(log_times[0]), 0)
        self.span = (self.span[0], int(log_times[-1]))
        first = self._count
        self._count += len(log_times)
        if self._is_finite and is_finite.all():
            return
        has_been_finite = np.logical_or.accumulate(is_finite) | self.was_finite
        self.after_finite.add(log_times[has_been_finite & ~is_finite])
        self._changes.add(first + np.flatnonzero(np.diff(is_finite, prepend=self._is_finite)))
        self.was_finite = bool(has_been_finite[-1])
        self._is_finite = bool(is_finite[-1])

    @property
    def is_never_finite(self) -> bool:
        """Whether it has had values, and none of them finite."""
        return self.was_nan_first and not self.was_finite

    @property
    def is_habit(self) -> bool:
        """Whether it goes in and out all through."""
        changes = self._changes
        is_spread = 2 * (changes.end - changes.start) >= self._count
        return changes.count >= _FEWEST_CHANGES and is_spread

    def severity(self, is_measured: bool, may_be_meant: bool) -> Severity | None:
        """How grave it is in a sensor's measurement, or in a field whose meaning is not known."""
        if not self.after_finite:
            return None
        if self.is_habit:
            return "warning" if is_measured else None
        may_be_meant |= self.was_nan_first or self._changes.count >= _FEWEST_CHANGES - 1
        return "warning" if may_be_meant and not is_measured else "error"

    @property
    def is_gone(self) -> bool:
        """Whether it had been finite, and has stayed NaN since."""
        changes = self._changes
        is_long = self._count - changes.end > _STILL_STEPS
        return bool(self.after_finite) and not self._is_finite and is_long


class Stillness:
    """Finds a noisy value that stops changing. It is noisy if its steps keep turning round.

    With an `order` of 2 it is the changes of those steps that must, as for noise on top of a trend.
    """

    def __init__(self, order: int, rests_at_zero: bool = True) -> None:
        self._rests_at_zero = rests_at_zero
        self.episodes = Episodes()
        self._order = order
        self._times: Ints = np.zeros(0, np.int64)
        self._values: Array = np.zeros(0)
        self._still_since: int | None = None

    def add(self, log_times: Ints, values: Array) -> None:
        """Take in the next values."""
        if not len(values):
            return
        known = len(self._values)
        values = np.concatenate([self._values, values])
        times = np.concatenate([self._times, log_times])
        tail = slice(-(_NOISY_STEPS + _STILL_STEPS + 2), None)
        self._times = times[tail].copy()
        self._values = values[tail].copy()
        is_change = values[1:] != values[:-1]
        if is_change.all() or not (self._still_since is not None or is_change.any()):
            self._still_since = None
            return
        firsts = np.append(0, np.flatnonzero(is_change) + 1)
        lasts = np.append(firsts[1:], len(values)) - 1
        is_long = (lasts - firsts >= _STILL_STEPS) & (lasts >= known)
        is_long &= np.isfinite(values[firsts]) & ((values[firsts] != 0) | (not self._rests_at_zero))
        firsts, lasts = firsts[is_long], lasts[is_long]
        starts = times[firsts]
        is_stuck = self._were_noisy(values, firsts)
        if self._still_since is not None and len(firsts) and firsts[0] < known:
            is_stuck[0] = True
            starts[0] = self._still_since
        goes_on = is_stuck.any() and is_stuck[-1] and lasts[-1] == len(values) - 1
        self._still_since = int(starts[-1]) if goes_on else None
        is_found = is_stuck & (times[lasts] - starts >= _STILL_SPAN)
        self.episodes.add(starts[is_found], times[lasts[is_found]])

    def _were_noisy(self, values: Array, ends: Ints) -> Mask:
        places = ends[:, None] + np.arange(-_NOISY_STEPS - 1, 0)
        before = values[np.maximum(places, 0)]
        with np.errstate(all="ignore"):
            changing = (np.abs(np.diff(before)) > 0).mean(axis=1)
            # Rounding makes the steps of a smooth curve differ in their last bits.
            steps = np.diff(before, self._order)
            signs = np.sign(steps) * (
                np.abs(steps) > 1e-6 * np.abs(np.diff(before)).max(axis=1)[:, None]
            )
            turning = (signs[:, 1:] * signs[:, :-1] < 0).mean(axis=1)
        noisy: Mask = (
            (places[:, 0] >= 0) & (changing >= _CHANGING_SHARE) & (turning >= _TURNING_SHARE)
        )
        return noisy


def numbers_of(rows: pa.RecordBatch, shape: TableShape) -> Columns:
    """The numbers that are checked of some rows. A list stands as one number."""
    numbers: Columns = {}
    for name in shape.numbers:
        column = rows[name]
        if pa.types.is_list(column.type):
            numbers[name] = _sums(column), list_lengths(column) > 0
        else:
            numbers[name] = to_numpy(column), ~is_null(column) if column.null_count else None
    for name in numbers.keys() & shape.fix[:2]:
        numbers[name] = numbers[name][0], ~(shape.fix_status(rows) < 0)
    if {"range", "min_range", "max_range"} <= numbers.keys():
        # A ranger reports one of its limits for as long as it sees nothing.
        value, least, most = (numbers[name][0] for name in ("range", "min_range", "max_range"))
        numbers["range"] = (
            np.where((least < most) & ((value <= least) | (value >= most)), 0, value),
            numbers["range"][1],
        )
    return numbers


def _sums(lists: pa.Array) -> Array:
    """The sum of each list's finite numbers, or NaN if all that it has is NaN."""
    values = to_numpy(lists.flatten())
    lengths = list_lengths(lists)
    starts = offsets_of(lengths)[:-1][lengths > 0]
    sums = np.zeros(len(lists))
    if len(values):
        is_finite = np.isfinite(values)
        if is_finite.all():
            sums[lengths > 0] = np.add.reduceat(values, starts, dtype=float)
        else:
            own = np.add.reduceat(np.where(is_finite, values, 0), starts, dtype=float)
            sums[lengths > 0] = np.where(
                np.logical_and.reduceat(np.isnan(values), starts), np.nan, own
            )
    return sums


def _kept(mask: Mask | np.bool_, times: Ints, values: Array) -> tuple[Ints, Array]:
    return (times, values) if mask.all() else (times[mask], values[mask])


class Numbers:
    """The checks on the numbers of one series, through the whole recording."""

    def __init__(self, shape: TableShape, is_sensed: bool) -> None:
        """Values that stand still are looked for only if they are `is_sensed`."""
        self._shape = shape
        self._not_finite = {name: NotFinite() for name in shape.numbers}
        self._stillness = {
            name: Stillness(2 if name in shape.measured else 1, name not in shape.never_zero)
            for name in shape.numbers
            if is_sensed and name not in shape.may_stand_still
        }
        self._stamp = 0

    def add(self, log_times: Ints, stamps: Ints, numbers: Columns, rows: Ints | slice) -> None:
        """Take in these `rows` of some `numbers`."""
        goes_on = np.diff(stamps, prepend=self._stamp) != 0
        self._stamp = int(stamps[-1])
        for name, (every, are_there) in numbers.items():
            values = every[rows]
            is_there = np.True_ if are_there is None else are_there[rows]
            is_finite = ~np.isnan(values) if name in self._shape.may_be_nan else np.isfinite(values)
            self._not_finite[name].add(*_kept(is_there, log_times, is_finite))
            if name in self._stillness:
                self._stillness[name].add(*_kept(goes_on & is_there, log_times, values))

    def findings(
        self, subject: Subject, declared_absent: Callable[[str, Collection[str]], set[str]]
    ) -> Iterator[Finding]:
        """What they showed. `declared_absent` says which of a topic's columns are not measured."""
        yield from self._turned_nan(subject)
        never = {name for name in self._shape.measured if self._not_finite[name].is_never_finite}
        # A magnetometer with fewer than three axes has NaN in the others.
        field = {name for name in self._shape.measured if name.startswith("magnetic_field")}
        never -= set() if field <= never else field
        if names := sorted(never and never - declared_absent(subject.topic, never)):
            message = f"{subject} has NaN in {some_of(names)} from its first message to its last"
            when = Episodes.of(*self._not_finite[names[0]].span)
            yield subject.finding("always_nan", message, when, "fields", names)
        if stuck := {name: own.episodes for name, own in self._stillness.items() if own.episodes}:
            when = min(stuck.values(), key=lambda own: own.start)
            message = (
                f"{subject} repeats the same {some_of(list(stuck))} for "
                f"{format_span(when.longest)}, which had been noisy, while its stamps go on"
            )
            yield subject.finding("values_frozen", message, when, "fields", list(stuck))

    def _turned_nan(self, subject: Subject) -> Iterator[Finding]:
        shape = self._shape
        may_be_meant = shape.means_nan(subject.topic)
        grades: dict[Severity | None, list[str]] = {}
        for name, watcher in self._not_finite.items():
            is_measured = name in shape.measured
            if name not in shape.may_be_nan:
                severity = watcher.severity(is_measured, may_be_meant)
                grades.setdefault(severity, []).append(name)
            elif is_measured and watcher.is_gone:
                grades.setdefault("warning", []).append(name)
        for severity, names in grades.items():
            if severity:
                when = min(
                    (self._not_finite[name].after_finite for name in names),
                    key=lambda own: (own.start, -own.count),
                )
                rows = counted(
                    max(self._not_finite[name].after_finite.count for name in names), "row"
                )
                message = f"{subject} has NaN or infinity in {some_of(names)}, in {rows}"
                found = subject.finding("not_finite", message, when, "fields", names)
                yield replace(found, severity=severity)
