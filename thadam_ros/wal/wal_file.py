"""Writing one file of the WAL: plain MCAP, with one checksummed chunk for each frame.

A file carries the schemas that it uses, and a sealed one has a summary. It has no indexes, so
MCAP tools read it front to back. So that a damaged frame costs only itself, each frame has its
number, and a stream is defined again in its 2nd, 4th, 8th frame and so on.
"""

from __future__ import annotations

import os
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from operator import add, and_
from pathlib import Path
from typing import Any

from mcap import records
from mcap.data_stream import RecordBuilder
from zlib_ng.zlib_ng import crc32

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.system import disk
from thadam_ros.version import VERSION, WAL_FORMAT
from thadam_ros.wal.received import Received, Stream

MAX_CHANNELS = 2**16 - 1
_GAP = mcap.RECORD.pack(mcap.GAP, 0)
NUMBER_RECORD = struct.Struct("<BQI")
_MESSAGE_FIELDS_BYTES = mcap.MESSAGE_HEAD.size - mcap.RECORD.size
_CHUNK_FIELDS_BYTES = 40
_FOOTER_FIELDS_BYTES = 20
_BULKY_BYTES = 2**16
"""Messages that are larger on average are written one by one, which saves copying them."""
_FOREVER = "{sec: 9223372036, nsec: 854775807}"
LATCHED_QOS = (
    "- {history: 1, depth: 1, reliability: 1, durability: 1, liveliness: 1, "
    f"deadline: {_FOREVER}, lifespan: {_FOREVER}, liveliness_lease_duration: {_FOREVER}, "
    "avoid_ros_namespace_conventions: false}"
)


def _encode(*parts: records.McapRecord) -> bytes:
    builder: Any = RecordBuilder()
    for part in parts:
        part.write(builder)
    return bytes(builder.end())


_HEADER = mcap.MAGIC + _encode(
    records.Header(profile="ros2", library=f"thadam_ros {VERSION} wal/{WAL_FORMAT}")
)


@dataclass
class FileSummary:
    """What a file holds, as its closing records will say."""

    channel_ids: dict[Stream, int] = field(default_factory=dict)
    counts: Counter[Stream] = field(default_factory=Counter)
    frames: int = 0
    time_range: tuple[int, ...] = ()

    def add_times(self, first: int, last: int) -> None:
        """Widen the range of log times."""
        self.time_range = (min((first, *self.time_range)), max((last, *self.time_range)))

    def encode(self, offset: int) -> bytes:
        """The records that seal a file whose data ends at `offset`."""
        data_end = _encode(records.DataEnd(data_section_crc=0))
        statistics = records.Statistics(
            message_count=self.counts.total(),
            schema_count=sum(bool(stream.channel.type_name) for stream in self.channel_ids),
            channel_count=len(self.channel_ids),
            attachment_count=0,
            metadata_count=0,
            chunk_count=self.frames,
            message_start_time=min(self.time_range, default=0),
            message_end_time=max(self.time_range, default=0),
            channel_message_counts={
                id: self.counts[stream] for stream, id in self.channel_ids.items()
            },
        )
        footer = struct.pack("<BQQQ", mcap.FOOTER, _FOOTER_FIELDS_BYTES, offset + len(data_end), 0)
        summary = _definitions(self.channel_ids) + _encode(statistics) + footer
        return data_end + summary + struct.pack("<I", crc32(summary)) + mcap.MAGIC


class WalFileWriter:
    """Appends frames to a new file. If an append fails, only `seal` may follow."""

    def __init__(self, path: Path) -> None:
        self.size = 0
        self.summary = FileSummary()
        self._frames_of = Counter[Stream]()
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)

    def append(self, messages: Received) -> None:
        """Write the messages as one frame."""
        counts = messages.counts
        known = self.summary.channel_ids
        unknown = [stream for stream in counts if stream not in known]
        added = {stream: id for id, stream in enumerate(unknown, len(known) + 1)}
        ids = known | added if added else known

        first = min(messages.log_time)
        last = max(messages.log_time)
        self._frames_of.update(counts.keys())
        due = {stream: ids[stream] for stream in counts if self._frames_of[stream].bit_count() == 1}
        number_size = NUMBER_RECORD.size - mcap.RECORD.size
        number = NUMBER_RECORD.pack(mcap.FRAME_NUMBER, number_size, self.summary.frames)
        body = [number, _definitions(due), *_message_records(messages, ids)]
        is_bulky = messages.size > _BULKY_BYTES * len(messages)
        body = body if is_bulky else [b"".join(body)]
        parts = [b"" if self.size else _HEADER, _chunk_head(body, first, last), *body]
        for part in parts if is_bulky else [b"".join(parts)]:
            disk.write_all(self._fd, part)

        self.size += sum(map(len, parts))
        self.summary.frames += 1
        self.summary.channel_ids = ids
        self.summary.counts.update(counts)
        self.summary.add_times(first, last)

    def seal(self) -> None:
        """Cut off anything half written and add the summary. Unsealed, the file is still read."""
        try:
            os.ftruncate(self._fd, self.size)
            if self.summary.frames:
                disk.write_all(self._fd, self.summary.encode(self.size))
        finally:
            os.close(self._fd)


def write_whole(path: Path, messages: Received) -> int:
    """Write a sealed file of one frame, and return its size."""
    writer = WalFileWriter(path)
    try:
        writer.append(messages)
    finally:
        writer.seal()
    return path.stat().st_size


def _message_records(messages: Received, ids: Mapping[Stream, int]) -> list[bytes]:
    """The head of each message's record, and then its payload."""
    heads = map(
        mcap.MESSAGE_HEAD.pack,
        repeat(mcap.MESSAGE),
        map(add, map(len, messages.payload), repeat(_MESSAGE_FIELDS_BYTES)),
        map(ids.__getitem__, messages.stream),
        map(and_, messages.sequence, repeat(0xFFFFFFFF)),
        messages.log_time,
        messages.publish_time,
    )
    parts = [b""] * (2 * len(messages))
    parts[::2] = heads
    parts[1::2] = messages.payload
    for row in compress(range(len(messages)), messages.after_gap):
        parts[2 * row] = _GAP + parts[2 * row]
    return parts


def _chunk_head(body: Sequence[bytes], first: int, last: int) -> bytes:
    size = sum(map(len, body))
    crc = 0
    for part in body:
        crc = crc32(part, crc)
    head = mcap.CHUNK_HEAD.pack(mcap.CHUNK, size + _CHUNK_FIELDS_BYTES, first, last, size, crc, 0)
    return head + struct.pack("<Q", size)


def _definitions(channel_ids: Mapping[Stream, int]) -> bytes:
    if not channel_ids:
        return b""
    schemas = []
    channels = []
    for stream, id in channel_ids.items():
        channel = stream.channel
        metadata = {mcap.ORIGIN_KEY: channel.origin} if channel.origin else {}
        metadata[mcap.QOS_KEY] = LATCHED_QOS if stream.latched else ""
        if channel.is_mismatched:
            metadata[mcap.MISMATCH_KEY] = "true"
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
