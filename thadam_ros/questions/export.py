"""Signals side by side, on the samples of the first or on another time base."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.join.inputs import (
    JoinInput,
    Matching,
    NamedArrays,
    Readable,
    assets_of,
    levels_of,
    without_ids,
)
from thadam_ros.join.join import JoinedBatch, check_join_options, joined
from thadam_ros.model.arrays import Mask, is_null, nullable, split_by, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError
from thadam_ros.model.topics import CLOCK_TOPIC, tf_topics
from thadam_ros.questions.output import Rows
from thadam_ros.signals.series import BoundSignal
from thadam_ros.signals.syntax import Signal, Word, parse_signal
from thadam_ros.source.source import Source
from thadam_ros.tf.buffer import load_buffers
from thadam_ros.tf.lookup import TfSeries, envelope

_STAMP = "_header_time"


@dataclass(frozen=True)
class ExportQuestion:
    """The signals, and how they are put on one time base."""

    signals: Sequence[str]
    on: str | None = None
    rate: float | None = None
    clock: str | None = None
    matching: Matching = field(default_factory=Matching)
    namespace: str | None = None


@dataclass(eq=False)
class _Column:
    """A signal, its number among the signals, and where its samples come from."""

    number: int
    bound: BoundSignal
    table: Readable

    def value_name(self, member: str) -> str:
        """What the join calls one of its columns. The end is what shows a quaternion as one."""
        return f"{self.number}.{member}"

    def headings(self) -> dict[str, str]:
        """The heading of each of its columns, by the member."""
        label = self.bound.signal.label
        return {member: f"{label}.{member}" if member else label for member in self.bound.types}


@contextmanager
def answer_export(source: Source, question: ExportQuestion) -> Iterator[Rows]:
    """A row for each sample of the first signal, of the topic `on`, or of a grid."""
    check_join_options(question.clock, question.matching.method, question.rate)
    signals = list(map(parse_signal, question.signals))
    if not signals:
        raise UsageError("name at least one signal, such as /odom.twist.twist.linear.x")
    on = parse_signal(question.on) if question.on else None
    tables = _Tables(source, [*signals, *filter(None, [on])], question)
    columns = [_bind(number, signal, tables.of(signal)) for number, signal in enumerate(signals)]
    leader = _bind_rows(on, tables.of(on)) if on else columns[0]

    # A lookup needs no sample nearby, so TF is asked at each row's own time after the join.
    lookups = [
        c
        for c in columns
        if c.bound.signal.frames and (c.table is not leader.table or question.rate)
    ]
    groups: dict[object, list[_Column]] = {}
    for column in dict.fromkeys([leader, *(c for c in columns if c not in lookups)]):
        groups.setdefault(_group_key(column, leader, question), []).append(column)
    inputs = [_input(group, question.matching) for group in groups.values()]
    keys = [name for name, _ in source.recording_fields]
    schema = _schema([*keys, *inputs[0].levels], columns)

    def rows(batches: Iterator[JoinedBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            values = {name: array for own in batch.values for name, array in own.items()}
            stamps = (
                batch.time if question.rate else pc.coalesce(batch.values[0][_STAMP], batch.time)
            )
            for column in lookups:
                values |= _looked_up(column, batch, stamps)
            arrays = [
                batch.time,
                batch.offset,
                *(batch.keys[key] for key in [*keys, *inputs[0].levels]),
            ]
            arrays += [values[c.value_name(member)] for c in columns for member in c.bound.types]
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)
        for series in tables.lookups.values():
            series.report_failures()

    with joined(source, inputs, question.clock, question.rate, "export") as batches:
        yield Rows(schema, rows(batches))


class _Tables:
    """Loads what some signals need, and finds each one's table."""

    def __init__(self, source: Source, signals: Sequence[Signal], question: ExportQuestion) -> None:
        self.lookups: dict[tuple[str, str], TfSeries] = {}
        self._source = source
        needs_tf = any(signal.frames for signal in signals)
        names = [signal.source.text for signal in signals if not signal.frames]
        names += tf_topics(question.namespace) if needs_tf else ()
        names += [CLOCK_TOPIC] if question.clock == "sim" else []
        source.load_named(names)
        self._buffers = load_buffers(source, question.namespace) if needs_tf else {}

    def of(self, signal: Signal) -> Readable:
        """The rows that a signal is made from."""
        try:
            if signal.frames is None:
                return self._source.table(signal.source.text)
            if signal.frames not in self.lookups:
                self.lookups[signal.frames] = TfSeries(self._source, self._buffers, *signal.frames)
            return self.lookups[signal.frames]
        except UsageError as error:
            raise signal.error(signal.source.at, str(error)) from None


