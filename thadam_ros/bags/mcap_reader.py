"""Reading an MCAP file front to back, with or without chunks, indexes or a summary.

A frame is one chunk, or about a mebibyte of unchunked records.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.compression import MAX_TRUSTED_SIZE, Inflater
from thadam_ros.bags.frames import about_chunk, read_around, unread_bytes
from thadam_ros.bags.mcap_format import MESSAGE_HEAD, MIN_MESSAGE_LENGTH, RECORD, ChunkHead
from thadam_ros.bags.mcap_frames import (
    BatchBuilder,
    Records,
    indexed_records,
    walk_records,
    without_zeroed_end,
)
from thadam_ros.bags.mcap_index import (
    ChunkIndex,
    ListedChunk,
    find_skips,
    list_chunks,
    read_index,
)
from thadam_ros.bags.split import (
    BATCH_BYTES,
    EVERYTHING,
    SKIPPED_FROM,
    BagContents,
    Needs,
    Part,
    Report,
)
from thadam_ros.model.arrays import Ints
from thadam_ros.model.batch import MAX_MESSAGE_BYTES, RECORD_BITS, START, MessageBatch
from thadam_ros.model.times import LATEST

_COMPRESSIONS = ("", "zstd", "lz4")
_UNCHUNKED_FRAME_BYTES = 2**20
_DISTRO_SEARCH_BYTES = 2**16
_SEARCH_BYTES = 2**20
_CANDIDATE = re.compile(rb"[\x05\x06](?=....\0\0\0\0)", re.DOTALL)
"""What may begin a Message or a Chunk: its opcode, and a length below 4 GiB."""
_CLOSING_RECORDS = ((mcap.DATA_END, 4), (mcap.FOOTER, 20))
"""The opcode and the length of each record that ends the data."""


class McapSplit:
    """An MCAP file as one split of a bag."""

    def __init__(self, path: Path, report: Report) -> None:
        self._path = path
        self._report = report
        self._scan: McapScan | None = None

    @property
    def progress(self) -> float:
        return self._scan.progress if self._scan else 0.0

    def distro(self) -> str | None:
        with self._path.open("rb") as stream:
            match = re.search(rb"\nros_distro: *([a-z]+)", stream.read(_DISTRO_SEARCH_BYTES))
        return match[1].decode() if match else None

    def read_contents(self) -> BagContents:
        scan = McapScan(self._path, self._report)
        if scan.summary is None:
            return replace(BagContents.of(scan.batches()), advertised=set(scan.table.channels))
        contents = BagContents(advertised=set(scan.table.channels))
        for channel_id, count in scan.summary.counts.items():
            if count:
                channel = scan.table.channels[scan.table.index[channel_id]]
                counts = Counter({channel: count})
                contents.add(BagContents(counts, scan.summary.start, scan.summary.end))
        return contents

    def position_at(self, share: float) -> int:
        chunks = len(McapScan(self._path, self._report).listing)
        return (round(share * chunks) << RECORD_BITS) - 1

    def batches(
        self, after: int, needs: Needs, batch_bytes: int, until: int
    ) -> Iterator[MessageBatch]:
        self._scan = McapScan(self._path, self._report, until)
        return self._scan.batches(after, needs, batch_bytes)


class McapScan:
    """One pass over a file. Chunks that are past position `until` need not be read."""

    def __init__(self, path: Path, report: Report, until: int = LATEST) -> None:
        self.table = mcap.ChannelTable()
        self.frame = 0
        self.offset = len(mcap.MAGIC)
        self._path = path
        self._report = report
        self._last_frame = until >> RECORD_BITS
        self._inflater = Inflater()
        self._chunks_found = 0
        self._messages_found = 0
        self._has_counted_all = True
        self._damaged = False
        self._finished = False
        with path.open("rb") as stream:
            self._size = os.fstat(stream.fileno()).st_size
            self.summary = mcap.read_summary(stream.fileno(), self._size, self.table)

    @cached_property
    def listing(self) -> dict[int, ListedChunk]:
        """The chunks by their offsets, if the summary lists them in a way that can be trusted."""
        return list_chunks(self.summary) if self.summary else {}

    @property
    def progress(self) -> float:
        """How much has been read, from 0 to 1."""
        return 1.0 if self._finished else min(self.offset / max(self._size, 1), 1.0)

    def batches(
        self, after: int = START, needs: Needs = EVERYTHING, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[MessageBatch]:
        """The messages past position `after`. Unwanted ones may be left out."""
        builder = BatchBuilder(self.table, batch_bytes, self._report_damage)
        with self._path.open("rb", buffering=0) as stream:
            fd = stream.fileno()
            while not self._finished and self.offset + RECORD.size <= self._size:
                self._read_next(fd, builder, after, needs)
                yield from builder.take(fd, after, needs)
            builder.flush()
            yield from builder.take(fd, after, needs)
        self._check_complete()

    def _read_next(self, fd: int, builder: BatchBuilder, after: int, needs: Needs) -> None:
        """Read or pass over what stands at `offset`, and move past it."""
        head = os.pread(fd, RECORD.size, self.offset).ljust(RECORD.size, b"\0")
        opcode, length = RECORD.unpack(head)
        end = self.offset + RECORD.size + length
        chunk = ChunkHead.read(fd, self.offset) if opcode == mcap.CHUNK else None
        if chunk:
            self._read_chunk(fd, chunk, end, builder, after, needs)
        elif (opcode, length) in _CLOSING_RECORDS:
            self._finished = True
        elif end > self._size or opcode in (0, mcap.CHUNK, mcap.DATA_END, mcap.FOOTER):
            self._resume_after_damage(fd)
        elif opcode == mcap.MESSAGE:
            self._read_unchunked(fd, length, builder)
        elif opcode in (mcap.SCHEMA, mcap.CHANNEL):
            if length <= mcap.MAX_DEFINITION_RECORD:
                self._define(opcode, os.pread(fd, length, end - length))
            self.offset = end
        else:
            self.offset = end

    def _read_chunk(
        self, fd: int, chunk: ChunkHead, end: int, builder: BatchBuilder, after: int, needs: Needs
    ) -> None:
        """Move past a chunk and its indexes, and load it unless it is known not to be needed."""
        chunk_offset = self.offset
        frame = self.frame
        self.frame += 1
        self._chunks_found += 1
        is_in_range = after >> RECORD_BITS <= frame <= self._last_frame
        listed = self.listing.get(chunk_offset)
        is_listed = listed is not None and end <= listed.end <= self._size
        if listed and is_listed and not (is_in_range and self._is_needed(chunk, listed, needs)):
            self.offset = listed.end
            self._messages_found += listed.messages
            return
        index = read_index(fd, min(end, self._size), self._size)
        self.offset = index.end
        may_skip = self.summary is not None and end <= self._size
        if may_skip and not is_in_range:
            self._has_counted_all = False
            return
        if listed and is_listed and self._load_times(chunk, listed, index, frame, builder, needs):
            return
        if may_skip and self._load_partly(fd, chunk, index.offsets, frame, builder, needs):
            return
        problem = self._load_chunk(fd, chunk, index.offsets, frame, builder)
        if problem:
            self._report_damage(about_chunk(chunk_offset, problem))

    def _is_needed(self, chunk: ChunkHead, listed: ListedChunk, needs: Needs) -> bool:
        """Whether a chunk may have a wanted channel at a wanted time."""
        # A summary need not have a checksum, so the chunk's own head must agree on the times.
        if (chunk.first_time, chunk.last_time) != (listed.first_time, listed.last_time):
            return True
        if chunk.last_time < needs.start or chunk.first_time > needs.end:
            return False
        table = self.table
        return any(needs.wanted(table.channels[table.index[id]]) for id in listed.channel_ids)

    def _load_times(
        self,
        chunk: ChunkHead,
        listed: ListedChunk,
        index: ChunkIndex,
        frame: int,
        builder: BatchBuilder,
        needs: Needs,
    ) -> bool:
        """Add a chunk's messages from its index alone, if their times are all that is needed."""
        channels = (self.table.channels[self.table.index[id]] for id in listed.channel_ids)
        if not (listed.messages and all(needs.part(own) is Part.TIME for own in channels)):
            return False
        if len(index.offsets) != listed.messages:
            return False
        heads = index.heads()
        # An index has no checksum, so the chunk's own head must agree on the times.
        if (heads["log_time"].min(), heads["log_time"].max()) != (
            chunk.first_time,
            chunk.last_time,
        ):
            return False
        builder.reserve(heads.nbytes)[:] = heads.view(np.uint8)
        self._add(builder, frame, Records(np.arange(0, heads.nbytes, heads.itemsize), heads.nbytes))
        return True

    def _load_partly(
        self,
        fd: int,
        chunk: ChunkHead,
        index: Ints,
        frame: int,
        builder: BatchBuilder,
        needs: Needs,
    ) -> bool:
        """Add a chunk with its large messages partial, if it has any and no checksum to verify."""
        is_plain = not (chunk.compression or chunk.crc) and chunk.size == chunk.end - chunk.start
        if not (is_plain and len(index) and SKIPPED_FROM <= chunk.size <= MAX_MESSAGE_BYTES):
            return False
        skips = find_skips(fd, chunk, index, self.table, needs)
        if not skips:
            return False
        unread = unread_bytes(skips)
        room = builder.reserve(chunk.size, unread)
        records = read_around(fd, chunk.start, skips, room) and indexed_records(room, index)
        if not records:
            return False
        builder.add(frame, records, unread)
        self._messages_found += len(index)
        builder.note_partial(frame, index + MESSAGE_HEAD.size, skips, chunk.start)
        return True

    def _load_chunk(
        self, fd: int, chunk: ChunkHead, index: Ints, frame: int, builder: BatchBuilder
    ) -> str | None:
        """Add what can be recovered of a chunk to `builder`, and say what is wrong with it."""
        if chunk.compression not in _COMPRESSIONS:
            return f"has the compression {chunk.compression!r}; only zstd and lz4 are read"
        if max(chunk.size, chunk.end - chunk.start) > MAX_MESSAGE_BYTES:
            return "claims to be larger than the limit of 1 GiB"
        stored_size = max(min(chunk.end, self._size) - chunk.start, 0)
        stored = os.pread(fd, stored_size, chunk.start)
        cut_short = chunk.end > self._size
        size = chunk.size
        if size > MAX_TRUSTED_SIZE:
            size = min(size, self._inflater.measure(chunk.compression, stored, size))
        room = builder.reserve(size)
        filled = self._inflater.into(chunk.compression, stored, room.data)
        data = room[:filled]
        if not cut_short and len(data) != chunk.size:
            return "cannot be decompressed, so its messages are lost"
        if not cut_short and chunk.crc and crc32(data.data) != chunk.crc:
            return "fails its checksum, so its messages are lost"
        records = indexed_records(data, index)
        if records is None:
            records = walk_records(data, self._define, index)
        if not chunk.compression and (cut_short or not chunk.crc):
            records = without_zeroed_end(data, records, os.pread(fd, RECORD.size, chunk.end))
        self._add(builder, frame, records)
        if cut_short:
            return f"is cut short; {len(records.offsets):,} of its messages were saved"
        if not records.whole:
            return "has a damaged record, so some of its messages are lost"
        return None

    def _read_unchunked(self, fd: int, length: int, builder: BatchBuilder) -> None:
        """Read one frame of records outside any chunk. The first is a message of `length`."""
        if not MIN_MESSAGE_LENGTH <= length <= MAX_MESSAGE_BYTES:
            self._resume_after_damage(fd)
            return
        frame_bytes = max(RECORD.size + length, _UNCHUNKED_FRAME_BYTES)
        room = builder.reserve(min(frame_bytes, self._size - self.offset))
        filled = os.preadv(fd, [room.data], self.offset)
        records = walk_records(room[:filled], self._define)
        following = os.pread(fd, RECORD.size, self.offset + filled)
        records = without_zeroed_end(room[:filled], records, following)
        self._add(builder, self.frame, records)
        self.frame += 1
        self.offset += max(records.end, 1)

    def _add(self, builder: BatchBuilder, frame: int, records: Records) -> None:
        builder.add(frame, records)
        self._messages_found += len(records.offsets)

    def _define(self, opcode: int, body: bytes) -> None:
        try:
            self.table.define(opcode, body)
        except mcap.MalformedError as error:
            self._report_damage(str(error))

    def _resume_after_damage(self, fd: int) -> None:
        """Go on from the next thing that looks like a chunk or, in a file without, a message."""
        damaged = self.offset
        for block in range(damaged + 1, self._size, _SEARCH_BYTES):
            for match in _CANDIDATE.finditer(os.pread(fd, _SEARCH_BYTES + 8, block)):
                self.offset = block + match.start()
                if self._can_resume(fd):
                    self._report_damage(f"bytes {damaged:,} to {self.offset:,} are damaged")
                    return
        self.offset = self._size
        self._report_damage(f"it is cut short or damaged from byte {damaged:,} on")

    def _can_resume(self, fd: int) -> bool:
        if ChunkHead.read(fd, self.offset):
            return True
        return not self._chunks_found and self._is_message(fd)

    def _is_message(self, fd: int) -> bool:
        """Whether `offset` is at a message on a known channel, with a likely record after it."""
        head = os.pread(fd, MESSAGE_HEAD.size, self.offset).ljust(MESSAGE_HEAD.size, b"\0")
        opcode, length, channel, *_ = MESSAGE_HEAD.unpack(head)
        if opcode != mcap.MESSAGE or length < MIN_MESSAGE_LENGTH or self.table.index[channel] < 0:
            return False
        following = os.pread(fd, RECORD.size, self.offset + RECORD.size + length)
        if len(following) != RECORD.size:
            return False
        next_opcode, next_length = RECORD.unpack(following)
        return bool(mcap.SCHEMA <= next_opcode <= mcap.DATA_END and next_length < 2**32)

    def _report_damage(self, what: str) -> None:
        self._damaged = True
        self._report(what)

    def _check_complete(self) -> None:
        """Report messages that are missing although no damage was seen."""
        if self._damaged:
            return
        if not self._finished:
            self._report(
                "it is cut short, as when a recorder is killed; later messages are missing"
            )
        elif self.summary and self._chunks_found < self.summary.chunks:
            self._report(
                f"only {self._chunks_found:,} of its {self.summary.chunks:,} chunks were found"
            )
        elif (
            self.summary and self._has_counted_all and self._messages_found < self.summary.messages
        ):
            found = self._messages_found
            listed = self.summary.messages
            self._report(f"only {found:,} of its {listed:,} messages were found")
