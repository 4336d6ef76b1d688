"""Writing rows to staged Parquet files. Nothing here is visible to readers until a commit."""

from __future__ import annotations

import base64
import math
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.arrays import Ints, concat_rows, from_ipc, to_ipc, to_numpy
from thadam_ros.model.batch import RecordingId
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.times import DAY, LATEST, date_of
from thadam_ros.store.footers import RANGE_KEY, file_name
from thadam_ros.store.layout import Layout
from thadam_ros.store.options import ParquetOptions
from thadam_ros.store.records import FileEntry, StagedFile, TableKey
from thadam_ros.system import disk
from thadam_ros.timing.survey import Survey, surveyed_columns

_ARRAY_OVERHEAD = 500
"""What one small Arrow array costs beyond its buffers."""
_FEW_BATCHES = 8
"""Up to this many are written as they are. More are quicker to write once they are joined."""
_PAGES = {"write_batch_size": 32_768, "data_page_size": 2**18}
"""A page is copied several times as it is written, which is quicker while it is in the cache."""
_SCRATCH_GROUP_BYTES = 2 * 2**20
"""A file that is read once gains less from large groups than it costs to get their memory."""


@dataclass(frozen=True)
class Destination:
    """Where one table's files go. `staging` and `folder` are relative to `root`."""

    root: Path
    staging: str
    folder: str
    key: TableKey
    recording: RecordingId
    is_scratch: bool = False
    """Whether its files are read once and thrown away, and so need never reach the disk."""

    def new_staged_path(self, suffix: str) -> Path:
        """A name in staging that no other file has."""
        return self.root / self.staging / f"{uuid.uuid4().hex}{suffix}"

    def final_path(self, day: int, number: int) -> str:
        """Where the table's file of this number goes, given its rows' day since 1970."""
        return f"{self.folder}/{PARTITION}={date_of(day * DAY)}/{file_name(self.recording, number)}"


