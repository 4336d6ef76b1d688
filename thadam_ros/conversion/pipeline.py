"""Running a pipeline over bags, in this process or on workers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.copies import keeping_copies
from thadam_ros.config.file import idle_steps
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig
from thadam_ros.config.tables import TablePlan
from thadam_ros.conversion.commits import Conversion, Request
from thadam_ros.conversion.identity import (
    BagIdentity,
    RecordingIndex,
    warn_of_overlap,
    warn_of_shared_ends,
    without_copies,
)
from thadam_ros.conversion.jobs import Job, JobUpdate, run_job, with_contents
from thadam_ros.conversion.projection import Projection
from thadam_ros.conversion.shares import divide, run_shares, usable_cores
from thadam_ros.conversion.sources import (
    BagSamples,
    ConvertOptions,
    SourceBag,
    check_outside,
    check_times,
    converted_epochs,
    converted_splits,
    sample_bags,
    source_bags,
)
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.messages.codecs import TYPED, codec_for, type_key
from thadam_ros.model.counts import Control, Result
from thadam_ros.model.errors import Problem, UsageError, Warnings, unread
from thadam_ros.model.options import digest
from thadam_ros.model.topics import has_wildcard
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.records import FACTS_FILE, Changes, RecordingEntry
from thadam_ros.timing.survey import Survey

log = logging.getLogger(__name__)


@keeping_copies()
def run_bags(
    pipeline: Pipeline, data_dir: Path, bags: Sequence[Path], options: ConvertOptions
) -> Result:
    """Convert the pipeline's own bags, or else `bags` in place of its ROS sources."""
    work = source_bags(pipeline, bags, options.bag, converted_splits(data_dir, options))
    if not work:
        raise UsageError("the pipeline has no ROS source for the bag to stand in for; add one")
    check_outside(data_dir, (bag.files for bag in work))
    with DataFolder(data_dir) as folder:
        live = pipeline.ros_source
        if not (bags and live and pipeline.is_automatic):
            return BagConversion(pipeline, folder, work, BagSamples(), options).run()

        own = [bag for bag in work if bag.source == live.id]
        recordings = [Bag(bag.files, bag.config.reader) for bag in own]
        done = converted_epochs(folder, options)
        samples = sample_bags(recordings, own[0].config, pipeline.base, options.control, done)
        if options.control.stop.is_set():
            return Result(folder.root, interrupted=True)
        automatic = AutoDatasets(folder.root, folder.schemas)
        pipeline, left_out = automatic.extended(automatic.merged(pipeline), samples.topics)
        run = BagConversion(pipeline, folder, work, samples, options)
        automatic.save()
        result = run.run()
        result.add_problems([*left_out, *idle_steps(pipeline.options)])
        return result


