"""The connections and the chunks of a ROS 1 bag, from its index or else from a walk through it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thadam_ros.bags import ros1_format as ros1
from thadam_ros.bags.compression import Inflater
from thadam_ros.bags.ros1_chunks import Chunk
from thadam_ros.bags.ros1_format import MalformedError, Record
from thadam_ros.bags.split import ros1_channel
from thadam_ros.model.arrays import Array, Ints
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import UnreadableError

_MAX_CONNECTION_BYTES = 16 * 2**20
_MAX_PROBLEMS = 101
_SEARCH_BYTES = 2**20
_CHUNK_MARK = re.compile(rb"[\x0f\x10]\0\0\0compression=")
_BEFORE_THE_MARK = (4, 12, 17, 25)
"""The header's length, and either, both or none of a chunk's two other fields."""
_COUNT = np.dtype([("connection", "<u4"), ("messages", "<u4")])


class ListedChunk(NamedTuple):
    """Where a chunk is, the range of its log times, and how many messages each connection has."""

    offset: int
    first_time: int
    last_time: int
    counts: Array

    @classmethod
    def counted(cls, offset: int, connections: Ints, log_times: Ints) -> ListedChunk:
        """That which has these messages."""
        counts = np.rec.fromarrays(np.unique(connections, return_counts=True), _COUNT)
        times = log_times if len(log_times) else np.zeros(1, np.int64)
        return cls(offset, int(times.min()), int(times.max()), np.asarray(counts))


class Listing:
    """What a file has. Making one raises UnreadableError if it is not a bag that can be read."""

    def __init__(self, fd: int) -> None:
        self.chunks: list[ListedChunk] = []
        """In the order of the file."""
        self.problems: list[str] = []
        self._connections: dict[int, Channel] = {}
        self._size = os.fstat(fd).st_size
        self._read_all(fd)
        # A topic has a connection for each publisher, and is latched only if they all are.
        volatile = {own.topic for own in self._connections.values() if not own.is_latched}
        self.channels = [
            replace(own, is_latched=own.topic not in volatile)
            for own in dict.fromkeys(self._connections.values())
        ]
        places = {channel: place for place, channel in enumerate(self.channels)}
        self._ids = np.array([*sorted(self._connections), 2**32], np.int64)
        self._places = np.array([*(places[self._connections[id]] for id in self._ids[:-1]), -1])

    def places(self, connections: Array) -> Ints:
        """Where each connection's channel is in `channels`, or -1."""
        found = np.searchsorted(self._ids, connections)
        return np.where(self._ids[found] == connections, self._places[found], -1)

    def define(self, record: Record, data: bytes) -> None:
        """Take in a connection, unless it is known. Raises MalformedError."""
        if (id := record.number(b"conn")) not in self._connections:
            fields = ros1.parse_fields(data)
            schema = fields.pop(b"message_definition", b"")
            text = {
                key.decode("latin-1"): own.decode(errors="replace") for key, own in fields.items()
            }
            if b"topic" not in record.fields or "type" not in text:
                raise MalformedError
            topic = record.fields[b"topic"].decode(errors="replace")
            channel = Channel(topic, text["type"], "ros1", "ros1msg", schema)
            self._connections[id] = ros1_channel(channel, text)

    def _read_all(self, fd: int) -> None:
        head = os.pread(fd, 16, 0)
        magic = head[: len(ros1.MAGIC)]
        if older := re.match(rb"#ROS(?:RECORD|LOG|BAG) V(?!2\.0)(\d\.\d)", head):
            raise UnreadableError(
                f"it is a ROS 1 bag of format {older[1].decode()}, and only 2.0 is read; "
                "upgrade it with rosbag fix"
            )
        if not ros1.MAGIC.startswith(magic):
            self.problems.append("it does not begin as a ROS 1 bag does")
        first = len(magic)
        with suppress(MalformedError):
            header = Record.at(ros1.reader_of(fd), first)
            if header.fields.get(b"encryptor", b"rosbag/NoEncryptor") != b"rosbag/NoEncryptor":
                raise UnreadableError("it is encrypted; decrypt it with rosbag decrypt")
            first = header.end if header.op == ros1.BAG_HEADER else first
            self.chunks = self._indexed_chunks(fd, header)
            return
        self._walk(fd, first)
        self.problems.append(
            "it has no whole index, as when a recorder is killed; later messages may be missing"
        )

    def _indexed_chunks(self, fd: int, header: Record) -> list[ListedChunk]:
        """Those that the index at the end lists. Raises MalformedError unless it is all there."""
        read = ros1.reader_of(fd)
        start = at = header.number(b"index_pos", 8)
        connections = header.number(b"conn_count")
        count = header.number(b"chunk_count")
        if not header.end <= start <= self._size:
            raise MalformedError
        chunks = {}
        for _ in range(connections + count):
            record = Record.at(read, at)
            at = record.end
            if at > min(self._size, record.start + _MAX_CONNECTION_BYTES):
                raise MalformedError
            data = read(at - record.start, record.start)
            if record.op == ros1.CONNECTION:
                self.define(record, data)
                continue
            offset = record.number(b"chunk_pos", 8)
            if len(data) != record.number(b"count") * _COUNT.itemsize or offset >= start:
                raise MalformedError
            times = record.time(b"start_time"), record.time(b"end_time")
            chunks[offset] = ListedChunk(offset, *times, np.frombuffer(data, _COUNT))
        used = {id for own in chunks.values() for id in own.counts["connection"].tolist()}
        is_short = at < self._size and ros1.op_at(fd, at) == ros1.CHUNK_INFO
        if len(chunks) != count or is_short or not used <= self._connections.keys():
            raise MalformedError
        if not count and start > header.end:
            raise MalformedError
        return [chunks[offset] for offset in sorted(chunks)]

    def _walk(self, fd: int, at: int) -> None:
        """List every chunk. One is inflated only if its own index does not say enough."""
        inflater = Inflater()
        while (offset := self._next_chunk(fd, at)) is not None:
            if offset > at:
                self._note(f"bytes {at:,} to {offset:,} are damaged")
            chunk = Chunk(fd, offset)
            index = chunk.index()
            at = index.end
            connections = index.connection
            times = index.log_time
            is_known = set(np.unique(connections).tolist()) <= self._connections.keys()
            if not (len(connections) and is_known and self._is_chunk(fd, at)):
                loaded = chunk.load(index, inflater, _room, self.define)
                connections = loaded.messages.connection
                times = loaded.messages.log_time
                if loaded.problem:
                    self._note(loaded.problem)
                    # A wrong length may have led past later chunks.
                    at = at if self._is_chunk(fd, at) else chunk.start
            self.chunks.append(ListedChunk.counted(offset, connections, times))

    def _note(self, problem: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)

    def _next_chunk(self, fd: int, at: int) -> int | None:
        if self._is_chunk(fd, at):
            return at
        for block in range(at, self._size, _SEARCH_BYTES):
            for match in _CHUNK_MARK.finditer(os.pread(fd, _SEARCH_BYTES + 16, block)):
                for offset in (block + match.start() - back for back in _BEFORE_THE_MARK):
                    if offset >= at and self._is_chunk(fd, offset):
                        return offset
        return None

    @staticmethod
    def _is_chunk(fd: int, offset: int) -> bool:
        with suppress(MalformedError):
            return bool(Chunk(fd, offset))
        return False


def _room(size: int) -> Array:
    return np.empty(size, np.uint8)


def listing_of(path: Path) -> Listing:
    """That of a file, which is kept for as long as the file is the same."""
    status = path.stat()
    return _listing(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(8)
def _listing(path: Path, _: tuple[int, ...]) -> Listing:
    with path.open("rb", buffering=0) as stream:
        return Listing(stream.fileno())
