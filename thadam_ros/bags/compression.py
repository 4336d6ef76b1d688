"""Inflating chunks, files and single messages, each within a bound."""

from __future__ import annotations

import io
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from thadam_ros.bags.split import Report
from thadam_ros.messages.codecs import CODECS
from thadam_ros.model.arrays import gather
from thadam_ros.model.batch import MAX_MESSAGE_BYTES, MessageBatch
from thadam_ros.model.errors import ThadamError

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
COMPRESSIONS = ("", "zstd", "lz4")
_ERRORS = (zstandard.ZstdError, RuntimeError, EOFError)
_STEP = 2**20
_SPARE_DISK = 64 * 2**20


class Inflater:
    """Not for two threads at once."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor()

    def into(self, compression: str, stored: bytes, out: memoryview) -> int:
        """Fill `out` as far as `stored` is sound, and return how far that was."""
        stream, filled = self._open(compression, stored), 0
        try:
            while filled < len(out) and (count := stream.readinto(out[filled : filled + _STEP])):
                filled += count
        except _ERRORS:
            pass
        return filled

    def measure(self, compression: str, stored: bytes, limit: int) -> int:
        """The true inflated size, or a little over `limit`, found without keeping any of it."""
        stream, size = self._open(compression, stored), 0
        try:
            while size <= limit and (piece := stream.read(_STEP)):
                size += len(piece)
        except _ERRORS:
            pass
        return size

    def message(self, stored: bytes) -> bytes:
        """A damaged message comes back as it is, for the decoder to reject."""
        try:
            size = zstandard.frame_content_size(stored)
            if not 0 <= size <= _STEP:
                size = self.measure("zstd", stored, MAX_MESSAGE_BYTES)
                if size > MAX_MESSAGE_BYTES or zstandard.frame_content_size(stored) > size:
                    return stored
            return self._zstd.decompress(stored, max_output_size=size)
        except _ERRORS:
            return stored

    def _open(self, compression: str, stored: bytes) -> Any:
        if compression == "zstd":
            return self._zstd.stream_reader(stored, read_across_frames=True)
        if compression == "lz4":
            import lz4.frame

            return _ShortReads(lz4.frame.LZ4FrameFile(io.BytesIO(stored)))
        return io.BytesIO(stored)


class _ShortReads:
    """Reads that return what has been inflated so far, instead of losing it to a later error."""

    def __init__(self, stream: Any) -> None:
        self.read, self.readinto = stream.read1, stream.readinto1


def inflate_messages(batch: MessageBatch, batch_bytes: int) -> Iterator[MessageBatch]:
    """Undo rosbag2's per-message compression. No CDR or JSON payload starts as zstd does."""
    packed = batch.size >= 4
    packed[packed] = gather(batch.data, batch.start[packed], "S4") == ZSTD_MAGIC
    if packed.any():
        packed &= np.array([c.encoding in CODECS for c in batch.channels])[batch.channel]
    if not packed.any():
        yield batch
        return
    inflater, payloads, held = Inflater(), [], 0
    for row in range(len(batch)):
        payloads.append(inflater.message(batch.payload(row)) if packed[row] else batch.payload(row))
        held += len(payloads[-1])
        if held >= batch_bytes or row == len(batch) - 1:
            part = batch.take(slice(row + 1 - len(payloads), row + 1))
            fresh = MessageBatch.of(
                part.channels, part.channel, payloads, part.log_time, part.position
            )
            yield replace(part, data=fresh.data, start=fresh.start, size=fresh.size)
            payloads, held = [], 0


def inflate_file(source: Path, target: Path, report: Report) -> None:
    """Write out as much of a zstd file as is sound."""
    room = shutil.disk_usage(target.parent).free - _SPARE_DISK
    with source.open("rb") as packed, target.open("wb") as plain:
        stream = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
        try:
            while piece := stream.read1(_STEP):
                if (room := room - len(piece)) < 0:
                    raise ThadamError(
                        f"{source} does not fit in {target.parent} when decompressed; "
                        "free some space, or set TMPDIR to a larger disk"
                    )
                plain.write(piece)
        except zstandard.ZstdError as error:
            report(f"its compression is damaged after {plain.tell():,} bytes ({error})")
