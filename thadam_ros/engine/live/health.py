"""A running capture's condition, in the terms of ROS diagnostics but without ROS."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from thadam_ros.engine.live.capture import Capture
from thadam_ros.model.topic_counts import describe_loss

OK = 0
WARN = 1
ERROR = 2
SILENT = "topics have publishers, but no message has arrived yet [ros.silent]"
_RECENT_SECONDS = 10


@dataclass(frozen=True)
class Condition:
    """One status of `/diagnostics`."""

    name: str
    level: int
    message: str
    values: dict[str, Any]


class _Rise(NamedTuple):
    """A count, and when on the steady clock it last went up."""

    total: int
    at: float


class Health:
    """Judges a capture from any thread.

    It reads only what other threads replace whole, so it takes no lock and touches no file.
    """

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._rises: dict[str, _Rise] = {}

    def conditions(self, paused: bool, silent: bool = False) -> list[Condition]:
        """The condition of the way into the WAL, and that of the tables."""
        return [self._intake(paused, silent), self._tables()]

    def _intake(self, paused: bool, silent: bool) -> Condition:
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
        level, message = self._intake_verdict(paused, silent, losing)
        return Condition("capture", level, message, values)

    def _intake_verdict(self, paused: bool, silent: bool, losing: list[str]) -> tuple[int, str]:
        if reason := self._capture.queue.drop_reason:
            return ERROR, f"dropping messages: {reason}"
        if error := self._capture.queue.spool_error:
            return WARN, f"a crash would lose what waits for the disk: {error}"
        if paused:
            return WARN, "paused"
        if silent:
            return WARN, SILENT
        if losing:
            return WARN, f"losing messages on {', '.join(losing)}"
        return OK, "capturing"

    def _tables(self) -> Condition:
        error = self._capture.error
        level = ERROR if error else OK
        notes = [error] if error else []
        values = {}
        for table in self._capture.builder.tables:
            name = table.plan.name
            counts = table.counts
            values[name] = (
                f"rows {counts.written}, flagged {counts.flagged}, "
                f"rejected {counts.quarantined}, skipped {counts.skipped}, files {counts.files}"
            )
            if table.error:
                level = ERROR
                notes.append(f"{name}: {table.error}")
            elif self._rose_lately(f"table {name}", counts.quarantined):
                level = max(level, WARN)
                notes.append(f"{name} is rejecting messages")
        return Condition("tables", level, "; ".join(notes) or "writing", values)

    def _rose_lately(self, name: str, total: int) -> bool:
        now = time.monotonic()
        last = self._rises.get(name, _Rise(total, -math.inf))
        rise = _Rise(total, now if total > last.total else last.at)
        self._rises[name] = rise
        return now - rise.at < _RECENT_SECONDS
