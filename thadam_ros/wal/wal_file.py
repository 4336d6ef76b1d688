"""One file of the WAL: plain MCAP, with one checksummed chunk for each drain.

A file carries the schemas that it uses, and a sealed one has a summary. It has no indexes, so
MCAP tools read it front to back.
"""

from __future__ import annotations

import os
import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from mcap import records
from mcap.data_stream import RecordBuilder

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.mcap_reader import McapScan
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import UsageError
from thadam_ros.system import disk
from thadam_ros.version import FORMAT_VERSION, VERSION

MAX_CHANNELS = 2**16 - 1
_GAP = mcap.RECORD.pack(mcap.GAP, 0)
_FOREVER = "{sec: 9223372036, nsec: 854775807}"
LATCHED_QOS = (
    "- {history: 1, depth: 1, reliability: 1, durability: 1, liveliness: 1, "
    f"deadline: {_FOREVER}, lifespan: {_FOREVER}, liveliness_lease_duration: {_FOREVER}, "
    "avoid_ros_namespace_conventions: false}"
)


@dataclass(eq=False)
class Stream:
    """A channel as a source writes to it. It hashes by identity, which is quick."""

    channel: Channel
    latched: bool = False


Entry = tuple[int, int, int, bytes, Stream, bool]
"""Log time, publish time, sequence number, payload, stream, and whether a gap came before."""


KnownStreams = dict[tuple[Channel, bool], Stream]
"""So that files read one after another share a stream for each channel."""


def size_of(entries: Sequence[Entry]) -> int:
    return sum(map(len, map(itemgetter(3), entries))) + mcap.MESSAGE_HEAD.size * len(entries)


def _encode(*parts: records.McapRecord) -> bytes:
    builder: Any = RecordBuilder()
    for part in parts:
        part.write(builder)
    return bytes(builder.end())


_HEADER = mcap.MAGIC + _encode(
    records.Header(profile="ros2", library=f"thadam_ros {VERSION} wal/{FORMAT_VERSION}")
)


class WalFileWriter:
    """Appends to a new file. If an append fails, only `seal` may follow."""

    def __init__(self, path: Path) -> None:
        self.size = self.chunks = 0
        self.ids: dict[Stream, int] = {}
        self._counts: Counter[Stream] = Counter()
        self._times: tuple[int, ...] = ()
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)

    def append(self, entries: Sequence[Entry]) -> None:
        counts = Counter(map(itemgetter(4), entries))
        fresh = dict(
            zip(
                (s for s in counts if s not in self.ids),
                range(len(self.ids) + 1, 2**16),
                strict=False,
            )
        )
        ids, pack = self.ids | fresh if fresh else self.ids, mcap.MESSAGE_HEAD.pack
        parts = [_definitions(fresh.items())] if fresh else []
        for log_time, sent, sequence, payload, stream, gap in entries:
            if gap:
                parts.append(_GAP)
            length, number = len(payload) + 22, sequence & 0xFFFFFFFF
            parts += pack(mcap.MESSAGE, length, ids[stream], number, log_time, sent), payload
        body, times = b"".join(parts), list(map(itemgetter(0), entries))
        first, last = min(times), max(times)
        head = mcap.CHUNK_HEAD.pack(
            mcap.CHUNK, len(body) + 40, first, last, len(body), zlib.crc32(body), 0
        )
        data = b"".join((b"" if self.size else _HEADER, head, struct.pack("<Q", len(body)), body))
        disk.write_all(self._fd, data)
        self.size, self.chunks, self.ids = self.size + len(data), self.chunks + 1, ids
        self._counts.update(counts)
        self._times = min((first, *self._times)), max((last, *self._times))

    def seal(self) -> None:
        """Cut off anything half written and add the summary. Unsealed, the file is still read."""
        try:
            os.ftruncate(self._fd, self.size)
            if self.chunks:
                counts = {self.ids[stream]: count for stream, count in self._counts.items()}
                tail = _tail(self.size, self.ids.items(), counts, self.chunks, self._times)
                disk.write_all(self._fd, tail)
        finally:
            os.close(self._fd)


def write_whole(path: Path, entries: Sequence[Entry]) -> int:
    """Write a sealed file of one frame, and return its size."""
    writer = WalFileWriter(path)
    try:
        writer.append(entries)
    finally:
        writer.seal()
    return path.stat().st_size


