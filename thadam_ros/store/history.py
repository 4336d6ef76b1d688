"""Each table's columns over time, and which changes to them are safe."""

from __future__ import annotations

from dataclasses import astuple
from typing import Any

from thadam_ros.model.columns import Column, Columns, FieldType
from thadam_ros.store.options import Dialect

Versions = list[dict[str, Any]]
"""A table's schemas as the catalog keeps them, oldest first."""


def describe(columns: Columns, dialect: Dialect) -> dict[str, Any]:
    return {
        "columns": [[c.id, c.name, str(c.type), c.unit] for c in columns],
        "dialect": list(astuple(dialect)),
    }


def folder_name(dataset: str, version: int) -> str:
    return dataset if version == 1 else f"{dataset}.v{version}"


def objections(versions: Versions, columns: Columns) -> list[tuple[str, str]]:
    """The code and the message for each reason that `columns` cannot follow `versions`."""
    known = {
        id: Column(id, name, FieldType.parse(kind), unit)
        for version in versions
        for id, name, kind, unit in version["columns"]
    }
    current = {entry[0] for entry in versions[-1]["columns"]} if versions else set()
    found = []
    for new in columns:
        if (old := known.get(new.id)) is None:
            continue
        if new.id not in current and old.name != new.name:
            code = "schema.retired_id"
        elif not old.type.widens_to(new.type):
            both = [(t.depth, t.is_integer, t.is_float) for t in (old.type, new.type)]
            code = (
                "schema.narrowing" if both[0] == both[1] and old.type.is_number else "schema.kind"
            )
        elif old.unit != new.unit:
            code = "schema.unit"
        else:
            continue
        change = f"id {new.id} was {_spell(old)} and is now {_spell(new)}"
        found.append((code, f"{change}; put it back, give it a new id, or use another data folder"))
    return found


def _spell(column: Column) -> str:
    return f"{column.name}: {column.type}" + (f" in {column.unit}" if column.unit else "")
