"""The message encodings that can be read. All that depends on an encoding is in its `Codec`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import xxhash

from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.dialects import ROS1, ROS2, Dialect
from thadam_ros.messages.glimpses import DecodedStamps, FixedStamps, StampReader, UnreadArray
from thadam_ros.messages.json_view import decode_json
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.messages.paths import holds_stamp
from thadam_ros.messages.protobuf import STAMPS, protobuf_of
from thadam_ros.messages.types import Member, MessageType, full_name
from thadam_ros.messages.view import HEADER_STAMP, Decoded, Tokens
from thadam_ros.model.arrays import gather_ranges
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import TimeFormat

Decoder = Callable[[MessageBatch], Decoded]
TYPED = "ros2"
"""The value of a dataset's `decode` key that reads messages by their definition."""
_STRING = "std_msgs/msg/String"


class Codec:
    """Reads the channels of one message encoding. This one is for those that cannot be read."""

    decode = ""
    """The value of a dataset's `decode` key that reads such messages whole."""
    dialect: Dialect | None = None
    """The ROS whose definitions it uses, if a bag may lack them."""
    stamps: tuple[Tokens, ...] = ()
    """Where a type may have the stamp that gives a row its event time, the best first."""
    profile = ""
    """That of an MCAP file of such messages."""
    may_be_compressed = False
    """Whether a payload that begins as zstd does must be one that rosbag2 has compressed."""

    def type_name(self, channel: Channel) -> str:
        """The name of a channel's type, in the one spelling that is used for it here."""
        return channel.type_name

    def type_key(self, channel: Channel) -> str:
        """Its type's name and a hash of its definition, as `match.types` lists them."""
        if self.decode != TYPED:
            return channel.encoding
        return f"{channel.type_name}@{xxhash.xxh3_64_hexdigest(channel.schema)[:8]}"

    def message_type(self, channel: Channel, definitions: Definitions) -> MessageType | None:
        """None if each message describes itself. Raises UnreadableError with the remedy."""
        raise _unknown(channel)

    def decoder(self, channel: Channel, decode: str, definitions: Definitions) -> Decoder:
        """How to read the channel under a `decode` key. Raises UnreadableError with the remedy."""
        raise _unknown(channel)

    def can_decode(self, channel: Channel, decode: str) -> bool:
        """Whether a `decode` key suits a channel, whatever its definition."""
        return decode == self.decode

    def stamp_reader(self, channel: Channel, definitions: Definitions) -> StampReader | None:
        """A quick way to the stamps alone. Raises UnreadableError."""
        return None

    def unread_array(
        self, channel: Channel, definitions: Definitions, read: Collection[str]
    ) -> UnreadArray | None:
        """Bulky bytes that a reader of these fields may pass over. Raises UnreadableError."""
        return None

    def with_definition(self, channel: Channel, definitions: Definitions) -> Channel:
        """A channel with the definition that its bag lacks, if that can be stored."""
        return channel

    def unsent_values(self, channel: Channel) -> int:
        """How many values a message has even if it has no bytes. Raises UnreadableError."""
        return 0


class RosCodec(Codec):
    """ROS messages. The text in a `std_msgs/String` can also be read as JSON."""

    decode = TYPED
    dialect: Dialect
    stamps = (HEADER_STAMP, ("stamp",))

    def type_name(self, channel: Channel) -> str:
        return full_name(channel.type_name)

    def message_type(self, channel: Channel, definitions: Definitions) -> MessageType:
        return definitions.of(channel, self.dialect)

    def decoder(self, channel: Channel, decode: str, definitions: Definitions) -> Decoder:
        if not self.can_decode(channel, decode):
            raise _no_json(channel)
        version = definitions.version(channel, self.dialect)
        whole: Decoder = partial(self.dialect.decode, version.message)
        if version.is_on_trial:
            whole = partial(_decode_exactly, whole)
        return whole if decode == self.decode else partial(_decode_json_strings, whole)

    def can_decode(self, channel: Channel, decode: str) -> bool:
        return decode == self.decode or self.type_name(channel) == _STRING

    def stamp_reader(self, channel: Channel, definitions: Definitions) -> StampReader | None:
        return FixedStamps.of(self.message_type(channel, definitions), self.dialect)

    def unread_array(
        self, channel: Channel, definitions: Definitions, read: Collection[str]
    ) -> UnreadArray | None:
        return UnreadArray.of(self.message_type(channel, definitions), self.dialect, read)


class CdrCodec(RosCodec):
    """Those of ROS 2."""

    dialect = ROS2
    profile = "ros2"
    may_be_compressed = True

    def with_definition(self, channel: Channel, definitions: Definitions) -> Channel:
        with suppress(UnreadableError):
            if not channel.schema:
                schema = render_bundle(self.message_type(channel, definitions)).encode()
                return replace(channel, schema_encoding="ros2msg", schema=schema)
        return channel


