"""Checks on a TF tree: edges that fall silent, frames with two parents, and separate trees."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.checks.edges import (
    AT_ONCE,
    Rivalry,
    StaticValues,
    describe_step,
    extremes_of,
    poses_of,
)
from thadam_ros.checks.limits import GapWatcher, broken, silent_message, unmeasured
from thadam_ros.config.expect import Expectation
from thadam_ros.model.arrays import Array, Ints, group_rows, nanoseconds
from thadam_ros.model.errors import suggest
from thadam_ros.model.findings import Episodes, Evidence, EvidenceKind, Finding, counted, finding
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.signals.shapes import TableShape
from thadam_ros.timing.gaps import Cadence, Period
from thadam_ros.timing.simulated import Paced, SimulatedClock

_COPY_METRES = 0.5
"""A copy of an edge may have fewer of its samples, and so reach less far."""
_MAX_EDGES = 5000
_TREE = Evidence("tree")
_SHORTEST_GAP = SECOND // 2


class EdgeTiming:
    """When one moving edge was heard in one period."""

    def __init__(self, rules: Sequence[Expectation], period: Period) -> None:
        self.cadence = Cadence(period)
        self.silences = GapWatcher(period.judged_start)
        self.by_rule = [GapWatcher(period.judged_start, r.max_gap or LATEST) for r in rules]
        self._period = period

    def add(self, times: Ints) -> None:
        """Take in the rising times of the next transforms."""
        self.cadence.add(times)
        for watcher in (self.silences, *self.by_rule):
            watcher.add(self._period.judged(times))

    def finish(self) -> None:
        """End the period."""
        self.cadence.finish()
        for watcher in (self.silences, *self.by_rule):
            watcher.add(np.array([self._period.judged_end]))


class Feed(NamedTuple):
    """Where some transforms come from."""

    topic: str
    table: str


@dataclass
class Link:
    """All that is known of one child frame's parents."""

    topic: str
    """That of its moving transforms."""
    is_foxglove: bool = False
    static: dict[str, int] = field(default_factory=dict)
    """The log time at which each static parent was last sent."""
    moving: Counter[str] = field(default_factory=Counter)
    timing: dict[Period, Paced[EdgeTiming]] = field(default_factory=dict)
    flips: Episodes = field(default_factory=Episodes)
    rivalry: Rivalry = field(default_factory=Rivalry)
    static_values: StaticValues = field(default_factory=StaticValues)
    extremes: Array | None = None
    """The furthest of its moving poses in each direction."""
    parent: str | None = None
    changed_at: int = -LATEST // 2
    first_heard: int = LATEST
    last_heard: int = -LATEST
    least_stamp: int = LATEST
    greatest_stamp: int = -LATEST

    @property
    def parents(self) -> list[str]:
        """Every parent that it has had, the most usual first."""
        return list(dict.fromkeys([*(name for name, _ in self.moving.most_common()), *self.static]))

    @property
    def holds(self) -> bool:
        """Whether it is one of Foxglove's that never changes, and so is as good as static."""
        if not self.is_foxglove or self.extremes is None or len(self.moving) > 1:
            return False
        return not np.ptp(np.nan_to_num(self.extremes), axis=1).any()


