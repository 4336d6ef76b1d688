"""Following the WAL with every table of a live pipeline. Not for two threads at once."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagSource
from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.engine.live.live_table import LiveTable
from thadam_ros.engine.live.topic_counts import (
    TOPICS_NOTE,
    TopicCount,
    add_counts,
    as_dropped,
    counts_from_note,
    counts_to_note,
)
from thadam_ros.engine.tables.routing import Router, by_origin
from thadam_ros.engine.tables.schemas import register_schemas
from thadam_ros.engine.tables.writer import Output, over_memory_budget
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import START, Channel, MessageBatch, RecordingId
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import SECOND
from thadam_ros.model.warnings import Warnings
from thadam_ros.store.budgets import SinkBudgets
from thadam_ros.store.catalog import Checkpoint, TableKey
from thadam_ros.store.folder import STAGING, DataFolder
from thadam_ros.store.parquet_writer import StagedFile
from thadam_ros.system import disk
from thadam_ros.wal.log import Wal, WalFile, WalReader, end_of_frame

log = logging.getLogger(__name__)

SETTINGS_NOTE = "settings"
BATCH_BYTES = 8 * 2**20
"""Small enough that no one call on a batch holds the GIL against a drain for long."""


def live_plans(pipeline: Pipeline) -> list[TablePlan]:
    sources = {id for id, source in pipeline.sources.items() if not isinstance(source, BagSource)}
    return [table for table in pipeline.tables if table.match.source in sources]


class LiveTables:
    def __init__(
        self,
        folder: DataFolder,
        wal: Wal,
        epoch: bytes,
        pipeline: Pipeline,
        automatic: AutoDatasets | None,
    ) -> None:
        self.tables: list[LiveTable] = []
        self.warn = Warnings()
        self.deadline = math.inf
        """On the steady clock: when to stop reading, because the process must end."""
        self.on_file: Callable[[TableKey, StagedFile], None] = lambda key, segment: None
        self.session_counts: Callable[[], Mapping[str, TopicCount]] = dict
        self._folder, self._wal, self._epoch, self._automatic = folder, wal, epoch, automatic
        self.damage: list[str] = []
        self._reader = WalReader(self._on_damage)
        self._sampled: set[Channel] = set()
        self._retired: list[Checkpoint] = []
        self._saved_counts = folder.note(TOPICS_NOTE)
        self._counts = counts_from_note(self._saved_counts)
        self._cursor: int = self._saved_counts["cursor"] if self._saved_counts else START
        self._quarantine = disk.Budget(folder.root / "quarantine", 0)
        self.adopt(pipeline, resuming=True)

    def _on_damage(self, what: str) -> None:
        if what not in self.damage:
            self.damage.append(what)
            log.error("%s [wal.damaged]", what)

    def counts(self) -> dict[str, TopicCount]:
        return add_counts(self._counts, self.session_counts())

    def count_dropped(self, messages: Mapping[str, int]) -> None:
        self._counts = add_counts(self._counts, as_dropped(messages))

    def adopt(self, pipeline: Pipeline, resuming: bool = False) -> None:
        """Go on under `pipeline` from here. Steps that it changes emit what they hold first.

        Nothing is written until the next commit, which saves all of the change at once.
        """
        plans = live_plans(pipeline)
        folders = register_schemas(self._folder, plans, resuming=resuming)
        self._quarantine.limit = pipeline.options.quarantine.max_disk
        self._quarantine.recount()
        self._definitions = Definitions()
        context = DatasetContext(
            RecordingId(pipeline.node_id, self._epoch),
            pipeline.node_id,
            self._definitions,
            self.warn,
        )
        output = Output(self._folder.root, STAGING, folders, pipeline.config_hash, self._quarantine)
        running = {table.plan.name: table for table in self.tables}
        stored = self._folder.catalog.checkpoints() | {point.key: point for point in self._retired}
        tables = []
        for plan in plans:
            old, key = (
                running.pop(plan.name, None),
                TableKey(plan.sink.id, plan.id, self._epoch.hex()),
            )
            if old and old.carry_on(plan, context, output):
                tables.append(old)
                continue
            if old:
                start = self._wind_up(old, plan)
            elif resuming and key in stored:
                start = replace(stored[key], states=self._folder.catalog.states(key))
            else:
                start = replace(stored.get(key) or Checkpoint(key, ""), cursor=self._cursor)
                self._retired = [point for point in self._retired if point.key != key]
            tables.append(LiveTable(plan, context, output, replace(start, settings=plan.settings)))
        self._give_up([table for table in running.values() if table.trouble], self._wal.files)
        self._retired += [self._wind_up(table, None) for table in running.values()]
        self.pipeline, self.tables = pipeline, tables
        self._router = Router(plans, by_origin(pipeline))
        self._folder.set_note(SETTINGS_NOTE, pipeline.stored())

    @staticmethod
    def _wind_up(table: LiveTable, successor: TablePlan | None) -> Checkpoint:
        pairs = zip(table.plan.stage_keys, successor.stage_keys if successor else (), strict=False)
        kept = [old for old, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        if table.trouble and successor:
            log.warning("%s is behind, so its backlog gets the new settings", table.plan.name)
        table.start(at_once=True)
        with table.guard():
            if table.chain:
                table.chain.finish(max(len(kept) - 1, 0))
                point = table.chain.checkpoint()
                states = {key: state for key, state in point.states.items() if key in kept}
                return replace(
                    point, states=states, segments=table.checkpoint.segments + point.segments
                )
        log.error("%s could not be finished under its old settings", table.plan.name)
        return table.checkpoint

    def advance(self, retry: bool = False) -> None:
        """Bring every working table to the end of the WAL. `retry` tries the others at once."""
        files = self._wal.files
        for table in self.tables:
            table.start(at_once=retry)
        end = max((file.end for file in files), default=START)
        after = min([self._cursor, *(table.chain.cursor for table in self.tables if table.chain)])
        for batch in self._reader.batches(files, after, BATCH_BYTES):
            self._process(batch)
            if time.monotonic() > self.deadline:
                return
        self._move_to(end)

    def _process(self, batch: MessageBatch) -> None:
        if len(fresh := batch.after(self._cursor)):
            self._generate(fresh)
            for index, count in fresh.counts().items():
                self._counts.setdefault(fresh.channels[index].topic, TopicCount()).stored += count
        for number, part in self._router.split(batch).items():
            with (table := self.tables[number]).guard():
                if table.chain:
                    table.chain.feed(part)
        self._move_to(end_of_frame(int(batch.position[-1])))
        heavy = over_memory_budget([table.chain for table in self.tables if table.chain])
        for table in self.tables if heavy else ():
            with table.guard():
                if table.chain and table.chain in heavy:
                    table.chain.spill()
        # A table in trouble commits after one batch, so that a failed retry wastes little.
        if trying := [table for table in self.tables if table.chain and table.trouble]:
            self.commit(trying)
        if full := [table for table in self.tables if table.chain and table.chain.has_full_file]:
            self.commit(full, everything=False)

    def _move_to(self, cursor: int) -> None:
        self._cursor = max(self._cursor, cursor)
        for table in self.tables:
            if table.chain:
                table.chain.cursor = max(table.chain.cursor, cursor)

    def _generate(self, batch: MessageBatch) -> None:
        source = self.pipeline.ros_source
        if not (self._automatic and source and source.config.auto_datasets):
            return
        samples = []
        for index in batch.counts():
            channel = batch.channels[index]
            if channel not in self._sampled and not channel.origin:
                self._sampled.add(channel)
                samples.append(sample := TopicSample.of(channel, self._definitions))
                sample.observe(batch.keep(batch.channel == index), self._definitions)
        if not samples:
            return
        try:
            pipeline, problems = self._automatic.extended(self.pipeline, samples)
            if pipeline is not self.pipeline:
                self.adopt(pipeline)
        except ThadamError as error:
            problems = [f"{sample.channel.topic} gets no dataset: {error}" for sample in samples]
        with suppress(OSError):  # The next commit tries again.
            self._automatic.save()
        for problem in problems:
            self.warn(problem)
        for table in self.tables:
            # One that is further behind must wait for the reader to go back for it.
            if table.checkpoint.cursor >= self._cursor:
                table.start()

    def commit(self, tables: Sequence[LiveTable], everything: bool = True) -> None:
        """Make these tables' rows visible. Whatever goes wrong is left in their `trouble`."""
        points = {table: table.checkpoint for table in self.tables if not table.is_saved}
        budgets = SinkBudgets(self._folder.root, self.pipeline.options.sinks)
        made: dict[LiveTable, Checkpoint] = {}
        for table in tables:
            if everything:
                table.restart_clock()
            if (point := self._prepare(table, everything, budgets)) is not None:
                made[table] = point
                points[table] = replace(point, segments=table.checkpoint.segments + point.segments)
        counts = counts_to_note(self._cursor, self.counts())
        if not (points or self._retired or counts != self._saved_counts or self._folder.owes_files):
            return
        checkpoints = [*points.values(), *self._retired]
        try:
            self._wal.sync()
            if self._automatic:
                self._automatic.save()
            self._folder.set_note(TOPICS_NOTE, counts)
            self._folder.commit(checkpoints)
        except (OSError, ThadamError) as error:
            for table, point in made.items():
                # No table is to blame, so none may be skipped forward as a failed one is.
                self._abandon(table, point, disk.NoRoomError(str(error)))
            if not made:
                self.warn(f"the catalog could not be updated: {error}")
            return
        self._retired, self._saved_counts = [], counts
        for table, point in points.items():
            table.committed(point)
        for point in checkpoints:
            for segment in point.segments:
                self.on_file(point.key, segment)
        self._quarantine.recount()

    def _prepare(
        self, table: LiveTable, everything: bool, budgets: SinkBudgets
    ) -> Checkpoint | None:
        chain, point = table.chain, None
        if chain is None or (chain.is_at(table.checkpoint) and not table.trouble):
            return None
        try:
            point = chain.checkpoint(everything)
            budgets.claim(point)
            self._folder.make_room_for(point)
        except Exception as error:
            self._abandon(table, point, error)
            return None
        return point

    def _abandon(self, table: LiveTable, point: Checkpoint | None, error: Exception) -> None:
        for segment in point.segments if point else ():
            disk.discard(self._folder.root / segment.staged)
        table.fail(error)
        table.is_saved = False

    def commit_due(self) -> None:
        now = time.monotonic()
        if due := [table for table in self.tables if table.due_at <= now or table.trouble]:
            self.commit(due)

    def close_windows(self) -> None:
        for table in self.tables:
            with table.guard():
                if table.chain:
                    table.chain.finish()

    def trim(self) -> None:
        """Remove the WAL files that are done with, and more of them if the WAL is crowded."""
        retention = (self._wal.options.retain_for or 0) / SECOND
        counted = self._saved_counts["cursor"] if self._saved_counts else START
        safe = min([counted, *(t.checkpoint.cursor if t.is_saved else START for t in self.tables)])
        for file in self._wal.closed_files():
            if file.end > safe or time.monotonic() - file.closed_at < retention:
                break
            self._wal.remove(file)
        while self._wal.is_crowded() and time.monotonic() < self.deadline:
            if not self._wal.closed_files():
                self._wal.roll()
            closed = self._wal.closed_files()
            if not closed or not self._release(closed[0]):
                break
            self._wal.remove(closed[0])

    def _release(self, file: WalFile) -> bool:
        """Get every table past `file`: by committing early or, failing that, by giving up."""

        def pinning() -> list[LiveTable]:
            return [table for table in self.tables if table.checkpoint.cursor < file.end]

        if self._cursor < file.end:
            self.advance()
        if self._cursor < file.end:
            return False
        self.commit(pinning())
        stuck = pinning()
        if self._wal.options.on_full == "block" and any(table.is_blocked for table in stuck):
            return False
        if stuck:
            self._give_up(stuck, [file])
            self.commit(())
        return self._wal.options.on_full != "block" or all(table.is_saved for table in self.tables)

    def _give_up(self, tables: Sequence[LiveTable], files: Sequence[WalFile]) -> None:
        """Move these tables past these files, counting what they miss."""
        if not tables or not files:
            return
        missed, after = dict.fromkeys(tables, 0), min(table.checkpoint.cursor for table in tables)
        for batch in WalReader(self._on_damage).batches(files, after, BATCH_BYTES):
            for number, part in self._router.split(batch).items():
                if (table := self.tables[number]) in missed:
                    missed[table] += len(part.after(table.checkpoint.cursor))
        for table, count in missed.items():
            table.skip(files[-1].end, count)

    def discard(self) -> None:
        for table in self.tables:
            if table.chain:
                table.chain.discard()
