"""Judging the present moment by an `expect` rule, with the watchers that judge a recording."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from thadam_ros.checks.expectations import (
    broken,
    late_message,
    rate_message,
    silent_message,
    unmeasured,
)
from thadam_ros.checks.findings import Finding
from thadam_ros.checks.limits import GapWatcher, LatencyWatcher, RangeWatcher, RateWatcher
from thadam_ros.checks.options import Expectation
from thadam_ros.checks.periods import RisingTimes
from thadam_ros.model.arrays import Ints
from thadam_ros.model.times import LATEST
from thadam_ros.signals.functions import Members

_MAX_OWNERS = 1000


class PresentTiming:
    """A rule on a topic: its present gap, and its latest window. Judging begins at `start`."""

    def __init__(self, rule: Expectation, topic: str, start: int) -> None:
        self.rule = rule
        self.latency = LatencyWatcher(rule.max_latency or 0)
        """Of the window that is under way. The caller adds to it."""
        self._topic = topic
        self._start = start
        self._is_heard = False
        self._rising = RisingTimes()
        self._gaps = GapWatcher(start, rule.max_gap or LATEST)
        self._was_silent = False
        self._slow = RateWatcher(rule.window, low=rule.min_rate) if rule.min_rate else None
        self._fast = RateWatcher(rule.window, high=rule.max_rate) if rule.max_rate else None
        self._last_latency: LatencyWatcher | None = None
        self._window_start = start
        if self._slow:
            self._slow.add(np.array([start]))

    def add(self, log_times: Ints) -> None:
        """Take in the next messages."""
        self._is_heard |= len(log_times) > 0
        times = self._rising.of(log_times)
        times = times[times >= self._start]
        if len(times) and self._was_silent:
            # That gap has been reported while it lasted.
            self._gaps.last = int(times[0])
            self._was_silent = False
        for watcher in (self._gaps, self._slow, self._fast):
            if watcher:
                watcher.add(times)

    def findings(self, now: int) -> Iterator[Finding]:
        """What is wrong at this log time. A gap that has ended unreported is given once."""
        rule = self.rule
        topic = self._topic
        if now < self._start:
            return
        silence = max(now - self._gaps.last, self._gaps.longest)
        self._gaps.longest = 0
        if rule.max_gap and silence > rule.max_gap:
            self._was_silent = now - self._gaps.last > rule.max_gap
            yield broken(rule, "max_gap", topic, silent_message(topic, silence, rule))
        elif not self._is_heard and not (rule.max_gap or rule.min_rate):
            yield broken(rule, "topic", topic, f"{topic} has no messages")
        for key, watcher in (("min_rate", self._slow), ("max_rate", self._fast)):
            if watcher and (rate := watcher.failing_rate(now)) is not None:
                yield broken(rule, key, topic, rate_message(topic, rate, rule))
        if rule.max_latency is not None:
            yield from self._lateness(now)

    def _lateness(self, now: int) -> Iterator[Finding]:
        rule = self.rule
        topic = self._topic
        if now - self._window_start >= rule.window:
            self._last_latency = self.latency if self.latency.messages else None
            self.latency = LatencyWatcher(rule.max_latency or 0)
            self._window_start = now
        last = self._last_latency
        if last and last.obstacle:
            yield unmeasured(rule, "max_latency", topic, topic, last.obstacle)
        elif last and last.is_over:
            yield broken(rule, "max_latency", topic, late_message(topic, last, rule))


class PresentRange:
    """A rule on a signal, judged by the samples that came last. Judging begins at `start`."""

    def __init__(self, rule: Expectation, topic: str, start: int) -> None:
        self.rule = rule
        self.obstacle: str | None = None
        """Why its messages cannot be read. The caller sets it."""
        self._topic = topic
        self._start = start
        self._has_samples = False
        self._new: defaultdict[str, RangeWatcher] = defaultdict(lambda: RangeWatcher(rule))
        self._outside: dict[str, RangeWatcher] = {}

    def add(self, owner: str, log_times: Ints, members: Members) -> None:
        """Take in the next samples of one status or transform. Each is judged by itself."""
        self._new[owner].add(log_times, members)

    def findings(self, now: int, mismatch: str | None) -> Iterator[Finding]:
        """What is wrong at this log time. `mismatch` says why its key matches nothing."""
        rule = self.rule
        for owner, watcher in self._new.items():
            if watcher.samples:
                self._has_samples = True
                self._outside.pop(owner, None)
            if any(watcher.outside.values()) and len(self._outside) < _MAX_OWNERS:
                self._outside[owner] = watcher
        self._new.clear()
        if self.obstacle:
            message = f"{rule.signal} cannot be measured: {self.obstacle}"
            yield broken(rule, "signal", self._topic, message)
        elif self._has_samples:
            worst = {key: w for w in self._outside.values() for key in w.limits if w.outside[key]}
            for key, watcher in worst.items():
                yield broken(rule, key, self._topic, watcher.complaint(key))
        elif mismatch or now >= self._start + rule.window:
            yield broken(rule, "signal", self._topic, mismatch or f"{rule.signal} has no samples")
