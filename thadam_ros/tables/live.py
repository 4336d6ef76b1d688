"""The pipeline that is being captured, its tables, and how reloads and new topics change it."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagSource, MqttSource
from thadam_ros.config.tables import TablePlan
from thadam_ros.config.topics import live_selection
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.generate.proposals import History
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import Channel, MessageBatch, RecordingId
from thadam_ros.model.errors import Code, Problem, ThadamError, UsageError, Warnings
from thadam_ros.model.facts import RecordingFacts
from thadam_ros.store.folder import STAGING, Folder
from thadam_ros.store.records import Checkpoint, TableKey
from thadam_ros.tables.live_recording import LiveRecording
from thadam_ros.tables.output import ParquetOutput
from thadam_ros.tables.processor import stage_of
from thadam_ros.tables.schemas import check_schemas, register_schemas, resume_schemas
from thadam_ros.tables.table import Table, TableSetup
from thadam_ros.tables.table_set import FromSource, TableSet
from thadam_ros.upload.uploader import check_not_inside
from thadam_ros.wal.log import Wal
from thadam_ros.wal.logs import Logs
from thadam_ros.wal.reader import LIVE_BATCH_BYTES, WalReader
from thadam_ros.wal.received import is_event
from thadam_ros.wal.scan import WalFile

log = logging.getLogger(__name__)


def live_plans(pipeline: Pipeline) -> list[TablePlan]:
    """The tables that live sources feed."""
    return [
        table
        for table in pipeline.tables
        if not isinstance(pipeline.sources[table.match.source], BagSource)
    ]


def with_generated(pipeline: Pipeline, automatic: AutoDatasets | None) -> Pipeline:
    """`pipeline` with the datasets that have been generated for it, if it wants any."""
    return automatic.merged(pipeline) if automatic and pipeline.is_automatic else pipeline


def configure_logs(logs: Logs, pipeline: Pipeline) -> None:
    """Give the logs a pipeline's budgets, and a ring if it needs one."""
    options = pipeline.options
    wants_ring = any(trigger.topics for trigger in options.triggers)
    logs.configure(options.pipeline.min_free_disk, options.incidents.ring_max_disk, wants_ring)


def check_can_start(pipeline: Pipeline, root: Path, history: History) -> None:
    """Raise for whatever would keep a pipeline from capturing into a folder with this history."""
    automatic = AutoDatasets(root, history) if pipeline.is_automatic else None
    check_schemas(root, history, live_plans(with_generated(pipeline, automatic)))
    for upload in pipeline.uploads.values():
        check_not_inside(upload, root)


def check_can_replace(old: Pipeline, new: Pipeline) -> None:
    """Raise UsageError if going from one pipeline to the other takes a restart."""
    fixed = {
        "node_id": (old.node_id, new.node_id),
        "wal": (old.options.wal, new.options.wal),
        "a bag source": (_bag_sources(old), _bag_sources(new)),
    }
    for what, (before, after) in fixed.items():
        if before != after:
            raise UsageError(f"{what} has changed, which takes a restart; put it back, or restart")
    if not new.is_live:
        raise UsageError("the pipeline has no live source any more; add one")


def _bag_sources(pipeline: Pipeline) -> list[BagSource]:
    return [source for source in pipeline.options.sources if isinstance(source, BagSource)]


