"""Running a pipeline over bags, in this process or on workers."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles
from thadam_ros.bags.split import BagContents
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig
from thadam_ros.config.tables import TablePlan
from thadam_ros.engine.offline.conversion import Conversion, Request
from thadam_ros.engine.offline.jobs import Job, JobUpdate, run_job, with_contents
from thadam_ros.engine.offline.options import RunOptions
from thadam_ros.engine.offline.sources import SourceBag, check_outside, sample_bags, source_bags
from thadam_ros.engine.result import Result
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.model.errors import UsageError
from thadam_ros.model.options import digest
from thadam_ros.model.topics import has_wildcard
from thadam_ros.model.warnings import Warnings
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.records import RecordingEntry

log = logging.getLogger(__name__)


def run_bags(
    pipeline: Pipeline, data_dir: Path, bags: Sequence[Path], options: RunOptions
) -> Result:
    """Convert the pipeline's own bags, or else `bags` in place of its ROS sources."""
    work = source_bags(pipeline, bags, options.bag)
    if not work:
        raise UsageError("the pipeline has no ROS source for the bag to stand in for; add one")
    check_outside(data_dir, (bag.files for bag in work))
    with DataFolder(data_dir) as folder:
        live = pipeline.ros_source
        if not (bags and live and live.config.auto_datasets):
            return BagRun(pipeline, folder, work, {}, options).run()

        own = [bag for bag in work if bag.source == live.id]
        samples = sample_bags([bag.files for bag in own], own[0].config, pipeline.base)
        automatic = AutoDatasets(folder.root)
        pipeline, left_out = automatic.extended(automatic.merged(pipeline), samples.topics)
        run = BagRun(pipeline, folder, work, samples.contents, options)
        automatic.save()
        result = run.run()
        result.add_problems(left_out)
        return result


class BagRun:
    """The conversion of some bags. Building one checks everything, and commits nothing.

    `contents` has those of the bags that have been looked through already.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        folder: DataFolder,
        bags: Iterable[SourceBag],
        contents: Mapping[BagFiles, BagContents],
        options: RunOptions,
    ) -> None:
        self._pipeline = pipeline
        self._folder = folder
        self._options = options
        self._warn = Warnings()
        self._problems: list[str] = []
        self._work: list[tuple[SourceBag, Request]] = []
        first_paths: dict[tuple[str, str], Path] = {}
        for bag in bags:
            request = self._request(bag, contents.get(bag.files))
            key = (bag.source, request.recording.epoch)
            path = bag.files.path
            if key not in first_paths:
                first_paths[key] = path
                self._work.append((bag, request))
            elif first_paths[key] != path:
                log.warning(
                    "%s is the same recording as %s, and is read once", path, first_paths[key]
                )
        requests = [request for _, request in self._work]
        self._conversion = Conversion(pipeline, folder, requests, options.overwrite)

    def _request(self, source: SourceBag, contents: BagContents | None) -> Request:
        with Bag(source.files) as bag:
            splits = tuple(bag.split_fingerprints)
            entry = RecordingEntry(bag.id.epoch.hex(), bag.id.title, source.files.path, splits)
            self._problems += bag.problems
        settings = {}
        for table in self._pipeline.tables_of(source.source):
            if own := _bag_settings(table, source.config, self._pipeline.node_id):
                settings[table] = own
        return Request(with_contents(entry, contents) if contents else entry, settings)

    def run(self) -> Result:
        """Convert what is not converted yet."""
        self._conversion.begin()
        jobs = [job for bag, request in self._work if (job := self._job(bag, request))]
        if self._options.workers.is_parallel:
            self._run_on_workers(jobs)
        else:
            self._run_here(jobs)
        self._folder.sweep()
        result = self._conversion.result(self._options.control.stop.is_set())
        result.add_problems(self._problems)
        return result

    def _job(self, bag: SourceBag, request: Request) -> Job | None:
        starts = self._conversion.unfinished(request)
        if not starts:
            return None
        recording = self._conversion.recording(request)
        folders = self._conversion.folders
        return Job(bag.files, bag.config, recording, starts, self._folder.root, folders)

    def _run_here(self, jobs: Sequence[Job]) -> None:
        for number, job in enumerate(jobs):
            control = self._options.control.for_part(number, len(jobs))
            if control.stop.is_set():
                return
            with closing(run_job(self._pipeline, job, control, self._warn)) as updates:
                for update in updates:
                    self._commit(update)

    def _run_on_workers(self, jobs: Sequence[Job]) -> None:
        control = self._options.control
        outcomes = self._options.workers.stage(self._pipeline.stored(), jobs, control)
        for done, (job, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, BaseException):
                self._problems.append(f"{job.files.path} was not converted ({outcome}); run again")
                continue
            self._commit(outcome.update)
            for warning in outcome.warnings:
                self._warn(warning)
            control.progress(done / len(jobs), outcome.messages)

    def _commit(self, update: JobUpdate) -> None:
        self._conversion.record(update.recording)
        self._conversion.commit(update.checkpoints)


def _bag_settings(table: TablePlan, config: BagConfig, node_id: str) -> str | None:
    """A hash of all that decides a table's rows from a bag; None if its topic is not selected."""
    topic = table.match.topic
    if has_wildcard(topic):
        selected = [sorted(config.topics or ["#"]), sorted(config.exclude)]
    elif config.selects(topic) or config.selects(f"/{topic}"):
        selected = []
    else:
        return None
    in_plugin_order = config.reader == "rosbag2_py"
    levels = table.dataset.options.identity.values()
    node = node_id if any("{node_id}" in level.template for level in levels) else None
    return digest(
        table.settings, config.start, config.end, selected, in_plugin_order, config.distro, node
    )
