"""Signals side by side, on the samples of the first or on another time base."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from thadam_ros.evaluation.columns import Column, side_by_side
from thadam_ros.evaluation.computed import Formula, column_of
from thadam_ros.evaluation.tables import Settings, Tables
from thadam_ros.evaluation.wildcards import expanded
from thadam_ros.join.inputs import SourceTable
from thadam_ros.join.join import Join, JoinOptions
from thadam_ros.model.arrays import keep_rows
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError
from thadam_ros.model.findings import counted
from thadam_ros.questions.output import KEY_METADATA, Rows
from thadam_ros.signals.formula import Value
from thadam_ros.signals.mixing import Mixture
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.syntax import Expression
from thadam_ros.signals.terms import first_signal, has_wildcard, is_age
from thadam_ros.source.needs import Beyond
from thadam_ros.source.source import Source
from thadam_ros.source.spool import without_ids

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportQuestion:
    """The signals, and how they are put on one time base."""

    signals: Sequence[str]
    on: str | None = None
    rate: float | None = None
    settings: Settings = field(default_factory=Settings)
    needs_a_pose: bool = False
    """Whether it is an error if every lookup of a TF signal fails."""


class _Output(NamedTuple):
    """What an expression adds to the answer."""

    expression: Expression
    columns: Sequence[Column]
    empty: Value
    value: Callable[[Mapping[Column, Value], int], Value]

    @property
    def headings(self) -> dict[str, str]:
        label = self.expression.label
        return {own: f"{label}.{own}" if own else label for own in self.empty.members}


class Exporter:
    """Making one loads the source. It then gives any of the question's `expressions` as rows."""

    def __init__(self, source: Source, question: ExportQuestion) -> None:
        self.source = source
        self._question = question
        self._options = JoinOptions(question.settings.clock, question.rate)
        self._options.check(question.settings.matching.method)
        self.expressions = list(map(parse_expression, question.signals))
        if not self.expressions:
            raise UsageError("name at least one signal, such as /odom.twist.twist.linear.x")
        self._on = parse_expression(question.on) if question.on else None
        self._tables = Tables(source, question.settings)
        least = Beyond.NEIGHBOURS if question.rate else Beyond.NOTHING
        self._tables.load([*self.expressions, *filter(None, [self._on])], least)

    def expanded(self, expression: Expression) -> list[Expression]:
        """One for each name, if it has a `[*]`."""
        return expanded(self._tables, expression)

    def apart(self, expressions: Sequence[Expression]) -> list[list[int]]:
        """Their numbers, in groups whose rows lose no sample. An age goes with the first."""
        groups = [[0]]
        for number, own in enumerate(expressions[1:], 1):
            if self._on or self._options.rate or is_age(own.root):
                groups[0].append(number)
            else:
                groups.append([number])
        return groups

    @contextmanager
    def rows(self, expressions: Sequence[Expression], by_series: bool = False) -> Iterator[Rows]:
        """A row for each sample of the first, for each message of `on`, or for each time of a grid.

        `by_series` allows the first to have several series, and adds the keys that part those.
        Each column of values says in its metadata which of the expressions it is from, and a
        direction what a whole turn is.
        """
        outputs = [
            (number, self._output(own))
            for number, expression in enumerate(expressions)
            for own in self.expanded(expression)
        ]
        columns = [column for _, own in outputs for column in own.columns]
        leader = self._leader(expressions[0], columns[0])
        if isinstance(leader.table, SourceTable):
            self.source.name_absent(leader.table.table)
        mixture = Mixture(leader.table.schema)
        told_by = [*mixture.columns, *mixture.frame] if by_series and not self._options.rate else []

        with side_by_side(self._tables, leader, columns, self._options, told_by) as (join, matched):
            levels = [(level, pa.string()) for level in join.inputs[0].input.levels]
            keys = [*self.source.key_fields, *levels]
            series = _series_keys(join) if told_by else []
            named = [*keys, *((f"_series.{name}", pa.string()) for name in series)]
            schema = _schema(named, outputs, " or ".join(join.clock_names))

            def batches() -> Iterator[pa.RecordBatch]:
                bad = 0
                for rows in matched:
                    batch = rows.joined
                    arrays = [batch.time, batch.elapsed, *(batch.keys[name] for name, _ in keys)]
                    arrays += map(rows.passed, series)
                    for _, own in outputs:
                        arrays += own.value(rows.values, len(batch.time)).members.values()
                    bad += int((rows.is_bad & batch.is_selected).sum())
                    if batch.is_selected.any():
                        made = pa.RecordBatch.from_arrays(arrays, schema=schema)
                        yield keep_rows(made, batch.is_selected)
                self._conclude(bad)

            yield Rows(schema, batches())

    def _output(self, expression: Expression) -> _Output:
        """Ages have no samples, so what is made of those alone is computed in each row."""
        if is_age(expression.root):
            formula = Formula(self._tables, expression.root)
            return _Output(expression, list(formula.columns.values()), formula.empty, formula.value)
        column = column_of(self._tables, expression.label, expression.root)
        return _Output(expression, [column], column.empty, lambda values, _: values[column])

    def _leader(self, first: Expression, its_column: Column) -> Column:
        """With a `[*]`, any message of the topic may have some of the names."""
        tables = self._tables
        matching = tables.settings.matching
        signal = first_signal((self._on or first).root)
        if self._on and (signal is not self._on.root or signal.path or signal.functions):
            return replace(column_of(tables, self._on.label, self._on.root), is_shown=False)
        if self._on or has_wildcard(signal):
            messages = replace(signal, picks=[], functions=[])
            return Column.of_messages(messages, tables.of(signal), matching)
        if signal.age and not self._options.rate:
            raise signal.age.error(
                "at its own samples an age is 0; put another signal first, or give --rate"
            )
        return its_column

    def _conclude(self, bad: int) -> None:
        if bad:
            what = f"{counted(bad, 'row')} with a sample that is flagged bad"
            log.warning("the answer has %s; --drop-bad leaves such samples out", what)
        self._tables.conclude(self._question.needs_a_pose)


def _series_keys(join: Join) -> list[str]:
    """The columns that part the first input's series."""
    names: list[str] = []
    while found := join.inputs[0].mixture.mixed(names):
        names.append(found[0])
    return names


def _schema(
    keys: Sequence[tuple[str, pa.DataType]], outputs: Sequence[tuple[int, _Output]], clock: str
) -> pa.Schema:
    fields = [pa.field("time", TIMESTAMP), pa.field("t", pa.float64(), metadata={"clock": clock})]
    fields += [pa.field(name, kind, metadata=KEY_METADATA) for name, kind in keys]
    taken = {known.name for known in fields}
    for number, output in outputs:
        for member, heading in output.headings.items():
            if heading in taken:
                message = (
                    f"the column {heading!r} is there already; name this one, as in x={heading}"
                )
                raise output.expression.error(message)
            taken.add(heading)
            kind = without_ids(output.empty.members[member].type)
            angle = output.empty.angle(member)
            facts = {"signal": str(number)} | ({"turn": repr(angle.turn)} if angle.wraps else {})
            fields.append(pa.field(heading, kind, metadata=facts))
    return pa.schema(fields)
