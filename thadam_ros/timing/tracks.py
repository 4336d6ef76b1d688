"""A summary of the times that one topic showed on one clock, in the order of its messages."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from thadam_ros.model.arrays import Array, Ints, Mask
from thadam_ros.model.times import SECOND

JITTER = SECOND
"""Times that fall behind by no more than this are merely out of order, as two publishers' are."""

STRETCH = np.dtype(
    [
        (name, "i8")
        for name in (
            "first_position", "first", "first_log_time", "last_position", "last", "last_log_time",
            "low", "high", "count", "hole",
        )
    ]
)  # fmt: skip
"""Consecutive messages whose times neither go back nor jump ahead. `hole` is their longest step."""

_MAX_STRETCHES = 2**14
_FLOW_FACTOR = 5
_FEW = 5
_SHUFFLED_SHARE = 0.25
_SHUFFLED_SHARE_WHEN_FULL = 0.05


class Track:
    """Its stretches may be added in any order. Jumps ahead are overlooked if there are too many."""

    def __init__(self, stretches: Array | None = None) -> None:
        self.is_shuffled = False
        """Whether its times go back so often that their order shows nothing."""
        self._parts = [] if stretches is None else [stretches]
        self._count = 0
        self._room = _MAX_STRETCHES
        self._longest_step = JITTER

    def add(self, positions: Ints, times: Ints, log_times: Ints, fences: Ints) -> None:
        """Take in some messages. Others may be added between them at the positions `fences`."""
        steps = np.diff(times)
        is_break = (steps < -JITTER) | (steps > self._longest_step) | (np.diff(positions) < 0)
        if len(fences):
            is_break |= np.diff(np.searchsorted(fences, positions)) != 0
        firsts = np.append(0, np.flatnonzero(is_break) + 1)
        lasts = np.append(firsts[1:], len(times)) - 1
        ends = [
            column[rows] for rows in (firsts, lasts) for column in (positions, times, log_times)
        ]
        extremes = (np.minimum.reduceat(times, firsts), np.maximum.reduceat(times, firsts))
        holes = np.maximum.reduceat(np.append(np.where(is_break, 0, steps), 0), firsts)
        columns = [*ends, *extremes, lasts + 1 - firsts, holes]
        self._extend(np.stack(columns, axis=1).view(STRETCH)[:, 0])

    def merge(self, other: Track) -> None:
        """Take in the track of other messages of its topic."""
        self.is_shuffled |= other.is_shuffled
        self._extend(other.stretches())

    @property
    def count(self) -> int:
        """How many messages it has."""
        return int(self.stretches()["count"].sum())

    def is_apart_from(self, other: Track) -> bool:
        """Whether all of one's messages come before all of the other's."""
        first, second = sorted(
            (self.stretches(), other.stretches()), key=lambda own: own[0]["first_position"]
        )
        return bool(first["last_position"].max() < second[0]["first_position"])

    def _extend(self, stretches: Array) -> None:
        self._parts.append(stretches)
        self._count += len(stretches)
        if self._count > self._room:
            self._shrink()

    def _shrink(self) -> None:
        kept = self.stretches()
        steps = steps_between(kept)
        if 2 * len(kept) > _MAX_STRETCHES:
            self.is_shuffled |= _falls_often(kept, _SHUFFLED_SHARE_WHEN_FULL)
            self._longest_step = max(self._longest_step, int(np.quantile(steps, 0.75)))
        self._parts = [self.stretches()]
        self._count = len(self._parts[0])
        self._room = max(_MAX_STRETCHES, 2 * self._count)

    def stretches(self) -> Array:
        """All of them, in the order of their positions."""
        if len(self._parts) == 1 and len(self._parts[0]) == 1:
            return self._parts[0]
        parts = np.concatenate(self._parts)
        parts = parts[np.argsort(parts["first_position"], kind="stable")]
        if self.is_shuffled:
            return _joined(parts, np.zeros(len(parts) - 1, bool))
        return _bridged(parts, self._longest_step)


