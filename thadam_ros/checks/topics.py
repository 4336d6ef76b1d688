"""Every check of one topic's rows in one recording: their timing and their values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.checks.limits import LatencyWatcher, TopicRule
from thadam_ros.checks.series import Motion, Stamps
from thadam_ros.config.expect import Expectation
from thadam_ros.datasets.fields import DOMAINS, guess_domains
from thadam_ros.model.arrays import (
    Ints,
    Mask,
    first_of,
    group_rows,
    is_null,
    keep_rows,
    nanoseconds,
    to_numpy,
)
from thadam_ros.model.batch import START
from thadam_ros.model.findings import Episodes, Finding, counted, finding
from thadam_ros.model.quality import Flag
from thadam_ros.model.topics import is_tf_topic
from thadam_ros.signals.shapes import TableShape
from thadam_ros.timing.gaps import Cadence, Period, RisingTimes

_MAX_SERIES = 200
LOG_LEVELS = {30: "WARN", 40: "ERROR", 50: "FATAL"}
_LOG_ERROR = 40
_DIAGNOSTIC_ERROR = 2
_MAX_SUBJECTS = 20
_MAX_QUOTED = 200
_MAX_NAMED = 4


class TopicPeriod:
    """The checks of one topic that start afresh in each period."""

    def __init__(self, period: Period, rules: Sequence[Expectation]) -> None:
        self.cadence = Cadence(period)
        self.rules = [TopicRule(rule, period) for rule in rules]
        self.rising = RisingTimes()
        self.stamps: dict[tuple[str, ...], Stamps] = {}
        self.motion: dict[tuple[str, ...], Motion] = {}


class TopicChecks:
    """Takes the rows that one table has of a topic, in order.

    `why_untimed` says why those rows are not one for each message, if they are not.
    """

    def __init__(
        self, topic: str, shape: TableShape, rules: Sequence[Expectation], why_untimed: str | None
    ) -> None:
        self.topic = topic
        self.shape = shape
        self.why_untimed = why_untimed
        self.messages = 0
        self.values = Values(shape)
        self.latency = LatencyWatcher()
        self.clocks: dict[str, Episodes] = {}
        """When its stamps were on each clock."""
        self.periods: dict[Period, TopicPeriod] = {}
        self.rules = rules
        self._position = START

    @property
    def is_event_driven(self) -> bool:
        """Whether it is of a kind that has no rate to keep."""
        return self.shape.is_event_driven(self.topic)

    def add(self, rows: pa.RecordBatch, period: Period) -> Ints:
        """Take in the next rows, and return the rising log times of their messages."""
        if period not in self.periods:
            self.periods[period] = TopicPeriod(period, self.rules)
        own = self.periods[period]
        log_times = nanoseconds(rows["_log_time"])
        stamps = nanoseconds(rows["_header_time"])
        self.values.add(rows, log_times)
        if not self.is_event_driven:
            self._add_series(rows, own, log_times, stamps)

        positions = to_numpy(rows["_position"])
        is_new = np.diff(positions, prepend=self._position) != 0
        self._position = int(positions[-1])
        if not is_new.all():
            log_times = log_times[is_new]
            stamps = stamps[is_new]
        times = own.rising.of(log_times)
        self.messages += len(times)
        own.cadence.add(times)
        for rule in own.rules:
            rule.add(times, stamps)
        self.latency.add(log_times, stamps)
        self._add_clocks(log_times[stamps != 0], stamps[stamps != 0])
        return times

    def _add_series(
        self, rows: pa.RecordBatch, own: TopicPeriod, log_times: Ints, stamps: Ints
    ) -> None:
        axes = np.array([to_numpy(rows[name], np.nan) for name in self.shape.position], float)
        for key, chosen in group_rows(rows, self.shape.series):
            if key in own.stamps or len(own.stamps) < _MAX_SERIES:
                own.stamps.setdefault(key, Stamps()).add(log_times[chosen], stamps[chosen])
                if len(axes):
                    own.motion.setdefault(key, Motion()).add(log_times[chosen], axes[:, chosen])

    def _add_clocks(self, log_times: Ints, stamps: Ints) -> None:
        domains = guess_domains(stamps, log_times)
        for code in np.flatnonzero(np.bincount(domains)):
            times = log_times[domains == code]
            self.clocks.setdefault(DOMAINS[code], Episodes()).add(times[:1], times[-1:])

    def is_steady(self, own: TopicPeriod) -> bool:
        """Whether it has a rate to keep in a period. TF is judged edge by edge instead."""
        if self.why_untimed or is_tf_topic(self.topic):
            return False
        return self.shape.is_steady(self.topic, own.cadence, has_stamps=bool(self.clocks))

    def findings(self, periods: Sequence[Period], can_pause: bool) -> Iterator[Finding]:
        """End the recording. `can_pause` says that stamps may be on a simulator's clock."""
        topic = self.topic
        yield from self.values.findings(topic)
        for own in self.periods.values():
            own.cadence.finish()
        for period in periods:
            own = self.periods.get(period) or TopicPeriod(period, self.rules)
            if self.is_steady(own):
                yield from own.cadence.findings(topic)
            for rule in own.rules:
                yield from rule.findings(topic, self.why_untimed)
        for own in self.periods.values():
            yield from self._series_findings(own, can_pause and "sim" in self.clocks)

    def _series_findings(self, own: TopicPeriod, can_pause: bool) -> Iterator[Finding]:
        topic = self.topic
        is_told_apart = bool(self.shape.joints or self.shape.child)
        is_even = own.cadence.is_even and not self.shape.diagnostic
        has_one_publisher = is_told_apart or is_even
        for key, stamps in own.stamps.items():
            names = " to ".join(filter(None, key))
            subject = f"{topic} ({names})" if names and len(own.stamps) > 1 else topic
            for found in stamps.findings(topic, subject, has_one_publisher):
                if can_pause and found.code == "stamp_frozen":
                    message = f"{found.message}, perhaps because the simulation is paused"
                    yield replace(found, severity="warning", message=message)
                else:
                    yield found
            if key in own.motion:
                yield from own.motion[key].findings(topic, subject)


