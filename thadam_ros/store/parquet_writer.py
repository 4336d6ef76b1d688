"""Writing rows to staged Parquet files. Nothing here is visible to readers until a commit."""

from __future__ import annotations

import base64
import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.arrays import Ints, concat_rows, from_ipc, to_ipc, to_numpy
from thadam_ros.model.batch import RecordingId
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.times import DAY, format_time
from thadam_ros.store.layout import Layout
from thadam_ros.store.options import ParquetOptions
from thadam_ros.system import disk

_ARRAY_OVERHEAD = 500
"""What one small Arrow array costs beyond its buffers."""


@dataclass(frozen=True)
class StagedFile:
    """A whole, synced file in staging. Both paths are relative to the data folder."""

    staged: str
    final: str
    rows: int
    size: int
    start: int
    end: int


@dataclass(frozen=True)
class Destination:
    """Where one table's files go. `staging` and `folder` are relative to `root`."""

    root: Path
    staging: str
    folder: str
    recording: RecordingId


def file_pattern(epoch: str) -> str:
    """A glob for the files of one recording, whatever it was called."""
    return f"{PARTITION}=*/*-{epoch[:16]}-*.parquet"


class ParquetWriter:
    """Buffers rows into row groups, and closes a file when it is full or the day changes."""

    def __init__(
        self,
        destination: Destination,
        layout: Layout,
        options: ParquetOptions,
        footer: dict[str, str],
        files_so_far: int,
    ) -> None:
        self.files = files_so_far
        self.closed: list[StagedFile] = []
        self.held_bytes = 0
        self._to, self._layout, self._options, self._footer = destination, layout, options, footer
        self._group_bytes = min(options.row_group_bytes, options.rotation.max_bytes)
        self._held: list[pa.RecordBatch] = []
        self._spill = destination.root / destination.staging / f"{uuid.uuid4().hex}.spill"
        self._spilled: list[int] = []
        self._rows = self._bytes = 0
        self._file: _OpenFile | None = None

    def add(self, rows: pa.RecordBatch) -> None:
        size = rows.get_total_buffer_size()
        self._held.append(rows)
        self._rows, self._bytes = self._rows + len(rows), self._bytes + size
        self.held_bytes += size + _ARRAY_OVERHEAD * rows.num_columns
        while self._rows and (self._bytes >= self._group_bytes or self._rows >= self._room()):
            self._write_group()

    def spill(self) -> None:
        """Move the held rows to disk, so that many slow tables still get full row groups."""
        if self._held:
            with self._spill.open("ab") as stream:
                self._spilled.append(stream.write(to_ipc(concat_rows(self._held))))
            self._held, self.held_bytes = [], 0

    def seal(self, everything: bool) -> bytes | None:
        """Close the open file. Unless `everything`, rows that would only begin a new file are
        left for it, and returned so that they can be saved with the cursor."""
        while self._rows and (everything or self._file):
            self._write_group()
        self._close()
        return to_ipc(concat_rows(self._recall())) if self._rows else None

    def discard(self) -> None:
        if self._file:
            self._file.abandon()
        for path in (self._spill, *(self._to.root / segment.staged for segment in self.closed)):
            disk.discard(path)
        self._file, self.closed = None, []

    def _room(self) -> float:
        return (self._options.rotation.max_rows or np.inf) - (self._file.rows if self._file else 0)

    def _recall(self) -> list[pa.RecordBatch]:
        if self._spilled:
            with self._spill.open("rb") as stream:
                self._held[:0] = [from_ipc(stream.read(size)) for size in self._spilled]
            self._spill.unlink()
            self._spilled = []
        return self._held

    def _write_group(self) -> None:
        held = self._recall()
        rows = pa.Table.from_batches([concat_rows(held)] if len(held) > 8 else held)
        times, places = (
            np.concatenate([to_numpy(chunk) for chunk in rows[name].chunks])
            for name in ("_log_time", "_position")
        )
        day = self._file.day if self._file else int(times[0]) // DAY
        today = (times >= day * DAY) & (times <= min((day + 1) * DAY - 1, 2**63 - 1))
        if not today.any():
            self._close()
            return
        if not today.all():
            order = np.argsort(~today, kind="stable")
            rows, times, places = rows.take(order), times[order], places[order]
        groups = max(self._bytes // self._group_bytes, 1)
        count = int(min(today.sum(), self._room(), -(-len(rows) // groups)))
        group = self._layout.for_writing(rows.slice(0, count))
        if self._file is None:
            path = self._spill.with_name(f"{uuid.uuid4().hex}.staged")
            options = self._layout.writer_options(group, self._options.compression)
            self._file = _OpenFile(path, day, group.schema, options)
        self._file.write(group, times[:count], places[:count])
        self._held = rows.slice(count).to_batches() if count < len(rows) else []
        self._rows -= count
        self._bytes = self.held_bytes = self._bytes * self._rows // len(rows)
        if not self._room() or self._file.size >= self._options.rotation.max_bytes:
            self._close()

    def _close(self) -> None:
        if (file := self._file) is None:
            return
        span = f"{min(file.positions)}-{max(file.positions)}"
        footer = self._footer | {
            "thadam.schema_fp": self._layout.fingerprint,
            "thadam.wal_range": f"{self._to.recording.name}:{span}",
        }
        file.close(self._layout.schema, footer)
        title = re.sub(r"[^A-Za-z0-9_-]+", "_", self._to.recording.title)[:80].lstrip("_-") or "bag"
        name = f"{title}-{self._to.recording.epoch.hex()[:16]}-{self.files:06d}.parquet"
        final = f"{self._to.folder}/{PARTITION}={format_time(file.day * DAY)[:10]}/{name}"
        staged = f"{self._to.staging}/{file.path.name}"
        self.closed.append(
            StagedFile(staged, final, file.rows, file.size, min(file.times), max(file.times))
        )
        self.files, self._file = self.files + 1, None


class _OpenFile:
    def __init__(self, path: Path, day: int, schema: pa.Schema, options: dict[str, object]) -> None:
        self.path, self.day, self.rows = path, day, 0
        self.times: list[int] = []
        self.positions: list[int] = []
        self._sink = pa.OSFile(str(path), "wb")
        try:
            self._writer = pq.ParquetWriter(
                self._sink, schema, store_schema=False, write_batch_size=16_384, **options
            )
        except BaseException:
            self._sink.close()
            disk.discard(path)
            raise

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def write(self, group: pa.Table, times: Ints, positions: Ints) -> None:
        self._writer.write_table(group, row_group_size=len(group))
        if hasattr(os, "posix_fadvise"):
            # This starts the write-back now, so the sync at the end has little left to wait for.
            os.posix_fadvise(self._sink.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.rows += len(group)
        self.times += [int(times.min()), int(times.max())]
        self.positions += [int(positions.min()), int(positions.max())]

    def close(self, schema: pa.Schema, footer: dict[str, str]) -> None:
        # Readers get the plain schema, with units, and not the one with dictionaries in it.
        embedded = base64.b64encode(schema.with_metadata(footer).serialize())
        self._writer.add_key_value_metadata({**footer, "ARROW:schema": embedded})
        self._writer.close()
        self._sink.close()
        disk.sync(self.path)

    def abandon(self) -> None:
        disk.discard(self.path)
        with suppress(OSError, pa.ArrowException):
            self._writer.close()
        self._writer.is_open = False
        with suppress(OSError):
            self._sink.close()
