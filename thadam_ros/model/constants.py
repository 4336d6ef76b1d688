"""The constants of the message types that a table's columns come from."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

ConstantValue = bool | int | float | str


@dataclass
class Constants:
    """They are kept beside a table's schema and are no part of it."""

    values: dict[str, dict[str, ConstantValue | None]] = field(default_factory=dict)
    """By type and by name. It is None where two definitions of one type disagree."""
    columns: dict[int, tuple[str, list[str]]] = field(default_factory=dict)
    """For a field ID, the type that declares the field, and the constants that label it."""

    def add(self, other: Constants, new_ids: Mapping[int, int] | None = None) -> None:
        """Take in those of more of the table's messages. Another thread may `encode` meanwhile."""
        for type_name, values in other.values.items():
            known = self.values.get(type_name, {})
            agreed = {
                name: own if known.get(name, own) == own else None for name, own in values.items()
            }
            self.values = self.values | {type_name: known | agreed}
        for old_id, (type_name, labels) in other.columns.items():
            id = new_ids.get(old_id, 0) if new_ids else old_id
            earlier = self.columns[id][1] if id in self.columns else []
            self.columns = self.columns | {
                id: (type_name, list(dict.fromkeys([*earlier, *labels])))
            }

    def of(self, id: int) -> Mapping[str, ConstantValue | None]:
        """All those of the type that declares a column's field."""
        return self.values[self.columns[id][0]] if id in self.columns else {}

    def instead_of(self, name: str, id: int) -> list[str]:
        """Those that label a column, if this name labels another field of its type and not it."""
        type_name, own = self.columns.get(id, ("", []))
        is_taken = any(kind == type_name and name in names for kind, names in self.columns.values())
        return own if is_taken and name not in own else []

    def labels(self, id: int) -> dict[ConstantValue, str]:
        """The name of each value of a column. A value with several has them all, joined by |."""
        names: dict[ConstantValue, list[str]] = {}
        for name in self.columns[id][1] if id in self.columns else ():
            if (value := self.of(id).get(name)) is not None:
                names.setdefault(value, []).append(name)
        return {value: "|".join(own) for value, own in names.items()}

    def encode(self) -> str:
        """As JSON, or as no text at all if there are none."""
        plain = {"columns": self.columns, "values": self.values}
        return json.dumps(plain, separators=(",", ":")) if self.columns else ""

    @classmethod
    def decode(cls, text: str | bytes) -> Constants:
        """Those that `encode` gave."""
        if not text:
            return cls()
        plain = json.loads(text)
        columns: Iterable[tuple[str, tuple[str, list[str]]]] = plain["columns"].items()
        return cls(plain["values"], {int(id): (own[0], own[1]) for id, own in columns})
