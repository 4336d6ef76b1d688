"""What the node itself puts into the WAL, so that it outlasts a crash: tags, firings, leaps.

Each is JSON in a `std_msgs/String`, so a WAL that has them still plays in rosbag2.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress

from pydantic import BaseModel

from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.wal.received import Received, Stream

_ORIGIN = "(node)"
"""No source can have this id."""
_HEAD = struct.Struct("<4sI")
_STREAM = Stream(
    Channel("/thadam/events", "std_msgs/msg/String", "cdr", "ros2msg", b"string data\n", _ORIGIN)
)


class Event(BaseModel, defer_build=True):
    """New values of tags, or the log times at which triggers fired, by their ids."""

    tags: dict[str, str] = {}
    given: list[str] | None = None
    """If the tags are the pipeline's own, the keys of all that it has now."""
    fired: dict[str, int] = {}
    pauses: bool = False
    leap: int = 0
    """How far the wall clock was set forward, just after the event's log time."""

    def at(self, log_time: int) -> Received:
        """The event as a message."""
        text = self.model_dump_json(exclude_defaults=True).encode() + b"\0"
        return Received.of(_STREAM, [_HEAD.pack(b"\0\1\0\0", len(text)) + text], [log_time])


def is_event(channel: Channel) -> bool:
    """Whether a channel is that of the node's events."""
    return channel.origin == _ORIGIN


def events_in(batch: MessageBatch) -> Iterator[tuple[int, int, Event]]:
    """Each event, after its position and its log time."""
    own = batch.on(is_event)
    for position, message in zip(own.position.tolist(), own.messages(), strict=True):
        with suppress(ValueError):
            event = Event.model_validate_json(message.payload[_HEAD.size : -1])
            yield position, message.log_time, event
