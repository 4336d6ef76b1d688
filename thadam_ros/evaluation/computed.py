"""An expression of several terms as a table of its own, which is then read like any other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.datasets.fields import DOMAINS, guess_domains
from thadam_ros.evaluation.columns import HOLDS, STEADY, Column, side_by_side
from thadam_ros.evaluation.conditions import Following
from thadam_ros.evaluation.tables import Tables
from thadam_ros.join.join import JoinOptions
from thadam_ros.join.loading import STATUS
from thadam_ros.model.arrays import Ints, timestamps, to_numpy
from thadam_ros.model.columns import TIME_COLUMNS, TIMESTAMP
from thadam_ros.signals.expression import BoundExpression, value_columns, value_signal, with_value
from thadam_ros.signals.formula import Value, compute
from thadam_ros.signals.picks import names_signal
from thadam_ros.signals.syntax import Applied, Node, is_condition
from thadam_ros.signals.terms import first_signal, has_memory, is_age, is_of_one_table, terms_of
from thadam_ros.source.rows import RunRows


def column_of(tables: Tables, label: str, node: Node) -> Column:
    """An expression, or one of its terms, with the samples that are its own."""
    signal = first_signal(node)
    matching = tables.settings.matching.with_options(signal)
    if is_of_one_table(node) or node is signal:
        return Column.of(label, node, tables.of(signal), matching)
    if is_condition(node):
        judged = _ConditionTable(tables, label, node)
        bound = BoundExpression(value_signal((), signal), judged.schema)
        return Column(label, bound, judged, HOLDS)
    operand, functions = (
        (node.operand, node.functions)
        if isinstance(node, Applied) and has_memory(node)
        else (node, [])
    )
    table = _ValueTable(tables, operand)
    bound = BoundExpression(value_signal(functions, signal), table.schema, table.formula.empty)
    return Column(label, bound, table, matching)


class Formula:
    """An expression's terms as columns, and its value where those are side by side."""

    def __init__(self, tables: Tables, node: Node) -> None:
        self._node = node
        self.columns = {
            own: column_of(tables, first_signal(own).label, own) for own in terms_of(node)
        }
        self.empty = self.value({own: own.empty for own in self.columns.values()}, 0)
        lists = [
            own
            for own in self.columns.values()
            if any(map(pa.types.is_list, own.bound.types.values())) and not own.is_age
        ]
        for own in lists if len(lists) > 1 else ():
            if names_signal(own.bound.signal, own.table.schema):
                message = "two lists may have their names in different orders; end each in [*]"
                raise own.bound.signal.source.error(message)

    def value(self, values: Mapping[Column, Value], count: int) -> Value:
        """Given those of its columns in so many rows."""
        return compute(
            self._node,
            count,
            lambda node: values[self.columns[node]] if node in self.columns else None,
        )


class _ValueTable:
    """The samples of a value's first signal, each with the value. The others are matched."""

    def __init__(self, tables: Tables, node: Node) -> None:
        if is_age(node):
            age = first_signal(node).age
            assert age
            raise age.error("an age has no samples of its own; compare it with a number")
        self.formula = Formula(tables, node)
        self._tables = tables
        self._node = node
        self._leader = next(iter(self.formula.columns.values()))
        self.dataset = self._leader.table.dataset
        self.schema = with_value(self._leader.table.schema, self.formula.empty)

    def within(self, recording: str) -> _ValueTable:
        return _ValueTable(self._tables.within(recording), self._node)

    def runs(self, names: Sequence[str]) -> Iterator[RunRows]:
        computed = value_columns(self.formula.empty.members)
        passed = [
            name
            for name in dict.fromkeys([*names, "_topic", "_position", STATUS])
            if name not in computed
        ]
        options = JoinOptions(self._tables.settings.clock, needs_all_rows=True, keeps_order=True)
        columns = list(self.formula.columns.values())
        with side_by_side(self._tables, self._leader, columns, options, [*passed, STEADY]) as (
            _,
            matched,
        ):
            for rows in matched:
                value = self.formula.value(rows.values, len(rows.is_bad))
                arrays = {name: rows.passed(name) for name in passed} | value_columns(value.members)
                arrays[STATUS] = pc.if_else(rows.is_bad, "bad", arrays[STATUS])
                series = rows.joined.series
                batch = pa.RecordBatch.from_pydict(arrays)
                yield RunRows(
                    series.key.recording, series.run, batch, to_numpy(rows.passed(STEADY))
                )


class _ConditionTable:
    """A row for each moment at which a condition is judged. It has log times, and no stamps."""

    def __init__(self, tables: Tables, label: str, node: Node) -> None:
        self._tables = tables
        self._node = node
        self._following = Following(tables, node)
        for signal, kind in self._following.kinds:
            message = (
                f"this has a series for each {kind}; choose one, or list them with thadam find"
            )
            raise signal.source.error(message)
        self.dataset = label
        texts = [(name, pa.string()) for name in ("_topic", "_time_domain", STATUS)]
        times = [(column.name, TIMESTAMP) for column in TIME_COLUMNS]
        envelope = pa.schema([*texts, *times, ("_position", pa.int64())])
        self.schema = with_value(envelope, Value({"": pa.array([], pa.bool_())}))

    def within(self, recording: str) -> _ConditionTable:
        return _ConditionTable(self._tables.within(recording), self.dataset, self._node)

    def runs(self, names: Sequence[str]) -> Iterator[RunRows]:
        for recording in self._tables.recordings:
            timeline = self._tables.source.spans[recording].timeline
            for judged in self._following.judge(recording):
                numbers = timeline.run_numbers(judged.times)
                values = judged.value.members[""].cast(pa.bool_())
                for number in np.unique(numbers).tolist():
                    own = numbers == number
                    run = timeline.runs[number - 1]
                    steady = judged.times[own]
                    rows = _moments(
                        run.log_times(steady), judged.positions[own], values.filter(own)
                    )
                    yield RunRows(recording, run, rows, steady)
        self._following.check_matched()


def _moments(log_times: Ints, positions: Ints, values: pa.Array) -> pa.RecordBatch:
    count = len(values)
    columns = dict.fromkeys(("_log_time", "_event_time"), timestamps(log_times))
    columns |= dict.fromkeys(("_header_time", "_publish_time"), pa.nulls(count, TIMESTAMP))
    columns |= {"_topic": pa.repeat("", count), STATUS: pa.repeat("good", count)}
    columns["_time_domain"] = pa.array(DOMAINS).take(guess_domains(log_times, log_times))
    return pa.RecordBatch.from_pydict(
        columns | {"_position": positions} | value_columns({"": values})
    )
