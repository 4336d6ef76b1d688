"""`enrich`: add columns from a static table."""

from __future__ import annotations

from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, field_validator

from thadam_ros.datasets.units import parse_unit
from thadam_ros.model.arrays import is_null, keep_rows, with_columns
from thadam_ros.model.columns import Column, FieldType, check_distinct, derived_id
from thadam_ros.model.options import ColumnName, FieldId, Options, Type
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup, values_of
from thadam_ros.transforms.lookup_table import LookupTable, read_table

_FORMATS = {".csv": "csv", ".tsv": "csv", ".yaml": "yaml", ".yml": "yaml"}


class Key(Options):
    """What to look each row up by."""

    field: str = Field(
        description="A field or an identity level. The lookup table's keys are read as its "
        "type, so `007` stays `007` for a `str`."
    )
    column: str | None = Field(
        None, description="The lookup table's column of keys. The default is the name of `field`."
    )


class Added(Options):
    """A column to copy from the lookup table."""

    name: ColumnName = Field(description="The new column's name.")
    type: Type = Field(description="The new column's type.")
    column: str | None = Field(
        None, description="The lookup table's column to copy. The default is `name`."
    )
    unit: str | None = Field(None, description="The new column's unit, as a UCUM code.")
    id: FieldId | None = Field(
        None, description="The new column's id. The default is derived from its name."
    )

    @field_validator("unit")
    @classmethod
    def _is_ucum(cls, unit: str | None) -> str | None:
        if unit is not None:
            parse_unit(unit)
        return unit


class EnrichOptions(StepOptions):
    """Add columns from a CSV or YAML lookup table.

    The table is read once, and its SHA-256 is stored in each Parquet file. CSV can be UTF-8 or
    UTF-16, and be separated by commas, semicolons, tabs or bars. It can have decimal commas, a
    title above the header, empty rows, and any case and spacing in the header. A repeated key is an
    error, and so is a number such as `1,250` that could be a fraction or thousands.
    """

    file_keys = ("file",)

    file: str = Field(description="The lookup table, of up to 64 MiB.")
    format: Literal["csv", "yaml"] | None = Field(
        None,
        description="The default follows the file's extension. YAML is a list of rows, or a map "
        "from key to row.",
    )
    key: Key = Field(description="What to look each row up by.")
    add: list[Added] = Field(min_length=1, description="The columns to add.")
    on_miss: Literal["null", "reject", "drop"] | None = Field(
        "null",
        description="What becomes of a row whose key is not in the table: it gets nulls, goes "
        "to quarantine, or is dropped.",
    )

    @field_validator("on_miss")
    @classmethod
    def _quoted_or_not(cls, value: str | None) -> str:
        return value or "null"


class Enrich(Step):
    """Joins each row to a lookup table that is read once and held in memory."""

    options_type = EnrichOptions

    def __init__(self, options: EnrichOptions, setup: StepSetup) -> None:
        self._options = options
        self._keys = pa.nulls(0)
        self._values: dict[str, pa.Array] = {}

        added = [
            Column(entry.id or derived_id(entry.name), entry.name, entry.type, entry.unit)
            for entry in options.add
        ]
        placed = [(column, setup.checks.at("add", i)) for i, column in enumerate(added)]
        check_distinct(setup.columns, placed)
        self.columns = (*setup.columns, *added)

        key = setup.at("key", "field").column(options.key.field)
        file_format = options.format or _FORMATS.get(PurePath(options.file).suffix.lower())
        if key and key.type.depth:
            setup.at("key", "field").error(f"{key.name} is a list; look up by a single value")
        elif file_format is None:
            setup.at("file").error("its extension names no format; add format: csv or format: yaml")
        else:
            try:
                self._read_table(setup.read_file(options.file), file_format, key)
            except OSError as error:
                message = f"{error.filename} cannot be read ({error.strerror})"
                setup.at("file").error(f"{message}; paths are relative to the pipeline file")
            except ValueError as error:
                setup.at("file").error(f"{options.file}: {error}")

    def _read_table(self, raw: bytes, file_format: str, key: Column | None) -> None:
        options = self._options
        key_column = options.key.column or options.key.field
        value_columns = [entry.column or entry.name for entry in options.add]
        kinds = tuple(entry.type for entry in options.add)
        wanted = tuple(zip(value_columns, kinds, strict=True))
        self._keys, values = _parsed(raw, file_format, key_column, key, wanted)
        self._values = {entry.name: own for entry, own in zip(options.add, values, strict=True)}

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        table_rows = pc.index_in(values_of(rows, self._options.key.field), value_set=self._keys)
        if table_rows.null_count and self._options.on_miss != "null":
            missed = is_null(table_rows)
            if self._options.on_miss == "reject":
                reason = f"the table has no row for this {self._options.key.field}"
                context.reject(keep_rows(rows, missed), "enrich.miss", reason)
            rows = keep_rows(rows, ~missed)
            table_rows = table_rows.drop_null()
        added = {name: values.take(table_rows) for name, values in self._values.items()}
        return with_columns(rows, added)

    def memory_estimate(self) -> int:
        return sum(array.nbytes for array in (self._keys, *self._values.values()))


@lru_cache(maxsize=8)
def _parsed(
    raw: bytes,
    file_format: str,
    key_column: str,
    key: Column | None,
    wanted: tuple[tuple[str, FieldType], ...],
) -> tuple[pa.Array, list[pa.Array]]:
    """A file's keys and wanted columns. Each sink and each bag has a step of its own that asks."""
    table = read_table(raw, file_format, key_column, [name for name, _ in wanted])
    keys = pa.array(_distinct_keys(table, key_column, key), key.type.arrow) if key else pa.nulls(0)
    return keys, [pa.array(table.values(name, kind), kind.arrow) for name, kind in wanted]


def _distinct_keys(table: LookupTable, name: str, key: Column) -> list[Any]:
    first_lines: dict[Any, int] = {}
    for line, value in zip(table.lines, table.values(name, key.type), strict=True):
        if value is None:
            raise ValueError(f"line {line} has no {name}; fill it in, or remove the row")
        if value in first_lines:
            raise ValueError(
                f"line {line} repeats the key {value!r} of line {first_lines[value]}; remove one"
            )
        first_lines[value] = line
    return list(first_lines)
