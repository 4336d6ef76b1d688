"""The datasets that go into `align`, and the choice of a clock that they share."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.analysis.interpolation import NamedArrays
from thadam_ros.analysis.tables import StoredTable, field_id
from thadam_ros.model.arrays import concat_rows, is_null, nullable, to_numpy
from thadam_ros.model.columns import INDEX_FIELD_ID, TIMESTAMP
from thadam_ros.model.errors import UsageError

log = logging.getLogger(__name__)

CLOCKS = ("header", "publish", "log", "event")
_LEVEL_IDS = range(100, 200)
_OWN_CLOCKS = {"unknown", "monotonic"}
"""Two datasets in one of these domains need not be on the same clock."""


class Input:
    def __init__(self, table: StoredTable) -> None:
        self._table, schema = table, table.schema
        self.prefix = table.dataset
        self.levels = [field.name for field in schema if field_id(field) in _LEVEL_IDS]
        self.fields = [f for f in schema if f.name[0] != "_" and f.name not in self.levels]
        self.fields.append(schema.field("_quality_status"))
        self._schema = pa.schema([(field.name, _plain(field.type)) for field in self.fields])
        self.is_exploded = any(field_id(field) == INDEX_FIELD_ID for field in schema)

    @cached_property
    def clocks(self) -> tuple[set[str], set[str], bool]:
        """Its time domains, the clocks that have values, and whether event time is the header's."""
        domains, present, from_header = set(), set(), True
        for batch in self._table.batches(["_time_domain", *(f"_{clock}_time" for clock in CLOCKS)]):
            domains.update(batch["_time_domain"].unique().to_pylist())
            present |= {
                clock for clock in CLOCKS if batch[f"_{clock}_time"].null_count < len(batch)
            }
            from_header &= (
                pc.all(pc.equal(batch["_header_time"], batch["_event_time"])).as_py() is not False
            )
        return domains, present, from_header

    def keys(self, levels: Sequence[str]) -> list[str]:
        """Its key columns in SQL, numbered as the base dataset's levels are."""
        return ["k0", *(f"k{levels.index(level) + 1}" for level in self.levels)]

    def output_field(self, field: pa.Field) -> pa.Field:
        unit = {key: value for key, value in field.metadata.items() if key == b"unit"}
        return pa.field(f"{self.prefix}.{field.name}", _plain(field.type), metadata=unit or None)

    def spool(
        self, path: Path, clock: str, levels: Sequence[str], drop_bad: bool
    ) -> pa.RecordBatchReader:
        """Its keys, time `t` and row number `n`. As they are read, its fields go to `path`."""
        keys, time = ["_recording", *self.levels], f"_{clock}_time"
        names = [field.name for field in self.fields]
        narrow = pa.schema(
            [
                *((key, pa.string()) for key in self.keys(levels)),
                ("t", pa.int64()),
                ("n", pa.int64()),
            ]
        )
        self._path, self._starts = path, [0]

        def batches() -> Iterator[pa.RecordBatch]:
            with pa.ipc.new_file(str(path), self._schema) as writer:
                for batch in self._table.batches([*keys, time, *names]):
                    writer.write_batch(batch.select(names).cast(self._schema))
                    self._starts.append(self._starts[-1] + len(batch))
                    times = batch[time].cast(TIMESTAMP).view(pa.int64())
                    columns = [*(batch[key] for key in keys), times, np.arange(*self._starts[-2:])]
                    rows = pa.RecordBatch.from_arrays(columns, schema=narrow)
                    yield (
                        rows.filter(pc.not_equal(batch["_quality_status"], "bad"))
                        if drop_bad
                        else rows
                    )

        return pa.RecordBatchReader.from_batches(narrow, batches())

    def fetch(self, numbers: pa.Array) -> NamedArrays:
        """The spooled fields of these rows, and nulls where there is no number."""
        wanted, places = np.unique(to_numpy(numbers), return_inverse=True)
        homes = np.searchsorted(self._starts, wanted, "right") - 1
        with pa.OSFile(str(self._path)) as file:
            spooled = pa.ipc.open_file(file)
            parts = [
                spooled.get_batch(home).take(wanted[homes == home] - self._starts[home])
                for home in np.unique(homes).tolist()
            ]
        rows = concat_rows(parts).take(nullable(places, is_null(numbers)))
        return dict(zip(rows.schema.names, rows.columns, strict=True))


def _plain(kind: pa.DataType) -> pa.DataType:
    """`kind` without field IDs, which would collide between datasets."""
    return pa.list_(_plain(kind.value_type)) if pa.types.is_list(kind) else kind


def choose_clock(inputs: Sequence[Input], asked: str | None) -> str:
    """The clock that was asked for, if the datasets share it; by default the best that they do."""
    domains = {source.prefix: source.clocks[0] for source in inputs}
    every = set().union(*domains.values())
    listing = ", ".join(f"{name} is {' and '.join(sorted(own))}" for name, own in domains.items())
    for source in inputs[1:]:
        if source.is_exploded:
            log.warning(
                "%s has several rows for each message, and the last is the one matched",
                source.prefix,
            )
    if asked is None:
        shared = len(every) == 1 and not (every & _OWN_CLOCKS and len(inputs) > 1)
        if shared and all("event" in source.clocks[1] for source in inputs):
            log.info("aligning on event time (%s)", *every)
            return "event"
        log.info("aligning on log time, because the event times are not on one clock (%s)", listing)
        return "log"
    if lacking := [source.prefix for source in inputs if asked not in source.clocks[1]]:
        raise UsageError(f"{lacking[0]} has no {asked} time; use --clock log")
    known = [s.clocks[0] for s in inputs if asked == "event" or (asked == "header" and s.clocks[2])]
    if len(set().union(*known)) > 1:
        raise UsageError(f"the {asked} times are on different clocks ({listing}); use --clock log")
    return asked
