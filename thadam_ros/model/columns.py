"""Field types, columns and the envelope that every row carries."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa
import xxhash

from thadam_ros.model.errors import Checks, suggest

MAX_LIST_DEPTH = 8
DERIVED_IDS = range(4_194_304, 8_388_608)
ELEMENT_ID_STEP = 8_388_608
FIELD_ID = b"PARQUET:field_id"
INDEX_FIELD_ID = 14
LEVEL_FIELD_IDS = range(100, 200)
FIRST_FIELD_ID = 1000
PARTITION = "ingest_date"

TIMESTAMP = pa.timestamp("ns", "UTC")
ARROW_TYPES = {
    "bool": pa.bool_(),
    "i8": pa.int8(),
    "i16": pa.int16(),
    "i32": pa.int32(),
    "i64": pa.int64(),
    "u8": pa.uint8(),
    "u16": pa.uint16(),
    "u32": pa.uint32(),
    "u64": pa.uint64(),
    "f32": pa.float32(),
    "f64": pa.float64(),
    "str": pa.string(),
    "bytes": pa.binary(),
    "ts": TIMESTAMP,
}
INTEGER_RANGES: dict[str, tuple[int, int]] = {
    **{f"i{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"u{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}

_FLOAT_SPELLINGS = {"float32": "f32", "float": "f64", "float64": "f64", "double": "f64"}


@dataclass(frozen=True)
class FieldType:
    """A scalar type inside `depth` levels of list."""

    base: str
    depth: int = 0

    @classmethod
    def parse(cls, text: str) -> FieldType:
        """The type written as `f64` or `list<f64>`. Raises ValueError with the remedy."""
        match = re.fullmatch(r"((?:list<)*)(\w+)(>*)", text.replace(" ", ""))
        if not match or match[1].count("<") != len(match[3]):
            raise ValueError(f"{text!r} is not a type; write one like f64 or list<f64>")
        base = match[2]
        depth = len(match[3])
        if base not in ARROW_TYPES:
            hint = _short_spelling(base)
            raise ValueError(f"there is no type {base!r}; {suggest(hint, ARROW_TYPES)}")
        if depth > MAX_LIST_DEPTH:
            raise ValueError(f"lists nest at most {MAX_LIST_DEPTH} deep; explode the outer one")
        return cls(base, depth)

    @classmethod
    def of(cls, kind: pa.DataType) -> FieldType:
        """The type of an Arrow column, in memory or in a file of any dialect."""
        if pa.types.is_list(kind):
            return cls.of(kind.value_type).listed
        if pa.types.is_dictionary(kind):
            return cls.of(kind.value_type)
        if pa.types.is_timestamp(kind):
            return cls("ts")
        if pa.types.is_decimal(kind):
            return cls("u64")
        return cls(next((base for base, own in ARROW_TYPES.items() if own == kind), "bytes"))

    def __str__(self) -> str:
        return "list<" * self.depth + self.base + ">" * self.depth

    @property
    def arrow(self) -> pa.DataType:
        """The Arrow type that holds these values."""
        return pa.list_(self.element.arrow) if self.depth else ARROW_TYPES[self.base]

    @property
    def element(self) -> FieldType:
        """The type of this list's elements."""
        return FieldType(self.base, self.depth - 1)

    @property
    def listed(self) -> FieldType:
        """The type of a list of these."""
        return FieldType(self.base, self.depth + 1)

    @property
    def is_integer(self) -> bool:
        """Whether the scalars are integers, at any depth of list."""
        return self.base in INTEGER_RANGES

    @property
    def is_float(self) -> bool:
        """Whether the scalars are floats, at any depth of list."""
        return self.base in ("f32", "f64")

    @property
    def is_number(self) -> bool:
        """Whether the scalars are integers or floats, at any depth of list."""
        return self.is_integer or self.is_float

    def widens_to(self, other: FieldType) -> bool:
        """Whether `other` holds every value of this type. Casts and schema history both ask."""
        if self.depth != other.depth:
            return False
        if self.is_integer and other.is_integer:
            low, high = INTEGER_RANGES[self.base]
            other_low, other_high = INTEGER_RANGES[other.base]
            return other_low <= low and high <= other_high
        return self.base == other.base or (self.base, other.base) == ("f32", "f64")