class Ros1Codec(RosCodec):
    """Those of ROS 1."""

    dialect = ROS1
    profile = "ros1"


class ProtobufCodec(Codec):
    """Protobuf messages, whose schema is a FileDescriptorSet."""

    decode = TYPED
    stamps = (*STAMPS, ("stamp",))

    def message_type(self, channel: Channel, definitions: Definitions) -> MessageType:
        return protobuf_of(channel.type_name, channel.schema).message

    def decoder(self, channel: Channel, decode: str, definitions: Definitions) -> Decoder:
        if decode != self.decode:
            raise _no_json(channel)
        return protobuf_of(channel.type_name, channel.schema).decode

    def stamp_reader(self, channel: Channel, definitions: Definitions) -> StampReader | None:
        root = Member("", self.message_type(channel, definitions))
        for path in STAMPS:
            if holds_stamp(root, path):
                return DecodedStamps(protobuf_of(channel.type_name, channel.schema, path[:1]))
        return None

    def unsent_values(self, channel: Channel) -> int:
        return protobuf_of(channel.type_name, channel.schema).message.total_members


class JsonCodec(Codec):
    """JSON documents, from MQTT or from an MCAP channel."""

    decode = "json"
    may_be_compressed = True

    def message_type(self, channel: Channel, definitions: Definitions) -> None:
        return None

    def decoder(self, channel: Channel, decode: str, definitions: Definitions) -> Decoder:
        if decode != self.decode:
            raise UnreadableError("its messages are JSON; set decode: json")
        return _decode_json_payloads


CODECS = {"cdr": CdrCodec(), "ros1": Ros1Codec(), "protobuf": ProtobufCodec(), "json": JsonCodec()}
"""By the name that bags give the encoding."""
_UNKNOWN = Codec()


def codec_for(channel: Channel) -> Codec:
    """The codec of a channel's encoding."""
    return CODECS.get(channel.encoding, _UNKNOWN)


def has_type(channel: Channel, *names: str) -> bool:
    """Whether a channel's messages are of one of these types, and are read by its definition."""
    codec = codec_for(channel)
    return codec.decode == TYPED and codec.type_name(channel) in names


def type_key(channel: Channel) -> str:
    """What `match.types` lists for a channel."""
    return codec_for(channel).type_key(channel)


def message_type(channel: Channel, definitions: Definitions) -> MessageType | None:
    """A channel's type, or None if its messages describe themselves. Raises UnreadableError."""
    return codec_for(channel).message_type(channel, definitions)


def decoder_for(channel: Channel, decode: str, definitions: Definitions) -> Decoder:
    """How to read `channel` under a `decode` key. Raises UnreadableError with the remedy."""
    if channel.is_mismatched:
        return _reject_mismatched
    return codec_for(channel).decoder(channel, decode, definitions)


def _unknown(channel: Channel) -> UnreadableError:
    return UnreadableError(
        f"its encoding is {channel.encoding!r}, and only {', '.join(CODECS)} are read; "
        "leave it out with --exclude"
    )


def _no_json(channel: Channel) -> UnreadableError:
    return UnreadableError(f"a {channel.type_name} holds no JSON text; set decode: {TYPED}")


def _reject_mismatched(batch: MessageBatch) -> Decoded:
    result = Decoded()
    reason = "a publisher was built with another definition of the type than the node has"
    result.fail(np.arange(len(batch)), "decode.definition_mismatch", reason)
    return result


def _decode_exactly(decode: Decoder, batch: MessageBatch) -> Decoded:
    result = decode(batch)
    if not any(map(len, result.inexact)):
        return result
    inexact = np.concatenate(result.inexact)
    others = np.delete(np.arange(len(batch)), inexact)
    rest = decode(batch.take(others))
    result = Decoded([(others[rows], view) for rows, view in rest.views], result.failures)
    reason = "the payload is longer than its definition, which must be of another version"
    result.fail(inexact, "decode.definition_mismatch", reason)
    return result


def _decode_json_payloads(batch: MessageBatch) -> Decoded:
    result = Decoded()
    payloads = gather_ranges(batch.data, batch.start, batch.size)
    decode_json(payloads, np.arange(len(batch)), result)
    return result


def _decode_json_strings(decode: Decoder, batch: MessageBatch) -> Decoded:
    result = decode(batch)
    strings = result.views
    result.views = []
    for rows, view in strings:
        text = view.read(("data",), FieldType("str"), TimeFormat())
        if text.faults is not None:
            result.invalid_utf8.append(rows[text.faults > 0])
        decode_json(text.values, rows, result)
    return result
