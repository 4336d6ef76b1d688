"""The arithmetic half of `window`: partial aggregates that can be merged in any grouping.

A set of partials is a dict of parallel arrays, and a row is a partial of one value. Entries
that end in `_row` index a pool of rows kept in arrival order, so they compare as arrivals do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Array, Ints, Mask, nullable

Partials = dict[str, Array]
_LAST = np.iinfo(np.int64).max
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


def select(partials: Partials, rows: Array | slice) -> Partials:
    return {name: array[rows] for name, array in partials.items()}


class Groups:
    """Partials sorted so that those with equal keys are together."""

    def __init__(self, partials: Partials, keys: Sequence[str]) -> None:
        self.partials = select(partials, np.lexsort([partials[key] for key in reversed(keys)]))
        fresh = np.zeros(len(partials[keys[0]]), bool)
        fresh[:1] = True
        for key in keys:
            fresh[1:] |= self.partials[key][1:] != self.partials[key][:-1]
        self.starts = np.flatnonzero(fresh)
        self.member = np.cumsum(fresh) - 1

    def reduce(self, operation: np.ufunc, values: Array) -> Array:
        result: Array = operation.reduceat(values, self.starts)
        return result

    def least(self, *ranks: Array) -> Ints:
        """The member of each group that comes first by these ranks, in turn."""
        best = np.ones(len(self.member), bool)
        for rank in (*ranks, np.arange(len(self.member))):
            masked = np.where(best, rank.astype(np.int64), _LAST)
            lowest = self.reduce(np.minimum, masked)
            best &= masked == lowest[self.member]
        return lowest


class Accumulator:
    """Keeps for one field only what its functions need, in entries that start with `prefix`."""

    def __init__(self, prefix: str, functions: Sequence[str]) -> None:
        self._prefix = prefix
        self._needs = sorted({need for function in functions for need in _NEEDS[function]})

    def start(self, values: Array, present: Mask, times: Ints, rows: Ints) -> Partials:
        zeroed = np.where(present, values, 0.0)
        parts: Partials = {"count": present.astype(np.int64)}
        for need in self._needs:
            if need in ("first", "last"):
                parts[need], parts[f"{need}_row"] = values, rows
                parts[f"{need}_time"] = np.where(
                    present, times, _LAST if need == "first" else -_LAST
                )
            elif need in ("min", "max"):
                parts[need] = np.where(present, values, np.nan)
            elif need == "spread":
                parts[need] = np.zeros(len(values))
            else:
                parts[need] = zeroed if need == "sum" else zeroed * zeroed
        return {self._prefix + name: array for name, array in parts.items()}

    def merge(self, groups: Groups) -> Partials:
        own = self._own(groups.partials)
        merged = {"count": groups.reduce(np.add, own["count"])}
        for need in self._needs:
            if need in ("first", "last"):
                sign = 1 if need == "first" else -1
                best = groups.least(sign * own[f"{need}_time"], sign * own[f"{need}_row"])
                merged |= {n: own[n][best] for n in (need, f"{need}_time", f"{need}_row")}
            elif need != "spread":
                operation = {"min": np.fmin, "max": np.fmax}.get(need, np.add)
                merged[need] = groups.reduce(operation, own[need])
        if "spread" in self._needs:
            # Summed squared deviations, merged about the new mean, lose far less than raw squares.
            mean = merged["sum"] / np.maximum(merged["count"], 1)
            shift = own["sum"] / np.maximum(own["count"], 1) - mean[groups.member]
            moved = np.where(own["count"] > 0, own["count"] * shift * shift, 0.0)
            merged["spread"] = groups.reduce(np.add, own["spread"] + moved)
        return {self._prefix + name: array for name, array in merged.items()}

    def result(self, partials: Partials, function: str) -> pa.Array:
        own = self._own(partials)
        count = own["count"]
        if function == "count":
            return pa.array(count.astype(np.uint64))
        formulas: dict[str, Callable[[], Array]] = {
            "mean": lambda: own["sum"] / count,
            "stddev": lambda: np.sqrt(own["spread"] / (count - 1)),
            "rms": lambda: np.sqrt(own["squares"] / count),
            "range": lambda: own["max"] - own["min"],
            "delta": lambda: own["last"] - own["first"],
        }
        values = formulas[function]() if function in formulas else own[function]
        return nullable(values, count < (2 if function == "stddev" else 1))

    def _own(self, partials: Partials) -> Partials:
        return {
            name.removeprefix(self._prefix): array
            for name, array in partials.items()
            if name.startswith(self._prefix)
        }
