"""The text files that people save, and YAML by the 1.2 core rules that remembers its lines."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from thadam_ros.model.errors import KeyPath, Mistake

MAX_DEPTH = 32
MAX_ALIASED_NODES = 500_000

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS: dict[str, object] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NUMBER = re.compile(
    r"(?P<int>[-+]?[0-9]{1,100})|(?P<based>0x[0-9a-fA-F]{1,100}|0o[0-7]{1,100})"
    r"|(?P<float>[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<special>[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))"
)


def decode_text(raw: bytes) -> str:
    """Unicode text with its line ends made `\\n`. Raises ValueError for a legacy code page."""
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{error}; save the file as UTF-8") from None


class Map(dict[str, Any]):
    """A mapping. Keys are always their text, so `null:` and `007:` mean what they say."""

    def __init__(self, line: int) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[str, int] = {}


class Seq(list[Any]):
    """A sequence. `places` holds each item's index as written, and its line."""

    def __init__(self, line: int) -> None:
        super().__init__()
        self.line = line
        self.places: list[tuple[int, int]] = []

    def remove_at(self, index: int) -> None:
        """Remove an item. The others keep the index and the line that they were written at."""
        del self[index], self.places[index]


class YamlError(ValueError):
    """The text is not YAML that can be read to its end."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def core_scalar(text: str) -> object:
    """The value of an unquoted scalar."""
    if text in _WORDS:
        return _WORDS[text]
    match = _NUMBER.fullmatch(text)
    if match is None:
        return text
    if match.lastgroup == "int":
        return int(text, 10)
    if match.lastgroup == "based":
        return int(text, 0)
    if match.lastgroup == "special":
        return float(text.replace(".", ""))
    return float(text)


def read_yaml(
    text: str, scalar: Callable[[str], object] = core_scalar
) -> tuple[Any, list[Mistake]]:
    """The one document in `text`, and its repeated keys."""
    try:
        builder = _TreeBuilder(yaml.parse(text, LOADER), scalar)
        return builder.document(), builder.problems
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except yaml.YAMLError as error:
        raise YamlError(1, f"{str(error).splitlines()[0]}; remove that character") from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> YamlError:
    """The parser's complaint, with its line and a remedy."""
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    line_text = "".join(text.split("\n")[line - 1 : line])
    if "\t" in line_text:
        remedy = "indent with spaces, not tabs"
    elif "[*]" in line_text:
        remedy = "put a signal that has brackets in quotes"
    else:
        remedy = "check indents, brackets and quotes"
    context = ""
    if error.context and error.context_mark:
        context = f" ({error.context} on line {error.context_mark.line + 1})"
    return YamlError(line, f"{error.problem}{context}; {remedy}")


class _TreeBuilder:
    """Builds `Map`s, `Seq`s and scalars from the parser's events."""

    def __init__(self, events: Iterator[Any], scalar: Callable[[str], object]) -> None:
        self.problems: list[Mistake] = []
        self._events = events
        self._scalar = scalar
        self._anchors: dict[str, Any] = {}
        self._aliased_nodes = 0

    def document(self) -> Any:
        """The value of the only document that is not empty, or None."""
        root = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._node(next(self._events), ())
                if value is None:
                    continue
                if root is not None:
                    raise YamlError(_line(event), "a second document starts here; remove the ---")
                root = value
        return root

    def _node(self, event: Any, path: KeyPath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise YamlError(
                    _line(event), f"*{event.anchor} has no anchor above; add or quote it"
                )
            return self._copy(self._anchors[event.anchor], len(path), _line(event))
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise YamlError(_line(event), f"the tag {event.tag} is not supported; remove it")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else self._scalar(event.value)
        else:
            _check_depth(len(path), _line(event))
            build = self._sequence if isinstance(event, yaml.SequenceStartEvent) else self._mapping
            value = build(_line(event), path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _events_until(self, end: type) -> Iterator[Any]:
        """The first event of each entry in a collection. The caller consumes the entry's others."""
        while not isinstance(event := next(self._events), end):
            yield event

    def _sequence(self, line: int, path: KeyPath) -> Seq:
        items = Seq(line)
        for event in self._events_until(yaml.SequenceEndEvent):
            items.places.append((len(items), _line(event)))
            items.append(self._node(event, (*path, len(items))))
        return items

    def _mapping(self, line: int, path: KeyPath) -> Map:
        mapping = Map(line)
        to_merge = []
        for event in self._events_until(yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise YamlError(_line(event), "a key must be text; quote values that start with {")
            key = event.value
            value = self._node(next(self._events), (*path, key))
            if key == "<<" and not event.style:
                to_merge += value if isinstance(value, Seq) else [value]
            elif key in mapping:
                message = f"this key is already on line {mapping.lines[key]}; remove one of them"
                self.problems.append(
                    Mistake((*path, key), "config.duplicate", message, line=_line(event))
                )
            else:
                mapping[key] = value
                mapping.lines[key] = _line(event)
        for other in to_merge:
            _merge_into(mapping, other)
        return mapping

    def _copy(self, value: Any, depth: int, line: int) -> Any:
        self._aliased_nodes += 1
        if self._aliased_nodes > MAX_ALIASED_NODES:
            raise YamlError(line, f"aliases expand past {MAX_ALIASED_NODES:,} values; use fewer")
        if isinstance(value, Map):
            _check_depth(depth, line)
            mapping = Map(value.line)
            mapping.update({key: self._copy(item, depth + 1, line) for key, item in value.items()})
            mapping.lines = dict(value.lines)
            return mapping
        if isinstance(value, Seq):
            _check_depth(depth, line)
            items = Seq(value.line)
            items.extend(self._copy(item, depth + 1, line) for item in value)
            items.places = list(value.places)
            return items
        return value


def _merge_into(mapping: Map, other: object) -> None:
    """Apply a `<<` key: add the keys of `other` that `mapping` does not have."""
    if not isinstance(other, Map):
        raise YamlError(mapping.line, "<< merges mappings only; point it at one")
    for key, value in other.items():
        if key not in mapping:
            mapping[key] = value
            mapping.lines[key] = other.lines[key]


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _check_depth(depth: int, line: int) -> None:
    if depth >= MAX_DEPTH:
        raise YamlError(line, f"this nests deeper than {MAX_DEPTH} levels; flatten it")
