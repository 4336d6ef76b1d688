"""The terms of an expression side by side, each with its latest sample.

They are judged at each *moment* at which the answer can change: a sample comes or expires, or an
age passes a number that it is compared with.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import Ints, Mask, nullable, timestamps, to_numpy, with_columns
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.signals.arrivals import MAX_SERIES, Arrivals
from thadam_ros.signals.expression import value_columns, value_signal, with_value
from thadam_ros.signals.formula import Value, compute, is_untyped
from thadam_ros.signals.series import BoundSignal
from thadam_ros.signals.syntax import (
    Applied,
    Literal,
    Node,
    Signal,
    is_condition,
    parts_of,
    walk,
)
from thadam_ros.signals.terms import first_signal, is_age, is_of_one_table, terms_of

_CELLS_AT_ONCE = 2**19
NEVER = LATEST // 2

ByTerm = dict[Node, Arrivals]


class Judged(NamedTuple):
    """An expression at some moments. Its arrays have a row for each, and a column for each series.

    The first series is the expression as a whole, and is live only where no other is.
    """

    times: Ints
    positions: Ints
    series: list[str]
    is_live: Mask
    value: Value
    """Row after row."""
    kind: str
    first: Arrivals | None
    """The samples of its first term."""
    fresh: Ints
    """Which of those has just come, or -1."""

    def cells(self, flags: pa.Array) -> Mask:
        """Where flags that come row after row are true of a live series."""
        cells: Mask = to_numpy(flags).reshape(self.is_live.shape) & self.is_live
        return cells

    def samples(self, at_every_moment: bool = False) -> Arrivals | None:
        """It at the samples of its first term, as a value has them, or else at every moment."""
        cells = np.flatnonzero(self.is_live & ((self.fresh >= 0) | at_every_moment))
        if is_untyped(self.value) or not len(cells):
            return None
        moments, series = np.divmod(cells, len(self.series))
        rows = pa.RecordBatch.from_pydict(
            {"time": self.times[moments], "position": self.positions[moments]}
        )
        if self.first and not at_every_moment:
            rows = self.first.rows.select(["time", "position", "stamp", "limit", "key"])
            rows = rows.take(self.fresh.ravel()[cells])
        columns = value_columns({name: own.take(cells) for name, own in self.value.members.items()})
        columns["series"] = pa.array([None, *self.series[1:]], pa.string()).take(series)
        return Arrivals(with_columns(rows, columns), self.value.angles, self.kind)


def thresholds_of(root: Node) -> dict[Node, int]:
    """The nanoseconds that an age is compared with."""
    pairs = (parts_of(own) for own in walk(root) if is_condition(own))
    return {
        age: round(min(max(number.value, 0) * SECOND, NEVER))
        for pair in pairs
        for age, number in zip(pair, reversed(pair), strict=True)
        if isinstance(age, Signal) and age.age
        if isinstance(number, Literal) and not isinstance(number.value, str)
    }


def save_terms(terms: list[Node], arrivals: ByTerm) -> list[Any]:
    """The arrivals of these terms, as data that JSON can hold."""
    return [arrivals[term].save() if term in arrivals else None for term in terms]


def load_terms(terms: list[Node], saved: list[Any]) -> ByTerm:
    """Those that `save_terms` gave."""
    return {term: Arrivals.load(own) for term, own in zip(terms, saved, strict=True) if own}


class Merge:
    """Brings the terms of one node side by side, each with its latest samples."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._terms = terms_of(node)
        self._thresholds = thresholds_of(node)
        self._inner = {
            term: _Remembering(term)
            for term in self._terms
            if isinstance(term, Applied) and not is_of_one_table(term)
        }
        self._held: ByTerm = {}
        self._position = 0

    def leaves(self) -> Iterator[Node]:
        """The terms that are read from tables."""
        for term in self._terms:
            yield from self._inner[term].merge.leaves() if term in self._inner else [term]

    def judge(self, arrived: ByTerm, since: int, until: int) -> Iterator[Judged]:
        """The moments from `since` and before `until`, in which these samples came."""
        new = {term: arrived[term] for term in self._terms if term in arrived}
        for term, inner in self._inner.items():
            for own in inner.samples(arrived, since, until):
                new[term] = own.after(new.get(term))
        yield from self._judge(new, since, until)

    def interrupt(self, until: int) -> Iterator[Judged]:
        """A last moment, at which only what is latched is still known."""
        for inner in self._inner.values():
            list(inner.merge.interrupt(until))
        self._held = {term: own for term, own in self._held.items() if own.is_latched}
        moment = np.array([[until - 1], [until - 1], [self._position]])
        yield self._at(moment, dict(self._held), {}, _series_of(self._held))

    def _judge(self, new: ByTerm, since: int, until: int) -> Iterator[Judged]:
        samples = self._held | {term: own.after(self._held.get(term)) for term, own in new.items()}
        moments = self._moments(samples, new, since, until)
        if not (count := moments.shape[1]):
            return
        series = _series_of(samples)
        if count == 1 or count * len(series) <= _CELLS_AT_ONCE:
            yield self._at(moments, samples, new, series)
            return
        middle = int(moments[0, count // 2])
        del samples, moments
        for first, last, is_early in ((since, middle, True), (middle, until, False)):
            half = {term: own.take((own["key"] < middle) == is_early) for term, own in new.items()}
            yield from self._judge(half, first, last)

    def _moments(self, samples: ByTerm, new: ByTerm, since: int, until: int) -> Ints:
        """A row each of their keys, their times and the positions that had been reached."""
        parts = [np.stack([own["key"], own["time"], own["position"]]) for own in new.values()]
        for term, own in samples.items():
            waits = self._thresholds.get(term, LATEST) if is_age(term) else own["limit"]
            waits = np.minimum(waits, LATEST - 1 - np.maximum(own["key"], 0))
            ends = own["key"] + waits + 1
            is_due = (ends >= since) & (ends < until)
            if is_due.any():
                is_due &= ends < _next_keys(own)
                parts.append(np.stack([ends, own["time"] + waits, 0 * ends])[:, is_due])
        if not parts or not (every := np.hstack(parts)).size:
            return np.zeros((3, 0), np.int64)
        every = every[:, np.argsort(every[0], kind="stable")]
        firsts = np.append(0, np.flatnonzero(np.diff(every[0])) + 1)
        moments: Ints = np.maximum.reduceat(every, firsts, axis=1)
        moments[2] = np.maximum(np.maximum.accumulate(moments[2]), self._position)
        return moments

    def _at(self, moments: Ints, samples: ByTerm, new: ByTerm, series: pa.Array) -> Judged:
        keys, times, positions = moments
        shape = len(keys), len(series)
        is_live = np.zeros(shape, bool)
        values: dict[Node, Value] = {}
        fresh = np.full(shape, -1)
        for term, own in samples.items():
            latest, self._held[term] = _latest(own, keys, series, is_age(term))
            latest = np.broadcast_to(latest, shape)
            is_live |= (latest >= 0) & bool(own.kind)
            waited = keys[:, None] - np.append(own["key"], 0)[latest]
            if is_age(term):
                values[term] = Value({"": nullable(waited.ravel() / SECOND, latest.ravel() < 0)})
            else:
                rows = nullable(latest.ravel(), latest.ravel() < 0)
                values[term] = Value({n: v.take(rows) for n, v in own.members.items()}, own.angles)
            if term is self._terms[0] and term in new:
                fresh = np.where(waited == 0, latest, -1)
        is_live[:, 0] = ~is_live.any(axis=1)
        unknown = Value.always(None, is_live.size)
        value = compute(
            self._node,
            is_live.size,
            lambda own: values.get(own, unknown) if own in self._terms else None,
        )
        self._position = int(positions[-1])
        kind = max((own.kind for own in samples.values()), default="")
        first = samples.get(self._terms[0])
        return Judged(times, positions, series.to_pylist(), is_live, value, kind, first, fresh)

    def shift(self, size: int) -> None:
        """Learn that the clock has been set by this much."""
        self._held = {
            term: own.changed(time=own["time"] + size, key=own["key"] + size)
            for term, own in self._held.items()
        }
        for inner in self._inner.values():
            inner.merge.shift(size)

    def save(self) -> list[Any]:
        """Its state, as data that JSON can hold."""
        inner = [[own.merge.save(), own.save()] for own in self._inner.values()]
        return [save_terms(self._terms, self._held), self._position, inner]

    def load(self, saved: list[Any]) -> None:
        """Go on from what `save` gave."""
        held, self._position, inner = saved
        self._held = load_terms(self._terms, held)
        for own, (merge, memory) in zip(self._inner.values(), inner, strict=True):
            own.merge.load(merge)
            own.saved = memory


def check_one_kind(kinds: Mapping[Node, str]) -> None:
    """Raise SignalError if the series of two terms cannot be paired by their names."""
    listed = [(first_signal(term), kind) for term, kind in kinds.items() if kind]
    for signal, kind in (pair for pair in listed if pair[1] != listed[0][1]):
        raise signal.source.error(
            f"this has a series for each {kind}, and {listed[0][0].label} for each {listed[0][1]}; "
            "choose one series of either, with {...}, [...] or a function such as @min"
        )


def _series_of(samples: ByTerm) -> pa.Array:
    check_one_kind({term: own.kind for term, own in samples.items()})
    names = [own.rows["series"] for own in samples.values() if own.kind]
    return pa.concat_arrays([pa.array([""]), *names]).unique().drop_null()


def _next_keys(arrivals: Arrivals) -> Ints:
    """For each sample, the key of the next one of its series."""
    keys = arrivals["key"]
    if not arrivals.kind or arrivals.is_whole:
        return np.append(keys, LATEST)[np.searchsorted(keys, keys, "right")]
    codes = to_numpy(arrivals.rows["series"].dictionary_encode().indices, -1)
    order = np.argsort(codes, kind="stable")
    following = np.empty_like(keys)
    following[order] = np.append(np.where(np.diff(codes[order]), LATEST, keys[order][1:]), LATEST)
    return following


def _latest(own: Arrivals, keys: Ints, series: pa.Array, lasts: bool) -> tuple[Ints, Arrivals]:
    """Which sample each series has at each moment or -1, and those that are held after the last."""
    width = len(series) if own.kind else 1
    columns = to_numpy(pc.index_in(own.rows["series"], series)) if own.kind else 0 * own["key"]
    places = np.minimum(np.searchsorted(keys, own["key"]), len(keys) - 1)
    latest = np.full((len(keys), width), -1)
    latest[places, columns] = np.arange(len(places))
    if own.kind and (tested := own.members.get("")) is not None and tested.type == pa.bool_():
        # Where one message has a series twice, it is true if either is.
        is_true = to_numpy(tested) & (own["key"] == keys[places])
        latest[places[is_true], columns[is_true]] = np.flatnonzero(is_true)
    np.maximum.accumulate(latest, out=latest)
    came = np.append(own["key"], -NEVER)[latest]
    if not lasts:
        latest[keys[:, None] - came > np.append(own["limit"], 0)[latest]] = -1
    if own.is_whole:
        latest[came < came[:, :1]] = -1
    held = own.take(np.sort(latest[-1][latest[-1] >= 0][-MAX_SERIES:]))
    if own.kind:
        latest[:, 0] = -1
    return latest, held


class _Remembering:
    """Functions with a memory, of something that several tables make up."""

    def __init__(self, term: Applied) -> None:
        self.merge = Merge(term.operand)
        self.saved = "[]"
        self._signal = value_signal(term.functions, first_signal(term))
        self._bound: BoundSignal | None = None

    def samples(self, arrived: ByTerm, since: int, until: int) -> Iterator[Arrivals]:
        for judged in self.merge.judge(arrived, since, until):
            if own := judged.samples():
                yield self._applied(own)

    def _applied(self, own: Arrivals) -> Arrivals:
        envelope = {
            "_log_time": timestamps(own["time"]),
            "_event_time": own.rows["stamp"],
            "_position": own.rows["position"],
        }
        rows = pa.RecordBatch.from_pydict(envelope | value_columns(own.members))
        if self._bound is None:
            self._bound = BoundSignal(
                self._signal, with_value(rows.schema, Value(own.members)), own.angles
            )
            self._bound.load(self.saved)
        members = self._bound.samples(
            rows, own.rows["series"].fill_null("") if own.kind else None
        ).members
        kept = own.rows.drop_columns(list(value_columns(own.members)))
        return Arrivals(with_columns(kept, value_columns(members)), self._bound.angles, own.kind)

    def save(self) -> str:
        return self._bound.save() if self._bound else self.saved
