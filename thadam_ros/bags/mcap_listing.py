"""What an MCAP file's summary says of each chunk, so that a chunk can be passed over unread."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from thadam_ros.bags.mcap_format import Summary
from thadam_ros.model.arrays import owners_of

_CHUNK_INDEX = struct.Struct("<QQQQI")
"""A Chunk Index record's two times, the chunk's offset and length, and the bytes of its map."""
_MAP_ENTRY = np.dtype([("channel", "<u2"), ("offset", "<i8")])
_EMPTY_INDEX_BYTES = 15
_INDEX_ENTRY_BYTES = 16
_MAX_OFFSET = 2**62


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
    counts, spare = np.divmod(ends - entries["offset"] - _EMPTY_INDEX_BYTES, _INDEX_ENTRY_BYTES)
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
