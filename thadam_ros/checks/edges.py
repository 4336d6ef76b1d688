"""Checks on the values of one TF edge: two publishers at odds, and a static one that changes."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from thadam_ros.model.arrays import Array, Ints, Mask, floats_of
from thadam_ros.model.findings import Episodes
from thadam_ros.model.times import SECOND
from thadam_ros.signals.shapes import TableShape

AT_ONCE = SECOND
"""Two values that come within this time are those of two publishers."""
_DIFFERENT = 0.01
"""In metres, or in radians."""
_ROUNDING = 1e-6
_SPIKE_FACTOR = 2
_ALIKE_WITHIN = 0.35
_UNEVEN_FACTOR = 1.8
_FEWEST_SPIKES = 10
_TELLING_SHARE = 0.75
_NEARLY_HALF_A_TURN = 2.6
_AROUND = 2


def poses_of(rows: pa.RecordBatch, shape: TableShape, chosen: Ints | slice) -> Array:
    """A column for each transform: its translation, and its quaternion scaled to about radians."""
    poses = np.array([floats_of(rows[name])[chosen] for name in shape.transform])
    poses[3:] *= 2
    return poses


def _steps(first: Array, second: Array) -> Array:
    """From each pose to its partner. A quaternion and its negative are one rotation."""
    steps: Array = second - first
    is_opposite = np.einsum("i...,i...->...", first[3:], second[3:]) < 0
    if is_opposite.any():
        steps[3:] = np.where(is_opposite, -second[3:] - first[3:], steps[3:])
    return steps


def _sizes(steps: Array) -> Array:
    sizes: Array = np.sqrt(np.einsum("ij,ij->j", steps, steps))
    return sizes


def _angles(steps: Array) -> Array:
    angles: Array = 4 * np.arcsin(np.minimum(_sizes(steps[3:]) / 4, 1))
    return angles


def describe_step(step: Array) -> str:
    """How far apart two poses are, such as `2 m and 0.1 rad`."""
    sizes = {"m": float(_sizes(step[:3, None])[0]), "rad": float(_angles(step[:, None])[0])}
    least = max(sizes.values()) / 100
    return " and ".join(f"{size:.3g} {unit}" for unit, size in sizes.items() if size > least)


class Rivalry:
    """Finds an edge that keeps leaping to one other value and back.

    Noise does not leap the same way each time. A reading that flickers does, but at random moments
    of an even flow, whereas two publishers each keep their own rate.
    """

    def __init__(self) -> None:
        self.when = Episodes()
        self.step: Array = np.zeros(7)
        """The last leap of a rival."""
        self._spikes = 0
        self._count = 0
        self._times: Ints = np.zeros((3, 0), np.int64)
        """The log times, the stamps and the parents of the last few transforms."""
        self._poses: Array = np.zeros((7, 0))
        self._last_leap: Array = np.zeros((7, 1))
        self._last_numbers: Ints = np.array([-(2**40), -(2**30)])

    def add(self, log_times: Ints, stamps: Ints, parents: Ints, poses: Array) -> None:
        """Take in the next transforms."""
        first_number = self._count - self._poses.shape[1]
        self._count += len(stamps)
        times = np.hstack([self._times, [log_times, stamps, parents]])
        poses = np.hstack([self._poses, poses])
        self._times = times[:, -2 * _AROUND :].copy()
        self._poses = poses[:, -2 * _AROUND :].copy()
        with np.errstate(all="ignore"):
            spikes = _spikes_in(poses, times[2])
            if len(spikes):
                self._add_spikes(spikes, first_number + spikes, times, poses)

    def _add_spikes(self, spikes: Ints, numbers: Ints, times: Ints, poses: Array) -> None:
        here = poses[:, spikes]
        leaps = (_steps(here, poses[:, spikes - 1]) + _steps(here, poses[:, spikes + 1])) / 2
        before = np.hstack([self._last_leap, leaps[:, :-1]])
        is_alike = _sizes(np.abs(leaps) - np.abs(before)) < _ALIKE_WITHIN * _sizes(leaps)
        numbers = np.append(self._last_numbers, numbers)
        # A rotor that makes half a turn between two transforms leaps as regularly.
        is_spinning = (_angles(leaps) > _NEARLY_HALF_A_TURN) & (_sizes(leaps[:3]) < _DIFFERENT)
        is_regular = (np.diff(numbers, 2) == 0) & ~is_spinning
        intervals = sliding_window_view(np.diff(times[1]), 2 * _AROUND)[spikes - _AROUND]
        is_uneven = intervals.max(axis=1) > _UNEVEN_FACTOR * intervals.min(axis=1)
        is_telling = is_alike & (is_regular | is_uneven)
        self._spikes += len(spikes)
        self._last_leap = leaps[:, -1:]
        self._last_numbers = numbers[-2:]
        self.when.add(times[0, spikes[is_telling]])
        if is_telling.any():
            self.step = leaps[:, is_telling][:, -1]

    def __bool__(self) -> bool:
        when = self.when
        is_many = when.count >= max(_FEWEST_SPIKES, _TELLING_SHARE * self._spikes)
        return is_many and when.end - when.start >= AT_ONCE


def _spikes_in(poses: Array, parents: Ints) -> Ints:
    """Which poses are far from both their neighbours, which are near to each other."""
    sizes = _sizes(_steps(poses[:, :-1], poses[:, 1:]))
    sizes[np.diff(parents) != 0] = 0
    least = np.minimum(sizes[:-1], sizes[1:])
    places = np.flatnonzero(least > _DIFFERENT) + 1
    places = places[(places >= _AROUND) & (places < poses.shape[1] - _AROUND)]
    across = _sizes(_steps(poses[:, places - 1], poses[:, places + 1]))
    spikes: Ints = places[least[places - 1] > _SPIKE_FACTOR * across]
    return spikes


class StaticValues:
    """What /tf_static has said of one frame."""

    def __init__(self) -> None:
        self.changes = Episodes()
        self.first_heard = 0
        self.first: tuple[str, Array] | None = None
        self.second: tuple[str, Array] | None = None
        """The first parent and pose that differ from those before."""
        self.last: tuple[str, Array] | None = None
        self._has_third = False

    def add(self, log_times: Ints, codes: Ints, parents: list[str], poses: Array) -> None:
        """Take in the next transforms, whose parents are given as places in `parents`."""
        self.first_heard = self.first_heard if self.first else int(log_times[0])
        self.first = self.first or (parents[codes[0]], poses[:, :1])
        names = np.array(parents, object)[codes]

        def differ_from(parent: Array | str, pose: Array) -> Mask:
            differ: Mask = (names != parent) | (_sizes(_steps(pose, poses)) > _ROUNDING)
            return differ

        parent, pose = self.last or self.first
        is_change = differ_from(np.append(parent, names[:-1]), np.hstack([pose, poses[:, :-1]]))
        self.changes.add(log_times[is_change])
        if is_change.any() and not self.second:
            place = int(np.argmax(is_change))
            self.second = names[place], poses[:, place : place + 1]
        if self.second:
            self._has_third |= bool((differ_from(*self.first) & differ_from(*self.second)).any())
        self.last = names[-1], poses[:, -1:].copy()

    @property
    def has_rival(self) -> bool:
        """Whether it was given two values at once, and has had no other."""
        return not self._has_third and self.changes.start - self.first_heard < AT_ONCE

    def describe_change(self) -> str:
        """How far its second value is from its first."""
        assert self.first
        assert self.second
        return describe_step(_steps(self.first[1], self.second[1])[:, 0])

    def distance_to(self, extremes: Array) -> str | None:
        """How far the furthest of some poses is from its last value, unless all agree with it."""
        assert self.last
        steps = _steps(self.last[1], extremes)
        sizes = np.nan_to_num(_sizes(steps), posinf=0)
        return describe_step(steps[:, np.argmax(sizes)]) if sizes.max() > _DIFFERENT else None


def extremes_of(known: Array | None, poses: Array) -> Array:
    """Of all poses so far, those that have the least or the greatest of any number."""
    both = poses if known is None else np.hstack([known, poses])
    return both[:, np.append(both.argmin(axis=1), both.argmax(axis=1))]
