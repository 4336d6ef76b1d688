"""One bag's work, and handing it to this process, another, or a worker of a Dask cluster."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles
from thadam_ros.bags.samples import FirstMessages
from thadam_ros.bags.split import BagContents
from thadam_ros.bags.survey import SurveyedBag
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig
from thadam_ros.config.tables import TablePlan
from thadam_ros.conversion.projection import Projection
from thadam_ros.conversion.runner import run_recording
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.generate.sampling import guess_distro
from thadam_ros.incidents.time_range import TimeRange
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.counts import Control
from thadam_ros.model.errors import ThadamError, Warnings
from thadam_ros.model.times import LATEST
from thadam_ros.signals.facts import bag_facts
from thadam_ros.store.folder import STAGING
from thadam_ros.store.records import Changes, Checkpoint, RecordingEntry
from thadam_ros.system.process import import_extra, prepare_worker
from thadam_ros.tables.output import ParquetOutput
from thadam_ros.tables.table import TableSetup
from thadam_ros.tables.table_set import fed_by
from thadam_ros.timing.survey import Survey

_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Job:
    """A bag, the checkpoints that its tables start from, and where their files go."""

    files: BagFiles
    config: BagConfig
    recording: RecordingEntry
    starts: Sequence[Checkpoint]
    root: Path
    folders: Mapping[str, str]
    node_id: str | None
    """The robot's name, if the user has given it."""
    until: int = LATEST
    """The position at which it ends."""
    peers: int = 1
    """How many jobs are working on the bag at once, each with a core of its own."""
    is_scratch: bool = False
    warns_of_flags: bool = True
    surveys: bool = False
    """Whether it takes note of the times of all that it passes, for a question."""
    projection: Projection = field(default_factory=Projection)

    def starts_by_table(self, pipeline: Pipeline) -> dict[TablePlan, Checkpoint]:
        """Where each table starts that the recording's topics feed."""
        starts = {start.key.table: start for start in self.starts}
        wanted = [table for table in pipeline.tables if table.name in starts]
        return {table: starts[table.name] for table in fed_by(wanted, self.recording.topics or ())}


class JobUpdate(NamedTuple):
    """What a job has ready to be committed, with all that it has learnt of its recording."""

    recording: RecordingEntry
    checkpoints: list[Checkpoint]
    survey: Survey | None = None
    """Comes with the last update, if the job makes one."""


class StagedJob(NamedTuple):
    """What a worker leaves for the coordinator, which alone commits."""

    update: JobUpdate
    warnings: list[str]
    messages: int


def bag_definitions(bag: Bag, config: BagConfig, pipeline_base: Path) -> Definitions:
    """The message definitions for a bag: its own, and those from elsewhere that fit it."""
    folders = [pipeline_base / folder for folder in config.msg_dirs]
    first = FirstMessages(bag, lambda channel: not channel.schema)
    distro = config.distro or bag.distro or guess_distro(bag, folders, first)
    return Definitions(folders, distro, first)


def naming(files: BagFiles, warn: Warnings) -> Callable[[str], None]:
    """`warn`, with the bag's path before each message."""
    return lambda message: warn(f"{files.path}: {message}")


def with_contents(recording: RecordingEntry, contents: BagContents) -> RecordingEntry:
    """A recording's entry with the topics and the time span of its bag."""
    topics = frozenset(channel.topic for channel in contents.counts)
    latched = frozenset(channel.topic for channel in contents.counts if channel.is_latched)
    listed = replace(recording, topics=topics, empty_topics=contents.empty_topics)
    return replace(listed, start=contents.start, end=contents.end, latched_topics=latched)


def run_job(
    pipeline: Pipeline,
    job: Job,
    control: Control,
    warn: Warnings,
    staging: str = STAGING,
    opened: Bag | None = None,
) -> Generator[JobUpdate, None, None]:
    """Convert a bag. The caller commits each update, or closes the generator if it cannot."""
    config = job.config
    with opened or Bag(job.files, config.reader) as bag:
        if job.recording.topics is None:
            job = replace(job, recording=with_contents(job.recording, bag.contents))
        recording = job.recording
        definitions = bag_definitions(bag, config, pipeline.base)
        output = ParquetOutput(
            job.root, staging, job.folders, pipeline, job.node_id, job.is_scratch
        )
        output.quarantine.share_among(job.peers)
        facts = bag_facts(bag, definitions)
        context = DatasetContext(
            recording.id,
            pipeline.node_id,
            definitions,
            naming(job.files, warn),
            facts,
            job.warns_of_flags,
            job.projection.left_out,
        )
        surveyed = SurveyedBag(bag, definitions) if job.surveys else None
        run = run_recording(
            surveyed or bag,
            list(job.starts_by_table(pipeline).items()),
            TableSetup(context, output),
            lambda _, channel: config.selects(channel.topic),
            TimeRange(bag, config.start, config.end),
            control,
            is_alone=job.peers == 1,
            until=job.until,
            topics=len(recording.topics or ()),
        )
        with closing(run):
            for checkpoints in run:
                is_last = checkpoints and all(own.finished for own in checkpoints)
                survey = surveyed.survey if surveyed and is_last else None
                yield JobUpdate(recording.with_problems(bag.problems), checkpoints, survey)


