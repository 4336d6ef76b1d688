"""The plots that show each finding to be true, from a second look at the rows that it is about."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.checks.judging import Verdict
from thadam_ros.checks.numbers import numbers_of
from thadam_ros.checks.reading import STAMP, UNREADABLE, CheckedTable
from thadam_ros.checks.series import Subject
from thadam_ros.checks.signals import SignalRules
from thadam_ros.checks.values import MALFORMED
from thadam_ros.model.arrays import (
    Array,
    floats_of,
    group_rows,
    keep_rows,
    leaves,
    nanoseconds,
    split_rows,
    to_numpy,
)
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.findings import Evidence, Finding
from thadam_ros.model.levels import DIAGNOSTIC_LEVELS, LOG_LEVELS
from thadam_ros.model.times import SECOND, YEAR_2000
from thadam_ros.model.topics import is_static_tf
from thadam_ros.pages.lines import Line, Plain
from thadam_ros.reports.traces import Traces, drawn_spans
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.syntax import Node
from thadam_ros.timing.survey import surveyed_columns

_MAX_LINES = 16
_MOST_POINTS = 6000
_LEAST_MARGIN = 1.5
_CLOSE_UP = 4
_SEEN_CLOSE_UP = ("stamp_repeated", "tf_two_publishers")
"""These show from one message to the next, so only their first seconds are in view."""
_SEEN_ALONE = ("pose_jump", "values_frozen")
"""Their fields may lie much further apart than the fault is large, so one is shown at first."""


class _Rows(NamedTuple):
    """Some of the rows that a finding is about."""

    topic: str
    shape: TableShape
    rows: pa.RecordBatch
    names: Sequence[str]
    origin: int

    def by_series(self) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Those of each series, after its name."""
        for key, rows in split_rows(self.rows, self.shape.series):
            name = " to ".join(filter(None, key))
            yield f"{self.topic} ({name})" if name else self.topic, rows


_Values = Iterator[tuple[str, pa.RecordBatch, Array]]
"""For each line, its name, its rows and their values."""


def _log_milliseconds(part: _Rows) -> _Values:
    rows = keep_rows(part.rows, np.diff(to_numpy(part.rows["_position"]), prepend=-1) != 0)
    yield part.topic, rows, (nanoseconds(rows["_log_time"]) - part.origin) / 1e6


def _stamps(part: _Rows) -> _Values:
    """A stamp of the wall clock is counted from the recording's start."""
    column = surveyed_columns(part.shape.schema)[-1]
    for name, rows in part.by_series():
        stamps = nanoseconds(rows[STAMP if column == "_header_time" else column])
        yield name, rows, np.where(stamps < YEAR_2000, stamps, stamps - part.origin) / SECOND


def _stamp_milliseconds(part: _Rows) -> _Values:
    return ((name, rows, seconds * 1000) for name, rows, seconds in _stamps(part))


def _offsets(part: _Rows) -> _Values:
    for name, every in part.by_series():
        rows = keep_rows(every, nanoseconds(every["_header_time"]) != 0)
        yield (
            name,
            rows,
            (nanoseconds(rows["_header_time"]) - nanoseconds(rows["_log_time"])) / SECOND,
        )


def _latencies(part: _Rows) -> _Values:
    return ((name, rows, -1000 * seconds) for name, rows, seconds in _offsets(part))


def _fields(part: _Rows) -> _Values:
    shape = part.shape
    poses = [name for name in shape.numbers if name.startswith(("pose.", "transform.", "position"))]
    numbers = numbers_of(part.rows, shape)
    for name in part.names or poses:
        values, are_there = numbers.get(name) or (floats_of(part.rows[name]), None)
        kept = np.ones(len(values), bool) if are_there is None else are_there
        is_list = pa.types.is_list(part.rows[name].type)
        yield f"the sum of {name}" if is_list else name, keep_rows(part.rows, kept), values[kept]


def _levels(part: _Rows) -> _Values:
    for (name,), rows in split_rows(part.rows, (part.shape.log or part.shape.diagnostic)[:1]):
        yield name, rows, part.shape.levels(floats_of(rows["level"]))