def _short_spelling(name: str) -> str:
    """A type's name in ROS or C, such as `uint8` or `double`, as it is written here."""
    if name in _FLOAT_SPELLINGS:
        return _FLOAT_SPELLINGS[name]
    return re.sub(r"^(u)int|^(i)nt", r"\1\2", name)


@dataclass(frozen=True)
class Column:
    """One column of a table. `id` is its Parquet field ID, which outlives a change of name."""

    id: int
    name: str
    type: FieldType
    unit: str | None = None
    role: Literal["envelope", "identity", "index", "field"] = "field"
    origin: str | None = field(default=None, compare=False)
    """Where in the message a declared field is read."""


Columns = tuple[Column, ...]


def _envelope(*entries: tuple[int, str, str]) -> Columns:
    return tuple(Column(id, name, FieldType(base), role="envelope") for id, name, base in entries)


TIME_COLUMNS = _envelope(
    (1, "_log_time", "ts"),
    (2, "_publish_time", "ts"),
    (3, "_header_time", "ts"),
    (4, "_event_time", "ts"),
)
TRAILING_COLUMNS = _envelope(
    (5, "_time_domain", "str"),
    (6, "_quality_status", "str"),
    (7, "_quality_flags", "i32"),
    (8, "_quality_reason", "str"),
    (9, "_topic", "str"),
    (10, "_sequence", "i64"),
    (11, "_recording", "str"),
    (12, "_position", "i64"),
    (13, "_event_id", "bytes"),
)


def schema_of(columns: Columns) -> pa.Schema:
    """The schema that signals see in rows with these columns, before any sink has them."""
    fields = [
        pa.field(own.name, own.type.arrow, metadata={FIELD_ID: str(own.id), "unit": own.unit or ""})
        for own in (*TIME_COLUMNS, *columns)
    ]
    return pa.schema(fields)


def field_id(field: pa.Field) -> int:
    """The Parquet field ID of a column, or 0 if it has none."""
    return int((field.metadata or {}).get(FIELD_ID, 0))


def unit_of(field: pa.Field) -> str:
    """A column's unit, if it has one."""
    unit: bytes = (field.metadata or {}).get(b"unit", b"")
    return unit.decode()


def derived_id(name: str) -> int:
    """The field ID of a column that a step makes and the user gave none."""
    return DERIVED_IDS[xxhash.xxh3_64_intdigest(name.encode()) % len(DERIVED_IDS)]


def find_column(columns: Columns, name: str, checks: Checks) -> Column | None:
    """The column called `name`; its absence is reported."""
    for column in columns:
        if column.name == name:
            return column
    checks.unknown("column", name, (column.name for column in columns))
    return None


def check_distinct(kept: Sequence[Column], added: Iterable[tuple[Column, Checks]]) -> None:
    """Report each added column whose name or id is already taken."""
    names = {column.name.lower(): column.name for column in kept}
    ids = {column.id: column.name for column in kept}
    for column, checks in added:
        folded = column.name.lower()
        if folded == PARTITION:
            checks.error(f"{PARTITION!r} is the name of the partition column; choose another")
        elif folded in names:
            checks.error(
                f"{column.name!r} collides with the column {names[folded]!r}; rename one of them",
                "config.duplicate",
            )
        elif column.id in ids:
            checks.error(
                f"id {column.id} already belongs to {ids[column.id]!r}; "
                f"give {column.name!r} an id of its own",
                "config.duplicate",
            )
        names.setdefault(folded, column.name)
        ids.setdefault(column.id, column.name)
