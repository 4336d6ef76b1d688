"""Values that wait in a scratch file, and are fetched by their row numbers."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import concat_rows, is_null, list_lengths, nullable, to_numpy

NamedArrays = dict[str, pa.Array]

_BATCH_ROWS = 32_768
_BATCH_BYTES = 16 * 2**20


def without_ids(kind: pa.DataType) -> pa.DataType:
    """`kind` without field IDs, which would collide between datasets."""
    return pa.list_(without_ids(kind.value_type)) if pa.types.is_list(kind) else kind


def rows_per_batch(spools: Iterable[ValueSpool]) -> int:
    """How many rows of all these may be fetched at once."""
    row_bytes = sum(spool.widest_row for spool in spools) + 8
    return min(max(_BATCH_BYTES // row_bytes, 1), _BATCH_ROWS)


class ValueSpool:
    """Add all the rows, close it, and then fetch any of them."""

    def __init__(self, path: Path, types: dict[str, pa.DataType]) -> None:
        self.count = 0
        self.widest_row = 8 * len(types)
        """At least as many bytes as any one row takes."""
        self._path = path
        self._schema = pa.schema([(name, without_ids(kind)) for name, kind in types.items()])
        self._starts: list[int] = []
        self._writer = pa.ipc.new_file(str(path), self._schema)

    def add(self, values: NamedArrays, count: int) -> None:
        """Append `count` rows."""
        self._starts.append(self.count)
        self.count += count
        if self._schema.names:
            arrays = [values[column.name].cast(column.type) for column in self._schema]
            self.widest_row = max(self.widest_row, sum(map(_widest, arrays)))
            self._writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=self._schema))

    def close(self) -> None:
        """Finish writing."""
        self._writer.close()

    def fetch(self, numbers: pa.Array) -> NamedArrays:
        """The values of these rows, and nulls where there is no number."""
        missing = is_null(numbers)
        if missing.all() or not self._schema.names:
            return {column.name: pa.nulls(len(numbers), column.type) for column in self._schema}
        filled = to_numpy(numbers, int(pc.max(numbers).as_py()))
        wanted, places = np.unique(filled, return_inverse=True)
        batch_of = np.searchsorted(self._starts, wanted, "right") - 1
        parts = []
        with pa.memory_map(str(self._path)) as file:
            spooled = pa.ipc.open_file(file)
            for index in np.unique(batch_of).tolist():
                rows_in_batch = wanted[batch_of == index] - self._starts[index]
                parts.append(spooled.get_batch(index).take(rows_in_batch))
        rows = concat_rows(parts).take(nullable(places, missing))
        return dict(zip(rows.schema.names, rows.columns, strict=True))


def _widest(values: pa.Array) -> int:
    """The bytes of the largest value, or more."""
    if pa.types.is_list(values.type):
        longest = int(list_lengths(values).max(initial=0))
        return 4 + min(longest * _widest(values.flatten()), int(values.nbytes))
    if values.type in (pa.string(), pa.binary()):
        return 4 + int(pc.max(pc.binary_length(values)).as_py() or 0)
    return 8
