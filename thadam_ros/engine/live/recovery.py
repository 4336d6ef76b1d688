"""Working from a WAL with no source running: `recover` and `replay`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from thadam_ros.bags.split import Wanted
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.engine.live.capture import EPOCH_NOTE, open_tables
from thadam_ros.engine.live.live_tables import SETTINGS_NOTE
from thadam_ros.engine.offline.conversion import Conversion, Request, Result
from thadam_ros.engine.offline.recording import Control, RecordingRun, Selection
from thadam_ros.engine.tables.routing import by_origin
from thadam_ros.engine.tables.writer import Output
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import MessageBatch, RecordingId
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.model.options import digest
from thadam_ros.store.catalog import Catalog
from thadam_ros.store.folder import STAGING, DataFolder
from thadam_ros.system.disk import Budget
from thadam_ros.wal.log import WalReader, list_files


def recover(data_dir: Path, close_windows: bool = False) -> Result:
    """Turn what is left in the WAL into Parquet, under the settings that captured it."""
    Catalog(data_dir, writable=False).close()
    with DataFolder(data_dir) as folder:
        result = Result(folder.root)
        if not folder.note(SETTINGS_NOTE):
            return result
        _, live = open_tables(folder, None)
        before = sum(table.checkpoint.counts.written for table in live.tables)
        try:
            live.advance()
            if close_windows:
                live.close_windows()
            live.commit(live.tables)
            live.trim()
        finally:
            live.discard()
        if troubles := [f"{t.plan.name}: {t.trouble}" for t in live.tables if t.trouble]:
            raise ThadamError("\n".join(troubles))
        result.tables = {t.output.folders[t.plan.name]: t.checkpoint.counts for t in live.tables}
        result.added_rows = sum(counts.written for counts in result.tables.values()) - before
        result.problems = live.damage
        return result


class WalRecording:
    """What a data folder's WAL retains. It is only read, so the node may be running."""

    def __init__(self, data_dir: Path) -> None:
        with closing(Catalog(data_dir, writable=False)) as catalog:
            epoch, settings = catalog.note(EPOCH_NOTE), catalog.note(SETTINGS_NOTE)
        self.files = [file for file in list_files(data_dir / "wal") if file.frames]
        if not epoch or not self.files:
            raise UsageError(f"{data_dir} has no WAL to replay; set wal.retain_for to keep one")
        self.id = RecordingId(settings["options"]["pipeline"]["node_id"], bytes.fromhex(epoch))
        self.problems: list[str] = []
        self.progress = 0.0

    def batches(self, after: int, wanted: Wanted, batch_bytes: int) -> Iterator[MessageBatch]:
        reader = WalReader(self.problems.append)
        for done, file in enumerate(self.files):
            self.progress = done / len(self.files)
            yield from reader.batches([file], after, batch_bytes)


def replay(
    data_dir: Path, pipeline: Pipeline, output: Path, overwrite: bool, control: Control
) -> Result:
    """Run the retained WAL through `pipeline`. Rows get the event IDs that they got live."""
    if output.resolve() == data_dir.resolve():
        raise UsageError("replay writes to another folder than the one it reads; change -o")
    if not pipeline.tables:
        raise UsageError("the pipeline has no datasets to replay into; add some")
    wal = WalRecording(data_dir)
    span = wal.files[0].first_frame, wal.files[-1].end
    tables = [(table, digest(table.settings, span)) for table in pipeline.tables]
    request = Request(wal.id, data_dir.absolute(), tables)
    with DataFolder(output) as folder:
        conversion = Conversion(pipeline, folder, [request], overwrite)
        conversion.begin()
        plans = {table.name: table for table in pipeline.tables}
        quarantine = Budget(folder.root / "quarantine", pipeline.options.quarantine.max_disk)
        if starts := conversion.unfinished(request):
            RecordingRun(
                wal,
                Selection(by_origin(pipeline)),
                DatasetContext(
                    wal.id,
                    pipeline.options.pipeline.node_id or wal.id.title,
                    Definitions(),
                    conversion.warn,
                ),
                Output(folder.root, STAGING, conversion.folders, pipeline.config_hash, quarantine),
                pipeline.options.pipeline.min_free_disk,
                lambda checkpoints: conversion.commit(wal.id, checkpoints, wal.problems),
                control,
            ).run([(plans[start.key.table], start) for start in starts])
        return conversion.result(control.stop.is_set())
