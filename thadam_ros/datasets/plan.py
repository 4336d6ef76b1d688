"""A dataset's settings, checked and turned into the objects that read it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from thadam_ros.datasets.fields import FieldReader
from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.messages.paths import constants_at, member_at, natural_type
from thadam_ros.messages.types import Member, MessageType
from thadam_ros.messages.view import NoSuchPathError, Pointer
from thadam_ros.model.columns import INDEX_FIELD_ID, Column, FieldType, check_distinct
from thadam_ros.model.constants import Constants
from thadam_ros.model.errors import Checks, suggest
from thadam_ros.model.times import TimeFormat
from thadam_ros.model.topics import topic_levels

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_TOPIC_LEVEL = re.compile(r"topic\.([0-9]{1,4})")


class Identity:
    """A dataset's identity columns, and the templates that give their values."""

    def __init__(self, options: DatasetOptions, checks: Checks) -> None:
        self._filter = options.match.topic
        self._templates = {name: level.template for name, level in options.identity.items()}
        self.columns = tuple(
            Column(level.id, name, FieldType("str"), role="identity")
            for name, level in options.identity.items()
        )
        for name, template in self._templates.items():
            self._check(template, checks.at(name, "template"))

    def value(self, level: str, topic: str, recording: str, node_id: str) -> str:
        """One identity level's value for a topic.

        A topic level that a `#` filter's topic does not reach is empty.
        """
        levels = topic_levels(self._filter, topic)

        def fill(match: re.Match[str]) -> str:
            if number := _TOPIC_LEVEL.fullmatch(match[1]):
                index = int(number[1])
                return levels[index] if index < len(levels) else ""
            return recording if match[1] == "recording" else node_id

        return _PLACEHOLDER.sub(fill, self._templates[level])

    def _check(self, template: str, checks: Checks) -> None:
        levels = self._filter.split("/")
        if set(_PLACEHOLDER.sub("", template)) & set("{}"):
            checks.error("a brace in the template has no partner; write one like '{topic.1}'")
        for name in _PLACEHOLDER.findall(template):
            number = _TOPIC_LEVEL.fullmatch(name)
            if number is None:
                if name not in ("recording", "node_id"):
                    choices = ("topic.1", "recording", "node_id")
                    checks.error(f"there is no placeholder {{{name}}}; {suggest(name, choices)}")
            elif int(number[1]) == 0 and not levels[0]:
                checks.error(
                    f"{{topic.0}} is the empty text before the first / of {self._filter}; "
                    "the first name is {topic.1}"
                )
            elif int(number[1]) >= len(levels) and levels[-1] != "#":
                checks.error(
                    f"{self._filter} has no level {number[1]}; "
                    f"its last is {{topic.{len(levels) - 1}}}"
                )


