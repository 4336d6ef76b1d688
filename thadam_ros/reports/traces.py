"""What the report draws of one recording, gathered as the checks read it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.checks.topics import TopicChecks
from thadam_ros.model.arrays import (
    Array,
    Ints,
    floats_of,
    group_rows,
    is_null,
    list_lengths,
    nanoseconds,
    to_numpy,
)
from thadam_ros.model.facts import Origin
from thadam_ros.model.findings import MAX_SPANS, Finding
from thadam_ros.model.levels import LOG_WARNING
from thadam_ros.model.times import DAY, SECOND
from thadam_ros.pages.lines import Line, Points
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.fixes import have_fix
from thadam_ros.signals.geometry import east_north_up
from thadam_ros.signals.shapes import TableShape
from thadam_ros.source.selection import Span

BINS = 1200
MAX_LOG_LINES = 200
_LINE_POINTS = 4000
_MAX_LINES = 400
_MAX_TICKS = 500
_MAX_CHANGES = 200

Key = tuple[str, ...]


class Flow:
    """How many messages a topic has had by each of some evenly spaced times."""

    def __init__(self, edges: Array) -> None:
        self.totals = np.zeros(len(edges))
        self.count = 0
        self.ticks: list[float] = []
        """The times of its messages, if it has few."""
        self._edges = edges
        self.first = 0.0
        self.last = 0.0

    def add(self, seconds: Array) -> None:
        """The totals are interpolated, so that a steady topic has the same rate in every bin."""
        if not len(seconds):
            return
        before = self.count
        self.count += len(seconds)
        self.ticks = [*self.ticks, *seconds.tolist()] if self.count <= _MAX_TICKS else []
        if before:
            seconds = np.maximum(np.append(self.last, seconds), self.last)
            before -= 1
        else:
            self.first = float(seconds[0])
        first = np.searchsorted(self._edges, seconds[0])
        counts = before + np.arange(len(seconds))
        self.totals[first:] = np.interp(self._edges[first:], seconds, counts)
        self.last = float(seconds[-1])


class LogLine(NamedTuple):
    """One warning or error of /rosout."""

    seconds: float
    level: int
    node: str
    text: str


class LevelChange(NamedTuple):
    """When a diagnostic took a level, and what it said."""

    seconds: float
    level: int
    text: str


class Traces:
    """An `Observer` that keeps a bounded number of points. Times are seconds from `origin`."""

    def __init__(self, span: Span, gps_origin: Callable[[], Origin | None]) -> None:
        self.origin = span.timeline.start
        start, end = span.bounds
        self.edges = np.linspace(
            self.seconds(start), self.seconds(max(end, start + 10**6)), BINS + 1
        )
        self.flows: dict[TopicChecks, Flow] = {}
        self.lines: dict[Key, Points] = {}
        """By the kind of plot, what tells its plots apart, and the line's name."""
        self.log: list[LogLine] = []
        self.log_count = 0
        self.levels: dict[str, list[LevelChange]] = {}
        self._timeline = span.timeline
        self._gps_origin = gps_origin
        self._first_fix: list[float] = []

    def seconds(self, log_time: Any) -> Any:
        """Log times as the plots show them."""
        return (log_time - self.origin) / SECOND

    def columns(self, shape: TableShape) -> list[str]:
        """What it needs of a table, beyond the checks' own columns."""
        return [*shape.joints, *shape.battery]

    def add(self, checks: TopicChecks, rows: pa.RecordBatch, times: Ints) -> None:
        """Take in a topic's next rows, of one run, and the rising times of their messages."""
        topic = checks.topic
        shape = checks.shape
        if checks not in self.flows:
            self.flows[checks] = Flow(self.edges)
        self.flows[checks].add(self.seconds(times))
        log_times = nanoseconds(rows["_log_time"])
        seconds = self.seconds(log_times)
        stamps = nanoseconds(rows["_header_time"])
        is_near = (stamps != 0) & (np.abs(log_times - stamps) < DAY)
        if is_near.any() and not checks.is_event_driven:
            self._draw(
                ("latency", "", topic), seconds[is_near], (log_times - stamps)[is_near] / 1e6
            )
        # A path that went on from one run into the next would show a move that never was.
        (run,) = self._timeline.run_numbers(log_times[:1])
        track = f"{topic}, run {run}" if len(self._timeline.runs) > 1 else topic
        if shape.position:
            self._add_path(track, shape, rows)
        if shape.joints:
            self._add_joints(topic, shape, rows, seconds)
        if shape.fix:
            self._add_track(track, shape, rows)
        for name in shape.battery:
            self._draw((name, "", topic), seconds, floats_of(rows[name]))
        if shape.log:
            self._add_log(shape, rows, seconds)
        elif shape.diagnostic:
            self._add_levels(shape, rows, seconds)

    def _draw(self, key: Key, x: Array, y: Array, both_axes: bool = False) -> None:
        if key in self.lines or len(self.lines) < _MAX_LINES:
            if key not in self.lines:
                self.lines[key] = (
                    Points(_LINE_POINTS, both_axes) if both_axes else Line(_LINE_POINTS)
                )
            self.lines[key].add(x, y)

    def _add_path(self, topic: str, shape: TableShape, rows: pa.RecordBatch) -> None:
        x, y = (floats_of(rows[name]) for name in shape.position[:2])
        for frame, own in group_rows(rows, shape.frame):
            self._draw(("path", "".join(frame), topic), x[own], y[own], both_axes=True)

    def _add_joints(
        self, topic: str, shape: TableShape, rows: pa.RecordBatch, seconds: Array
    ) -> None:
        names, positions = (rows[name] for name in shape.joints)
        lengths = list_lengths(names)
        is_whole = (lengths == list_lengths(positions)) & (lengths > 0)
        if not is_whole.any() or not holds_numbers(positions.type.value_type):
            return
        values = floats_of(positions.filter(is_whole).flatten())
        times = np.repeat(seconds[is_whole], lengths[is_whole])
        named = pa.RecordBatch.from_pydict({"name": names.filter(is_whole).flatten()})
        for (joint,), own in group_rows(named, ["name"]):
            self._draw(("joints", topic, joint), times[own], values[own])

    def _add_track(self, topic: str, shape: TableShape, rows: pa.RecordBatch) -> None:
        latitude, longitude = (floats_of(rows[name]) for name in shape.fix[:2])
        has_fix = have_fix(latitude, longitude, shape.fix_status(rows))
        if has_fix.any() and not self._first_fix:
            first = self._gps_origin() or [
                float(axis[has_fix][0]) for axis in (latitude, longitude)
            ]
            self._first_fix = [*first[:2], 0.0]
        if self._first_fix:
            fix = (
                *(np.where(has_fix, axis, np.nan) for axis in (latitude, longitude)),
                np.zeros(len(rows)),
            )
            east, north, _ = east_north_up(fix, self._first_fix)
            # The track breaks once where the fix is lost.
            kept = has_fix | np.append(("gps", "", topic) in self.lines, has_fix[:-1])
            self._draw(("gps", "", topic), east[kept], north[kept], both_axes=True)

    def _add_log(self, shape: TableShape, rows: pa.RecordBatch, seconds: Array) -> None:
        """When there are too many, the gravest are kept, and of those the first."""
        levels = shape.levels(to_numpy(rows["level"])).astype(np.int64)
        grave = np.flatnonzero((levels >= LOG_WARNING) & ~is_null(rows[shape.log[0]]))
        self.log_count += len(grave)
        for row in grave[np.argsort(-levels[grave], kind="stable")][:MAX_LOG_LINES].tolist():
            node, text = (_text(rows[name], row) for name in shape.log)
            self.log.append(LogLine(float(seconds[row]), int(levels[row]), node, text))
        self.log = sorted(self.log, key=lambda line: (-line.level, line.seconds))[:MAX_LOG_LINES]

    def _add_levels(self, shape: TableShape, rows: pa.RecordBatch, seconds: Array) -> None:
        name_column, text_column = shape.diagnostic
        levels = to_numpy(rows["level"]).astype(np.int64)
        for (name,), own in group_rows(rows, [name_column]):
            if name not in self.levels and len(self.levels) >= _MAX_LINES:
                continue
            changes = self.levels.setdefault(name, [])
            is_change = np.diff(levels[own], prepend=changes[-1].level if changes else -1) != 0
            for row in np.arange(len(rows))[own][is_change][: _MAX_CHANGES + 1].tolist():
                change = LevelChange(seconds[row], int(levels[row]), _text(rows[text_column], row))
                if len(changes) < _MAX_CHANGES:
                    changes.append(change)
                else:  # From here on, the worst level stands for the rest.
                    worst = max(changes[-1].level, int(levels[own].max()))
                    changes[-1] = LevelChange(changes[-1].seconds, worst, "it keeps changing")


def drawn_spans(found: Finding, traces: Traces, most: int = MAX_SPANS - 1) -> list[list[float]]:
    """A finding's stretches of time, in seconds. If there are too many, one covers them all."""
    spans = [(found.start, found.end)] if len(found.spans) > most else found.spans
    return [[round(traces.seconds(time), 4) for time in span] for span in spans]


def _text(column: pa.Array, row: int) -> str:
    return str(column[row].as_py() or "")[:300]
