"""Each table's columns over time, and which changes to them are safe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from thadam_ros.model.columns import Column, Columns, FieldType
from thadam_ros.store.options import Dialect


@dataclass(frozen=True)
class SchemaVersion:
    """A table's own columns and dialect. Each version has a folder to itself."""

    columns: Columns
    dialect: Dialect

    @classmethod
    def of(cls, columns: Columns, dialect: Dialect) -> SchemaVersion:
        """The version that has these columns. Their roles do not show in a file."""
        return cls(tuple(Column(c.id, c.name, c.type, c.unit) for c in columns), dialect)

    @classmethod
    def from_plain(cls, data: Mapping[str, Any]) -> SchemaVersion:
        """The version that `plain` gave."""
        columns = tuple(
            Column(id, name, FieldType.parse(kind), unit)
            for id, name, kind, unit in data["columns"]
        )
        return cls(columns, Dialect(*data["dialect"]))

    def plain(self) -> dict[str, Any]:
        """This version as data that JSON can hold."""
        return {
            "columns": [[c.id, c.name, str(c.type), c.unit] for c in self.columns],
            "dialect": list(astuple(self.dialect)),
        }


class Conflict(NamedTuple):
    """A reason that a column cannot follow its table's history."""

    code: str
    message: str


def folder_name(table: str, version: int) -> str:
    """Where the files of a table's version go. Versions count from 1."""
    return table if version == 1 else f"{table}.v{version}"


def conflicts(versions: Sequence[SchemaVersion], columns: Columns) -> Iterator[Conflict]:
    """Each reason that `columns` cannot follow `versions`, which are oldest first."""
    known = {column.id: column for version in versions for column in version.columns}
    current = {column.id for column in versions[-1].columns} if versions else set()
    for new in columns:
        old = known.get(new.id)
        if old and (code := _conflict_code(old, new, is_retired=new.id not in current)):
            yield Conflict(
                code,
                f"id {new.id} was {_describe(old)} and is now {_describe(new)}; "
                "put it back, give it a new id, or use another data folder",
            )


def _conflict_code(old: Column, new: Column, is_retired: bool) -> str | None:
    if is_retired and old.name != new.name:
        return "schema.retired_id"
    if not old.type.widens_to(new.type):
        is_narrower = old.type.is_number and _kind(old.type) == _kind(new.type)
        return "schema.narrowing" if is_narrower else "schema.kind"
    return "schema.unit" if old.unit != new.unit else None


def _kind(type: FieldType) -> tuple[int, bool, bool]:
    return type.depth, type.is_integer, type.is_float


def _describe(column: Column) -> str:
    unit = f" in {column.unit}" if column.unit else ""
    return f"{column.name}: {column.type}{unit}"
