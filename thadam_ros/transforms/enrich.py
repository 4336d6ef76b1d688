"""`enrich`: add columns from a static table."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, field_validator

from thadam_ros.datasets.units import parse_unit
from thadam_ros.model.arrays import is_null, keep_rows, with_columns
from thadam_ros.model.columns import Column, check_distinct, derived_id
from thadam_ros.model.options import ColumnName, FieldId, Options, Type
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup, values_of
from thadam_ros.transforms.lookup_table import Table, read_table

_FORMATS = {".csv": "csv", ".tsv": "csv", ".yaml": "yaml", ".yml": "yaml"}


class Key(Options):
    field: str = Field(description="A field or an identity level.")
    column: str | None = Field(None, description="The table's column; the default is `field`.")


class Added(Options):
    name: ColumnName
    type: Type
    column: str | None = Field(None, description="The table's column; the default is `name`.")
    unit: str | None = None
    id: FieldId | None = None

    @field_validator("unit")
    @classmethod
    def _is_ucum(cls, unit: str | None) -> str | None:
        if unit is not None:
            parse_unit(unit)
        return unit


class EnrichOptions(StepOptions):
    file_keys = ("file",)

    kind: Literal["enrich"]
    file: str
    format: Literal["csv", "yaml"] | None = None
    key: Key
    add: list[Added] = Field(min_length=1)
    on_miss: Literal["null", "reject", "drop"] | None = "null"

    @field_validator("on_miss")
    @classmethod
    def _quoted_or_not(cls, value: str | None) -> str:
        return value or "null"


class Enrich(Step):
    options_type = EnrichOptions

    def __init__(self, options: EnrichOptions, setup: StepSetup) -> None:
        self._options = options
        added = [Column(a.id or derived_id(a.name), a.name, a.type, a.unit) for a in options.add]
        check_distinct(setup.columns, [(c, setup.checks.at("add", i)) for i, c in enumerate(added)])
        self.columns = (*setup.columns, *added)
        self._keys = pa.nulls(0)
        self._values: dict[str, pa.Array] = {}

        key = setup.at("key", "field").column(options.key.field)
        format = options.format or _FORMATS.get(PurePath(options.file).suffix.lower())
        if key and key.type.depth:
            setup.at("key", "field").error(f"{key.name} is a list; look up by a single value")
        elif format is None:
            setup.at("file").error("its extension names no format; add format: csv or format: yaml")
        else:
            try:
                self._load(setup.read_file(options.file), format, key)
            except OSError as error:
                message = f"{error.filename} cannot be read ({error.strerror})"
                setup.at("file").error(f"{message}; paths are relative to the pipeline file")
            except ValueError as error:
                setup.at("file").error(f"{options.file}: {error}")

    def _load(self, raw: bytes, format: str, key: Column | None) -> None:
        key_column = self._options.key.column or self._options.key.field
        table = read_table(raw, format, key_column, [a.column or a.name for a in self._options.add])
        if key:
            self._keys = pa.array(_distinct(table, key_column, key), key.type.arrow)
        for added in self._options.add:
            values = table.values(added.column or added.name, added.type)
            self._values[added.name] = pa.array(values, added.type.arrow)

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        places = pc.index_in(values_of(rows, self._options.key.field), value_set=self._keys)
        if places.null_count and self._options.on_miss != "null":
            missed = is_null(places)
            if self._options.on_miss == "drop":
                context.counts.filtered += places.null_count
            else:
                reason = f"the table has no row for this {self._options.key.field}"
                context.reject(keep_rows(rows, missed), "enrich.miss", reason)
            rows, places = keep_rows(rows, ~missed), places.drop_null()
        return with_columns(rows, {name: v.take(places) for name, v in self._values.items()})

    def memory_estimate(self) -> int:
        return sum(array.nbytes for array in (self._keys, *self._values.values()))


def _distinct(table: Table, name: str, key: Column) -> list[Any]:
    first: dict[Any, int] = {}
    for line, value in zip(table.lines, table.values(name, key.type), strict=True):
        if value is None:
            raise ValueError(f"line {line} has no {name}; fill it in, or remove the row")
        if value in first:
            raise ValueError(
                f"line {line} repeats the key {value!r} of line {first[value]}; remove one"
            )
        first[value] = line
    return list(first)
