"""Message types as trees, and the limits that keep a definition from being a bomb."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeGuard

from thadam_ros.model.batch import MAX_MESSAGE_BYTES
from thadam_ros.model.constants import ConstantValue
from thadam_ros.model.errors import UnreadableError

MAX_NESTING = 32
MAX_MEMBERS = 65_536
SEQUENCE = -1
INTERFACE_KINDS = ("msg", "srv", "action")
TIME = "builtin_interfaces/msg/Time"
DURATION = "builtin_interfaces/msg/Duration"
FOXGLOVE_TRANSFORMS = ("foxglove.FrameTransform", "foxglove.FrameTransforms")
CLOCK = "rosgraph_msgs/msg/Clock"
TF_MESSAGE = "tf2_msgs/msg/TFMessage"

PRIMITIVES = {
    "bool": "bool",
    "byte": "u8",
    "char": "u8",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    "float32": "f32",
    "float64": "f64",
    "string": "str",
    "wstring": "str",
}
"""Each ROS primitive and the field type that holds it."""
BYTES = "bytes"
"""A primitive of protobuf's. ROS has arrays of `uint8` for it."""
PLACEHOLDER_FIELD = "structure_needs_at_least_one_member"
"""What ROS 2 generates for a message that has no fields."""
_BULKY = re.compile(r"Image|PointCloud2|Video|EventPacket|AudioData|Octomap|MeshFile")
_BULKY_IN_FOXGLOVE = ("foxglove.PointCloud", "foxglove.Grid", "foxglove.RawAudio")
_FORMER_NAMES = {"tf/msg/tfMessage": TF_MESSAGE}


class DefinitionError(UnreadableError):
    """A message definition is missing or cannot be used."""


@dataclass(frozen=True)
class FieldDeclaration:
    """A field as written. `length` is None, an array's length, or SEQUENCE."""

    name: str
    type: str
    length: int | None = None
    most_elements: int = field(default=0, compare=False)
    most_letters: int = field(default=0, compare=False)
    """The bounds of a sequence and of a string, or 0. They change a type's hash and no bytes."""


@dataclass(frozen=True)
class Constant:
    """A constant that a type declares. `type` is one of the `PRIMITIVES`."""

    name: str
    type: str
    value: ConstantValue
    text: str = field(default="", compare=False)
    """The value as it was written."""

    @classmethod
    def parse(cls, name: str, kind: str, text: str) -> Constant:
        """Raises ValueError if the text is no value of that type."""
        return cls(name, kind, parse_value(kind, text), text)


def parse_value(kind: str, text: str) -> ConstantValue:
    """A primitive as a definition writes it. Raises ValueError."""
    base = PRIMITIVES.get(kind)
    if base is None:
        raise ValueError(f"a {kind} has no value")
    if base == "str":
        is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return text[1:-1].replace(f"\\{text[0]}", text[0]) if is_quoted else text
    if base == "bool":
        return text.lower() == "true" or (text.lower() != "false" and bool(int(text)))
    if base in ("f32", "f64"):
        return float(text)
    return int(text, 10 if text.lstrip("+-").isdigit() else 0)


Declared = list[FieldDeclaration | Constant]
Declarations = dict[str, Declared]
"""The fields and the constants of each type, by its full name."""


@dataclass(frozen=True, eq=False)
class Member:
    """A field whose type is resolved. `length` is None, an array's length, or SEQUENCE."""

    name: str
    type: MessageType | str
    length: int | None = None
    enum: MessageType | None = None
    """The type whose constants are its values, if its definition names one."""

    @property
    def element(self) -> Member:
        """One element of this array or sequence."""
        return Member(self.name, self.type, enum=self.enum)


