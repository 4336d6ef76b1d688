"""What a caller needs of a bag, so that a reader can pass over the rest.

Most of a real bag is the pixels of images whose table has only their header. Such a message is
*partial*: it keeps its size and its place in the batch, but only its ends are read. Memory that is
never written takes no room, so a batch can span far more bytes than it holds.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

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
