"""Finding the frames of a WAL file around any damage, and mending one after a crash.

Unlike a bag's, a frame here must keep its number whatever happens to those before it, because
cursors and event IDs depend on it.
"""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.discovery import wal_format
from thadam_ros.bags.mcap_frames import BatchBuilder
from thadam_ros.bags.split import BATCH_BYTES, Report
from thadam_ros.model.batch import RECORD_BITS, START, Channel, MessageBatch
from thadam_ros.model.errors import UsageError
from thadam_ros.system import disk
from thadam_ros.version import WAL_FORMAT
from thadam_ros.wal.received import Received, Stream
from thadam_ros.wal.wal_file import NUMBER_RECORD, FileSummary

_CHUNK_START = re.compile(rb"\x06(?=....\0\0\0\0)", re.DOTALL)
_SEARCH_BYTES = 2**20
_CHUNK_HEAD_BYTES = mcap.CHUNK_HEAD.size + 8
_MAX_HEADER_BYTES = 100
_HEADER_START = mcap.MAGIC + b"\x01"
_DATA_END = mcap.RECORD.pack(mcap.DATA_END, 4)
_BLOCK_BYTES = 2**20

KnownStreams = dict[tuple[Channel, bool], Stream]
"""So that files read one after another share a stream for each channel."""


class Frame(NamedTuple):
    """A frame that passes its checksum. `number` counts from the start of its file."""

    number: int
    body: bytes


class FrameScan:
    """One pass over a file's frames. If the file is still growing, it can be taken further."""

    def __init__(self, path: Path, report: Report) -> None:
        self.table = mcap.ChannelTable()
        self.offset = 0
        """Where the last frame ends, or any damage after it."""
        self.frames = 0
        """How many frames have been passed, counting those that are lost."""
        self.is_damaged = False
        self._path = path
        self._report = report

    def batches(
        self, first_frame: int, after: int, limit: int, batch_bytes: int
    ) -> Iterator[MessageBatch]:
        """The messages past position `after` in the first `limit` bytes. No batch is empty."""
        builder = BatchBuilder(self.table, batch_bytes, self._report)
        for frames in _in_groups(self.read(limit), batch_bytes):
            bodies = {first_frame + number: body for number, body in frames}
            builder.add_whole(bodies, NUMBER_RECORD.size, self._define)
            while builder.ready:
                yield from filter(len, [builder.ready.pop().after(after)])

    def read(self, limit: int) -> Iterator[Frame]:
        """Each whole frame in the first `limit` bytes. One that a crash tore is no damage."""
        with self._path.open("rb", buffering=0) as stream:
            fd = stream.fileno()
            if self.offset == 0:
                mcap.read_summary(fd, limit, self.table)
                self.offset = _header_end(fd)
            while self.offset < limit:
                found = _frame_at(fd, self.offset, limit)
                if found is None and not _is_clean_end(fd, self.offset, limit):
                    found = self._pass_damage(fd, limit)
                if found is None:
                    return
                body, self.offset = found
                number = max(_number_of(body), self.frames)
                self.frames = number + 1
                yield Frame(number, body)

    def _pass_damage(self, fd: int, limit: int) -> tuple[bytes, int] | None:
        """The next whole frame and its end, if there is one. What comes before it is reported."""
        self.is_damaged = True
        start = self.offset
        end, found = _next_frame(fd, start, limit)
        lost = int(end > _MAX_HEADER_BYTES)
        if found:
            lost = max(lost, _number_of(found[0]) - self.frames)
        self.frames += lost
        self.offset = end
        cost = f"the messages of {lost} frame(s) are lost" if lost else "no message is lost"
        self._report(f"bytes {start:,} to {end:,} are damaged, and {cost}")
        return found

    def _define(self, opcode: int, body: bytes) -> None:
        try:
            self.table.define(opcode, body)
        except mcap.MalformedError as error:
            self._report(str(error))


def _in_groups(frames: Iterator[Frame], group_bytes: int) -> Iterator[list[Frame]]:
    group: list[Frame] = []
    size = 0
    for frame in frames:
        if group and size + len(frame.body) > group_bytes:
            yield group
            group = []
            size = 0
        group.append(frame)
        size += len(frame.body)
    yield group


def _header_end(fd: int) -> int:
    """Where the first frame should begin, or 0 if the file's header cannot say."""
    size = len(mcap.MAGIC) + mcap.RECORD.size
    head = os.pread(fd, size, 0)
    end = size + int.from_bytes(head[len(_HEADER_START) :], "little")
    if not head.startswith(_HEADER_START) or end > _MAX_HEADER_BYTES:
        return 0
    return end if os.pread(fd, 1, end) in (b"", b"\0", bytes([mcap.CHUNK])) else 0


def _frame_at(fd: int, offset: int, limit: int) -> tuple[bytes, int] | None:
    chunk = mcap.ChunkHead.read(fd, offset)
    if chunk is None or chunk.end > limit or not chunk.size:
        return None
    body = os.pread(fd, chunk.end - chunk.start, chunk.start)
    return (body, chunk.end) if crc32(body) == chunk.crc else None


def _number_of(body: bytes) -> int:
    """A frame's number, or 0 for one from release 0.1, which wrote none."""
    return NUMBER_RECORD.unpack_from(body)[2] if body[0] == mcap.FRAME_NUMBER else 0


