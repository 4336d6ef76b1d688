"""Running what a WAL retains through another pipeline."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from thadam_ros.bags.split import BATCH_BYTES, Needs
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.conversion.commits import Conversion, Request
from thadam_ros.conversion.runner import run_recording
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.incidents.time_range import TimeRange
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import START, MessageBatch
from thadam_ros.model.counts import Control, Result
from thadam_ros.model.errors import Problem, UsageError, Warnings
from thadam_ros.model.options import digest
from thadam_ros.model.times import LATEST
from thadam_ros.signals.facts import facts_in
from thadam_ros.store.catalog import Catalog
from thadam_ros.store.folder import STAGING, DataFolder
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.records import RecordingEntry
from thadam_ros.tables.live import by_origin
from thadam_ros.tables.output import ParquetOutput
from thadam_ros.tables.table import TableSetup
from thadam_ros.wal.reader import WalReader, list_files


class WalRecording:
    """What a data folder's WAL retains. It is only read, so the node may be running."""

    def __init__(self, data_dir: Path) -> None:
        with Catalog(data_dir, writable=False) as catalog:
            settings = catalog.live_settings()
            recordings = catalog.recordings()
        self.files = [file for file in list_files(data_dir / "wal") if file.frames]
        if not settings or not self.files:
            raise UsageError(f"{data_dir} has no WAL to replay; set wal.retain_for to keep one")
        self.id = recordings[settings.epoch].id
        self.problems: list[Problem] = []
        self.progress = 0.0

    def batches(
        self, after: int, needs: Needs, batch_bytes: int, until: int
    ) -> Iterator[MessageBatch]:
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
    wal = WalRecording(data_dir)
    if pipeline.is_automatic:
        pipeline = AutoDatasets(data_dir, {}).merged(pipeline)
    if not pipeline.tables:
        raise UsageError("the pipeline has no datasets to replay into; add some")
    span = (wal.files[0].first_frame, wal.files[-1].end)
    request = Request(
        RecordingEntry(wal.id.epoch.hex(), wal.id.title, data_dir.absolute()),
        {table: digest(table.settings, span) for table in pipeline.tables},
    )
    node_id = pipeline.options.pipeline.node_id or wal.id.title
    plans = {table.name: table for table in pipeline.tables}
    with DataFolder(output) as folder:
        Inventory(folder).complete()
        conversion = Conversion(pipeline, folder, [request], overwrite)
        conversion.begin()
        starts = [(plans[start.key.table], start) for start in conversion.start(request)]
        facts = facts_in(
            lambda needs: WalRecording(data_dir).batches(START, needs, BATCH_BYTES, LATEST),
            Definitions(),
        )
        setup = TableSetup(
            DatasetContext(wal.id, node_id, Definitions(), Warnings(), facts),
            ParquetOutput(folder.root, STAGING, conversion.folders, pipeline, node_id),
        )
        run = run_recording(wal, starts, setup, by_origin(pipeline), TimeRange(), control)
        with closing(run):
            for checkpoints in run:
                recording = conversion.recording(request).with_problems(wal.problems)
                conversion.commit(recording, checkpoints)
        return conversion.finish(control.stop.is_set())
