"""Where a table's rows go: to staged Parquet files, or into memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import pyarrow as pa

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.model.constants import Constants
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.options import format_size
from thadam_ros.store import quarantine
from thadam_ros.store.footers import CONSTANTS_KEY, DROPS_ROWS_KEY, NODE_KEY
from thadam_ros.store.layout import Layout
from thadam_ros.store.options import ParquetOptions
from thadam_ros.store.parquet_writer import Destination, ParquetWriter
from thadam_ros.store.records import QUARANTINE, StagedFile, TableKey
from thadam_ros.system import disk
from thadam_ros.system.disk import Budget, NoRoomError
from thadam_ros.tables.processor import ProcessedBatch
from thadam_ros.version import PARQUET_FORMAT, VERSION


class Sealed(NamedTuple):
    """A table's finished files, and any rows that wait for its next file."""

    files: tuple[StagedFile, ...] = ()
    carried: bytes | None = None


class TableOutput:
    """Takes one table's rows. By default there are no files, so there is nothing to manage."""

    def add(self, batch: ProcessedBatch) -> None:
        """Take the next rows and rejects."""
        raise NotImplementedError

    @property
    def held_bytes(self) -> int:
        """The memory that `spill` would free."""
        return 0

    @property
    def has_full_file(self) -> bool:
        """Whether a file is ready to be committed."""
        return False

    def spill(self) -> None:
        """Move the rows that wait for a row group out of memory."""

    def seal(self, everything: bool) -> Sealed:
        """Hand over the files. Unless `everything`, no file is begun only to be closed."""
        return Sealed()

    def discard(self) -> None:
        """Delete all that has not been handed over."""


class Output(Protocol):
    """Where all the tables of one run go."""

    def open(
        self,
        plan: TablePlan,
        key: TableKey,
        context: DatasetContext,
        counts: TableCounts,
        constants: Constants,
    ) -> TableOutput:
        """A table's output, which adds its files to `counts`. Each gets the `constants` so far."""

    def check_room(self) -> None:
        """Raise NoRoomError if a conversion must not write any more."""


class ParquetOutput:
    """Staged files in a data folder. `folders` gives each table's, by the table's name.

    `node_id` is the robot's name, if the rows are known to be from it.
    """

    def __init__(
        self,
        root: Path,
        staging: str,
        folders: Mapping[str, str],
        pipeline: Pipeline,
        node_id: str | None,
        is_scratch: bool = False,
    ) -> None:
        self.root = root
        self.is_scratch = is_scratch
        self.staging = staging
        self.node_id = node_id
        self.quarantine = Budget(partial(disk.bytes_under, root / QUARANTINE), 0)
        self.configure(folders, pipeline)

    def configure(self, folders: Mapping[str, str], pipeline: Pipeline) -> None:
        """Write under this pipeline from now on. Files that are open get its hash too."""
        self.folders = folders
        self.config_hash = pipeline.config_hash
        self.quarantine.limit = pipeline.options.quarantine.max_disk
        self.quarantine.recount()
        self._min_free = pipeline.options.pipeline.min_free_disk

    def open(
        self,
        plan: TablePlan,
        key: TableKey,
        context: DatasetContext,
        counts: TableCounts,
        constants: Constants,
    ) -> TableOutput:
        return _ParquetFiles(self, plan, key, context, counts, constants)

    def check_room(self) -> None:
        free = disk.free_bytes(self.root)
        if free < self._min_free:
            raise NoRoomError(
                f"{self.root} has {format_size(free)} free, which is below min_free_disk "
                f"({format_size(self._min_free)}); make room and run again [disk.low]"
            )