class _Tally:
    """The repeats of a fault by its subject, with the first words that each came with."""

    def __init__(self) -> None:
        self.episodes: dict[tuple[str, ...], Episodes] = {}
        self.words: dict[tuple[str, ...], str] = {}

    def add(self, rows: pa.RecordBatch, hit: Mask, by: Sequence[str], quoted: str) -> None:
        """Take in the rows that `hit` marks. Past a few subjects, the rest are counted as one."""
        if not hit.any():
            return
        rows = keep_rows(rows, hit)
        times = nanoseconds(rows["_log_time"])
        for key, own in group_rows(rows, by):
            is_new = key not in self.episodes
            subject = (
                ("others", *key[1:]) if is_new and len(self.episodes) >= _MAX_SUBJECTS else key
            )
            self.episodes.setdefault(subject, Episodes()).add(times[own])
            words = str(rows[quoted][first_of(own)].as_py())
            self.words.setdefault(subject, " ".join(words[:_MAX_QUOTED].split()))


class Values:
    """The checks of one topic that need no clock."""

    def __init__(self, shape: TableShape) -> None:
        self.rows = 0
        self.uncertain = 0
        self.bad = Episodes()
        self.after_loss = Episodes()
        """The messages that sequence numbers show to have come after lost ones."""
        self._shape = shape
        self._reasons = Counter[str]()
        self._was_finite: set[str] = set()
        self._not_finite = Episodes()
        self._not_finite_columns: dict[str, None] = {}
        self._errors = _Tally()

    def add(self, rows: pa.RecordBatch, times: Ints) -> None:
        """Take in the next rows, and their log times."""
        shape = self._shape
        self.rows += len(rows)
        self.after_loss.add(times[to_numpy(rows["_quality_flags"]) & int(Flag.SEQUENCE_GAP) != 0])
        if rows["_quality_reason"].null_count < len(rows):
            self._add_flagged(rows, times)
        self._add_floats(rows, times)
        if shape.log:
            name, text = shape.log
            self._errors.add(rows, to_numpy(rows["level"]) >= _LOG_ERROR, [name, "level"], text)
        elif shape.diagnostic:
            name, text = shape.diagnostic
            self._errors.add(rows, to_numpy(rows["level"]) == _DIAGNOSTIC_ERROR, [name], text)

    def _add_flagged(self, rows: pa.RecordBatch, times: Ints) -> None:
        status = rows["_quality_status"].cast(pa.string())
        is_bad = to_numpy(pc.equal(status, "bad"))
        self.uncertain += int(to_numpy(pc.equal(status, "uncertain")).sum())
        self.bad.add(times[is_bad])
        for entry in rows["_quality_reason"].filter(is_bad).value_counts().to_pylist():
            self._reasons[entry["values"]] += entry["counts"]

    def _add_floats(self, rows: pa.RecordBatch, times: Ints) -> None:
        hit = np.zeros(len(rows), bool)
        for name in self._shape.floats:
            self._add_column(name, rows[name], hit)
        if self._shape.fix:
            *place, status = self._shape.fix
            has_fix = to_numpy(rows[status]) >= 0
            for name in place:
                self._add_column(name, pc.if_else(has_fix, rows[name], None), hit)
        self._not_finite.add(times[hit])

    def _add_column(self, name: str, column: pa.Array, hit: Mask) -> None:
        is_finite = np.isfinite(to_numpy(column))
        was_finite = name in self._was_finite
        if was_finite and is_finite.all():
            return
        has_been_finite = np.logical_or.accumulate(is_finite & ~is_null(column)) | was_finite
        if has_been_finite[-1]:
            self._was_finite.add(name)
        if (own := has_been_finite & ~is_finite).any():
            self._not_finite_columns[name] = None
            hit |= own

    def findings(self, topic: str) -> Iterator[Finding]:
        """What the rows showed."""
        if self.bad:
            reasons = _listed([reason for reason, _ in self._reasons.most_common()])
            message = f"{topic} has {self.bad.count:,} of {counted(self.rows, 'row')} flagged bad"
            yield finding("bad_rows", topic, f"{message}, for {reasons}", self.bad)
        if self._not_finite:
            columns = _listed(list(self._not_finite_columns))
            rows = counted(self._not_finite.count, "row")
            message = f"{topic} has NaN or infinity in {columns}, in {rows}"
            yield finding("not_finite", topic, message, self._not_finite)
        for key, episodes in self._errors.episodes.items():
            words = self._errors.words[key]
            if self._shape.log:
                level = LOG_LEVELS.get(int(float(key[1])), f"level {key[1]}")
                what = counted(episodes.count, f"{level} message")
                message = f'{key[0]} logs {what} on {topic}, beginning "{words}"'
                yield finding("log_error", topic, message, episodes)
            else:
                what = f"is at ERROR in {counted(episodes.count, 'report')} on {topic}"
                message = f'the diagnostic "{key[0]}" {what}, and first says "{words}"'
                yield finding("diagnostic_error", topic, message, episodes)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
