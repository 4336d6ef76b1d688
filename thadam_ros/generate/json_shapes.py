"""The columns of a JSON channel, from its JSON Schema or from a sample of its messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic_core import from_json

from thadam_ros.datasets.options import MAX_FIELDS
from thadam_ros.messages.view import Tokens
from thadam_ros.model.batch import Channel

_MAX_DEPTH = 32
_MAX_NODES = 100_000
_SCHEMA_TYPES = {"number": "f64", "integer": "i64", "string": "str", "boolean": "bool"}
_LARGEST_EXACT_FLOAT = 2**53
_ITEMS = None
"""The step from an array to its elements, where any other step is a key."""

_Path = tuple[str | None, ...]


def json_leaves(channel: Channel, documents: list[Any]) -> Iterator[tuple[Tokens, str | None, int]]:
    """Each leaf's pointer, scalar type (None if only nulls were seen) and list depth.

    The schema is believed where it speaks, and the sample covers the rest.
    """
    leaves: dict[_Path, str | None] = {}
    if channel.schema_encoding == "jsonschema":
        leaves |= _schema_leaves(channel.schema)
    for path, base in _sampled(documents, ()):
        is_covered = any(path[:length] in leaves for length in range(len(path) + 1))
        if not is_covered:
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
    return {path: base for path, base in nodes if base}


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


def _sampled(values: list[Any], path: _Path) -> Iterator[tuple[_Path, str | None]]:
    """The leaves under the values seen at `path`, each with its scalar type.

    Where kinds are mixed, the one in most shapes wins, and the others will be quarantined.
    """
    kind = _commonest_kind(values) if len(path) < _MAX_DEPTH else None
    if kind is dict:
        children: dict[str, list[Any]] = {}
        for value in values:
            if type(value) is dict:
                for key, child in value.items():
                    children.setdefault(key, []).append(child)
        for key, seen in children.items():
            yield from _sampled(seen, (*path, key))
    elif kind is list:
        elements = [element for value in values if type(value) is list for element in value]
        yield from _sampled(elements, (*path, _ITEMS))
    elif kind is float:
        numbers = [value for value in values if type(value) in (int, float)]
        yield path, _number_type(numbers)
    elif kind is str:
        yield path, "str"
    elif kind is bool:
        yield path, "bool"
    else:
        yield path, None


def _commonest_kind(values: list[Any]) -> type | None:
    """The type of most of the values that are not null. All numbers count as floats."""
    kinds = Counter(float if type(v) is int else type(v) for v in values if v is not None)
    return max(kinds, key=kinds.__getitem__, default=None)


def _number_type(numbers: list[Any]) -> str:
    low = min(numbers)
    high = max(numbers)
    has_floats = any(type(number) is float for number in numbers)
    if has_floats or max(-low, high) <= _LARGEST_EXACT_FLOAT:
        return "f64"
    if low >= -(2**63) and high < 2**63:
        return "i64"
    return "u64" if low >= 0 and high < 2**64 else "f64"
