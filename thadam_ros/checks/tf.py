"""Checks on a TF tree: edges that fall silent, frames with two parents, and separate trees."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from thadam_ros.checks.limits import GapWatcher, broken, silent_message, unmeasured
from thadam_ros.config.expect import Expectation
from thadam_ros.model.arrays import Ints, group_rows, nanoseconds
from thadam_ros.model.errors import suggest
from thadam_ros.model.findings import Episodes, Finding, finding
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.signals.shapes import TableShape
from thadam_ros.timing.gaps import Cadence, Period, RisingTimes

_MAX_EDGES = 5000
_FLIP_SPAN = SECOND
_SHORTEST_GAP = SECOND // 2


class EdgeTiming:
    """When one moving edge was heard in one period."""

    def __init__(self, period: Period, rules: Sequence[Expectation]) -> None:
        self.cadence = Cadence(period)
        self.silences = GapWatcher(period.judged_start)
        self.by_rule = [GapWatcher(period.judged_start, r.max_gap or LATEST) for r in rules]
        self._period = period
        self._rising = RisingTimes()

    def add(self, log_times: Ints) -> None:
        """Take in the next transforms."""
        times = self._rising.of(log_times)
        self.cadence.add(times)
        for watcher in (self.silences, *self.by_rule):
            watcher.add(self._period.judged(times))

    def finish(self) -> None:
        """End the period."""
        self.cadence.finish()
        for watcher in (self.silences, *self.by_rule):
            watcher.add(np.array([self._period.judged_end]))


@dataclass
class Link:
    """All that is known of one child frame's parents."""

    static: dict[str, int] = field(default_factory=dict)
    """The log time at which each static parent was last sent."""
    moving: Counter[str] = field(default_factory=Counter)
    timing: dict[Period, EdgeTiming] = field(default_factory=dict)
    flips: Episodes = field(default_factory=Episodes)
    parent: str | None = None
    changed_at: int = -LATEST // 2
    first_heard: int = LATEST
    least_stamp: int = LATEST
    greatest_stamp: int = -LATEST

    @property
    def parents(self) -> list[str]:
        """Every parent that it has had, the most usual first."""
        return list(dict.fromkeys([*(name for name, _ in self.moving.most_common()), *self.static]))


