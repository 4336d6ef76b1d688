"""One bag's work, in a form that this process, another, or a Dask worker can take on."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.engine.offline.recording import Control, RecordingRun, Selection
from thadam_ros.engine.tables.writer import Output
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import RecordingId
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.warnings import Warnings
from thadam_ros.store.catalog import Checkpoint, TableKey
from thadam_ros.store.folder import STAGING
from thadam_ros.system.disk import Budget
from thadam_ros.system.extras import import_extra

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Job:
    files: BagFiles
    id: RecordingId
    config: BagConfig
    starts: Sequence[Checkpoint]
    root: Path
    folders: dict[str, str]
    config_hash: str


@dataclass
class Staged:
    """What a worker leaves for the coordinator, which alone commits."""

    checkpoints: dict[TableKey, Checkpoint] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    messages: int = 0

    def add(self, checkpoints: list[Checkpoint], problems: list[str]) -> None:
        self.problems = problems
        for point in checkpoints:
            earlier = self.checkpoints[point.key].segments if point.key in self.checkpoints else []
            self.checkpoints[point.key] = replace(point, segments=earlier + point.segments)


def bag_definitions(bag: Bag, config: BagConfig, pipeline_base: Path) -> Definitions:
    folders = [pipeline_base / folder for folder in config.msg_dirs]
    return Definitions(folders, config.distro or bag.distro)


def run_job(
    pipeline: Pipeline,
    job: Job,
    commit: Callable[[list[Checkpoint], list[str]], None],
    control: Control,
    warn: Warnings,
    staging: str = STAGING,
) -> None:
    """`commit` is given checkpoints, and the bag's problems so far."""
    tables = {table.name: table for table in pipeline.tables}
    quarantine = Budget(job.root / "quarantine", pipeline.options.quarantine.max_disk)
    with Bag(job.files, job.config.reader) as bag:
        RecordingRun(
            bag,
            Selection(
                lambda _, channel: job.config.selects(channel.topic),
                job.config.start,
                job.config.end,
            ),
            DatasetContext(
                job.id, pipeline.node_id, bag_definitions(bag, job.config, pipeline.base), warn
            ),
            Output(job.root, staging, job.folders, job.config_hash, quarantine),
            pipeline.options.pipeline.min_free_disk,
            lambda checkpoints: commit(checkpoints, list(bag.problems)),
            control,
        ).run([(tables[start.key.table], start) for start in job.starts])


def stage_job(settings: dict[str, Any], job: Job) -> Staged:
    """Run a job on a worker. Each attempt has its own folder, so a dead one leaves only litter."""
    if not (job.root / STAGING).is_dir():
        raise ThadamError(f"a worker cannot see {job.root}; all must share that file system")
    staging = f"{STAGING}/attempt-{uuid.uuid4().hex}"
    (job.root / staging).mkdir()
    staged, warn = Staged(), Warnings(quiet=True)

    def count(share: float, messages: int) -> None:
        staged.messages += messages

    run_job(Pipeline.restore(settings), job, staged.add, Control(progress=count), warn, staging)
    staged.warnings = list(warn.given)
    return staged


@dataclass(frozen=True)
class Workers:
    """Local processes, or the workers of a dask.distributed scheduler."""

    processes: int = 1
    scheduler: str | None = None

    @property
    def is_parallel(self) -> bool:
        return self.processes > 1 or self.scheduler is not None

    def stage(
        self, settings: dict[str, Any], jobs: Sequence[Job], control: Control
    ) -> Iterator[tuple[Job, Staged | BaseException]]:
        """Each job's outcome as it arrives.

        One dead process breaks a whole local pool. What it had in hand is run again, each job
        alone, so a bag that kills its worker takes no other with it.
        """
        waiting, suspects = list(jobs), list[Job]()
        while (waiting or suspects) and not control.stop.is_set():
            alone = bool(suspects)
            queue = [suspects.pop(0)] if alone else waiting
            with self._executor() as executor:
                for job, outcome in self._drive(executor, settings, queue, control):
                    if isinstance(outcome, BrokenExecutor) and not alone:
                        suspects.append(job)
                    else:
                        yield job, outcome

    def _drive(
        self, executor: Executor, settings: dict[str, Any], queue: list[Job], control: Control
    ) -> Iterator[tuple[Job, Staged | BaseException]]:
        running: dict[Future[Staged], Job] = {}
        width = len(queue) if self.scheduler else self.processes
        while (queue or running) and not control.stop.is_set():
            try:
                while queue and len(running) < width:
                    running[executor.submit(stage_job, settings, queue[0])] = queue[0]
                    del queue[0]
            except BrokenExecutor:
                if not running:
                    return
            for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                yield running.pop(future), future.exception() or future.result()

    def _executor(self) -> AbstractContextManager[Executor]:
        return _dask(self.scheduler) if self.scheduler else _processes(self.processes)


@contextmanager
def _processes(count: int) -> Iterator[Executor]:
    import multiprocessing
    import signal
    from concurrent.futures import ProcessPoolExecutor

    context, others = multiprocessing.get_context("spawn"), set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, context, signal.signal, (signal.SIGINT, signal.SIG_IGN))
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
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ThadamError(f"the Dask scheduler at {address} cannot be reached: {error}") from error
    with client:
        yield client.get_executor(pure=False)
