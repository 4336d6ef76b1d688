"""A table while it runs: its writer, its last checkpoint, and its way back from an error."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.model.arrays import from_ipc
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import Code, Problem, ThadamError, all_rejected
from thadam_ros.model.times import SECOND
from thadam_ros.store.records import CARRIED, Checkpoint, TableKey
from thadam_ros.system import disk
from thadam_ros.tables.output import Output
from thadam_ros.tables.processor import ProcessedBatch, TableProcessor

log = logging.getLogger(__name__)

T = TypeVar("T")

_ROWS_TO_JUDGE = 100
"""Until a table ends, it takes this many rows to say that most of them are flagged."""


class TableWriter:
    """Joins a table's processor to its output, and makes checkpoints of the two.

    After any error, discard it and build another from the last checkpoint that was committed.
    """

    def __init__(
        self, plan: TablePlan, context: DatasetContext, output: Output, start: Checkpoint
    ) -> None:
        self.cursor = start.cursor
        self.counts = start.counts.copy()
        self.busy_since = math.inf
        """On the steady clock, when the call of its steps that is under way began."""
        self._plan = plan
        self._context = context
        self._start = replace(start, states={})
        self._processor = TableProcessor(plan, context, self.counts, start.states)
        constants = self._processor.dataset.constants
        self.output = output.open(plan, start.key, context, self.counts, constants)
        self._carried_name = CARRIED + plan.settings
        if carried := start.states.get(self._carried_name):
            self.output.add(ProcessedBatch([from_ipc(carried)]))

    def process(self, batch: MessageBatch) -> Callable[[], None]:
        """Compute the rows of these messages. What is returned writes them, on any thread."""
        results = self._watched(self._processor.process(batch))
        # Summaries may be too many to hold, so they are computed only as they are written.
        return partial(self._write, results if self._processor.summarises else list(results))

    def finish(self, first_step: int = 0) -> None:
        """Write what the steps from `first_step` on are holding back."""
        self._write(self._watched(self._processor.finish(first_step)))

    def _watched(self, results: Iterator[ProcessedBatch]) -> Iterator[ProcessedBatch]:
        while result := self._busy_with(partial(next, results, None)):
            yield result

    def _busy_with(self, work: Callable[[], T]) -> T:
        self.busy_since = time.monotonic()
        result = work()
        self.busy_since = math.inf
        return result

    def _write(self, results: Iterable[ProcessedBatch]) -> None:
        for result in results:
            self.output.add(result)

    def is_at(self, checkpoint: Checkpoint) -> bool:
        """Whether a new checkpoint would say nothing that this one does not."""
        return (
            self.cursor == checkpoint.cursor
            and self.counts == checkpoint.counts
            and self._carried_name not in checkpoint.states
        )

    def checkpoint(self, everything: bool = True, finished: bool = False) -> Checkpoint:
        """Close the files. The caller commits the result, or discards it with this writer."""
        states = {} if finished else self._busy_with(self._processor.save)
        sealed = self.output.seal(everything)
        if sealed.carried:
            states[self._carried_name] = sealed.carried
        if self._context.warns_of_flags and (finished or self.counts.written >= _ROWS_TO_JUDGE):
            self._warn_of_frequent_findings()
        return replace(
            self._start,
            cursor=self.cursor,
            finished=finished,
            counts=self.counts.copy(),
            unreadable=self._unreadable(finished),
            states=states,
            files=sealed.files,
        )

    def _unreadable(self, finished: bool) -> dict[str, Problem]:
        dataset = self._processor.dataset
        unreadable = dict(self._start.unreadable)
        for topic, why in dataset.unreadable.items():
            unreadable[topic] = Problem(Code.LEFT_OUT, why, topic)
        if finished and not self._start.counts.accepted:
            for topic, why in dataset.wholly_rejected().items():
                unreadable[topic] = all_rejected(topic, why)
        return unreadable

    def _warn_of_frequent_findings(self) -> None:
        for reason, count in self.counts.reasons.items():
            remedy = self._processor.remedy(reason.partition(":")[0])
            if remedy and 2 * count > self.counts.written:
                what = f"over half of the rows are flagged {reason}"
                self._context.warn(f"{self._plan.id}: {what}; {remedy}")


class TableState(Enum):
    """How a table is doing. Without a writer it stands at its checkpoint."""

    RUNNING = auto()
    RETRYING = auto()
    """It has a new writer after an error, and has not been committed since."""
    BLOCKED = auto()
    """It has no writer, for lack of room."""
    FAILED = auto()
    """It has no writer, for any other reason."""


_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = {TableState.BLOCKED: 5.0, TableState.FAILED: 300.0}


@dataclass(frozen=True)
class TableSetup:
    """What the tables of one recording share."""

    context: DatasetContext
    output: Output
    retries: bool = False
    """Whether a table that raises waits and tries again. If not, its error ends the run."""


class Table:
    """One table of one recording, which may fail and come back without disturbing the others."""

    def __init__(self, plan: TablePlan, setup: TableSetup, start: Checkpoint) -> None:
        self.plan = plan
        self.setup = setup
        self.checkpoint = replace(start, files=())
        """Where a new writer would begin."""
        self.state = TableState.RUNNING
        self.error: str | None = None
        self.writer: TableWriter | None = None
        self.due_at = self._next_due()
        """On the steady clock: when its rows have waited for `max_age`."""
        self._retry_at = 0.0
        self._pause = _FIRST_PAUSE_SECONDS
        self._open_writer()

    @property
    def key(self) -> TableKey:
        """Its name in the catalog."""
        return self.checkpoint.key

    @property
    def counts(self) -> TableCounts:
        """Its counts as they are now, committed or not."""
        return (self.writer or self.checkpoint).counts

    def restart_clock(self) -> None:
        """Begin another `max_age`."""
        self.due_at = self._next_due()

    def _next_due(self) -> float:
        return time.monotonic() + self.plan.sink.config.rotation.max_age / SECOND

    def retry(self, at_once: bool = False) -> None:
        """If it has no writer and its pause is over, go back to its checkpoint and try again."""
        if self.writer is None and (at_once or time.monotonic() >= self._retry_at):
            self.state = TableState.RETRYING
            self._open_writer()

    def _open_writer(self) -> None:
        try:
            setup = self.setup
            self.writer = TableWriter(self.plan, setup.context, setup.output, self.checkpoint)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Give up all since the checkpoint, and wait longer after each failure in a row."""
        if not self.setup.retries:
            raise error
        self.discard()
        self.state = TableState.BLOCKED if disk.is_lack_of_room(error) else TableState.FAILED
        if self.error is None:
            self._log_failure(error)
        self.error = str(error) or type(error).__name__
        pause = min(self._pause, _LONGEST_PAUSE_SECONDS[self.state])
        self._retry_at = time.monotonic() + pause
        self._pause = 2 * pause

    def _log_failure(self, error: Exception) -> None:
        what = "waits for room" if self.state is TableState.BLOCKED else "has failed [table.failed]"
        is_expected = isinstance(error, (OSError, ThadamError))
        log.error(
            "%s %s, and will be tried again: %s",
            self.plan.name,
            what,
            error,
            exc_info=None if is_expected else error,
        )

    def committed(self, checkpoint: Checkpoint) -> None:
        """Learn that a checkpoint of its writer is in the catalog."""
        self.checkpoint = replace(checkpoint, files=())
        if self.state is TableState.RETRYING:
            log.info("%s is being written again", self.plan.name)
            self.state = TableState.RUNNING
            self.error = None
            self._pause = _FIRST_PAUSE_SECONDS

    def skip(self, cursor: int, messages: int) -> None:
        """Move a table that is in error to `cursor`, giving up `messages` messages."""
        self.discard()
        if self.state is TableState.RETRYING:
            self.state = TableState.FAILED
        counts = self.checkpoint.counts + TableCounts(matched=messages, skipped=messages)
        self.checkpoint = replace(self.checkpoint, cursor=cursor, counts=counts)
        if messages:
            log.warning(
                "%s could not be written, and lost %d messages [wal.skipped]",
                self.plan.name,
                messages,
            )

    def discard(self) -> None:
        """Drop the writer, and what it has not handed over in a checkpoint."""
        if self.writer:
            self.writer.output.discard()
            self.writer = None
