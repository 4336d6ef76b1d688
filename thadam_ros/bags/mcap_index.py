"""What an MCAP file's summary and indexes say, so that chunks and payloads can be left unread."""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

import numpy as np

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.frames import Skip
from thadam_ros.bags.mcap_format import MESSAGE_HEAD, RECORD, ChunkHead, Summary
from thadam_ros.bags.split import SKIPPED_FROM, Needs, Part
from thadam_ros.model.arrays import Array, Ints, owners_of

_CHUNK_INDEX = struct.Struct("<QQQQI")
"""A Chunk Index record's two times, the chunk's offset and length, and the bytes of its map."""
_MAP_ENTRY = np.dtype([("channel", "<u2"), ("offset", "<i8")])
_INDEX_ENTRY_BYTES = 16
"""An entry is a log time and then an offset, of 8 bytes each."""
_MAX_OFFSET = 2**62
_INDEX_HEAD = struct.Struct("<BQHI")
_MIN_INDEX_LENGTH = _INDEX_HEAD.size - RECORD.size
_INDEX_BLOCK = 2**13
_MAX_INDEX_BYTES = 64 * 2**20


class ListedChunk(NamedTuple):
    """A chunk as the summary lists it. `end` is the file offset after its message indexes."""

    first_time: int
    last_time: int
    end: int
    messages: int
    channel_ids: list[int]


def list_chunks(summary: Summary) -> dict[int, ListedChunk]:
    """The chunks by their offsets, or none unless they account for each channel's every message."""
    heads = []
    maps = []
    for body in summary.chunk_indexes:
        if len(body) < _CHUNK_INDEX.size:
            return {}
        first_time, last_time, offset, length, map_bytes = _CHUNK_INDEX.unpack_from(body)
        rest = body[_CHUNK_INDEX.size :]
        end = offset + length + int.from_bytes(rest[map_bytes : map_bytes + 8], "little")
        if map_bytes % _MAP_ENTRY.itemsize or map_bytes > len(rest) or end > _MAX_OFFSET:
            return {}
        heads.append((offset, first_time, last_time, end))
        maps.append(rest[:map_bytes])

    # A message index ends where the next begins, and its length gives its number of messages.
    entries = np.frombuffer(b"".join(maps), _MAP_ENTRY)
    chunks = owners_of(np.array([len(own) // _MAP_ENTRY.itemsize for own in maps], np.int64))
    entries = entries[np.lexsort((entries["offset"], chunks))]
    chunk_ends = np.array([end for *_, end in heads], np.int64)[chunks]
    is_last = np.diff(chunks, append=len(heads)) > 0
    ends = np.where(is_last, chunk_ends, np.roll(entries["offset"], -1))
    counts, spare = np.divmod(ends - entries["offset"] - _INDEX_HEAD.size, _INDEX_ENTRY_BYTES)
    by_channel = np.bincount(entries["channel"], counts)
    found = {int(channel): int(by_channel[channel]) for channel in np.flatnonzero(by_channel)}
    expected = {channel: count for channel, count in summary.counts.items() if count}
    if found != expected or len(heads) != summary.chunks or spare.any() or (counts < 0).any():
        return {}

    messages = np.bincount(chunks, counts, len(heads)).astype(np.int64).tolist()
    bounds = np.searchsorted(chunks[counts > 0], np.arange(len(heads) + 1)).tolist()
    channel_ids = entries["channel"][counts > 0].tolist()
    return {
        offset: ListedChunk(first, last, end, messages[i], channel_ids[bounds[i] : bounds[i + 1]])
        for i, (offset, first, last, end) in enumerate(heads)
    }


def find_skips(
    fd: int, chunk: ChunkHead, index: Ints, table: mcap.ChannelTable, needs: Needs
) -> list[Skip]:
    """What the index says can be left out. The caller must check that the index is right."""
    ends = np.append(index[1:], chunk.size)
    skips: list[Skip] = []
    for record in np.flatnonzero((ends - index >= SKIPPED_FROM) & (index >= 0)).tolist():
        start = int(index[record])
        end = int(ends[record])
        if end > chunk.size:
            return []
        head = os.pread(fd, MESSAGE_HEAD.size, chunk.start + start).ljust(MESSAGE_HEAD.size, b"\0")
        opcode, length, channel_id, *_ = MESSAGE_HEAD.unpack(head)
        known = table.index[channel_id]
        is_message = opcode == mcap.MESSAGE and start + RECORD.size + length == end and known >= 0
        part = needs.part(table.channels[known]) if is_message else Part.WHOLE
        skips += filter(None, [Skip.of(part, start + MESSAGE_HEAD.size, end)])
    return skips


class ChunkIndex(NamedTuple):
    """The message indexes after a chunk. `offsets` are sorted, and `end` is a file offset."""

    offsets: Ints
    end: int
    entries: list[tuple[int, bytes]]
    """Each channel's id, and its entries."""

    def heads(self) -> Array:
        """The chunk's messages as records, in order, with no more than the index says of them."""
        ids, parts = zip(*self.entries, strict=True)
        times, offsets = np.frombuffer(b"".join(parts), "<i8").reshape(-1, 2).T
        heads = np.zeros(len(times), mcap.MESSAGE_FIELDS)
        heads["length"] = mcap.MIN_MESSAGE_LENGTH
        heads["channel"] = np.repeat(ids, [len(part) // _INDEX_ENTRY_BYTES for part in parts])
        heads["log_time"] = times
        return heads[np.argsort(offsets)]


def read_index(fd: int, offset: int, size: int) -> ChunkIndex:
    """The message indexes at `offset`."""
    block = b""
    at = 0
    entries = []
    while offset + at + _INDEX_HEAD.size <= size:
        head_end = at + _INDEX_HEAD.size
        if head_end > len(block):
            block += os.pread(fd, _INDEX_BLOCK, offset + len(block))
        head = block[at:head_end].ljust(_INDEX_HEAD.size, b"\0")
        opcode, length, channel_id, entry_bytes = _INDEX_HEAD.unpack(head)
        if opcode != mcap.MESSAGE_INDEX or entry_bytes % _INDEX_ENTRY_BYTES:
            break
        end = at + RECORD.size + length
        if end > min(_MAX_INDEX_BYTES, size - offset) or _MIN_INDEX_LENGTH + entry_bytes > length:
            break
        if end > len(block):
            block += os.pread(fd, end - len(block) + _INDEX_BLOCK, offset + len(block))
        entries.append((channel_id, block[head_end : head_end + entry_bytes]))
        at = end
    pairs = np.frombuffer(b"".join(part for _, part in entries), "<i8")
    return ChunkIndex(np.sort(pairs[1::2]), offset + at, entries)
