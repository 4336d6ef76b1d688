"""Writing YAML, and adding to a file without disturbing a character of what is there."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

import yaml

from thadam_ros.model.errors import KeyPath
from thadam_ros.text.yaml_tree import LOADER, core_scalar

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
    escaped = re.sub(
        r'["\\]', r"\\\g<0>", value.encode(errors="replace").decode().replace("${env:", "$${env:")
    )
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + '"'


class Editor:
    """Collects additions to a valid YAML mapping, and then makes them all at once."""

    def __init__(self, text: str) -> None:
        self._lines = (text if text.endswith("\n") else text + "\n").split("\n")
        self._root: Any = yaml.compose(text, LOADER)
        self._edits: list[tuple[tuple[int, int], tuple[int, int], str]] = []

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
            self._edits.append((_place(key.end_mark), _place(node.end_mark), f":\n{lines}"))

    def replace(self, key: str, block: str) -> None:
        """Replace a top-level key and its value."""
        name, node = self._find((key,))
        self._edits.append(
            (_place(name.start_mark), _place(_last_leaf(node).end_mark), block.rstrip())
        )

    def text(self) -> str:
        starts = [0]
        for line in self._lines:
            starts.append(starts[-1] + len(line) + 1)
        whole, parts, done = "\n".join(self._lines), list[str](), 0
        for begin, end, new in sorted(self._edits, key=lambda edit: edit[0]):
            parts += whole[done : starts[begin[0]] + begin[1]], new
            done = starts[end[0]] + end[1]
        return "".join([*parts, whole[done:]])

    def _find(self, path: KeyPath) -> tuple[Any, Any]:
        key, node = None, self._root
        for step in path:
            if isinstance(step, int):
                node = node.value[step]
            else:
                key, node = next(
                    (pair for pair in node.value if pair[0].value == step), (None, None)
                )
        return key, node

    def _insert_lines(self, node: Any, lines: str) -> None:
        end = _last_leaf(node).end_mark
        place = (end.line + (end.column > 0), 0)
        self._edits.append((place, place, lines))

    def _insert_in_flow(self, node: Any, text: str) -> None:
        if node.value:
            last = node.value[-1]
            place = _place((last[1] if isinstance(last, tuple) else last).end_mark)
        else:
            place = (node.end_mark.line, node.end_mark.column - 1)
        self._edits.append((place, place, ", " * bool(node.value) + text))


def _place(mark: Any) -> tuple[int, int]:
    return mark.line, mark.column


def _last_leaf(node: Any) -> Any:
    """The value that ends last. An alias has its anchor's place, so keys are looked at too."""
    if isinstance(node, yaml.ScalarNode) or node.flow_style:
        return node
    children = node.value if isinstance(node, yaml.SequenceNode) else node.value[-1]
    return max(map(_last_leaf, children), key=lambda leaf: _place(leaf.end_mark))


def _indented(blocks: Sequence[str], indent: int) -> str:
    lines = "\n".join(blocks).split("\n")
    return "".join(f"{' ' * indent}{line}".rstrip() + "\n" for line in lines)