class LivePipeline:
    """Keeps the running `tables` in step with the `pipeline`.

    It writes nothing. Its changes wait in the folder for the next commit, which saves all at once.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        folder: Folder,
        wal: Wal,
        recording: LiveRecording,
        cursor: int,
        facts: RecordingFacts,
    ) -> None:
        """Go on from the folder's checkpoints. A table that has none starts at `cursor`."""
        self.pipeline = pipeline
        self.recording = recording
        self.warn = Warnings(level=logging.DEBUG if folder.is_scratch else logging.WARNING)
        self._folder = folder
        self._wal = wal
        self._facts = facts
        self._epoch = recording.epoch

        plans = live_plans(pipeline)
        folders = resume_schemas(folder, plans)
        self.output = ParquetOutput(
            folder.root, STAGING, folders, pipeline, pipeline.node_id, folder.is_scratch
        )
        setup = self._setup(pipeline)
        stored = folder.catalog.checkpoints()
        tables = []
        for plan in plans:
            if checkpoint := stored.get(self._key(plan)):
                tables.append(Table(plan, setup, folder.catalog.with_states(checkpoint)))
            else:
                tables.append(self._start(plan, setup, Checkpoint(self._key(plan), "", cursor)))
        self.tables = TableSet(tables, by_origin(pipeline))
        self.recording.set_pipeline(pipeline)

    def adopt(self, pipeline: Pipeline, cursor: int) -> None:
        """Go on under `pipeline`. Steps that it changes write what they hold first.

        New tables start at `cursor`. Raises ConfigError, having changed nothing, if a table cannot
        follow its schema history.
        """
        plans = {plan.name: plan for plan in live_plans(pipeline)}
        folders = register_schemas(self._folder, list(plans.values()))
        stored = self._folder.catalog.checkpoints() | self._folder.pending_checkpoints()

        removed_in_error = [t for t in self.tables if t.error and t.plan.name not in plans]
        self.skip(removed_in_error, self._wal.files)
        kept = {}
        wound_up = {}
        for table in self.tables:
            name = table.plan.name
            if name in plans and self._stays(table, plans[name], folders):
                kept[name] = table
                table.plan = plans[name]  # It may share its topic with a new table.
            else:
                wound_up[name] = _wind_up(table, plans.get(name))
                self._folder.add_checkpoint(wound_up[name])

        self.output.configure(folders, pipeline)
        setup = self._setup(pipeline)
        tables = []
        for name, plan in plans.items():
            if name in kept:
                tables.append(kept[name])
            elif name in wound_up:
                tables.append(self._start(plan, setup, wound_up[name]))
            else:
                earlier = stored.get(self._key(plan)) or Checkpoint(self._key(plan), "")
                tables.append(self._start(plan, setup, replace(earlier, cursor=cursor)))
        self.pipeline = pipeline
        self.tables = TableSet(tables, by_origin(pipeline))
        self.recording.set_pipeline(pipeline)

    def skip(self, chosen: Sequence[Table], files: Sequence[WalFile]) -> None:
        """Move the chosen tables past these files, counting what they miss."""
        if not chosen or not files:
            return
        missed = dict.fromkeys(chosen, 0)
        after = min(table.checkpoint.cursor for table in chosen)
        # A reader of its own, so that the follower's keeps its place in the newest file.
        for batch in WalReader(self.recording.note_damage).batches(files, after, LIVE_BATCH_BYTES):
            for table, part in self.tables.route(batch).items():
                if table in missed:
                    missed[table] += len(part.after(table.checkpoint.cursor))
        for table, count in missed.items():
            table.skip(files[-1].end, count)
            self._folder.add_checkpoint(table.checkpoint)

    def _key(self, plan: TablePlan) -> TableKey:
        return TableKey(plan.sink.id, plan.id, self._epoch)

    def _setup(self, pipeline: Pipeline) -> TableSetup:
        recording = RecordingId(pipeline.node_id, bytes.fromhex(self._epoch))
        context = DatasetContext(recording, pipeline.node_id, Definitions(), self.warn, self._facts)
        return TableSetup(context, self.output, retries=True)

    def _start(self, plan: TablePlan, setup: TableSetup, checkpoint: Checkpoint) -> Table:
        start = replace(checkpoint, settings=plan.settings, files=())
        self._folder.add_checkpoint(start)
        return Table(plan, setup, start)

    def _stays(self, table: Table, plan: TablePlan, folders: Mapping[str, str]) -> bool:
        """Whether the new pipeline leaves this table as it is."""
        return (
            plan.settings == table.plan.settings
            and plan.sink == table.plan.sink
            and folders[plan.name] == self.output.folders[plan.name]
        )


