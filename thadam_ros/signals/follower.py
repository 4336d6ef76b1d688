"""Following an expression through its terms' samples, in the order of their arrival.

The node and every question use this one class, and what it gives depends neither on where batches
end nor on a restart. It judges at each *moment* at which the answer can change: a sample comes or
expires, or an age passes a number that it is compared with.

Moments are ordered by *keys*. A sample's key is its time, but a topic's messages that share a time
are a nanosecond apart. So each of those is judged, and messages of different topics that share a
time are judged together, in whatever order they were stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import Ints, Mask, nullable, timestamps, to_numpy, with_columns
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.signals.arrivals import MAX_SERIES, Arrivals, TermReader, TermRows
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
    signals_in,
    walk,
)
from thadam_ros.signals.terms import first_signal, is_age, is_of_one_table, matching_of, terms_of
from thadam_ros.timing.holding import Holding

BRIEF_ABSENCE = 2 * SECOND
"""A restart of the node that takes no longer than this interrupts nothing."""
_CELLS_AT_ONCE = 2**19
_NEVER = LATEST // 2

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


class Follower:
    """`add` each leaf's rows, and `release` the moments that no more can come before."""

    def __init__(self, root: Node, saved: Mapping[str, Any] | None = None) -> None:
        check_followable(root)
        self._merge = _Merge(root)
        self.leaves = list(self._merge.leaves())
        """The terms that are read from tables."""
        self._holdings: dict[Node, dict[str, Holding]] = {leaf: {} for leaf in self.leaves}
        self._waiting: ByTerm = {}
        self.until = -_NEVER
        """The first time that has not been judged."""
        if saved:
            self.until = saved["until"]
            self._waiting = _loaded(self.leaves, saved["waiting"])
            self._merge.load(saved["merge"])
            for leaf, holdings in zip(self.leaves, saved["holdings"], strict=True):
                self._holdings[leaf] = {key: Holding(**own) for key, own in holdings.items()}

    def add(self, leaf: Node, reader: TermReader, part: TermRows) -> Iterator[int]:
        """Take in a leaf's next rows. It does so in pieces, and gives the latest time of each."""
        for own in reader.read(part, self._holdings[leaf]):
            if len(own.rows):
                self._waiting[leaf] = own.after(self._waiting.get(leaf))
                yield int(own["time"].max())

    def release(self, until: int, is_interrupted: bool = False) -> Iterator[Judged]:
        """Judge the moments before this time. A sample that came too late counts from now.

        If it `is_interrupted`, nobody listens after it, and only what is latched stays known.
        """
        since = self.until
        self.until = until = max(until, since)
        due = {}
        for leaf, own in list(self._waiting.items()):
            if (is_due := np.maximum(own["time"], since) < until).any():
                self._waiting[leaf] = own.take(~is_due)
                due[leaf] = _in_order(own.take(is_due), since)
        yield from self._merge.judge(_with_keys(due), since, until)
        if is_interrupted:
            yield from self._merge.interrupt(until)

    def shift(self, size: int) -> None:
        """Learn that the clock has been set by this much, once all has been released."""
        self.until += size
        self._waiting = {
            k: own.changed(time=own["time"] + size) for k, own in self._waiting.items()
        }
        self._merge.shift(size)
        for holding in (own for holdings in self._holdings.values() for own in holdings.values()):
            holding.shift(size)

    def save(self) -> dict[str, Any]:
        """Its state, as data that JSON can hold."""
        holdings = [{k: asdict(own) for k, own in each.items()} for each in self._holdings.values()]
        waiting = _saved(self.leaves, self._waiting)
        merge = self._merge.save()
        return {"until": self.until, "waiting": waiting, "merge": merge, "holdings": holdings}


def check_followable(root: Node) -> None:
    """Raise SignalError for what cannot be judged as it arrives."""
    for signal in signals_in(root):
        if (method := matching_of(signal)[0]) not in (None, "previous"):
            message = f"{method} needs a later sample, and here each signal has its latest"
            raise signal.options[0].error(message)
    timed = _thresholds(root)
    for signal in (own for own in signals_in(root) if is_age(root) and own not in timed):
        assert signal.age
        raise signal.age.error("with no other signal, compare an age with a number, as in > 2")


