"""Live messages on their way from a source to the WAL, and the node's own events among them.

Each is JSON in a `std_msgs/String`, so a WAL that has them still plays in rosbag2.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

from pydantic import BaseModel

from thadam_ros.bags.mcap_format import MESSAGE_HEAD
from thadam_ros.model.batch import Channel, Message, MessageBatch

_ORIGIN = "(node)"
"""No source can have this id."""
_HEAD = struct.Struct("<4sI")


class Route(IntEnum):
    """Where a live topic's messages are written."""

    WAL = auto()
    RING = auto()
    """Only incidents want them."""
    NOWHERE = auto()
    """Only their timing or their values are watched."""


@dataclass(eq=False, frozen=True)
class Stream:
    """A channel as a source writes to it. It hashes by identity, which is quick."""

    channel: Channel
    latched: bool = False
    route: Route = Route.WAL


def text_stream(topic: str, origin: str = "") -> Stream:
    """One of the node's own. It is of a ROS type, so that a bag which has it still plays."""
    return Stream(Channel(topic, "std_msgs/msg/String", "cdr", "ros2msg", b"string data\n", origin))


def text_payload(text: str) -> bytes:
    """A message of such a stream."""
    data = text.encode() + b"\0"
    return _HEAD.pack(b"\0\1\0\0", len(data)) + data


_STREAM = text_stream("/thadam/events", _ORIGIN)


@dataclass
class Received:
    """Messages in the order received, as columns of equal length.

    The columns are plain sequences, because most drains hold too few messages to repay NumPy.
    Times are nanoseconds. A `publish_time` or `sequence` of 0 means that there is none.
    """

    stream: Sequence[Stream] = ()
    payload: Sequence[bytes] = ()
    log_time: Sequence[int] = ()
    publish_time: Sequence[int] = ()
    sequence: Sequence[int] = ()
    after_gap: Sequence[bool] = ()
    """Whether messages are known to have been lost upstream just before this one."""

    @classmethod
    def of(cls, stream: Stream, payloads: Sequence[bytes], log_times: Sequence[int]) -> Received:
        """Messages of one stream, from a source that gives nothing but their bytes."""
        count = len(payloads)
        return cls([stream] * count, payloads, log_times, [0] * count, [0] * count, [False] * count)

    @classmethod
    def concat(cls, parts: Sequence[Received]) -> Received:
        """The messages of each part in turn."""
        if len(parts) == 1:
            return parts[0]
        by_column = zip(*(part._columns for part in parts), strict=True)
        return cls(*(list(chain.from_iterable(columns)) for columns in by_column))

    @classmethod
    def merge(cls, parts: Sequence[Received]) -> Received:
        """The parts interleaved by log time. Each keeps its order, even if its clock went back."""
        together = cls.concat(parts)
        if len(parts) <= 1:
            return together
        times: list[int] = []
        for part in parts:
            is_in_order = part.log_time == sorted(part.log_time)
            times += part.log_time if is_in_order else accumulate(part.log_time, max)
        return together.take(sorted(range(len(times)), key=times.__getitem__))

    @property
    def _columns(self) -> tuple[Sequence[Any], ...]:
        return (
            self.stream,
            self.payload,
            self.log_time,
            self.publish_time,
            self.sequence,
            self.after_gap,
        )

    def __len__(self) -> int:
        return len(self.payload)

    def take(self, rows: Sequence[int]) -> Received:
        """The messages at these indexes."""
        if len(rows) < 2:
            return Received(*([column[row] for row in rows] for column in self._columns))
        return Received(*map(itemgetter(*rows), self._columns))

    def messages(self) -> Iterator[Message]:
        """Each message in turn."""
        channels = (stream.channel for stream in self.stream)
        return map(Message, self.log_time, channels, self.payload, self.publish_time, self.sequence)

    @cached_property
    def counts(self) -> Counter[Stream]:
        """How many messages each stream has."""
        return Counter(self.stream)

    def by_route(self) -> dict[Route, Received]:
        """The messages of each route that has any, with the WAL's first."""
        if len(routes := {stream.route for stream in self.counts}) == 1:
            return {routes.pop(): self}
        rows: dict[Route, list[int]] = {}
        for row, stream in enumerate(self.stream):
            rows.setdefault(stream.route, []).append(row)
        return {route: self.take(own) for route, own in sorted(rows.items())}

    @cached_property
    def size(self) -> int:
        """The bytes that they take in the WAL."""
        return sum(map(len, self.payload)) + MESSAGE_HEAD.size * len(self)

    def by_topic(self) -> Counter[str]:
        """How many messages each topic has."""
        return Counter(stream.channel.topic for stream in self.stream)


class Event(BaseModel, defer_build=True):
    """New values of tags, or the log times at which triggers fired, by their ids."""

    tags: dict[str, str] = {}
    given: list[str] | None = None
    """If the tags are the pipeline's own, the keys of all that it has now."""
    fired: dict[str, int] = {}
    pauses: bool = False
    records: bool | None = None
    """Whether an episode is begun by hand, or is ended."""
    leap: int = 0
    """How far the wall clock was set forward, just after the event's log time."""

    def at(self, log_time: int) -> Received:
        """The event as a message."""
        payload = text_payload(self.model_dump_json(exclude_defaults=True))
        return Received.of(_STREAM, [payload], [log_time])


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
