"""Choosing the decoder for a channel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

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


def decoder_for(channel: Channel, decode: str, definitions: Definitions) -> Decoder:
    """How to read `channel` as `ros2` or `json`. Raises UnreadableError with the remedy."""
    if channel.encoding == "json":
        if decode == "json":
            return _decode_json_payloads
        raise UnreadableError("its messages are JSON; set decode: json")
    if channel.encoding != "cdr":
        raise UnreadableError(
            f"its encoding is {channel.encoding!r}, and only cdr and json are read; "
            "leave it out with --exclude"
        )
    if decode == "ros2":
        return partial(decode_cdr, definitions.of(channel))
    if full_name(channel.type_name) == "std_msgs/msg/String":
        return partial(_decode_json_strings, definitions.of(channel))
    raise UnreadableError(f"a {channel.type_name} holds no JSON text; set decode: ros2")


def _decode_json_payloads(batch: MessageBatch) -> Decoded:
    result = Decoded()
    decode_json(gather_ranges(batch.data, batch.start, batch.size), np.arange(len(batch)), result)
    return result


def _decode_json_strings(message: MessageType, batch: MessageBatch) -> Decoded:
    result = decode_cdr(message, batch)
    strings, result.views = result.views, []
    for rows, view in strings:
        text = view.read(("data",), FieldType("str"), TimeFormat())
        if text.faults is not None:
            result.invalid_utf8.append(rows[text.faults > 0])
        decode_json(text.values, rows, result)
    return result
