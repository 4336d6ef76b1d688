"""The hashes by which ROS tells one version of a type from another."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from functools import cache
from typing import Any

from thadam_ros.messages.types import (
    DURATION,
    PLACEHOLDER_FIELD,
    PRIMITIVES,
    SEQUENCE,
    TIME,
    Constant,
    Declared,
    FieldDeclaration,
)

Find = Callable[[str], Declared]
"""Gives a type's declarations. `resolve` must have accepted them, so that none holds itself."""

_TYPE_IDS = {
    "int8": 2, "uint8": 3, "char": 3, "int16": 4, "uint16": 5, "int32": 6, "uint32": 7,
    "int64": 8, "uint64": 9, "float32": 10, "float64": 11, "bool": 15, "byte": 16,
    "string": 17, "wstring": 18,
}  # fmt: skip
"""Those of type_description_interfaces/FieldType, to which the others here are added."""
_NESTED = 1
_BOUNDED_STRING = 4
_ARRAY = 48
_BOUNDED_SEQUENCE = 96
_UNBOUNDED_SEQUENCE = 144
_ROS1_STAMPS = {TIME: "time", DURATION: "duration"}


def rihs01(name: str, find: Find) -> str:
    """ROS 2's hash, of a JSON description of the type and of all those inside it."""
    described: dict[str, Any] = {}
    waiting = [name]
    while waiting:
        if (own := waiting.pop()) not in described:
            fields = [field for field in find(own) if isinstance(field, FieldDeclaration)]
            fields = fields or [FieldDeclaration(PLACEHOLDER_FIELD, "uint8")]
            described[own] = {"type_name": own, "fields": list(map(_description, fields))}
            waiting += [field.type for field in fields if field.type not in PRIMITIVES]
    whole = {
        "type_description": described.pop(name),
        "referenced_type_descriptions": [described[own] for own in sorted(described)],
    }
    return f"RIHS01_{hashlib.sha256(json.dumps(whole).encode()).hexdigest()}"


def _description(field: FieldDeclaration) -> dict[str, Any]:
    id = _TYPE_IDS.get(field.type, _NESTED) + _BOUNDED_STRING * bool(field.most_letters)
    capacity = field.most_elements
    if field.length == SEQUENCE:
        id += _BOUNDED_SEQUENCE if capacity else _UNBOUNDED_SEQUENCE
    elif field.length:
        id += _ARRAY
        capacity = field.length
    kind = {
        "type_id": id,
        "capacity": capacity,
        "string_capacity": field.most_letters,
        "nested_type_name": "" if field.type in PRIMITIVES else field.type,
    }
    return {"name": field.name, "type": kind}


def md5(name: str, find: Find) -> str:
    """ROS 1's hash, of the constants and then the fields, with each message type as its hash."""

    @cache
    def hashed(own: str) -> str:
        declared = sorted(find(own), key=lambda field: not isinstance(field, Constant))
        text = "\n".join(map(line, declared))
        return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()

    def line(field: FieldDeclaration | Constant) -> str:
        if isinstance(field, Constant):
            return f"{field.type} {field.name}={field.text or field.value}"
        if field.type not in PRIMITIVES and field.type not in _ROS1_STAMPS:
            return f"{hashed(field.type)} {field.name}"
        brackets = {None: "", SEQUENCE: "[]"}.get(field.length, f"[{field.length}]")
        return f"{_ROS1_STAMPS.get(field.type, field.type)}{brackets} {field.name}"

    return hashed(name)
