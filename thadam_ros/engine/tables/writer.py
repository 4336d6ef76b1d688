"""One table of one recording, from a checkpoint to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.engine.tables.output import Output
from thadam_ros.engine.tables.processor import ProcessedBatch, TableProcessor
from thadam_ros.model.arrays import from_ipc
from thadam_ros.model.batch import MessageBatch
from thadam_ros.store.records import WHOLLY_REJECTED_REMEDY, Checkpoint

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
        self.output = output.open(plan, start.key, context, self.counts)
        self._plan = plan
        self._warn = context.warn
        self._start = replace(start, states={})
        self._processor = TableProcessor(plan, context, self.counts, start.states)
        self._carried_name = f"rows:{plan.settings}"
        if carried := start.states.get(self._carried_name):
            self.output.add(ProcessedBatch([from_ipc(carried)]))

    def process(self, batch: MessageBatch) -> Callable[[], None]:
        """Compute the rows of these messages. What is returned writes them, on any thread."""
        results = self._processor.process(batch)
        # Summaries may be too many to hold, so they are computed only as they are written.
        return partial(self._write, results if self._processor.summarises else list(results))

    def finish(self, first_step: int = 0) -> None:
        """Write what the steps from `first_step` on are holding back."""
        self._write(self._processor.finish(first_step))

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
        states = {} if finished else self._processor.save()
        sealed = self.output.seal(everything)
        if sealed.carried:
            states[self._carried_name] = sealed.carried
        if finished or self.counts.written >= _ROWS_TO_JUDGE:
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

    def _unreadable(self, finished: bool) -> dict[str, str]:
        dataset = self._processor.dataset
        unreadable = {**self._start.unreadable, **dataset.unreadable}
        if finished and not self._start.counts.accepted:
            for topic, why in dataset.wholly_rejected().items():
                unreadable[topic] = f"every message is quarantined: {why}; {WHOLLY_REJECTED_REMEDY}"
        return unreadable

    def _warn_of_frequent_findings(self) -> None:
        for reason, count in self.counts.reasons.items():
            remedy = self._processor.remedy(reason.partition(":")[0])
            if remedy and 2 * count > self.counts.written:
                self._warn(f"{self._plan.id}: over half of the rows are flagged {reason}; {remedy}")
