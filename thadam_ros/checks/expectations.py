"""Judging one period of a topic by an `expect` rule."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from thadam_ros.checks.cadence import Period
from thadam_ros.checks.limits import GapWatcher, LatencyWatcher, RangeWatcher, RateWatcher
from thadam_ros.config.expect import Expectation
from thadam_ros.model.arrays import Ints
from thadam_ros.model.findings import Episodes, Finding, counted, finding, format_rate, format_span
from thadam_ros.model.times import LATEST

_TIMING_KEYS = ("min_rate", "max_rate", "max_gap")


def broken(
    rule: Expectation, key: str, topic: str | None, message: str, when: Episodes | None = None
) -> Finding:
    """The finding for a rule whose `key` does not hold."""
    return finding(f"expect.{key}", topic, message, when, rule.severity)


def unmeasured(rule: Expectation, key: str, topic: str | None, subject: str, why: str) -> Finding:
    """A rule that cannot be measured fails."""
    return broken(rule, key, topic, f"the {key} of {subject} cannot be measured, because {why}")


class TopicRule:
    """One rule on one topic, in one period."""

    def __init__(self, rule: Expectation, period: Period) -> None:
        self.rule = rule
        self.gaps = GapWatcher(period.judged_start, rule.max_gap or LATEST)
        self.slow = RateWatcher(rule.window, low=rule.min_rate) if rule.min_rate else None
        self.fast = RateWatcher(rule.window, high=rule.max_rate) if rule.max_rate else None
        self.latency = None if rule.max_latency is None else LatencyWatcher(rule.max_latency)
        self._period = period
        self.messages = 0
        if self.slow:
            self.slow.add(np.array([period.judged_start]))

    def add(self, times: Ints, stamps: Ints) -> None:
        """Take in the next messages' rising log times, and their header stamps or 0."""
        judged = self._period.judged(times)
        self.messages += len(judged)
        for watcher in (self.gaps, self.slow, self.fast):
            if watcher:
                watcher.add(judged)
        if self.latency:
            first = int(np.searchsorted(times, self._period.judged_start))
            self.latency.add(judged, stamps[first : first + len(judged)])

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
        if self.latency and self.latency.why_unmeasured:
            yield unmeasured(rule, "max_latency", topic, topic, self.latency.why_unmeasured)
        elif self.latency and self.latency.is_over:
            message = late_message(topic, self.latency, rule)
            yield broken(rule, "max_latency", topic, message, self.latency.late)

    def _timing(self, topic: str) -> Iterator[Finding]:
        rule = self.rule
        end = np.array([self._period.judged_end])
        self.gaps.add(end)
        if self.gaps.gaps:
            message = silent_message(topic, self.gaps.longest, rule)
            yield broken(rule, "max_gap", topic, message, self.gaps.gaps)
        if self.slow:
            self.slow.add(end)
            self.slow.finish()
            if not self.messages:
                whole = Episodes.of(self._period.judged_start, self._period.judged_end)
                yield broken(rule, "min_rate", topic, rate_message(topic, 0, rule), whole)
            elif self.slow.outside:
                message = rate_message(topic, self.slow.lowest, rule)
                yield broken(rule, "min_rate", topic, message, self.slow.outside)
        if self.fast:
            self.fast.finish()
            if self.fast.outside:
                message = rate_message(topic, self.fast.highest, rule)
                yield broken(rule, "max_rate", topic, message, self.fast.outside)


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


def signal_findings(rule: Expectation, topic: str, watcher: RangeWatcher) -> Iterator[Finding]:
    """What a signal's samples did against its rule."""
    if not watcher.samples:
        yield broken(rule, "signal", topic, f"{rule.signal} has no samples")
    for key, outside in watcher.outside.items():
        if outside:
            message = f"{watcher.complaint(key)}, in {counted(outside.count, 'sample')}"
            yield broken(rule, key, topic, message, outside)
