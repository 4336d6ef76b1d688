"""The periods of a recording whose timing is judged, and what lies between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Ints, keep_rows, nanoseconds, to_numpy
from thadam_ros.model.findings import Episodes, Evidence, Finding, finding, format_span
from thadam_ros.model.times import DAY, LATEST, SECOND
from thadam_ros.source.selection import ALL_TIME, Span
from thadam_ros.store.reader import Accounts, RecordingInfo
from thadam_ros.store.records import FileEntry, NodeRunState
from thadam_ros.store.tables import StoredTable
from thadam_ros.timing.gaps import Period
from thadam_ros.timing.timeline import intersection

CLOCK_SLACK = 60 * SECOND
"""How far a log time that is on the wall clock may be from the node's own note of that."""
_ENDINGS = {NodeRunState.CRASHED: "had crashed", NodeRunState.RUNNING: "had crashed"}


class Periods:
    """Those of one recording, and which of them each row belongs to. Its times are steady."""

    def __init__(
        self,
        info: RecordingInfo,
        tables: Sequence[StoredTable],
        accounts: Accounts,
        span: Span,
        grace: int,
        is_bag: bool,
    ) -> None:
        """If it `is_bag`, it lasts as long as that does, whatever its tables have."""
        self.incomplete: set[str] = set()
        """The tables that lack a file, other than their oldest."""
        self.downtime: list[Finding] = []
        self._folder = info.folder
        self._accounts = accounts
        self._span = span
        self._timeline = span.timeline
        self._first_positions = np.array(
            [run.first_position for run in accounts.node_runs], np.int64
        )

        whole = intersection(span.stretches, [(self._whole_from(tables), self._whole_until())])
        periods = [
            Period(first, last, grace, node_run, run.number)
            for node_run, start, end in self._stretches(info, is_bag)
            for run in span.timeline.runs
            for first, last in intersection(
                intersection(whole, [(start, end)]), [span.timeline.stretch_of(run)]
            )
        ]
        long_enough = [period for period in periods if period.end - period.start > 2 * grace]
        self.periods = long_enough or sorted(periods, key=lambda p: p.end - p.start)[-1:]

    def _whole_from(self, tables: Sequence[StoredTable]) -> int:
        """A table's oldest files may have been moved away, which is no fault of the robot's."""
        expired = self._accounts.expired_until
        ends = [self._steady_from(expired) if expired else -LATEST]
        by_table: dict[str, list[FileEntry]] = {}
        for file in self._accounts.files:
            if file.rows and not file.is_quarantine:
                by_table.setdefault(file.key.table, []).append(file)
        skipped = len(str(self._folder.root / "x")) - 1
        for table in tables:
            present = {str(path)[skipped:] for path in table.files}
            files = sorted(by_table.get(table.name, ()), key=lambda file: file.first_position)
            first = next((i for i, file in enumerate(files) if file.path in present), 0)
            ends += [self._end_of(file) for file in files[:first]]
            gone = (file for file in files[first:] if file.path not in present)
            if any(not (self._folder.root / file.path).exists() for file in gone):
                self.incomplete.add(table.name)
        return max(ends)

    def _steady_from(self, log_time: int) -> int:
        """The first steady time of a log time, if the rows reach back so far."""
        times = self._timeline.stretches_between(log_time, log_time)
        return times[0][0] if times else -LATEST

    def _end_of(self, file: FileEntry) -> int:
        return self._timeline.steady_at(file.last_position, file.end)

    def _whole_until(self) -> int:
        cursor = self._accounts.slowest_cursor
        if cursor is None:
            return LATEST
        ends = (self._end_of(file) for file in self._accounts.files if file.last_position <= cursor)
        return max(ends, default=-LATEST)

    def _stretches(self, info: RecordingInfo, is_bag: bool) -> Iterator[tuple[int, int, int]]:
        """Each node run's number, start and end, cut at its pauses. 0 is for what none covers."""
        extents = {} if is_bag else self._extents()
        if not extents and not self._accounts.node_runs and info.start is not None:
            extents = {0: (self._timeline.start, self._timeline.end)}
        runs = dict(enumerate(self._accounts.node_runs, 1))
        on_wall_clock = [
            runs[number].start - CLOCK_SLACK
            <= self._timeline.log_time(first)
            <= runs[number].end + DAY
            for number, (first, _) in extents.items()
            if number
        ]
        before: tuple[int, str] | None = None
        for number in sorted({*extents, *runs}):
            run = runs.get(number)
            times = list(extents.get(number, ()))
            if run and all(on_wall_clock) and (times or not len(self._timeline.cuts)):
                times += self._steady_span(run.start, run.end, times)
            if not times:
                continue
            start = min(times)
            end = max(times)
            if before:
                self._note_downtime(before[0], start, before[1])
            before = end, _ENDINGS.get(run.state, "was stopped") if run else "was stopped"
            for pause in self._accounts.pauses:
                if run and pause.node_run == run.number:
                    paused, resumed = self._steady_span(pause.start, pause.end, [start, end])
                    self._note_downtime(paused, min(resumed, end), "was paused")
                    yield number, start, min(paused, end)
                    start = max(start, resumed)
            yield number, start, end

    def _steady_span(self, first: int, last: int, near: Sequence[int]) -> tuple[int, int]:
        """Two log times of the node's own, as steady times among those that are `near`."""
        if not len(self._timeline.cuts):
            leaps = self._timeline.runs[0].leaps
            return leaps.steady(first), leaps.steady(last)
        low, high = min(near), max(near)

        def steady(log_time: int, otherwise: int) -> int:
            times = [own for own, _ in self._timeline.stretches_between(log_time, log_time)]
            return next((own for own in times if low <= own <= high), otherwise)

        return steady(first, low), steady(last, high)

    def _note_downtime(self, start: int, end: int, why: str) -> None:
        for first, last in intersection(self._span.stretches, [(start, end)]):
            if first < last:
                message = f"nothing was recorded for {format_span(last - first)}: the node {why}"
                self.downtime.append(
                    finding("not_recording", None, message, Episodes.of(first, last))
                )

    def _extents(self) -> dict[int, tuple[int, int]]:
        """The first and the last time of each node run's rows, less the stray ones."""
        times = {run: list(own) for run, own in self._accounts.extents.items()}
        for file in filter(attrgetter("rows"), self._accounts.files):
            first, last = self._node_runs_of(np.array([file.first_position, file.last_position]))
            if first == last and self._timeline.is_plain:
                times.setdefault(int(first), []).extend((file.start, file.end))
                continue
            with suppress(FileNotFoundError):
                opened = self._folder.tree.open(self._folder.root / file.path)
                topic = "topic" if file.is_quarantine else "_topic"
                for rows in opened.iter_batches(columns=["_position", "_log_time", topic]):
                    runs = self._node_runs_of(to_numpy(rows["_position"]))
                    steady = self._span.steady_times(rows, topic)
                    if self._timeline.has_strays:
                        steady = np.clip(steady, self._timeline.start, self._timeline.end)
                    for run in np.unique(runs).tolist():
                        own = steady[runs == run]
                        times.setdefault(run, []).extend((int(own.min()), int(own.max())))
        return {run: (min(own), max(own)) for run, own in times.items()}

    def _node_runs_of(self, positions: Ints) -> Ints:
        return np.searchsorted(self._first_positions, positions, "right")

    def selected(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Those of some rows that are selected."""
        if self._span.stretches == ALL_TIME:
            return rows
        return keep_rows(rows, self._span.holds(nanoseconds(rows["_log_time"])))

    def split(self, rows: pa.RecordBatch) -> Iterator[tuple[Period, pa.RecordBatch]]:
        """The rows of each period. Those of no period go to one that is not judged."""
        if not self._accounts.node_runs and len(self.periods) == len(self._timeline.runs) == 1:
            yield self.periods[0], rows
            return
        times = nanoseconds(rows["_log_time"])
        numbers = np.stack(
            [self._node_runs_of(to_numpy(rows["_position"])), self._timeline.run_numbers(times)]
        )
        codes = numbers[0] * (len(self._timeline.runs) + 1) + numbers[1]
        for code in np.unique(codes).tolist():
            node_run, run = divmod(code, len(self._timeline.runs) + 1)
            own = keep_rows(rows, codes == code)
            periods = [own for own in self.periods if (own.node_run, own.run) == (node_run, run)]
            starts = np.array([period.start for period in periods[1:]], np.int64)
            places = np.searchsorted(starts, times[codes == code], "right")
            for place in np.flatnonzero(np.bincount(places)).tolist():
                period = periods[place] if periods else Period(0, 0, node_run=node_run, run=run)
                yield period, keep_rows(own, places == place)


def clock_findings(span: Span) -> Iterator[Finding]:
    """Where the clock was set, or the recording's time started again."""
    timeline = span.timeline
    steps = [
        (
            time,
            f"the log time leaps ahead by {format_span(leap.size)} on every topic at once",
            "log time",
        )
        for time, leap in timeline.leaps
    ]
    for run in timeline.runs[1:]:
        verb = "go" if run.cause == "stamps" else "goes"
        what = f"the {run.cause} {verb} back by {format_span(run.fall)}"
        steps.append((run.start, f"{what}, and a new run begins", run.cause))
    for time, message, cause in sorted(steps):
        if span.holds(np.array([time]))[0]:
            evidence = Evidence("log time" if cause == "log time" else "stamps")
            yield finding("clock_step", None, message, Episodes.of(time, time), evidence=evidence)
