"""A running capture's condition, in the terms of ROS diagnostics but without ROS."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from thadam_ros.capture.builder import TablesStatus, TableStatus
from thadam_ros.capture.forecast import TimeLeft
from thadam_ros.capture.monitor import Arrivals
from thadam_ros.config.file import PipelineFile
from thadam_ros.config.triggers import MANUAL
from thadam_ros.housekeeping.background import HousekeepingStatus
from thadam_ros.model.counts import TopicCount, describe_loss
from thadam_ros.model.findings import counted, finding, format_span
from thadam_ros.model.times import DAY, SECOND
from thadam_ros.store.inventory import Backlog
from thadam_ros.store.status import ERROR, OK, WARN, Condition
from thadam_ros.wal.queue import QueueStatus

SILENT = "topics have publishers, but no message has arrived yet [ros.silent]"
_LOSING_UNSENT = (
    "files or incidents are being deleted for room before they were uploaded; mend the upload, "
    "raise its max_rate, or give them more room [upload.dropped]"
)
QUIET_SECONDS = 10
_MAX_ALIKE = 5
_RECENT_SECONDS = 10
_STALLED_WRITE_SECONDS = 5
_STUCK_TABLES_SECONDS = 300
_TASK_PATIENCE_SECONDS = 60

_Note = tuple[int, str]
_Count = tuple[str, str]
"""What is counted, and the topic or the table that it is of."""


@dataclass
class SourceState:
    """What the sources say of themselves. Each replaces a value whole, from its own thread."""

    is_silent: bool = False
    unpublished: Sequence[str] = ()
    """The topics that the pipeline names, and that have long had no publisher."""
    unanswered: Sequence[str] = ()
    """The nodes that have long been asked for their parameters."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """A line on each wanted topic that has publishers, and is not captured in full."""
    unreachable: str | None = None
    """Why some publishers that have been discovered cannot be heard."""
    has_publishers: bool = False
    """Whether a topic that is captured has a publisher other than the node."""
    is_simulator_paused: bool = False
    errors: dict[str, str | None] = field(default_factory=dict)
    """What is failing, by its name."""


class Rises:
    """Remembers when each count of something lost last went up, on the steady clock."""

    def __init__(self) -> None:
        self._last: dict[_Count, tuple[int, float]] = {}

    def lately(
        self, topics: Mapping[str, TopicCount], tables: Sequence[TableStatus]
    ) -> set[_Count]:
        """Take in the present counts, and give those that have just risen."""
        totals = {("lost", topic): own.dropped + own.lost for topic, own in topics.items()}
        totals |= {("rejected", own.name): own.counts.quarantined for own in tables}
        totals |= {("skipped", own.name): own.counts.skipped for own in tables}
        now = time.monotonic()
        for count, total in totals.items():
            before, at = self._last.get(count, (total, -math.inf))
            self._last[count] = total, now if total > before else at
        return {count for count in totals if now - self._last[count][1] < _RECENT_SECONDS}


@dataclass(frozen=True)
class Health:
    """A capture at the moment `at`, and what follows from that. Moments are on the steady clock."""

    at: float
    options: PipelineFile
    sources: SourceState
    is_paused: bool
    started_at: float
    is_clockless: bool
    """Whether it still waits for /clock."""
    ticked_at: float
    stepping_since: float | None
    ended_threads: Sequence[str]
    queue: QueueStatus
    wal_bytes: int
    free_bytes: int
    stored_bytes: int
    metrics_error: str | None
    time_left: TimeLeft
    topics: Mapping[str, TopicCount]
    risen: Collection[_Count]
    arrivals: Arrivals
    tables: TablesStatus
    housekeeping: HousekeepingStatus

    def conditions(self) -> list[Condition]:
        """Those of the way into the WAL and of the tables, and of what else the pipeline has."""
        conditions = [self._intake(), self._tables()]
        if self.options.expect:
            conditions.append(self._rules())
        if self.housekeeping.tasks:
            conditions.append(self._housekeeping())
        return conditions

    def figures(self) -> dict[str, dict[str, Any]]:
        """Its numbers, for `status --json` and the metrics. One that is not known is None."""
        seconds_left = self.time_left.seconds
        node = {
            "paused": self.is_paused,
            "wal_bytes": self.wal_bytes,
            "queued_bytes": self.queue.size,
            "stored_bytes": self.stored_bytes,
            "free_disk_bytes": self.free_bytes,
            "disk_time_left_s": int(seconds_left) if math.isfinite(seconds_left) else None,
            "deleted_unsent": self.housekeeping.deleted_unsent,
        }
        broken = (f"{own.code} {own.topic or ''}".strip() for own in self.arrivals.findings)
        kept = self.tables.incidents
        triggers = dict.fromkeys([*(own.id for own in self.options.triggers), MANUAL])
        return {
            "node": node,
            "topics": self._topic_figures(),
            "tables": {own.name: _table_figures(own) for own in self.tables.tables},
            "rules": {name: {"broken": True} for name in broken},
            "incidents": {
                id: {
                    "kept": kept.get((id, True), 0) + kept.get((id, False), 0),
                    "incomplete": kept.get((id, False), 0),
                }
                for id in triggers
            },
            "uploads": {
                id: _backlog_figures(own)
                | {"unsendable_files": len(self.housekeeping.unsendable[id])}
                for id, own in self.housekeeping.backlogs.items()
            },
        }

    def _topic_figures(self) -> dict[str, dict[str, Any]]:
        """Those that are heard come first, since the counts outlast a topic that has gone."""
        stopped = {own.topic for own in self.arrivals.stopped}
        return {
            topic: {
                **self.topics.get(topic, TopicCount()).summary(),
                **self._activity(topic),
                "stopped": topic in stopped,
            }
            for topic in dict.fromkeys([*self.arrivals.activity, *self.topics])
        }

    def _activity(self, topic: str) -> dict[str, float | None]:
        own = self.arrivals.activity.get(topic)
        if own is None:
            return {"rate_hz": 0.0, "age_s": None}
        return {
            "rate_hz": round(own.rate, 2),
            "age_s": round(max(self.ticked_at - own.heard_at, 0), 2),
        }

    def _intake(self) -> Condition:
        values: dict[str, Any] = {
            "wal_bytes": self.wal_bytes,
            "queued_bytes": self.queue.size,
            "free_disk_bytes": self.free_bytes,
        }
        for topic, count in self.topics.items():
            summary = count.summary()
            values[topic] = (
                f"received {summary['received']}, dropped {count.dropped}, "
                f"lost upstream {describe_loss(summary)}"
            )
        for topic in self.arrivals.activity:
            values |= {f"{topic} {key}": own for key, own in self._activity(topic).items()}
        errors = [(ERROR, error) for error in self._intake_errors() if error]
        left = self.time_left
        if math.isfinite(left.seconds):
            values["disk_time_left_s"] = int(left.seconds)
        warnings = [(WARN, warning) for warning in self._intake_warnings()]
        return _condition("capture", [*errors, *self._quiet(), *warnings], "capturing", values)

    def _quiet(self) -> Iterator[_Note]:
        """A robot may have nothing to say. If a steady topic has stopped, that is said as well."""
        sources = self.sources
        if self.is_paused:
            yield OK, "paused"
        elif sources.is_silent:
            yield WARN, SILENT
        elif sources.is_simulator_paused:
            yield OK, "the simulator is paused"
        elif self._seconds_since(self.arrivals.heard_at) > QUIET_SECONDS:
            is_idle = sources.has_publishers and self.arrivals.has_heard
            yield OK if is_idle else WARN, f"no message has arrived for {QUIET_SECONDS} s"

    def _intake_errors(self) -> Iterator[str | None]:
        queue = self.queue
        if queue.drop_reason:
            yield f"dropping messages: {queue.drop_reason}"
        elif self._seconds_since(queue.writing_since) > _STALLED_WRITE_SECONDS:
            yield "the disk has stopped taking messages [wal.stalled]"
        yield queue.sync_error
        yield from self.sources.errors.values()
        yield from (f"the thread {name} has ended" for name in self.ended_threads)

    def _intake_warnings(self) -> Iterator[str]:
        sources = self.sources
        if error := self.queue.spool_error:
            yield f"a crash would lose what waits for the disk: {error}"
        if self.metrics_error:
            yield self.metrics_error
        if self.is_paused:
            return
        if sources.unanswered:
            yield f"no parameters have come from {', '.join(sources.unanswered)}"
        if sources.unreachable:
            yield sources.unreachable
        yield from _first_few([f"{f.message} [{f.code}]" for f in self.arrivals.stopped])
        if self.is_clockless and self._has_settled:
            yield "use_sim_time is on, and /clock has not begun"
        if sources.unpublished:
            yield f"nobody publishes {', '.join(sources.unpublished)}"
        yield from _first_few(self._not_ignored(sources.left_out))
        if losing := [topic for topic in self.topics if ("lost", topic) in self.risen]:
            yield f"losing messages on {', '.join(losing)}"
        left = self.time_left
        if left.seconds * SECOND < DAY:
            yield (
                f"at this rate {left.what} is full in {format_span(left.seconds * SECOND)}, which "
                "stops the recording; make room, upload, or set on_full: drop_oldest [disk.filling]"
            )

    def _not_ignored(self, left_out: Mapping[str, str]) -> list[str]:
        found = (finding("topic_unreadable", topic, line) for topic, line in left_out.items())
        return [own.message for own in found if not self.options.ignores(own)]

    def _tables(self) -> Condition:
        errors = list(self.tables.errors)
        if self._seconds_since(self.stepping_since) > _STUCK_TABLES_SECONDS:
            errors.append("the tables have been busy for minutes [table.failed]")
        notes = [(ERROR, error) for error in errors if error]
        warnings = [*self.tables.warnings, *_first_few(self._not_ignored(self.tables.left_out))]
        warnings += self.tables.idle_steps if self._has_settled and not self.is_paused else ()
        notes += [(WARN, warning) for warning in warnings]
        values = {}
        for table in self.tables.tables:
            name, _, error = table
            shown = _table_figures(table).items()
            values[name] = ", ".join(f"{key} {count}" for key, count in shown if key != "failing")
            if error:
                notes.append((ERROR, f"{name}: {error}"))
            elif ("rejected", name) in self.risen:
                notes.append((WARN, f"{name} is rejecting messages"))
            elif ("skipped", name) in self.risen:
                notes.append((WARN, f"{name} cannot read its messages"))
        return _condition("tables", notes, "writing", values)

    def _rules(self) -> Condition:
        notes = [
            (ERROR if found.severity == "error" else WARN, f"{found.message} [{found.code}]")
            for found in self.arrivals.findings
        ]
        has_tf = any(rule.reads_tf for rule in self.options.expect)
        unjudged = ", apart from those on tf, which only `thadam check` judges" * has_tf
        return _condition("expect", notes, f"every rule holds{unjudged}", {})

    def _housekeeping(self) -> Condition:
        housekeeping = self.housekeeping
        notes = []
        for task in housekeeping.tasks:
            if error := task.error:
                is_lasting = self._seconds_since(task.failing_since) > _TASK_PATIENCE_SECONDS
                notes.append((WARN if is_lasting or task.needs_user else OK, error))
        if housekeeping.is_losing_unsent:
            notes.append((WARN, _LOSING_UNSENT))
        values: dict[str, Any] = {}
        for id, backlog in housekeeping.backlogs.items():
            values |= {f"{id} {key}": own for key, own in _backlog_figures(backlog).items()}
            if problems := housekeeping.unsendable[id]:
                more = f", and {len(problems) - 1} more cannot be sent" if problems[1:] else ""
                notes.append((WARN, problems[0] + more))
        if housekeeping.backlogs:
            values["deleted_unsent"] = housekeeping.deleted_unsent
        return _condition("housekeeping", notes, "working", values)

    @property
    def _has_settled(self) -> bool:
        return self._seconds_since(self.started_at) > QUIET_SECONDS

    def _seconds_since(self, moment: float | None) -> float:
        return 0 if moment is None else self.at - moment


def _table_figures(table: TableStatus) -> dict[str, int]:
    counts = table.counts
    return {
        "rows": counts.written,
        "flagged": counts.flagged,
        "rejected": counts.quarantined,
        "skipped": counts.skipped,
        "files": counts.files,
        "failing": bool(table.error),
    }


def _backlog_figures(backlog: Backlog) -> dict[str, int]:
    age = backlog.age // SECOND
    return {"backlog_files": backlog.files, "backlog_bytes": backlog.size, "backlog_age_s": age}


def _first_few(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _MAX_ALIKE
    return [*lines[:_MAX_ALIKE], *([f"and {counted(more, 'more topic')}"] if more > 0 else [])]


def _condition(
    name: str, notes: Sequence[_Note], otherwise: str, values: dict[str, Any]
) -> Condition:
    level = max((level for level, _ in notes), default=OK)
    return Condition(name, level, "; ".join(text for _, text in notes) or otherwise, values)
