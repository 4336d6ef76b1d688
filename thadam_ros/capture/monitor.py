"""Watching messages as they arrive. It reads no disk, so it sees a sensor stop within a second."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.bags.survey import clock_values, is_clock
from thadam_ros.checks.present import LiveRules
from thadam_ros.config.expect import Rules
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.incidents.triggers import Firing, Silences
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints, nanoseconds
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.findings import Finding, finding, format_rate, format_span
from thadam_ros.model.times import SECOND
from thadam_ros.signals.fixes import OriginSearch
from thadam_ros.signals.shapes import TableShape
from thadam_ros.tables.raw_rows import RawRows
from thadam_ros.timing.gaps import Cadence, Period
from thadam_ros.timing.leaps import Leaps
from thadam_ros.timing.runs import goes_back
from thadam_ros.timing.simulated import SimulatedClock
from thadam_ros.wal.received import Received, Stream

_RATE_TICKS = 5
_UNHURRIED_TICKS = 5
_UNHURRIED_BYTES = 4 * 2**20
_HEAVY_BYTES = 2**20
_MAX_WAITING = 2000
"""Over a minute of drains, which pile up only if the thread that ticks is stuck."""
STOPPED_SECONDS = 10.0
_SHORTEST_FLOW = 4 * SECOND
"""A flow that is briefer is a burst, however even it is."""
_KEPT_TIMES = 4000
_CLOCK_PATIENCE = 5 * SECOND
"""A /clock that has stood still for longer, and is not known to be paused, has gone."""


class Activity(NamedTuple):
    """A topic's present rate in Hz, and when on the steady clock it was last heard."""

    rate: float
    heard_at: float


class Arrivals(NamedTuple):
    """What a monitor knew at one moment."""

    activity: Mapping[str, Activity]
    findings: Sequence[Finding]
    """The rules that were broken at the last tick."""
    stopped: Sequence[Finding]
    """The steady topics that had stopped by then."""
    heard_at: float
    """When a message for the WAL last came from anyone but the node itself."""
    has_heard: bool


