"""Measuring each recording for the report, in memory that does not grow with its length."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.analysis.source import Source
from thadam_ros.analysis.tables import StoredTable
from thadam_ros.model.arrays import (
    Array,
    concat_rows,
    is_null,
    keep_rows,
    nanoseconds,
    split_by,
    to_numpy,
)
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.times import SECOND

BINS = 120
MAX_GAPS = 200
GAP_FACTOR = 5
"""A silence is a gap if it lasts this many times a topic's usual long interval."""
_LEAST_GAP = SECOND // 20
_SAMPLE_ROWS = 2000
_ENVELOPE = (
    "_recording", "_topic", "_position", "_log_time", "_publish_time", "_header_time",
    "_quality_status", "_quality_reason",
)  # fmt: skip
_POSITIONS = ("pose.pose.position.", "pose.position.", "pose_pose_position_", "pose_position_")


class RowSample:
    """Every nth row of a stream, with n doubling so that a few thousand are kept."""

    def __init__(self) -> None:
        self.rows: pa.RecordBatch | None = None
        self._step = 1
        self._seen = 0

    def add(self, rows: pa.RecordBatch) -> None:
        """Take in the stream's next rows."""
        picked = rows.take(np.arange(-self._seen % self._step, len(rows), self._step))
        self._seen += len(rows)
        self.rows = picked if self.rows is None else concat_rows([self.rows, picked])
        while len(self.rows) > 2 * _SAMPLE_ROWS:
            self.rows = self.rows.take(np.arange(0, len(self.rows), 2))
            self._step *= 2


@dataclass
class TopicFacts:
    """The timing of one topic in one recording."""

    topic: str
    dataset: str
    messages: int = 0
    first: int = 0
    last: int = 0
    position: int = -1
    counts: Array = field(default_factory=lambda: np.zeros(BINS, np.int64))
    sample: RowSample = field(default_factory=RowSample)
    longest: Array = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    """The start and the length of its longest silences."""

    def values(self, name: str) -> Array:
        """The sampled nanoseconds of `interval`, or of a latency such as `header to log`."""
        assert self.sample.rows is not None
        return to_numpy(self.sample.rows[name].drop_null())

    @property
    def rate(self) -> float | None:
        """Its mean rate in Hz, or None if its messages span no time."""
        return (
            (self.messages - 1) * SECOND / (self.last - self.first)
            if self.last > self.first
            else None
        )

    @property
    def is_periodic(self) -> bool:
        """Whether it is sent at a rate. A topic sent on events has no gaps to speak of."""
        return self.messages >= 20 and self.topic not in (
            "/rosout",
            "/tf_static",
            "/parameter_events",
        )

    @property
    def gaps(self) -> Array:
        """The start and the length of each silence that counts as a gap, the longest last."""
        usual = np.percentile(self.values("interval"), 90) if self.is_periodic else np.inf
        found: Array = self.longest[self.longest[:, 1] > max(GAP_FACTOR * usual, _LEAST_GAP)]
        return found


@dataclass
class RecordingFacts:
    """All that the report shows of one recording."""

    name: str
    start: int
    end: int
    topics: dict[str, TopicFacts] = field(default_factory=dict)
    findings: dict[tuple[str, str, str], Array] = field(default_factory=dict)
    """Rows in each time bin, by dataset, status and reason."""
    rows: Counter[str] = field(default_factory=Counter)
    paths: dict[str, RowSample] = field(default_factory=dict)
    joints: dict[str, RowSample] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        """Its length, which is never zero."""
        return max((self.end - self.start) / SECOND, 1e-3)

    def histogram(self, times: Array) -> Array:
        """How many of these times fall in each of the recording's time bins."""
        bins = (times - self.start) / (self.seconds * SECOND) * BINS
        return np.bincount(np.clip(bins.astype(np.int64), 0, BINS - 1), minlength=BINS)


