"""MCAP files of protobuf messages, which Google's library serialises and reads back."""

import importlib
from typing import NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from mcap.writer import Writer

from support import SECOND

TIMES = ("google.protobuf.Timestamp", "google.protobuf.Duration")


class Raw(NamedTuple):
    """A message of any encoding, with its channel."""

    topic: str
    time: int
    type: str
    schema: bytes
    data: bytes
    encoding: str = "protobuf"
    schema_encoding: str = "protobuf"


def schema_of(descriptor):
    """Each file comes before those that it imports, which no reader may depend on."""
    files, waiting = {}, [descriptor.file]
    for file in waiting:
        files[file.name] = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        waiting += file.dependencies
    return descriptor_pb2.FileDescriptorSet(file=files.values()).SerializeToString()


def packed(topic, time, value):
    kind = value.DESCRIPTOR
    return Raw(topic, time, kind.full_name, schema_of(kind), value.SerializeToString())


def foxglove(topic, kind, time, stamp=None, **values):
    """A message of one of Foxglove's own schemas. It is stamped a millisecond before `time`."""
    made = getattr(importlib.import_module(f"foxglove_schemas_protobuf.{kind}_pb2"), kind)(**values)
    if "timestamp" in made.DESCRIPTOR.fields_by_name:
        made.timestamp.FromNanoseconds(time - 10**6 if stamp is None else stamp)
    return packed(topic, time, made)


def classes_in(*files):
    """Gives the class of each message in these FileDescriptorProtos, by its name."""
    pool = descriptor_pool.DescriptorPool()
    for stem in ("timestamp", "duration", "struct"):
        known = importlib.import_module(f"google.protobuf.{stem}_pb2")
        pool.AddSerializedFile(known.DESCRIPTOR.serialized_pb)
    for file in files:
        if not file.name.startswith("google/"):
            pool.Add(file)
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def write_raw(path, messages, **options):
    with path.open("wb") as stream:
        writer = Writer(stream, **options)
        writer.start()
        channels = {}
        for own in messages:
            if (key := (own.topic, own.type)) not in channels:
                schema = writer.register_schema(own.type, own.schema_encoding, own.schema)
                channels[key] = writer.register_channel(own.topic, own.encoding, schema)
            writer.add_message(channels[key], own.time, own.data, own.time)
        writer.finish()
    return path


def google_value(value, tokens):
    """What Google's library has at a generated pointer. A map's entries are in their keys' order."""
    if value is None or not tokens:
        return value
    field = value.DESCRIPTOR.fields_by_name[tokens[0]]
    inner, rest = getattr(value, field.name), tokens[1:]
    if field.is_repeated and field.message_type and field.message_type.GetOptions().map_entry:
        entry = message_factory.GetMessageClass(field.message_type)
        inner = [entry(key=key, value=inner[key]) for key in sorted(inner)]
    if field.is_repeated:
        return [_element(own, field, rest[1:]) for own in inner]
    if field.has_presence and not (value.HasField(field.name) or field.has_default_value):
        return False if field.message_type and not field.message_type.fields else None
    return _element(inner, field, rest)


def _element(value, field, tokens):
    if tokens or not field.message_type:
        return google_value(value, tokens)
    if field.message_type.full_name in TIMES:
        return value.seconds * SECOND + value.nanos
    return value.SerializeToString(deterministic=True) if field.message_type.fields else True