class Monitor:
    """The sources' threads `put`, and one other thread calls `tick` about once a second."""

    def __init__(self, pipeline: Pipeline, origin: OriginSearch) -> None:
        self.activity: dict[str, Activity] = {}
        self.heard_at = time.monotonic()
        self.leaps = Leaps()
        """Those of the wall clock. The caller adds to it."""
        self._origin = origin
        self._has_heard = False
        self._findings: list[Finding] = []
        self._stopped: list[Finding] = []
        self._counts = Counter[str]()
        self._last_heard: dict[str, float] = {}
        self._history = deque([(time.monotonic(), Counter[str]())], _RATE_TICKS + 1)
        self._waiting: deque[Received] = deque(maxlen=_MAX_WAITING)
        self._last_payloads: dict[Stream, bytes] = {}
        """Of the messages that wait without theirs."""
        self._now = 0
        self._ticks = 0
        self._idle_until = 0.0
        self._rules: LiveRules | None = None
        self._clock = SimulatedClock()
        self._silences = Silences(())
        self._stops = Stops(pipeline.options)
        self._pipeline = pipeline

    def arrivals(self) -> Arrivals:
        """A snapshot, which any thread may take."""
        return Arrivals(
            self.activity, self._findings, self._stopped, self.heard_at, self._has_heard
        )

    def adopt(self, pipeline: Pipeline) -> None:
        """Judge by this pipeline from the next tick on."""
        self._pipeline = pipeline

    def put(self, messages: Received, is_sign_of_life: bool = True) -> None:
        """Take note of messages that have arrived."""
        now = time.monotonic()
        for stream, count in messages.counts.items():
            self._counts[stream.channel.topic] += count
            self._last_heard[stream.channel.topic] = now
        if messages:
            self._waiting.append(self._lightened(messages))
        if messages and is_sign_of_life:
            self.heard_at = now
            self._has_heard = True

    def _lightened(self, messages: Received) -> Received:
        """A camera's images are let go at once, so that the next ones reuse their memory."""
        if messages.size < _HEAVY_BYTES or self._pipeline.options.expect:
            return messages
        self._last_payloads.update(zip(messages.stream, messages.payload, strict=True))
        return replace(messages, payload=[b""] * len(messages))

    def seconds_since(self, topic: str) -> float:
        """How long ago a topic was last heard, or 0 if it never was."""
        now = time.monotonic()
        return now - self._last_heard.get(topic, now)

    def tick(self, now: int, is_simulator_paused: bool = False) -> list[Firing]:
        """Judge at a log time by which all was `put`. Returns the silences that fired, and when.

        A simulated clock that has not begun shows 0, and then nothing is judged.
        """
        self._measure_rates()
        pipeline = self._pipeline
        has_jumped = goes_back(self._now, now)
        self._now = now
        if not now or has_jumped:
            self._waiting.clear()
            self._rules = None
            self._clock = SimulatedClock()
            self._silences = Silences(())
            self.leaps.clear()
            return []
        now = self.leaps.steady(now)
        if not self._rules or self._rules.pipeline is not pipeline:
            self._silences = Silences(pipeline.options.triggers, self._silences)
            self._rules = LiveRules(
                pipeline, now, self._origin, self._clock, self.leaps, self._rules
            )
            self._stops = Stops(pipeline.options)
        parts = self._take_due()
        fired = [*(self._feed(self._rules, parts) if parts else ()), *self._silences.advance(now)]
        self._clock.is_lost = (
            not is_simulator_paused and now - self._clock.last_tick > _CLOCK_PATIENCE
        )
        self._findings = self._rules.findings(now)
        self._find_stops(now, is_simulator_paused)
        return [(id, self.leaps.log_time(at)) for id, at in fired]

    def _take_due(self) -> list[Received]:
        """With no rule or trigger, a few seconds are taken at once, as each topic has its cost."""
        options = self._pipeline.options
        self._ticks += 1
        is_due = options.expect or options.triggers or self._ticks % _UNHURRIED_TICKS == 0
        if is_due or sum(part.size for part in self._waiting.copy()) > _UNHURRIED_BYTES:
            return [self._waiting.popleft() for _ in range(len(self._waiting))]
        return []

    def _find_stops(self, now: int, is_simulator_paused: bool) -> None:
        moment = time.monotonic()
        if is_simulator_paused:
            self._idle_until = moment
        heard = self.activity.items()
        silences = {topic: moment - max(own.heard_at, self._idle_until) for topic, own in heard}
        self._stopped = list(self._stops.findings(now, silences))

    def _feed(self, rules: LiveRules, parts: list[Received]) -> list[Firing]:
        streams = list(chain.from_iterable(part.stream for part in parts))
        payloads = list(chain.from_iterable(part.payload for part in parts))
        numbers = {stream: number for number, stream in enumerate(set(streams))}
        owners = np.fromiter(map(numbers.__getitem__, streams), np.int64, len(streams))
        times = np.fromiter(chain.from_iterable(part.log_time for part in parts), np.int64)
        steady = self.leaps.steady_times(times)
        places = {topic: place for place, topic in enumerate({s.channel.topic for s in numbers})}
        topics = np.array([places[stream.channel.topic] for stream in numbers], np.int32)[owners]
        order = np.argsort(topics, kind="stable")
        ends = np.cumsum(np.bincount(topics)).tolist()
        known = [stream.channel for stream in numbers]

        def batch_of(is_wanted: Callable[[Channel], bool]) -> MessageBatch:
            # Those that were let go came before the reload that brought the rules.
            is_kept = np.fromiter(map(bool, payloads), bool, len(payloads))
            rows = np.flatnonzero(np.array(list(map(is_wanted, known)))[owners] & is_kept)
            chosen = list(map(payloads.__getitem__, rows.tolist()))
            return MessageBatch.of(known, owners[rows], chosen, times[rows], rows)

        if rules.pipeline.options.expect and any(map(is_clock, known)):
            ticks = batch_of(is_clock)
            self._clock.forget_before(int(steady.min()) - _CLOCK_PATIENCE)
            self._clock.add(steady[ticks.position], clock_values(ticks))
        for start, end in pairwise([0, *ends]):
            own = steady[order[start:end]]
            last = order[end - 1]
            channel = streams[last].channel
            self._stops.add(
                own, channel, payloads[last] or self._last_payloads.get(streams[last], b"")
            )
            rules.add_times(channel.topic, own)
        if any(map(rules.needs_payloads, known)):
            rules.add_messages(batch_of(rules.needs_payloads))
        zeros = np.zeros_like(times)
        return self._silences.feed(MessageBatch.packed(known, owners, b"", zeros, steady, zeros))

    def _measure_rates(self) -> None:
        now = time.monotonic()
        counts = Counter(dict.copy(self._counts))
        self._history.append((now, counts))
        then, before = self._history[0]
        self.activity = {
            topic: Activity((counts[topic] - before[topic]) / max(now - then, 1e-3), heard_at)
            for topic, heard_at in self._last_heard.copy().items()
        }


