"""ROS messages and bags from plain Python values, with no ROS."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mcap.writer import Writer
from rosbags.typesys import Stores, get_typestore
from rosbags.typesys.store import Typestore

SECOND = 10**9
STORE = get_typestore(Stores.ROS2_JAZZY)
_TRANSIT_NANOSECONDS = 500


class Message(NamedTuple):
    """A serialised message. `time` is when it was logged, in nanoseconds since 1970."""

    topic: str
    type: str
    time: int
    data: bytes


def build(type_name: str, values: Mapping[str, Any], store: Typestore = STORE) -> Any:
    """A rosbags message from nested dicts. What is left out is zero or empty.

    A whole number in the place of a Time or a Duration is nanoseconds.
    """

    def make(kind: Any, detail: Any, value: Any) -> Any:
        if kind.name == "NAME":
            if isinstance(value, int):
                value = dict(zip(("sec", "nanosec"), divmod(value, SECOND), strict=True))
            return build(detail, value or {}, store)
        if kind.name == "BASE":
            empty = "" if detail[0] == "string" else 0
            return empty if value is None else value
        (inner, inner_detail), length = detail
        if value is None:
            value = [None] * length if kind.name == "ARRAY" else []
        items = [make(inner, inner_detail, item) for item in value]
        if inner.name != "BASE" or inner_detail[0] == "string":
            return items
        return np.array(items, "u1" if inner_detail[0] in ("byte", "char") else inner_detail[0])

    fields = store.fielddefs[type_name][1]
    return store.types[type_name](**{name: make(*node, values.get(name)) for name, node in fields})


def message(
    topic: str, type_name: str, time: int, little_endian: bool = True, **values: Any
) -> Message:
    """A message of a standard type, whose fields are `values`."""
    data = STORE.serialize_cdr(build(type_name, values), type_name, little_endian=little_endian)
    return Message(topic, type_name, time, bytes(data))


def write_bag(path: Path, messages: Iterable[Message]) -> Path:
    """Write an MCAP file with the messages' definitions, as Jazzy's recorder does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        writer = Writer(stream)
        writer.start(profile="ros2")
        channels: dict[str, int] = {}
        for topic, type_name, time, data in messages:
            if topic not in channels:
                definition, _ = STORE.generate_msgdef(type_name, ros_version=2)
                schema = writer.register_schema(type_name, "ros2msg", definition.encode())
                channels[topic] = writer.register_channel(topic, "cdr", schema)
            writer.add_message(channels[topic], time, data, time - _TRANSIT_NANOSECONDS)
        writer.finish()
    return path
