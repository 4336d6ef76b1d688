"""Field types, columns and the envelope that every row carries."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import xxhash

from thadam_ros.model.errors import Checks, suggest

MAX_LIST_DEPTH = 8
DERIVED_IDS = range(4_194_304, 8_388_608)
ELEMENT_ID_STEP = 8_388_608
INDEX_FIELD_ID = 14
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


@dataclass(frozen=True)
class FieldType:
    """A scalar type inside `depth` levels of list."""

    base: str
    depth: int = 0

    @classmethod
    def parse(cls, text: str) -> FieldType:
        match = re.fullmatch(r"((?:list<)*)(\w+)(>*)", text.replace(" ", ""))
        if not match or match[1].count("<") != len(match[3]):
            raise ValueError(f"{text!r} is not a type; write one like f64 or list<f64>")
        if match[2] not in ARROW_TYPES:
            spelt = {"float32": "f32", "float": "f64", "float64": "f64", "double": "f64"}
            hint = spelt.get(match[2]) or re.sub(r"^(u)int|^(i)nt", r"\1\2", match[2])
            raise ValueError(f"there is no type {match[2]!r}; {suggest(hint, ARROW_TYPES)}")
        if len(match[3]) > MAX_LIST_DEPTH:
            raise ValueError(f"lists nest at most {MAX_LIST_DEPTH} deep; explode the outer one")
        return cls(match[2], len(match[3]))

    def __str__(self) -> str:
        return "list<" * self.depth + self.base + ">" * self.depth

    @property
    def arrow(self) -> pa.DataType:
        return pa.list_(self.element.arrow) if self.depth else ARROW_TYPES[self.base]

    @property
    def element(self) -> FieldType:
        return FieldType(self.base, self.depth - 1)

    @property
    def listed(self) -> FieldType:
        return FieldType(self.base, self.depth + 1)

    @property
    def is_integer(self) -> bool:
        return self.base in INTEGER_RANGES

    @property
    def is_float(self) -> bool:
        return self.base in ("f32", "f64")

    @property
    def is_number(self) -> bool:
        return self.is_integer or self.is_float

    def widens_to(self, other: FieldType) -> bool:
        """Whether `other` holds every value of this type. Casts and schema history both ask."""
        if self.depth != other.depth:
            return False
        if self.is_integer and other.is_integer:
            mine, theirs = INTEGER_RANGES[self.base], INTEGER_RANGES[other.base]
            return theirs[0] <= mine[0] and mine[1] <= theirs[1]
        return self.base == other.base or (self.base, other.base) == ("f32", "f64")


@dataclass(frozen=True)
class Column:
    id: int
    name: str
    type: FieldType
    unit: str | None = None
    role: Literal["envelope", "identity", "index", "field"] = "field"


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


def check_distinct(kept: Iterable[Column], added: Iterable[tuple[Column, Checks]]) -> None:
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
