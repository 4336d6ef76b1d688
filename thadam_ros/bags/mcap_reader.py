"""Reading an MCAP file front to back, with or without chunks, indexes or a summary.

A *frame* is one chunk, or about a mebibyte of unchunked records. Frames are numbered by their
order in the file alone, so positions do not depend on what is selected or skipped.
"""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.compression import COMPRESSIONS, Inflater
from thadam_ros.bags.mcap_format import MESSAGE_HEAD, RECORD, ChunkHead
from thadam_ros.bags.mcap_frames import Arena, Records, indexed_records, read_index, walk_records
from thadam_ros.bags.split import BATCH_BYTES, BagContents, Report, Wanted, everything
from thadam_ros.model.arrays import Ints
from thadam_ros.model.batch import MAX_MESSAGE_BYTES, RECORD_BITS, START, MessageBatch

_LOOSE_BYTES = 2**20
_TRUSTED_CLAIM = 32 * 2**20
_SEARCH_BYTES = 2**20
_CANDIDATE = re.compile(rb"[\x05\x06](?=....\0\0\0\0)", re.DOTALL)


class McapSplit:
    """An MCAP file as one split of a bag."""

    def __init__(self, path: Path, report: Report) -> None:
        self._path, self._report = path, report
        self._scan: McapScan | None = None

    @property
    def progress(self) -> float:
        return self._scan.progress if self._scan else 0.0

    def distro(self) -> str | None:
        with self._path.open("rb") as stream:
            match = re.search(rb"\nros_distro: *([a-z]+)", stream.read(2**16))
        return match[1].decode() if match else None

    def survey(self) -> BagContents:
        scan = McapScan(self._path, self._report)
        if scan.summary is None:
            return BagContents.of(scan.batches())
        survey = BagContents()
        for id, count in scan.summary.counts.items():
            if count:
                counts = Counter({scan.table.channels[scan.table.index[id]]: count})
                survey.add(BagContents(counts, scan.summary.start, scan.summary.end))
        return survey

    def batches(
        self, after: int = START, wanted: Wanted = everything, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[MessageBatch]:
        self._scan = McapScan(self._path, self._report)
        return self._scan.batches(after, wanted, batch_bytes)


class McapScan:
    """One pass over a file. If the file is still growing, `batches` can be called again."""

    def __init__(self, path: Path, report: Report, first_frame: int = 0) -> None:
        self.table = mcap.ChannelTable()
        self.frame = first_frame
        self.offset = len(mcap.MAGIC)
        self._path, self._report = path, report
        self._inflater = Inflater()
        self._chunks = self._messages = 0
        self._skipped = self._damaged = self._finished = False
        with path.open("rb") as stream:
            self._size = os.fstat(stream.fileno()).st_size
            self.summary = mcap.read_summary(stream.fileno(), self._size, self.table)

    @property
    def progress(self) -> float:
        return 1.0 if self._finished else min(self.offset / max(self._size, 1), 1.0)

    def batches(
        self,
        after: int = START,
        wanted: Wanted = everything,
        batch_bytes: int = BATCH_BYTES,
        limit: int | None = None,
    ) -> Iterator[MessageBatch]:
        """Read on to the end, or to `limit`, the bytes so far written of a growing file."""
        self._size = self._size if limit is None else limit
        arena = Arena(self.table, batch_bytes, self._damage)
        with self._path.open("rb", buffering=0) as stream:
            while not self._finished and self.offset + RECORD.size <= self._size:
                self._step(stream.fileno(), arena, after, wanted)
                while arena.ready:
                    yield arena.ready.pop(0).after(after)
        arena.close()
        yield from (batch.after(after) for batch in arena.ready)
        if limit is None:
            self._check_complete()

    def _step(self, fd: int, arena: Arena, after: int, wanted: Wanted) -> None:
        head = os.pread(fd, RECORD.size, self.offset).ljust(RECORD.size, b"\0")
        opcode, length = RECORD.unpack(head)
        end = self.offset + RECORD.size + length
        if opcode == mcap.CHUNK and (chunk := ChunkHead.read(fd, self.offset)):
            self._chunk(fd, chunk, end, arena, after, wanted)
        elif (opcode, length) in ((mcap.DATA_END, 4), (mcap.FOOTER, 20)):
            self._finished = True
        elif end > self._size or opcode in (0, mcap.CHUNK, mcap.DATA_END, mcap.FOOTER):
            self._resume_after_damage(fd)
        elif opcode == mcap.MESSAGE:
            self._loose(fd, length, arena)
        elif opcode in (mcap.SCHEMA, mcap.CHANNEL):
            if length <= mcap.MAX_DEFINITION_RECORD:
                self._define(opcode, os.pread(fd, length, end - length))
            self.offset = end
        else:
            self.offset = end

    def _chunk(
        self, fd: int, chunk: ChunkHead, end: int, arena: Arena, after: int, wanted: Wanted
    ) -> None:
        place, frame = self.offset, self.frame
        self.frame, self._chunks = frame + 1, self._chunks + 1
        channel_ids, index, self.offset = read_index(fd, min(end, self._size), self._size)
        if self.summary and end <= self._size:
            places = self.table.index[channel_ids].tolist()
            unwanted = places and not any(i < 0 or wanted(self.table.channels[i]) for i in places)
            if unwanted or frame < after >> RECORD_BITS:
                self._skipped = True
                return
        problem = self._load(fd, chunk, index, frame, arena)
        if problem:
            self._damage(f"the chunk at byte {place:,} {problem}")

    def _load(self, fd: int, chunk: ChunkHead, index: Ints, frame: int, arena: Arena) -> str | None:
        """Add what can be saved of a chunk to `arena`, and say what is wrong with it."""
        if chunk.compression not in COMPRESSIONS:
            return f"has the compression {chunk.compression!r}; only zstd and lz4 are read"
        if max(chunk.size, chunk.end - chunk.start) > MAX_MESSAGE_BYTES:
            return "claims to be larger than the limit of 1 GiB"
        stored = os.pread(fd, max(min(chunk.end, self._size) - chunk.start, 0), chunk.start)
        size, cut = chunk.size, chunk.end > self._size
        if size > _TRUSTED_CLAIM:
            size = min(size, self._inflater.measure(chunk.compression, stored, size))
        data = arena.reserve(size)
        data = data[: self._inflater.into(chunk.compression, stored, data.data)]
        if not cut and len(data) != chunk.size:
            return "cannot be decompressed, so its messages are lost"
        if not cut and chunk.crc and zlib.crc32(data.data) != chunk.crc:
            return "fails its checksum, so its messages are lost"
        records = indexed_records(data, index) or walk_records(data, self._define, index)
        self._add(arena, frame, records)
        if cut:
            return f"is cut short; {len(records.offsets):,} of its messages were saved"
        return None if records.whole else "has a damaged record, so some of its messages are lost"

    def _loose(self, fd: int, length: int, arena: Arena) -> None:
        if not MESSAGE_HEAD.size - RECORD.size <= length <= MAX_MESSAGE_BYTES:
            self._resume_after_damage(fd)
            return
        data = arena.reserve(min(max(RECORD.size + length, _LOOSE_BYTES), self._size - self.offset))
        records = walk_records(data[: os.preadv(fd, [data.data], self.offset)], self._define)
        self._add(arena, self.frame, records)
        self.frame, self.offset = self.frame + 1, self.offset + max(records.end, 1)

    def _add(self, arena: Arena, frame: int, records: Records) -> None:
        arena.add(frame, records)
        self._messages += len(records.offsets)

    def _define(self, opcode: int, body: bytes) -> None:
        try:
            self.table.define(opcode, body)
        except mcap.MalformedError as error:
            self._damage(str(error))

    def _resume_after_damage(self, fd: int) -> None:
        """Go on from the next thing that looks like a chunk or, in a file without, a message."""
        damaged = self.offset
        for block in range(damaged + 1, self._size, _SEARCH_BYTES):
            for match in _CANDIDATE.finditer(os.pread(fd, _SEARCH_BYTES + 8, block)):
                self.offset = block + match.start()
                if ChunkHead.read(fd, self.offset) or (not self._chunks and self._is_message(fd)):
                    self._damage(f"bytes {damaged:,} to {self.offset:,} are damaged")
                    return
        self.offset = self._size
        self._damage(f"it is cut short or damaged from byte {damaged:,} on")

    def _is_message(self, fd: int) -> bool:
        head = os.pread(fd, MESSAGE_HEAD.size, self.offset).ljust(MESSAGE_HEAD.size, b"\0")
        opcode, length, channel, *_ = MESSAGE_HEAD.unpack(head)
        if opcode != mcap.MESSAGE or length < 22 or self.table.index[channel] < 0:
            return False
        following = os.pread(fd, RECORD.size, self.offset + RECORD.size + length)
        return len(following) == RECORD.size and 2 < following[0] < 16 and not any(following[5:])

    def _damage(self, what: str) -> None:
        self._damaged = True
        self._report(what)

    def _check_complete(self) -> None:
        if self._damaged:
            return
        if not self._finished:
            self._report(
                "it is cut short, as when a recorder is killed; later messages are missing"
            )
        elif self.summary and self._chunks < self.summary.chunks:
            self._report(f"only {self._chunks:,} of its {self.summary.chunks:,} chunks were found")
        elif self.summary and not self._skipped and self._messages < self.summary.messages:
            found, listed = self._messages, self.summary.messages
            self._report(f"only {found:,} of its {listed:,} messages were found")
