"""Reading an uncompressed MCAP chunk around the middles of its large messages."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.mcap_format import MESSAGE_HEAD, RECORD, ChunkHead
from thadam_ros.bags.needs import HEAD_BYTES, HOLLOW_FROM, TAIL_BYTES, Needs, Part
from thadam_ros.model.arrays import Array, Ints


class Hollow(NamedTuple):
    """The part of a message that is not read. `start` and `end` are offsets into its chunk."""

    record: int
    """The message's number in the chunk."""
    start: int
    end: int


def find_hollows(
    fd: int, chunk: ChunkHead, index: Ints, table: mcap.ChannelTable, needs: Needs
) -> list[Hollow]:
    """What the index says can be left out. The caller must check that the index is right."""
    ends = np.append(index[1:], chunk.size)
    hollows = []
    for record in np.flatnonzero((ends - index >= HOLLOW_FROM) & (index >= 0)).tolist():
        start = int(index[record])
        end = int(ends[record])
        if end > chunk.size:
            return []
        head = os.pread(fd, MESSAGE_HEAD.size, chunk.start + start).ljust(MESSAGE_HEAD.size, b"\0")
        opcode, length, channel_id, *_ = MESSAGE_HEAD.unpack(head)
        known = table.index[channel_id]
        is_message = opcode == mcap.MESSAGE and start + RECORD.size + length == end and known >= 0
        if is_message and (part := needs.part(table.channels[known])) is not Part.WHOLE:
            head_bytes = 0 if part is Part.NOTHING else HEAD_BYTES
            hollows.append(Hollow(record, start + MESSAGE_HEAD.size + head_bytes, end - TAIL_BYTES))
    return hollows


def read_around(fd: int, chunk: ChunkHead, hollows: Sequence[Hollow], room: Array) -> bool:
    """Read all of a chunk but its hollows into `room`, and say whether it was all there."""
    starts = [0, *(hollow.end for hollow in hollows)]
    ends = [*(hollow.start for hollow in hollows), chunk.size]
    return all(
        os.preadv(fd, [room[start:end].data], chunk.start + start) == end - start
        for start, end in zip(starts, ends, strict=True)
    )
