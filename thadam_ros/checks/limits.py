"""Measuring a stream against the limits of an `expect` rule, and judging a period by it.

Each watcher judges a whole period for `check`, and the present moment for a running node.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from thadam_ros.config.expect import Expectation
from thadam_ros.model.arrays import Ints, Mask, any_leaf, is_null, scalars, to_numpy
from thadam_ros.model.compare import compare
from thadam_ros.model.errors import UsageError
from thadam_ros.model.findings import (
    Episodes,
    Evidence,
    Finding,
    counted,
    finding,
    format_rate,
    format_span,
    some_of,
)
from thadam_ros.model.times import DAY, LATEST, SECOND
from thadam_ros.signals.calls import Members, holds_numbers
from thadam_ros.signals.spans import series_label
from thadam_ros.signals.syntax import Expression
from thadam_ros.timing.gaps import Period

_LATENCY_EDGES = np.geomspace(1e3, DAY, 1200)
_MAX_KEPT = 1_000_000
_TIMING_KEYS = ("min_rate", "max_rate", "max_gap")


class GapWatcher:
    """Finds the silences that are longer than a limit, those at a period's ends included."""

    def __init__(self, start: int, limit: int = LATEST) -> None:
        self.last = start
        self.longest = 0
        self.gaps = Episodes()
        self._limit = limit

    def add(self, times: Ints) -> None:
        """Take in the next rising times. The period's end is given as one more."""
        if len(times):
            before = np.append(self.last, times[:-1])
            silences = times - before
            self.gaps.add(before[silences > self._limit], times[silences > self._limit])
            self.longest = max(self.longest, int(silences.max()))
            self.last = int(times[-1])


class RateWatcher:
    """Measures the rate from each message to the first that is a window or more later.

    So a steady topic has its exact rate, however few of its messages a window holds.
    """

    def __init__(self, window: int, low: float = 0, high: float = math.inf) -> None:
        self.lowest = math.inf
        self.highest = 0.0
        self.outside = Episodes()
        """The windows whose rate is below `low` or above `high`."""
        self._window = window
        self._low = low
        self._high = high
        self._times: Ints = np.zeros(0, np.int64)
        self._has_measured = False

    def add(self, times: Ints) -> None:
        """Take in the next rising times."""
        times = np.concatenate([self._times, times])
        ends = np.searchsorted(times, times + self._window)
        count = int(np.searchsorted(ends, len(times)))
        self._measure(times, np.arange(count), ends[:count])
        self._times = times[max(count - 1, 0) :][-_MAX_KEPT:]

    def finish(self) -> None:
        """A period that is shorter than the window is measured as a whole."""
        times = self._times
        if not self._has_measured and len(times) and times[-1] > times[0]:
            self._measure(times, np.array([0]), np.array([len(times) - 1]))

    def failing_rate(self, now: int) -> float | None:
        """The rate in the latest window, if a whole one has passed and is outside the limits."""
        first = int(np.searchsorted(self._times, now - self._window, "right")) - 1
        if first < 0:
            return None
        count = len(self._times) - first - 1
        span = now - int(self._times[first])
        # As at a period's end, a minimum gets the benefit of a message that is about to come.
        is_slow = (count + 1) * SECOND < self._low * span
        is_fast = count * SECOND > self._high * span
        return count * SECOND / span if is_slow or is_fast else None

    def _measure(self, times: Ints, starts: Ints, ends: Ints) -> None:
        if not len(starts):
            return
        self._has_measured = True
        rates = (ends - starts) * SECOND / (times[ends] - times[starts])
        self.lowest = min(self.lowest, float(rates.min()))
        self.highest = max(self.highest, float(rates.max()))
        failing = np.flatnonzero((rates < self._low) | (rates > self._high))
        if not len(failing):
            return
        onset = self._onset(times[starts[failing[0]] : ends[failing[0]] + 1])
        self.outside.add(np.maximum(times[starts[failing]], onset), times[ends[failing]])

    def _onset(self, window: Ints) -> int:
        """Where in a failing window the messages begin to fall behind the limit, or run ahead."""
        lead = np.arange(len(window)) - (self._low or self._high) * (window - window[0]) / SECOND
        return int(window[np.argmax(lead) if self._low else np.argmin(lead)])


