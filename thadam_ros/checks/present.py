"""Judging the present moment by `expect` rules, with the watchers that judge a recording."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from thadam_ros.checks.limits import (
    GapWatcher,
    LatencyWatcher,
    RangeWatcher,
    broken,
    late_message,
    rate_message,
    rate_watchers,
    silent_message,
    true_message,
    unmeasured,
)
from thadam_ros.config.expect import Expectation
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints, nanoseconds
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.facts import RecordingFacts
from thadam_ros.model.findings import Finding
from thadam_ros.model.times import LATEST
from thadam_ros.model.topics import CLOCK_TOPIC, matches, matches_any
from thadam_ros.signals.calls import Members
from thadam_ros.signals.fixes import OriginSearch, is_fix_channel
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.series import needs_origin
from thadam_ros.signals.shapes import is_event_topic
from thadam_ros.signals.spans import Onsets
from thadam_ros.signals.terms import first_signal, is_of_one_table
from thadam_ros.tables.following import LATE_MESSAGES, RawFollower
from thadam_ros.tables.raw import RawSamples, RawSignal
from thadam_ros.tables.raw_rows import RawRows
from thadam_ros.timing.gaps import Period
from thadam_ros.timing.leaps import Leaps
from thadam_ros.timing.simulated import Paced, SimulatedClock

_MAX_OWNERS = 1000


class _PresentFlow:
    """A rule's present gap and its latest window, on one clock."""

    def __init__(self, rule: Expectation, topic: str, period: Period) -> None:
        self._rule = rule
        self._topic = topic
        self._gaps = GapWatcher(period.start, rule.max_gap or LATEST)
        self._was_silent = False
        self._slow, self._fast = rate_watchers(rule, period.start)

    def add(self, times: Ints) -> None:
        if len(times) and self._was_silent:
            # That gap has been reported while it lasted.
            self._gaps.last = int(times[0])
            self._was_silent = False
        for watcher in (self._gaps, self._slow, self._fast):
            if watcher:
                watcher.add(times)

    def findings(self, now: int) -> Iterator[Finding]:
        rule = self._rule
        topic = self._topic
        silence = max(now - self._gaps.last, self._gaps.longest)
        self._gaps.longest = 0
        if rule.max_gap and silence > rule.max_gap:
            self._was_silent = now - self._gaps.last > rule.max_gap
            yield broken(rule, "max_gap", topic, silent_message(topic, silence, rule))
        for key, watcher in (("min_rate", self._slow), ("max_rate", self._fast)):
            if watcher and (rate := watcher.failing_rate(now)) is not None:
                yield broken(rule, key, topic, rate_message(topic, rate, rule))


class PresentTiming:
    """A rule on a topic, judged by the present moment. Judging begins at `start`."""

    def __init__(self, rule: Expectation, topic: str, start: int, clock: SimulatedClock) -> None:
        self.rule = rule
        self.latency = LatencyWatcher(rule.max_latency or 0)
        """Of the window that is under way. The caller adds to it."""
        self._topic = topic
        self._start = start
        self._is_heard = False
        self._clock = SimulatedClock() if rule.is_about(CLOCK_TOPIC) else clock
        self._flow = Paced(partial(_PresentFlow, rule, topic), Period(start, LATEST), self._clock)
        self._last_latency: LatencyWatcher | None = None
        self._window_start = start

    def add(self, log_times: Ints) -> None:
        """Take in the next messages."""
        self._is_heard |= len(log_times) > 0
        self._flow.add(log_times[log_times >= self._start])

    def findings(self, now: int) -> Iterator[Finding]:
        """What is wrong at this log time. A gap that has ended unreported is given once."""
        rule = self.rule
        if now < self._start:
            return
        flow = self._flow
        for watcher in flow.watchers:
            found = list(watcher.findings(now if watcher is flow.on_log else self._clock.time(now)))
            if watcher is flow.chosen:
                yield from flow.placed(found)
        if not self._is_heard and not (rule.max_gap or rule.min_rate):
            yield broken(rule, "topic", self._topic, f"{self._topic} has no messages")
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
        if last and last.why_unmeasured:
            yield unmeasured(rule, "max_latency", topic, topic, last.why_unmeasured)
        elif last and last.is_over:
            yield broken(rule, "max_latency", topic, late_message(topic, last, rule))


class PresentRange:
    """A rule on a signal, judged by the samples that came last. Judging begins at `start`."""

    def __init__(self, rule: Expectation, topic: str, start: int) -> None:
        self.rule = rule
        self.why_unmeasured: str | None = None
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
        if self.why_unmeasured:
            message = f"{rule.signal} cannot be measured: {self.why_unmeasured}"
            yield broken(rule, "signal", self._topic, message)
        elif self._has_samples:
            worst = {key: w for w in self._outside.values() for key in w.limits if w.outside[key]}
            for key, watcher in worst.items():
                yield broken(rule, key, self._topic, watcher.complaint(key))
        elif mismatch or now >= self._start + rule.window:
            yield broken(rule, "signal", self._topic, mismatch or f"{rule.signal} has no samples")


