"""One input of a join. Its keys and times go to DuckDB, and its values wait in a scratch file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import Mask, concat_rows, is_null, list_lengths, nullable, to_numpy
from thadam_ros.model.columns import INDEX_FIELD_ID, Column, FieldType
from thadam_ros.model.errors import suggest
from thadam_ros.signals.series import key_lists_of
from thadam_ros.signals.syntax import Signal
from thadam_ros.source.selection import optional_duration
from thadam_ros.store.tables import field_id
from thadam_ros.transforms.assets import asset_keys

METHODS = ("previous", "nearest", "linear")
_LEVEL_IDS = range(100, 200)
NamedArrays = dict[str, pa.Array]


class Readable(Protocol):
    """Rows with an envelope: a stored table, or a series of TF lookups."""

    @property
    def dataset(self) -> str:
        """What messages call it."""

    @property
    def schema(self) -> pa.Schema:
        """Its columns."""

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns of its rows. Each batch is of one recording."""


class Matching(NamedTuple):
    """How an input's samples are matched to a row, and how far away they may be."""

    method: str = "previous"
    tolerance: int | None = None

    def with_options(self, signal: Signal) -> Matching:
        """This, changed by what follows colons at the end of a signal."""
        matching = self
        for word in signal.options:
            if word.text in METHODS:
                matching = matching._replace(method=word.text)
            elif word.text[:1].isdigit():
                tolerance = optional_duration(f"{signal.text}: the tolerance", word.text)
                matching = matching._replace(tolerance=tolerance)
            else:
                message = f"there is no method {word.text!r}; {suggest(word.text, METHODS)}"
                raise signal.error(word.at, message)
        return matching


Picker = Callable[[pa.RecordBatch], tuple[Mask, NamedArrays]]
"""Says which rows of a batch are samples, and gives the values in just those."""


@dataclass(eq=False)
class JoinInput:
    """A series of samples, each of which has the same `types` of values."""

    table: Readable
    columns: Sequence[str]
    """What `pick` must be given."""
    pick: Picker
    types: dict[str, pa.DataType]
    matching: Matching
    periods: dict[str, float] = field(default_factory=dict)
    """A whole turn, for each value that is an angle which wraps."""
    after_reading: Callable[[], None] = lambda: None

    @property
    def levels(self) -> list[str]:
        """Its identity columns."""
        return levels_of(self.table.schema)

    @property
    def is_exploded(self) -> bool:
        """Whether a message can have several rows."""
        return any(_id_of(column) == INDEX_FIELD_ID for column in self.table.schema)

    @property
    def subjects(self) -> list[str]:
        """The columns that say what a row describes. Rows that differ in them cannot be blended."""
        texts = [column.name for column in self.table.schema if column.type == pa.string()]
        named = ["name"] if self.is_exploded else []
        return [name for name in texts if name.endswith("frame_id") or name in named]

    @property
    def key_lists(self) -> list[str]:
        """The columns that name its lists' elements. Where they differ, no list is blended."""
        has_lists = any(map(is_float_list, self.types.values()))
        return key_lists_of(self.table.schema) if has_lists else []


def levels_of(schema: pa.Schema) -> list[str]:
    """A table's identity columns."""
    return [column.name for column in schema if _id_of(column) in _LEVEL_IDS]


def _id_of(column: pa.Field) -> int | None:
    return field_id(column) if column.metadata else None


def without_ids(kind: pa.DataType) -> pa.DataType:
    """`kind` without field IDs, which would collide between datasets."""
    return pa.list_(without_ids(kind.value_type)) if pa.types.is_list(kind) else kind


class ValueSpool:
    """An input's values in a scratch file, from which rows are fetched by their numbers."""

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


def is_float_list(kind: pa.DataType) -> bool:
    """Whether a column is a list that can be blended."""
    return bool(pa.types.is_list(kind) and pa.types.is_floating(kind.value_type))


def assets_of(rows: pa.RecordBatch, names: Sequence[str]) -> list[str]:
    """Each row's asset, which these text columns name."""
    return asset_keys(rows, tuple(Column(0, name, FieldType("str")) for name in names))
