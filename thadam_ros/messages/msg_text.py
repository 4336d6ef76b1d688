"""The `.msg`, `.srv` and `.action` formats."""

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
    parse_value,
)

_TYPE = re.compile(r"([A-Za-z][\w/:]*)(?:<=(\d{1,18}))?(?:\[(<=)?(\d{0,18})\])?", re.ASCII)
_FIELD = re.compile(r"([A-Za-z_]\w*)(?:\s+(.*))?", re.ASCII)
_CONSTANT = re.compile(r"(\w+)\s*=(?!==)(.*)")
_DIVIDER = re.compile(r"^[ \t]*---[ \t\r]*$", re.MULTILINE)
_SUFFIXES = re.compile(
    r"(_(SendGoal|GetResult))?_(Request|Response|Event)$|_(Goal|Result|Feedback|FeedbackMessage)$"
)
_ROS1_NAMES = {"time": TIME, "duration": DURATION}


def interface_of(type_name: str) -> str:
    """The name of the file that declares a type: `pkg/srv/Add` for `pkg/srv/Add_Event`."""
    return type_name if "/msg/" in type_name else _SUFFIXES.sub("", type_name)


def parse_interface(name: str, text: str, is_ros1: bool = False) -> Declarations:
    """The types that one message, service or action declares."""
    parts = [_fields(name, part, is_ros1) for part in _DIVIDER.split(text)]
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
            FieldDeclaration("request", f"{service}_Request", SEQUENCE, 1),
            FieldDeclaration("response", f"{service}_Response", SEQUENCE, 1),
        ]
    }


def _fields(owner: str, text: str, is_ros1: bool) -> Declared:
    """The fields and constants in one part of a definition. Comments and defaults are dropped."""
    package = owner.partition("/")[0]
    fields: Declared = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.partition("#")[0].strip():
            try:
                fields.append(_declaration(line, package, is_ros1))
            except ValueError:
                raise DefinitionError(
                    f"line {number} of the definition of {owner} is not a field or a constant"
                ) from None
    return fields


def _declaration(line: str, package: str, is_ros1: bool) -> FieldDeclaration | Constant:
    """Raises ValueError unless all of the line is understood, as the rest might be a field."""
    kind, rest = line.partition("#")[0].strip().split(None, 1)
    if constant := _CONSTANT.match(rest):
        has_no_comment = is_ros1 and kind == "string"
        value = line.partition("=")[2] if has_no_comment else constant[2]
        return Constant.parse(constant[1], kind, value.strip())
    shape, field = _TYPE.fullmatch(kind), _FIELD.fullmatch(rest)
    if not (shape and field):
        raise ValueError(line)
    written, letters, is_bounded, digits = shape.groups()
    name, default = field.groups()
    if default and (is_ros1 or not _is_default(default, written, is_array=digits is not None)):
        raise ValueError(line)
    base = "std_msgs/Header" if is_ros1 and written == "Header" else written
    base = _ROS1_NAMES.get(base) or (base if base in PRIMITIVES else full_name(base, package))
    length = None if digits is None else SEQUENCE if is_bounded or not digits else int(digits)
    return FieldDeclaration(name, base, length, int(digits) if is_bounded else 0, int(letters or 0))


def _is_default(text: str, kind: str, is_array: bool) -> bool:
    """Raises ValueError for some that are not."""
    if is_array:
        return text.startswith("[") and (text.endswith("]") or PRIMITIVES.get(kind) == "str")
    return parse_value(kind, text) is not None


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
