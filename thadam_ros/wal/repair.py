"""Finding how much of a WAL file is whole, and sealing one that a crash left open."""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.mcap_reader import McapScan
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import UsageError
from thadam_ros.system import disk
from thadam_ros.version import WAL_FORMAT
from thadam_ros.wal.received import Received, Stream
from thadam_ros.wal.wal_file import FileSummary

KnownStreams = dict[tuple[Channel, bool], Stream]
"""So that files read one after another share a stream for each channel."""


class Extent(NamedTuple):
    """The part of a file that ends with its last whole frame."""

    size: int
    frames: int
    sealed: bool = False


def check_version(path: Path) -> None:
    """Refuse a file from a release with a newer WAL format."""
    with path.open("rb") as stream:
        match = re.search(rb"thadam_ros \S+ wal/(\d{1,9})", stream.read(256))
    if match and int(match[1]) > WAL_FORMAT:
        raise UsageError(
            f"{path} has WAL format {int(match[1])}, and this release reads up to "
            f"{WAL_FORMAT}; upgrade thadam_ros, or use another data folder"
        )


def valid_extent(path: Path) -> Extent:
    """How far a file's frames are whole."""
    with path.open("rb") as stream:
        fd = stream.fileno()
        size = os.fstat(fd).st_size
        if summary := mcap.read_summary(fd, size, mcap.ChannelTable()):
            return Extent(size, summary.chunks, sealed=True)
        offset = len(mcap.MAGIC) + mcap.RECORD.size + int.from_bytes(os.pread(fd, 4, 9), "little")
        frames = 0
        valid = Extent(0, 0)
        while (chunk := mcap.ChunkHead.read(fd, offset)) and chunk.end <= size:
            offset = chunk.end
            frames += 1
            if zlib.crc32(os.pread(fd, chunk.end - chunk.start, chunk.start)) == chunk.crc:
                valid = Extent(offset, frames)
    return valid


def _streams(table: mcap.ChannelTable) -> dict[int, Stream]:
    """Each channel id's stream."""
    return {
        id: Stream(table.channels[table.index[id]], latched=bool(qos))
        for id, qos in table.offered_qos.items()
    }


def read_messages(path: Path, known: KnownStreams) -> Received:
    """What was appended to a small file, without any torn frame at its end."""
    extent = valid_extent(path)
    if not extent.frames:
        return Received()
    scan = McapScan(path, lambda _: None)
    parts = []
    for batch in scan.batches(limit=extent.size):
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
    scan = McapScan(path, lambda _: None)
    summary = FileSummary(frames=frames)
    counts = Counter[int]()
    for batch in filter(len, scan.batches(limit=size)):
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
