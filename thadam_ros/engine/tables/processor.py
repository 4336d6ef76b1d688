"""A table's whole computation, with no storage: messages in, rows and rejects out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import Dataset, DatasetContext
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.counts import Rejects, TableCounts
from thadam_ros.transforms.base import Holds, StepContext


@dataclass
class ProcessedBatch:
    rows: list[pa.RecordBatch] = field(default_factory=list)
    rejects: list[Rejects] = field(default_factory=list)
    """Rejects whose message is in the batch that was given."""
    rejected_windows: list[Rejects] = field(default_factory=list)


class TableProcessor:
    """`states` are keyed by their stage's settings, so a changed stage starts afresh."""

    def __init__(
        self,
        table: TablePlan,
        context: DatasetContext,
        counts: TableCounts,
        states: Mapping[str, bytes],
    ) -> None:
        self.counts = counts
        self.dataset = Dataset(table.dataset, context)
        self._steps = table.new_steps()
        self._holders = dict(zip(table.stage_keys, [self.dataset.dedup, *self._steps], strict=True))
        for key, holder in self._holders.items():
            if holder and key in states:
                holder.load(states[key])

    def process(self, batch: MessageBatch) -> ProcessedBatch:
        rows, rejects = self.dataset.process(batch, self.counts)
        produce = ProcessedBatch(rejects=rejects)
        self._pass_on(rows, 0, produce)
        return produce

    def finish(self, first_step: int = 0) -> ProcessedBatch:
        """Empty the steps from `first_step` on, each through those after it."""
        produce = ProcessedBatch()
        for number, step in list(enumerate(self._steps))[first_step:]:
            self._pass_on(step.finish(StepContext(self.counts)), number + 1, produce)
        return produce

    def _pass_on(
        self, rows: pa.RecordBatch | None, first_step: int, produce: ProcessedBatch
    ) -> None:
        context = StepContext(self.counts, produce.rejects)
        for number, step in enumerate(self._steps):
            if number >= first_step and rows is not None and len(rows):
                rows = step.apply(rows, context)
            if step.holds is Holds.SUMMARIES:
                context = StepContext(self.counts, produce.rejected_windows)
        if rows is not None and len(rows):
            self.counts.count_written(rows)
            produce.rows.append(rows)

    def save(self) -> dict[str, bytes]:
        return {
            key: state for key, h in self._holders.items() if h and (state := h.save()) is not None
        }