def _bind(number: int, signal: Signal, table: Readable) -> _Column:
    return _Column(number, BoundSignal(signal, table.schema), table)


def _bind_rows(on: Signal, table: Readable) -> _Column:
    """What gives the rows and no column. Without a path of its own, that is each message."""
    return _bind(
        -1, on if on.path or on.functions else replace(on, path=[Word("_log_time", 0)]), table
    )


def _sample_key(column: _Column) -> object:
    """Equal for signals that have the same rows as their samples."""
    signal = column.bound.signal
    tests = frozenset((test.column.text, test.value.text) for test in signal.tests)
    if all(pick.place is not None for pick in signal.picks):
        return id(column.table), tests
    return id(column.table), tests, column.bound.key_lists, tuple(p.word.text for p in signal.picks)


def _group_key(column: _Column, leader: _Column, question: ExportQuestion) -> object:
    """Equal for signals that are matched as one, and so stay together even if times repeat."""
    matching = question.matching.with_options(column.bound.signal)
    gives_the_rows = not question.rate and _sample_key(column) == _sample_key(leader)
    return _sample_key(column), None if gives_the_rows else matching


def _input(group: Sequence[_Column], matching: Matching) -> JoinInput:
    table = group[0].table
    asset_columns = ["_recording", *levels_of(table.schema)]
    has_memory = any(column.bound.has_memory for column in group)
    is_one_per_message = [column.number for column in group] == [
        -1
    ] and "_position" in table.schema.names

    def pick(rows: pa.RecordBatch) -> tuple[Mask, NamedArrays]:
        assets = assets_of(rows, asset_columns) if has_memory else None
        values: NamedArrays = {}
        for column in group:
            kept, members = column.bound.samples(rows, assets)
            values |= {column.value_name(member): array for member, array in members.items()}
        if is_one_per_message:
            kept[kept] = np.diff(to_numpy(rows["_position"])[kept], prepend=-1) != 0
            values = {}
        return kept, values | {_STAMP: rows[_STAMP].cast(TIMESTAMP).filter(kept)}

    def after_reading() -> None:
        for column in group:
            column.bound.check_matched()

    shown = [column for column in group if column.number >= 0]
    needed = [name for column in group for name in column.bound.columns]
    return JoinInput(
        table,
        [*needed, *asset_columns, _STAMP, *(["_position"] if is_one_per_message else [])],
        pick,
        {c.value_name(m): kind for c in shown for m, kind in c.bound.types.items()}
        | {_STAMP: TIMESTAMP},
        matching.with_options(group[0].bound.signal),
        {c.value_name(""): c.bound.period for c in shown if c.bound.period},
        after_reading,
    )


def _looked_up(column: _Column, batch: JoinedBatch, stamps: pa.Array) -> NamedArrays:
    """A TF signal at each row's stamp. Rows are in order of recording."""
    series = column.table
    assert isinstance(series, TfSeries)
    timed = pa.RecordBatch.from_pydict({**batch.keys, "stamp": stamps})
    parts = []
    for recording, own in split_by(timed, "_recording"):
        times = series.on_own_clock(recording, to_numpy(own["stamp"]))
        rows = pa.RecordBatch.from_pydict(
            series.poses(recording, times) | envelope(recording, times, times)
        )
        kept, members = column.bound.samples(rows, assets_of(own, list(batch.keys)))
        places = nullable(np.cumsum(kept) - 1, ~kept | is_null(own["stamp"]))
        parts.append({member: values.take(places) for member, values in members.items()})
    return {
        column.value_name(m): pa.concat_arrays([part[m] for part in parts])
        for m in column.bound.types
    }


def _schema(keys: Sequence[str], columns: Sequence[_Column]) -> pa.Schema:
    fields = [pa.field("time", TIMESTAMP), pa.field("t", pa.float64())]
    fields += [pa.field(key, pa.string(), metadata={"role": "key"}) for key in keys]
    for column in columns:
        for member, heading in column.headings().items():
            if heading in (known.name for known in fields):
                message = (
                    f"the column {heading!r} is there already; name this one, as in x={heading}"
                )
                raise column.bound.signal.error(0, message)
            fields.append(pa.field(heading, without_ids(column.bound.types[member])))
    return pa.schema(fields)
