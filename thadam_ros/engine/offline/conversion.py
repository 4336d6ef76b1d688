"""Converting recordings into a data folder: what is still to do, and committing what is done."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig
from thadam_ros.config.tables import TablePlan
from thadam_ros.engine.offline.jobs import Job, Staged, Workers, run_job
from thadam_ros.engine.offline.recording import Control
from thadam_ros.engine.tables.schemas import SCHEMAS, check_schemas, register_schemas
from thadam_ros.model.batch import RecordingId
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.model.options import digest
from thadam_ros.model.topics import has_wildcard
from thadam_ros.model.warnings import Warnings
from thadam_ros.store import history
from thadam_ros.store.budgets import SinkBudgets
from thadam_ros.store.catalog import Checkpoint, TableKey
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.parquet_writer import file_pattern

log = logging.getLogger(__name__)

RECORDING_NOTE = "recording:"


@dataclass
class Result:
    """What a data folder now holds for the recordings that were asked for."""

    data_dir: Path
    tables: dict[str, TableCounts] = field(default_factory=dict)
    """By the table's folder, relative to `data_dir`."""
    problems: list[str] = field(default_factory=list)
    """Input that could not be read."""
    added_rows: int = 0
    interrupted: bool = False

    def exit_status(self, strict: bool = False) -> int:
        rejects = sum(counts.rejected + counts.rows_rejected for counts in self.tables.values())
        return 130 if self.interrupted else 3 if self.problems or (strict and rejects) else 0


@dataclass(frozen=True)
class Request:
    """One recording, and the settings under which each table wants it."""

    id: RecordingId
    path: Path
    tables: Sequence[tuple[TablePlan, str]]
    splits: frozenset[str] = frozenset()

    def key(self, table: TablePlan) -> TableKey:
        return TableKey(table.sink.id, table.id, self.id.epoch.hex())


class Conversion:
    """Building one checks everything and writes nothing. `begin` then clears the way."""

    def __init__(
        self, pipeline: Pipeline, folder: DataFolder, requests: Sequence[Request], overwrite: bool
    ) -> None:
        self.folders: dict[str, str] = {}
        self.warn = Warnings()
        self._pipeline, self._folder, self._requests = pipeline, folder, requests
        self._known = folder.catalog.checkpoints()
        self._recordings = folder.catalog.notes(RECORDING_NOTE)
        self._tables = list({t.name: t for request in requests for t, _ in request.tables}.values())
        self._replaced = self._find_replaced(overwrite)
        kept = {key.table for key in self._known if key not in self._replaced}
        self._fresh = {key.table for key in self._replaced} - kept
        self._added = 0
        check_schemas(folder, self._tables, self._fresh)

    def _find_replaced(self, overwrite: bool) -> set[TableKey]:
        replaced, complaints = set(), []
        asked = {request.id.epoch.hex() for request in self._requests}
        others = {epoch: note for epoch, note in self._recordings.items() if epoch not in asked}
        for request in self._requests:
            former = {
                epoch
                for epoch, note in others.items()
                if note["path"] == str(request.path)
                or not request.splits.isdisjoint(note["splits"])
            }
            if stale := {key for key in self._known if key.epoch in former}:
                complaints.append(f"{request.path} has changed, or part of it was converted before")
                replaced |= stale
            for table, settings in request.tables:
                if (old := self._known.get(request.key(table))) and (
                    overwrite or old.settings != settings
                ):
                    complaints.append(f"the settings or time range of {table.name} have changed")
                    replaced.add(old.key)
        if complaints and not overwrite:
            raise UsageError(
                "\n".join(dict.fromkeys(complaints))
                + "\nadd --overwrite to replace those rows, or write to another folder"
            )
        return replaced

    def begin(self) -> None:
        root, versions, doomed = self._folder.root, self._folder.note(SCHEMAS) or {}, list[Path]()
        for key in self._replaced:
            numbers = range(1, len(versions.get(key.table, ())) + 1)
            for name in (
                f"quarantine/{key.table}",
                *(history.folder_name(key.table, n) for n in numbers),
            ):
                doomed += (root / name).glob(file_pattern(key.epoch))
            del self._known[key]
        self.folders = register_schemas(self._folder, self._tables, self._fresh)
        for request in self._requests:
            if not any(key.epoch == request.id.epoch.hex() for key in self._known):
                self._note(request.id, title=request.id.title, problems=[])
            self._note(request.id, path=str(request.path), splits=sorted(request.splits))
        self._folder.commit(forgotten=list(self._replaced), deleted=doomed)

    def _note(self, recording: RecordingId, **facts: object) -> None:
        epoch = recording.epoch.hex()
        self._recordings[epoch] = self._recordings.get(epoch, {}) | facts
        self._folder.set_note(RECORDING_NOTE + epoch, self._recordings[epoch])

    def identity(self, request: Request) -> RecordingId:
        """A recording keeps its first name, even if the bag has been renamed since."""
        return replace(request.id, title=self._recordings[request.id.epoch.hex()]["title"])

    def unfinished(self, request: Request) -> list[Checkpoint]:
        starts = []
        for table, settings in request.tables:
            start = self._known.get(key := request.key(table)) or Checkpoint(key, settings)
            if not start.finished:
                starts.append(replace(start, states=self._folder.catalog.states(key)))
        return starts

    def commit(
        self, recording: RecordingId, checkpoints: list[Checkpoint], problems: list[str]
    ) -> None:
        budgets = SinkBudgets(self._folder.root, self._pipeline.options.sinks)
        for point in checkpoints:
            budgets.claim(point)
            self._folder.make_room_for(point)
        known = self._recordings[recording.epoch.hex()]["problems"]
        self._note(recording, problems=list(dict.fromkeys([*known, *problems])))
        self._folder.commit(checkpoints)
        if self._folder.owes_files:
            raise ThadamError("finished files cannot be put in place; mend that and run again")
        for point in checkpoints:
            before = self._known[point.key].counts.written if point.key in self._known else 0
            self._added += point.counts.written - before
            self._known[point.key] = replace(point, states={}, segments=[])

    def result(self, interrupted: bool) -> Result:
        result = Result(self._folder.root, added_rows=self._added, interrupted=interrupted)
        for request in self._requests:
            result.problems += self._recordings[request.id.epoch.hex()]["problems"]
            for table, _ in request.tables:
                point = self._known.get(request.key(table)) or Checkpoint(request.key(table), "")
                name = self.folders[table.name]
                result.tables[name] = result.tables.get(name, TableCounts()) + point.counts
                for topic, why in point.unreadable.items():
                    if not any(self._took(request, other, topic) for other, _ in request.tables):
                        what = f"{request.path}: {topic} is left out of {table.id}"
                        result.problems.append(f"{what}: {why}, and add --overwrite")
        result.problems = list(dict.fromkeys(result.problems))
        return result

    def _took(self, request: Request, table: TablePlan, topic: str) -> bool:
        """A topic may be CDR in one bag and JSON in another, with a dataset for each."""
        point = self._known.get(request.key(table))
        return table.match.topic == topic and bool(point and not point.unreadable)


