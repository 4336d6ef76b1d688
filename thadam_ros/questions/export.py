"""Signals side by side, on the samples of the first or on another time base."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.join.inputs import (
    FirstRows,
    JoinInput,
    Matching,
    Readable,
    SourceTable,
    assets_of,
    levels_of,
)
from thadam_ros.join.join import Join, JoinedBatch, JoinOptions, joined
from thadam_ros.join.loading import STATUS
from thadam_ros.model.arrays import Mask, keep_rows, nullable, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError
from thadam_ros.model.findings import counted
from thadam_ros.model.times import LATEST
from thadam_ros.model.topics import CLOCK_TOPIC, tf_topics
from thadam_ros.questions.output import Rows
from thadam_ros.questions.plot import KEY_METADATA
from thadam_ros.signals.columns import members_at
from thadam_ros.signals.mixing import Mixture
from thadam_ros.signals.series import BoundSignal, Samples, needs_origin
from thadam_ros.signals.syntax import Signal, Word, parse_signal
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.source.spool import NamedArrays, without_ids
from thadam_ros.tf.buffer import load_buffers
from thadam_ros.tf.lookup import Reach
from thadam_ros.tf.series import TfSeries

log = logging.getLogger(__name__)

_SERIES = "_series."


@dataclass(frozen=True)
class ExportQuestion:
    """The signals, and how they are put on one time base."""

    signals: Sequence[str]
    on: str | None = None
    rate: float | None = None
    clock: str | None = None
    matching: Matching = field(default_factory=Matching)
    namespace: str | None = None
    drop_bad: bool = False
    is_plot: bool = False
    """A plot draws a line for each series of the first signal, and so needs their names."""
    needs_a_pose: bool = False
    """Whether it is an error if every lookup of a TF signal fails."""


@dataclass(eq=False)
class _Column:
    """A signal, its number among the signals, and where its samples come from."""

    number: int
    bound: BoundSignal
    table: Readable
    axis: str | None = None
    """The one part to show of a quaternion, which is matched whole."""

    def value_name(self, member: str) -> str:
        """What the join calls one of its columns. The end is what shows a quaternion as one."""
        return f"{self.number}.{member}"

    def headings(self) -> dict[str, str]:
        """The heading of each of its columns, by the member."""
        label = self.bound.signal.label
        if self.axis:
            return {self.axis: label}
        return {member: f"{label}.{member}" if member else label for member in self.bound.types}


@contextmanager
def answer_export(source: Source, question: ExportQuestion) -> Iterator[Rows]:
    """A row for each sample of the first signal, of the topic `on`, or of a grid."""
    options = JoinOptions(question.clock, question.rate)
    options.check(question.matching.method)
    signals = list(map(parse_signal, question.signals))
    if not signals:
        raise UsageError("name at least one signal, such as /odom.twist.twist.linear.x")
    on = parse_signal(question.on) if question.on else None
    tables = _Tables(source, [*signals, *filter(None, [on])], question)
    columns = [
        _bind(number, signal, tables.of(signal), question.matching.with_options(signal).method)
        for number, signal in enumerate(signals)
    ]
    leader = _bind_rows(on, tables.of(on)) if on else columns[0]
    if isinstance(leader.table, SourceTable):
        source.name_absent(leader.table.table)

    # A lookup needs no sample nearby, so TF is asked at each row's own time after the join.
    lookups = [
        c
        for c in columns
        if c.bound.signal.frames and (c.table is not leader.table or question.rate)
    ]
    groups: dict[object, list[_Column]] = {}
    for column in dict.fromkeys([leader, *(c for c in columns if c not in lookups)]):
        groups.setdefault(_group_key(column, leader, question), []).append(column)
    inputs = [_input(group, question, group[0] is leader) for group in groups.values()]
    has_memory = any(column.bound.has_memory for column in lookups)
    options = options._replace(needs_moments=bool(lookups), needs_all_rows=has_memory)

    with joined(source, inputs, options, "export") as join:
        if any(one.lacks_values for one in join.inputs):
            tables.check_columns(columns)
        if question.rate and isinstance(leader.table, TfSeries):
            leader.table.forget_outcomes()
        keys = [*source.key_fields, *((level, pa.string()) for level in inputs[0].levels)]
        keys += [(name, pa.string()) for name in _series_drawn(join, question)]
        schema = _schema(keys, columns, " or ".join(join.clock_names))

        def rows() -> Iterator[pa.RecordBatch]:
            bad = 0
            for batch in join.batches():
                values = batch.keys | {n: array for own in batch.values for n, array in own.items()}
                for column in lookups:
                    values |= _looked_up(column, batch, leader.table.dataset, question.clock)
                arrays = [batch.time, batch.elapsed, *(values[name] for name, _ in keys)]
                arrays += [values[c.value_name(m)] for c in columns for m in c.headings()]
                statuses = [to_numpy(pc.equal(own[STATUS], "bad")) for own in batch.values]
                bad += int((np.any(statuses, axis=0) & batch.is_selected).sum())
                if batch.is_selected.any():
                    made = pa.RecordBatch.from_arrays(arrays, schema=schema)
                    yield keep_rows(made, batch.is_selected)
            if bad:
                what = f"{counted(bad, 'row')} with a sample that is flagged bad"
                log.warning("the answer has %s; --drop-bad leaves such samples out", what)
            for series in tables.lookups.values():
                series.conclude(question.needs_a_pose)

        yield Rows(schema, rows())


def _series_drawn(join: Join, question: ExportQuestion) -> list[str]:
    """The columns that part the lines of a plot."""
    names: list[str] = []
    while question.is_plot and not question.rate and (found := join.inputs[0].mixture.mixed(names)):
        names.append(found[0])
    return [_SERIES + name for name in names]


class _Tables:
    """Loads what some signals need, and finds each one's table."""

    def __init__(self, source: Source, signals: Sequence[Signal], question: ExportQuestion) -> None:
        self.lookups: dict[object, TfSeries] = {}
        self._stored: dict[str, SourceTable] = {}
        self._source = source
        self._matching = question.matching
        needs_tf = any(signal.frames for signal in signals)
        names = [signal.source.text for signal in signals if not signal.frames]
        names += tf_topics(question.namespace) if needs_tf else ()
        names += [CLOCK_TOPIC] if question.clock == "sim" else []
        source.load_named(names, with_fixes=any(map(needs_origin, signals)))
        self._buffers = load_buffers(source, question.namespace) if needs_tf else {}

    def check_columns(self, columns: Sequence[_Column]) -> None:
        """Refuse them if they would leave out a recording in which a topic is of another type."""
        for stored in self._stored.values():
            read = (own.bound.members.values() for own in columns if own.table is stored)
            self._source.check_columns(stored.table, [name for own in read for name in own])

    def of(self, signal: Signal) -> Readable:
        """The rows that a signal is made from."""
        tolerance = self._matching.with_options(signal).tolerance
        try:
            if signal.frames is None:
                table = self._source.table(signal.source.text)
                return self._stored.setdefault(table.name, SourceTable(self._source, table))
            reach = Reach() if tolerance is None else Reach(LATEST, tolerance)
            key = signal.frames, reach
            if key not in self.lookups:
                self.lookups[key] = TfSeries(self._source, self._buffers, signal.frames, reach)
            return self.lookups[key]
        except UsageError as error:
            raise signal.error(signal.source.at, str(error)) from None


