"""Running tables over one finite recording, on all cores."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field
from typing import TypeVar

from thadam_ros.bags.split import BATCH_BYTES
from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import Context
from thadam_ros.engine.chain import Chain, Output, over_memory_budget
from thadam_ros.engine.routing import FromSource, Router
from thadam_ros.model.batch import MessageBatch, Recording
from thadam_ros.model.options import format_size
from thadam_ros.storage import disk
from thadam_ros.storage.catalog import Checkpoint

_MAX_THREADS = 4
_BYTES_PER_TABLE = 256 * 1024
_MAX_BATCH_BYTES = 64 * 2**20
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Control:
    """The caller's hold on a run. `progress` gets the share done and the messages just read."""

    stop: threading.Event = field(default_factory=threading.Event)
    progress: Callable[[float, int], None] = lambda share, messages: None


@dataclass(frozen=True)
class Selection:
    """Which of a recording's messages count. The times are inclusive."""

    delivers: FromSource
    start: int | None = None
    end: int | None = None

    def within(self, batch: MessageBatch) -> MessageBatch:
        if self.start is not None:
            batch = batch.keep(batch.log_time >= self.start)
        return batch if self.end is None else batch.keep(batch.log_time <= self.end)


@dataclass(frozen=True)
class RecordingRun:
    recording: Recording
    selection: Selection
    context: Context
    output: Output
    min_free_disk: int
    commit: Callable[[list[Checkpoint]], None]
    control: Control

    def run(self, starts: Sequence[tuple[TablePlan, Checkpoint]]) -> None:
        """Take each table from its checkpoint to the end, or until told to stop."""
        chains = [Chain(table, self.context, self.output, start) for table, start in starts]
        try:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "thadam-table") as pool:
                self._run(chains, pool)
        finally:
            for chain in chains:
                chain.discard()

    def _run(self, chains: list[Chain], pool: ThreadPoolExecutor) -> None:
        finished, cursor = True, min(chain.cursor for chain in chains)
        with closing(_read_ahead(self._routed(chains, cursor))) as batches:
            for cursor, count, share, parts in batches:
                self._check_disk()
                largest_first = sorted(parts.items(), key=lambda part: -len(part[1]))
                _each(pool, lambda part: chains[part[0]].feed(part[1]), largest_first)
                _each(pool, Chain.spill, over_memory_budget(chains))
                for chain in chains:
                    chain.cursor = max(chain.cursor, cursor)
                if full := [chain for chain in chains if chain.has_full_file]:
                    self.commit([chain.checkpoint(everything=False) for chain in full])
                self.control.progress(share, count)
                if self.control.stop.is_set():
                    finished = False
                    break
        if finished:
            _each(pool, Chain.finish, chains)
        self.commit(_each(pool, lambda chain: chain.checkpoint(finished=finished), chains))

    def _routed(
        self, chains: list[Chain], after: int
    ) -> Iterator[tuple[int, int, float, dict[int, MessageBatch]]]:
        router = Router([chain.table for chain in chains], self.selection.delivers)
        # Each table costs a little for each batch, so many tables get larger ones.
        size = min(max(BATCH_BYTES, len(chains) * _BYTES_PER_TABLE), _MAX_BATCH_BYTES)
        for batch in self.recording.batches(after, router.wants, size):
            parts = router.split(self.selection.within(batch))
            yield int(batch.position[-1]), len(batch), self.recording.progress, parts

    def _check_disk(self) -> None:
        if (free := disk.free_bytes(self.output.root)) < self.min_free_disk:
            raise disk.NoRoomError(
                f"{self.output.root} has {format_size(free)} free, which is below min_free_disk "
                f"({format_size(self.min_free_disk)}); make room and run again [disk.low]"
            )


def _each(pool: ThreadPoolExecutor, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Like `map`, but all the work has ended before any error is raised."""
    futures = [pool.submit(work, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]


def _read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Produce each item on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, "thadam-read") as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
