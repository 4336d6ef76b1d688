"""Every check of one topic's rows in one recording."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from thadam_ros.checks.cadence import FIRST_INTERVALS, Cadence, Period, RisingTimes
from thadam_ros.checks.expectations import TopicRule
from thadam_ros.checks.limits import LatencyWatcher
from thadam_ros.checks.series import Motion, Stamps
from thadam_ros.checks.values import Values
from thadam_ros.config.expect import Expectation
from thadam_ros.datasets.event_times import DOMAINS, guess_domains
from thadam_ros.model.arrays import Ints, nanoseconds, to_numpy
from thadam_ros.model.batch import START
from thadam_ros.model.findings import Episodes, Finding
from thadam_ros.signals.shapes import TableShape, group_rows, is_event_topic, is_tf_topic

_MAX_SERIES = 200


def is_event_driven(topic: str, shape: TableShape) -> bool:
    """Whether a topic is of a kind that has no rate to keep."""
    # A sensor may stand in any namespace, such as /event_camera or /target.
    name = topic.rpartition("/")[2] if shape.is_sensor else topic
    return is_event_topic(name) or shape.is_command or bool(shape.log)


def is_steady(topic: str, shape: TableShape, cadence: Cadence, has_stamps: bool) -> bool:
    """Whether a topic has a rate to keep."""
    if is_event_driven(topic, shape):
        return False
    if has_stamps and not shape.diagnostic:
        return cadence.interval is not None
    # A sensor stamps its messages. Without stamps, only a long and even flow looks like one.
    return cadence.is_even and cadence.count > FIRST_INTERVALS and not cadence.comes_in_bursts


class TopicPeriod:
    """The checks of one topic that start afresh in each period."""

    def __init__(self, period: Period, rules: Sequence[Expectation]) -> None:
        self.cadence = Cadence(period)
        self.rules = [TopicRule(rule, period) for rule in rules]
        self.rising = RisingTimes()
        self.stamps: dict[tuple[str, ...], Stamps] = {}
        self.motion: dict[tuple[str, ...], Motion] = {}


class TopicChecks:
    """Takes the rows that one table has of a topic, in order.

    `why_untimed` says why those rows are not one for each message, if they are not.
    """

    def __init__(
        self, topic: str, shape: TableShape, rules: Sequence[Expectation], why_untimed: str | None
    ) -> None:
        self.topic = topic
        self.shape = shape
        self.why_untimed = why_untimed
        self.messages = 0
        self.values = Values(shape)
        self.latency = LatencyWatcher()
        self.clocks: dict[str, Episodes] = {}
        """When its stamps were on each clock."""
        self.periods: dict[Period, TopicPeriod] = {}
        self.rules = rules
        self._position = START

    @property
    def is_event_driven(self) -> bool:
        """Whether it is of a kind that has no rate to keep."""
        return is_event_driven(self.topic, self.shape)

    def add(self, rows: pa.RecordBatch, period: Period) -> Ints:
        """Take in the next rows, and return the rising log times of their messages."""
        if period not in self.periods:
            self.periods[period] = TopicPeriod(period, self.rules)
        own = self.periods[period]
        log_times = nanoseconds(rows["_log_time"])
        stamps = nanoseconds(rows["_header_time"])
        self.values.add(rows, log_times)
        if not self.is_event_driven:
            self._add_series(rows, own, log_times, stamps)

        positions = to_numpy(rows["_position"])
        is_new = np.diff(positions, prepend=self._position) != 0
        self._position = int(positions[-1])
        if not is_new.all():
            log_times = log_times[is_new]
            stamps = stamps[is_new]
        times = own.rising.of(log_times)
        self.messages += len(times)
        own.cadence.add(times)
        for rule in own.rules:
            rule.add(times, stamps)
        self.latency.add(log_times, stamps)
        self._add_clocks(log_times[stamps != 0], stamps[stamps != 0])
        return times

    def _add_series(
        self, rows: pa.RecordBatch, own: TopicPeriod, log_times: Ints, stamps: Ints
    ) -> None:
        axes = np.array([to_numpy(rows[name], np.nan) for name in self.shape.position], float)
        for key, chosen in group_rows(rows, self.shape.series):
            if key in own.stamps or len(own.stamps) < _MAX_SERIES:
                own.stamps.setdefault(key, Stamps()).add(log_times[chosen], stamps[chosen])
                if len(axes):
                    own.motion.setdefault(key, Motion()).add(log_times[chosen], axes[:, chosen])

    def _add_clocks(self, log_times: Ints, stamps: Ints) -> None:
        domains = guess_domains(stamps, log_times)
        for code in np.flatnonzero(np.bincount(domains)):
            times = log_times[domains == code]
            self.clocks.setdefault(DOMAINS[code], Episodes()).add(times[:1], times[-1:])

    def is_steady(self, own: TopicPeriod) -> bool:
        """Whether it has a rate to keep in a period. TF is judged edge by edge instead."""
        if self.why_untimed or is_tf_topic(self.topic):
            return False
        return is_steady(self.topic, self.shape, own.cadence, has_stamps=bool(self.clocks))

    def findings(self, periods: Sequence[Period], can_pause: bool) -> Iterator[Finding]:
        """End the recording. `can_pause` says that stamps may be on a simulator's clock."""
        topic = self.topic
        yield from self.values.findings(topic)
        for own in self.periods.values():
            own.cadence.finish()
        for period in periods:
            own = self.periods.get(period) or TopicPeriod(period, self.rules)
            if self.is_steady(own):
                yield from own.cadence.findings(topic)
            for rule in own.rules:
                yield from rule.findings(topic, self.why_untimed)
        for own in self.periods.values():
            yield from self._series_findings(own, can_pause and "sim" in self.clocks)

    def _series_findings(self, own: TopicPeriod, can_pause: bool) -> Iterator[Finding]:
        topic = self.topic
        is_told_apart = bool(self.shape.joints or self.shape.child)
        is_even = own.cadence.is_even and not self.shape.diagnostic
        has_one_publisher = is_told_apart or is_even
        for key, stamps in own.stamps.items():
            names = " to ".join(filter(None, key))
            subject = f"{topic} ({names})" if names and len(own.stamps) > 1 else topic
            for found in stamps.findings(topic, subject, has_one_publisher):
                if can_pause and found.code == "stamp_frozen":
                    message = f"{found.message}, perhaps because the simulation is paused"
                    yield replace(found, severity="warning", message=message)
                else:
                    yield found
            if key in own.motion:
                yield from own.motion[key].findings(topic, subject)
