"""The accounting of each table and of each live topic, and what a caller gets of a conversion."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Ints, to_numpy
from thadam_ros.model.errors import INCOMPLETE, INTERRUPTED, Problem
from thadam_ros.model.quality import Status


@dataclass
class TableCounts:
    """Where a table's messages and rows went.

    matched = accepted + duplicate + rejected + skipped, and
    rows + window_rows = written + filtered + rows_rejected + aggregated + late.
    """

    matched: int = 0
    accepted: int = 0
    duplicate: int = 0
    rejected: int = 0
    skipped: int = 0

    rows: int = 0
    window_rows: int = 0
    written: int = 0
    filtered: int = 0
    rows_rejected: int = 0
    aggregated: int = 0
    late: int = 0

    uncertain: int = 0
    bad: int = 0
    unstored_rejects: int = 0
    files: int = 0
    quarantine_files: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_plain(cls, counts: dict[str, Any]) -> TableCounts:
        """The counts that `plain` gave."""
        values: dict[str, Any] = {
            name: Counter(value) if isinstance(value, dict) else value
            for name, value in counts.items()
        }
        return cls(**values)

    def count_written(self, rows: pa.RecordBatch) -> None:
        """Count rows that have passed every step, with their quality."""
        self.written += len(rows)
        if rows["_quality_reason"].null_count < len(rows):
            by_status = np.bincount(to_numpy(rows["_quality_status"]), minlength=len(Status))
            self.uncertain += int(by_status[Status.uncertain])
            self.bad += int(by_status[Status.bad])
            for entry in rows["_quality_reason"].drop_null().value_counts().to_pylist():
                self.reasons[entry["values"]] += entry["counts"]

    def plain(self) -> dict[str, Any]:
        """The counts as data that JSON can hold."""
        return vars(self) | {"reasons": dict(self.reasons), "errors": dict(self.errors)}

    def copy(self) -> TableCounts:
        """Counts that do not change with these."""
        return replace(self, reasons=self.reasons.copy(), errors=self.errors.copy())

    @property
    def flagged(self) -> int:
        """The written rows that are not good."""
        return self.uncertain + self.bad

    @property
    def quarantined(self) -> int:
        """The messages and the rows that were rejected."""
        return self.rejected + self.rows_rejected

    def __add__(self, other: TableCounts) -> TableCounts:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return TableCounts(**sums)


@dataclass(frozen=True)
class Rejects:
    """Messages, or rows of messages, that failed for one reason. It never quotes a payload."""

    position: Ints
    log_time: Ints
    topic: list[str]
    code: str
    reason: str


@dataclass
class TopicCount:
    """One live topic's accounting, in which received = stored + dropped."""

    stored: int = 0
    dropped: int = 0
    paused: int = 0
    lost: int = 0
    """Messages that sequence numbers prove never arrived."""
    loss_unknown: int = 0
    """Occasions on which a loss could not have been seen."""

    def summary(self) -> dict[str, int | None]:
        """The counts as `inspect` shows them. `lost_upstream` is None where it is unknown."""
        was_heard = self.stored or self.dropped or self.paused
        return {
            "received": self.stored + self.dropped,
            "stored": self.stored,
            "dropped": self.dropped,
            "ignored_while_paused": self.paused,
            "lost_upstream": None if self.loss_unknown or not was_heard else self.lost,
            "lost_upstream_at_least": self.lost,
        }


def describe_loss(summary: Mapping[str, int | None]) -> str:
    """A summary's upstream loss in words."""
    if summary["lost_upstream"] is not None:
        return str(summary["lost_upstream"])
    at_least = summary["lost_upstream_at_least"]
    return f"unknown (at least {at_least})" if at_least else "unknown"


class TopicCounts:
    """Every live topic's counts, for as long as the data folder lasts.

    It needs no lock, because no two threads raise the same count at once: the tables' thread
    raises `stored`, the WAL's queue `dropped`, and the topic's source the others.
    """

    def __init__(self, saved: Mapping[str, TopicCount]) -> None:
        self._counts = {topic: replace(count) for topic, count in saved.items()}

    def __getitem__(self, topic: str) -> TopicCount:
        if topic not in self._counts:
            self._counts.setdefault(topic, TopicCount())
        return self._counts[topic]

    def add_dropped(self, messages: Mapping[str, int]) -> None:
        """Count messages that were received and could not be stored."""
        for topic, count in messages.items():
            self[topic].dropped += count

    def snapshot(self) -> dict[str, TopicCount]:
        """A copy that later messages do not change."""
        return {topic: replace(count) for topic, count in self._counts.copy().items()}


def _ignore_progress(share: float, messages: int) -> None:
    pass


@dataclass(frozen=True)
class Control:
    """Lets the caller follow a conversion, and stop it."""

    stop: threading.Event = field(default_factory=threading.Event)
    """Set it, from any thread, to stop. The same call resumes later."""
    progress: Callable[[float, int], None] = _ignore_progress
    """It is called with the share that is done, from 0 to 1, and the messages just read."""

    def for_part(self, number: int, parts: int) -> Control:
        """The control of one of several equal parts of the run, counted from 0."""

        def progress(share: float, messages: int) -> None:
            self.progress((number + share) / parts, messages)

        return Control(self.stop, progress)


@dataclass
class Result:
    """What a data folder now holds for the recordings that were asked for."""

    data_dir: Path
    """The data folder."""
    tables: dict[str, TableCounts] = field(default_factory=dict)
    """Each table's counts, by its folder in `data_dir`. They include `written`, `flagged`,
    `quarantined`, `files`, and all that `thadam inspect` shows."""
    problems: list[str] = field(default_factory=list)
    """Input that could not be read."""
    added_rows: int = 0
    """How many rows this run added."""
    interrupted: bool = False
    """Whether it was stopped before the end."""
    missing_files: int = 0
    """How many of the tables' files have been moved away or deleted since they were written."""

    def add_problems(self, problems: Iterable[Problem | str]) -> None:
        """List these too, each once."""
        self.problems = list(dict.fromkeys([*self.problems, *map(str, problems)]))

    def exit_status(self, strict: bool = False) -> int:
        """The status that the command exits with. With `strict`, any reject counts as a problem."""
        if self.interrupted:
            return INTERRUPTED
        has_rejects = any(counts.quarantined for counts in self.tables.values())
        return INCOMPLETE if self.problems or (strict and has_rejects) else 0
