"""The datasets that go into `align`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.analysis.interpolation import NamedArrays
from thadam_ros.analysis.tables import StoredTable, field_id
from thadam_ros.model.arrays import concat_rows, is_null, nullable, to_numpy
from thadam_ros.model.columns import INDEX_FIELD_ID, TIMESTAMP
from thadam_ros.model.errors import UsageError

_LEVEL_IDS = range(100, 200)


class AlignInput:
    """One dataset of an alignment: its keys go to DuckDB, and its fields to a scratch file."""

    def __init__(self, table: StoredTable) -> None:
        self.table = table
        schema = table.schema
        self.prefix = table.dataset
        self.levels = [field.name for field in schema if field_id(field) in _LEVEL_IDS]
        self.fields = [
            field
            for field in schema
            if not field.name.startswith("_") and field.name not in self.levels
        ]
        self.fields.append(schema.field("_quality_status"))
        self._schema = pa.schema([(field.name, _without_ids(field.type)) for field in self.fields])
        self.is_exploded = any(field_id(field) == INDEX_FIELD_ID for field in schema)

        texts = [field.name for field in self.fields if field.type == pa.string()]
        self.subjects = [
            name
            for name in texts
            if name.endswith("frame_id") or (self.is_exploded and name == "name")
        ]
        """The columns that say what a row describes. Rows that differ in them cannot be blended."""

    def check_blendable(self) -> None:
        """Refuse a dataset such as /tf, whose rows take turns describing different things."""
        if not (self.is_exploded and self.subjects):
            return
        keys = ["_recording", *self.levels]
        subject_of: dict[tuple[str, ...], object] = {}
        for batch in self.table.batches([*keys, *self.subjects]):
            distinct = pa.table(batch).group_by(batch.schema.names).aggregate([])
            for row in distinct.to_pylist():
                if subject_of.setdefault(tuple(row[key] for key in keys), row) != row:
                    raise UsageError(
                        f"{self.prefix} has rows for more than one {' or '.join(self.subjects)}, "
                        "which --method linear would blend; keep just one with a filter step"
                    )

    def keys(self, levels: Sequence[str]) -> list[str]:
        """Its key columns in SQL, numbered as the base dataset's levels are."""
        return ["k0", *(f"k{levels.index(level) + 1}" for level in self.levels)]

    def output_field(self, field: pa.Field) -> pa.Field:
        """One of its fields as the aligned table has it: prefixed, and with only its unit."""
        unit = {key: value for key, value in field.metadata.items() if key == b"unit"}
        name = f"{self.prefix}.{field.name}"
        return pa.field(name, _without_ids(field.type), metadata=unit or None)

    def spool(
        self, path: Path, clocks: Mapping[str, str], levels: Sequence[str], drop_bad: bool
    ) -> pa.RecordBatchReader:
        """Its keys, time `t` and row number `n`. As they are read, its fields go to `path`."""
        key_columns = ["_recording", *self.levels]
        time_columns = sorted({f"_{clock}_time" for clock in clocks.values()})
        field_columns = [field.name for field in self.fields]
        sql_keys = [(key, pa.string()) for key in self.keys(levels)]
        sql_schema = pa.schema([*sql_keys, ("t", pa.int64()), ("n", pa.int64())])
        self._path = path
        self._batch_starts = [0]

        def batches() -> Iterator[pa.RecordBatch]:
            with pa.ipc.new_file(str(path), self._schema) as writer:
                for batch in self.table.batches([*key_columns, *time_columns, *field_columns]):
                    writer.write_batch(batch.select(field_columns).cast(self._schema))
                    start = self._batch_starts[-1]
                    end = start + len(batch)
                    self._batch_starts.append(end)
                    keys = [batch[name] for name in key_columns]
                    times = _times(batch, clocks)
                    numbers = np.arange(start, end)
                    rows = pa.RecordBatch.from_arrays([*keys, times, numbers], schema=sql_schema)
                    if drop_bad:
                        rows = rows.filter(pc.not_equal(batch["_quality_status"], "bad"))
                    yield rows

        return pa.RecordBatchReader.from_batches(sql_schema, batches())

    def fetch(self, numbers: pa.Array) -> NamedArrays:
        """The spooled fields of these rows, and nulls where there is no number."""
        wanted, places = np.unique(to_numpy(numbers), return_inverse=True)
        batch_of = np.searchsorted(self._batch_starts, wanted, "right") - 1
        parts = []
        with pa.OSFile(str(self._path)) as file:
            spooled = pa.ipc.open_file(file)
            for index in np.unique(batch_of).tolist():
                rows_in_batch = wanted[batch_of == index] - self._batch_starts[index]
                parts.append(spooled.get_batch(index).take(rows_in_batch))
        rows = concat_rows(parts).take(nullable(places, is_null(numbers)))
        return dict(zip(rows.schema.names, rows.columns, strict=True))


def _without_ids(kind: pa.DataType) -> pa.DataType:
    """`kind` without field IDs, which would collide between datasets."""
    return pa.list_(_without_ids(kind.value_type)) if pa.types.is_list(kind) else kind


def _times(rows: pa.RecordBatch, clocks: Mapping[str, str]) -> pa.Array:
    """Each row's nanoseconds on the clock of its recording."""
    times = pa.nulls(len(rows), TIMESTAMP)
    for recording in rows["_recording"].unique().to_pylist():
        own = rows[f"_{clocks[recording]}_time"].cast(TIMESTAMP)
        times = pc.if_else(pc.equal(rows["_recording"], recording), own, times)
    return times.view(pa.int64())