def bag_settings(table: TablePlan, config: BagConfig, node_id: str) -> str | None:
    """A hash of all that decides a table's rows from a bag; None if its topic is not selected."""
    topic, order = table.match.topic, config.reader == "rosbag2_py"
    if has_wildcard(topic):
        selected = [sorted(config.topics or "#"), sorted(config.exclude)]
    elif config.selects(topic) or config.selects(f"/{topic}"):
        selected = []
    else:
        return None
    levels = table.dataset.options.identity.values()
    node = node_id if any("{node_id}" in level.template for level in levels) else None
    return digest(table.settings, config.start, config.end, selected, order, config.distro, node)


class BagConversion:
    """A pipeline's bags, each with the id and the settings of the source that it stands for."""

    def __init__(
        self,
        pipeline: Pipeline,
        folder: DataFolder,
        bags: Iterable[tuple[str, BagConfig, BagFiles]],
        overwrite: bool,
    ) -> None:
        self._pipeline, self._folder = pipeline, folder
        self._problems: list[str] = []
        self._work: dict[tuple[str, bytes], tuple[Request, BagConfig, BagFiles]] = {}
        for source, config, files in bags:
            with Bag(files) as bag:
                pairs = [
                    (table, bag_settings(table, config, pipeline.node_id))
                    for table in pipeline.tables_of(source)
                ]
                tables = [(table, settings) for table, settings in pairs if settings]
                request = Request(bag.id, files.path, tables, frozenset(bag.split_marks))
                self._problems += bag.problems
            first = self._work.setdefault((source, request.id.epoch), (request, config, files))[0]
            if first.path != request.path:
                log.warning(
                    "%s is the same recording as %s, and is read once", request.path, first.path
                )
        requests = [request for request, _, _ in self._work.values()]
        self._conversion = Conversion(pipeline, folder, requests, overwrite)

    def run(self, control: Control, workers: Workers) -> Result:
        conversion, jobs = self._conversion, []
        conversion.begin()
        for request, config, files in self._work.values():
            if starts := conversion.unfinished(request):
                place = (self._folder.root, conversion.folders, self._pipeline.config_hash)
                jobs.append(Job(files, conversion.identity(request), config, starts, *place))
        if workers.is_parallel:
            self._in_parallel(jobs, control, workers)
        else:
            self._in_turn(jobs, control)
        self._folder.sweep()
        result = conversion.result(control.stop.is_set())
        result.problems = list(dict.fromkeys([*self._problems, *result.problems]))
        return result

    def _in_turn(self, jobs: list[Job], control: Control) -> None:
        for done, job in enumerate(jobs):

            def progress(share: float, messages: int, done: int = done) -> None:
                control.progress((done + share) / len(jobs), messages)

            if not control.stop.is_set():
                commit = partial(self._conversion.commit, job.id)
                run_job(
                    self._pipeline,
                    job,
                    commit,
                    Control(control.stop, progress),
                    self._conversion.warn,
                )

    def _in_parallel(self, jobs: list[Job], control: Control, workers: Workers) -> None:
        outcomes = workers.stage(self._pipeline.stored(), jobs, control)
        for done, (job, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, Staged):
                self._conversion.commit(
                    job.id, list(outcome.checkpoints.values()), outcome.problems
                )
                for warning in outcome.warnings:
                    self._conversion.warn(warning)
                control.progress(done / len(jobs), outcome.messages)
            else:
                self._problems.append(f"{job.files.path} was not converted ({outcome}); run again")
