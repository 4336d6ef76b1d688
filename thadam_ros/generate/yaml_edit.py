"""Writing YAML, and adding to a file without disturbing a character of what is there."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from thadam_ros.model.errors import KeyPath
from thadam_ros.system.text import LOADER, core_scalar

_PLAIN = re.compile(r"[A-Za-z_/^][\w./^*-]*", re.ASCII)


def flow(value: Any) -> str:
    """`value` on one line, quoted only where it must be."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key}: {flow(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN.fullmatch(value) and core_scalar(value) == value:
        return value
    return _quoted(value)


def _quoted(text: str) -> str:
    """`text` in double quotes, escaped so that a pipeline file reads it back unchanged."""
    encodable = text.encode(errors="replace").decode()
    literal = encodable.replace("${env:", "$${env:")
    escaped = re.sub(r'["\\]', r"\\\g<0>", literal)
    printable = "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped)
    return f'"{printable}"'


class _Position(NamedTuple):
    """A place in the text, counted from zero."""

    line: int
    column: int


class _Edit(NamedTuple):
    """Text to put in place of what is between two positions."""

    start: _Position
    end: _Position
    text: str


class YamlEditor:
    """Collects additions to a valid YAML mapping, and then makes them all at once."""

    def __init__(self, text: str) -> None:
        self._lines = (text if text.endswith("\n") else text + "\n").split("\n")
        self._root: Any = yaml.compose(text, LOADER)
        self._edits: list[_Edit] = []

    def append(self, path: KeyPath, items: Sequence[Any], blocks: Sequence[str]) -> None:
        """Add to the list at `path`. `blocks` spell the same items as unindented block entries."""
        if not items:
            return
        key, node = self._find(path)
        if node is None and self._root.flow_style:
            self._insert_in_flow(self._root, f"{path[0]}: {flow(list(items))}")
        elif node is None:
            self._insert_lines(self._root, f"\n{path[0]}:\n" + _indented(blocks, 2))
        elif not node.flow_style:
            self._insert_lines(node, _indented(blocks, node.start_mark.column))
        elif node.value or self._root.flow_style:
            self._insert_in_flow(node, ", ".join(map(flow, items)))
        else:
            lines = _indented(blocks, key.start_mark.column + 2).strip("\n")
            edit = _Edit(_position(key.end_mark), _position(node.end_mark), f":\n{lines}")
            self._edits.append(edit)

    def replace(self, key: str, block: str) -> None:
        """Replace a top-level key and its value."""
        name, node = self._find((key,))
        start = _position(name.start_mark)
        end = _position(_last_leaf(node).end_mark)
        self._edits.append(_Edit(start, end, block.rstrip()))

    def text(self) -> str:
        """The text with every edit made."""
        line_starts = [0]
        for line in self._lines:
            line_starts.append(line_starts[-1] + len(line) + 1)

        def offset(position: _Position) -> int:
            return line_starts[position.line] + position.column

        original = "\n".join(self._lines)
        parts = []
        copied_to = 0
        for edit in sorted(self._edits, key=lambda edit: edit.start):
            parts.append(original[copied_to : offset(edit.start)])
            parts.append(edit.text)
            copied_to = offset(edit.end)
        parts.append(original[copied_to:])
        return "".join(parts)

    def _find(self, path: KeyPath) -> tuple[Any, Any]:
        """The nodes of the last key on `path` and of its value. Both are None if it is absent."""
        key = None
        node = self._root
        for step in path:
            if isinstance(step, int):
                node = node.value[step]
            else:
                key, node = _entry(node, step)
        return key, node

    def _insert_lines(self, node: Any, lines: str) -> None:
        end = _last_leaf(node).end_mark
        next_line = end.line + 1 if end.column > 0 else end.line
        position = _Position(next_line, 0)
        self._edits.append(_Edit(position, position, lines))

    def _insert_in_flow(self, node: Any, text: str) -> None:
        if node.value:
            last = node.value[-1]
            if isinstance(node, yaml.MappingNode):
                _, last = last
            position = _position(last.end_mark)
            text = f", {text}"
        else:
            position = _Position(node.end_mark.line, node.end_mark.column - 1)
        self._edits.append(_Edit(position, position, text))


def _entry(mapping: Any, name: str) -> tuple[Any, Any]:
    for key, value in mapping.value:
        if key.value == name:
            return key, value
    return None, None


def _position(mark: Any) -> _Position:
    return _Position(mark.line, mark.column)


def _last_leaf(node: Any) -> Any:
    """The value that ends last. An alias has its anchor's place, so keys are looked at too."""
    if isinstance(node, yaml.ScalarNode) or node.flow_style:
        return node
    children = node.value if isinstance(node, yaml.SequenceNode) else node.value[-1]
    return max(map(_last_leaf, children), key=lambda leaf: _position(leaf.end_mark))


def _indented(blocks: Sequence[str], indent: int) -> str:
    lines = "\n".join(blocks).split("\n")
    return "".join(f"{' ' * indent}{line}".rstrip() + "\n" for line in lines)
