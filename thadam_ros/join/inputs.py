"""One input of a join. Its keys and times are sorted, and its values wait in a scratch file."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Mask, to_numpy
from thadam_ros.model.columns import LEVEL_FIELD_IDS, Column, FieldType, field_id
from thadam_ros.signals.picks import key_lists_of
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.syntax import Signal
from thadam_ros.signals.terms import matching_of
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.source.spool import NamedArrays
from thadam_ros.store.tables import StoredTable
from thadam_ros.transforms.assets import asset_keys


class Readable(Protocol):
    """Rows with an envelope: a table of a source, or a series of TF lookups."""

    @property
    def dataset(self) -> str:
        """What messages call it."""

    @property
    def schema(self) -> pa.Schema:
        """Its columns."""

    def runs(self, names: Sequence[str]) -> Iterator[RunRows]:
        """These columns of all of its rows, with `_topic` and `_position`."""

    def within(self, recording: str) -> Readable:
        """Its rows of one recording."""


@dataclass(eq=False)
class SourceTable:
    """A stored table as a `Readable`."""

    source: Source
    table: StoredTable

    @property
    def dataset(self) -> str:
        return self.table.dataset

    @property
    def schema(self) -> pa.Schema:
        return self.table.schema

    def runs(self, names: Sequence[str]) -> Iterator[RunRows]:
        return self.source.runs(self.table, names)

    @cached_property
    def _by_recording(self) -> dict[str, StoredTable]:
        return self.source.by_recording(self.table)

    def within(self, recording: str) -> SourceTable:
        return SourceTable(
            self.source, self._by_recording.get(recording) or self.table.with_files({})
        )


class Matching(NamedTuple):
    """How an input's samples are matched to a row, and how far away they may be."""

    method: str = "previous"
    tolerance: int | None = None
    """By default, the samples of a steady topic hold until a gap begins, and others for ever."""

    def with_options(self, signal: Signal) -> Matching:
        """This, changed by what follows colons at the end of a signal."""
        method, tolerance = matching_of(signal)
        return Matching(method or self.method, self.tolerance if tolerance is None else tolerance)


Picker = Callable[[RunRows], tuple[Mask, NamedArrays]]
"""Says which rows of a batch are samples, and gives the values in just those."""


@dataclass(eq=False)
class JoinInput:
    """A series of samples, each of which has the same `types` of values."""

    label: str
    """What the user calls its values."""
    table: Readable
    columns: Sequence[str]
    """What `pick` must be given."""
    pick: Picker
    types: dict[str, pa.DataType]
    matching: Matching
    periods: dict[str, float] = field(default_factory=dict)
    """A whole turn, for each value that is an angle which wraps."""
    after_reading: Callable[[], None] = lambda: None
    shown: Collection[str] = ()
    """The columns of its table that the answer shows, and that may tell its series apart."""
    drops_bad: bool = False
    hides_joints: bool = False
    """Whether it has values of all joints at once, and the answer does not name them."""

    @cached_property
    def levels(self) -> list[str]:
        """Its identity columns."""
        return levels_of(self.table.schema)

    @property
    def subjects(self) -> list[str]:
        """The columns that say what a row describes. Rows that differ in them cannot be blended."""
        texts = [column.name for column in self.table.schema if column.type == pa.string()]
        named = ["name"] if TableShape(self.table.schema).is_exploded else []
        return [name for name in texts if name.endswith("frame_id") or name in named]

    @property
    def key_lists(self) -> list[str]:
        """The columns that name its lists' elements. Where they differ, no list is blended."""
        has_lists = any(map(is_float_list, self.types.values()))
        return key_lists_of(self.table.schema) if has_lists else []


def levels_of(schema: pa.Schema) -> list[str]:
    """A table's identity columns."""
    return [column.name for column in schema if field_id(column) in LEVEL_FIELD_IDS]


def is_float_list(kind: pa.DataType) -> bool:
    """Whether a column is a list that can be blended."""
    return bool(pa.types.is_list(kind) and pa.types.is_floating(kind.value_type))


def assets_of(rows: pa.RecordBatch, names: Sequence[str]) -> list[str] | None:
    """Each row's asset, which these text columns name. With no columns, there is only one."""
    if not names:
        return None
    return asset_keys(rows, tuple(Column(0, name, FieldType("str")) for name in names))


class FirstRows:
    """Marks one row of each message, of the next rows that are `kept`."""

    def __init__(self) -> None:
        self._last: tuple[str, int] | None = None

    def __call__(self, part: RunRows, kept: Mask) -> Mask:
        if len(positions := to_numpy(part.rows["_position"])[kept]):
            goes_on = self._last == (part.recording, positions[0])
            kept[kept] = np.append(not goes_on, np.diff(positions) != 0)
            self._last = part.recording, int(positions[-1])
        return kept