class DatasetPlan:
    """A dataset's columns, field readers and key, made from options that it checks.

    It is stateless, so one plan serves every sink and recording.
    """

    def __init__(self, options: DatasetOptions, checks: Checks) -> None:
        self.options = options
        self.clock = TimeFormat(options.time.unit, options.time.default_offset)
        self.identity = Identity(options, checks.at("identity"))
        self.fields = [
            FieldReader(field, checks.at("fields", i)) for i, field in enumerate(options.fields)
        ]
        self.index: Column | None = None
        if options.explode and options.explode.index_field:
            name = options.explode.index_field
            self.index = Column(INDEX_FIELD_ID, name, FieldType("i32"), role="index")
        self.key = list(self._key(checks.at("event_id", "key")))

        placed = [(column, checks.at("identity", column.name)) for column in self.identity.columns]
        if self.index:
            placed.append((self.index, checks.at("explode", "index_field")))
        placed += [(field.column, checks.at("fields", i)) for i, field in enumerate(self.fields)]
        check_distinct((), placed)
        self.columns = tuple(column for column, _ in placed)
        self._check_dedup(checks)
        self._check_time(checks)
        self._check_message_pointers(checks)

    def _key(self, checks: Checks) -> Iterator[FieldReader | str]:
        """The parts of the event ID's key. Each is a field, or the name of an identity level."""
        known: dict[str, FieldReader | str] = {name: name for name in self.options.identity}
        known |= {field.column.name: field for field in self.fields}
        names = self.options.event_id.key if self.options.event_id else []
        for i, name in enumerate(names):
            part = known.get(name)
            if part is None:
                checks.at(i).unknown("field or identity level", name, known)
            elif isinstance(part, FieldReader) and part.column.type.depth:
                checks.at(i).error(f"{name} is a list; make the key of single values")
            else:
                yield part

    def _check_dedup(self, checks: Checks) -> None:
        if self.options.dedup and not self.options.event_id and "event_id" not in checks.excused:
            checks.at("dedup").error(
                "without a key a redelivered message gets a new ID; add event_id: { key: [...] }"
            )

    def _check_time(self, checks: Checks) -> None:
        time = self.options.time
        if (time.field is None) == (time.attr is None) and not checks.excused & {"field", "attr"}:
            checks.at("time").error("give exactly one of `field` and `attr`")
        needs_unit = self.options.decode == "json" and time.field is not None
        if needs_unit and not time.unit and "unit" not in checks.excused:
            checks.at("time").error(
                "a JSON time needs its unit; add unit: s, ms, us, ns or rfc3339"
            )
        if time.attr and time.unit not in (None, "ns"):
            checks.at("time", "unit").error(f"{time.attr} is in nanoseconds; write unit: ns")

    def _check_message_pointers(self, checks: Checks) -> None:
        if self.options.explode is not None or "explode" in checks.excused:
            return
        for pointer, _, place in self._pointers(checks):
            if pointer.from_message:
                place.error("^/ leaves an exploded element, and nothing is exploded; drop the ^")

    def _pointers(self, checks: Checks) -> Iterator[tuple[Pointer, FieldReader | None, Checks]]:
        """Each pointer that is read, its field (None for the time), and where to report on it."""
        for i, field in enumerate(self.fields):
            yield field.pointer, field, checks.at("fields", i, "from")
        if self.options.time.field:
            yield self.options.time.field, None, checks.at("time", "field")

    def constants_in(self, message: MessageType) -> Constants:
        """The constants that its fields have in a ROS type."""
        root = Member("", message)
        exploded = (*self.options.explode.path.tokens, "*") if self.options.explode else ()
        constants = Constants()
        for field in (own for own in self.fields if not own.options.convert_to):
            above = () if field.pointer.from_message or field in self.key else exploded
            if found := constants_at(root, (*above, *field.pointer.tokens)):
                owner, labels = found
                constants.values[owner.name] = {own.name: own.value for own in owner.constants}
                constants.columns[field.column.id] = owner.name, labels
        return constants

    def check_against(self, message: MessageType, checks: Checks) -> None:
        """Report each pointer that a real ROS type does not have, or has as another kind."""
        root = Member("", message)
        element = root
        if explode := self.options.explode:
            try:
                element = member_at(root, (*explode.path.tokens, "*"))
            except NoSuchPathError as error:
                checks.at("explode", "path").error(str(error), "decode.missing_field")
                return
        for pointer, field, place in self._pointers(checks):
            start = root if pointer.from_message or field in self.key else element
            try:
                found = natural_type(start, pointer.tokens)
            except NoSuchPathError as error:
                place.error(str(error), "decode.missing_field")
                continue
            wanted = field.read_as if field else FieldType("ts")
            if found is None or not _can_read(found, wanted):
                remedy = f"declare it as {found}" if found else "point at one of its fields"
                what = found or "a whole message"
                place.error(f"in {message.name} this is {what}; {remedy}", "decode.type_mismatch")


def _can_read(found: FieldType, wanted: FieldType) -> bool:
    """Whether `coerce` can turn values of type `found` into `wanted`."""
    if wanted.base == "bytes" and found == FieldType("u8", wanted.depth + 1):
        return True
    if found.depth != wanted.depth:
        return False
    if found.base == wanted.base:
        return True
    if found.is_number:
        return wanted.is_number or wanted.base == "ts"
    if found.base == "ts":
        return wanted.is_integer
    return found.base == "str" and wanted.base in ("bytes", "ts")
