"""Rows from raw messages, to be looked at and never stored.

A topic gets the dataset that `convert` would generate, less the fields that are not needed. So a
signal means here what it does in `export`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import pyarrow as pa

from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import Dataset, DatasetContext
from thadam_ros.datasets.options import MAX_FIELDS, DatasetOptions, FieldOptions
from thadam_ros.datasets.plan import DatasetPlan
from thadam_ros.generate.datasets import dataset_options
from thadam_ros.generate.proposals import GenerationOptions, proposal_for
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import Channel, MessageBatch, RecordingId
from thadam_ros.model.columns import FIRST_FIELD_ID, TRAILING_COLUMNS, schema_of
from thadam_ros.model.constants import Constants
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import Checks, UsageError
from thadam_ros.model.facts import NO_FACTS, RecordingFacts
from thadam_ros.model.topics import matches
from thadam_ros.tables.processor import TableProcessor


def passing_context(definitions: Definitions, facts: RecordingFacts = NO_FACTS) -> DatasetContext:
    """The context for rows that are looked at and never stored."""
    return DatasetContext(RecordingId("", bytes(16)), "", definitions, lambda _: None, facts)


class RawRows:
    """Decodes one topic. `choose` is given all its columns, and returns those that it needs.

    `saved` is what `save` gave.
    """

    def __init__(
        self,
        topic: str,
        definitions: Definitions,
        choose: Callable[[pa.Schema], Sequence[str]],
        saved: Sequence[Any] = (),
        with_blobs: bool = False,
    ) -> None:
        self._with_blobs = with_blobs
        self._topic = topic
        self._context = passing_context(definitions)
        self._choose = choose
        self._samples: dict[Channel, TopicSample] = {}
        self._options: DatasetOptions | None = None
        self._fields = [FieldOptions.model_validate(own) for own in saved]
        self._dataset: Dataset | None = None
        self._unreadable: dict[Channel, str] = {}

    def takes(self, channel: Channel) -> bool:
        """Whether a channel is of its topic."""
        return matches(self._topic, channel.topic)

    def constants(self) -> Constants | None:
        """Those of its rows so far."""
        return self._dataset.constants if self._dataset else None

    def rows(self, batch: MessageBatch) -> Iterator[pa.RecordBatch]:
        """The rows of the topic's messages, in order. Raises UsageError if they cannot be read."""
        own = batch.on(self.takes)
        if not len(own):
            return
        if self._observe(own) or self._dataset is None:
            self._make_dataset()
        assert self._dataset is not None
        usable = own.on(lambda channel: channel not in self._unreadable)
        if len(usable):
            rows, rejects = self._dataset.process(usable, TableCounts())
            if rows:
                yield rows
            elif rejects:
                raise UsageError(f"{self._topic} cannot be read: {rejects[0].reason}")
        for index in own.counts():
            if why := self._unreadable.get(own.channels[index]):
                raise UsageError(f"{self._topic} cannot be read: {why}")

    def save(self) -> list[Any]:
        """The fields of JSON that are in use, since the next messages may leave them out."""
        is_typed = any(sample.message for sample in self._samples.values())
        return [] if is_typed else [field.plain() for field in self._fields]

    def _observe(self, batch: MessageBatch) -> bool:
        """Look at the messages that may bring new columns. Returns whether there were any."""
        definitions = self._context.definitions
        has_looked = False
        for index in batch.counts():
            channel = batch.channels[index]
            if channel not in self._samples:
                self._samples[channel] = TopicSample.of(channel, definitions)
                self._dataset = None
            if not self._samples[channel].is_complete:
                self._samples[channel].observe(batch.keep(batch.channel == index), definitions)
                has_looked = True
        return has_looked

    def _make_dataset(self) -> None:
        """Make one for all the topic's channels, unless it would be the same as before."""
        samples = list(self._samples.values())
        readable = [sample for sample in samples if not sample.problem]
        if not readable:
            raise UsageError(f"{self._topic} cannot be read: {samples[0].problem}")
        alike = [own for own in readable if own.decode == readable[-1].decode]
        options = _options_for(alike, self._with_blobs)
        if self._dataset and options == self._options:
            return
        self._dataset = None
        offered = options if readable[-1].message else _keeping(self._fields, options)
        needed = self._choose(
            schema_of((*DatasetPlan(offered, Checks()).columns, *TRAILING_COLUMNS))
        )
        self._fields = [field for field in offered.fields if field.name in needed]
        narrowed = options.model_copy(update={"fields": self._fields})
        self._dataset = Dataset(DatasetPlan(narrowed, Checks()), self._context)
        self._options = options
        reasons = ((sample.channel, _why_unreadable(sample, narrowed)) for sample in samples)
        self._unreadable = {channel: why for channel, why in reasons if why}


def describe_type(channel: Channel, definitions: Definitions) -> tuple[pa.Schema, Constants] | None:
    """The columns and the constants that a channel's rows would have, if a definition says."""
    sample = TopicSample.of(channel, definitions)
    if sample.message is None:
        return None
    plan = DatasetPlan(_options_for([sample]), Checks())
    return schema_of((*plan.columns, *TRAILING_COLUMNS)), plan.constants_in(sample.message)


def _options_for(samples: list[TopicSample], with_blobs: bool = False) -> DatasetOptions:
    generation = GenerationOptions(with_blobs)
    return dataset_options(proposal_for(samples[0].channel.topic, samples, generation))


def _keeping(used: list[FieldOptions], options: DatasetOptions) -> DatasetOptions:
    """Later JSON may add keys, but an odd value must not change the columns that are in use."""

    def clashes(name: str) -> bool:
        pairs = ((f"{name}.", f"{own.name}.") for own in used)
        return any(new.startswith(old) or old.startswith(new) for new, old in pairs)

    fields = [*used, *(field for field in options.fields if not clashes(field.name))][:MAX_FIELDS]
    numbered = [own.model_copy(update={"id": id}) for id, own in enumerate(fields, FIRST_FIELD_ID)]
    return options.model_copy(update={"fields": numbered})


def _why_unreadable(sample: TopicSample, options: DatasetOptions) -> str | None:
    """Why one channel of a topic cannot give these fields, if it cannot."""
    if sample.problem:
        return sample.problem
    if sample.decode != options.decode:
        return "it has both ROS and JSON messages"
    if sample.message:
        # A frame only tells sensors apart, which a type can do without.
        own = {
            "header.frame_id",
            "frame_id",
            *(field.name for field in _options_for([sample], True).fields),
        }
        for field in options.fields:
            if field.name not in own:
                return f"one of its types, {sample.channel.type_name}, has no {field.name}"
    return None


class TableRows:
    """Like `RawRows` for a dataset, which has its steps' columns too."""

    def __init__(
        self, plan: TablePlan, context: DatasetContext, choose: Callable[[pa.Schema], object]
    ) -> None:
        self.takes = plan.takes
        self._processor = TableProcessor(plan, context, TableCounts(), {})
        self.constants = self._processor.facts.constants
        self._choose = cache(partial(choose, schema_of((*plan.columns, *TRAILING_COLUMNS))))

    def rows(self, batch: MessageBatch) -> Iterator[pa.RecordBatch]:
        """The rows that its table would get. Raises UsageError if it lacks the needed columns."""
        self._choose()
        if len(own := batch.on(self.takes)):
            yield from (rows for result in self._processor.process(own) for rows in result.rows)