class ParquetWriter:
    """Buffers rows into row groups, and closes a file when it is full or the day changes."""

    def __init__(
        self,
        destination: Destination,
        layout: Layout,
        options: ParquetOptions,
        footer: Callable[[], Mapping[str, str]],
        files_so_far: int,
    ) -> None:
        self.file_count = files_so_far
        self.closed: list[StagedFile] = []
        self.held_bytes = 0
        """The memory taken by rows that are neither written nor spilled."""
        self._destination = destination
        self._layout = layout
        self._options = options
        self._footer = footer
        self._group_bytes = min(options.row_group_bytes, options.rotation.max_bytes)
        if destination.is_scratch:
            self._group_bytes = min(self._group_bytes, _SCRATCH_GROUP_BYTES)
        self._held: list[pa.RecordBatch] = []
        self._spill_path = destination.new_staged_path(".spill")
        self._spilled_sizes: list[int] = []
        self._waiting_rows = 0
        self._waiting_bytes = 0
        self._file: OpenFile | None = None

    def add(self, rows: pa.RecordBatch) -> None:
        """Take more rows, and write as many row groups as they complete."""
        size = rows.get_total_buffer_size()
        self._held.append(rows)
        self._waiting_rows += len(rows)
        self._waiting_bytes += size
        self.held_bytes += size + _ARRAY_OVERHEAD * rows.num_columns
        while self._waiting_rows and self._has_full_group():
            self._write_group()

    def spill(self) -> None:
        """Move the held rows to disk, so that many slow tables still get full row groups."""
        if self._held:
            with self._spill_path.open("ab") as stream:
                self._spilled_sizes.append(stream.write(to_ipc(concat_rows(self._held))))
            self._held = []
            self.held_bytes = 0

    def seal(self, everything: bool) -> bytes | None:
        """Close the open file.

        Unless `everything`, rows that would only begin a new file are left for it, and returned
        so that they can be saved with the cursor.
        """
        while self._waiting_rows and (everything or self._file):
            self._write_group()
        self._close_file()
        return to_ipc(concat_rows(self._waiting())) if self._waiting_rows else None

    def take_closed(self) -> list[StagedFile]:
        """Hand the closed files over to the caller, who commits or deletes them."""
        closed = self.closed
        self.closed = []
        return closed

    def discard(self) -> None:
        """Delete all that has not been handed over."""
        if self._file:
            self._file.abandon()
            self._file = None
        disk.discard(self._spill_path)
        for file in self.take_closed():
            disk.discard(self._destination.root / file.staged)

    def _has_full_group(self) -> bool:
        return self._waiting_bytes >= self._group_bytes or self._waiting_rows >= self._room()

    def _room(self) -> float:
        """How many more rows the file may take."""
        written = self._file.rows if self._file else 0
        return (self._options.rotation.max_rows or math.inf) - written

    def _waiting(self) -> list[pa.RecordBatch]:
        """All the unwritten rows, with the spilled ones back in memory."""
        if self._spilled_sizes:
            with self._spill_path.open("rb") as stream:
                self._held[:0] = [from_ipc(stream.read(size)) for size in self._spilled_sizes]
            self._spill_path.unlink()
            self._spilled_sizes = []
        return self._held

    def _write_group(self) -> None:
        waiting = self._waiting()
        if len(waiting) > _FEW_BATCHES:
            waiting = [concat_rows(waiting)]
        rows = pa.Table.from_batches(waiting)
        times = _integers(rows["_log_time"])
        day = self._file.day if self._file else int(times[0]) // DAY
        same_day = (times >= day * DAY) & (times <= min((day + 1) * DAY - 1, LATEST))
        if not same_day.any():
            self._close_file()
            return
        if not same_day.all():
            rows = rows.take(np.argsort(~same_day, kind="stable"))

        groups = max(self._waiting_bytes // self._group_bytes, 1)
        count = int(min(same_day.sum(), self._room(), math.ceil(len(rows) / groups)))
        file = self._write(rows.slice(0, count), day)
        self._held = rows.slice(count).to_batches() if count < len(rows) else []
        self._waiting_rows -= count
        self._waiting_bytes = self._waiting_bytes * self._waiting_rows // len(rows)
        self.held_bytes = self._waiting_bytes
        if not self._room() or file.size >= self._options.rotation.max_bytes:
            self._close_file()

    def _write(self, rows: pa.Table, day: int) -> OpenFile:
        group = self._layout.for_writing(rows)
        if self._file is None:
            path = self._destination.new_staged_path(".staged")
            options = self._layout.writer_options(group, self._options.compression)
            self._file = OpenFile(path, day, group.schema, options, self._destination.is_scratch)
        self._file.write(group)
        self._file.widen(_integers(rows["_log_time"]), _integers(rows["_position"]))
        if "_topic" in group.schema.names:  # Rejects are no part of a timeline.
            times = group.select(surveyed_columns(group.schema)).combine_chunks()
            self._file.survey.add_rows(times.to_batches()[0])
        return self._file

    def _close_file(self) -> None:
        file = self._file
        if file is None:
            return
        destination = self._destination
        first = min(file.positions)
        last = max(file.positions)
        footer = {
            **self._footer(),
            "thadam.schema_fp": self._layout.fingerprint,
            RANGE_KEY: f"{destination.recording.name}:{first}-{last}",
        }
        file.close(self._layout.schema, footer)
        entry = FileEntry(
            destination.final_path(file.day, self.file_count),
            destination.key,
            file.rows,
            file.size,
            min(file.times),
            max(file.times),
            first,
            last,
            survey=file.survey.save(),
        )
        self.closed.append(StagedFile(f"{destination.staging}/{file.path.name}", entry))
        self.file_count += 1
        self._file = None


def _integers(column: pa.ChunkedArray) -> Ints:
    return np.concatenate([to_numpy(chunk) for chunk in column.chunks])


class OpenFile:
    """One Parquet file being written, and the extremes of its row groups' times and positions."""

    def __init__(
        self,
        path: Path,
        day: int,
        schema: pa.Schema,
        options: dict[str, object],
        is_scratch: bool = False,
    ) -> None:
        self.path = path
        self._sync = None if is_scratch else disk.SyncAhead(path)
        self.day = day
        self.rows = 0
        self.times: list[int] = []
        self.positions: list[int] = []
        self.survey = Survey()
        self._sink = pa.OSFile(str(path), "wb")
        try:
            self._writer = pq.ParquetWriter(
                self._sink, schema, store_schema=False, **_PAGES, **options
            )
        except BaseException:
            self._sink.close()
            disk.discard(path)
            raise

    @property
    def size(self) -> int:
        """The bytes written so far."""
        return self.path.stat().st_size

    def write(self, group: pa.Table) -> None:
        """Add one row group."""
        self._writer.write_table(group, row_group_size=len(group))
        if self._sync:
            self._sync.note_size(self._sink.tell())
        self.rows += len(group)

    def widen(self, times: Ints, positions: Ints) -> None:
        """Take note of the log times and the positions of a row group."""
        self.times += [int(times.min()), int(times.max())]
        self.positions += [int(positions.min()), int(positions.max())]

    def close(self, schema: pa.Schema, footer: dict[str, str]) -> None:
        """Finish the file and sync it."""
        # Readers get the plain schema, with units, and not the one with dictionaries in it.
        embedded = base64.b64encode(schema.with_metadata(footer).serialize())
        self._writer.add_key_value_metadata({**footer, "ARROW:schema": embedded})
        self._writer.close()
        self._sink.close()
        if self._sync:
            self._sync.finish()

    def abandon(self) -> None:
        """Delete it."""
        if self._sync:
            self._sync.abandon()
        disk.discard(self.path)
        with suppress(OSError, pa.ArrowException):
            self._writer.close()
        self._writer.is_open = False
        with suppress(OSError):
            self._sink.close()
