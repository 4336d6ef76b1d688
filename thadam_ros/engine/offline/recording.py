"""Running tables over one finite recording, on all cores."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from thadam_ros.bags.split import BATCH_BYTES
from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.engine.tables.routing import FromSource, Router
from thadam_ros.engine.tables.write_pool import WritePool
from thadam_ros.engine.tables.writer import Chain, Output, over_memory_budget
from thadam_ros.model.batch import MessageBatch, Recording
from thadam_ros.model.options import format_size
from thadam_ros.store.catalog import Checkpoint
from thadam_ros.system import disk

_READ_AHEAD_BYTES = 72 * 2**20
_MESSAGE_BYTES = 200
"""What a message costs in flight beyond its payload: its place in a batch, and its envelope."""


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
    context: DatasetContext
    output: Output
    min_free_disk: int
    commit: Callable[[list[Checkpoint]], None]
    control: Control

    def run(self, starts: Sequence[tuple[TablePlan, Checkpoint]]) -> None:
        """Take each table from its checkpoint to the end, or until told to stop."""
        chains = [Chain(table, self.context, self.output, start) for table, start in starts]
        try:
            with WritePool() as lanes:
                cursor, finished = self._read(chains, lanes)
                lanes.end_round()
                ends = [lanes.write(c, partial(_conclude, c, cursor, finished)) for c in chains]
                lanes.end_round()
                self.commit([end.result() for end in ends])
        finally:
            for chain in chains:
                chain.discard()

    def _read(self, chains: list[Chain], lanes: WritePool) -> tuple[int, bool]:
        """Feed the chains. Returns the last position read, and whether that was the end."""
        router = Router([chain.table for chain in chains], self.selection.delivers)
        cursor = min(chain.cursor for chain in chains)
        for batch in self.recording.batches(cursor, router.wants, BATCH_BYTES):
            self._check_disk()
            parts = router.split(self.selection.within(batch)).items()
            weighed = [(int(part.size.sum()), chains[number], part) for number, part in parts]
            for _, chain, part in sorted(weighed, key=lambda entry: -entry[0]):
                lanes.compute(chain, partial(chain.compute, part))
            for chain in over_memory_budget(chains):
                lanes.write(chain, chain.spill)
            cost = len(batch.data) + _MESSAGE_BYTES * len(batch)
            lanes.end_round(ahead=min(_READ_AHEAD_BYTES // cost, 2))
            if any(chain.has_full_file for chain in chains):
                lanes.end_round()
                self.commit([c.checkpoint(everything=False) for c in chains if c.has_full_file])
            cursor = int(batch.position[-1])
            self.control.progress(self.recording.progress, len(batch))
            if self.control.stop.is_set():
                return cursor, False
        return cursor, True

    def _check_disk(self) -> None:
        if (free := disk.free_bytes(self.output.root)) < self.min_free_disk:
            raise disk.NoRoomError(
                f"{self.output.root} has {format_size(free)} free, which is below min_free_disk "
                f"({format_size(self.min_free_disk)}); make room and run again [disk.low]"
            )


def _conclude(chain: Chain, cursor: int, finished: bool) -> Checkpoint:
    chain.cursor = max(chain.cursor, cursor)
    if finished:
        chain.finish()
    return chain.checkpoint(finished=finished)
