"""Following an expression through its terms' samples, in the order of their arrival.

The node and every question use this one class, and what it gives depends neither on where batches
end nor on a restart.

Moments are ordered by *keys*. A sample's key is its time, but a topic's messages that share a time
are a nanosecond apart. So each of those is judged, and messages of different topics that share a
time are judged together, in whatever order they were stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.model.times import SECOND
from thadam_ros.signals.arrivals import MAX_SERIES, Arrivals, TermReader, TermRows
from thadam_ros.signals.formula import Value, compute
from thadam_ros.signals.merge import (
    NEVER,
    ByTerm,
    Judged,
    Merge,
    load_terms,
    save_terms,
    thresholds_of,
)
from thadam_ros.signals.syntax import (
    Applied,
    Node,
    Operation,
    signals_in,
    walk,
)
from thadam_ros.signals.terms import first_signal, is_age, is_of_one_table, matching_of, terms_of
from thadam_ros.timing.holding import Holding

BRIEF_ABSENCE = 2 * SECOND
"""A restart of the node that takes no longer than this interrupts nothing."""


class Follower:
    """`add` each leaf's rows, and `release` the moments that no more can come before."""

    def __init__(self, root: Node, saved: Mapping[str, Any] | None = None) -> None:
        check_followable(root)
        self._merge = Merge(root)
        self.leaves = list(self._merge.leaves())
        """The terms that are read from tables."""
        self._holdings: dict[Node, dict[str, Holding]] = {leaf: {} for leaf in self.leaves}
        self._root = root
        self._series: dict[Node, set[str]] = {leaf: set() for leaf in self.leaves}
        self._waiting: ByTerm = {}
        self.until = -NEVER
        """The first time that has not been judged."""
        if saved:
            self.until = saved["until"]
            self._waiting = load_terms(self.leaves, saved["waiting"])
            self._merge.load(saved["merge"])
            for leaf, holdings in zip(self.leaves, saved["holdings"], strict=True):
                self._holdings[leaf] = {key: Holding(**own) for key, own in holdings.items()}

    def add(self, leaf: Node, reader: TermReader, part: TermRows) -> Iterator[int]:
        """Take in a leaf's next rows. It does so in pieces, and gives the latest time of each."""
        for own in reader.read(part, self._holdings[leaf]):
            if len(own.rows):
                self._waiting[leaf] = own.after(self._waiting.get(leaf))
                if own.kind and not own.is_whole and len(self._series[leaf]) < MAX_SERIES:
                    self._series[leaf].update(own.rows["series"].unique().to_pylist())
                yield int(own["time"].max())

    def check_paired(self) -> None:
        """Raise SignalError for an operator that needs both sides, which have shared no series."""
        for node in (own for own in walk(self._root) if isinstance(own, Operation)):
            sides = [
                {name for own in walk(side) for name in self._series.get(own, ())}
                for side in node.operands
            ]
            is_known = len(sides) == 2 and all(0 < len(own) < MAX_SERIES for own in sides)
            if is_known and node.word.text != "or" and sides[0].isdisjoint(sides[1]):
                raise node.word.error(
                    "its sides are paired by the names of their series, and have none in common; "
                    "choose one series of either, with {...}, [...] or a function such as @max"
                )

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
        waiting = save_terms(self.leaves, self._waiting)
        merge = self._merge.save()
        return {"until": self.until, "waiting": waiting, "merge": merge, "holdings": holdings}


def check_followable(root: Node) -> None:
    """Raise SignalError for what cannot be judged as it arrives."""
    for signal in signals_in(root):
        if (method := matching_of(signal)[0]) not in (None, "previous"):
            message = f"{method} needs a later sample, and here each signal has its latest"
            raise signal.options[0].error(message)
    timed = thresholds_of(root)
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