def stage_job(settings: dict[str, Any], job: Job) -> StagedJob:
    """Run a job on a worker. Each attempt has its own folder, so a dead one leaves only litter."""
    if not (job.root / STAGING).is_dir():
        raise ThadamError(f"a worker cannot see {job.root}; all must share that file system")
    staging = f"{STAGING}/attempt-{uuid.uuid4().hex}"
    (job.root / staging).mkdir()
    batch_sizes: list[int] = []
    control = Control(progress=lambda _, messages: batch_sizes.append(messages))
    warnings: list[str] = []
    warn = Warnings(warnings.append)
    update = merge_updates(run_job(Pipeline.restore(settings), job, control, warn, staging))
    return StagedJob(update, warnings, sum(batch_sizes))


def merge_updates(updates: Iterable[JobUpdate]) -> JobUpdate:
    """One update that stands for all of a job's, of which there is always one at least."""
    changes = Changes()
    for update in updates:
        recording = update.recording
        for checkpoint in update.checkpoints:
            changes.add_checkpoint(checkpoint)
    return JobUpdate(recording, list(changes.checkpoints.values()))


JobOutcome = tuple[Job, StagedJob | BaseException]


@dataclass(frozen=True)
class Workers:
    """Who converts the bags: local processes, or the workers of a dask.distributed scheduler."""

    processes: int | None = None
    """By default, bags are done in turn and each large one is shared among the cores."""
    scheduler: str | None = None

    def take_whole_bags(self, bags: int) -> bool:
        """Whether each of so many bags goes to a worker of its own."""
        return self.scheduler is not None or min(self.processes or 1, bags) > 1

    def stage(
        self, settings: dict[str, Any], jobs: Sequence[Job], control: Control
    ) -> Iterator[JobOutcome]:
        """Each job's outcome as it arrives.

        One dead process breaks a whole local pool. What it had in hand is run again, each job
        alone, so a bag that kills its worker takes no other with it.
        """
        waiting = deque(jobs)
        suspects: deque[Job] = deque()
        while (waiting or suspects) and not control.stop.is_set():
            alone = bool(suspects)
            queue = deque([suspects.popleft()]) if alone else waiting
            with self._executor() as executor:
                for job, outcome in self._drive(executor, settings, queue, control):
                    if isinstance(outcome, BrokenExecutor) and not alone:
                        suspects.append(job)
                    else:
                        yield job, outcome

    def _drive(
        self, executor: Executor, settings: dict[str, Any], queue: deque[Job], control: Control
    ) -> Iterator[JobOutcome]:
        """Run jobs from `queue` until it is empty or the executor breaks."""
        running: dict[Future[StagedJob], Job] = {}
        at_once = len(queue) if self.scheduler else self.processes or 1
        while (queue or running) and not control.stop.is_set():
            try:
                while queue and len(running) < at_once:
                    future = executor.submit(stage_job, settings, queue[0])
                    running[future] = queue.popleft()
            except BrokenExecutor:
                if not running:
                    return
            for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                yield running.pop(future), self._outcome(future)

    def _outcome(self, future: Future[StagedJob]) -> StagedJob | BaseException:
        if future.cancelled():
            return ThadamError(f"the Dask scheduler at {self.scheduler} was lost")
        return future.exception() or future.result()

    def _executor(self) -> AbstractContextManager[Executor]:
        return _dask(self.scheduler) if self.scheduler else _processes(self.processes or 1)


@contextmanager
def _processes(count: int) -> Iterator[Executor]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(
        count,
        multiprocessing.get_context("spawn"),
        initializer=prepare_worker,
    )
    try:
        yield pool
    finally:
        # Whatever is still running would never be committed, so it is not waited for.
        for child in set(multiprocessing.active_children()) - others:
            child.terminate()
        pool.shutdown(cancel_futures=True)


@contextmanager
def _dask(address: str) -> Iterator[Executor]:
    distributed = import_extra("distributed", "dask[distributed]", "--scheduler")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ThadamError(f"the Dask scheduler at {address} cannot be reached: {error}") from error
    try:
        yield client.get_executor(pure=False)
    except (distributed.client.ClosedClientError, distributed.comm.CommClosedError) as error:
        raise ThadamError(f"the Dask scheduler at {address} was lost; run again") from error
    finally:
        with suppress(OSError):
            client.close()