class BagConversion:
    """The conversion of some bags. Building one checks everything, and commits nothing.

    `samples` tells of the bags that have been looked through already.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        folder: DataFolder,
        bags: Sequence[SourceBag],
        samples: BagSamples,
        options: ConvertOptions,
        warn: Warnings | None = None,
    ) -> None:
        pipeline = pipeline.with_labels(options.node_id, options.tags)
        self._pipeline = pipeline
        self._folder = folder
        self._options = options
        self._warn = warn or Warnings()
        self.problems: list[Problem] = []
        """What its bags lack, once it has run."""
        self.surveys: dict[str, Survey] = {}
        """Those of a scratch conversion, by the recording's epoch."""
        self._samples = samples
        Inventory(folder).complete()
        self._known = folder.catalog.recordings()
        self._index = RecordingIndex(self._known.values())
        self._work: list[tuple[SourceBag, Request]] = []
        for source in dict.fromkeys(bag.source for bag in bags):
            self._add_work([bag for bag in bags if bag.source == source])
        requests = [request for _, request in self._work]
        self._requests_of: dict[str, list[Request]] = {}
        """By the epochs of their recordings."""
        for request in requests:
            self._requests_of.setdefault(request.recording.epoch, []).append(request)
        self._conversion = Conversion(pipeline, folder, requests, options.overwrite)
        replaced = {old.epoch for request in requests for old in request.earlier}
        warn_of_shared_ends(
            [
                request.recording
                for request in requests
                if request.recording.epoch not in self._known
            ],
            [entry for entry in self._known.values() if entry.epoch not in replaced],
        )

    def _add_work(self, bags: Sequence[SourceBag]) -> None:
        """Add a request for each recording among the bags of one source."""
        is_compared = len(bags) > 1 or not self._folder.is_scratch
        identities = []
        for bag in (self._samples.open(own.files, own.config.reader) for own in bags):
            identity = BagIdentity.of(bag, self._known, is_compared)
            identities.append(identity)
            self.problems += identity.problems
            if sampled := self._samples.sound.get(bag.files):
                identity.contents = sampled.contents
                identity.entry = with_contents(identity.entry, sampled.contents)
        readable = [identity for identity in identities if identity.files.files]
        check_times(bags[0].config, (identity.contents for identity in readable))
        kept, problems, originals = without_copies(readable, self._known)
        self._samples.originals |= originals
        self.problems += problems
        settings = {
            table: own
            for table in self._pipeline.tables_of(bags[0].source)
            if (own := _bag_settings(table, bags[0].config, self._pipeline.node_id))
        }
        for identity in kept:
            source = bags[0]._replace(files=identity.files)
            self._work.append((source, self._request(source, identity, settings)))

    def _request(
        self, bag: SourceBag, identity: BagIdentity, of_source: Mapping[TablePlan, str]
    ) -> Request:
        entry = identity.entry
        if not (entry.last_hashes or self._folder.is_scratch):
            entry = replace(entry, last_hashes=identity.last_hashes)
        sharing = self._index.sharing_with(identity)
        earlier = [old for old in sharing if not identity.differs_from_converted(old)]
        if identity.is_snapshot:
            entry = with_contents(entry, identity.contents)
            earlier = [old for old in earlier if old.title == entry.title]
            if entry.epoch not in self._known:
                asked = [request.recording for _, request in self._work]
                warn_of_overlap(
                    identity, {e.epoch: e for e in (*self._known.values(), *asked)}.values()
                )
        settings = {
            table: _with_types_taken(own, table, identity) for table, own in of_source.items()
        }
        return Request(replace(entry, left_out=self._left_out(entry, bag)), settings, earlier)

    def _left_out(self, entry: RecordingEntry, bag: SourceBag) -> dict[str, str]:
        """The topics that have no dataset: those found now, and earlier ones not asked for now."""
        before = self._known[entry.epoch].left_out if entry.epoch in self._known else {}
        now = {t: why.message for t, why in self._samples.left_out.get(bag.files, {}).items()}
        return {topic: why for topic, why in before.items() if not bag.config.selects(topic)} | now

    def run(self) -> Result:
        """Convert what is not converted yet."""
        self._conversion.begin()
        jobs = [job for bag, request in self._work if (job := self._job(bag, request))]
        try:
            if self._options.workers.take_whole_bags(len(jobs)):
                self._run_on_workers(jobs)
            else:
                self._run_here(jobs)
            result = self._conversion.finish(self._options.control.stop.is_set())
            self._watch_bags()
            result.interrupted = self._options.control.stop.is_set()
        finally:
            self._folder.sweep()
        self.problems[:0] = self._conversion.problems
        result.add_problems(self.problems)
        return result

    def _watch_bags(self) -> None:
        """Add the incidents and the tags of each recording that the folder now has."""
        options = self._options
        is_watched = self._has_watch or options.overwrite
        recordings = self._folder.catalog.recordings()
        for bag, request in self._work:
            recording = recordings.get(request.recording.epoch)
            is_incident = (bag.files.path / FACTS_FILE).exists()  # It has tags of its own.
            if recording and (is_watched or is_incident) and not options.control.stop.is_set():
                from thadam_ros.conversion.watching import watch_bag  # Few conversions need it.

                self.problems += watch_bag(self._pipeline, self._folder, bag, recording, options)
            is_cut_short = self._has_watch and options.control.stop.is_set()
            if recording and recording.is_unfinished and not is_cut_short:
                self._mark_if_finished(recording.epoch)

    @property
    def _has_watch(self) -> bool:
        file = self._pipeline.options
        return bool(file.triggers or file.pipeline.tags)

    def _mark_if_finished(self, epoch: str) -> None:
        if all(map(self._conversion.has_all_rows, self._requests_of[epoch])):
            self._folder.commit_apart(Changes(unfinished={epoch: False}))

    def _commit(self, update: JobUpdate) -> None:
        self._conversion.commit(update.recording, update.checkpoints)
        if update.survey:
            self.surveys[update.recording.epoch] = update.survey
        if not self._has_watch:
            self._mark_if_finished(update.recording.epoch)

    def _job(self, bag: SourceBag, request: Request) -> Job | None:
        starts = self._conversion.start(request)
        if not starts:
            return None
        recording = self._conversion.recording(request)
        folders = self._conversion.folders
        node_id = self._pipeline.options.pipeline.node_id
        job = Job(bag.files, bag.config, recording, starts, self._folder.root, folders, node_id)
        options = self._options
        return replace(
            job,
            is_scratch=self._folder.is_scratch,
            warns_of_flags=options.warns_of_flags,
            surveys=options.surveys,
            projection=options.projections.get(bag.files, Projection()),
        )

    def _run_here(self, jobs: Sequence[Job]) -> None:
        for number, job in enumerate(jobs):
            control = self._options.control.for_part(number, len(jobs))
            if control.stop.is_set():
                return
            with closing(self._run_job(job, control)) as updates:
                for update in updates:
                    self._commit(update)

    def _run_job(self, job: Job, control: Control) -> Generator[JobUpdate, None, None]:
        """Convert a bag on several cores if that pays, and else in this process."""
        pipeline = self._pipeline
        cores = usable_cores(self._options.workers.processes)
        config = job.config
        is_whole = config.start is None and config.end is None and config.reader != "rosbag2_py"
        bag = self._samples.open(job.files, config.reader)
        # A sink's budget must see each file as it comes.
        if cores > 1 and is_whole and not any(sink.config.max_disk for sink in pipeline.sinks):
            with bag:
                listed = replace(job, recording=with_contents(job.recording, bag.contents))
                starts = listed.starts_by_table(pipeline)
                shares = (
                    [] if bag.problems else divide(bag, bag.contents, starts, cores, job.is_scratch)
                )
            if not bag.problems:
                job = replace(listed, starts=list(starts.values()))
                if shares:
                    return run_shares(pipeline, job, shares, control, self._warn)
        return run_job(pipeline, job, control, self._warn, opened=bag)

    def _run_on_workers(self, jobs: Sequence[Job]) -> None:
        control = self._options.control
        outcomes = self._options.workers.stage(self._pipeline.stored(), jobs, control)
        for done, (job, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, BaseException):
                message = f"{job.files.path} was not converted ({outcome}); run again"
                self.problems.append(unread(None, message))
                continue
            self._commit(outcome.update)
            for warning in outcome.warnings:
                self._warn(warning)
            control.progress(done / len(jobs), outcome.messages)