def _wind_up(table: Table, successor: TablePlan | None) -> Checkpoint:
    """A table's last checkpoint under its settings, with the states that its successor can use."""
    if table.error and successor:
        log.warning("%s is behind, so its backlog gets the new settings", table.plan.name)
    # Each key covers the stages before it too, so those that are shared come first.
    kept = set(table.plan.stage_keys).intersection(successor.stage_keys if successor else ())
    kept_steps = max(len(kept) - 1, 0)
    table.retry(at_once=True)
    if table.writer:
        try:
            table.writer.finish(first_step=kept_steps)
            last = table.writer.checkpoint()
        except Exception as error:
            table.fail(error)
        else:
            states = {name: state for name, state in last.states.items() if stage_of(name) in kept}
            return replace(last, states=states)
    log.error("%s could not be finished under its old settings", table.plan.name)
    return table.checkpoint


class NewTopics:
    """Samples each ROS channel when it first appears, and adds its dataset to the live pipeline."""

    def __init__(self, live: LivePipeline, automatic: AutoDatasets | None) -> None:
        self.left_out: Mapping[str, str] = {}
        """A line on each topic that is received and has no table. It is replaced whole."""
        self._live = live
        self._automatic = automatic
        self._definitions = Definitions()
        self._sampled: set[Channel] = set()

    def restart(self, automatic: AutoDatasets | None) -> None:
        """Look at every channel afresh, since the pipeline has been read again."""
        self._automatic = automatic
        self._sampled.clear()
        self.left_out = {}

    def add_datasets(self, batch: MessageBatch, cursor: int) -> None:
        """Give the new channels of `batch` their tables, which start at `cursor`, before it."""
        if not (self._automatic and self._live.pipeline.is_automatic):
            return
        samples = self._sample_new_channels(batch)
        if not samples:
            return
        try:
            pipeline, problems = self._automatic.extended(self._live.pipeline, samples)
            if pipeline is not self._live.pipeline:
                self._live.adopt(pipeline, cursor)
        except ThadamError as error:
            topics = [sample.channel.topic for sample in samples]
            problems = [Problem(Code.LEFT_OUT, f"{t} gets no dataset: {error}", t) for t in topics]
        with suppress(OSError):  # The next commit tries again.
            if not self._live.output.is_scratch:
                self.save()
        for problem in problems:
            self._live.warn(problem)
            self._live.recording.add_problem(replace(problem, code=Code.NOT_CAPTURED))
        tables = self._live.pipeline.tables
        for channel in (sample.channel for sample in samples if problems):
            if not any(table.takes(channel) for table in tables):
                line = f"{channel.topic} is received, but has no table; the log says why"
                self.left_out = {**self.left_out, channel.topic: line}

    def save(self) -> None:
        """Write the generated datasets to their file, unless it has them all."""
        if self._automatic:
            self._automatic.save()

    def _sample_new_channels(self, batch: MessageBatch) -> list[TopicSample]:
        samples = []
        selection = None
        for index in batch.counts():
            channel = batch.channels[index]
            if channel not in self._sampled and not channel.origin:
                self._sampled.add(channel)
                selection = selection or live_selection(self._live.pipeline)
                if selection.is_only_followed(channel):
                    continue
                sample = TopicSample.of(channel, self._definitions)
                sample.observe(batch.keep(batch.channel == index), self._definitions)
                samples.append(sample)
        return samples


def by_origin(pipeline: Pipeline) -> FromSource:
    """Routing for the WAL, where MQTT channels name their source and ROS channels name none."""

    def delivers(source_id: str, channel: Channel) -> bool:
        source = pipeline.sources[source_id]
        if isinstance(source, MqttSource):
            is_foreign = bool(channel.origin) and channel.origin not in pipeline.sources
            return (is_foreign and not is_event(channel)) or channel.origin == source_id
        return not channel.origin and source.config.selects(channel.topic)

    return delivers
