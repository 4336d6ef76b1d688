"""A table: one dataset, through the steps that apply to one sink."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple

from thadam_ros.datasets.dedup import BYTES_PER_KEY
from thadam_ros.datasets.plan import DatasetPlan
from thadam_ros.model.columns import PARTITION, TIME_COLUMNS, TRAILING_COLUMNS
from thadam_ros.model.errors import Checks
from thadam_ros.model.options import digest
from thadam_ros.store.layout import Layout, stored_name
from thadam_ros.store.options import SinkOptions
from thadam_ros.transforms import STEPS
from thadam_ros.transforms.base import Step, StepOptions, StepSetup


class TablePlan:
    """Building one is the validation, and running it uses the same objects."""

    def __init__(
        self,
        sink: SinkOptions,
        dataset: DatasetPlan,
        steps: Sequence[tuple[StepOptions, Checks]],
        read_file: Callable[[str], bytes],
        checks: Checks,
    ) -> None:
        self.sink, self.dataset = sink, dataset
        self.id = dataset.options.id
        self.name = f"{sink.id}/{self.id}"
        self._steps, self._read_file = steps, read_file
        built = self.new_steps()
        self.columns = built[-1].columns if built else dataset.columns
        self.layout = Layout((*TIME_COLUMNS, *self.columns, *TRAILING_COLUMNS), sink.config.dialect)

        self.stage_keys = [digest(dataset.options.canonical())]
        """For the dataset and then each step, a hash of its settings and of all before it."""
        for (options, _), step in zip(steps, built, strict=True):
            self.stage_keys.append(digest(self.stage_keys[-1], options.canonical(), step.file_hash))
        self.settings = digest(self.stage_keys[-1], astuple(sink.config.dialect))
        hashes = [step.file_hash for step in built if step.file_hash]
        self.enrichment_hash = digest(*hashes) if len(hashes) > 1 else "".join(hashes)
        dedup = dataset.options.dedup
        self.state_bytes = dedup.max_keys * BYTES_PER_KEY if dedup else 0
        self.state_bytes += sum(step.memory_estimate() for step in built)
        if sink.config.dialect.underscore:
            self._check_stored_names(checks)

    def new_steps(self) -> list[Step]:
        """Steps with no state yet."""
        steps: list[Step] = []
        for options, checks in self._steps:
            columns = steps[-1].columns if steps else self.dataset.columns
            steps.append(STEPS[type(options)](options, StepSetup(columns, checks, self._read_file)))
        return steps

    def _check_stored_names(self, checks: Checks) -> None:
        seen = {PARTITION: PARTITION}
        for column in self.columns:
            stored = stored_name(column.name, self.sink.config.dialect).lower()
            if (other := seen.setdefault(stored, column.name)).lower() != column.name.lower():
                checks.error(
                    f"{column.name} and {other} are both {stored} in the sink {self.sink.id}; "
                    "rename one of them",
                    "config.duplicate",
                )
