"""Raw messages in columnar form, and the recordings that they come from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from thadam_ros.model.arrays import Array, Ints, Mask, offsets_of

MAX_MESSAGE_BYTES = 2**30
"""The largest message, and the largest chunk of messages, that is read."""

RECORD_BITS = 26
"""A position is `frame << RECORD_BITS | record`; a chunk cannot hold more records than this."""

SPLIT_SHIFT = 49
"""A position in a bag is `split << SPLIT_SHIFT | position in the split`."""

START = -1
"""The cursor that stands before every position."""


@dataclass(frozen=True)
class Channel:
    """A topic with one type. `origin` is the id of an MQTT source, and empty for ROS."""

    topic: str
    type_name: str
    encoding: str = "cdr"
    schema_encoding: str = ""
    schema: bytes = field(default=b"", repr=False)
    origin: str = ""
    is_mismatched: bool = False
    """Whether a publisher was known to have another definition of the type than `schema`."""
    is_latched: bool = field(default=False, compare=False)
    """Whether its messages were kept by their publisher, for those who subscribe later."""
    type_hash: str = field(default="", compare=False)
    """What the bag says that its type hashes to: ROS 2's RIHS01, or ROS 1's MD5."""


class Message(NamedTuple):
    """One message by itself, for the few jobs that cannot be done in columns."""

    log_time: int
    channel: Channel
    payload: bytes
    publish_time: int = 0
    sequence: int = 0


@dataclass(frozen=True)
class MessageBatch:
    """Messages in stored order. Message i is `data[start[i] : start[i] + size[i]]`.

    Times are nanoseconds. A `publish_time` or `sequence` of 0 means that there is none.
    """

    data: Array
    channels: Sequence[Channel]
    channel: Ints
    start: Ints
    size: Ints
    log_time: Ints
    publish_time: Ints
    sequence: Ints
    position: Ints
    after_gap: Mask
    unread_bytes: int = 0
    """How much of `data` a reader has passed over, which takes no memory."""

    @classmethod
    def of(
        cls,
        channels: Sequence[Channel],
        channel: Sequence[int] | Array,
        payloads: Sequence[bytes],
        log_time: Sequence[int] | Array,
        position: Sequence[int] | Array,
    ) -> MessageBatch:
        """A batch from payloads that are already Python objects."""
        size = np.fromiter(map(len, payloads), np.int64, len(payloads))
        return cls.packed(channels, channel, b"".join(payloads), size, log_time, position)

    @classmethod
    def packed(
        cls,
        channels: Sequence[Channel],
        channel: Sequence[int] | Array,
        data: bytes,
        size: Ints,
        log_time: Sequence[int] | Array,
        position: Sequence[int] | Array,
    ) -> MessageBatch:
        """A batch from payloads that lie end to end in `data`."""
        count = len(size)
        return cls(
            data=np.frombuffer(data, np.uint8),
            channels=channels,
            channel=np.asarray(channel, np.int64),
            start=offsets_of(size)[:-1],
            size=size,
            log_time=np.asarray(log_time, np.int64),
            publish_time=np.zeros(count, np.int64),
            sequence=np.zeros(count, np.int64),
            position=np.asarray(position, np.int64),
            after_gap=np.zeros(count, bool),
        )

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Array | slice) -> MessageBatch:
        """The chosen messages. They share this batch's bytes."""
        return MessageBatch(
            self.data,
            self.channels,
            self.channel[rows],
            self.start[rows],
            self.size[rows],
            self.log_time[rows],
            self.publish_time[rows],
            self.sequence[rows],
            self.position[rows],
            self.after_gap[rows],
            self.unread_bytes,
        )

    def pieces(self, max_bytes: int) -> Iterator[MessageBatch]:
        """The messages in runs, each of which has at most `max_bytes` after its first message."""
        cuts = np.flatnonzero(np.diff(np.cumsum(self.size) // max_bytes)) + 1
        for start, end in pairwise([0, *cuts.tolist(), len(self)]):
            yield self.take(slice(start, end))

    def keep(self, mask: Mask) -> MessageBatch:
        """The messages marked in `mask`."""
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def on(self, wanted: Callable[[Channel], bool]) -> MessageBatch:
        """The messages on the channels that `wanted` accepts."""
        accepted = np.fromiter(map(wanted, self.channels), bool, len(self.channels))
        return self.keep(accepted[self.channel])

    def after(self, cursor: int) -> MessageBatch:
        """The messages whose position is past `cursor`."""
        if not len(self) or self.position[0] > cursor:
            return self
        first = int(np.searchsorted(self.position, cursor, "right"))
        return self.take(slice(first, None))

    def counts(self) -> dict[int, int]:
        """The number of messages for each channel index that has any."""
        counts = np.bincount(self.channel)
        return {int(index): int(counts[index]) for index in np.flatnonzero(counts)}

    def messages(self) -> Iterator[Message]:
        """Each message in turn, with a copy of its bytes."""
        return map(
            Message,
            self.log_time.tolist(),
            map(self.channels.__getitem__, self.channel.tolist()),
            map(self.payload, range(len(self))),
            self.publish_time.tolist(),
            self.sequence.tolist(),
        )

    def between(self, start: int, end: int) -> MessageBatch:
        """The messages whose log times are in this span, which includes both ends."""
        return self.keep((self.log_time >= start) & (self.log_time <= end))

    def payload(self, row: int) -> bytes:
        """A copy of one message's bytes."""
        return self.data[self.start[row] : self.start[row] + self.size[row]].tobytes()


@dataclass(frozen=True)
class RecordingId:
    """Names a recording. `epoch` is 16 bytes that tell it from every other, or their start."""

    title: str
    epoch: bytes

    @classmethod
    def named(cls, name: str) -> RecordingId:
        """The one that a name stands for, with as much of its epoch as that has."""
        title, _, digits = name.rpartition("-")
        return cls(title, bytes.fromhex(digits))

    @property
    def key(self) -> bytes:
        """The start of its epoch. Every name of it has that, even if its node was renamed."""
        return self.epoch[:4]

    @property
    def name(self) -> str:
        """The title and the key, as the `_recording` column shows them."""
        return f"{self.title}-{self.key.hex()}"
