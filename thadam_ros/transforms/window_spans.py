"""Which windows each partial belongs to, and taking them in pieces when the windows close.

A partial is kept once for all the overlapping windows that its rows join. It is copied for each
window only when that closes, and only so many copies exist at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thadam_ros.model.arrays import Ints, Mask

MAX_PAIRS = 100_000
"""How many (partial, window) pairs are held at once."""
_BELOW_ALL = -(2**63)


class Spans(NamedTuple):
    """For some partials: the index of each, its run, and the first and last of its windows."""

    partials: Ints
    runs: Ints
    firsts: Ints
    lasts: Ints

    @property
    def lengths(self) -> Ints:
        """How many windows each has."""
        return self.lasts - self.firsts + 1

    def cut(self, floors: Ints | int) -> tuple[Spans, Spans]:
        """The parts of the spans that are below their floors, and the other parts."""
        floors = np.clip(floors, self.firsts, self.lasts + 1)
        below = self._replace(lasts=floors - 1)
        above = self._replace(firsts=floors)
        return below._without_empty(), above._without_empty()

    def _without_empty(self) -> Spans:
        kept = self.firsts <= self.lasts
        return Spans(*(column[kept] for column in self))


class Closings(NamedTuple):
    """Each time that a run's floor was raised, in order: to where, by which row, and why."""

    runs: Ints
    floors: Ints
    rows: Ints
    reasons: Ints

    def keep(self, kept: Mask) -> Closings:
        """Some of them."""
        return Closings(*(column[kept] for column in self))

    def floors_of(self, runs: Ints) -> Ints:
        """The highest floor of each of these runs."""
        numbers, places = np.unique(self.runs, return_inverse=True)
        highest = np.full(len(numbers), _BELOW_ALL)
        np.maximum.at(highest, places, self.floors)
        found = np.minimum(np.searchsorted(numbers, runs), len(numbers) - 1)
        return np.where(numbers[found] == runs, highest[found], _BELOW_ALL)

    def first_above(self, runs: Ints, windows: Ints) -> Ints:
        """For each closed window, the first closing of its run whose floor is above it."""
        count = len(self.floors)
        # Closings and windows are sorted together, by run and then by floor or window number.
        all_runs = np.concatenate([self.runs, runs])
        order = np.lexsort((np.concatenate([self.floors, windows]), all_runs))
        # The sort is stable, so a closing at a window's own number comes before it and is passed.
        closing_places = np.flatnonzero(order < count)
        window_places = np.flatnonzero(order >= count)
        next_places = closing_places[np.searchsorted(closing_places, window_places)]
        found = np.empty(len(runs), np.int64)
        found[order[window_places] - count] = order[next_places]
        return found


def in_pieces(closed: Spans, closings: Closings) -> Iterator[tuple[Spans, Closings]]:
    """The spans in pieces that hold whole windows: by closing row, and within a row by window."""
    if not len(closed.runs):
        return
    first_row, last_row = closings.rows[[0, -1]].tolist()
    lowest = int(closed.firsts.min())
    highest = int(closed.lasts.max())
    if closed.lengths.sum() <= MAX_PAIRS or (first_row == last_row and lowest == highest):
        yield closed, closings
    elif first_row < last_row:
        is_early = closings.rows <= (first_row + last_row) // 2
        early = closings.keep(is_early)
        closed, later = closed.cut(early.floors_of(closed.runs))
        yield from in_pieces(closed, early)
        yield from in_pieces(later, closings.keep(~is_early))
    else:
        closed, later = closed.cut((lowest + highest + 1) // 2)
        yield from in_pieces(closed, closings)
        yield from in_pieces(later, closings)
