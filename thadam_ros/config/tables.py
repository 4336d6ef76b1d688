"""A table: one dataset, through the steps that apply to one sink."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple

from thadam_ros.datasets.event_ids import BYTES_PER_KEY
from thadam_ros.datasets.options import DatasetOptions, Match
from thadam_ros.datasets.plan import DatasetPlan
from thadam_ros.messages.codecs import codec_for
from thadam_ros.model.batch import Channel
from thadam_ros.model.columns import PARTITION, TIME_COLUMNS, TRAILING_COLUMNS
from thadam_ros.model.errors import Checks, UsageError
from thadam_ros.model.options import digest
from thadam_ros.model.topics import PARAMETERS_TOPIC, has_wildcard
from thadam_ros.store.layout import Layout, stored_name
from thadam_ros.store.options import SinkOptions
from thadam_ros.transforms.base import Step, StepOptions, StepSetup
from thadam_ros.transforms.plugin import new_step


class TablePlan:
    """A table's checked settings: its columns, its layout, and the hashes that identify it.

    Building one is the validation, and running it uses the same objects.
    """

    def __init__(
        self,
        sink: SinkOptions,
        dataset: DatasetPlan,
        steps: Sequence[tuple[StepOptions, Checks]],
        read_file: Callable[[str], bytes],
        checks: Checks,
    ) -> None:
        self.sink = sink
        self.dataset = dataset
        self.id = dataset.options.id
        self.name = f"{sink.id}/{self.id}"
        self._steps = steps
        self._read_file = read_file

        built = self.new_steps()
        self.columns = built[-1].columns if built else dataset.columns
        self.layout = Layout((*TIME_COLUMNS, *self.columns, *TRAILING_COLUMNS), sink.config.dialect)
        self.siblings: Sequence[DatasetOptions] = ()
        """The pipeline's other datasets for the same source and topic."""

        file_hashes = [self._hash_files(options) for options, _ in steps]
        self.enrichment_hash = _joined([file_hash for file_hash in file_hashes if file_hash])
        self.stage_keys = [digest(dataset.options.canonical())]
        """For the dataset and then each step, a hash of its settings and of all before it."""
        for (options, _), file_hash in zip(steps, file_hashes, strict=True):
            previous = self.stage_keys[-1]
            self.stage_keys.append(digest(previous, options.canonical(), file_hash or None))
        self.settings = digest(self.stage_keys[-1], astuple(sink.config.dialect))

        dedup = dataset.options.dedup
        self.has_state = bool(dedup) or any(step.has_state for step in built)
        """Whether a row can depend on the messages before its own."""
        self.state_bytes = dedup.max_keys * BYTES_PER_KEY if dedup else 0
        self.state_bytes += sum(step.memory_estimate() for step in built)
        self.bytes_per_asset = sum(step.bytes_per_asset() for step in built)
        if sink.config.dialect.underscore:
            self._check_stored_names(checks)

    @property
    def match(self) -> Match:
        """The source and the topic filter that feed it."""
        return self.dataset.options.match

    def takes(self, channel: Channel) -> bool:
        """Whether a channel that its source delivers belongs in this table."""
        if not self.match.accepts(channel.topic):
            return False
        if channel.topic == PARAMETERS_TOPIC:
            return not has_wildcard(self.match.topic)
        if self.match.types:
            return self.match.names_type(channel)
        if any(sibling.match.names_type(channel) for sibling in self.siblings):
            return False
        # A topic may be CDR in one bag and JSON in another, with a dataset for each.
        can_decode = codec_for(channel).can_decode
        others_can = any(can_decode(channel, sibling.decode) for sibling in self.siblings)
        return can_decode(channel, self.dataset.options.decode) or not others_can

    def _hash_files(self, options: StepOptions) -> str:
        """One hash of the files that a step reads. The step reports any that is missing."""
        hashes = []
        for name in options.files():
            with suppress(OSError):
                hashes.append(hashlib.sha256(self._read_file(name)).hexdigest())
        return _joined(hashes)

    def new_steps(self) -> list[Step]:
        """Steps with no state yet."""
        steps: list[Step] = []
        columns = self.dataset.columns
        for options, checks in self._steps:
            try:
                step = new_step(options, StepSetup(columns, checks, self._read_file))
            except Exception as error:
                message = f"the step {options.kind} of {self.id} cannot be made: {error!r}"
                raise UsageError(message) from error
            steps.append(step)
            columns = step.columns
        return steps

    def _check_stored_names(self, checks: Checks) -> None:
        seen = {PARTITION: PARTITION}
        for column in self.columns:
            stored = stored_name(column.name, self.sink.config.dialect).lower()
            other = seen.setdefault(stored, column.name)
            if other.lower() != column.name.lower():
                checks.error(
                    f"{column.name} and {other} are both {stored} in the sink {self.sink.id}; "
                    "rename one of them",
                    "config.duplicate",
                )


def _joined(hashes: Sequence[str]) -> str:
    """One hash for several. A single one stays as it is, so that users can compare it."""
    return digest(*hashes) if len(hashes) > 1 else "".join(hashes)
