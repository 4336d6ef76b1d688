"""A running capture's condition, in the terms of ROS diagnostics but without ROS."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from thadam_ros.model.counts import describe_loss
from thadam_ros.model.findings import counted, finding, format_span
from thadam_ros.model.times import DAY, SECOND
from thadam_ros.store.status import ERROR, OK, WARN, Condition

if TYPE_CHECKING:
    from thadam_ros.capture.capture import Capture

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
_CHORE_PATIENCE_SECONDS = 60

_Note = tuple[int, str]


@dataclass
class SourceState:
    """What the sources say of themselves. Each replaces a value whole, from its own thread."""

    is_paused: bool = False
    is_silent: bool = False
    unpublished: Sequence[str] = ()
    """The topics that the pipeline names, and that have long had no publisher."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """A line on each wanted topic that has publishers, and is not captured in full."""
    unreachable: str | None = None
    """Why some publishers that have been discovered cannot be heard."""
    has_publishers: bool = False
    """Whether a topic that is captured has a publisher other than the node."""
    is_simulator_paused: bool = False
    errors: dict[str, str | None] = field(default_factory=dict)
    """What is failing, by its name."""


class _Rise(NamedTuple):
    """A count, and when on the steady clock it last went up."""

    total: int
    at: float


class Health:
    """Judges a capture from any thread.

    It reads only what other threads replace whole, so it takes no lock and touches no file.
    """

    def __init__(self, capture: Capture) -> None:
        self.sources = SourceState()
        self._capture = capture
        self._rises: dict[str, _Rise] = {}

    def conditions(self) -> list[Condition]:
        """Those of the way into the WAL and of the tables, and of what else the pipeline has."""
        capture = self._capture
        conditions = [self._intake(), self._tables()]
        if capture.pipeline.options.expect:
            conditions.append(self._rules())
        if capture.housekeeping.chores:
            conditions.append(self._housekeeping())
        return conditions

    def _intake(self) -> Condition:
        capture = self._capture
        values: dict[str, Any] = {
            "wal_bytes": capture.wal.size,
            "queued_bytes": capture.queue.queued_bytes,
            "free_disk_bytes": capture.free_bytes,
        }
        losing = []
        for topic, count in capture.topics.snapshot().items():
            summary = count.summary()
            values[topic] = (
                f"received {summary['received']}, dropped {count.dropped}, "
                f"lost upstream {describe_loss(summary)}"
            )
            if self._rose_lately(f"topic {topic}", count.dropped + count.lost):
                losing.append(topic)
        for topic, activity in capture.monitor.activity.items():
            values[f"{topic} rate_hz"] = round(activity.rate, 2)
            values[f"{topic} age_s"] = round(max(capture.ticked_at - activity.heard_at, 0), 2)
        errors = [(ERROR, error) for error in self._intake_errors() if error]
        left = capture.forecast.time_left
        if math.isfinite(left.seconds):
            values["disk_time_left_s"] = int(left.seconds)
        warnings = [(WARN, warning) for warning in self._intake_warnings(losing)]
        return _condition("capture", [*errors, *self._quiet(), *warnings], "capturing", values)

    def _quiet(self) -> Iterator[_Note]:
        """A robot may have nothing to say. If a steady topic has stopped, that is said as well."""
        sources = self.sources
        monitor = self._capture.monitor
        if sources.is_paused:
            return
        if sources.is_silent:
            yield WARN, SILENT
        elif sources.is_simulator_paused:
            yield OK, "the simulator is paused"
        elif _seconds_since(monitor.heard_at) > QUIET_SECONDS:
            is_idle = sources.has_publishers and monitor.has_heard
            yield OK if is_idle else WARN, f"no message has arrived for {QUIET_SECONDS} s"

    def _intake_errors(self) -> Iterator[str | None]:
        queue = self._capture.queue
        if queue.drop_reason:
            yield f"dropping messages: {queue.drop_reason}"
        elif _seconds_since(queue.writing_since) > _STALLED_WRITE_SECONDS:
            yield "the disk has stopped taking messages [wal.stalled]"
        yield queue.sync_error
        yield from self.sources.errors.copy().values()
        yield from (f"the thread {name} has ended" for name in self._capture.ended_threads())

    def _intake_warnings(self, losing: list[str]) -> Iterator[str]:
        sources = self.sources
        if error := self._capture.queue.spool_error:
            yield f"a crash would lose what waits for the disk: {error}"
        if sources.is_paused:
            yield "paused"
            return
        if sources.unreachable:
            yield sources.unreachable
        yield from _first_few([f"{f.message} [{f.code}]" for f in self._capture.monitor.stopped])
        has_no_clock = self._capture.delivered_until == 0
        if has_no_clock and _seconds_since(self._capture.started_at) > QUIET_SECONDS:
            yield "use_sim_time is on, and /clock has not begun"
        if sources.unpublished:
            yield f"nobody publishes {', '.join(sources.unpublished)}"
        yield from _first_few(self._not_ignored(sources.left_out))
        if losing:
            yield f"losing messages on {', '.join(losing)}"
        left = self._capture.forecast.time_left
        if left.seconds * SECOND < DAY:
            yield (
                f"at this rate {left.what} is full in {format_span(left.seconds * SECOND)}, which "
                "stops the recording; make room, upload, or set on_full: drop_oldest [disk.filling]"
            )

    def _not_ignored(self, left_out: Mapping[str, str]) -> list[str]:
        found = (finding("topic_unreadable", topic, line) for topic, line in left_out.items())
        return [own.message for own in found if not self._capture.pipeline.options.ignores(own)]

    def _tables(self) -> Condition:
        capture = self._capture
        builder = capture.builder
        watcher = builder.watcher
        errors = [capture.error, builder.commits.error, watcher.error]
        errors += watcher.watch.problems.copy().values()
        if _seconds_since(capture.stepping_since) > _STUCK_TABLES_SECONDS:
            errors.append("the tables have been busy for minutes [table.failed]")
        notes = [(ERROR, error) for error in errors if error]
        warnings = [*capture.folder.stuck_problems(), *watcher.mismatches]
        warnings += _first_few(self._not_ignored(builder.new_topics.left_out))
        notes += [(WARN, warning) for warning in warnings]
        values = {}
        for table in builder.tables:
            name = table.plan.name
            counts = table.counts
            values[name] = (
                f"rows {counts.written}, flagged {counts.flagged}, "
                f"rejected {counts.quarantined}, skipped {counts.skipped}, files {counts.files}"
            )
            if table.error:
                notes.append((ERROR, f"{name}: {table.error}"))
            elif self._rose_lately(f"table {name}", counts.quarantined):
                notes.append((WARN, f"{name} is rejecting messages"))
            elif self._rose_lately(f"skipped {name}", counts.skipped):
                notes.append((WARN, f"{name} cannot read its messages"))
        return _condition("tables", notes, "writing", values)

    def _rules(self) -> Condition:
        notes = [
            (ERROR if found.severity == "error" else WARN, f"{found.message} [{found.code}]")
            for found in self._capture.monitor.findings
        ]
        has_tf = any(rule.tf for rule in self._capture.pipeline.options.expect)
        unjudged = ", apart from those on tf, which only `thadam check` judges" * has_tf
        return _condition("expect", notes, f"every rule holds{unjudged}", {})

    def _housekeeping(self) -> Condition:
        housekeeping = self._capture.housekeeping
        notes = []
        for chore in housekeeping.chores.values():
            if error := chore.error:
                is_lasting = _seconds_since(chore.failing_since) > _CHORE_PATIENCE_SECONDS
                notes.append((WARN if is_lasting or chore.needs_user else OK, error))
        if housekeeping.is_losing_unsent:
            notes.append((WARN, _LOSING_UNSENT))
        values: dict[str, Any] = {}
        for id, backlog in housekeeping.backlogs.items():
            values[f"{id} backlog_files"] = backlog.files
            values[f"{id} backlog_bytes"] = backlog.size
            values[f"{id} backlog_age_s"] = backlog.age // SECOND
            if problems := list(housekeeping.uploaders[id].problems.copy().values()):
                more = f", and {len(problems) - 1} more cannot be sent" if problems[1:] else ""
                notes.append((WARN, problems[0] + more))
        if housekeeping.backlogs:
            values["deleted_unsent"] = housekeeping.deleted_unsent
        return _condition("housekeeping", notes, "working", values)

    def _rose_lately(self, name: str, total: int) -> bool:
        now = time.monotonic()
        last = self._rises.get(name, _Rise(total, -math.inf))
        rise = _Rise(total, now if total > last.total else last.at)
        self._rises[name] = rise
        return now - rise.at < _RECENT_SECONDS


def _first_few(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _MAX_ALIKE
    return [*lines[:_MAX_ALIKE], *([f"and {counted(more, 'more topic')}"] if more > 0 else [])]


def _seconds_since(moment: float | None) -> float:
    return 0 if moment is None else time.monotonic() - moment


def _condition(
    name: str, notes: Sequence[_Note], otherwise: str, values: dict[str, Any]
) -> Condition:
    level = max((level for level, _ in notes), default=OK)
    return Condition(name, level, "; ".join(text for _, text in notes) or otherwise, values)