def _reasons(part: _Rows) -> _Values:
    for (status, reason), rows in split_rows(part.rows, ["_quality_status", "_quality_reason"]):
        if status == "bad" or reason in MALFORMED:
            yield reason, rows, np.zeros(len(rows))


def _parents(part: _Rows) -> _Values:
    for (parent,), rows in split_rows(part.rows, part.shape.frame):
        yield f"{parent}, on {part.topic}", rows, np.zeros(len(rows))


def _transforms(part: _Rows) -> _Values:
    for name in part.shape.transform:
        yield f"{name.partition('.')[2]} on {part.topic}", part.rows, floats_of(part.rows[name])


class _Plot(NamedTuple):
    """One kind of plot. `look` has more for plots.js."""

    title: str
    unit: str
    values: Callable[[_Rows], _Values] = lambda _: iter(())
    shows_steps: bool = False
    look: Plain = {}


_TICKS = {"kind": "strips"}
_STEPS = {"floor": [0], "apart": True}
_PARENTS = _Plot("When each parent is sent", "", _parents, look=_TICKS)
_FIELDS = _Plot("Values on {}", "", _fields, look={"marksNaN": True})
_TRANSFORMS = _Plot(
    "The parts of the transform that differ", "m, or part of a quaternion", _transforms
)
_PLOTS: Mapping[str, Sequence[_Plot]] = {
    "intervals": [_Plot("Time between messages on {}", "ms", _log_milliseconds, True, _STEPS)],
    "stamps": [_Plot("Stamps on {}", "s", _stamps)],
    "stamp steps": [_Plot("Time between stamps on {}", "ms", _stamp_milliseconds, True, _STEPS)],
    "offsets": [_Plot("Stamp less log time", "s", _offsets)],
    "latency": [_Plot("Latency on {}: log time less stamp", "ms", _latencies)],
    "fields": [_FIELDS],
    "quality": [_Plot("Rows of {} that are flagged", "", _reasons, look=_TICKS), _FIELDS],
    "levels": [_Plot("Levels on {}", "", _levels, look={"apart": True})],
    "edge": [_PARENTS, _TRANSFORMS],
    "signal": [_Plot("The signal, and its limit", "", look={"marksNaN": True})],
    "condition": [_Plot("The signals of the condition", "")],
    "log time": [_Plot("What the log clock showed", "s from its start")],
}


