"""A running capture's condition, in the terms of ROS diagnostics but without ROS."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from thadam_ros.engine.live.capture import Capture
from thadam_ros.engine.live.topic_counts import describe_loss

OK, WARN, ERROR = range(3)
DEAF = "topics have publishers, but no message has arrived yet [ros.silent]"
_RECENT_SECONDS = 10


@dataclass(frozen=True)
class Condition:
    name: str
    level: int
    message: str
    values: dict[str, Any]


class Health:
    """Reads only what other threads replace whole, so it takes no lock and touches no file."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._totals: dict[str, tuple[int, float]] = {}

    def conditions(self, paused: bool, deaf: bool = False) -> list[Condition]:
        capture = self._capture
        topics = {topic: count.summary() for topic, count in capture.tables.counts().items()}
        losses = {
            t: (c["dropped"] or 0) + (c["lost_upstream_at_least"] or 0) for t, c in topics.items()
        }
        losing = [topic for topic, total in losses.items() if self._rose(f"topic {topic}", total)]
        level, message = OK, "capturing"
        if capture.intake.refusal:
            level, message = ERROR, f"dropping messages: {capture.intake.refusal}"
        elif exposure := capture.intake.exposure:
            level, message = WARN, f"a crash would lose what waits for the disk: {exposure}"
        elif paused:
            level, message = WARN, "paused"
        elif deaf:
            level, message = WARN, DEAF
        elif losing:
            level, message = WARN, f"losing messages on {', '.join(losing)}"
        values: dict[str, Any] = {
            "wal_bytes": capture.wal.size,
            "queued_bytes": capture.intake.queued,
            "free_disk_bytes": capture.free_bytes,
        }
        for topic, count in topics.items():
            values[topic] = (
                f"received {count['received']}, dropped {count['dropped']}, "
                f"lost upstream {describe_loss(count)}"
            )
        return [Condition("capture", level, message, values), self._tables()]

    def _tables(self) -> Condition:
        level, notes, values = OK, [], {}
        for table in self._capture.tables.tables:
            counts = (table.chain or table.checkpoint).counts
            rejected = counts.rejected + counts.rows_rejected
            values[table.plan.name] = (
                f"rows {counts.written}, flagged {counts.uncertain + counts.bad}, "
                f"rejected {rejected}, skipped {counts.skipped}, files {counts.files}"
            )
            if table.trouble:
                level = ERROR
                notes.append(f"{table.plan.name}: {table.trouble}")
            elif self._rose(f"table {table.plan.name}", rejected):
                level = max(level, WARN)
                notes.append(f"{table.plan.name} is rejecting messages")
        return Condition("tables", level, "; ".join(notes) or "writing", values)

    def _rose(self, name: str, total: int) -> bool:
        """Whether a count has gone up lately."""
        before, at = self._totals.get(name, (total, -float("inf")))
        at = time.monotonic() if total > before else at
        self._totals[name] = total, at
        return time.monotonic() - at < _RECENT_SECONDS