class _History:
    """A topic's latest log times and its last message. It is judged once in each silence."""

    def __init__(self) -> None:
        self.times: deque[Ints] = deque()
        self.count = 0
        self.last: tuple[Channel, bytes] | None = None
        self.is_judged = False
        self.steady: Cadence | None = None

    def add(self, times: Ints, channel: Channel, payload: bytes) -> None:
        self.times.append(times)
        self.count += len(times)
        while self.count - len(self.times[0]) >= _KEPT_TIMES:
            self.count -= len(self.times.popleft())
        self.last = channel, payload
        self.is_judged = False

    def judge(self, now: int, grace: int) -> Cadence | None:
        """Its cadence, if `check` would call it steady in a recording that ended now."""
        if not self.is_judged:
            self.is_judged = True
            times = np.maximum.accumulate(np.concatenate(self.times))
            cadence = Cadence(Period(int(times[0]), now, grace))
            cadence.add(times)
            cadence.finish()
            has_flowed = cadence.interval and _has_flowed(times, cadence.longest_allowed)
            self.steady = cadence if has_flowed and self._is_steady(cadence) else None
        return self.steady

    def _is_steady(self, cadence: Cadence) -> bool:
        assert self.last
        channel, payload = self.last
        schemas = [pa.schema([])]

        def choose_none(schema: pa.Schema) -> Sequence[str]:
            schemas.append(schema)
            return ()

        has_stamps = False
        with suppress(ThadamError):  # Its timing alone must then do.
            batch = MessageBatch.of([channel], [0], [payload], [cadence.last], [0])
            for rows in RawRows(channel.topic, Definitions(), choose_none).rows(batch):
                has_stamps = bool(nanoseconds(rows["_header_time"]).any())
        return TableShape(schemas[-1]).is_steady(channel.topic, cadence, has_stamps)


def _has_flowed(times: Ints, longest_interval: int) -> bool:
    stretches = np.split(times, np.flatnonzero(np.diff(times) > longest_interval) + 1)
    return any(own[-1] - own[0] >= _SHORTEST_FLOW or len(own) >= _KEPT_TIMES for own in stretches)


class Stops:
    """Keeps a little of each topic's past, and looks at it only once that has fallen silent."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._topics: dict[str, _History] = {}

    def add(self, times: Ints, channel: Channel, last_payload: bytes) -> None:
        """Take in the log times of a channel's next messages."""
        if channel.topic not in self._topics:
            self._topics[channel.topic] = _History()
        self._topics[channel.topic].add(times, channel, last_payload)

    def findings(self, now: int, silences: Mapping[str, float]) -> Iterator[Finding]:
        """The steady topics that have stopped. `silences` has the seconds since each was heard."""
        for topic, history in self._topics.items():
            is_silent = silences.get(topic, 0) > STOPPED_SECONDS
            cadence = history.judge(now, self._rules.grace) if is_silent else None
            if cadence and cadence.interval and now - cadence.last > cadence.longest_allowed:
                message = (
                    f"{topic} ({format_rate(SECOND / cadence.interval)}) has been silent for "
                    f"{format_span(now - cadence.last)}; check its publisher, or list it under "
                    "ignore"
                )
                # It will be the one or the other, by whether the topic comes back.
                found = [finding(code, topic, message) for code in ("early_end", "gap")]
                if not any(map(self._rules.ignores, found)):
                    yield found[0]
