"""What a caller needs of one file of a bag, and what every storage format provides.

Most of a real bag is the pixels of images whose table has only their header. Such a message is
*partial*: it keeps its size and its place in the batch, but only its ends are read. Memory that is
never written takes no room, so a batch can span far more bytes than it holds.
"""

from __future__ import annotations

import mmap
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol

import numpy as np

from thadam_ros.model.arrays import Array, Mask
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.times import EARLIEST, LATEST

PARTIAL_FROM = 256 * 1024
"""Smaller messages are read whole if any of their bytes are needed."""
SKIPPED_FROM = 32 * 1024
"""Smaller ones are not worth a second call to read around."""
HEAD_BYTES = 64 * 1024
"""As much as the quarantine keeps of a message."""
TAIL_BYTES = 4096
SPANNED_BYTES = 256 * 2**20
"""How much a batch with partial messages may span."""

Wanted = Callable[[Channel], bool]
"""Says whether a channel's messages are needed."""
BATCH_BYTES = 20 * 2**20
Report = Callable[[str], None]
"""Is told of each part of a file that cannot be read."""


class Part(Enum):
    """How much is needed of a large message."""

    NOTHING = auto()
    TIME = auto()
    """Only its channel, its log time and its position. It may come with no payload at all."""
    HEAD = auto()
    ENDS = auto()
    WHOLE = auto()


class Needs:
    """All of each message that is `wanted`, between two log times. A reader may deliver more."""

    def __init__(
        self, wanted: Wanted = lambda _: True, start: int = EARLIEST, end: int = LATEST
    ) -> None:
        self.wanted = wanted
        self.start = start
        self.end = end

    def part(self, channel: Channel) -> Part:
        """How much is needed of a channel's large messages, if they are laid out as usual."""
        return Part.WHOLE if self.wanted(channel) else Part.NOTHING

    def ends_suffice(self, partial: MessageBatch) -> Mask:
        """Which of one channel's partial messages have nothing that is needed in their middle."""
        return np.zeros(len(partial), bool)

    def to_fill(self, partial: MessageBatch) -> Mask:
        """Which of these partial messages must be read whole after all."""
        lacking = np.zeros(len(partial), bool)
        for index in partial.counts():
            if self.part(partial.channels[index]) is not Part.TIME:
                rows = partial.channel == index
                lacking[rows] = ~self.ends_suffice(partial.keep(rows))
        return lacking


EVERYTHING = Needs()


def sparse_buffer(size: int) -> Array:
    """Zeros, of which only the pages that are written take memory."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # The kernel has no huge pages.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def offers_latching(qos_profiles: str) -> bool:
    """Whether all of a bag's `offered_qos_profiles` are transient local, in either spelling.

    A bag does not say which publisher sent a message, so with any other none is known as latched.
    """
    offered = set(re.findall(r"durability:\s*(\w+)", qos_profiles))
    return bool(offered) and offered <= {"1", "transient_local"}


def ros1_channel(channel: Channel, header: Mapping[str, str]) -> Channel:
    """A channel with what its connection's header says. A relative name is played at the root."""
    return replace(
        channel,
        topic="/" + channel.topic.removeprefix("/"),
        is_latched=header.get("latching") == "1",
        type_hash=header.get("md5sum", ""),
    )


@dataclass
class BagContents:
    """How many messages each channel has, and the range of their log times."""

    counts: Counter[Channel] = field(default_factory=Counter)
    start: int | None = None
    end: int | None = None
    advertised: set[Channel] = field(default_factory=set)
    """The channels that it lists, with messages or without."""

    @classmethod
    def of(cls, batches: Iterable[MessageBatch]) -> BagContents:
        """The contents found by reading every batch."""
        contents = cls()
        for batch in filter(len, batches):
            for index, count in batch.counts().items():
                contents.counts[batch.channels[index]] += count
            contents.add(cls(start=int(batch.log_time.min()), end=int(batch.log_time.max())))
        return contents

    @property
    def empty_topics(self) -> tuple[str, ...]:
        """The topics that it lists, and has no messages on."""
        heard = {channel.topic for channel in self.counts}
        return tuple(sorted({channel.topic for channel in self.advertised} - heard))

    def add(self, other: BagContents) -> None:
        """Count `other` in as well."""
        self.counts += other.counts
        self.advertised |= other.advertised
        starts = [time for time in (self.start, other.start) if time is not None]
        ends = [time for time in (self.end, other.end) if time is not None]
        self.start = min(starts, default=None)
        self.end = max(ends, default=None)


class Split(Protocol):
    """One file of a bag. What cannot be read is reported, and the rest is still delivered."""

    @property
    def progress(self) -> float:
        """How much has been read, from 0 to 1."""

    def distro(self) -> str | None:
        """The ROS distro that recorded it, if the file says."""

    def read_contents(self) -> BagContents:
        """The file's channels, message counts and time range."""

    def position_at(self, share: float) -> int:
        """A position with about this share of the file up to it. It is START if none is known."""

    def batches(
        self, after: int, needs: Needs, batch_bytes: int, until: int
    ) -> Iterator[MessageBatch]:
        """Messages past position `after`, in stored order.

        Those that are unwanted, or past position `until`, may be left out.
        """