def measure(
    source: Source, tables: Sequence[StoredTable], most: int
) -> tuple[list[RecordingFacts], int]:
    """The facts of the `most` latest recordings, and how many there are in all."""
    found: dict[str, RecordingFacts] = {}
    for table in tables:
        for batch in source.selected_rows(table, []):
            for name, rows in split_by(batch, "_recording"):
                times = nanoseconds(rows["_log_time"])
                facts = found.setdefault(name, RecordingFacts(name, int(times[0]), int(times[0])))
                facts.start = min(facts.start, int(times.min()))
                facts.end = max(facts.end, int(times.max()))
    chosen = {
        facts.name: facts for facts in sorted(found.values(), key=lambda facts: facts.start)[-most:]
    }
    for table in tables:
        _measure_table(source, table, chosen)
    return list(chosen.values()), len(found)


def _measure_table(
    source: Source, table: StoredTable, recordings: dict[str, RecordingFacts]
) -> None:
    types = dict(zip(table.schema.names, map(str, table.schema.types), strict=True))
    axes = [
        [p + a for a in "xy"]
        for p in _POSITIONS
        if all(types.get(p + a) in ("double", "float") for a in "xy")
    ]
    has_joints = "string" in types.get("name", "") and all(
        types.get(n, "").startswith("list") for n in ("name", "position")
    )
    drawn = axes[0] if axes else ["name", "position"] if has_joints else []
    topics: dict[tuple[str, str], TopicFacts] = {}
    for batch in source.selected_rows(table, [*_ENVELOPE, *drawn]):
        for name, own in split_by(batch, "_recording"):
            if (facts := recordings.get(name)) is None:
                continue
            facts.rows[table.dataset] += len(own)
            _count_findings(facts, table.dataset, own)
            for topic, rows in split_by(own, "_topic"):
                _time_topic(
                    facts, topics.setdefault((name, topic), TopicFacts(topic, table.dataset)), rows
                )
                if drawn:
                    valid = rows.filter(pc.not_equal(rows["_quality_status"], "bad"))
                    kept = facts.paths if axes else facts.joints
                    kept.setdefault(topic, RowSample()).add(valid.select([*drawn, "_log_time"]))
    for (name, topic), measured in topics.items():
        # A topic that feeds several datasets is judged by the one that kept most of it.
        if measured.messages > getattr(recordings[name].topics.get(topic), "messages", 0):
            recordings[name].topics[topic] = measured


def _count_findings(facts: RecordingFacts, dataset: str, rows: pa.RecordBatch) -> None:
    for reason, flagged in split_by(
        keep_rows(rows, ~is_null(rows["_quality_reason"])), "_quality_reason"
    ):
        for status, own in split_by(flagged, "_quality_status"):
            counts = facts.findings.setdefault((dataset, status, reason), np.zeros(BINS, np.int64))
            counts += facts.histogram(nanoseconds(own["_log_time"]))


def _time_topic(facts: RecordingFacts, topic: TopicFacts, rows: pa.RecordBatch) -> None:
    positions = to_numpy(rows["_position"])
    rows = keep_rows(rows, positions != np.append(topic.position, positions[:-1]))
    if not len(rows):
        return
    times = nanoseconds(rows["_log_time"])
    if not topic.messages:
        topic.first = int(times[0])
        topic.last = topic.first
    reached = np.maximum.accumulate(np.append(topic.last, times))
    silences = np.concatenate([topic.longest, np.stack([reached[:-1], np.diff(reached)], axis=1)])
    topic.longest = silences[np.argsort(silences[:, 1])[-MAX_GAPS:]]
    header, sent, logged = (
        rows[f"_{c}_time"].cast(TIMESTAMP).view(pa.int64()) for c in ("header", "publish", "log")
    )
    spans = {
        "interval": pa.array(np.diff(reached)),
        "header to publish": pc.subtract(sent, header),
        "publish to log": pc.subtract(logged, sent),
        "header to log": pc.subtract(logged, header),
    }
    topic.sample.add(pa.RecordBatch.from_pydict(spans))
    topic.counts += facts.histogram(times)
    topic.messages += len(rows)
    topic.last = int(reached[-1])
    topic.position = int(positions[-1])
