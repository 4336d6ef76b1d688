"""Bringing columns side by side on the samples of one of them, through a join."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.evaluation.tables import Tables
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
from thadam_ros.model.arrays import Mask, spread, to_numpy
from thadam_ros.model.times import LATEST
from thadam_ros.signals.calls import Members
from thadam_ros.signals.columns import members_at
from thadam_ros.signals.expression import BoundExpression
from thadam_ros.signals.formula import Value
from thadam_ros.signals.mixing import Mixture
from thadam_ros.signals.series import Samples
from thadam_ros.signals.syntax import Node, Signal, Word
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.source.spool import NamedArrays
from thadam_ros.tf.series import TfSeries

PASSED = "_passed."
STEADY = "_steady"
HOLDS = Matching("previous", LATEST)


@dataclass(eq=False)
class Column:
    """Something that is computed from each row of one table."""

    label: str
    bound: BoundExpression
    table: Readable
    matching: Matching
    axis: str | None = None
    """The one part to show of a quaternion, which is matched whole."""
    is_shown: bool = True

    @classmethod
    def of(cls, label: str, node: Node, table: Readable, matching: Matching) -> Column:
        """That of a term which is of one table, or is an age."""
        bound = BoundExpression(node, table.schema)
        if bound.signal.age:
            return cls(label, bound, table, HOLDS)
        if isinstance(node, Signal) and matching.method == "linear" and not node.functions:
            prefix = [word.text for word in node.path[:-1]]
            if node.path and members_at(table.schema.names, prefix).keys() == set("xyzw"):
                whole = BoundExpression(replace(node, path=node.path[:-1]), table.schema)
                return cls(label, whole, table, matching, node.path[-1].text)
        return cls(label, bound, table, matching)

    @classmethod
    def of_messages(cls, on: Signal, table: Readable, matching: Matching) -> Column:
        """What gives a row for each message, and no column."""
        each = replace(on, path=[Word("_log_time", 0)], age=None)
        return cls(on.label, BoundExpression(each, table.schema), table, matching, is_shown=False)

    @property
    def is_age(self) -> bool:
        """Whether it is the time since its latest sample."""
        return self.bound.signal.age is not None

    @property
    def empty(self) -> Value:
        """Its value in no rows."""
        if self.is_age:
            return Value({"": pa.array([], pa.float64())})
        empty = self.bound.empty
        return Value({"": empty.members[self.axis]}) if self.axis else empty

    def samples(self, part: RunRows) -> Samples:
        """It in its table's next rows."""
        levels = levels_of(self.table.schema)
        # Several topics may share a table.
        names = (
            [*levels, "_topic"] if self.bound.has_memory else levels if self.bound.has_state else []
        )
        return part.samples(self.bound, assets_of(part.rows, names))

    def selected_samples(self, source: Source) -> Iterator[tuple[RunRows, Members]]:
        """All of its own that are selected, after the rows that they are in."""
        if age := self.bound.signal.age:
            raise age.error("an age has no samples of its own; compare it with a number")
        for part in self.table.runs([*self.bound.columns, *levels_of(self.table.schema)]):
            kept, members = self.samples(part)
            own = part.keep(kept)
            is_in = source.spans[part.recording].holds(own.steady_times)
            yield own.keep(is_in), {name: values.filter(is_in) for name, values in members.items()}
        self.bound.check_matched()


class MatchedRows(NamedTuple):
    """Some rows, with each column's value in them."""

    joined: JoinedBatch
    values: dict[Column, Value]
    is_bad: Mask
    """Whether a row has a sample that is flagged bad."""

    def passed(self, name: str) -> pa.Array:
        """A column of the leader's table that was asked for, or its `STEADY` times."""
        return self.joined.values[0][PASSED + name]


