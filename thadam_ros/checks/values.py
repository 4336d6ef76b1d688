"""Checks on what a topic's rows say: flags, numbers that stop being finite, logs, diagnostics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import Ints, Mask, is_null, keep_rows, nanoseconds, to_numpy
from thadam_ros.model.findings import Episodes, Finding, counted, finding
from thadam_ros.model.quality import Flag
from thadam_ros.signals.shapes import TableShape, first_of, group_rows

LOG_LEVELS = {30: "WARN", 40: "ERROR", 50: "FATAL"}
_LOG_ERROR = 40
_DIAGNOSTIC_ERROR = 2
_MAX_SUBJECTS = 20
_MAX_QUOTED = 200
_MAX_NAMED = 4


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