class _ParquetFiles(TableOutput):
    """The files of one table, and of its quarantine."""

    def __init__(
        self,
        output: ParquetOutput,
        plan: TablePlan,
        key: TableKey,
        context: DatasetContext,
        counts: TableCounts,
        constants: Constants,
    ) -> None:
        self._constants = constants
        self._output = output
        self._plan = plan
        self._warn = context.warn
        self._node_id = output.node_id
        self._counts = counts
        self._destination = Destination(
            output.root,
            output.staging,
            output.folders[plan.name],
            key,
            context.recording,
            output.is_scratch,
        )
        self._rows = ParquetWriter(
            self._destination, plan.layout, plan.sink.config, self._footer, counts.files
        )
        self._rejects: ParquetWriter | None = None

    def _footer(self) -> dict[str, str]:
        thinned = self._counts.filtered or self._counts.aggregated
        optional = {
            DROPS_ROWS_KEY: "true" if thinned else None,
            NODE_KEY: self._node_id,
            CONSTANTS_KEY: self._constants.encode(),
        }
        return {key: value for key, value in optional.items() if value} | {
            "thadam.version": VERSION,
            "thadam.format_version": str(PARQUET_FORMAT),
            "thadam.dataset": self._plan.id,
            "thadam.config_hash": self._output.config_hash,
            "thadam.enrichment_hash": self._plan.enrichment_hash,
        }

    @property
    def _writers(self) -> list[ParquetWriter]:
        return [self._rows, self._rejects] if self._rejects else [self._rows]

    def add(self, batch: ProcessedBatch) -> None:
        for rows in batch.rows:
            self._rows.add(rows)
        for part in batch.rejects:
            self._warn(f"{self._plan.id}: some input is quarantined: {part.reason} [{part.code}]")
        for rows in batch.quarantined:
            kept = quarantine.admit(rows, self._output.quarantine)
            if len(kept) < len(rows):
                self._counts.unstored_rejects += len(rows) - len(kept)
                self._warn("the quarantine is at its max_disk, so rejects are now only counted")
            if len(kept):
                self._rejects_writer().add(kept)

    def _rejects_writer(self) -> ParquetWriter:
        if self._rejects is None:
            options = self._plan.sink.config
            self._rejects = ParquetWriter(
                replace(self._destination, folder=f"{QUARANTINE}/{self._plan.name}"),
                Layout(quarantine.COLUMNS, options.dialect),
                ParquetOptions(compression=options.compression),
                self._footer,
                self._counts.quarantine_files,
            )
        return self._rejects

    @property
    def held_bytes(self) -> int:
        return sum(writer.held_bytes for writer in self._writers)

    @property
    def has_full_file(self) -> bool:
        return any(writer.closed for writer in self._writers)

    def spill(self) -> None:
        for writer in self._writers:
            writer.spill()

    def seal(self, everything: bool) -> Sealed:
        carried = self._rows.seal(everything)
        self._counts.files = self._rows.file_count
        if self._rejects:
            self._rejects.seal(everything=True)
            self._counts.quarantine_files = self._rejects.file_count
        files = tuple(file for writer in self._writers for file in writer.take_closed())
        return Sealed(files, carried)

    def discard(self) -> None:
        for writer in self._writers:
            writer.discard()


class MemoryOutput:
    """Keeps each table's rows in `rows`, by the table's name. Rejects only get a warning."""

    def __init__(self) -> None:
        self.rows: defaultdict[str, list[pa.RecordBatch]] = defaultdict(list)

    def open(
        self,
        plan: TablePlan,
        key: TableKey,
        context: DatasetContext,
        counts: TableCounts,
        constants: Constants,
    ) -> TableOutput:
        return _MemoryRows(self.rows[plan.name], context.warn)

    def check_room(self) -> None:
        """The caller has asked for all of it in memory."""


class _MemoryRows(TableOutput):
    """The rows of one table, added to a list."""

    def __init__(self, rows: list[pa.RecordBatch], warn: Callable[[str], None]) -> None:
        self._rows = rows
        self._warn = warn

    def add(self, batch: ProcessedBatch) -> None:
        self._rows += batch.rows
        for part in batch.rejects:
            self._warn(f"{part.topic[0]}: some messages are left out: {part.reason}")
