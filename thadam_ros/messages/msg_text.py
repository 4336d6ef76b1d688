"""The `.msg`, `.srv` and `.action` formats, alone or concatenated as bags store them."""

from __future__ import annotations

import re

from thadam_ros.messages.types import (
    DURATION,
    PRIMITIVES,
    SEQUENCE,
    TIME,
    Declarations,
    Declared,
    DefinitionError,
    MessageType,
    full_name,
)

_TYPE = re.compile(r"([A-Za-z][\w/]*)(?:<=\d+)?(?:\[(<=)?(\d{0,18})\])?", re.ASCII)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SECTION = re.compile(r"^={3,}[ \t\r]*\n(?:MSG|SRV|ACTION|IDL): *(\S+)[ \t\r]*$", re.MULTILINE)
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
    sections = list(zip(map(full_name, rest[::2]), rest[1::2], strict=True))
    own = interface_of(type_name)
    if first.strip() or own not in (name for name, _ in sections):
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
    goal_id = Declared("goal_id", "unique_identifier_msgs/msg/UUID")
    for action in [n.removesuffix("_Goal") for n in found if n.endswith("_Goal")]:
        found = {
            f"{action}_SendGoal_Request": [goal_id, Declared("goal", f"{action}_Goal")],
            f"{action}_SendGoal_Response": [Declared("accepted", "bool"), Declared("stamp", TIME)],
            f"{action}_GetResult_Request": [goal_id],
            f"{action}_GetResult_Response": [
                Declared("status", "int8"),
                Declared("result", f"{action}_Result"),
            ],
            f"{action}_FeedbackMessage": [goal_id, Declared("feedback", f"{action}_Feedback")],
        } | found
    for service in [n.removesuffix("_Request") for n in found if n.endswith("_Request")]:
        event = [
            Declared("info", "service_msgs/msg/ServiceEventInfo"),
            Declared("request", f"{service}_Request", SEQUENCE),
            Declared("response", f"{service}_Response", SEQUENCE),
        ]
        found = {f"{service}_Event": event} | found
    return found


def _fields(owner: str, text: str) -> list[Declared]:
    fields = []
    for number, line in enumerate(text.splitlines(), 1):
        words = line.partition("#")[0].split(None, 1)
        if not words or (len(words) == 2 and re.match(r"\w+\s*=", words[1])):
            continue
        match = _TYPE.fullmatch(words[0])
        name = words[1].split()[0] if len(words) == 2 else ""
        if not match or not _NAME.fullmatch(name):
            raise DefinitionError(f"line {number} of the definition of {owner} is not a field")
        base = _ROS1_NAMES.get(match[1], match[1])
        if base not in PRIMITIVES:
            base = full_name(base, owner.partition("/")[0])
        fixed = match[3] and not match[2]
        length = None if match[3] is None else int(match[3]) if fixed else SEQUENCE
        fields.append(Declared(name, base, length))
    return fields


def render_bundle(message: MessageType) -> str:
    """A `ros2msg` schema for `message`, as any MCAP reader expects it."""

    def short(name: str) -> str:
        return name.replace("/msg/", "/")

    sections = []
    for part in {part.name: part for part in message.walk()}.values():
        lines = [] if part is message else ["=" * 80, f"MSG: {short(part.name)}"]
        for member in part.members:
            base = member.type if isinstance(member.type, str) else short(member.type.name)
            suffix = {None: "", SEQUENCE: "[]"}.get(member.length, f"[{member.length}]")
            lines.append(f"{base}{suffix} {member.name}")
        sections.append("".join(f"{line}\n" for line in lines) or "\n")
    return "".join(sections)
