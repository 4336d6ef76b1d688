"""Handing jobs to other processes, on this machine or in a Dask cluster."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from thadam_ros.engine.offline.jobs import Job, StagedJob, stage_job
from thadam_ros.engine.result import Control
from thadam_ros.model.errors import ThadamError
from thadam_ros.system.extras import import_extra
from thadam_ros.system.process import prepare_worker

_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 10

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