def _definitions(streams: Iterable[tuple[Stream, int]]) -> bytes:
    schemas, channels = [], []
    for stream, id in streams:
        channel = stream.channel
        metadata = {mcap.ORIGIN_KEY: channel.origin} if channel.origin else {}
        metadata[mcap.QOS_KEY] = LATCHED_QOS if stream.latched else ""
        if channel.type_name:
            schemas.append(
                records.Schema(
                    id=id,
                    name=channel.type_name,
                    encoding=channel.schema_encoding,
                    data=channel.schema,
                )
            )
        channels.append(
            records.Channel(
                id=id,
                schema_id=id if channel.type_name else 0,
                topic=channel.topic,
                message_encoding=channel.encoding,
                metadata=metadata,
            )
        )
    return _encode(*schemas, *channels)


def _tail(
    offset: int,
    streams: Iterable[tuple[Stream, int]],
    counts: dict[int, int],
    chunks: int,
    times: Sequence[int],
) -> bytes:
    streams = list(streams)
    data_end = _encode(records.DataEnd(data_section_crc=0))
    statistics = records.Statistics(
        message_count=sum(counts.values()),
        schema_count=sum(bool(stream.channel.type_name) for stream, _ in streams),
        channel_count=len(streams),
        attachment_count=0,
        metadata_count=0,
        chunk_count=chunks,
        message_start_time=min(times, default=0),
        message_end_time=max(times, default=0),
        channel_message_counts=counts,
    )
    footer = struct.pack("<BQQQ", mcap.FOOTER, 20, offset + len(data_end), 0)
    summary = _definitions(streams) + _encode(statistics) + footer
    return data_end + summary + struct.pack("<I", zlib.crc32(summary)) + mcap.MAGIC


def check_version(path: Path) -> None:
    with path.open("rb") as stream:
        match = re.search(rb"thadam_ros \S+ wal/(\d{1,9})", stream.read(256))
    if match and int(match[1]) > FORMAT_VERSION:
        raise UsageError(
            f"{path} has WAL format {int(match[1])}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade thadam_ros, or use another data folder"
        )


def sound_extent(path: Path) -> tuple[int, int, bool]:
    """The bytes and the frames up to the end of the last whole chunk, and whether it is sealed."""
    with path.open("rb") as stream:
        fd, size = stream.fileno(), os.fstat(stream.fileno()).st_size
        if summary := mcap.read_summary(fd, size, mcap.ChannelTable()):
            return size, summary.chunks, True
        offset = len(mcap.MAGIC) + mcap.RECORD.size + int.from_bytes(os.pread(fd, 4, 9), "little")
        frames, sound = 0, (0, 0)
        while (chunk := mcap.ChunkHead.read(fd, offset)) and chunk.end <= size:
            offset, frames = chunk.end, frames + 1
            if zlib.crc32(os.pread(fd, chunk.end - chunk.start, chunk.start)) == chunk.crc:
                sound = offset, frames
    return *sound, False


def _streams(table: mcap.ChannelTable) -> dict[int, Stream]:
    return {
        id: Stream(table.channels[table.index[id]], latched=bool(qos))
        for id, qos in table.offered_qos.items()
    }


def read_entries(path: Path, known: KnownStreams) -> list[Entry]:
    """What was appended to a small file, without any torn chunk at its end."""
    size, frames, _ = sound_extent(path)
    if not frames:
        return []
    scan, entries = McapScan(path, lambda _: None), list[Entry]()
    for batch in scan.batches(limit=size):
        streams = {
            int(scan.table.index[id]): known.setdefault((stream.channel, stream.latched), stream)
            for id, stream in _streams(scan.table).items()
        }
        entries += zip(
            batch.log_time.tolist(),
            batch.publish_time.tolist(),
            batch.sequence.tolist(),
            map(batch.payload, range(len(batch))),
            map(streams.__getitem__, batch.channel.tolist()),
            batch.after_gap.tolist(),
            strict=True,
        )
    return entries


def repair(path: Path, size: int, frames: int) -> None:
    """Cut a crashed file back to `size` and seal it."""
    scan, counts, times = McapScan(path, lambda _: None), Counter[int](), []
    for batch in filter(len, scan.batches(limit=size)):
        counts.update(batch.counts())
        times += [int(batch.log_time.min()), int(batch.log_time.max())]
    streams = [(stream, id) for id, stream in _streams(scan.table).items()]
    by_id = {id: counts[int(scan.table.index[id])] for _, id in streams}
    fd = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.ftruncate(fd, size)
        disk.write_all(fd, _tail(size, streams, by_id, frames, times))
    finally:
        os.close(fd)
