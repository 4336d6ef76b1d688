"""ROS message types as trees, and the limits that keep a definition from being a bomb."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from thadam_ros.model.batch import MAX_MESSAGE_BYTES
from thadam_ros.model.errors import UnreadableError

MAX_NESTING = 32
MAX_MEMBERS = 65_536
SEQUENCE = -1
TIME = "builtin_interfaces/msg/Time"
DURATION = "builtin_interfaces/msg/Duration"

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


class DefinitionError(UnreadableError):
    """A message definition is missing or cannot be used."""


@dataclass(frozen=True)
class Declared:
    """A field as written. `length` is None, an array's length, or SEQUENCE."""

    name: str
    type: str
    length: int | None = None


Declarations = dict[str, list[Declared]]


@dataclass(frozen=True, eq=False)
class Member:
    name: str
    type: MessageType | str
    length: int | None = None

    @property
    def element(self) -> Member:
        return Member(self.name, self.type)


@dataclass(frozen=True, eq=False)
class MessageType:
    name: str
    members: tuple[Member, ...]

    @cached_property
    def by_name(self) -> dict[str, Member]:
        return {member.name: member for member in self.members}

    @cached_property
    def total_members(self) -> int:
        return sum(
            1 + (0 if isinstance(m.type, str) else m.type.total_members) for m in self.members
        )

    @cached_property
    def nesting(self) -> int:
        return 1 + max(
            (m.type.nesting for m in self.members if not isinstance(m.type, str)), default=0
        )

    @cached_property
    def least_values(self) -> int:
        """The fewest primitive values in one message, and so a floor on its bytes."""
        total = 0
        for member in self.members:
            each = 1 if isinstance(member.type, str) else member.type.least_values
            total += 1 if member.length == SEQUENCE else each * (member.length or 1)
        return max(total, 1)

    def walk(self) -> Iterator[MessageType]:
        """This type, then every type inside it."""
        yield self
        for member in self.members:
            if not isinstance(member.type, str):
                yield from member.type.walk()


def full_name(name: str, package: str = "") -> str:
    """`package/msg/Name` for any of the ways to write a type's name."""
    parts = name.replace("::", "/").strip("/").split("/")
    if len(parts) == 1 and package:
        parts = [package, name]
    return "/".join([parts[0], "msg", parts[1]] if len(parts) == 2 else parts)


def resolve(name: str, find: Callable[[str], list[Declared]]) -> MessageType:
    """Build the tree of the type called `name`. `find` raises if it has no such type."""
    done: dict[str, MessageType] = {}

    def build(type_name: str, above: tuple[str, ...]) -> MessageType:
        if type_name in above:
            raise DefinitionError(f"{type_name} contains itself")
        if len(above) >= MAX_NESTING:
            raise DefinitionError(f"{name} nests deeper than {MAX_NESTING} levels")
        if type_name not in done:
            fields = _STAMP if type_name in (TIME, DURATION) else find(type_name)
            inside = (*above, type_name)
            members = tuple(
                Member(f.name, f.type if f.type in PRIMITIVES else build(f.type, inside), f.length)
                for f in fields
                if f.name != "structure_needs_at_least_one_member"
            )
            done[type_name] = _checked(MessageType(type_name, members))
        return done[type_name]

    return build(name, ())


_STAMP = [Declared("sec", "int32"), Declared("nanosec", "uint32")]


def _checked(message: MessageType) -> MessageType:
    if len(message.by_name) < len(message.members):
        raise DefinitionError(f"{message.name} has two fields of one name")
    if any(member.length == 0 for member in message.members):
        raise DefinitionError(f"{message.name} has an array of length 0")
    if message.nesting > MAX_NESTING:
        raise DefinitionError(f"{message.name} nests deeper than {MAX_NESTING} levels")
    if message.total_members > MAX_MEMBERS:
        raise DefinitionError(f"{message.name} has more than {MAX_MEMBERS:,} fields in all")
    if message.least_values > MAX_MESSAGE_BYTES:
        raise DefinitionError(f"one {message.name} would be larger than 1 GiB")
    return message
