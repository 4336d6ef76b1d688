"""The `.msg`, `.srv` and `.action` formats, alone or concatenated as bags store them."""

from __future__ import annotations

import json
import re

from thadam_ros.messages.types import (
    DURATION,
    PRIMITIVES,
    SEQUENCE,
    TIME,
    Constant,
    Declarations,
    Declared,
    DefinitionError,
    FieldDeclaration,
    Member,
    MessageType,
    full_name,
)

_TYPE = re.compile(r"([A-Za-z][\w/]*)(?:<=\d+)?(?:\[(<=)?(\d{0,18})\])?", re.ASCII)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_CONSTANT = re.compile(r"(\w+)\s*=(.*)")
_SECTION = re.compile(
    r"^(?:[ \t]*={3,}[ \t\r]*\n[ \t\r\n]{0,80})?(?:MSG|SRV|ACTION|IDL):[ \t]*(\S+)[ \t\r]*$",
    re.MULTILINE,
)
_DIVIDER = re.compile(r"^[ \t]*---[ \t\r]*$", re.MULTILINE)
_SUFFIXES = re.compile(
    r"(_(SendGoal|GetResult))?_(Request|Response|Event)$|_(Goal|Result|Feedback|FeedbackMessage)$"
)
_ROS1_NAMES = {"time": TIME, "duration": DURATION}


def interface_of(type_name: str) -> str:
    """The name of the file that declares a type: `pkg/srv/Add` for `pkg/srv/Add_Event`."""
    return type_name if "/msg/" in type_name else _SUFFIXES.sub("", type_name)


def parse_bundle(type_name: str, text: str) -> Declarations:
    """Every type in a bag's `ros2msg` schema."""
    first, *rest = _SECTION.split(text)
    names = [full_name(name) for name in rest[::2]]
    sections = list(zip(names, rest[1::2], strict=True))
    own = interface_of(type_name)
    if first.strip() or own not in names:
        sections.insert(0, (own, first))
    found: Declarations = {}
    for name, body in reversed(sections):
        found |= parse_interface(name, body)
    return found


def parse_interface(name: str, text: str) -> Declarations:
    """The types that one message, service or action declares."""
    parts = [_fields(name, part) for part in _DIVIDER.split(text)]
    if len(parts) == 1:
        return {name: parts[0]}
    if len(parts) == 2:
        return with_generated_types({f"{name}_Request": parts[0], f"{name}_Response": parts[1]})
    if len(parts) == 3:
        names = (f"{name}_Goal", f"{name}_Result", f"{name}_Feedback")
        return with_generated_types(dict(zip(names, parts, strict=True)))
    raise DefinitionError(f"the definition of {name} has more than three parts")


def with_generated_types(found: Declarations) -> Declarations:
    """Add the types that ROS generates around each action and service."""
    for action in _stems(found, "_Goal"):
        found = _action_types(action) | found
    for service in _stems(found, "_Request"):
        found = _service_types(service) | found
    return found


def _stems(found: Declarations, suffix: str) -> list[str]:
    """The names that end with `suffix`, less that suffix."""
    return [name.removesuffix(suffix) for name in found if name.endswith(suffix)]


def _action_types(action: str) -> Declarations:
    goal_id = FieldDeclaration("goal_id", "unique_identifier_msgs/msg/UUID")
    return {
        f"{action}_SendGoal_Request": [goal_id, FieldDeclaration("goal", f"{action}_Goal")],
        f"{action}_SendGoal_Response": [
            FieldDeclaration("accepted", "bool"),
            FieldDeclaration("stamp", TIME),
        ],
        f"{action}_GetResult_Request": [goal_id],
        f"{action}_GetResult_Response": [
            FieldDeclaration("status", "int8"),
            FieldDeclaration("result", f"{action}_Result"),
        ],
        f"{action}_FeedbackMessage": [goal_id, FieldDeclaration("feedback", f"{action}_Feedback")],
    }


def _service_types(service: str) -> Declarations:
    return {
        f"{service}_Event": [
            FieldDeclaration("info", "service_msgs/msg/ServiceEventInfo"),
            FieldDeclaration("request", f"{service}_Request", SEQUENCE),
            FieldDeclaration("response", f"{service}_Response", SEQUENCE),
        ]
    }


def _fields(owner: str, text: str) -> Declared:
    """The fields and constants in one part of a definition. Comments and defaults are dropped."""
    package = owner.partition("/")[0]
    fields: Declared = []
    for number, line in enumerate(text.splitlines(), 1):
        words = line.partition("#")[0].split(None, 1)
        if not words:
            continue
        if constant := _CONSTANT.match(words[-1]) if len(words) == 2 else None:
            fields += filter(None, [Constant.parse(constant[1], words[0], constant[2].strip())])
            continue
        match = _TYPE.fullmatch(words[0])
        name = words[1].split()[0] if len(words) == 2 else ""
        if not match or not _NAME.fullmatch(name):
            raise DefinitionError(f"line {number} of the definition of {owner} is not a field")
        written, bounded, digits = match.groups()
        base = _ROS1_NAMES.get(written, written)
        if base not in PRIMITIVES:
            base = full_name(base, package)
        fields.append(FieldDeclaration(name, base, _length(digits, bool(bounded))))
    return fields


def _length(digits: str | None, bounded: bool) -> int | None:
    """A field's length, from the digits in its brackets (None if it has no brackets)."""
    if digits is None:
        return None
    if bounded or not digits:
        return SEQUENCE
    return int(digits)


def render_bundle(message: MessageType, with_constants: bool = True) -> str:
    """A `ros2msg` schema for `message`, as any MCAP reader expects it."""
    distinct = {part.name: part for part in message.walk()}
    sections = []
    for part in distinct.values():
        lines = [] if part is message else ["=" * 80, f"MSG: {_short_name(part.name)}"]
        lines += map(_render_constant, part.constants if with_constants else ())
        lines += map(_render_member, part.members)
        sections.append("\n".join(lines) + "\n")
    return "".join(sections)


def _render_constant(constant: Constant) -> str:
    value = json.dumps(constant.value, ensure_ascii=False)
    return f"{constant.type} {constant.name}={value}"


def _render_member(member: Member) -> str:
    base = member.type if isinstance(member.type, str) else _short_name(member.type.name)
    if member.length is None:
        return f"{base} {member.name}"
    length = "" if member.length == SEQUENCE else member.length
    return f"{base}[{length}] {member.name}"


def _short_name(name: str) -> str:
    return name.replace("/msg/", "/")