class TfTree:
    """The frames of one namespace's `tf` and `tf_static` in one recording."""

    def __init__(self, topic: str, rules: Sequence[Expectation]) -> None:
        self.topic = topic
        self.links: dict[str, Link] = {}
        self._rules = rules

    def add(self, rows: pa.RecordBatch, shape: TableShape, period: Period | None) -> None:
        """Take in transforms. With no period they are static."""
        times = nanoseconds(rows["_log_time"])
        stamps = nanoseconds(rows["_header_time"])
        parent_codes = np.zeros(len(rows), np.int64)
        numbers: dict[str, int] = {}
        for (parent,), own in group_rows(rows, shape.frame):
            parent_codes[own] = numbers.setdefault(parent.removeprefix("/"), len(numbers))
        parents = list(numbers)
        for (name,), own in group_rows(rows, shape.child):
            child = name.removeprefix("/")
            if not child or (child not in self.links and len(self.links) >= _MAX_EDGES):
                continue
            link = self.links.setdefault(child, Link())
            if period is None:
                sent = zip(parent_codes[own].tolist(), times[own].tolist(), strict=True)
                link.static |= {parents[code]: time for code, time in sent}
            else:
                self._add_moving(link, times[own], parent_codes[own], parents, period)
                link.least_stamp = min(link.least_stamp, int(stamps[own].min()))
                link.greatest_stamp = max(link.greatest_stamp, int(stamps[own].max()))

    def _add_moving(
        self, link: Link, times: Ints, codes: Ints, parents: list[str], period: Period
    ) -> None:
        if period not in link.timing:
            link.timing[period] = EdgeTiming(period, self._rules)
        link.timing[period].add(times)
        link.first_heard = min(link.first_heard, int(times[0]))
        counts = np.bincount(codes)
        link.moving.update({parents[code]: int(counts[code]) for code in np.flatnonzero(counts)})
        is_change = np.diff(codes, prepend=codes[0]) != 0
        is_change[0] = link.parent not in (None, parents[codes[0]])
        changes = np.append(link.changed_at, times[is_change])
        # One change hands an object over. Two in a moment are two publishers at odds.
        is_flip = np.diff(changes) < _FLIP_SPAN
        link.flips.add(changes[:-1][is_flip], changes[1:][is_flip])
        link.changed_at = int(changes[-1])
        link.parent = parents[codes[-1]]

    @property
    def roots(self) -> list[str]:
        """The frames that have children and no parent."""
        parents = {parent for link in self.links.values() for parent in link.parents}
        return sorted(parents - self.links.keys() - {""})

    def findings(self, periods: Sequence[Period], is_timed: bool) -> Iterator[Finding]:
        """End the recording. Unless `is_timed`, some transforms are in no table."""
        for child, link in self.links.items():
            for timing in link.timing.values():
                timing.finish()
            yield from self._two_parents(child, link)
            for timing in link.timing.values() if is_timed else ():
                yield from self._gaps(f"{link.parents[0]} to {child}", timing.cadence)
        if len(self.roots) > 1:
            message = (
                f"{self.topic} holds {len(self.roots)} trees that nothing connects, "
                f"under {', '.join(self.roots[:8])}"
            )
            yield finding("tf_disconnected", self.topic, message)
        for number, rule in enumerate(self._rules):
            yield from self._by_rule(number, rule, periods, is_timed)

    def _two_parents(self, child: str, link: Link) -> Iterator[Finding]:
        is_also_static = link.moving and link.static and set(link.static).isdisjoint(link.moving)
        when = link.flips
        if not when and is_also_static:
            start = max(link.first_heard, min(link.static.values()))
            when = Episodes.of(start, max(t.cadence.last for t in link.timing.values()))
        elif not when and len(link.static) > 1:
            times = sorted(link.static.values())
            when = Episodes.of(times[1], times[1]) if times[1] - times[0] < _FLIP_SPAN else when
        if when and when.start <= when.end:
            parents = " and ".join(link.parents[:4])
            message = f"the frame {child} is given two parents at once on {self.topic}: {parents}"
            yield finding("tf_two_parents", self.topic, message, when)

    def _gaps(self, edge: str, cadence: Cadence) -> Iterator[Finding]:
        if cadence.interval:
            has_gaps = cadence.gaps.longest > _SHORTEST_GAP
            for found in cadence.findings(self.topic, f"the transform from {edge}"):
                if found.code in ("rate_drop", "early_end") or (found.code == "gap" and has_gaps):
                    yield replace(found, code="tf_gap", severity="warning")

    def _by_rule(
        self, number: int, rule: Expectation, periods: Sequence[Period], is_timed: bool
    ) -> Iterator[Finding]:
        first, second = (name.removeprefix("/") for name in rule.tf or ())
        known = sorted({*self.links, *self.roots})
        for name in (first, second):
            if name not in known:
                remedy = f"; {suggest(name, known)}" if known else ""
                yield broken(rule, "tf", self.topic, f"{self.topic} has no frame {name}{remedy}")
                return
        ours = self._ancestors(first)
        theirs = self._ancestors(second)
        chain = sorted(set(ours) ^ set(theirs))
        apart = f"TF does not connect {first} and {second}"
        if ours[-1] != theirs[-1]:
            yield broken(rule, "tf", self.topic, apart)
        elif why := self._break_in(chain, root=ours[-1]):
            yield broken(rule, "tf", self.topic, f"{apart} {why}")
        elif rule.max_gap and not (is_timed and periods):
            why = "some of its transforms are in no table"
            yield unmeasured(rule, "max_gap", self.topic, f"{first} to {second}", why)
        elif rule.max_gap:
            for child in chain:
                yield from self._edge_by_rule(child, number, rule, periods)

    def _break_in(self, chain: Sequence[str], root: str) -> str | None:
        """When a lookup through these frames' usual parents fails all the same, if it does."""
        links = {child: self.links[child] for child in chain}
        for child, link in links.items():
            for parent in link.parents:
                if self._ancestors(parent)[-1] != root:
                    return f"while {child} is under {parent}"
        moving = [child for child, link in links.items() if link.moving]
        if not moving:
            return None
        early = min(moving, key=lambda child: links[child].greatest_stamp)
        late = max(moving, key=lambda child: links[child].least_stamp)
        if links[early].greatest_stamp < links[late].least_stamp:
            return f"at any time, because the stamps of {early} end before those of {late} begin"
        return None

    def _edge_by_rule(
        self, child: str, number: int, rule: Expectation, periods: Sequence[Period]
    ) -> Iterator[Finding]:
        link = self.links[child]
        for period in periods if link.moving else ():
            timing = link.timing.get(period)
            if timing is None:
                timing = EdgeTiming(period, self._rules)
                timing.finish()
            if gaps := timing.by_rule[number].gaps:
                subject = f"the transform from {link.parents[0]} to {child}"
                message = silent_message(subject, gaps.longest, rule)
                yield broken(rule, "max_gap", self.topic, message, gaps)

    def _ancestors(self, frame: str) -> list[str]:
        frames = [frame]
        while (link := self.links.get(frames[-1])) and link.parents[0] not in frames:
            frames.append(link.parents[0])
        return frames