def empty_value(root: Node, leaves: Mapping[Node, Value]) -> Value:
    """What an expression is at no moments, given its leaves' values. Raises SignalError."""
    terms = terms_of(root)

    def given(node: Node) -> Value | None:
        if node not in terms:
            return None
        if isinstance(node, Applied) and not is_of_one_table(node):
            empty_value(node.operand, leaves)
        elif not is_age(node):
            return leaves.get(node, Value.always(None, 0))
        return Value({"": pa.array([], pa.float64())})

    return compute(root, 0, given)


def _thresholds(root: Node) -> dict[Node, int]:
    """The nanoseconds that an age is compared with."""
    pairs = (parts_of(own) for own in walk(root) if is_condition(own))
    return {
        age: round(min(max(number.value, 0) * SECOND, _NEVER))
        for pair in pairs
        for age, number in zip(pair, reversed(pair), strict=True)
        if isinstance(age, Signal) and age.age
        if isinstance(number, Literal) and not isinstance(number.value, str)
    }


def _saved(terms: list[Node], arrivals: ByTerm) -> list[Any]:
    return [arrivals[term].save() if term in arrivals else None for term in terms]


def _loaded(terms: list[Node], saved: list[Any]) -> ByTerm:
    return {term: Arrivals.load(own) for term, own in zip(terms, saved, strict=True) if own}


def _in_order(arrivals: Arrivals, since: int) -> Arrivals:
    times = np.maximum(arrivals["time"], since)
    arrivals = arrivals.changed(time=times)
    return (
        arrivals.take(np.argsort(times, kind="stable")) if (np.diff(times) < 0).any() else arrivals
    )


def _with_keys(due: ByTerm) -> ByTerm:
    """The terms of one topic get one key for one message."""

    def topic(term: Node) -> str:
        return first_signal(term).source.text

    keyed: ByTerm = {}
    for _, group in groupby(sorted(due, key=topic), topic):
        terms = list(group)
        times, positions = (
            np.concatenate([due[t][c] for t in terms]) for c in ("time", "position")
        )
        keys = times
        if (np.diff(times) <= 0).any():
            order = np.lexsort((positions, times))
            is_new = (np.diff(times[order]) != 0) | (np.diff(positions[order]) != 0)
            ranks = np.append(0, np.cumsum(is_new))
            keys = np.empty_like(times)
            keys[order] = np.maximum.accumulate(times[order] - ranks) + ranks
        parts = np.split(keys, np.cumsum([len(due[term].rows) for term in terms])[:-1])
        keyed |= {term: due[term].changed(key=own) for term, own in zip(terms, parts, strict=True)}
    return keyed


class _Merge:
    """Brings the terms of one node side by side, each with its latest samples."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._terms = terms_of(node)
        self._thresholds = _thresholds(node)
        self._inner = {
            term: _Remembering(term)
            for term in self._terms
            if isinstance(term, Applied) and not is_of_one_table(term)
        }
        self._held: ByTerm = {}
        self._position = 0

    def leaves(self) -> Iterator[Node]:
        for term in self._terms:
            yield from self._inner[term].merge.leaves() if term in self._inner else [term]

    def judge(self, arrived: ByTerm, since: int, until: int) -> Iterator[Judged]:
        new = {term: arrived[term] for term in self._terms if term in arrived}
        for term, inner in self._inner.items():
            for own in inner.samples(arrived, since, until):
                new[term] = own.after(new.get(term))
        yield from self._judge(new, since, until)

    def interrupt(self, until: int) -> Iterator[Judged]:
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
        self._held = {
            term: own.changed(time=own["time"] + size, key=own["key"] + size)
            for term, own in self._held.items()
        }
        for inner in self._inner.values():
            inner.merge.shift(size)

    def save(self) -> list[Any]:
        inner = [[own.merge.save(), own.save()] for own in self._inner.values()]
        return [_saved(self._terms, self._held), self._position, inner]

    def load(self, saved: list[Any]) -> None:
        held, self._position, inner = saved
        self._held = _loaded(self._terms, held)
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
    came = np.append(own["key"], -_NEVER)[latest]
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
        self.merge = _Merge(term.operand)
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
