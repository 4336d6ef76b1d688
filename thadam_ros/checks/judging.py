"""Judging each recording of a source: its tables in one pass, and then its signals."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from typing import Protocol

import numpy as np
import pyarrow as pa

from thadam_ros.checks.accounts import (
    finding_of,
    input_findings,
    loss_findings,
    reject_findings,
)
from thadam_ros.checks.echoes import without_echoes
from thadam_ros.checks.reading import UNREADABLE, CheckedTable, RecordingReader
from thadam_ros.checks.recording import RecordingChecks
from thadam_ros.checks.signals import SignalRules
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.config.expect import Expectation, Rules
from thadam_ros.model.arrays import Ints
from thadam_ros.model.errors import LEAVING_OUT, UsageError
from thadam_ros.model.findings import MAX_SPANS, SEVERITIES, Finding, finding
from thadam_ros.model.times import SECOND, format_time
from thadam_ros.model.topics import tf_topics
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.shapes import TableShape
from thadam_ros.source.needs import Beyond, Needed, beyond_of, names_topic
from thadam_ros.source.periods import clock_findings
from thadam_ros.source.source import Source
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.timing.timeline import Timeline, intersection

_THREADS = 2
_BY_PERIOD = (
    "gap", "late_start", "early_end", "rate_drop", "tf_gap", "not_recording", "stamp_backwards",
    "stamp_frozen", "pose_jump", "clock_step", "messages_missing", "stamp_repeated", "mixed_clocks",
)  # fmt: skip
_AMOUNT = re.compile(r"(?<![\w/])[\d.,e+-]+ (ms|s|min|h|Hz|m|times)\b|[\d,]+(%| of [\d,]+)")


class Observer(Protocol):
    """Sees the rows of one recording as the checks do, so that nothing is read twice."""

    def columns(self, shape: TableShape) -> list[str]:
        """What it needs of a table, beyond the checks' own columns."""

    def add(self, checks: TopicChecks, rows: pa.RecordBatch, times: Ints) -> None:
        """Take in a topic's next rows, and the rising log times of their messages."""


@dataclass
class Verdict:
    """What was found in one recording, the gravest first and then by time."""

    reader: RecordingReader
    checks: RecordingChecks
    findings: list[Finding]
    """Their times are steady times."""
    ignored: int
    main_reason: str
    """What its first error says, or else its first warning."""

    def in_log_time(self) -> Iterator[Finding]:
        """Its findings as users get them."""
        return (found.retimed(self.reader.span.timeline.log_time) for found in self.findings)


class Judge:
    """Loads a source, and judges its recordings one at a time."""

    def __init__(self, source: Source, rules: Rules) -> None:
        expressions = [parse_expression(own.expression) for own in rules.expect if own.expression]
        beyond = beyond_of(expressions, is_matched=True) if expressions else Beyond.LATCHED
        source.load(Needed(beyond=beyond), is_judged=True)
        self.recordings = [
            *source.recordings,
            *(own for own in source.unconverted if own.path not in source.copies),
        ]
        self.rules = rules
        self._source = source
        self._tables = source.tables_by_recording()
        self.signals = SignalRules(source)
        if not self.recordings and not self.general_findings():
            raise UsageError(
                f"{source.places.label} has no recordings; is it the data folder itself?"
            )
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
        found = [finding_of(own) for own in others if own.code not in LEAVING_OUT]
        for copy, original in source.copies.items():
            found.append(
                finding("copy_skipped", None, f"{copy} is skipped as a copy of {original}")
            )
        return self._kept(found)

    def topics(self, info: RecordingInfo) -> set[str]:
        """The topics that a recording's tables begin with, and those that have no table."""
        tables = self._tables.get(info.name, ())
        return {*info.left_out, *(topic for table in tables for topic in table.first_topics)}

    def judge(self, info: RecordingInfo, observer: Observer | None = None) -> Verdict:
        """Run every check on one recording."""
        tables = self._tables.get(info.name, [])
        reader = RecordingReader(self._source, info, tables, self.rules.grace)
        span = reader.span
        accounts = reader.accounts
        checks = RecordingChecks(reader.periods.periods, self.rules.expect, reader.clock)
        damage = _read_all(reader, checks, observer)
        unseen = set() if reader.bag else reader.undecoded - checks.topics.keys()
        found = [
            *damage,
            *input_findings(info, span.timeline, unseen),
            *checks.findings(unseen),
            *self.signals.findings(reader, self.rules.expect),
            *loss_findings(accounts, checks.topics, not self._source.selection.limits_time),
            *reject_findings(info, accounts, span),
            *reader.periods.downtime,
            *clock_findings(span),
        ]
        found = [_graded(own, self.rules.expect) for own in without_echoes(found)]
        kept = self._kept(found)
        merged = _merged(kept)
        merged.sort(key=lambda own: (SEVERITIES.index(own.severity), own.start or 0, own.code))
        reason = next((own.message for own in merged if own.severity != "note"), "")
        placed = [_placed(own, info.name, span.timeline) for own in merged]
        return Verdict(reader, checks, placed, len(found) - len(kept), reason)

    def _kept(self, findings: Sequence[Finding]) -> list[Finding]:
        return [own for own in findings if not self.rules.ignores(own)]

    def findings(self) -> list[Finding]:
        """Every finding of the source."""
        by_recording = [own for info in self.recordings for own in self.judge(info).in_log_time()]
        return [*self.general_findings(), *by_recording]


def _read_all(
    reader: RecordingReader, checks: RecordingChecks, observer: Observer | None
) -> list[Finding]:
    """Give the checks every row, and return a finding for each table that cannot be read.

    Tables go side by side, except those that share a TF tree or an observer.
    """
    in_turn = [own for own in reader.tables if observer or own.shape.child]
    groups = [in_turn, *([own] for own in reader.tables if own not in in_turn)]
    is_abandoned = threading.Event()

    def read(table: CheckedTable) -> Iterator[Finding]:
        names = [*table.shape.columns, *(observer.columns(table.shape) if observer else ())]
        try:
            for topic, period, rows in reader.rows(table, names):
                if is_abandoned.is_set():
                    return
                of_topic, times = checks.add(topic, table, rows, period)
                if observer:
                    observer.add(of_topic, rows, times)
        except UNREADABLE as error:
            yield finding("damaged", None, f"{table.name} cannot be read: {error}")

    with ThreadPoolExecutor(_THREADS, "thadam-check") as pool:
        try:
            found = pool.map(
                lambda tables: [own for table in tables for own in read(table)], groups
            )
            return list(chain.from_iterable(found))
        finally:
            is_abandoned.set()


def _graded(found: Finding, rules: Sequence[Expectation]) -> Finding:
    """A note is a warning if a rule names its topic. What a rule cannot read is as grave as it."""
    if not found.topic or not (found.severity == "note" or found.code == "topic_unreadable"):
        return found
    naming = [rule for rule in rules if _names(rule, found.topic)]
    if found.severity == "note":
        return replace(found, severity="warning") if naming else found
    reading = [rule for rule in naming if not rule.topic or rule.max_latency is not None]
    return (
        replace(found, severity="error") if any(r.severity == "error" for r in reading) else found
    )


def _names(rule: Expectation, topic: str) -> bool:
    if rule.reads_tf and topic in tf_topics(rule.namespace):
        return True
    return rule.is_about(topic) or any(names_topic(own.source.text, topic) for own in rule.signals)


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
