"""The schema that a bag stores for a ROS type: its definition, and then those of its parts.

Writers differ in how they join and name the parts, and rosbag2 mixes `.msg` text with IDL.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from thadam_ros.messages.idl_text import parse_idl
from thadam_ros.messages.msg_text import interface_of, parse_interface
from thadam_ros.messages.types import (
    PRIMITIVES,
    Constant,
    Declarations,
    DefinitionError,
    FieldDeclaration,
    full_name,
)
from thadam_ros.model.batch import Channel

MAX_DEFINITION_BYTES = 4 * 2**20
_IDL_ENCODINGS = ("ros2idl", "omgidl")
_TITLE = re.compile(r"(MSG|SRV|ACTION|IDL):\s*(\S+)")
_HEADERS = ("std_msgs/msg/Header", "roslib/msg/Header")
"""The second is that of the oldest bags."""
_RULE = "==="
_HIDDEN_TOPICS = {
    "srv": {"/_service_event": "_Event"},
    "action": {
        "/_action/feedback": "_FeedbackMessage",
        "/_action/send_goal/_service_event": "_SendGoal_Event",
        "/_action/get_result/_service_event": "_GetResult_Event",
    },
}
"""What ends the name of each topic of a service or an action, and what ends that of its type."""


def type_of(channel: Channel) -> str:
    """The full name of a channel's type. A bag may give that of its service or its action."""
    name = full_name(channel.type_name)
    endings = _HIDDEN_TOPICS.get(name.rpartition("/")[0].partition("/")[2], {})
    for ending, suffix in endings.items():
        if channel.topic.endswith(ending) and interface_of(name) == name:
            return name + suffix
    return name


def stored_schema(schemas: Mapping[str, tuple[str, bytes]], name: str) -> tuple[str, bytes]:
    """The encoding and the text for a type. Those may be under its service's or action's name."""
    found = (schemas[own] for own in (name, interface_of(name)) if own in schemas)
    return next((own for own in found if own[1]), ("", b""))


class _Part(NamedTuple):
    name: str
    is_idl: bool
    lines: list[str]


def parse_schema(name: str, schema: bytes, encoding: str) -> Declarations:
    """Every type in the schema of the type `name`. Raises DefinitionError."""
    if len(schema) > MAX_DEFINITION_BYTES:
        raise DefinitionError(f"the definition of {name} is larger than 4 MiB")
    text = schema.decode("utf-8-sig", "replace").rstrip("\0")
    own = interface_of(name)
    if not text.strip():
        # The definition of a message with no fields is empty, but so is a missing one.
        return {name: []} if text and encoding == "ros2msg" else {}
    first, *parts = _parts(_Part(own, encoding in _IDL_ENCODINGS, []), text)
    has_text = any(line.partition("#")[0].strip() for line in first.lines)
    if has_text or own not in {interface_of(part.name) for part in parts}:
        parts.insert(0, first)
    found: Declarations = {}
    for part in (part for part in parts if not part.is_idl):
        declared = parse_interface(part.name, "\n".join(part.lines), encoding == "ros1msg")
        for type_name, fields in declared.items():
            if found.setdefault(type_name, fields) != fields:
                raise DefinitionError(f"the definition of {name} has {type_name} in two ways")
    # rosbag2 leaves an empty part for each type that it then finds only as IDL.
    found |= parse_idl(name, "\n".join(line for own in parts if own.is_idl for line in own.lines))
    return {key: [_placed(field, found) for field in fields] for key, fields in found.items()}


def _parts(part: _Part, text: str) -> Iterator[_Part]:
    """`part` with the lines before any title, and then the others."""
    for line in text.splitlines():
        before, rule, after = line.rpartition(_RULE)
        title = _TITLE.fullmatch(after.strip())
        if rule and (title or not after.strip()):
            part.lines.append(before.rstrip("="))  # A file need not end with a new line.
        elif not title:
            part.lines.append(line)
        if title:
            yield part
            part = _Part(full_name(title[2].removeprefix("fastdds/")), title[1] == "IDL", [])
    yield part


def _placed(field: FieldDeclaration | Constant, found: Declarations) -> FieldDeclaration | Constant:
    """A field whose type is under a title with no package, or is a bare `Header`."""
    if isinstance(field, Constant) or field.type in PRIMITIVES or field.type in found:
        return field
    short = field.type.rpartition("/")[2]
    others = (short, *_HEADERS) if short == "Header" else (short,)
    return replace(field, type=next((own for own in others if own in found), field.type))
