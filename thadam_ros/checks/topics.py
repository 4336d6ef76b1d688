"""Every check of one topic's rows in one recording: their timing, their stamps and their values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from thadam_ros.checks.limits import LatencyRule, LatencyWatcher, TimingRule
from thadam_ros.checks.numbers import NotFinite, Numbers, numbers_of
from thadam_ros.checks.reading import STAMP, CheckedTable
from thadam_ros.checks.series import Series, Subject
from thadam_ros.checks.values import Values
from thadam_ros.config.expect import Expectation
from thadam_ros.datasets.fields import DOMAINS, guess_domains
from thadam_ros.model.arrays import Ints, Mask, group_rows, nanoseconds, to_numpy
from thadam_ros.model.batch import START
from thadam_ros.model.findings import Episodes, Finding
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.timing.gaps import Cadence, FirstStamps, Period
from thadam_ros.timing.simulated import Paced, SimulatedClock

_MAX_SERIES = 200
_MOST_LOST_OF_EVENTS = 0.6
_OTHERS = ("others",)
Key = tuple[str, ...]
"""What a series has in the columns that tell it from others."""


class Flow:
    """When a topic's messages came in one period, on one clock."""

    def __init__(self, rules: Sequence[Expectation], sent: FirstStamps, period: Period) -> None:
        self.cadence = Cadence(period, sent=sent)
        self.rules = [TimingRule(rule, period) for rule in rules]

    def add(self, times: Ints) -> None:
        """Take in the next rising times."""
        self.cadence.add(times)
        for rule in self.rules:
            rule.add(times)


class TopicPeriod:
    """The checks of one topic that start afresh in each period."""

    def __init__(self, period: Period, rules: Sequence[Expectation], clock: SimulatedClock) -> None:
        self.sent = FirstStamps()
        self.flow = Paced(partial(Flow, rules, self.sent), period, clock)
        self.latencies = [
            LatencyRule(rule, period) for rule in rules if rule.max_latency is not None
        ]
        self.series: dict[Key, Series] = {}

    @property
    def cadence(self) -> Cadence:
        """That on the clock which counts."""
        return self.flow.chosen.cadence


