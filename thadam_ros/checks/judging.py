"""Judging each recording of a source: its tables in one pass, and then its signals."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import pyarrow as pa

from thadam_ros.checks.accounts import (
    Timeline,
    finding_of,
    input_findings,
    loss_findings,
    reject_findings,
    why_untimed,
)
from thadam_ros.checks.limits import RangeWatcher, broken, signal_findings
from thadam_ros.checks.recording import RecordingChecks
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.config.expect import Expectation, Rules
from thadam_ros.join.inputs import Readable, assets_of, levels_of
from thadam_ros.model.arrays import Ints, group_rows, nanoseconds
from thadam_ros.model.errors import LEAVING_OUT, ThadamError, UsageError
from thadam_ros.model.findings import MAX_SPANS, Finding, finding
from thadam_ros.model.times import SECOND, format_time
from thadam_ros.signals.series import BoundSignal
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.syntax import Signal, parse_signal
from thadam_ros.source.selection import Span, within_span
from thadam_ros.source.source import Source
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.store.tables import StoredTable, large_batches
from thadam_ros.tf.buffer import TfBuffer, load_buffers
from thadam_ros.tf.lookup import TfSeries

_BY_PERIOD = (
    "gap", "late_start", "early_end", "rate_drop", "tf_gap", "not_recording", "stamp_backwards",
    "stamp_frozen", "pose_jump",
)  # fmt: skip
_AMOUNT = re.compile(r"(?<![\w/])[\d.,e+-]+ (ms|s|min|h|Hz|m|times)\b")


class Observer(Protocol):
    """Sees the rows of one recording as the checks do, so that nothing is read twice."""

    def columns(self, shape: TableShape) -> list[str]:
        """What it needs of a table, beyond the checks' own columns."""

    def add(self, checks: TopicChecks, rows: pa.RecordBatch, times: Ints) -> None:
        """Take in a topic's next rows, and the rising log times of their messages."""


@dataclass
class Verdict:
    """What was found in one recording, errors first and then by time."""

    info: RecordingInfo
    checks: RecordingChecks
    findings: list[Finding]
    ignored: int = 0


class Judge:
    """Loads a source, and judges its recordings one at a time."""

    def __init__(self, source: Source, rules: Rules) -> None:
        source.load(lambda _: True, is_judged=True)
        self.recordings = [*source.recordings, *source.unconverted]
        self.rules = rules
        self._source = source
        self._tables = source.tables_by_recording()
        self._signals = SignalRules(source, rules.expect)
        if not self.recordings and not self.general_findings():
            raise UsageError(f"{source.path} has no recordings; is it the data folder itself?")
        if source.recordings and all(map(self._is_outside, source.recordings)):
            raise UsageError("no recording reaches into the selected time; check --start and --end")

    def _is_outside(self, info: RecordingInfo) -> bool:
        span = self._source.spans[info.name]
        if info.start is None or info.end is None:
            return False
        return span.first > info.end or span.last < info.start

    def general_findings(self) -> list[Finding]:
        """What is wrong with the source, and belongs to no one recording."""
        source = self._source
        problems = [
            *(own for folder in source.folders for own in folder.catalog_problems),
            *source.problems,
        ]
        known = {problem for info in self.recordings for problem in info.problems}
        others = [own for own in dict.fromkeys(problems) if own not in known]
        return self._kept([finding_of(own) for own in others if own.code not in LEAVING_OUT])

    def topics(self, info: RecordingInfo) -> set[str]:
        """The topics that a recording's tables begin with."""
        return {topic for table in self._tables.get(info.name, ()) for topic in table.first_topics}

    def judge(self, info: RecordingInfo, observer: Observer | None = None) -> Verdict:
        """Run every check on one recording."""
        source = self._source
        tables = self._tables.get(info.name, [])
        span = source.spans.get(info.name) or source.selection.span_of(info)
        accounts = info.folder.accounts(info)
        timeline = Timeline(info, tables, accounts, span, self.rules.grace)
        checks = RecordingChecks(timeline.periods, self.rules.expect)
        reasons = {table.name: why_untimed(table, accounts) for table in tables}
        reasons |= {name: f"some files of {name} are gone" for name in timeline.incomplete}
        datasets = set()
        damage = []
        # Of the sinks that have a dataset, one that has all its rows stands for the others.
        for table in sorted(tables, key=lambda table: reasons[table.name] is not None):
            if table.dataset not in datasets:
                datasets.add(table.dataset)
                try:
                    _read(table, reasons[table.name], span, timeline, checks, observer)
                except (pa.ArrowInvalid, OSError) as error:
                    damage.append(finding("damaged", None, f"{table.name} cannot be read: {error}"))
        found = [
            *damage,
            *input_findings(info),
            *checks.findings(),
            *self._signals.findings(info.name, tables, span),
            *loss_findings(accounts, checks.topics, is_whole=not source.selection.limits_time),
            *reject_findings(info, accounts, span),
            *timeline.downtime,
        ]
        kept = self._kept(found)
        placed = [_placed(own, info) for own in _merged(kept)]
        placed.sort(key=lambda own: (own.severity != "error", own.start or 0, own.code))
        return Verdict(info, checks, placed, len(found) - len(kept))

    def _kept(self, findings: Sequence[Finding]) -> list[Finding]:
        return [own for own in findings if not self.rules.ignores(own)]

    def findings(self) -> list[Finding]:
        """Every finding of the source."""
        by_recording = [own for info in self.recordings for own in self.judge(info).findings]
        return [*self.general_findings(), *by_recording]