class LatencyWatcher:
    """Keeps a histogram of log time less header time, which is exact to 2%."""

    def __init__(self, limit: int = LATEST) -> None:
        self.messages = 0
        self.count = 0
        """How many of them have a stamp on the clock of their log time."""
        self.on_other_clock = 0
        self.late = Episodes()
        self._limit = limit
        self._histogram = np.zeros(2 * len(_LATENCY_EDGES) + 1, np.int64)

    def add(self, log_times: Ints, stamps: Ints) -> None:
        """Take in messages. A stamp of 0 means that there is none."""
        self.messages += len(stamps)
        latencies = (log_times - stamps)[stamps != 0]
        is_near = np.abs(latencies) < DAY
        self.on_other_clock += int((~is_near).sum())
        self.late.add(log_times[stamps != 0][is_near & (latencies > self._limit)])
        near = latencies[is_near]
        self.count += len(near)
        bins = np.sign(near) * np.searchsorted(_LATENCY_EDGES, np.abs(near)) + len(_LATENCY_EDGES)
        self._histogram += np.bincount(bins, minlength=len(self._histogram))

    @property
    def why_unmeasured(self) -> str | None:
        """Why latency cannot be measured, if it cannot."""
        if self.on_other_clock:
            return "its stamps are on another clock than its log times"
        if not self.count:
            return "it has no header stamps"
        if self.messages - self.count > self.messages // 100:
            return "over 1% of its messages have no header stamp"
        return None

    @property
    def is_over(self) -> bool:
        """Whether the 99th percentile is above the limit."""
        return self.late.count > self.count // 100

    def percentile(self, share: float) -> float:
        """The nanoseconds within which this share of the messages arrived."""
        place = int(np.searchsorted(np.cumsum(self._histogram), share * self.count))
        signed = place - len(_LATENCY_EDGES)
        return math.copysign(_LATENCY_EDGES[min(abs(signed), len(_LATENCY_EDGES) - 1)], signed)


class RangeWatcher:
    """Finds the samples of a signal that are below `min` or above `max`. NaN is both."""

    def __init__(self, rule: Expectation) -> None:
        self.samples = 0
        limits = {"min": rule.min, "max": rule.max}
        self.limits = {key: limit for key, limit in limits.items() if limit is not None}
        self.outside = {key: Episodes() for key in self.limits}
        self.worst: dict[str, float] = {}
        self._rule = rule

    def add(self, log_times: Ints, members: Members) -> None:
        """Take in samples. Each element of a list counts, and each column under a prefix."""
        failing = {key: np.zeros(len(log_times), bool) for key in self.limits}
        for column in members.values():
            values = scalars(column)
            if self.limits and not holds_numbers(values.type):
                raise UsageError(f"it holds {values.type}, and not numbers; try .@number")
            present = ~is_null(values)
            self.samples += int(present.sum())
            for key in self.limits:
                failing[key] |= any_leaf(column, self._beyond(key, values, present))
        for key, rows in failing.items():
            self.outside[key].add(log_times[rows])

    def _beyond(self, key: str, values: pa.Array, present: Mask) -> Mask:
        if not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)):
            values = values.cast(pa.float64(), safe=False)
        beyond: Mask = present & ~compare(values, "ge" if key == "min" else "le", self.limits[key])
        if beyond.any():
            numbers = np.append(to_numpy(values)[beyond], self.worst.get(key, np.nan))
            self.worst[key] = float((np.fmin if key == "min" else np.fmax).reduce(numbers))
        return beyond

    def complaint(self, key: str) -> str:
        """What the samples did to one of the limits, in words."""
        side = "below" if key == "min" else "above"
        limit = f"its {key} of {self.limits[key]:g}"
        if math.isnan(self.worst[key]):
            return f"{self._rule.signal} is NaN, which is not within {limit}"
        return f"{self._rule.signal} reaches {self.worst[key]:g}, {side} {limit}"


def broken(
    rule: Expectation,
    key: str,
    topic: str | None,
    message: str,
    when: Episodes | None = None,
    evidence: Evidence | None = None,
) -> Finding:
    """The finding for a rule whose `key` does not hold."""
    return finding(f"expect.{key}", topic, message, when, rule.severity, evidence)


def unmeasured(rule: Expectation, key: str, topic: str | None, subject: str, why: str) -> Finding:
    """A rule that cannot be measured fails."""
    return broken(rule, key, topic, f"the {key} of {subject} cannot be measured, because {why}")


def rate_watchers(rule: Expectation, start: int) -> tuple[RateWatcher | None, RateWatcher | None]:
    """Those of a rule's `min_rate` and `max_rate`, which judge from this log time on."""
    slow = RateWatcher(rule.window, low=rule.min_rate) if rule.min_rate else None
    if slow:
        slow.add(np.array([start]))
    return slow, RateWatcher(rule.window, high=rule.max_rate) if rule.max_rate else None


class LatencyRule:
    """One rule's `max_latency` on one topic, in one period."""

    def __init__(self, rule: Expectation, period: Period) -> None:
        self._rule = rule
        self._period = period
        self._latency = LatencyWatcher(rule.max_latency or 0)

    def add(self, times: Ints, stamps: Ints) -> None:
        """Take in the next messages' rising log times, and their header stamps or 0."""
        judged = self._period.judged(times)
        first = int(np.searchsorted(times, self._period.judged_start))
        self._latency.add(judged, stamps[first : first + len(judged)])

    def findings(self, topic: str) -> Iterator[Finding]:
        """End the period."""
        rule = self._rule
        if why := self._latency.why_unmeasured:
            yield unmeasured(rule, "max_latency", topic, topic, why)
        elif self._latency.is_over:
            message = late_message(topic, self._latency, rule)
            evidence = Evidence("latency", limit=(rule.max_latency or 0) / 1e6)
            yield broken(rule, "max_latency", topic, message, self._latency.late, evidence)


