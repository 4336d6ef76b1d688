"""Finding the messages inside MCAP frames, and gathering frames into batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.frames import FrameBatches, positions_in
from thadam_ros.bags.mcap_format import MESSAGE_FIELDS, MESSAGE_HEAD, MIN_MESSAGE_LENGTH, RECORD
from thadam_ros.bags.split import Report
from thadam_ros.model.arrays import Array, Ints, gather, offsets_of
from thadam_ros.model.batch import MessageBatch

_NO_INDEX = np.zeros(0, np.int64)
_FEWEST_SIDE_BY_SIDE = 64


@dataclass
class Records:
    """The offsets of a frame's messages. `gaps` numbers those that follow an upstream loss."""

    offsets: Ints
    end: int
    whole: bool = True
    gaps: list[int] = field(default_factory=list)


def indexed_records(data: Array, index: Ints) -> Records | None:
    """The index, if its messages tile the chunk exactly. It is never trusted otherwise."""
    if not len(index) or index[0] != 0 or index[-1] + MESSAGE_HEAD.size > len(data):
        return None
    lengths = gather(data, index + 1, "<i8")
    ends = index + RECORD.size + lengths
    tiled = ends[-1] == len(data) and (ends[:-1] == index[1:]).all()
    if tiled and lengths.min() >= MIN_MESSAGE_LENGTH and (data[index] == mcap.MESSAGE).all():
        return Records(index, len(data))
    return None


def walk_records(
    data: Array, define: Callable[[int, bytes], None], index: Ints | None = None
) -> Records:
    """Follow the chain of record lengths. In a chunk, `index` says where to go on after a break."""
    view = data.data
    size = len(data)
    unpack = RECORD.unpack_from
    offsets: list[int] = []
    gaps = []
    whole = True
    at = 0
    while at + RECORD.size <= size:
        opcode, length = unpack(view, at)
        end = at + RECORD.size + length
        if opcode == mcap.MESSAGE and end <= size and length >= MIN_MESSAGE_LENGTH:
            offsets.append(at)
        elif opcode in (mcap.SCHEMA, mcap.CHANNEL) and end <= size:
            define(opcode, bytes(view[end - length : end]))
        elif opcode == mcap.GAP and not length:
            gaps.append(len(offsets))
        elif opcode <= mcap.DATA_END or end > size:
            whole = False
            later = _NO_INDEX if index is None else index[np.searchsorted(index, at, "right") :]
            if not len(later) or later[0] > size:
                break
            end = int(later[0])
        at = end
    gaps = [number for number in gaps if number < len(offsets)]
    return Records(np.array(offsets, np.int64), at, whole and at == size, gaps)


def _walk_side_by_side(data: Array, bounds: Ints, head_bytes: int) -> dict[int, Ints]:
    """Take a step in all frames at once. Gives the offsets in each that its messages fill."""
    owners = np.flatnonzero(
        (data[bounds[:-1]] == mcap.FRAME_NUMBER) & (np.diff(bounds) > head_bytes)
    )
    at = bounds[owners] + head_bytes
    steps = [_NO_INDEX]
    filled: list[int] = []
    while len(owners) >= _FEWEST_SIDE_BY_SIDE // 4:
        lengths = gather(data, at + 1, "<i8")
        left = bounds[owners + 1] - at - RECORD.size
        is_message = (data[at] == mcap.MESSAGE) & (lengths >= MIN_MESSAGE_LENGTH)
        steps.append(at)
        filled += owners[is_message & (lengths == left)].tolist()
        goes_on = is_message & (lengths < left)
        at = (at + RECORD.size + lengths)[goes_on]
        owners = owners[goes_on]
    offsets = np.sort(np.concatenate(steps))
    cuts = np.searchsorted(offsets, bounds).tolist()
    return {own: offsets[cuts[own] : cuts[own + 1]] - bounds[own] for own in filled}


def without_zeroed_end(data: Array, records: Records, following: bytes) -> Records:
    """`records` less a last message that may run into zeros, as a power cut leaves in a file.

    `following` is what comes after `data`. No record begins with a zero.
    """
    if not len(records.offsets) or data[records.end - 1]:
        return records
    after = (data[records.end :][: RECORD.size].tobytes() + following)[: RECORD.size]
    last = int(records.offsets[-1])
    _, length = RECORD.unpack_from(data.data, last)
    if not after or any(after) or last + RECORD.size + length != records.end:
        return records
    kept = records.offsets[:-1]
    return Records(kept, records.end, False, [gap for gap in records.gaps if gap < len(kept)])


class BatchBuilder(FrameBatches[Records]):
    """Gathers the frames of an MCAP file into batches."""

    def __init__(self, table: mcap.ChannelTable, batch_bytes: int, report: Report) -> None:
        super().__init__(batch_bytes)
        self._table = table
        self._report = report

    def add(self, frame: int, records: Records, unread_bytes: int = 0) -> None:
        """Keep the frame that was written to the last reservation, if it has messages."""
        if len(records.offsets):
            self.keep(frame, records, records.end, unread_bytes)

    def add_whole(
        self, frames: Mapping[int, bytes], head_bytes: int, define: Callable[[int, bytes], None]
    ) -> None:
        """Make a batch of some frames of the WAL, which mostly have just messages after a head."""
        data = np.frombuffer(bytearray().join([*frames.values(), bytes(RECORD.size)]), np.uint8)
        bounds = offsets_of(np.array(list(map(len, frames.values())), np.int64))
        is_many = len(frames) >= _FEWEST_SIDE_BY_SIDE
        found = _walk_side_by_side(data, bounds, head_bytes) if is_many else {}
        edges = pairwise(bounds.tolist())
        for place, (number, (start, end)) in enumerate(zip(frames, edges, strict=True)):
            own = Records(found[place], end - start) if place in found else None
            if len((records := own or walk_records(data[start:end], define)).offsets):
                self._frames.append((number, start, records))
        self._buffer = data
        self._used = self._held = int(bounds[-1])
        self.flush()

    def _batch(self, data: Array, unread_bytes: int) -> MessageBatch:
        frame_numbers, bases, records = zip(*self._frames, strict=True)
        counts = np.array([len(part.offsets) for part in records])
        offsets = np.concatenate([part.offsets for part in records]) + np.repeat(bases, counts)
        heads = gather(data, offsets, f"V{MESSAGE_HEAD.size}").view(MESSAGE_FIELDS)
        after_gap = np.zeros(len(offsets), bool)
        for first, part in zip(offsets_of(counts), records, strict=False):
            if part.gaps:
                after_gap[first + np.array(part.gaps)] = True
        batch = MessageBatch(
            data=data,
            channels=self._table.channels,
            channel=self._table.index[heads["channel"]].astype(np.int64),
            start=offsets + MESSAGE_HEAD.size,
            size=heads["length"].astype(np.int64) - MIN_MESSAGE_LENGTH,
            log_time=heads["log_time"].copy(),
            publish_time=np.maximum(heads["publish_time"], 0),
            sequence=heads["sequence"].astype(np.int64),
            position=positions_in(frame_numbers, counts),
            after_gap=after_gap,
            unread_bytes=unread_bytes,
        )
        if batch.channel.min() < 0:
            self._report("some messages name a channel that is never defined, and are left out")
        if batch.log_time.min() < 0:
            self._report("some messages have a log time after the year 2262, and are left out")
        return batch.keep((batch.channel >= 0) & (batch.log_time >= 0))
