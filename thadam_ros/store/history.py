"""Each table's columns over time, and which changes to them are safe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

from thadam_ros.model.columns import Column, Columns, FieldType
from thadam_ros.store.options import Dialect


class Feed(NamedTuple):
    """Which messages a table takes: its dataset's `match.topic`, `decode` and `match.types`."""

    topic: str
    decode: str
    types: Sequence[str]


@dataclass(frozen=True)
class SchemaVersion:
    """A table's own columns and dialect. Each version has a folder to itself.

    Release 0.1 recorded neither `feed` nor the columns' origins.
    """

    columns: Columns
    dialect: Dialect
    feed: Feed | None = field(default=None, compare=False)

    @classmethod
    def of(cls, columns: Columns, dialect: Dialect, feed: Feed) -> SchemaVersion:
        """The version that has these columns. Their roles do not show in a file."""
        return cls(tuple(replace(column, role="field") for column in columns), dialect, feed)

    @classmethod
    def from_plain(cls, data: Mapping[str, Any]) -> SchemaVersion:
        """The version that `plain` gave."""
        origins = data.get("origins", {})
        columns = tuple(
            Column(id, name, FieldType.parse(kind), unit, origin=origins.get(name))
            for id, name, kind, unit in data["columns"]
        )
        feed = Feed(*data["feed"]) if data.get("feed") else None
        return cls(columns, Dialect(*data["dialect"]), feed)

    def plain(self) -> dict[str, Any]:
        """This version as data that JSON can hold."""
        return {
            "columns": [[c.id, c.name, str(c.type), c.unit] for c in self.columns],
            "dialect": list(astuple(self.dialect)),
            "origins": {c.name: c.origin for c in self.columns if c.origin is not None},
            "feed": self.feed and list(self.feed),
        }


def origin_key(origin: str | None, name: str = "") -> str:
    """A key that is equal for columns of one field. With no origin on record, the name tells."""
    if origin is None:
        return "/" + name.replace(".", "/")
    return origin.replace("/*", "").removeprefix("^")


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
    moved = _moved_ids(list(known.values()), columns)
    for new in columns:
        old = known.get(new.id)
        if old is None:
            continue
        code = (
            "schema.moved" if new.id in moved else _conflict_code(old, new, new.id not in current)
        )
        if code:
            yield Conflict(code, f"id {new.id} was {_describe(old)} and is now {_describe(new)}")


def doubts(old: SchemaVersion, new: SchemaVersion) -> Iterator[str]:
    """The changes that are allowed, but are as likely to be a mistake."""
    if old.feed and new.feed and old.feed.topic != new.feed.topic:
        yield f"it held {old.feed.topic} and now gets {new.feed.topic}; to part them, change its id"
    before = {column.id: column for column in old.columns}
    for column in new.columns:
        was = before.get(column.id, column)
        if was.name != column.name and origin_key(was.origin, was.name) != origin_key(
            column.origin, column.name
        ):
            yield (
                f"id {column.id} has both a new name and a new source, so old values of {was.name} "
                f"now read as {column.name}; if it is another field, give it a new id"
            )


def _moved_ids(known: Sequence[Column], columns: Columns) -> set[int]:
    """The ids that look renamed only because fields have shifted from one id to another."""
    before = {column.id: origin_key(column.origin, column.name) for column in known}
    after = {column.id: origin_key(column.origin, column.name) for column in columns}
    names = {column.id: column.name for column in known}
    fields_before = set(before.values())
    fields_after = set(after.values())
    return {
        column.id
        for column in columns
        if column.id in before
        and column.name != names[column.id]
        and before[column.id] != after[column.id]
        and (before[column.id] in fields_after or after[column.id] in fields_before)
    }


def _conflict_code(old: Column, new: Column, is_retired: bool) -> str | None:
    if is_retired and old.name != new.name:
        return "schema.retired_id"
    if not old.type.widens_to(new.type):
        is_narrower = old.type.is_number and _kind(old.type) == _kind(new.type)
        return "schema.narrowing" if is_narrower else "schema.kind"
    return "schema.unit" if old.unit and old.unit != new.unit else None


def _kind(type: FieldType) -> tuple[int, bool, bool]:
    return type.depth, type.is_integer, type.is_float


def _describe(column: Column) -> str:
    unit = f" in {column.unit}" if column.unit else ""
    return f"{column.name}: {column.type}{unit}"