@contextmanager
def side_by_side(
    tables: Tables,
    leader: Column,
    columns: Sequence[Column],
    options: JoinOptions,
    passed: Sequence[str] = (),
) -> Iterator[tuple[Join, Iterator[MatchedRows]]]:
    """A row for each sample of the leader, or of a grid over those."""
    # A lookup needs no sample nearby, so TF is asked at each row's own time after the join.
    lookups = [
        own
        for own in columns
        if isinstance(own.table, TfSeries) and not own.is_age
        if own.table is not leader.table or options.rate
    ]
    groups: dict[object, list[Column]] = {}
    for column in dict.fromkeys([leader, *(own for own in columns if own not in lookups)]):
        gives_the_rows = not options.rate and sample_key(column) == sample_key(leader)
        key = sample_key(column), None if gives_the_rows else column.matching
        groups.setdefault(key, []).append(column)
    inputs = [
        join_input(group, tables.settings.drop_bad, passed if group[0] is leader else ())
        for group in groups.values()
    ]
    needs_all_rows = options.needs_all_rows or any(own.bound.has_memory for own in lookups)
    options = options._replace(needs_moments=bool(lookups), needs_all_rows=needs_all_rows)

    def matched(batch: JoinedBatch) -> MatchedRows:
        values: dict[Column, Value] = {}
        for group, found, ages in zip(groups.values(), batch.values, batch.ages, strict=True):
            values |= values_of(group, found, ages)
        values |= {
            own: _looked_up(own, batch, leader.table.dataset, options.clock) for own in lookups
        }
        statuses = [to_numpy(pc.equal(own[STATUS], "bad")) for own in batch.values]
        return MatchedRows(batch, values, np.any(statuses, axis=0))

    with joined(tables.source, inputs, options) as join:
        if any(one.lacks_values for one in join.inputs):
            _check_columns(tables, columns)
        if options.rate and isinstance(leader.table, TfSeries):
            leader.table.forget_outcomes()
        yield join, map(matched, join.batches())


def values_of(group: Sequence[Column], found: NamedArrays, ages: pa.Array) -> dict[Column, Value]:
    """Each column's, from what a join has found for their `join_input`."""
    values = {}
    for number, own in (pair for pair in enumerate(group) if pair[1].is_shown):
        names = () if own.is_age else own.empty.members
        members = {name: found[f"{number}.{own.axis or name}"] for name in names}
        values[own] = Value(members or {"": ages}, own.empty.angles)
    return values


def _check_columns(tables: Tables, columns: Sequence[Column]) -> None:
    """Refuse them if they would leave out a recording in which a topic is of another type."""
    for stored in dict.fromkeys(own.table for own in columns):
        if isinstance(stored, SourceTable):
            read = [name for own in columns if own.table is stored for name in own.bound.read]
            tables.source.check_columns(stored.table, read)


def sample_key(column: Column) -> object:
    """Equal for columns that have the same rows as their samples, and so stay together."""
    signal = column.bound.signal
    tests = frozenset((test.column.text, test.value.text) for test in signal.tests)
    if not column.bound.key_lists:
        return id(column.table), tests, bool(signal.frames and signal.age)
    return id(column.table), tests, column.bound.key_lists, tuple(p.word.text for p in signal.picks)


def join_input(
    group: Sequence[Column], drop_bad: bool = False, passed: Sequence[str] = ()
) -> JoinInput:
    """That of columns with the same samples. It names a value by its number and its member."""
    table = group[0].table
    shown = {number: own for number, own in enumerate(group) if own.is_shown and not own.is_age}
    mixture = Mixture(table.schema)
    kinds = {
        name: pa.int64() if name == STEADY else table.schema.field(name).type for name in passed
    }
    stored = [name for name in passed if name != STEADY]
    first_of_each = FirstRows()

    def pick(part: RunRows) -> tuple[Mask, NamedArrays]:
        values: NamedArrays = {}
        for number, column in enumerate(group):
            kept, members = column.samples(part)
            values |= {f"{number}.{member}": array for member, array in members.items()}
        if not shown and isinstance(table, SourceTable):
            kept = first_of_each(part, kept)
            values = {}
        values |= {PASSED + name: part.rows[name].filter(kept) for name in stored}
        values |= {PASSED + STEADY: pa.array(part.steady_times[kept])}
        return kept, values | {STATUS: part.rows[STATUS].filter(kept)}

    def after_reading() -> None:
        for column in group:
            column.bound.check_matched()

    types = {f"{n}.{m}": kind for n, own in shown.items() for m, kind in own.bound.types.items()}
    plain = [own.bound for own in shown.values() if isinstance(own.bound.node, Signal)]
    names = [*(name for own in plain if not own.signal.functions for name in own.read), *stored]
    return JoinInput(
        " and ".join(column.label for column in shown.values() or group),
        table,
        [*(name for column in group for name in column.bound.columns), *stored],
        pick,
        types | {STATUS: pa.string()} | {PASSED + name: kind for name, kind in kinds.items()},
        group[0].matching,
        {f"{n}.{m}": turn for n, own in shown.items() for m, turn in own.bound.periods.items()},
        after_reading,
        shown=names
        if shown and STEADY not in passed
        else [*mixture.columns, *mixture.frame, "name"],
        drops_bad=drop_bad,
        hides_joints="name" not in names
        and any(own.bound.takes_all_joints for own in shown.values()),
    )


def _looked_up(column: Column, batch: JoinedBatch, rows_of: str, clock: str | None) -> Value:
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
    values = {own: spread(members[column.axis or own], kept) for own in column.empty.members}
    return Value(values, column.empty.angles)
