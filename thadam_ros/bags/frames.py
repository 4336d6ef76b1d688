"""Gathering a file's frames into batches, and leaving the middle of large messages unread.

A *frame* is a chunk, or a stretch of a file that has none. A message's position is the number of
its frame and then its own number there, so it does not depend on what is selected or skipped.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from thadam_ros.bags.split import (
    HEAD_BYTES,
    PARTIAL_FROM,
    SPANNED_BYTES,
    TAIL_BYTES,
    Needs,
    Part,
    sparse_buffer,
)
from thadam_ros.model.arrays import Array, Ints, offsets_of, ranks_of
from thadam_ros.model.batch import RECORD_BITS, MessageBatch
from thadam_ros.model.errors import UnreadableError

Found = TypeVar("Found")
"""What a format has found of the messages in one frame."""

_RECORD_BYTES = 31
"""About what a message takes in a file beyond its payload."""


class Skip(NamedTuple):
    """The part of a message that is not read. All three are offsets into its chunk."""

    payload: int
    start: int
    end: int

    @classmethod
    def of(cls, part: Part, payload: int, end: int) -> Skip | None:
        """For a payload that lies between these offsets, of which this much is needed."""
        if part in (Part.NOTHING, Part.TIME):
            return cls(payload, payload, end)
        if part is not Part.WHOLE and end - payload >= PARTIAL_FROM:
            return cls(payload, payload + HEAD_BYTES, end - TAIL_BYTES)
        return None


def unread_bytes(skips: Sequence[Skip]) -> int:
    """How many they leave out."""
    return sum(skip.end - skip.start for skip in skips)


def read_around(fd: int, offset: int, skips: Sequence[Skip], room: Array) -> bool:
    """Read the chunk at `offset` but for its skips, and say whether it was all there."""
    starts = [0, *(skip.end for skip in skips)]
    ends = [*(skip.start for skip in skips), len(room)]
    return all(
        os.preadv(fd, [room[start:end].data], offset + start) == end - start
        for start, end in zip(starts, ends, strict=True)
    )


def about_chunk(offset: int, what: str) -> str:
    """The words for a problem of the chunk at a file's `offset`."""
    return f"the chunk at byte {offset:,} {what}"


def positions_in(frames: Sequence[int], counts: Ints) -> Ints:
    """Those of all the messages of some frames."""
    return np.repeat(np.array(frames, np.int64) << RECORD_BITS, counts) + ranks_of(counts)


class FrameBatches(ABC, Generic[Found]):
    """Gathers frames into batches, which it leaves in `ready`.

    Frames are inflated side by side into one buffer, which then becomes a batch uncopied.
    """

    def __init__(self, batch_bytes: int) -> None:
        self.ready: list[MessageBatch] = []
        self._batch_bytes = batch_bytes
        self._buffer: Array = np.empty(0, np.uint8)
        self._used = 0
        self._held = 0
        """How much of what is used has been written to, which partial messages make less."""
        self._frames: list[tuple[int, int, Found]] = []
        """Each one's number, and its offset in the buffer."""
        self._partial: dict[int, int] = {}
        """The file offset of each partial message's payload, by its position."""

    def reserve(self, size: int, unread_bytes: int = 0) -> Array:
        """Room to write a frame into. If the buffer has too little, its batch is finished first.

        `unread_bytes` of the frame will not be written.
        """
        is_full = self._frames and self._held + size - unread_bytes > self._batch_bytes
        if is_full or self._used + size > len(self._buffer):
            self.flush()
            if unread_bytes:
                self._buffer = sparse_buffer(max(size, SPANNED_BYTES))
            else:
                self._buffer = np.empty(max(size, self._batch_bytes), np.uint8)
        return self._buffer[self._used : self._used + size]

    def keep(self, frame: int, found: Found, size: int, unread_bytes: int = 0) -> None:
        """Keep the frame that was written to the first `size` bytes of the last reservation."""
        self._frames.append((frame, self._used, found))
        self._used += size
        self._held += size - unread_bytes

    def note_partial(self, frame: int, payloads: Ints, skips: Sequence[Skip], offset: int) -> None:
        """Remember the skips of the chunk at a file's `offset`, whose payloads begin as given."""
        records = np.searchsorted(payloads, [skip.payload for skip in skips]).tolist()
        for record, skip in zip(records, skips, strict=True):
            self._partial[frame << RECORD_BITS | record] = offset + skip.payload

    def flush(self) -> None:
        """Finish a batch of the frames that were kept, if there are any."""
        if self._frames:
            self.ready.append(self._batch(self._buffer[: self._used], self._used - self._held))
        self._buffer = self._buffer[:0]
        self._used = 0
        self._held = 0
        self._frames = []

    @abstractmethod
    def _batch(self, data: Array, unread_bytes: int) -> MessageBatch:
        """The messages of `_frames`."""

    def take(self, fd: int, after: int, needs: Needs) -> Iterator[MessageBatch]:
        """Empty `ready`. A huge chunk is given a part at a time, as rows take far more memory."""
        while self.ready:
            batch = self.ready.pop(0).after(after)
            if self._partial:
                yield self._filled(fd, batch, needs)
                continue
            numbers = offsets_of(batch.size + _RECORD_BYTES)[:-1] // self._batch_bytes
            cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(batch)]
            yield from (batch.take(slice(*bounds)) for bounds in pairwise(cuts))

    def _filled(self, fd: int, batch: MessageBatch, needs: Needs) -> MessageBatch:
        """`batch` without its partial messages that nobody wants, and with any that need more."""
        is_partial = np.isin(batch.position, list(self._partial))
        offsets = {at: self._partial.pop(at) for at in batch.position[is_partial].tolist()}
        partial = batch.keep(is_partial).on(needs.wanted)
        lacking = partial.keep(needs.to_fill(partial))
        for position, start, size in zip(
            lacking.position, lacking.start, lacking.size, strict=True
        ):
            if os.preadv(fd, [batch.data[start : start + size].data], offsets[position]) < size:
                raise UnreadableError("it was cut short while it was being read")
        return batch.keep(~is_partial | np.isin(batch.position, partial.position))
