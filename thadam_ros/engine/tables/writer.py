"""A chain: one table of one recording, from its cursor to its staged files."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.engine.tables.advice import floods
from thadam_ros.engine.tables.processor import ProcessedBatch, TableProcessor
from thadam_ros.model.arrays import from_ipc
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.counts import Rejects
from thadam_ros.store import quarantine
from thadam_ros.store.catalog import Checkpoint
from thadam_ros.store.layout import Layout
from thadam_ros.store.options import ParquetOptions
from thadam_ros.store.parquet_writer import Destination, ParquetWriter
from thadam_ros.system.disk import Budget
from thadam_ros.version import FORMAT_VERSION, VERSION

MAX_HELD_BYTES = 48 * 2**20
_FLOOD_ROWS = 100


@dataclass(frozen=True)
class Output:
    """Where chains write. `folders` gives each table's, by its name, relative to `root`."""

    root: Path
    staging: str
    folders: Mapping[str, str]
    config_hash: str
    quarantine: Budget


class Chain:
    """After any error, discard it and build another from the last checkpoint."""

    def __init__(
        self, table: TablePlan, context: DatasetContext, output: Output, start: Checkpoint
    ) -> None:
        self.table, self.cursor = table, start.cursor
        self.counts = copy.deepcopy(start.counts)
        self._context, self._output, self._start = context, output, replace(start, states={})
        self._stages = TableProcessor(table, context, self.counts, start.states)
        self._footer = {
            "thadam.version": VERSION,
            "thadam.format_version": str(FORMAT_VERSION),
            "thadam.dataset": table.id,
            "thadam.config_hash": output.config_hash,
            "thadam.enrichment_hash": table.enrichment_hash,
        }
        self._rows = self._writer(
            output.folders[table.name], table.layout, table.sink.config, self.counts.files
        )
        self._rejects: ParquetWriter | None = None
        self._carry_key = f"rows:{table.settings}"
        if self._carry_key in start.states:
            self._rows.add(from_ipc(start.states[self._carry_key]))

    def _writer(
        self, folder: str, layout: Layout, options: ParquetOptions, files: int
    ) -> ParquetWriter:
        where = Destination(
            self._output.root, self._output.staging, folder, self._context.recording
        )
        return ParquetWriter(where, layout, options, self._footer, files)

    @property
    def _writers(self) -> list[ParquetWriter]:
        return [self._rows, self._rejects] if self._rejects else [self._rows]

    @property
    def has_full_file(self) -> bool:
        return any(writer.closed for writer in self._writers)

    def relabel(self, config_hash: str) -> None:
        self._footer["thadam.config_hash"] = config_hash

    def is_at(self, checkpoint: Checkpoint) -> bool:
        """Whether a new checkpoint would say nothing that this one does not."""
        same = (self.cursor, self.counts) == (checkpoint.cursor, checkpoint.counts)
        return same and self._carry_key not in checkpoint.states

    def feed(self, matched: MessageBatch) -> None:
        """Process those of the table's messages that are past the cursor."""
        self.compute(matched)()

    def compute(self, matched: MessageBatch) -> Callable[[], None]:
        """The first half of `feed`. It returns the second, which can be left to another thread."""
        if not len(batch := matched.after(self.cursor)):
            return lambda: None
        produce = self._stages.process(batch)
        self.cursor = int(batch.position[-1])
        return partial(self._store, produce, batch if produce.rejects else None)

    def finish(self, first_step: int = 0) -> None:
        """Emit the open windows of the steps from `first_step` on."""
        self._store(self._stages.finish(first_step), None)

    def _store(self, produce: ProcessedBatch, batch: MessageBatch | None) -> None:
        for rows in produce.rows:
            self._rows.add(rows)
        self._quarantine(produce.rejects, batch)
        self._quarantine(produce.rejected_windows, None)

    def _quarantine(self, rejects: Sequence[Rejects], batch: MessageBatch | None) -> None:
        if not rejects:
            return
        table = self.table
        for part in rejects:
            self.counts.errors[part.code] += len(part.position)
            self._context.warn(
                f"{table.id}: some input is quarantined: {part.reason} [{part.code}]"
            )
        rows = quarantine.reject_rows(rejects, batch, table.id, self._context.recording.name)
        kept = quarantine.admit(rows, self._output.quarantine)
        if len(kept) < len(rows):
            self.counts.unstored_rejects += len(rows) - len(kept)
            self._context.warn("the quarantine is at its max_disk, so rejects are now only counted")
        if len(kept):
            self._rejects = self._rejects or self._writer(
                f"quarantine/{table.name}",
                Layout(quarantine.COLUMNS, table.sink.config.dialect),
                ParquetOptions(compression=table.sink.config.compression),
                self.counts.quarantine_files,
            )
            self._rejects.add(kept)

    def checkpoint(self, everything: bool = True, finished: bool = False) -> Checkpoint:
        """Close the files. The caller commits the result, or discards it with this chain."""
        states = {} if finished else self._stages.save()
        if carried := self._rows.seal(everything):
            states[self._carry_key] = carried
        self.counts.files = self._rows.files
        if self._rejects:
            self._rejects.seal(everything=True)
            self.counts.quarantine_files = self._rejects.files
        segments = [segment for writer in self._writers for segment in writer.closed]
        for writer in self._writers:
            writer.closed = []
        if finished or self.counts.written >= _FLOOD_ROWS:
            for warning in floods(self.table, self.counts):
                self._context.warn(warning)
        return replace(
            self._start,
            cursor=self.cursor,
            finished=finished,
            counts=copy.deepcopy(self.counts),
            unreadable=self._start.unreadable | self._stages.dataset.unreadable,
            states=states,
            segments=segments,
        )

    def discard(self) -> None:
        for writer in self._writers:
            writer.discard()

    @property
    def held_bytes(self) -> int:
        return sum(writer.held_bytes for writer in self._writers)

    def spill(self) -> None:
        for writer in self._writers:
            writer.spill()


def over_memory_budget(chains: Sequence[Chain]) -> list[Chain]:
    """The chains that should spill, so that the rows held by all stay within one budget."""
    held, chosen = sum(chain.held_bytes for chain in chains), []
    if held > MAX_HELD_BYTES:
        for chain in sorted(chains, key=lambda chain: -chain.held_bytes):
            if held <= MAX_HELD_BYTES // 2:
                break
            chosen.append(chain)
            held -= chain.held_bytes
    return chosen
