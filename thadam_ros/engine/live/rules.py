"""A pipeline's `expect` rules and `silent_for` triggers, judged on messages as they arrive."""

from __future__ import annotations

import time
from collections.abc import Iterator

from thadam_ros.checks.findings import Finding
from thadam_ros.checks.options import Expectation
from thadam_ros.checks.present import PresentRange, PresentTiming
from thadam_ros.checks.shapes import TableShape
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.tables import TablePlan
from thadam_ros.engine.tables.processor import TableProcessor
from thadam_ros.engine.watch.raw import (
    RawRows,
    RawSamples,
    RawSignal,
    mismatch_of,
    passing_context,
    schema_of,
)
from thadam_ros.engine.watch.triggers import Silence, silence_of
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints, nanoseconds
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.topics import matches, matches_any
from thadam_ros.signals.series import BoundSignal
from thadam_ros.signals.syntax import Signal, parse_signal


class _TableSignal:
    """A signal that names a dataset, and so has its steps' columns too."""

    def __init__(self, signal: Signal, plan: TablePlan, definitions: Definitions) -> None:
        self.takes = plan.takes
        self.settings = plan.settings
        self._signal = signal
        self._plan = plan
        self._processor = TableProcessor(plan, passing_context(definitions), TableCounts(), {})
        self._bound: BoundSignal | None = None
        self._shape = TableShape(schema_of(plan.columns))
        self._first_rows_at: float | None = None

    def mismatch(self) -> str | None:
        return mismatch_of(self._bound, self._first_rows_at)

    def samples(self, batch: MessageBatch) -> Iterator[RawSamples]:
        self._bound = self._bound or BoundSignal(self._signal, schema_of(self._plan.columns))
        if len(own := batch.on(self.takes)):
            self._first_rows_at = self._first_rows_at or time.monotonic()
            yield from (
                RawSamples.of(self._bound, rows, self._shape)
                for result in self._processor.process(own)
                for rows in result.rows
            )


_Range = tuple[RawSignal | _TableSignal, PresentRange]


def _key(signal: RawSignal | _TableSignal, judge: PresentRange) -> tuple[str, str]:
    """What is the same for a rule of another pipeline that has the same samples."""
    return repr(judge.rule), signal.settings if isinstance(signal, _TableSignal) else ""


class LiveRules:
    """Judges from the log time `start` on, after the pipeline's `grace`.

    A rule or a trigger that `former` had too goes on from where it was.
    """

    def __init__(self, pipeline: Pipeline, start: int, former: LiveRules | None = None) -> None:
        self.pipeline = pipeline
        self._definitions = Definitions()
        options = pipeline.options
        begin = start + options.grace
        timings = {repr(own.rule): own for _, own in former._timings} if former else {}
        ranges = {_key(*own): own for own in former._ranges} if former else {}
        silences = {(id, t, own.limit): own for id, t, own in former._silences} if former else {}
        self._timings: list[tuple[str, PresentTiming]] = [
            (rule.topic, timings.get(repr(rule)) or PresentTiming(rule, rule.topic, begin))
            for rule in options.expect
            if rule.topic
        ]
        self._stamps = {
            topic: RawRows(topic, self._definitions, lambda _: ())
            for topic, timing in self._timings
            if timing.rule.max_latency is not None
        }
        new_ranges = filter(None, (self._range(rule, begin) for rule in options.expect))
        self._ranges: list[_Range] = [ranges.get(_key(*own), own) for own in new_ranges]
        self._silences: list[tuple[str, str, Silence]] = [
            (trigger.id, topic, silences.get((trigger.id, topic, silence.limit), silence))
            for trigger in options.triggers
            if trigger.when and (topic := trigger.when.topic) and (silence := silence_of(trigger))
        ]
        self._fired: list[tuple[str, int]] = []

    def _range(self, rule: Expectation, begin: int) -> _Range | None:
        if not rule.signal or (signal := parse_signal(rule.signal)).frames:
            return None
        source = signal.source.text
        plan = next((plan for plan in self.pipeline.tables if plan.id == source), None)
        judge = PresentRange(rule, source, begin)
        if plan:
            return _TableSignal(signal, plan, self._definitions), judge
        return RawSignal(rule.signal, self._definitions), judge

    def needs_payloads(self, channel: Channel) -> bool:
        """Whether any rule reads this channel's messages."""
        is_read = any(signal.takes(channel) for signal, _ in self._ranges)
        return is_read or matches_any(self._stamps, channel.topic)

    def add_times(self, topic: str, log_times: Ints) -> None:
        """Take in the log times of a topic's next messages."""
        for name, timing in self._timings:
            if matches(name, topic):
                timing.add(log_times)
        for id, name, silence in self._silences:
            if matches(name, topic):
                self._fired += [(id, at) for at in silence.add(log_times)]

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
        for signal, judge in self._ranges:
            try:
                for samples in signal.samples(batch):
                    for owner, own in samples.by_owner():
                        judge.add(owner, own.log_times, own.members)
                    judge.obstacle = None
            except ThadamError as error:
                judge.obstacle = str(error)

    def firings(self, now: int) -> list[tuple[str, int]]:
        """The triggers that have fired by this log time, and when. Each is given once."""
        fired = self._fired
        self._fired = []
        return fired + [(id, at) for id, _, own in self._silences for at in own.advance(now)]

    def findings(self, now: int) -> list[Finding]:
        """The rules that are broken at this log time."""
        found = [finding for _, timing in self._timings for finding in timing.findings(now)]
        for signal, judge in self._ranges:
            found += judge.findings(now, signal.mismatch())
        return [finding for finding in found if not self.pipeline.options.ignores(finding)]
