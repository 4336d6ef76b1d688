"""What follows from a recording's accounts: what it lost or rejected, and when it was whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.checks.cadence import Period
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.model.arrays import Ints, first_of, group_rows, keep_rows, nanoseconds, to_numpy
from thadam_ros.model.counts import TopicCount
from thadam_ros.model.errors import Code, Problem
from thadam_ros.model.findings import Episodes, Finding, counted, finding, format_span
from thadam_ros.model.times import DAY, LATEST, SECOND
from thadam_ros.signals.shapes import is_event_topic
from thadam_ros.source.selection import Span, intersection
from thadam_ros.store.footers import DROPS_ROWS_KEY
from thadam_ros.store.reader import Accounts, RecordingInfo
from thadam_ros.store.records import (
    QUARANTINE,
    FileEntry,
    NodeRunState,
)
from thadam_ros.store.tables import StoredTable

_FINDING_CODES = {Code.UNREAD: "damaged", Code.UNFINISHED: "unfinished", Code.STUCK: "unfinished"}
_QUARANTINE_COLUMNS = ["_log_time", "_recording", "topic", "error_code", "reason"]
_ALWAYS_HAVE_ELEMENTS = ("child_frame_id", "hardware_id")
"""Tables with these have a row for each transform or status, and a message has at least one."""
_CLOCK_SLACK = 60 * SECOND
_ENDINGS = {NodeRunState.CRASHED: "had crashed", NodeRunState.RUNNING: "had crashed"}


def why_untimed(table: StoredTable, accounts: Accounts) -> str | None:
    """Why a table's rows do not show when each message came, if they do not."""
    dropped = f"the steps of {table.dataset} drop or merge rows"
    checkpoint = accounts.checkpoints.get(table.name)
    if checkpoint is None:
        footer = table.open(table.files[0]).metadata.metadata
        return dropped if DROPS_ROWS_KEY.encode() in footer else None
    counts = checkpoint.counts
    if counts.filtered or counts.aggregated or counts.late:
        return dropped
    is_exploded = counts.rows != counts.accepted
    if is_exploded and not any(name in table.schema.names for name in _ALWAYS_HAVE_ELEMENTS):
        return f"{table.dataset} has a row for each element, and so none for an empty message"
    return None


def finding_of(problem: Problem) -> Finding:
    """A problem as `check` reports it."""
    return finding(
        _FINDING_CODES.get(problem.code, "topic_unreadable"), problem.topic, problem.text
    )


def input_findings(info: RecordingInfo) -> Iterator[Finding]:
    """What could not be read of a recording, and the topics that have nothing to read."""
    whole = None if info.start is None else Episodes.of(info.start, info.end or info.start)
    yield from map(finding_of, info.problems)
    for topic in info.empty_topics:
        if not is_event_topic(topic):
            yield finding("topic_empty", topic, f"{topic} is listed, but has no messages", whole)
    is_damaged = any(problem.code is Code.UNREAD for problem in info.problems)
    if info.start is None and not (is_damaged or info.is_unfinished):
        yield finding("topic_empty", None, "there are no messages at all", severity="error")


def loss_findings(
    accounts: Accounts, topics: Mapping[str, TopicChecks], is_whole: bool
) -> Iterator[Finding]:
    """The messages that reached no table. The counts are of the `whole` recording."""
    for topic in sorted({*topics, *accounts.topics}):
        when = topics[topic].values.after_loss if topic in topics else None
        count = accounts.topics.get(topic, TopicCount()) if is_whole else TopicCount()
        causes = [f"{count.lost:,} never reached the recorder"] if count.lost else []
        causes += [f"the recorder dropped {count.dropped:,}"] if count.dropped else []
        if causes or when:
            cause = " and ".join(causes) or "its sequence numbers have gaps"
            yield finding("messages_lost", topic, f"{topic} lost messages: {cause}", when)
    for name, checkpoint in accounts.checkpoints.items():
        counts = checkpoint.counts
        if counts.skipped and not checkpoint.unreadable and is_whole:
            message = f"{name} could not be written, and lost {counted(counts.skipped, 'message')}"
            yield finding("messages_lost", None, message)
        if counts.unstored_rejects and is_whole:
            message = (
                f"{name} rejected {counts.unstored_rejects:,} that the quarantine does not hold"
            )
            yield finding("rejected", None, message)


def reject_findings(info: RecordingInfo, accounts: Accounts, span: Span) -> Iterator[Finding]:
    """What is in the quarantine, by topic and error code."""
    episodes: dict[tuple[str, ...], Episodes] = {}
    reasons: dict[tuple[str, ...], str] = {}
    seen: set[str] = set()
    for path in info.folder.quarantine_files(info, accounts):
        with suppress(FileNotFoundError):
            for rows in info.folder.tree.open(path).iter_batches(columns=_QUARANTINE_COLUMNS):
                seen.add(str(path.parents[1].relative_to(info.folder.root / QUARANTINE)))
                times = nanoseconds(rows["_log_time"])
                is_own = to_numpy(pc.equal(rows["_recording"], info.name))
                kept = is_own & span.holds(times)
                if kept.any():
                    own = keep_rows(rows, kept)
                    for key, chosen in group_rows(own, ["topic", "error_code"]):
                        episodes.setdefault(key, Episodes()).add(times[kept][chosen])
                        reasons.setdefault(key, own["reason"][first_of(chosen)].as_py())
    for (topic, code), when in episodes.items():
        if topic not in info.left_out:
            what = f"{counted(when.count, 'reject')} in the quarantine"
            message = f"{topic} has {what}, because {reasons[topic, code]} [{code}]"
            yield finding("rejected", topic, message, when)
    for name, checkpoint in accounts.checkpoints.items():
        if checkpoint.counts.quarantine_files and name not in seen:
            message = f"{name} rejected {checkpoint.counts.quarantined:,}, whose files are gone"
            yield finding("rejected", None, message)


