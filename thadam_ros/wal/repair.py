"""Finding how much a WAL file holds, and mending one after a crash or a failed sync."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.split import BATCH_BYTES
from thadam_ros.model.batch import START, Channel
from thadam_ros.model.errors import UsageError
from thadam_ros.system import disk
from thadam_ros.version import WAL_FORMAT
from thadam_ros.wal.received import Received, Stream
from thadam_ros.wal.scan import FrameScan
from thadam_ros.wal.wal_file import FileSummary

_BLOCK_BYTES = 2**20

KnownStreams = dict[tuple[Channel, bool], Stream]
"""So that files read one after another share a stream for each channel."""


class Extent(NamedTuple):
    """The part of a file that ends with its last frame, be that whole or damaged."""

    size: int
    frames: int
    sealed: bool = False
    is_damaged: bool = False
    times: tuple[int, ...] = ()
    """Its least and its greatest log time, if they are known."""
    may_be_latched: bool = True


def wal_format(path: Path) -> int | None:
    """The format that a file's header names, or None if it names none."""
    with path.open("rb") as stream:
        match = re.search(rb"thadam_ros \S+ wal/(\d{1,9})", stream.read(256))
    return int(match[1]) if match else None


def check_version(path: Path) -> None:
    """Refuse a file from a release with a newer WAL format."""
    version = wal_format(path)
    if version and version > WAL_FORMAT:
        raise UsageError(
            f"{path} has WAL format {version}, and this release reads up to "
            f"{WAL_FORMAT}; upgrade thadam_ros, or use another data folder"
        )


def valid_extent(path: Path) -> Extent:
    """How far a file's frames go. Those of a sealed file are not checked until they are read."""
    with path.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        table = mcap.ChannelTable()
        if summary := mcap.read_summary(stream.fileno(), size, table):
            times = (summary.start, summary.end)
            is_latched = any(channel.is_latched for channel in table.channels)
            return Extent(size, summary.chunks, True, times=times, may_be_latched=is_latched)
    return _scanned_extent(path, size)


def _scanned_extent(path: Path, size: int) -> Extent:
    scan = FrameScan(path, lambda _: None)
    for _ in scan.read(size):
        pass
    return Extent(scan.offset if scan.frames else 0, scan.frames, is_damaged=scan.is_damaged)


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
