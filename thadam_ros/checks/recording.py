"""Every check of one recording's rows, across its tables and topics."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from thadam_ros.checks.clocks import mixed_clocks
from thadam_ros.checks.endings import stopped_clock, with_one_ending
from thadam_ros.checks.limits import broken, unmeasured
from thadam_ros.checks.reading import CheckedTable
from thadam_ros.checks.tf import Feed, TfTree
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.config.expect import Expectation
from thadam_ros.model.arrays import Ints
from thadam_ros.model.errors import nearest
from thadam_ros.model.findings import Episodes, Finding
from thadam_ros.model.topics import is_static_tf, may_join_root_tf, tf_topics
from thadam_ros.timing.gaps import Period
from thadam_ros.timing.simulated import SimulatedClock

_MEASURED_KEYS = ("min_rate", "max_rate", "max_gap", "max_latency")


class RecordingChecks:
    """Is given each table's rows, and then says what it found.

    Timing is judged in `periods`, and rows outside them are checked for their values alone.
    """

    def __init__(
        self, periods: Sequence[Period], rules: Sequence[Expectation], clock: SimulatedClock
    ) -> None:
        self.periods = periods
        self.clock = clock
        self.trees: dict[str, TfTree] = {}
        """By their moving topic."""
        self._rules = rules
        self._tables: dict[str, dict[str, TopicChecks]] = {}
        self._tf_tables: dict[tuple[str, tuple[bool, bool]], str] = {}

    def add(
        self, topic: str, table: CheckedTable, rows: pa.RecordBatch, period: Period
    ) -> tuple[TopicChecks, Ints]:
        """Take in a table's next rows of a topic. Returns its checks, and their times."""
        by_table = self._tables.setdefault(topic, {})
        if table.name not in by_table:
            rules = [rule for rule in self._rules if rule.is_about(topic)]
            by_table[table.name] = TopicChecks(topic, table, rules, self.clock)
        shape = table.shape
        if shape.is_tf(topic) and shape.frame and shape.child:
            first = self._tf_tables.setdefault((topic, shape.tf_layout), table.name)
            if first == table.name:
                is_at_root = shape.is_foxglove_transform and may_join_root_tf(topic)
                name = tf_topics(None)[1] if is_at_root else topic.removesuffix("_static")
                feed = Feed(topic, table.name)
                self._tree(name).add(rows, shape, None if is_static_tf(topic) else period, feed)
        return by_table[table.name], by_table[table.name].add(rows, period)

    def _tree(self, topic: str) -> TfTree:
        if topic not in self.trees:
            rules = [
                rule for rule in self._rules if rule.tf and tf_topics(rule.namespace)[1] == topic
            ]
            self.trees[topic] = TfTree(topic, rules, self.clock)
        return self.trees[topic]

    @cached_property
    def topics(self) -> dict[str, TopicChecks]:
        """Once all rows are in: for each topic, the checks of the table that has most of it."""
        return {topic: _fullest(self._of_topic(topic)) for topic in sorted(self._tables)}

    def _of_topic(self, topic: str) -> list[TopicChecks]:
        return [checks for _, checks in sorted(self._tables[topic].items())]

    def findings(self, unseen: Collection[str]) -> list[Finding]:
        """End the recording. The `unseen` topics have messages, of which nothing is known."""
        found: list[Finding] = []
        for topic, checks in self.topics.items():
            found += checks.findings(self.periods)
            # Another table of the topic may have other columns, or other checks of them.
            for other in (own for own in self._of_topic(topic) if own is not checks):
                codes = {own.code for own in found if own.topic == topic}
                found += [own for own in other.value_findings() if own.code not in codes]
        for rule in self._rules:
            if rule.tf:
                self._tree(tf_topics(rule.namespace)[1])
            elif hidden := next(filter(rule.is_about, unseen), None):
                keys = [key for key in _MEASURED_KEYS if getattr(rule, key) is not None]
                why = "its messages could not be decoded, and its bag is not at hand"
                found += [unmeasured(rule, key, hidden, hidden, why) for key in keys]
            elif rule.topic:
                found += self._absences(rule)
        for tree in self.trees.values():
            tables = (self._tables[feed.topic][feed.table] for feed in tree.feeds)
            found = [own for own in found if not tree.excuses(own)]
            found += tree.findings(self.periods, is_timed=not any(t.why_untimed for t in tables))
        for period in self.periods:
            found = with_one_ending(found, self.topics, period)
        return [
            *found,
            *mixed_clocks(self.topics, self.periods),
            *stopped_clock(self.topics, self.periods),
        ]

    def _absences(self, rule: Expectation) -> Iterator[Finding]:
        """Each node run must have heard the topic."""
        assert rule.topic
        holders = [checks for topic, checks in self.topics.items() if rule.is_about(topic)]
        heard = {period.node_run for checks in holders for period in checks.periods}
        missed = Episodes()
        for period in self.periods:
            if period.node_run not in heard:
                missed.add(np.array([period.start]), np.array([period.end]))
        if not holders:
            similar = nearest(rule.topic, self.topics, cutoff=0.8)
            hint = f", though {similar} has" if similar else ""
            yield broken(rule, "topic", rule.topic, f"{rule.topic} has no messages{hint}", missed)
        elif missed:
            message = f"{rule.topic} has no messages in some runs of the node"
            yield broken(rule, "topic", rule.topic, message, missed)
        elif not self.periods and rule.model_fields_set - {"topic", "severity"}:
            why = "no stretch of it is known to be whole"
            yield unmeasured(rule, "topic", rule.topic, rule.topic, why)


def _fullest(tables: Sequence[TopicChecks]) -> TopicChecks:
    best = max(tables, key=lambda checks: (checks.why_untimed is None, checks.messages))
    if any(other.why_untimed is None and not _covers(best, other) for other in tables):
        best.why_untimed = "its messages are divided among several tables"
    return best


def _covers(checks: TopicChecks, other: TopicChecks) -> bool:
    for period, theirs in other.periods.items():
        ours = checks.periods.get(period)
        if ours is None:
            return False
        inner, outer = theirs.flow.on_log.cadence, ours.flow.on_log.cadence
        if inner.first < outer.first or inner.last > outer.last:
            return False
    return True
