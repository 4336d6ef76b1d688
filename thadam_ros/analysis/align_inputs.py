"""The datasets that go into `align`, and the choice of a clock that they share."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
_UNSHARED_DOMAINS = {"unknown", "monotonic"}
"""Two datasets in one of these domains need not be on the same clock."""


@dataclass(frozen=True)
class ClockFacts:
    """What a dataset's rows show about its clocks."""

    domains: set[str]
    present: set[str]
    """The clocks that have values."""
    event_is_header: bool


class AlignInput:
    """One dataset of an alignment: its keys go to DuckDB, and its fields to a scratch file."""

    def __init__(self, table: StoredTable) -> None:
        self._table = table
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

    @cached_property
    def clocks(self) -> ClockFacts:
        """Which clocks it has, found by reading all of its times."""
        time_columns = {clock: f"_{clock}_time" for clock in CLOCKS}
        domains = set()
        present = set()
        event_is_header = True
        for batch in self._table.batches(["_time_domain", *time_columns.values()]):
            domains.update(batch["_time_domain"].unique().to_pylist())
            for clock, name in time_columns.items():
                if batch[name].null_count < len(batch):
                    present.add(clock)
            # This is None, not False, if no row has both times.
            all_equal = pc.all(pc.equal(batch["_header_time"], batch["_event_time"])).as_py()
            if all_equal is False:
                event_is_header = False
        return ClockFacts(domains, present, event_is_header)

    def keys(self, levels: Sequence[str]) -> list[str]:
        """Its key columns in SQL, numbered as the base dataset's levels are."""
        return ["k0", *(f"k{levels.index(level) + 1}" for level in self.levels)]

    def output_field(self, field: pa.Field) -> pa.Field:
        """One of its fields as the aligned table has it: prefixed, and with only its unit."""
        unit = {key: value for key, value in field.metadata.items() if key == b"unit"}
        name = f"{self.prefix}.{field.name}"
        return pa.field(name, _without_ids(field.type), metadata=unit or None)

    def spool(
        self, path: Path, clock: str, levels: Sequence[str], drop_bad: bool
    ) -> pa.RecordBatchReader:
        """Its keys, time `t` and row number `n`. As they are read, its fields go to `path`."""
        key_columns = ["_recording", *self.levels]
        time_column = f"_{clock}_time"
        field_columns = [field.name for field in self.fields]
        sql_keys = [(key, pa.string()) for key in self.keys(levels)]
        sql_schema = pa.schema([*sql_keys, ("t", pa.int64()), ("n", pa.int64())])
        self._path = path
        self._batch_starts = [0]

        def batches() -> Iterator[pa.RecordBatch]:
            with pa.ipc.new_file(str(path), self._schema) as writer:
                for batch in self._table.batches([*key_columns, time_column, *field_columns]):
                    writer.write_batch(batch.select(field_columns).cast(self._schema))
                    start = self._batch_starts[-1]
                    end = start + len(batch)
                    self._batch_starts.append(end)
                    keys = [batch[name] for name in key_columns]
                    times = batch[time_column].cast(TIMESTAMP).view(pa.int64())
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


def choose_clock(inputs: Sequence[AlignInput], asked: str | None) -> str:
    """The clock that was asked for, if the datasets share it; by default the best that they do."""
    listing = ", ".join(map(_describe_domains, inputs))
    for source in inputs[1:]:
        if source.is_exploded:
            log.warning(
                "%s has several rows for each message, and the last is the one matched",
                source.prefix,
            )
    if asked is None:
        return _best_clock(inputs, listing)
    domains: set[str] = set()
    for source in inputs:
        if asked not in source.clocks.present:
            raise UsageError(f"{source.prefix} has no {asked} time; use --clock log")
        # A domain describes event time, and so the header's only where the two are the same.
        if asked == "event" or (asked == "header" and source.clocks.event_is_header):
            domains |= source.clocks.domains
    if len(domains) > 1:
        raise UsageError(f"the {asked} times are on different clocks ({listing}); use --clock log")
    return asked


def _describe_domains(source: AlignInput) -> str:
    return f"{source.prefix} is {' and '.join(sorted(source.clocks.domains))}"


def _best_clock(inputs: Sequence[AlignInput], listing: str) -> str:
    domains = {domain for source in inputs for domain in source.clocks.domains}
    may_differ = len(inputs) > 1 and not domains.isdisjoint(_UNSHARED_DOMAINS)
    is_shared = len(domains) == 1 and not may_differ
    if is_shared and all("event" in source.clocks.present for source in inputs):
        log.info("aligning on event time (%s)", *domains)
        return "event"
    log.info("aligning on log time, because the event times are not on one clock (%s)", listing)
    return "log"