class _ExpressionRule:
    """A rule with a `signal` or a `never`, and what reads its messages."""

    def __init__(
        self, rule: Expectation, pipeline: Pipeline, facts: RecordingFacts, leaps: Leaps, start: int
    ) -> None:
        self._rule = rule
        self._start = start
        self._expression = expression = parse_expression(rule.expression or "")
        self._topic = first_signal(expression.root).source.text
        self._needs_origin = needs_origin(expression.root)
        self._range = PresentRange(rule, self._topic, start)
        self._onsets = Onsets(expression, rule.hold)
        self._reader: RawSignal | RawFollower
        if rule.signal and is_of_one_table(expression.root):
            self._reader = RawSignal(expression.root, Definitions(), facts, tables=pipeline.tables)
        else:
            self._reader = RawFollower(
                expression, Definitions(), facts, leaps, tables=pipeline.tables
            )

    def takes(self, channel: Channel) -> bool:
        return self._reader.takes(channel) or (self._needs_origin and is_fix_channel(channel))

    def add(self, batch: MessageBatch) -> None:
        if isinstance(self._reader, RawFollower):
            self._reader.feed(batch)
            return
        try:
            self._measure(self._reader.samples(batch))
        except ThadamError as error:
            self._range.why_unmeasured = error.line

    def _measure(self, parts: Iterable[RawSamples]) -> None:
        for samples in parts:
            for owner, own in samples.by_owner():
                self._range.add(owner, own.log_times, own.members)
            self._range.why_unmeasured = None

    def findings(self, now: int) -> Iterator[Finding]:
        reader = self._reader
        if isinstance(reader, RawFollower):
            if self._rule.never:
                return self._never(reader, now)
            with reader.releasing(now - LATE_MESSAGES) as results:
                self._measure(reader.samples(results))
            self._range.why_unmeasured = reader.failure
        return self._range.findings(now, reader.mismatch())

    def _never(self, reader: RawFollower, now: int) -> Iterator[Finding]:
        """A span that has come and gone since the last look is told of once."""
        rule = self._rule
        series = []
        with reader.releasing(now - LATE_MESSAGES) as results:
            series = [name for _, name in self._onsets.add(results, now - LATE_MESSAGES)]
        unheard = [own.signal.source.text for own in reader.terms if own not in reader.heard]
        missed = [f"{topic} has no samples" for topic in unheard if not is_event_topic(topic)]
        if not (unheard or self._onsets.spans.was_known):
            missed.append("it is never known to be true or false")
        is_due = now >= self._start + rule.window
        if series := [*series, *self._onsets.holding]:
            yield broken(rule, "never", self._topic, true_message(self._expression, series))
        elif why := reader.failure or reader.mismatch() or (is_due and missed and missed[0]):
            message = f"{self._expression.label} cannot be measured: {why}"
            yield broken(rule, "never", self._topic, message)


class LiveRules:
    """Judges from the log time `start` on, after the pipeline's `grace`.

    A rule that `former` had too goes on from where it was.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        start: int,
        origin: OriginSearch,
        clock: SimulatedClock,
        leaps: Leaps,
        former: LiveRules | None = None,
    ) -> None:
        self.pipeline = pipeline
        self._origin = origin
        self._definitions = Definitions()
        options = pipeline.options
        begin = start + options.grace
        timings = {repr(own.rule): own for _, own in former._timings} if former else {}
        self._timings: list[tuple[str, PresentTiming]] = [
            (rule.topic, timings.get(repr(rule)) or PresentTiming(rule, rule.topic, begin, clock))
            for rule in options.expect
            if rule.topic
        ]
        self._stamps = {
            topic: RawRows(topic, self._definitions, lambda _: ())
            for topic, timing in self._timings
            if timing.rule.max_latency is not None
        }
        facts = RecordingFacts(origin.found)
        self._expressions: dict[object, _ExpressionRule] = {}
        for rule in (own for own in options.expect if own.expression and not own.reads_tf):
            sources = {signal.source.text for signal in rule.signals}
            key = repr(rule), *(plan.settings for plan in pipeline.tables if plan.id in sources)
            known = former._expressions.get(key) if former else None
            self._expressions[key] = known or _ExpressionRule(rule, pipeline, facts, leaps, begin)

    def needs_payloads(self, channel: Channel) -> bool:
        """Whether any rule reads this channel's messages."""
        is_read = any(own.takes(channel) for own in self._expressions.values())
        return is_read or matches_any(self._stamps, channel.topic)

    def add_times(self, topic: str, log_times: Ints) -> None:
        """Take in the log times of a topic's next messages."""
        for name, timing in self._timings:
            if matches(name, topic):
                timing.add(log_times)

    def add_messages(self, batch: MessageBatch) -> None:
        """Take in the next messages of the channels that are read."""
        for topic, timing in self._timings:
            if timing.rule.max_latency is not None:
                try:
                    for rows in self._stamps[topic].rows(batch):
                        times = nanoseconds(rows["_log_time"])
                        timing.latency.add(times, nanoseconds(rows["_header_time"]))
                except ThadamError:
                    timing.latency.messages += 1  # With no stamp, which it will report.
        self._origin.feed(batch)
        for own in self._expressions.values():
            own.add(batch)

    def findings(self, now: int) -> list[Finding]:
        """The rules that are broken at this log time."""
        found = [finding for _, timing in self._timings for finding in timing.findings(now)]
        for own in self._expressions.values():
            found += own.findings(now)
        return [finding for finding in found if not self.pipeline.options.ignores(finding)]