def _read(
    table: StoredTable,
    why_untimed: str | None,
    span: Span,
    timeline: Timeline,
    checks: RecordingChecks,
    observer: Observer | None,
) -> None:
    shape = TableShape(table.schema)
    names = list(dict.fromkeys([*shape.columns, *(observer.columns(shape) if observer else ())]))
    for batch in large_batches(table, names):
        for (topic,), chosen in group_rows(batch, ["_topic"]) if len(batch) else ():
            rows = batch if isinstance(chosen, slice) else batch.take(chosen)
            # A static transform holds for all time, so it counts wherever the selection begins.
            if not topic.endswith("tf_static"):
                rows = within_span(rows, span)
            for period, own in timeline.split(rows) if len(rows) else ():
                of_topic = checks.topic(topic, table.name, shape, why_untimed)
                times = of_topic.add(own, period)
                checks.add_transforms(topic, table.name, own, shape, period)
                if observer:
                    observer.add(of_topic, own, times)


def _merged(findings: Sequence[Finding]) -> list[Finding]:
    """One finding for those that several periods gave, which differ only in their numbers."""
    groups: dict[object, list[Finding]] = {}
    for own in findings:
        is_timing = own.code in _BY_PERIOD or own.code.startswith("expect.")
        gist = _AMOUNT.sub("", own.message) if is_timing else own.message
        subject = None if own.code == "gap" else gist
        groups.setdefault((own.code, own.severity, own.topic, subject), []).append(own)
    merged = []
    for first, *others in map(dict.fromkeys, groups.values()):
        if not others:
            merged.append(first)
            continue
        message = f"{first.message}, and there {_more(len(others))} like it"
        spans = tuple(span for own in (first, *others) for span in own.spans)[:MAX_SPANS]
        end = max((own.end for own in (first, *others) if own.end is not None), default=None)
        merged.append(replace(first, end=end, message=message, spans=spans))
    return merged


def _more(count: int) -> str:
    return "is 1 more" if count == 1 else f"are {count:,} more"


def _placed(found: Finding, info: RecordingInfo) -> Finding:
    """A finding with its recording, and with its time in words."""
    message = found.message
    if found.start is not None:
        seconds = (found.start - (found.start if info.start is None else info.start)) / SECOND
        message += f" (from {max(seconds, 0):,.1f} s in, log time {format_time(found.start)})"
    return replace(found, recording=info.name, message=message)


class SignalRules:
    """The rules that have a `signal`. One that cannot be evaluated fails, and says why."""

    def __init__(self, source: Source, rules: Sequence[Expectation]) -> None:
        self._source = source
        self._rules = [(rule, parse_signal(rule.signal)) for rule in rules if rule.signal]

    @cached_property
    def _buffers(self) -> dict[str, TfBuffer]:
        return load_buffers(self._source, None)

    def findings(
        self, recording: str, tables: Sequence[StoredTable], span: Span
    ) -> Iterator[Finding]:
        """What one recording does against each rule."""
        for rule, signal in self._rules:
            watcher = RangeWatcher(rule)
            topic = "/tf" if signal.frames else signal.source.text
            try:
                table = self._table(signal, recording, tables)
                bound = BoundSignal(signal, table.schema)
                levels = levels_of(table.schema)
                for batch in table.batches(list(dict.fromkeys([*bound.columns, *levels]))):
                    assets = assets_of(batch, levels) if bound.has_memory else None
                    kept, members = bound.samples(batch, assets)
                    times = nanoseconds(batch["_log_time"])[kept]
                    is_in = span.holds(times)
                    watcher.add(times[is_in], {k: v.filter(is_in) for k, v in members.items()})
                bound.check_matched()
            except ThadamError as error:
                reason = str(error).removeprefix(f"{rule.signal}: ")
                yield broken(rule, "signal", topic, f"{rule.signal} cannot be measured: {reason}")
            else:
                yield from signal_findings(rule, topic, watcher)

    def _table(self, signal: Signal, recording: str, tables: Sequence[StoredTable]) -> Readable:
        if signal.frames:
            own = {name: buffer for name, buffer in self._buffers.items() if name == recording}
            return TfSeries(self._source, own, *signal.frames)
        name = self._source.table(signal.source.text).name
        for table in tables:
            if table.name == name:
                return table
        raise UsageError(f"{signal.source.text} has no messages")
