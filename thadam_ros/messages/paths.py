"""What lies at a pointer in a message type, worked out from the definition alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from thadam_ros.messages.types import BYTES, DURATION, PRIMITIVES, TIME, Member, MessageType
from thadam_ros.messages.view import NoSuchPathError, Pointer, Tokens, array_index, split_dots
from thadam_ros.model.columns import FieldType
from thadam_ros.model.errors import nearest

_STAMPS = {TIME: "ts", DURATION: "i64"}


@dataclass(frozen=True)
class Leaf:
    """A value that makes one column. `owner` is the type that declares it."""

    tokens: Tokens
    type: FieldType
    member: Member
    owner: str

    @property
    def name(self) -> str:
        """The name of its column."""
        return ".".join(token for token in self.tokens if token != "*")

    @property
    def pointer(self) -> str:
        """The pointer to it, as a pipeline file writes one."""
        return "/" + ".".join(self.tokens).replace(".*.", "/*/")


def scalar_base(kind: MessageType | str) -> str | None:
    """The field type of a primitive, a Time or a Duration; None for any other message."""
    if isinstance(kind, MessageType):
        return _STAMPS.get(kind.name)
    return kind if kind == BYTES else PRIMITIVES[kind]


def leaves_of(message: MessageType, above: Tokens = ()) -> Iterator[Leaf]:
    """Every value in `message` that makes a column, in the order of the definition."""
    for member in message.members:
        tokens = (*above, member.name)
        is_array = member.length is not None
        if base := scalar_base(member.type):
            depth = tokens.count("*")
            if is_array and base == "u8":
                base = "bytes"
            elif is_array:
                depth += 1
            yield Leaf(tokens, FieldType(base, depth), member, message.name)
        elif isinstance(member.type, MessageType):
            yield from leaves_of(member.type, (*tokens, "*") if is_array else tokens)


def member_at(root: Member, tokens: Tokens) -> Member:
    """The member that a pointer ends on. Raises NoSuchPathError."""
    member = _find_member(root, tokens)
    if member is None:
        raise NoSuchPathError(_explain_missing(root, tokens))
    return member


def _find_member(root: Member, tokens: Tokens) -> Member | None:
    member = root
    for token in split_dots(tokens):
        if member.length is not None and (token == "*" or array_index(token) is not None):
            member = member.element
        elif member.length is None and token in getattr(member.type, "by_name", ()):
            assert isinstance(member.type, MessageType)
            member = member.type.by_name[token]
        else:
            return None
    return member


def natural_type(root: Member, tokens: Tokens) -> FieldType | None:
    """The type of the values at a pointer; None if they are messages. Raises NoSuchPathError."""
    member = member_at(root, tokens)
    base = scalar_base(member.type)
    if base is None:
        return None
    depth = split_dots(tokens).count("*")
    if member.length is not None:
        depth += 1
    return FieldType(base, depth)


def holds_stamp(root: Member, tokens: Tokens) -> bool:
    """Whether a pointer leads to a single ROS time."""
    return bool(_find_member(root, tokens)) and natural_type(root, tokens) == FieldType("ts")


def _explain_missing(root: Member, tokens: Tokens) -> str:
    written = str(Pointer(tokens))
    if isinstance(root.type, str):
        return f'a {root.type} has no {written}; write "" for the value itself'
    paths = [leaf.pointer for leaf in leaves_of(root.type)]
    paths += [f"/{name}" for name in root.type.by_name]
    closest = nearest(written, paths, cutoff=0)
    hint = f"; the nearest is {closest}" if closest else ""
    return f"{root.type.name} has no {written}{hint}"


def constants_at(root: Member, tokens: Tokens) -> tuple[MessageType, list[str]] | None:
    """The type that declares the field at a pointer, and which of its constants label the field."""
    path = list(split_dots(tokens))
    while path and (path[-1] == "*" or array_index(path[-1]) is not None):
        path.pop()
    if (member := _find_member(root, tuple(path))) and member.enum:
        return member.enum, [constant.name for constant in member.enum.constants]
    parent = _find_member(root, tuple(path[:-1])) if path else None
    owner = parent.type if parent else None
    if not (isinstance(owner, MessageType) and owner.constants):
        return None
    labels = _labels_by_field(owner)
    return (owner, labels[path[-1]]) if path[-1] in labels else None


@lru_cache(256)
def _labels_by_field(owner: MessageType) -> dict[str, list[str]]:
    """Nothing in a definition says which field a constant is for.

    It goes to the fields of its own kind whose names it shares the most words with. One that
    shares none goes to those that get no other.
    """
    kinds = {own.name: kind for own in owner.members if (kind := _kind_of(own.type))}
    named: dict[str, list[str]] = {name: [] for name in kinds}
    unnamed: dict[str | None, list[str]] = {}
    for constant in owner.constants:
        kind = _kind_of(constant.type)
        likeness = {name: _likeness(name, constant.name) for name in kinds if kinds[name] == kind}
        best = max(likeness.values(), default=0)
        takers = [named[name] for name in likeness if best and likeness[name] == best]
        for labels in takers or [unnamed.setdefault(kind, [])]:
            labels.append(constant.name)
    return {name: own or unnamed.get(kinds[name], []) for name, own in named.items()}


def _kind_of(kind: MessageType | str) -> str | None:
    """Definitions often give a field and its constants different widths."""
    if not isinstance(kind, str):
        return None
    scalar = FieldType(PRIMITIVES[kind])
    return "integer" if scalar.is_integer else "float" if scalar.is_float else scalar.base


def _likeness(field: str, constant: str) -> float:
    """How well a field's words match those that a constant's name has before its last."""
    words = set(field.lower().split("_"))
    shared = len(words.intersection(constant.lower().split("_")[:-1]))
    return shared + shared / len(words)