class Timeline:
    """The periods of one recording, and which of them each row belongs to."""

    def __init__(
        self,
        info: RecordingInfo,
        tables: Sequence[StoredTable],
        accounts: Accounts,
        span: Span,
        grace: int,
    ) -> None:
        self.incomplete: set[str] = set()
        """The tables that lack a file, other than their oldest."""
        self.downtime: list[Finding] = []
        self._folder = info.folder
        self._accounts = accounts
        self._span = span
        self._first_positions = np.array(
            [run.first_position for run in accounts.node_runs], np.int64
        )

        whole = intersection(span.stretches, [(self._whole_from(tables), self._whole_until())])
        periods = [
            Period(first, last, grace, run)
            for run, start, end in self._stretches(info)
            for first, last in intersection(whole, [(start, end)])
        ]
        long_enough = [period for period in periods if period.end - period.start > 2 * grace]
        self.periods = long_enough or sorted(periods, key=lambda p: p.end - p.start)[-1:]

    def _whole_from(self, tables: Sequence[StoredTable]) -> int:
        """A table's oldest files may have been moved away, which is no fault of the robot's."""
        ends = [self._accounts.expired_until or -LATEST]
        by_table: dict[str, list[FileEntry]] = {}
        for file in self._accounts.files:
            if file.rows and not file.is_quarantine:
                by_table.setdefault(file.key.table, []).append(file)
        skipped = len(str(self._folder.root / "x")) - 1
        for table in tables:
            present = {str(path)[skipped:] for path in table.files}
            files = sorted(by_table.get(table.name, ()), key=lambda file: file.first_position)
            first = next((i for i, file in enumerate(files) if file.path in present), 0)
            ends += [file.end for file in files[:first]]
            gone = (file for file in files[first:] if file.path not in present)
            if any(not (self._folder.root / file.path).exists() for file in gone):
                self.incomplete.add(table.name)
        return max(ends)

    def _whole_until(self) -> int:
        cursor = self._accounts.slowest_cursor
        if cursor is None:
            return LATEST
        ends = (file.end for file in self._accounts.files if file.last_position <= cursor)
        return max(ends, default=-LATEST)

    def _stretches(self, info: RecordingInfo) -> Iterator[tuple[int, int, int]]:
        """Each node run's number, start and end, cut at its pauses. 0 is for what none covers."""
        extents = self._extents()
        if not extents and not self._accounts.node_runs and info.start is not None:
            extents = {0: (info.start, info.end or info.start)}
        runs = dict(enumerate(self._accounts.node_runs, 1))
        on_wall_clock = [
            runs[number].start - _CLOCK_SLACK <= first <= runs[number].end + DAY
            for number, (first, _) in extents.items()
            if number
        ]
        before: tuple[int, str] | None = None
        for number in sorted({*extents, *runs}):
            run = runs.get(number)
            times = list(extents.get(number, ()))
            times += [run.start, run.end] if run and all(on_wall_clock) else []
            if not times:
                continue
            start = min(times)
            end = max(times)
            if before:
                self._note_downtime(before[0], start, before[1])
            before = end, _ENDINGS.get(run.state, "was stopped") if run else "was stopped"
            for pause in self._accounts.pauses:
                if run and pause.node_run == run.number:
                    self._note_downtime(pause.start, min(pause.end, end), "was paused")
                    yield number, start, min(pause.start, end)
                    start = max(start, pause.end)
            yield number, start, end

    def _note_downtime(self, start: int, end: int, why: str) -> None:
        for first, last in intersection(self._span.stretches, [(start, end)]):
            if first < last:
                message = f"nothing was recorded for {format_span(last - first)}: the node {why}"
                self.downtime.append(
                    finding("not_recording", None, message, Episodes.of(first, last))
                )

    def _extents(self) -> dict[int, tuple[int, int]]:
        """The first and the last log time of each node run's rows."""
        times: dict[int, list[int]] = {}
        for file in filter(attrgetter("rows"), self._accounts.files):
            first, last = self._node_runs_of(np.array([file.first_position, file.last_position]))
            if first == last:
                times.setdefault(int(first), []).extend((file.start, file.end))
                continue
            with suppress(FileNotFoundError):
                columns = ["_position", "_log_time"]
                for rows in self._folder.tree.open(self._folder.root / file.path).iter_batches(
                    columns=columns
                ):
                    runs = self._node_runs_of(to_numpy(rows["_position"]))
                    for run in np.unique(runs).tolist():
                        own = nanoseconds(rows["_log_time"])[runs == run]
                        times.setdefault(run, []).extend((int(own.min()), int(own.max())))
        return {run: (min(own), max(own)) for run, own in times.items()}

    def _node_runs_of(self, positions: Ints) -> Ints:
        return np.searchsorted(self._first_positions, positions, "right")

    def split(self, rows: pa.RecordBatch) -> Iterator[tuple[Period, pa.RecordBatch]]:
        """The rows of each period. Those of no period go to one that is not judged."""
        if not self._accounts.node_runs and len(self.periods) == 1:
            yield self.periods[0], rows
            return
        runs = self._node_runs_of(to_numpy(rows["_position"]))
        for run in np.flatnonzero(np.bincount(runs)).tolist():
            own = keep_rows(rows, runs == run)
            periods = [period for period in self.periods if period.node_run == run]
            starts = np.array([period.start for period in periods[1:]], np.int64)
            places = np.searchsorted(starts, nanoseconds(own["_log_time"]), "right")
            for place in np.flatnonzero(np.bincount(places)).tolist():
                period = periods[place] if periods else Period(0, 0, node_run=run)
                yield period, keep_rows(own, places == place)
