"""Watching messages as they arrive. It reads no disk, so it sees a sensor stop within a second."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from thadam_ros.checks.findings import Finding
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.engine.live.rules import LiveRules
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.times import CLOCK_JUMP
from thadam_ros.wal.received import Received, Stream

_RATE_TICKS = 5
_MAX_WAITING = 2000
"""Over a minute of drains, which pile up only if the thread that ticks is stuck."""


class Activity(NamedTuple):
    """A topic's present rate in Hz, and when on the steady clock it was last heard."""

    rate: float
    heard_at: float


class Monitor:
    """The sources' threads `put`, and one other thread calls `tick` about once a second."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.activity: dict[str, Activity] = {}
        self.findings: list[Finding] = []
        """The rules that were broken at the last tick."""
        self.heard_at = time.monotonic()
        """When a message for the WAL last came from anyone but the node itself."""
        self._counts = Counter[str]()
        self._last_heard: dict[str, float] = {}
        self._history = deque([(time.monotonic(), Counter[str]())], _RATE_TICKS + 1)
        self._waiting: deque[Received] = deque(maxlen=_MAX_WAITING)
        self._now = 0
        self._rules: LiveRules | None = None
        self.adopt(pipeline)

    def adopt(self, pipeline: Pipeline) -> None:
        """Judge by this pipeline from the next tick on."""
        self._pipeline = pipeline
        probe = LiveRules(pipeline, 0)
        self._is_watched: Callable[[Stream], bool] = lru_cache(maxsize=2**16)(
            lambda stream: probe.needs_times(stream.channel) or probe.needs_payloads(stream.channel)
        )

    def put(self, messages: Received, is_sign_of_life: bool = True) -> None:
        """Take note of messages that have arrived."""
        now = time.monotonic()
        counts = Counter(messages.stream)
        for stream, count in counts.items():
            self._counts[stream.channel.topic] += count
            self._last_heard[stream.channel.topic] = now
        if counts and is_sign_of_life:
            self.heard_at = now
        if any(map(self._is_watched, counts)):
            self._waiting.append(messages)

    def seconds_since(self, topic: str) -> float:
        """How long ago a topic was last heard, or 0 if it never was."""
        now = time.monotonic()
        return now - self._last_heard.get(topic, now)

    def tick(self, now: int) -> list[tuple[str, int]]:
        """Judge at a log time by which all was `put`. Returns the silences that fired, and when.

        A simulated clock that has not begun shows 0, and then nothing is judged.
        """
        self._measure_rates()
        parts = [self._waiting.popleft() for _ in range(len(self._waiting))]
        pipeline = self._pipeline
        has_jumped = now < self._now - CLOCK_JUMP
        self._now = now
        if not now or has_jumped:
            self._rules = None
            return []
        if not self._rules or self._rules.pipeline is not pipeline:
            self._rules = LiveRules(pipeline, now, self._rules)
        if parts:
            _feed(self._rules, parts)
        self.findings = self._rules.findings(now)
        return self._rules.firings(now)

    def _measure_rates(self) -> None:
        now = time.monotonic()
        counts = Counter(dict.copy(self._counts))
        self._history.append((now, counts))
        then, before = self._history[0]
        self.activity = {
            topic: Activity((counts[topic] - before[topic]) / max(now - then, 1e-3), heard_at)
            for topic, heard_at in self._last_heard.copy().items()
        }


def _feed(rules: LiveRules, parts: list[Received]) -> None:
    streams = list(chain.from_iterable(part.stream for part in parts))
    numbers = {stream: number for number, stream in enumerate(set(streams))}
    owners = np.fromiter(map(numbers.__getitem__, streams), np.int64, len(streams))
    times = np.fromiter(chain.from_iterable(part.log_time for part in parts), np.int64)
    channels = [stream.channel for stream in numbers]
    for topic in {channel.topic for channel in channels if rules.needs_times(channel)}:
        is_own = np.array([channel.topic == topic for channel in channels])
        rules.add_times(topic, times[is_own[owners]])
    rows = np.flatnonzero(np.array(list(map(rules.needs_payloads, channels)))[owners])
    if len(rows):
        payloads = list(chain.from_iterable(part.payload for part in parts))
        chosen = list(map(payloads.__getitem__, rows.tolist()))
        rules.add_messages(MessageBatch.of(channels, owners[rows], chosen, times[rows], rows))
