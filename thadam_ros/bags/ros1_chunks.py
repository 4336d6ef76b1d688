"""One chunk of a ROS 1 bag: the index that follows it, and reading what can be saved of it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from thadam_ros.bags import ros1_format as ros1
from thadam_ros.bags.compression import MAX_TRUSTED_SIZE, Inflater
from thadam_ros.bags.frames import about_chunk
from thadam_ros.bags.ros1_format import INDEX_ENTRY, MalformedError, Messages, Record
from thadam_ros.model.arrays import Array, Ints
from thadam_ros.model.batch import MAX_MESSAGE_BYTES

_COMPRESSIONS = {b"none": "", b"bz2": "bz2", b"lz4": "lz4"}
_AFTER_A_CHUNK = (ros1.CHUNK, ros1.INDEX, ros1.CHUNK_INFO)
_MAX_INDEX_BYTES = 256 * 2**20
_TOO_LARGE = "is larger than the limit of 1 GiB"


class Index(NamedTuple):
    """A chunk's messages as its index lists them. `end` is the file offset after the index."""

    connection: Ints
    log_time: Ints
    offset: Ints
    end: int


class Loaded(NamedTuple):
    """The messages in the first `size` bytes of the room that a chunk was given."""

    messages: Messages
    size: int = 0
    problem: str | None = None


class Chunk:
    """The chunk at `offset`. Making one raises MalformedError if there is none."""

    def __init__(self, fd: int, offset: int) -> None:
        self._fd = fd
        self._offset = offset
        self._file_size = os.fstat(fd).st_size
        if offset > self._file_size:
            raise MalformedError
        record = Record.at(ros1.reader_of(fd), offset)
        if record.op != ros1.CHUNK:
            raise MalformedError
        self._compression = record.fields.get(b"compression", b"")
        self.size = record.number(b"size")
        self.start = record.start
        # A recorder writes both sizes as it ends the chunk.
        is_open = record.end == record.start and ros1.op_at(fd, record.start) not in _AFTER_A_CHUNK
        self.is_cut_short = is_open or record.end > self._file_size
        self.end = self._file_size if self.is_cut_short else record.end
        self.is_plain = self._compression == b"none" and self.size == record.end - record.start

    def index(self) -> Index:
        """As much of it as is there, in the order of the chunk."""
        read = ros1.reader_of(self._fd)
        end = self.end
        connections = []
        parts = []
        with suppress(MalformedError):
            while (record := Record.at(read, end)).op == ros1.INDEX:
                connection = record.number(b"conn")
                # Old writers gave this record a wrong length.
                size = record.number(b"count") * INDEX_ENTRY.itemsize
                if record.start + size > min(self._file_size, self.end + _MAX_INDEX_BYTES):
                    break
                connections.append(connection)
                parts.append(read(size, record.start))
                end = record.start + size
        entries = np.frombuffer(b"".join(parts), INDEX_ENTRY)
        counts = np.array([len(part) // INDEX_ENTRY.itemsize for part in parts], np.int64)
        offsets = entries["offset"].astype(np.int64)
        order = np.argsort(offsets, kind="stable")
        owners = np.repeat(np.array(connections, np.int64), counts)
        return Index(owners[order], ros1.times_of(entries)[order], offsets[order], end)

    def load(
        self,
        index: Index,
        inflater: Inflater,
        reserve: Callable[[int], Array],
        define: Callable[[Record, bytes], None],
    ) -> Loaded:
        """Inflate it into the room that `reserve` gives, and find its messages there."""
        data = self._inflated(inflater, reserve)
        if isinstance(data, str):
            return Loaded(Messages.of([]), problem=about_chunk(self._offset, data))
        messages, is_whole = ros1.find_messages(data, index.offset, define)
        if self._compression == b"none" and self._may_run_into_zeros(data, messages):
            messages = Messages(*(own[:-1] for own in messages))
            is_whole = False
        problem = None if is_whole else "has a damaged record, so some of its messages are lost"
        if self.is_cut_short:
            problem = f"is cut short; {len(messages.start):,} of its messages were saved"
        return Loaded(messages, len(data), problem and about_chunk(self._offset, problem))

    def _inflated(self, inflater: Inflater, reserve: Callable[[int], Array]) -> Array | str:
        """Its content, or what is wrong with it."""
        compression = _COMPRESSIONS.get(self._compression)
        if compression is None:
            name = self._compression[:32].decode(errors="replace")
            return f"has the compression {name!r}; only bz2 and lz4 are read"
        stored_size = self.end - self.start
        if max(self.size, stored_size) > MAX_MESSAGE_BYTES:
            return _TOO_LARGE
        if not compression:
            room = reserve(stored_size)
            return room[: os.preadv(self._fd, [room.data], self.start)]
        stored = os.pread(self._fd, stored_size, self.start)
        size = self.size
        if self.is_cut_short or size > MAX_TRUSTED_SIZE:
            if not self._begins_with_a_record(inflater, compression, stored):
                return reserve(0) if self.is_cut_short else "does not hold records"
            size = inflater.measure(compression, stored, size or MAX_MESSAGE_BYTES)
            if size > MAX_MESSAGE_BYTES:
                return _TOO_LARGE
        if self.is_cut_short:
            room = reserve(size)
            return room[: inflater.into(compression, stored, room.data)]
        if size == self.size and inflater.fills(compression, stored, (room := reserve(size)).data):
            return room
        return "does not decompress to its stated size, so its messages are lost"

    @staticmethod
    def _begins_with_a_record(inflater: Inflater, compression: str, stored: bytes) -> bool:
        head = bytearray(2**16)
        filled = inflater.into(compression, stored, memoryview(head))
        with suppress(MalformedError):
            return bool(Record.at(lambda size, _: bytes(head[: min(size, filled)]), 0))
        return False

    def _may_run_into_zeros(self, data: Array, messages: Messages) -> bool:
        """Whether the last message may end in the zeros that a power cut leaves in a file."""
        end = int(messages.start[-1] + messages.size[-1]) if len(messages.start) else 0
        if not end or data[end - 1]:
            return False
        following = os.pread(self._fd, 4, self.start + end)
        return bool(following) and not any(following)