@dataclass(frozen=True, eq=False)
class MessageType:
    """A message type, with every type inside it resolved. Types compare by identity."""

    name: str
    members: tuple[Member, ...]
    constants: tuple[Constant, ...] = ()

    @cached_property
    def by_name(self) -> dict[str, Member]:
        """Each member under its name."""
        return {member.name: member for member in self.members}

    @cached_property
    def total_members(self) -> int:
        """The number of fields at every depth."""
        return len(self.members) + sum(inner.total_members for inner in self._inner_types())

    @cached_property
    def nesting(self) -> int:
        """The levels of message in this type: 1 if it holds only primitives."""
        return 1 + max((inner.nesting for inner in self._inner_types()), default=0)

    @cached_property
    def min_values(self) -> int:
        """The fewest primitive values in one message, and so a floor on its bytes."""
        total = 0
        for member in self.members:
            each = 1 if isinstance(member.type, str) else member.type.min_values
            total += 1 if member.length == SEQUENCE else each * (member.length or 1)
        return max(total, 1)

    def walk(self) -> Iterator[MessageType]:
        """This type, then every type inside it."""
        yield self
        for inner in self._inner_types():
            yield from inner.walk()

    def _inner_types(self) -> list[MessageType]:
        return [member.type for member in self.members if not isinstance(member.type, str)]


def full_name(name: str, package: str = "") -> str:
    """`package/msg/Name` for any of the ways to write a type's name.

    Some writers put their own name in front, as DDS Recorder does with `fastdds/`.
    """
    parts = name.replace("::", "/").strip("/").split("/")
    if len(parts) > 3 and parts[-2] == "dds_":
        parts = [*parts[:-2], parts[-1].removesuffix("_")]
    if len(parts) > 3 and parts[-2] in INTERFACE_KINDS:
        parts = parts[-3:]
    if len(parts) == 1 and package:
        parts = [package, name]
    if len(parts) == 2:
        parts.insert(1, "msg")
    joined = "/".join(parts)
    return _FORMER_NAMES.get(joined, joined)


def resolve(name: str, find: Callable[[str], Declared]) -> MessageType:
    """Build the tree of the type called `name`. `find` raises if it has no such type."""
    done: dict[str, MessageType] = {}

    def build(type_name: str, above: tuple[str, ...]) -> MessageType:
        if type_name in above:
            raise DefinitionError(f"{type_name} contains itself")
        if len(above) >= MAX_NESTING:
            raise DefinitionError(f"{name} nests deeper than {MAX_NESTING} levels")
        if type_name not in done:
            declared = find(type_name)
            members = tuple(
                build_member(own, (*above, type_name))
                for own in declared
                if isinstance(own, FieldDeclaration) and own.name != PLACEHOLDER_FIELD
            )
            constants = tuple(own for own in declared if _is_label(own))
            done[type_name] = _checked(MessageType(type_name, members, constants))
        return done[type_name]

    def build_member(own: FieldDeclaration, above: tuple[str, ...]) -> Member:
        kind = own.type if own.type in PRIMITIVES else build(own.type, above)
        return Member(own.name, kind, own.length)

    return build(name, ())


def _is_label(own: FieldDeclaration | Constant) -> TypeGuard[Constant]:
    """No value equals NaN, and JSON holds no infinity."""
    return isinstance(own, Constant) and (type(own.value) is not float or math.isfinite(own.value))


def _checked(message: MessageType) -> MessageType:
    if len(message.by_name) < len(message.members):
        raise DefinitionError(f"{message.name} has two fields of one name")
    if any(member.length == 0 for member in message.members):
        raise DefinitionError(f"{message.name} has an array of length 0")
    if message.nesting > MAX_NESTING:
        raise DefinitionError(f"{message.name} nests deeper than {MAX_NESTING} levels")
    if message.total_members > MAX_MEMBERS:
        raise DefinitionError(f"{message.name} has more than {MAX_MEMBERS:,} fields in all")
    if message.min_values > MAX_MESSAGE_BYTES:
        raise DefinitionError(f"one {message.name} would be larger than 1 GiB")
    return message


def is_bulky(type_name: str) -> bool:
    """Whether a type is an image, a point cloud or the like."""
    short_name = re.split("[/.]", type_name)[-1]
    return bool(_BULKY.search(short_name)) or type_name in _BULKY_IN_FOXGLOVE
