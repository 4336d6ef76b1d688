"""Write an MCAP file of ROS 2 in another form: make_encoded.py FORM COMPRESSION IN OUT.

FORM is `cdr` for MCAP again, `ros1` for a ROS 1 bag, or `protobuf` for MCAP with the same fields as
protobuf messages. COMPRESSION is `none`, `lz4`, or for MCAP `zstd`.
"""

from __future__ import annotations

import dataclasses
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from bag_files import CHUNK_BYTES, read_mcap, write_mcap
from common import MIX_TYPES
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags.rosbag1 import Writer as Ros1Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

STORE = get_typestore(Stores.ROS2_JAZZY)
TIME = "builtin_interfaces/msg/Time"
Field = descriptor_pb2.FieldDescriptorProto


def as_cdr(source: Path, out: Path, compression: str) -> None:
    write_mcap(out, read_mcap(source), compression=CompressionType[compression.upper()])


def as_ros1(source: Path, out: Path, compression: str) -> None:
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(
        get_types_from_msg("geometry_msgs/TransformStamped[] transforms", MIX_TYPES["/tf"])
    )
    writer = Ros1Writer(out)
    writer.chunk_threshold = CHUNK_BYTES
    if compression != "none":
        writer.set_compression(Ros1Writer.CompressionFormat[compression.upper()])
    with writer:
        connections = {
            t: writer.add_connection(t, k, typestore=store) for t, k in MIX_TYPES.items()
        }
        for own in read_mcap(source):
            payload = STORE.cdr_to_ros1(own.payload, own.type)
            writer.write(connections[own.topic], own.log_time, payload)


def proto_file() -> descriptor_pb2.FileDescriptorProto:
    """A message for each type of the workload, which has only doubles, strings and times."""
    file = descriptor_pb2.FileDescriptorProto(name="mix.proto", package="mix", syntax="proto3")
    file.dependency.append(timestamp_pb2.DESCRIPTOR.name)

    @cache
    def add(type_name: str) -> str:
        if type_name == TIME:
            return ".google.protobuf.Timestamp"
        message = file.message_type.add(name=type_name.rpartition("/")[2])
        for number, (name, (kind, detail)) in enumerate(STORE.fielddefs[type_name][1], 1):
            field = message.field.add(name=name, number=number, label=Field.LABEL_OPTIONAL)
            element, inner = kind, detail
            if kind.name in ("ARRAY", "SEQUENCE"):
                field.label, (element, inner) = Field.LABEL_REPEATED, detail[0]
            if element.name == "NAME":
                field.type, field.type_name = Field.TYPE_MESSAGE, add(inner)
            else:
                field.type = Field.TYPE_STRING if inner[0] == "string" else Field.TYPE_DOUBLE
        return f".mix.{message.name}"

    for type_name in MIX_TYPES.values():
        add(type_name)
    return file


def plain(value: Any) -> Any:
    """A message of rosbags as what a protobuf message is made from."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list):
        return list(map(plain, value))
    if not dataclasses.is_dataclass(value):
        return value
    if value.__msgtype__ == TIME:
        return {"seconds": value.sec, "nanos": value.nanosec}
    return {name: plain(getattr(value, name)) for name, _ in STORE.fielddefs[value.__msgtype__][1]}


def as_protobuf(source: Path, out: Path, compression: str) -> None:
    stamp = descriptor_pb2.FileDescriptorProto.FromString(timestamp_pb2.DESCRIPTOR.serialized_pb)
    files = descriptor_pb2.FileDescriptorSet(file=[stamp, proto_file()])
    pool = descriptor_pool.DescriptorPool()
    for file in files.file:
        pool.Add(file)
    with out.open("wb") as stream:
        writer = McapWriter(stream, CHUNK_BYTES, CompressionType[compression.upper()])
        writer.start()
        channels = {}
        for topic, type_name in MIX_TYPES.items():
            name = f"mix.{type_name.rpartition('/')[2]}"
            schema = writer.register_schema(name, "protobuf", files.SerializeToString())
            kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
            channels[topic] = writer.register_channel(topic, "protobuf", schema), kind
        for own in read_mcap(source):
            channel, kind = channels[own.topic]
            value = kind(**plain(STORE.deserialize_cdr(own.payload, own.type)))
            writer.add_message(channel, own.log_time, value.SerializeToString(), own.publish_time)
        writer.finish()


if __name__ == "__main__":
    form, compression, source, out = sys.argv[1:]
    {"cdr": as_cdr, "ros1": as_ros1, "protobuf": as_protobuf}[form](
        Path(source), Path(out), compression
    )