class _Sketch:
    """The lines of one finding's evidence, as its rows come."""

    def __init__(self, found: Finding, verdict: Verdict, traces: Traces, points: int) -> None:
        self.evidence = found.evidence or Evidence("intervals")
        self.view = _view(found, traces)
        self.topic = found.topic or ""
        topics = verdict.checks.topics
        if self.evidence.kind == "stamps" and not found.topic:
            fullest = max(
                topics, key=lambda own: (bool(topics[own].clocks), topics[own].messages), default=""
            )
            self.topic = verdict.reader.span.timeline.clock_topic or fullest
        self.tables = {topic: topics[topic].table for topic in self._topics() if topic in topics}
        """The table that has each of its topics."""
        for table in verdict.reader.tables:
            self.tables |= {self.topic: table} if table.name == self.evidence.table else {}
        self._traces = traces
        self._is_seen_alone = found.code in _SEEN_ALONE
        self._points = min(points, _MOST_POINTS)
        self._plots = _PLOTS.get(self.evidence.kind, [])
        self._lines: list[dict[str, Line]] = [{} for _ in self._plots]
        self._last: dict[str, Array] = {}
        self._held: set[str] = set()
        self._is_log = any(table.shape.log for table in self.tables.values())

    def _topics(self) -> list[str]:
        kind = self.evidence.kind
        if kind == "edge":
            moving = self.topic.removesuffix("_static")
            return [moving, f"{moving}_static"]
        beside = self.evidence.names if kind == "offsets" else ()
        return (
            [self.topic, *beside] if kind not in ("signal", "condition", "log time", "tree") else []
        )

    def add_rows(self, topic: str, shape: TableShape, rows: pa.RecordBatch) -> None:
        """Take in the next rows of one of its topics."""
        series = self.evidence.series
        if series and not (self.evidence.kind == "offsets" and topic in self.evidence.names):
            rows = _of_series(rows, shape, series)
        part = _Rows(topic, shape, rows, self.evidence.names, self._traces.origin)
        for number, plot in enumerate(self._plots if len(rows) else ()):
            for name, own, values in plot.values(part):
                self.add(name, self._traces.seconds(nanoseconds(own["_log_time"])), values, number)
                self._held |= {name} if is_static_tf(topic) else set()

    def add(self, name: str, seconds: Array, values: Array, plot: int = 0) -> None:
        """Take in the next points of a line."""
        lines = self._lines[plot]
        if self._plots[plot].shows_steps and len(values):
            known = np.append(self._last.get(name, np.zeros(0)), values)
            self._last[name] = values[-1:]
            values = np.diff(known).round(6)
            seconds = seconds[len(seconds) - len(values) :]
        if len(values) and (name in lines or len(lines) < _MAX_LINES):
            lines.setdefault(name, Line(self._points, self.view)).add(seconds, values)

    def panels(self) -> list[Plain]:
        """Those that have anything to show."""
        shown = [
            _telling(plot, lines) for plot, lines in zip(self._plots, self._lines, strict=True)
        ]
        most = self._points // max(2 * sum(map(len, shown)), 1)
        subject = Subject(self.topic, "", self.evidence.series)
        panels = []
        for plot, lines in zip(self._plots, shown, strict=True):
            rows = [self._as_sent(line.plain(name, most)) for name, line in lines.items()]
            if plot.look is _TICKS:
                rows = [self._as_ticks(row) for row in rows]
            if rows:
                panel = {"kind": "lines", "title": plot.title.format(subject), "rows": rows}
                panels.append(panel | {"axes": ["", plot.unit]} | plot.look | self._look(rows))
        return panels

    def _as_ticks(self, row: Plain) -> Plain:
        """A static parent holds until another is sent."""
        if not row.get("held"):
            return {"label": row["label"], "ticks": row["x"]}
        others = (line.x for name, line in self._lines[0].items() if name in self._held)
        later = [time for times in others for time in times.tolist() if time > row["x"][-2] + 1]
        times = [[row["x"][0], min(later, default=row["x"][-1])]]
        return {
            "label": row["label"],
            "spans": [{"times": times, "tone": "note", "text": "static"}],
        }

    def _as_sent(self, row: Plain) -> Plain:
        """A static transform holds until the next, and to the end."""
        if row["label"] not in self._held:
            return row
        end = max(float(self._traces.edges[-1]), row["x"][-1])
        return row | {
            "x": [*row["x"], end],
            "y": [*row["y"], row["y"][-1]],
            "gaps": [],
            "held": True,
        }

    def _look(self, rows: Sequence[Plain]) -> Plain:
        look: Plain = {} if self.evidence.limit is None else {"limit": self.evidence.limit}
        if self._is_seen_alone:
            look["showsFirst"] = True
        if self.evidence.kind == "levels":
            levels = LOG_LEVELS if self._is_log else DIAGNOSTIC_LEVELS
            look |= {"levels": levels, "floor": list(levels)}
        if self.evidence.kind in ("fields", "quality", "signal") and any(
            None in row.get("y", ()) for row in rows
        ):
            look["note"] = "A cross marks a value that is NaN or infinite."
        return look


def _of_series(
    rows: pa.RecordBatch, shape: TableShape, series: Mapping[str, str]
) -> pa.RecordBatch:
    """A frame's name may have a slash before it."""
    wanted = [value.removeprefix("/") for value in series.values()]
    kept = np.zeros(len(rows), bool)
    for key, own in group_rows(rows, shape.find(lambda _: True, *series)):
        kept[own] = [value.removeprefix("/") for value in key] == wanted
    return keep_rows(rows, kept)


