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
_EXACT_FLOATS = 2**53
_ITEMS = None
"""The step from an array to its elements, where any other step is a key."""

_Path = tuple[str | None, ...]


def json_leaves(channel: Channel, documents: list[Any]) -> Iterator[tuple[Tokens, str | None, int]]:
    """Each leaf's pointer, scalar type (None if only nulls were seen) and list depth.

    The schema is believed where it speaks, and the sample covers the rest.
    """
    leaves: dict[_Path, str | None] = {}
    if channel.schema_encoding == "jsonschema":
        try:
            schema = from_json(channel.schema)
        except ValueError:
            schema = None
        nodes = islice(_declared(schema, schema, (), 0), _MAX_NODES)
        leaves |= {path: base for path, base in nodes if base}
    for path, base in _sampled(documents, ()):
        if not any(path[:length] in leaves for length in range(len(path) + 1)):
            leaves[path] = base
        if len(leaves) > MAX_FIELDS:
            break
    for path, base in leaves.items():
        tokens = ["*" if step is _ITEMS else step for step in path]
        while tokens and path[len(tokens) - 1] is _ITEMS:
            tokens.pop()
        yield tuple(tokens), base, path.count(_ITEMS)


def _declared(root: Any, node: Any, path: _Path, depth: int) -> Iterator[tuple[_Path, str | None]]:
    """Every node yields something, so that the caller can bound a schema that refers to itself."""
    yield path, None
    if not isinstance(node, dict) or depth > _MAX_DEPTH:
        return
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#/"):
        target = root
        for key in reference[2:].split("/"):
            target = target.get(key) if isinstance(target, dict) else None
        yield from _declared(root, target, path, depth + 1)
    elif isinstance(node.get("properties"), dict):
        for key, child in node["properties"].items():
            yield from _declared(root, child, (*path, key), depth + 1)
    elif "items" in node:
        yield from _declared(root, node["items"], (*path, _ITEMS), depth + 1)
    else:
        names = node.get("type") if isinstance(node.get("type"), list) else [node.get("type")]
        bases = {_SCHEMA_TYPES.get(str(name)) for name in names or () if name != "null"}
        if node.get("contentEncoding") == "base64":
            yield path, "bytes"
        elif len(bases) == 1 or bases == {"i64", "f64"}:
            yield path, "f64" if "f64" in bases else bases.pop()


def _sampled(values: list[Any], path: _Path) -> Iterator[tuple[_Path, str | None]]:
    """Where kinds are mixed, the one in most shapes wins, and the others will be quarantined."""
    kinds = Counter(float if type(v) is int else type(v) for v in values if v is not None)
    kind = kinds.most_common(1)[0][0] if kinds and len(path) < _MAX_DEPTH else None
    if kind is dict:
        children: dict[str, list[Any]] = {}
        for value in values:
            for key, child in value.items() if type(value) is dict else ():
                children.setdefault(key, []).append(child)
        for key, seen in children.items():
            yield from _sampled(seen, (*path, key))
    elif kind is list:
        yield from _sampled([e for v in values if type(v) is list for e in v], (*path, _ITEMS))
    elif kind is float:
        yield path, _number_type([value for value in values if type(value) in (int, float)])
    else:
        yield path, "str" if kind is str else "bool" if kind is bool else None


def _number_type(numbers: list[Any]) -> str:
    low, high = min(numbers), max(numbers)
    if any(type(number) is float for number in numbers) or max(-low, high) <= _EXACT_FLOATS:
        return "f64"
    if low >= -(2**63) and high < 2**63:
        return "i64"
    return "u64" if low >= 0 and high < 2**64 else "f64"