class Flow:
    """A track as it would be without its wild times, and without the silences that are usual."""

    def __init__(self, track: Track) -> None:
        self.pieces = track.stretches()
        """The track's own stretches."""
        self.interval = _usual_interval(self.pieces)
        self.is_shuffled = track.is_shuffled or _falls_often(self.pieces, _SHUFFLED_SHARE)
        longest_step = max(_FLOW_FACTOR * self.interval, JITTER)
        self.stretches = usual = _bridged(self.pieces, longest_step)
        if len(usual) > 1:
            self.stretches = _bridged(usual[~_are_wild(usual)], longest_step)

    @property
    def is_dense(self) -> bool:
        """Whether it has messages often enough to show what the clock did within a second."""
        return 0 < self.interval <= JITTER and not self.is_shuffled


def steps_between(stretches: Array) -> Ints:
    """How far the time moves from each stretch to the next."""
    steps: Ints = stretches["first"][1:] - stretches["last"][:-1]
    return steps


def ends_of(stretches: Array) -> Iterator[Array]:
    """A stretch for each one's first message, and then one for each one's last."""
    for end in ("first", "last"):
        message = [stretches[name] for name in (f"{end}_position", end, f"{end}_log_time")]
        ones = np.ones(len(stretches), int)
        columns = [*message, *message, stretches[end], stretches[end], ones, 0 * ones]
        yield np.stack(columns, axis=1).view(STRETCH)[:, 0]


def _bridged(stretches: Array, longest_step: int) -> Array:
    steps = steps_between(stretches)
    return _joined(stretches, (steps < -JITTER) | (steps > longest_step))


def _joined(stretches: Array, is_break: Mask) -> Array:
    """One stretch for each group of them that no break parts."""
    if is_break.all():
        return stretches
    firsts = np.append(0, np.flatnonzero(is_break) + 1)
    lasts = np.append(firsts[1:], len(stretches)) - 1
    joined: Array = stretches[firsts]
    for name in ("last_position", "last", "last_log_time"):
        joined[name] = stretches[name][lasts]
    for name, combine in (("low", np.minimum), ("high", np.maximum), ("count", np.add)):
        joined[name] = combine.reduceat(stretches[name], firsts)
    bridges = np.append(np.where(is_break, 0, steps_between(stretches)), 0)
    joined["hole"] = np.maximum.reduceat(np.maximum(stretches["hole"], bridges), firsts)
    return joined


def _falls_often(stretches: Array, share: float) -> bool:
    falls = np.count_nonzero(steps_between(stretches) < -JITTER)
    return bool(falls > max(_FEW, share * stretches["count"].sum()))


def _usual_interval(stretches: Array) -> int:
    """About the median step forward, or 0 if there is none."""
    inner = stretches["count"] - 1
    if len(stretches) == 1:
        return int(stretches["high"][0] - stretches["low"][0]) // max(int(inner[0]), 1)
    lengths = (stretches["high"] - stretches["low"]) // np.maximum(inner, 1)
    intervals = np.append(lengths, steps_between(stretches))
    weights = np.append(inner, np.ones(len(stretches) - 1, np.int64)) * (intervals > 0)
    order = np.argsort(intervals)
    totals = np.cumsum(weights[order])
    return int(intervals[order[np.searchsorted(totals, totals[-1] / 2)]]) if totals[-1] else 0


def _are_wild(stretches: Array) -> Mask:
    """Which are brief and out of order, while the times go on around them."""
    steps = steps_between(stretches)
    is_out_of_order = np.append(False, steps < -JITTER) | np.append(steps < -JITTER, False)
    is_brief = (stretches["count"] <= _FEW) | (stretches["high"] - stretches["low"] <= JITTER)
    is_wild: Mask = is_out_of_order & (stretches["count"] == 1)
    around = stretches["first"][2:] - stretches["last"][:-2]
    is_wild[1:-1] = (is_out_of_order & is_brief)[1:-1] & (around > 0)
    return is_wild & ~is_wild.all()
