"""The `datasets` section of the pipeline file."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator, model_validator

from thadam_ros.messages.codecs import TYPED, codec_for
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
    topic: TopicFilter = Field(
        "#", description="A topic filter, in which `+` is one level and a final `#` is the rest."
    )
    exact: Switch = Field(
        False,
        description="Compare the topic as it is written, so that `imu` does not also match `/imu`.",
    )
    types: list[str] | None = Field(
        None,
        min_length=1,
        description="The only message types to take. Other datasets with the same `topic` then "
        "leave these alone.",
    )

    def accepts(self, topic: str) -> bool:
        """Whether a topic's name fits."""
        return topic == self.topic if self.exact else matches(self.topic, topic)

    def names_type(self, channel: Channel) -> bool:
        """Whether `types` lists the channel's type, with or without the hash of its definition."""
        codec = codec_for(channel)
        key = codec.type_key(channel)
        names = [codec.type_name(channel)] if codec.decode == TYPED else []
        return not {key, key.partition("@")[0], *names}.isdisjoint(self.types or ())


class Level(Options):
    """A text column, made from the topic, that says which asset a row is from."""

    id: int = Field(strict=True, ge=100, le=199, description="The column's id, from 100 to 199.")
    template: str = Field(
        description="Text that may hold `{topic.N}`, `{recording}` and `{node_id}`."
    )


class EventId(Options):
    """Makes the event ID a hash of a key, instead of the message's place in the recording."""

    key: list[str] = Field(
        min_length=1,
        description="The identity levels and fields to hash. A null among them rejects the "
        "message.",
    )


class Dedup(Options):
    """Drops a message whose event ID was seen a short while ago. It needs `event_id`."""

    window: PositiveDuration = Field(
        description="How long an event ID is remembered after it is first seen, in log time."
    )
    max_keys: Count = Field(
        100_000,
        description="Past this many, the oldest IDs are forgotten. Each takes up to 180 bytes.",
    )


class Explode(Options):
    """Makes one row for each element of an array, instead of one for each message."""

    path: PointerText = Field(description="A pointer to the array.")
    index_field: ColumnName | None = Field(
        None, description="The name of a column for the element's index."
    )


class Time(Options):
    """Where a row's `_event_time` comes from. Give exactly one of `field` and `attr`."""

    field: PointerText | None = Field(None, description="A pointer to the time in the message.")
    attr: Attribute | None = Field(
        None,
        description="One of the message's own times. `log_time` is the same as `mcap.log_time`, "
        "and the other two are the same as `mcap.publish_time`. All work for every source.",
    )
    unit: Literal["s", "ms", "us", "ns", "rfc3339"] | None = Field(
        None,
        description="How the `field` is written. A JSON field needs it. Fractions keep every "
        "digit.",
    )
    domain: Literal["utc", "tai", "monotonic", "sim", "unknown", "auto"] = Field(
        "utc", description="The clock that the time is on. `auto` judges each row by its own time."
    )
    max_skew: Duration | None = Field(
        None, description="Flag a `utc` time that is further than this from the log time."
    )
    default_offset: Annotated[str, AfterValidator(_offset)] | None = Field(
        None,
        description="The UTC offset, such as `+02:00`, of RFC 3339 text that has none. Without "
        "it, such text is rejected.",
    )


