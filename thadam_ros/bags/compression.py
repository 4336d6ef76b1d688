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
from thadam_ros.messages.codecs import codec_for
from thadam_ros.model.arrays import Mask, gather
from thadam_ros.model.batch import MAX_MESSAGE_BYTES, MessageBatch
from thadam_ros.model.errors import ThadamError

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MAX_TRUSTED_SIZE = 32 * 2**20
"""A chunk that claims to inflate to more than this is measured before memory is reserved."""
_ERRORS = (zstandard.ZstdError, RuntimeError, EOFError, OSError)
_READ_BYTES = 2**20
_SPARE_DISK_BYTES = 64 * 2**20


class Inflater:
    """Decompresses chunks and single messages. Not for two threads at once."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor()

    def into(self, compression: str, stored: bytes, out: memoryview) -> int:
        """Fill `out` as far as `stored` is valid, and return how far that was."""
        return _fill(self._open(compression, stored), out)[0]

    def fills(self, compression: str, stored: bytes, out: memoryview) -> bool:
        """Fill `out`, and say whether `stored` ends just there and passes its own checksums."""
        stream = self._open(compression, stored)
        if _fill(stream, out) != (len(out), True):
            return False
        return _fill(stream, memoryview(bytearray(1))) == (0, True)

    def measure(self, compression: str, stored: bytes, limit: int) -> int:
        """The true inflated size, or a little over `limit`, found without keeping any of it."""
        stream = self._open(compression, stored)
        size = 0
        try:
            while size <= limit and (piece := stream.read(_READ_BYTES)):
                size += len(piece)
        except _ERRORS:
            pass
        return size

    def message(self, stored: bytes) -> bytes:
        """Inflate one message. A damaged one comes back as it is, for the decoder to reject."""
        try:
            size = zstandard.frame_content_size(stored)
            if not 0 <= size <= _READ_BYTES:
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
        if compression == "bz2":
            import bz2

            return _ShortReads(bz2.BZ2File(io.BytesIO(stored)))
        return io.BytesIO(stored)


def _fill(stream: Any, out: memoryview) -> tuple[int, bool]:
    """How many bytes were read into `out`, and whether that met no error."""
    filled = 0
    try:
        while filled < len(out) and (count := stream.readinto(out[filled : filled + _READ_BYTES])):
            filled += count
    except _ERRORS:
        return filled, False
    return filled, True


class _ShortReads:
    """Reads that return what has been inflated so far, instead of losing it to a later error."""

    def __init__(self, stream: Any) -> None:
        self.read = stream.read1
        self.readinto = stream.readinto1


def inflate_messages(batch: MessageBatch, batch_bytes: int) -> Iterator[MessageBatch]:
    """Undo rosbag2's per-message compression, in batches of about `batch_bytes`."""
    compressed = _compressed_messages(batch)
    if not compressed.any():
        yield batch
        return
    inflater = Inflater()
    payloads = []
    held = 0
    for row in range(len(batch)):
        payload = batch.payload(row)
        if compressed[row]:
            payload = inflater.message(payload)
        payloads.append(payload)
        held += len(payload)
        if held >= batch_bytes or row == len(batch) - 1:
            part = batch.take(slice(row + 1 - len(payloads), row + 1))
            yield _with_payloads(part, payloads)
            payloads = []
            held = 0


def _compressed_messages(batch: MessageBatch) -> Mask:
    """Which messages are zstd frames."""
    compressed: Mask = batch.size >= len(ZSTD_MAGIC)
    compressed[compressed] = gather(batch.data, batch.start[compressed], "S4") == ZSTD_MAGIC
    if compressed.any():
        may_be = np.array([codec_for(channel).may_be_compressed for channel in batch.channels])
        compressed &= may_be[batch.channel]
    return compressed


def _with_payloads(batch: MessageBatch, payloads: list[bytes]) -> MessageBatch:
    fresh = MessageBatch.of(batch.channels, batch.channel, payloads, batch.log_time, batch.position)
    return replace(batch, data=fresh.data, start=fresh.start, size=fresh.size)


def inflate_file(source: Path, target: Path, report: Report) -> None:
    """Write out as much of a zstd file as is valid."""
    room = shutil.disk_usage(target.parent).free - _SPARE_DISK_BYTES
    with source.open("rb") as compressed, target.open("wb") as plain:
        stream = zstandard.ZstdDecompressor().stream_reader(compressed, read_across_frames=True)
        try:
            while piece := stream.read1(_READ_BYTES):
                room -= len(piece)
                if room < 0:
                    raise ThadamError(
                        f"{source} does not fit in {target.parent} when decompressed; "
                        "free some space, or set TMPDIR to a larger disk"
                    )
                plain.write(piece)
        except zstandard.ZstdError as error:
            report(f"its compression is damaged after {plain.tell():,} bytes ({error})")