class TopicChecks:
    """Takes the rows that one table has of a topic, in order."""

    def __init__(
        self, topic: str, table: CheckedTable, rules: Sequence[Expectation], clock: SimulatedClock
    ) -> None:
        self.topic = topic
        self.table = table
        self.shape = table.shape
        self.why_untimed = table.why_untimed
        self.messages = 0
        self.latency = LatencyWatcher()
        self.clocks: dict[str, Episodes] = {}
        """When its stamps were on each clock."""
        self.periods: dict[Period, TopicPeriod] = {}
        self.rules = rules
        self.is_event_driven = self.shape.is_event_driven(topic)
        """Whether it is of a kind that has no rate to keep."""
        self.values = Values(self.shape, self.is_event_driven)
        self.is_the_clock = topic == CLOCK_TOPIC and clock.is_published and bool(clock)
        self._clock = SimulatedClock() if self.is_the_clock else clock
        self._numbers: dict[Key, Numbers] = {}
        self._flagged_nan: defaultdict[Key, NotFinite] = defaultdict(NotFinite)
        self._position = START

    @property
    def rate(self) -> float | None:
        """Its mean rate in Hz on log time, if its messages span any."""
        cadences = [own.flow.on_log.cadence for own in self.periods.values()]
        length = sum(cadence.last - cadence.first for cadence in cadences)
        return (self.messages - len(cadences)) * SECOND / length if length else None

    def add(self, rows: pa.RecordBatch, period: Period) -> Ints:
        """Take in the next rows, and return the rising log times of their messages."""
        if period not in self.periods:
            self.periods[period] = TopicPeriod(period, self.rules, self._clock)
        own = self.periods[period]
        log_times = nanoseconds(rows["_log_time"])
        stamps = nanoseconds(rows["_header_time"])
        positions = to_numpy(rows["_position"])
        self._add_series(rows, own, log_times, self.values.add(rows, log_times))

        is_new = np.diff(positions, prepend=self._position) != 0
        self._position = int(positions[-1])
        if not is_new.all():
            log_times = log_times[is_new]
            stamps = stamps[is_new]
        own.sent.add(stamps)
        times = own.flow.add(log_times)
        self.messages += len(times)
        for rule in own.latencies:
            rule.add(times, stamps)
        self.latency.add(log_times, stamps)
        self._add_clocks(log_times[stamps != 0], stamps[stamps != 0])
        own.flow.has_wall_stamps = self.clocks.keys() == {"utc"}
        return times

    def _add_series(
        self, rows: pa.RecordBatch, own: TopicPeriod, log_times: Ints, is_nan: Mask
    ) -> None:
        shape = self.shape
        stamps = nanoseconds(rows[STAMP])
        shifted = nanoseconds(rows["_header_time"])
        numbers = numbers_of(rows, shape)
        positions = to_numpy(rows["_position"])
        axes = np.array([to_numpy(rows[name], np.nan) for name in shape.position], float)
        for named, chosen in group_rows(rows, shape.series):
            key = named if named in self._numbers or len(self._numbers) < _MAX_SERIES else _OTHERS
            if key not in self._numbers:
                is_sensed = not (self.is_event_driven or shape.transform or key is _OTHERS)
                self._numbers[key] = Numbers(shape, is_sensed)
            times = log_times[chosen]
            self._numbers[key].add(times, stamps[chosen], numbers, chosen)
            self._flagged_nan[key].add(times, ~is_nan[chosen])
            if self.is_event_driven or key is _OTHERS:
                continue
            if key not in own.series:
                own.series[key] = Series(self._clock, counts_losses=self._has_one_flow)
            own.series[key].add(positions[chosen], times, stamps[chosen])
            own.series[key].offsets.add(times, shifted[chosen])
            if len(axes):
                own.series[key].motion.add(times, axes[:, chosen])

    @property
    def _has_one_flow(self) -> bool:
        """Whether each series should have one message for each tick of one publisher."""
        is_shared = self.shape.is_tf(self.topic) or self.shape.diagnostic
        return not (is_shared or self.why_untimed or self.is_the_clock)

    def _add_clocks(self, log_times: Ints, stamps: Ints) -> None:
        domains = guess_domains(stamps, log_times)
        for code in np.flatnonzero(np.bincount(domains)):
            times = log_times[domains == code]
            self.clocks.setdefault(DOMAINS[code], Episodes()).add(times[:1], times[-1:])

    def subject(self, key: Key) -> Subject:
        """One of its series. It is named only if there are others."""
        if key is _OTHERS or len(self._numbers) < 2:
            return Subject(self.topic, self.table.name, {})
        return Subject(self.topic, self.table.name, dict(zip(self.shape.series, key, strict=True)))

    def is_steady(self, own: TopicPeriod) -> bool:
        """Whether it has a rate to keep in a period. TF is judged edge by edge instead."""
        if self.why_untimed or self.shape.is_tf(self.topic) or self.is_the_clock:
            return False
        return own.cadence.interval is not None and any(
            self.shape.is_steady(self.topic, flow.cadence, has_stamps=bool(self.clocks))
            for flow in own.flow.watchers
        )

    def value_findings(self) -> Iterator[Finding]:
        """What its rows hold, whenever they came."""
        yield from self.values.findings(self.subject(_OTHERS), list(self._flagged_nan.values()))
        for key, numbers in self._numbers.items():
            yield from numbers.findings(self.subject(key), self.table.declared_absent)

    def findings(self, periods: Sequence[Period]) -> Iterator[Finding]:
        """End the recording."""
        yield from self.value_findings()
        for flow in (flow for own in self.periods.values() for flow in own.flow.watchers):
            flow.cadence.finish()
        for period in periods:
            own = self.periods.get(period) or TopicPeriod(period, self.rules, self._clock)
            yield from self._cadence_findings(own)
            for rule in own.flow.chosen.rules:
                yield from own.flow.placed(rule.findings(self.topic, self.why_untimed))
            for latency in own.latencies:
                yield from latency.findings(self.topic)
        for own in self.periods.values():
            yield from self._series_findings(own)

    def _cadence_findings(self, own: TopicPeriod) -> Iterator[Finding]:
        """A slowdown is either the worst of some scattered losses, or the cause of them."""
        cadence = own.cadence
        lossy = {key: losses for key, series in own.series.items() if (losses := series.losses())}
        is_scattered = any(
            losses.account_for(cadence.drops, cadence.slowest) for losses in lossy.values()
        )
        is_steady = self.is_steady(own)
        if is_steady:
            found = own.flow.placed(cadence.findings(self.topic))
            yield from (one for one in found if not (is_scattered and one.code == "rate_drop"))
        if not cadence.interval or (is_steady and cadence.drops and not is_scattered):
            return
        for key, losses in lossy.items():
            # Its gaps may say as much. With no rate, it may be events seen on a sensor's beat.
            is_more_than_gaps = losses.when.count > 2 * cadence.gaps.count
            if is_more_than_gaps if is_steady else losses.share < _MOST_LOST_OF_EVENTS:
                subject = self.subject(key)
                message = losses.describe(str(subject))
                yield subject.finding("messages_missing", message, losses.when, "intervals")

    def _series_findings(self, own: TopicPeriod) -> Iterator[Finding]:
        shape = self.shape
        cadence = own.cadence
        is_even = cadence.is_even and not shape.diagnostic
        has_one_publisher = bool(shape.joints or shape.child) or is_even
        for key, series in own.series.items():
            subject = self.subject(key)
            yield from series.stamps.findings(subject, has_one_publisher)
            yield from series.motion.findings(subject, shape.position)
            if self._has_one_flow and cadence.interval:
                yield from series.stamps.repeat_findings(subject)
        if shape.has_stamp and (
            cadence.interval or shape.is_sensor or self.shape.is_tf(self.topic)
        ):
            yield from self._zero_stamps(own)

    def _zero_stamps(self, own: TopicPeriod) -> Iterator[Finding]:
        unstamped = [key for key, series in own.series.items() if series.lacks_stamps]
        if not unstamped:
            return
        first = own.series[unstamped[0]]
        if first.stamps.count:
            subject = self.subject(unstamped[0])
            message = f"the stamps of {subject} turn to zero, in {first.unstamped.count:,} messages"
        else:
            is_whole = all(one.lacks_stamps and not one.stamps.count for one in own.series.values())
            subject = self.subject(_OTHERS if is_whole else unstamped[0])
            message = f"{subject} has a header, and all its stamps are zero"
        yield subject.finding("stamp_zero", message, first.unstamped, "stamps")