class FieldOptions(Options):
    """One column of the dataset: its id, name and type, and where in the message it is read."""

    id: FieldId = Field(description="The column's identity for good, from 1000 to 4,194,303.")
    name: ColumnName = Field(
        description="The column's name. It may have dots, and is still one flat column."
    )
    type: Type = Field(
        description="`bool`, `i8` to `i64`, `u8` to `u64`, `f32`, `f64`, `str`, `bytes`, `ts` "
        "for a time, or `list<T>` up to 8 deep."
    )
    source: PointerText | None = Field(
        None,
        alias="from",
        description="A pointer to the value in the message. The default is `/<name>`.",
    )
    required: Switch = Field(
        False, description="Reject a message that has no value, instead of storing null."
    )
    unit: str | None = Field(
        None,
        description="The value's unit, as a UCUM code such as `m/s`. On a `ts`, it is how the "
        "time is written, as in `time.unit`.",
    )
    convert_to: str | None = Field(None, description="The unit to store the value in.")
    by_name: str | None = Field(
        None, description="Take the element whose entry in the neighbouring `name` array is this."
    )
    as_text: Switch = Field(
        False,
        description="Store a JSON value of any kind in a `str`: text as it is, and anything "
        "else as JSON.",
    )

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
    """A table of typed rows: which messages it takes, and the columns that it makes of them.

    - A dataset matches messages, decodes them, gives each an ID, drops duplicates, makes one row or
      several of each, reads the fields, converts their units, and reads the time, in that order.
    - An entry of `match.types` is a type's name, `json` for JSON channels, or a name with the hash
      of one definition, as `convert` writes it.
    - A column's name has parts that are separated by dots, and each is a letter and then letters,
      digits or `_`. A pointer that the message type lacks gives null and one warning. `by_name`
      gives null if the name is absent, or if the two arrays differ in length.
    - Numbers may round to a float type, but a float fits an integer type only if it is whole. NaN
      and infinity pass. An `f64` holds JSON integers exactly up to 2^53, and warns if it rounds.
    - Text that is not UTF-8 is kept with U+FFFD in place of the bad bytes, and its row is
      `uncertain`, for `invalid_utf8`. Over 7 bytes after the last field make it so for
      `trailing_bytes`. Eight more are allowed for each empty sequence of 8-byte numbers, which
      rclpy's `serialize_message` leaves, and ROS 1 allows none.
    - The domain `auto` is `sim` before the year 2000, `utc` within a day of the log time, and
      otherwise `unknown`.
    - An absent time gives null and the reason `missing_time`. So does a zero stamp in the `utc`
      domain, or under `auto` unless the log time is simulated too. A `nanosec` of a second or more
      gives `malformed_stamp`. On `/tf_static` a stamp is never flagged, and a zero one stands for
      the log time. Under `auto`, so does a zero top-level `stamp`, which ROS itself sends.
    - For `dedup`, duplicates and rejected messages do not count as a sighting. What has been seen
      survives a restart, and is forgotten at a clock jump.
    - With `explode`, the fields of `event_id.key` are always read from the message.
    """

    id: Id = Field(description="The table's name.")
    match: Match = Field(description="Which messages belong to the dataset.")
    decode: Literal["ros2", "json"] = Field(
        "ros2",
        description="How the messages are read. `ros2` goes by their definition, and is for ROS 1 "
        "and protobuf too. `json` is for a JSON channel of an MCAP file, "
        "an MQTT payload, or the text of a `std_msgs/String`.",
    )
    identity: dict[LevelName, Level] = Field(
        {},
        max_length=MAX_LEVELS,
        description="Up to 32 text columns, by name, that say which robot or other asset a row "
        "is from.",
    )
    event_id: EventId | None = Field(
        None,
        description="Makes the event ID a hash of a key, instead of the message's place in the "
        "recording.",
    )
    dedup: Dedup | None = Field(
        None,
        description="Drops a message whose event ID was seen a short while ago. It needs "
        "`event_id`.",
    )
    explode: Explode | None = Field(
        None,
        description="Makes a row for each element of an array, instead of one for each message.",
    )
    time: Time = Field(
        Time(attr="mcap.log_time"),
        description="Where `_event_time` comes from. Give one of `field` and `attr`. The "
        "default is the log time.",
    )
    fields: list[FieldOptions] = Field(
        max_length=MAX_FIELDS, description="The table's own columns, up to 4,096 of them."
    )

    def canonical(self) -> dict[str, Any]:
        """Data that is equal for equal settings, however they were spelt."""
        plain = self.plain()
        plain["match"].pop("types", None)  # A type that is added changes no earlier row.
        plain["identity"] = list(plain.get("identity", {}).items())
        plain["time"] = self.time.plain()
        if self.time.attr or (self.decode == TYPED and self.time.unit == "ns"):
            plain["time"].pop("unit", None)
        if self.decode == TYPED:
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
