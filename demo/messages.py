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
        if isinstance(value, np.ndarray):
            return value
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


def definition(type_name: str) -> str:
    """The text of a standard type and of those that it holds."""
    return STORE.generate_msgdef(type_name, ros_version=2)[0]


def write_bag(
    path: Path,
    messages: Iterable[Message],
    schemas: Mapping[str, tuple[str, str]] | None = None,
    **options: Any,
) -> Path:
    """Write an MCAP file with the messages' definitions, as Jazzy's recorder does.

    `schemas` has the encoding and text of types that are not standard. `options` go to mcap.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        writer = Writer(stream, **options)
        writer.start(profile="ros2")
        channels: dict[tuple[str, str], int] = {}
        for topic, kind, time, data in messages:
            if (topic, kind) not in channels:
                encoding, text = (schemas or {}).get(kind) or ("ros2msg", definition(kind))
                schema = writer.register_schema(kind, encoding, text.encode())
                form = "json" if encoding == "jsonschema" else "cdr"
                channels[topic, kind] = writer.register_channel(topic, form, schema)
            sent = max(time - _TRANSIT_NANOSECONDS, 0)
            writer.add_message(channels[topic, kind], time, data, sent)
        writer.finish()
    return path