class TfTree:
    """The frames of one namespace's `tf` and `tf_static` in one recording."""

    def __init__(self, topic: str, rules: Sequence[Expectation], clock: SimulatedClock) -> None:
        self.topic = topic
        self.links: dict[str, Link] = {}
        self.feeds: dict[Feed, set[str]] = {}
        """The children that each has moving transforms of."""
        self._seconds: dict[tuple[str, Feed], Link] = {}
        """A child's moving transforms from each feed but its first."""
        self._rules = rules
        self._clock = clock
        self._parent_numbers: dict[str, int] = {}

    def add(
        self, rows: pa.RecordBatch, shape: TableShape, period: Period | None, feed: Feed
    ) -> None:
        """Take in transforms. With no period they are static."""
        times = nanoseconds(rows["_log_time"])
        stamps = nanoseconds(rows["_header_time"])
        parent_codes = np.zeros(len(rows), np.int64)
        numbers = self._parent_numbers
        for (parent,), own in group_rows(rows, shape.frame):
            parent_codes[own] = numbers.setdefault(parent.removeprefix("/"), len(numbers))
        parents = list(numbers)
        for (name,), own in group_rows(rows, shape.child):
            child = name.removeprefix("/")
            if not child or (child not in self.links and len(self.links) >= _MAX_EDGES):
                continue
            link = self.links.setdefault(child, Link(self.topic))
            log_times = times[own]
            codes = parent_codes[own]
            values = poses_of(rows, shape, own) if shape.transform else None
            if period is None:
                sent = zip(codes.tolist(), log_times.tolist(), strict=True)
                link.static |= {parents[code]: time for code, time in sent}
                if values is not None:
                    link.static_values.add(log_times, codes, parents, values)
                continue
            if link.moving and (
                child not in self.feeds.get(feed, ()) or (child, feed) in self._seconds
            ):
                link = self._seconds.setdefault((child, feed), Link(feed.topic))
            self.feeds.setdefault(feed, set()).add(child)
            link.topic = feed.topic
            link.is_foxglove = shape.is_foxglove_transform
            self._add_moving(link, log_times, codes, parents, period)
            link.least_stamp = min(link.least_stamp, int(stamps[own].min()))
            link.greatest_stamp = max(link.greatest_stamp, int(stamps[own].max()))
            if values is not None:
                link.rivalry.add(log_times, stamps[own], codes, values)
                link.extremes = extremes_of(link.extremes, values)

    def _add_moving(
        self, link: Link, times: Ints, codes: Ints, parents: list[str], period: Period
    ) -> None:
        if period not in link.timing:
            link.timing[period] = self._new_timing(period)
        link.timing[period].add(times)
        link.first_heard = min(link.first_heard, int(times[0]))
        link.last_heard = max(link.last_heard, int(times[-1]))
        counts = np.bincount(codes)
        link.moving.update({parents[code]: int(counts[code]) for code in np.flatnonzero(counts)})
        is_change = np.diff(codes, prepend=codes[0]) != 0
        is_change[0] = link.parent not in (None, parents[codes[0]])
        changes = np.append(link.changed_at, times[is_change])
        # One change hands an object over. Two in a moment are two publishers at odds.
        is_flip = np.diff(changes) < AT_ONCE
        link.flips.add(changes[:-1][is_flip], changes[1:][is_flip])
        link.changed_at = int(changes[-1])
        link.parent = parents[codes[-1]]

    def _new_timing(self, period: Period) -> Paced[EdgeTiming]:
        return Paced(partial(EdgeTiming, self._rules), period, self._clock)

    @property
    def roots(self) -> list[str]:
        """The frames that have children and no parent."""
        parents = {parent for link in self.links.values() for parent in link.parents}
        return sorted(parents - self.links.keys() - {""})

    def findings(self, periods: Sequence[Period], is_timed: bool) -> Iterator[Finding]:
        """End the recording. Unless `is_timed`, some transforms are in no table."""
        for child, link in self.links.items():
            for timing in (own for paced in link.timing.values() for own in paced.watchers):
                timing.finish()
            yield from self._two_parents(child, link) or self._two_values(child, link)
            seconds = [own for (name, _), own in self._seconds.items() if name == child]
            yield from (own for other in seconds for own in _two_feeds(child, link, other))
            for paced in link.timing.values() if is_timed and not (link.holds or seconds) else ():
                yield from paced.placed(self._gaps(child, paced.chosen.cadence))
        if len(self.roots) > 1:
            topics = sorted({feed.topic for feed in self.feeds})
            topic = topics[0] if topics and self.topic not in topics else self.topic
            message = (
                f"{topic} holds {len(self.roots)} trees that nothing connects, "
                f"under {', '.join(self.roots[:8])}"
            )
            yield finding("tf_disconnected", topic, message, evidence=_TREE)
        for number, rule in enumerate(self._rules):
            yield from self._by_rule(number, rule, periods, is_timed)

    def excuses(self, found: Finding) -> bool:
        """Whether a finding is about the stamps of transforms that need none."""
        children = {c for feed, own in self.feeds.items() if feed.topic == found.topic for c in own}
        named = found.evidence and found.evidence.series.get("child_frame_id")
        about = children & {named.removeprefix("/")} if named else children
        is_of_stamps = found.code.startswith("stamp_")
        return is_of_stamps and bool(about) and all(self.links[own].holds for own in about)

    def _two_parents(self, child: str, link: Link) -> list[Finding]:
        is_also_static = link.moving and link.static and set(link.static).isdisjoint(link.moving)
        when = link.flips
        if not when and is_also_static:
            start = max(link.first_heard, min(link.static.values()))
            when = Episodes.of(start, link.last_heard)
        elif not when and len(link.static) > 1:
            times = sorted(link.static.values())
            when = Episodes.of(times[1], times[1]) if times[1] - times[0] < AT_ONCE else when
        if when and when.start <= when.end:
            parents = " and ".join(link.parents[:4])
            topic = link.topic if link.moving else f"{self.topic}_static"
            message = f"the frame {child} is given two parents at once on {topic}: {parents}"
            return [finding("tf_two_parents", topic, message, when, evidence=_edge(child))]
        return []

    def _two_values(self, child: str, link: Link) -> Iterator[Finding]:
        static = link.static_values
        static_topic = f"{self.topic}_static"
        edge = f"the transform from {link.parents[0]} to {child}"
        rivals = partial(finding, "tf_two_publishers", evidence=_edge(child))
        if link.rivalry:
            apart = describe_step(link.rivalry.step)
            message = f"two publishers send {edge} on {link.topic}, with values {apart} apart"
            yield rivals(link.topic, message, link.rivalry.when)
        elif static.last and link.extremes is not None and static.last[0] in link.moving:
            start = max(link.first_heard, static.first_heard)
            if start < link.last_heard and (distance := static.distance_to(link.extremes)):
                message = (
                    f"{edge} is sent on both {self.topic} and {static_topic}, "
                    f"with values up to {distance} apart"
                )
                yield rivals(self.topic, message, Episodes.of(start, link.last_heard))
        if not (static.first and static.second):
            return
        old, new = static.first[0], static.second[0]
        if old == new and static.has_rival:
            apart = static.describe_change()
            message = f"two publishers send {edge} on {static_topic}, with values {apart} apart"
            yield rivals(static_topic, message, static.changes)
            return
        what = (
            f"moves by {static.describe_change()}"
            if old == new
            else f"gets the parent {new} in place of {old}"
        )
        more = f", and changes {counted(static.changes.count - 1, 'time')} more" * (
            static.changes.count > 1
        )
        message = f"the static frame {child} {what} on {static_topic}{more}"
        yield finding(
            "tf_static_changed", static_topic, message, static.changes, evidence=_edge(child)
        )

    def _gaps(self, child: str, cadence: Cadence) -> Iterator[Finding]:
        if cadence.interval and not cadence.is_patchy:
            has_gaps = cadence.gaps.longest > _SHORTEST_GAP
            edge = f"the transform from {self.links[child].parents[0]} to {child}"
            for found in cadence.findings(self.links[child].topic, edge):
                if found.code in ("rate_drop", "early_end") or (found.code == "gap" and has_gaps):
                    yield replace(
                        found, code="tf_gap", severity="warning", evidence=_edge(child, "intervals")
                    )

    def _by_rule(
        self, number: int, rule: Expectation, periods: Sequence[Period], is_timed: bool
    ) -> Iterator[Finding]:
        first, second = (name.removeprefix("/") for name in rule.tf or ())
        known = sorted({*self.links, *self.roots})
        for name in (first, second):
            if name not in known:
                remedy = f"; {suggest(name, known)}" if known else ""
                yield broken(
                    rule,
                    "tf",
                    self.topic,
                    f"{self.topic} has no frame {name}{remedy}",
                    evidence=_TREE,
                )
                return
        ours = self._ancestors(first)
        theirs = self._ancestors(second)
        chain = sorted(set(ours) ^ set(theirs))
        apart = f"TF does not connect {first} and {second}"
        if ours[-1] != theirs[-1]:
            yield broken(rule, "tf", self.topic, apart, evidence=_TREE)
        elif why := self._break_in(chain, root=ours[-1]):
            yield broken(rule, "tf", self.topic, f"{apart} {why}", evidence=_TREE)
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
        moving = [child for child, link in links.items() if link.moving and not link.holds]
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
        for period in periods if link.moving and not link.holds else ():
            paced = link.timing.get(period) or self._new_timing(period)
            paced.chosen.finish()
            if gaps := paced.chosen.by_rule[number].gaps:
                subject = f"the transform from {link.parents[0]} to {child}"
                message = silent_message(subject, gaps.longest, rule)
                evidence = _edge(child, "intervals")
                yield from paced.placed(
                    [broken(rule, "max_gap", self.topic, message, gaps, evidence)]
                )

    def _ancestors(self, frame: str) -> list[str]:
        frames = [frame]
        while (link := self.links.get(frames[-1])) and link.parents[0] not in frames:
            frames.append(link.parents[0])
        return frames


def _two_feeds(child: str, one: Link, other: Link) -> Iterator[Finding]:
    """One child on two topics at once, unless one is a copy of the other."""
    start = max(one.first_heard, other.first_heard)
    end = min(one.last_heard, other.last_heard)
    if start > end or one.extremes is None or other.extremes is None:
        return
    where = " and ".join(dict.fromkeys((one.topic, other.topic)))
    found = partial(finding, topic=one.topic, when=Episodes.of(start, end), evidence=_edge(child))
    ours, theirs = (np.sort(own[:3])[:, [0, -1]] for own in (one.extremes, other.extremes))
    if one.parents[0] != other.parents[0]:
        parents = f"{one.parents[0]} and {other.parents[0]}"
        message = f"the frame {child} is given two parents at once on {where}: {parents}"
        yield found("tf_two_parents", message=message)
    elif not np.allclose(ours, theirs, rtol=0, atol=_COPY_METRES, equal_nan=True):
        message = f"two publishers send the transform from {one.parents[0]} to {child} on {where}"
        yield found("tf_two_publishers", message=message)


def _edge(child: str, kind: EvidenceKind = "edge") -> Evidence:
    return Evidence(kind, series={"child_frame_id": child})
