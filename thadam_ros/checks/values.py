"""Checks on what a topic's rows say of themselves: their quality, logs and diagnostics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.checks.numbers import NotFinite
from thadam_ros.checks.series import Subject
from thadam_ros.datasets.dataset import REASONS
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
from thadam_ros.model.findings import Episodes, Finding, counted, some_of
from thadam_ros.model.levels import DIAGNOSTIC_ERROR, DIAGNOSTIC_STALE, LOG_ERROR, LOG_LEVELS
from thadam_ros.model.quality import Flag
from thadam_ros.signals.shapes import TableShape

_DIAGNOSTIC_FAULTS = {
    DIAGNOSTIC_ERROR: ("diagnostic_error", "at ERROR"),
    DIAGNOSTIC_STALE: ("diagnostic_stale", "STALE"),
}
_MAX_SUBJECTS = 20
_MAX_QUOTED = 200
_OTHERS = "others"
_FOR_NAN = "_not_finite"
MALFORMED = ("trailing_bytes", "malformed_stamp")
"""The quality reasons that show a message not to be what its definition says."""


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
            subject = (_OTHERS, *key[1:]) if is_new and len(self.episodes) >= _MAX_SUBJECTS else key
            self.episodes.setdefault(subject, Episodes()).add(times[own])
            words = str(rows[quoted][first_of(own)].as_py())
            self.words.setdefault(subject, " ".join(words[:_MAX_QUOTED].split()))


class Values:
    """The checks of one topic that need no clock."""

    def __init__(self, shape: TableShape, is_event_driven: bool) -> None:
        self.rows = 0
        self.uncertain = 0
        self.bad = Episodes()
        self._malformed = {reason: Episodes() for reason in MALFORMED}
        self.after_loss = Episodes()
        """The messages that sequence numbers show to have come after lost ones."""
        self._shape = shape
        self._is_event_driven = is_event_driven
        self._reasons = Counter[str]()
        self._errors = _Tally()

    def add(self, rows: pa.RecordBatch, times: Ints) -> Mask:
        """Take in the next rows and their log times. Returns which are flagged bad for NaN."""
        shape = self._shape
        self.rows += len(rows)
        self.after_loss.add(times[to_numpy(rows["_quality_flags"]) & int(Flag.SEQUENCE_GAP) != 0])
        if shape.log or shape.diagnostic:
            name, text = shape.log or shape.diagnostic
            levels = shape.levels(to_numpy(rows["level"]))
            hit = levels >= LOG_ERROR if shape.log else np.isin(levels, list(_DIAGNOSTIC_FAULTS))
            # Another recording's definition may have given the table these columns.
            self._errors.add(rows, hit & ~is_null(rows[name]), [name, "level"], text)
        if rows["_quality_reason"].null_count < len(rows):
            return self._add_flagged(rows, times)
        return np.zeros(len(rows), bool)

    def _add_flagged(self, rows: pa.RecordBatch, times: Ints) -> Mask:
        status = rows["_quality_status"].cast(pa.string())
        reasons = rows["_quality_reason"].cast(pa.string())
        is_bad = to_numpy(pc.equal(status, "bad"))
        self.uncertain += int(to_numpy(pc.equal(status, "uncertain")).sum())
        self.bad.add(times[is_bad])
        for entry in reasons.filter(is_bad).value_counts().to_pylist():
            self._reasons[entry["values"]] += entry["counts"]
        for reason, episodes in self._malformed.items():
            episodes.add(times[to_numpy(pc.equal(reasons, reason), False)])
        is_for_nan: Mask = is_bad & to_numpy(pc.ends_with(reasons, _FOR_NAN))
        return is_for_nan

    def findings(self, subject: Subject, flagged_nan: Sequence[NotFinite]) -> Iterator[Finding]:
        """What the rows showed. `flagged_nan` has what `add` returned, for each series."""
        if self.bad:
            reasons = [reason for reason, _ in self._reasons.most_common()]
            message = (
                f"{subject} has {self.bad.count:,} of {counted(self.rows, 'row')} flagged bad, "
                f"for {some_of(reasons)}"
            )
            found = subject.finding("bad_rows", message, self.bad, "quality")
            is_for_nan = all(reason.endswith(_FOR_NAN) for reason in reasons)
            is_meant = is_for_nan and all(map(self._may_be_meant, flagged_nan))
            yield replace(found, severity="warning") if is_meant else found
        for reason, when in self._malformed.items():
            if 2 * when.count > self.rows:
                flagged = f"{when.count:,} of {counted(self.rows, 'row')} flagged {reason}"
                message = f"{subject} has {flagged}; {REASONS[reason]}"
                yield subject.finding("malformed", message, when, "quality")
        for key, episodes in self._errors.episodes.items():
            yield self._reported(subject, key, episodes)

    def _may_be_meant(self, nan: NotFinite) -> bool:
        """A joint may have NaN for what it does not measure, and a setpoint for what is free."""
        if nan.is_never_finite:
            return bool(self._shape.joints) or self._is_event_driven
        return nan.is_habit or not (nan.after_finite or nan.was_nan_first)

    def _reported(self, subject: Subject, key: tuple[str, ...], when: Episodes) -> Finding:
        topic = subject.topic
        name = key[0]
        level = int(self._shape.levels(np.array(float(key[1]))))
        words = self._errors.words[key]
        if self._shape.log:
            code = "log_error"
            what = counted(when.count, f"{LOG_LEVELS.get(level, f'level {level}')} message")
            message = f'{name} logs {what} on {topic}, beginning "{words}"'
        else:
            code, state = _DIAGNOSTIC_FAULTS[level]
            what = f"is {state} in {counted(when.count, 'report')} on {topic}"
            message = f'the diagnostic "{name}" {what}, and first says "{words}"'
        named_by = (self._shape.log or self._shape.diagnostic)[0]
        series = {} if name == _OTHERS else {named_by: name}
        return subject._replace(series=series).finding(code, message, when, "levels")
