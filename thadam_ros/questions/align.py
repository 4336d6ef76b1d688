"""One wide table from several datasets, on a common time base."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from thadam_ros.join.inputs import JoinInput, Matching, Readable, SourceTable, levels_of
from thadam_ros.join.join import JoinedBatch, JoinOptions, joined
from thadam_ros.model.arrays import Mask, is_null, keep_rows
from thadam_ros.model.columns import TIMESTAMP, field_id
from thadam_ros.model.errors import UsageError
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.questions.output import Rows
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.series import BoundSignal, periods_of
from thadam_ros.signals.syntax import Signal, Word
from thadam_ros.signals.validity import Validity
from thadam_ros.source.needs import Needed
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.source.spool import NamedArrays, without_ids
from thadam_ros.store.tables import StoredTable

_BY_JOINT = re.compile(r"(position|velocity|effort)[._](.+)")


@contextmanager
def answer_align(
    source: Source,
    names: Sequence[str],
    matching: Matching,
    clock: str | None,
    rate: float | None,
    drop_bad: bool,
) -> Iterator[Rows]:
    """Match the others to the rows of the first dataset, or all of them to a grid of `rate` Hz."""
    options = JoinOptions(clock, rate)
    options.check(matching.method)
    signals = [_parse(name) for name in names]
    wanted = [signal.source.text for signal in signals]
    source.load(Needed.named([*wanted, CLOCK_TOPIC] if clock == "sim" else wanted))
    datasets = [_Dataset.of(source, signal, matching, drop_bad) for signal in signals]
    if len({dataset.table.dataset for dataset in datasets}) < len(datasets):
        raise UsageError("a dataset is named twice; name each one once")
    inputs = [one for dataset in datasets for one in dataset.inputs]
    source.name_absent(datasets[0].table)
    keys = list(dict([("_recording", pa.string()), *source.key_fields]).items())
    keys += [(level, pa.string()) for level in inputs[0].levels]
    fields = [field for dataset in datasets for field in dataset.output_fields()]
    schema = pa.schema([("time", TIMESTAMP), *keys, *fields])

    def wide(batch: JoinedBatch) -> pa.RecordBatch:
        arrays = [batch.time, *(batch.keys[name] for name, _ in keys)]
        for dataset in datasets:
            places = [inputs.index(one) for one in dataset.inputs]
            values = {
                name: array for place in places for name, array in batch.values[place].items()
            }
            arrays += [*(values[field.name] for field in dataset.fields), batch.ages[places[0]]]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    with joined(source, inputs, options) as join:
        yield Rows(schema, map(wide, join.batches()))


def _parse(name: str) -> Signal:
    """A dataset with any tests and options. Without those, its name may hold any character."""
    if not re.search(r"[{:]", name):
        return Signal(name, name, Word(name, 0))
    signal = parse_expression(name).root
    if not isinstance(signal, Signal) or any(
        (signal.path, signal.picks, signal.functions, signal.frames, signal.age)
    ):
        raise UsageError(f"{name}: align takes whole datasets; use `thadam export` for signals")
    return signal


@dataclass
class _Dataset:
    """One dataset of an alignment. Its columns for each named joint are an input of their own."""

    table: StoredTable
    fields: list[pa.Field]
    inputs: list[JoinInput]

    @classmethod
    def of(cls, source: Source, signal: Signal, matching: Matching, drop_bad: bool) -> _Dataset:
        table = source.table(signal.source.text)
        schema = table.schema
        levels = levels_of(schema)
        fields = [f for f in schema if not f.name.startswith("_") and f.name not in levels]
        fields.append(schema.field("_quality_status"))
        joints = _columns_by_joint(source, table)
        of_joints = {name for columns in joints for name in columns}
        own = [field.name for field in fields if field.name not in of_joints]
        matching = matching.with_options(signal)
        readable = SourceTable(source, table)
        inputs = [_input(readable, signal, own, matching, drop_bad, is_sparse=False)]
        inputs += [
            _input(readable, signal, names, matching, drop_bad, is_sparse=True) for names in joints
        ]
        return cls(table, fields, inputs)

    def output_fields(self) -> Iterator[pa.Field]:
        """Its fields as the aligned table has them: prefixed, and with only their units."""
        for field in self.fields:
            unit = {key: value for key, value in field.metadata.items() if key == b"unit"}
            name = f"{self.table.dataset}.{field.name}"
            yield pa.field(name, without_ids(field.type), metadata=unit or None)
        yield pa.field(f"{self.table.dataset}._age", pa.float64())


def _input(
    table: Readable,
    signal: Signal,
    names: Sequence[str],
    matching: Matching,
    drop_bad: bool,
    is_sparse: bool,
) -> JoinInput:
    """If it `is_sparse`, the rows that have none of these columns are no samples."""
    tested = BoundSignal(replace(signal, path=[Word("_quality_status", 0)]), table.schema)

    validity = Validity(table.schema, names)

    def pick(part: RunRows) -> tuple[Mask, NamedArrays]:
        rows = part.rows
        kept = tested.samples(rows).rows
        if is_sparse:
            kept &= ~np.all([is_null(rows[name]) for name in names], axis=0)
        samples = keep_rows(rows, kept)
        return kept, {name: validity.measured(samples, name) for name in names}

    return JoinInput(
        ", ".join(f"{table.dataset}.{name}" for name in names) if is_sparse else table.dataset,
        table,
        [*names, *tested.columns, *validity.columns],
        pick,
        {name: table.schema.field(name).type for name in names},
        matching,
        periods_of({name: name for name in names}, table.schema),
        after_reading=tested.check_matched,
        shown=table.schema.names,
        drops_bad=drop_bad,
    )


def _columns_by_joint(source: Source, table: StoredTable) -> list[list[str]]:
    """The columns that were read `by_name`, a list for each name."""
    schema = table.schema
    origins: dict[int, str] = {}
    for folder in () if table.united else source.folders:
        for version in folder.schemas.get(table.name, ()):
            origins |= {column.id: column.origin for column in version.columns if column.origin}
    joints: dict[str, list[str]] = {}
    for field in schema:
        origin = origins.get(field_id(field))
        # Without the catalog's word, the columns of --joints-by-name are known by their names.
        generated = _BY_JOINT.fullmatch(field.name)
        if origin and origin.endswith("]"):
            joints.setdefault(origin.partition("[")[2], []).append(field.name)
        elif not origin and generated and {"name", generated[1]} <= set(schema.names):
            joints.setdefault(generated[2], []).append(field.name)
    return list(joints.values())