def _bind(number: int, signal: Signal, table: Readable, method: str = "") -> _Column:
    bound = BoundSignal(signal, table.schema)
    prefix = [word.text for word in signal.path[:-1]]
    axes = members_at(table.schema.names, prefix).keys()
    if method == "linear" and not signal.functions and axes == set("xyzw") and signal.path:
        whole = BoundSignal(replace(signal, path=signal.path[:-1]), table.schema)
        return _Column(number, whole, table, signal.path[-1].text)
    return _Column(number, bound, table)


def _bind_rows(on: Signal, table: Readable) -> _Column:
    """What gives the rows and no column. Without a path of its own, that is each message."""
    return _bind(
        -1, on if on.path or on.functions else replace(on, path=[Word("_log_time", 0)]), table
    )


def _sample_key(column: _Column) -> object:
    """Equal for signals that have the same rows as their samples."""
    signal = column.bound.signal
    tests = frozenset((test.column.text, test.value.text) for test in signal.tests)
    if not column.bound.key_lists:
        return id(column.table), tests
    return id(column.table), tests, column.bound.key_lists, tuple(p.word.text for p in signal.picks)


def _group_key(column: _Column, leader: _Column, question: ExportQuestion) -> object:
    """Equal for signals that are matched as one, and so stay together even if times repeat."""
    matching = question.matching.with_options(column.bound.signal)
    gives_the_rows = not question.rate and _sample_key(column) == _sample_key(leader)
    return _sample_key(column), None if gives_the_rows else matching