def _allowed(interval: float | None) -> Evidence:
    """A topic's intervals, beside the one that a rule sets."""
    return Evidence("intervals", limit=interval and interval / 1e6)


class TimingRule:
    """One rule's rates and gaps on one topic, in one period."""

    def __init__(self, rule: Expectation, period: Period) -> None:
        self.rule = rule
        self.gaps = GapWatcher(period.judged_start, rule.max_gap or LATEST)
        self.slow, self.fast = rate_watchers(rule, period.judged_start)
        self._period = period
        self.messages = 0
        self.length = period.judged_end - period.judged_start

    def add(self, times: Ints) -> None:
        """Take in the next messages' rising times."""
        judged = self._period.judged(times)
        self.messages += len(judged)
        for watcher in (self.gaps, self.slow, self.fast):
            if watcher:
                watcher.add(judged)

    def findings(self, topic: str, why_untimed: str | None = None) -> Iterator[Finding]:
        """End the period. `why_untimed` says why the rows are not one for each message."""
        rule = self.rule
        if self._period.start == self._period.end:
            why_untimed = "the recording takes no time"
        if why_untimed:
            keys = [key for key in _TIMING_KEYS if getattr(rule, key)]
            yield from (unmeasured(rule, key, topic, topic, why_untimed) for key in keys)
        else:
            yield from self._timing(topic)

    def _timing(self, topic: str) -> Iterator[Finding]:
        rule = self.rule
        end = np.array([self._period.judged_end])
        self.gaps.add(end)
        if self.gaps.gaps:
            message = silent_message(topic, self.gaps.longest, rule)
            yield broken(rule, "max_gap", topic, message, self.gaps.gaps, _allowed(rule.max_gap))
        if self.slow:
            self.slow.add(end)
            self.slow.finish()
            if not self.messages:
                whole = Episodes.of(self._period.judged_start, self._period.judged_end)
                yield broken(rule, "min_rate", topic, rate_message(topic, 0, rule), whole)
            elif self.slow.outside:
                message = rate_message(topic, self.slow.lowest, rule)
                evidence = _allowed(rule.min_rate and SECOND / rule.min_rate)
                yield broken(rule, "min_rate", topic, message, self.slow.outside, evidence)
        if self.fast:
            self.fast.finish()
            if self.fast.outside:
                message = rate_message(topic, self.fast.highest, rule)
                evidence = _allowed(rule.max_rate and SECOND / rule.max_rate)
                yield broken(rule, "max_rate", topic, message, self.fast.outside, evidence)


def silent_message(subject: str, silence: int, rule: Expectation) -> str:
    """What breaks `max_gap`, in words."""
    limit = format_span(rule.max_gap or 0)
    return f"{subject} is silent for {format_span(silence)}, and its max_gap is {limit}"


def rate_message(topic: str, rate: float, rule: Expectation) -> str:
    """What breaks `min_rate` or `max_rate`, in words."""
    if rule.min_rate and rate < rule.min_rate:
        return f"{topic} falls to {format_rate(rate)}, and its min_rate is {rule.min_rate:g} Hz"
    return f"{topic} rises to {format_rate(rate)}, and its max_rate is {rule.max_rate:g} Hz"


def late_message(topic: str, latency: LatencyWatcher, rule: Expectation) -> str:
    """What breaks `max_latency`, in words."""
    return (
        f"1% of the messages on {topic} arrive {format_span(latency.percentile(0.99))} or more "
        f"after their stamps, and its max_latency is {format_span(rule.max_latency or 0)}"
    )


def true_message(condition: Expression, series: Sequence[str]) -> str:
    """What breaks `never`, in words."""
    names = list(dict.fromkeys(map(series_label, filter(None, series))))
    return f"{condition.label} is true" + f" of {some_of(names)}" * bool(names)


def signal_findings(rule: Expectation, topic: str, watcher: RangeWatcher) -> Iterator[Finding]:
    """What a signal's samples did against its rule."""
    if not watcher.samples:
        yield broken(rule, "signal", topic, f"{rule.signal} has no samples")
    for key, outside in watcher.outside.items():
        if outside:
            message = f"{watcher.complaint(key)}, in {counted(outside.count, 'sample')}"
            evidence = Evidence("signal", names=[rule.signal or ""], limit=watcher.limits[key])
            yield broken(rule, key, topic, message, outside, evidence)
