"""The MCAP records that the reader needs, parsed without trusting any length in them."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from thadam_ros.model.batch import Channel

MAGIC = b"\x89MCAP0\r\n"
FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, MESSAGE_INDEX = range(2, 8)
STATISTICS, DATA_END = 0x0B, 0x0F
GAP = 0x80
"""A private record of the WAL: messages were lost upstream just before the next one."""
QOS_KEY = "offered_qos_profiles"
ORIGIN_KEY = "thadam.source"

RECORD = struct.Struct("<BQ")
MESSAGE_HEAD = struct.Struct("<BQHIQQ")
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
_TAIL = struct.Struct("<BQQQI8s")
_STATISTICS = struct.Struct("<QHIIIIQQI")


class MalformedError(ValueError):
    """A record contradicts itself."""


@dataclass(frozen=True)
class ChunkHead:
    """`start` and `end` are the file offsets of the compressed bytes."""

    size: int
    crc: int
    compression: str
    start: int
    end: int

    @classmethod
    def read(cls, fd: int, offset: int) -> ChunkHead | None:
        """The chunk that begins at `offset`, or None if what is there is not one."""
        head = os.pread(fd, CHUNK_HEAD.size + 40, offset)
        if len(head) < CHUNK_HEAD.size:
            return None
        opcode, length, _, _, size, crc, name_size = CHUNK_HEAD.unpack_from(head)
        body = CHUNK_HEAD.size + name_size + 8
        if opcode != CHUNK or body > len(head):
            return None
        stored = int.from_bytes(head[body - 8 : body], "little")
        if not 0 <= RECORD.size + length - body - stored <= 64:
            return None
        name = head[CHUNK_HEAD.size : body - 8].decode(errors="replace")
        return cls(size, crc, name, offset + body, offset + body + stored)


class ChannelTable:
    """A file's schemas and channels. `index[id]` is a place in `channels`, or -1."""

    def __init__(self) -> None:
        self.channels: list[Channel] = []
        self.index = np.full(2**16, -1, np.int32)
        self.offered_qos: dict[int, str] = {}
        self._schemas: dict[int, tuple[str, str, bytes]] = {}

    def define(self, opcode: int, body: bytes) -> None:
        """Take in a Schema or Channel record."""
        if opcode == SCHEMA:
            name, encoding, data = _prefixed(body, 2, 3)
            self._schemas[_u16(body, 0)] = _text(name), _text(encoding), data
            return
        topic, encoding, metadata = _prefixed(body, 4, 3)
        schema_id = _u16(body, 2)
        if schema_id and schema_id not in self._schemas:
            raise MalformedError(f"the schema of {_text(topic)} is missing")
        type_name, schema_encoding, schema = self._schemas.get(schema_id, ("", "", b""))
        words = [_text(word) for word in _prefixed(metadata, 0, None)]
        facts = dict(zip(words[::2], words[1::2], strict=False))
        self.offered_qos[_u16(body, 0)], origin = facts.get(QOS_KEY, ""), facts.get(ORIGIN_KEY, "")
        channel = Channel(_text(topic), type_name, _text(encoding), schema_encoding, schema, origin)
        known = int(self.index[_u16(body, 0)])
        if known < 0 or self.channels[known] != channel:
            self.index[_u16(body, 0)] = len(self.channels)
            self.channels = [*self.channels, channel]
            if known >= 0:
                raise MalformedError(f"the channel of {channel.topic} is defined in two ways")


@dataclass
class Summary:
    """The Statistics record. `counts` is by channel id."""

    messages: int
    chunks: int
    start: int
    end: int
    counts: dict[int, int] = field(default_factory=dict)


def read_summary(fd: int, size: int, table: ChannelTable) -> Summary | None:
    """Load the summary's channels into `table`. None unless it is sound and accounts for all."""
    if size < len(MAGIC) + _TAIL.size:
        return None
    opcode, _, start, _, crc, magic = _TAIL.unpack(os.pread(fd, _TAIL.size, size - _TAIL.size))
    if (opcode, magic) != (FOOTER, MAGIC) or not 0 < start < size - _TAIL.size:
        return None
    if size - start > MAX_SUMMARY_BYTES:
        return None
    section = os.pread(fd, size - start - 12, start)
    if crc and zlib.crc32(section) != crc:
        return None
    summary = None
    try:
        for opcode, body in sorted(_records(section), key=lambda record: record[0]):
            if opcode != STATISTICS:
                table.define(opcode, body)
                continue
            messages, _, _, _, _, chunks, first, last, length = _STATISTICS.unpack_from(body)
            pairs = struct.iter_unpack("<HQ", body[_STATISTICS.size : _STATISTICS.size + length])
            summary = Summary(messages, chunks, first, last, dict(pairs))
    except (MalformedError, struct.error):
        return None
    if summary is None or sum(summary.counts.values()) != summary.messages:
        return None
    return summary if all(table.index[id] >= 0 for id, n in summary.counts.items() if n) else None


def _records(section: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + RECORD.size <= len(section):
        opcode, length = RECORD.unpack_from(section, at)
        at += RECORD.size + length
        if opcode in (SCHEMA, CHANNEL, STATISTICS):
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


def _u16(body: bytes, at: int) -> int:
    return int.from_bytes(body[at : at + 2], "little")


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")