def _telling(plot: _Plot, lines: dict[str, Line]) -> dict[str, Line]:
    """Of an edge, only a parent or a part of its transform that is not always the same is drawn."""
    if plot is _PARENTS:
        return lines if len(lines) > 1 else {}
    values: dict[str, set[float]] = {}
    for name, line in lines.items():
        values.setdefault(name.partition(" ")[0], set()).update(line.y.tolist())
    return {
        name: line
        for name, line in lines.items()
        if plot is not _TRANSFORMS or len(values[name.partition(" ")[0]]) > 1
    }


def _view(found: Finding, traces: Traces) -> tuple[float, float] | None:
    """The seconds around a finding's first stretch of time."""
    if not found.spans:
        return None
    start, end = map(traces.seconds, found.spans[0])
    end = min(end, start + _CLOSE_UP) if found.code in _SEEN_CLOSE_UP else end
    first, last = float(traces.edges[0]), float(traces.edges[-1])
    margin = max((end - start) / 4, min(_LEAST_MARGIN, (last - first) / 10))
    before = min(margin, max(start - first, 0) + margin / 10)
    after = min(margin, max(last - end, 0) + margin / 10)
    return round(start - before, 4), round(end + after, 4)


def evidence_of(
    verdict: Verdict,
    findings: Sequence[Finding],
    traces: Traces,
    signals: SignalRules,
    points: int,
) -> list[Plain]:
    """For each finding, its spans and its plots. They share this many points.

    Where there are no plots, the page shows the rates of all topics.
    """
    each = points // max(len(findings), 1)
    sketches = [_Sketch(found, verdict, traces, each) for found in findings]
    for table in verdict.reader.tables:
        _draw_rows(verdict, table, [own for own in sketches if table in own.tables.values()])
    plain: list[Plain] = []
    for found, sketch in zip(findings, sketches, strict=True):
        kind = sketch.evidence.kind
        if kind in ("signal", "condition"):
            _draw_signals(verdict, sketch, traces, signals)
        elif kind == "log time":
            _draw_log_clock(verdict, sketch, traces)
        own = {"view": sketch.view, "spans": drawn_spans(found, traces), "tone": found.severity}
        panels = sketch.panels()
        is_tree = kind == "tree"
        plain.append(own | {"panels": panels, "tree": is_tree} if panels or is_tree else own)
    return plain


def _draw_rows(verdict: Verdict, table: CheckedTable, sketches: Sequence[_Sketch]) -> None:
    names = [*table.shape.columns, surveyed_columns(table.shape.schema)[-1]]
    with suppress(*UNREADABLE):  # A finding says so.
        for topic, _, rows in verdict.reader.rows(table, names) if sketches else ():
            for sketch in sketches:
                if sketch.tables.get(topic) is table:
                    sketch.add_rows(topic, table.shape, rows)


def _draw_signals(verdict: Verdict, sketch: _Sketch, traces: Traces, signals: SignalRules) -> None:
    expression = parse_expression(sketch.evidence.names[0])
    drawn: dict[str, Node] = {expression.label: expression.root}
    if sketch.evidence.kind == "condition":
        drawn = {own.label: own for own in expression.signals}
    for label, node in drawn.items():
        with suppress(ThadamError):  # Such as an age, which has no samples.
            for times, members in signals.samples(verdict.reader, node):
                for member, column in members.items():
                    values, rows = leaves(column)
                    if holds_numbers(values.type):
                        seconds = traces.seconds(times if rows is None else times[rows])
                        is_there = to_numpy(values.is_valid())
                        name = f"{label}.{member}".removesuffix(".")
                        sketch.add(name, seconds[is_there], floats_of(values)[is_there])


def _draw_log_clock(verdict: Verdict, sketch: _Sketch, traces: Traces) -> None:
    timeline = verdict.reader.span.timeline
    steps = [*(time for time, _ in timeline.leaps), *(run.start for run in timeline.runs[1:])]
    ends = (traces.origin + np.array(sketch.view or ()) * SECOND).astype(np.int64)
    near = [time + side * SECOND // 1000 for time in steps for side in (-1, 1)]
    times = np.unique(
        np.clip([timeline.start, timeline.end, *ends, *near], timeline.start, timeline.end)
    )
    shown = np.array([timeline.log_time(time) for time in times.tolist()])
    sketch.add("log time", traces.seconds(times), (shown - shown[0]) / SECOND)
