"""The spans in which a condition is true, which `find` lists and at which a trigger fires."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Array, Ints, to_numpy
from thadam_ros.model.columns import FieldType
from thadam_ros.signals.arrivals import QUALIFIER, TermReader
from thadam_ros.signals.calls import Members
from thadam_ros.signals.follower import check_followable
from thadam_ros.signals.merge import Judged
from thadam_ros.signals.syntax import Expression, Operation, Signal, is_condition, walk


class Found(NamedTuple):
    """Some spans. Each lasts from the moment that it was true to the first that it was not."""

    series: Array
    starts: Ints
    ends: Ints

    def take(self, rows: Array) -> Found:
        """Some of them."""
        return Found(*(column[rows] for column in self))

    @classmethod
    def of(cls, starts: Mapping[str, int], end: int) -> Found:
        """One for each of some series."""
        times = np.array(list(starts.values()), np.int64)
        return cls(np.array(list(starts), object), times, np.maximum(times, end))

    @classmethod
    def joined(cls, parts: Sequence[Found]) -> Found:
        """All of these."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def check_condition_form(expression: Expression) -> None:
    """Raise SignalError for what is no condition, whatever its fields hold."""
    root = expression.root
    check_followable(root)
    if not (is_condition(root) or (isinstance(root, Signal) and not (root.functions or root.age))):
        check_is_condition(expression, {"": pa.array([], pa.float64())})


def check_is_condition(expression: Expression, members: Members) -> None:
    """Raise SignalError unless these values are true or false."""
    kind = members[""].type if "" in members else None
    if kind is None or (kind != pa.null() and FieldType.of(kind).base != "bool"):
        what = "several columns" if kind is None else f"a value of {FieldType.of(kind)}"
        raise expression.error(f"this is {what}, and no condition; compare a value, as in > 0.5")


def check_can_hold(condition: Expression, readers: Iterable[TermReader]) -> None:
    """Raise SignalError if it is true only at the lines of a log, and so for no time."""
    words = {own.word.text for own in walk(condition.root) if isinstance(own, Operation)}
    for reader in (own for own in readers if own.is_of_events and not words & {"or", "not"}):
        signal = reader.bound.signal
        raise signal.source.error(
            "a line of a log lasts for no time, so it never holds; "
            f"give no hold, or say how long it counts, as in {signal.label}:5s"
        )


def series_label(series: str, is_qualified: bool = False) -> str:
    """A series' name for people."""
    name, _, qualifier = series.partition(QUALIFIER)
    return f"{name} ({qualifier})" if is_qualified and qualifier else name


class Spans:
    """Turns a follower's results into spans, for each series."""

    def __init__(self, condition: Expression, saved: Mapping[str, int] | None = None) -> None:
        self.open = dict(saved or {})
        """When each series turned true, if it still is."""
        self.was_known = False
        """Whether it has been true or false at any moment."""
        self._condition = condition

    def add(self, judged: Judged) -> Found:
        """Take in the next moments, and return the spans that have ended."""
        check_is_condition(self._condition, judged.value.members)
        values = judged.value.members[""].cast(pa.bool_())
        self.was_known |= values.null_count < len(values)
        is_true = judged.cells(values)
        names = np.array(judged.series, object)
        began = np.array([self.open.get(name, 0) for name in judged.series], np.int64)
        was_true = np.array([self.open.pop(name, None) is not None for name in judged.series])
        gone = Found.of(self.open, int(judged.times[0]))

        series, moments = np.nonzero((is_true != np.vstack([was_true, is_true[:-1]])).T)
        times = judged.times[moments]
        is_first = np.diff(series, prepend=-1) != 0
        starts = np.where(is_first, began[series], np.roll(times, 1))
        is_end = ~is_true[moments, series]
        began[series] = times
        self.open = dict(zip(names[is_true[-1]], began[is_true[-1]].tolist(), strict=True))
        return Found.joined([gone, Found(names[series], starts, times).take(is_end)])


def merged(parts: Iterable[Found], distance: int) -> Iterator[Found]:
    """Spans with those of a series joined, where they are at most this far apart."""
    waiting = Found.of({}, 0)
    for part in (own for own in parts if len(own.starts)):
        every = Found.joined([waiting, part])
        codes = to_numpy(pa.array(every.series, pa.string()).dictionary_encode().indices)
        order = np.lexsort((every.starts, codes))
        every = every.take(order)
        is_new_series = np.diff(codes[order]) != 0
        is_apart = is_new_series | (every.starts[1:] - every.ends[:-1] > distance)
        firsts = every.take(np.append(True, is_apart))
        is_end = np.append(is_apart, True)
        joined = firsts._replace(ends=every.ends[is_end])
        is_last = np.append(is_new_series, True)[is_end]
        waiting = joined.take(is_last)
        yield joined.take(~is_last)
    yield waiting


class Onsets:
    """Finds each span as soon as it has lasted for `hold`."""

    def __init__(self, condition: Expression, hold: int, saved: Sequence[Any] = ({}, {})) -> None:
        self.spans = Spans(condition, saved[0])
        self._hold = hold
        self._told: dict[str, int] = dict(saved[1])

    def add(self, results: Iterable[Judged], now: int) -> list[tuple[int, str]]:
        """Take in all moments up to `now`. Returns when each new span had held, and its series."""
        found = Found.joined([*map(self.spans.add, results), Found.of(self.spans.open, now)])
        long = found.take(found.ends - found.starts >= self._hold)
        pairs = zip(long.starts.tolist(), long.series, strict=True)
        onsets = [
            (start + self._hold, name) for start, name in pairs if self._told.get(name) != start
        ]
        self._told = {name: own for name, own in self.spans.open.items() if now - own >= self._hold}
        return sorted(onsets)

    @property
    def holding(self) -> list[str]:
        """The series that are true, and have been for long enough."""
        return list(self._told)

    def shift(self, size: int) -> None:
        """Learn that the clock has been set by this much."""
        for starts in (self.spans.open, self._told):
            starts.update({name: start + size for name, start in starts.items()})

    def save(self) -> list[Any]:
        """Its state, as data that JSON can hold."""
        return [self.spans.open, self._told]
