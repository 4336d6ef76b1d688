"""How rows are laid out in Parquet: column order, names, types, field IDs and encodings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import zstandard

from thadam_ros.model.arrays import map_scalars, scalars, to_numpy
from thadam_ros.model.columns import (
    ELEMENT_ID_STEP,
    FIELD_ID,
    TIMESTAMP,
    Column,
    Columns,
    FieldType,
)
from thadam_ros.model.options import digest
from thadam_ros.model.quality import status_names
from thadam_ros.store.options import Dialect

_SIGNED = {"u8": pa.int16(), "u16": pa.int32(), "u32": pa.int64(), "u64": pa.decimal128(20, 0)}
_LABELS = pa.dictionary(pa.int32(), pa.string())
_RISING = ("_position", "_sequence")
_SAMPLE_VALUES = 2048
_VALUES_PER_ENTRY = 4
"""A dictionary pays if each of its entries stands for this many values."""
_MIN_NOISE_BYTES = 4096
_NOISE_RATIO = 0.9
_ZSTD_LEVEL = 1
_FINGERPRINT_DIGITS = 16


def stored_name(name: str, dialect: Dialect) -> str:
    """The name that a column has in the files of this dialect."""
    return name.replace(".", "_") if dialect.underscore else name


class Layout:
    """The Parquet schema of a table in one dialect, and how to put rows into it.

    `columns` are all of a file's columns, the envelope included.
    """

    def __init__(self, columns: Columns, dialect: Dialect) -> None:
        self._columns = columns
        self._dialect = dialect
        self.schema = pa.schema([self._field(column) for column in columns])
        described = [
            [column.id, field.name, str(field.type), column.unit] for column, field in self._pairs()
        ]
        self.fingerprint = digest(described)[:_FINGERPRINT_DIGITS]

    @property
    def columns(self) -> list[tuple[Column, str]]:
        """Each column, with the name that it is stored under."""
        return [(column, field.name) for column, field in self._pairs()]

    def _pairs(self) -> zip[tuple[Column, pa.Field]]:
        return zip(self._columns, self.schema, strict=True)

    def _field(self, column: Column) -> pa.Field:
        kind = FieldType(column.type.base).arrow
        if column.name == "_event_id":
            kind = pa.binary(16)
        elif kind == TIMESTAMP and self._dialect.micros:
            kind = pa.timestamp("us", "UTC")
        elif self._dialect.signed:
            kind = _SIGNED.get(column.type.base, kind)
        for depth in range(column.type.depth, 0, -1):
            element_id = {FIELD_ID: str(column.id + depth * ELEMENT_ID_STEP)}
            kind = pa.list_(pa.field("element", kind, metadata=element_id))
        metadata = {FIELD_ID: str(column.id)}
        if column.unit:
            metadata[b"unit"] = column.unit
        return pa.field(stored_name(column.name, self._dialect), kind, metadata=metadata)

    def for_writing(self, rows: pa.Table) -> pa.Table:
        """`rows` in this layout. Labels stay dictionaries, which Parquet writes without hashing."""
        arrays = []
        fields = []
        for column, field in self._pairs():
            chunks = rows[column.name].chunks
            if column.name == "_quality_status":
                chunks = [status_names(to_numpy(chunk)) for chunk in chunks]
            elif column.type.base == "ts" and self._dialect.micros:
                chunks = [map_scalars(chunk, _floor_to_micros(scalars(chunk))) for chunk in chunks]
            array = pa.chunked_array(chunks)
            if array.type == _LABELS:
                arrays.append(array.unify_dictionaries())
                fields.append(field.with_type(_LABELS))
            else:
                arrays.append(array if array.type == field.type else array.cast(field.type))
                fields.append(field)
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields))

    def for_reading(self, rows: Sequence[pa.RecordBatch]) -> pa.Table:
        """`rows` as they would be read back from a file."""
        if not rows:
            return self.schema.empty_table()
        return self.for_writing(pa.Table.from_batches(rows)).cast(self.schema)

    def writer_options(self, sample: pa.Table, compression: str) -> dict[str, Any]:
        """Encodings chosen column by column from the first rows of a file.

        They are only plain and dictionary. Several readers silently misread Parquet's deltas.
        """
        dictionary = []
        statistics = []
        codecs = {}
        for column, field in self._pairs():
            path = field.name + ".list.element" * column.type.depth
            is_coded, codecs[path] = _encoding(column, sample[field.name].chunk(0), compression)
            if is_coded:
                dictionary.append(path)
            if _rises(column) or column.role == "identity" or column.name == "_quality_status":
                statistics.append(path)
        levels = {path: _ZSTD_LEVEL for path, codec in codecs.items() if codec == "zstd"}
        return {
            "use_dictionary": dictionary,
            "write_statistics": statistics,
            "compression": codecs,
            "compression_level": levels,
        }


def _floor_to_micros(times: pa.Array) -> pa.Array:
    micros = pa.array(to_numpy(times) // 1000).view(pa.timestamp("us", "UTC"))
    return pc.if_else(times.is_valid(), micros, None) if times.null_count else micros


def _rises(column: Column) -> bool:
    return column.type.base == "ts" or column.name in _RISING


def _encoding(column: Column, values: pa.Array, compression: str) -> tuple[bool, str]:
    """Whether a dictionary suits a column with these first values, and which codec does."""
    codec = "zstd" if compression == "auto" else compression
    if _rises(column):
        return False, codec
    if pa.types.is_dictionary(values.type):
        return True, codec
    head = values[:_SAMPLE_VALUES]
    sample = scalars(head)[:_SAMPLE_VALUES]
    is_number_list = column.type.is_number and column.type.depth > 0
    if is_number_list and codec in ("zstd", "lz4") and head[1:].equals(head[:-1]):
        return False, codec  # A constant covariance: these find repeats faster than hashing.
    if column.type.base not in ("bool", "bytes") and _has_few_distinct(sample):
        return True, codec
    if compression == "auto" and _is_incompressible(column, sample):
        return False, "none"
    return False, codec


def _has_few_distinct(sample: pa.Array) -> bool:
    return len(sample.unique()) <= math.ceil(len(sample) / _VALUES_PER_ENTRY)


def _is_incompressible(column: Column, sample: pa.Array) -> bool:
    return column.name == "_event_id" or (column.type.is_float and _is_noise(sample))


def _is_noise(sample: pa.Array) -> bool:
    """Whether compressing would save less than a tenth, as with sensor noise in every bit."""
    raw = to_numpy(sample).tobytes()
    if len(raw) < _MIN_NOISE_BYTES:
        return False
    return len(zstandard.compress(raw, _ZSTD_LEVEL)) > _NOISE_RATIO * len(raw)
