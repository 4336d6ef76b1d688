"""Reading a ROS 1 bag. Each chunk is a frame, and they are read in the order of the file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from thadam_ros.bags import ros1_format as ros1
from thadam_ros.bags.compression import Inflater
from thadam_ros.bags.frames import (
    FrameBatches,
    Skip,
    about_chunk,
    positions_in,
    read_around,
    unread_bytes,
)
from thadam_ros.bags.ros1_chunks import Chunk, Index
from thadam_ros.bags.ros1_format import MalformedError, Messages, Record
from thadam_ros.bags.ros1_index import ListedChunk, Listing, listing_of
from thadam_ros.bags.split import SKIPPED_FROM, BagContents, Needs, Part, Report
from thadam_ros.model.arrays import Array
from thadam_ros.model.batch import MAX_MESSAGE_BYTES, RECORD_BITS, Channel, MessageBatch

_TIME_BYTES = 32
"""What a message whose time alone is read counts for in a batch."""


class Ros1Split:
    """A `.bag` file as one split of a bag. Making one raises UnreadableError."""

    def __init__(self, path: Path, report: Report) -> None:
        self._path = path
        self._report = report
        self._listing = listing_of(path)
        self.progress = 0.0
        for problem in self._listing.problems:
            report(problem)

    def distro(self) -> str | None:
        return None

    def read_contents(self) -> BagContents:
        listing = self._listing
        contents = BagContents(advertised=set(listing.channels))
        if chunks := [own for own in listing.chunks if own.counts["messages"].any()]:
            counts = np.concatenate([own.counts for own in chunks])
            totals = np.bincount(listing.places(counts["connection"]) + 1, counts["messages"])[1:]
            found = Counter(dict(zip(listing.channels, map(int, totals), strict=False)))
            start = min(own.first_time for own in chunks)
            contents.add(BagContents(found, start, max(own.last_time for own in chunks)))
        return contents

    def position_at(self, share: float) -> int:
        return (round(share * len(self._listing.chunks)) << RECORD_BITS) - 1

    def batches(
        self, after: int, needs: Needs, batch_bytes: int, until: int
    ) -> Iterator[MessageBatch]:
        chunks = self._listing.chunks
        with self._path.open("rb", buffering=0) as stream:
            scan = _Scan(stream.fileno(), self._listing, needs, batch_bytes, self._report)
            last = min(until >> RECORD_BITS, len(chunks) - 1)
            for frame in range(after + 1 >> RECORD_BITS, last + 1):
                scan.read(frame, chunks[frame])
                self.progress = (frame + 1) / len(chunks)
                yield from scan.take(stream.fileno(), after, needs)
            scan.flush()
            yield from scan.take(stream.fileno(), after, needs)


class _Scan(FrameBatches[Messages]):
    """One pass over a file, which reads as little of each chunk as will do."""

    def __init__(
        self, fd: int, listing: Listing, needs: Needs, batch_bytes: int, report: Report
    ) -> None:
        super().__init__(batch_bytes)
        self._fd = fd
        self._listing = listing
        self._needs = needs
        self._report = report
        self._inflater = Inflater()

    def read(self, frame: int, listed: ListedChunk) -> None:
        """Add a chunk, unless it is known not to be needed."""
        needs = self._needs
        places = self._listing.places(listed.counts["connection"]).tolist()
        channels = [self._listing.channels[place] for place in places if place >= 0]
        is_known = len(channels) == len(places) > 0
        is_in_time = listed.last_time >= needs.start and listed.first_time <= needs.end
        if is_known and not (is_in_time and any(map(needs.wanted, channels))):
            return
        try:
            chunk = Chunk(self._fd, listed.offset)
        except MalformedError:
            self._report(about_chunk(listed.offset, "is damaged, so its messages are lost"))
            return
        index = chunk.index()
        count = int(listed.counts["messages"].sum())
        if is_known and len(index.offset) == count > 0:
            if self._add_times(frame, listed, index, channels):
                return
            if chunk.is_plain and not chunk.is_cut_short and self._add_partly(frame, chunk, index):
                return
        messages, size, problem = chunk.load(index, self._inflater, self.reserve, _known)
        if len(messages.start):
            self.keep(frame, messages, size)
        if problem or len(messages.start) < count:
            fewer = f"has only {len(messages.start):,} of its {count:,} messages"
            self._report(problem or about_chunk(listed.offset, fewer))

    def _add_times(
        self, frame: int, listed: ListedChunk, index: Index, channels: list[Channel]
    ) -> bool:
        """Add a chunk's messages from its index alone, if their times are all that is needed."""
        if any(self._needs.part(own) is not Part.TIME for own in channels):
            return False
        # An index has no checksum, so the two that list a chunk must agree on its times.
        if (index.log_time.min(), index.log_time.max()) != (listed.first_time, listed.last_time):
            return False
        zeros = np.zeros_like(index.offset)
        room = self.reserve(len(zeros) * _TIME_BYTES)
        self.keep(frame, Messages(index.connection, index.log_time, zeros, zeros), len(room))
        return True

    def _add_partly(self, frame: int, chunk: Chunk, index: Index) -> bool:
        """Add a chunk that is not compressed with its large messages partial, if it has any."""
        skips = list(self._skips(chunk, index)) if chunk.size <= MAX_MESSAGE_BYTES else []
        if not skips:
            return False
        room = self.reserve(chunk.size, unread_bytes(skips))
        if not read_around(self._fd, chunk.start, skips, room):
            return False
        messages, is_whole = ros1.find_messages(room, index.offset, _known)
        if not (
            is_whole and np.array_equal(messages.start - ros1.MESSAGE_HEAD_BYTES, index.offset)
        ):
            return False
        self.keep(frame, messages, chunk.size, unread_bytes(skips))
        self.note_partial(frame, messages.start, skips, chunk.start)
        return True

    def _skips(self, chunk: Chunk, index: Index) -> Iterator[Skip]:
        ends = np.append(index.offset[1:], chunk.size)
        for row in np.flatnonzero((ends - index.offset >= SKIPPED_FROM) & (ends <= chunk.size)):
            with suppress(MalformedError):
                record = Record.at(ros1.reader_of(self._fd), chunk.start + int(index.offset[row]))
                place = int(self._listing.places(np.array([record.number(b"conn")]))[0])
                payload = record.start - chunk.start
                end = record.end - chunk.start
                if record.op == ros1.MESSAGE and place >= 0 and end <= ends[row]:
                    part = self._needs.part(self._listing.channels[place])
                    yield from filter(None, [Skip.of(part, payload, end)])

    def _batch(self, data: Array, unread_bytes: int) -> MessageBatch:
        frames, bases, found = zip(*self._frames, strict=True)
        counts = np.array([len(own.start) for own in found])
        connections, log_times, starts, sizes = map(np.concatenate, zip(*found, strict=True))
        batch = MessageBatch(
            data=data,
            channels=self._listing.channels,
            channel=self._listing.places(connections),
            start=starts + np.repeat(bases, counts),
            size=sizes,
            log_time=log_times,
            publish_time=np.zeros(len(sizes), np.int64),
            sequence=np.zeros(len(sizes), np.int64),
            position=positions_in(frames, counts),
            after_gap=np.zeros(len(sizes), bool),
            unread_bytes=unread_bytes,
        )
        if batch.channel.min() < 0:
            self._report("some messages name a connection that is never defined, and are left out")
        return batch.keep(batch.channel >= 0)


def _known(record: Record, data: bytes) -> None:
    """The listing has every connection already."""
