"""The columns of a JSON channel, from its JSON Schema or from a sample of its messages."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from pydantic_core import from_json

from thadam_ros.datasets.options import MAX_FIELDS
from thadam_ros.messages.view import Tokens
from thadam_ros.model.batch import Channel

_MAX_DEPTH = 32
_MAX_NODES = 100_000
_FEW_KEYS = 32
_MANY_KEYS = 256
_DIGIT = re.compile(r"\d")
_SCHEMA_TYPES = {"number": "f64", "integer": "i64", "string": "str", "boolean": "bool"}
_LARGEST_EXACT_FLOAT = 2**53
_ITEMS = None
"""The step from an array to its elements, where any other step is a key."""

_Path = tuple[str | None, ...]


ANY = "any"
"""Stands for the scalar type of a value that only text can hold, as its kind varies."""


class Shape:
    """All that has been seen at one place in many JSON values, merged."""

    def __init__(self) -> None:
        self._kinds = Counter[type]()
        self._children: dict[str | None, Shape] = {}
        self._extremes: list[Any] = []
        """The least and the greatest integer."""
        self._lacks_children = False
        """Whether it had more keys than are told apart."""

    @classmethod
    def merged(cls, shapes: Sequence[Shape]) -> Shape:
        """The shape of all the values that these have seen."""
        whole = cls()
        inner: dict[str | None, list[Shape]] = {}
        for shape in shapes:
            whole._kinds += shape._kinds
            whole._lacks_children |= shape._lacks_children
            whole._extend_extremes(shape._extremes)
            for step, child in shape._children.items():
                inner.setdefault(step, []).append(child)
        whole._children = {step: cls.merged(children) for step, children in inner.items()}
        return whole

    def add(self, values: list[Any]) -> None:
        """Take in more values. Past `_MAX_NODES` places, no more are told apart."""
        self._add(values, 0, [_MAX_NODES - self._size()])

    def _size(self) -> int:
        return 1 + sum(child._size() for child in self._children.values())

    def _extend_extremes(self, values: list[Any]) -> None:
        if integers := [value for value in (*values, *self._extremes) if type(value) is int]:
            self._extremes = [min(integers), max(integers)]

    def _add(self, values: list[Any], depth: int, room: list[int]) -> None:
        kinds = Counter(map(type, values))
        if int in kinds:
            self._extend_extremes(values)
        self._kinds += kinds
        if depth == _MAX_DEPTH or self._lacks_children or not (dict in kinds or list in kinds):
            return
        inner: dict[str | None, list[Any]] = {}
        for value in values:
            if type(value) is dict:
                for key, child in value.items():
                    inner.setdefault(key, []).append(child)
            elif type(value) is list:
                inner.setdefault(_ITEMS, []).extend(value)
        new = [step for step in inner if step not in self._children]
        if len(new) > min(room[0], MAX_FIELDS - len(self._children)):
            self._lacks_children = True
            self._children = {}
            return
        room[0] -= len(new)
        self._children |= {step: Shape() for step in new}
        for step, seen in inner.items():
            self._children[step]._add(seen, depth + 1, room)

    def _is_keyed_by_data(self) -> bool:
        """Whether it is an object whose keys are values, such as ids, and not names of fields."""
        count = len(self._children)
        if self._lacks_children or count <= _FEW_KEYS:
            return self._lacks_children
        presence = sum(child._kinds.total() for child in self._children.values()) / count
        is_sparse = 2 * presence < self._kinds[dict]
        has_ids = 2 * sum(bool(_DIGIT.search(key or "")) for key in self._children) > count
        return (is_sparse or has_ids) if count > _MANY_KEYS else (is_sparse and has_ids)

    def leaves(self, path: _Path = ()) -> Iterator[tuple[_Path, str | None]]:
        """The leaves under this place, each with its scalar type.

        Of scalars and lists the commonest kind wins, and the others will be quarantined. Reading
        an object's keys from anything else would give nulls in silence, so that is kept as text.
        So are scalars among lists that are always empty, which give no column to reject them.
        """
        kinds = Counter({k: n for k, n in self._kinds.items() if k not in (int, type(None))})
        kinds += Counter({float: self._kinds[int]})
        kind = max(kinds, key=kinds.__getitem__, default=None)
        if (kind in (dict, list) and len(path) == _MAX_DEPTH) or self._is_keyed_by_data():
            yield path, ANY
        elif dict in kinds:
            keys = [key for key in self._children if key is not _ITEMS]
            for key in filter(_can_be_named, keys):
                yield from self._children[key].leaves((*path, key))
            if len(kinds) > 1 or not all(map(_can_be_named, keys)):
                yield path, ANY
        elif kind is list:
            inner = list(self._children.get(_ITEMS, Shape()).leaves((*path, _ITEMS)))
            has_columns = any(base for _, base in inner)
            yield from inner if has_columns or len(kinds) == 1 else [(path, ANY)]
        elif kind is float:
            yield path, "f64" if self._kinds[float] else _integer_type(*self._extremes)
        else:
            yield path, kind.__name__ if kind else None


def _can_be_named(key: str | None) -> bool:
    """Whether a pointer can lead to this key. In a pointer, `*` is every element."""
    return key is _ITEMS or "*" not in str(key).split(".")


def json_leaves(channel: Channel, shape: Shape) -> Iterator[tuple[Tokens, str | None, int]]:
    """Each leaf's pointer, scalar type (None if only nulls were seen) and list depth.

    The schema is believed where it speaks, and the sample covers the rest.
    """
    declared: dict[_Path, str] = {}
    if channel.schema_encoding == "jsonschema":
        declared = _schema_leaves(channel.schema)
    leaves: dict[_Path, str | None] = {**declared}
    for path, base in shape.leaves():
        if not any(path[:length] in declared for length in range(len(path) + 1)):
            leaves[path] = base
        if len(leaves) > MAX_FIELDS:
            break
    for path, base in leaves.items():
        tokens = ["*" if step is _ITEMS else step for step in path]
        while tokens and path[len(tokens) - 1] is _ITEMS:
            tokens.pop()
        yield tuple(tokens), base, path.count(_ITEMS)


def _schema_leaves(text: bytes) -> dict[_Path, str]:
    try:
        schema = from_json(text)
    except ValueError:
        return {}
    nodes = islice(_declared(schema, schema, (), 0), _MAX_NODES)
    return {path: base for path, base in nodes if base and all(map(_can_be_named, path))}


def _declared(root: Any, node: Any, path: _Path, depth: int) -> Iterator[tuple[_Path, str | None]]:
    """The paths under a schema's node, with the scalar type of those that are leaves.

    Every node yields something, so that the caller can bound a schema that refers to itself.
    """
    yield path, None
    if not isinstance(node, dict) or depth > _MAX_DEPTH:
        return
    reference = node.get("$ref")
    if isinstance(reference, str) and reference.startswith("#/"):
        yield from _declared(root, _resolve(root, reference), path, depth + 1)
    elif isinstance(node.get("properties"), dict):
        for key, child in node["properties"].items():
            yield from _declared(root, child, (*path, key), depth + 1)
    elif "items" in node:
        yield from _declared(root, node["items"], (*path, _ITEMS), depth + 1)
    elif node.get("contentEncoding") == "base64":
        yield path, "bytes"
    else:
        declared = node.get("type")
        names = declared if isinstance(declared, list) else [declared]
        bases = {_SCHEMA_TYPES.get(str(name)) for name in names if name != "null"}
        if bases == {"i64", "f64"}:
            yield path, "f64"
        elif len(bases) == 1:
            yield path, bases.pop()


def _resolve(root: Any, reference: str) -> Any:
    """The node that a `$ref` within the schema points at, or None."""
    target = root
    for key in reference.removeprefix("#/").split("/"):
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _integer_type(low: int, high: int) -> str:
    """A float, in case a fraction comes later, unless that would round what has been seen."""
    if max(-low, high) <= _LARGEST_EXACT_FLOAT:
        return "f64"
    if low >= -(2**63) and high < 2**63:
        return "i64"
    return "u64" if low >= 0 and high < 2**64 else "f64"