def _is_clean_end(fd: int, offset: int, limit: int) -> bool:
    """Whether the rest is the closing records, an unfinished write, or room that none reached."""
    if limit - offset < _CHUNK_HEAD_BYTES or os.pread(fd, len(_DATA_END), offset) == _DATA_END:
        return True
    if chunk := mcap.ChunkHead.read(fd, offset):
        return chunk.end > limit and chunk.size == chunk.end - chunk.start
    blocks = range(offset, limit, _SEARCH_BYTES)
    return not any(os.pread(fd, _SEARCH_BYTES, block).strip(b"\0") for block in blocks)


def _next_frame(fd: int, damaged: int, limit: int) -> tuple[int, tuple[bytes, int] | None]:
    """Where the first whole frame after `damaged` begins, and that frame; or else the limit."""
    chunk = mcap.ChunkHead.read(fd, damaged)
    if chunk and (found := _frame_at(fd, chunk.end, limit)):
        return chunk.end, found
    for block in range(damaged + 1, limit, _SEARCH_BYTES):
        for match in _CHUNK_START.finditer(os.pread(fd, _SEARCH_BYTES + 8, block)):
            if found := _frame_at(fd, block + match.start(), limit):
                return block + match.start(), found
    return limit, None


def check_version(path: Path) -> None:
    """Refuse a file from a release with a newer WAL format."""
    version = wal_format(path)
    if version and version > WAL_FORMAT:
        raise UsageError(
            f"{path} has WAL format {version}, and this release reads up to "
            f"{WAL_FORMAT}; upgrade thadam_ros, or use another data folder"
        )


def valid_extent(path: Path) -> WalFile:
    """A file up to its last frame, as if it were the first. A sealed one's are not checked yet."""
    with path.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        table = mcap.ChannelTable()
        if summary := mcap.read_summary(stream.fileno(), size, table):
            times = (summary.start, summary.end)
            is_latched = any(channel.is_latched for channel in table.channels)
            return WalFile(
                path, 0, summary.chunks, size, True, times=times, may_be_latched=is_latched
            )
    return _scanned_extent(path, size)


def _scanned_extent(path: Path, size: int) -> WalFile:
    scan = FrameScan(path, lambda _: None)
    for _ in scan.read(size):
        pass
    return WalFile(
        path, 0, scan.frames, scan.offset if scan.frames else 0, is_damaged=scan.is_damaged
    )


def rewrite(path: Path, size: int) -> bool:
    """Write a file's bytes over themselves, and say whether its first `size` are still sound.

    After a failed fsync, Linux marks the pages as written though they are not. Only writing them
    again makes the next fsync mean anything, and by then they may have left the cache.
    """
    with path.open("r+b", buffering=0) as stream:
        while block := stream.read(_BLOCK_BYTES):
            stream.seek(-len(block), os.SEEK_CUR)
            disk.write_all(stream.fileno(), block)
    extent = _scanned_extent(path, size)
    return not extent.is_damaged and extent.size == size


def _streams(table: mcap.ChannelTable) -> dict[int, Stream]:
    """Each channel id's stream."""
    channels = {id: table.channels[table.index[id]] for id in np.flatnonzero(table.index >= 0)}
    return {int(id): Stream(channel, channel.is_latched) for id, channel in channels.items()}


def read_messages(path: Path, known: KnownStreams) -> Received:
    """What was appended to a small file, without any torn frame at its end."""
    extent = valid_extent(path)
    if not extent.frames:
        return Received()
    scan = FrameScan(path, lambda _: None)
    parts = []
    for batch in scan.batches(0, START, extent.size, BATCH_BYTES):
        streams = {
            int(scan.table.index[id]): known.setdefault((stream.channel, stream.latched), stream)
            for id, stream in _streams(scan.table).items()
        }
        part = Received(
            stream=[streams[index] for index in batch.channel.tolist()],
            payload=[batch.payload(row) for row in range(len(batch))],
            log_time=batch.log_time.tolist(),
            publish_time=batch.publish_time.tolist(),
            sequence=batch.sequence.tolist(),
            after_gap=batch.after_gap.tolist(),
        )
        parts.append(part)
    return Received.concat(parts)


def seal_crashed(path: Path, size: int, frames: int) -> None:
    """Cut a crashed file back to `size` and seal it."""
    scan = FrameScan(path, lambda _: None)
    summary = FileSummary(frames=frames)
    counts = Counter[int]()
    for batch in scan.batches(0, START, size, BATCH_BYTES):
        counts.update(batch.counts())
        summary.add_times(int(batch.log_time.min()), int(batch.log_time.max()))
    for id, stream in _streams(scan.table).items():
        summary.channel_ids[stream] = id
        summary.counts[stream] = counts[int(scan.table.index[id])]
    fd = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.ftruncate(fd, size)
        disk.write_all(fd, summary.encode(size))
    finally:
        os.close(fd)


@dataclass(frozen=True)
class WalFile:
    """One file of the WAL as it was at some moment. `size` and `frames` cover whole frames."""

    path: Path
    first_frame: int
    frames: int = 0
    size: int = 0
    sealed: bool = False
    is_damaged: bool = False
    times: tuple[int, ...] = ()
    """Its least and its greatest log time, if they are known."""
    may_be_latched: bool = True
    closed_at: float = field(default_factory=time.monotonic)

    @property
    def end(self) -> int:
        """The cursor after its last message."""
        return ((self.first_frame + self.frames) << RECORD_BITS) - 1

    def may_overlap(self, start: int, end: int) -> bool:
        """Whether it may have messages in this span of log time."""
        return not self.times or (self.times[0] <= end and self.times[1] >= start)
