"""The MCAP records that the reader needs, parsed without trusting any length in them."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from thadam_ros.bags.split import offers_latching, ros1_channel
from thadam_ros.model.batch import Channel

MAGIC = b"\x89MCAP0\r\n"

# Opcodes.
FOOTER = 0x02
SCHEMA = 0x03
CHANNEL = 0x04
MESSAGE = 0x05
CHUNK = 0x06
MESSAGE_INDEX = 0x07
CHUNK_INDEX = 0x08
STATISTICS = 0x0B
DATA_END = 0x0F
GAP = 0x80
"""A private record of the WAL: messages were lost upstream just before the next one."""
FRAME_NUMBER = 0x81
"""A private record of the WAL, first in its chunk: how many frames the file has before this."""

# Keys of a channel's metadata.
QOS_KEY = "offered_qos_profiles"
ORIGIN_KEY = "thadam.source"
MISMATCH_KEY = "thadam.definition_mismatch"

RECORD = struct.Struct("<BQ")
"""The opcode and the length that every record begins with."""
MESSAGE_HEAD = struct.Struct("<BQHIQQ")
MIN_MESSAGE_LENGTH = MESSAGE_HEAD.size - RECORD.size
"""The length of a Message record whose payload is empty."""
MESSAGE_FIELDS = np.dtype(
    [
        ("opcode", "u1"),
        ("length", "<u8"),
        ("channel", "<u2"),
        ("sequence", "<u4"),
        ("log_time", "<i8"),
        ("publish_time", "<i8"),
    ]
)
CHUNK_HEAD = struct.Struct("<BQQQQII")
MAX_SUMMARY_BYTES = 256 * 2**20
MAX_DEFINITION_RECORD = 16 * 2**20
_MAX_COMPRESSION_NAME = 32
_MAX_CHUNK_SLACK = 64
"""How many bytes a Chunk record may have after its compressed bytes."""
_TAIL = struct.Struct("<BQQQI8s")
"""The Footer record and the closing magic."""
_AFTER_CHECKED_BYTES = 4 + len(MAGIC)
"""The summary's checksum covers everything up to itself and the closing magic."""
_STATISTICS = struct.Struct("<QHIIIIQQI")


class MalformedError(ValueError):
    """A record contradicts itself."""


class ChunkHead(NamedTuple):
    """The fields of a Chunk record that come before its content.

    `size` and `crc` are of the content when inflated. `start` and `end` are the file offsets of
    the compressed bytes.
    """

    size: int
    crc: int
    compression: str
    start: int
    end: int
    first_time: int
    last_time: int

    @classmethod
    def read(cls, fd: int, offset: int) -> ChunkHead | None:
        """The chunk that begins at `offset`, or None if what is there is not one."""
        # The fixed fields are followed by the compression's name and an 8-byte stored size.
        head = os.pread(fd, CHUNK_HEAD.size + _MAX_COMPRESSION_NAME + 8, offset)
        if len(head) < CHUNK_HEAD.size:
            return None
        opcode, length, first_time, last_time, size, crc, name_size = CHUNK_HEAD.unpack_from(head)
        name_end = CHUNK_HEAD.size + name_size
        head_size = name_end + 8
        if opcode != CHUNK or head_size > len(head):
            return None
        stored_size = int.from_bytes(head[name_end:head_size], "little")
        slack = RECORD.size + length - head_size - stored_size
        if not 0 <= slack <= _MAX_CHUNK_SLACK:
            return None
        compression = _text(head[CHUNK_HEAD.size : name_end])
        start = offset + head_size
        return cls(size, crc, compression, start, start + stored_size, first_time, last_time)


