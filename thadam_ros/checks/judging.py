"""Judging each recording of a source: its tables in one pass, and then its signals."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from thadam_ros.checks.accounts import (
    finding_of,
    input_findings,
    loss_findings,
    reject_findings,
    why_untimed,
)
from thadam_ros.checks.limits import RangeWatcher, broken, signal_findings
from thadam_ros.checks.periods import Periods, clock_findings
from thadam_ros.checks.recording import RecordingChecks
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.config.expect import Expectation, Rules
from thadam_ros.join.inputs import Readable, SourceTable, assets_of, levels_of
from thadam_ros.model.arrays import Ints, group_rows, is_null, nanoseconds, timestamps, with_columns
from thadam_ros.model.errors import LEAVING_OUT, ThadamError, UsageError
from thadam_ros.model.findings import MAX_SPANS, Finding, finding
from thadam_ros.model.times import SECOND, format_time
from thadam_ros.signals.series import BoundSignal
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.syntax import Signal, parse_signal
from thadam_ros.source.rows import in_time_order
from thadam_ros.source.selection import Span
from thadam_ros.source.source import Source
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.store.tables import StoredTable, large_batches
from thadam_ros.tf.buffer import Buffers, load_buffers
from thadam_ros.tf.lookup import Reach
from thadam_ros.tf.series import TfSeries
from thadam_ros.timing.timeline import Timeline, intersection

_BY_PERIOD = (
    "gap", "late_start", "early_end", "rate_drop", "tf_gap", "not_recording", "stamp_backwards",
    "stamp_frozen", "pose_jump", "clock_step",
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
    span: Span
    checks: RecordingChecks
    findings: list[Finding]
    """Their times are steady times."""
    ignored: int = 0

    def in_log_time(self) -> Iterator[Finding]:
        """Its findings as users get them."""
        log_time = self.span.timeline.log_time
        for found in self.findings:
            if found.start is None or found.end is None:
                yield found
                continue
            spans = tuple((log_time(start), log_time(end)) for start, end in found.spans)
            yield replace(found, start=log_time(found.start), end=log_time(found.end), spans=spans)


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
        return not intersection(span.stretches, [(span.timeline.start, span.timeline.end)])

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
        span = source.span_of(info)
        accounts = info.folder.accounts(info)
        periods = Periods(info, tables, accounts, span, self.rules.grace)
        checks = RecordingChecks(periods.periods, self.rules.expect)
        reasons = {table.name: why_untimed(table, accounts) for table in tables}
        reasons |= {name: f"some files of {name} are gone" for name in periods.incomplete}
        datasets = set()
        damage = []
        # Of the sinks that have a dataset, one that has all its rows stands for the others.
        for table in sorted(tables, key=lambda table: reasons[table.name] is not None):
            if table.dataset not in datasets:
                datasets.add(table.dataset)
                try:
                    _read(
                        _rows(source, table, span, observer),
                        table,
                        reasons[table.name],
                        periods,
                        checks,
                        observer,
                    )
                except (pa.ArrowInvalid, OSError) as error:
                    damage.append(finding("damaged", None, f"{table.name} cannot be read: {error}"))
        found = [
            *damage,
            *input_findings(info, span.timeline),
            *checks.findings(),
            *self._signals.findings(info.name, tables, span),
            *loss_findings(accounts, checks.topics, is_whole=not source.selection.limits_time),
            *reject_findings(info, accounts, span),
            *periods.downtime,
            *clock_findings(span),
        ]
        kept = self._kept(found)
        merged = _merged(kept)
        merged.sort(key=lambda own: (own.severity != "error", own.start or 0, own.code))
        placed = [_placed(own, info.name, span.timeline) for own in merged]
        return Verdict(info, span, checks, placed, len(found) - len(kept))

    def _kept(self, findings: Sequence[Finding]) -> list[Finding]:
        return [own for own in findings if not self.rules.ignores(own)]

    def findings(self) -> list[Finding]:
        """Every finding of the source."""
        by_recording = [own for info in self.recordings for own in self.judge(info).in_log_time()]
        return [*self.general_findings(), *by_recording]


def _rows(
    source: Source, table: StoredTable, span: Span, observer: Observer | None
) -> Iterator[pa.RecordBatch]:
    """What the checks need of a table, in order, with steady times as its log times.

    Stamps move as their log times do, so that latencies stay as they are.
    """
    shape = TableShape(table.schema)
    names = list(dict.fromkeys([*shape.columns, *(observer.columns(shape) if observer else ())]))
    read = partial(large_batches, table)
    for rows in filter(len, in_time_order(read, names, span, lambda: source.scratch)):
        if span.timeline.is_plain:
            yield rows
            continue
        steady = span.steady_times(rows)
        stamps = rows["_header_time"]
        moved = nanoseconds(stamps) + span.timeline.shifts_of(steady)
        times = {
            "_log_time": timestamps(steady),
            "_header_time": timestamps(moved, is_null(stamps)),
        }
        yield with_columns(rows, times)


def _read(
    batches: Iterable[pa.RecordBatch],
    table: StoredTable,
    why_untimed: str | None,
    periods: Periods,
    checks: RecordingChecks,
    observer: Observer | None,
) -> None:
    shape = TableShape(table.schema)
    for batch in batches:
        for (topic,), chosen in group_rows(batch, ["_topic"]):
            rows = batch if isinstance(chosen, slice) else batch.take(chosen)
            # A static transform holds from its arrival, so it counts wherever the selection begins.
            if not topic.endswith("tf_static"):
                rows = periods.selected(rows)
            for period, own in periods.split(rows) if len(rows) else ():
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


def _placed(found: Finding, recording: str, timeline: Timeline) -> Finding:
    """A finding with its recording, and with its time in words."""
    if found.start is None:
        return replace(found, recording=recording)
    seconds = max(found.start - timeline.start, 0) / SECOND
    (run,) = timeline.run_numbers(np.array([found.start]))
    where = f"from {seconds:,.1f} s in, " + f"run {run}, " * (len(timeline.runs) > 1)
    message = f"{found.message} ({where}log time {format_time(timeline.log_time(found.start))})"
    return replace(found, recording=recording, message=message)


class SignalRules:
    """The rules that have a `signal`. One that cannot be evaluated fails, and says why."""

    def __init__(self, source: Source, rules: Sequence[Expectation]) -> None:
        self._source = source
        self._rules = [(rule, parse_signal(rule.signal)) for rule in rules if rule.signal]

    @cached_property
    def _buffers(self) -> Buffers:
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
                for part in table.runs([*bound.columns, *levels]):
                    assets = assets_of(part.rows, levels) if bound.has_state else None
                    kept, members = part.samples(bound, assets)
                    times = part.steady_times[kept]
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
            own = {key: buffer for key, buffer in self._buffers.items() if key[0] == recording}
            return TfSeries(self._source, own, signal.frames, Reach())
        name = self._source.table(signal.source.text).name
        for table in tables:
            if table.name == name:
                return SourceTable(self._source, table)
        raise UsageError(f"{signal.source.text} has no messages")
