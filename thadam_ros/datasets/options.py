"""The `datasets` section of the pipeline file."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator, model_validator

from thadam_ros.messages.view import Pointer, split_dots
from thadam_ros.model.batch import Channel
from thadam_ros.model.options import (
    TEXT_SCHEMA,
    ColumnName,
    Count,
    Duration,
    FieldId,
    Id,
    LevelName,
    Options,
    PositiveDuration,
    Switch,
    Type,
)
from thadam_ros.model.times import offset_seconds
from thadam_ros.model.topics import TopicFilter, matches

MAX_FIELDS = 4096
MAX_LEVELS = 32
_ATTRIBUTES = {
    "log_time": "mcap.log_time",
    "publish_time": "mcap.publish_time",
    "ros2.source_time": "mcap.publish_time",
}


def _pointer(value: object) -> Pointer:
    if isinstance(value, Pointer):
        return value
    if not isinstance(value, str):
        raise ValueError(f"{value!r} is not a pointer; write one like /pose.position.x")
    return Pointer.parse(value)


def _offset(text: str) -> str:
    offset_seconds(text)
    return text


PointerText = Annotated[Pointer, PlainValidator(_pointer), PlainSerializer(str), TEXT_SCHEMA]
Attribute = Annotated[
    Literal["mcap.log_time", "mcap.publish_time", "log_time", "publish_time", "ros2.source_time"],
    AfterValidator(lambda name: _ATTRIBUTES.get(name, name)),
]


class Match(Options):
    """Which messages belong to the dataset."""

    source: str = Field(description="The id of a source.")
    topic: TopicFilter = Field("#", description="+ is one level, and a final # the rest.")
    exact: Switch = Field(False, description="With this, imu does not match /imu.")
    types: list[str] | None = Field(
        None, min_length=1, description="Only these types, which the topic's other datasets leave."
    )

    def accepts(self, topic: str) -> bool:
        """Whether a topic's name fits."""
        return topic == self.topic if self.exact else matches(self.topic, topic)

    def names_type(self, channel: Channel) -> bool:
        """Whether `types` lists the channel's type, with or without the hash of its definition."""
        key = channel.type_key
        return not {key, key.partition("@")[0]}.isdisjoint(self.types or ())


class Level(Options):
    """A text column, made from the topic, that says which asset a row is from."""

    id: int = Field(strict=True, ge=100, le=199)
    template: str = Field(description="Text with {topic.N}, {recording} or {node_id} in it.")


class EventId(Options):
    """Makes the event ID a hash of a key, instead of the message's place in the recording."""

    key: list[str] = Field(min_length=1, description="Identity levels and fields to hash.")


class Dedup(Options):
    """Drops a message whose event ID was seen a short while ago. It needs `event_id`."""

    window: PositiveDuration = Field(description="How long an ID is remembered, in ingest time.")
    max_keys: Count = Field(100_000, description="The oldest IDs are forgotten past this many.")


class Explode(Options):
    """Makes one row for each element of an array, instead of one for each message."""

    path: PointerText = Field(description="The array that gives one row for each element.")
    index_field: ColumnName | None = Field(None, description="A column for the element's index.")


class Time(Options):
    """Where a row's `_event_time` comes from. Give exactly one of `field` and `attr`."""

    field: PointerText | None = None
    attr: Attribute | None = None
    unit: Literal["s", "ms", "us", "ns", "rfc3339"] | None = None
    domain: Literal["utc", "tai", "monotonic", "sim", "unknown", "auto"] = "utc"
    max_skew: Duration | None = None
    default_offset: Annotated[str, AfterValidator(_offset)] | None = None


class FieldOptions(Options):
    """One column of the dataset: its id, name and type, and where in the message it is read."""

    id: FieldId
    name: ColumnName
    type: Type
    source: PointerText | None = Field(None, alias="from", description="The default is /<name>.")
    required: Switch = False
    unit: str | None = Field(None, description="A UCUM code; on a ts, how the time is encoded.")
    convert_to: str | None = None
    by_name: str | None = Field(None, description="Take the element that has this name.")
    as_text: Switch = Field(False, description="Store a JSON value of any kind as text.")

    @model_validator(mode="before")
    @classmethod
    def _drop_default_pointer(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("from") == f"/{data.get('name')}":
            del data["from"]
        return data

    @property
    def pointer(self) -> Pointer:
        """Where the field is read: `from`, or else its own name."""
        return self.source or Pointer((self.name,))

    @property
    def origin(self) -> str:
        """Text that is equal for fields that read the same value, however they spell it."""
        return origin_of(self.pointer, self.by_name)


def origin_of(pointer: Pointer, by_name: str | None) -> str:
    """The `origin` of a field with this `from` and `by_name`."""
    path = str(Pointer(split_dots(pointer.tokens), pointer.from_message))
    return path if by_name is None else f"{path}[{by_name}]"


class DatasetOptions(Options):
    """A table of typed rows: which messages it takes, and the columns that it makes of them."""

    id: Id
    match: Match
    decode: Literal["ros2", "json"] = "ros2"
    identity: dict[LevelName, Level] = Field({}, max_length=MAX_LEVELS)
    event_id: EventId | None = None
    dedup: Dedup | None = None
    explode: Explode | None = None
    time: Time = Field(Time(attr="mcap.log_time"), description="The default is the log time.")
    fields: list[FieldOptions] = Field(max_length=MAX_FIELDS)

    def canonical(self) -> dict[str, Any]:
        """Data that is equal for equal settings, however they were spelt."""
        plain = self.plain()
        plain["match"].pop("types", None)  # A type that is added changes no earlier row.
        plain["identity"] = list(plain.get("identity", {}).items())
        plain["time"] = self.time.plain()
        if self.time.attr or (self.decode == "ros2" and self.time.unit == "ns"):
            plain["time"].pop("unit", None)
        if self.decode == "ros2":
            for entry, field in zip(plain["fields"], self.fields, strict=True):
                entry["from"] = str(field.pointer)
                _dots_to_slashes(entry, "from")
            _dots_to_slashes(plain["time"], "field")
            _dots_to_slashes(plain.get("explode", {}), "path")
        return plain


def _dots_to_slashes(entry: dict[str, Any], key: str) -> None:
    """Respell the pointer under `key`, if any. In a ROS message, /a.b and /a/b are the same."""
    if key in entry:
        entry[key] = entry[key].replace(".", "/")