class ChannelTable:
    """A file's schemas and channels. `index[id]` is a place in `channels`, or -1."""

    def __init__(self) -> None:
        self.channels: list[Channel] = []
        self.index = np.full(2**16, -1, np.int32)
        self._schemas: dict[int, tuple[str, str, bytes]] = {}

    def define(self, opcode: int, body: bytes) -> None:
        """Take in a Schema or Channel record."""
        if opcode == SCHEMA:
            self._define_schema(body)
        else:
            self._define_channel(body)

    def _define_schema(self, body: bytes) -> None:
        schema_id = _u16(body, 0)
        name, encoding, data = _prefixed(body, at=2, count=3)
        self._schemas[schema_id] = (_text(name), _text(encoding), data)

    def _define_channel(self, body: bytes) -> None:
        channel_id = _u16(body, 0)
        schema_id = _u16(body, 2)
        topic, encoding, raw_metadata = _prefixed(body, at=4, count=3)
        if schema_id and schema_id not in self._schemas:
            raise MalformedError(f"the schema of {_text(topic)} is missing")
        type_name, schema_encoding, schema = self._schemas.get(schema_id, ("", "", b""))
        metadata = _text_map(raw_metadata)
        channel = Channel(
            _text(topic),
            type_name,
            _text(encoding),
            schema_encoding,
            schema,
            origin=metadata.get(ORIGIN_KEY, ""),
            is_mismatched=MISMATCH_KEY in metadata,
            is_latched=offers_latching(metadata.get(QOS_KEY, "")),
            type_hash=metadata.get("topic_type_hash", ""),
        )
        if channel.schema_encoding == "ros1msg":
            channel = self._as_one_publisher(ros1_channel(channel, metadata))
        known = int(self.index[channel_id])
        if known >= 0 and channel.is_latched and self.channels[known] == channel:
            self.channels[known] = channel  # A latching publisher may have joined since.
        if known < 0 or self.channels[known] != channel:
            self.index[channel_id] = len(self.channels)
            self.channels = [*self.channels, channel]
            if known >= 0:
                raise MalformedError(f"the channel of {channel.topic} is defined in two ways")

    def _as_one_publisher(self, new: Channel) -> Channel:
        """ROS 1 has a channel for each publisher. Their topic is latched only if they all are."""
        if all(own.is_latched == new.is_latched for own in self.channels if own == new):
            return new
        volatile = replace(new, is_latched=False)
        self.channels = [volatile if own == new else own for own in self.channels]
        return volatile


@dataclass
class Summary:
    """The Statistics record, and each Chunk Index record unparsed. `counts` is by channel id."""

    messages: int
    chunks: int
    start: int
    end: int
    counts: dict[int, int] = field(default_factory=dict)
    chunk_indexes: list[bytes] = field(default_factory=list)


def read_summary(fd: int, size: int, table: ChannelTable) -> Summary | None:
    """Load the summary's channels into `table`. None unless it is valid and accounts for all."""
    section = _summary_section(fd, size)
    if section is None:
        return None
    summary = None
    chunk_indexes = []
    try:
        # In order of opcode, so that schemas come before the channels that name them.
        for opcode, body in sorted(_summary_records(section), key=lambda record: record[0]):
            if opcode == STATISTICS:
                summary = _parse_statistics(body)
            elif opcode == CHUNK_INDEX:
                chunk_indexes.append(body)
            else:
                table.define(opcode, body)
    except (MalformedError, struct.error):
        return None
    if summary is None or sum(summary.counts.values()) != summary.messages:
        return None
    used_ids = [channel_id for channel_id, count in summary.counts.items() if count]
    if any(table.index[channel_id] < 0 for channel_id in used_ids):
        return None
    summary.chunk_indexes = chunk_indexes
    return summary


def _summary_section(fd: int, size: int) -> bytes | None:
    """The bytes that the footer points to, unless they are absent, too many or damaged."""
    if size < len(MAGIC) + _TAIL.size:
        return None
    footer = size - _TAIL.size
    opcode, _, start, _, crc, magic = _TAIL.unpack(os.pread(fd, _TAIL.size, footer))
    if opcode != FOOTER or magic != MAGIC or not 0 < start < footer:
        return None
    if size - start > MAX_SUMMARY_BYTES:
        return None
    section = os.pread(fd, size - start - _AFTER_CHECKED_BYTES, start)
    if crc and crc32(section) != crc:
        return None
    return section


def _parse_statistics(body: bytes) -> Summary:
    messages, _, _, _, _, chunks, first, last, length = _STATISTICS.unpack_from(body)
    pairs = struct.iter_unpack("<HQ", body[_STATISTICS.size : _STATISTICS.size + length])
    return Summary(messages, chunks, first, last, dict(pairs))


def _summary_records(section: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + RECORD.size <= len(section):
        opcode, length = RECORD.unpack_from(section, at)
        at += RECORD.size + length
        if opcode in (SCHEMA, CHANNEL, CHUNK_INDEX, STATISTICS):
            yield opcode, section[at - length : at]


def _prefixed(body: bytes, at: int, count: int | None) -> list[bytes]:
    """`count` length-prefixed values, or all of them."""
    values: list[bytes] = []
    while len(values) != count and (count or at < len(body)):
        end = at + 4 + int.from_bytes(body[at : at + 4], "little")
        if end > len(body):
            raise MalformedError("a schema or channel record is shorter than it claims")
        values.append(body[at + 4 : end])
        at = end
    return values


def _text_map(raw: bytes) -> dict[str, str]:
    """A map stored as length-prefixed keys and values in turn."""
    words = [_text(word) for word in _prefixed(raw, at=0, count=None)]
    return dict(zip(words[::2], words[1::2], strict=False))


def _u16(body: bytes, at: int) -> int:
    return int.from_bytes(body[at : at + 2], "little")


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")
