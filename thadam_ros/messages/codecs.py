"""The message encodings that can be read, and the decoder that each gives for a channel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from thadam_ros.messages.cdr import decode_cdr
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.json_view import decode_json
from thadam_ros.messages.types import MessageType, full_name
from thadam_ros.messages.view import Decoded
from thadam_ros.model.arrays import gather_ranges
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import TimeFormat

Decoder = Callable[[MessageBatch], Decoded]
_STRING = "std_msgs/msg/String"


class Codec(Protocol):
    """Reads the channels of one message encoding."""

    decode: str
    """The value of a dataset's `decode` key that reads such messages whole."""

    def message_type(self, channel: Channel, definitions: Definitions) -> MessageType | None:
        """The type of the channel's messages, or None if each message describes itself."""

    def decoder(self, channel: Channel, decode: str, definitions: Definitions) -> Decoder:
        """How to read the channel under a `decode` key. Raises UnreadableError with the remedy."""


class CdrCodec:
    """ROS 2 messages. The text in a `std_msgs/String` can also be read as JSON."""

    decode = "ros2"

    def message_type(self, channel: Channel, definitions: Definitions) -> MessageType:
        return definitions.of(channel)

    def decoder(self, channel: Channel, decode: str, definitions: Definitions) -> Decoder:
        if decode == self.decode:
            return partial(decode_cdr, definitions.of(channel))
        if full_name(channel.type_name) == _STRING:
            return partial(_decode_json_strings, definitions.of(channel))
        raise UnreadableError(f"a {channel.type_name} holds no JSON text; set decode: ros2")


class JsonCodec:
    """JSON documents, from MQTT or from an MCAP channel."""

    decode = "json"

    def message_type(self, channel: Channel, definitions: Definitions) -> None:
        return None

    def decoder(self, channel: Channel, decode: str, definitions: Definitions) -> Decoder:
        if decode != self.decode:
            raise UnreadableError("its messages are JSON; set decode: json")
        return _decode_json_payloads


CODECS: dict[str, Codec] = {"cdr": CdrCodec(), "json": JsonCodec()}
"""By the name that bags give the encoding."""


def codec_for(channel: Channel) -> Codec:
    """The codec of a channel's encoding. Raises UnreadableError if there is none."""
    if channel.encoding not in CODECS:
        raise UnreadableError(
            f"its encoding is {channel.encoding!r}, and only {' and '.join(CODECS)} are read; "
            "leave it out with --exclude"
        )
    return CODECS[channel.encoding]


def can_decode(channel: Channel, decode: str) -> bool:
    """Whether a `decode` key suits a channel's encoding, whatever its definition."""
    codec = CODECS.get(channel.encoding)
    holds_text = channel.encoding == "cdr" and full_name(channel.type_name) == _STRING
    return holds_text or (codec is not None and codec.decode == decode)


def decoder_for(channel: Channel, decode: str, definitions: Definitions) -> Decoder:
    """How to read `channel` under a `decode` key. Raises UnreadableError with the remedy."""
    if channel.is_mismatched:
        return _reject_mismatched
    return codec_for(channel).decoder(channel, decode, definitions)


def _reject_mismatched(batch: MessageBatch) -> Decoded:
    result = Decoded()
    reason = "a publisher was built with another definition of the type than the node has"
    result.fail(np.arange(len(batch)), "decode.definition_mismatch", reason)
    return result


def _decode_json_payloads(batch: MessageBatch) -> Decoded:
    result = Decoded()
    payloads = gather_ranges(batch.data, batch.start, batch.size)
    decode_json(payloads, np.arange(len(batch)), result)
    return result


def _decode_json_strings(message: MessageType, batch: MessageBatch) -> Decoded:
    result = decode_cdr(message, batch)
    strings = result.views
    result.views = []
    for rows, view in strings:
        text = view.read(("data",), FieldType("str"), TimeFormat())
        if text.faults is not None:
            result.invalid_utf8.append(rows[text.faults > 0])
        decode_json(text.values, rows, result)
    return result