def _input(group: Sequence[_Column], question: ExportQuestion, is_first: bool) -> JoinInput:
    table = group[0].table
    shown = [column for column in group if column.number >= 0]
    mixture = Mixture(table.schema)
    told_by = [*mixture.columns, *mixture.frame]
    drawn = told_by if question.is_plot and is_first and not question.rate else []
    levels = levels_of(table.schema)
    apart_by = [*levels, "_topic"]  # Several topics may share a table.

    def samples(column: _Column, part: RunRows) -> Samples:
        bound = column.bound
        names = apart_by if bound.has_memory else levels if bound.has_state else []
        return part.samples(bound, assets_of(part.rows, names))

    def pick(part: RunRows) -> tuple[Mask, NamedArrays]:
        values: NamedArrays = {}
        for column in group:
            kept, members = samples(column, part)
            values |= {column.value_name(member): array for member, array in members.items()}
        if not shown and isinstance(table, SourceTable):
            kept, values = first_of_each(part, kept), {}
        envelope = {STATUS: STATUS} | {_SERIES + name: name for name in drawn}
        return kept, values | {key: part.rows[own].filter(kept) for key, own in envelope.items()}

    def after_reading() -> None:
        for column in group:
            column.bound.check_matched()

    first_of_each = FirstRows()
    types = {c.value_name(m): kind for c in shown for m, kind in c.bound.types.items()}
    names = [
        name for c in shown if not c.bound.signal.functions for name in c.bound.members.values()
    ]
    return JoinInput(
        " and ".join(column.bound.signal.label for column in shown or group),
        table,
        [name for column in group for name in column.bound.columns],
        pick,
        types | dict.fromkeys([STATUS, *(_SERIES + name for name in drawn)], pa.string()),
        question.matching.with_options(group[0].bound.signal),
        {c.value_name(m): turn for c in shown for m, turn in c.bound.periods.items()},
        after_reading,
        shown=[*names, *drawn] if shown else told_by,
        drops_bad=question.drop_bad,
        hides_joints="name" not in names and any(c.bound.takes_all_joints for c in shown),
    )


def _looked_up(column: _Column, batch: JoinedBatch, rows_of: str, clock: str | None) -> NamedArrays:
    """A TF signal at each row's moment."""
    series = column.table
    moments = batch.moments
    assert isinstance(series, TfSeries)
    assert moments
    recording, run, asset = batch.series.key
    is_obeyed = clock in ("header", "event", "sim")
    asked = series.lookups_for((recording, run), moments, rows_of, is_obeyed)
    part = series.rows_at(
        (recording, run), batch.series.run, moments.log_times, asked, batch.is_selected
    )
    kept, members = part.samples(column.bound, [repr(asset)] * len(part.rows) if asset else None)
    places = nullable(np.cumsum(kept) - 1, ~kept)
    return {column.value_name(member): values.take(places) for member, values in members.items()}


def _schema(
    keys: Sequence[tuple[str, pa.DataType]], columns: Sequence[_Column], clock: str
) -> pa.Schema:
    fields = [pa.field("time", TIMESTAMP), pa.field("t", pa.float64(), metadata={"clock": clock})]
    fields += [pa.field(name, kind, metadata=KEY_METADATA) for name, kind in keys]
    for column in columns:
        for member, heading in column.headings().items():
            if heading in (known.name for known in fields):
                message = (
                    f"the column {heading!r} is there already; name this one, as in x={heading}"
                )
                raise column.bound.signal.error(0, message)
            fields.append(pa.field(heading, without_ids(column.bound.types[member])))
    return pa.schema(fields)
