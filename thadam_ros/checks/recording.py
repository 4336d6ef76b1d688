"""Every check of one recording's rows, across its tables and topics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from thadam_ros.checks.limits import broken, unmeasured
from thadam_ros.checks.tf import TfTree
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.config.expect import Expectation
from thadam_ros.datasets.fields import DOMAINS
from thadam_ros.model.errors import nearest
from thadam_ros.model.findings import Episodes, Finding, finding
from thadam_ros.model.topics import CLOCK_TOPIC, is_tf_topic, tf_topics
from thadam_ros.signals.shapes import TableShape
from thadam_ros.timing.gaps import Period

_CLOCK_NAMES = {"utc": "wall-clock time", "sim": "simulated time", "unknown": "another clock"}


class RecordingChecks:
    """Is given each table's rows in turn, and then says what it found.

    Timing is judged in `periods`, and rows outside them are checked for their values alone.
    """

    def __init__(self, periods: Sequence[Period], rules: Sequence[Expectation]) -> None:
        self.periods = periods
        self.trees: dict[str, TfTree] = {}
        """By their moving topic."""
        self._rules = rules
        self._tables: dict[str, dict[str, TopicChecks]] = {}
        self._tf_tables: dict[str, str] = {}

    def topic(
        self, topic: str, table: str, shape: TableShape, why_untimed: str | None
    ) -> TopicChecks:
        """The checks of what one table has of a topic."""
        by_table = self._tables.setdefault(topic, {})
        if table not in by_table:
            rules = [rule for rule in self._rules if rule.is_about(topic)]
            by_table[table] = TopicChecks(topic, shape, rules, why_untimed)
        return by_table[table]

    def add_transforms(
        self, topic: str, table: str, rows: pa.RecordBatch, shape: TableShape, period: Period
    ) -> None:
        """Take in rows that may be transforms, from the first table that has their topic."""
        holds_transforms = is_tf_topic(topic) and shape.frame and shape.child
        if holds_transforms and self._tf_tables.setdefault(topic, table) == table:
            tree = self._tree(topic.removesuffix("_static"))
            tree.add(rows, shape, None if topic.endswith("_static") else period)

    def _tree(self, topic: str) -> TfTree:
        if topic not in self.trees:
            rules = [
                rule for rule in self._rules if rule.tf and tf_topics(rule.namespace)[1] == topic
            ]
            self.trees[topic] = TfTree(topic, rules)
        return self.trees[topic]

    @cached_property
    def topics(self) -> dict[str, TopicChecks]:
        """Once all rows are in: for each topic, the checks of the table that has most of it."""
        return {topic: _fullest(list(own.values())) for topic, own in sorted(self._tables.items())}

    def findings(self) -> list[Finding]:
        """End the recording."""
        has_sim_clock = CLOCK_TOPIC in self.topics
        found: list[Finding] = []
        for topic, checks in self.topics.items():
            found += checks.findings(self.periods, has_sim_clock)
            # Another table of the topic may have other columns, or other checks of them.
            for other in self._tables[topic].values():
                codes = {own.code for own in found if own.topic == topic}
                found += [own for own in other.values.findings(topic) if own.code not in codes]
        for rule in self._rules:
            if rule.tf:
                self._tree(tf_topics(rule.namespace)[1])
            elif rule.topic:
                found += self._absences(rule)
        for topic, tree in self.trees.items():
            table = self._tables.get(topic, {}).get(self._tf_tables.get(topic, ""))
            found += tree.findings(self.periods, is_timed=not (table and table.why_untimed))
        return [*found, *self._mixed_clocks()]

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

    def _mixed_clocks(self) -> Iterator[Finding]:
        stamped = {
            topic: checks.clocks
            for topic, checks in self.topics.items()
            if checks.clocks and not checks.is_event_driven and not checks.shape.diagnostic
        }
        votes = Counter(clock for clocks in stamped.values() for clock in clocks)
        usual = max(DOMAINS, key=votes.__getitem__)
        for topic, clocks in stamped.items():
            for clock in sorted(clocks.keys() - {usual}):
                message = (
                    f"{topic} has stamps on {_CLOCK_NAMES[clock]}, "
                    f"and most of the recording is on {_CLOCK_NAMES[usual]}"
                )
                yield finding("mixed_clocks", topic, message, clocks[clock])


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
        if theirs.cadence.first < ours.cadence.first or theirs.cadence.last > ours.cadence.last:
            return False
    return True
