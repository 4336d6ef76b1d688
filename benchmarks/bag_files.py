"""Serialising and storing the benchmarks' messages, with none of the product's own code."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mcap.reader import make_reader
from mcap.writer import Writer as McapWriter
from rosbags.rosbag2 import Writer as SqliteWriter
from rosbags.typesys import Stores, get_typestore

SECOND = 10**9
MILLISECOND = 10**6
START = 1_780_000_000 * SECOND
"""When every generated bag begins, in nanoseconds since 1970."""
CHUNK_BYTES = 768 * 1024
"""The default of `ros2 bag record`."""
JSON = "json"
"""The type of a message that is JSON text."""


class Message(NamedTuple):
    """One message of a bag. Times are nanoseconds since 1970."""

    topic: str
    type: str
    log_time: int
    publish_time: int
    payload: bytes


class Cdr:
    """Builds one little-endian CDR payload. Each method appends a field and returns the builder."""

    def __init__(self) -> None:
        self._body = bytearray()

    def raw(self, data: bytes, alignment: int = 1) -> Cdr:
        self._body += bytes(-len(self._body) % alignment) + data
        return self

    def uint32(self, value: int) -> Cdr:
        return self.raw(struct.pack("<I", value), 4)

    def string(self, value: str) -> Cdr:
        data = value.encode() + b"\0"
        return self.uint32(len(data)).raw(data)

    def arrays(self, *arrays: np.ndarray) -> Cdr:
        """Numbers with no count before them: fixed arrays, or the fields of a vector."""
        for array in arrays:
            self.raw(array.tobytes(), array.itemsize)
        return self

    def sequence(self, array: np.ndarray) -> Cdr:
        self.uint32(len(array))
        # An empty sequence has no padding after its count.
        return self.arrays(array) if len(array) else self

    def header(self, stamp: int, frame: str) -> Cdr:
        return self.uint32(stamp // SECOND).uint32(stamp % SECOND).string(frame)

    def payload(self) -> bytes:
        return b"\0\1\0\0" + bytes(self._body)


def image(stamp: int, frame: str, encoding: str, pixels: np.ndarray) -> bytes:
    """A sensor_msgs/Image of bytes whose shape is (height, width) or (height, width, channels)."""
    height, width = pixels.shape[:2]
    cdr = Cdr().header(stamp, frame).uint32(height).uint32(width).string(encoding)
    cdr.raw(b"\0")  # is_bigendian
    cdr.uint32(pixels[0].nbytes)  # step
    return cdr.sequence(pixels.ravel()).payload()


def read_mcap(path: Path) -> Iterator[Message]:
    """The messages in their stored order."""
    with path.open("rb") as stream:
        for schema, channel, record in make_reader(stream).iter_messages(log_time_order=False):
            yield Message(
                channel.topic, schema.name, record.log_time, record.publish_time, record.data
            )


def write_mcap(
    path: Path,
    messages: Iterable[Message],
    declared: Mapping[str, str] | None = None,
    **options: Any,
) -> None:
    """Write one file, with zstd chunks unless `options` tell mcap's writer otherwise.

    The topics in `declared`, each with its type, are registered before the first message.
    """
    store = get_typestore(Stores.ROS2_JAZZY)
    channels: dict[str, int] = {}
    with path.open("wb") as stream:
        writer = McapWriter(stream, **{"chunk_size": CHUNK_BYTES} | options)
        writer.start(profile="ros2")

        def register(topic: str, type_name: str) -> None:
            if type_name == JSON:
                channels[topic] = writer.register_channel(topic, "json", 0)
                return
            definition, _ = store.generate_msgdef(type_name, ros_version=2)
            schema = writer.register_schema(type_name, "ros2msg", definition.encode())
            channels[topic] = writer.register_channel(topic, "cdr", schema)

        for topic, type_name in (declared or {}).items():
            register(topic, type_name)
        for message in messages:
            if message.topic not in channels:
                register(message.topic, message.type)
            writer.add_message(
                channels[message.topic], message.log_time, message.payload, message.publish_time
            )
        writer.finish()


def write_sqlite(folder: Path, messages: Iterable[Message]) -> None:
    """Write a rosbag2 folder with sqlite3 storage."""
    store = get_typestore(Stores.ROS2_JAZZY)
    connections = {}
    with SqliteWriter(folder, version=8) as writer:
        for message in messages:
            if message.topic not in connections:
                connections[message.topic] = writer.add_connection(
                    message.topic, message.type, typestore=store
                )
            writer.write(connections[message.topic], message.log_time, message.payload)