def _with_types_taken(settings: str, table: TablePlan, bag: BagIdentity) -> str:
    """`settings`, and which of the bag's types go to another dataset or are listed in this one."""
    if not (table.siblings or table.match.types):
        return settings
    listing = [table.match, *(sibling.match for sibling in table.siblings)]
    if not any(match.types for match in listing):
        return settings
    typed = [channel for channel in bag.contents.counts if codec_for(channel).decode == TYPED]
    channels = [channel for channel in typed if table.match.accepts(channel.topic)]
    claimed = [c for c in channels if any(match.names_type(c) for match in listing)]
    taken = sorted((type_key(channel), table.takes(channel)) for channel in claimed)
    return digest(settings, taken) if taken else settings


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


def run_pipeline(
    pipeline: Pipeline,
    bag: Path | None,
    *,
    convert: Callable[[Sequence[Path]], Result],
    report: Callable[[Result], int],
    capture: Callable[[], int],
) -> int:
    """Convert the pipeline's bags, then capture its live sources, and return the exit status.

    `bag` stands in for the ROS sources, and then nothing is captured. `convert` is given that bag,
    or none for the pipeline's own. `report` and `capture` each return an exit status.
    """
    status = 0
    if bag or pipeline.has_bags:
        result = convert([bag] if bag else [])
        status = report(result)
        if bag or result.interrupted or not pipeline.is_live:
            return status
    return capture() or status
