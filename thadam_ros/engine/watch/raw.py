"""Reading a signal from raw messages, whether or not any table has their topic.

Each channel gets the dataset that `convert` would generate, less the fields that are not needed. So
a signal means here what it does in `export`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from thadam_ros.datasets.dataset import Dataset, DatasetContext
from thadam_ros.datasets.plan import DatasetPlan
from thadam_ros.generate.pipeline_file import dataset_options
from thadam_ros.generate.proposals import GenerationOptions, proposal_for
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints, nanoseconds, to_numpy
from thadam_ros.model.batch import Channel, MessageBatch, RecordingId
from thadam_ros.model.columns import TIME_COLUMNS, Columns
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import Checks, UsageError
from thadam_ros.model.topics import matches
from thadam_ros.signals.functions import Members
from thadam_ros.signals.series import BoundSignal
from thadam_ros.signals.syntax import parse_signal


def passing_context(definitions: Definitions) -> DatasetContext:
    """The context for rows that are looked at and never stored."""
    return DatasetContext(RecordingId("", bytes(16)), "", definitions, lambda _: None)


def schema_of(columns: Columns) -> pa.Schema:
    """The schema that signals see in rows with these columns."""
    return pa.schema([(column.name, column.type.arrow) for column in (*TIME_COLUMNS, *columns)])


class RawRows:
    """Decodes one topic. `choose` is given all its columns, and returns those that it needs."""

    def __init__(
        self, topic: str, definitions: Definitions, choose: Callable[[pa.Schema], Sequence[str]]
    ) -> None:
        self._topic = topic
        self._context = passing_context(definitions)
        self._choose = choose
        self._datasets: dict[Channel, Dataset] = {}

    def takes(self, channel: Channel) -> bool:
        """Whether a channel is of its topic."""
        return matches(self._topic, channel.topic)

    def rows(self, batch: MessageBatch) -> Iterator[pa.RecordBatch]:
        """The rows of the topic's messages. Raises UsageError if they cannot be read."""
        for index in batch.counts():
            channel = batch.channels[index]
            if not self.takes(channel):
                continue
            own = batch.keep(batch.channel == index)
            if channel not in self._datasets:
                self._datasets[channel] = self._dataset(channel, own)
            rows, rejects = self._datasets[channel].process(own, TableCounts())
            if rows:
                yield rows
            elif rejects:
                raise UsageError(f"{channel.topic} cannot be read: {rejects[0].reason}")

    def _dataset(self, channel: Channel, first: MessageBatch) -> Dataset:
        sample = TopicSample.of(channel, self._context.definitions)
        if sample.problem:
            raise UsageError(f"{channel.topic} cannot be read: {sample.problem}")
        sample.observe(first, self._context.definitions)
        options = dataset_options(proposal_for(channel.topic, [sample], GenerationOptions()))
        needed = self._choose(schema_of(DatasetPlan(options, Checks()).columns))
        fields = [field for field in options.fields if field.name in needed]
        plan = DatasetPlan(options.model_copy(update={"fields": fields}), Checks())
        return Dataset(plan, self._context)


class RawSamples(NamedTuple):
    """A signal's next samples, with the log time and the position of each one's message."""

    log_times: Ints
    positions: Ints
    members: Members

    @classmethod
    def of(cls, bound: BoundSignal, rows: pa.RecordBatch) -> RawSamples:
        """The samples that are in these rows."""
        kept, members = bound.samples(rows)
        return cls(nanoseconds(rows["_log_time"])[kept], to_numpy(rows["_position"])[kept], members)

    def only_values(self) -> pa.Array:
        """The values of a signal that must be one column. Raises UsageError if it is several."""
        if "" not in self.members:
            raise UsageError(f"it is several columns; add one of {', '.join(self.members)}")
        return self.members[""]


class RawSignal:
    """One signal of a topic. `saved` is what its functions remembered, as `save` gave it."""

    def __init__(self, text: str, definitions: Definitions, saved: str = "[]") -> None:
        self.text = text
        self.bound: BoundSignal | None = None
        """None until the topic has had a message."""
        self._signal = parse_signal(text)
        self._saved = saved
        self._rows = RawRows(self._signal.source.text, definitions, self._bind)
        self.takes = self._rows.takes

    def _bind(self, schema: pa.Schema) -> Sequence[str]:
        bound = BoundSignal(self._signal, schema)
        bound.load(self.save())
        self.bound = bound
        return bound.columns

    def samples(self, batch: MessageBatch) -> Iterator[RawSamples]:
        """The samples in the next messages. Raises UsageError if it does not fit their type."""
        for rows in self._rows.rows(batch):
            assert self.bound is not None
            samples = RawSamples.of(self.bound, rows)
            if len(samples.log_times):
                yield samples

    def save(self) -> str:
        """What its functions remember."""
        return self.bound.save() if self.bound else self._saved
