"""The arithmetic half of `window`: partial aggregates that can be merged in any grouping.

A partial is kept once for all the overlapping windows that its rows join. It is copied for each
window only when that closes, and only so many copies exist at a time.

A set of partials is a dict of parallel arrays, and a row is a partial of one value. Entries
that end in `_row` index a pool of rows kept in arrival order, so they compare as arrivals do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Array, Ints, Mask, nullable

MAX_PAIRS = 100_000
"""How many (partial, window) pairs are held at once."""
_BELOW_ALL = -(2**63)
Partials = dict[str, Array]
_INT64_MAX = np.iinfo(np.int64).max
_NEEDS = {
    "count": (),
    "sum": ("sum",),
    "mean": ("sum",),
    "stddev": ("sum", "spread"),
    "rms": ("squares",),
    "min": ("min",),
    "max": ("max",),
    "range": ("min", "max"),
    "first": ("first",),
    "last": ("last",),
    "delta": ("first", "last"),
}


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


def select(partials: Partials, rows: Array | slice) -> Partials:
    """These rows of every entry."""
    return {name: array[rows] for name, array in partials.items()}


class Groups:
    """Partials sorted so that those with equal keys are together."""

    def __init__(self, partials: Partials, keys: Sequence[str]) -> None:
        self.partials = select(partials, np.lexsort([partials[key] for key in reversed(keys)]))
        is_start = np.zeros(len(partials[keys[0]]), bool)
        is_start[:1] = True
        for key in keys:
            is_start[1:] |= self.partials[key][1:] != self.partials[key][:-1]
        self.starts = np.flatnonzero(is_start)
        self.group_of = np.cumsum(is_start) - 1

    def reduce(self, operation: np.ufunc, values: Array) -> Array:
        """One value for each group, from one for each partial."""
        result: Array = operation.reduceat(values, self.starts)
        return result

    def least(self, *ranks: Array) -> Ints:
        """The member of each group that comes first by these ranks, in turn."""
        best = np.ones(len(self.group_of), bool)
        for rank in (*ranks, np.arange(len(self.group_of))):
            masked = np.where(best, rank.astype(np.int64), _INT64_MAX)
            lowest = self.reduce(np.minimum, masked)
            best &= masked == lowest[self.group_of]
        return lowest


class Accumulator:
    """Keeps for one field only what its functions need, in entries that start with `prefix`."""

    def __init__(self, prefix: str, functions: Sequence[str]) -> None:
        self._prefix = prefix
        self._needs = sorted({need for function in functions for need in _NEEDS[function]})

    @property
    def entry_count(self) -> int:
        """How many numbers it keeps in each partial."""
        return 1 + sum(3 if need in ("first", "last") else 1 for need in self._needs)

    def start(self, values: Array, present: Mask, times: Ints, rows: Ints) -> Partials:
        """One partial for each row. A value that is not `present` adds nothing."""
        zeroed = np.where(present, values, 0.0)
        entries: Partials = {"count": present.astype(np.int64)}
        for need in self._needs:
            if need in ("first", "last"):
                losing_time = _INT64_MAX if need == "first" else -_INT64_MAX
                entries[need] = values
                entries[f"{need}_row"] = rows
                entries[f"{need}_time"] = np.where(present, times, losing_time)
            elif need in ("min", "max"):
                entries[need] = np.where(present, values, np.nan)
            elif need == "spread":
                entries[need] = np.zeros(len(values))
            elif need == "sum":
                entries[need] = zeroed
            else:
                entries[need] = zeroed * zeroed
        return self._prefixed(entries)

    def merge(self, groups: Groups) -> Partials:
        """One partial for each group."""
        entries = self._entries(groups.partials)
        merged = {"count": groups.reduce(np.add, entries["count"])}
        for need in self._needs:
            if need in ("first", "last"):
                sign = 1 if need == "first" else -1
                best = groups.least(sign * entries[f"{need}_time"], sign * entries[f"{need}_row"])
                for name in (need, f"{need}_time", f"{need}_row"):
                    merged[name] = entries[name][best]
            elif need != "spread":
                operation = {"min": np.fmin, "max": np.fmax}.get(need, np.add)
                merged[need] = groups.reduce(operation, entries[need])
        if "spread" in self._needs:
            # Summed squared deviations, merged about the new mean, lose far less than raw squares.
            mean = merged["sum"] / np.maximum(merged["count"], 1)
            shift = entries["sum"] / np.maximum(entries["count"], 1) - mean[groups.group_of]
            moved = np.where(entries["count"] > 0, entries["count"] * shift * shift, 0.0)
            merged["spread"] = groups.reduce(np.add, entries["spread"] + moved)
        return self._prefixed(merged)

    def result(self, partials: Partials, function: str) -> pa.Array:
        """The function's value for each partial, or null where it has too few values."""
        entries = self._entries(partials)
        count = entries["count"]
        if function == "count":
            return pa.array(count.astype(np.uint64))
        formulas: dict[str, Callable[[], Array]] = {
            "mean": lambda: entries["sum"] / count,
            "stddev": lambda: np.sqrt(entries["spread"] / (count - 1)),
            "rms": lambda: np.sqrt(entries["squares"] / count),
            "range": lambda: entries["max"] - entries["min"],
            "delta": lambda: entries["last"] - entries["first"],
        }
        values = formulas[function]() if function in formulas else entries[function]
        fewest_values = 2 if function == "stddev" else 1
        return nullable(values, count < fewest_values)

    def _prefixed(self, entries: Partials) -> Partials:
        return {self._prefix + name: array for name, array in entries.items()}

    def _entries(self, partials: Partials) -> Partials:
        """This field's entries, without their prefix."""
        return {
            name.removeprefix(self._prefix): array
            for name, array in partials.items()
            if name.startswith(self._prefix)
        }
