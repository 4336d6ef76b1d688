"""The points of a plot's lines, in bounded memory, as plain data for plots.js."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from thadam_ros.model.arrays import Array, Ints
from thadam_ros.model.times import SECOND
from thadam_ros.timing.gaps import GapFinder
from thadam_ros.timing.losses import SHORTEST_GAP

Plain = dict[str, Any]
_LARGEST = 1e280
_SILENCE_FACTOR = 20
_FIRST_STEPS = 1000


class Points:
    """Points that are thinned as they come. Each stretch keeps its lowest and its highest.

    A path on a map has `both_axes`, and keeps its extremes in x too.
    """

    def __init__(self, most: int, both_axes: bool = False) -> None:
        self.x: Array = np.zeros(0)
        self.y: Array = np.zeros(0)
        self._most = most
        self._both_axes = both_axes
        self._stretch = 1

    def add(self, x: Array, y: Array) -> None:
        """Take in the next points. One that is not finite breaks the line."""
        x, y = self._extremes(x, np.where(np.abs(y) < _LARGEST, y, np.nan), self._stretch)
        self.x = np.concatenate([self.x, x])
        self.y = np.concatenate([self.y, y])
        self.thin(self._most)

    def thin(self, most: int) -> None:
        """Keep at most this many points."""
        step = (8 if self._both_axes else 4) + 2 * bool(np.isnan(self.y).any())
        while len(self.x) > max(most, 2 * step):
            self.x, self.y = self._extremes(self.x, self.y, step)
            self._stretch = max(self._stretch * 2, step)

    def _extremes(self, x: Array, y: Array, stretch: int) -> tuple[Array, Array]:
        if stretch == 1 or not len(y):
            return x, y
        starts = np.arange(0, len(y), stretch)
        holes = np.flatnonzero(np.isnan(y))
        kept = [np.array([0, len(y) - 1]), holes[np.diff(holes // stretch, prepend=-1) != 0]]
        for values in (x, y) if self._both_axes else (y,):
            padded = np.append(values, np.full(-len(y) % stretch, np.nan)).reshape(-1, stretch)
            kept.append(starts + np.where(np.isnan(padded), np.inf, padded).argmin(axis=1))
            kept.append(starts + np.where(np.isnan(padded), -np.inf, padded).argmax(axis=1))
        rows = np.unique(np.concatenate(kept))
        return x[rows], y[rows]

    def plain(self, label: str, most: int) -> Plain:
        """At most this many, rounded."""
        self.thin(most)
        return {"label": label, "x": rounded(self.x), "y": rounded(self.y)}


class Line(Points):
    """Values over seconds, which are not joined across a gap.

    Between the two seconds of its `focus`, it keeps as many points again.
    """

    def __init__(self, most: int, focus: tuple[float, float] | None = None) -> None:
        super().__init__(most)
        self._focus = focus or (math.inf, math.inf)
        self._near = Points(most)
        self._gap_starts: Ints = np.zeros(0, np.int64)
        self._finder = GapFinder(self._note_gaps)
        self._silences = _Silences(most)

    def _note_gaps(self, starts: Ints) -> None:
        self._gap_starts = np.append(self._gap_starts, starts)[: self._most]

    def add(self, x: Array, y: Array) -> None:
        if len(x):
            super().add(x, y)
            times = _nanoseconds(x)
            self._finder.add(times)
            self._silences.add(times)
            if (is_near := self._is_near(x)).any():
                self._near.add(x[is_near], y[is_near])

    def _is_near(self, x: Array) -> Array:
        is_near: Array = (x >= self._focus[0]) & (x <= self._focus[1])
        return is_near

    def plain(self, label: str, most: int, is_exact: bool = False) -> Plain:
        """At most this many points, and the places of those that come after a gap."""
        self.thin(most)
        self._near.thin(most)
        is_far = ~self._is_near(self.x)
        x = np.append(self.x[is_far], self._near.x)
        y = np.append(self.y[is_far], self._near.y)
        order = np.argsort(x, kind="stable")
        x, y = x[order], y[order]
        listed = _listed if is_exact else rounded
        return {"label": label, "x": listed(x), "y": listed(y), "gaps": self._gaps(x).tolist()}

    def _gaps(self, x: Array) -> Ints:
        if len(x) < 2:
            return np.zeros(0, np.int64)
        starts = self._gap_starts if self._finder.finish().interval else self._silences.starts()
        places = np.searchsorted(_nanoseconds(x), starts, "right")
        return np.intersect1d(places, np.arange(1, len(x)))


class _Silences:
    """Where there is no rate to keep, a gap is a silence that is far longer than the usual step."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._last: Ints = np.zeros(0, np.int64)
        self._first_steps: Ints = np.zeros(0, np.int64)
        self._longest: Ints = np.zeros((2, 0), np.int64)
        """A row of their starts, and a row of their lengths."""

    def add(self, times: Ints) -> None:
        times = np.append(self._last, times)
        self._last = times[-1:]
        steps = np.diff(times)
        if wanted := _FIRST_STEPS - len(self._first_steps):
            self._first_steps = np.append(self._first_steps, steps[steps > 0][:wanted])
        if len(long := np.flatnonzero(steps > SHORTEST_GAP)):
            both = np.hstack([self._longest, [times[long], steps[long]]])
            self._longest = both[:, np.argsort(both[1])[-self._most :]]

    def starts(self) -> Ints:
        starts, lengths = self._longest
        usual = np.median(self._first_steps) if len(starts) else 0
        gaps: Ints = starts[lengths > _SILENCE_FACTOR * usual]
        return gaps


def _nanoseconds(seconds: Array) -> Ints:
    times: Ints = np.rint(seconds * SECOND).astype(np.int64)
    return times


def _listed(values: Array) -> list[float | None]:
    return [value if abs(value) < _LARGEST else None for value in values.tolist()]


def rounded(values: Array) -> list[float | None]:
    """With the digits that their smaller steps need, whatever outliers there are."""
    finite = values[np.abs(values) < _LARGEST]
    scales = [np.abs(np.diff(finite)) / 100, np.abs(finite) / 1000]
    least = min((np.quantile(own[own > 0], 0.1) for own in scales if own.any()), default=1)
    decimals = min(max(-math.floor(math.log10(least)), 0), 12)
    return _listed(np.round(np.clip(values, -_LARGEST, _LARGEST), decimals))
