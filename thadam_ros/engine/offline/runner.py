"""Running tables over one recording, from their cursors to its end."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from thadam_ros.bags.needs import Needs
from thadam_ros.bags.split import BATCH_BYTES
from thadam_ros.config.tables import TablePlan
from thadam_ros.engine.offline.needs import TableNeeds
from thadam_ros.engine.result import Control
from thadam_ros.engine.tables.routing import FromSource
from thadam_ros.engine.tables.table import Table, TableSetup
from thadam_ros.engine.tables.table_set import TableSet
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.times import EARLIEST, LATEST
from thadam_ros.store.records import Checkpoint


class Recording(Protocol):
    """A finite run of messages that can be read again from any position."""

    @property
    def progress(self) -> float:
        """How much has been read, from 0 to 1."""

    def batches(self, after: int, needs: Needs, batch_bytes: int) -> Iterator[MessageBatch]:
        """The messages past position `after`. What is not needed may be left out."""


@dataclass(frozen=True)
class TimeRange:
    """The log times that count. Both ends are inclusive."""

    start: int | None = None
    end: int | None = None

    def select(self, batch: MessageBatch) -> MessageBatch:
        """The messages that are in the range."""
        if self.start is not None:
            batch = batch.keep(batch.log_time >= self.start)
        if self.end is not None:
            batch = batch.keep(batch.log_time <= self.end)
        return batch


def run_recording(
    recording: Recording,
    starts: Sequence[tuple[TablePlan, Checkpoint]],
    setup: TableSetup,
    delivers: FromSource,
    times: TimeRange,
    control: Control,
    is_alone: bool = True,
) -> Generator[list[Checkpoint], None, None]:
    """Take each table from its checkpoint to the end, or until told to stop.

    It yields checkpoints as files fill, and once more at the end. The caller commits each list
    before it asks for the next, and closes the generator if it cannot. Unless it `is_alone`,
    other processes have the other cores, so it uses no threads and less memory.
    """
    running = [Table(plan, setup, start) for plan, start in starts]
    with TableSet(running, delivers, threaded=is_alone) as tables:
        batch_bytes = BATCH_BYTES if is_alone else BATCH_BYTES * 3 // 4
        cursor = tables.cursor()
        start = EARLIEST if times.start is None else times.start
        end = LATEST if times.end is None else times.end
        needs = TableNeeds(tables, setup.context.definitions, start, end)
        for batch in recording.batches(cursor, needs, batch_bytes) if running else ():
            setup.output.check_room()
            last = int(batch.position[-1])
            tables.feed(times.select(batch), cursor, last)
            cursor = last
            if full := tables.full():
                yield list(tables.checkpoints(full, everything=False).values())
            control.progress(recording.progress, len(batch))
            if control.stop.is_set():
                yield list(tables.checkpoints(tables).values())
                return
        tables.finish()
        yield list(tables.checkpoints(tables, finished=True).values())
